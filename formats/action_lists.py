"""Labelled videos: the lists of Kinetics, UCF101, HMDB51 and SSv2, lines of `PATH LABEL`, and a folder per class."""

import os
import random
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Literal, NamedTuple

from formats.census import Census, Item, file_items
from formats.errors import UserError, as_user_error, notes, preview, require
from formats.files import list_files, note_left_out, write_text
from formats.labels import Labels, name_key, read_labels
from formats.text import read_json, read_lines, read_table
from formats.video_folders import DataFolder, Entry
from formats.videos import VIDEO_SUFFIXES

HMDB_SPLIT = re.compile(r"(.+)_test_split(\d)\.txt", re.IGNORECASE)
LIST_NAMES = {
    "train": r"trainlist0{split}\.txt|.+_test_split{split}\.txt|((kinetics|something).*[-_])?train\.(txt|csv|json)",
    "val": r"testlist0{split}\.txt|.+_test_split{split}\.txt|((kinetics|something).*[-_])?val(id\w*)?\.(txt|csv|json)",
}
LABEL_NAMES = r"classInd\.txt|labels\.(txt|csv)|(something.*-)?labels\.json"


def read_plain_list(path: Path) -> Iterator[Entry]:
    """Lines of `PATH LABEL`. In UCF101's files, and without a label, the folder is the class."""
    is_ucf = re.fullmatch(r"(train|test)list\d+", path.stem, re.IGNORECASE)
    started = False
    for source, line in read_lines(path):
        match = re.fullmatch(r"(.*[^\s,;])[\s,;]+(-?\d+)", line)
        video = PurePosixPath((match[1] if match else line).strip('"').replace("\\", "/"))
        if match and not (is_ucf and video.parent.name):
            yield Entry(source, str(video), int(match[2]))
        elif video.parent.name:
            yield Entry(source, str(video), video.parent.name)
        else:
            require(not started and video.suffix.lower() not in VIDEO_SUFFIXES, f"{source}: expected PATH LABEL")
            notes.warning(f"{source}: taken for a title and skipped")
            continue
        started = True


def read_list(path: Path, part: str, split: int = 1) -> Iterator[Entry]:
    """The videos in a list of any known kind. HMDB51's, a file or a folder of them, hold both parts."""
    if path.is_dir():
        for file in list_files(path):
            if (match := HMDB_SPLIT.fullmatch(file.name)) and int(match[2]) == split:
                yield from read_list(file, part)
    elif match := HMDB_SPLIT.fullmatch(path.name):
        for source, video, flag in read_plain_list(path):
            require(flag in (0, 1, 2), f"{source}: expected a file and 0, 1 or 2")
            if flag == (1 if part == "train" else 2):
                yield Entry(source, video, match[1])
    elif path.suffix.lower() == ".json":
        with as_user_error(f"{path}: expected SSv2's list of id and template", TypeError, KeyError, AttributeError):
            for record in read_json(path):
                name = re.sub(r"[\[\]]", "", record.get("template", ""))
                yield Entry(f"{path}: id {record['id']}", f"{record['id']}.webm", name or None)
    elif (rows := read_table(path, "youtube_id", "time_start", "time_end")) is not None:
        for source, row in rows:
            require(row["youtube_id"], f"{source}: has no youtube_id")
            with as_user_error(f"{source}: expected times in seconds", ValueError, OverflowError):
                start = int(float(row["time_start"]))
                end = int(float(row["time_end"]))
            yield Entry(source, f"{row['youtube_id']}_{start:06d}_{end:06d}.mp4", row.get("label") or None)
    else:
        yield from read_plain_list(path)


def find_file(folder: DataFolder, key: str, given: str, pattern: str) -> Path | None:
    """The file that a key names, from here or from `data`; if it names none, the one that matches `pattern`."""
    if given:
        places = [path for path in (Path(given).expanduser(), folder.root / given) if path.exists()]
        require(places, f"{key}: {given} is neither here nor in {folder.root}")
        return places[0]
    matches = [path for path in folder.texts if re.fullmatch(pattern, path.name, re.IGNORECASE)]
    found = sorted({path.parent if HMDB_SPLIT.fullmatch(path.name) else path for path in matches})
    require(len(found) < 2, f"{key}: say which of {', '.join(map(str, found[:4]))}")
    return found[0] if found else None


def find_video(folder: DataFolder, entry: Entry, part: str) -> Path | None:
    """TSN's lines are `FOLDER FRAMES LABEL`, which leaves the number of frames at the end of the path."""
    if path := folder.find(entry, part):
        return path
    counted = re.fullmatch(r"(.*[^\s,;])[\s,;]+\d+", entry.path)
    frames = folder.find(entry._replace(path=counted[1]), part) if counted else None
    return frames if frames and frames.is_dir() else None


@dataclass
class VideoSet:
    classes: list[str]
    paths: list[Path]
    labels: list[int]  # positions in `classes`
    absent: list[tuple[str, int]]  # a line on each video that is listed but not there, and its label

    @property
    def missing(self) -> list[str]:
        return [line for line, _ in self.absent]

    @property
    def listed(self) -> int:
        return len(self.paths) + len(self.missing)

    def items(self, root: Path) -> list[Item]:
        return file_items(root, self.paths, (self.classes[label] for label in self.labels))

    def of_classes(self, names: Collection[str]) -> "VideoSet":
        """Those of these classes, numbered anew."""
        keys = set(map(name_key, names))
        kept = [label for label, name in enumerate(self.classes) if name_key(name) in keys]
        positions = {label: position for position, label in enumerate(kept)}
        part = self.take([index for index, label in enumerate(self.labels) if label in positions])
        labels = [positions[label] for label in part.labels]
        missing = [(line, positions[label]) for line, label in self.absent if label in positions]
        return VideoSet([self.classes[label] for label in kept], part.paths, labels, missing)

    def without(self, broken: Mapping[int, str]) -> "VideoSet":
        """The broken ones, by index, count as missing."""
        rest = self.take([index for index in range(len(self.paths)) if index not in broken])
        return replace(rest, absent=self.absent + [(broken[index], self.labels[index]) for index in sorted(broken)])

    def take(self, indices: Sequence[int]) -> "VideoSet":
        paths = [self.paths[index] for index in indices]
        return VideoSet(self.classes, paths, [self.labels[index] for index in indices], self.absent)


def require_names_in_place(names: Labels, entries: Sequence[Entry], trained: Sequence[str]) -> None:
    """Names without ids must fit the list's numbers, unless training or the videos' folders confirm them."""
    if not names.by_position or list(names.values()) == list(trained):
        return
    numbered = [(entry, entry.label) for entry in entries if isinstance(entry.label, int)]
    ids = {name_key(name): number for number, name in names.items()}
    by_folder = [ids.get(name_key(os.path.basename(os.path.dirname(entry.path)))) for entry, _ in numbered]
    agrees = [number == label for number, (_, label) in zip(by_folder, numbered, strict=True) if number is not None]
    if agrees and not any(agrees):
        entry, label = next(pair for pair, number in zip(numbered, by_folder, strict=True) if number is not None)
        readings = f"{entry.path} is {names.get(label)!r} by its label, but not by its folder"
        raise UserError(f"{names.path}: {readings}. Remove a title, or begin each line with its id")
    if not agrees:
        names.require_no_title(label for _, label in numbered)


def label_entries(
    entries: Sequence[Entry], labels_file: Path | None, trained: Sequence[str], keep_trained: bool
) -> tuple[list[str], list[tuple[Entry, int]]]:
    """The class names, and the entries of those classes, each with its class's position."""
    named = {name_key(entry.label): entry.label for entry in entries if isinstance(entry.label, str)}
    names: dict[int, str]
    if labels_file:
        names = read_labels(labels_file)
        require_names_in_place(names, entries, trained)
    elif keep_trained and named.keys() <= set(map(name_key, trained)):
        names = dict(enumerate(trained))
    else:
        names = dict(enumerate(name.replace("_", " ") for name in sorted(named.values())))
    positions: dict[int | str | None, int] = {number: position for position, number in enumerate(names)}
    positions |= {name_key(name): position for position, name in enumerate(names.values())}
    # Labels may pick some of the data's classes. Where each side has names that the other lacks, one is misspelt.
    strays = [name for key, name in named.items() if key not in positions]
    if strays and (unused := [name for name in names.values() if name_key(name) not in named]):
        raise UserError(f"{labels_file}: has {unused[0]!r}, which the videos lack, but not their {strays[0]!r}")
    labelled = []
    for entry in entries:
        key = name_key(entry.label) if isinstance(entry.label, str) else entry.label
        require(key in positions or isinstance(key, str), f"{entry.source}: {labels_file} has no id {key}")
        if key in positions:
            labelled.append((entry, positions[key]))
    return list(names.values()), labelled


def read_videos(
    folder: DataFolder,
    part: Literal["train", "val"],
    given_list: str,
    given_labels: str,
    census: Census,
    split: int = 1,
    trained: Sequence[str] = (),
    by_name: bool = False,
) -> VideoSet:
    """One part of a dataset. A list or labels file that is not given is looked for.

    Without labels, it keeps the `trained` classes if this is their dataset. The `census` divides class folders
    that have no train/ and val/. `by_name` refuses a list that gives its classes as numbers.
    """
    if list_file := find_file(folder, f"{part}_list", given_list, LIST_NAMES[part].format(split=split)):
        listed = list(read_list(list_file, part, split))
        origin = str(list_file)
    else:
        require(split == 1, f"splits: {folder.root} has no {part} list for split {split}")
        listed, origin = folder.by_class(part, census)
    entries = [entry for entry in listed if entry.label not in (None, -1)]
    hint = "" if list_file else f"; expected a folder per class, official split files, or {part}_list"
    require(entries, f"data: no labelled {part} videos in {origin}{hint}")
    numbered = next((entry.source for entry in entries if isinstance(entry.label, int)), None)
    require(not (by_name and numbered), f"novel_list: needed, as {origin} has the ids of the base classes")
    # Ids fit any labels file, so one that was merely found goes only with a list that was found too.
    labels_file = find_file(folder, "labels", given_labels, "" if numbered and given_list else LABEL_NAMES)
    require(labels_file or not numbered, f"labels: not set, but {numbered} gives its class as a number")
    is_trained_data = census.training or census.is_same_folder or set(map(name_key, trained)) <= folder.folder_keys
    classes, labelled = label_entries(entries, labels_file, trained, is_trained_data)
    videos = VideoSet(classes, [], [], [])
    for entry, label in labelled:
        if path := find_video(folder, entry, part) if list_file else folder.root / entry.path:
            videos.paths.append(path)
            videos.labels.append(label)
        else:
            videos.absent.append((f"{entry.source}: {entry.path} is not in {folder.root}", label))
    require(videos.paths, f"data: none of the {len(labelled)} {part} videos is there: {''.join(videos.missing[:1])}")
    counts = {
        "videos without a label are left out": len(listed) - len(entries),
        "videos of other classes are left out": len(entries) - len(labelled),
        "classes have no video": len(classes) - len(set(videos.labels)),
    }
    summary = [f"{part}: {len(labelled)} videos from {origin}"]
    summary += [f"{len(classes)} classes from {labels_file or 'there'}: {preview(classes)}"]
    summary += [f"{count} {what}" for what, count in counts.items() if count]
    notes.warning("; ".join(summary))
    return videos


def as_list(value: str | list[str]) -> list[str]:
    """One file's name or several; "" where none is given."""
    if isinstance(value, str):
        return [value]
    return value or [""]


class Lists(NamedTuple):
    """The files that define a dataset's parts, from the current folder or the dataset's. "" is looked for."""

    train_list: str = ""
    val_list: str | list[str] = ""
    labels: str | list[str] = ""  # one, or one for each val_list
    splits: Sequence[int] = (1,)  # of UCF101's or HMDB51's official three
    novel_list: str = ""  # not needed where val_list names its classes
    novel_labels: str = ""  # "" for no novel classes


def _without_halves(folder: DataFolder, lists: Lists) -> Lists | None:
    """If the halves of base-to-novel are to be derived, the lists of all classes.

    That is when the recipes' `novel_labels` file is not there, and `labels` names no base classes.
    """

    def is_absent(name: str) -> bool:
        return not (os.path.exists(name) or (folder.root / name).exists())

    if lists.novel_labels != "novel_labels.csv" or not is_absent(lists.novel_labels) or lists.novel_list:
        return None
    if lists.labels == "base_labels.csv" and is_absent("base_labels.csv"):
        return lists._replace(labels="", novel_labels="")
    return None if "base" in os.path.basename(as_list(lists.labels)[0]) else lists._replace(novel_labels="")


def base_classes(videos: VideoSet) -> list[str]:
    """ViFi-CLIP's rule: the half of the classes with the most training videos. Of equals, the earlier ones."""
    require(len(videos.classes) >= 4, f"base-to-novel needs four classes or more, not {len(videos.classes)}")
    counts = Counter([*videos.labels, *(label for _, label in videos.absent)])
    ranked = sorted(range(len(videos.classes)), key=lambda label: -counts[label])
    base = [videos.classes[label] for label in sorted(ranked[: (len(ranked) + 1) // 2])]
    novel = [name for name in videos.classes if name not in base]
    notes.warning(f"no novel_labels.csv, so the {len(base)} most frequent classes are the base: {preview(base)}")
    notes.warning(f"the {len(novel)} others are novel: {preview(novel)}")
    return base


def read_test_sets(
    folder: DataFolder, lists: Lists, census: Census, trained: Sequence[str] = ()
) -> dict[str, VideoSet]:
    """By the prefix of their scores: none; or split1_, split2_ and so on; and novel_. None was trained on."""
    if whole := _without_halves(folder, lists):
        tests = read_test_sets(folder, whole, census)
        require("" in tests, "base-to-novel takes one val_list, and one of the splits")
        classes = tests[""].classes
        is_base = len(trained) <= len(classes) // 2 + 1 and set(map(name_key, trained)) & set(map(name_key, classes))
        base = trained if is_base else base_classes(read_training_set(folder, whole, census))
        novel = [name for name in classes if name_key(name) not in set(map(name_key, base))]
        halves = {"": tests[""].of_classes(base), "novel_": tests[""].of_classes(novel)}
        require(all(half.paths for half in halves.values()), "base-to-novel: a half of the classes has no test video")
        return halves
    val_lists = as_list(lists.val_list)
    labels = as_list(lists.labels)
    splits = lists.splits
    count = max(len(val_lists), len(splits))
    matched = {len(val_lists), len(labels), len(splits)} <= {1, count}
    require(matched, f"val_list, labels and splits: expected one or {count} of each")
    tests = {}
    for index in range(count):
        val_list = val_lists[index % len(val_lists)]
        names = labels[index % len(labels)]
        split = splits[index % len(splits)]
        number = split if len(splits) > 1 else index + 1
        prefix = f"split{number}_" if count > 1 else ""
        tests[prefix] = read_videos(folder, "val", val_list, names, census, split, trained)
    distinct = {tuple(videos.paths) for videos in tests.values()}
    require(count == 1 or len(distinct) > 1, "splits: the data has only one")
    require(lists.novel_labels or not lists.novel_list, "novel_labels: needed with novel_list")
    if lists.novel_labels:
        novel_list = lists.novel_list or val_lists[0]
        by_name = not lists.novel_list
        tests["novel_"] = read_videos(folder, "val", novel_list, lists.novel_labels, census, splits[0], (), by_name)
    for prefix, videos in tests.items():
        is_new = census.add_test(videos.items(folder.root), f"{prefix}val")
        tests[prefix] = videos.take([index for index in range(len(is_new)) if is_new[index]])
    return tests


def read_training_set(folder: DataFolder, lists: Lists, census: Census) -> VideoSet:
    require(len(lists.splits) == 1, "splits: train on one, since each holds the others' test videos")
    if whole := _without_halves(folder, lists):
        videos = read_training_set(folder, whole, census)
        return videos.of_classes(base_classes(videos))
    return read_videos(folder, "train", lists.train_list, as_list(lists.labels)[0], census, lists.splits[0])


def note_unused(folder: DataFolder, sets: Iterable[VideoSet]) -> None:
    used = {os.fspath(path) for videos in sets for path in videos.paths}
    unused = [video for video in folder.videos if os.fspath(folder.root / video) not in used]
    note_left_out(folder.root, unused, "videos of no part that is read")


def pick_shots(videos: VideoSet, shots: int, seed: int) -> VideoSet:
    """At most `shots` videos of each class. With the same seed, fewer shots are among more."""
    taken: Counter[int] = Counter()
    chosen = []
    for index in random.Random(seed).sample(range(len(videos.paths)), len(videos.paths)):
        taken[videos.labels[index]] += 1
        if taken[videos.labels[index]] <= shots:
            chosen.append(index)
    short = [label for label, count in taken.items() if count < shots]
    notes.warning(f"shots: kept {len(chosen)} videos; {len(short)} classes have under {shots}")
    return replace(videos.take(chosen), absent=[])


def write_unread(path: Path, reasons: Sequence[str]) -> None:
    """Note the first few reasons, and keep all of them in a file. With none, there is no file."""
    path.unlink(missing_ok=True)
    if reasons:
        write_text(path, "\n".join(reasons) + "\n")
        title = f"{len(reasons)} videos are missing or broken; all are named in {path}"
        notes.warning("\n  ".join([title, *reasons[:5]]))
