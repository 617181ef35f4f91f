"""Test sets for classifying images: a folder of class folders, or shards with a .cls file for each image."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset

from formats.dataset_paths import describe, look_in
from formats.errors import UserError, require
from formats.files import CONFIGS
from formats.images import list_images
from formats.resizing import centre_crop
from formats.samples import Listed, Record
from formats.shards import Shard
from formats.text import read_labels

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
        return centre_crop(sample.image, self.size), int(text)


def _find_names(class_names: str, root: Path, is_imagenet: bool) -> Path | None:
    if class_names:
        return IMAGENET_NAMES if class_names == "imagenet" else Path(class_names).expanduser()
    if beside := look_in(root, ["classes.txt"]):
        return beside[0]
    return IMAGENET_NAMES if is_imagenet else None


def _read_folders(root: Path, size: Sequence[int], class_names: str) -> ClassSet:
    files = list_images(root)
    are_in_folders = files and all(path.parent != root for path in files)
    require(are_in_folders, f"classification: {root} should hold tar shards, or images in class folders")
    folder_of = {path: path.relative_to(root).parts[0] for path in files}
    folders = sorted(set(folder_of.values()))
    numbers = {folder: str(number) for number, folder in enumerate(folders)}
    samples = Listed(Record(str(path), [numbers[folder]]) for path, folder in folder_of.items())
    classes = [folder.replace("_", " ") for folder in folders]
    is_imagenet = all(re.fullmatch(r"n\d{8}", folder) for folder in folders)
    if file := _find_names(class_names, root, is_imagenet):
        names = list(read_labels(file).values())
        require(len(names) == len(folders), f"class_names: {file} has {len(names)} names for {len(folders)} folders")
        if {name.replace("_", " ") for name in names} != set(classes):  # the folders' names may be in any order
            classes = names
    return ClassSet(samples, classes, size)


def _read_shards(paths: Sequence[Path], shards: Sequence[Shard], size: Sequence[int], class_names: str) -> ClassSet:
    require(shards, f"classification: {paths[0]} is neither a tar shard nor a folder of class folders")
    require(any(len(shard) for shard in shards), f"classification: {describe(paths)} holds no images")
    file = _find_names(class_names, paths[0].parent, is_imagenet="imagenet" in paths[0].name.lower())
    if not file:
        raise UserError(f"class_names: give a file, or `imagenet`, to name the classes of {describe(paths)}")
    names = read_labels(file)
    require(max(names) == len(names) - 1, f"class_names: {file} should count its classes from 0")
    return ClassSet(ConcatDataset(shards), list(names.values()), size)  # type: ignore[arg-type]


def read_class_set(
    paths: Sequence[Path], shards: Sequence[Shard], size: Sequence[int], class_names: str = ""
) -> ClassSet:
    """One folder, or the indexed `shards` at those paths. `class_names` is a file or `imagenet`."""
    if paths[0].is_dir():
        return _read_folders(paths[0], size, class_names)
    return _read_shards(paths, shards, size, class_names)
