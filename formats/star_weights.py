"""The checkpoints of STAR's authors, under our names."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from formats.checkpoints import find_weights, rename
from formats.errors import require

# The authors' names -> ours, applied in this order.
RENAMES = [
    (r"^pre\.0\.conv", "stem.0"),
    (r"^pre\.0\.bn", "stem.1"),
    (r"^pre\.(\d)", lambda match: f"stem.{int(match[1]) + 2}"),
    (r"\.conv\.(weight|bias)$", r".\1"),
    (r"^hgs\.(\d+)\.coordconv", r"stacks.\1.entry"),
    (r"^hgs\.(\d+)", r"stacks.\1.hourglass"),
    (r"^features\.(\d+)\.0", r"stacks.\1.refine"),
    (r"^features\.(\d+)\.1\.bn", r"stacks.\1.norm"),
    (r"^features\.(\d+)\.1", r"stacks.\1.conv"),
    (r"^out_(heat|point|edge)maps\.(\d+)", r"stacks.\2.heads.\1"),
    (r"^merge_(heat|point|edge|features)(?:maps)?\.(\d+)", r"stacks.\2.merges.\1"),
    (r"\bup1\b", "across"),
    (r"\blow1\b", "down"),
    (r"\blow2\b", "inner"),
    (r"\blow3\b", "up"),
    (r"\bbn(\d)", r"norm\1"),
    (r"\bskip_layer\b", "skip"),
]
# The authors store the edges as a layer, and give every block a skip convolution that only two of them use.
UNUSED = re.compile(r"e2h_transform\.|(?!pre\.[14]\.).*\.skip_layer\.")


def is_authors(checkpoint: Mapping[str, Any]) -> bool:
    return "pre.0.conv.weight" in find_weights(checkpoint, "net")


def require_points(state: Mapping[str, Tensor], source: object, points: int) -> None:
    """If the weights are for another number of points, say how to fine-tune them."""
    count = next((len(tensor) for name, tensor in state.items() if name.endswith("heads.heat.weight")), points)
    patterns = '["*heads.*", "*merges.*"]' if any(".merges." in name for name in state) else '["*heads.*"]'
    advice = f"to fine-tune them, start the layers for the points anew with --opts 'fresh={patterns}'"
    require(count == points, f"{source}: these weights are for {count} points, not {points}; {advice}")


def read_weights(checkpoint: Mapping[str, Any], source: object, on_edge: Tensor | None = None) -> dict[str, Tensor]:
    """The tensors of our checkpoint or the authors'. Theirs must have been trained with `on_edge`, if that is given."""
    state = find_weights(checkpoint, "net" if "net" in checkpoint else "model")
    if not is_authors(state):
        return state
    if on_edge is not None and len(state.get("e2h_transform.weight", ())) == len(on_edge):
        same = torch.equal(state["e2h_transform.weight"].float(), on_edge)
        require(same, f"{source}: these weights were trained with other points or edges than the config's")
    return {rename(name, RENAMES): tensor for name, tensor in state.items() if not UNUSED.match(name)}
