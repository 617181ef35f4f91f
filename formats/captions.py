"""Images with captions: tables, COCO's JSON and the lists of person-search (ReID) datasets."""

import itertools
import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import ConcatDataset

from formats.caption_texts import pack_texts, tokenize
from formats.census import Census
from formats.dataset_paths import describe, is_shard
from formats.errors import as_user_error, notes, require
from formats.files import in_either_case, note_left_out
from formats.packing import PackedTexts
from formats.resizing import centre_crop
from formats.samples import Listed, Record, Sample, record_items
from formats.shards import Shard, shard_items
from formats.splits import for_use, split_named
from formats.text import read_json, read_table
from formats.tokenizer import ClipTokenizer

COLUMNS = "image|image_name|filepath|file_name|filename|path", "caption|text|comment|title"
Row = tuple[str, dict[str, str]]  # file:line, and the cells by column


def _read_reid(path: Path, entries: list[dict[str, Any]], split: str, hold_out: bool) -> list[Record]:
    """ICFG-PEDES has no val split. Every 20th training person is held out, so that no epoch is picked on test data."""
    held_out = set()
    if hold_out and split != "test" and all(entry["split"] != "val" for entry in entries):
        people = sorted({entry["id"] for entry in entries if entry["split"] == "train"})
        held_out = set(people[::20])
        if split == "train":
            advice = "reid_split=test trains on all"
            notes.warning(f"{path} has no val split, so {len(held_out)} people are held out; {advice}")
    records = []
    for entry in entries:
        is_held_out = entry["split"] == "train" and entry["id"] in held_out
        if split == ("val" if is_held_out else entry["split"]):
            image = path.parent / "imgs" / (entry.get("file_path") or entry["img_path"])
            records.append(Record(str(image), entry["captions"], int(entry["id"])))
    return records


def _with_folder(path: Path, captions: Mapping[str, list[str]], first: Sequence[Path] = ()) -> list[Record]:
    """Finds the images of the list at `path`: in one of the `first` folders, beside it, or in images/."""
    require(captions, f"{path}: holds no captions")
    folders = [*first, path.parent, path.parent / "images", path.parent.parent / "images"]
    some = list(itertools.islice(captions, 100))
    present = [folder for folder in folders if any(os.path.isfile(in_either_case(folder / name)) for name in some)]
    require(present, f"{path}: its images, such as {some[0]}, are not in {folders[0]} or {folders[1]}")
    return [Record(os.path.join(present[0], name), texts) for name, texts in captions.items()]


def _read_coco(path: Path, loaded: Mapping[str, Any]) -> list[Record]:
    names = {image["id"]: image["file_name"] for image in loaded["images"]}
    captions = defaultdict(list)
    for annotation in loaded["annotations"]:
        captions[names[annotation["image_id"]]].append(annotation["caption"])
    note_left_out(path, [name for name in names.values() if name not in captions], "having no caption")
    part = path.stem.removeprefix("captions_")
    root = path.parent.parent
    return _with_folder(path, captions, [root / part, root / "images" / part, path.parent / part])


def _rows_of_split(path: Path, rows: list[Row], split: str) -> list[Row]:
    """All of them, unless a column `split` divides them."""
    if not any(cells.get("split") for _, cells in rows):
        return rows
    parts = defaultdict(list)
    for source, cells in rows:
        name = split_named(cells["split"])
        require(name, f"{source}: split: expected train, val or test, got {cells['split']!r}")
        parts[name].append((source, cells))
    chosen = next((parts[name] for name in for_use(split) if name in parts), [])
    counts = ", ".join(f"{len(part)} for {name}" for name, part in parts.items())
    require(chosen, f"{path}: its column `split` marks no row for {split}, but {counts}")
    notes.warning(f"{path}: {len(chosen)} rows serve for {split}; it has {counts}")
    return chosen


def _read_caption_table(path: Path, split: str) -> list[Record]:
    rows = read_table(path, *COLUMNS)
    require(rows is not None, f"{path}: expected a header with the columns image and caption")
    captions = defaultdict(list)
    for source, cells in _rows_of_split(path, rows or [], split):
        require(cells["image"] and cells["caption"], f"{source}: expected an image and a caption")
        holds_next_row = re.search(r"\n.*\.(jpe?g|png|webp)\b", cells["caption"], re.IGNORECASE)
        require(not holds_next_row, f"{source}: a quote that is not closed has joined rows up to here")
        captions[cells["image"].replace("\\", "/")].append(cells["caption"])
    return _with_folder(path, captions)


def read_captions(path: Path, split: str, hold_out: bool) -> list[Record]:
    """A record for each image. With `hold_out`, a ReID list without a val split gets one from its training people."""
    if path.suffix.lower() != ".json":
        return _read_caption_table(path, split)
    loaded = read_json(path)
    with as_user_error(f"{path}: neither COCO's captions nor a ReID list", KeyError, TypeError, ValueError):
        records = _read_reid(path, loaded, split, hold_out) if isinstance(loaded, list) else _read_coco(path, loaded)
    for record in records:
        is_text = isinstance(record.texts, list) and all(isinstance(text, str) for text in record.texts)
        require(is_text, f"{path}: a caption is not text")
    return records


def _require_pairs(parts: Sequence[Any], paths: Sequence[Path], split: str) -> ConcatDataset[Sample]:
    count = sum(map(len, parts))
    require(count > 1, f"{describe(paths)}: holds {count} samples for {split}; at least 2 are needed")
    return ConcatDataset(parts)


def read_training_pairs(
    paths: Sequence[Path], shards: Sequence[Shard], hold_out: bool, census: Census
) -> ConcatDataset[Sample]:
    """The indexed `shards` among the paths, then the lists. Each caption is a sample."""
    parts: list[Any] = list(shards)
    census.add_training(shard_items(shards))
    for path in sorted({path for path in paths if not is_shard(path)}):
        records = read_captions(path, "train", hold_out)
        census.add_training(record_items(path.parent, records))
        parts.append(Listed(Record(image, [text], person) for image, texts, person in records for text in texts))
    return _require_pairs(parts, paths, "train")


def read_test_pairs(
    paths: Sequence[Path], shards: Sequence[Shard], split: str, hold_out: bool, census: Census
) -> ConcatDataset[Sample]:
    """The indexed `shards`, or one list, without what was trained on. Each image is a sample."""
    if shards:
        is_new = census.add_test(shard_items(shards), "retrieval")
        return _require_pairs(list(itertools.compress(shards, is_new)), paths, split)
    records = read_captions(paths[0], split, hold_out)
    is_new = census.add_test(record_items(paths[0].parent, records), "retrieval")
    return _require_pairs([Listed(itertools.compress(records, is_new))], paths, split)


@dataclass
class RetrievalSet:
    """Test images, each with an identity and its captions' tokens. Outside ReID, the identity is the image's index."""

    samples: Any
    tokenizer: ClipTokenizer
    text_length: int
    image_size: Sequence[int]  # height and width of the centre crop
    person_size: Sequence[int]  # the same for ReID images, which are squeezed to it

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[np.ndarray, int, list[list[int]]]:
        photo, texts, person = self.samples[index]
        image = photo.read()
        ids = [tokenize(text, self.tokenizer, self.text_length) for text in texts]
        if person is None:
            return centre_crop(image, self.image_size), index, ids
        height, width = self.person_size
        return np.array(image.resize((width, height), Image.Resampling.BILINEAR)), person, ids

    @staticmethod
    def collate(samples: Sequence[Any]) -> tuple[Tensor, Tensor, PackedTexts, Tensor]:
        """Pixels (B, H, W, 3) and their identities; all their captions, and the captions' identities."""
        pixels, identities, texts = zip(*samples, strict=True)
        image_ids = torch.tensor(identities)
        text_ids = image_ids.repeat_interleave(torch.tensor([len(captions) for captions in texts]))
        return torch.from_numpy(np.stack(pixels)), image_ids, pack_texts(itertools.chain(*texts)), text_ids
