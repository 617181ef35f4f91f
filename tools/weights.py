"""Which script some weights belong to."""

import importlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import common
from formats.checkpoints import find_weights, is_ours
from formats.errors import require
from formats.hub import read_pretrained
from formats.star_weights import is_authors

# A key that only that script's config has.
OWN_KEYS = {"star": "stacks", "video_clip": "frames", "groupvit": "group_tokens", "visdial": "encoder"}
DEFAULT_CONFIGS = {"groupvit": "groupvit_gcc_yfcc", "video_clip": "vifi_small"}  # for other people's weights


def task_of(checkpoint: Mapping[str, Any]) -> str:
    if is_ours(checkpoint):
        return next(task for task, key in OWN_KEYS.items() if key in checkpoint["config"])
    if is_authors(checkpoint):
        return "star"
    if any(name.startswith("encoder.") for name in find_weights(checkpoint, "model")):
        return "visdial"
    return "groupvit" if any("group_token" in name for name in find_weights(checkpoint, "model")) else "video_clip"


def read_spec(weights: str, config: str, opts: Sequence[str], tasks: Sequence[str]) -> tuple[Any, common.Spec]:
    """The script, which must be one of the `tasks`, and what its `build_model` takes."""
    checkpoint = read_pretrained(weights)
    task = task_of(checkpoint)
    scripts = " or ".join(f"train_{name}.py" for name in tasks)
    require(task in tasks, f"--weights: {weights} is not for {scripts}")
    script = importlib.import_module(f"train_{task}")
    config = config or ("" if is_ours(checkpoint) else DEFAULT_CONFIGS.get(task, ""))
    return script, common.spec_for(script.Config, Path(weights), checkpoint, config, opts)
