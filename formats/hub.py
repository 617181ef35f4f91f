"""Pretrained models: a file, a folder, or an id on the Hugging Face hub."""

import hashlib
import itertools
import os
import re
from pathlib import Path
from typing import Any

from formats.checkpoints import read_checkpoint
from formats.errors import UserError, as_user_error, import_optional, require
from formats.text import read_json

OPENAI_CLIP = "openai/clip-vit-base-patch16"
OPEN_CLIP_CONFIG = "open_clip_config.json"
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
OPEN_CLIP_FILES = ("open_clip_model.safetensors", "open_clip_pytorch_model.bin")
FILE_SUFFIXES = (".pt", ".pth", ".pkl", ".bin", ".ckpt", ".safetensors", ".json", ".gz", ".onnx")  # end no hub id


def find_pretrained(source: str | Path, *names: str) -> Path:
    """`source` if it is a file; else the first of `names` in that folder, or in that model of the hub."""
    path = Path(source).expanduser()
    if path.is_dir():
        present = [path / name for name in names if (path / name).is_file()]
        require(present, f"{path}: holds no {' or '.join(names[:2])}")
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
    problem = f"no such file or folder, and the hub gave no {' or '.join(names[:2])} ({cause})"
    raise UserError(f"{source}: {problem}; without internet, download it elsewhere and give its path")


def _weight_files(source: str | Path) -> list[Path]:
    """One file, or the shards that an index lists."""
    path = find_pretrained(source, *WEIGHT_FILES, *(f"{name}.index.json" for name in WEIGHT_FILES), *OPEN_CLIP_FILES)
    if not path.name.endswith(".index.json"):
        return [path]
    with as_user_error(f"{path}: not an index of weights", KeyError, TypeError, AttributeError):
        names = sorted({os.path.basename(name) for name in read_json(path)["weight_map"].values()})
    return [find_pretrained(path.parent if Path(source).expanduser().is_file() else source, name) for name in names]


def read_pretrained(source: str | Path) -> dict[str, Any]:
    """A checkpoint file, or a model's tensors. Its config, or any beside the file, is there under the file's name."""
    checkpoint = {}
    for path in _weight_files(source):
        checkpoint.update(read_checkpoint(path))
    if not Path(source).expanduser().is_file():
        name = OPEN_CLIP_CONFIG if path.name in OPEN_CLIP_FILES else "config.json"
        return checkpoint | {name: read_json(find_pretrained(source, name))}
    beside = [path.parent / name for name in ("config.json", OPEN_CLIP_CONFIG)]
    return checkpoint | {file.name: read_json(file) for file in beside if file.is_file()}


def weights_digest(source: str) -> str | None:
    """A hash of the weights in a file or a folder. None if there is no such thing here, as for a hub id."""
    if not (source and Path(source).expanduser().exists()):
        return None
    digest = hashlib.sha256()
    for path in _weight_files(source):
        with as_user_error(path, OSError), path.open("rb") as file:
            hashlib.file_digest(file, lambda: digest)
    return digest.hexdigest()
