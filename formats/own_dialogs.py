"""Dialogs as JSON lines: {"image": PATH, "caption": TEXT, "dialog": [{"question": TEXT, "answer": TEXT}, ...]}."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from formats.errors import as_user_error, notes, require
from formats.text import read_lines


class Dialog(NamedTuple):
    image: str  # from the folder of the file
    caption: str
    rounds: Sequence[tuple[str, str]]  # question and answer


def image_id(image: str) -> int:
    """A number for its path, under which the features are stored."""
    return int.from_bytes(hashlib.blake2b(image.encode(errors="surrogatepass"), digest_size=6).digest())


def _text(value: Any) -> str:
    """In lower case. Exports write an answer such as 2 as a number."""
    if not isinstance(value, str | int | float) or isinstance(value, bool):
        raise TypeError(f"expected a text, got {value!r:.40}")
    return " ".join(str(value).lower().split())


def read_dialogs(path: Path) -> Iterator[Dialog]:
    for source, line in read_lines(path):
        with as_user_error(f"{source}: lacks a key", KeyError), as_user_error(source, ValueError, TypeError):
            entry = json.loads(line)
            require(isinstance(entry, dict), f"{source}: expected one JSON object on each line")
            rounds = [(_text(turn["question"]), _text(turn["answer"])) for turn in entry["dialog"]]
            require(isinstance(entry["image"], str) and entry["image"], f"{source}: expected a path as image")
            require(rounds and all(map(all, rounds)), f"{source}: expected rounds, each with a question and an answer")
            yield Dialog(entry["image"].replace("\\", "/"), _text(entry.get("caption") or ""), rounds)


def as_official(dialogs: Sequence[Dialog], source: object, most_rounds: int) -> dict[str, Any]:
    """In the terms of VisDial's files. A round's only option is its answer, until others are drawn."""
    questions: dict[str, int] = {}
    answers: dict[str, int] = {}
    pieces = []
    for image, caption, rounds in dialogs:
        asked = [questions.setdefault(question, len(questions)) for question, _ in rounds]
        given = [answers.setdefault(answer, len(answers)) for _, answer in rounds]
        rows = np.column_stack([asked, given, np.zeros(len(rounds), int), given]).astype(np.int32)
        pieces += [(image, caption, rows[start : start + most_rounds]) for start in range(0, len(rows), most_rounds)]
    if len(pieces) > len(dialogs):
        notes.warning(f"{source}: after each {most_rounds} rounds, a dialog goes on as a new one")
    return {"questions": list(questions), "answers": list(answers), "pieces": pieces}


def draw_options(answers: np.ndarray, count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Up to `count` distinct options for each of the `answers`, from among them; and its place. -1 is no round."""
    generator = np.random.default_rng(seed)
    pool = generator.permutation(np.unique(answers[answers >= 0])).astype(np.int32)
    count = min(count, len(pool))
    # Steps of a length that shares no factor with the pool's never meet an answer twice.
    steps = np.flatnonzero(np.gcd(np.arange(len(pool)), len(pool)) == 1)
    places = np.zeros(answers.max() + 1, np.int64)
    places[pool] = np.arange(len(pool))
    truth = generator.integers(count, size=answers.shape, dtype=np.int32)
    step = generator.choice(steps, answers.shape)
    options = np.empty((*answers.shape, count), np.int32)
    for column in range(count):
        options[..., column] = pool[(places[answers] + step * (column - truth)) % len(pool)]
    options[answers < 0] = truth[answers < 0] = -1
    return options, truth
