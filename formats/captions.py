"""Images with captions as sets for training and retrieval: their splits, and their identities."""

import contextlib
import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import ConcatDataset

from formats.caption_files import Row, read_rows
from formats.caption_texts import pack_texts, tokenize
from formats.census import Census
from formats.dataset_paths import describe, find_dataset, is_shard
from formats.errors import UserError, notes, require
from formats.packing import PackedTexts
from formats.resizing import centre_crop
from formats.samples import Listed, Record, Sample, record_items
from formats.shards import Shard, shard_items
from formats.splits import for_use
from formats.tokenizer import ClipTokenizer

INDEX_FOLDER = "~/.cache/train_groupvit"


def _with_val_people(path: Path, rows: list[Row], split: str) -> list[Row]:
    """ICFG-PEDES has no val split. Every 20th training person is held out, so that no epoch is picked on test data."""
    held_out = set(sorted({row.person for row in rows if row.split == "train"})[::20])  # type: ignore[type-var]
    if split == "train":
        notes.warning(f"{path} has no val split, so {len(held_out)} people are held out; reid_split=test trains on all")
    return [row._replace(split="val") if row.split == "train" and row.person in held_out else row for row in rows]


def _rows_of_split(path: Path, rows: list[Row], split: str) -> list[Row]:
    """All of them, unless some have a split."""
    counts = Counter(row.split for row in rows)
    if counts.keys() <= {None}:
        return rows
    chosen = next((name for name in for_use(split) if name in counts), None)
    listed = ", ".join(f"{count} for {name or 'none'}" for name, count in counts.items())
    require(chosen, f"{path}: no row is for {split}; it has {listed}")
    notes.warning(f"{path}: {counts[chosen]} rows serve for {split}; it has {listed}")
    return [row for row in rows if row.split == chosen]


def read_captions(path: Path, split: str, hold_out: bool, index_folder: str = INDEX_FOLDER) -> list[Record]:
    """A record for each image. With `hold_out`, a ReID list without a val split gets one from its training people."""
    rows = read_rows(path, Path(index_folder).expanduser())
    is_reid = path.suffix.lower() == ".json" and all(row.person is not None for row in rows)
    if is_reid and hold_out and split != "test" and all(row.split != "val" for row in rows):
        rows = _with_val_people(path, rows, split)
    people = {person: number for number, person in enumerate(dict.fromkeys(row.person for row in rows))}
    records: dict[tuple[str, Any], Record] = {}
    for image, texts, _, person in _rows_of_split(path, rows, split):
        is_text = isinstance(texts, list) and all(isinstance(text, str) for text in texts)
        require(is_text, f"{path}: a caption is not text")
        identity = person if is_reid or person is None else people[person]
        records.setdefault((image, person), Record(image, [], identity)).texts.extend(texts)  # type: ignore[arg-type]
    return list(records.values())


def test_split_of(train_data: str | Sequence[str], data: str, index_folder: str) -> list[Path]:
    """The training list or folder, if there is just one and it also has rows for val or test."""
    with contextlib.suppress(UserError):  # scoring needs no training data, and training has reported its faults
        paths = find_dataset("train_data", train_data, data)
        if len(paths) == 1 and not is_shard(paths[0]):
            rows = read_rows(paths[0], Path(index_folder).expanduser())
            return paths if any(row.split in ("val", "test") for row in rows) else []
    return []


def _root(path: Path) -> Path:
    return path if path.is_dir() else path.parent


def _require_pairs(parts: Sequence[Any], paths: Sequence[Path], split: str) -> ConcatDataset[Sample]:
    count = sum(map(len, parts))
    require(count > 1, f"{describe(paths)}: holds {count} samples for {split}; at least 2 are needed")
    return ConcatDataset(parts)


class Pairs(NamedTuple):
    samples: ConcatDataset[Sample]
    identities: np.ndarray | None  # of each sample, from 0: its person, or else its image. Shards alone have none


def read_training_pairs(
    paths: Sequence[Path], shards: Sequence[Shard], reid_split: str, census: Census, index_folder: str
) -> Pairs:
    """The indexed `shards` among the paths, then the lists. Each caption is a sample."""
    parts: list[Any] = list(shards)
    census.add_training(shard_items(shards))
    numbers: dict[object, int] = {}
    identities = []
    for path in sorted({path for path in paths if not is_shard(path)}):
        records = read_captions(path, "train", reid_split != "test", index_folder)
        census.add_training(record_items(_root(path), records))
        parts.append(Listed(Record(image, [text], person) for image, texts, person in records for text in texts))
        for image, texts, person in records:
            identities += len(texts) * [numbers.setdefault(image if person is None else (path, person), len(numbers))]
    samples = _require_pairs(parts, paths, "train")
    if not identities:
        return Pairs(samples, None)
    of_shards = len(numbers) + np.arange(len(samples) - len(identities))
    return Pairs(samples, np.concatenate([of_shards, identities]))


def read_test_pairs(
    paths: Sequence[Path], shards: Sequence[Shard], reid_split: str, census: Census, index_folder: str
) -> ConcatDataset[Sample]:
    """The indexed `shards`, or one list, without what was trained on. Each image is a sample."""
    usual = "val" if census.training else "test"
    split = usual if reid_split == "auto" else reid_split
    if shards:
        is_new = census.add_test(shard_items(shards), "retrieval")
        return _require_pairs(list(itertools.compress(shards, is_new)), paths, split)
    records = read_captions(paths[0], split, reid_split != "test", index_folder)
    is_new = census.add_test(record_items(_root(paths[0]), records), "retrieval")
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
