"""Which files a config's key names: shell patterns, and the names under which datasets of captions and masks come."""

import glob
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from formats.caption_files import folder_lists
from formats.errors import notes, preview, require
from formats.files import is_visible, list_files, note_left_out
from formats.splits import for_use, splits_among

REID_FILES = "{reid_raw,icfg-pedes,icfg_pedes,data_captions}.json"
# What each key looks for in a folder, in this order and in any letter case. The first pattern that matches is taken.
KNOWN_NAMES = {
    "train_data": [
        REID_FILES,
        "{,annotations/}captions_train*.json",
        "*.tar",
        "train.?sv",
        "{,annotations/}dataset_*.json",
        "{,*/}*.token{,.txt}",
        "captions.txt",
        "flickr30k_images/results.csv",
        "*.?sv",
    ],
    "classification": ["imagenet_shards/*val*.tar", "imagenet/val"],
    "segmentation": [
        "segmentationclasscontext",
        "trainval_merged.json",
        "{,voc2012/,vocdevkit/voc2012/}segmentationclass",
        "{,vocdevkit/}voc2010/segmentationclasscontext",
        "{,vocdevkit/}voc2010/trainval_merged.json",
        "annotations/val2017",
        "stuffthingmaps*/val2017",
        "masks",
        "{,adechallengedata2016/}annotations/validation",
        "{,gtfine_trainvaltest/}gtfine/val",
    ],
    "retrieval": [REID_FILES, "{,annotations/}captions_val*.json", "val.?sv"],
}


def expand_braces(pattern: str) -> Iterator[str]:
    """As a shell does: {a,b}, and {08..010}, whose leading zeros pad every number to the longer bound."""
    match = re.search(r"\{(?:(\d+)\.\.(\d+)|([^{}]*,[^{}]*))\}", pattern)
    if not match:
        yield pattern
        return
    first, last, listed = match.groups()
    if listed:
        options: Iterable[str] = listed.split(",")
    else:
        require(int(first) <= int(last), f"{pattern}: the range runs backwards")
        digits = max(len(first), len(last)) if re.search(r"\b0\d", match[0]) else 0
        options = (str(number).zfill(digits) for number in range(int(first), int(last) + 1))
    for option in options:
        yield from expand_braces(pattern[: match.start()] + option + pattern[match.end() :])


def look_in(folder: Path, patterns: Iterable[str]) -> list[Path]:
    """The matches of the first pattern that has any, in any letter case."""
    for pattern in patterns:
        names = []
        for expanded in expand_braces(pattern):
            any_case = re.sub("[a-z]", lambda letter: f"[{letter[0]}{letter[0].upper()}]", expanded)
            names += glob.glob(any_case, root_dir=folder)
        if names:
            return [folder / name for name in sorted(names)]
    return []


def _matches(folder: Path, pattern: str) -> list[Path]:
    if (folder / pattern).exists():
        return [folder / pattern]
    return [folder / name for name in sorted(glob.glob(pattern, root_dir=folder))]


def _for_use(files: Sequence[Path], use: str, folder: Path) -> list[Path]:
    """Of a folder's files, those whose names say that they are for this use; else those whose names say nothing."""
    groups = [[file for file in files if split in splits_among(file.stem)] for split in for_use(use)]
    groups.append([file for file in files if not splits_among(file.stem)])
    kept = next(filter(None, groups), [])
    kind = "test" if use == "train" else "training"
    require(kept, f"{folder} holds only {kind} files, such as {files[0].name}; to use them all the same, name them")
    note_left_out(folder, sorted(set(files) - set(kept)), f"not named for {use}")
    return kept


def _resolve(key: str, pattern: str, root: Path, known: Sequence[str]) -> Iterator[Path]:
    """What the pattern names, from `root` or the current folder. A folder gives the `known` files in it."""
    wanted = known if key == "segmentation" else [*known, "*.tar"]
    for name in expand_braces(os.path.expanduser(pattern)):
        found = _matches(root, name) or _matches(Path(), name)
        require(found, f"{key}: {root / name}: no such file or folder")
        for path in found:
            inside = look_in(path, wanted)
            if inside and key != "segmentation":
                inside = _for_use(inside, "train" if key in ("data", "train_data") else "val", path)
            if not (inside or path.is_file() or key == "classification"):  # which takes a folder of class folders
                has_pairs = key != "segmentation" and folder_lists(list_files(path)) is not None
                others = "" if key == "segmentation" else ", metadata.jsonl, parquet, or images with .txt files"
                require(has_pairs, f"{key}: {path} holds none of {', '.join(known)}{others}")
            yield from inside or [path]


def find_dataset(key: str, value: str | Sequence[str], data: str) -> list[Path]:
    """The files or folders for a key of KNOWN_NAMES. All that `value` names must exist; `auto` looks in `data`."""
    root = Path(data).expanduser()
    known = KNOWN_NAMES[key]
    if value != "auto":
        patterns = [value] if isinstance(value, str) else value
        return [path for pattern in patterns if pattern for path in _resolve(key, pattern, root, known)]
    if not data:
        return []
    if key == "train_data":
        return list(_resolve("data", data, Path(), known))
    return look_in(root, known)


def without_test_files(paths: Sequence[Path], tested: Sequence[Path], data: str) -> list[Path]:
    """The one training set among the files that were found in `data`. A ReID file holds all splits, so it stays."""
    kept = [path for path in paths if path not in tested or look_in(path.parent, [REID_FILES]) == [path]]
    require(kept, f"data: {data} holds only test files; to train on them, name them in train_data")
    require_one_dataset("train_data", kept)
    return kept


def follow_data(value: str | Sequence[str], old: Path, new: Path) -> str | list[str] | None:
    """A key's paths, which were given with the `old` data folder, in the `new` one. None unless all are there."""
    moved = []
    for text in [value] if isinstance(value, str) else value:
        path = Path(text).expanduser()
        inside = path.resolve().relative_to(old) if path.resolve().is_relative_to(old) else path
        if inside.is_absolute() or not _matches(new, next(expand_braces(str(inside)))):
            return None
        moved.append(str(new.absolute() / inside))
    return moved[0] if isinstance(value, str) else moved


def is_shard(path: Path) -> bool:
    return path.name.lower().endswith((".tar", ".tar.gz", ".tgz"))  # a compressed one is refused as such


def require_one_dataset(key: str, paths: Sequence[Path]) -> None:
    require(len(paths) == 1 or all(map(is_shard, paths)), f"{key}: name one of {', '.join(map(str, paths[:4]))}")


def note_unused(data: Path, used: Iterable[Path | str]) -> None:
    """Name the other datasets' files and the folders at the top of `data` that nothing is read from."""
    tops = {os.path.relpath(path, top).split(os.sep)[0] for path in used for top in (data, data.resolve())}
    entries = sorted(path for path in data.iterdir() if is_visible(path.name) and path.name not in tops)
    names = [path.name for path in entries if path.is_dir() or is_shard(path) or path.match("*.[ct]sv")]
    if names:
        notes.warning(f"{data}: {len(names)} folders, shards or tables are not read: {preview(names)}")


def describe(paths: Sequence[Path]) -> str:
    return f"{paths[0]} and {len(paths) - 1} more" if len(paths) > 1 else str(paths[0])
