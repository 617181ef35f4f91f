"""Which samples weights were trained on, so that no score covers them, and no run continues on other data.

A sample is known by its name within its dataset together with its label, or by the real path of its file. Its pixels
never count, so a dataset may move, and its files may be repaired.
"""

import functools
import hashlib
import itertools
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from formats.errors import notes, require


class Item(NamedTuple):
    name: str
    label: str
    place: str  # where it really is


def _links_in(folder: str) -> set[str]:
    if not os.path.isdir(folder):
        return set()
    with os.scandir(folder) as entries:
        return {entry.name for entry in entries if entry.is_symlink()}


def file_items(root: Path, paths: Iterable[str | Path], labels: Iterable[object]) -> list[Item]:
    """Names start at `root` or, if a file lies outside it, at the folder that holds them all."""
    files = [os.path.abspath(path) for path in paths]
    top = os.path.join(os.path.abspath(root), "")
    if not all(file.startswith(top) for file in files):
        top = os.path.join(os.path.commonpath(map(os.path.dirname, files)), "")
    # Asking once for each folder spares a network disk a call for each file.
    real_folder = functools.cache(os.path.realpath)
    links_in = functools.cache(_links_in)
    items = []
    for file, label in zip(files, labels, strict=True):
        folder, name = os.path.split(file)
        place = os.path.realpath(file) if name in links_in(folder) else os.path.join(real_folder(folder), name)
        items.append(Item(file.removeprefix(top), str(label), place))
    return items


def _hash(*texts: str) -> bytes:
    return hashlib.blake2b("\0".join(texts).encode(errors="surrogatepass"), digest_size=8).digest()


def _marks(items: Sequence[Item]) -> np.ndarray:
    """(n, 2): a hash of each one's name and label, and one of its place."""
    hashes = b"".join(_hash(item.name, item.label) + _hash(item.place) for item in items)
    return np.frombuffer(hashes, "<i8").reshape(-1, 2)


class Census:
    """The samples of one launch, and those that the `checkpoint` of its weights has recorded."""

    def __init__(self, root: Path, checkpoint: Mapping[str, Any], training: bool, resuming: bool = False) -> None:
        self.root = root
        self.training = training
        self.resuming = resuming
        self.trained = np.asarray(checkpoint.get("trained", []), np.int64)
        self.training_items: int = 0 if training else checkpoint.get("training_items", 0)
        self.held_out: dict[str, str] = {} if training else checkpoint.get("held_out", {})  # labels by name
        self.places: set[str] = set()  # what is read: the samples' folders, and any lists
        self.digests = {"training": "", "test": ""}
        # All that a checkpoint without a record says of its training set.
        self.trained_count: int | None = None if "trained" in checkpoint else checkpoint.get("samples")
        self.is_same_folder = checkpoint.get("data_path") == str(root.resolve())
        self._has_record = "trained" in checkpoint

    def _record(self, kind: str, items: Sequence[Item]) -> np.ndarray:
        marks = _marks(items)
        self.digests[kind] = _hash(self.digests[kind], marks[:, 0].tobytes().hex()).hex()
        self.places |= {os.path.dirname(item.place) for item in items}
        return marks

    def add_training(self, items: Sequence[Item]) -> None:
        self.trained = np.union1d(self.trained, self._record("training", items))
        self.training_items += len(items)

    def add_test(self, items: Sequence[Item], source: object, by_protocol: bool = False) -> list[bool]:
        """Whether each is to be scored: not if it was trained on.

        If all were, that must be meant: they are the whole training set, or a paper trains on them `by_protocol`.
        """
        is_new = [not any(known) for known in np.isin(self._record("test", items), self.trained).tolist()]
        if items and not any(is_new):
            overlap = f"{source}: all {len(items)} test samples are training samples too, such as {items[0].name}"
            is_meant = by_protocol or self.resuming or len(items) == self.training_items
            require(is_meant, f"{overlap}; give another test set, or take them out of the training set")
            notes.warning(f"{overlap}, so their scores are too high")
            return [True] * len(items)
        if not all(is_new):
            overlap = f"{is_new.count(False)} test samples are training samples too"
            notes.warning(f"{source}: {overlap}, such as {items[is_new.index(False)].name}; they are left out")
        return is_new

    def hold_out(self, items: Sequence[Item], by_rule: Sequence[bool]) -> tuple[Sequence[bool], str]:
        """Which samples of a folder without splits are for testing, and why. Training takes those `by_rule`."""
        if self.training:
            self.held_out |= {item.name: item.label for item in itertools.compress(items, by_rule)}
            return by_rule, f"no train/ and val/, so {sum(by_rule)} of {len(items)} are held out"
        if any(self.held_out.get(item.name) == item.label for item in items):
            chosen = [item.name in self.held_out for item in items]
        elif self.trained_count == by_rule.count(False):
            chosen = list(by_rule)
        elif self.is_same_folder and not self._has_record:
            changed = f"data: the weights were trained on {self.trained_count} samples of {self.root}"
            unknown = "which has changed since, and they do not record on which; restore it, or score another folder"
            require(self.trained_count is None, f"{changed}, {unknown}")
            chosen = list(by_rule)
        else:
            return [True] * len(items), "all, as the weights were not trained on this folder"
        return chosen, f"the {sum(chosen)} of {len(items)} that training held out"

    def state_dict(self) -> dict[str, Any]:
        return {
            "trained": torch.from_numpy(self.trained),
            "training_items": self.training_items,
            "held_out": self.held_out,
            "digests": self.digests,
        }
