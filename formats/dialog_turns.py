"""Dialogs as batches of tokens, cut into the rounds that one pass of a model answers.

Shapes: B dialogs of up to T rounds, of which R are asked at once; K entries of history; O options; L tokens;
P regions of D features.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from formats.buckets import Texts, bucket_texts, join, trim, with_marks
from formats.dialogs import Split
from formats.errors import require
from formats.words import END, PAD, word_ids


class Layout(NamedTuple):
    """What a model needs of its batches."""

    max_length: int  # questions and answers keep one token fewer, captions one fewer than twice as many
    writes_answers: bool  # they get start and end marks, and in training the true one is the only option
    joins_history: bool  # into one text for each round
    reads_all_questions: bool  # so far, and with their padding
    steps_by_round: bool  # in training, a Turn for each round
    dense: bool  # in training, only the annotated round, with its relevances
    by_question_type: bool  # in training, the usual answers are relevant
    normalises_over_regions: bool


def normalise(regions: Tensor, source: str, over_regions: bool = True) -> Tensor:
    """(P, D). The authors normalise each channel over the regions, not each region; their checkpoints need that."""
    norms = regions.square().sum(0 if len(regions) > 1 else 1).sqrt()
    require(norms.isfinite().all(), f"{source}: its features are not finite")
    return regions / norms.clamp(min=1e-12) if over_regions else regions


class Turn(NamedTuple):
    """The texts and labels of the rounds that one pass of the model answers."""

    asked: Tensor  # (B, R) the rounds, from 0
    questions: Tensor  # (B, R, L); for rva all rounds so far, (B, K, L)
    caption: Tensor  # (B, 1, L)
    history: Texts  # (B, K) the caption, then each question with its answer; for lf, joined up to each round, (B, R)
    answers: Texts | None  # the distinct options, unless they have been encoded beforehand
    options: Tensor  # (B, R, O) rows of those answers
    truth: Tensor  # (B, R) the true answer among the options; -1 past a dialog's end
    relevance: Tensor  # (B, R, O) for P2: from the dense annotations, or 1 for the question type's usual answers
    terms: int  # of which the loss is the mean: rounds, or gen's tokens


class Dialogs(torch.utils.data.Dataset):
    """Splits in the words of a vocabulary. The loader gives a batch's regions once, and a Turn for each step on it."""

    def __init__(self, splits: Sequence[Split], vocabulary: Sequence[str], layout: Layout, training: bool) -> None:
        self.splits = splits
        self.layout = layout
        self.training = training
        shapes = {(split.options.shape[1:], split.features.shape) for split in splits}
        require(len(shapes) == 1, "train_split: the splits differ in their numbers of rounds, options or regions")
        self.word_ids = {split: word_ids(split.words, vocabulary) for split in set(splits)}
        self.rounds = max(int(split.is_asked.sum(1).max()) for split in splits)
        self.steps_per_batch = self.rounds if training and layout.steps_by_round else 1
        if training and layout.writes_answers:
            for split in splits:
                split.require_all(split.answers >= 0, "its answer")

    def __len__(self) -> int:
        return sum(map(len, self.splits))

    def tokens(self, split: Split, texts: np.ndarray, length: int | None = None) -> np.ndarray:
        return split.tokens(texts, self.word_ids[split], length or self.layout.max_length)

    def __getitem__(self, index: int) -> tuple[Tensor, dict[str, np.ndarray]]:
        for split in self.splits:
            if index < len(split):
                break
            index -= len(split)
        regions = normalise(split.features[index], split.features.source(index), self.layout.normalises_over_regions)
        if self.training:  # the starter's extractor leaves zeros where it fails
            require(regions.any(), f"{split.features.source(index)}: its features are all zero")
        # A dialog with fewer rounds to rank than others is filled up with rounds that have no options.
        asked = np.argsort(~split.is_asked[index], kind="stable")[: self.rounds]
        relevance = np.zeros((len(asked), 0), np.float32)
        if self.training and self.layout.dense:
            asked = np.array([split.dense[index].round])
            relevance = split.dense[index].relevance[None]
        options = split.options[index, asked]
        if self.training and self.layout.by_question_type:
            relevance = split.is_usual[split.types[index, asked, None], options].astype(np.float32)
        if self.layout.writes_answers:
            options = with_marks(self.tokens(split, split.answers[index, asked, None] if self.training else options))
        elif self.training:
            options = self.tokens(split, options)
        return regions, {
            "asked": asked,
            "questions": self.tokens(split, split.questions[index]),
            "answers": self.tokens(split, split.answers[index]),
            "caption": self.tokens(split, split.captions[index, None], 2 * self.layout.max_length),
            "options": options,
            "truth": split.truth[index, asked],
            "relevance": relevance,
        }

    def collate(self, samples: Sequence[tuple[Tensor, dict[str, np.ndarray]]]) -> tuple[Tensor, list[Turn]]:
        regions, dialogs = zip(*samples, strict=True)
        arrays = {key: np.stack([dialog[key] for dialog in dialogs]) for key in dialogs[0]}
        questions = arrays["questions"][:, :-1]
        answers = arrays["answers"][:, :-1]
        if self.layout.writes_answers:
            answers = with_marks(answers)
        pairs = join(questions, answers[..., :-1], np.where(questions[..., :1] == PAD, PAD, END))
        arrays["history"] = np.concatenate([arrays["caption"], pairs], axis=1)  # (B, T, 2L)
        columns = np.arange(arrays["asked"].shape[1])
        if self.training and self.steps_per_batch == 1:
            columns = columns[(arrays["truth"] >= 0).any(0)]  # up to the end of the batch's longest dialog
        steps = np.array_split(columns, self.steps_per_batch)
        return default_collate(list(regions)), [self.make_turn(arrays, columns) for columns in steps]

    def make_turn(self, arrays: Mapping[str, np.ndarray], columns: np.ndarray) -> Turn:
        asked = arrays["asked"][:, columns]
        questions = arrays["questions"][:, : asked.max() + 1]
        history = arrays["history"][:, : asked.max() + 1]
        caption = arrays["caption"]
        visible = np.arange(history.shape[1])[:, None] <= asked[:, :, None, None]  # (B, R, K, 1)
        if not self.layout.reads_all_questions:
            questions = trim(np.take_along_axis(questions, asked[:, :, None], axis=1))
            caption = trim(caption)
            history = np.where(visible.any(1), history, PAD)
        if self.layout.joins_history:
            history = join(np.where(visible, history[:, None], PAD).reshape(*asked.shape, -1))
        options = arrays["options"][:, columns]
        answers = None
        truth = arrays["truth"][:, columns]
        terms = int(np.count_nonzero(truth >= 0))
        if self.layout.writes_answers:  # each round starts from another state, so rounds share no answers
            answers = bucket_texts(options, groups=np.arange(asked.size).reshape(*asked.shape, 1))
            terms = int(np.count_nonzero(options[truth >= 0][..., 1:] != PAD))
        elif self.training:
            answers = bucket_texts(options)
        return Turn(
            asked=torch.from_numpy(asked),
            questions=torch.from_numpy(questions.astype(np.int64)),
            caption=torch.from_numpy(caption.astype(np.int64)),
            history=bucket_texts(history),
            answers=answers,
            options=answers.rows if answers else torch.from_numpy(options).long(),
            truth=torch.from_numpy(truth).long(),
            relevance=torch.from_numpy(arrays["relevance"][:, columns]),
            terms=terms,
        )
