"""Batch order, updates and checkpoint files."""

import argparse
import copy
import os
import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import common
from formats.checkpoints import find_weights, read_checkpoint
from formats.errors import UserError
from formats.files import atomic_write, write_text

CPU = torch.device("cpu")


def batches_of_all_ranks(samples, cfg, world_size, start, stop):
    steps = [[] for _ in range(start, stop)]
    for rank in range(world_size):
        order = common.Order(samples, cfg, rank, world_size)
        keys = list(order.micro_batch_indices(start, stop))
        assert len(keys) == (stop - start) * order.micro_batches
        for number, (_, indices) in enumerate(keys):
            step, micro = divmod(number, order.micro_batches)
            assert 1 <= len(indices) <= cfg.micro_batch_size
            steps[step] += indices[: len(order.positions[micro])]
    return [sorted(step) for step in steps]


@given(*(st.integers(1, most) for most in (60, 20, 8, 5)), st.integers(0, 40))
def test_steps_take_the_same_samples_on_any_hardware_from_any_point(samples, batch, micro, world_size, start):
    plain, split = (common.RunConfig(batch_size=batch, micro_batch_size=size) for size in (batch, micro))
    expected = batches_of_all_ranks(samples, plain, 1, 0, 60)
    assert batches_of_all_ranks(samples, split, world_size, start, 60) == expected[start:]
    epoch = sum(expected[: common.Order(samples, plain).steps_per_epoch], [])
    assert len(set(epoch)) == len(epoch) == samples - samples % min(batch, samples)


def test_order_follows_seed_and_epoch():
    def batches(seed):
        return [indices for _, indices in common.Order(50, common.RunConfig(seed=seed)).micro_batch_indices(0, 2)]

    assert batches(0) == batches(0) != batches(1)
    assert batches(0)[:2] != batches(0)[2:]


class Draws:
    def __getitem__(self, index):
        return torch.tensor([random.random(), np.random.rand(), torch.rand(()).item()])


def test_a_samples_draws_depend_on_seed_epoch_and_index_alone():
    def draws(keys, seed=0, workers=0):
        return torch.cat(list(common.load_batches(Draws(), keys, seed, workers, CPU)))

    expected = draws([(0, [0, 1, 2]), (1, [0])])
    assert torch.equal(draws([(1, [0]), (0, [2]), (0, [1, 0])], workers=2).flip(0), expected)
    assert len(torch.cat([expected, draws([(0, [0])], seed=1)]).unique()) == 15


def update(updater, *inputs, lr=0.1):
    total = sum(map(len, inputs))
    for (x,), _, share, _ in updater.accumulate([common.MicroBatch([x], len(x), len(x) / total) for x in inputs]):
        with common.autocast(CPU, updater.dtype):
            y = updater.forward(x)
        updater.backward((y.float() - 1).square().mean(), share)
    return updater.step(lr)


def sgd(model, dtype=torch.float32, **options):
    return common.Updater(model, torch.optim.SGD(model.parameters(), fused=True), dtype, **options)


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
    assert update(updater, x[:4], x[4:6], x[6:], lr=1).item() == pytest.approx(norm.item(), rel=tolerance)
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


def test_a_failed_write_keeps_the_old_file(tmp_path):
    write_text(tmp_path / "file", "old")
    with pytest.raises(UserError, match="file: No space"), atomic_write(tmp_path / "file") as file:
        file.write(b"half")
        raise OSError(28, "No space left on device")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("file", "old")]


def test_foreign_objects_are_left_out(tmp_path):
    state = {"module._orig_mod.weight": torch.ones(2)}
    torch.save({"net": state, "args": argparse.Namespace(lr=1), "best": np.float64(3)}, tmp_path / "w.pth")
    weights = find_weights(read_checkpoint(tmp_path / "w.pth"), "net")
    torch.testing.assert_close(weights, {"weight": torch.ones(2)})


@pytest.mark.parametrize("zipped", [True, False])
def test_code_in_a_checkpoint_does_not_run(tmp_path, zipped):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"net": MakesFolder()}, tmp_path / "w.pth", _use_new_zipfile_serialization=zipped)
    with pytest.raises(UserError, match="w.pth: cannot be read safely"):
        read_checkpoint(tmp_path / "w.pth")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("length", [0, 100, -100])
def test_a_truncated_checkpoint_is_refused(tmp_path, length):
    path = tmp_path / "w.pth"
    torch.save({"weight": torch.ones(1000)}, path)
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(UserError, match="truncated"):
        read_checkpoint(path)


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


def test_each_metric_keeps_its_own_best(tmp_path):
    (tmp_path / "run.yml").write_text("epochs: 3\ndevice: cpu\nworkers: 0")
    flags = ["--config", str(tmp_path / "run.yml"), "--output", str(tmp_path)]
    history = [{"error": 2, "top1": 7}, {"error": 1, "top1": 5}, {"error": 3, "top1": float("nan")}]
    with common.Run(common.RunConfig, common.argument_parser(common.RunConfig, "").parse_args(flags)) as run:
        model = nn.Linear(1, 1)
        progress = common.Progress(run, [torch.ones(1)], model, sgd(model))
        for epoch in progress.epochs():
            assert len(list(progress.steps())) == 1
            progress.record({"": history[epoch]}, lowest=[["error"]], highest=[["top1"]])
    assert progress.best == {"best_error": 1, "best_top1": 7}
    assert [read_checkpoint(tmp_path / f"best_{name}.pt")["step"] for name in ("error", "top1")] == [2, 1]


@pytest.mark.parametrize("visible", [None, torch.ones(9, 9, dtype=torch.bool).tril()])
def test_attention_in_bf16_is_pytorchs(visible):
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 2, 4, 9, 16).bfloat16().float()
    with common.autocast(torch.device("cpu"), torch.bfloat16):
        half = common.attention(q, k, v, visible, scale=0.25)
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, visible)
    torch.testing.assert_close(half.float(), expected, rtol=0, atol=0.02)


@given(st.integers(1, 40), st.integers(1, 12), st.integers(1, 3), st.integers(1, 3), st.integers(0, 30))
def test_an_order_that_keeps_the_rest_has_each_sample_once_and_loads_a_repeated_batch_once(
    samples, batch_size, ranks, repeats, start
):
    cfg = common.RunConfig(batch_size=batch_size, micro_batch_size=2)
    orders = [common.Order(samples, cfg, rank, ranks, repeats=repeats, keep_rest=True) for rank in range(ranks)]
    steps, seen = orders[0].steps_per_epoch, []
    for order in orders:
        loaded = list(order.micro_batch_indices(0, steps))
        slots = [(step, positions) for step in range(0, steps, repeats) for positions in order.positions]
        for (step, positions), (_, indices) in zip(slots, loaded, strict=True):
            size = sum(positions < len(order.span(step)))
            assert len(indices) == max(size, 1)
            seen += indices[:size]
        skipped = start % steps // repeats * order.micro_batches
        assert list(order.micro_batch_indices(start % steps, steps)) == loaded[skipped:]
    assert sorted(seen) == list(range(samples))


@pytest.mark.parametrize("shape", [(3, 7), (2, 1, 5, 7), (0, 7)])
def test_linear_and_tanh_are_pytorchs_when_scoring(shape):
    layer, inputs = torch.nn.Linear(7, 4), torch.randn(*shape[:-1], 14)[..., ::2]
    with common.scoring(CPU, torch.float32):
        scored = layer(inputs), (50 * inputs**5).tanh_()
    torch.testing.assert_close(scored[0], layer(inputs))
    torch.testing.assert_close(scored[1], (50 * inputs**5).tanh(), rtol=0, atol=3e-7)
