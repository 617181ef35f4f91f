"""Writing into a folder that may hold the user's own files, and earlier results."""

import contextlib
import csv
import hashlib
import io
import itertools
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from formats.errors import UserError, as_user_error, notes
from formats.files import append_text, write_text
from formats.text import read_json, read_text

MANIFEST = ".written"  # the hashes of what `write_copies` has written in a folder
RESULT_KEYS = ("overlay", "strip", "timeline", "mask", "picture", "submission", "sample")  # which name files
FEATURE_FILES = ("features.npy", "segment_features.npy")
SAMPLE_COLUMNS = '"file","truth","prediction","error"'  # with which samples.csv begins


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _may_replace(folder: Path, texts: Mapping[str, str]) -> bool:
    """Whether each of these files is absent, has that text already, or is as we left it."""
    ours = read_text(folder / MANIFEST).split() if (folder / MANIFEST).exists() else []
    present = {name: (folder / name).read_bytes() for name in texts if (folder / name).exists()}
    return all(content == texts[name].encode() or _digest(content) in ours for name, content in present.items())


def write_copies(folder: Path, texts: Mapping[str, str]) -> None:
    """Write these files together: in the folder or, if one there was made or changed by someone else, in launch/."""
    with as_user_error(folder, OSError):
        if not _may_replace(folder, texts):
            notes.warning(f"{folder} holds another config or code, which stays; this launch's are in launch/")
            write_copies(folder / "launch", texts)
            return
        paths = {folder / name: text for name, text in texts.items()}
        changed = {path: text for path, text in paths.items() if not path.exists() or read_text(path) != text}
        for path in changed:
            path.parent.mkdir(parents=True, exist_ok=True)
    append_text(folder / MANIFEST, "".join(f"\n{_digest(text.encode())}" for text in changed.values()))
    for path, text in changed.items():
        write_text(path, text)


def set_aside(path: Path) -> Path:
    """Give the file the first free name such as metrics.1.json."""
    names = (path.with_suffix(f".{number}{path.suffix}") for number in itertools.count(1))
    target = next(name for name in names if not name.exists())
    with as_user_error(path, OSError):
        path.rename(target)
    notes.warning(f"the earlier {path} is now {target.name}")
    return target


def _as_text(cell: object) -> object:
    """A spreadsheet would take a text that begins with one of these for a formula."""
    return f"'{cell}" if isinstance(cell, str) and re.match(r"\s*[=+@-]", cell) else cell


def write_table(path: Path, rows: Iterable[Iterable[object]]) -> None:
    text = io.StringIO()
    csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerows(map(_as_text, row) for row in rows)
    write_text(path, text.getvalue())


def write_samples(folder: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    """samples.csv, with the largest `error` first. A table of the user's that has this name gets another."""
    path = folder / "samples.csv"
    if path.exists() and not path.read_bytes().startswith(SAMPLE_COLUMNS.encode()):
        set_aside(path)
    write_table(path, [rows[0].keys(), *(row.values() for row in sorted(rows, key=lambda row: -row["error"]))])


def files_named(rows: Iterable[Mapping[str, Any]], folder: Path) -> set[Path]:
    """The files in the folder that rows of predictions name as their results."""
    texts = [row[key] for row in rows for key in RESULT_KEYS if key in row]
    paths = (folder / os.path.basename(text) for text in texts)  # the folder may have moved
    return {path for path in paths if os.path.isfile(path)}


def earlier_predictions(folder: Path) -> set[Path] | None:
    """The files that belong to the folder's predictions.json. None if there is none, or it is not ours."""
    with contextlib.suppress(UserError, AttributeError, TypeError):
        wanted = {"file", "error", *RESULT_KEYS}  # the rest may be large
        rows = read_json(folder / "predictions.json", object_hook=lambda row: {k: row[k] for k in wanted & row.keys()})
        if rows and all("file" in row and row.keys() & {"error", *RESULT_KEYS} for row in rows):
            features = [folder / name for name in FEATURE_FILES] if any("strip" in row for row in rows) else ()
            return {*files_named(rows, folder), *filter(Path.exists, features)}
    return None
