"""Images as the features of their regions, from an HDF5 file with the datasets `image_id` and `features`."""

import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from formats.errors import as_user_error, import_optional, require

IMAGES_AT_ONCE = 256  # when reading all into memory


class Features:
    """The regions of some images, in the order of `image_ids`: from a file that each process opens once, or memory.

    A region has `size` numbers, or with 0 any.
    """

    def __init__(
        self, path: Path, image_ids: np.ndarray, size: int, in_memory: bool = False, names: Sequence[str] = ()
    ) -> None:
        self.path = path
        self.names = names or image_ids
        self.in_memory = in_memory
        self._table: Any = None
        self._opened_by = 0  # a process id
        with as_user_error(path, OSError, TypeError, ValueError, AttributeError, MemoryError), self._open() as file:
            column = "image_id" if "image_id" in file else "image_ids"
            require(column in file and "features" in file, f"{path}: expected the datasets image_id and features")
            # tools.features records its backbone. Other features have none.
            self.backbone = {key: str(file.attrs[key]) for key in ("backbone", "checksum") if "checksum" in file.attrs}
            stored = file[column][:].astype(np.int64).reshape(-1)
            shape = file["features"].shape
            fits = len(shape) in (2, 3) and shape[0] == len(stored) and size in (0, shape[-1]) and all(shape)
            require(fits, f"{path}: features is {shape}, for {len(stored)} ids and feature_size={size}")
            absent = np.setdiff1d(image_ids, stored)
            advice = "run tools.features again" if self.backbone else f"such as {absent[:3]}"
            require(not len(absent), f"{path}: lacks {len(absent)} of the dialogs' images, {advice}")
            self.shape = (math.prod(shape[1:-1]), shape[-1])  # one vector for an image counts as one region
            known, first_rows = np.unique(stored, return_index=True)
            self._rows = first_rows[np.searchsorted(known, image_ids)]
            if in_memory:
                self._read_all(file["features"])

    def _open(self) -> Any:
        # Without locks: many network file systems have none, and nothing writes here.
        return import_optional("h5py", "reading features").File(self.path, locking=False)

    def _read_all(self, features: Any) -> None:
        """Into one array, which forked workers share."""
        wanted, self._rows = np.unique(self._rows, return_inverse=True)
        self._table = np.empty((len(wanted), *features.shape[1:]), features.dtype)
        starts = range(0, len(wanted), IMAGES_AT_ONCE)
        for start in tqdm(starts, desc=f"reading {self.path.name}", disable=None, leave=False):
            part = slice(start, start + IMAGES_AT_ONCE)
            self._table[part] = features[wanted[part]]

    def source(self, index: int) -> str:
        return f"{self.path}: image {self.names[index]}"

    def statistics(self) -> tuple[Tensor, Tensor]:
        """Each channel's mean and deviation, over the regions of up to 1,000 images."""
        chosen = np.unique(np.linspace(0, len(self._rows) - 1, 1000).astype(int))
        regions = torch.cat([self[index] for index in chosen]).nan_to_num(0, 0, 0)
        deviation = regions.std(0, correction=0)
        return regions.mean(0), deviation + 0.1 * deviation.mean() + 1e-6  # a silent channel must not be magnified

    def require_backbone(self, expected: Mapping[str, str], weights: object) -> None:
        made_by, needed = (record.get("backbone", "another extractor") for record in (self.backbone, expected))
        is_same = self.backbone.get("checksum") == expected.get("checksum")
        require(
            is_same, f"{self.path}: its features are from {made_by}, but {weights} was trained on those of {needed}"
        )

    def __getitem__(self, index: int) -> Tensor:
        """(regions, size), in fp32 and as stored."""
        with as_user_error(self.source(index), OSError):
            if not self.in_memory and self._opened_by != os.getpid():
                self._table = self._open()["features"]
                self._opened_by = os.getpid()
            return torch.from_numpy(np.asarray(self._table[self._rows[index]], np.float32)).view(self.shape)
