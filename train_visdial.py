"""Visual Dialog: rank 100 answers to a question about an image, given the dialog so far. Manual: docs/visdial.md.

Qi, Niu, Huang and Zhang, "Two Causal Principles for Improving Visual Dialog", CVPR 2020, with code at
github.com/simpleshinobu/visdial-principles. The task and the starter's models are by Das et al. (CVPR 2017).

  torchrun --nproc-per-node=2 train_visdial.py --config visdial --opts data=/datasets/visdial
  python train_visdial.py --config visdial_dense --weights runs/visdial/best_mrr.pt --opts data=...
  python train_visdial.py --predict /datasets/visdial/visdial_1.0_test.json --weights runs/visdial_dense/last.pt

Shapes: B dialogs of up to T rounds, of which R are asked at once; K entries of history; O options; L tokens; N nodes
of a prefix tree; P regions of D features; E is the size of a word's embedding, and H that of an LSTM's state.
"""

import argparse
import hashlib
import inspect
import itertools
import json
import math
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import default_collate

import common
from common import Amount, BelowOne, Count, print0, require


@dataclass
class Config(common.RunConfig):
    # The paper's first stage. RunConfig holds the keys for hardware, logging and saving.
    batch_size: Count = 128  # dialogs per optimizer step, over all processes
    micro_batch_size: Count = 128  # the most dialogs one process holds at once; more of them share more prefixes
    epochs: Count = 15  # passes over the training set
    lr: Amount = 4e-3  # Adamax's peak learning rate
    warmup_epochs: Amount = 1  # of linear warm-up
    warmup_factor: Amount = 0.2  # share of lr at which it starts
    milestones: list[float] = field(default_factory=lambda: [5.0, 7.0, 9.0])  # epochs at which the rate falls
    gamma: Amount = 0.4  # by this factor
    step_per: Literal["auto", "round", "dialog"] = "auto"  # 10 steps a batch, or 1; auto: dialog for lf and rva
    loss: Literal["ce", "r0", "r1", "r2", "r3", "r4"] = "ce"  # r0 to r4 are stage 2, on the dense annotations
    ce_weight: Amount = 1  # of the true answer's cross-entropy within r0 to r4; it protects MRR
    ema_decay: BelowOne = 0.999  # with ema=true, which no published recipe has

    # The model
    encoder: Literal["lf", "lf_enhanced", "hciae", "coatt", "rva"] = "lf_enhanced"  # lf_enhanced is the paper's LF
    p1: bool | Literal["auto"] = "auto"  # principle 1: no direct way from history to answer; auto: on, but lf has none
    decoder: Literal["disc", "gen"] = "disc"  # score an option by its state, or by its likelihood
    embedding_size: Count = 300  # of a word
    hidden_size: Count = 512  # of the LSTMs and the attention
    layers: Count = 2  # of each LSTM
    feature_size: Count = 2048  # of a region
    dropout: BelowOne = 0.4  # between an LSTM's layers; also the only rate of lf and gen
    dropout_fc: BelowOne = 0.25  # everywhere else
    glove: str = "auto"  # first embedding: GloVe's text file, glove.npy, or none; auto: what `data` holds, else none

    # The data
    train_split: Literal["train", "val", "trainval"] = "train"  # the dialogs to train on; val is the one scored
    features: str = "features_faster_rcnn_x101_{split}.h5"  # their files, in `data`
    in_memory: bool = False  # read all features at the start; train's take 36 GB in each training process
    overfit: bool = False  # use only the first 5 dialogs of each split, and score the trained ones too
    min_count: Count = 5  # rarer words are <UNK>
    max_length: int = 20  # questions and answers keep one token fewer than this, captions one fewer than twice this
    cache_folder: str = "~/.cache/train_visdial"  # keeps each file of dialogs as arrays

    def __post_init__(self) -> None:
        require(2 <= self.max_length <= 200, f"max_length: expected 2 to 200, got {self.max_length}")
        self.p1 = self.encoder != "lf" if self.p1 == "auto" else self.p1
        require(not (self.p1 and self.encoder == "lf"), "p1: lf has no such version; lf_enhanced is the paper's LF")
        require(not (self.dense and self.decoder == "gen"), f"loss: {self.loss} needs decoder=disc")

    def free_keys(self) -> set[str]:
        return super().free_keys() | {"glove", "in_memory", "cache_folder"}

    @property
    def dense(self) -> bool:
        return self.loss != "ce"


# ---------------------------------------------------------------------------------------------------------------------
# Data: text

PAD, START, END, UNKNOWN = range(4)
SPECIAL_WORDS = ["<PAD>", "<S>", "</S>", "<UNK>"]
MAX_ROUNDS = 50  # every dialog of a file is stored as long as its longest
OVERFIT_DIALOGS = 5


def tokenise(texts: Sequence[str]) -> Iterator[list[str]]:
    """The tokens that nltk 3.4 gives, on which the authors' checkpoints depend. Later versions give others."""
    lines = "".join(" ".join(text.split()) + " \n" for text in texts)  # one pass for each rule over all texts
    for pattern, spaced in (
        (r"[«“‘„]|`+", r" \g<0> "),
        (r"""^"|(?<=[ (\[{<])(?:"|'')""", " `` "),
        (r"'(?![mtsd])(?=\w\b)", "' "),  # 'a', but not 'm
        (r"""\.(?<=[^.\n]\.)(?=[\])}>"'»”’ ]*$)""", " . "),
        (r"[?!;@#$%&()\[\]{}<>»”’]|\.\.\.|--|[,:](?!\d)", r" \g<0> "),
        (r"\"|''", " '' "),
        (r"'(?<=[^'\s]')(?= )", " '"),
        (r"'(?<=[^'\s]')[smd](?= )", r" \g<0>"),
        (r"(?<=[^'\s])(?:'ll|'re|'ve|n't)(?= )", r" \g<0>"),
        (r"(?<!\S)'t(?=(?:is|was)\b)", r"\g<0> "),
        (r"\b(?=(?:cannot|gimme|gonna|gotta|lemme)\b|wanna )(...)(\w+)", r" \1 \2 "),
    ):
        lines = re.sub(pattern, spaced, lines, flags=re.MULTILINE | re.IGNORECASE)
    return map(str.split, lines.split("\n")[:-1])


def dialog_rows(dialog: Mapping[str, Any], questions: int, answers: int) -> np.ndarray:
    """For each round: its question, answer, gt_index and options, with -1 for what it lacks."""
    rounds = dialog["dialog"]
    if not (isinstance(dialog["image_id"], int) and isinstance(dialog["caption"], str)):
        raise ValueError("expected a whole number as image_id and a text as caption")
    if not 1 <= len(rounds) <= MAX_ROUNDS:
        raise ValueError(f"has {len(rounds)} rounds; expected 1 to {MAX_ROUNDS}")
    counts = {len(entry["answer_options"]) for entry in rounds if entry.get("answer_options")}
    if len(counts) != 1:
        raise ValueError("expected answer_options in at least one round, and equally many in all that have them")
    blank = [-1] * counts.pop()
    rows = np.array(
        [
            [entry["question"], entry.get("answer", -1), entry.get("gt_index", -1)]
            + (entry.get("answer_options") or blank)
            for entry in rounds
        ]
    )
    if rows.dtype.kind != "i" or rows.ndim != 2:
        raise ValueError("expected whole numbers: indices into the questions, the answers and the options")
    lowest, highest = rows[:, 3:].min(1), rows[:, 3:].max(1)
    for key, wrong in {
        "question": (rows[:, 0] < 0) | (rows[:, 0] >= questions),
        "answer": (rows[:, 1] < np.minimum(0, len(rows) - 2 - np.arange(len(rows)))) | (rows[:, 1] >= answers),
        "gt_index": (rows[:, 2] < -1) | (rows[:, 2] >= len(blank)),
        "answer_options": (lowest < np.minimum(0, highest)) | (lowest < -1) | (highest >= answers),
    }.items():
        if wrong.any():
            raise ValueError(f"round {wrong.argmax() + 1}: {key} is missing or out of range")
    return rows.astype(np.int32)


def parse_dialogs(path: Path, limit: int | None = None, images: Collection[int] | None = None) -> dict[str, Any]:
    """A file in the official format as tensors; or only its first `limit` dialogs, of those about these `images`.

    Dialogs are decoded one by one: as Python objects, train's 123 million options would take 5 GB.
    """
    text, decode, separator = common.read_text(path), json.JSONDecoder().raw_decode, re.compile(r"\s*([\[,\]])\s*")

    def value_of(key: str) -> int:
        found = re.search(rf'"{key}"\s*:\s*', text)
        if not found:
            raise common.UserError(f"{path}: not a whole file of VisDial dialogs: it has no {key!r}")
        return found.end()

    def dialogs() -> Iterator[Any]:
        position = value_of("dialogs")
        while (mark := separator.match(text, position)) and "]" not in (mark[1], text[mark.end() : mark.end() + 1]):
            dialog, position = decode(text, mark.end())
            yield dialog
        if not mark:
            raise json.JSONDecodeError("expected a list of dialogs", text, position)

    ids, captions, tables = [], [], []
    with common.blame(f"{path}: not valid JSON", ValueError, RecursionError):
        split, questions, answers = (decode(text, value_of(key))[0] for key in ("split", "questions", "answers"))
        are_texts = all(isinstance(own, list) and all(isinstance(s, str) for s in own) for own in (questions, answers))
        require(are_texts, f"{path}: expected questions and answers to be lists of texts")
        for number, dialog in enumerate(common.progress_bar(dialogs(), desc=f"reading {path.name}"), 1):
            source = f"{path}: dialog {number}"
            with common.blame(source, Exception), common.blame("lacks a key", KeyError):
                rows = dialog_rows(dialog, len(questions), len(answers))
            if images is None or dialog["image_id"] in images:
                ids.append(dialog["image_id"])
                captions.append(dialog["caption"])
                tables.append(rows)
                require(rows.shape[1] == tables[0].shape[1], f"{source}: has another number of options than the first")
            if len(tables) == limit:
                break
    require(tables, f"{path}: holds no dialogs{' with dense annotations' if images else ''}")
    text = ""  # train's is a gigabyte
    rounds = np.full((len(tables), max(map(len, tables)), tables[0].shape[1]), -1, np.int32)
    for padded, rows in zip(rounds, tables, strict=True):
        padded[: len(rows)] = rows
        padded[: len(rows), 0] += len(answers)
    # One table of texts. It ends in an empty one, which is what the index -1 finds.
    texts = [*answers, *(f"{question.rstrip().removesuffix('?')}?" for question in questions), *captions, ""]
    if limit:
        used = {*np.delete(rounds, 2, axis=2).flat, *range(len(answers) + len(questions), len(texts))}
        texts = [own if number in used else "" for number, own in enumerate(texts)]
    longest = max(texts, key=len)
    common.require_short(longest, f"{path}: {longest[:30]!r}...")
    words: dict[str, int] = {}
    tokens = [[words.setdefault(word, len(words)) for word in own] for own in tokenise(texts)]
    with common.blame(f"{path}: image_id", ValueError, RuntimeError):
        return {
            "split": str(split),
            "image_ids": torch.tensor(ids),
            "rounds": torch.from_numpy(rounds),
            "words": json.dumps(list(words)),
            "texts": torch.frombuffer(bytearray(json.dumps(texts).encode()), dtype=torch.uint8),
            "tokens": torch.tensor(list(itertools.chain(*tokens)), dtype=torch.int32),
            "lengths": torch.tensor(list(map(len, tokens))),
        }


def read_dialogs(path: Path, cfg: Config) -> dict[str, Any]:
    """Parsed once for each content and each version of the code above. All processes map the same cache file."""
    code = (inspect.getsource(tokenise) + inspect.getsource(dialog_rows) + inspect.getsource(parse_dialogs)).encode()
    with common.blame(path, OSError), path.open("rb") as file:
        digest = hashlib.file_digest(file, lambda: hashlib.sha256(code)).hexdigest()
    cache = Path(cfg.cache_folder).expanduser() / f"{digest[:32]}.pt"
    for is_own_turn in (common.is_main_process(), True):  # the others find rank 0's, if they share the folder
        if is_own_turn and not os.path.exists(cache):
            with common.blame(f"cache_folder: {cache.parent}", OSError):
                cache.parent.mkdir(parents=True, exist_ok=True)
            parsed = parse_dialogs(path)
            with common.atomic_write(cache, shared=True) as target:
                torch.save(parsed, target)
        common.gather_objects(None)
    with common.blame(f"{cache} is damaged; delete it", Exception):
        return torch.load(cache, mmap=True, weights_only=True)


def read_dense(path: Path) -> dict[int, tuple[int, np.ndarray]]:
    """By image: the annotated round, counted from 0, and the relevance of each of its options."""
    entries, dense = common.read_json(path), {}
    require(entries and isinstance(entries, list), f"{path}: expected a list of dense annotations")
    for number, entry in enumerate(entries, 1):
        source = f"{path}: entry {number}"
        with common.blame(f"{source}: lacks a key", KeyError), common.blame(source, TypeError, ValueError):
            relevance = np.array(entry["relevance" if "relevance" in entry else "gt_relevance"], np.float32)
            image, round_id = entry["image_id"], entry["round_id"]
            require(image not in dense, f"{source}: image {image} is annotated twice")
        require(isinstance(round_id, int) and round_id > 0, f"{source}: expected a round_id from 1, got {round_id!r}")
        require(((relevance >= 0) & (relevance <= 1)).all(), f"{source}: expected relevances from 0 to 1")
        dense[image] = round_id - 1, relevance
    return dense


def read_word_counts(path: Path) -> dict[str, int]:
    counts = common.read_json(path)
    require(isinstance(counts, dict), f"{path}: expected an object of words and their counts")
    for word, count in counts.items():
        require(isinstance(count, int | float) and math.isfinite(count), f"{path}: {word!r} has the count {count!r}")
    return counts


def make_vocabulary(counts: Mapping[str, int], min_count: int) -> list[str]:
    """Ties stay in the order of the file, which the authors' checkpoints depend on."""
    frequent = [word for word, count in counts.items() if count >= min_count]
    return SPECIAL_WORDS + sorted(frequent, key=lambda word: -counts[word])


def read_glove(path: Path, vocabulary: Sequence[str], size: int) -> Tensor:
    """(V, E). Of a text file, the special words get zeros, and <UNK> and the words that it lacks get its `unk`."""
    if path.suffix.lower() == ".npy":
        with common.blame(path, OSError, ValueError, EOFError):
            table = np.load(path, allow_pickle=False).astype(np.float32)
        require(table.shape == (len(vocabulary), size), f"{path}: is {table.shape}, not {(len(vocabulary), size)}")
    else:
        wanted, found = {*vocabulary, "unk"}, {}
        with common.blame(path, OSError), path.open(encoding="utf-8-sig", errors="surrogateescape") as lines:
            for number, line in enumerate(lines, 1):
                require(line.isascii() or not re.search("[\udc80-\udcff]", line), f"{path}:{number}: not UTF-8 text")
                word, *numbers = line.split(maxsplit=1) or [""]
                if word in wanted and word not in found and (number > 1 or len(line.split()) > size or word.isalpha()):
                    with common.blame(f"{path}:{number}", ValueError):
                        found[word] = np.array("".join(numbers).split(), np.float32)
                    count = len(found[word])
                    require(count == size, f"{path}:{number}: has {count} numbers, but embedding_size is {size}")
        require(found, f"{path}: has none of the words; expected lines of a word and its numbers, with spaces between")
        unknown: Any = found.get("unk", np.mean(list(found.values()), axis=0))
        table = np.stack([found.get(word, unknown) for word in vocabulary])
        table[:UNKNOWN] = 0
        print0(f"{path}: has {sum(word in found for word in vocabulary)} of the {len(vocabulary)} words")
    require(np.isfinite(table).all(), f"{path}: holds numbers that are not finite")
    return torch.from_numpy(table)


# ---------------------------------------------------------------------------------------------------------------------
# Data: splits

WORD_COUNTS = "visdial_1.0_word_counts_train.json"
DENSE_FILES = "visdial_1.0_{split}_dense_annotations.json", "visdial_1.0_{split}_dense_sample.json"


def look_for(folders: Sequence[Path], *names: str) -> Path | None:
    return next(filter(os.path.isfile, (common.in_either_case(at / name) for at in folders for name in names)), None)


class Features:
    """The regions of some images, from an HDF5 file that each process opens once, or from memory."""

    def __init__(self, path: Path, image_ids: np.ndarray, cfg: Config) -> None:
        self.path, self.image_ids, self.process = path, image_ids, 0
        self.table: Any = None
        with common.blame(path, OSError, TypeError, ValueError, AttributeError, MemoryError), self.open() as file:
            column = next((name for name in ("image_id", "image_ids") if name in file), None)
            require(column and "features" in file, f"{path}: expected the datasets image_id and features")
            stored, shape = file[column][:].astype(np.int64).reshape(-1), file["features"].shape
            fits = len(shape) in (2, 3) and shape[0] == len(stored) and shape[-1] == cfg.feature_size and all(shape)
            require(fits, f"{path}: features is {shape}, for {len(stored)} ids and feature_size={cfg.feature_size}")
            absent = np.setdiff1d(image_ids, stored)
            require(not len(absent), f"{path}: lacks {len(absent)} of the dialogs' images, such as {absent[:3]}")
            known, first_rows = np.unique(stored, return_index=True)
            self.rows, self.shape = first_rows[np.searchsorted(known, image_ids)], (math.prod(shape[1:-1]), shape[-1])
            self.in_memory = cfg.in_memory
            if self.in_memory:  # forked workers share it
                wanted, self.rows = np.unique(self.rows, return_inverse=True)
                self.table = np.empty((len(wanted), *shape[1:]), file["features"].dtype)
                for start in common.progress_bar(range(0, len(wanted), 256), desc=f"reading {path.name}"):
                    self.table[start : start + 256] = file["features"][wanted[start : start + 256]]

    def open(self) -> Any:
        # Without locks: many network file systems have none, and nothing writes here.
        return common.import_optional("h5py", "reading features").File(self.path, locking=False)

    def __getitem__(self, index: int) -> Tensor:  # (P, D)
        source = f"{self.path}: image {self.image_ids[index]}"
        with common.blame(source, OSError):
            if not self.in_memory and self.process != os.getpid():
                self.table, self.process = self.open()["features"], os.getpid()
            regions = torch.from_numpy(np.asarray(self.table[self.rows[index]], np.float32)).view(self.shape)
        # The authors normalise each channel over the regions, not each region; their checkpoints need that.
        norms = regions.square().sum(0 if len(regions) > 1 else 1).sqrt()
        require(norms.isfinite().all(), f"{source}: its features are not finite")
        return regions / norms.clamp(min=1e-12)


class Split:
    """A file of dialogs, with its features and dense annotations. Texts are indices into one table; -1 is empty."""

    def __init__(self, path: Path, cfg: Config, name: str = "", annotated_only: bool = False) -> None:
        """Without a `name`, this is a user's file to predict, whose features may lie beside it."""
        dense_path = look_for([path.parent], *(file.format(split=name) for file in DENSE_FILES)) if name else None
        wanted = " or ".join(DENSE_FILES).format(split=name)
        require(dense_path or not annotated_only, f"data: stage 2 needs {wanted}")
        dense = read_dense(dense_path) if dense_path and (annotated_only or name == "val") else {}
        if cfg.overfit and name:
            print0(f"overfit: only the first {OVERFIT_DIALOGS} dialogs of {path} are used")
            parsed = parse_dialogs(path, OVERFIT_DIALOGS, dense if annotated_only else None)
        else:
            parsed = read_dialogs(path, cfg)
        self.path, self.words, self.raw_texts = path, json.loads(parsed["words"]), parsed["texts"].numpy()
        self.tokens, self.lengths = parsed["tokens"].numpy(), parsed["lengths"].numpy()
        self.starts = np.cumsum(self.lengths) - self.lengths
        self.image_ids, rounds = parsed["image_ids"].numpy(), parsed["rounds"].numpy()
        self.captions = np.arange(-len(rounds) - 1, -1)
        if annotated_only:
            chosen = np.isin(self.image_ids, list(dense))
            require(chosen.any(), f"{dense_path}: annotates none of the dialogs in {path}")
            self.image_ids, self.captions, rounds = self.image_ids[chosen], self.captions[chosen], rounds[chosen]
        self.questions, self.answers, self.truth = np.moveaxis(rounds[:, :, :3], 2, 0)  # (dialogs, T)
        self.options = rounds[:, :, 3:]  # (dialogs, T, O)
        self.is_asked = self.options[:, :, 0] >= 0
        if name:
            self.require_all(self.is_asked & (self.truth >= 0), "answer_options and gt_index")
            marked = np.take_along_axis(self.options, self.truth[:, :, None], axis=2)[:, :, 0]
            if strays := np.count_nonzero((marked != self.answers) & (self.answers >= 0)):
                print0(f"{path}: in {strays} rounds the option at gt_index, which is the label, is not the answer")
        self.dense = self.match(dense, dense_path, report=not cfg.overfit)
        file = cfg.features.replace("{split}", name or parsed["split"].rstrip("0123456789"))
        features = look_for([path.parent, cfg.data_path], os.path.expanduser(file))
        if not features:
            raise common.UserError(f"features: {file} is neither beside {path} nor in `data`")
        self.features = Features(features, self.image_ids, cfg)

    def __len__(self) -> int:
        return len(self.image_ids)

    def require_all(self, present: np.ndarray, what: str) -> None:
        dialog, number = np.unravel_index(present.argmin(), present.shape)
        problem = f"round {number + 1} of {present.shape[1]} needs {what}; a file without them suits only --predict"
        require(present.all(), f"{self.path}: image {self.image_ids[dialog]}: {problem}")

    def match(
        self, dense: Mapping[int, tuple[int, np.ndarray]], source: Path | None, report: bool
    ) -> dict[int, tuple[int, np.ndarray]]:
        """The annotations by the dialog's index."""
        matched = {index: dense[image] for index, image in enumerate(self.image_ids.tolist()) if image in dense}
        for index, (number, relevance) in matched.items():
            fits = number < self.options.shape[1] and relevance.shape == self.options.shape[2:]
            require(fits, f"{source}: image {self.image_ids[index]}: its round or its options are not the dialog's")
        images = self.image_ids[list(matched)]
        require(len(set(images)) == len(images), f"{source}: is ambiguous, as several dialogs are about one image")
        if dense and report and not len(matched) == len(dense) == len(self):
            print0(f"{source}: {len(matched)} of its {len(dense)} entries belong to the {len(self)} dialogs")
        return matched

    def word_counts(self) -> dict[str, int]:
        """A text counts each time that it is said in a dialog, and once if it never is."""
        said = np.concatenate([self.questions[self.questions >= 0], self.answers[self.answers >= 0]])
        weights = np.repeat(np.bincount(said, minlength=len(self.lengths)).clip(min=1), self.lengths)
        return dict(zip(self.words, np.bincount(self.tokens, weights).astype(int).tolist(), strict=True))


def read_split(cfg: Config, name: str, annotated_only: bool = False) -> Split:
    path = common.in_either_case(cfg.require_data() / f"visdial_1.0_{name}.json")
    require(os.path.isfile(path), f"data: {cfg.data} holds no {path.name}")
    return Split(path, cfg, name, annotated_only)


def read_val(cfg: Config) -> Split:
    val = read_split(cfg, "val")
    blank = sum(not relevance.any() for _, relevance in val.dense.values())
    if not val.dense or blank:
        reason = f"leaves out {blank} rounds with no relevant option" if blank else "needs val's dense annotations"
        print0(f"NDCG {reason}")
    return val


# ---------------------------------------------------------------------------------------------------------------------
# Data: batches


class Tree(NamedTuple):
    """Texts as a prefix tree: the plan by which an LSTM runs each distinct prefix once, a whole depth at a time.

    States are numbered with the roots first, then the nodes, depth by depth.
    """

    levels: list[int]  # nodes at each depth
    roots: int
    words: Tensor  # the distinct tokens
    node_words: Tensor  # (N,) each node's place among them
    parents: Tensor  # (N,) the state that each node continues
    mirror: Tensor  # (N,) the node as far from its text's end as this one is from the start; only if none is shared
    ends: Tensor  # (...) each text's last state
    paths: Tensor  # (..., L) each token's state; padding has a root
    tokens: Tensor  # (..., L)


def round_up(count: int, bits: int) -> int:
    """To a multiple of 8 with so many leading bits. Each new shape makes oneDNN keep a kernel, and so pins the heap."""
    step = 1 << max(count.bit_length() - bits, 3)
    return math.ceil(count / step) * step


def build_tree(tokens: np.ndarray, roots: np.ndarray | int = 0, both_ways: bool = False) -> Tree:
    """Of padded texts (..., L). Texts with the same root share prefixes, unless they are to be read `both_ways`."""
    *shape, length = tokens.shape
    texts = tokens.reshape(-1, length).astype(np.int64)
    states = np.arange(len(texts)) if both_ways else np.broadcast_to(roots, shape).flatten().astype(np.int64)
    root_count = count = int(states.max(initial=0)) + 1
    paths, alive, keys = np.zeros_like(texts), np.arange(len(texts)), [np.zeros(0, np.int64)]
    for depth in range(length):
        alive = alive[texts[alive, depth] != PAD]
        if not len(alive):
            break
        nodes, which = np.unique(states[alive] << 32 | texts[alive, depth], return_inverse=True)
        states[alive] = paths[alive, depth] = count + which
        keys.append(np.pad(nodes, (0, round_up(len(nodes), 4) - len(nodes))))  # spare nodes put <PAD> after a root
        count += len(keys[-1])
    keys[-1] = np.pad(keys[-1], (0, round_up(count - root_count, 5) - (count - root_count)))
    parents, node_tokens = np.divmod(np.concatenate(keys), 2**32)
    words, node_words = np.unique(node_tokens, return_inverse=True)
    words, levels = np.pad(words, (0, round_up(len(words), 2) - len(words))), [len(own) for own in keys[1:]]
    mirror = np.arange(len(parents) if both_ways else 0)
    if both_ways:
        text, place = texts.nonzero()
        opposite = np.count_nonzero(texts, axis=1)[text] - 1 - place
        mirror[paths[text, place] - root_count] = paths[text, opposite] - root_count
    kept = length if both_ways else min(round_up(max(len(levels), 1), 2), length)  # RvA's BatchNorm counts the padding
    paths, texts = (array[:, :kept].reshape(*shape, kept) for array in (paths, texts))
    arrays = words, node_words, parents, mirror, states.reshape(shape), paths, texts
    return Tree._make([levels, root_count, *map(torch.from_numpy, arrays)])


class Turn(NamedTuple):
    """What one pass of the model needs, besides the regions."""

    asked: Tensor  # (B, R) the rounds, from 0
    questions: Tree  # (B, R); for rva all rounds so far, (B, K)
    caption: Tree  # (B, 1)
    history: Tree  # (B, K); for lf, joined up to each round, (B, R)
    answers: Tree  # what the decoder reads; empty if the answers have been encoded beforehand
    options: Tensor  # disc: (B, R, O) rows of the answers' states. gen: (B, R, O, L) the tokens to predict
    truth: Tensor  # (B, R) the true answer among the options
    relevance: Tensor  # (B, O) in stage 2
    terms: int  # of which the loss is the mean: rounds, or gen's tokens


def join(*texts: np.ndarray) -> np.ndarray:
    """Padded texts, one after the other, with all the padding at the end."""
    tokens = np.concatenate(texts, axis=-1)
    return np.take_along_axis(tokens, np.argsort(tokens == PAD, axis=-1, kind="stable"), axis=-1)


class Dialogs:
    """Splits in the words of a vocabulary. A batch is its regions (B, P, D), then a Turn for each of its steps."""

    def __init__(self, splits: Sequence[Split], vocabulary: Sequence[str], cfg: Config, training: bool) -> None:
        self.splits, self.cfg, self.training = splits, cfg, training
        shapes = {(split.options.shape[1:], split.features.shape) for split in splits}
        require(len(shapes) == 1, "train_split: the splits differ in their numbers of rounds, options or regions")
        ids = {word: number for number, word in enumerate(vocabulary)}
        self.word_ids = [np.array([ids.get(word, UNKNOWN) for word in split.words], np.int32) for split in splits]
        self.rounds = max(int(split.is_asked.sum(1).max()) for split in splits)
        by_round = cfg.step_per == "round" or (cfg.step_per == "auto" and cfg.encoder not in ("lf", "rva"))
        self.steps_per_batch = self.rounds if training and by_round and not cfg.dense else 1
        for split in splits if training and cfg.decoder == "gen" else ():
            split.require_all(split.answers >= 0, "its answer")

    def __len__(self) -> int:
        return sum(map(len, self.splits))

    def tokens(self, texts: np.ndarray, part: int = 0, length: int = 0) -> np.ndarray:
        """(..., L) of texts in that split. Like the authors', a text leaves at least the last place empty."""
        split, places = self.splits[part], np.arange(length or self.cfg.max_length)
        is_real = places < np.minimum(split.lengths[texts], len(places) - 1)[..., None]
        tokens = np.zeros(is_real.shape, np.int32)
        tokens[is_real] = self.word_ids[part][split.tokens[(split.starts[texts][..., None] + places)[is_real]]]
        return tokens

    def wrap(self, answers: np.ndarray) -> np.ndarray:
        """<S> answer </S>, cut to L."""
        marks = np.ones_like(answers[..., :1])
        return join(START * marks, answers, END * marks)[..., : self.cfg.max_length]

    def asked_rounds(self, split: Split, index: int) -> np.ndarray:
        """(R,) A dialog with fewer than others is filled up with rounds that have no options."""
        if self.training and self.cfg.dense:
            return np.array([split.dense[index][0]])
        return np.argsort(~split.is_asked[index], kind="stable")[: self.rounds]

    def __getitem__(self, index: int) -> tuple[Tensor, dict[str, np.ndarray]]:
        cfg, part = self.cfg, 0
        while index >= len(self.splits[part]):
            index, part = index - len(self.splits[part]), part + 1
        split = self.splits[part]
        regions, asked = split.features[index], self.asked_rounds(split, index)
        if self.training:  # the starter's extractor leaves zeros where it fails
            require(regions.any(), f"{split.features.path}: image {split.image_ids[index]}: its features are all zero")
        options = split.options[index, asked]
        if cfg.decoder == "gen":
            options = self.wrap(self.tokens(split.answers[index, asked, None] if self.training else options, part))
        elif self.training:
            options = self.tokens(options, part)
        return regions, {
            "asked": asked,
            "questions": self.tokens(split.questions[index], part),
            "answers": self.tokens(split.answers[index], part),
            "caption": self.tokens(split.captions[index, None], part, 2 * cfg.max_length),
            "options": options,
            "truth": split.truth[index, asked],
            "relevance": split.dense[index][1] if self.training and cfg.dense else np.zeros(0, np.float32),
        }

    def collate(self, samples: Sequence[tuple[Tensor, dict[str, np.ndarray]]]) -> list[Any]:
        batch = {key: np.stack([texts[key] for _, texts in samples]) for key in samples[0][1]}
        questions, answers = batch["questions"][:, :-1], batch["answers"][:, :-1]
        answers = self.wrap(answers) if self.cfg.decoder == "gen" else answers
        pairs = join(questions, answers[..., :-1], END * (questions[..., :1] != PAD))
        batch["history"] = np.concatenate([batch["caption"], pairs], axis=1)  # (B, T, 2L)
        steps = np.array_split(np.arange(batch["asked"].shape[1]), self.steps_per_batch)
        return [default_collate([regions for regions, _ in samples]), *(self.plan(batch, step) for step in steps)]

    def plan(self, batch: Mapping[str, np.ndarray], columns: np.ndarray) -> Turn:
        encoder = self.cfg.encoder
        asked, options, truth = (batch[key][:, columns] for key in ("asked", "options", "truth"))
        questions, history = (batch[key][:, : asked.max() + 1] for key in ("questions", "history"))
        visible = np.arange(history.shape[1])[:, None] <= asked[:, :, None, None]  # (B, R, K, 1)
        if encoder != "rva":
            questions, history = np.take_along_axis(questions, asked[:, :, None], axis=1), history * visible.any(1)
        if encoder == "lf":
            history = join((history[:, None] * visible).reshape(*asked.shape, -1))
        terms = asked.size
        if self.cfg.decoder == "gen":  # each round starts from its own state
            inputs, options = options[..., :-1] * (options[..., 1:] != PAD), options[..., 1:]
            answers = build_tree(inputs, roots=np.arange(asked.size).reshape(*asked.shape, 1))
            options, terms = options[..., : answers.paths.shape[-1]], int(np.count_nonzero(options))
        else:
            answers = build_tree(options if self.training else np.zeros((0, 1)))
            options = answers.ends.numpy() if self.training else options
            answers = answers._replace(paths=torch.arange(0), tokens=torch.arange(0))  # large, and not needed
        return Turn(
            asked=torch.from_numpy(asked),
            questions=build_tree(questions, both_ways=encoder == "rva"),
            caption=build_tree(batch["caption"], both_ways=encoder == "rva"),
            history=build_tree(history, both_ways=encoder == "rva"),
            answers=answers,
            options=torch.from_numpy(options).long(),
            truth=torch.from_numpy(truth).long(),
            relevance=torch.from_numpy(batch["relevance"]),
            terms=terms,
        )


# ---------------------------------------------------------------------------------------------------------------------
# Model: shared pieces


def by_level(levels: list[int], *columns: Tensor) -> list[tuple[Tensor, ...]]:
    return list(zip(*(column.split_with_sizes(levels) for column in columns), strict=True))


class Recurrence(torch.autograd.Function):
    """One LSTM layer over a Tree. Autograd would take the weight's gradient at every depth, and add those up in bf16.

    Node n has the input product inputs[rows[n]], or inputs[n]. Cells, and all sums over children, are in fp32.
    """

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, start: Tensor, tree: Tree, rows: Tensor | None) -> Tensor:
        gates = torch.empty_like(inputs) if rows is None else inputs.index_select(0, rows)  # (N, 4H)
        size, weight = weight.shape[1], weight.to(gates.dtype)
        states = gates.new_empty(tree.roots + len(gates), size)
        cells = torch.empty_like(states, dtype=torch.promote_types(gates.dtype, torch.float32))
        squashed = torch.empty_like(states[tree.roots :])
        states[: tree.roots], cells[: tree.roots] = start, 0
        given = inputs if rows is None else gates
        columns = given, gates, tree.parents, states[tree.roots :], cells[tree.roots :], squashed
        for product, level, parents, state, cell, tanh_cell in by_level(tree.levels, *columns):
            torch.add(product, F.linear(states.index_select(0, parents), weight), out=level)
            write, keep, new, show = level.chunk(4, 1)
            level[:, : 2 * size].sigmoid_()
            torch.addcmul(write * new.tanh_(), keep, cells.index_select(0, parents), out=cell)
            torch.mul(show.sigmoid_(), tanh_cell.copy_(cell).tanh_(), out=state)
        ctx.save_for_backward(gates, weight, states, cells, squashed, tree.parents, rows)
        ctx.levels, ctx.roots, ctx.inputs = tree.levels, tree.roots, len(inputs)
        return states

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        gates, weight, states, cells, squashed, all_parents, rows = ctx.saved_tensors
        d_states, d_cells = gradient.to(cells.dtype, copy=True), torch.zeros_like(cells)
        # Slopes for all depths at once: of the cell by three gates, and of the state by the fourth and by the cell.
        write, keep, new, show = gates.chunk(4, 1)
        times_sigmoid_slope, times_tanh_slope = torch.ops.aten.sigmoid_backward, torch.ops.aten.tanh_backward
        d_gates = gates.new_empty(len(gates), 4, weight.shape[1])
        times_sigmoid_slope(new, write, grad_input=d_gates[:, 0])
        times_sigmoid_slope(cells.to(gates.dtype).index_select(0, all_parents), keep, grad_input=d_gates[:, 1])
        times_tanh_slope(write, new, grad_input=d_gates[:, 2])
        times_sigmoid_slope(squashed, show, grad_input=d_gates[:, 3])
        by_cell = times_tanh_slope(show, squashed)
        columns = d_gates, all_parents, d_states[ctx.roots :], d_cells[ctx.roots :], by_cell, keep
        for level, parents, d_state, d_cell, slope, kept in reversed(by_level(ctx.levels, *columns)):
            d_cell.addcmul_(d_state, slope)
            level[:, :3].mul_(d_cell.to(gates.dtype)[:, None])
            level[:, 3].mul_(d_state.to(gates.dtype))
            d_cells.index_add_(0, parents, d_cell * kept)
            d_states.index_add_(0, parents, (level.flatten(1) @ weight).to(cells.dtype))
        d_inputs = d_gates.flatten(1)
        d_weight = d_inputs.T @ states.index_select(0, all_parents)
        if rows is not None:
            d_nodes, d_inputs = d_inputs, cells.new_zeros(ctx.inputs, len(weight))
            for own_rows, part in zip(rows.split(2048), d_nodes.split(2048), strict=True):  # or the copy is huge
                d_inputs.index_add_(0, own_rows, part.to(cells.dtype))
        return d_inputs, d_weight, d_states[: ctx.roots], None, None


class Dropout(nn.Dropout):
    """PyTorch's, but on a CPU, where its one draw for each element takes ten times as long as 16 bits of a long one."""

    def forward(self, inputs: Tensor) -> Tensor:
        if not (self.training and self.p and inputs.is_cpu):
            return super().forward(inputs)
        count = inputs.numel()
        draws = torch.empty(math.ceil(count / 4), dtype=torch.int64).random_(-(2**63), None).view(torch.int16)[:count]
        kept = draws.view(inputs.shape).ge_(int(self.p * 2**16) - 2**15)
        return (inputs * kept.to(inputs.dtype)).div_(1 - self.p)


class Text(NamedTuple):
    state: Tensor  # (B, R, H) after the last token
    outputs: Tensor  # (B, R, L, H) after each
    words: Tensor  # (B, R, L, E) their embeddings
    is_real: Tensor  # (B, R, L)


class TreeLSTM(nn.Module):
    """nn.LSTM's weights and mathematics, over a Tree. Texts that share a prefix share its dropout mask."""

    def __init__(self, cfg: Config, both_ways: bool = False) -> None:
        super().__init__()
        self.size, self.layers, self.both_ways = cfg.hidden_size, cfg.layers, both_ways
        self.dropout = Dropout(cfg.dropout)
        standard = nn.LSTM(cfg.embedding_size, cfg.hidden_size, cfg.layers, bidirectional=both_ways)
        for name, parameter in standard.named_parameters():
            self.register_parameter(name, parameter)

    def run(self, layer: str, inputs: Tensor, start: Tensor, tree: Tree, rows: Tensor | None) -> Tensor:
        names = "weight_ih", "weight_hh", "bias_ih", "bias_hh"
        input_weight, state_weight, *biases = (getattr(self, f"{name}_{layer}") for name in names)
        return Recurrence.apply(F.linear(inputs, input_weight, biases[0] + biases[1]), state_weight, start, tree, rows)

    def forward(self, embed: nn.Embedding, tree: Tree, start: Tensor | None = None) -> Tensor:
        """The top layer's states (roots + N, H). Every layer has `start` at the roots, or zeros."""
        inputs = embed(tree.words)  # the first layer multiplies each distinct word once
        start = inputs.new_zeros(tree.roots, self.size) if start is None else start
        for layer in range(self.layers):
            states = self.run(f"l{layer}", inputs, start, tree, None if layer else tree.node_words)
            if self.both_ways:  # the mirrored texts make a tree of the same shape
                rows = tree.mirror if layer else tree.node_words[tree.mirror]
                mirrored = self.run(f"l{layer}_reverse", inputs, start, tree, rows)
                backward = torch.cat([mirrored[: tree.roots], take(mirrored[tree.roots :], tree.mirror)])
                states = torch.cat([states, backward], dim=1)
            if layer + 1 < self.layers:
                inputs = self.dropout(states[tree.roots :])
        return states

    def last(self, states: Tensor, tree: Tree) -> Tensor:
        """Of each text: the state at its last token, and the backward direction's at its first."""
        forward = take(states[:, : self.size], tree.ends)
        return cat(forward, take(states[:, self.size :], tree.paths[..., 0])) if self.both_ways else forward

    def summarise(self, embed: nn.Embedding, tree: Tree) -> Tensor:
        return self.last(self(embed, tree), tree)

    def read(self, embed: nn.Embedding, tree: Tree) -> Text:
        states = self(embed, tree)
        return Text(self.last(states, tree), take(states, tree.paths), embed(tree.tokens), tree.tokens != PAD)


def take(table: Tensor, rows: Tensor) -> Tensor:
    """table[rows], in fp32, since the gradient of a row that is taken often is a long sum."""
    return table.float().index_select(0, rows.flatten()).unflatten(0, rows.shape)


def cat(*vectors: Tensor) -> Tensor:
    return torch.cat(vectors, dim=-1)


def hide(logits: Tensor, visible: Tensor | None) -> Tensor:
    """In fp32, and finite, so that a softmax over nothing visible is too."""
    return logits.float() if visible is None else logits.float().masked_fill(~visible, -1e30)


def attend(logits: Tensor, values: Tensor, visible: Tensor | None = None) -> Tensor:
    """The values (B, R or 1, n, size), weighted by the softmax of the logits (B, R, n)."""
    return torch.einsum("brn,brnd->brd", hide(logits, visible).softmax(-1), values)


def seen(turn: Turn) -> Tensor:
    """(B, R, K) Round t sees the history's entries 0 to t."""
    return torch.arange(turn.history.ends.shape[1], device=turn.asked.device) <= turn.asked[:, :, None]


class Linear(nn.Linear):
    """With the authors' initial weights, and with dropout on its input."""

    def __init__(self, inputs: int, outputs: int, dropout: float = 0) -> None:
        super().__init__(inputs, outputs)
        self.dropout = Dropout(dropout)

    def reset_parameters(self) -> None:
        nn.init.kaiming_uniform_(self.weight)
        nn.init.zeros_(self.bias)

    def forward(self, inputs: Tensor) -> Tensor:
        return super().forward(self.dropout(inputs))


class Pool(nn.Module):
    """Σ_i softmax_i(head(tanh(W item_i + Σ_j W_j guide_j))) value_i. With `product`, the guide multiplies.

    `sizes` are the items' and each guide's. Items and values are (B, R or 1, n, size), guides (B, R or 1, size).
    """

    def __init__(self, cfg: Config, *sizes: int, dropout: float = 0, product: bool = False) -> None:
        super().__init__()
        self.inputs = nn.ModuleList(Linear(size, cfg.hidden_size, dropout) for size in sizes)
        self.head, self.product = Linear(cfg.hidden_size, 1, cfg.dropout_fc), product

    @common.compiled
    def forward(
        self, items: Tensor, *guides: Tensor, values: Tensor | None = None, visible: Tensor | None = None
    ) -> Tensor:
        keys, *parts = (linear(x) for linear, x in zip(self.inputs, (items, *guides), strict=True))
        guide = sum(parts[1:], parts[0])[:, :, None]
        logits = self.head((keys * guide if self.product else keys + guide).tanh_()).squeeze(-1)
        return attend(logits, items if values is None else values, visible)


# ---------------------------------------------------------------------------------------------------------------------
# Model: encoders. Each makes (B, R, H) of the word embedding, the regions (B, 1, P, D) and a Turn.


class LateFusion(nn.Module):
    """The starter's (Das et al., CVPR 2017), with attention over the regions."""

    def __init__(self, cfg: Config) -> None:
        super().__init__()
        H, D = cfg.hidden_size, cfg.feature_size
        self.question_rnn, self.history_rnn = TreeLSTM(cfg), TreeLSTM(cfg)
        self.project, self.dropout, self.head = Linear(D, H), Dropout(cfg.dropout), nn.Linear(H, 1)
        self.fusion = Linear(D + 2 * H, H, cfg.dropout)

    def forward(self, embed: nn.Embedding, regions: Tensor, turn: Turn) -> Tensor:
        q, h = self.question_rnn.summarise(embed, turn.questions), self.history_rnn.summarise(embed, turn.history)
        keys = self.project(regions)
        v = attend(self.head(self.dropout(q.to(keys.dtype)[:, :, None] * keys)).squeeze(-1), regions)
        return self.fusion(cat(v, q, h)).tanh()


class EnhancedLateFusion(nn.Module):
    """The paper's LF. With P1, history reaches the output only through the two weights of `image_gate`."""

    def __init__(self, cfg: Config) -> None:
        super().__init__()
        E, H, D, d = cfg.embedding_size, cfg.hidden_size, cfg.feature_size, cfg.dropout_fc
        self.question_rnn, self.history_rnn, self.caption_rnn = (TreeLSTM(cfg) for _ in range(3))
        self.history_pool = Pool(cfg, H, H, dropout=d)
        self.caption_pool, self.question_pool = (Pool(cfg, H, H, H, dropout=d) for _ in range(2))
        self.caption_out, self.question_out = Linear(E, H, d), Linear(E, H, d)
        self.image_by_question, self.image_by_caption = (Pool(cfg, D, 2 * H, dropout=d, product=True) for _ in range(2))
        self.image_gate, self.fusion_gate = (
            nn.Sequential(Linear(2 * H, H, d), nn.LeakyReLU(), Linear(H, choices, d), nn.LeakyReLU())
            for choices in (2, 3)
        )
        self.image_out = Linear(D, H, d) if cfg.p1 else None
        self.fusions = nn.ModuleList(Linear(3 * H + D, H, d) for _ in range(3))

    def forward(self, embed: nn.Embedding, regions: Tensor, turn: Turn) -> Tensor:
        question, caption = self.question_rnn.read(embed, turn.questions), self.caption_rnn.read(embed, turn.caption)
        q, c, history = question.state, caption.state, self.history_rnn.summarise(embed, turn.history)[:, None]

        def words_of(text: Text, pool: Pool, guide: Tensor) -> Tensor:
            return pool(text.outputs, guide, c, values=text.words, visible=text.is_real)

        hq = self.history_pool(history, q, visible=seen(turn))
        cq, ch = (self.caption_out(words_of(caption, self.caption_pool, guide)) for guide in (q, hq))
        qa = self.question_out(words_of(question, self.question_pool, q))
        vq, vc = self.image_by_question(regions, cat(q, qa)), self.image_by_caption(regions, cat(c.expand_as(q), cq))
        v = attend(self.image_gate(cat(qa, ch)), torch.stack([vq, vc], dim=2))
        z = cat(q, qa, v, q * self.image_out(v) if self.image_out else hq)
        fused = torch.stack([F.leaky_relu(fusion(z)) for fusion in self.fusions], dim=2)
        return attend(self.fusion_gate(cat(q, qa)), fused)


class HCIAE(nn.Module):
    """History-conditioned image attention (Lu et al., NeurIPS 2017). With P1, the caption is all its history."""

    def __init__(self, cfg: Config) -> None:
        super().__init__()
        H, D = cfg.hidden_size, cfg.feature_size
        self.question_rnn, self.history_rnn = TreeLSTM(cfg), TreeLSTM(cfg)
        self.history_pool, self.image_pool = None if cfg.p1 else Pool(cfg, H, H), Pool(cfg, D, H, H)
        self.fusion = Linear(H + D if cfg.p1 else 2 * H + D, H, cfg.dropout_fc)

    def forward(self, embed: nn.Embedding, regions: Tensor, turn: Turn) -> Tensor:
        q = self.question_rnn.summarise(embed, turn.questions)
        if not self.history_pool:
            v = self.image_pool(regions, q, self.history_rnn.summarise(embed, turn.caption))
            return self.fusion(cat(q, v)).tanh()
        hq = self.history_pool(self.history_rnn.summarise(embed, turn.history)[:, None], q, visible=seen(turn))
        return self.fusion(cat(q, hq, self.image_pool(regions, q, hq))).tanh()


class CoAttention(nn.Module):
    """Image, history, question and image again attend in turn (Wu et al., CVPR 2018)."""

    def __init__(self, cfg: Config) -> None:
        super().__init__()
        H, D, self.p1 = cfg.hidden_size, cfg.feature_size, cfg.p1
        self.question_rnn, self.history_rnn = TreeLSTM(cfg), TreeLSTM(cfg)
        self.first_image_pool, self.image_pool = Pool(cfg, D, H), Pool(cfg, D, H, H)
        self.history_pool, self.question_pool = Pool(cfg, H, H, D), Pool(cfg, H, H, D)
        self.fusion = Linear(D + H if cfg.p1 else 2 * H + D, H)

    def forward(self, embed: nn.Embedding, regions: Tensor, turn: Turn) -> Tensor:
        question = self.question_rnn.read(embed, turn.questions)
        history = self.history_rnn.summarise(embed, turn.history)
        v1 = self.first_image_pool(regions, question.state)
        hf = self.history_pool(history[:, None], question.state, v1, visible=seen(turn))
        qf = self.question_pool(question.outputs, hf, v1, visible=question.is_real)
        vf = self.image_pool(regions, qf, history[:, :1] if self.p1 else hf)
        return self.fusion(cat(vf, question.state) if self.p1 else cat(qf, hf, vf)).tanh()


class Block(Linear):
    """RvA's ReLU(BatchNorm(Linear)). As for the authors, the statistics count padded positions too."""

    def __init__(self, inputs: int, outputs: int, dropout: float) -> None:
        super().__init__(inputs, outputs, dropout)
        self.norm = nn.BatchNorm1d(outputs)

    def forward(self, inputs: Tensor) -> Tensor:
        rows = super().forward(inputs.flatten(0, -2))
        self.norm.train(self.training and len(rows) > 1)  # a last batch of one dialog has no statistics of its own
        return self.norm(rows).relu().unflatten(0, inputs.shape[:-1])


class WordSummary(nn.Module):
    def __init__(self, cfg: Config) -> None:
        super().__init__()
        self.block = Block(2 * cfg.hidden_size, cfg.hidden_size, cfg.dropout_fc)
        self.head = Linear(cfg.hidden_size, 1, cfg.dropout_fc)

    def forward(self, text: Text) -> Tensor:  # (B, K, E)
        return attend(self.head(unit(self.block(text.outputs))).squeeze(-1), text.words, text.is_real)


def unit(vectors: Tensor) -> Tensor:
    return F.normalize(vectors.float(), dim=-1)  # its epsilon is zero in fp16


class RecursiveAttention(nn.Module):
    """RvA (Niu et al., CVPR 2019) as the paper's code has it: a vague question reuses an earlier round's regions.

    That code gates every round's image by the dialog's last question, a leak from the future; here it is the round's.
    """

    def __init__(self, cfg: Config) -> None:
        super().__init__()
        E, H, D, d, self.p1 = cfg.embedding_size, cfg.hidden_size, cfg.feature_size, cfg.dropout_fc, cfg.p1
        self.question_rnn, self.history_rnn = TreeLSTM(cfg, both_ways=True), TreeLSTM(cfg, both_ways=True)
        self.refer_summary, self.answer_summary = WordSummary(cfg), WordSummary(cfg)
        self.region_keys, self.region_guide, self.region_head = Block(D, H, d), Block(E, H, d), Linear(H, 1, d)
        self.infer = nn.Sequential(Block(E, H, d), Linear(H, 2, d))
        self.pair_history, self.pair_question = Block(2 * H, H, d), Block(2 * H, H, d)
        self.pair = nn.Sequential(Linear(2 * H, H, d), Linear(H, 1, d))
        self.image_gate = Linear(E, D, d)
        if cfg.p1:
            self.image_out, self.question_out = Block(D, 2 * H, d), Block(2 * H, 2 * H, d)
        self.fusion, self.fusion_gate = Linear(D + 4 * H, 4 * H, d), Linear(2 * H, 4, d)

    def look(self, regions: Tensor, words: Tensor) -> Tensor:  # (B, K, P)
        matches = unit(self.region_keys(regions) * self.region_guide(words)[:, :, None])
        return self.region_head(matches).squeeze(-1).float().softmax(-1)

    def choose(self, logits: Tensor) -> Tensor:
        if self.training:
            return F.gumbel_softmax(logits, hard=True)
        return torch.zeros_like(logits).scatter_(-1, logits.argmax(-1, keepdim=True), 1)

    def forward(self, embed: nn.Embedding, regions: Tensor, turn: Turn) -> Tensor:
        question, caption = (self.question_rnn.read(embed, tree) for tree in (turn.questions, turn.caption))
        q, history = question.state, self.history_rnn.summarise(embed, turn.history)  # (B, K, 2H)
        rounds, reference = q.shape[1], self.refer_summary(question)
        pairs = torch.broadcast_tensors(self.pair_history(history)[:, None], self.pair_question(q)[:, :, None])
        earlier = torch.ones(rounds, rounds, dtype=torch.bool, device=q.device).tril()
        pair_logits = hide(self.pair(cat(*pairs)).squeeze(-1), earlier)  # (B, K, K)
        vague_logits = self.infer(reference).float()
        partner, is_vague, mix = self.choose(pair_logits), self.choose(vague_logits), vague_logits.softmax(-1)

        own, weights = self.look(regions, reference), self.look(regions, self.refer_summary(caption))
        for t in range(rounds):  # weights (B, t + 1, P) has the caption's, then each earlier round's
            past = (partner[:, t, : t + 1, None] * weights).sum(1)
            recalled = mix[:, t, :1] * own[:, t] + mix[:, t, 1:] * past
            now = is_vague[:, t, :1] * own[:, t] + is_vague[:, t, 1:] * recalled
            weights = torch.cat([weights, now[:, None]], dim=1)

        v = (weights[:, 1:] @ regions[:, 0]) * self.image_gate(self.answer_summary(question)).sigmoid()
        context = self.image_out(v) * self.question_out(q) if self.p1 else attend(pair_logits, history[:, None])
        fused = attend(self.fusion_gate(q), self.fusion(cat(v, q, context)).tanh().unflatten(-1, (4, -1)))
        return fused.take_along_dim(turn.asked[:, :, None], dim=1)


# ---------------------------------------------------------------------------------------------------------------------
# Model: decoders. Each scores the options (B, R, O), given the encoder's output.

ENCODERS = {
    "lf": LateFusion,
    "lf_enhanced": EnhancedLateFusion,
    "hciae": HCIAE,
    "coatt": CoAttention,
    "rva": RecursiveAttention,
}


class Discriminative(nn.Module):
    def __init__(self, cfg: Config) -> None:
        super().__init__()
        self.rnn = TreeLSTM(cfg)

    def forward(self, embed: nn.Embedding, encoded: Tensor, turn: Turn, states: Tensor | None) -> Tensor:
        states = self.rnn(embed, turn.answers) if states is None else states
        # Not a matrix product, whose rounding may differ between rows: equal options must tie.
        return (take(states, turn.options) * encoded.float()[:, :, None]).sum(-1)


class Generative(nn.Module):
    """An option's score is its log-likelihood, </S> included. In training the true answer is the only option."""

    CHUNK = 4096  # states whose distributions over the vocabulary are held at once

    def __init__(self, cfg: Config, words: int) -> None:
        super().__init__()
        self.rnn, self.dropout, self.words = TreeLSTM(cfg), Dropout(cfg.dropout), nn.Linear(cfg.hidden_size, words)

    def forward(self, embed: nn.Embedding, encoded: Tensor, turn: Turn, _: Tensor | None) -> Tensor:
        states = self.dropout(self.rnn(embed, turn.answers, start=encoded.flatten(0, 1)))
        chunks, rows, targets = turn.answers.paths // self.CHUNK, turn.answers.paths % self.CHUNK, turn.options
        log_likelihoods = torch.zeros_like(targets, dtype=torch.float32)
        for number, chunk in enumerate(states.split(self.CHUNK)):
            log_p = self.words(chunk).float().log_softmax(1)
            is_here = (chunks == number) & (targets != PAD)
            picked = take(log_p.flatten(), (rows * log_p.shape[1] + targets) * is_here)
            log_likelihoods = torch.where(is_here, picked, log_likelihoods)
        return log_likelihoods.sum(-1)


class VisDial(nn.Module):
    def __init__(self, cfg: Config, vocabulary: Sequence[str]) -> None:
        super().__init__()
        self.cfg, self.vocabulary = cfg, list(vocabulary)
        self.embed = nn.Embedding(len(vocabulary), cfg.embedding_size, padding_idx=PAD)
        self.encoder = ENCODERS[cfg.encoder](cfg)
        self.decoder = Generative(cfg, len(vocabulary)) if cfg.decoder == "gen" else Discriminative(cfg)

    def forward(self, regions: Tensor, turn: Turn, answer_states: Tensor | None = None) -> Tensor:
        """The options' scores (B, R, O), in fp32."""
        if torch.amp.is_autocast_available(kind := regions.device.type) and torch.is_autocast_enabled(kind):
            regions = regions.to(torch.get_autocast_dtype(kind))  # once, and not in each layer that reads them
        return self.decoder(self.embed, self.encoder(self.embed, regions[:, None], turn), turn, answer_states)


# ---------------------------------------------------------------------------------------------------------------------
# Weights

# Pairs of our module and theirs. A Pool has several: its head, then its inputs.
AUTHORS_NAMES = {
    "lf": "project=image_features_projection head=attention_proj",
    "lf_enhanced": """history_pool=Wqh1,Wh1,Wq1 caption_pool=Wall3,Wc3,Wqs3,Wcs3 question_pool=Wall5,Wq5,Wqs5,Wcs5
        caption_out=c2c question_out=q2q image_out=i2i image_by_question=Wall2,Wi2,Wq2 image_by_caption=Wall4,Wi4,Wc4
        image_gate.0=q_ref image_gate.2=q_ref.4 fusion_gate.0=q_multi fusion_gate.2=q_multi.4
        fusions.0=fusion_1 fusions.1=fusion_2 fusions.2=fusion_3 caption_rnn=cap_rnn""",
    "hciae": "history_pool=Wqh1,Wh1,Wq1 image_pool=Wall2,Wi2,Wq2,Wh2",
    "coatt": """first_image_pool=Wall2,Wi2,Wq2 history_pool=Wqvh1,Wh1,Wq1,Wi1 question_pool=Wqvh3,Wq3,Wh3,Wi3
        image_pool=Wall4,Wi4,Wq4,Wh4""",
    "rva": """refer_summary.block=Wqq_ref refer_summary.head=Wqa_ref infer.0=Wqq_inf infer.1=Wq_inf
        answer_summary.block=Wqq_ans answer_summary.head=Wqa_ans region_keys=Wii region_guide=Wqi region_head=Wia
        pair_history=Whh_ref pair_question=Wqh_ref pair.0=Wha_ref pair.1=Wha_ref.3
        image_gate=Wq_fuse_g image_out=fusion_v question_out=fusion_q fusion_gate=fusion_cls""",
}
RENAMES = [
    (r"\.(rnn_model|1)\.", "."),
    (r"\.ques_rnn", ".question_rnn"),
    (r"\.hist_rnn", ".history_rnn"),
    (r"^decoder\.(option|answer)_rnn", "decoder.rnn"),
    (r"^decoder\.lstm_to_words", "decoder.words"),
    (r"^encoder\.word_embed", "embed"),
]
# In their checkpoints, but never used; by encoder and p1.
UNUSED = {
    ("hciae", False): "Wq3 Wc3 Wc4 Wi4 Wall4 q_multi1 q_multi2",
    ("hciae", True): "Wq3 Wc3 Wc4 Wi4 Wall4 q_multi1 q_multi2 Wq1 Wh1 Wqh1 Wcs5 Wq5 Wall5",
    ("rva", False): "Wha_ans Wh_ref fusion_v fusion_q",
    ("rva", True): "Wha_ans Wh_ref",
}


def convert_authors(state: dict[str, Tensor], cfg: Config, source: object) -> dict[str, Tensor]:
    tables = [state.get(f"{part}.word_embed.weight", torch.empty(0)) for part in ("encoder", "decoder")]
    require(torch.equal(*tables), f"{source}: its two word embeddings differ, and this model has one; see the manual")
    steps, p1_steps = (state.get(f"encoder.{name}.2.num_batches_tracked", 0) for name in ("Wii", "fusion_v"))
    # RvA has the same tensors with and without P1; only those that have been run tell them apart.
    require(not steps or bool(p1_steps) == cfg.p1, f"p1: {source} was trained with {bool(p1_steps)}")
    renames = list(RENAMES)
    for pair in AUTHORS_NAMES[cfg.encoder].split():
        ours, *names = re.split("[=,]", pair)
        parts = [".head", *(f".inputs.{number}" for number in range(len(names) - 1))] if len(names) > 1 else [""]
        for name, part in zip(names, parts, strict=True):
            renames.append((rf"^encoder\.{name}\.2\.", f"encoder.{ours}.norm."))
            renames.append((rf"^encoder\.{name}\.(?!\d)", f"encoder.{ours}{part}."))
    unused = [f"encoder.{name}." for name in UNUSED.get((cfg.encoder, bool(cfg.p1)), "").split()]
    skipped = "decoder.a2a.", "decoder.word_embed.", *unused
    return {common.rename(name, renames): tensor for name, tensor in state.items() if not name.startswith(skipped)}


def load_model(
    cfg: Config, checkpoint: Mapping[str, Any], source: object, vocabulary: Sequence[str] | None = None
) -> VisDial:
    """Our checkpoints carry their vocabulary; the authors' need it given."""
    state = common.find_weights(checkpoint, "model")
    model = VisDial(cfg, vocabulary or checkpoint["vocabulary"])
    words = len(state.get("encoder.word_embed.weight", model.vocabulary))
    problem = f"has {words} words, but {WORD_COUNTS} with min_count={cfg.min_count} gives {len(model.vocabulary)}"
    require(words == len(model.vocabulary), f"{source}: {problem}")
    state = state if common.is_ours(checkpoint) else convert_authors(state, cfg, source)
    common.load_weights(model, state, f"{source} as encoder={cfg.encoder} p1={cfg.p1} decoder={cfg.decoder}")
    return model


def find_glove(cfg: Config, has_counts: bool) -> Path | None:
    names = [f"glove.6B.{cfg.embedding_size}d.txt", "glove.npy"]
    if cfg.glove == "auto":
        path = look_for([cfg.data_path], *(reversed(names) if has_counts else names))
        if not path:
            print0(f"the embedding starts at random: {cfg.data} holds no {' or '.join(names)}")
    else:
        path = None if cfg.glove.lower() == "none" else look_for([cfg.data_path], cfg.glove) or Path(cfg.glove)
    is_ordered = has_counts or not path or path.suffix.lower() != ".npy"  # a recount would break ties otherwise
    require(is_ordered, f"{path}: its rows are in the order of {WORD_COUNTS}, which is absent")
    return path and path.expanduser()


def new_model(cfg: Config, counts_path: Path | None, split: Split) -> VisDial:
    counts = read_word_counts(counts_path) if counts_path else split.word_counts()
    model = VisDial(cfg, make_vocabulary(counts, cfg.min_count if counts_path or not cfg.overfit else 1))
    print0(f"vocabulary: {len(model.vocabulary)} words of {counts_path or split.path}")
    if glove := find_glove(cfg, bool(counts_path)):
        model.embed.weight.data.copy_(read_glove(glove, model.vocabulary, cfg.embedding_size))
    return model


# ---------------------------------------------------------------------------------------------------------------------
# Loss


def dense_loss(scores: Tensor, truth: Tensor, relevance: Tensor, cfg: Config) -> Tensor:
    """Principle 2: each dialog's loss (B,), of the scores and relevances (B, O) of its annotated round."""
    ce, options = cfg.ce_weight * F.cross_entropy(scores, truth, reduction="none"), scores.shape[1]
    log_yes, log_no = F.logsigmoid(scores), F.logsigmoid(-scores)
    if cfg.loss == "r0":  # regression
        return (ce + (scores.sigmoid() - relevance).square().sum(1)) / (1 + options)
    if cfg.loss == "r1":  # weighted softmax
        return (ce - (relevance * scores.log_softmax(1)).sum(1)) / (1 + (relevance != 0).sum(1))
    if cfg.loss == "r2":  # binary sigmoid
        return (ce - ((1 + relevance) * (relevance * log_yes + (1 - relevance) * log_no)).sum(1)) / options
    if cfg.loss == "r3":  # ranking: a good option against all of a lower grade. Exactly 0.4 and 0.8 are in no grade.
        graded = torch.stack([relevance > 0.8, (relevance > 0.4) & (relevance < 0.8)])  # (2, B, O)
        rivals = hide(scores, torch.stack([relevance < 1, relevance < 0.4])).logsumexp(2, keepdim=True)
        return (ce + (F.softplus(rivals - scores) * graded).sum((0, 2))) / (1 + graded.sum((0, 2)))
    shares = F.normalize(relevance, p=1, dim=1)  # r4: normalised binary sigmoid
    return (ce - 20 * (shares * log_yes + (shares.amax(1, keepdim=True) - shares) * log_no).sum(1)) / options


def compute_losses(scores: Tensor, turn: Turn, cfg: Config) -> dict[str, Tensor]:
    """`loss`, and any parts to log, from the scores (B, R, O). They are sums over the turn's `terms`, not means."""
    if cfg.decoder == "gen":
        return {"loss": -scores.sum()}
    if cfg.dense:
        return {"loss": dense_loss(scores[:, 0], turn.truth[:, 0], turn.relevance, cfg).sum()}
    return {"loss": F.cross_entropy(scores.flatten(0, 1), turn.truth.flatten(), reduction="sum")}


# ---------------------------------------------------------------------------------------------------------------------
# Metric

ANSWERS_AT_ONCE = 2048
HEADLINES = [["mrr", "r1", "r5", "r10", "mean_rank"], ["ndcg"]]  # the first of each group earns a best_*.pt


def rank_options(scores: Tensor) -> Tensor:
    """Each option's rank, from 1. Of equal ones the earlier wins, so that a constant model gains nothing."""
    return scores.argsort(dim=-1, descending=True, stable=True).argsort(dim=-1) + 1


def ndcg(ranks: Tensor, relevance: Tensor) -> Tensor:
    """Of each round (n, O), over as many ranks as it has relevant options. NaN where it has none."""

    def gain(order: Tensor) -> Tensor:
        counted = order <= (relevance != 0).sum(1, keepdim=True)
        return (counted * relevance.double() / (order + 1).double().log2()).sum(1)

    return gain(ranks) / gain(rank_options(relevance))


def split_scores(ranks: Tensor, split: Split) -> dict[str, float]:
    """Of all rounds' ranks (dialogs, T, O)."""
    true = ranks.gather(2, torch.from_numpy(split.truth.astype(np.int64))[:, :, None]).double()
    scores = {f"r{k}": 100 * (true <= k).double().mean() for k in (1, 5, 10)}
    scores |= {"mrr": 100 * (1 / true).mean(), "mean_rank": true.mean()}
    dense = {index: entry for index, entry in split.dense.items() if entry[1].any()}
    if dense:
        rounds, relevance = zip(*dense.values(), strict=True)
        scores["ndcg"] = 100 * ndcg(ranks[list(dense), list(rounds)], torch.from_numpy(np.stack(relevance))).mean()
    return {name: value.item() for name, value in scores.items()}


def encode_answers(model: VisDial, dialogs: Dialogs, device: torch.device) -> tuple[Tensor, Tensor]:
    """The state of each distinct option in a split, and each text's row among those. Ranks share the work."""
    split = dialogs.splits[0]
    is_used = np.zeros(len(split.lengths), bool)
    is_used[split.options] = True
    tokens, rows = np.unique(dialogs.tokens(np.flatnonzero(is_used)), axis=0, return_inverse=True)  # sorted by prefix
    parts = []
    for batch in common.own_batches(tokens, ANSWERS_AT_ONCE):
        tree = common.to_device(build_tree(batch), device)
        parts.append(model.decoder.rnn.summarise(model.embed, tree))
    return common.gather_rows(parts).to(device), torch.from_numpy(rows.reshape(-1)[is_used.cumsum() - 1]).to(device)


def score_options(run: common.Run[Config], model: VisDial, split: Split) -> Tensor:
    """(dialogs, R, O) on the host, for the rounds that have options."""
    dialogs, scores, blank = Dialogs([split], model.eval().vocabulary, run.cfg, training=False), [], []
    with run.scoring():
        states, rows = encode_answers(model, dialogs, run.device) if run.cfg.decoder == "disc" else (None, None)
        for regions, turn in run.test_batches(dialogs, size=math.ceil(run.cfg.micro_batch_size / 4)):
            turn = turn if rows is None else turn._replace(options=rows[turn.options])
            scores.append(model(regions, turn, states))
            blank.append(regions.abs().amax((1, 2)) == 0)
    blind = split.image_ids[common.gather_rows(blank).numpy()]
    if len(blind):
        print0(f"{split.features.path}: {len(blind)} images are scored with features of all zeros, such as {blind[:3]}")
    return common.gather_rows(scores)


def evaluate(run: common.Run[Config], model: VisDial, tests: Split) -> dict[str, float]:
    ranks = rank_options(score_options(run, model, tests))
    if common.is_main_process():
        common.write_text(run.output / "evaluation.txt", show_dialogs(tests, ranks))
    return split_scores(ranks, tests)


# ---------------------------------------------------------------------------------------------------------------------
# Pictures and prediction


def ranked_rounds(split: Split, ranks: Tensor, index: int) -> dict[int, list[int]]:
    """A dialog's ranks by round, from 0."""
    return dict(zip(np.flatnonzero(split.is_asked[index]).tolist(), ranks[index].tolist(), strict=False))


def show_dialogs(split: Split, ranks: Tensor, dialogs: int = 20, top: int = 5) -> str:
    texts, lines = json.loads(split.raw_texts.tobytes()), []
    for index in range(min(dialogs, len(split))):
        lines.append(f"Image {split.image_ids[index]}: {texts[split.captions[index]]}")
        ranked = ranked_rounds(split, ranks, index)
        for number in np.flatnonzero(split.questions[index] >= 0).tolist():
            lines.append(f"{number + 1:4}. {texts[split.questions[index, number]]}")
            answer, truth = split.answers[index, number], split.truth[index, number]
            if answer >= 0:
                rank = f"  (ranked {ranked[number][truth]})" if number in ranked and truth >= 0 else ""
                lines.append(f"      human: {texts[answer]}{rank}")
            if number in ranked:
                best = split.options[index, number, np.argsort(ranked[number])[:top]]
                lines.append(f"      model: {' | '.join(texts[option] for option in best)}")
        lines.append("")
    return "".join(re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", line) + "\n" for line in lines)


def predict(run: common.Run[Config], args: argparse.Namespace) -> None:
    """For each file of dialogs: EvalAI's submission, and a sample to read."""
    model, files = build_model(run, beside=args.predict[0]), args.predict
    require(len({file.stem for file in files}) == len(files), "--predict: two files have the same name")
    predictions = []
    for split in [Split(file, run.cfg) for file in files]:
        ranks = rank_options(score_options(run, model, split))
        submission, sample = (run.output / f"{split.path.stem}_{end}" for end in ("ranks.json", "sample.txt"))
        entries = [
            {"image_id": image, "round_id": number + 1, "ranks": own}
            for index, image in enumerate(split.image_ids.tolist())
            for number, own in ranked_rounds(split, ranks, index).items()
        ]
        predictions.append({"file": str(split.path), "submission": str(submission), "sample": str(sample)})
        if common.is_main_process():
            common.write_text(submission, json.dumps(entries) + "\n")
            common.write_text(sample, show_dialogs(split, ranks))
        known, counts = set(model.vocabulary), split.word_counts()
        unknown = sum(count for word, count in counts.items() if word not in known) / sum(counts.values())
        print0(f"{split.path}: {unknown:.0%} of its words are <UNK>; its features are from {split.features.path}")
        print0(f"ranked {len(entries)} rounds; wrote {submission} and {sample}")
    run.write_predictions(predictions)


# ---------------------------------------------------------------------------------------------------------------------
# Training


def build_optimizer(model: VisDial, cfg: Config) -> torch.optim.Optimizer:
    return torch.optim.Adamax(model.parameters(), cfg.lr)


def learning_rate(step: int, order: common.Order, cfg: Config) -> float:
    """It changes with each batch of dialogs, and like the authors' it trails the schedule by one."""
    epoch = max(step // order.repeats - 1, 0) / (order.samples // cfg.batch_size + 1)
    if epoch < cfg.warmup_epochs:
        return cfg.lr * (cfg.warmup_factor + (1 - cfg.warmup_factor) * epoch / cfg.warmup_epochs)
    return cfg.lr * cfg.gamma ** sum(milestone <= epoch for milestone in cfg.milestones)


def train_step(
    updater: common.Updater,
    batch: Sequence[common.MicroBatch],
    lr: float,
    cfg: Config,
    log: common.MetricLogger,
    number: int,
) -> None:
    """One optimizer step on the batch's turn of that `number`. Read no tensor's value here: the host would wait."""
    batch = [micro._replace(tensors=[micro.tensors[0], micro.tensors[1 + number]]) for micro in batch]
    own_terms = torch.full([1], sum(micro.tensors[1].terms for micro in batch if micro.size), device=updater.device)
    terms = common.all_gather(own_terms, [1] * common.get_world_size()).sum()
    for micro in updater.accumulate(batch):
        regions, turn = micro.tensors
        with common.autocast(updater.device, updater.dtype):
            scores = updater.forward(regions, turn)
        losses = compute_losses(scores, turn, cfg)
        updater.backward(losses["loss"] / (1 if cfg.dense else terms), min(micro.size, 1))  # stage 2 takes the sum
        log.update(n=turn.terms if micro.size else 0, **{name: total / turn.terms for name, total in losses.items()})
    log.update(lr=lr, grad_norm=updater.step(lr))


def train(run: common.Run[Config]) -> None:
    cfg = run.cfg
    require(run.weights or not cfg.dense, f"loss: {cfg.loss} tunes a trained model; give stage 1's with --weights")
    splits = [read_split(cfg, name, cfg.dense) for name in ("train", "val") if name in cfg.train_split]
    tests = read_val(cfg)
    if "val" in cfg.train_split:
        print0("val is trained on, so its scores are too high")
    model = build_model(run, splits[0])
    dataset = Dialogs(splits, model.vocabulary, cfg, training=True)
    ema = common.EMA(model, cfg.ema_decay) if cfg.ema else None
    updater = common.Updater(model, build_optimizer(model, cfg), run.dtype, compile=cfg.compile)
    repeats, extra = dataset.steps_per_batch, {"vocabulary": model.vocabulary}
    progress = common.Progress(run, dataset, model, updater, ema, extra, repeats=repeats, keep_rest=True)
    for _ in progress.epochs():
        model.train()
        for batch in progress.steps():
            lr = learning_rate(progress.step, progress.order, cfg)
            train_step(updater, batch, lr, cfg, progress.log, progress.step % repeats)
            if ema:
                ema.update()
        if progress.evaluation_due():
            trained = {"train_": evaluate(run, model, splits[0])} if cfg.overfit else {}
            scores = {prefix: evaluate(run, scored, tests) for prefix, scored in progress.scored.items()}
            progress.record(scores | trained, highest=HEADLINES)


def score(run: common.Run[Config]) -> None:
    tests, model = read_val(run.cfg), build_model(run)
    run.describe()
    scores = evaluate(run, model, tests)
    print0("  ".join(f"{name}: {value:.2f}" for name, value in scores.items()))
    run.write_metrics(scores)
    print0(f"wrote metrics.json and evaluation.txt in {run.output}")


def build_model(run: common.Run[Config], training_set: Split | None = None, beside: Path | None = None) -> VisDial:
    """On the device: this launch's weights, or new ones. The word counts are in `data`, or `beside` that file."""
    cfg, checkpoint = run.cfg, run.chosen_checkpoint()
    counts_path = look_for([cfg.data_path, beside.parent if beside else cfg.data_path], WORD_COUNTS)
    if training_set and not run.weights:
        return new_model(cfg, counts_path, training_set).to(run.device)
    if common.is_ours(checkpoint):
        require("vocabulary" in checkpoint, f"{run.weights}: is another script's checkpoint")
        run.require_as_trained("encoder", "p1", "decoder", "min_count")
        return load_model(cfg, checkpoint, run.weights).to(run.device)
    if not counts_path:
        raise common.UserError(f"data: {run.weights} needs the {WORD_COUNTS} that it was trained with")
    vocabulary = make_vocabulary(read_word_counts(counts_path), cfg.min_count)
    return load_model(cfg, checkpoint, run.weights, vocabulary).to(run.device)


def load(weights: str | Path, config: str | Path = "", *opts: str) -> VisDial:
    """A trained model for a notebook, on the CPU. The authors' weights need their `config`."""
    return build_model(common.Run.for_loading(Config, weights, config, opts)).eval()


def main(argv: Sequence[str] | None = None) -> None:
    args = common.argument_parser(Config, __doc__).parse_args(argv)
    # oneDNN keeps a kernel for each of the last 1,024 shapes. Ours keep changing, and those kernels fragment the heap.
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "128")
    with common.Run(Config, args) as run:
        if run.cfg.workers == "auto":  # each holds whole batches of features, and loads over 1,000 dialogs a second
            run.workers = min(run.workers, 4)
        if args.eval:
            score(run)
        elif args.predict:
            predict(run, args)
        else:
            train(run)


if __name__ == "__main__":
    with common.exit_on_user_error():
        main()
