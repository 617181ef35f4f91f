"""Anyone's checkpoint files, read without running their code, and the renaming of their tensors."""

import io
import re
import zipfile
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from formats.errors import UserError, as_user_error, import_optional, require

CHECKPOINT_FORMAT = 1  # of ours; docs/cluster.md lists its keys


class _IgnoredArray:
    def __init__(self, *_: object) -> None: ...
    def __setstate__(self, _: object) -> None: ...


class _IgnoredObject:
    def __new__(cls, *_: object) -> Any:
        return OrderedDict()  # the safe unpickler fills no other kind of mapping


def _load_safely(file: Path | io.BytesIO, zipped: bool, lazily: bool = False) -> Any:
    unsafe = torch.serialization.get_unsafe_globals_in_checkpoint(file) if zipped else []
    stubs: list[Any] = [(_IgnoredArray if name.startswith("numpy") else _IgnoredObject, name) for name in unsafe]
    if isinstance(file, io.BytesIO):
        file.seek(0)
    with torch.serialization.safe_globals(stubs):
        return torch.load(file, map_location="cpu", weights_only=True, mmap=lazily)


def _load_torchscript(archive: zipfile.ZipFile) -> dict[str, Tensor]:
    """torch.jit.load would run the archive's code. Without that code, it is a checkpoint of nested objects."""

    def tensors(module: Any, prefix: str) -> Iterator[tuple[str, Tensor]]:
        for name, value in vars(module).items():
            if isinstance(value, Tensor):
                yield prefix + name, value.detach()
            elif isinstance(value, OrderedDict):
                yield from tensors(value, f"{prefix}{name}.")

    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as plain:
        for name in archive.namelist():
            if not name.partition("/")[2].startswith(("code/", "constants")):
                plain.writestr(name, archive.read(name))
    buffer.seek(0)
    return dict(tensors(_load_safely(buffer, zipped=True), ""))


def _load_file(path: Path, lazily: bool) -> Any:
    if path.suffix.lower() == ".safetensors":
        return import_optional("safetensors.torch", str(path)).load_file(path)
    if not zipfile.is_zipfile(path):
        return _load_safely(path, zipped=False)
    with zipfile.ZipFile(path) as archive:
        is_torchscript = any(name.endswith("/constants.pkl") for name in archive.namelist())
        return _load_torchscript(archive) if is_torchscript else _load_safely(path, zipped=True, lazily=lazily)


def read_checkpoint(path: Path, lazily: bool = False) -> dict[str, Any]:
    """Objects other than tensors and containers are left out. `lazily` reads a tensor only when it is used."""
    require(path.is_file(), f"{path}: no such file")
    try:
        checkpoint = _load_file(path, lazily)
    except UserError:
        raise
    except Exception as error:  # a damaged pickle can raise anything
        cause = f"truncated, of another format, or holding code ({type(error).__name__})"
        raise UserError(f"{path}: cannot be read safely as a checkpoint: it is {cause}") from None
    require(isinstance(checkpoint, dict), f"{path}: holds no dictionary of weights")
    if is_ours(checkpoint):
        require(checkpoint["format"] <= CHECKPOINT_FORMAT, f"{path}: format {checkpoint['format']} needs newer code")
    return checkpoint


def is_ours(checkpoint: Mapping[str, Any]) -> bool:
    return isinstance(checkpoint.get("format"), int) and {"config", "step", "model"} <= checkpoint.keys()


def find_weights(checkpoint: Mapping[str, Any], key: str) -> dict[str, Tensor]:
    """The tensors under `key`, or at the top, without the prefixes that DDP and torch.compile add."""
    state = checkpoint[key] if isinstance(checkpoint.get(key), Mapping) else checkpoint
    prefix = re.compile(r"^(module\.|_orig_mod\.)+")
    return {prefix.sub("", str(name)): value for name, value in state.items() if isinstance(value, Tensor)}


def rename(name: str, renames: Iterable[tuple[str, Any]]) -> str:
    """A tensor's name after each (pattern, replacement) in turn."""
    for pattern, replacement in renames:
        name = re.sub(pattern, replacement, name)
    return name


def join_qkv(state: dict[str, Tensor], source: object) -> None:
    """Replace the layers named q, k and v by one named qkv."""
    with as_user_error(f"{source}: queries, keys and values do not fit together", KeyError, RuntimeError):
        for name in [name for name in state if ".q." in name]:
            parts = [state.pop(name.replace(".q.", f".{letter}.")) for letter in "qkv"]
            state[name.replace(".q.", ".qkv.")] = torch.cat(parts)
