"""CLIP's weights under our names: OpenAI's, transformers', open_clip's, and those of both papers' authors."""

import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from formats import library_clips
from formats.checkpoints import find_weights, is_ours, join_qkv, rename
from formats.clip_configs import Architecture, read_architecture
from formats.errors import UserError, as_user_error, notes, require
from formats.hub import read_pretrained

# The names of OpenAI, of both papers' authors and of transformers -> ours, applied in this order.
RENAMES = [
    (r"^(visual|image_encoder|vision_model)\.", "image."),
    (r"^(text_encoder\.|text_model\.|(?=transformer|positional_embedding|token_embedding|ln_final))", "text."),
    (r"\.(transformer\.resblocks|encoder\.layers)\.", ".blocks."),
    (r"\.(conv1|embeddings\.patch_embedding)\.weight$", ".patches"),
    (r"\.(embeddings\.)?class_embedding$", ".class_token"),
    (r"\.(positional_embedding|embeddings\.position_embedding\.weight)$", ".positions"),
    (r"\.(embeddings\.)?token_embedding\.weight$", ".tokens"),
    (r"\.(ln_pre|pre_laye?rnorm)\.", ".first_norm."),
    (r"\.(ln_post|post_layernorm|ln_final|final_layer_norm)\.", ".last_norm."),
    (r"^(image\.proj|visual_projection\.weight)$", "image.projection"),
    (r"^(text\.)?text_projection(\.weight)?$", "text.projection"),
    (r"\.(ln_|layer_norm)([12])\.", r".norm\2."),
    (r"\.attn\.in_proj_", ".qkv."),
    (r"\.(self_)?attn\.(q|k|v|out)_proj\.", r".\2."),
    (r"\.mlp\.(c_fc|fc1)\.", ".up."),
    (r"\.mlp\.(c_proj|fc2)\.", ".down."),
    (r"^prompt_learner\.ctx$", "text.prompts.0"),
    (r"\.VPT$", ".prompts.0"),
    (r"\.blocks\.(\d+)\.VPT_shallow$", r".prompts.\1"),
    (r"\.attn\.local_global_bias_table$", ".context_bias"),
    (r"\.prompt_generation_layer\.0\.", ".prompt_adapter."),
    (r"\.ln_1_kv\.", ".context_norm."),
]
# Constants, and embeddings of the classes that the authors trained on
NOT_WEIGHTS = (
    r"input_resolution|context_length|vocab_size|.*(position_ids|attn_mask)|prompt_learner\.(token|complete)_.*"
)
X_CLIP_PARTS = r"mit\.|prompts_|.*\.message_"
TOKEN_TABLE = r"text\.(tokens|.*token_embedding\.weight)"


class Layer(NamedTuple):
    """The shape of a tower's blocks."""

    width: int
    head: int  # channels of an attention head
    hidden: int  # of the MLP
    activation: str


class Sizes(NamedTuple):
    image_width: int
    image_depth: int
    patch: int
    grid: int  # patches along a side
    text_width: int
    text_depth: int
    text_length: int
    vocabulary: int
    feature: int
    image_hidden: int = 0  # of the MLP; by default four times the width
    text_hidden: int = 0
    architecture: Architecture = Architecture()

    @property
    def input_size(self) -> int:
        return self.patch * self.grid

    @property
    def image_layer(self) -> Layer:
        hidden = self.image_hidden or 4 * self.image_width
        return Layer(self.image_width, self.architecture.image_head, hidden, self.architecture.activation)

    @property
    def text_layer(self) -> Layer:
        hidden = self.text_hidden or 4 * self.text_width
        return Layer(self.text_width, self.architecture.text_head, hidden, self.architecture.activation)


class Weights(NamedTuple):
    state: dict[str, Tensor]
    architecture: Architecture = Architecture()

    @property
    def token_table(self) -> Tensor | None:
        return next((tensor for name, tensor in self.state.items() if re.fullmatch(TOKEN_TABLE, name)), None)


def our_weights(checkpoint: Mapping[str, Any], source: object, activation: str = "auto") -> Weights:
    """Any known kind of checkpoint's tensors, under our names."""
    given = find_weights(checkpoint, "state_dict" if "state_dict" in checkpoint else "model")
    architecture = read_architecture(checkpoint, given, source, activation)
    if architecture.library:
        return Weights(given if is_ours(checkpoint) else library_clips.our_state(given), architecture)
    if extras := [name for name in given if re.match(X_CLIP_PARTS, name)]:
        notes.warning(f"{source}: using X-CLIP's two towers, without its {len(extras)} other tensors")
    state = {
        rename(name, RENAMES): tensor.T if name.endswith("_projection.weight") else tensor
        for name, tensor in given.items()
        if not re.fullmatch(NOT_WEIGHTS, name) and name not in extras
    }
    join_qkv(state, source)
    advice = "another kind needs its config.json or open_clip_config.json beside it"
    require("image.class_token" in state, f"{source}: holds no CLIP with a vision transformer; {advice}")
    is_bare = not (is_ours(checkpoint) or any(str(key).endswith("config.json") for key in checkpoint))
    is_huge = len(state["image.class_token"]) > 1024  # from ViT-H on, heads are wider than 64
    require(not (is_bare and is_huge), f"{source}: its heads' size is unknown; put its open_clip_config.json beside it")
    return Weights(state, architecture)


def read_sizes(weights: Weights, source: object) -> Sizes:
    """For the script's own towers."""
    state = weights.state

    def depth(tower: str) -> int:
        return len({name.split(".")[2] for name in state if name.startswith(f"{tower}.blocks.")})

    with as_user_error(f"{source}: a tensor of CLIP is missing or misshapen", KeyError, ValueError):
        image_tokens, image_width = state["image.positions"].shape
        _, _, patch, _ = state["image.patches"].shape
        text_length, text_width = state["text.positions"].shape
        _, feature = state["text.projection"].shape
        sizes = Sizes(
            image_width=image_width,
            image_depth=depth("image"),
            patch=patch,
            grid=math.isqrt(image_tokens - 1),
            text_width=text_width,
            text_depth=depth("text"),
            text_length=text_length,
            vocabulary=len(state["text.tokens"]),
            feature=feature,
            image_hidden=len(state["image.blocks.0.up.weight"]),
            text_hidden=len(state["text.blocks.0.up.weight"]),
            architecture=weights.architecture,
        )
    for layer in sizes.image_layer, sizes.text_layer:
        require(
            layer.width % layer.head == 0, f"{source}: heads of {layer.head} do not divide a width of {layer.width}"
        )
    return sizes


def method_of(state: Mapping[str, Tensor]) -> str:
    """The method that these weights were trained with, as --opts would give it; nothing for plain CLIP's."""
    if "text.prompts.0" not in state:
        return ""
    tokens = len(state["text.prompts.0"])
    if depth := len([name for name in state if name.startswith("image.prompts.")]):
        return f"method=vifi_prompted prompt_tokens={tokens} prompt_depth={depth}"
    return f"method=tc_clip prompt_tokens={tokens}"


def read_weights(
    checkpoint: Mapping[str, Any], source: object, backbone: str, tuned_share: float = 1, activation: str = "auto"
) -> Weights:
    """A checkpoint's tensors, blended with those of the `backbone`, which is read only if it is needed.

    The backbone also supplies the token table, which the authors' files lack, or everything for an empty checkpoint.
    """
    weights = our_weights(checkpoint, source, activation) if checkpoint else Weights({})
    if weights.token_table is not None and tuned_share == 1:
        return weights
    with as_user_error("backbone", UserError):
        base = our_weights(read_pretrained(backbone), backbone, activation)
    if base.token_table is None:
        raise UserError(f"backbone: {backbone} has no token table; is it meant for --weights?")
    if not checkpoint:
        return base
    state = weights.state
    table = state.setdefault("text.tokens", base.token_table) if weights.token_table is None else weights.token_table
    shared = [name for name in base.state if name in state]
    is_alike = (
        all(state[name].shape == base.state[name].shape for name in shared) and table.shape == base.token_table.shape
    )
    is_origin = is_alike and torch.allclose(table.float(), base.token_table.float(), atol=1e-3)
    require(is_origin, f"backbone: {backbone} is not the CLIP that {source} was tuned from")
    if tuned_share < 1:
        notes.warning(f"weight_ensemble: {tuned_share:g} of {source}, and the rest of {backbone}")
        state |= {name: base.state[name].float().lerp(state[name].float(), tuned_share) for name in shared}
    return weights
