"""SigLIP and other relatives of CLIP, built by their own library and called like the video script's towers."""

import contextlib
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from formats.checkpoints import rename
from formats.clip_configs import Architecture
from formats.errors import as_user_error, import_optional, require
from formats.packing import PackedTexts

# Both libraries' names -> ours.
RENAMES = [
    (r"^text\.", "text.tower."),
    (r"^(text_model\.|(?=transformer|positional_embedding|token_embedding|ln_final|text_projection$))", "text.tower."),
    (r"^(vision_model|visual)\.", "image.tower."),
    (r"^visual_projection\.", "image.projection."),
    (r"^text_projection\.", "text.projection."),
]


def our_state(given: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Without SigLIP's bias, which is the same for every class, and so lost in a softmax."""
    state = {rename(name, RENAMES): tensor for name, tensor in given.items()}
    state = {name: tensor for name, tensor in state.items() if not re.fullmatch(r"logit_bias|.*position_ids", name)}
    return {name: tensor.reshape(()) if name == "logit_scale" else tensor for name, tensor in state.items()}


class Encoder(nn.Module):
    def __init__(self, tower: Any, projection: nn.Module | None = None) -> None:
        super().__init__()
        self.tower = tower
        self.projection = projection or nn.Identity()

    def encode(self, *inputs: Tensor) -> Tensor:
        output = self.tower(*inputs)
        return self.projection(getattr(output, "pooler_output", output))


class FrameEncoder(Encoder):
    def forward(self, clips: Tensor) -> tuple[Tensor, None]:
        """(B, T, 3, S, S) -> (B, T, D)."""
        return self.encode(clips.flatten(0, 1)).unflatten(0, clips.shape[:2]), None


class PatchEncoder(Encoder):
    """SigLIP 2's NaFlex models take a picture as its patches, their mask and their grid."""

    def forward(self, clips: Tensor) -> tuple[Tensor, None]:
        side = self.tower.config.patch_size
        squares = clips.flatten(0, 1).unfold(2, side, side).unfold(3, side, side).permute(0, 2, 3, 4, 5, 1)
        patches = squares.flatten(3).flatten(1, 2)
        grids = torch.full((patches.shape[0], 2), squares.shape[1])
        return self.encode(patches, torch.ones_like(patches[..., 0]), grids).unflatten(0, clips.shape[:2]), None


class TextEncoder(Encoder):
    prompt_adapter = None

    def forward(self, texts: PackedTexts) -> Tensor:
        """One padded text in each row -> (R, 1, D)."""
        return self.encode(texts.tokens)[:, None]


class Library(NamedTuple):
    """Stands in for the sizes of the script's own towers."""

    architecture: Architecture
    image: nn.Module
    text: nn.Module
    input_size: int
    text_length: int
    vocabulary: int
    feature: int


def _only_sizes(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Some keys of a config would have transformers fetch code, and run it."""
    kept = {key: value for key, value in settings.items() if not re.search("^_|implementation|auto_map|dtype", key)}
    return {key: _only_sizes(value) if isinstance(value, Mapping) else value for key, value in kept.items()}


def _by_transformers(architecture: Architecture, initialise: bool) -> Library:
    transformers = import_optional("transformers", "this backbone")
    settings = _only_sizes(architecture.settings)
    require(settings["model_type"] in ("clip", "siglip", "siglip2"), f"{settings['model_type']}: is not CLIP or SigLIP")
    transformers.logging.set_verbosity_error()  # it warns of its own defaults for SigLIP's tokens
    config = transformers.AutoConfig.for_model(**settings)
    skip = import_optional("transformers.initialization", "this backbone").no_init_weights
    with contextlib.nullcontext() if initialise else skip():  # which takes seconds
        model = transformers.AutoModel.from_config(config, dtype=torch.float32, attn_implementation="sdpa")
    image = config.vision_config
    is_flexible = settings["model_type"] == "siglip2"
    return Library(
        architecture,
        (PatchEncoder if is_flexible else FrameEncoder)(model.vision_model, getattr(model, "visual_projection", None)),
        TextEncoder(model.text_model, getattr(model, "text_projection", None)),
        input_size=int(image.num_patches**0.5) * image.patch_size if is_flexible else image.image_size,
        text_length=config.text_config.max_position_embeddings,
        vocabulary=config.text_config.vocab_size,
        feature=config.projection_dim if settings["model_type"] == "clip" else image.hidden_size,
    )


def _by_open_clip(architecture: Architecture) -> Library:
    open_clip = import_optional("open_clip", "this backbone", "open_clip_torch")
    settings = architecture.settings
    image: dict[str, Any] = dict(settings["vision_cfg"], timm_model_pretrained=False)
    needs_hub = settings["text_cfg"].get("hf_model_name") or ":" in image.get("timm_model_name", "")
    require(not needs_hub, "this open_clip model takes a tower from another model of the hub, which is not supported")
    is_quick = settings.get("quick_gelu", False)
    model = open_clip.CustomTextCLIP(settings["embed_dim"], image, settings["text_cfg"], quick_gelu=is_quick)
    sizes = int(image.get("image_size", 224)), model.context_length, model.vocab_size, settings["embed_dim"]
    return Library(architecture, FrameEncoder(model.visual), TextEncoder(model.text), *sizes)


def build(architecture: Architecture, source: object, initialise: bool) -> Library:
    """Without the network. Unless it is to `initialise` them, the towers' tensors may hold anything."""
    with as_user_error(f"{source}: {architecture.library} cannot build it", KeyError, TypeError, ValueError):
        if architecture.library == "transformers":
            return _by_transformers(architecture, initialise)
        return _by_open_clip(architecture)
