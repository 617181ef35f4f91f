"""The prefix tree, its LSTM, the encoders' promises, the losses and the metrics."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import common
import train_visdial as visdial
from tests.visdial.support import MODELS, QUIET, assert_same_gradients, collate, gradients, tiny_model

TEXTS = st.lists(st.lists(st.integers(1, 3), min_size=1, max_size=6), min_size=1, max_size=60)


def padded(texts, length=7):
    return np.array([text + [0] * (length - len(text)) for text in texts])


@given(TEXTS)
def test_a_tree_has_each_prefix_once(texts):
    tree = visdial.build_tree(padded(texts))
    prefixes = [()]
    for parent, word in zip(tree.parents.tolist(), tree.words[tree.node_words].tolist(), strict=True):
        prefixes.append((*prefixes[parent], word))
    real = [prefix for prefix in prefixes[1:] if prefix != (visdial.PAD,)]
    assert sorted(real) == sorted({tuple(text[:end]) for text in texts for end in range(1, len(text) + 1)})
    assert [list(prefixes[end]) for end in tree.ends] == texts
    assert len(real) <= sum(tree.levels) == len(tree.parents) < len(real) + 8 * len(tree.levels)


@given(TEXTS, st.sampled_from(["shared", "both ways", "from a state"]), st.integers(1, 3))
def test_the_tree_lstm_is_pytorchs_in_outputs_and_gradients(texts, kind, layers):
    torch.manual_seed(0)
    both_ways, tokens = kind == "both ways", padded(texts)
    ours = visdial.TreeLSTM(visdial.Config(embedding_size=4, hidden_size=5, layers=layers, dropout=0), both_ways)
    theirs, embed = nn.LSTM(4, 5, layers, bidirectional=both_ways), nn.Embedding(4, 4, padding_idx=0)
    theirs.load_state_dict(ours.state_dict())
    start, roots = torch.randn(2, 5, requires_grad=True), np.arange(len(texts)) % 2 * (kind == "from a state")
    tree = visdial.build_tree(tokens, roots, both_ways)
    states = ours(embed, tree, start[: tree.roots] if kind == "from a state" else None)
    found = visdial.take(states, tree.paths) * (tree.tokens > 0)[..., None], ours.last(states, tree)

    packed = pack_padded_sequence(embed(torch.tensor(tokens)), list(map(len, texts)), True, enforce_sorted=False)
    first = (start[roots].repeat(layers, 1, 1), torch.zeros(layers, len(texts), 5)) if kind == "from a state" else None
    outputs, (last, _) = theirs(packed, first)
    outputs = pad_packed_sequence(outputs, True, total_length=tree.paths.shape[1])[0]
    expected = outputs, torch.cat(list(last[-1 - both_ways :]), dim=1)
    torch.testing.assert_close(found, expected)
    slopes = [torch.randn_like(part) for part in expected]
    ours_gradients, their_gradients = (
        torch.autograd.grad(results, [embed.weight, start, *rnn.parameters()], slopes, materialize_grads=True)
        for results, rnn in ((found, ours), (expected, theirs))
    )
    torch.testing.assert_close(ours_gradients, their_gradients, rtol=1e-4, atol=1e-4)


def test_a_prefix_of_many_texts_gets_all_of_their_gradients_in_bf16():
    torch.manual_seed(0)
    rnn, embed = visdial.TreeLSTM(visdial.Config(embedding_size=8, hidden_size=8, dropout=0)), nn.Embedding(3000, 8)
    tree, found = visdial.build_tree(np.array([[1, word, 2] for word in range(3, 3000)])), []
    for dtype in (torch.float32, torch.bfloat16):
        with common.autocast(torch.device("cpu"), dtype):
            found.append(torch.autograd.grad(rnn.summarise(embed, tree).sum(), embed.weight)[0][1:3])
    assert ((found[1] - found[0]).norm(dim=1) < 0.03 * found[0].norm(dim=1)).all()


def scores_of(model, dialogs, change=None):
    samples = [dialogs[index] for index in range(3)]
    for _, texts in samples if change else ():
        change(texts)
    regions, *turns = dialogs.collate(samples)
    with torch.no_grad():
        return torch.cat([model.eval()(regions, turn) for turn in turns], dim=1)


@pytest.mark.parametrize("name", MODELS)
def test_no_round_sees_its_answer_or_the_future(dialogs, name):
    def rewrite(texts):
        texts["answers"][4:, :3], texts["questions"][5:, :3] = 5, 6

    model, dataset = tiny_model(dialogs, *MODELS[name])
    before, after = scores_of(model, dataset), scores_of(model, dataset, rewrite)
    torch.testing.assert_close(before[:, :5], after[:, :5])
    assert (before[:, 5:] != after[:, 5:]).any()


@pytest.mark.parametrize("name", MODELS)
def test_round_by_round_gives_the_scores_of_the_whole_dialog(dialogs, name):
    scores = [scores_of(*tiny_model(dialogs, *MODELS[name], f"step_per={unit}")) for unit in ("round", "dialog")]
    torch.testing.assert_close(*scores)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_every_parameter_gets_a_gradient_even_from_one_dialog_without_a_caption(dialogs, name, dtype):
    model, dataset = tiny_model(dialogs, *MODELS[name], "step_per=round")
    regions, texts = dataset[0]
    regions, turn, *_ = dataset.collate([(regions, texts | {"caption": 0 * texts["caption"]})])
    with common.autocast(regions.device, dtype):
        scores = model(regions.to(dtype), turn)
    visdial.compute_losses(scores, turn, dataset.cfg)["loss"].backward()
    assert scores.dtype == torch.float32
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


@pytest.mark.parametrize("opts", [[], ["step_per=dialog"], ["encoder=lf", "decoder=gen"], ["loss=r3"]])
def test_micro_batches_give_the_gradient_of_one_pass(dialogs, opts):
    assert_same_gradients(*(gradients(dialogs, *opts, f"micro_batch_size={micro}") for micro in (2, 11)))


def test_stage_2_sums_over_the_batch(dialogs):
    model, dataset = tiny_model(dialogs, *QUIET, "loss=r1")
    for index in range(len(dataset)):
        regions, turn = collate(dataset, [index])
        visdial.dense_loss(model(regions, turn)[:, 0], turn.truth[:, 0], turn.relevance, dataset.cfg).backward()
    assert_same_gradients({name: p.grad for name, p in model.named_parameters()}, gradients(dialogs, "loss=r1"))


def test_generative_scores_do_not_depend_on_the_chunks(dialogs, monkeypatch):
    model, dataset = tiny_model(dialogs, *MODELS["lf_gen"])
    dataset = visdial.Dialogs(dataset.splits, model.vocabulary, dataset.cfg, training=False)
    whole = scores_of(model, dataset)
    monkeypatch.setattr(visdial.Generative, "CHUNK", 100)
    torch.testing.assert_close(scores_of(model, dataset), whole)


@pytest.mark.parametrize("loss", ["r0", "r1", "r2", "r3", "r4"])
@pytest.mark.parametrize("relevance", [[0, 0, 0, 0], [1, 1, 1, 1], [1, 0.6, 0.2, 0], [0, 0.5, 0.5, 1]])
def test_dense_losses_stay_finite_at_extreme_scores(loss, relevance):
    scores = torch.tensor([[500.0, -500, 90, 18], [-200, -200, -300, -200]], requires_grad=True)
    losses = visdial.dense_loss(
        scores, torch.tensor([1, 0]), torch.tensor(2 * [relevance]).float(), visdial.Config(loss=loss)
    )
    losses.sum().backward()
    assert losses.isfinite().all() and (losses >= 0).all() and scores.grad.isfinite().all()


def test_r3_by_hand_without_the_cross_entropy():
    relevance, cfg = torch.tensor([[1, 0.8, 0.6, 0.4, 0.2, 0]]), visdial.Config(loss="r3", ce_weight=0)
    loss = visdial.dense_loss(torch.zeros(1, 6), torch.tensor([0]), relevance, cfg)
    assert loss.item() == pytest.approx((math.log(6) + math.log(3)) / 3)


def test_a_constant_model_gains_nothing_from_ties():
    assert visdial.rank_options(torch.zeros(100)).tolist() == list(range(1, 101))
    assert visdial.rank_options(torch.tensor([1.0, 3, 1, 2])).tolist() == [3, 1, 4, 2]


def test_ndcg_by_hand_on_one_round():
    found = visdial.ndcg(torch.tensor([[3, 1, 2, 4]]), torch.tensor([[1, 0, 0.5, 0]]))
    assert found.item() == pytest.approx((0.5 / math.log2(3)) / (1 + 0.5 / math.log2(3)))


def test_the_schedule_at_the_papers_size():
    order = common.Order(123287, cfg := visdial.Config(), repeats=10)
    rates = [visdial.learning_rate(10 * batch + 9, order, cfg) for batch in (0, 1, 483, 965, 4820, 4821, 14459)]
    assert rates == pytest.approx([8e-4, 8e-4, 2.4e-3, 4e-3, 4e-3, 1.6e-3, 4e-3 * 0.4**3])
    assert visdial.learning_rate(0, order, visdial.Config(warmup_epochs=0)) == 4e-3


@pytest.mark.parametrize("rate", [0.1, 0.25, 0.5])
def test_dropout_drops_its_share_independently_and_keeps_the_mean(rate):
    torch.manual_seed(0)
    ones = torch.ones(99999, 5, requires_grad=True)
    dropped = visdial.Dropout(rate)(ones)
    dropped.sum().backward()
    assert dropped.unique().tolist() == pytest.approx([0, 1 / (1 - rate)]) and torch.allclose(ones.grad, dropped)
    assert (dropped == 0).float().mean(0).tolist() == pytest.approx(5 * [rate], abs=0.006)
    assert (dropped.T.corrcoef() - torch.eye(5)).abs().max() < 0.015


def test_initial_weights(dialogs):
    encoder = tiny_model(dialogs, "encoder=lf", "hidden_size=64")[0].encoder
    assert encoder.fusion.weight.abs().max().item() == pytest.approx(math.sqrt(6 / (24 + 128)), rel=0.01)
    assert not encoder.fusion.bias.any() and encoder.head.weight.abs().max() <= 1 / 8
