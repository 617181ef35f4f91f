"""The checkpoints of Qi et al. and of the Visual Dialog challenge's starter code, under our names."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from formats.checkpoints import find_weights, is_ours, rename
from formats.errors import as_user_error, require
from formats.words import WORD_COUNTS

# By encoder: `ours=theirs` for each module. For one of our Pools they have several layers: its head, then its inputs.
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
# For all encoders: the authors' names -> ours, applied in this order.
RENAMES = [
    (r"\.(rnn_model|1)\.", "."),
    (r"\.ques_rnn", ".question_rnn"),
    (r"\.hist_rnn", ".history_rnn"),
    (r"^decoder\.(option|answer)_rnn", "decoder.rnn"),
    (r"^decoder\.lstm_to_words", "decoder.words"),
    (r"^encoder\.word_embed", "embed"),
]
DICTIONARY_RENAMES = [
    (r"^word_embed", "embed"),
    (r"^hist_rnn\.rnn_model", "history_rnn"),
    (r"^option_rnn\.rnn_model", "option_rnn"),
    (r"^Wc", "key"),
    (r"^Wd", "entry_keys"),
    (r"^Wall", "head"),
    (r"^user_dict", "entries"),
    (r"^", "dictionary."),
]
# In their checkpoints, but never used; by encoder and p1.
UNUSED = {
    ("hciae", False): "Wq3 Wc3 Wc4 Wi4 Wall4 q_multi1 q_multi2",
    ("hciae", True): "Wq3 Wc3 Wc4 Wi4 Wall4 q_multi1 q_multi2 Wq1 Wh1 Wqh1 Wcs5 Wq5 Wall5",
    ("rva", False): "Wha_ans Wh_ref fusion_v fusion_q",
    ("rva", True): "Wha_ans Wh_ref",
}


def _encoder_renames(encoder: str) -> Iterator[tuple[str, str]]:
    for pair in AUTHORS_NAMES[encoder].split():
        ours, *theirs = re.split("[=,]", pair)
        layers = [ours]
        if len(theirs) > 1:
            layers = [f"{ours}.head", *(f"{ours}.inputs.{number}" for number in range(len(theirs) - 1))]
        for name, layer in zip(theirs, layers, strict=True):
            yield rf"^encoder\.{name}\.2\.", f"encoder.{ours}.norm."
            yield rf"^encoder\.{name}\.(?!\d)", f"encoder.{layer}."


def read_entries(path: Path, shape: Sequence[int]) -> Tensor:
    """The start of the hidden dictionary, as in the authors' 100ans_feature.npy."""
    with as_user_error(path, OSError, ValueError, EOFError):
        entries = np.load(path, allow_pickle=False).astype(np.float32)
    require(entries.shape == tuple(shape), f"{path}: is {entries.shape}, not {tuple(shape)}")
    return torch.from_numpy(entries)


def read_weights(
    checkpoint: Mapping[str, Any], source: object, encoder: str, p1: bool, words: int
) -> dict[str, Tensor]:
    """The tensors of our checkpoint or the authors'. Theirs must be of that model, with so many `words`."""
    state = find_weights(checkpoint, "model")
    if is_ours(checkpoint):
        return state
    if "user_dict" in state:
        return {rename(name, DICTIONARY_RENAMES): tensor for name, tensor in state.items()}
    embedding = state.get("encoder.word_embed.weight")
    if embedding is not None:
        problem = f"has {len(embedding)} words, but {WORD_COUNTS} with this min_count gives {words}"
        require(len(embedding) == words, f"{source}: {problem}")
        is_shared = torch.equal(embedding, state.get("decoder.word_embed.weight", torch.empty(0)))
        require(is_shared, f"{source}: its two word embeddings differ, and this model has one; see the manual")
    # RvA has the same tensors with and without P1; only those that have been run tell them apart.
    if state.get("encoder.Wii.2.num_batches_tracked"):
        had_p1 = bool(state.get("encoder.fusion_v.2.num_batches_tracked"))
        require(had_p1 == p1, f"p1: {source} was trained with {had_p1}")
    renames = [*RENAMES, *_encoder_renames(encoder)]
    unused = [f"encoder.{name}." for name in UNUSED.get((encoder, p1), "").split()]
    skipped = ("decoder.a2a.", "decoder.word_embed.", *unused)
    return {rename(name, renames): tensor for name, tensor in state.items() if not name.startswith(skipped)}
