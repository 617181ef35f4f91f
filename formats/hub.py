"""Pretrained models: a file, a folder, or an id on the Hugging Face hub."""

import itertools
import re
from pathlib import Path
from typing import Any

from formats.checkpoints import read_checkpoint
from formats.errors import UserError, import_optional, require
from formats.text import read_json

OPENAI_CLIP = "openai/clip-vit-base-patch16"
FILE_SUFFIXES = (".pt", ".pth", ".pkl", ".bin", ".ckpt", ".safetensors", ".json", ".gz")  # never the end of a hub id


def find_pretrained(source: str | Path, *names: str) -> Path:
    """`source` if it is a file; else the first of `names` in that folder, or in that model of the hub."""
    path = Path(source).expanduser()
    if path.is_dir():
        present = [path / name for name in names if (path / name).is_file()]
        require(present, f"{path}: holds no {' or '.join(names)}")
        return present[0]
    is_hub_id = re.fullmatch(r"\w[\w.-]*/[\w.-]+", str(source)) and path.suffix.lower() not in FILE_SUFFIXES
    if path.is_file() or not is_hub_id:
        require(path.is_file(), f"{path}: no such file")
        return path
    hub = import_optional("huggingface_hub", f"fetching {source}")
    # The cache comes first: nodes without internet would wait for a timeout.
    for cached, name in itertools.product((True, False), names):
        try:
            return Path(hub.hf_hub_download(str(source), name, local_files_only=cached))
        except Exception as error:  # of the hub, its HTTP library or the disk
            cause = getattr(error, "strerror", None) or type(error).__name__
    problem = f"no such file or folder, and the hub gave no {' or '.join(names)} ({cause})"
    raise UserError(f"{source}: {problem}; without internet, download it elsewhere and give its path")


def read_pretrained(source: str | Path) -> dict[str, Any]:
    """A checkpoint file; or the tensors of a transformers model, with its settings under `config.json`."""
    path = find_pretrained(source, "model.safetensors", "pytorch_model.bin")
    checkpoint = read_checkpoint(path)
    if not Path(source).expanduser().is_file():
        checkpoint["config.json"] = read_json(find_pretrained(source, "config.json"))
    elif (path.parent / "config.json").is_file():
        checkpoint["config.json"] = read_json(path.parent / "config.json")
    return checkpoint
