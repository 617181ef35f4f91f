"""GroupViT: segmentation that is learned from captions alone. Manual: docs/groupvit.md.

Xu, De Mello, Liu, Byeon, Breuel, Kautz and Wang, "GroupViT: Semantic Segmentation Emerges from Text Supervision",
CVPR 2022, with code at github.com/NVlabs/GroupViT. Person search is scored as by Jiang and Ye (IRRA, CVPR 2023).

  torchrun --nproc-per-node=8 train_groupvit.py --config groupvit_gcc_yfcc --opts data=/datasets
  python train_groupvit.py --eval --weights runs/groupvit_gcc_yfcc/last.pt --opts data=/datasets/VOCdevkit
  python train_groupvit.py --predict photo.jpg --classes background cat sofa --weights runs/groupvit_gcc_yfcc/last.pt

Shapes: B images of H x W pixels in a micro-batch, and N in the whole batch; S tokens and G groups in a stage; K texts
of an image, packed into R rows of L tokens; C classes; E is an encoder's width, and D the size of an embedding.
"""

import argparse
import colorsys
import fnmatch
import functools
import glob
import hashlib
import itertools
import json
import math
import os
import random
import re
import tarfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw, ImageEnhance, ImageOps
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint as recompute
from torch.utils.data import ConcatDataset, default_collate

import common
from common import Amount, BelowOne, Count, PackedTexts, Share, Whole, print0, require

CLASS_TEMPLATES = ["itap of a {}.", "a bad photo of a {}.", "a origami {}.", "a photo of the large {}."]
CLASS_TEMPLATES += ["a {} in a video game.", "art of the {}.", "a photo of the small {}."]


@dataclass
class Config(common.RunConfig):
    # The paper's recipe. RunConfig holds the keys for hardware, logging and saving.
    batch_size: Count = 4096  # pairs per optimizer step, over all processes; each is a negative for all the others
    micro_batch_size: Count = 64  # the most pairs one process holds at once; the gradient does not depend on it
    epochs: Count = 30  # passes over the training set
    warmup_epochs: Amount = 2  # of linear warm-up; the cosine starts at step 0 all the same
    lr: Amount = 1.6e-3  # peak learning rate
    warmup_lr: Amount = 4e-6  # where the warm-up starts
    min_lr: Amount = 4e-5  # where the cosine ends
    lr_batch_size: Count = 4096  # the three rates are for this batch, and scale linearly with batch_size
    weight_decay: Amount = 0.05  # AdamW's, on all but the vectors
    max_grad_norm: float = 5.0  # the gradient is clipped to this norm
    multi_label: Whole = 3  # prompts made from the words of each caption; 0 turns the multi-label loss off
    freeze: list[str] = field(default_factory=list)  # patterns of parameters that stay as they are, such as encoders.*
    ema_decay: Share = 0.999  # with ema=true, which no published recipe has

    # The model
    image_size: list[int] = field(default_factory=lambda: [224, 224])  # height and width, to train and to classify
    patch: Count = 16  # pixels along its side
    position_grid: Count = 14  # side of the table of positions, which is resampled to any other grid of patches
    width: Count = 384  # of the image encoder
    heads: Count = 6  # of its attention
    depths: list[Whole] = field(default_factory=lambda: [6, 3, 3])  # blocks before each grouping, and after the last
    group_tokens: list[Count] = field(default_factory=lambda: [64, 8])  # learned tokens that join each grouping stage
    groups: list[Count] = field(default_factory=lambda: [64, 8])  # tokens that leave it
    drop_path: BelowOne = 0.1  # stochastic depth in the last block; it rises linearly from 0
    gumbel: bool = True  # add noise to the assignments in training
    text_width: Count = 256  # of the text encoder
    text_heads: Count = 4  # of its attention
    text_depth: Count = 12  # its blocks
    text_length: int = 77  # tokens; longer texts are cut
    projector_width: Count = 4096  # hidden units of each projector
    embedding_size: Count = 256  # of the space that images and texts share
    tokenizer: str = ""  # a hub id, a folder or a tokenizer.json; by default the weights' own, else OpenAI's CLIP's

    # The data. Paths start at `data` or at the current folder. auto: what `data` holds under a known name; []: none.
    train_data: str | list[str] = "auto"  # tar shards such as a-{00..99}.tar, COCO or ReID JSON, CSV or TSV, or folders
    classification: str | list[str] = "auto"  # test set: shards with `cls`, or a folder of class folders
    segmentation: str | list[str] = "auto"  # test set: the folder of VOC, Context or COCO, or of images/ and masks/
    retrieval: str | list[str] = "auto"  # test set: a ReID dataset, or anything that train_data takes
    class_names: str = ""  # for classification: a file, or `imagenet`; by default classes.txt, or the folders' names
    mask_names: str = ""  # for segmentation: a file; by default the paper's names, or classes.txt
    reid_split: Literal["auto", "val", "test"] = "auto"  # auto: val during training, test for --eval
    stretch: Count | Literal["auto"] = "auto"  # a shard's neighbours to read together; auto: batch_size / 8, to 64
    index_folder: str = "~/.cache/train_groupvit"  # keeps the index of each shard

    # The augmentation
    min_crop_area: Share = 0.08  # share of the image
    mirror: bool = True  # half of the images
    rand_augment: Whole = 2  # operations drawn for an image, of which each is applied half of the time
    erase: Share = 0.25  # share of the images in which noise replaces a box
    prompt_templates: str = ""  # for multi_label: a text with {} for the word, or a file of several; default: CLIP's 80

    # Zero-shot use
    class_templates: str = ""  # the same for classification; default: the paper's seven
    mask_templates: str = "a photo of a {}."  # the same for segmentation
    mask_size: int = 448  # short side to which an image is scaled for segmentation
    window: int = 448  # side of the windows, which overlap by half; 2048 takes each image whole
    background_threshold: Share | Literal["auto"] = "auto"  # groups that score less; auto: 0.95, on Context 0.35
    person_size: list[int] = field(default_factory=lambda: [384, 128])  # to which ReID test images are squeezed

    is_pretrained = True

    def __post_init__(self) -> None:
        require(min(self.batch_size, self.text_length) >= 2, "batch_size and text_length: expected at least 2")
        require(min(self.mask_size, self.window) >= 2 * self.patch, "mask_size and window: expected at least 2 patches")
        require(self.max_grad_norm > 0, f"max_grad_norm: expected more than 0, got {self.max_grad_norm}")
        for key, size in (("image_size", self.image_size), ("person_size", self.person_size)):
            require(len(size) == 2 and min(size) >= self.patch, f"{key}: expected [height, width] of at least a patch")
        require(self.width % self.heads == self.text_width % self.text_heads == 0, "heads must divide their width")
        stages_match = len(self.depths) - 1 == len(self.group_tokens) == len(self.groups) > 0
        require(stages_match, "group_tokens and groups: expected one number for each of the depths but the last")

    def free_keys(self) -> set[str]:
        return super().free_keys() | {"tokenizer", "index_folder"}


# ---------------------------------------------------------------------------------------------------------------------
# Data: files

REID_FILES = "{reid_raw,icfg-pedes,icfg_pedes,data_captions}.json"
COLUMNS = "image|image_name|filepath|file_name|filename|path", "caption|text|comment|title"
# What each key looks for in a folder, in this order and in any letter case. The first pattern that matches is taken.
KNOWN_NAMES = {
    "train_data": [REID_FILES, "{,annotations/}captions_train*.json", "*train*.tar", "*.tar", "train.?sv", "*.?sv"],
    "classification": ["imagenet_shards/*val*.tar", "imagenet/val"],
    "segmentation": [
        "segmentationclasscontext",
        "trainval_merged.json",
        "{,voc2012/,vocdevkit/voc2012/}segmentationclass",
        "{,vocdevkit/}voc2010/segmentationclasscontext",
        "{,vocdevkit/}voc2010/trainval_merged.json",
        "annotations/val2017",
        "stuffthingmaps*/val2017",
        "masks",
    ],
    "retrieval": [REID_FILES, "{,annotations/}captions_val*.json", "val.?sv"],
}


def expand_braces(pattern: str) -> Iterator[str]:
    """As a shell does: {a,b}, and {08..010}, whose leading zeros pad every number to the longer bound."""
    match = re.search(r"\{(?:(\d+)\.\.(\d+)|([^{}]*,[^{}]*))\}", pattern)
    if not match:
        yield pattern
        return
    first, last, listed = match.groups()
    if first:
        require(int(first) <= int(last), f"{pattern}: the range runs backwards")
        digits = max(len(first), len(last)) if re.search(r"\b0\d", match[0]) else 0
    options = listed.split(",") if listed else (str(n).zfill(digits) for n in range(int(first), int(last) + 1))
    for option in options:
        yield from expand_braces(pattern[: match.start()] + option + pattern[match.end() :])


def look_in(folder: Path, patterns: Iterable[str]) -> list[Path]:
    for pattern in patterns:
        any_case = (re.sub("[a-z]", lambda m: f"[{m[0]}{m[0].upper()}]", one) for one in expand_braces(pattern))
        if found := sorted(name for one in any_case for name in glob.glob(one, root_dir=folder)):
            return [folder / name for name in found]
    return []


def locate(cfg: Config, key: str) -> list[Path]:
    """The files or folders that one of the keys in KNOWN_NAMES stands for. All that it names must exist."""
    value, root, known, paths = getattr(cfg, key), cfg.data_path, KNOWN_NAMES[key], []
    if value == "auto":
        if key != "train_data" or not cfg.data:
            return look_in(root, known) if cfg.data else []
        key, value, root = "data", cfg.data, Path()
    patterns = [os.path.expanduser(pattern) for pattern in ([value] if isinstance(value, str) else value) if pattern]
    for name in itertools.chain.from_iterable(map(expand_braces, patterns)):
        found = matching(root, name) or matching(Path(), name)
        require(found, f"{key}: {root / name}: no such file or folder")
        for path in found:
            inside = look_in(path, known if key == "segmentation" else [*known, "*.tar"])
            is_usable = inside or path.is_file() or key == "classification"
            require(is_usable, f"{key}: {path} holds none of {', '.join(known)}")
            paths += inside or [path]
    return paths


def matching(folder: Path, pattern: str) -> list[Path]:
    names = [pattern] if (folder / pattern).exists() else sorted(glob.glob(pattern, root_dir=folder))
    return [folder / name for name in names]


def is_shard(path: Path) -> bool:
    return path.name.lower().endswith((".tar", ".tar.gz", ".tgz"))  # a compressed one is refused as such


def require_one_dataset(key: str, paths: Sequence[Path]) -> None:
    require(len(paths) == 1 or all(map(is_shard, paths)), f"{key}: name one of {', '.join(map(str, paths[:4]))}")


def describe(paths: Sequence[Path]) -> str:
    return str(paths[0]) + (f" and {len(paths) - 1} more" if len(paths) > 1 else "")


class Sample(NamedTuple):
    image: Image.Image
    texts: list[str]  # its captions, or the number of its class
    identity: int | None = None  # the person, in a ReID dataset


def checked_sample(image: Image.Image, texts: list[str], identity: int | None, source: object) -> Sample:
    require(max(image.size) <= 1000 * min(image.size), f"{source}: its sides {image.size} are past the limit of 1000:1")
    for text in texts:
        common.require_short(text, source)
    return Sample(image, texts, identity)


class Listed:
    """Samples that are files. One buffer holds all records, since each worker would end up with a copy of a list."""

    def __init__(self, records: Iterable[tuple[str | Path, list[str], int | None]]) -> None:
        packed = [json.dumps([str(path), texts, identity]).encode() for path, texts, identity in records]
        self._buffer, self._starts = b"".join(packed), np.cumsum([0, *map(len, packed)])

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __getitem__(self, index: int) -> Sample:
        path, texts, identity = json.loads(self._buffer[self._starts[index] : self._starts[index + 1]])
        return checked_sample(common.read_image(common.in_either_case(Path(path))), texts, identity, path)


def read_reid(path: Path, records: list[dict[str, Any]], split: str, hold_out: bool) -> list[Any]:
    """ICFG-PEDES has no val split. Every 20th training person stands in, so that no epoch is picked on the test set."""
    splits = [record["split"] for record in records]
    if hold_out and split != "test" and "val" not in splits:
        people = set(sorted({record["id"] for record in records if record["split"] == "train"})[::20])
        splits = ["val" if r["split"] == "train" and r["id"] in people else r["split"] for r in records]
        if split == "train":
            print0(f"{path} has no val split, so {len(people)} people are held out; reid_split=test trains on all")
    chosen = [record for record, own in zip(records, splits, strict=True) if own == split]
    return [(path.parent / "imgs" / (r.get("file_path") or r["img_path"]), r["captions"], int(r["id"])) for r in chosen]


def rows_of_split(rows: list[tuple[str, dict[str, str]]], split: str) -> list[tuple[str, dict[str, str]]]:
    """All of them, unless a column `split` divides them. Where val or test is absent, the other stands in."""
    parts = defaultdict(list)
    for source, row in rows:
        parts[re.sub("(?<=val)id.*|ing$", "", row.get("split", "").lower())].append((source, row))
    if len(parts) < 2:
        return rows
    for name, ((source, row), *_) in parts.items():
        require(name in ("train", "val", "test"), f"{source}: split: expected train, val or test, got {row['split']!r}")
    return parts[split] or ([] if split == "train" else parts["val"] or parts["test"])


def read_captions(path: Path, split: str, hold_out: bool) -> list[Any]:
    """(image, captions, person or None) of each image in a table, in COCO's JSON, or in a split of a ReID dataset."""
    captions, folders = defaultdict(list), [path.parent, path.parent / "images", path.parent.parent / "images"]
    if path.suffix.lower() == ".json":
        loaded, part = common.read_json(path), path.stem.removeprefix("captions_")
        with common.blame(f"{path}: neither COCO's captions nor a ReID list", KeyError, TypeError, ValueError):
            if isinstance(loaded, list):
                return read_reid(path, loaded, split, hold_out)
            names = {image["id"]: image["file_name"] for image in loaded["images"]}
            for annotation in loaded["annotations"]:
                captions[names[annotation["image_id"]]].append(annotation["caption"])
        folders = [path.parent.parent / part, path.parent.parent / "images" / part, path.parent / part, *folders]
    else:
        rows = common.read_table(path, *COLUMNS)
        require(rows is not None, f"{path}: expected a header with the columns image and caption")
        for source, row in rows_of_split(rows or [], split):
            require(row["image"] and row["caption"], f"{source}: expected an image and a caption")
            is_swallowed = re.search(r"\n.*\.(jpe?g|png|webp)\b", row["caption"], re.IGNORECASE)
            require(not is_swallowed, f"{source}: a quote that is not closed has joined rows up to here")
            captions[row["image"].replace("\\", "/")].append(row["caption"])
    require(captions, f"{path}: holds no captions")
    some = list(itertools.islice(captions, 100))
    present = [at for at in folders if any(os.path.isfile(common.in_either_case(at / name)) for name in some)]
    require(present, f"{path}: its images, such as {some[0]}, are not in {folders[0]} or {folders[1]}")
    return [(os.path.join(present[0], name), texts, None) for name, texts in captions.items()]


# ---------------------------------------------------------------------------------------------------------------------
# Data: shards

INDEX_ROW = np.dtype([("image_at", "<u8"), ("image_size", "<u4"), ("text_at", "<u8"), ("text_size", "<u4")])


@functools.lru_cache(maxsize=2)
def open_shard(path: Path, index: Path) -> tuple[Any, Any]:
    """Kept open, so that a network disk goes on reading ahead."""
    return path.open("rb", buffering=0), index.open("rb", buffering=0)


class Shard:
    """Samples in a WebDataset tar file. Where they lie is in a file of INDEX_ROWs, which is read a row at a time."""

    def __init__(self, path: Path, text_suffixes: tuple[str, ...], index_folder: Path) -> None:
        self.path, self.text_suffixes, status = path, text_suffixes, path.stat()
        version = repr([str(path.resolve()), status.st_size, status.st_mtime_ns, text_suffixes, INDEX_ROW.descr])
        self.index = index_folder / f"{hashlib.sha256(version.encode()).hexdigest()[:32]}.index"

    def write_index(self) -> None:
        rows: list[list[int]] = []
        latest: dict[str, list[int]] = {}  # by the name up to its first dot
        damage = common.blame(f"{self.path}: not a whole, uncompressed tar file", OSError, tarfile.TarError)
        with damage, self.path.open("rb") as file, tarfile.open(fileobj=file, mode="r:") as archive:
            for member in archive:
                match = re.fullmatch(r"((?:.*/)?[^./]+)(\.[^/]+)", member.name)
                key, kind = (match[1], match[2].lower()) if match and member.isfile() else ("", "")
                if kind in common.IMAGE_SUFFIXES or kind in self.text_suffixes:
                    column = 2 * (kind in self.text_suffixes)
                    if key not in latest or (all(latest[key][::2]) and latest[key] is not rows[-1]):  # a name reused
                        latest[key] = [0, 0, 0, 0]
                        rows.append(latest[key])
                    latest[key][column : column + 2] = member.offset_data, member.size
            file.seek(archive.offset)  # tarfile takes a torn header for the end
            require(file.read(512) == bytes(512), f"{self.path}: truncated or damaged after {len(rows)} samples")
        has_pairs = not rows or any(all(row[::2]) for row in rows)
        require(has_pairs, f"{self.path}: holds no image with a {' or '.join(self.text_suffixes)} of the same name")
        with common.blame(f"index_folder: {self.index.parent}", OSError):
            self.index.parent.mkdir(parents=True, exist_ok=True)
            with common.atomic_write(self.index, shared=True) as partial:
                partial.write(np.array(list(map(tuple, rows)), INDEX_ROW).tobytes())

    def __len__(self) -> int:
        return self.index.stat().st_size // INDEX_ROW.itemsize

    def __getitem__(self, number: int) -> Sample:
        source, size = f"{self.path}: sample {number}", INDEX_ROW.itemsize
        with common.blame(source, OSError, UnicodeError):
            archive, index = (file.fileno() for file in open_shard(self.path, self.index))
            image_at, image_size, text_at, text_size = np.frombuffer(os.pread(index, size, number * size), INDEX_ROW)[0]
            require(image_at and text_at, f"{source}: has no {'text' if image_at else 'image'}")
            is_short = text_size <= 4 * common.MAX_TEXT_LENGTH  # in UTF-8, and before it is read
            require(is_short, f"{source}: its text is past the limit of {common.MAX_TEXT_LENGTH:,} characters")
            image, text = os.pread(archive, image_size, image_at), os.pread(archive, text_size, text_at)
            return checked_sample(common.read_image(source, image), [text.decode("utf-8-sig")], None, source)


@dataclass
class Indexing:
    """A dataset whose loading writes the shards' indexes, so that the workers share the job."""

    shards: list[Shard]

    def __len__(self) -> int:
        return len(self.shards)

    def __getitem__(self, number: int) -> tuple[int]:
        self.shards[number].write_index()
        return (number,)


def name_gaps(paths: Sequence[Path]) -> None:
    """A folder or a * takes the shards that are there, so only their numbers can show that a download has failed."""
    series = defaultdict(set)
    for match in filter(None, (re.fullmatch(r"(.*\D)(\d+)(\.tar)", str(path), re.IGNORECASE) for path in paths)):
        series[match[1]].add(int(match[2]))
    for prefix, numbers in series.items():
        if absent := max(numbers) - min(numbers) + 1 - len(numbers):
            first = min(number + 1 for number in numbers if number + 1 not in numbers)
            print0(f"{prefix}*.tar: {absent} shards are absent from the series, from number {first} on")


def open_shards(run: common.Run[Config], paths: Sequence[Path], *text_suffixes: str) -> list[Any]:
    """Ranks divide the indexing. In a second round each does what it cannot see, if the folder is not shared."""
    name_gaps(paths)
    shards = [Shard(path, text_suffixes, Path(run.cfg.index_folder).expanduser()) for path in paths]
    for own in (shards[common.get_rank() :: common.get_world_size()], shards):
        jobs = [shard for shard in own if not shard.index.exists()]
        if jobs:
            print0(f"indexing {describe([shard.path for shard in jobs])}, once")
        keys, workers = [(0, [number]) for number in range(len(jobs))], min(run.workers, len(jobs))
        done = common.load_batches(Indexing(jobs), keys, 0, workers, torch.device("cpu"))
        for _ in common.progress_bar(range(max(common.gather_objects(len(jobs)))), desc="indexing"):
            next(done, None)
            common.gather_objects(None)  # one long wait at the end would time out
    return shards


def read_pairs(run: common.Run[Config], paths: Sequence[Path], split: str) -> ConcatDataset[Sample]:
    """For training, a sample for each caption; for testing, one for each image."""
    tars = list(filter(is_shard, paths))
    parts: list[Any] = open_shards(run, tars, ".txt", ".text")
    for path in sorted(set(paths) - set(tars)):
        records = read_captions(path, split, hold_out=run.cfg.reid_split != "test")
        is_text = all(isinstance(texts, list) and all(isinstance(t, str) for t in texts) for _, texts, _ in records)
        require(is_text, f"{path}: a caption is not text")
        pairs = ((image, [text], identity) for image, texts, identity in records for text in texts)
        parts.append(Listed(pairs if split == "train" else records))
    samples: ConcatDataset[Sample] = ConcatDataset(parts)
    require(len(samples) > 1, f"{describe(paths)}: holds {len(samples)} samples for {split}; at least 2 are needed")
    return samples


# ---------------------------------------------------------------------------------------------------------------------
# Data: texts

# The authors keep the nouns and verbs that nltk's tagger finds. Leaving these words out comes close.
STOP_WORDS = """
    a an the this that these those some any each every either neither no another other such all both few many much more
    most several i me my mine myself you your yours yourself he him his himself she her hers herself it its itself we us
    our ours they them their theirs themselves who whom whose which what about above across after against along
    alongside among around as at atop before behind below beneath beside besides between beyond by down during for from
    in inside into like near next of off on onto out outside over past per since than through throughout to toward
    towards under underneath until up upon via with within without and or but nor so yet if because while although when
    where why how there here not very too also just together can could may might must shall should will would one two
    three four five six seven eight nine ten black white red green blue yellow orange brown pink purple grey gray
    colorful dark big small large little tiny huge tall long short high young old older new elderly modern
"""
IS_STOP_WORD = frozenset(STOP_WORDS.split()).__contains__


def make_prompts(caption: str, templates: Sequence[str], count: int) -> list[str]:
    """Words of the caption, each in a template. The caption fills the slots that are left."""
    words = re.findall(r"(?<![\w'’&])[^\W\d_]+(?:-[^\W\d_]+)*(?![\w-]|['’]t)", caption)  # no part of isn't or &amp;
    words = [word for word in words if not IS_STOP_WORD(word.lower())]
    prompts = [random.choice(templates).replace("{}", word) for word in random.sample(words, min(count, len(words)))]
    return prompts + [caption] * (count - len(prompts))


def read_templates(cfg: Config, checkpoint: Mapping[str, Any]) -> dict[str, list[str]]:
    """Our checkpoint carries those that it was made with, so that it needs no other file."""
    templates, saved = {}, checkpoint["config"] if common.is_ours(checkpoint) else {}
    for key, value in (("class_templates", cfg.class_templates), ("mask_templates", cfg.mask_templates)):
        if saved.get(key) == value and not os.path.isfile(value):
            templates[key] = checkpoint["templates"][key]
        else:
            templates[key] = common.read_templates(key, value) if value else CLASS_TEMPLATES
    return templates


def tokenize(text: str, tokenizer: common.ClipTokenizer, length: int) -> list[int]:
    """As for the authors, the names of the start and end tokens are those tokens."""
    markers = {"<|startoftext|>": [tokenizer.start], "<|endoftext|>": [tokenizer.end]}
    pieces = re.split(r"(<\|(?:start|end)oftext\|>)", text)
    ids = [token for piece in pieces for token in markers.get(piece) or tokenizer.encode(piece)]
    return [tokenizer.start, *ids[: length - 2], tokenizer.end]


def pack_texts(texts: Iterable[list[int]]) -> PackedTexts:
    """Each up to its first end token."""
    return common.pack_texts([tuple(text[: text.index(text[-1]) + 1]) for text in texts], row_length=64)


# ---------------------------------------------------------------------------------------------------------------------
# Data: pixels

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
GEOMETRY: dict[str, Any] = {"resample": Image.Resampling.BILINEAR, "fillcolor": (124, 116, 104)}


def warp(image: Image.Image, *matrix: float) -> Image.Image:
    return image.transform(image.size, Image.Transform.AFFINE, matrix, **GEOMETRY)


# timm's RandAugment, rand-m9-mstd0.5-inc1, which differs from torchvision's. The strength m runs from -1 to 1.
OPERATIONS: dict[str, Callable[[Image.Image, float], Image.Image]] = {
    "autocontrast": lambda image, m: ImageOps.autocontrast(image),
    "equalize": lambda image, m: ImageOps.equalize(image),
    "invert": lambda image, m: ImageOps.invert(image),
    "rotate": lambda image, m: image.rotate(30 * m, **GEOMETRY),
    "posterize": lambda image, m: image.point(lambda v: v & -(16 << int(4 * abs(m)))),
    "solarize": lambda image, m: ImageOps.solarize(image, 256 - int(256 * abs(m))),
    "lift_shadows": lambda image, m: image.point(lambda v: v + int(110 * abs(m)) * (v < 128)),
    "colour": lambda image, m: ImageEnhance.Color(image).enhance(1 + 0.9 * m),
    "contrast": lambda image, m: ImageEnhance.Contrast(image).enhance(1 + 0.9 * m),
    "brightness": lambda image, m: ImageEnhance.Brightness(image).enhance(1 + 0.9 * m),
    "sharpness": lambda image, m: ImageEnhance.Sharpness(image).enhance(1 + 0.9 * m),
    "shear_x": lambda image, m: warp(image, 1, 0.3 * m, 0, 0, 1, 0),
    "shear_y": lambda image, m: warp(image, 1, 0, 0, 0.3 * m, 1, 0),
    "translate_x": lambda image, m: warp(image, 1, 0, 0.45 * m * image.width, 0, 1, 0),
    "translate_y": lambda image, m: warp(image, 1, 0, 0, 0, 1, 0.45 * m * image.height),
}


def resize(image: Image.Image, size: Sequence[int]) -> Image.Image:
    """PyTorch resizes four interleaved bytes four times as fast as Pillow does, to within one grey level."""
    pixels = torch.frombuffer(bytearray(image.tobytes("raw", "RGBX")), dtype=torch.uint8)
    pixels = pixels.view(1, image.height, image.width, 4).permute(0, 3, 1, 2)
    pixels = F.interpolate(pixels, tuple(size), mode="bilinear", antialias=True)[0].permute(1, 2, 0)
    return Image.frombytes("RGB", (pixels.shape[1], pixels.shape[0]), pixels.contiguous().numpy(), "raw", "RGBX")


def augment(image: Image.Image, cfg: Config) -> tuple[np.ndarray, np.ndarray]:
    """Pixels (H, W, 3), and the box (top, left, height, width) that is to be erased once they are normalised."""
    from torchvision.transforms import RandomErasing, RandomResizedCrop  # takes a second, which scoring is spared

    aspects = [factor * cfg.image_size[1] / cfg.image_size[0] for factor in (3 / 4, 4 / 3)]
    top, left, height, width = RandomResizedCrop.get_params(image, [cfg.min_crop_area, 1], aspects)
    image = resize(image.crop((left, top, left + max(width, 1), top + max(height, 1))), cfg.image_size)
    if cfg.mirror and random.random() < 0.5:
        image = ImageOps.mirror(image)
    for operation in random.choices(list(OPERATIONS.values()), k=cfg.rand_augment):
        if random.random() < 0.5:
            image = operation(image, random.choice((-1, 1)) * min(random.gauss(0.9, 0.05), 1))
    if random.random() < cfg.erase:
        *box, _ = RandomErasing.get_params(torch.empty(0, *cfg.image_size), (0.02, 1 / 3), (0.3, 1 / 0.3), [0])
        if box[2:] != cfg.image_size:  # which it gives if no box fits
            return np.asarray(image), np.array(box)
    return np.asarray(image), np.zeros(4, int)


def centre_crop(image: Image.Image, size: Sequence[int]) -> Image.Image:
    """For 224 x 224: the short side to 256, then the middle."""
    (height, width), sides = size, image.size
    wanted, own = max(zip((width * 256 // 224, height * 256 // 224), sides, strict=True), key=lambda s: s[0] / s[1])
    across, down = (side * wanted // own for side in sides)
    left, top = round((across - width) / 2), round((down - height) / 2)
    return image.resize((across, down), Image.Resampling.BILINEAR).crop((left, top, left + width, top + height))


def normalise(pixels: Tensor, erased: Tensor | None = None) -> Tensor:
    """(B, H, W, 3) from 0 to 255 -> (B, 3, H, W), with noise in the `erased` boxes (B, 4)."""
    mean, std = (255 * common.constant(values, pixels.device)[:, None, None] for values in (MEAN, STD))
    images = (pixels.permute(0, 3, 1, 2).contiguous().float() - mean).div_(std)
    if erased is None:
        return images
    top, left, height, width = erased.T[:, :, None, None, None]
    y, x = (torch.arange(side, device=images.device) for side in images.shape[2:])
    inside = ((left <= x) & (x < left + width)) & ((top <= y[:, None]) & (y[:, None] < top + height))
    return torch.where(inside, torch.randn_like(images), images)


@dataclass
class TrainingPairs:
    samples: Any
    tokenizer: common.ClipTokenizer
    templates: list[str]
    cfg: Config

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray, list[list[int]]]:
        image, (caption,), _ = self.samples[index]
        texts = [caption, *make_prompts(caption, self.templates, self.cfg.multi_label)]
        return *augment(image, self.cfg), [tokenize(text, self.tokenizer, self.cfg.text_length) for text in texts]

    def collate(self, samples: Sequence[Any]) -> list[Any]:
        pixels, erased, texts = zip(*samples, strict=True)
        packed = pack_texts(itertools.chain(*texts))
        return [torch.from_numpy(np.stack(pixels)), torch.from_numpy(np.stack(erased)), packed]


def read_training_set(run: common.Run[Config], tokenizer: common.ClipTokenizer) -> tuple[TrainingPairs, int]:
    """The pairs, and how many neighbours to read together."""
    cfg, paths = run.cfg, locate(run.cfg, "train_data")
    require(paths, "data: not set; give --opts data=FOLDER")
    if cfg.train_data == "auto":  # a folder may hold its test files too
        tested = [*locate(cfg, "classification"), *locate(cfg, "retrieval")]
        paths = [path for path in paths if path not in tested or look_in(path.parent, [REID_FILES]) == [path]]
        require(paths, f"data: {cfg.data} holds only test files; to train on them, name them in train_data")
        require_one_dataset("train_data", paths)
    samples = read_pairs(run, paths, "train")
    templates = cfg.prompt_templates or str(common.CONFIGS / "clip_templates.txt")
    print0(f"train_data: {len(samples)} pairs in {describe(paths)}")
    stretch = min(max(min(cfg.batch_size, len(samples)) // 8, 1), 64) if isinstance(samples.datasets[0], Shard) else 1
    prompts = common.read_templates("prompt_templates", templates) if cfg.multi_label else []
    return TrainingPairs(samples, tokenizer, prompts, cfg), stretch if cfg.stretch == "auto" else cfg.stretch


# ---------------------------------------------------------------------------------------------------------------------
# Data: test sets


@dataclass
class ClassSet:
    samples: Any
    classes: list[str]
    size: list[int]

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        image, (text,), _ = self.samples[index]
        is_known = text.strip().isdecimal() and int(text) < len(self.classes)
        require(is_known, f"classification: image {index} has the class {text!r:.40}, which has no name")
        return np.array(centre_crop(image, self.size)), int(text)


def read_class_set(run: common.Run[Config], paths: Sequence[Path]) -> ClassSet:
    cfg, root, folders = run.cfg, paths[0] if paths[0].is_dir() else paths[0].parent, []
    if paths[0].is_dir():
        files = common.list_images(root)
        owners = [path.relative_to(root).parts[0] if path.parent != root else "" for path in files]
        require(files and all(owners), f"classification: {root} should hold tar shards, or images in class folders")
        folders = sorted(set(owners))
        numbers = {folder: str(number) for number, folder in enumerate(folders)}
        samples: Any = Listed((path, [numbers[owner]], None) for path, owner in zip(files, owners, strict=True))
        is_imagenet = all(re.fullmatch(r"n\d{8}", folder) for folder in folders)
    else:
        samples, is_imagenet = ConcatDataset(open_shards(run, paths, ".cls")), "imagenet" in paths[0].name.lower()
    require(len(samples), f"classification: {describe(paths)} holds no images")
    given = cfg.class_names or next(map(str, look_in(root, ["classes.txt"])), "imagenet" * is_imagenet)
    require(given or folders, f"class_names: give a file, or `imagenet`, to name the classes of {describe(paths)}")
    file = common.CONFIGS / "classes/imagenet.txt" if given == "imagenet" else Path(given).expanduser()
    names = common.read_labels(file) if given else dict(enumerate(name.replace("_", " ") for name in folders))
    classes = list(names.values())
    require(len(folders) in (0, len(names)), f"class_names: {file} has {len(names)} names for {len(folders)} folders")
    require(folders or max(names) == len(names) - 1, f"class_names: {file} should count its classes from 0")
    if {name.replace(" ", "_") for name in classes} == {name.replace(" ", "_") for name in folders}:
        classes = [name.replace("_", " ") for name in folders]  # whatever order the file has them in
    return ClassSet(samples, classes, cfg.image_size)


@dataclass
class RetrievalSet:
    samples: Any
    tokenizer: common.ClipTokenizer
    cfg: Config

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[np.ndarray, int, list[list[int]]]:
        (image, texts, person), cfg = self.samples[index], self.cfg
        if person is None:
            image = centre_crop(image, cfg.image_size)
        else:
            image = image.resize(cfg.person_size[::-1], Image.Resampling.BILINEAR)
        ids = [tokenize(text, self.tokenizer, cfg.text_length) for text in texts]
        return np.array(image), index if person is None else person, ids

    def collate(self, samples: Sequence[Any]) -> list[Any]:
        owners = torch.tensor([identity for _, identity, texts in samples for _ in texts], dtype=torch.int64)
        packed = pack_texts(text for *_, texts in samples for text in texts)
        return [*default_collate([sample[:2] for sample in samples]), owners, packed]


IGNORED, UNKNOWN = -1, -2  # labels of pixels


@dataclass
class MaskSet:
    images: list[Path]
    masks: list[Any]  # files; for Context's JSON, each image's (category, run-length code) pairs
    classes: list[str]
    labels: np.ndarray  # by the value in a mask
    threshold: float | None

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        pixels, mask = np.array(common.read_image(self.images[index])), self.masks[index]
        if isinstance(mask, Path):
            with common.open_image(mask) as stored:
                require(len(stored.getbands()) == 1, f"{mask}: expected a palette or grey image, not {stored.mode}")
                values = np.asarray(stored).astype(np.uint16)
            require(values.shape == pixels.shape[:2], f"{mask}: its size is not that of {self.images[index]}")
        else:
            values, codes = np.zeros(pixels.shape[:2], np.uint16), common.import_optional("pycocotools.mask", "Context")
            with common.blame(f"the mask of {self.images[index]}", IndexError, ValueError, TypeError, KeyError):
                for category, code in mask:
                    values[codes.decode(code) > 0] = category
        labels = self.labels[values]
        require(labels.min() > UNKNOWN, f"{mask}: the value {values.flat[labels.argmin()]} has no name in mask_names")
        return pixels, labels


def read_mask_set(cfg: Config, found: Path) -> MaskSet:
    """`found` matched one of the KNOWN_NAMES, which tells the dataset."""
    kind, labels = found.name.lower(), np.full(2**16, UNKNOWN, np.int16)
    require(found.is_dir() or kind.endswith(".json"), f"segmentation: {found} is a file; expected a dataset's folder")
    root = found.parent
    masks: list[Any] = []
    dataset = {"segmentationclass": "voc", "val2017": "coco", "masks": ""}.get(kind, "context")
    given = Path(cfg.mask_names).expanduser() if cfg.mask_names else common.in_either_case(root / "classes.txt")
    names = common.read_labels(common.CONFIGS / f"classes/{dataset}.txt" if dataset else given)
    values, labels[255] = np.array(list(names)), IGNORED
    if found.is_file():
        with common.blame(f"{found}: not Pascal Context's trainval_merged.json", KeyError, TypeError):
            loaded, segments = common.read_json(found), defaultdict(list)
            for segment in loaded["annos_segmentation"]:
                segments[segment["image_id"]].append((segment["category_id"], segment["segmentation"]))
            chosen = [image for image in loaded["images"] if image["phase"] == "val"]
            images = [root / "JPEGImages" / image["file_name"] for image in chosen]
            masks, labels[:] = [segments[image["image_id"]] for image in chosen], 0
    elif dataset in ("voc", "context"):
        require((dataset, root.name) != ("voc", "VOC2010"), f"{root} lacks Context's trainval_merged.json")
        listing = common.in_either_case(root / "ImageSets" / found.name.replace("Class", "") / "val.txt")
        images = [common.in_either_case(root / "JPEGImages" / f"{name}.jpg") for _, name in common.read_lines(listing)]
        values = np.arange(len(names))
    else:
        folder = look_in(root.parent, ["images/val2017", "val2017"]) if dataset else look_in(root, ["images"])
        require(folder, f"segmentation: found {found}, but no folder of its images")
        images = common.list_images(folder[0])
        if dataset:  # COCO-Stuff stores a category's id less 1. Stuff and unlabelled pixels are background.
            values, labels[:] = (values - 1) % 256, 0
    if not masks:
        by_stem = {path.stem: path for path in common.list_files(found) if path.suffix.lower() == ".png"}
        masks = [by_stem.get(image.stem, found / f"{image.stem}.png") for image in images]
    for path in [*images, *masks]:
        require(not isinstance(path, Path) or path.is_file(), f"{path}: no such file")
    require(images and len({image.stem for image in images}) == len(images), f"{root}: no images, or two of one name")
    classes = list((common.read_labels(given) if cfg.mask_names else names).values())
    require(len(classes) == len(names), f"mask_names: expected {len(names)} names, as in configs/classes/{dataset}.txt")
    require(len(classes) > has_background(classes) and values.max() < 2**16, f"{given}: expected ids from 0 to 65535")
    labels[values] = np.arange(len(values))
    return MaskSet(images, masks, classes, labels, background_threshold(classes, cfg, dataset))


def has_background(classes: Sequence[str]) -> bool:
    return classes[0].strip("_").lower() == "background"


def background_threshold(classes: Sequence[str], cfg: Config, dataset: str = "") -> float | None:
    """None if the classes have no background."""
    if not has_background(classes):
        return None
    return (0.35 if dataset == "context" else 0.95) if cfg.background_threshold == "auto" else cfg.background_threshold


def read_test_sets(run: common.Run[Config], tokenizer: common.ClipTokenizer) -> list[Any]:
    cfg, sets = run.cfg, []
    split = cfg.reid_split if cfg.reid_split != "auto" else "val" if run.training else "test"
    readers: dict[str, Callable[[list[Path]], Any]] = {
        "classification": lambda paths: read_class_set(run, paths),
        "segmentation": lambda paths: read_mask_set(cfg, paths[0]),
        "retrieval": lambda paths: RetrievalSet(read_pairs(run, paths, split), tokenizer, cfg),
    }
    for key, read in readers.items():
        if paths := locate(cfg, key):
            require_one_dataset(key, paths)
            sets.append(read(paths))
        print0(f"{key}: " + (f"{len(sets[-1])} images in {describe(paths)}" if paths else "no test set"))
    return sets


# ---------------------------------------------------------------------------------------------------------------------
# Model


def quick_gelu(x: Tensor) -> Tensor:
    """CLIP's x sigmoid(1.702 x), in the form that keeps one tensor for the backward pass."""
    return F.silu(1.702 * x, inplace=not torch.is_grad_enabled()).div_(1.702)


class Mlp(nn.Module):
    def __init__(self, inputs: int, hidden: int, outputs: int, activation: Callable[[Tensor], Tensor] = F.gelu) -> None:
        super().__init__()
        self.up, self.down, self.activation = nn.Linear(inputs, hidden), nn.Linear(hidden, outputs), activation

    def forward(self, x: Tensor) -> Tensor:
        return self.down(self.activation(self.up(x)))


class TokenMixer(nn.Module):
    """Makes another number of tokens, by an MLP along the token axis."""

    def __init__(self, width: int, inputs: int, outputs: int) -> None:
        super().__init__()
        self.norm, self.mlp = nn.LayerNorm(width), Mlp(inputs, width // 2, outputs)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.mlp(self.norm(tokens).mT.contiguous()).mT.float()


def attend(q: Tensor, k: Tensor, v: Tensor, heads: int, visible: Tensor | None = None) -> Tensor:
    q, k, v = (part.unflatten(2, (heads, -1)).transpose(1, 2) for part in (q, k, v))
    return common.attention(q, k, v, visible, scale=q.shape[3] ** -0.5).transpose(1, 2).flatten(2)


class Block(nn.Module):
    def __init__(self, width: int, heads: int, activation: Callable[[Tensor], Tensor], drop_path: float = 0) -> None:
        super().__init__()
        self.heads, self.drop_path = heads, drop_path
        self.norm1, self.qkv, self.out = nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.norm2, self.mlp = nn.LayerNorm(width), Mlp(width, 4 * width, width, activation)

    @common.compiled
    def forward(self, x: Tensor, visible: Tensor | None = None) -> Tensor:
        q, k, v = self.qkv(self.norm1(x)).chunk(3, dim=2)
        x = self.add(x, self.out(attend(q, k, v, self.heads, visible)))
        return self.add(x, self.mlp(self.norm2(x)))

    def add(self, x: Tensor, branch: Tensor) -> Tensor:
        if not (self.training and self.drop_path):
            return x + branch
        return torch.addcmul(x, branch, (torch.rand_like(x[:, :1, :1]) >= self.drop_path) / (1 - self.drop_path))


def gumbel_like(x: Tensor) -> Tensor:
    return -(-torch.rand_like(x).clamp_(min=1e-20).log()).log()


class Grouping(nn.Module):
    """Assigns each token to one group, and makes a token of each group (Eq. 3 to 5)."""

    def __init__(self, cfg: Config, stage: int) -> None:
        super().__init__()
        width, self.heads, self.gumbel = cfg.width, cfg.heads, cfg.gumbel
        self.mixer = TokenMixer(width, cfg.group_tokens[stage], cfg.groups[stage])
        self.token_norm, self.group_norm, self.mlp_norm = (nn.LayerNorm(width) for _ in range(3))
        self.look_mlp_norm, self.look_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.look_q, self.look_k, self.look_v, self.look_out = (nn.Linear(width, width) for _ in range(4))
        self.assign_q, self.assign_k, self.assign_v, self.assign_out = (nn.Linear(width, width) for _ in range(4))
        self.look_mlp, self.mlp = Mlp(width, 4 * width, width), Mlp(width, 4 * width, width)

    def forward(self, x: Tensor, group_tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Tokens (B, S, E) -> groups (B, G, E), and the logits (B, G, S) of the assignment, without noise."""
        x, groups = self.token_norm(x), self.group_norm(self.mixer(group_tokens))
        # The groups first look at the tokens. The authors' code has this step, and their paper does not.
        groups = groups + self.look_out(attend(self.look_q(groups), self.look_k(x), self.look_v(x), self.heads))
        groups = self.look_norm(groups + self.look_mlp(self.look_mlp_norm(groups)))
        q, k = self.assign_q(groups).float(), self.assign_k(x).float()
        with common.full_precision(x.device):  # half precision would make ties
            logits = q @ k.mT / math.sqrt(x.shape[2])
            noise = gumbel_like(logits) if self.training and self.gumbel else 0
            soft = (logits + noise).softmax(1)
            hard = torch.zeros_like(soft).scatter_(1, soft.max(1, keepdim=True).indices, 1) + (soft - soft.detach())
            weights = hard / (hard.sum(2, keepdim=True) + 1)
        groups = groups + self.assign_out(weights @ self.assign_v(x))
        return groups + self.mlp(self.mlp_norm(groups)), logits


class Stage(nn.Module):
    """Blocks on the tokens and the group tokens, then a grouping. The last stage has only the blocks."""

    def __init__(self, cfg: Config, number: int) -> None:
        super().__init__()
        rates = np.linspace(0, cfg.drop_path, sum(cfg.depths))[sum(cfg.depths[:number]) :][: cfg.depths[number]]
        self.blocks = nn.ModuleList(Block(cfg.width, cfg.heads, F.gelu, rate) for rate in rates.tolist())
        if number < len(cfg.groups):
            self.group_tokens = nn.Parameter(0.02 * (number == 0) * torch.randn(1, cfg.group_tokens[number], cfg.width))
            self.inherit = TokenMixer(cfg.width, *cfg.group_tokens[number - 1 : number + 1]) if number else None
            self.grouping = Grouping(cfg, number)

    def forward(self, x: Tensor) -> Tensor:
        for block in self.blocks:
            x = block(x)
        return x


class ImageEncoder(nn.Module):
    def __init__(self, cfg: Config) -> None:
        super().__init__()
        self.patch, self.grid = cfg.patch, cfg.position_grid
        self.patches, self.first_norm = nn.Conv2d(3, cfg.width, cfg.patch, cfg.patch), nn.LayerNorm(cfg.width)
        self.positions = nn.Parameter(0.02 * torch.randn(1, self.grid**2, cfg.width))
        self.stages: Any = nn.ModuleList(Stage(cfg, number) for number in range(len(cfg.depths)))
        self.last_norm = nn.LayerNorm(cfg.width)
        for module in self.modules():
            if isinstance(module, nn.Linear):
                nn.init.normal_(module.weight, std=0.02)
                nn.init.zeros_(module.bias)

    def forward(self, images: Tensor) -> tuple[Tensor, list[Tensor]]:
        """(B, 3, H, W) -> the last groups' features (B, G, E), and each grouping's logits (B, G, S)."""
        patches = images.unfold(2, self.patch, self.patch).unfold(3, self.patch, self.patch)
        x = patches.permute(0, 2, 3, 1, 4, 5).flatten(3).flatten(1, 2)  # (B, S, pixels)
        x = F.linear(x, self.patches.weight.flatten(1), self.patches.bias)  # the convolution, as a product
        x = self.first_norm(x.float()) + self.positions_for(patches.shape[2:4])
        group_tokens, assignments = None, []
        for stage in self.stages[:-1]:
            own = stage.group_tokens.expand(len(x), -1, -1)
            joined = torch.cat([x, own + stage.inherit(group_tokens) if stage.inherit else own], dim=1)
            x, group_tokens = stage(joined).split([x.shape[1], own.shape[1]], dim=1)
            x, logits = stage.grouping(x, group_tokens)
            assignments.append(logits)
        return self.last_norm(self.stages[-1](x)), assignments

    def positions_for(self, grid: Sequence[int]) -> Tensor:
        if tuple(grid) == (self.grid, self.grid):
            return self.positions
        table = self.positions.unflatten(1, (self.grid, self.grid)).permute(0, 3, 1, 2)
        return F.interpolate(table, tuple(grid), mode="bicubic").flatten(2).mT


class TextEncoder(nn.Module):
    """CLIP's."""

    def __init__(self, cfg: Config, vocabulary: int) -> None:
        super().__init__()
        width = cfg.text_width
        self.tokens = nn.Parameter(0.02 * torch.randn(vocabulary, width))
        self.positions = nn.Parameter(0.01 * torch.randn(cfg.text_length, width))
        blocks = [Block(width, cfg.text_heads, quick_gelu) for _ in range(cfg.text_depth)]
        self.blocks, self.last_norm = nn.ModuleList(blocks), nn.LayerNorm(width)
        for block in blocks:
            for layer, factor in {block.qkv: 1, block.mlp.up: 2}.items():
                nn.init.normal_(layer.weight, std=(factor * width) ** -0.5)
            for layer in (block.out, block.mlp.down):
                nn.init.normal_(layer.weight, std=(2 * cfg.text_depth * width) ** -0.5)
            nn.init.zeros_(block.qkv.bias)
            nn.init.zeros_(block.out.bias)

    def forward(self, texts: PackedTexts) -> Tensor:
        """A feature (E) for each text."""
        x = F.embedding(texts.tokens, self.tokens) + F.embedding(texts.positions, self.positions)
        for block in self.blocks:
            x = block(x, texts.visible[:, None])
        return self.last_norm(x.take_along_dim(texts.ends[..., None], 1).flatten(0, 1).index_select(0, texts.order))


class Encoders(nn.Module):
    """The part of the model that sees each pair by itself, and so can take a batch in pieces."""

    def __init__(self, cfg: Config, vocabulary: int) -> None:
        super().__init__()
        self.image, self.text = ImageEncoder(cfg), TextEncoder(cfg, vocabulary)

    def forward(self, images: Tensor, texts: PackedTexts) -> Tensor:
        """A row for each pair: the feature of its image, then those of its caption and prompts."""
        return torch.cat([self.image(images)[0].mean(1), self.text(texts).view(len(images), -1)], dim=1)


class Projector(nn.Module):
    def __init__(self, width: int, cfg: Config) -> None:
        super().__init__()
        self.up, self.norm = nn.Linear(width, cfg.projector_width), nn.BatchNorm1d(cfg.projector_width)
        self.down = nn.Linear(cfg.projector_width, cfg.embedding_size)

    def forward(self, features: Tensor) -> Tensor:
        """(..., E) -> (..., D), in fp32: BatchNorm magnifies the small differences between features."""
        with common.full_precision(features.device):
            return self.down(self.norm(self.up(features.flatten(0, -2))).relu_()).unflatten(0, features.shape[:-1])


class Head(nn.Module):
    """The part that needs the whole batch: the projectors, for their BatchNorm."""

    def __init__(self, cfg: Config) -> None:
        super().__init__()
        self.image, self.text = Projector(cfg.width, cfg), Projector(cfg.text_width, cfg)
        self.logit_scale = nn.Parameter(torch.tensor(math.log(1 / 0.07)))
        self.multi_label_logit_scale = nn.Parameter(self.logit_scale.detach().clone()) if cfg.multi_label else None

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor, list[Tensor]]:
        """The encoders' features of all pairs -> unit embeddings (N, D) and (N, K, D), and the losses' scales."""
        width, text_width = self.image.up.in_features, self.text.up.in_features
        images = F.normalize(self.image(features[:, :width]), dim=1)
        texts = F.normalize(self.text(features[:, width:].unflatten(1, (-1, text_width))), dim=2)
        scales = [capped(own) for own in (self.logit_scale, self.multi_label_logit_scale) if own is not None]
        return images, texts, scales


def capped(logit_scale: Tensor) -> Tensor:
    return logit_scale.exp().clamp(max=100)


class GroupViT(nn.Module):
    tokenizer: common.ClipTokenizer  # these two are for reading class names; build_model sets them
    templates: dict[str, list[str]]  # by their key in the config

    def __init__(self, cfg: Config, vocabulary: int) -> None:
        super().__init__()
        self.cfg, self.encoders, self.head = cfg, Encoders(cfg, vocabulary), Head(cfg)
        names = [name for name, _ in self.named_parameters()]
        for pattern in cfg.freeze:
            matches = fnmatch.filter(names, pattern)
            require(matches, f"freeze: {pattern!r} matches no name, such as encoders.image.* or head.text.*")
            for name in matches:
                self.get_parameter(name).requires_grad_(False)

    def train(self, mode: bool = True) -> "GroupViT":
        """A frozen BatchNorm keeps its statistics too."""
        super().train(mode)
        for norm in (self.head.image.norm, self.head.text.norm):
            norm.train(mode and norm.weight.requires_grad)
        return self

    def embed_images(self, images: Tensor) -> Tensor:
        return self.head.image(self.encoders.image(images)[0].mean(1))

    def embed_texts(self, texts: PackedTexts) -> Tensor:
        return self.head.text(self.encoders.text(texts))

    def embed_classes(self, classes: Sequence[str], key: str) -> Tensor:
        """(C, D), of unit length. Unlike CLIP, the authors average over the templates before they normalise.

        All ranks must call this together.
        """
        device, templates = self.head.logit_scale.device, self.templates[key]
        texts, own = [template.replace("{}", name) for name in classes for template in templates], []
        with common.scoring(device, torch.float32):
            for batch in common.own_batches(texts, 512):
                ids = [tokenize(text, self.tokenizer, self.cfg.text_length) for text in batch]
                own.append(self.embed_texts(common.to_device(pack_texts(ids), device)))
        embeddings = common.gather_rows(own).to(device)
        return F.normalize(embeddings.unflatten(0, (len(classes), -1)).mean(1), dim=1)

    def embed_mask_classes(self, classes: Sequence[str]) -> Tensor:
        return self.embed_classes(classes[has_background(classes) :], "mask_templates")


# ---------------------------------------------------------------------------------------------------------------------
# Weights

# The authors' names and transformers' -> ours, applied in this order.
RENAMES = [
    (r"^vision_model\.embeddings\.layernorm\.", "encoders.image.first_norm."),
    (r"^(img_encoder|vision_model(\.embeddings|\.encoder)?)\.", "encoders.image."),
    (r"^(text_encoder(\.transformer)?|text_model(\.embeddings|\.encoder)?)\.", "encoders.text."),
    (r"\.(pos_embed|positional_embedding|position_embeddings|position_embedding\.weight)$", ".positions"),
    (r"\.token_embedding\.weight$", ".tokens"),
    (r"\.(patch_embed\.proj|patch_embeddings\.projection)\.", ".patches."),
    (r"\.patch_embed\.norm\.", ".first_norm."),
    (r"^(encoders\.\w+)\.(norm|layernorm|ln_final|final_layer_norm)\.", r"\1.last_norm."),
    (r"\.image\.layers\.", ".image.stages."),
    (r"\.(layers|resblocks)\.", ".blocks."),
    (r"\.group_token$", ".group_tokens"),
    (r"\.group_projector\.0\.", ".inherit.norm."),
    (r"\.group_projector\.1\.", ".inherit.mlp."),
    (r"\.downsample\.", ".grouping."),
    (r"\.norm_tokens\.", ".mixer.norm."),
    (r"\.mlp_inter\.", ".mixer.mlp."),
    (r"\.norm_post_tokens\.", ".group_norm."),
    (r"\.norm_x\.", ".token_norm."),
    (r"\.norm_new_x\.", ".mlp_norm."),
    (r"\.mlp_channels\.", ".mlp."),
    (r"\.(attn|assign)\.proj\.", r".\1.out_proj."),
    (r"\.pre_assign_attn\.attn\.(\w+)_proj\.", r".look_\1."),
    (r"\.pre_assign_attn\.norm2\.", ".look_mlp_norm."),
    (r"\.pre_assign_attn\.(mlp|norm)(_post)?\.", r".look_\1."),
    (r"\.assign\.(\w+)_proj\.", r".assign_\1."),
    (r"\.attn\.(qkv\.|in_proj_)", ".qkv."),
    (r"\.(self_)?attn\.(\w+)_proj\.", r".\2."),
    (r"\.(ln_|layer_norm)([12])\.", r".norm\2."),
    (r"^(img_projector|visual_projection)\.", "head.image."),
    (r"^text_project(or|ion)\.", "head.text."),
    (r"(\.(fc1|c_fc|linear_hidden\.0)|(^head\.\w+)\.0)\.", r"\3.up."),
    (r"(\.(fc2|c_proj|linear_out)|(^head\.\w+)\.3)\.", r"\3.down."),
    (r"^(head\.\w+)\.(linear_hidden\.)?1\.", r"\1.norm."),
    (r"^(\w*logit_scale)$", r"head.\1"),
]


def require_transformers_settings(settings: Mapping[str, Any], cfg: Config, source: object) -> None:
    """Other heads or activations would load without complaint, and give wrong numbers."""
    vision, text = (settings.get(key) or {} for key in ("vision_config", "text_config"))
    fixed = [(vision, "hidden_act", "gelu"), (text, "hidden_act", "quick_gelu"), (vision, "assign_eps", 1)]
    for tower, name, value in [*fixed, (vision, "layer_norm_eps", 1e-5), (text, "layer_norm_eps", 1e-5)]:
        require(tower.get(name, value) == value, f"{source}: its {name} is not {value}")
    shared = {"width": ("hidden_size", 384, 256), "heads": ("num_attention_heads", 6, 4)}
    needed = {key: vision.get(name, default) for key, (name, default, _) in shared.items()}
    needed |= {f"text_{key}": text.get(name, default) for key, (name, _, default) in shared.items()}
    wrong = " ".join(f"{key}={value}" for key, value in needed.items() if getattr(cfg, key) != value)
    require(not wrong, f"{source} is not for this config: it needs --opts {wrong}")


def load_model(cfg: Config, checkpoint: Mapping[str, Any], source: object) -> GroupViT:
    """From our checkpoint, the authors' or transformers'. The multi-label scale is added or dropped as needed."""
    state = common.find_weights(checkpoint, "model")
    if "config.json" in checkpoint and "visual_projection.0.weight" in state:
        require_transformers_settings(checkpoint["config.json"], cfg, source)
    if not common.is_ours(checkpoint):
        state = {common.rename(name, RENAMES): tensor for name, tensor in state.items() if "position_ids" not in name}
        state |= {name: state[name].squeeze(2) for name in state if name.startswith("head.") and state[name].ndim == 3}
        common.join_qkv(state, source)
    require("encoders.text.tokens" in state, f"{source}: holds no GroupViT")
    scale = state.pop("head.multi_label_logit_scale", torch.tensor(math.log(1 / 0.07)))
    model = GroupViT(cfg, len(state["encoders.text.tokens"]))
    state |= {"head.multi_label_logit_scale": scale} if cfg.multi_label else {}
    common.load_weights(model, state, source)
    return model


# ---------------------------------------------------------------------------------------------------------------------
# Loss


def contrastive_loss(images: Tensor, texts: Tensor, rows: slice) -> Tensor:
    """Images (N, D), times the logit scale, and K texts of each (N, K, D) -> the mean loss of the pairs in `rows`.

    For an image it averages the log-probabilities of its K texts, as the authors' code does; the paper sums inside.
    """

    def summed(own_images: Tensor, own_texts: Tensor) -> Tensor:
        to_texts = (own_images @ texts.flatten(0, 1).T).logsumexp(1)
        to_images = (own_texts @ images.T).logsumexp(2).mean(1)
        return ((to_texts + to_images) / 2 - (own_images[:, None] * own_texts).sum(2).mean(1)).sum()

    # Backward makes each piece's logits again, so memory does not grow with the square of the batch.
    pieces = zip(images[rows].split(256), texts[rows].split(256), strict=True)
    sums = [recompute(summed, *piece, use_reentrant=False, preserve_rng_state=False) for piece in pieces]
    return torch.stack(sums).sum() / max(len(images[rows]), 1)


def compute_losses(outputs: tuple[Tensor, Tensor, list[Tensor]], rows: slice, cfg: Config) -> dict[str, Tensor]:
    """`loss` and the parts that sum to it, from the head's outputs for all N pairs: means over the pairs in `rows`."""
    images, texts, scales = outputs
    losses = {"caption_loss": contrastive_loss(scales[0] * images, texts[:, :1], rows)}
    if cfg.multi_label:
        losses["multi_label_loss"] = contrastive_loss(scales[1] * images, texts[:, 1:].contiguous(), rows)
    return {"loss": torch.stack(list(losses.values())).sum(), **losses}


# ---------------------------------------------------------------------------------------------------------------------
# Metric

# The scores that are shown; the first of each group earns a best_*.pt.
HEADLINES = [["top1", "top5", "val_loss"], ["miou"], ["rank1", "rank5", "rank10", "map", "minp"]]


def class_logits(model: GroupViT, embeddings: Tensor, classes: Tensor) -> Tensor:
    """(..., D) and (C, D) -> (..., C)."""
    with common.full_precision(classes.device):
        return capped(model.head.logit_scale) * F.normalize(embeddings, dim=-1) @ classes.T


def score_classification(run: common.Run[Config], model: GroupViT, test: ClassSet) -> dict[str, float]:
    classes, results = model.embed_classes(test.classes, "class_templates"), []
    with run.scoring():
        for pixels, labels in run.test_batches(test):
            logits = class_logits(model, model.embed_images(normalise(pixels)), classes)
            # Ties go to the first class: ImageNet has two names twice.
            ranks = (logits.argsort(dim=1, descending=True, stable=True) == labels[:, None]).int().argmax(1)
            losses = F.cross_entropy(logits, labels, reduction="none")
            results.append(torch.stack([100.0 * (ranks < 1), 100.0 * (ranks < 5), losses], dim=1))
    means = common.gather_rows(results).double().mean(0).tolist()
    return dict(zip(("top1", "top5", "val_loss"), means, strict=True))


def rank_gallery(similarity: Tensor, query_ids: Tensor, gallery_ids: Tensor) -> Tensor:
    """For each query, in percent: Rank-1, 5 and 10, AP and INP. Ties keep the gallery's order; no hit scores 0."""
    order = similarity.argsort(dim=1, descending=True, stable=True)
    queries, ranks = (query_ids[:, None] == gallery_ids).gather(1, order).nonzero().T  # of the hits, from 0
    hits = queries.bincount(minlength=len(similarity))
    number = torch.arange(len(queries), device=queries.device) - (hits.cumsum(0) - hits)[queries] + 1  # in its query
    precision, first, last = number / (ranks + 1.0).double(), number == 1, number == hits[queries]
    parts = [*(first & (ranks < k) for k in (1, 5, 10)), precision / hits[queries], precision * last]
    return 100 * precision.new_zeros(len(similarity), 5).index_add_(0, queries, torch.stack(parts, dim=1))


def retrieval_scores(queries: Tensor, query_ids: Tensor, gallery: Tensor, gallery_ids: Tensor) -> dict[str, float]:
    """Ranks divide the queries, and take a few at a time."""
    at_once = math.ceil(2**22 / len(gallery))
    pieces = zip(common.own_batches(queries, at_once), common.own_batches(query_ids, at_once), strict=True)
    results = [rank_gallery(piece @ gallery.T, ids, gallery_ids) for piece, ids in pieces]
    means = common.gather_rows(results).mean(0).tolist()
    return dict(zip(("rank1", "rank5", "rank10", "map", "minp"), means, strict=True))


def score_retrieval(run: common.Run[Config], model: GroupViT, test: RetrievalSet) -> dict[str, float]:
    results = []
    with run.scoring():
        for pixels, identities, owners, texts in run.test_batches(test):
            embeddings = model.embed_texts(texts), model.embed_images(normalise(pixels))
            results.append([F.normalize(embeddings[0]), owners, F.normalize(embeddings[1]), identities])
    gathered = (common.gather_rows(result[part] for result in results).to(run.device) for part in range(4))
    return retrieval_scores(*gathered)


def resize_like_opencv(pixels: Tensor, height: int, width: int) -> Tensor:
    """(1, H, W, 3) uint8, bilinear without antialiasing, in OpenCV's fixed point. One grey level can move a group."""

    def weighted_neighbours(x: Tensor, axis: int, count: int) -> list[Tensor]:
        last, shape = x.shape[axis] - 1, (-1, *[1] * (3 - axis))
        places = ((torch.arange(count, device=x.device).double() + 0.5) * (x.shape[axis] / count) - 0.5).float()
        before, weight = places.floor().long(), (2048 * (places - places.floor())).round().int().view(shape)
        neighbours = (x.index_select(axis, index.clamp(0, last)) for index in (before, before + 1))
        return [values * share for values, share in zip(neighbours, (2048 - weight, weight), strict=True)]

    left, right = weighted_neighbours(pixels.int(), 2, width)
    above, below = weighted_neighbours((left + right) >> 4, 1, height)
    return ((above >> 16) + (below >> 16) + 2) >> 2


def scale_for_masks(pixels: Tensor, cfg: Config) -> Tensor:
    """(1, H, W, 3) uint8 -> normalised, at the size for segmentation."""
    sides = pixels.shape[1:3]
    factor = min(cfg.mask_size / min(sides), cfg.mask_size * 2048 / 448 / max(sides))
    return normalise(resize_like_opencv(pixels, *(max(int(side * factor + 0.5), cfg.patch) for side in sides)))


def group_maps(assignments: Sequence[Tensor], rows: int) -> list[Tensor]:
    """Each grouping's soft map of the patches, (B, G, rows, columns)."""
    with common.full_precision(assignments[0].device):
        maps = itertools.accumulate((logits.softmax(1) for logits in assignments), lambda below, own: own @ below)
        return [soft.unflatten(2, (rows, -1)) for soft in maps]


def enlarged_argmax(maps: Tensor, size: Sequence[int]) -> Tensor:
    """(B, any, h, w) -> (B, *size): which map is highest, once enlarged."""
    return F.interpolate(maps, tuple(size), mode="bilinear").max(1).indices


def pixel_scores(
    model: GroupViT, image: Tensor, classes: Tensor, threshold: float | None, window: int
) -> tuple[Tensor, Tensor]:
    """For one image (1, 3, H, W): the labels that score anywhere, and their scores (1, labels, H, W).

    With a `threshold`, label 0 is the background, and the `classes` (C, D) count from 1.
    """
    starts = ([*range(0, side - window, window // 2), max(side - window, 0)] for side in image.shape[2:])
    boxes = [(..., slice(top, top + window), slice(left, left + window)) for top, left in itertools.product(*starts)]
    windows = torch.cat([image[box] for box in boxes])
    features, assignments = model.encoders.image(windows)
    soft = group_maps(assignments, windows.shape[2] // model.encoders.image.patch)[-1]
    owners = enlarged_argmax(soft, windows.shape[2:])  # (windows, height, width): each pixel's group
    pooled, logits = (class_logits(model, model.head.image(x), classes) for x in (features.mean(1, True), features))
    nearest = pooled.topk(min(5, len(classes))).indices
    among_nearest = (logits + torch.full_like(pooled, -math.inf).scatter_(2, nearest, 0)).softmax(2)
    scores = common.require_finite(among_nearest * logits.softmax(2))  # (windows, G, C)
    if threshold is not None:
        best = scores.amax(2, keepdim=True)
        scores = torch.cat([best < best.amax(1, keepdim=True).clamp(max=threshold), scores], dim=2)
    labels = scores.flatten(0, 1).any(0).nonzero()[:, 0]
    total, count = image.new_zeros(1, len(labels), *image.shape[2:]), image.new_zeros(image.shape[2:])
    for box, table, owner in zip(boxes, scores[..., labels].mT.contiguous(), owners, strict=True):
        total[box] += table.gather(1, owner.view(1, -1).expand(len(table), -1)).unflatten(1, owner.shape)
        count[box] += 1
    return labels, total.div_(count)


def segment(model: GroupViT, pixels: Tensor, classes: Tensor, threshold: float | None) -> Tensor:
    """(1, H, W, 3) uint8 -> labels (H, W)."""
    image = scale_for_masks(pixels, model.cfg)
    labels, scores = pixel_scores(model, image, classes, threshold, model.cfg.window)
    return labels[enlarged_argmax(scores, pixels.shape[1:3])[0]]


def count_overlap(predicted: Tensor, truth: Tensor, classes: int) -> Tensor:
    """Intersection and union (2, C), over the pixels that are not IGNORED."""
    pairs = ((truth.long() - IGNORED) * classes + predicted).flatten()
    confusion = pairs.bincount(minlength=(classes + 1) * classes).view(-1, classes)[1:]
    return torch.stack([confusion.diagonal(), confusion.sum(0) + confusion.sum(1) - confusion.diagonal()])


def score_segmentation(run: common.Run[Config], model: GroupViT, test: MaskSet) -> dict[str, float]:
    classes, count = model.embed_mask_classes(test.classes), len(test.classes)
    counts, objects = torch.zeros(2, count, dtype=torch.int64, device=run.device), 0
    sheet: list[np.ndarray] = []
    with run.scoring():
        for pixels, truth in run.test_batches(test, size=1):
            predicted = segment(model, pixels, classes, test.threshold)
            counts += count_overlap(predicted, truth[0], count)
            objects += bool(truth.max() > 0)
            if common.is_main_process() and len(sheet) < 4:
                sheet.append(draw_masks(model, pixels, test.classes, [predicted, truth[0]], width=256))
    require(any(common.gather_objects(objects)), "segmentation: the masks hold only 0, and 255, which is ignored")
    if sheet:
        common.write_image(run.output / "evaluation.png", Image.fromarray(np.vstack(sheet)))
    intersection, union = common.gather_rows([counts[None]]).sum(0).double()
    ious = 100 * intersection / union  # NaN where a class is neither present nor predicted
    names = [f"iou_{name}" + f"_{n}" * (test.classes.count(name) > 1) for n, name in enumerate(test.classes)]
    return {"miou": ious.nanmean().item()} | dict(zip(names, ious.tolist(), strict=True))


@torch.no_grad()
def evaluate(run: common.Run[Config], model: GroupViT, tests: Sequence[Any]) -> dict[str, float]:
    scorers: Any = {ClassSet: score_classification, MaskSet: score_segmentation, RetrievalSet: score_retrieval}
    return {name: value for test in tests for name, value in scorers[type(test)](run, model.eval(), test).items()}


# ---------------------------------------------------------------------------------------------------------------------
# Pictures and prediction


def palette(count: int) -> np.ndarray:
    """Black, then colours that differ from their neighbours; the last row, for IGNORED, is white."""
    colours = [colorsys.hsv_to_rgb(0.618 * number % 1, 0.9 - 0.25 * (number % 3), 255) for number in range(count)]
    return np.array([(0, 0, 0), *colours, (255, 255, 255)], np.uint8)


def draw_masks(
    model: GroupViT, pixels: Tensor, classes: Sequence[str], masks: Sequence[Tensor], width: int
) -> np.ndarray:
    """Side by side: the photo, the groups of each stage when it is seen whole, and each mask with its names."""
    image, encoder = scale_for_masks(pixels, model.cfg), model.encoders.image
    size = min(max(round(width * pixels.shape[1] / pixels.shape[2]), 1), 4 * width), width
    photo = Image.fromarray(pixels[0].cpu().numpy()).resize(size[::-1])

    def overlay(labels: np.ndarray, colours: np.ndarray) -> Image.Image:
        return Image.blend(photo, Image.fromarray(colours[labels]), 0.6)

    panels = [photo]
    for soft in group_maps(encoder(image)[1], image.shape[2] // encoder.patch):
        panels.append(overlay(enlarged_argmax(soft, size)[0].cpu().numpy(), palette(soft.shape[1])[1:]))
    for mask in masks:
        labels = F.interpolate(mask[None, None].float(), size, mode="nearest-exact")[0, 0].long().cpu().numpy()
        panels.append(overlay(labels, palette(len(classes))[1 - has_background(classes) :]))
        for label in np.unique(labels[labels >= has_background(classes)]):
            points = np.argwhere(labels == label)
            y, x = points[np.square(points - points.mean(0)).sum(1).argmin()]  # a centroid may lie outside
            style: dict[str, Any] = {"anchor": "mm", "font_size": 10 + width // 64, "stroke_width": 2, "stroke_fill": 0}
            ImageDraw.Draw(panels[-1]).text((x, y), " ".join(classes[label].split()), "white", **style)
    return np.hstack(list(map(np.asarray, panels)))


def save_mask(path: Path, labels: np.ndarray, classes: Sequence[str]) -> None:
    """A pixel's value is the number of its class."""
    mask = Image.fromarray(labels.astype(np.uint8 if len(classes) <= 256 else np.uint16))
    if len(classes) <= 256:
        mask.putpalette(palette(len(classes))[1 - has_background(classes) :][: len(classes)].tobytes())
    common.write_image(path, mask)


@torch.no_grad()
def predict(run: common.Run[Config], args: argparse.Namespace) -> None:
    """Write predictions.json, and a mask and a picture for each image."""
    cfg, model, names = run.cfg, build_model(run).eval(), args.classes
    objects = names[has_background(names) :]
    require(objects and len(set(names)) == len(names), "--classes: expected different names, and not only background")
    classes, mask_classes = model.embed_classes(objects, "class_templates"), model.embed_mask_classes(names)
    results = []
    with run.scoring():
        for number, path in common.own_share(list(enumerate(args.predict))):
            image = checked_sample(common.read_image(path), [], None, path).image
            crop = torch.tensor(np.array(centre_crop(image, cfg.image_size))[None], device=run.device)
            pixels = torch.tensor(np.array(image)[None], device=run.device)
            shares = class_logits(model, model.embed_images(normalise(crop)), classes)[0].softmax(0).tolist()
            labels = segment(model, pixels, mask_classes, background_threshold(names, cfg))
            mask, picture = (run.picture_path(kind, number, path) for kind in ("mask", "groups"))
            save_mask(mask, labels.cpu().numpy(), names)
            common.write_image(picture, Image.fromarray(draw_masks(model, pixels, names, [labels], width=448)))
            named = dict(zip(objects, shares, strict=True))
            results.append({"file": str(path), "probabilities": named, "mask": str(mask), "picture": str(picture)})
            likeliest = ", ".join(f"{name} {named[name]:.1%}" for name in sorted(named, key=lambda n: -named[n])[:3])
            print0(f"{path}: {likeliest} -> {picture}")
    run.write_predictions(list(itertools.chain(*common.gather_objects(results))))


# ---------------------------------------------------------------------------------------------------------------------
# Training


def build_optimizer(model: GroupViT, cfg: Config) -> torch.optim.Optimizer:
    """AdamW. As for the authors, only vectors escape the decay: tables, group tokens and the two scales do not."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    require(trained, "freeze: it leaves nothing to train")
    groups = [
        {"params": [p for p in trained if p.ndim != 1], "weight_decay": cfg.weight_decay},
        {"params": [p for p in trained if p.ndim == 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, cfg.lr, fused=True)


def learning_rate(step: int, order: common.Order, cfg: Config) -> float:
    """The authors' rate trails the schedule by a step, and drops a little where the warm-up ends."""
    epoch, scale = max(step - 1, 0) / order.steps_per_epoch, order.batch_size / cfg.lr_batch_size
    if epoch < cfg.warmup_epochs:
        return scale * (cfg.warmup_lr + (cfg.lr - cfg.warmup_lr) * epoch / cfg.warmup_epochs)
    return scale * (cfg.min_lr + (cfg.lr - cfg.min_lr) * (1 + math.cos(math.pi * epoch / cfg.epochs)) / 2)


def train_step(
    updater: common.Updater,
    batch: Sequence[common.MicroBatch],
    lr: float,
    cfg: Config,
    log: common.MetricLogger,
    counts: Sequence[int],
) -> None:
    """One optimizer step, with the gradient of the whole batch, of which each rank has one of the `counts`.

    The loss is taken over all pairs' features. Only the last micro-batch keeps its graph; the others run again, with
    the noise that they had, to take their features' gradient. Read no tensor's value here: the host would wait.
    """
    noise, rank = random.getrandbits(63), common.get_rank()

    def encode(number: int, micro: common.MicroBatch) -> Tensor:
        common.seed_device(updater.device, noise, number)
        pixels, erased, texts = micro.tensors
        with common.autocast(updater.device, updater.dtype):
            return updater.forward(normalise(pixels, erased), texts)[: micro.size]

    features = []
    for number, micro in enumerate(updater.accumulate(batch, exchange=len(batch) == 1)):
        # Not under no_grad: PyTorch might choose other kernels there, and their rounding would change assignments.
        features.append(encode(number, micro))
        if number < len(batch) - 1:
            features[-1] = features[-1].detach().requires_grad_(features[-1].requires_grad)
    rows = slice(sum(counts[:rank]), sum(counts[: rank + 1]))
    losses = compute_losses(updater.head(common.all_gather(torch.cat(features), counts)), rows, cfg)
    updater.backward(losses["loss"], counts[rank] / sum(counts))
    for number, micro in enumerate(updater.accumulate(batch[:-1] if features[0].requires_grad else [])):
        encode(number, micro).backward(features[number].grad)
    log.update(n=counts[rank], **losses)
    log.update(lr=lr, grad_norm=updater.step(lr))


def train(run: common.Run[Config]) -> None:
    cfg, model = run.cfg, build_model(run)
    (dataset, stretch), tests = read_training_set(run, model.tokenizer), read_test_sets(run, model.tokenizer)
    ema = common.EMA(model, cfg.ema_decay) if cfg.ema else None
    optimizer = build_optimizer(model, cfg)
    updater = common.Updater(model.encoders, optimizer, run.dtype, cfg.max_grad_norm, cfg.compile, model.head)
    extra = {"tokenizer": model.tokenizer.definition, "templates": model.templates}
    progress = common.Progress(run, dataset, model, updater, ema, extra, stretch=stretch)
    for _ in progress.epochs():
        model.train()
        for batch in progress.steps():
            lr = learning_rate(progress.step, progress.order, cfg)
            train_step(updater, batch, lr, cfg, progress.log, progress.order.counts)
            if ema:
                ema.update()
        if tests and progress.evaluation_due():
            scores = {prefix: evaluate(run, scored, tests) for prefix, scored in progress.scored.items()}
            progress.record(scores, highest=HEADLINES)


def score(run: common.Run[Config]) -> None:
    model = build_model(run)
    tests = read_test_sets(run, model.tokenizer)
    require(tests, f"data: no test set found in {run.cfg.data!r}; give classification, segmentation or retrieval")
    run.describe()
    scores = evaluate(run, model, tests)
    for names in (names for names in HEADLINES if names[0] in scores):
        print0("  ".join(f"{name}: {scores[name]:.2f}" for name in names))
    run.write_metrics(scores)
    print0(f"wrote metrics.json in {run.output}")


def build_model(run: common.Run[Config]) -> GroupViT:
    """On the device: this launch's weights, or new ones."""
    cfg, checkpoint = run.cfg, run.chosen_checkpoint()
    require(run.training or run.weights, "there are no weights to use: give --weights FILE")
    model = load_model(cfg, checkpoint, run.weights) if run.weights else None
    run.require_as_trained("heads", "text_heads")
    tokenizer = common.load_tokenizer(cfg.tokenizer, checkpoint, run.weights)
    model = model or GroupViT(cfg, tokenizer.size)
    require(tokenizer.size == len(model.encoders.text.tokens), f"tokenizer: its {tokenizer.size} tokens do not fit")
    model.tokenizer, model.templates = tokenizer, read_templates(cfg, checkpoint)
    return model.to(run.device)


def load(weights: str | Path, config: str | Path = "", *opts: str) -> GroupViT:
    """A trained model for a notebook, on the CPU. The authors' weights need their `config`."""
    return build_model(common.Run.for_loading(Config, weights, config, opts)).eval()


def main(argv: Sequence[str] | None = None) -> None:
    parser = common.argument_parser(Config, __doc__)
    parser.add_argument("--classes", nargs="+", metavar="NAME", help="for --predict; start with background to allow it")
    args = parser.parse_args(argv)
    require(bool(args.predict) == bool(args.classes), "--predict FILE ... and --classes NAME ... go together")
    keys = [opt.partition("=")[0] for opt in args.opts if opt.lower().endswith(".tar")]
    require(len(keys) == len(set(keys)), "--opts: the shell has expanded a range of shards; put it in quotes")
    with common.Run(Config, args) as run:
        if args.eval:
            score(run)
        elif args.predict:
            predict(run, args)
        else:
            train(run)


if __name__ == "__main__":
    with common.exit_on_user_error():
        main()
