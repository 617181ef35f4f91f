"""CLIP's weights under our names: OpenAI's, transformers', and those of ViFi-CLIP's and TC-CLIP's authors."""

import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from formats.checkpoints import find_weights, join_qkv, rename
from formats.errors import UserError, as_user_error, notes, require
from formats.hub import read_pretrained

HEAD_SIZE = 64  # channels of an attention head; no tensor's shape gives it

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


def our_state(checkpoint: Mapping[str, Any], source: object) -> dict[str, Tensor]:
    """Any known kind of checkpoint's tensors, under our names."""
    given = find_weights(checkpoint, "state_dict" if "state_dict" in checkpoint else "model")
    for tower in ("text_config", "vision_config"):
        settings = checkpoint.get("config.json", {}).get(tower) or {}
        require(settings.get("hidden_act", "quick_gelu") == "quick_gelu", f"{source}: hidden_act is not quick_gelu")
        if {"hidden_size", "num_attention_heads"} <= settings.keys():
            is_standard = settings["hidden_size"] == HEAD_SIZE * settings["num_attention_heads"]
            require(is_standard, f"{source}: its attention heads are not of CLIP's size, {HEAD_SIZE}")
    if extras := [name for name in given if re.match(X_CLIP_PARTS, name)]:
        notes.warning(f"{source}: using X-CLIP's two towers, without its {len(extras)} other tensors")
    state = {
        rename(name, RENAMES): tensor.T if name.endswith("_projection.weight") else tensor
        for name, tensor in given.items()
        if not re.fullmatch(NOT_WEIGHTS, name) and name not in extras
    }
    join_qkv(state, source)
    require("image.class_token" in state, f"{source}: holds no CLIP with a vision transformer")
    return state


def read_sizes(state: Mapping[str, Tensor], source: object) -> Sizes:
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
        )
    has_whole_heads = image_width % HEAD_SIZE == 0 and text_width % HEAD_SIZE == 0
    require(has_whole_heads, f"{source}: expected widths that {HEAD_SIZE} divides")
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
    checkpoint: Mapping[str, Any], source: object, backbone: str, tuned_share: float = 1
) -> dict[str, Tensor]:
    """A checkpoint's tensors, blended with those of the `backbone`, which is read only if it is needed.

    The backbone also supplies the token table, which the authors' files lack, or everything for an empty checkpoint.
    """
    state = our_state(checkpoint, source) if checkpoint else {}
    if "text.tokens" in state and tuned_share == 1:
        return state
    with as_user_error("backbone", UserError):
        base = our_state(read_pretrained(backbone), backbone)
        require("text.tokens" in base, f"{backbone} has no token table; is it meant for --weights?")
    if not state:
        return base
    table = state.setdefault("text.tokens", base["text.tokens"])
    same_sizes = read_sizes(state, source) == read_sizes(base, backbone)
    is_origin = same_sizes and torch.allclose(table.float(), base["text.tokens"].float(), atol=1e-3)
    require(is_origin, f"backbone: {backbone} is not the CLIP that {source} was tuned from")
    if tuned_share < 1:
        notes.warning(f"weight_ensemble: {tuned_share:g} of {source}, and the rest of {backbone}")
        shared = [name for name in base if name in state and state[name].shape == base[name].shape]
        state |= {name: base[name].float().lerp(state[name].float(), tuned_share) for name in shared}
    return state
