"""The buckets of texts, their LSTM, the encoders' promises, the losses and the metrics."""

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
from formats import buckets
from tests.visdial.support import MODELS, QUIET, assert_same_gradients, gradients, micro_batch, tiny_model

TEXTS = st.lists(st.lists(st.integers(1, 3), min_size=1, max_size=6), min_size=1, max_size=60)


def padded(texts, length=7):
    return np.array([text + [0] * (length - len(text)) for text in texts])


def bucket_finely(tokens, groups=0):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(buckets, "MIN_TEXTS", 2)
        return buckets.bucket_texts(tokens, groups)


@given(TEXTS, st.integers(1, 3))
def test_buckets_hold_each_text_of_a_group_once(texts, group_count):
    texts = [*texts, []]
    groups = np.arange(len(texts)) % group_count
    found = bucket_finely(padded(texts), groups)
    tokens = [tuple(row[row != 0].tolist()) for bucket in found.buckets for row in bucket]
    held = list(zip(torch.cat(found.groups).tolist(), tokens, strict=True))
    wanted = list(zip(groups, map(tuple, texts), strict=True))
    assert [held[row] for row in found.rows] == wanted
    assert len(held) == len(set(wanted))


def test_a_few_long_texts_do_not_pad_the_others():
    random = np.random.default_rng(0)
    lengths = random.gamma(3, 2, (7000, 1)).clip(1, 19).astype(int)
    found = buckets.bucket_texts(np.where(np.arange(20) < lengths, random.integers(1, 9999, (7000, 20)), 0))
    assert len(found.buckets) <= 5
    assert sum(bucket.numel() for bucket in found.buckets) < 1.4 * lengths.sum()


@given(TEXTS, st.sampled_from(["forwards", "bidirectional", "from a state"]), st.integers(1, 3))
def test_padded_texts_give_the_outputs_and_gradients_of_packed_ones(texts, kind, layers):
    torch.manual_seed(0)
    tokens = torch.tensor(padded(texts))
    cfg = visdial.Config(embedding_size=4, hidden_size=5, layers=layers, dropout=0)
    rnn = visdial.TextLSTM(cfg, bidirectional=kind == "bidirectional")
    embed = nn.Embedding(4, 4, padding_idx=0)
    start = torch.randn(len(texts), 5, requires_grad=True)
    first = (start.repeat(layers, 1, 1), torch.zeros(layers, len(texts), 5)) if kind == "from a state" else None
    packed = pack_padded_sequence(embed(tokens), list(map(len, texts)), True, enforce_sorted=False)
    outputs, (last, _) = rnn(packed, first)
    outputs, _ = pad_packed_sequence(outputs, True, total_length=tokens.shape[1])
    if kind == "from a state":
        found = [
            torch.where(tokens[..., None] > 0, rnn.outputs(embed(tokens), tokens > 0, rnn.cast_weights(), start), 0)
        ]
        expected = [outputs]
    else:
        text = rnn.read(embed, tokens[None])
        state = torch.cat([last[-2], last[-1]], dim=1) if rnn.bidirectional else last[-1]
        found = [text.outputs[0], text.state[0], rnn.summarise(embed, bucket_finely(tokens.numpy()))]
        expected = [outputs, state, state]
    torch.testing.assert_close(found, expected)
    slopes = [torch.randn_like(part) for part in expected]
    inputs = [embed.weight, start, *rnn.parameters()]
    both = [torch.autograd.grad(results, inputs, slopes, materialize_grads=True) for results in (found, expected)]
    torch.testing.assert_close(*both, rtol=1e-4, atol=1e-4)


def test_an_empty_text_has_a_state_of_zeros():
    rnn = visdial.TextLSTM(visdial.Config(embedding_size=4, hidden_size=5), bidirectional=True)
    empty, other = rnn.summarise(nn.Embedding(3, 4), buckets.bucket_texts(padded([[], [1, 2]])))
    assert not empty.any() and other.all()


def test_the_lstm_drops_between_its_layers_and_only_in_training():
    tokens = torch.ones(1, 2, 3, dtype=torch.int64)
    for layers, training, differ in ((2, True, True), (2, False, False), (1, True, False)):
        torch.manual_seed(0)
        rnn = visdial.TextLSTM(visdial.Config(embedding_size=16, hidden_size=16, layers=layers)).train(training)
        first, second = rnn.read(nn.Embedding(2, 16), tokens).state[0]
        assert torch.allclose(first, second, atol=1e-6) != differ


def test_a_word_of_many_texts_gets_all_of_their_gradients_in_bf16():
    torch.manual_seed(0)
    rnn = visdial.TextLSTM(visdial.Config(embedding_size=8, hidden_size=8, dropout=0))
    embed = nn.Embedding(3000, 8)
    texts = buckets.bucket_texts(np.array([[1, word, 2] for word in range(3, 3000)]))
    found = []
    for dtype in (torch.float32, torch.bfloat16):
        with common.autocast(torch.device("cpu"), dtype):
            total = rnn.summarise(embed, texts).sum()
        embedding, *weights = torch.autograd.grad(total, [embed.weight, *rnn.parameters()])
        found.append([embedding[1], embedding[2], *weights])
    for exact, rounded in zip(*found, strict=True):
        assert (rounded - exact).norm() < 0.03 * exact.norm()


def scores_of(model, dialogs, change=lambda texts: None):
    samples = [dialogs[index] for index in range(3)]
    for _, texts in samples:
        change(texts)
    regions, turns = dialogs.collate(samples)
    with torch.no_grad():
        return torch.cat([model.eval()(regions, turn) for turn in turns], dim=1)


@pytest.mark.parametrize("name", MODELS)
def test_no_round_sees_its_answer_or_the_future(dialogs, name):
    def rewrite(texts):
        texts["answers"][4:, :3] = 5
        texts["questions"][5:, :3] = 6

    model, dataset = tiny_model(dialogs, *MODELS[name])
    before = scores_of(model, dataset)
    after = scores_of(model, dataset, rewrite)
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
    regions, (turn, *_) = dataset.collate([(regions, texts | {"caption": 0 * texts["caption"]})])
    with common.autocast(regions.device, dtype):
        scores = model(regions.to(dtype), turn)
    visdial.compute_losses(scores, visdial.Batch(regions, turn), model, dataset.cfg)["loss"].backward()
    assert scores.dtype == torch.float32
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


@pytest.mark.parametrize("opts", [[], ["step_per=dialog"], ["encoder=lf", "decoder=gen"], ["loss=r3"]])
def test_micro_batches_give_the_gradient_of_one_pass(dialogs, opts):
    assert_same_gradients(*(gradients(dialogs, *opts, f"micro_batch_size={micro}") for micro in (2, 11)))


def test_stage_2_sums_over_the_batch(dialogs):
    model, dataset = tiny_model(dialogs, *QUIET, "loss=r1")
    for index in range(len(dataset)):
        regions, turn = micro_batch(dataset, indices=[index]).tensors
        visdial.dense_loss(model(regions, turn)[:, 0], turn.truth[:, 0], turn.relevance[:, 0], dataset.cfg).backward()
    assert_same_gradients({name: p.grad for name, p in model.named_parameters()}, gradients(dialogs, "loss=r1"))


def test_generative_scores_do_not_depend_on_the_chunks_or_buckets(dialogs, monkeypatch):
    model, dataset = tiny_model(dialogs, *MODELS["lf_gen"])
    dataset = visdial.Dialogs(dataset.splits, model.vocabulary, dataset.cfg.layout, training=False)
    whole = scores_of(model, dataset)
    monkeypatch.setattr(visdial.Generative, "CHUNK", 100)
    monkeypatch.setattr(buckets, "MIN_TEXTS", 2)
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
    relevance = torch.tensor([[1, 0.8, 0.6, 0.4, 0.2, 0]])
    cfg = visdial.Config(loss="r3", ce_weight=0)
    loss = visdial.dense_loss(torch.zeros(1, 6), torch.tensor([0]), relevance, cfg)
    assert loss.item() == pytest.approx((math.log(6) + math.log(3)) / 3)


def test_a_constant_model_gains_nothing_from_ties():
    assert visdial.rank_options(torch.zeros(100)).tolist() == list(range(1, 101))
    assert visdial.rank_options(torch.tensor([1.0, 3, 1, 2])).tolist() == [3, 1, 4, 2]


def test_ndcg_by_hand_on_one_round():
    found = visdial.ndcg(torch.tensor([[3, 1, 2, 4]]), torch.tensor([[1, 0, 0.5, 0]]))
    assert found.item() == pytest.approx((0.5 / math.log2(3)) / (1 + 0.5 / math.log2(3)))


def test_the_schedule_at_the_papers_size():
    cfg = visdial.Config()
    order = common.Order(123287, cfg)
    order.steps_per_epoch = 9640
    rates = [visdial.learning_rate(10 * batch + 9, order, cfg) for batch in (0, 1, 483, 965, 4820, 4821, 14459)]
    assert rates == pytest.approx([8e-4, 8e-4, 2.4e-3, 4e-3, 4e-3, 1.6e-3, 4e-3 * 0.4**3])
    assert visdial.learning_rate(0, order, visdial.Config(warmup_epochs=0)) == 4e-3


def test_initial_weights(dialogs):
    encoder = tiny_model(dialogs, "encoder=lf", "hidden_size=64")[0].encoder
    assert encoder.fusion.weight.abs().max().item() == pytest.approx(math.sqrt(6 / (24 + 128)), rel=0.01)
    assert not encoder.fusion.bias.any() and encoder.head.weight.abs().max() <= 1 / 8
