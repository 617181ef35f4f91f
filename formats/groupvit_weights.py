"""The checkpoints of GroupViT's authors and of transformers, under our names."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from formats.checkpoints import find_weights, is_ours, join_qkv, rename
from formats.errors import require

# The authors' names and transformers' -> ours, applied in this order.
RENAMES = [
    (r"^vision_model\.embeddings\.layernorm\.", "encoders.image.first_norm."),
    (r"^(img_encoder|vision_model(\.embeddings|\.encoder)?)\.", "encoders.image."),
    (r"^(text_encoder(\.transformer)?|text_model(\.embeddings|\.encoder)?)\.", "encoders.text."),
    (r"\.(pos_embed|positional_embedding|position_embeddings|position_embedding\.weight)$", ".positions"),
    (r"\.token_embedding\.weight$", ".tokens"),
    (r"\.(patch_embed\.proj|patch_embeddings\.projection)\.", ".patches."),
    (r"\.patch_embed\.norm\.", ".first_norm."),
    (r"^(encoders\.\w+)\.(norm|layernorm|ln_final|final_layer_norm)\.", r"\1.last_norm."),
    (r"\.image\.layers\.", ".image.stages."),
    (r"\.(layers|resblocks)\.", ".blocks."),
    (r"\.group_token$", ".group_tokens"),
    (r"\.group_projector\.0\.", ".inherit.norm."),
    (r"\.group_projector\.1\.", ".inherit.mlp."),
    (r"\.downsample\.", ".grouping."),
    (r"\.norm_tokens\.", ".mixer.norm."),
    (r"\.mlp_inter\.", ".mixer.mlp."),
    (r"\.norm_post_tokens\.", ".group_norm."),
    (r"\.norm_x\.", ".token_norm."),
    (r"\.norm_new_x\.", ".mlp_norm."),
    (r"\.mlp_channels\.", ".mlp."),
    (r"\.(attn|assign)\.proj\.", r".\1.out_proj."),
    (r"\.pre_assign_attn\.attn\.(\w+)_proj\.", r".look_\1."),
    (r"\.pre_assign_attn\.norm2\.", ".look_mlp_norm."),
    (r"\.pre_assign_attn\.(mlp|norm)(_post)?\.", r".look_\1."),
    (r"\.assign\.(\w+)_proj\.", r".assign_\1."),
    (r"\.attn\.(qkv\.|in_proj_)", ".qkv."),
    (r"\.(self_)?attn\.(\w+)_proj\.", r".\2."),
    (r"\.(ln_|layer_norm)([12])\.", r".norm\2."),
    (r"^(img_projector|visual_projection)\.", "head.image."),
    (r"^text_project(or|ion)\.", "head.text."),
    (r"(\.(fc1|c_fc|linear_hidden\.0)|(^head\.\w+)\.0)\.", r"\3.up."),
    (r"(\.(fc2|c_proj|linear_out)|(^head\.\w+)\.3)\.", r"\3.down."),
    (r"^(head\.\w+)\.(linear_hidden\.)?1\.", r"\1.norm."),
    (r"^(\w*logit_scale)$", r"head.\1"),
]
# What transformers can vary and we cannot. Other values would load without complaint, and give wrong numbers.
FIXED_SETTINGS = {
    "vision_config": {"hidden_act": "gelu", "assign_eps": 1, "layer_norm_eps": 1e-5},
    "text_config": {"hidden_act": "quick_gelu", "layer_norm_eps": 1e-5},
}


def _require_settings(settings: Mapping[str, Any], sizes: Mapping[str, Any], source: object) -> None:
    """`settings` are those of transformers' config.json, which leaves out its defaults."""
    towers = {name: settings.get(name) or {} for name in FIXED_SETTINGS}
    for tower, fixed in FIXED_SETTINGS.items():
        for name, value in fixed.items():
            require(towers[tower].get(name, value) == value, f"{source}: its {name} is not {value}")
    needed = {
        "width": towers["vision_config"].get("hidden_size", 384),
        "heads": towers["vision_config"].get("num_attention_heads", 6),
        "text_width": towers["text_config"].get("hidden_size", 256),
        "text_heads": towers["text_config"].get("num_attention_heads", 4),
    }
    wrong = " ".join(f"{key}={value}" for key, value in needed.items() if sizes[key] != value)
    require(not wrong, f"{source} is not for this config: it needs --opts {wrong}")


def read_weights(checkpoint: Mapping[str, Any], source: object, sizes: Mapping[str, Any]) -> dict[str, Tensor]:
    """The tensors of our checkpoint, the authors' or transformers'.

    A model of transformers must have the `width`, `heads`, `text_width` and `text_heads` in `sizes`.
    """
    state = find_weights(checkpoint, "model")
    if "config.json" in checkpoint and "visual_projection.0.weight" in state:
        _require_settings(checkpoint["config.json"], sizes, source)
    if not is_ours(checkpoint):
        state = {rename(name, RENAMES): tensor for name, tensor in state.items() if "position_ids" not in name}
        for name, tensor in state.items():
            if name.startswith("head.") and tensor.ndim == 3:  # the authors' projectors are 1 x 1 convolutions
                state[name] = tensor.squeeze(2)
        join_qkv(state, source)
    require("encoders.text.tokens" in state, f"{source}: holds no GroupViT")
    return state
