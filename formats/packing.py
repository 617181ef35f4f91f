"""Token ids packed into rows for a causal transformer: no padding, and shared prefixes only once."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


class PackedTexts(NamedTuple):
    """R rows of L tokens, in each of which up to E texts end."""

    tokens: Tensor  # (R, L)
    positions: Tensor  # (R, L) of each token within its text
    visible: Tensor  # (R, L, L) what each token attends to: itself and those before it in its text
    ends: Tensor  # (R, E) where the row's texts end; padded with 0
    order: Tensor  # each text's index among the R x E ends

    def take(self, rows: Tensor) -> "PackedTexts":
        return PackedTexts(self.tokens[rows], self.positions[rows], self.visible[rows], self.ends[rows], self.order)


def rounded_up(count: int) -> int:
    """By less than an eighth, to one of few values: a GPU's attention plans anew for each shape that it meets."""
    unit = 2 ** max(count.bit_length() - 4, 0)
    return math.ceil(count / unit) * unit


def pad_texts(texts: Sequence[tuple[int, ...]], length: int, pad: int) -> PackedTexts:
    """One in each row, for a tower that reads the `tokens` alone."""
    tokens = torch.tensor([[*text, *[pad] * (length - len(text))] for text in texts])
    unused = tokens[:, :0]
    return PackedTexts(tokens, unused, unused, unused, torch.arange(len(texts)))


def pack_texts(texts: Sequence[tuple[int, ...]], row_length: int, min_rows: int = 1) -> PackedTexts:
    """Texts lie end to end in sorted order. Each leaves out the prefix that it shares with the one before it."""
    length = row_length if all(len(text) <= row_length for text in texts) else 8 * math.ceil(max(map(len, texts)) / 8)
    rows: list[list[tuple[int, int]]] = [[]]  # of (position, token)
    row_ends: list[list[int]] = [[]]
    places = {}  # (row, end) by text
    for before, text in itertools.pairwise([(), *sorted(set(texts))]):
        shared = next((n for n, token in enumerate(before) if token != text[n]), len(before))
        if len(rows[-1]) + len(text) - shared > length:
            shared = 0
            rows.append([])
            row_ends.append([])
        rows[-1] += enumerate(text[shared:], shared)
        places[text] = (len(rows) - 1, len(row_ends[-1]))
        row_ends[-1].append(len(rows[-1]) - 1)
    for _ in range(max(rounded_up(len(rows)), min_rows) - len(rows)):
        rows.append([])
        row_ends.append([])
    if len(rows) == 1:
        length = max(len(rows[0]), 1)
    padded = np.array([row + [(0, 0)] * (length - len(row)) for row in rows])  # (R, L, 2)
    positions, tokens = padded.transpose(2, 0, 1).copy()
    most_ends = max(map(len, row_ends))
    ends = np.array([row + [0] * (most_ends - len(row)) for row in row_ends], np.int64)
    # A token is visible until another takes its position, or an earlier one.
    is_replaced = np.logical_or.accumulate(np.tril(positions[:, :, None] <= positions[:, None], -1), axis=1)
    visible = np.tril(~is_replaced)
    order = np.array([places[text][0] * most_ends + places[text][1] for text in texts], np.int64)
    return PackedTexts(*map(torch.from_numpy, (tokens, positions, visible, ends, order)))
