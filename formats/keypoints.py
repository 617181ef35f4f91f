"""Lists of any object's keypoints: COCO's JSON, as Roboflow and CVAT also export it, and tables of x and y."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from formats.errors import as_user_error, notes, preview, require
from formats.face_crops import square_around
from formats.faces import Face, parse_points
from formats.files import in_either_case, note_left_out
from formats.splits import split_named, splits_among
from formats.text import read_json, read_table

IMAGE_COLUMN = "image|image_name|image_path|file|file_name|filename|filepath|path|name"
OTHER_SIDE = {"left": "right", "right": "left", "l": "r", "r": "l"}
Finder = Callable[[Collection[str]], Path]  # the names that a list gives its pictures -> the folder that they start at


def picture_finder(listing: Path, root: Path, files: Sequence[Path]) -> Finder:
    """Looks among the `files` below `root`. Splits often reuse names, so a folder of the list's own split wins."""
    splits = splits_among(str(listing.relative_to(root)))

    def find(names: Collection[str]) -> Path:
        wanted = {PurePath(name).stem: PurePath(name).with_suffix("").parts for name in sorted(names)[:100]}
        counts: Counter[Path] = Counter()
        for file in files:
            if (parts := wanted.get(file.stem)) and file.with_suffix("").parts[-len(parts) :] == parts:
                is_picture = file.suffix.lower() not in (".txt", ".json", ".xml")
                counts[file.parents[len(parts) - 1]] += is_picture

        def rank(folder: Path) -> tuple[bool, bool, int]:
            is_near = folder.is_relative_to(root) and bool(splits & splits_among(str(folder.relative_to(root))))
            return is_near, listing.parent in (folder, folder.parent), counts[folder]

        best, *others = sorted(+counts, key=rank, reverse=True) or [listing.parent]
        if others:
            require(rank(best) > rank(others[0]), f"{listing}: its pictures could be those in {best} or in {others[0]}")
        return best

    return find


def _skeleton(category: Mapping[str, Any]) -> list[list[int]]:
    """From 0. COCO counts from 1, but some tools do not."""
    lines = [list(map(int, line)) for line in category.get("skeleton") or []]
    first = 0 if any(0 in line for line in lines) else 1
    return [[index - first for index in line] for line in lines if len(set(line)) > 1]


def read_coco(path: Path, find: Finder) -> list[Face]:
    """None, if the file is no list of keypoints."""
    loaded = read_json(path)
    if not (isinstance(loaded, dict) and loaded.keys() >= {"images", "annotations"}):
        return []
    with as_user_error(f"{path}: not COCO's keypoints", KeyError, TypeError, ValueError, AttributeError):
        return _coco_faces(path, loaded, find)


def _coco_faces(path: Path, loaded: Mapping[str, Any], find: Finder) -> list[Face]:
    images = {image["id"]: image for image in loaded["images"]}
    names = {number: image["file_name"].replace("\\", "/") for number, image in images.items()}
    annotations = [annotation for annotation in loaded["annotations"] if annotation.get("keypoints")]
    if not annotations:
        return []
    used = {annotation.get("category_id") for annotation in annotations}
    categories = [category for category in loaded.get("categories", []) if category["id"] in used] or [{}]
    is_one_kind = all(category.get("keypoints") == categories[0].get("keypoints") for category in categories)
    kinds = preview(category.get("name") for category in categories)
    require(is_one_kind, f"{path}: its categories ({kinds}) have different keypoints; keep those of one kind")
    point_names = list(map(str, categories[0].get("keypoints") or []))
    skeleton = _skeleton(categories[0])
    folder = find(names.values())
    faces = []
    for number, annotation in enumerate(annotations):
        source = f"{path}: annotation {annotation.get('id', number)}"
        count = len(point_names) or len(annotations[0]["keypoints"]) // 3
        numbers = np.array(annotation["keypoints"], dtype=float)
        require(numbers.size == 3 * count, f"{source}: expected x, y and visibility of {count} points")
        triples = numbers.reshape(-1, 3)
        points = np.where(triples[:, 2:] > 0, triples[:, :2], np.nan)  # 1 is covered, but labelled
        require(np.isfinite(points[triples[:, 2] > 0]).all(), f"{source}: a labelled point is not finite")
        require(annotation["image_id"] in images, f"{source}: its image_id is not among the images")
        image = images[annotation["image_id"]]
        face = Face.around(in_either_case(folder / names[image["id"]]), points, names=point_names, skeleton=skeleton)
        left, top, width, height = map(float, annotation.get("bbox") or (0, 0, 0, 0))
        if min(width, height) > 0:
            face.labelled_box = square_around(left, top, left + width, top + height)
        if image.get("width") and image.get("height"):
            face.size = int(image["width"]), int(image["height"])
        faces.append(face)
    labelled = {annotation["image_id"] for annotation in annotations}
    note_left_out(path, [name for number, name in names.items() if number not in labelled], "having no keypoints")
    return faces


def _point_columns(header: Sequence[str]) -> dict[str, dict[str, str]]:
    """By point and then by x, y or v: columns such as `x0`, `y_12` and `left_eye_x`."""
    columns: dict[str, dict[str, str]] = defaultdict(dict)
    for column in header:
        if match := re.fullmatch(r"(?P<axis>[xyv])[_.-]?(?P<point>\d+)", column) or re.fullmatch(
            r"(?P<point>.+)[_.-](?P<axis>[xyv])", column
        ):
            columns[match["point"]][match["axis"]] = column
    if all(point.isdecimal() for point in columns):  # in any order: a sorted header has x10 before x2
        return {point: columns[point] for point in sorted(columns, key=int)}
    return columns


def read_point_table(path: Path, find: Finder) -> list[Face]:
    """None, if the file has no such header. Coordinates are pixels from 0."""
    rows = read_table(path, IMAGE_COLUMN)
    columns = _point_columns(list(rows[0][1])) if rows else {}
    if not (rows and columns):
        return []
    for point, axes in columns.items():
        require(axes.keys() >= {"x", "y"}, f"{path}: point {point} needs a column for x and one for y")
    used = {"image", "split", *(column for axes in columns.values() for column in axes.values())}
    if unused := [column for column in rows[0][1] if column and column not in used]:
        notes.warning(f"{path}: the columns {preview(unused)} are not read")
    names = [] if all(point.isdigit() for point in columns) else list(columns)
    pictures = [cells["image"].replace("\\", "/") for _, cells in rows]
    folder = find(set(filter(None, pictures)))
    faces = []
    for (source, cells), picture in zip(rows, pictures, strict=True):
        require(picture, f"{source}: names no image")
        fields = []
        for axes in columns.values():
            is_hidden = "v" in axes and cells[axes["v"]].lower() in ("0", "0.0", "false")
            fields += ["nan" if is_hidden else cells[axes[axis]].replace(",", ".") or "nan" for axis in "xy"]
        face = Face.around(in_either_case(folder / picture), parse_points(fields, 0, source), names=names)
        if cells.get("split"):
            face.split = split_named(cells["split"])
            require(face.split, f"{source}: split: expected train, val or test, got {cells['split']!r}")
        faces.append(face)
    are_fractions = not any((face.points > 1.5).any() for face in faces)
    require(not are_fractions, f"{path}: no coordinate is above 1.5; give them in pixels, not as fractions")
    return faces


def mirror_pairs(names: Sequence[str]) -> list[list[int]]:
    """Points such as `left_eye` and `right_eye`, or `LWrist` and `RWrist`. None, if any lacks its partner."""
    words = [tuple(map(str.lower, re.findall(r"(?i:left|right)|[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", n))) for n in names]
    mirrored = [tuple(OTHER_SIDE.get(word, word) for word in name) for name in words]
    if len(set(words)) < len(words) or set(mirrored) != set(words):
        return []
    return [[index, words.index(name)] for index, name in enumerate(mirrored) if index < words.index(name)]


def describe_points(face: Face) -> dict[str, Any]:
    """As the keys of STAR's config."""
    return {
        "points": len(face.points),
        "names": list(face.names),
        "edges": list(face.skeleton),
        "flip_pairs": mirror_pairs(face.names),
    }
