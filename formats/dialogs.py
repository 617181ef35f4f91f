"""VisDial's JSON files and the user's own: the dialogs, their cache as tensors, and the dense annotations."""

import hashlib
import inspect
import itertools
import json
import os
import re
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from tqdm import tqdm

from formats import own_dialogs
from formats.census import Item
from formats.errors import UserError, as_user_error, notes, require
from formats.files import atomic_write, list_files, note_left_out
from formats.regions import Features
from formats.text import read_json, read_text, require_short
from formats.words import PAD, look_for, tokenise

MAX_ROUNDS = 50  # every dialog of a file is stored as long as its longest
DENSE_FILES = ("visdial_1.0_{split}_dense_annotations.json", "visdial_1.0_{split}_dense_sample.json")

# ---------------------------------------------------------------------------------------------------------------------
# Parsing


class _Dialog(NamedTuple):
    number: int  # in the file, from 1
    image_id: int
    caption: str
    rows: np.ndarray  # for each round: its question, answer, gt_index and options, with -1 for what it lacks


def _compact(dialog: dict[str, Any], number: int) -> _Dialog:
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
    rows = rows.clip(-2, 2**31 - 1).astype(np.int32)  # what is out of range stays so
    return _Dialog(number, dialog["image_id"], dialog["caption"], rows)


def _check_indices(rows: np.ndarray, questions: int, answers: int, source: str) -> None:
    question, answer, truth = rows[:, :3].T
    options = rows[:, 3:]
    lacks_answer = answer == -1
    lacks_answer[-1] = False  # a test dialog ends on a question
    has_options = (options != -1).any(1)
    for key, wrong in {
        "question": (question < 0) | (question >= questions),
        "answer": lacks_answer | (answer < -1) | (answer >= answers),
        "gt_index": (truth < -1) | (truth >= options.shape[1]),
        "answer_options": has_options & ((options < 0) | (options >= answers)).any(1),
    }.items():
        if wrong.any():
            raise UserError(f"{source}: round {wrong.argmax() + 1}: {key} is missing or out of range")


def _decode(path: Path, limit: int | None, images: Collection[int] | None) -> dict[str, Any]:
    """The file's `split`, `questions`, `answers` and `dialogs`, of which those that are not wanted are None.

    Each dialog is compacted as soon as it is decoded: as Python objects, train's 123 million options would take 5 GB.
    """
    numbers = itertools.count(1)
    kept = 0

    def compact(entry: dict[str, Any]) -> Any:
        nonlocal kept
        if "dialog" not in entry:
            return entry
        bar.update()
        number = next(numbers)
        if kept == limit:
            return None
        with as_user_error(f"{path}: dialog {number}", Exception), as_user_error("lacks a key", KeyError):
            dialog = _compact(entry, number)
        if images is not None and dialog.image_id not in images:
            return None
        kept += 1
        return dialog

    bar = tqdm(desc=f"reading {path.name}", unit=" dialogs", disable=None, leave=False)
    with bar, as_user_error(f"{path}: not valid JSON", ValueError, RecursionError):
        content = json.loads(read_text(path), object_hook=compact)
    fields = content if isinstance(content, dict) else {}
    if isinstance(fields.get("data"), dict):
        fields |= fields["data"]
    for key in ("split", "questions", "answers", "dialogs"):
        require(key in fields, f"{path}: not a whole file of VisDial dialogs: it has no {key!r}")
    for texts in (fields["questions"], fields["answers"]):
        are_texts = isinstance(texts, list) and all(isinstance(text, str) for text in texts)
        require(are_texts, f"{path}: expected questions and answers to be lists of texts")
    require(isinstance(fields["dialogs"], list), f"{path}: expected a list of dialogs")
    for number, dialog in enumerate(fields["dialogs"], 1):
        require(isinstance(dialog, _Dialog | None), f"{path}: dialog {number}: lacks a key: 'dialog'")
    return fields


def parse_dialogs(path: Path, limit: int | None = None, images: Collection[int] | None = None) -> dict[str, Any]:
    """A file of dialogs as tensors; or only its first `limit` dialogs, of those about these `images`."""
    if is_own(path):
        return tabulate_own(list(itertools.islice(own_dialogs.read_dialogs(path), limit)), path)
    return _tabulate(_decode(path, limit, images), path, limit, images)


def is_own(path: Path) -> bool:
    return path.suffix.lower() == ".jsonl"


def tabulate_own(dialogs: Sequence[own_dialogs.Dialog], source: object) -> dict[str, Any]:
    fields = own_dialogs.as_official(dialogs, source, MAX_ROUNDS)
    pieces = fields["pieces"]
    compact = [_Dialog(n, own_dialogs.image_id(image), *rest) for n, (image, *rest) in enumerate(pieces, 1)]
    names = json.dumps([image for image, _, _ in pieces])
    return _tabulate(fields | {"split": "own", "dialogs": compact}, source) | {"images": names}


def _tabulate(fields: dict[str, Any], path: object, limit: int | None = None, images: object = None) -> dict[str, Any]:
    questions = fields["questions"]
    answers = fields["answers"]
    dialogs = [dialog for dialog in fields["dialogs"] if dialog is not None]
    require(dialogs, f"{path}: holds no dialogs{' with dense annotations' if images else ''}")
    longest_dialog = max(len(dialog.rows) for dialog in dialogs)
    rounds = np.full((len(dialogs), longest_dialog, dialogs[0].rows.shape[1]), -1, np.int32)
    for padded, (number, _, _, rows) in zip(rounds, dialogs, strict=True):
        source = f"{path}: dialog {number}"
        _check_indices(rows, len(questions), len(answers), source)
        require(rows.shape[1] == padded.shape[1], f"{source}: has another number of options than the first")
        padded[: len(rows)] = rows
        padded[: len(rows), 0] += len(answers)

    # One table of texts. It ends in an empty one, which is what the index -1 finds.
    questions = [question.rstrip().removesuffix("?") + "?" for question in questions]
    texts = [*answers, *questions, *(dialog.caption for dialog in dialogs), ""]
    if limit:
        used = {*np.delete(rounds, 2, axis=2).flat, *range(len(answers) + len(questions), len(texts))}
        texts = [text if number in used else "" for number, text in enumerate(texts)]
    longest_text = max(texts, key=len)
    require_short(longest_text, f"{path}: {longest_text[:30]!r}...")
    words: dict[str, int] = {}
    tokens = [[words.setdefault(word, len(words)) for word in text] for text in tokenise(texts)]
    with as_user_error(f"{path}: image_id", ValueError, RuntimeError):
        image_ids = torch.tensor([dialog.image_id for dialog in dialogs])
    return {
        "split": str(fields["split"]),
        "image_ids": image_ids,
        "rounds": torch.from_numpy(rounds),
        "words": json.dumps(list(words)),
        "texts": torch.frombuffer(bytearray(json.dumps(texts).encode()), dtype=torch.uint8),
        "tokens": torch.tensor(list(itertools.chain(*tokens)), dtype=torch.int32),
        "lengths": torch.tensor(list(map(len, tokens))),
    }


class Cache:
    """A file of dialogs, parsed once for each content and each version of the code above."""

    def __init__(self, source: Path, folder: Path) -> None:
        self.source = source
        parsers: list[Any] = [tokenise, _compact, _check_indices, _decode, _tabulate, tabulate_own, own_dialogs]
        code = "".join(map(inspect.getsource, parsers))
        with as_user_error(source, OSError), source.open("rb") as file:
            digest = hashlib.file_digest(file, lambda: hashlib.sha256(code.encode())).hexdigest()
        self.path = folder / f"{digest[:32]}.pt"

    def fill(self) -> None:
        if os.path.exists(self.path):
            return
        with as_user_error(f"cache_folder: {self.path.parent}", OSError):
            self.path.parent.mkdir(parents=True, exist_ok=True)
        parsed = parse_dialogs(self.source)
        with atomic_write(self.path, shared=True) as file:
            torch.save(parsed, file)

    def read(self) -> dict[str, Any]:
        """What parse_dialogs gives. The file is mapped, so that all processes share its memory."""
        self.fill()
        with as_user_error(f"{self.path} is damaged; delete it", Exception):
            return torch.load(self.path, mmap=True, weights_only=True)


# ---------------------------------------------------------------------------------------------------------------------
# Dense annotations


class Annotation(NamedTuple):
    round: int  # from 0
    relevance: np.ndarray  # of each of that round's options, from 0 to 1


def read_dense(path: Path) -> dict[int, Annotation]:
    """By image id."""
    entries = read_json(path)
    require(entries and isinstance(entries, list), f"{path}: expected a list of dense annotations")
    dense = {}
    for number, entry in enumerate(entries, 1):
        source = f"{path}: entry {number}"
        with as_user_error(f"{source}: lacks a key", KeyError), as_user_error(source, TypeError, ValueError):
            relevance = np.array(entry["relevance" if "relevance" in entry else "gt_relevance"], np.float32)
            image = entry["image_id"]
            round_id = entry["round_id"]
            require(image not in dense, f"{source}: image {image} is annotated twice")
        require(isinstance(round_id, int) and round_id > 0, f"{source}: expected a round_id from 1, got {round_id!r}")
        require(((relevance >= 0) & (relevance <= 1)).all(), f"{source}: expected relevances from 0 to 1")
        dense[image] = Annotation(round_id - 1, relevance)
    return dense


# ---------------------------------------------------------------------------------------------------------------------
# Splits


class Split:
    """The dialogs of a parsed file, or those about some `images`. Texts are indices into one table; -1 is empty."""

    features: Features  # after open_features
    types: np.ndarray  # after mark_usual_answers: each round's question type,
    is_usual: np.ndarray  # and (types, texts) whether that type usually gets the answer

    def __init__(self, path: Path, parsed: dict[str, Any], images: Collection[int] | None = None) -> None:
        self.path = path
        self.name: str = parsed["split"].rstrip("0123456789")  # the official files have val2018 and test2018
        self.words: list[str] = json.loads(parsed["words"])
        self.lengths = parsed["lengths"].numpy()  # of each text, in tokens
        self._starts = np.cumsum(self.lengths) - self.lengths
        self._tokens = parsed["tokens"].numpy()  # of all texts, as indices into `words`
        self._texts = parsed["texts"].numpy()

        image_ids = parsed["image_ids"].numpy()
        chosen = slice(None) if images is None else np.isin(image_ids, list(images))
        rounds = parsed["rounds"].numpy()[chosen]
        self.image_ids = image_ids[chosen]
        self.images = np.array(json.loads(parsed["images"]))[chosen] if "images" in parsed else self.image_ids
        self.captions = np.arange(-len(image_ids) - 1, -1)[chosen]
        self.questions = rounds[:, :, 0]  # (dialogs, rounds)
        self.answers = rounds[:, :, 1]
        self.truth = rounds[:, :, 2]  # the true answer's place among the options
        self.options = rounds[:, :, 3:]  # (dialogs, rounds, options)
        self.is_asked = self.options[:, :, 0] >= 0
        self.dense: dict[int, Annotation] = {}  # by the dialog's index

    def __len__(self) -> int:
        return len(self.image_ids)

    def texts(self) -> list[str]:
        return json.loads(self._texts.tobytes())

    def words_of(self, text: int) -> tuple[str, ...]:
        return tuple(self.words[token].lower() for token in self._tokens[self._starts[text] :][: self.lengths[text]])

    def draw_options(self, count: int, seed: int) -> None:
        self.options, self.truth = own_dialogs.draw_options(self.answers, count, seed)

    def frequent_answers(self, count: int) -> list[str]:
        """The most frequent first."""
        answers, times = np.unique(self.answers[self.answers >= 0], return_counts=True)
        texts = self.texts()
        return [texts[answer] for answer in answers[np.argsort(-times, kind="stable")[:count]]]

    def tokens(self, texts: np.ndarray, word_ids: np.ndarray, length: int) -> np.ndarray:
        """(..., length), given the id of each of `words`. As in the authors' code, the last place is always padding."""
        places = np.arange(length)
        is_real = places < np.minimum(self.lengths[texts], length - 1)[..., None]
        positions = self._starts[texts][..., None] + places
        tokens = np.full(is_real.shape, PAD, np.int32)
        tokens[is_real] = word_ids[self._tokens[positions[is_real]]]
        return tokens

    def items(self) -> list[Item]:
        """Each dialog is known by its image's id and its words."""
        texts = self.texts()
        said = np.column_stack([self.captions, self.questions, self.answers]).tolist()
        items = []
        for index, (image, numbers) in enumerate(zip(self.image_ids.tolist(), said, strict=True)):
            words = "\n".join(texts[number] for number in numbers)
            labels = self.truth[index].tolist(), self.dense[index].relevance.tolist() if index in self.dense else []
            items.append(Item(f"image {image}", f"{words} {labels}", place=f"{image} {words}"))
        return items

    def keep(self, chosen: Sequence[bool]) -> None:
        """Drop the other dialogs. Call it before `open_features`."""
        if all(chosen):
            return  # the arrays stay mapped
        indices = np.flatnonzero(chosen)
        self.dense = {new: self.dense[old] for new, old in enumerate(indices.tolist()) if old in self.dense}
        for name in ("image_ids", "images", "captions", "questions", "answers", "truth", "options", "is_asked"):
            setattr(self, name, getattr(self, name)[indices])

    def option_texts(self) -> np.ndarray:
        """The texts that are an option in any round."""
        is_option = np.zeros(len(self.lengths), bool)
        is_option[self.options] = True
        return np.flatnonzero(is_option)

    def word_counts(self) -> dict[str, int]:
        """In lower case. A text counts each time that it is said in a dialog, and once if it never is."""
        said = np.concatenate([self.questions[self.questions >= 0], self.answers[self.answers >= 0]])
        weights = np.repeat(np.bincount(said, minlength=len(self.lengths)).clip(min=1), self.lengths)
        counts: Counter[str] = Counter()
        for word, count in zip(self.words, np.bincount(self._tokens, weights).astype(int).tolist(), strict=True):
            counts[word.lower()] += count
        return counts

    def require_all(self, present: np.ndarray, what: str) -> None:
        """In each round that a dialog has."""
        present = present | (self.questions < 0)
        dialog, number = np.unravel_index(present.argmin(), present.shape)
        problem = f"round {number + 1} of {present.shape[1]} needs {what}; a file without them suits only --predict"
        require(present.all(), f"{self.path}: image {self.image_ids[dialog]}: {problem}")

    def require_labels(self) -> None:
        self.require_all(self.is_asked & (self.truth >= 0), "answer_options and gt_index")
        labels = np.take_along_axis(self.options, self.truth[:, :, None], axis=2)[:, :, 0]
        if count := np.count_nonzero((labels != self.answers) & (self.answers >= 0)):
            problem = "the option at gt_index, which is the label, is not the answer"
            notes.warning(f"{self.path}: in {count} rounds {problem}")

    def annotate(self, dense: dict[int, Annotation], source: object) -> None:
        self.dense = {index: dense[image] for index, image in enumerate(self.image_ids.tolist()) if image in dense}
        for index, (number, relevance) in self.dense.items():
            fits = number < self.options.shape[1] and relevance.shape == self.options.shape[2:]
            require(fits, f"{source}: image {self.image_ids[index]}: its round or its options are not the dialog's")
        images = self.image_ids[list(self.dense)]
        require(len(set(images)) == len(images), f"{source}: is ambiguous, as several dialogs are about one image")

    def open_features(self, pattern: str, folder: Path, size: int, in_memory: bool) -> None:
        """From the file beside the dialogs or in `folder`. In its name's `pattern`, {split} is this split's name."""
        name = pattern.replace("{split}", self.name)
        path = look_for([self.path.parent, folder], os.path.expanduser(name))
        if not path:
            advice = f"; run python -m tools.features --data {self.path.parent}" if is_own(self.path) else ""
            raise UserError(f"features: {name} is neither beside {self.path} nor in `data`{advice}")
        self.features = Features(path, self.image_ids, size, in_memory, self.images.tolist())


def named_file(key: str, given: str, folder: Path) -> Path | None:
    """What a config's key names, from the current folder or from `folder`."""
    path = look_for([Path(), folder], os.path.expanduser(given)) if given else None
    require(path or not given, f"{key}: {given} is neither here nor in {folder}")
    return path


def find_dialogs(folder: Path, name: str, given: str = "") -> Path | None:
    """The `given` file; else the split's official one, or else the user's own."""
    own = [f"{name}.jsonl", *(["valid.jsonl", "validation.jsonl"] if name == "val" else [])]
    return named_file(f"{name}_json", given, folder) or look_for([folder], f"visdial_1.0_{name}.json", *own)


def dialog_files(folder: Path) -> list[Path]:
    """Its JSON files, but for the word counts and dense annotations."""
    files = list_files(folder)
    lists = [path for path in files if path.suffix.lower() in (".json", ".jsonl")]
    chosen = [path for path in lists if not re.search("dense|counts|^qt_", path.name)]
    note_left_out(folder, sorted(set(files) - set(chosen)), "no dialogs")
    return chosen


def _note_gaps_in_ndcg(val: Split) -> None:
    if not val.dense:
        notes.warning("NDCG needs val's dense annotations")
    if blank := [entry for entry in val.dense.values() if not entry.relevance.any()]:
        notes.warning(f"NDCG leaves out {len(blank)} rounds with no relevant option")


def read_labelled(
    path: Path,
    name: str,
    annotated_only: bool,
    cache: Cache | None = None,
    limit: int | None = None,
    dense_path: Path | None = None,
) -> Split:
    """A split to train on or to score, from its `cache`, or else parsed up to `limit` dialogs.

    Dense annotations, at `dense_path` or beside it, are read for val, and where only annotated dialogs are wanted.
    """
    dense_names = [file.format(split=name) for file in DENSE_FILES]
    dense_path = dense_path or look_for([path.parent], *dense_names)
    require(not (annotated_only and is_own(path)), f"{path}: stage 2 needs the options of a file in VisDial's format")
    require(dense_path or not annotated_only, f"data: stage 2 needs {' or '.join(dense_names)}")
    dense = read_dense(dense_path) if dense_path and (annotated_only or name == "val") else {}
    images = dense if annotated_only else None
    split = Split(path, cache.read() if cache else parse_dialogs(path, limit, images), images)
    require(len(split), f"{dense_path}: annotates none of the dialogs in {path}")
    split.name = name
    split.require_labels()
    split.annotate(dense, dense_path)
    if limit:
        notes.warning(f"overfit: only the first {limit} dialogs of {path} are used")
    elif dense and not len(split.dense) == len(dense) == len(split):
        counts = f"{len(split.dense)} of its {len(dense)} entries belong to the {len(split)} dialogs"
        notes.warning(f"{dense_path}: {counts}")
    if name == "val" and not annotated_only and not is_own(path):
        _note_gaps_in_ndcg(split)
    return split
