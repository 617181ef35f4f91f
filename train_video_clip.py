"""Action recognition by fine-tuning CLIP on videos: ViFi-CLIP and TC-CLIP. Manual: docs/video_clip.md.

Rasheed, Khattak, Maaz, Khan and Khan, "Fine-tuned CLIP Models are Efficient Video Learners", CVPR 2023, with code at
github.com/muzairkhattak/ViFi-CLIP. Kim, Han, Kim and Han, "Leveraging Temporal Contextualization for Video Action
Recognition", ECCV 2024, with code at github.com/naver-ai/tc-clip.

  torchrun --nproc-per-node=8 train_video_clip.py --config vifi_k400 --opts data=/datasets/k400
  python train_video_clip.py --eval --weights runs/vifi_k400/last.pt --opts data=/datasets/ucf101 'splits=[1,2,3]'
  python train_video_clip.py --predict clip.mp4 --classes juggling "riding a bike" --weights runs/vifi_k400/last.pt

Shapes: B clips of T frames, each S x S pixels or N tokens; V views of a video; C classes and K templates, packed into
R rows of L tokens and up to E texts; W is a tower's width, H its heads, and D the size of a feature.
"""

import argparse
import bisect
import contextlib
import itertools
import math
import os
import random
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw, ImageOps
from torch import Tensor, nn

import common
from common import Amount, Count, PackedTexts, Share, Whole, print0, require

Method = Literal["clip", "vifi", "vifi_image", "vifi_text", "vifi_prompted", "tc_clip"]


@dataclass
class Config(common.RunConfig):
    # ViFi-CLIP's recipe for Kinetics-400. RunConfig holds the keys for hardware, logging and saving.
    batch_size: Count = 512  # clips per optimizer step, over all processes
    micro_batch_size: Count = 4  # the most clips one process holds at once; accumulation follows from it
    epochs: Count = 30  # passes over the training set
    warmup_epochs: Amount = 5  # of linear warm-up; the cosine starts at step 0 all the same
    lr: Amount = 2.2e-5  # peak learning rate; the cosine ends at a hundredth of it
    lr_lag: Share = 0.0  # steps by which the rate trails the schedule; the authors' is 1 / their accumulation
    weight_decay: Amount = 0.001  # AdamW's, on every trained tensor
    label_smoothing: Share = 0.1  # share of the target that is spread over all classes
    ema_decay: Share = 0.999  # with ema=true, which no published recipe has
    seed: Whole = 1024  # decides new weights, the sample order, the augmentation and the `shots`

    # The model
    method: Method = "vifi"  # clip (untrained), vifi, vifi_image, vifi_text, vifi_prompted or tc_clip
    backbone: str = common.OPENAI_CLIP  # any CLIP ViT: a hub id, a folder, OpenAI's .pt or a state dict
    tokenizer: str = ""  # a hub id, a folder or a tokenizer.json; by default the backbone's, else OpenAI's
    frames: Count = 16  # in a clip
    template: str = "auto"  # a class's text, with {} for its name, or a file of several; auto: the method's
    split_capitals: bool | Literal["auto"] = "auto"  # read TaiChi as Tai Chi; auto: for tc_clip
    prompt_tokens: Count = 4  # vifi_prompted and tc_clip: learned tokens before the text
    prompt_depth: Count = 9  # vifi_prompted: blocks of each tower that get prompts
    prompt_lr_factor: Amount = 10.0  # tc_clip: on the rate of the prompts and of the layer that adapts them
    context_tokens: Count = 96  # tc_clip: tokens that summarise a clip
    seed_share: Share = 0.3  # tc_clip: of each frame's patches, those that go into the summary
    merges_per_round: Count = 100  # tc_clip: the most tokens that one round of merging removes
    weight_ensemble: Share = 1.0  # for --eval and --predict: the fine-tuned weights' share; the rest is the backbone's

    # The data. Files that are not named here are looked for under `data`.
    train_list: str = ""  # lines of PATH LABEL, or an official split file
    val_list: str | list[str] = ""  # the same for testing; several give a mean and a deviation
    labels: str | list[str] = ""  # the class names; one file, or one for each val_list
    splits: list[int] = field(default_factory=lambda: [1])  # of UCF101's or HMDB51's three
    novel_labels: str = ""  # base-to-novel: the classes that are scored apart and never trained on
    novel_list: str = ""  # their videos, unless val_list is an official file, which has them
    shots: Count | None = None  # train on this many videos of each class
    max_unreadable: Share = 0.2  # share of the training videos that may be missing or broken
    test_clips: Count = 1  # views in time
    test_crops: int = 1  # views in space: 1 or 3

    # The augmentation
    mirror: bool | Literal["auto"] = "auto"  # half of the clips; auto: unless classes tell left from right, as in SSv2
    colour_jitter: Share = 0.8  # share of the clips
    grey: Share = 0.2  # share of the clips
    mixup_alpha: Amount = 0.8  # of mixup's Beta distribution; 0 turns it off
    cutmix_alpha: Amount = 1.0  # the same for CutMix; with both on, each gets half of the groups
    mix_group: Count = 4  # clips that are mixed among themselves: one GPU's, for the authors

    is_pretrained = True

    def __post_init__(self) -> None:
        require(self.test_crops in (1, 3), f"test_crops: expected 1 or 3, got {self.test_crops}")
        require(self.splits and set(self.splits) <= {1, 2, 3}, "splits: expected some of [1, 2, 3]")

    def free_keys(self) -> set[str]:
        return super().free_keys() | {"backbone", "tokenizer", "weight_ensemble"}

    @property
    def has_prompts(self) -> bool:
        return self.method in ("vifi_prompted", "tc_clip")


# ---------------------------------------------------------------------------------------------------------------------
# Data: lists and labels

VIDEO_SUFFIXES = {".mp4", ".avi", ".webm", ".mkv", ".mov", ".m4v", ".mpg", ".mpeg", ".wmv", ".flv", ".ogv", ".gif"}
HMDB_SPLIT = re.compile(r"(.+)_test_split(\d)\.txt", re.IGNORECASE)
LIST_NAMES = {
    "train": r"trainlist0{split}\.txt|.+_test_split{split}\.txt|((kinetics|something).*[-_])?train\.(txt|csv|json)",
    "val": r"testlist0{split}\.txt|.+_test_split{split}\.txt|((kinetics|something).*[-_])?val(id\w*)?\.(txt|csv|json)",
}
LABEL_NAMES = r"classInd\.txt|labels\.(txt|csv)|(something.*-)?labels\.json"
TEST_FOLDERS = ("val", "valid", "validation", "test")


class Entry(NamedTuple):
    source: str  # file:line
    path: str
    label: int | str | None  # an id of the labels file, or a class's name


def read_plain_list(path: Path) -> Iterator[Entry]:
    """Lines of `PATH LABEL`. In UCF101's files, and without a label, the folder is the class."""
    is_ucf, started = re.fullmatch(r"(train|test)list\d+", path.stem, re.IGNORECASE), False
    for source, line in common.read_lines(path):
        match = re.fullmatch(r"(.*[^\s,;])[\s,;]+(-?\d+)", line)
        video = PurePosixPath((match[1] if match else line).strip('"').replace("\\", "/"))
        if match and not (is_ucf and video.parent.name):
            yield Entry(source, str(video), int(match[2]))
        elif video.parent.name:
            yield Entry(source, str(video), video.parent.name)
        else:
            require(not started and video.suffix.lower() not in VIDEO_SUFFIXES, f"{source}: expected PATH LABEL")
            print0(f"{source}: taken for a title and skipped")
            continue
        started = True


def read_list(path: Path, part: str, split: int = 1) -> Iterator[Entry]:
    """The videos in a list of any known kind. HMDB51's, a file or a folder of them, hold both parts."""
    if path.is_dir():
        for file in common.list_files(path):
            if (match := HMDB_SPLIT.fullmatch(file.name)) and int(match[2]) == split:
                yield from read_list(file, part)
    elif match := HMDB_SPLIT.fullmatch(path.name):
        for source, video, flag in read_plain_list(path):
            require(flag in (0, 1, 2), f"{source}: expected a file and 0, 1 or 2")
            if flag == (1 if part == "train" else 2):
                yield Entry(source, video, match[1])
    elif path.suffix.lower() == ".json":
        with common.blame(f"{path}: expected SSv2's list of id and template", TypeError, KeyError, AttributeError):
            for record in common.read_json(path):
                name = re.sub(r"[\[\]]", "", record.get("template", ""))
                yield Entry(f"{path}: id {record['id']}", f"{record['id']}.webm", name or None)
    elif (rows := common.read_table(path, "youtube_id", "time_start", "time_end")) is not None:
        for source, row in rows:
            require(row["youtube_id"], f"{source}: has no youtube_id")
            with common.blame(f"{source}: expected times in seconds", ValueError, OverflowError):
                start, end = int(float(row["time_start"])), int(float(row["time_end"]))
            yield Entry(source, f"{row['youtube_id']}_{start:06d}_{end:06d}.mp4", row.get("label") or None)
    else:
        yield from read_plain_list(path)


class DataFolder:
    """What lies under `data`, from one walk: videos, each a file or a folder of frames, and possible lists."""

    def __init__(self, cfg: Config) -> None:
        self.root = cfg.require_data()
        self.videos: list[str] = []  # relative to the root
        self.texts: list[Path] = []
        with common.blame(self.root, OSError):
            self._walk("")
        self._known, self._by_stem = set(self.videos), defaultdict(list)
        for video in self.videos:
            self._by_stem[self._stem(video)].append(video)

    def _walk(self, folder: str) -> None:
        with os.scandir(self.root / folder) as listing:
            visible = (entry for entry in listing if not entry.name.startswith((".", "__MACOSX", "lost+found")))
            peeked = list(itertools.islice(visible, 32))  # listing every frame of a dataset would take hours
            suffixes = [os.path.splitext(entry.name)[1].lower() for entry in peeked]
            pictures = sum(suffix in common.IMAGE_SUFFIXES for suffix in suffixes)
            if folder and pictures > len(peeked) / 2 and VIDEO_SUFFIXES.isdisjoint(suffixes):
                self.videos.append(folder.rstrip("/"))
                return
            entries = sorted([*peeked, *visible], key=lambda entry: entry.name)
        for entry in entries:
            suffix = os.path.splitext(entry.name)[1].lower()
            if entry.is_dir():
                self._walk(f"{folder}{entry.name}/")
            elif suffix in VIDEO_SUFFIXES:
                self.videos.append(folder + entry.name)
            elif suffix in (".txt", ".csv", ".json"):
                self.texts.append(Path(entry))

    @staticmethod
    def _stem(path: str) -> str:
        stem, suffix = os.path.splitext(name := path.rpartition("/")[2])
        return stem if suffix.lower() in VIDEO_SUFFIXES else name

    def find(self, entry: Entry, part: str) -> Path | None:
        """The listed video, perhaps in another format or deeper down, but never in a folder of another name."""
        if entry.path in self._known:
            return self.root / entry.path
        named, folders = self._by_stem.get(self._stem(entry.path), []), set(entry.path.split("/")[:-1])
        found = [video for video in named if "/" not in video or folders <= set(video.split("/"))]
        if not found and os.path.exists(self.root / entry.path):
            return self.root / entry.path
        found = [video for video in found if video.endswith(entry.path)] or found
        found = [video for video in found if part in video.split("/")] or found
        require(len(found) < 2, f"{entry.source}: {entry.path} could be {' or '.join(found[:2])}; narrow `data` down")
        return self.root / found[0] if found else None

    def file(self, key: str, given: str, pattern: str) -> Path | None:
        """The file that a key names, from here or from `data`; if it names none, the one that matches `pattern`."""
        if given:
            places = [path for path in (Path(given).expanduser(), self.root / given) if path.exists()]
            require(places, f"{key}: {given} is neither here nor in {self.root}")
            return places[0]
        matches = [path for path in self.texts if re.fullmatch(pattern, path.name, re.IGNORECASE)]
        found = sorted({path.parent if HMDB_SPLIT.fullmatch(path.name) else path for path in matches})
        require(len(found) < 2, f"{key}: say which of {', '.join(map(str, found[:4]))}")
        return found[0] if found else None

    def by_class(self, part: str, hold_out: bool) -> tuple[list[Entry], str]:
        """The videos of a folder per class, and a word on which they are."""
        paths = [video.split("/") for video in self.videos]
        parent = os.path.commonpath([os.path.dirname(video) for video in self.videos] or [""])
        shared = len(Path(parent).parts)  # archives unpack into a folder
        tops = {path[shared].lower() for path in paths}
        test = next((name for name in TEST_FOLDERS if name in tops), None)
        divided, origin = test and ("train" in tops or tops <= set(TEST_FOLDERS)), f"the class folders in {self.root}"
        if divided:
            top = "train" if part == "train" else test
            paths, origin = [path for path in paths if path[shared].lower() == top], f"{origin}, under {top}/"
        depth = shared + bool(divided)
        entries = [Entry(origin, "/".join(path), path[depth] if len(path) > depth + 1 else None) for path in paths]
        if divided or not hold_out:
            return entries, origin
        classes = [list(group) for _, group in itertools.groupby(entries, key=lambda entry: entry.label)]
        kept = [entry for group in classes for n, entry in enumerate(group) if (n % 5 == 1) == (part == "val")]
        return kept, f"{origin} (no train/ and val/, so every fifth video is held out)"


@dataclass
class VideoSet:
    classes: list[str]
    paths: list[Path]
    labels: list[int]  # positions in `classes`
    missing: list[str]  # a line on each video that is listed but absent

    @property
    def listed(self) -> int:
        return len(self.paths) + len(self.missing)


def name_key(name: str) -> str:
    return re.sub(r"[\s_]", "", name).casefold()


def label_entries(
    entries: Sequence[Entry], labels_file: Path | None, trained: Sequence[str]
) -> tuple[list[str], list[tuple[Entry, int]]]:
    """The class names, and the entries of those classes, each with its class's position."""
    named = {name_key(entry.label): entry.label for entry in entries if isinstance(entry.label, str)}
    if labels_file:
        names = common.read_labels(labels_file)
    else:
        own = [name.replace("_", " ") for name in sorted(named.values())]
        names = dict(enumerate(trained if named.keys() <= set(map(name_key, trained)) else own))
    positions: dict[int | str | None, int] = {number: position for position, number in enumerate(names)}
    positions |= {name_key(name): position for position, name in enumerate(names.values())}
    # Labels may pick some of the data's classes. Where each side has names that the other lacks, one is misspelt.
    strays = [name for key, name in named.items() if key not in positions]
    if strays and (unused := [name for name in names.values() if name_key(name) not in named]):
        raise common.UserError(f"{labels_file}: has {unused[0]!r}, which the videos lack, but not their {strays[0]!r}")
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
    split: int = 1,
    trained: Sequence[str] = (),
    hold_out: bool = False,
    by_name: bool = False,
) -> VideoSet:
    """One part of a dataset. Without labels, it keeps the `trained` classes if its own are among them."""
    if list_file := folder.file(f"{part}_list", given_list, LIST_NAMES[part].format(split=split)):
        listed, origin = list(read_list(list_file, part, split)), str(list_file)
    else:
        require(split == 1, f"splits: {folder.root} has no {part} list for split {split}")
        listed, origin = folder.by_class(part, hold_out)
    entries = [entry for entry in listed if entry.label not in (None, -1)]
    hint = "" if list_file else f"; expected a folder per class, official split files, or {part}_list"
    require(entries, f"data: no labelled {part} videos in {origin}{hint}")
    numbered = next((entry.source for entry in entries if isinstance(entry.label, int)), None)
    require(not (by_name and numbered), f"novel_list: needed, as {origin} has the ids of the base classes")
    # Ids fit any labels file, so one that was merely found goes only with a list that was found too.
    labels_file = folder.file("labels", given_labels, "" if numbered and given_list else LABEL_NAMES)
    require(labels_file or not numbered, f"labels: not set, but {numbered} gives its class as a number")
    classes, labelled = label_entries(entries, labels_file, trained)
    videos = VideoSet(classes, [], [], [])
    for entry, label in labelled:
        if path := folder.find(entry, part):
            videos.paths.append(path)
            videos.labels.append(label)
        else:
            videos.missing.append(f"{entry.source}: {entry.path} is not in {folder.root}")
    require(videos.paths, f"data: none of the {len(labelled)} {part} videos is there: {''.join(videos.missing[:1])}")
    notes = {
        "videos without a label are left out": len(listed) - len(entries),
        "videos of other classes are left out": len(entries) - len(labelled),
        "classes have no video": len(classes) - len(set(videos.labels)),
    }
    said = "".join(f"; {count} {note}" for note, count in notes.items() if count)
    print0(f"{part}: {len(labelled)} videos from {origin}; {len(classes)} classes from {labels_file or 'there'}{said}")
    return videos


def as_list(value: str | list[str]) -> list[str]:
    return [value] if isinstance(value, str) else value or [""]


def read_test_sets(cfg: Config, folder: DataFolder, trained: Sequence[str], hold_out: bool) -> dict[str, VideoSet]:
    """By the prefix of their scores: none; or split1_, split2_ and so on; and novel_."""
    lists, labels, sets = as_list(cfg.val_list), as_list(cfg.labels), {}
    count = max(len(lists), len(cfg.splits))
    matched = {len(lists), len(labels), len(cfg.splits)} <= {1, count}
    require(matched, f"val_list, labels and splits: expected one or {count} of each")
    for n in range(count):
        val_list, names, split = lists[n % len(lists)], labels[n % len(labels)], cfg.splits[n % len(cfg.splits)]
        prefix = f"split{split if len(cfg.splits) > 1 else n + 1}_" if count > 1 else ""
        sets[prefix] = read_videos(folder, "val", val_list, names, split, trained, hold_out)
    require(count == 1 or len({tuple(videos.paths) for videos in sets.values()}) > 1, "splits: the data has only one")
    require(cfg.novel_labels or not cfg.novel_list, "novel_labels: needed with novel_list")
    if cfg.novel_labels:
        given = cfg.novel_list or lists[0]
        sets["novel_"] = read_videos(
            folder, "val", given, cfg.novel_labels, cfg.splits[0], (), hold_out, not cfg.novel_list
        )
    return sets


def pick_shots(videos: VideoSet, shots: int, seed: int) -> VideoSet:
    """At most `shots` videos of each class. With the same seed, fewer shots are among more."""
    taken: Counter[int] = Counter()
    chosen = []
    for index in random.Random(seed).sample(range(len(videos.paths)), len(videos.paths)):
        taken[videos.labels[index]] += 1
        if taken[videos.labels[index]] <= shots:
            chosen.append(index)
    print0(f"shots: kept {len(chosen)} videos; {sum(n < shots for n in taken.values())} classes have under {shots}")
    return VideoSet(videos.classes, [videos.paths[i] for i in chosen], [videos.labels[i] for i in chosen], [])


def name_unread(path: Path, reasons: Sequence[str]) -> None:
    """Show the first few reasons, and keep all of them in a file."""
    if not common.is_main_process():
        return
    path.unlink(missing_ok=True)
    if reasons:
        common.write_text(path, "\n".join(reasons) + "\n")
        print0("\n  ".join([f"{len(reasons)} videos are missing or broken; all are named in {path}", *reasons[:5]]))


def read_training_sets(run: common.Run[Config]) -> tuple[VideoSet, dict[str, VideoSet]]:
    """The training videos and the test sets."""
    cfg, folder = run.cfg, DataFolder(run.cfg)
    require(len(cfg.splits) == 1, "splits: train on one, since each holds the others' test videos")
    videos = read_videos(folder, "train", cfg.train_list, as_list(cfg.labels)[0], cfg.splits[0], hold_out=True)
    test_sets = read_test_sets(cfg, folder, videos.classes, hold_out=True)
    if seen := set(videos.paths).intersection(itertools.chain(*(test.paths for test in test_sets.values()))):
        both_named = cfg.train_list and cfg.val_list
        require(both_named, f"{len(seen)} test videos are training videos too; give both train_list and val_list")
        print0(f"{len(seen)} test videos are training videos too, such as {min(seen)}")
    name_unread(run.output / "unread_train.txt", videos.missing)
    if cfg.shots:  # what is missing was never among them
        videos = pick_shots(videos, cfg.shots, cfg.seed)
    return videos, test_sets


# ---------------------------------------------------------------------------------------------------------------------
# Data: frames

TIMED_CODECS = ("h264", "hevc", "vp9", "libdav1d")  # those with one frame to a packet
Chooser = Callable[[int], np.ndarray]  # the number of frames in a video -> the indices that are wanted


def spaced_frames(count: int, frames: int, phase: np.ndarray) -> np.ndarray:
    """One frame from each of `frames` equal parts of a video, at `phase`, from 0 to 1, within the part."""
    return ((np.arange(frames) + phase) * count / frames).astype(int)


def view_frames(count: int, frames: int, views: int) -> np.ndarray:
    """(V, T) for testing. The authors draw several views at random; ours are evenly staggered."""
    return spaced_frames(count, frames, (np.arange(views)[:, None] + 0.5) / views)


def segment_frames(count: int, frames: int) -> np.ndarray:
    """The authors' random draw: one frame from each segment of a whole number of frames."""
    if count < frames:
        return np.round(np.arange(frames) * count / frames).astype(int) % count
    return np.arange(frames) * (count // frames) + np.random.randint(count // frames, size=frames)


def training_frames(count: int, frames: int) -> np.ndarray:
    if frames < count < 2 * frames:  # segments of one frame would hide the video's end for good
        return spaced_frames(count, frames, np.random.rand(frames))
    return segment_frames(count, frames)


def decode_by_time(container: Any, stream: Any, times: Sequence[int], keyframes: Sequence[int]) -> list[Any] | None:
    """The frames with these ascending timestamps, decoding little else. None if the timestamps prove unsound."""
    found, codec = [], stream.codec_context
    for run, group in itertools.groupby(times, key=lambda time: bisect.bisect_right(keyframes, time)):
        wanted, latest = list(group), -math.inf
        container.seek(keyframes[max(run - 1, 0)], stream=stream)
        for packet in container.demux(stream):
            if codec.name == "h264":  # elsewhere, a "non-reference" frame may still be referred to
                codec.skip_frame = "DEFAULT" if packet.pts in wanted else "NONREF"
            for frame in [] if packet.is_corrupt else packet.decode():
                if frame.pts is None or frame.pts <= latest:
                    return None
                latest = frame.pts
                found += [frame] * (latest in wanted)
            if latest >= wanted[-1]:
                break
    return found if len(found) == len(times) else None


def open_video(path: Path) -> tuple[Any, Any]:
    """The container and its video stream."""
    container = common.import_optional("av", "video").open(str(path.absolute()))  # or a colon would make it a URL
    stream = container.streams.best("video")
    require(stream and stream.codec_context, f"{path}: has no video stream that can be decoded")
    codec = stream.codec_context
    is_allowed = codec.width * codec.height <= common.MAX_PIXELS
    require(is_allowed, f"{path}: its frames are past the limit of {common.MAX_PIXELS:,} pixels")
    codec.thread_type, codec.thread_count = "AUTO", torch.get_num_threads()
    return container, stream


def read_timestamps(path: Path, container: Any, stream: Any) -> tuple[list[Any], list[Any]]:
    """Of the frames and of the keyframes. Headers miscount, but packets are cheap to read."""
    times, keyframes, is_cut, ends, kind = [], [], False, defaultdict(list), container.format.name
    for packet in container.demux():
        is_cut |= packet.is_corrupt
        ends[packet.stream_index].append((packet.pts or packet.dts or 0) + (packet.duration or 0))
        if packet.stream_index == stream.index and packet.size and not packet.is_corrupt:
            if packet.is_keyframe:
                keyframes.append(packet.pts)
            if not (packet.is_discard or (packet.size == 1 and kind == "avi")):  # AVI's mark of a dropped frame
                times.append(packet.pts)
    if is_cut:
        require(len(times) >= 0.9 * stream.frames, f"{path}: ends after {len(times)} of {stream.frames} frames")
    # A file that is cut between packets decodes without complaint. Only these formats state their length.
    if kind.startswith(("mov", "matroska", "avi", "flv")):
        reached = float(max((max(own) * (container.streams[n].time_base or 0) for n, own in ends.items()), default=0))
        stated = float(stream.frames * stream.time_base) if kind == "avi" else (container.duration or 0) / 1e6
        require(reached >= 0.9 * stated - 0.25, f"{path}: ends after {reached:.1f} of {stated:.1f} seconds")
    return times, keyframes


def can_seek(container: Any, codec: Any, times: Sequence[Any], keyframes: Sequence[Any]) -> bool:
    """Only these containers store display times, and files converted from AVI have lost theirs."""
    is_timed = container.format.name.startswith(("mov", "matroska")) and codec.name in TIMED_CODECS
    if not (is_timed and times and keyframes) or None in (*times, *keyframes) or len(set(times)) < len(times):
        return False
    return min(keyframes) <= min(times) and not (codec.has_b_frames and times == sorted(times))


def decode_video(path: Path, choose: Chooser) -> tuple[np.ndarray, list[Any]]:
    """The chosen indices, which count frames as the decoder gives them, and each distinct one's frame, in order."""
    with common.blame(path, common.import_optional("av", "video").FFmpegError):
        container, stream = open_video(path)
        with container:
            times, keyframes = read_timestamps(path, container, stream)
            count = len(times)
            if can_seek(container, stream.codec_context, times, keyframes):
                indices = choose(count)
                wanted = np.sort(times)[np.unique(indices)].tolist()
                if frames := decode_by_time(container, stream, wanted, sorted(keyframes)):
                    return indices, frames
        for _ in range(2):  # again, if packets and frames differ in number
            require(count, f"{path}: has no frames")
            indices, (container, stream) = choose(count), open_video(path)
            with container:
                wanted, frames, decoded = set(indices.flat), [], 0
                for packet in container.demux(stream):
                    for frame in [] if packet.is_corrupt else packet.decode():
                        frames += [frame] * (decoded in wanted)
                        decoded += 1
            if decoded == count:
                return indices, frames
            count = decoded
    raise common.UserError(f"{path}: decodes to another number of frames each time")


def resize(frames: Tensor, height: int, width: int) -> Tensor:
    """Without antialiasing, like the authors' OpenCV: their weights expect it."""
    return frames if frames.shape[2:] == (height, width) else F.interpolate(frames, (height, width), mode="bilinear")


def read_frames(path: Path, choose: Chooser, short_side: int) -> Tensor:
    """The chosen frames of a video file or a folder of pictures, upright and resized: (..., 3, h, w) uint8."""
    if path.is_dir():
        files = common.list_images(path)
        files.sort(key=lambda file: re.sub(r"\d+", lambda digits: digits[0].zfill(20), file.name))  # 2 before 10
        require(files, f"{path}: a folder, but it holds no frames")
        indices = choose(len(files))
        pictures = (np.array(common.read_image(files[index])) for index in np.unique(indices))
    else:
        indices, decoded = decode_video(path, choose)
        converter = common.import_optional("av.video.reformatter", "video").VideoReformatter()
        colours = (converter.reformat(frame, format="rgb24", threads=1).to_ndarray() for frame in decoded)
        pictures = (np.rot90(picture, round(decoded[0].rotation / 90)) for picture in colours)
    frames: list[Tensor] = []
    for picture in pictures:
        if not frames:
            height, width = picture.shape[:2]
            require(max(height, width) <= 20 * min(height, width), f"{path}: {width} x {height} is narrower than 20:1")
            factor = short_side / min(height, width)
            size = int(height * factor + 0.5), int(width * factor + 0.5)
        pixels = torch.from_numpy(np.ascontiguousarray(picture))[None].permute(0, 3, 1, 2)
        frames.append(resize(pixels, *size)[0].permute(1, 2, 0))  # channels stay last, where resizing is fast
    places = np.searchsorted(np.unique(indices), indices)
    return torch.stack([frames[place] for place in places.flat]).unflatten(0, indices.shape).movedim(-1, -3)


def with_margin(size: int) -> int:
    return size * 256 // 224


@dataclass
class TestViews(torch.utils.data.Dataset):
    """Each video's views, crop first: (V, T, 3, S, S) uint8."""

    paths: Sequence[Path]
    cfg: Config
    size: int

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[Tensor]:
        cfg, size = self.cfg, self.size
        short_side = size if cfg.test_crops == 3 else with_margin(size)
        clips = read_frames(self.paths[index], lambda count: view_frames(count, cfg.frames, cfg.test_clips), short_side)
        top, left = ((side - size) // 2 for side in clips.shape[-2:])
        corners = [(0, 0), (2 * top, 2 * left), (top, left)][-cfg.test_crops :]
        return (torch.cat([clips[..., y : y + size, x : x + size] for y, x in corners]),)


# ---------------------------------------------------------------------------------------------------------------------
# Data: augmentation. A loader crops each clip and draws its random numbers; the device does the rest, in batches.

# ImageNet's statistics, not CLIP's own: the authors trained with these.
MEAN, STD = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)
LUMA = (0.299, 0.587, 0.114)


def draw_crop(height: int, width: int, size: int) -> tuple[slice, slice]:
    """Sides from four scales, at most one step apart, in a corner or the centre."""
    sides = [int(scale * min(height, width)) for scale in (1, 0.875, 0.75, 0.66)]
    sides = [size if abs(side - size) < 3 else side for side in sides]
    h, w = random.choice([(sides[i], sides[j]) for i in range(4) for j in range(4) if abs(i - j) <= 1])
    down, across = random.choice([(0, 0), (0, 4), (4, 0), (4, 4), (2, 2)])
    top, left = down * ((height - h) // 4), across * ((width - w) // 4)
    return slice(top, top + h), slice(left, left + w)


def draw_colours(cfg: Config) -> tuple[Tensor, Tensor]:
    """ColorJitter(0.4, 0.4, 0.2, 0.1), in its own order for each frame, then grey: blends (T, 7, 3) and hues (T,).

    A blend weighs a pixel, its grey and the frame's mean grey. Three come before the turn of hue and three after it,
    of which those not needed change nothing, so frames in any order make one batch. The seventh is for grey clips.
    """
    blends, hues = np.tile(np.array([1, 0, 0], np.float32), (cfg.frames, 7, 1)), np.zeros(cfg.frames, np.float32)
    for frame in range(cfg.frames if random.random() < cfg.colour_jitter else 0):
        brightness, contrast, saturation, hues[frame] = np.random.uniform((0.6, 0.6, 0.8, -0.1), (1.4, 1.4, 1.2, 0.1))
        steps = [(brightness, 0, 0), (contrast, 0, 1 - contrast), (saturation, 1 - saturation, 0)]
        first = random.randrange(4)
        blends[frame, first : first + 3] = random.sample(steps, 3)
    if random.random() < cfg.grey:
        blends[:, 6] = 0, 1, 0
    return torch.from_numpy(blends), torch.from_numpy(hues)


def draw_mix(cfg: Config, size: int) -> Tensor:
    """A clip's rank in its group's shuffle; then, should it lead the group, mixup's lambda and CutMix's box."""
    own_share, box = 1.0, [0, 0, 0, 0]
    if cfg.cutmix_alpha and (not cfg.mixup_alpha or random.random() < 0.5):
        reach = int(size * math.sqrt(1 - np.random.beta(cfg.cutmix_alpha, cfg.cutmix_alpha))) // 2
        y, x = random.randrange(size), random.randrange(size)
        box = [y - reach, x - reach, y + reach, x + reach]
    elif cfg.mixup_alpha:
        own_share = np.random.beta(cfg.mixup_alpha, cfg.mixup_alpha)
    return torch.tensor([random.random(), own_share, *box], dtype=torch.float32)


@dataclass
class TrainingClips(torch.utils.data.Dataset):
    """A cropped clip (T, 3, S, S) in uint8, its label, and the draws that `augment` needs."""

    videos: VideoSet
    cfg: Config
    size: int
    mirror: bool

    def __len__(self) -> int:
        return len(self.videos.paths)

    def __getitem__(self, index: int) -> tuple[Tensor | int, ...]:
        cfg, size = self.cfg, self.size
        clip = read_frames(self.videos.paths[index], lambda n: training_frames(n, cfg.frames), with_margin(size))
        rows, columns = draw_crop(clip.shape[2], clip.shape[3], size)
        clip = resize(clip[..., rows, columns], size, size).contiguous()
        if self.mirror and random.random() < 0.5:
            clip = clip.flip(-1)
        return clip, self.videos.labels[index], *draw_colours(cfg), draw_mix(cfg, size)


def may_mirror(classes: Sequence[str], cfg: Config) -> bool:
    if cfg.mirror != "auto":
        return cfg.mirror
    words = [re.findall(r"[a-z]+", split_capitals(name).lower()) for name in classes]
    is_ssv2 = sum("something" in name for name in words) > len(classes) / 2  # its subsets too
    if is_ssv2 or {"left", "right"} <= set(itertools.chain(*words)):
        print0("mirror: off, since these classes are SSv2's or tell left from right")
        return False
    return True


def turn_hue(frames: Tensor, turns: Tensor) -> Tensor:
    """(F, 3, pixels), each by its fraction of HSV's circle."""
    (red, green, blue), low, high = frames.unbind(1), frames.amin(1), frames.amax(1)
    circle = (high - low).mul_(6).clamp_(min=1e-6)
    # HSV's six cases in one: the way round from red is the sum of three ramps, and green against blue gives its sign.
    hue = (high - red).add_(green).add_(blue).sub_(low, alpha=2).div_(circle).copysign_(green - blue)
    offsets = turns[:, None] + 2 - torch.arange(3, device=frames.device) / 3  # 2 keeps frac's argument positive
    ramps = (hue[:, None] + offsets[..., None]).frac_().sub_(0.5).abs_().sub_(1 / 6).clamp_(0, 1 / 6)
    return ramps.mul_(circle[:, None]).add_(low[:, None])


@common.compiled
def change_colours(frames: Tensor, blends: Tensor, hues: Tensor) -> Tensor:
    """Apply `draw_colours` to (F, 3, pixels); the result is float, 0 to 255."""
    frames, luma = frames.float(), common.constant(LUMA, frames.device)
    own, grey, mean = blends.permute(2, 1, 0)[..., None, None]  # each (7, F, 1, 1)
    matrices = own * torch.eye(3, device=frames.device) + grey * luma
    for step in range(6):
        if step == 3:
            frames = turn_hue(frames, hues)
        offset = mean[step] * (frames.mean(2) @ luma)[:, None, None]
        frames = (matrices[step] @ frames).add_(offset).clamp_(0, 255)
    return matrices[6] @ frames


def mix(clips: Tensor, targets: Tensor, draws: Tensor, group: int) -> tuple[Tensor, Tensor]:
    """Mixup or CutMix of each `group` of neighbouring clips with a shuffle of itself, as its first clip drew it."""
    leaders = torch.arange(len(clips), device=clips.device) // group * group
    partners = (leaders + draws[:, 0] / 2).argsort(stable=True)
    own_share, top, left, bottom, right = draws[leaders, 1:].T[..., None, None]  # each (B, 1, 1)
    x = torch.arange(clips.shape[-1], device=clips.device)
    pasted = (top <= x[:, None]) & (x[:, None] < bottom) & (left <= x) & (x < right)
    kept = own_share * ~pasted  # (B, S, S)
    mixed = clips[partners].lerp_(clips, kept[:, None, None])
    return mixed, targets[partners].lerp(targets, kept.mean((1, 2))[:, None])


def normalise(clips: Tensor) -> Tensor:
    mean, std = (common.constant(values, clips.device)[:, None, None] for values in (MEAN, STD))
    return (clips - mean).div_(std)


def augment(batch: Sequence[Tensor], classes: int, cfg: Config) -> tuple[Tensor, Tensor]:
    """A batch of TrainingClips -> the model's input, and targets (B, C) before smoothing."""
    clips, labels, blends, hues, draws = batch
    at_once = 2**18 // clips.shape[-1] ** 2 + 1 if clips.is_cpu else hues.numel()  # a CPU works within its cache
    parts = (tensor.flatten(0, 1).split(at_once) for tensor in (clips.flatten(3), blends, hues))
    clips = torch.cat(list(map(change_colours, *parts))).view(clips.shape)
    clips, targets = mix(clips, F.one_hot(labels, classes).float(), draws, cfg.mix_group)
    return normalise(clips), targets


# ---------------------------------------------------------------------------------------------------------------------
# Data: class texts


def split_capitals(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", " ", name)  # PlayingFIFAOnline keeps its FIFA


def read_templates(cfg: Config) -> list[str]:
    if cfg.template == "auto":
        return ["{}" if cfg.method == "clip" else "{}." if cfg.has_prompts else "a photo of a {}."]
    return common.read_templates("template", cfg.template)


def prompt_ids(cfg: Config, tokenizer: common.ClipTokenizer) -> list[int]:
    """The tokens that learned prompts stand in for, and start from if there are at most four."""
    count = cfg.prompt_tokens * cfg.has_prompts
    return (tokenizer.encode("a photo of a") if count <= 4 else count * tokenizer.encode("X"))[:count]


def class_tokens(
    classes: Sequence[str], templates: Sequence[str], cfg: Config, tokenizer: common.ClipTokenizer, limit: int
) -> list[tuple[int, ...]]:
    """The ids of K x C texts, template by template."""
    is_split = cfg.method == "tc_clip" if cfg.split_capitals == "auto" else cfg.split_capitals
    names = [split_capitals(name) if is_split else name for name in classes]
    names = [name.replace("_", " ") if cfg.has_prompts else name for name in names]
    prefix = [tokenizer.start, *prompt_ids(cfg, tokenizer)]
    texts: list[tuple[int, ...]] = []
    for template in templates:
        seen: dict[tuple[int, ...], str] = {}
        for name, given in zip(names, classes, strict=True):
            ids = (*prefix, *tokenizer.encode(template.replace("{}", name)), tokenizer.end)
            require(name.strip(), "a class's name is empty")
            require(len(ids) <= limit, f"class {given[:60]!r}: its text has {len(ids)} tokens, and CLIP takes {limit}")
            require(ids not in seen, f"the classes {seen.get(ids)!r} and {given!r} have the same text")
            seen[ids] = given
        texts += seen
    return texts


def pack_texts(texts: Sequence[tuple[int, ...]], classes: int, device: torch.device) -> PackedTexts:
    """Their `order` is (K, C)."""
    packed = common.pack_texts(texts, row_length=128)
    return common.to_device(packed._replace(order=packed.order.view(-1, classes)), device)


# ---------------------------------------------------------------------------------------------------------------------
# Model

HEAD_SIZE = 64


class Sizes(NamedTuple):
    image_width: int
    image_depth: int
    patch: int
    grid: int  # patches along a side
    text_width: int
    text_depth: int
    text_length: int
    vocabulary: int
    feature: int


def quick_gelu(x: Tensor) -> Tensor:
    """CLIP's x sigmoid(1.702 x), in the form that keeps one tensor for the backward pass."""
    return F.silu(1.702 * x, inplace=not torch.is_grad_enabled()).div_(1.702)


class Block(nn.Module):
    """CLIP's transformer block."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm1, self.qkv, self.out = nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.norm2, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def project(self, normed: Tensor) -> list[Tensor]:
        """(B, N, W) -> queries, keys and values, each (B, H, N, 64)."""
        return [part.transpose(1, 2) for part in self.qkv(normed).unflatten(2, (3, -1, HEAD_SIZE)).unbind(2)]

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
        mixed = common.attention(q, k, v, mask, scale=HEAD_SIZE**-0.5)
        return self.out(mixed[..., :HEAD_SIZE].transpose(1, 2).flatten(2))  # less the channels of add_context

    @common.compiled
    def add_mlp(self, x: Tensor) -> Tensor:
        return x + self.down(quick_gelu(self.up(self.norm2(x))))

    @common.compiled
    def forward(self, x: Tensor, visible: Tensor | None = None, wanted: Tensor | None = None) -> Tensor:
        """(B, N, W) -> the same, or only the tokens at the indices `wanted` (B, E). `visible` is (B, N, N)."""
        q, k, v = self.project(self.norm1(x))
        if wanted is not None:
            x, q = x.take_along_dim(wanted[..., None], 1), q.take_along_dim(wanted[:, None, :, None], 2)
            visible = None if visible is None else visible.take_along_dim(wanted[..., None], 1)
        return self.add_mlp(x + self.attend(q, k, v, None if visible is None else visible[:, None]))


def merge_rounds(count: int, cfg: Config) -> Iterator[int]:
    """How many of `count` tokens each round removes."""
    while count > cfg.context_tokens:
        removed = min(cfg.merges_per_round, count - cfg.context_tokens, count // 2)
        yield removed
        count -= removed


def summarise(seeds: Tensor, cfg: Config) -> Tensor:
    """(B, M, W) -> (B, at most context_tokens, W), by rounds of bipartite matching (Bolya et al., ICLR 2023).

    Weighted means of means are plain means of seeds, and cosines ignore scale. So the rounds only add up and note
    where each seed goes, and the gradient passes through a single product.
    """
    sums = seeds.detach()
    owners = torch.arange(sums.shape[1], device=seeds.device).expand(len(seeds), -1)
    for removed in merge_rounds(sums.shape[1], cfg):
        even, odd, unit = sums[:, ::2], sums[:, 1::2], F.normalize(sums, dim=2)
        similarity, partners = (unit[:, ::2] @ unit[:, 1::2].mT).max(2)
        order = similarity.argsort(dim=1, descending=True, stable=True)
        folded, kept = even.take_along_dim(order[..., None], 1).tensor_split([removed], 1)
        # A product, since a GPU's scatter_add varies from run to run.
        into = F.one_hot(partners.gather(1, order[:, :removed]), odd.shape[1]).float().mT
        sums = torch.cat([kept, odd.baddbmm(into, folded)], 1)
        ranks, halves = order.argsort(1), owners // 2
        even_places = torch.where(ranks < removed, kept.shape[1] + partners, ranks - removed)
        owners = torch.where(owners % 2 == 0, even_places.gather(1, halves), kept.shape[1] + halves)
    members = F.one_hot(owners, sums.shape[1]).float().mT
    return members @ seeds / members.sum(2, keepdim=True)


class ContextBlock(Block):
    """TC-CLIP's image block: each frame also attends to the clip's summary from the block before."""

    def __init__(self, width: int, is_first: bool, cfg: Config) -> None:
        super().__init__(width)
        self.cfg = cfg
        if not is_first:  # on each head's scores for its own frame, and for the summary
            self.context_bias = nn.Parameter(torch.empty(width // HEAD_SIZE, 1, 2))

    def add_context(self, q: Tensor, k: Tensor, v: Tensor, context: Tensor) -> list[Tensor]:
        """Each frame's keys and values, followed by those of its clip's summary."""

        def extend(of_frames: Tensor, of_clips: Tensor) -> Tensor:
            by_clip = of_frames.unflatten(0, (len(of_clips), -1))  # (B, T, H, N, 64)
            return torch.cat([by_clip, of_clips[:, None].expand(*by_clip.shape[:2], -1, -1, -1)], 3).flatten(0, 1)

        _, context_k, context_v = self.project(self.norm1(context))
        k, v = extend(k, context_k), extend(v, context_v)
        # A mask that needs a gradient rules out the fast attention kernels. Eight more channels carry the bias instead:
        # ones in the queries and itself in the keys, which the scale of 1/8 turns into just the bias.
        is_own = torch.arange(k.shape[2], device=k.device)[:, None] < q.shape[2]
        bias = torch.where(is_own, self.context_bias[..., :1], self.context_bias[..., 1:]).to(k.dtype)  # (H, keys, 1)
        return [F.pad(q, (0, 8), value=1), torch.cat([k, bias.expand(len(k), -1, -1, 8)], 3), F.pad(v, (0, 8))]

    def choose_seeds(self, q: Tensor, k: Tensor, patches: int) -> Tensor:
        """(B T, seeds): the patches that the class token attends to most, in descending order."""
        scores = q[:, :, :1].detach().float() @ k.detach().float().mT * HEAD_SIZE**-0.5
        attention = scores[:, :, 0].softmax(2)[..., 1 : 1 + patches].mean(1)
        return attention.topk(max(1, int(self.cfg.seed_share * patches))).indices

    def contextualise(self, x: Tensor, context: Tensor | None, clips: int, is_last: bool) -> tuple[Tensor, Tensor]:
        """Frames (B T, N, W) and their clips' summaries -> both anew. After the last block only class tokens matter."""
        q, k, v = self.project(self.norm1(x))
        if context is not None:
            q, k, v = self.add_context(q, k, v, context)
        x = x + self.attend(q, k, v)
        with common.full_precision(x.device):  # in half precision, the choices are full of ties
            seeds = x.take_along_dim(1 + self.choose_seeds(q, k, x.shape[1] - 1)[..., None], 1)
            context = summarise(seeds.float().view(clips, -1, x.shape[2]), self.cfg)
        return self.add_mlp(x[:, :1] if is_last else x), self.add_mlp(context)


class PromptAdapter(Block):
    """TC-CLIP's video-conditional prompting: the prompts attend to a clip's summary."""

    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.context_norm = nn.LayerNorm(width)

    def adapt(self, prompts: Tensor, context: Tensor) -> Tensor:
        """(1, n, W) and (B, context_tokens, W) -> (B, n, W)."""
        (q, _, _), (_, k, v) = self.project(self.norm1(prompts)), self.project(self.context_norm(context))
        return self.add_mlp(prompts + self.attend(q.expand(len(k), -1, -1, -1), k, v))


def overwrite(x: Tensor, start: int, prompts: Tensor) -> Tensor:
    """(..., N, W) with the tokens from `start` on replaced by (..., n, W)."""
    prompts = prompts.to(x.dtype).expand(*x.shape[:-2], -1, -1)
    return torch.cat([x[..., :start, :], prompts, x[..., start + prompts.shape[-2] :, :]], -2)


class ImageTower(nn.Module):
    def __init__(self, sizes: Sizes, cfg: Config) -> None:
        super().__init__()
        width, self.is_contextual = sizes.image_width, cfg.method == "tc_clip"
        self.patches = nn.Parameter(torch.empty(width, 3, sizes.patch, sizes.patch))
        self.class_token = nn.Parameter(torch.empty(width))
        self.positions = nn.Parameter(torch.empty(1 + sizes.grid**2, width))
        depth = cfg.prompt_depth if cfg.method == "vifi_prompted" else 0
        self.prompts = nn.ParameterList(torch.empty(cfg.prompt_tokens, width) for _ in range(depth))
        self.first_norm, self.last_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.blocks: Any = nn.ModuleList(
            ContextBlock(width, i == 0, cfg) if self.is_contextual else Block(width) for i in range(sizes.image_depth)
        )
        self.projection = nn.Parameter(torch.empty(width, sizes.feature))

    def forward(self, clips: Tensor) -> tuple[Tensor, Tensor | None]:
        """(B, T, 3, S, S) -> the frames' features (B, T, D), and TC-CLIP's summary (B, context_tokens, D)."""
        # CLIP's convolution, as a product: cuDNN picks its kernel by timing, so its rounding varies from run to run.
        side = self.patches.shape[-1]
        squares = clips.flatten(0, 1).unfold(2, side, side).unfold(3, side, side).permute(0, 2, 3, 1, 4, 5)
        x = F.linear(squares.flatten(3).flatten(1, 2), self.patches.flatten(1))
        x, context = torch.cat([self.class_token.expand(len(x), 1, -1), x], 1) + self.positions, None
        class_tokens = torch.zeros(len(x), 1, dtype=torch.int64, device=x.device)
        for depth, block in enumerate(self.blocks):
            if depth < len(self.prompts):
                x = overwrite(x, len(self.positions), self.prompts[depth])
            if depth == 0:
                x = self.first_norm(x)
            is_last = block is self.blocks[-1]
            if self.is_contextual:
                x, context = block.contextualise(x, context, len(clips), is_last)
            else:
                x = block(x, wanted=class_tokens if is_last else None)
        features = (self.last_norm(x) @ self.projection).view(*clips.shape[:2], -1)
        return features, None if context is None else self.last_norm(context) @ self.projection


class TextTower(nn.Module):
    def __init__(self, sizes: Sizes, cfg: Config) -> None:
        super().__init__()
        width = sizes.text_width
        self.tokens = nn.Parameter(torch.empty(sizes.vocabulary, width))
        self.positions = nn.Parameter(torch.empty(sizes.text_length, width))
        depth = cfg.prompt_depth if cfg.method == "vifi_prompted" else int(cfg.has_prompts)
        self.prompts = nn.ParameterList(torch.empty(cfg.prompt_tokens, width) for _ in range(depth))
        self.blocks = nn.ModuleList(Block(width) for _ in range(sizes.text_depth))
        self.last_norm = nn.LayerNorm(width)
        self.projection = nn.Parameter(torch.empty(width, sizes.feature))
        self.prompt_adapter = PromptAdapter(width) if cfg.method == "tc_clip" else None

    def forward(self, texts: PackedTexts) -> Tensor:
        """All that does not depend on a clip: features (R, E, D), or TC-CLIP's states (R, L, W) before the last block.

        Every text begins with the start token and the prompts, so these fill the first slots of every row.
        """
        x = F.embedding(texts.tokens, self.tokens)
        for depth, block in enumerate(self.blocks):
            if depth < len(self.prompts):
                x = overwrite(x, 1, self.prompts[depth])
            if depth == 0:
                x = x + F.embedding(texts.positions, self.positions)
            if block is not self.blocks[-1]:
                x = block(x, texts.visible)
        return x if self.prompt_adapter else self.finish(x, texts)

    def finish(self, x: Tensor, texts: PackedTexts) -> Tensor:
        return self.last_norm(self.blocks[-1](x, texts.visible, texts.ends)) @ self.projection

    def finish_for_clips(self, x: Tensor, texts: PackedTexts, context: Tensor) -> Tensor:
        """TC-CLIP's features (B, R, E, D), from the shared states and each clip's summary."""
        assert self.prompt_adapter
        prompts = self.prompt_adapter.adapt(x[:1, 1 : 1 + len(self.prompts[0])], context.detach())
        return torch.stack([self.finish(overwrite(x, 1, own), texts) for own in prompts])


def class_features(features: Tensor, order: Tensor) -> Tensor:
    """(..., R, E, D) -> (..., C, D), of unit length: CLIP's mean over the templates."""
    by_template = features.flatten(-3, -2)[..., order, :].float()
    return F.normalize(F.normalize(by_template, dim=-1).mean(-3), dim=-1)


# The names of what a method trains, unless that is everything. None trains the token table.
TRAINED = {"clip": r"$^", "vifi_image": r"image\.", "vifi_text": r"text\.", "vifi_prompted": r"\w+\.prompts\."}


class VideoClip(nn.Module):
    tokenizer: common.ClipTokenizer  # these two are for reading class names; build_model sets them
    templates: list[str]

    def __init__(self, sizes: Sizes, cfg: Config) -> None:
        super().__init__()
        self.cfg, self.sizes, self.input_size = cfg, sizes, sizes.patch * sizes.grid
        self.text, self.image = TextTower(sizes, cfg), ImageTower(sizes, cfg)
        self.logit_scale = nn.Parameter(torch.empty(()))
        for name, parameter in self.named_parameters():
            parameter.requires_grad_(bool(re.match(TRAINED.get(cfg.method, ""), name)) and name != "text.tokens")

    def class_texts(self, classes: Sequence[str]) -> PackedTexts:
        ids = class_tokens(classes, self.templates, self.cfg, self.tokenizer, self.sizes.text_length)
        return pack_texts(ids, len(classes), self.logit_scale.device)

    def encode_texts(self, texts: PackedTexts, share_work: bool = False) -> Tensor:
        """The work that all clips share: class features (C, D), or TC-CLIP's states. Ranks can each do a part."""
        ranks, rank = (common.get_world_size(), common.get_rank()) if share_work else (1, 0)
        count, each = len(texts.tokens), math.ceil(len(texts.tokens) / ranks)
        # Spare ranks repeat rows, as DDP awaits gradients from all.
        rows = torch.arange(rank * each, (rank + 1) * each, device=texts.tokens.device) % count
        encoded = torch.cat([self.text(texts.take(part)) for part in rows.split(64)]).float()
        if share_work:
            encoded = common.all_gather(encoded, [each] * ranks)[:count]
        return encoded if self.text.prompt_adapter else class_features(encoded, texts.order)

    def forward(self, clips: Tensor, texts: PackedTexts, encoded: Tensor) -> tuple[Tensor, Tensor]:
        """Normalised clips (B, T, 3, S, S) -> logits (B, C), and the clips' features (B, D), of unit length."""
        frames, context = self.image(clips)
        features = F.normalize(frames.float().mean(1), dim=1)
        if context is not None:
            encoded = class_features(self.text.finish_for_clips(encoded, texts, context), texts.order)
        return self.logit_scale.exp() * (features[:, None] * encoded).sum(2), features  # no matmul: it stays fp32


# ---------------------------------------------------------------------------------------------------------------------
# Weights

# The names of OpenAI, of both papers' authors and of transformers -> ours, applied in this order.
RENAMES = [
    (r"^(visual|image_encoder|vision_model)\.", "image."),
    (r"^(text_encoder\.|text_model\.|(?=transformer|positional_embedding|token_embedding|ln_final))", "text."),
    (r"\.(transformer\.resblocks|encoder\.layers)\.", ".blocks."),
    (r"\.(conv1|embeddings\.patch_embedding)\.weight$", ".patches"),
    (r"\.(embeddings\.)?class_embedding$", ".class_token"),
    (r"\.(positional_embedding|embeddings\.position_embedding\.weight)$", ".positions"),
    (r"\.(embeddings\.)?token_embedding\.weight$", ".tokens"),
    (r"\.(ln_pre|pre_laye?rnorm)\.", ".first_norm."),
    (r"\.(ln_post|post_layernorm|ln_final|final_layer_norm)\.", ".last_norm."),
    (r"^(image\.proj|visual_projection\.weight)$", "image.projection"),
    (r"^(text\.)?text_projection(\.weight)?$", "text.projection"),
    (r"\.(ln_|layer_norm)([12])\.", r".norm\2."),
    (r"\.attn\.in_proj_", ".qkv."),
    (r"\.(self_)?attn\.(q|k|v|out)_proj\.", r".\2."),
    (r"\.mlp\.(c_fc|fc1)\.", ".up."),
    (r"\.mlp\.(c_proj|fc2)\.", ".down."),
    (r"^prompt_learner\.ctx$", "text.prompts.0"),
    (r"\.VPT$", ".prompts.0"),
    (r"\.blocks\.(\d+)\.VPT_shallow$", r".prompts.\1"),
    (r"\.attn\.local_global_bias_table$", ".context_bias"),
    (r"\.prompt_generation_layer\.0\.", ".prompt_adapter."),
    (r"\.ln_1_kv\.", ".context_norm."),
]
# Constants, and embeddings of the classes that the authors trained on
NOT_WEIGHTS = (
    r"input_resolution|context_length|vocab_size|.*(position_ids|attn_mask)|prompt_learner\.(token|complete)_.*"
)
X_CLIP_PARTS = r"mit\.|prompts_|.*\.message_"
ADDED_TO_CLIP = r".*(prompt|context_bias)"  # tensors that no backbone has; see initial_additions


def our_state(checkpoint: Mapping[str, Any], source: object) -> dict[str, Tensor]:
    """Any known kind of checkpoint's tensors, under our names."""
    given = common.find_weights(checkpoint, "state_dict" if "state_dict" in checkpoint else "model")
    for tower in ("text_config", "vision_config"):
        settings = checkpoint.get("config.json", {}).get(tower) or {}
        require(settings.get("hidden_act", "quick_gelu") == "quick_gelu", f"{source}: hidden_act is not quick_gelu")
        if {"hidden_size", "num_attention_heads"} <= settings.keys():
            is_standard = settings["hidden_size"] == HEAD_SIZE * settings["num_attention_heads"]
            require(is_standard, f"{source}: its attention heads are not of CLIP's size, {HEAD_SIZE}")
    if extras := [name for name in given if re.match(X_CLIP_PARTS, name)]:
        print0(f"{source}: using X-CLIP's two towers, without its {len(extras)} other tensors")
    state = {
        common.rename(name, RENAMES): tensor.T if name.endswith("_projection.weight") else tensor
        for name, tensor in given.items()
        if not re.fullmatch(NOT_WEIGHTS, name) and name not in extras
    }
    common.join_qkv(state, source)
    require("image.class_token" in state, f"{source}: holds no CLIP with a vision transformer")
    return state


def read_sizes(state: Mapping[str, Tensor], source: object) -> Sizes:
    def depth(tower: str) -> int:
        return len({name.split(".")[2] for name in state if name.startswith(f"{tower}.blocks.")})

    with common.blame(f"{source}: a tensor of CLIP is missing or misshapen", KeyError, ValueError):
        (tokens, image_width), (_, _, patch, _) = state["image.positions"].shape, state["image.patches"].shape
        (length, text_width), (_, feature) = state["text.positions"].shape, state["text.projection"].shape
        image = image_width, depth("image"), patch, math.isqrt(tokens - 1)
        sizes = Sizes(*image, text_width, depth("text"), length, len(state["text.tokens"]), feature)
    require(
        image_width % HEAD_SIZE == text_width % HEAD_SIZE == 0, f"{source}: expected widths that {HEAD_SIZE} divides"
    )
    return sizes


def method_of(state: Mapping[str, Tensor]) -> str:
    """The keys that a model needs to hold these weights; nothing for plain CLIP's."""
    if "text.prompts.0" not in state:
        return ""
    tokens, depth = len(state["text.prompts.0"]), sum(name.startswith("image.prompts.") for name in state)
    if depth:
        return f"method=vifi_prompted prompt_tokens={tokens} prompt_depth={depth}"
    return f"method=tc_clip prompt_tokens={tokens}"


def initial_additions(model: VideoClip, state: Mapping[str, Tensor], prompt: Sequence[int]) -> dict[str, Tensor]:
    """What the method adds to CLIP, as it starts training."""
    added, last_block = {}, f"blocks.{model.sizes.text_depth - 1}"
    for name, tensor in model.state_dict().items():
        if "prompt_adapter" in name:
            added[name] = state[name.replace("prompt_adapter", last_block).replace("context_norm", "norm1")]
        elif name == "text.prompts.0" and len(prompt) <= 4:
            added[name] = state["text.tokens"][list(prompt)]
        elif re.match(ADDED_TO_CLIP, name):
            added[name] = 0.02 * torch.randn(tensor.shape)
    return added


def read_state(cfg: Config, checkpoint: Mapping[str, Any], source: object, own_share: float = 1) -> dict[str, Tensor]:
    """A checkpoint's tensors, blended with the backbone's. That supplies the token table, or all if there are none."""
    state = our_state(checkpoint, source) if checkpoint else {}
    if "text.tokens" in state and own_share == 1:
        return state
    with common.blame("backbone", common.UserError):
        backbone = our_state(common.read_pretrained(cfg.backbone), cfg.backbone)
        require("text.tokens" in backbone, f"{cfg.backbone} has no token table; is it meant for --weights?")
    if not state:
        return backbone
    table = state.setdefault("text.tokens", backbone["text.tokens"])
    is_origin = read_sizes(state, source) == read_sizes(backbone, cfg.backbone)
    is_origin = is_origin and torch.allclose(table.float(), backbone["text.tokens"].float(), atol=1e-3)
    require(is_origin, f"backbone: {cfg.backbone} is not the CLIP that {source} was tuned from")
    if own_share < 1:
        print0(f"weight_ensemble: {own_share:g} of {source}, and the rest of {cfg.backbone}")
        shared = [name for name in backbone if name in state and state[name].shape == backbone[name].shape]
        state |= {name: backbone[name].float().lerp(state[name].float(), own_share) for name in shared}
    return state


def load_model(cfg: Config, state: dict[str, Tensor], source: object, prompt: Sequence[int] = ()) -> VideoClip:
    """A model of the size of these weights. To add new prompts for training, give the ids that they stand in for."""
    sizes = read_sizes(state, source)
    depth = min(sizes.image_depth, sizes.text_depth)
    require(cfg.method != "vifi_prompted" or cfg.prompt_depth <= depth, f"prompt_depth: {source} has {depth} blocks")
    require(cfg.method != "tc_clip" or sizes.feature == sizes.text_width, "tc_clip needs features as wide as the text")
    with torch.device("meta"):
        model = VideoClip(sizes, cfg)
    held, needed = method_of(state), method_of(model.state_dict())
    require(held in ("", needed), f"{source} is not for this config: it needs --opts {held}")
    if needed and not held:
        require(prompt, f"method: {cfg.method} needs its own trained --weights, but {source} has no prompts")
        with common.blame(f"{source}: a tensor of CLIP is missing", KeyError):
            state = state | initial_additions(model, state, prompt)
    common.load_weights(model.to_empty(device="cpu"), state, source)
    return model


# ---------------------------------------------------------------------------------------------------------------------
# Loss


def compute_losses(logits: Tensor, targets: Tensor, cfg: Config) -> dict[str, Tensor]:
    """`loss`, and any parts to log: means over the clips. Both inputs are (B, C), and the targets are mixed."""
    return {"loss": F.cross_entropy(logits, targets, label_smoothing=cfg.label_smoothing)}


# ---------------------------------------------------------------------------------------------------------------------
# Metric

HEADLINES = [["top1", "top5", "novel_top1", "hm"]]  # those that are shown; the first of each group earns a best_*.pt


def classify(
    model: VideoClip, views: Tensor, texts: PackedTexts, encoded: Tensor, at_once: int
) -> tuple[Tensor, Tensor]:
    """(B, V, T, 3, S, S) uint8 -> probabilities (B, C) and features (B, D) of unit length, averaged over the views."""
    outputs = [model(normalise(clips), texts, encoded) for clips in views.flatten(0, 1).split(at_once)]
    logits, features = (torch.cat(parts).unflatten(0, views.shape[:2]) for parts in zip(*outputs, strict=True))
    return logits.softmax(2).mean(1), F.normalize(features.mean(1), dim=1)


def accuracies(probabilities: np.ndarray, labels: np.ndarray) -> tuple[dict[str, float], dict[int, float]]:
    """The scores, and top-1 of each class that has videos. A tie counts against the label."""
    ahead = (probabilities >= np.take_along_axis(probabilities, labels[:, None], 1)).sum(1) - 1
    per_class = {int(label): 100 * float((ahead[labels == label] < 1).mean()) for label in np.unique(labels)}
    scores = {f"top{k}": 100 * float((ahead < k).mean()) for k in (1, 5)}
    return scores | {"class_mean": float(np.mean(list(per_class.values())))}, per_class


def classify_videos(
    run: common.Run[Config],
    model: VideoClip,
    paths: Sequence[Path],
    classes: Sequence[str],
    unreadable: dict[int, str] | None,
) -> tuple[np.ndarray, np.ndarray]:
    """Probabilities and features of the videos that can be read, from all ranks. `unreadable` has the rest."""
    texts, views = model.eval().class_texts(classes), TestViews(paths, run.cfg, model.input_size)
    with common.scoring(run.device, torch.float32):
        encoded = model.encode_texts(texts)  # only once, so in fp32
    half = torch.float16 if run.device.type == "cuda" else run.dtype  # the papers' type, 8 times finer than bf16
    with run.scoring(auto=torch.float32 if run.cfg.method == "tc_clip" else half):  # rounding changes its merges
        batches = run.test_batches(views, unreadable)
        own = [classify(model, batch, texts, encoded, run.cfg.micro_batch_size) for (batch,) in batches]
    if unreadable:
        require(len(unreadable) < len(paths), f"none of the {len(paths)} videos can be read: {unreadable.get(0)}")
    probabilities, features = (common.gather_rows(result[part] for result in own).numpy() for part in range(2))
    return probabilities, features


def evaluate(run: common.Run[Config], model: VideoClip, tests: Mapping[str, VideoSet]) -> dict[str, float]:
    """Score each set under the prefix that is its key, and draw some of the first one's predictions."""
    scores: dict[str, float] = {}
    by_class, sheet = {}, None
    for prefix, videos in tests.items():
        broken: dict[int, str] = {}
        probabilities, _ = classify_videos(run, model, videos.paths, videos.classes, broken)
        read = [index for index in range(len(videos.paths)) if index not in broken]
        labels, listed = np.array(videos.labels)[read], videos.listed
        own, per_class = accuracies(probabilities, labels)
        scores |= {prefix + name: value for name, value in (own | {"videos": len(read), "listed": listed}).items()}
        by_class[f"{prefix}top1"] = {videos.classes[label]: value for label, value in per_class.items()}
        name_unread(run.output / f"unread_{prefix}val.txt", videos.missing + [broken[i] for i in sorted(broken)])
        shown = "  ".join(f"{prefix}{name}: {value:.2f}" for name, value in own.items())
        print0(f"{shown}  on {len(read)} of {listed} videos, in {run.cfg.test_clips} x {run.cfg.test_crops} views")
        if common.is_main_process() and not sheet:
            sheet = draw_evaluation([videos.paths[i] for i in read], videos.classes, probabilities, labels)
            common.write_image(run.output / "evaluation.png", sheet)
    if splits := [prefix for prefix in tests if prefix.startswith("split")]:
        for name in ("top1", "top5", "class_mean"):
            values = [scores[prefix + name] for prefix in splits]
            scores |= {name: float(np.mean(values)), f"{name}_std": float(np.std(values))}
        scores |= {name: sum(scores[prefix + name] for prefix in splits) for name in ("videos", "listed")}
        print0(f"top1: {scores['top1']:.2f} +- {scores['top1_std']:.2f} over {len(splits)} splits")
    if "novel_" in tests:
        base, novel = scores["top1"], scores["novel_top1"]
        scores["hm"] = 2 * base * novel / (base + novel) if base + novel else 0.0
        print0(f"hm: {scores['hm']:.2f}, the harmonic mean of base and novel")
    if common.is_main_process():
        common.write_text(run.output / "per_class.json", common.to_json(by_class, indent=1))
    return scores


# ---------------------------------------------------------------------------------------------------------------------
# Pictures and prediction


def draw_strip(path: Path, classes: Sequence[str], probabilities: np.ndarray, label: int | None = None) -> Image.Image:
    """Six frames of a video beside its five likeliest classes. The true one, if known, is green."""
    tile, panel = 144, 340
    strip = Image.new("RGB", (6 * tile + panel, tile + 20))
    with contextlib.suppress(common.UserError):  # damage to frames that were not scored must not end a run
        for number, frame in enumerate(read_frames(path, lambda count: view_frames(count, 6, 1)[0], 2 * tile)):
            picture = ImageOps.pad(Image.fromarray(frame.permute(1, 2, 0).numpy()), (tile - 2, tile - 2))
            strip.paste(picture, (number * tile, 20))
    draw = ImageDraw.Draw(strip)
    draw.text((3, 2), path.name + ("" if label is None else f"  ({classes[label]})"), fill="white", font_size=13)
    for row, index in enumerate(np.argsort(-probabilities, kind="stable")[:5]):
        left, top, share = 6 * tile + 4, 22 + 28 * row, probabilities[index]
        draw.rectangle((left, top, left + share * (panel - 8), top + 23), "green" if index == label else "steelblue")
        draw.text((left + 4, top + 3), f"{share:.0%}  {' '.join(classes[index].split())}", fill="white", font_size=14)
    return strip


def draw_evaluation(
    paths: Sequence[Path], classes: Sequence[str], probabilities: np.ndarray, labels: np.ndarray
) -> Image.Image:
    """Six videos, from the one whose label got the most to the one whose label got the least."""
    ranked = np.argsort(-probabilities[np.arange(len(labels)), labels], kind="stable")
    chosen = ranked[np.linspace(0, len(ranked) - 1, min(6, len(ranked))).astype(int)]
    strips = [np.asarray(draw_strip(paths[i], classes, probabilities[i], labels[i])) for i in chosen]
    return Image.fromarray(np.vstack(strips))


def predict(run: common.Run[Config], args: argparse.Namespace) -> None:
    """Write predictions.json, a strip for each video, and on request features.npy."""
    cfg, files, labels = run.cfg, args.predict, as_list(run.cfg.labels)[0]
    classes = args.classes or run.checkpoint.get("classes", [])
    if not args.classes and labels and (not classes or cfg.labels != run.checkpoint["config"]["labels"]):
        classes = list(common.read_labels(Path(labels).expanduser()).values())
    require(classes, "--predict needs --classes NAME ..., or --opts labels=FILE")
    probabilities, features = classify_videos(run, build_model(run), files, classes, None)
    if not common.is_main_process():
        return
    results = []
    for number, (path, shares) in enumerate(zip(files, probabilities, strict=True)):
        strip = run.picture_path("frames", number, path)
        common.write_image(strip, draw_strip(path, classes, shares))
        print0(f"{path}: {', '.join(f'{classes[i]} {shares[i]:.1%}' for i in np.argsort(-shares)[:3])} -> {strip}")
        named = dict(zip(classes, shares.tolist(), strict=True))
        results.append({"file": str(path), "probabilities": named, "strip": str(strip)})
    if args.features:
        with common.atomic_write(run.output / "features.npy") as file:
            np.save(file, features)
    run.write_predictions(results)


# ---------------------------------------------------------------------------------------------------------------------
# Training


def build_optimizer(model: VideoClip, cfg: Config) -> torch.optim.Optimizer:
    """AdamW. Each group notes its peak rate, since TC-CLIP's prompts learn faster."""
    by_factor = defaultdict(list)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            by_factor[cfg.prompt_lr_factor if cfg.method == "tc_clip" and "prompt" in name else 1].append(parameter)
    groups = [{"params": parameters, "peak": factor * cfg.lr} for factor, parameters in by_factor.items()]
    return torch.optim.AdamW(groups, cfg.lr, betas=(0.9, 0.98), weight_decay=cfg.weight_decay, fused=True)


def learning_rate(step: int, order: common.Order, cfg: Config, peak: float) -> float:
    """The cosine is not shifted by the warm-up, so the rate drops where that ends. The papers trained this way."""
    epoch, floor = max(step - cfg.lr_lag, 0) / order.steps_per_epoch, cfg.lr / 100
    if epoch < cfg.warmup_epochs:
        return peak * epoch / cfg.warmup_epochs
    return floor + (peak - floor) * (1 + math.cos(math.pi * epoch / cfg.epochs)) / 2


def train_step(
    updater: common.Updater,
    batch: Sequence[common.MicroBatch],
    lr: Sequence[float],
    cfg: Config,
    log: common.MetricLogger,
    texts: PackedTexts,
    encoded: Tensor,
) -> None:
    """One optimizer step. Read no tensor's value in here: that would make the host wait for the GPU.

    The micro-batches add up their gradients on the `encoded` texts, and the text tower runs backward once for all.
    """
    shared = encoded.detach().requires_grad_(encoded.requires_grad)
    for micro in updater.accumulate(batch):
        clips, targets = augment(micro.tensors, texts.order.shape[1], cfg)
        with common.autocast(updater.device, updater.dtype):
            logits, _ = updater.forward(clips[micro.rows], texts, shared)
        losses = compute_losses(logits, targets[micro.rows], cfg)
        updater.backward(losses["loss"], micro.share)
        log.update(n=micro.size, **losses)
    if encoded.requires_grad:
        encoded.backward(shared.grad)
    log.update(lr=max(lr), min_lr=min(lr), grad_norm=updater.step(*lr))


def train(run: common.Run[Config]) -> None:
    cfg, model = run.cfg, build_model(run)
    videos, tests = read_training_sets(run)
    extra: dict[str, Any] = {"classes": videos.classes, "templates": model.templates}
    for key, value in extra.items() if run.resuming else ():
        require(run.checkpoint[key] == value, f"the {key} differ from those that {run.weights} was trained with")
    texts, *_ = (model.class_texts(own.classes) for own in (videos, *tests.values()))  # bad names are refused now
    dataset = TrainingClips(videos, cfg, model.input_size, may_mirror(videos.classes, cfg))
    ema = common.EMA(model, cfg.ema_decay) if cfg.ema else None
    updater = common.Updater(model, build_optimizer(model, cfg), run.dtype, compile=cfg.compile)
    extra["tokenizer"] = model.tokenizer.definition
    progress = common.Progress(run, dataset, model, updater, ema, extra, len(videos.missing), group=cfg.mix_group)
    peaks, encoded = [group["peak"] for group in updater.optimizer.param_groups], None
    for _ in progress.epochs():
        model.train()
        for batch in progress.steps():
            if encoded is None or encoded.requires_grad:  # a frozen text tower runs only once
                with common.autocast(run.device, run.dtype):
                    encoded = model.encode_texts(texts, share_work=True)
            lr = [learning_rate(progress.step, progress.order, cfg, peak) for peak in peaks]
            train_step(updater, batch, lr, cfg, progress.log, texts, encoded)
            if ema:
                ema.update()
        if progress.evaluation_due():
            scores = {prefix: evaluate(run, scored, tests) for prefix, scored in progress.scored.items()}
            progress.record(scores, highest=HEADLINES)


def score(run: common.Run[Config]) -> None:
    cfg, model, saw_data = run.cfg, build_model(run), run.weights_saw_data()  # never score the part that it trained on
    tests = read_test_sets(cfg, DataFolder(cfg), run.checkpoint["classes"] if saw_data else (), hold_out=saw_data)
    run.describe()
    run.write_metrics(evaluate(run, model, tests))
    print0(f"metrics.json, per_class.json and evaluation.png are in {run.output}")


def build_model(run: common.Run[Config]) -> VideoClip:
    """On the device: this launch's weights, or the backbone's."""
    cfg, checkpoint = run.cfg, run.chosen_checkpoint()
    require(not run.training or cfg.method != "clip", "method: clip has nothing to train; use --eval or --predict")
    require(checkpoint or not run.weights, f"{run.weights}: holds no weights")
    source = run.weights or cfg.backbone
    state = read_state(cfg, checkpoint, source, own_share=1 if run.training else cfg.weight_ensemble)
    print0(f"weights: {source}" + ("" if run.weights else " (the backbone, as no --weights are given)"))
    tokenizer = common.load_tokenizer(cfg.tokenizer, checkpoint, source, cfg.backbone)
    model = load_model(cfg, state, source, prompt_ids(cfg, tokenizer) if run.training else ())
    require(tokenizer.size == model.sizes.vocabulary, f"tokenizer: its {tokenizer.size} tokens are not the model's")
    saved = checkpoint["config"] if common.is_ours(checkpoint) and not run.training else {}
    as_trained = (saved.get("method"), saved.get("template")) == (cfg.method, cfg.template)
    model.tokenizer, model.templates = tokenizer, checkpoint["templates"] if as_trained else read_templates(cfg)
    return model.to(run.device)


def load(weights: str | Path, config: str | Path = "", *opts: str) -> VideoClip:
    """A trained model for a notebook, on the CPU. The authors' weights need their `config`."""
    return build_model(common.Run.for_loading(Config, weights, config, opts)).eval()


def main(argv: Sequence[str] | None = None) -> None:
    parser = common.argument_parser(Config, __doc__)
    parser.add_argument("--classes", nargs="+", metavar="NAME", help="for --predict (default: those trained on)")
    parser.add_argument("--features", action="store_true", help="for --predict: also write features.npy")
    args = parser.parse_args(argv)
    require(args.predict or not (args.classes or args.features), "--classes and --features go with --predict")
    with common.Run(Config, args) as run:
        given = {opt.partition("=")[0] for opt in args.opts}
        is_stale = run.cfg.labels and not args.config and {"data", "val_list"} <= given and "labels" not in given
        require(not is_stale, f"labels: give it with the new data and val_list; the checkpoint has {run.cfg.labels}")
        if args.eval:
            score(run)
        elif args.predict:
            predict(run, args)
        else:
            train(run)


if __name__ == "__main__":
    with common.exit_on_user_error():
        main()
