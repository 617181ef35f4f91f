"""Finding files, and writing them so that a crash leaves none half written."""

import contextlib
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from formats.errors import as_user_error, notes

ROOT = Path(__file__).parent.parent
# A wheel installs configs/ under a name that no other package has; see pyproject.toml.
CONFIGS = ROOT / "single_file_vision_configs" if (ROOT / "single_file_vision_configs").is_dir() else ROOT / "configs"


def in_either_case(path: Path) -> Path:
    """The path; or, where only that exists, the same with its suffix in the other letter case."""
    if os.path.exists(path):
        return path
    other = path.parent / (path.stem + path.suffix.swapcase())
    return other if os.path.exists(other) else path


def find_config_file(name: str, suffix: str = "", folder: Path = Path()) -> Path:
    """The user's file of that name in `folder`; if there is none, the one in configs/, with or without the suffix."""
    path = folder / os.path.expanduser(name)
    candidates = [path, CONFIGS / name, CONFIGS / (name + suffix), CONFIGS / name.removeprefix("configs/")]
    return next(filter(os.path.isfile, candidates), path)


def is_visible(name: str) -> bool:
    """Not hidden, and not what macOS or a file system adds, such as `._photo.jpg`."""
    return not name.startswith((".", "__MACOSX", "lost+found"))


def is_loop(folder: Path) -> bool:
    """Whether it is a link to a folder above itself."""
    return folder.is_symlink() and any(map(folder.samefile, folder.absolute().parents))


def list_files(folder: Path) -> list[Path]:
    """Every visible file below a folder, sorted, and through links."""

    def walk(parent: Path) -> Iterator[Path]:
        with as_user_error(parent, OSError), os.scandir(parent) as listing:
            entries = [entry for entry in listing if is_visible(entry.name)]
        for entry in entries:
            if not entry.is_dir():
                yield Path(entry)
            elif not is_loop(Path(entry)):
                yield from walk(Path(entry))

    return sorted(walk(folder)) if folder.is_dir() else []


def note_left_out(place: object, files: Sequence[str | Path], what: str) -> None:
    if files:
        notes.warning(f"{place}: {len(files)} files are left out as {what}, such as {files[0]}")


@contextlib.contextmanager
def atomic_write(path: Path, shared: bool = False) -> Iterator[BinaryIO]:
    """Whatever happens, `path` keeps its old content or has all of the new. Others may be writing a `shared` one."""
    writer = os.urandom(8).hex() if shared else ""
    partial = path.with_name(f".{path.name}{writer}.partial")
    with as_user_error(path, OSError):
        try:
            with partial.open("w+b") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        except RuntimeError as error:  # torch.save hides a full disk behind its failure to close the archive
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None
        finally:
            partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as file:
        file.write(text.encode(errors="backslashreplace"))  # file names need not be UTF-8


def append_text(path: Path, text: str) -> None:
    with as_user_error(path, OSError), path.open("a", encoding="utf-8", errors="replace") as file:
        file.write(text)


def to_json(value: Any, indent: int | None = None) -> str:
    """JSON has no NaN or infinity; they become null."""
    finite = json.loads(json.dumps(value), parse_constant=lambda _: None)
    return json.dumps(finite, indent=indent) + "\n"


def write_json(path: Path, value: Any) -> None:
    write_text(path, to_json(value, indent=1))
