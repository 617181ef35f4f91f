"""Encode the photos of your own dialogs, for train_visdial.py.

  python -m tools.features --data my_dialogs --backbone timm/resnet18.a1_in1k

It reads every .jsonl file in --data, and writes features.h5 there. The same command continues after a stop, and later
encodes only new or changed photos. Manual: docs/visdial.md.
"""

import argparse
import contextlib
import dataclasses
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

import common
from common import print0
from formats import own_dialogs
from formats.errors import UserError, as_user_error, import_optional, preview, require
from formats.files import atomic_write, in_either_case
from formats.outputs import set_aside
from formats.photo_features import GRID, Backbone, read_pixels

PHOTOS_IN_A_PART = 256  # a stop loses no more than these
Key = Any  # a photo's id, size and time
Table = Any  # an open HDF5 file


@dataclasses.dataclass
class Photos:
    paths: Sequence[Path]

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[int, Tensor]:
        return index, read_pixels(self.paths[index])


def stamp(path: Path) -> tuple[int, int]:
    """Its size and time; -1 if it is absent."""
    with contextlib.suppress(OSError):
        status = path.stat()
        return status.st_size, status.st_mtime_ns
    return -1, -1


@contextlib.contextmanager
def new_table(path: Path, backbone: Backbone, ids: Sequence[int], stamps: Sequence[tuple[int, int]]) -> Iterator[Table]:
    """Its features start as zeros. It takes its name once it is complete."""
    with atomic_write(path) as file, import_optional("h5py", "features").File(file, "w") as table:
        table.attrs.update(backbone.record)
        table["image_id"] = np.array(ids, np.int64)
        table["stamp"] = np.array(stamps, np.int64).reshape(-1, 2)
        table.create_dataset("features", (len(ids), GRID**2, sum(backbone.network.channels)), np.float16)
        yield table


def open_table(path: Path) -> Table:
    with as_user_error(path, OSError):
        return import_optional("h5py", "features").File(path, locking=False)


def encoded_in(paths: Sequence[Path], backbone: Backbone) -> dict[Key, tuple[Path, int]]:
    """Where this backbone's features lie, by the photo's id and stamp."""
    places: dict[Key, tuple[Path, int]] = {}
    for path in paths:
        with open_table(path) as table:
            if table.attrs.get("checksum") == backbone.record["checksum"]:
                keys = np.column_stack([table["image_id"][:], table["stamp"][:]]).tolist()
                places |= {tuple(key): (path, row) for row, key in enumerate(keys) if key[1] >= 0}
    return places


def encode(photos: Mapping[Key, Path], backbone: Backbone, parts: Path, workers: int) -> list[str]:
    """Write their features into files in `parts`. Returns why some could not be read."""
    keys = list(photos)
    batches = [(0, list(indices)) for indices in common.rank_batches(range(len(keys)), 32)]
    unreadable: dict[int, str] = {}
    loaded = common.load_batches(Photos(list(photos.values())), batches, 0, workers, backbone.device, unreadable)
    done: dict[Key, np.ndarray] = {}
    for number, batch in enumerate(common.progress_bar(loaded, total=len(batches), desc="encoding"), 1):
        if batch is not None:
            indices, pixels = batch
            done |= dict(zip((keys[index] for index in indices), backbone(pixels).numpy(), strict=True))
        if done and (len(done) >= PHOTOS_IN_A_PART or number == len(batches)):
            path = parts / f"{len(list(parts.glob('*.h5')))}.h5"
            with new_table(path, backbone, [key[0] for key in done], [key[1:] for key in done]) as table:
                table["features"][:] = np.stack(list(done.values()))
            done = {}
    return list(unreadable.values())


def merge(path: Path, keys: Sequence[Key], places: Mapping[Key, tuple[Path, int]], backbone: Backbone) -> None:
    """A photo that could not be read keeps zeros, and a stamp that has it tried again."""
    stamps = [key[1:] if key in places else (-1, -1) for key in keys]
    rows_by_file: dict[Path, list[tuple[int, int]]] = {}
    for row, key in enumerate(keys):
        if key in places:
            rows_by_file.setdefault(places[key][0], []).append((row, places[key][1]))
    with new_table(path, backbone, [key[0] for key in keys], stamps) as merged:
        features = merged["features"]
        for source, rows in rows_by_file.items():
            with open_table(source) as table:
                stored = table["features"]
                for row, stored_row in rows:
                    features[row] = stored[stored_row]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        "python -m tools.features", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", type=Path, required=True, metavar="DIR", help="holds train.jsonl and others")
    parser.add_argument("--backbone", default="timm/resnet18.a1_in1k", help="a ResNet: a hub id, a folder or a file")
    parser.add_argument("--device", choices=["auto", "cpu", "cuda"], default="auto")
    args = parser.parse_args(argv)
    lists = sorted(args.data.glob("*.[jJ][sS][oO][nN][lL]"))
    require(lists, f"--data: {args.data} holds no .jsonl file")
    names = dict.fromkeys(dialog.image for path in lists for dialog in own_dialogs.read_dialogs(path))
    require(names, f"--data: {preview(lists)} holds no dialogs")
    paths = {name: in_either_case(args.data / name) for name in names}
    photos = {(own_dialogs.image_id(name), *stamp(path)): path for name, path in paths.items()}

    device = common.choose_device(args.device, common.Launch())
    workers = common.count_workers(common.RunConfig(), device, common.tune_process(device, "fp32"))
    backbone = Backbone(args.backbone, device)
    target = args.data / "features.h5"
    parts = args.data / ".features"
    with as_user_error(parts, OSError):
        parts.mkdir(exist_ok=True)
    if target.exists():
        with open_table(target) as table:
            is_other = table.attrs.get("checksum") != backbone.record["checksum"]
        if is_other:
            set_aside(target)

    def find_encoded() -> dict[Key, tuple[Path, int]]:
        return encoded_in([*args.data.glob(target.name), *parts.glob("*.h5")], backbone)

    known = find_encoded()
    missing = {key: path for key, path in photos.items() if key not in known}
    print0(f"{len(photos)} photos in {preview(path.name for path in lists)}; {len(missing)} are to be encoded")
    unreadable = encode(missing, backbone, parts, workers)
    merge(target, list(photos), find_encoded(), backbone)
    shutil.rmtree(parts)
    print0(f"wrote {target}")
    if unreadable:
        raise UserError(f"{len(unreadable)} photos cannot be read, and have features of zeros: {preview(unreadable)}")


if __name__ == "__main__":
    with common.exit_on_user_error():
        main()
