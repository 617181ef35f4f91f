"""Which layout a folder of faces or other objects has, which of them serve for what, and the squares to crop."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from formats.census import Census
from formats.errors import UserError, notes, preview, require
from formats.face_crops import whole_square
from formats.faces import Face, face_items, read_cofw, read_pts_folder, read_tsv, read_wflw
from formats.files import in_either_case, is_visible, list_files, note_left_out
from formats.images import upright_size
from formats.keypoints import picture_finder, read_coco, read_point_table
from formats.splits import for_use, split_named, splits_among

LAYOUTS = "images with .pts files, COCO's keypoints, a CSV of image,x0,y0,..., WFLW, COFW, or the authors' TSV files"
LIST_READERS = {".json": read_coco, ".csv": read_point_table}


def _split_folders(root: Path, use: str, given: Mapping[str, Sequence[str]]) -> tuple[Sequence[str], list[str]] | None:
    """The folders for this use, and the other ones at the top: the `given` if any is there, else by their names."""
    tops = sorted(path.name for path in root.iterdir() if path.is_dir() and is_visible(path.name))
    folders = {split: [top for top in tops if split_named(top) == split] for split in ("train", "val", "test")}
    if any((root / name).is_dir() for names in given.values() for name in names):
        folders = {"val": []} | {split: list(names) for split, names in given.items()}
    elif not any(folders.values()):
        if len(tops) == 1 and (inner := _split_folders(root / tops[0], use, {})):  # archives unpack into a folder
            return [f"{tops[0]}/{name}" for name in inner[0]], inner[1]
        return None
    chosen = next((folders[split] for split in for_use(use) if folders[split]), [])
    return chosen, [top for top in tops if not any(Path(name).parts[:1] == (top,) for name in chosen)]


def _divide(root: Path, faces: Sequence[Face], use: str, census: Census) -> tuple[list[Face], str]:
    """Every tenth picture is for testing. If they are the frames of several videos, every tenth video is."""
    groups: list[Hashable] = [face.video for face in faces]
    if None in groups or len(set(groups)) == 1:
        groups = [face.path for face in faces]
    numbers = {group: number for number, group in enumerate(dict.fromkeys(groups))}
    is_test, why = census.hold_out(face_items(root, faces), [numbers[group] % 10 == 0 for group in groups])
    return [face for face, tested in zip(faces, is_test, strict=True) if tested == (use != "train")], why


def _read_lists(data: Path, root: Path, files: Sequence[Path], use: str, census: Census) -> tuple[list[Face], str]:
    """From `data` if it is a list, else from those among the files. Their paths, or a column, name the splits."""
    lists = [data] if data.is_file() else [path for path in files if path.suffix.lower() in LIST_READERS]
    lists = [path for path in lists if "keypoints" in path.name.lower()] or lists  # COCO's other files are large
    by_split: dict[str | None, dict[tuple[Path, bytes], Face]] = defaultdict(dict)  # lists may overlap
    sources = defaultdict(list)
    unread = []
    for path in lists:
        name = str(path.relative_to(root))
        faces = LIST_READERS.get(path.suffix.lower(), read_point_table)(path, picture_finder(path, root, files))
        splits = splits_among(name)
        if not faces:
            unread.append(path)
        for face in faces:
            require(face.split or len(splits) < 2, f"{path}: could be for {' or '.join(sorted(splits))}; rename it")
            face.split = face.split or next(iter(splits), None)
            by_split[face.split][face.path, face.points.tobytes()] = face
        for split in {face.split for face in faces}:
            sources[split].append(name)
    if use == "train" or not census.training:
        note_left_out(root, unread, "neither COCO's keypoints nor tables of image,x0,y0,...")
    if None in by_split and len(by_split) > 1:
        notes.warning(f"{root}: {len(by_split.pop(None))} objects in {preview(sources[None])} have no split: left out")
    if by_split.keys() in ({None}, {"train"}):
        (split,) = by_split
        faces, why = _divide(data, list(by_split[split].values()), use, census)
        return faces, f"{root} ({preview(sources[split])}; {why})"
    split = next((split for split in for_use(use) if split in by_split), None)
    return list(by_split[split].values()), f"{root} ({preview(sources[split]) or f'no list for {use}'})"


def find_faces(
    data: Path, use: str, count: int, folders: Mapping[str, Sequence[str]], authors_offset: float, census: Census
) -> tuple[list[Face], str]:
    """The faces for a use (train, val or test), from the first layout that `data` holds, and a word on their origin.

    Faces have `count` points, or with 0 any number. `folders` say by split where .pts files may lie. The `census`
    divides a folder that has no splits.
    """
    if data.is_file():
        root = data.absolute().parent
        root = root.parent if root.name.lower() == "annotations" else root
        return _read_lists(data.absolute(), root, list_files(root), use, census)
    published = "train" if use == "train" else "test"  # the public datasets have no val split
    images = data / "WFLW_images" if (data / "WFLW_images").is_dir() else data
    tsvs = [path for split in for_use(use) if (path := in_either_case(data / f"{split}.tsv")).exists()]
    wflw = in_either_case(data / f"WFLW_annotations/list_98pt_rect_attr_train_test/list_98pt_rect_attr_{published}.txt")
    mat = in_either_case(data / f"COFW_{published}_color.mat")
    if tsvs:
        return list(read_tsv(tsvs[0], images, mat, count, authors_offset)), str(tsvs[0])
    if wflw.exists():
        return list(read_wflw(wflw, images, count or 98)), str(wflw)
    if mat.exists():
        return list(read_cofw(mat, count)), str(mat)
    files = list_files(data)
    if not any(path.suffix.lower() == ".pts" for path in files):
        return _read_lists(data, data, files, use, census)
    if divided := _split_folders(data, use, folders):
        chosen, others = divided
        found = {name: list(read_pts_folder(data / name, data, count)) for name in chosen}
        counts = ", ".join(f"{name}: {len(faces) or 'MISSING'}" for name, faces in found.items()) or f"no {use} folder"
        unread = f"; not {preview(others)}" if others else ""
        return [face for faces in found.values() for face in faces], f"{data} ({counts}{unread})"
    faces, why = _divide(data, list(read_pts_folder(data, data, count)), use, census)
    return faces, f"{data} ({why})"


def leave_out(faces: Sequence[Face], unfit: Sequence[bool], why: str) -> list[Face]:
    """Some must remain."""
    if any(unfit):
        require(not all(unfit), f"data: none of {len(faces)} faces can be used, as {why}, such as {faces[0].path}")
        notes.warning(f"{sum(unfit)} of {len(faces)} are left out, as {why}, such as {faces[unfit.index(True)].path}")
    return [face for face, is_unfit in zip(faces, unfit, strict=True) if not is_unfit]


def labelled_faces(faces: Sequence[Face], count: int, names: Sequence[str]) -> list[Face]:
    """Those with any labelled point. All must have `count` points and these `names`, or else those of the first."""
    for face in faces:
        count = count or len(face.points)
        names = names or face.names
        require(len(face.points) == count, f"{face.path}: has {len(face.points)} points, not {count} (the key points)")
        is_same = not face.names or list(face.names) == list(names)
        require(is_same, f"{face.path}: its points are {preview(face.names)}, not {preview(names)}")
    faces = leave_out(faces, [not face.is_labelled.any() for face in faces], "none of their points is labelled")
    if hidden := sum(count - face.is_labelled.sum() for face in faces):
        notes.warning(f"{hidden} of {count * len(faces)} points are not labelled, and have no loss and no score")
    return faces


def _whole_picture(face: Face) -> np.ndarray:
    with contextlib.suppress(UserError):  # reading its pixels will report that
        return whole_square(*face.size or upright_size(face.path))
    return face.box


def crop_without_points(faces: Sequence[Face], use_boxes: bool) -> list[Face]:
    """Each in its labelled box or its whole picture. One that has the picture to itself has the other as a spare."""
    objects_in = Counter(face.path for face in faces)
    boxed = [face for face in faces if face.labelled_box is not None and np.ptp(face.points[face.is_labelled], 0).any()]
    if boxed and all(np.abs(face.labelled_box - face.box).max() <= 2 for face in boxed):  # as CVAT makes them
        leak = "the boxes only enclose the true points, so a picture with one object is taken whole"
        notes.warning(leak + ("" if len(objects_in) == len(faces) else "; the others' scores are too good"))
        use_boxes = False
    is_lost = [objects_in[face.path] > 1 and face.labelled_box is None for face in faces]
    cropped = []
    for face in leave_out(faces, is_lost, "they share a picture and have no box"):
        if objects_in[face.path] > 1:
            cropped.append(replace(face, box=face.labelled_box))  # type: ignore[arg-type]
        elif use_boxes and face.labelled_box is not None:
            cropped.append(replace(face, box=face.labelled_box, spare_box=_whole_picture(face)))
        else:
            cropped.append(replace(face, box=_whole_picture(face), spare_box=face.labelled_box))
    in_box = sum(face.box is face.labelled_box for face in cropped)
    notes.warning(f"crops: {in_box} labelled boxes, as --box gives them, and {len(cropped) - in_box} whole pictures")
    return cropped
