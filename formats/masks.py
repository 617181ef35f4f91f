"""Test sets for segmentation: Pascal VOC and Context, COCO-Object, ADE20K, Cityscapes, and images/ with masks/."""

import itertools
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from formats.census import Census, file_items
from formats.dataset_paths import look_in
from formats.errors import as_user_error, import_optional, notes, preview, require
from formats.files import CONFIGS, in_either_case, list_files, note_left_out
from formats.images import list_images, open_image, read_image, upright
from formats.labels import Labels, read_labels
from formats.text import read_json, read_lines, read_table

# Labels of pixels that have no class.
IGNORED = -1
UNKNOWN = -2

NAME_FILES = ["classes.txt", "class_names.txt", "labels.txt", "labelmap.txt"]
LAYOUTS = {"segmentationclass": "voc", "val2017": "coco", "masks": "", "validation": "ade", "val": "cityscapes"}
IMAGE_FOLDERS = {  # from two levels above the masks
    "coco": ["images/val2017", "val2017"],
    "ade": ["images/validation"],
    "cityscapes": ["{,../}{,leftimg8bit_trainvaltest/}leftimg8bit/val"],
}
Segments = list[tuple[int, Any]]  # of an image in Context's JSON: (category, run-length code)


def has_background(classes: Sequence[str]) -> bool:
    return classes[0].strip("_").lower() == "background"


def without_background(classes: Sequence[str]) -> Sequence[str]:
    return classes[1:] if has_background(classes) else classes


@dataclass
class MaskSet:
    dataset: str  # voc, context, coco, ade, cityscapes, or empty for a user's
    images: list[Path]
    masks: Sequence[Path | Segments]
    classes: list[str]
    labels: np.ndarray  # by the value in a mask

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """Pixels (H, W, 3) and labels (H, W)."""
        image = self.images[index]
        mask = self.masks[index]
        pixels = np.array(read_image(image))
        if isinstance(mask, Path):
            values = _read_values(mask)
            require(values.shape == pixels.shape[:2], f"{mask}: its size is not that of {image}")
        else:
            values = _paint_segments(mask, pixels.shape[:2], image)
        labels = self.labels[values]
        require(labels.min() > UNKNOWN, f"{mask}: the value {values.flat[labels.argmin()]} has no name in mask_names")
        return pixels, labels

    def distinct_names(self) -> list[str]:
        """Classes that share a name get their label after it."""
        return [f"{name}_{n}" if self.classes.count(name) > 1 else name for n, name in enumerate(self.classes)]


def _read_values(path: Path) -> np.ndarray:
    with open_image(path) as stored:
        require(len(stored.getbands()) == 1, f"{path}: expected a palette or grey image, not {stored.mode}")
        return np.asarray(upright(stored)).astype(np.uint16)


def _paint_segments(segments: Segments, shape: tuple[int, ...], image: Path) -> np.ndarray:
    codes = import_optional("pycocotools.mask", "Context")
    values = np.zeros(shape, np.uint16)
    with as_user_error(f"the mask of {image}", IndexError, ValueError, TypeError, KeyError):
        for category, code in segments:
            values[codes.decode(code) > 0] = category
    return values


def _read_context_json(path: Path) -> tuple[list[Path], list[Segments]]:
    loaded = read_json(path)
    with as_user_error(f"{path}: not Pascal Context's trainval_merged.json", KeyError, TypeError):
        segments = defaultdict(list)
        for segment in loaded["annos_segmentation"]:
            segments[segment["image_id"]].append((segment["category_id"], segment["segmentation"]))
        chosen = [image for image in loaded["images"] if image["phase"] == "val"]
        images = [path.parent / "JPEGImages" / image["file_name"] for image in chosen]
        return images, [segments[image["image_id"]] for image in chosen]


def _find_images(masks: Path, dataset: str) -> list[Path]:
    """The test images that go with a folder of masks."""
    root = masks.parent
    if dataset in ("voc", "context"):
        require(dataset != "voc" or root.name != "VOC2010", f"{root} lacks Context's trainval_merged.json")
        listing = in_either_case(root / "ImageSets" / masks.name.replace("Class", "") / "val.txt")
        return [in_either_case(root / "JPEGImages" / f"{name}.jpg") for _, name in read_lines(listing)]
    folders = look_in(root.parent, IMAGE_FOLDERS[dataset]) if dataset else look_in(root, ["images"])
    require(folders, f"segmentation: found {masks}, but no folder of its images")
    return list_images(folders[0])


def _find_masks(folder: Path, images: Sequence[Path]) -> list[Path]:
    """Each image's is the picture of the same stem: a PNG if there is one. A JPEG would blur its values."""
    files = sorted(list_files(folder), key=lambda path: path.suffix.lower() == ".png")
    by_stem = {path.stem: path for path in files if path.suffix.lower() in (".png", ".bmp", ".tif", ".tiff", ".gif")}
    stems = (image.stem.replace("_leftImg8bit", "_gtFine_labelIds") for image in images)  # as Cityscapes names them
    masks = [by_stem.get(stem, folder / f"{stem}.png") for stem in stems]
    note_left_out(folder, sorted(set(files) - set(masks)), "the masks of no test image")
    return masks


def _label_table(ids: Sequence[int], dataset: str, is_json: bool, ignored: int | None) -> np.ndarray:
    """The label of each value that a mask can hold, given the ids of the classes and any value that is `ignored`."""
    if is_json or dataset == "coco":  # these have more categories than are scored, and the others are background
        labels = np.zeros(2**16, np.int16)
    else:
        labels = np.full(2**16, UNKNOWN, np.int16)
        labels[{"ade": [0], "cityscapes": [*range(34), 255]}.get(dataset, [255] if ignored is None else [])] = IGNORED
    if is_json or dataset in ("", "ade", "cityscapes"):
        values = np.array(ids)
    elif dataset == "coco":  # COCO-Stuff stores a category's id less 1, and 255 where there is none
        values = (np.array(ids) - 1) % 256
    else:
        values = np.arange(len(ids))
    labels[values] = np.arange(len(ids))
    if ignored is not None:
        labels[ignored] = IGNORED
    return labels


def _published_names(root: Path, layout: str) -> Labels:
    """ADE20K comes with its own, each a list of synonyms."""
    if layout != "ade":
        return read_labels(CONFIGS / f"classes/{layout}.txt")
    path = root.parent / "objectInfo150.txt"
    rows = read_table(path, "idx", "name") or []
    return Labels(path, ((source, row["idx"], row["name"].partition(",")[0]) for source, row in rows))


def _is_pascals(root: Path, images: Sequence[Path]) -> bool:
    return all(re.fullmatch(r"20\d\d_\d{6}", image.stem) for image in images) or root.resolve().name.startswith("VOC20")


def _find_names(root: Path, layout: str, mask_names: str, images: Sequence[Path]) -> tuple[str, Labels]:
    """The public dataset that this is, if any, and its classes. Those can be renamed, but not counted otherwise."""
    if layout and mask_names == layout:
        return layout, _published_names(root, layout)
    files = [Path(mask_names).expanduser()] if mask_names else look_in(root, NAME_FILES)
    if not layout:
        return "", read_labels(files[0] if files else root / "classes.txt")
    published = _published_names(root, layout)
    if not files:
        readings = "give mask_names=FILE for classes of your own, or mask_names=voc for Pascal's"
        require(layout != "voc" or _is_pascals(root, images), f"{root} has VOC's layout, but other images: {readings}")
        return layout, published
    names = read_labels(files[0])
    if layout == "voc":  # its masks hold the labels themselves, as a user's do
        return "", names
    require(len(names) == len(published), f"{files[0]}: expected {len(published)} names, as {published.path} has")
    return layout, Labels(files[0], ((files[0], *pair) for pair in zip(published, names.values(), strict=True)))


def read_mask_set(found: Path, mask_names: str, census: Census, ignored: int | None = None) -> MaskSet:
    """`found` is the folder of masks, or Context's JSON; its name tells the layout. `mask_names` may be a file."""
    kind = found.name.lower()
    require(found.is_dir() or kind.endswith(".json"), f"segmentation: {found} is a file; expected a dataset's folder")
    layout = LAYOUTS.get(kind, "context")
    root = found.parent

    masks: Sequence[Any]
    if found.is_file():
        images, masks = _read_context_json(found)
    else:
        images = _find_images(found, layout)
        masks = _find_masks(found, images)
    for path in [*images, *masks]:
        if isinstance(path, Path):
            require(path.is_file(), f"{path}: no such file")
    require(images and len({image.stem for image in images}) == len(images), f"{root}: no images, or two of one name")

    dataset, names = _find_names(root, layout, mask_names, images)
    require(max(*names, ignored or 0) < 2**16, f"{names.path} and ignored_value: expected ids from 0 to 65535")
    if not dataset:
        values = (np.unique(_read_values(mask)).tolist() for mask in masks if isinstance(mask, Path))
        names.require_no_title(itertools.chain.from_iterable(values))
    if dataset in ("", "ade", "cityscapes"):
        names.pop(ignored, None)  # type: ignore[arg-type]
    classes = list(names.values())
    require(classes and without_background(classes), f"{names.path}: names no class but the background")
    notes.warning(f"segmentation: {len(classes)} classes from {names.path}: {preview(classes)}")
    is_new = census.add_test(file_items(root, images, [str(classes)] * len(images)), "segmentation")
    images = list(itertools.compress(images, is_new))
    masks = list(itertools.compress(masks, is_new))
    return MaskSet(dataset, images, masks, classes, _label_table(list(names), dataset, found.is_file(), ignored))
