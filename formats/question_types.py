"""The kinds of questions, by their first words, and the answers that each kind usually gets."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from formats.dialogs import Split
from formats.errors import as_user_error, notes, require
from formats.text import read_json
from formats.words import look_for, tokenise

TYPES = 55  # as in the paper
Opening = tuple[str, ...]


def _types_of(split: Split, openings: Sequence[Opening]) -> np.ndarray:
    """(dialogs, rounds). A question has the last opening that it begins with, or else the last of all."""
    numbers = {opening: number for number, opening in enumerate(openings)}
    lengths = set(map(len, openings))
    questions, places = np.unique(split.questions, return_inverse=True)
    types = []
    for question in questions:
        begun = (split.words_of(question)[:length] for length in lengths)
        types.append(max((numbers[words] for words in begun if words in numbers), default=len(openings) - 1))
    return np.array(types)[places].reshape(split.questions.shape)


def _derive(train: Split, min_count: int) -> tuple[list[Opening], list[set[str]]]:
    """The most frequent first two words, and one type for the rest. A type's answers were given `min_count` times."""
    counts: Counter[Opening] = Counter()
    for question, count in zip(*np.unique(train.questions[train.is_asked], return_counts=True), strict=True):
        counts[train.words_of(question)[:2]] += count
    openings = [opening for opening, _ in counts.most_common(TYPES - 1)] + [("<other>",)]
    said = np.column_stack([_types_of(train, openings)[train.is_asked], train.answers[train.is_asked]])
    pairs, times = np.unique(said, axis=0, return_counts=True)
    texts = train.texts()
    usual: list[set[str]] = [set() for _ in openings]
    for kind, answer in pairs[times >= min_count]:
        usual[kind].add(texts[answer])
    return openings, usual


def _read_authors(counts: Path, scores: Path, train: Split) -> tuple[list[Opening], list[set[str]]]:
    """Their answers are indices into the official training file's."""
    require(
        train.name == "train", f"{scores}: its numbers are those of the training file; move it away for {train.name}"
    )
    texts = train.texts()
    with as_user_error(f"{scores}: not the answers for {counts.name}", KeyError, TypeError, ValueError, IndexError):
        names = list(read_json(counts))
        by_name = read_json(scores)
        return list(map(tuple, tokenise(names))), [{texts[int(index)] for index in by_name[name]} for name in names]


def mark_usual_answers(splits: Sequence[Split], min_count: int) -> None:
    """Give each split its `types` and `is_usual`: by the authors' files beside the first, or by its dialogs."""
    train = splits[0]
    counts, scores = (look_for([train.path.parent], name) for name in ("qt_count.json", "qt_scores.json"))
    openings, usual = _read_authors(counts, scores, train) if counts and scores else _derive(train, min_count)
    origin = scores if counts and scores else train.path
    notes.warning(f"{len(openings)} question types with {sum(map(len, usual))} usual answers, from {origin}")
    for split in splits:
        texts = split.texts()
        split.types = _types_of(split, openings)
        split.is_usual = np.array([np.fromiter(map(answers.__contains__, texts), bool) for answers in usual])
