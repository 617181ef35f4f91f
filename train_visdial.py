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
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR, LRScheduler

import common
from common import Amount, BelowOne, Count, Whole, print0
from formats import dialog_ranks, visdial_weights, words
from formats.buckets import Texts, bucket_texts, distinct_rows
from formats.census import Census
from formats.checkpoints import is_ours, read_checkpoint
from formats.config import describe_keys
from formats.dialog_turns import Dialogs, Layout, Turn
from formats.dialogs import Cache, Split, dialog_files, find_dialogs, is_own, named_file, read_labelled
from formats.errors import UserError, require
from formats.question_types import mark_usual_answers
from formats.words import END, PAD, START, UNKNOWN, WORD_COUNTS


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
    min_epoch: Whole = 0  # dialogs; an epoch repeats a smaller training set until it has so many
    loss: Literal["ce", "qt", "r0", "r1", "r2", "r3", "r4"] = "ce"  # P2: question types, or r0 to r4 on dense labels
    ce_weight: Amount = 1  # of the true answer's cross-entropy within those; it protects MRR
    ema_decay: BelowOne = 0.999  # with ema=true, which no published recipe has

    # The model
    encoder: Literal["lf", "lf_enhanced", "hciae", "coatt", "rva"] = "lf_enhanced"  # lf_enhanced is the paper's LF
    p1: bool | Literal["auto"] = "auto"  # principle 1: no direct way from history to answer; auto: on, but lf has none
    decoder: Literal["disc", "gen"] = "disc"  # score an option by its state, or by its likelihood
    shortcut: bool = False  # gen: add the encoder's output to each word's state, which then learns from few dialogs
    dictionary: Literal["none", "alone", "added"] = "none"  # the hidden dictionary scores by itself, or adds a tenth
    embedding_size: Count = 300  # of a word
    hidden_size: Count = 512  # of the LSTMs and the attention
    layers: Count = 2  # of each LSTM
    feature_size: Whole = 2048  # of a region; 0: as in the file
    feature_norm: Literal["regions", "training_set"] = "regions"  # over which each channel is normalised
    dropout: BelowOne = 0.4  # between an LSTM's layers; also the only rate of lf and gen
    dropout_fc: BelowOne = 0.25  # everywhere else
    glove: str = "auto"  # first embedding: GloVe's text file, glove.npy, or none; auto: what `data` holds, else none

    # The data
    train_split: Literal["train", "val", "trainval"] = "train"  # the dialogs to train on; val is the one scored
    train_json: str = ""  # by default visdial_1.0_train.json or train.jsonl in `data`
    val_json: str = ""  # the same; without one, training scores nothing
    train_dense_json: str = ""  # by default beside the dialogs, under its official name
    val_dense_json: str = ""  # the same
    options: Count = 100  # of each round in a .jsonl file, drawn from its answers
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
        require(self.loss == "ce" or self.decoder == "disc", f"loss: {self.loss} needs decoder=disc")
        fits = self.dictionary == "none" or (self.decoder == "disc" and self.encoder != "lf")
        require(fits, "dictionary: needs decoder=disc, and another encoder than lf, which joins the history")

    @staticmethod
    def model_keys() -> set[str]:
        sizes = {"embedding_size", "hidden_size", "layers", "feature_size"}
        return {"encoder", "p1", "decoder", "shortcut", "dictionary", "feature_norm", "min_count", "max_length", *sizes}

    @staticmethod
    def data_keys() -> set[str]:
        return {"train_json", "val_json", "train_dense_json", "val_dense_json"}

    def keys_from_weights(self) -> set[str]:
        return self.model_keys() - {"dictionary"} if self.loss != "ce" and not self.fresh else set()

    def free_keys(self) -> set[str]:
        return super().free_keys() | {"glove", "in_memory", "cache_folder"}

    @property
    def dense(self) -> bool:
        return self.loss.startswith("r")

    @property
    def layout(self) -> Layout:
        by_round = self.step_per == "round" or (self.step_per == "auto" and self.encoder not in ("lf", "rva"))
        return Layout(
            max_length=self.max_length,
            writes_answers=self.decoder == "gen",
            joins_history=self.encoder == "lf",
            reads_all_questions=self.encoder == "rva",
            steps_by_round=by_round and not self.dense,
            dense=self.dense,
            by_question_type=self.loss == "qt",
            normalises_over_regions=self.feature_norm == "regions",
        )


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
    given = cfg.train_json if name == "train" else cfg.val_json
    path = find_dialogs(cfg.data_path if given else cfg.require_data(), name, given)
    if not path:
        raise UserError(f"data: {cfg.data} holds no visdial_1.0_{name}.json or {name}.jsonl; or give {name}_json")
    dense = named_file(f"{name}_dense_json", getattr(cfg, f"{name}_dense_json"), cfg.data_path)
    cache = None if cfg.overfit else shared_cache(path, cfg)
    split = read_labelled(path, name, annotated_only, cache, 5 if cfg.overfit else None, dense)
    if tested_by:
        split.keep(tested_by.add_test(split.items(), path, by_protocol="val" in cfg.train_split))
    return made_ready(split, cfg, needs_options=bool(tested_by) or cfg.overfit or cfg.decoder == "disc")


def made_ready(split: Split, cfg: Config, needs_options: bool = True) -> Split:
    if is_own(split.path) and needs_options:
        split.draw_options(cfg.options, cfg.seed)
        print0(f"{split.path}: {len(split)} dialogs; each round has {split.options.shape[2]} options from its answers")
    split.open_features(cfg.features, cfg.data_path, cfg.feature_size, cfg.in_memory)
    return split


class Batch(NamedTuple):
    regions: Tensor  # (B, P, D)
    turn: Turn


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

    def outputs(self, x: Tensor, is_real: Any, weights: Mapping[str, Any], start: Tensor | None = None) -> Tensor:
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

    def forward(self, encoded: Tensor, options: Tensor) -> Tensor:
        # Not a matrix product, whose rounding may differ between rows: equal options must tie.
        return (options * encoded.float()[:, :, None]).sum(-1)


class Generative(nn.Module):
    """An option's score is its log-likelihood, </S> included. In training the true answer is the only option."""

    CHUNK = 4096  # tokens whose distributions over the vocabulary are held at once

    def __init__(self, cfg: Config, vocabulary_size: int) -> None:
        super().__init__()
        self.shortcut = cfg.shortcut
        self.rnn = TextLSTM(cfg)
        self.dropout = nn.Dropout(cfg.dropout)
        self.words = nn.Linear(cfg.hidden_size, vocabulary_size)

    def states(self, words: Tensor, start: Tensor, weights: Mapping[str, list[Tensor]]) -> Tensor:
        """(n, L, E) and (n, H) -> (n, L, H), from which each next word follows."""
        outputs = self.rnn.outputs(words, None, weights, start)
        return self.dropout(outputs + start[:, None] if self.shortcut else outputs)

    def forward(self, embed: nn.Embedding, encoded: Tensor, turn: Turn) -> Tensor:
        assert turn.answers
        weights = self.rnn.cast_weights()
        log_likelihoods = []
        for tokens, rounds in zip(turn.answers.buckets, turn.answers.groups, strict=True):
            targets = tokens[:, 1:]
            start = take(encoded.flatten(0, 1), rounds)
            chunks = self.states(embed(tokens[:, :-1]), start, weights).flatten(0, 1).split(self.CHUNK)
            losses = [
                F.cross_entropy(self.words(chunk).float(), wanted, ignore_index=PAD, reduction="none")
                for chunk, wanted in zip(chunks, targets.flatten().split(self.CHUNK), strict=True)
            ]
            log_likelihoods.append(-torch.cat(losses).view(targets.shape).sum(1))
        return take(torch.cat(log_likelihoods), turn.options)


class Dictionary(nn.Module):
    """P2's hidden dictionary: an option's prior, from the history alone. It sees neither question nor image."""

    ENTRIES = 100

    def __init__(self, cfg: Config, vocabulary_size: int) -> None:
        super().__init__()
        H = cfg.hidden_size
        self.embed = nn.Embedding(vocabulary_size, cfg.embedding_size, padding_idx=PAD)
        self.history_rnn = TextLSTM(cfg)
        self.option_rnn = TextLSTM(cfg)
        self.entries = nn.Parameter(0.1 * torch.randn(self.ENTRIES, H))
        self.key = Linear(2 * H, H)
        self.dropout = nn.Dropout(cfg.dropout_fc)
        self.entry_keys = Linear(H, H)
        self.head = Linear(H, 1, cfg.dropout_fc)

    def forward(self, turn: Turn, options: Tensor) -> Tensor:
        """The options' states (B, R, O, H) -> their scores."""
        entries = self.history_rnn.summarise(self.embed, turn.history)[:, None]
        history = attend(options.new_zeros(seen(turn).shape), entries, seen(turn))  # the mean of those seen
        keys = self.dropout(self.key(cat(history[:, :, None].expand_as(options), options)))
        entry_keys = self.entry_keys(self.entries)
        # Round by round, as each holds (B, O, entries, H).
        logits = torch.stack([self.head((key[:, :, None] + entry_keys).tanh_()) for key in keys.unbind(1)], 1)
        return (options * (logits.squeeze(-1).float().softmax(-1) @ self.entries)).sum(-1)


class VisDial(nn.Module):
    decoder: Any
    backbone: Mapping[str, str] = {}  # of its features, if tools.features made them

    def __init__(self, cfg: Config, vocabulary: Sequence[str]) -> None:
        super().__init__()
        self.cfg = cfg
        self.vocabulary = list(vocabulary)
        if cfg.dictionary != "alone":
            self.embed = nn.Embedding(len(vocabulary), cfg.embedding_size, padding_idx=PAD)
            self.encoder = ENCODERS[cfg.encoder](cfg)
            self.decoder = Generative(cfg, len(vocabulary)) if cfg.decoder == "gen" else Discriminative(cfg)
        if cfg.dictionary != "none":
            self.dictionary = Dictionary(cfg, len(vocabulary))
        if cfg.feature_norm == "training_set":
            self.feature_mean = nn.Buffer(torch.zeros(cfg.feature_size))
            self.feature_std = nn.Buffer(torch.ones(cfg.feature_size))

    def encode(self, regions: Tensor, turn: Turn) -> Tensor:
        if self.cfg.feature_norm == "training_set":
            regions = (regions - self.feature_mean) / (8 * self.feature_std)  # any larger, they saturate the tanh
        regions = to_autocast_dtype(regions)  # once, and not in each layer that reads them
        return self.encoder(self.embed, regions[:, None], turn)

    def encode_answers(self, answers: Texts) -> Tensor:
        """(..., H) for `disc`, and then as many for the dictionary."""
        states = [] if self.cfg.dictionary == "alone" else [self.decoder.rnn.summarise(self.embed, answers)]
        if self.cfg.dictionary != "none":
            states.append(self.dictionary.option_rnn.summarise(self.dictionary.embed, answers))
        return cat(*states) if len(states) > 1 else states[0]

    def forward(self, regions: Tensor, turn: Turn, answer_states: Any = None) -> Tensor:
        """The options' scores (B, R, O), in fp32. In scoring, `turn.options` are rows of the `answer_states`."""
        if self.cfg.decoder == "gen":
            return self.decoder(self.embed, self.encode(regions, turn), turn)
        encoded = None if self.cfg.dictionary == "alone" else self.encode(regions, turn)
        options = self.encode_answers(turn.answers) if turn.answers else take(answer_states, turn.options)
        if self.cfg.dictionary == "none":
            return self.decoder(encoded, options)
        prior = self.dictionary(turn, options[..., -self.cfg.hidden_size :])
        return prior if encoded is None else self.decoder(encoded, options[..., : self.cfg.hidden_size]) + 0.1 * prior

    def write(self, regions: Tensor, turn: Turn) -> list[int]:
        """For `gen`: the answer in a single round, each time with the likeliest word."""
        start = self.encode(regions, turn)[0]
        tokens = [START]
        while tokens[-1] != END and len(tokens) <= self.cfg.max_length:
            words = self.embed(torch.tensor([tokens], device=start.device))
            logits = self.decoder.words(self.decoder.states(words, start, self.decoder.rnn.cast_weights())[0, -1])
            logits[[PAD, START, UNKNOWN]] = -math.inf
            tokens.append(int(logits.argmax()))
        return [token for token in tokens if token not in (START, END)]


def load_model(
    cfg: Config, checkpoints: Mapping[object, Mapping[str, Any]], vocabulary: Sequence[str], fresh: Sequence[str] = ()
) -> VisDial:
    """From our checkpoint or the authors', by its source. A second one may hold the dictionary."""
    state: dict[str, Tensor] = {}
    for source, checkpoint in checkpoints.items():
        state |= visdial_weights.read_weights(checkpoint, source, cfg.encoder, bool(cfg.p1), len(vocabulary))
    model = VisDial(cfg, vocabulary)
    kind = f"encoder={cfg.encoder} p1={cfg.p1} decoder={cfg.decoder} dictionary={cfg.dictionary}"
    common.load_weights(model, state, f"{' and '.join(map(str, checkpoints))} as {kind}", fresh)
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


def question_type_loss(scores: Tensor, truth: Tensor, is_usual: Tensor, cfg: Config) -> Tensor:
    """Principle 2 without annotations: each round's loss (n,). A usual answer is a target if it ranks well already."""
    ranks = rank_options(scores.detach())
    targets = is_usual * torch.where(ranks <= 10, 1, 0.8) * (ranks <= 20)
    usual = F.binary_cross_entropy_with_logits(scores, targets, reduction="none").mean(1)
    return (cfg.ce_weight * F.cross_entropy(scores, truth, ignore_index=-1, reduction="none") + usual) * (truth >= 0)


def compute_losses(outputs: Tensor, batch: Batch, model: VisDial, cfg: Config) -> dict[str, Tensor]:
    """`loss`, and any parts to log, from the scores (B, R, O). They are sums over the turn's `terms`, not means."""
    scores = outputs.flatten(0, 1)
    truth = batch.turn.truth.flatten()
    if cfg.decoder == "gen":
        return {"loss": -(scores[:, 0] * (truth >= 0)).sum()}
    if cfg.loss != "ce":
        principle_2 = dense_loss if cfg.dense else question_type_loss
        return {"loss": principle_2(scores, truth, batch.turn.relevance.flatten(0, 1), cfg).sum()}
    return {"loss": F.cross_entropy(scores, truth, ignore_index=-1, reduction="sum")}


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
    truth = torch.from_numpy(split.truth.astype(np.int64))[:, : ranks.shape[1], None]
    true = ranks.gather(2, truth.clamp(min=0))[truth >= 0].double()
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
        states.append(model.encode_answers(common.to_device(bucket_texts(part), device)))
    return common.gather_rows(states).to(device), torch.from_numpy(rows).to(device)


def score_options(run: common.Run[Config], model: VisDial, split: Split) -> Tensor:
    """(dialogs, R, O) on the host, for the rounds that have options."""
    split.features.require_backbone(model.backbone, "the model")
    dataset = Dialogs([split], model.vocabulary, model.cfg.layout, training=False)
    scores = []
    is_blank = []
    model.eval()
    with run.scoring():
        states, rows = encode_answers(model, dataset, run.device) if model.cfg.decoder == "disc" else (None, None)
        for regions, (turn,) in run.test_batches(dataset, size=math.ceil(run.cfg.micro_batch_size / 4)):
            if rows is not None:
                turn = turn._replace(options=rows[turn.options])
            scores.append(model(regions, turn, states))
            is_blank.append(regions.abs().amax((1, 2)) == 0)
    blank = split.images[common.gather_rows(is_blank).numpy()]
    if len(blank):
        print0(f"{split.features.path}: {len(blank)} images are scored with features of all zeros, such as {blank[:3]}")
    return common.gather_rows(scores)


def rank_together(run: common.Run[Config], models: Sequence[VisDial], split: Split, blend: bool = False) -> Tensor:
    """By the sum of the models' log-probabilities. In the authors' `blend`, the first only picks the top answer."""
    each = [score_options(run, model, split) for model in models]
    ordering = each[1:] if blend else each
    scores = ordering[0] if len(ordering) == 1 else torch.stack(ordering).log_softmax(-1).sum(0)
    return rank_options(scores.masked_fill(rank_options(each[0]) == 1, math.inf) if blend else scores)


def evaluate(run: common.Run[Config], model: VisDial, tests: Split) -> dict[str, float]:
    return report(run, rank_together(run, [model], tests), tests)


def report(run: common.Run[Config], ranks: Tensor, tests: Split) -> dict[str, float]:
    if common.is_main_process():
        dialog_ranks.write_sample(run.folder.path / "evaluation.txt", tests, ranks)
        dialog_ranks.write_rounds(run.folder.path, tests, ranks)
    return split_scores(ranks, tests)


# ---------------------------------------------------------------------------------------------------------------------
# Prediction


def predict(run: common.Run[Config], args: argparse.Namespace) -> None:
    """For each file of dialogs: EvalAI's submission, and a sample to read."""
    cfg = run.cfg
    files = run.folder.inputs(args.predict, dialog_files)
    require(len({path.stem for path in files}) == len(files), "--predict: two files have the same name")
    models = build_ensemble(run, args, beside=files[0])
    results = []
    for path in files:
        try:
            split = made_ready(Split(path, shared_cache(path, cfg).read()), cfg)
        except UserError as error:
            results.append({"file": str(path), "error": str(error)})
            continue
        ranks = rank_together(run, models, split, args.blend)
        submission = run.folder.path / f"{split.path.stem}_ranks.json"
        sample = run.folder.path / f"{split.path.stem}_sample.txt"
        if common.is_main_process():
            dialog_ranks.write_submission(submission, split, ranks)
            dialog_ranks.write_sample(sample, split, ranks)
        unknown = words.unknown_share(split.word_counts(), models[0].vocabulary)
        print0(f"{split.path}: {unknown:.0%} of its words are <UNK>; its features are from {split.features.path}")
        print0(f"ranked {split.is_asked.sum()} rounds; wrote {submission} and {sample}")
        results.append({"file": str(split.path), "submission": str(submission), "sample": str(sample)})
    run.folder.write_predictions(results)


# ---------------------------------------------------------------------------------------------------------------------
# Training


def build_optimizer(model: VisDial, cfg: Config) -> torch.optim.Optimizer:
    """Beside a model, the dictionary learns at a twentieth of the rate."""
    slow = list(model.dictionary.parameters()) if cfg.dictionary == "added" else []
    groups: list[Any] = [{"params": [p for p in model.parameters() if p not in set(slow)]}]
    return common.Adamax(groups + [{"params": slow, "lr": cfg.lr / 20}] if slow else groups, cfg.lr)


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
        loss = losses["loss"] if cfg.dense else losses["loss"] / terms.clamp(min=1)  # stage 2 takes the sum
        updater.backward(loss, 1 if micro.size else 0)  # the micro-batches' losses add up; a filler has no share
        means = {name: total / max(batch.turn.terms, 1) for name, total in losses.items()}
        log.update(n=batch.turn.terms if micro.size else 0, **means)
    log.update(**updater.rates(), grad_norm=updater.step())


def train(run: common.Run[Config], dictionary: Sequence[Path] = ()) -> None:
    cfg = run.cfg
    require(run.spec.weights or not cfg.dense, f"loss: {cfg.loss} tunes a trained model; give stage 1's with --weights")
    splits = [read_split(cfg, name, cfg.dense) for name in ("train", "val") if name in cfg.train_split]
    for split in splits:
        run.census.add_training(split.items())
    if cfg.loss == "qt":
        mark_usual_answers(splits, cfg.min_count)
    tests = read_split(cfg, "val", tested_by=run.census) if find_dialogs(cfg.data_path, "val", cfg.val_json) else None
    if not tests:
        print0("there are no val dialogs, so nothing is scored")
    model = build_model(run.spec, splits[0], dictionary=dictionary).to(run.device)
    for split in filter(None, [*splits, tests]):
        split.features.require_backbone(model.backbone, run.spec.weights or "the model")
    repeats = max(math.ceil(cfg.min_epoch / sum(map(len, splits))), 1)
    dataset = Dialogs(splits * repeats, model.vocabulary, cfg.layout, training=True)
    order = common.Order(len(dataset), cfg)
    order.steps_per_epoch = batches_per_epoch(order) * dataset.steps_per_batch

    optimizer = build_optimizer(model, cfg)
    scheduler = build_scheduler(optimizer, order, cfg)
    updater = common.Updater(model, optimizer, run.dtype, compile=cfg.compile)
    ema = common.EMA(model, cfg.ema_decay) if cfg.ema else None
    progress = common.Progress(run, order, dataset)
    extra = {"vocabulary": model.vocabulary, "backbone": model.backbone, "feature_size": model.cfg.feature_size}
    extra["answers"] = splits[0].frequent_answers(5000)  # for tools.ask
    checkpoints = common.Checkpoints(run, progress, model, ema, updater, scheduler, extra)  # restores them, if resuming
    log = common.Log(run, progress, model)
    batches = training_batches(run, dataset, progress)

    model.train()
    while True:
        if tests and progress.evaluation_due():  # first, so that a run that was stopped in an evaluation repeats it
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


def score(run: common.Run[Config], args: argparse.Namespace) -> None:
    models = build_ensemble(run, args)
    tests = read_split(run.cfg, "val", tested_by=run.census)
    run.describe()
    scores = report(run, rank_together(run, models, tests, args.blend), tests)
    print0("  ".join(f"{name}: {value:.2f}" for name, value in scores.items()))
    run.folder.write_metrics(scores)
    print0(f"wrote metrics.json, samples.csv and evaluation.txt in {run.folder.path}")


# ---------------------------------------------------------------------------------------------------------------------
# The start


def new_model(cfg: Config, counts_path: Path | None, split: Split) -> VisDial:
    counts = words.read_word_counts(counts_path) if counts_path else split.word_counts()
    min_count = 1 if cfg.overfit and not counts_path else cfg.min_count
    model = VisDial(replace(cfg, feature_size=split.features.shape[1]), words.make_vocabulary(counts, min_count))
    model.backbone = split.features.backbone
    print0(f"vocabulary: {len(model.vocabulary)} words of {counts_path or split.path}")
    if glove := words.find_glove(cfg.glove, cfg.data_path, cfg.embedding_size, bool(counts_path)):
        vectors = words.read_glove(glove, model.vocabulary, cfg.embedding_size)
        for table in (module for module in model.modules() if isinstance(module, nn.Embedding)):
            table.weight.data.copy_(vectors)
    if cfg.feature_norm == "training_set":
        model.feature_mean[:], model.feature_std[:] = split.features.statistics()
    if cfg.dictionary != "none":
        start_dictionary(model.eval(), split)
    return model


@torch.no_grad()
def start_dictionary(model: VisDial, split: Split) -> None:
    """From the authors' file, or else as its own states of the most frequent answers."""
    entries = model.dictionary.entries
    if path := words.look_for([split.path.parent], "100ans_feature.npy"):
        entries.copy_(visdial_weights.read_entries(path, entries.shape))
    else:
        tokens = words.token_table(split.frequent_answers(len(entries)), model.vocabulary, model.cfg.max_length)
        entries[: len(tokens)] = model.encode_answers(bucket_texts(tokens))[:, -entries.shape[1] :]
    print0(f"the dictionary starts from {path or 'the most frequent answers'}")


def build_model(
    spec: common.Spec[Config],
    training_set: Split | None = None,
    beside: Path | None = None,
    dictionary: Sequence[Path] = (),
) -> VisDial:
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
    checkpoints: dict[object, Any] = {spec.weights: checkpoint}
    for path in () if spec.resuming else dictionary:
        checkpoints[path] = read_checkpoint(path)
        require(checkpoints[path].get("vocabulary", vocabulary) == vocabulary, f"{path}: has another vocabulary")
    cfg = replace(cfg, feature_size=cfg.feature_size or checkpoint.get("feature_size", 2048))
    model = load_model(cfg, checkpoints, vocabulary, spec.fresh)
    model.backbone = checkpoint.get("backbone", {})
    return model


def build_ensemble(run: common.Run[Config], args: argparse.Namespace, beside: Path | None = None) -> list[VisDial]:
    """A model for each of the --weights. What any of them was trained on is not scored."""
    specs = [run.spec, *(common.read_spec(Config, path, args.config, args.opts) for path in args.others)]
    for spec in specs[1:]:
        run.census.trained = np.union1d(run.census.trained, spec.census().trained)
    return [build_model(spec, beside=beside).to(run.device) for spec in specs]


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
    weights_help = "start from, or score, these: ours or the authors'. Several are an ensemble"
    add("--weights", type=Path, nargs="+", action="extend", metavar="FILE", help=weights_help)
    add("--blend", action="store_true", help="the first --weights give the top answer, and the others the rest")
    add("--resume", type=Path, metavar="FILE", help="continue that run (default: DIR/last.pt when it exists)")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--eval", action="store_true", help="score only; needs no training data")
    mode.add_argument("--predict", type=Path, nargs="+", metavar="FILE", help="rank the options in files of dialogs")
    args = parser.parse_args(argv)
    args.weights, *args.others = args.weights or [None]
    is_training = not (args.eval or args.predict)
    require(
        not args.blend or (args.others and not is_training), "--blend goes with --eval or --predict, and two --weights"
    )
    with common.Run(Config, args) as run:
        if run.cfg.workers == "auto":  # each holds whole batches of features, and loads over 1,000 dialogs a second
            run.workers = min(run.workers, 4)
        if args.eval:
            score(run, args)
        elif args.predict:
            predict(run, args)
        else:
            require(
                not args.others or run.cfg.dictionary == "added", "--weights: several need dictionary=added to train"
            )
            train(run, args.others)


if __name__ == "__main__":
    with common.exit_on_user_error():
        main()
