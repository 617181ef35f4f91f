"""An image with its texts, as shards, caption lists and class folders all give it."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from formats.errors import require
from formats.files import in_either_case
from formats.images import read_image
from formats.text import require_short


class Sample(NamedTuple):
    image: Image.Image
    texts: list[str]  # its captions, or the number of its class
    identity: int | None = None  # the person, in a ReID dataset


class Record(NamedTuple):
    """A sample whose image has not been read."""

    path: str
    texts: list[str]
    identity: int | None = None


def read_photo(path: Path | str, content: bytes | None = None) -> Image.Image:
    """As read_image, but never so thin that scaling its short side up would fill the memory."""
    image = read_image(path, content)
    require(max(image.size) <= 1000 * min(image.size), f"{path}: its sides {image.size} are past the limit of 1000:1")
    return image


class Listed:
    """Samples that are files. One buffer holds all records, since each worker would end up with a copy of a list."""

    def __init__(self, records: Iterable[Record]) -> None:
        packed = [json.dumps(record).encode() for record in records]
        self._buffer = b"".join(packed)
        self._starts = np.cumsum([0, *map(len, packed)])

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __getitem__(self, index: int) -> Sample:
        path, texts, identity = json.loads(self._buffer[self._starts[index] : self._starts[index + 1]])
        for text in texts:
            require_short(text, path)
        return Sample(read_photo(in_either_case(Path(path))), texts, identity)
