"""Batch order, updates, and the loading of weights."""

import copy
import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import common
from formats.errors import UserError
from tests.support import checkpoint

CPU = torch.device("cpu")


def batches_of_all_ranks(samples, cfg, world_size, start, stop):
    order = common.Order(samples, cfg, world_size)
    assert {len(parts) for parts in order.parts_by_rank} == {order.micro_batches}
    steps = []
    for _, indices in order.batches(range(start, stop)):
        micro_batches = [indices[part] for parts in order.parts_by_rank for part in parts]
        assert max(map(len, micro_batches)) <= cfg.micro_batch_size
        steps.append(sorted(sum(micro_batches, [])))
    return steps


@given(*(st.integers(1, most) for most in (60, 20, 8, 5)), st.integers(0, 40))
def test_steps_take_the_same_samples_on_any_hardware_from_any_point(samples, batch, micro, world_size, start):
    plain, split = (common.RunConfig(batch_size=batch, micro_batch_size=size) for size in (batch, micro))
    expected = batches_of_all_ranks(samples, plain, 1, 0, 60)
    assert batches_of_all_ranks(samples, split, world_size, start, 60) == expected[start:]
    epoch = sum(expected[: common.Order(samples, plain).steps_per_epoch], [])
    assert len(set(epoch)) == len(epoch) == samples - samples % min(batch, samples)


def test_order_follows_seed_and_epoch():
    def batches(seed):
        return [indices for _, indices in common.Order(50, common.RunConfig(seed=seed)).batches(range(2))]

    assert batches(0) == batches(0) != batches(1)
    assert batches(0)[0] != batches(0)[1]


class Draws:
    def __getitem__(self, index):
        return torch.tensor([random.random(), np.random.rand(), torch.rand(()).item()])


def test_a_samples_draws_depend_on_seed_epoch_and_index_alone():
    def draws(keys, seed=0, workers=0):
        return torch.cat(list(common.load_batches(Draws(), keys, seed, workers, CPU)))

    expected = draws([(0, [0, 1, 2]), (1, [0])])
    assert torch.equal(draws([(1, [0]), (0, [2]), (0, [1, 0])], workers=2).flip(0), expected)
    assert len(torch.cat([expected, draws([(0, [0])], seed=1)]).unique()) == 15


def update(updater, *inputs):
    total = sum(map(len, inputs))
    for (x,), _, share in updater.accumulate([common.MicroBatch([x], len(x), len(x) / total) for x in inputs]):
        with common.autocast(CPU, updater.dtype):
            y = updater.forward(x)
        updater.backward((y.float() - 1).square().mean(), share)
    return updater.step()


def sgd(model, dtype=torch.float32, **options):
    return common.Updater(model, torch.optim.SGD(model.parameters(), lr=1, fused=True), dtype, **options)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.float16, 2e-3), (torch.bfloat16, 2e-2)])
def test_uneven_micro_batches_give_the_whole_batchs_clipped_step(dtype, tolerance):
    torch.manual_seed(0)
    model, x = nn.Linear(3, 2), torch.randn(7, 3) / 4
    expected = copy.deepcopy(model)
    (expected(x) - 1).square().mean().backward()
    norm = nn.utils.clip_grad_norm_(expected.parameters(), 0.5)
    torch.optim.SGD(expected.parameters(), lr=1).step()
    updater = sgd(model, dtype, max_grad_norm=0.5)
    updater.scaler = torch.amp.GradScaler("cpu", init_scale=256, enabled=dtype == torch.float16)
    assert norm > 0.5
    assert update(updater, x[:4], x[4:6], x[6:]).item() == pytest.approx(norm.item(), rel=tolerance)
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    "build",
    [
        lambda p: torch.optim.Adam(p, fused=True),
        lambda p: torch.optim.SGD(p, momentum=0.9, fused=True),
        lambda p: torch.optim.RMSprop(p),
    ],
)
def test_a_non_finite_step_leaves_no_trace(build):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2)), torch.randn(4, 3)
    twin = copy.deepcopy(model)
    updater = common.Updater(model, build(model.parameters()), torch.float32)
    assert update(updater, x, x * torch.nan).isnan()
    update(updater, x)
    update(common.Updater(twin, build(twin.parameters()), torch.float32), x)
    for name, tensor in twin.state_dict().items():
        assert "num_batches" in name or torch.equal(tensor, model.state_dict()[name]), name


def test_fp16_overflow_halves_the_scale_and_precision_may_change_on_resume():
    model = nn.Linear(3, 2)
    before, updater = copy.deepcopy(model.state_dict()), sgd(model, torch.float16)
    assert not update(updater, torch.full((4, 3), 100.0)).isfinite()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    resumed = sgd(model, torch.float16)
    resumed.load_state_dict(sgd(model, torch.bfloat16).state_dict())
    assert resumed.scaler.get_scale() == 2**16
    resumed.load_state_dict(updater.state_dict())
    assert resumed.scaler.get_scale() == 2**15


def test_ema_averages_floats_once_and_copies_counters():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2), nn.BatchNorm1d(2))
    model[1].weight = model[0].weight
    ema, before = common.EMA(model, 0.75), copy.deepcopy(model.state_dict())
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data += 4
    ema.update()
    expected = {name: tensor + (1 if tensor.is_floating_point() else 4) for name, tensor in before.items()}
    torch.testing.assert_close(ema.module.state_dict(), expected)


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"weight": torch.ones(1, 2)}, r"1 missing \(first: bias\)"),
        ({"weight": torch.ones(1, 2), "bias": torch.ones(1), "extra": torch.ones(1)}, "unexpected .first: extra"),
        ({"weight": torch.ones(1, 3), "bias": torch.ones(1)}, r"weight is \[1, 3\], not \[1, 2\]"),
        ({"weight": torch.ones(1, 2), "bias": torch.tensor([torch.nan])}, "not finite .first: bias"),
    ],
)
def test_weights_load_whole_or_not_at_all(state, message):
    model = nn.Linear(2, 1)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(UserError, match=message):
        common.load_weights(model, state, "w.pth")
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_fresh_tensors_stay_and_all_others_load_strictly():
    model = nn.ModuleDict({"body": nn.Linear(2, 2), "head": nn.Linear(2, 3)})
    state = nn.ModuleDict({"body": nn.Linear(2, 2), "head": nn.Linear(2, 5), "old": nn.Linear(1, 1)}).state_dict()
    head = copy.deepcopy(model.head.state_dict())
    with pytest.raises(UserError, match=r"2 unexpected \(first: old.weight\)"):
        common.load_weights(model, state, "w.pth", ["head.*"])
    with pytest.raises(UserError, match="fresh: 'haed.*' matches no tensor"):
        common.load_weights(model, state, "w.pth", ["haed.*", "old.*"])
    common.load_weights(model, state, "w.pth", ["head.*", "old.*"])
    torch.testing.assert_close(model.head.state_dict(), head, rtol=0, atol=0)
    assert torch.equal(model.body.weight, state["body.weight"])


def test_each_headline_keeps_its_best(tasks, tmp_path):
    sabotage = """
history = {5: {"nme": 2, "auc": 7}, 10: {"nme": 1, "auc": 5}, 15: {"nme": 3, "auc": float("nan")}}
script.evaluate = lambda *_: history[step()]
keep_best = common.Checkpoints.keep_best
common.Checkpoints.keep_best = lambda self, scores, **_: keep_best(self, scores, [["nme"]], [["auc"]])
"""
    tasks("star").start(tmp_path, "epochs=3", "ema=false", sabotage=sabotage).end()
    assert checkpoint(tmp_path)["best"] == {"best_nme": 1, "best_auc": 7}
    assert [checkpoint(tmp_path, f"best_{name}.pt")["step"] for name in ("nme", "auc")] == [10, 5]


@pytest.mark.parametrize("visible", [None, torch.ones(9, 9, dtype=torch.bool).tril()])
def test_attention_in_bf16_is_pytorchs(visible):
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 2, 4, 9, 16).bfloat16().float()
    with common.autocast(torch.device("cpu"), torch.bfloat16):
        half = common.attention(q, k, v, visible, scale=0.25)
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, visible)
    torch.testing.assert_close(half.float(), expected, rtol=0, atol=0.02)
