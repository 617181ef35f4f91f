"""Test sets for classifying images: a folder of class folders, or shards with a .cls file for each image."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset

from formats.census import Census, file_items
from formats.dataset_paths import describe, look_in
from formats.errors import UserError, notes, preview, require
from formats.files import CONFIGS
from formats.images import list_images
from formats.labels import name_folders, read_labels
from formats.resizing import centre_crop
from formats.samples import Listed, Record
from formats.shards import Shard, shard_items
from formats.splits import split_named

IMAGENET_NAMES = CONFIGS / "classes/imagenet.txt"


@dataclass
class ClassSet:
    samples: Any  # each one's text is the number of its class
    classes: list[str]
    size: Sequence[int]  # height and width of the centre crop

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        sample = self.samples[index]
        (text,) = sample.texts
        is_known = text.strip().isdecimal() and int(text) < len(self.classes)
        require(is_known, f"classification: image {index} has the class {text!r:.40}, which has no name")
        return centre_crop(sample.photo.read(), self.size), int(text)


def _find_names(class_names: str, root: Path, is_imagenet: bool) -> Path | None:
    if class_names:
        return IMAGENET_NAMES if class_names == "imagenet" else Path(class_names).expanduser()
    if beside := look_in(root, ["classes.txt"]):
        return beside[0]
    return IMAGENET_NAMES if is_imagenet else None


def _read_folders(root: Path, class_names: str, census: Census) -> tuple[Listed, list[str]]:
    files = list_images(root)
    are_in_folders = files and all(path.parent != root for path in files)
    require(are_in_folders, f"classification: {root} should hold tar shards, or images in class folders")
    folder_of = {path: path.relative_to(root).parts[0] for path in files}
    folders = sorted(set(folder_of.values()))
    splits = [folder for folder in folders if split_named(folder)]
    is_divided = len(splits) > 1 or splits == folders
    require(not is_divided, f"classification: {root} holds the splits {', '.join(splits)}; name the one to score")
    numbers = {folder: str(number) for number, folder in enumerate(folders)}
    records = [Record(str(path), [numbers[folder]]) for path, folder in folder_of.items()]
    classes = [folder.replace("_", " ") for folder in folders]
    is_imagenet = all(re.fullmatch(r"n\d{8}", folder) for folder in folders)
    if file := _find_names(class_names, root, is_imagenet):
        classes = name_folders(file, folders)
    notes.warning(f"classification: {len(folders)} classes: {preview(map('{}/ is {}'.format, folders, classes))}")
    labels = (classes[int(record.texts[0])] for record in records)
    is_new = census.add_test(file_items(root, files, labels), "classification")
    return Listed(itertools.compress(records, is_new)), classes


def _read_shards(
    paths: Sequence[Path], shards: Sequence[Shard], class_names: str, census: Census
) -> tuple[ConcatDataset, list[str]]:
    require(shards, f"classification: {paths[0]} is neither a tar shard nor a folder of class folders")
    require(any(len(shard) for shard in shards), f"classification: {describe(paths)} holds no images")
    file = _find_names(class_names, paths[0].parent, is_imagenet="imagenet" in paths[0].name.lower())
    if not file:
        raise UserError(f"class_names: give a file, or `imagenet`, to name the classes of {describe(paths)}")
    names = read_labels(file)
    require(max(names) == len(names) - 1, f"class_names: {file} should count its classes from 0")
    if file != IMAGENET_NAMES:
        texts = (shard.text(number).strip() for shard in reversed(shards) for number in range(len(shard)))
        names.require_no_title(int(text) for text in texts if text.isdecimal())
    is_new = census.add_test(shard_items(shards), "classification")
    notes.warning(f"classification: {len(names)} classes: {preview(names.values())}")
    kept: list[Any] = list(itertools.compress(shards, is_new))
    return ConcatDataset(kept), list(names.values())


def read_class_set(
    paths: Sequence[Path],
    shards: Sequence[Shard],
    size: Sequence[int],
    class_names: str,
    census: Census,
) -> ClassSet:
    """One folder, or the indexed `shards` at those paths. `class_names` is a file, `imagenet`, or empty."""
    if paths[0].is_dir():
        return ClassSet(*_read_folders(paths[0], class_names, census), size)
    return ClassSet(*_read_shards(paths, shards, class_names, census), size)
