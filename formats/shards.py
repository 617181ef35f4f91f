"""WebDataset's tar files, read in any order through an index."""

import contextlib
import functools
import hashlib
import os
import re
import tarfile
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from io import FileIO
from pathlib import Path

import numpy as np

from formats.census import Item, file_items
from formats.dataset_paths import is_shard
from formats.errors import UserError, as_user_error, notes, require
from formats.files import atomic_write
from formats.images import IMAGE_SUFFIXES
from formats.samples import Photo, Sample
from formats.text import MAX_TEXT_LENGTH, require_short

CAPTION_SUFFIXES = (".txt", ".text")
CLASS_SUFFIXES = (".cls",)
INDEX_VERSION = 2  # raise it when a shard's index would change
INDEX_ROW = np.dtype([("image_at", "<u8"), ("image_size", "<u4"), ("text_at", "<u8"), ("text_size", "<u4")])


@dataclass(slots=True)
class _Entry:
    """The offset and size of a sample's two members. No member lies at offset 0."""

    image: tuple[int, int] = (0, 0)
    text: tuple[int, int] = (0, 0)
    suffixes: list[str] = field(default_factory=list)

    @property
    def is_complete(self) -> bool:
        return self.image[0] > 0 and self.text[0] > 0


def _list_entries(archive: tarfile.TarFile, text_suffixes: Sequence[str]) -> list[_Entry]:
    entries: list[tuple[str, _Entry]] = []
    latest: dict[str, _Entry] = {}  # by the name without its suffix
    for member in archive:
        match = re.fullmatch(r"((?:.*/)?[^./][^/]*)(\.[^./]+)", member.name)
        if not match or not member.isfile():
            continue
        key = match[1]
        suffix = match[2].lower()
        if suffix not in IMAGE_SUFFIXES and suffix not in text_suffixes:
            continue
        entry = latest.get(key)
        if not entry or suffix in entry.suffixes or (entry.is_complete and entry is not entries[-1][1]):
            entry = latest[key] = _Entry()
            entries.append((key, entry))
        entry.suffixes.append(suffix)
        if suffix in text_suffixes:
            entry.text = (member.offset_data, member.size)
        else:
            entry.image = (member.offset_data, member.size)

    def is_extra(key: str, entry: _Entry) -> bool:  # such as 7.mask.png beside 7.jpg and 7.txt
        owner = re.sub(r"\.[^/]*$", "", key)
        return not entry.is_complete and owner != key and owner in latest

    return [entry for key, entry in entries if not is_extra(key, entry)]


@functools.lru_cache(maxsize=2)
def _open(path: Path, index: Path) -> tuple[FileIO, FileIO]:
    """Kept open, so that a network disk goes on reading ahead."""
    return path.open("rb", buffering=0), index.open("rb", buffering=0)


class Shard:
    """The samples of one tar file. `write_index` stores an INDEX_ROW for each, and they are read a row at a time."""

    def __init__(self, path: Path, text_suffixes: tuple[str, ...], index_folder: Path) -> None:
        self.path = path
        self.text_suffixes = text_suffixes
        status = path.stat()
        version = repr([str(path.resolve()), status.st_size, status.st_mtime_ns, text_suffixes, INDEX_VERSION])
        self.index = index_folder / f"{hashlib.sha256(version.encode()).hexdigest()[:32]}.index"

    def write_index(self) -> None:
        with (
            as_user_error(f"{self.path}: not a whole, uncompressed tar file", OSError, tarfile.TarError),
            self.path.open("rb") as file,
            tarfile.open(fileobj=file, mode="r:") as archive,
        ):
            entries = _list_entries(archive, self.text_suffixes)
            file.seek(archive.offset)  # tarfile takes a torn header for the end
            require(file.read(512) == bytes(512), f"{self.path}: truncated or damaged after {len(entries)} samples")
        has_pairs = not entries or any(entry.is_complete for entry in entries)
        require(has_pairs, f"{self.path}: holds no image with a {' or '.join(self.text_suffixes)} of the same name")
        rows = np.array([(*entry.image, *entry.text) for entry in entries], INDEX_ROW)
        with as_user_error(f"index_folder: {self.index.parent}", OSError):
            self.index.parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(self.index, shared=True) as partial:
                partial.write(rows.tobytes())

    def __len__(self) -> int:
        return self.index.stat().st_size // INDEX_ROW.itemsize

    def _read(self, number: int, member: str) -> bytes:
        source = f"{self.path}: sample {number}"
        with as_user_error(source, OSError):
            archive, index = _open(self.path, self.index)
            row = np.frombuffer(os.pread(index.fileno(), INDEX_ROW.itemsize, number * INDEX_ROW.itemsize), INDEX_ROW)[0]
            require(row[f"{member}_at"], f"{source}: has no {member}")
            may_be_short = row["text_size"] <= 4 * MAX_TEXT_LENGTH  # UTF-8 takes up to 4 bytes a character
            require(may_be_short, f"{source}: its text is past the limit of {MAX_TEXT_LENGTH:,} characters")
            return os.pread(archive.fileno(), row[f"{member}_size"], row[f"{member}_at"])

    def text(self, number: int) -> str:
        source = f"{self.path}: sample {number}"
        with as_user_error(source, UnicodeError):
            text = self._read(number, "text").decode("utf-8-sig")
        require_short(text, source)
        return text

    def __getitem__(self, number: int) -> Sample:
        return Sample(Photo(f"{self.path}: sample {number}", self._read(number, "image")), [self.text(number)])

    def describe(self, number: int) -> tuple[str, list[str]]:
        return f"{self.path}: sample {number}", [self.text(number)]

    def label(self) -> str:
        """What tells it from another shard of its name, without reading it all: its length and its first text."""
        with contextlib.suppress(UserError):
            return f"{len(self)} {self.text(0) if len(self) else ''}"
        return str(len(self))


def shard_items(shards: Sequence[Shard]) -> list[Item]:
    paths = [shard.path for shard in shards]
    return file_items(paths[0].parent, paths, (shard.label() for shard in shards)) if shards else []


@dataclass
class Indexing:
    """A dataset whose loading writes the shards' indexes, so that a loader's workers can share the job."""

    shards: list[Shard]

    def __len__(self) -> int:
        return len(self.shards)

    def __getitem__(self, number: int) -> int:
        self.shards[number].write_index()
        return number


def _report_gaps(paths: Sequence[Path]) -> None:
    """A folder or a * takes the shards that are there, so only their numbers can show that a download has failed."""
    series = defaultdict(set)
    for path in paths:
        if match := re.fullmatch(r"(.*\D)(\d+)\.tar", str(path), re.IGNORECASE):
            series[match[1]].add(int(match[2]))
    for prefix, numbers in series.items():
        absent = max(numbers) - min(numbers) + 1 - len(numbers)
        if absent:
            first = min(number + 1 for number in numbers if number + 1 not in numbers)
            notes.warning(f"{prefix}*.tar: {absent} shards are absent from the series, from number {first} on")


def find_shards(paths: Sequence[Path], text_suffixes: tuple[str, ...], index_folder: str | Path) -> list[Shard]:
    """The tar files among `paths`. Those whose `index` does not exist need `write_index` before they are read."""
    tars = [path for path in paths if is_shard(path)]
    _report_gaps(tars)
    return [Shard(path, text_suffixes, Path(index_folder).expanduser()) for path in tars]
