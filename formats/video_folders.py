"""The videos under a folder, each a file or a folder of frames, and how lists and class folders refer to them."""

import itertools
import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from formats.census import Census, file_items
from formats.errors import UserError, as_user_error, notes, preview, require
from formats.files import is_loop, is_visible, note_left_out
from formats.images import IMAGE_SUFFIXES
from formats.labels import name_key
from formats.splits import for_use, split_named
from formats.videos import VIDEO_SUFFIXES, is_flow, is_video

LIST_SUFFIXES = (".txt", ".csv", ".tsv", ".json")


class Entry(NamedTuple):
    source: str  # file:line
    path: str
    label: int | str | None  # an id of the labels file, or a class's name


def _suffix(name: str) -> str:
    return os.path.splitext(name)[1].lower()


def _are_frames(names: Sequence[str]) -> bool:
    suffixes = list(map(_suffix, names))
    pictures = [suffix for suffix in suffixes if suffix in IMAGE_SUFFIXES]
    return len(pictures) > len(names) / 2 and VIDEO_SUFFIXES.isdisjoint(suffixes)


def _stem(path: str) -> str:
    name = path.rpartition("/")[2]
    return os.path.splitext(name)[0] if _suffix(name) in VIDEO_SUFFIXES else name


class DataFolder:
    """What lies under `root`, from one walk. Paths are relative to it."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.videos: list[str] = []
        self.texts: list[Path] = []  # possible lists
        self.others: list[str] = []
        self.folder_keys: set[str] = set()  # the names of all folders, as class names are compared
        self._with_flow = 0
        with as_user_error(self.root, OSError):
            self._walk("")
        if self._with_flow:
            notes.warning(f"{root}: {self._with_flow} folders of frames also hold optical flow, which is left out")
        self._known = set(self.videos)
        self._by_name = defaultdict(list)  # by stem and by each folder above; "" is any folder, and "/" none
        for video in self.videos:
            for folder in {"", *(video.split("/")[:-1] or ["/"])}:
                self._by_name[_stem(video), folder].append(video)

    def _walk(self, folder: str) -> None:
        with os.scandir(self.root / folder) as listing:
            visible = (entry for entry in listing if is_visible(entry.name))
            peeked = list(itertools.islice(visible, 32))  # listing every frame of a dataset would take hours
            if folder and _are_frames([entry.name for entry in peeked]):
                self.videos.append(folder.rstrip("/"))
                if any(is_flow(entry.name) for entry in peeked):
                    self._with_flow += 1
                return
            entries = sorted([*peeked, *visible], key=lambda entry: entry.name)
        for entry in entries:
            if entry.is_dir():
                self.folder_keys.add(name_key(entry.name))
                if not is_loop(Path(entry)):
                    self._walk(f"{folder}{entry.name}/")
            elif _suffix(entry.name) in LIST_SUFFIXES:
                self.texts.append(Path(entry))
            elif is_video(entry.path):
                self.videos.append(folder + entry.name)
            else:
                self.others.append(folder + entry.name)

    def _named(self, stem: str, folder: str) -> list[str]:
        return self._by_name.get((stem, folder), [])

    def find(self, entry: Entry, part: str) -> Path | None:
        """The listed video, perhaps in another format or deeper down, but never in a folder of another name."""
        stem = _stem(entry.path)
        if replacements := self._named(stem, "replacement_for_corrupted_k400"):
            return self.root / replacements[0]
        if entry.path in self._known:
            return self.root / entry.path
        folders = set(entry.path.split("/")[:-1])
        candidates = min((self._named(stem, folder) for folder in ("", *folders)), key=len)
        found = [video for video in candidates if folders <= set(video.split("/"))] or self._named(stem, "/")
        if not found and os.path.exists(self.root / entry.path):
            return self.root / entry.path
        found = [video for video in found if video.endswith(entry.path)] or found
        found = [video for video in found if part in map(split_named, video.split("/"))] or found
        if len(found) > 1:  # links to one file are one video, and a broken link is none
            real = {(self.root / video).resolve(): video for video in sorted(found, key=len, reverse=True)}
            found = sorted(video for path, video in real.items() if path.exists())
        require(len(found) < 2, f"{entry.source}: {entry.path} could be {' or '.join(found[:2])}; narrow `data` down")
        return self.root / found[0] if found else None

    def _split_folders(self, paths: Sequence[list[str]], depth: int) -> dict[str, str]:
        """The split of each folder at this depth that is named after one. It is empty if they are classes."""
        tops = {path[depth] for path in paths if len(path) > depth + 1}
        splits = {top: split for top in sorted(tops) if (split := split_named(top))}
        if len(set(splits.values())) > 1 or len(splits) == len(tops):
            return splits
        for path in paths:  # `train` may be a vehicle, but then it holds its videos itself
            if path[depth] in splits and len(path) > depth + 2:
                readings = f"{path[depth]}/ could be a split or a class, beside {min(tops - splits.keys())}/"
                raise UserError(f"data: in {self.root}, {readings}; give `data` as that folder, or rename one")
        return {}

    def by_class(self, part: str, census: Census) -> tuple[list[Entry], str]:
        """The videos of a folder per class, and a description of where they are."""
        paths = [video.split("/") for video in self.videos]
        parent = os.path.commonpath([os.path.dirname(video) for video in self.videos] or [""])
        depth = len(Path(parent).parts)  # archives unpack into a folder
        origin = f"the class folders in {self.root}"
        taken = [parent]
        if splits := self._split_folders(paths, depth):
            wanted = next((split for split in for_use(part) if split in splits.values()), None)
            tops = [top for top, split in splits.items() if split == wanted]
            others = sorted({path[depth] for path in paths} - set(tops))
            paths = [path for path in paths if path[depth] in tops]
            taken = [os.path.join(parent, top) for top in tops]
            origin += f", under {', '.join(tops) or part}/" + (f" (not {preview(others)})" if others else "")
            depth += 1
        entries = [Entry(origin, "/".join(path), path[depth] if len(path) > depth + 1 else None) for path in paths]
        if splits or part == "val":  # without splits, once for both parts
            texts = [path.relative_to(self.root).as_posix() for path in self.texts]
            inside = tuple(os.path.join(folder, "") for folder in taken)
            strays = [name for name in self.others + texts if name.startswith(inside) and name.count("/") > depth]
            note_left_out(self.root, strays, "no videos")
        if splits:
            return entries, origin
        classes = itertools.groupby(entries, key=lambda entry: entry.label)
        every_fifth = [number % 5 == 1 for _, of_class in classes for number, _ in enumerate(of_class)]
        items = file_items(self.root, (self.root / e.path for e in entries), (e.label for e in entries))
        is_test, why = census.hold_out(items, every_fifth)
        chosen = [entry for entry, tested in zip(entries, is_test, strict=True) if tested == (part == "val")]
        return chosen, f"{origin} ({why})"


def videos_in(folder: Path) -> list[Path]:
    """The folder itself if it holds frames, else the videos under it."""
    with as_user_error(folder, OSError):
        if _are_frames(list(filter(is_visible, os.listdir(folder)))):
            return [folder]
    found = DataFolder(folder)
    note_left_out(folder, [*found.others, *found.texts], "no videos")
    return [folder / video for video in found.videos]
