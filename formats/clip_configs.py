"""What a CLIP's tensors do not tell, from the config files of transformers and open_clip."""

import contextlib
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from formats.checkpoints import is_ours
from formats.errors import UserError, as_user_error, notes, require
from formats.hub import OPEN_CLIP_CONFIG, find_pretrained
from formats.text import read_json

# The mean and deviation of pixels from 0 to 1.
IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
OPENAI = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
SIGLIP = (0.5, 0.5, 0.5), (0.5, 0.5, 0.5)
HEAD_SIZE = 64  # of OpenAI's attention heads, in channels
# An open_clip config with only these keys describes OpenAI's transformer.
PLAIN_KEYS = {"layers", "width", "mlp_ratio", "image_size", "patch_size", "head_width", "patch_dropout"}
PLAIN_KEYS |= {"context_length", "vocab_size", "heads"}


class Architecture(NamedTuple):
    """By default OpenAI's, with ImageNet's statistics, on which the papers' authors trained."""

    activation: str = "quick_gelu"  # or gelu
    image_head: int = HEAD_SIZE
    text_head: int = HEAD_SIZE
    mean: Sequence[float] = IMAGENET[0]
    std: Sequence[float] = IMAGENET[1]
    library: str = ""  # transformers or open_clip, if the script's own towers are not of this kind
    settings: Mapping[str, Any] = {}  # the config from which that library builds them

    def with_statistics(self, mean: Sequence[float], std: Sequence[float]) -> "Architecture":
        """Its own, unless it is built like OpenAI's."""
        if self == Architecture():
            return self
        return self._replace(mean=tuple(map(float, mean)), std=tuple(map(float, std)))


def _from_transformers(settings: Mapping[str, Any], source: object) -> Architecture:
    kind = settings.get("model_type", "clip")
    require(kind in ("clip", "xclip", "siglip", "siglip2"), f"{source}: its model_type is {kind}, not CLIP or SigLIP")
    # A config leaves out the values that are CLIP's defaults.
    defaults: dict[str, dict[str, Any]] = {
        tower: {"hidden_size": width, "num_attention_heads": width // HEAD_SIZE, "hidden_act": "quick_gelu"}
        for tower, width in (("vision", 768), ("text", 512))
    }
    image, text = (
        values | (settings.get(f"{tower}_config") or {}) | (settings.get(f"{tower}_config_dict") or {})
        for tower, values in defaults.items()
    )
    is_plain = {image["hidden_act"], text["hidden_act"]} in ({"quick_gelu"}, {"gelu"})
    is_plain &= all(tower.get("layer_norm_eps", 1e-5) == 1e-5 for tower in (image, text))
    if kind.endswith("clip") and is_plain:
        heads = (tower["hidden_size"] // tower["num_attention_heads"] for tower in (image, text))
        architecture = Architecture(image["hidden_act"], *heads)
    else:
        architecture = Architecture(library="transformers", settings=dict(settings, model_type=kind))
    mean, std = OPENAI if kind.endswith("clip") else SIGLIP
    if architecture != Architecture():
        with contextlib.suppress(UserError):  # the file is optional
            folder = Path(str(source)).expanduser()
            stated = read_json(
                find_pretrained(folder.parent if folder.is_file() else folder, "preprocessor_config.json")
            )
            mean, std = stated.get("image_mean", mean), stated.get("image_std", std)
    return architecture.with_statistics(mean, std)


def _from_open_clip(config: Mapping[str, Any]) -> Architecture:
    settings = config.get("model_cfg", config)
    image = settings["vision_cfg"]
    text = settings["text_cfg"]
    if image.keys() | text.keys() <= PLAIN_KEYS and isinstance(image.get("layers", 12), int):
        activation = "quick_gelu" if settings.get("quick_gelu") else "gelu"
        heads = image.get("head_width", HEAD_SIZE), text.get("width", 512) // text.get("heads", 8)
        architecture = Architecture(activation, *heads)
    else:
        architecture = Architecture(library="open_clip", settings=settings)
    stated = config.get("preprocess_cfg", {})
    mean, std = SIGLIP if "init_logit_bias" in settings else OPENAI
    return architecture.with_statistics(stated.get("mean", mean), stated.get("std", std))


def read_architecture(
    checkpoint: Mapping[str, Any], names: Collection[str], source: object, activation: str = "auto"
) -> Architecture:
    """Of a checkpoint whose tensors have these `names`. `activation` is for one that does not tell its own."""
    is_transformers = any(name.startswith("vision_model.") for name in names)
    with as_user_error(f"{source}: its config is not CLIP's", KeyError, TypeError, AttributeError, ArithmeticError):
        if is_ours(checkpoint):
            architecture = Architecture(**checkpoint.get("architecture", {}))
        elif any(name == "input_resolution" or name.startswith("image_encoder.") for name in names):
            architecture = Architecture()  # OpenAI's file, or the authors'
        elif OPEN_CLIP_CONFIG in checkpoint and not is_transformers:
            architecture = _from_open_clip(checkpoint[OPEN_CLIP_CONFIG])
        elif "config.json" in checkpoint and (is_transformers or "text_config" in checkpoint["config.json"]):
            architecture = _from_transformers(checkpoint["config.json"], source)
        else:
            architecture = Architecture("gelu" if activation == "gelu" else "quick_gelu").with_statistics(*OPENAI)
            if activation == "auto":
                advice = "most of open_clip's need activation=gelu"
                notes.warning(f"{source}: has no config beside it, so it is run with QuickGELU, as OpenAI's; {advice}")
    agrees = activation in ("auto", architecture.activation) or architecture.library
    require(agrees, f"activation: {source} has {architecture.activation}")
    return architecture
