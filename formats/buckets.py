"""Padded token ids for a recurrent network: each distinct text once, in a few buckets of similar length.

Texts are the last axis of an array, with their padding at the end.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from formats.words import END, PAD, START

# A bucket saves arithmetic on padding, and costs a GPU kernel launches for each of its columns. So texts get a new one
# only if they are much shorter than the last, and many.
SHORTER = 0.6
MIN_TEXTS = 256


class Texts(NamedTuple):
    buckets: list[Tensor]  # (n, L) each, cut to its longest text
    groups: list[Tensor]  # (n,) for each bucket: the group that each of its texts belongs to
    rows: Tensor  # (...) where each of the given texts is, counting through all buckets


def join(*texts: np.ndarray) -> np.ndarray:
    """One text after the other, with all the padding at the end."""
    tokens = np.concatenate(texts, axis=-1)
    return np.take_along_axis(tokens, np.argsort(tokens == PAD, axis=-1, kind="stable"), axis=-1)


def with_marks(answers: np.ndarray) -> np.ndarray:
    """<S> answer </S>, cut to the same L."""
    column = (*answers.shape[:-1], 1)
    marked = join(np.full(column, START, np.int32), answers, np.full(column, END, np.int32))
    return marked[..., : answers.shape[-1]]


def trim(tokens: np.ndarray) -> np.ndarray:
    """Cut to the longest text, or to one column if all are empty."""
    return tokens[..., : (tokens != PAD).sum(-1).max(initial=1)]


def distinct_rows(table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """np.unique(table, axis=0, return_inverse=True), but comparing each row's bytes at once, not number by number."""
    table = np.ascontiguousarray(table)
    keys = table.view(f"V{table[0].nbytes}")[:, 0]
    _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return table[first], inverse


def bucket_texts(tokens: np.ndarray, groups: np.ndarray | int = 0) -> Texts:
    """Equal texts (..., L) share a row, unless they are in different `groups`, which broadcast to (...)."""
    *shape, length = tokens.shape
    group_column = np.broadcast_to(groups, shape).reshape(-1).astype(tokens.dtype)
    table, rows = distinct_rows(np.column_stack([group_column, tokens.reshape(-1, length)]))
    lengths = (table[:, 1:] != PAD).sum(1).clip(min=1)
    by_length = lengths.argsort(kind="stable")
    lengths = lengths[by_length]
    cuts: list[int] = []
    stop = len(lengths)
    while (stop := int(np.count_nonzero(lengths <= SHORTER * lengths[stop - 1]))) >= MIN_TEXTS:
        cuts.insert(0, stop)
    parts = np.split(table[by_length], cuts)
    return Texts(
        buckets=[torch.from_numpy(trim(part[:, 1:]).astype(np.int64)) for part in parts],
        groups=[torch.from_numpy(part[:, 0].astype(np.int64)) for part in parts],
        rows=torch.from_numpy(by_length.argsort()[rows].reshape(shape)),
    )
