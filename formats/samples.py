"""An image with its texts, as shards, caption lists and class folders all give it."""

import json
import math
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from formats.census import Item, file_items
from formats.errors import require
from formats.files import in_either_case
from formats.images import open_image, orientation, read_image, to_rgb, upright
from formats.text import require_short

Box = tuple[int, int, int, int]  # left, top, right, bottom


class Photo(NamedTuple):
    """An image that has not been decoded: a file, or `content` that `source` only names."""

    source: Path | str
    content: bytes | None = None

    def read(self) -> Image.Image:
        """As read_image, but never so thin that scaling its short side up would fill the memory."""
        image = read_image(*self)
        is_allowed = max(image.size) <= 1000 * min(image.size)
        require(is_allowed, f"{self.source}: its sides {image.size} are past the limit of 1000:1")
        return image

    def read_crop(self, choose: Callable[[int, int], Box], size: Sequence[int]) -> Image.Image:
        """The box that is chosen for its width and height, for use at this `size` (height, width).

        A JPEG is decoded at a half, a quarter or an eighth of its size where that still leaves the crop as large.
        """
        with open_image(*self) as image:
            if image.format != "JPEG":
                whole = self.read()
                return whole.crop(choose(*whole.size))
            width, height = image.size[::-1] if orientation(image) >= 5 else image.size
            left, top, right, bottom = choose(width, height)
            spare = max(min((right - left) / size[1], (bottom - top) / size[0]), 1)
            stored_width = image.width
            image.draft(None, (math.ceil(image.width / spare), math.ceil(image.height / spare)))
            scale = round(stored_width / image.width)
            return to_rgb(upright(image), self.source).crop((left / scale, top / scale, right / scale, bottom / scale))


class Sample(NamedTuple):
    photo: Photo
    texts: list[str]  # its captions, or the number of its class
    identity: int | None = None  # the person, in a ReID dataset


class Record(NamedTuple):
    """A sample whose image has not been read."""

    path: str
    texts: list[str]
    identity: int | None = None


def record_items(root: Path, records: Sequence[Record]) -> list[Item]:
    return file_items(root, (record.path for record in records), (record[1:] for record in records))


class Listed:
    """Samples that are files. One buffer holds all records, since each worker would end up with a copy of a list."""

    def __init__(self, records: Iterable[Record]) -> None:
        packed = [json.dumps(record).encode() for record in records]
        self._buffer = b"".join(packed)
        self._starts = np.cumsum([0, *map(len, packed)])

    def __len__(self) -> int:
        return len(self._starts) - 1

    def _record(self, index: int) -> Record:
        return Record(*json.loads(self._buffer[self._starts[index] : self._starts[index + 1]]))

    def describe(self, index: int) -> tuple[str, list[str]]:
        return self._record(index)[:2]

    def __getitem__(self, index: int) -> Sample:
        path, texts, identity = self._record(index)
        for text in texts:
            require_short(text, path)
        return Sample(Photo(in_either_case(Path(path))), texts, identity)
