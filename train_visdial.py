"""Visual Dialog: rank 100 answers to a question about an image, given the dialog so far. Manual: docs/visdial.md.

Qi, Niu, Huang and Zhang, "Two Causal Principles for Improving Visual Dialog", CVPR 2020, with code at
github.com/simpleshinobu/visdial-principles. The task and the starter's models are by Das et al. (CVPR 2017).

  torchrun --nproc-per-node=2 train_visdial.py --config visdial --opts data=/datasets/visdial
  python train_visdial.py --config visdial_dense --weights runs/visdial/best_mrr.pt --opts data=...
  python train_visdial.py --predict /datasets/visdial/visdial_1.0_test.json --weights runs/visdial_dense/last.pt

Shapes: B dialogs of up to T rounds, of which R are asked at once; K entries of history; O options; L tokens;
P regions of D features; E is the size of a word's embedding, and H that of an LSTM's state.
"""

import argparse
import contextlib
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR, LRScheduler
from torch.utils.data import default_collate

import common
from common import Amount, BelowOne, Count, print0
from formats import dialog_ranks, visdial_weights, words
from formats.buckets import Texts, bucket_texts, distinct_rows, join, trim, with_marks
from formats.census import Census
from formats.checkpoints import is_ours
from formats.config import describe_keys
from formats.dialogs import Cache, Split, dialog_files, find_dialogs, read_labelled
from formats.errors import UserError, require
from formats.words import END, PAD, UNKNOWN, WORD_COUNTS


@dataclass
class Config(common.RunConfig):
    # The paper's first stage. RunConfig holds the keys for hardware, logging and saving.
    batch_size: Count = 128  # dialogs per optimizer step, over all processes
    micro_batch_size: Count = 128  # the most dialogs one process holds at once; more of them share more options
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

    @staticmethod
    def model_keys() -> set[str]:
        sizes = {"embedding_size", "hidden_size", "layers", "feature_size"}
        return {"encoder", "p1", "decoder", "min_count", "max_length", *sizes}

    def free_keys(self) -> set[str]:
        return super().free_keys() | {"glove", "in_memory", "cache_folder"}

    @property
    def dense(self) -> bool:
        return self.loss != "ce"


# ---------------------------------------------------------------------------------------------------------------------
# Data: dialogs as tokens, in the workers


def shared_cache(path: Path, cfg: Config) -> Cache:
    """Rank 0 parses the file while the others wait. They do so themselves only if they do not share its folder."""
    cache = Cache(path, Path(cfg.cache_folder).expanduser())
    if common.is_main_process():
        with contextlib.suppress(UserError):  # `read` raises it again, on all ranks
            cache.fill()
    common.gather_objects(None)
    return cache


def read_split(cfg: Config, name: str, annotated_only: bool = False, tested_by: Census | None = None) -> Split:
    """As a test set, it lacks the dialogs that were trained on."""
    path = find_dialogs(cfg.require_data(), name)
    if cfg.overfit:
        split = read_labelled(path, name, annotated_only, limit=5)
    else:
        split = read_labelled(path, name, annotated_only, cache=shared_cache(path, cfg))
    if tested_by:
        split.keep(tested_by.add_test(split.items(), path, by_protocol="val" in cfg.train_split))
    split.open_features(cfg.features, cfg.data_path, cfg.feature_size, cfg.in_memory)
    return split


def normalise(regions: Tensor, source: str) -> Tensor:
    """(P, D). The authors normalise each channel over the regions, not each region; their checkpoints need that."""
    norms = regions.square().sum(0 if len(regions) > 1 else 1).sqrt()
    require(norms.isfinite().all(), f"{source}: its features are not finite")
    return regions / norms.clamp(min=1e-12)


class Turn(NamedTuple):
    """The texts and labels of the rounds that one pass of the model answers."""

    asked: Tensor  # (B, R) the rounds, from 0
    questions: Tensor  # (B, R, L); for rva all rounds so far, (B, K, L)
    caption: Tensor  # (B, 1, L)
    history: Texts  # (B, K) the caption, then each question with its answer; for lf, joined up to each round, (B, R)
    answers: Texts | None  # the distinct options, unless they have been encoded beforehand
    options: Tensor  # (B, R, O) rows of those answers
    truth: Tensor  # (B, R) the true answer among the options
    relevance: Tensor  # (B, O) in stage 2
    terms: int  # of which the loss is the mean: rounds, or gen's tokens


class Batch(NamedTuple):
    regions: Tensor  # (B, P, D)
    turn: Turn


class Dialogs(torch.utils.data.Dataset):
    """Splits in the words of a vocabulary. The loader gives a batch's regions once, and a Turn for each step on it."""

    def __init__(self, splits: Sequence[Split], vocabulary: Sequence[str], cfg: Config, training: bool) -> None:
        self.splits = splits
        self.cfg = cfg
        self.training = training
        shapes = {(split.options.shape[1:], split.features.shape) for split in splits}
        require(len(shapes) == 1, "train_split: the splits differ in their numbers of rounds, options or regions")
        ids = {word: number for number, word in enumerate(vocabulary)}
        self.word_ids = {split: np.array([ids.get(word, UNKNOWN) for word in split.words]) for split in splits}
        self.rounds = max(int(split.is_asked.sum(1).max()) for split in splits)
        by_round = cfg.step_per == "round" or (cfg.step_per == "auto" and cfg.encoder not in ("lf", "rva"))
        self.steps_per_batch = self.rounds if training and by_round and not cfg.dense else 1
        if training and cfg.decoder == "gen":
            for split in splits:
                split.require_all(split.answers >= 0, "its answer")

    def __len__(self) -> int:
        return sum(map(len, self.splits))

    def tokens(self, split: Split, texts: np.ndarray, length: int | None = None) -> np.ndarray:
        return split.tokens(texts, self.word_ids[split], length or self.cfg.max_length)

    def __getitem__(self, index: int) -> tuple[Tensor, dict[str, np.ndarray]]:
        for split in self.splits:
            if index < len(split):
                break
            index -= len(split)
        regions = normalise(split.features[index], split.features.source(index))
        if self.training:  # the starter's extractor leaves zeros where it fails
            require(regions.any(), f"{split.features.source(index)}: its features are all zero")
        # A dialog with fewer rounds to rank than others is filled up with rounds that have no options.
        asked = np.argsort(~split.is_asked[index], kind="stable")[: self.rounds]
        relevance = np.zeros(0, np.float32)
        if self.training and self.cfg.dense:
            asked = np.array([split.dense[index].round])
            relevance = split.dense[index].relevance
        options = split.options[index, asked]
        if self.cfg.decoder == "gen":
            options = with_marks(self.tokens(split, split.answers[index, asked, None] if self.training else options))
        elif self.training:
            options = self.tokens(split, options)
        return regions, {
            "asked": asked,
            "questions": self.tokens(split, split.questions[index]),
            "answers": self.tokens(split, split.answers[index]),
            "caption": self.tokens(split, split.captions[index, None], 2 * self.cfg.max_length),
            "options": options,
            "truth": split.truth[index, asked],
            "relevance": relevance,
        }

    def collate(self, samples: Sequence[tuple[Tensor, dict[str, np.ndarray]]]) -> tuple[Tensor, list[Turn]]:
        regions, dialogs = zip(*samples, strict=True)
        arrays = {key: np.stack([dialog[key] for dialog in dialogs]) for key in dialogs[0]}
        questions = arrays["questions"][:, :-1]
        answers = arrays["answers"][:, :-1]
        if self.cfg.decoder == "gen":
            answers = with_marks(answers)
        pairs = join(questions, answers[..., :-1], np.where(questions[..., :1] == PAD, PAD, END))
        arrays["history"] = np.concatenate([arrays["caption"], pairs], axis=1)  # (B, T, 2L)
        steps = np.array_split(np.arange(arrays["asked"].shape[1]), self.steps_per_batch)
        return default_collate(list(regions)), [self.make_turn(arrays, columns) for columns in steps]

    def make_turn(self, arrays: Mapping[str, np.ndarray], columns: np.ndarray) -> Turn:
        asked = arrays["asked"][:, columns]
        questions = arrays["questions"][:, : asked.max() + 1]
        history = arrays["history"][:, : asked.max() + 1]
        caption = arrays["caption"]
        visible = np.arange(history.shape[1])[:, None] <= asked[:, :, None, None]  # (B, R, K, 1)
        if self.cfg.encoder != "rva":  # it reads all rounds so far, and its BatchNorm counts their padding
            questions = trim(np.take_along_axis(questions, asked[:, :, None], axis=1))
            caption = trim(caption)
            history = np.where(visible.any(1), history, PAD)
        if self.cfg.encoder == "lf":
            history = join(np.where(visible, history[:, None], PAD).reshape(*asked.shape, -1))
        options = arrays["options"][:, columns]
        answers = None
        terms = asked.size
        if self.cfg.decoder == "gen":  # each round starts from another state, so rounds share no answers
            answers = bucket_texts(options, groups=np.arange(asked.size).reshape(*asked.shape, 1))
            terms = int(np.count_nonzero(options[..., 1:] != PAD))
        elif self.training:
            answers = bucket_texts(options)
        return Turn(
            asked=torch.from_numpy(asked),
            questions=torch.from_numpy(questions.astype(np.int64)),
            caption=torch.from_numpy(caption.astype(np.int64)),
            history=bucket_texts(history),
            answers=answers,
            options=answers.rows if answers else torch.from_numpy(options).long(),
            truth=torch.from_numpy(arrays["truth"][:, columns]).long(),
            relevance=torch.from_numpy(arrays["relevance"]),
            terms=terms,
        )


# ---------------------------------------------------------------------------------------------------------------------
# Model: shared pieces


class Text(NamedTuple):
    state: Tensor  # (B, R, H) after the last token
    outputs: Tensor  # (B, R, L, H) after each; zero in the padding
    words: Tensor  # (B, R, L, E) their embeddings
    is_real: Tensor  # (B, R, L)


class TextLSTM(nn.LSTM):
    """For texts that are padded at the end. Padding cannot change the states before it, so nothing is packed.

    nn.LSTM's kernel runs one layer and direction at a time: its backward direction would start in the padding, and
    cuDNN's dropout between layers makes the host wait whenever the seed is set, as it is in each step.
    """

    def __init__(self, cfg: Config, bidirectional: bool = False) -> None:
        super().__init__(cfg.embedding_size, cfg.hidden_size, cfg.layers, bidirectional=bidirectional)
        self.between_layers = nn.Dropout(cfg.dropout)

    def cast_weights(self) -> dict[str, list[Tensor]]:
        """By layer and direction, each in one buffer as cuDNN wants. Autocast would give it fp16, even in bf16 runs."""
        cast = {}
        ways = ["", "_reverse"] if self.bidirectional else [""]
        for name in (f"l{layer}{way}" for layer in range(self.num_layers) for way in ways):
            weights = [getattr(self, f"{kind}_{name}") for kind in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")]
            parts = to_autocast_dtype(nn.utils.parameters_to_vector(weights)).split([w.numel() for w in weights])
            cast[name] = [part.view_as(weight) for part, weight in zip(parts, weights, strict=True)]
        return cast

    def outputs(
        self, x: Tensor, is_real: Tensor, weights: Mapping[str, list[Tensor]], start: Tensor | None = None
    ) -> Tensor:
        """(n, L, E) -> the top layer's (n, L, H), or 2H. Every layer begins with the state `start` (n, H), or zeros."""
        x = to_autocast_dtype(x)
        cell = x.new_zeros(1, len(x), self.hidden_size)
        state = (cell if start is None else start[None].to(x.dtype), cell)
        for layer in range(self.num_layers):
            inputs = self.between_layers(x) if layer else x
            x = lstm_layer(inputs, state, weights[f"l{layer}"])
            if self.bidirectional:
                backward = lstm_layer(reverse_texts(inputs, is_real), state, weights[f"l{layer}_reverse"])
                x = cat(x, reverse_texts(backward, is_real))
        return x

    def final_state(self, outputs: Tensor, is_real: Tensor) -> Tensor:
        """The output at the last token, and the backward direction's at the first. An empty text has zeros."""
        last = (is_real.sum(1) - 1).clamp(min=0)
        state = outputs.gather(1, last[:, None, None].expand(-1, 1, self.hidden_size))[:, 0]
        if self.bidirectional:
            state = cat(state, outputs[:, 0, self.hidden_size :])
        return torch.where(is_real[:, :1], state, 0)

    def summarise(self, embed: nn.Embedding, texts: Texts) -> Tensor:
        """The final state of each text, in the shape of `texts.rows`."""
        weights = self.cast_weights()
        states = []
        for tokens in texts.buckets:
            is_real = tokens != PAD
            states.append(self.final_state(self.outputs(embed(tokens), is_real, weights), is_real))
        return take(torch.cat(states), texts.rows)

    def read(self, embed: nn.Embedding, tokens: Tensor) -> Text:
        embedded = embed(tokens)
        is_real = tokens != PAD
        outputs = self.outputs(embedded.flatten(0, 1), is_real.flatten(0, 1), self.cast_weights())
        state = self.final_state(outputs, is_real.flatten(0, 1)).unflatten(0, tokens.shape[:2])
        outputs = torch.where(is_real[..., None], outputs.unflatten(0, tokens.shape[:2]), 0)
        return Text(state.float(), outputs, embedded, is_real)


def lstm_layer(x: Tensor, state: tuple[Tensor, Tensor], weights: list[Tensor]) -> Tensor:
    options: dict[str, Any] = {"has_biases": True, "num_layers": 1, "dropout": 0, "bidirectional": False}
    with common.full_precision(x.device):  # all is cast already
        return torch.lstm(x, state, weights, train=torch.is_grad_enabled(), batch_first=True, **options)[0]


def reverse_texts(x: Tensor, is_real: Tensor) -> Tensor:
    """(n, L, size) with each text backwards, and its padding still at the end."""
    places = (is_real.sum(1, keepdim=True) - 1 - torch.arange(x.shape[1], device=x.device)) % x.shape[1]
    return x.gather(1, places[:, :, None].expand_as(x))


def to_autocast_dtype(x: Tensor) -> Tensor:
    kind = x.device.type
    is_on = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return x.to(torch.get_autocast_dtype(kind)) if is_on else x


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
    return torch.arange(turn.history.rows.shape[1], device=turn.asked.device) <= turn.asked[:, :, None]


class Linear(nn.Linear):
    """With the authors' initial weights, and with dropout on its input."""

    def __init__(self, inputs: int, outputs: int, dropout: float = 0) -> None:
        super().__init__(inputs, outputs)
        self.dropout = nn.Dropout(dropout)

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
        self.head = Linear(cfg.hidden_size, 1, cfg.dropout_fc)
        self.product = product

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
        self.question_rnn = TextLSTM(cfg)
        self.history_rnn = TextLSTM(cfg)
        self.project = Linear(D, H)
        self.dropout = nn.Dropout(cfg.dropout)
        self.head = nn.Linear(H, 1)
        self.fusion = Linear(D + 2 * H, H, cfg.dropout)

    def forward(self, embed: nn.Embedding, regions: Tensor, turn: Turn) -> Tensor:
        q = self.question_rnn.read(embed, turn.questions).state
        h = self.history_rnn.summarise(embed, turn.history)
        keys = self.project(regions)
        v = attend(self.head(self.dropout(q.to(keys.dtype)[:, :, None] * keys)).squeeze(-1), regions)
        return self.fusion(cat(v, q, h)).tanh()


class EnhancedLateFusion(nn.Module):
    """The paper's LF. With P1, history reaches the output only through the two weights of `image_gate`."""

    def __init__(self, cfg: Config) -> None:
        super().__init__()
        E, H, D = cfg.embedding_size, cfg.hidden_size, cfg.feature_size
        d = cfg.dropout_fc
        self.question_rnn = TextLSTM(cfg)
        self.history_rnn = TextLSTM(cfg)
        self.caption_rnn = TextLSTM(cfg)
        self.history_pool = Pool(cfg, H, H, dropout=d)
        self.caption_pool = Pool(cfg, H, H, H, dropout=d)
        self.question_pool = Pool(cfg, H, H, H, dropout=d)
        self.caption_out = Linear(E, H, d)
        self.question_out = Linear(E, H, d)
        self.image_by_question = Pool(cfg, D, 2 * H, dropout=d, product=True)
        self.image_by_caption = Pool(cfg, D, 2 * H, dropout=d, product=True)
        self.image_gate = nn.Sequential(Linear(2 * H, H, d), nn.LeakyReLU(), Linear(H, 2, d), nn.LeakyReLU())
        self.fusion_gate = nn.Sequential(Linear(2 * H, H, d), nn.LeakyReLU(), Linear(H, 3, d), nn.LeakyReLU())
        self.image_out = Linear(D, H, d) if cfg.p1 else None
        self.fusions = nn.ModuleList(Linear(3 * H + D, H, d) for _ in range(3))

    def forward(self, embed: nn.Embedding, regions: Tensor, turn: Turn) -> Tensor:
        question = self.question_rnn.read(embed, turn.questions)
        caption = self.caption_rnn.read(embed, turn.caption)
        q = question.state
        c = caption.state
        history = self.history_rnn.summarise(embed, turn.history)[:, None]

        def words_of(text: Text, pool: Pool, guide: Tensor) -> Tensor:
            return pool(text.outputs, guide, c, values=text.words, visible=text.is_real)

        hq = self.history_pool(history, q, visible=seen(turn))
        cq = self.caption_out(words_of(caption, self.caption_pool, q))
        ch = self.caption_out(words_of(caption, self.caption_pool, hq))
        qa = self.question_out(words_of(question, self.question_pool, q))
        vq = self.image_by_question(regions, cat(q, qa))
        vc = self.image_by_caption(regions, cat(c.expand_as(q), cq))
        v = attend(self.image_gate(cat(qa, ch)), torch.stack([vq, vc], dim=2))
        z = cat(q, qa, v, q * self.image_out(v) if self.image_out else hq)
        fused = torch.stack([F.leaky_relu(fusion(z)) for fusion in self.fusions], dim=2)
        return attend(self.fusion_gate(cat(q, qa)), fused)


class HCIAE(nn.Module):
    """History-conditioned image attention (Lu et al., NeurIPS 2017). With P1, the caption is all its history."""

    def __init__(self, cfg: Config) -> None:
        super().__init__()
        H, D = cfg.hidden_size, cfg.feature_size
        self.question_rnn = TextLSTM(cfg)
        self.history_rnn = TextLSTM(cfg)
        self.history_pool = None if cfg.p1 else Pool(cfg, H, H)
        self.image_pool = Pool(cfg, D, H, H)
        self.fusion = Linear(H + D if cfg.p1 else 2 * H + D, H, cfg.dropout_fc)

    def forward(self, embed: nn.Embedding, regions: Tensor, turn: Turn) -> Tensor:
        q = self.question_rnn.read(embed, turn.questions).state
        if not self.history_pool:
            v = self.image_pool(regions, q, self.history_rnn.read(embed, turn.caption).state)
            return self.fusion(cat(q, v)).tanh()
        hq = self.history_pool(self.history_rnn.summarise(embed, turn.history)[:, None], q, visible=seen(turn))
        return self.fusion(cat(q, hq, self.image_pool(regions, q, hq))).tanh()


class CoAttention(nn.Module):
    """Image, history, question and image again attend in turn (Wu et al., CVPR 2018)."""

    def __init__(self, cfg: Config) -> None:
        super().__init__()
        H, D = cfg.hidden_size, cfg.feature_size
        self.p1 = cfg.p1
        self.question_rnn = TextLSTM(cfg)
        self.history_rnn = TextLSTM(cfg)
        self.first_image_pool = Pool(cfg, D, H)
        self.image_pool = Pool(cfg, D, H, H)
        self.history_pool = Pool(cfg, H, H, D)
        self.question_pool = Pool(cfg, H, H, D)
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
        self.norm.train(self.training and len(rows) > 1)  # a last batch of one dialog has no statistics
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
        E, H, D = cfg.embedding_size, cfg.hidden_size, cfg.feature_size
        d = cfg.dropout_fc
        self.p1 = cfg.p1
        self.question_rnn = TextLSTM(cfg, bidirectional=True)
        self.history_rnn = TextLSTM(cfg, bidirectional=True)
        self.refer_summary = WordSummary(cfg)
        self.answer_summary = WordSummary(cfg)
        self.region_keys = Block(D, H, d)
        self.region_guide = Block(E, H, d)
        self.region_head = Linear(H, 1, d)
        self.infer = nn.Sequential(Block(E, H, d), Linear(H, 2, d))
        self.pair_history = Block(2 * H, H, d)
        self.pair_question = Block(2 * H, H, d)
        self.pair = nn.Sequential(Linear(2 * H, H, d), Linear(H, 1, d))
        self.image_gate = Linear(E, D, d)
        if cfg.p1:
            self.image_out = Block(D, 2 * H, d)
            self.question_out = Block(2 * H, 2 * H, d)
        self.fusion = Linear(D + 4 * H, 4 * H, d)
        self.fusion_gate = Linear(2 * H, 4, d)

    def look(self, regions: Tensor, words: Tensor) -> Tensor:  # (B, K, P)
        matches = unit(self.region_keys(regions) * self.region_guide(words)[:, :, None])
        return self.region_head(matches).squeeze(-1).float().softmax(-1)

    def choose(self, logits: Tensor) -> Tensor:
        if self.training:
            return F.gumbel_softmax(logits, hard=True)
        return torch.zeros_like(logits).scatter_(-1, logits.argmax(-1, keepdim=True), 1)

    def forward(self, embed: nn.Embedding, regions: Tensor, turn: Turn) -> Tensor:
        question = self.question_rnn.read(embed, turn.questions)
        caption = self.question_rnn.read(embed, turn.caption)
        history = self.history_rnn.summarise(embed, turn.history)  # (B, K, 2H)
        q = question.state
        rounds = q.shape[1]
        reference = self.refer_summary(question)
        pairs = torch.broadcast_tensors(self.pair_history(history)[:, None], self.pair_question(q)[:, :, None])
        earlier = torch.ones(rounds, rounds, dtype=torch.bool, device=q.device).tril()
        pair_logits = hide(self.pair(cat(*pairs)).squeeze(-1), earlier)  # (B, K, K)
        vague_logits = self.infer(reference).float()
        partner = self.choose(pair_logits)
        is_vague = self.choose(vague_logits)
        mix = vague_logits.softmax(-1)

        direct = self.look(regions, reference)
        weights = self.look(regions, self.refer_summary(caption))
        for t in range(rounds):  # weights (B, t + 1, P) has the caption's, then each earlier round's
            past = (partner[:, t, : t + 1, None] * weights).sum(1)
            recalled = mix[:, t, :1] * direct[:, t] + mix[:, t, 1:] * past
            now = is_vague[:, t, :1] * direct[:, t] + is_vague[:, t, 1:] * recalled
            weights = torch.cat([weights, now[:, None]], dim=1)

        v = (weights[:, 1:] @ regions[:, 0]) * self.image_gate(self.answer_summary(question)).sigmoid()
        context = self.image_out(v) * self.question_out(q) if self.p1 else attend(pair_logits, history[:, None])
        fused = attend(self.fusion_gate(q), self.fusion(cat(v, q, context)).tanh().unflatten(-1, (4, -1)))
        return fused.take_along_dim(turn.asked[:, :, None], dim=1)


ENCODERS = {
    "lf": LateFusion,
    "lf_enhanced": EnhancedLateFusion,
    "hciae": HCIAE,
    "coatt": CoAttention,
    "rva": RecursiveAttention,
}

# ---------------------------------------------------------------------------------------------------------------------
# Model: decoders. Each scores the options (B, R, O), given the encoder's output.


class Discriminative(nn.Module):
    def __init__(self, cfg: Config) -> None:
        super().__init__()
        self.rnn = TextLSTM(cfg)

    def forward(self, embed: nn.Embedding, encoded: Tensor, turn: Turn, answer_states: Tensor) -> Tensor:
        options = self.rnn.summarise(embed, turn.answers) if turn.answers else take(answer_states, turn.options)
        # Not a matrix product, whose rounding may differ between rows: equal options must tie.
        return (options * encoded.float()[:, :, None]).sum(-1)


class Generative(nn.Module):
    """An option's score is its log-likelihood, </S> included. In training the true answer is the only option."""

    CHUNK = 4096  # tokens whose distributions over the vocabulary are held at once

    def __init__(self, cfg: Config, vocabulary_size: int) -> None:
        super().__init__()
        self.rnn = TextLSTM(cfg)
        self.dropout = nn.Dropout(cfg.dropout)
        self.words = nn.Linear(cfg.hidden_size, vocabulary_size)

    def forward(self, embed: nn.Embedding, encoded: Tensor, turn: Turn, _: Tensor | None) -> Tensor:
        assert turn.answers
        weights = self.rnn.cast_weights()
        log_likelihoods = []
        for tokens, rounds in zip(turn.answers.buckets, turn.answers.groups, strict=True):
            targets = tokens[:, 1:]
            start = take(encoded.flatten(0, 1), rounds)
            outputs = self.rnn.outputs(embed(tokens[:, :-1]), targets != PAD, weights, start)
            chunks = self.dropout(outputs).flatten(0, 1).split(self.CHUNK)
            losses = [
                F.cross_entropy(self.words(chunk).float(), wanted, ignore_index=PAD, reduction="none")
                for chunk, wanted in zip(chunks, targets.flatten().split(self.CHUNK), strict=True)
            ]
            log_likelihoods.append(-torch.cat(losses).view(targets.shape).sum(1))
        return take(torch.cat(log_likelihoods), turn.options)


class VisDial(nn.Module):
    def __init__(self, cfg: Config, vocabulary: Sequence[str]) -> None:
        super().__init__()
        self.cfg = cfg
        self.vocabulary = list(vocabulary)
        self.embed = nn.Embedding(len(vocabulary), cfg.embedding_size, padding_idx=PAD)
        self.encoder = ENCODERS[cfg.encoder](cfg)
        self.decoder = Generative(cfg, len(vocabulary)) if cfg.decoder == "gen" else Discriminative(cfg)

    def forward(self, regions: Tensor, turn: Turn, answer_states: Tensor | None = None) -> Tensor:
        """The options' scores (B, R, O), in fp32."""
        regions = to_autocast_dtype(regions)  # once, and not in each layer that reads them
        return self.decoder(self.embed, self.encoder(self.embed, regions[:, None], turn), turn, answer_states)


def load_model(
    cfg: Config, checkpoint: Mapping[str, Any], source: object, vocabulary: Sequence[str], fresh: Sequence[str] = ()
) -> VisDial:
    """From our checkpoint or the authors'."""
    model = VisDial(cfg, vocabulary)
    state = visdial_weights.read_weights(checkpoint, source, cfg.encoder, bool(cfg.p1), len(vocabulary))
    common.load_weights(model, state, f"{source} as encoder={cfg.encoder} p1={cfg.p1} decoder={cfg.decoder}", fresh)
    return model


# ---------------------------------------------------------------------------------------------------------------------
# Loss


def dense_loss(scores: Tensor, truth: Tensor, relevance: Tensor, cfg: Config) -> Tensor:
    """Principle 2: each dialog's loss (B,), of the scores and relevances (B, O) of its annotated round."""
    ce = cfg.ce_weight * F.cross_entropy(scores, truth, reduction="none")
    options = scores.shape[1]
    log_yes = F.logsigmoid(scores)
    log_no = F.logsigmoid(-scores)
    if cfg.loss == "r0":  # regression
        return (ce + (scores.sigmoid() - relevance).square().sum(1)) / (1 + options)
    if cfg.loss == "r1":  # weighted softmax
        return (ce - (relevance * scores.log_softmax(1)).sum(1)) / (1 + (relevance != 0).sum(1))
    if cfg.loss == "r2":  # binary sigmoid
        return (ce - ((1 + relevance) * (relevance * log_yes + (1 - relevance) * log_no)).sum(1)) / options
    if cfg.loss == "r3":  # ranking: a good option against all of a lower grade. Exactly 0.4 and 0.8 are in no grade.
        graded = torch.stack([relevance > 0.8, (relevance > 0.4) & (relevance < 0.8)])  # (2, B, O)
        rivals = hide(scores, torch.stack([relevance < 1, relevance < 0.4])).logsumexp(2, keepdim=True)
        return (ce + torch.where(graded, F.softplus(rivals - scores), 0).sum((0, 2))) / (1 + graded.sum((0, 2)))
    shares = F.normalize(relevance, p=1, dim=1)  # r4: normalised binary sigmoid
    return (ce - 20 * (shares * log_yes + (shares.amax(1, keepdim=True) - shares) * log_no).sum(1)) / options


def compute_losses(outputs: Tensor, batch: Batch, model: VisDial, cfg: Config) -> dict[str, Tensor]:
    """`loss`, and any parts to log, from the scores (B, R, O). They are sums over the turn's `terms`, not means."""
    turn = batch.turn
    if cfg.decoder == "gen":
        return {"loss": -outputs.sum()}
    if cfg.dense:
        return {"loss": dense_loss(outputs[:, 0], turn.truth[:, 0], turn.relevance, cfg).sum()}
    return {"loss": F.cross_entropy(outputs.flatten(0, 1), turn.truth.flatten(), reduction="sum")}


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
        return torch.where(counted, relevance.double() / (order + 1).double().log2(), 0).sum(1)

    return gain(ranks) / gain(rank_options(relevance))


def split_scores(ranks: Tensor, split: Split) -> dict[str, float]:
    """Of all rounds' ranks (dialogs, T, O)."""
    true = ranks.gather(2, torch.from_numpy(split.truth.astype(np.int64))[:, :, None]).double()
    scores = {f"r{k}": 100 * (true <= k).double().mean() for k in (1, 5, 10)}
    scores |= {"mrr": 100 * (1 / true).mean(), "mean_rank": true.mean()}
    dense = {index: entry for index, entry in split.dense.items() if entry.relevance.any()}
    if dense:
        rounds, relevance = zip(*dense.values(), strict=True)
        scores["ndcg"] = 100 * ndcg(ranks[list(dense), list(rounds)], torch.from_numpy(np.stack(relevance))).mean()
    return {name: value.item() for name, value in scores.items()}


def encode_answers(model: VisDial, dataset: Dialogs, device: torch.device) -> tuple[Tensor, Tensor]:
    """The state of each distinct option in a split, and each text's row among those. Ranks share the work."""
    (split,) = dataset.splits
    options = split.option_texts()
    rows = np.zeros(len(split.lengths), np.int64)
    tokens, rows[options] = distinct_rows(dataset.tokens(split, options))
    states = []
    for part in common.rank_batches(tokens, ANSWERS_AT_ONCE):
        states.append(model.decoder.rnn.summarise(model.embed, common.to_device(bucket_texts(part), device)))
    return common.gather_rows(states).to(device), torch.from_numpy(rows).to(device)


def score_options(run: common.Run[Config], model: VisDial, split: Split) -> Tensor:
    """(dialogs, R, O) on the host, for the rounds that have options."""
    dataset = Dialogs([split], model.vocabulary, run.cfg, training=False)
    scores = []
    is_blank = []
    model.eval()
    with run.scoring():
        states, rows = encode_answers(model, dataset, run.device) if run.cfg.decoder == "disc" else (None, None)
        for regions, (turn,) in run.test_batches(dataset, size=math.ceil(run.cfg.micro_batch_size / 4)):
            if rows is not None:
                turn = turn._replace(options=rows[turn.options])
            scores.append(model(regions, turn, states))
            is_blank.append(regions.abs().amax((1, 2)) == 0)
    blank = split.image_ids[common.gather_rows(is_blank).numpy()]
    if len(blank):
        print0(f"{split.features.path}: {len(blank)} images are scored with features of all zeros, such as {blank[:3]}")
    return common.gather_rows(scores)


def evaluate(run: common.Run[Config], model: VisDial, tests: Split) -> dict[str, float]:
    ranks = rank_options(score_options(run, model, tests))
    if common.is_main_process():
        dialog_ranks.write_sample(run.folder.path / "evaluation.txt", tests, ranks)
    return split_scores(ranks, tests)


# ---------------------------------------------------------------------------------------------------------------------
# Prediction


def predict(run: common.Run[Config], args: argparse.Namespace) -> None:
    """For each file of dialogs: EvalAI's submission, and a sample to read."""
    cfg = run.cfg
    files = run.folder.inputs(args.predict, dialog_files)
    require(len({path.stem for path in files}) == len(files), "--predict: two files have the same name")
    model = build_model(run.spec, beside=files[0]).to(run.device)
    results = []
    for path in files:
        try:
            split = Split(path, shared_cache(path, cfg).read())
            split.open_features(cfg.features, cfg.data_path, cfg.feature_size, cfg.in_memory)
        except UserError as error:
            results.append({"file": str(path), "error": str(error)})
            continue
        ranks = rank_options(score_options(run, model, split))
        submission = run.folder.path / f"{split.path.stem}_ranks.json"
        sample = run.folder.path / f"{split.path.stem}_sample.txt"
        if common.is_main_process():
            dialog_ranks.write_submission(submission, split, ranks)
            dialog_ranks.write_sample(sample, split, ranks)
        unknown = words.unknown_share(split.word_counts(), model.vocabulary)
        print0(f"{split.path}: {unknown:.0%} of its words are <UNK>; its features are from {split.features.path}")
        print0(f"ranked {split.is_asked.sum()} rounds; wrote {submission} and {sample}")
        results.append({"file": str(split.path), "submission": str(submission), "sample": str(sample)})
    run.folder.write_predictions(results)


# ---------------------------------------------------------------------------------------------------------------------
# Training


class Adamax(torch.optim.Adamax):
    """PyTorch's has no fused kernel, so the host would wait to see whether a step is skipped. Here the device sees."""

    _step_supports_amp_scaling = True
    found_inf = torch.zeros(())  # the Updater sets it to 1 for a step that is to change nothing

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            if parameters := [parameter for parameter in group["params"] if parameter.grad is not None]:
                self.update(parameters, group)

    def update(self, parameters: list[Any], group: Mapping[str, Any]) -> None:
        states = [self.state[parameter] for parameter in parameters]
        for parameter, state in zip(parameters, states, strict=True):
            if not state:
                state.update(exp_avg=torch.zeros_like(parameter), exp_inf=torch.zeros_like(parameter))
        means = [state["exp_avg"] for state in states]
        peaks = [state["exp_inf"] for state in states]
        flat = nn.utils.parameters_to_vector(parameter.grad for parameter in parameters)
        gradients = [
            part.view_as(mean) for part, mean in zip(flat.split([m.numel() for m in means]), means, strict=True)
        ]
        if group["weight_decay"]:
            torch._foreach_add_(gradients, parameters, alpha=group["weight_decay"])
        taken = 1 - self.found_inf.to(flat.device)  # a skipped step has no gradient, decays of 1 and a rate of 0
        flat.masked_fill_(taken == 0, 0)
        beta1, beta2 = group["betas"]
        torch._foreach_mul_(means, beta1**taken)
        torch._foreach_add_(means, gradients, alpha=1 - beta1)
        flat.abs_().add_(group["eps"])
        torch._foreach_mul_(peaks, beta2**taken)
        torch._foreach_maximum_(peaks, gradients)
        count = states[0].get("step", 0) + taken  # one for the whole group
        for state in states:
            state["step"] = count
        updates = torch._foreach_div(means, peaks)
        torch._foreach_mul_(updates, group["lr"] * taken / (1 - beta1 ** count.clamp(min=1)))
        torch._foreach_sub_(parameters, updates)


def build_optimizer(model: VisDial, cfg: Config) -> torch.optim.Optimizer:
    return Adamax(model.parameters(), cfg.lr)


def batches_per_epoch(order: common.Order) -> int:
    return math.ceil(order.samples / order.batch_size)  # the last, smaller one is kept


def learning_rate(step: int, order: common.Order, cfg: Config) -> float:
    """It changes with each batch of dialogs, and like the authors' it trails the schedule by one."""
    batch = step * batches_per_epoch(order) // order.steps_per_epoch
    epoch = max(batch - 1, 0) / (order.samples // cfg.batch_size + 1)
    if epoch < cfg.warmup_epochs:
        return cfg.lr * (cfg.warmup_factor + (1 - cfg.warmup_factor) * epoch / cfg.warmup_epochs)
    passed = [milestone for milestone in cfg.milestones if milestone <= epoch]
    return cfg.lr * cfg.gamma ** len(passed)


def build_scheduler(optimizer: torch.optim.Optimizer, order: common.Order, cfg: Config) -> LRScheduler:
    """It scales the rate that each parameter group starts with, and is stepped after every update."""
    return LambdaLR(optimizer, lambda step: learning_rate(step, order, cfg) / (cfg.lr or 1))


def turn_by_turn(batches: Iterator[list[common.MicroBatch]], device: torch.device) -> Iterator[list[common.MicroBatch]]:
    """A batch is moved to the device once, and serves a step for each of its Turns."""
    for on_host in batches:
        loaded = common.to_device(on_host, device)
        for turn in range(len(loaded[0].tensors[1])):
            yield [common.MicroBatch(Batch(regions, turns[turn]), *counts) for (regions, turns), *counts in loaded]


def training_batches(
    run: common.Run[Config], dataset: Dialogs, progress: common.Progress
) -> Iterator[list[common.MicroBatch]]:
    """The micro-batches of each step that is left."""
    order = progress.order
    first_batch, first_turn = divmod(progress.step, dataset.steps_per_batch)

    def keys() -> Iterator[common.BatchKey]:
        for batch in range(first_batch, math.ceil(progress.last_step / dataset.steps_per_batch)):
            epoch, number = divmod(batch, batches_per_epoch(order))
            if number == 0 or batch == first_batch:
                shuffled = order.generator(epoch).permutation(order.samples)
            yield epoch, shuffled[number * order.batch_size :][: order.batch_size].tolist()

    batches = run.training_batches(dataset, keys(), order.parts, progress.unreadable)
    return itertools.islice(turn_by_turn(batches, run.device), first_turn, None)


def train_step(
    model: VisDial,
    updater: common.Updater,
    micro_batches: Sequence[common.MicroBatch],
    cfg: Config,
    log: common.MetricLogger,
) -> None:
    """One optimizer step. Read no tensor's value in here: that would make the host wait for the GPU."""
    local_terms = sum(micro.tensors.turn.terms for micro in micro_batches if micro.size)
    terms = common.all_gather(common.constant([local_terms], updater.device), [1] * common.get_world_size()).sum()
    for micro in updater.accumulate(micro_batches):
        batch: Batch = micro.tensors
        with common.autocast(updater.device, updater.dtype):
            outputs = updater.forward(batch.regions, batch.turn)
        losses = compute_losses(outputs, batch, model, cfg)
        loss = losses["loss"] if cfg.dense else losses["loss"] / terms  # stage 2 takes the sum
        updater.backward(loss, 1 if micro.size else 0)  # the micro-batches' losses add up; a filler has no share
        means = {name: total / batch.turn.terms for name, total in losses.items()}
        log.update(n=batch.turn.terms if micro.size else 0, **means)
    log.update(**updater.rates(), grad_norm=updater.step())


def train(run: common.Run[Config]) -> None:
    cfg = run.cfg
    require(run.spec.weights or not cfg.dense, f"loss: {cfg.loss} tunes a trained model; give stage 1's with --weights")
    splits = [read_split(cfg, name, cfg.dense) for name in ("train", "val") if name in cfg.train_split]
    for split in splits:
        run.census.add_training(split.items())
    tests = read_split(cfg, "val", tested_by=run.census)
    model = build_model(run.spec, splits[0]).to(run.device)
    dataset = Dialogs(splits, model.vocabulary, cfg, training=True)
    order = common.Order(len(dataset), cfg)
    order.steps_per_epoch = batches_per_epoch(order) * dataset.steps_per_batch

    optimizer = build_optimizer(model, cfg)
    scheduler = build_scheduler(optimizer, order, cfg)
    updater = common.Updater(model, optimizer, run.dtype, compile=cfg.compile)
    ema = common.EMA(model, cfg.ema_decay) if cfg.ema else None
    progress = common.Progress(run, order, dataset)
    extra = {"vocabulary": model.vocabulary}
    checkpoints = common.Checkpoints(run, progress, model, ema, updater, scheduler, extra)  # restores them, if resuming
    log = common.Log(run, progress)
    batches = training_batches(run, dataset, progress)

    model.train()
    while True:
        if progress.evaluation_due():  # first, so that a run that was stopped in an evaluation repeats it
            models = common.models_to_score(model, ema)
            scores = {"train_": evaluate(run, model, splits[0])} if cfg.overfit else {}
            scores |= {prefix: evaluate(run, scored, tests) for prefix, scored in models.items()}
            log.write_scores(scores, HEADLINES)
            checkpoints.keep_best(scores, highest=HEADLINES)
            model.train()
        if progress.step >= progress.last_step:
            break

        micro_batches = log.next_batch(batches)
        run.signals.defer()  # until this step is saved
        run.seed_step(progress.step)
        progress.step += 1
        train_step(model, updater, micro_batches, cfg, log)
        scheduler.step()
        if ema:
            ema.update()

        log.end_step()
        if progress.log_due():
            log.write_steps()
        if run.signals.stop_requested():
            break
        if checkpoints.due():
            checkpoints.save()
        progress.unreadable.require_few()

    log.write_steps()
    checkpoints.save()
    log.write_outcome()


def score(run: common.Run[Config]) -> None:
    tests = read_split(run.cfg, "val", tested_by=run.census)
    model = build_model(run.spec).to(run.device)
    run.describe()
    scores = evaluate(run, model, tests)
    print0("  ".join(f"{name}: {value:.2f}" for name, value in scores.items()))
    run.folder.write_metrics(scores)
    print0(f"wrote metrics.json and evaluation.txt in {run.folder.path}")


# ---------------------------------------------------------------------------------------------------------------------
# The start


def new_model(cfg: Config, counts_path: Path | None, split: Split) -> VisDial:
    counts = words.read_word_counts(counts_path) if counts_path else split.word_counts()
    min_count = 1 if cfg.overfit and not counts_path else cfg.min_count
    model = VisDial(cfg, words.make_vocabulary(counts, min_count))
    print0(f"vocabulary: {len(model.vocabulary)} words of {counts_path or split.path}")
    if glove := words.find_glove(cfg.glove, cfg.data_path, cfg.embedding_size, bool(counts_path)):
        model.embed.weight.data.copy_(words.read_glove(glove, model.vocabulary, cfg.embedding_size))
    return model


def build_model(spec: common.Spec[Config], training_set: Split | None = None, beside: Path | None = None) -> VisDial:
    """On the CPU, with this launch's weights or new ones. The word counts are in `data`, or `beside` that file."""
    cfg = spec.cfg
    checkpoint = spec.chosen_checkpoint()
    counts_path = words.look_for([cfg.data_path, beside.parent if beside else cfg.data_path], WORD_COUNTS)
    if training_set and not spec.weights:
        return new_model(cfg, counts_path, training_set)
    if is_ours(checkpoint):
        require("vocabulary" in checkpoint, f"{spec.weights}: is another script's checkpoint")
        spec.require_as_trained("min_count")
        if not spec.fresh:
            spec.require_as_trained("encoder", "p1", "decoder")
        vocabulary = checkpoint["vocabulary"]
    elif counts_path:
        vocabulary = words.make_vocabulary(words.read_word_counts(counts_path), cfg.min_count)
    else:
        raise UserError(f"data: {spec.weights} needs the {WORD_COUNTS} that it was trained with")
    return load_model(cfg, checkpoint, spec.weights, vocabulary, spec.fresh)


def load(weights: str | Path, config: str | Path = "", *opts: str) -> VisDial:
    """A trained model for a notebook, on the CPU. The authors' weights need their `config`."""
    return build_model(common.read_spec(Config, weights, config, opts)).eval()


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=describe_keys(Config), formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--config", type=Path, metavar="FILE", help="a YAML file, or a shipped one's name; checkpoints have theirs")
    add("--opts", nargs="+", action="extend", default=[], metavar="KEY=VALUE", help="override config keys")
    add("--output", type=Path, metavar="DIR", help="the run's folder (default: runs/<config name>)")
    add("--weights", type=Path, metavar="FILE", help="start from, or score, these weights: ours or the authors'")
    add("--resume", type=Path, metavar="FILE", help="continue that run (default: DIR/last.pt when it exists)")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--eval", action="store_true", help="score only; needs no training data")
    mode.add_argument("--predict", type=Path, nargs="+", metavar="FILE", help="rank the options in files of dialogs")
    args = parser.parse_args(argv)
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
