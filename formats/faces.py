"""Faces with landmarks: WFLW's lists, COFW's .mat files, iBUG's .pts files, and the TSV files of STAR's authors."""

import csv
import functools
import hashlib
import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from PIL import Image

from formats.census import Item, file_items
from formats.errors import UserError, as_user_error, import_optional, notes, preview, require
from formats.face_crops import bounding_square
from formats.files import in_either_case, list_files, note_left_out
from formats.images import is_image, read_image
from formats.text import read_lines, read_text

WFLW_SUBSETS = ("pose", "expression", "illumination", "makeup", "occlusion", "blur")
SUBSETS_300W = {"helen": "common", "lfpw": "common", "ibug": "challenging"}


@dataclass
class Face:
    path: Path  # a photo, or COFW's .mat
    points: np.ndarray  # (P, 2) in the photo's pixels, 0-based; NaN where one is not labelled
    box: np.ndarray  # (3,) the square to crop: centre x, centre y, side
    subsets: Sequence[str] = ()
    mat_index: int | None = None
    spare_box: np.ndarray | None = None  # another square to train on
    # What only some formats state:
    labelled_box: np.ndarray | None = None
    size: tuple[int, int] | None = None  # of the photo
    names: Sequence[str] = ()
    skeleton: Sequence[list[int]] = ()
    split: str | None = None
    video: Path | None = None  # of which the photo is a frame

    @classmethod
    def around(cls, path: Path, points: np.ndarray, **fields: Any) -> Self:
        """Cropped around its points."""
        return cls(path, points, np.ones(3) if np.isnan(points).all() else bounding_square(points), **fields)

    @property
    def is_labelled(self) -> np.ndarray:
        return ~np.isnan(self.points[:, 0])

    @property
    def name(self) -> str:
        return self.path.name if self.mat_index is None else f"face {self.mat_index}"

    def shifted(self, offset: float) -> "Face":
        return replace(self, points=self.points + offset, box=self.box + (offset, offset, 0))

    def photo(self) -> Image.Image:
        photo = read_image(self.path) if self.mat_index is None else self._photo_in_mat()
        points = self.points[self.is_labelled]
        is_inside = ((points >= -1) & (points <= photo.size)).all(1)
        upright = f"which is {photo.width} x {photo.height} as it is shown, after any EXIF rotation"
        require(is_inside.mean() >= 0.5, f"{self.path}: most of its points lie outside the photo, {upright}")
        require(
            self.size in (None, photo.size), f"{self.path}: its labels are for {self.size}, not the photo, {upright}"
        )
        return photo

    def _photo_in_mat(self) -> Image.Image:
        h5py = import_optional("h5py", "COFW")
        with as_user_error(self.path, OSError, KeyError, IndexError), h5py.File(self.path) as mat:
            pixels = mat[mat["IsTr" if "IsTr" in mat else "IsT"][0, self.mat_index]][()]  # (3, W, H), or (W, H)
        return Image.fromarray(pixels.T).convert("RGB")


def face_items(root: Path, faces: Sequence[Face]) -> list[Item]:
    """A photo may hold several faces, so a face's place is its file and its points."""
    labels = [hashlib.sha256(face.points.round(2).tobytes()).hexdigest()[:16] for face in faces]
    items = file_items(root, (face.path for face in faces), labels)
    return [item._replace(place=f"{item.place} {item.label}") for item in items]


def _number_rows(path: Path) -> Iterator[tuple[str, str]]:
    """(file:line, text) of each row of a wide table of numbers. Lines above it with 8 numbers or fewer are titles."""
    started = False
    for source, line in read_lines(path):
        started = started or len(re.findall(r"(?<![\w.:/-])-?\d+\.?\d*(?![\w.:/-])", line)) > 8
        if started:
            yield source, line
        else:
            notes.warning(f"{source}: taken for a title and skipped")


def _parse_numbers(fields: Sequence[Any], count: int, source: str, what: str) -> np.ndarray:
    require(len(fields) == count, f"{source}: expected {count} numbers ({what}), found {len(fields)}")
    with as_user_error(source, ValueError):
        numbers = np.array(fields, dtype=float)
    require(np.isfinite(numbers).all(), f"{source}: a number is not finite ({what})")
    return numbers


def parse_points(fields: Sequence[Any], count: int, source: str) -> np.ndarray:
    """`count` points, or with 0 any number. Tools write one that is not labelled as -1 -1, 0 0 or nan nan."""
    expected = 2 * count or max(2, len(fields) + len(fields) % 2)
    require(
        len(fields) == expected,
        f"{source}: expected {expected} numbers (x and y, as points={count}), found {len(fields)}",
    )
    with as_user_error(source, ValueError):
        points = np.array(fields, dtype=float).reshape(-1, 2)
    is_unlabelled = np.isnan(points).all(1) | (points == -1).all(1) | (points == 0).all(1)
    require(np.isfinite(points[~is_unlabelled]).all(), f"{source}: a number is not finite, or a point lacks x or y")
    points[is_unlabelled] = np.nan
    return points


def _wflw_subsets(flags: Sequence[str], source: str) -> list[str]:
    values = _parse_numbers(flags, len(WFLW_SUBSETS), source, "attribute flags")
    require(set(values) <= {0, 1}, f"{source}: expected attribute flags of 0 or 1, found {' '.join(flags)}")
    return [name for name, value in zip(WFLW_SUBSETS, values, strict=True) if value]


def _folder_subsets(relative: Path) -> list[str]:
    return [SUBSETS_300W[part.lower()] for part in relative.parts[:1] if part.lower() in SUBSETS_300W]


def read_wflw(path: Path, images: Path, count: int) -> Iterator[Face]:
    """A row holds `count` points, a detector's box (unused), six flags and the photo."""
    width = 2 * count + 11
    for source, row in _number_rows(path):
        fields = row.split(maxsplit=width - 1)
        require(len(fields) == width, f"{source}: expected {width} fields between spaces, found {len(fields)}")
        points = parse_points(fields[:-11], count, source)
        photo = in_either_case(images / fields[-1].replace("\\", "/"))
        yield Face.around(photo, points, subsets=_wflw_subsets(fields[-7:-1], source))


def read_tsv(path: Path, images: Path, mat: Path, count: int, authors_offset: float) -> Iterator[Face]:
    """A row holds the photo, five points (unused), `count` points, side / 200, centre x, centre y, perhaps flags.

    The authors' rows, whose paths lead through rawImages/, exceed the true points by their offset.
    """
    moved = 0

    @functools.cache
    def spaced_photos(folder: Path) -> dict[str, Path]:  # the list drops the space in `ibug/image_092 _01.jpg`
        return {photo.name.replace(" ", ""): photo for photo in folder.glob("* *")}

    for source, row in _number_rows(path):
        with as_user_error(source, csv.Error):
            fields = [text.strip() for text in next(csv.reader([row], delimiter="\t", skipinitialspace=True))]
        require(len(fields) in (6, 7), f"{source}: expected 6 or 7 fields between tabs, found {len(fields)}")
        _, authors_folder, name = fields[0].replace("\\", "/").rpartition("rawImages/")
        relative = Path(name)
        scale, x, y = _parse_numbers(fields[3:6], 3, source, "scale and centre")
        require(scale > 0, f"{source}: the scale must be positive")
        flags = fields[6].split(",") if len(fields) == 7 else []
        subsets = _wflw_subsets(flags, source) if len(flags) == len(WFLW_SUBSETS) else _folder_subsets(relative)
        points = parse_points(fields[2].split(","), count, source)
        face = Face(in_either_case(images / relative), points, np.array([x, y, 200 * scale]), subsets)
        if authors_folder and authors_offset:
            face = face.shifted(-authors_offset)
            moved += 1
        if face.path.exists():
            yield face
        elif mat.exists() and relative.stem.isdigit():  # COFW's rows name PNG files that nobody ships
            yield replace(face, path=mat, mat_index=int(relative.stem))
        else:
            yield replace(face, path=spaced_photos(face.path.parent).get(relative.name, face.path))
    if moved:
        notes.warning(f"{path}: {moved} rows are the authors', and are moved by {-authors_offset:+g} px")


def read_cofw(path: Path, count: int) -> Iterator[Face]:
    h5py = import_optional("h5py", "COFW")
    with as_user_error(f"{path}: not COFW's MATLAB 7.3 file", OSError, KeyError), h5py.File(path) as mat:
        rows = mat["phisTr" if "phisTr" in mat else "phisT"][()].T  # all x, all y, all occlusion flags; 1-based
    for index, row in enumerate(rows):
        points = parse_points(row.reshape(3, -1)[:2].T.ravel(), count, f"{path}: face {index}") - 1
        yield Face.around(path, points, mat_index=index)


def read_pts(path: Path, count: int) -> np.ndarray:
    """iBUG's format: a header, then 1-based `x y` lines between braces."""
    body = re.fullmatch(r"[^{}]*\{([^{}]*)\}\s*", read_text(path))
    if body is None:
        raise UserError(f"{path}: expected one list of `x y` lines between {{ and }}")
    return parse_points(body[1].replace(",", " ").split(), count, str(path)) - 1


def read_pts_folder(folder: Path, root: Path, count: int) -> Iterator[Face]:
    """Each .pts file has its image beside it or, as in 300VW, in the one neighbouring folder that has the name."""
    files = list_files(folder)
    labels = [path for path in files if path.suffix.lower() == ".pts"]
    labelled_folders = {path.parent for path in labels}
    photos = defaultdict(list)
    others = []
    for path in sorted(set(files) - set(labels)):
        if not is_image(path):
            others.append(path)
        elif path.parent in labelled_folders:
            photos[path.parent, path.stem].append(path)
        else:
            photos[path.parent.parent / "*", path.stem].append(path)
    for path in labels:
        points = read_pts(path, count)
        near = photos.pop((path.parent, path.stem), None) or photos.pop((path.parent.parent / "*", path.stem), None)
        found = near or [path.with_suffix(".jpg")]
        require(len(found) == 1, f"{path}: expected one image of that name, found {len(found)}: {preview(found)}")
        video = path.parent.parent if path.parent.name.lower() == "annot" else None
        yield Face.around(found[0], points, subsets=_folder_subsets(path.relative_to(root)), video=video)
    if labels:
        note_left_out(folder, sorted(itertools.chain(*photos.values())), "images without a .pts file")
        note_left_out(folder, others, "neither images nor .pts files")
