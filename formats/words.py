"""Visual Dialog's words: the tokeniser, the vocabulary from a file of word counts, and GloVe's vectors."""

import itertools
import math
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from formats.errors import as_user_error, notes, require
from formats.files import in_either_case
from formats.text import read_json

PAD, START, END, UNKNOWN = range(4)
SPECIAL_WORDS = ["<PAD>", "<S>", "</S>", "<UNK>"]
WORD_COUNTS = "visdial_1.0_word_counts_train.json"


def look_for(folders: Sequence[Path], *names: str) -> Path | None:
    """The first of these files that exists, folder by folder."""
    paths = (in_either_case(folder / name) for folder in folders for name in names)
    return next(filter(os.path.isfile, paths), None)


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


def read_word_counts(path: Path) -> dict[str, int]:
    counts = read_json(path)
    require(isinstance(counts, dict), f"{path}: expected an object of words and their counts")
    for word, count in counts.items():
        require(isinstance(count, int | float) and math.isfinite(count), f"{path}: {word!r} has the count {count!r}")
    return counts


def make_vocabulary(counts: Mapping[str, int], min_count: int) -> list[str]:
    """Ties stay in the order of the file, which the authors' checkpoints depend on."""
    frequent = [word for word, count in counts.items() if count >= min_count]
    return SPECIAL_WORDS + sorted(frequent, key=lambda word: -counts[word])


def word_ids(words: Iterable[str], vocabulary: Sequence[str]) -> np.ndarray:
    """A word that the vocabulary lacks as it is spelt is looked up in lower case."""
    ids = {word: number for number, word in enumerate(vocabulary)}
    return np.array([ids.get(word, ids.get(word.lower(), UNKNOWN)) for word in words], np.int32)


def token_table(texts: Sequence[str], vocabulary: Sequence[str], length: int) -> np.ndarray:
    """(texts, length), of which the last place is always padding."""
    cut = [words[: length - 1] for words in tokenise(texts)]
    table = np.full((len(texts), length), PAD, np.int32)
    table[np.arange(length) < np.array([[len(words)] for words in cut])] = word_ids(itertools.chain(*cut), vocabulary)
    return table


def unknown_share(counts: Mapping[str, int], vocabulary: Sequence[str]) -> float:
    return sum(counts[word] for word in counts.keys() - set(map(str.lower, vocabulary))) / sum(counts.values())


def find_glove(choice: str, folder: Path, size: int, has_counts: bool) -> Path | None:
    """`choice` is a file, `none`, or `auto` for what the folder holds. A .npy file needs the word counts."""
    if choice.lower() == "none":
        return None
    if choice == "auto":
        names = [f"glove.6B.{size}d.txt", "glove.npy"]
        preferred = names[::-1] if has_counts else names
        path = look_for([folder], *preferred)
        if not path:
            notes.warning(f"the embedding starts at random: {folder} holds no {' or '.join(names)}")
            return None
    else:
        path = look_for([folder], choice) or Path(choice)
    is_ordered = has_counts or path.suffix.lower() != ".npy"  # counting again would break ties in another way
    require(is_ordered, f"{path}: its rows are in the order of {WORD_COUNTS}, which is absent")
    return path.expanduser()


def _read_vectors(path: Path, wanted: Collection[str], size: int) -> dict[str, np.ndarray]:
    vectors = {}
    with as_user_error(path, OSError), path.open(encoding="utf-8-sig", errors="surrogateescape") as lines:
        for number, line in enumerate(lines, 1):
            require(line.isascii() or not re.search("[\udc80-\udcff]", line), f"{path}:{number}: not UTF-8 text")
            word, *numbers = line.split(maxsplit=1) or [""]
            is_header = number == 1 and len(line.split()) <= size and not word.isalpha()  # word2vec's two counts
            if word not in wanted or word in vectors or is_header:
                continue
            with as_user_error(f"{path}:{number}", ValueError):
                vectors[word] = np.array("".join(numbers).split(), np.float32)
            count = len(vectors[word])
            require(count == size, f"{path}:{number}: has {count} numbers, but embedding_size is {size}")
    require(vectors, f"{path}: has none of the words; expected lines of a word and its numbers, with spaces between")
    return vectors


def read_glove(path: Path, vocabulary: Sequence[str], size: int) -> Tensor:
    """(V, E). Of a text file, the special words get zeros, and <UNK> and the words that it lacks get its `unk`."""
    if path.suffix.lower() == ".npy":
        with as_user_error(path, OSError, ValueError, EOFError):
            table = np.load(path, allow_pickle=False).astype(np.float32)
        require(table.shape == (len(vocabulary), size), f"{path}: is {table.shape}, not {(len(vocabulary), size)}")
    else:
        vectors = _read_vectors(path, {*vocabulary, "unk"}, size)
        unknown: np.ndarray = vectors["unk"] if "unk" in vectors else np.mean(list(vectors.values()), axis=0)
        table = np.stack([vectors.get(word, unknown) for word in vocabulary])
        table[:UNKNOWN] = 0
        notes.warning(f"{path}: has {len(vectors.keys() & vocabulary)} of the {len(vocabulary)} words")
    require(np.isfinite(table).all(), f"{path}: holds numbers that are not finite")
    return torch.from_numpy(table)
