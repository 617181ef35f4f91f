"""The GPU path: on fake devices everywhere, and on a real GPU where there is one."""

import copy
import sys

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils.data._utils.pin_memory import pin_memory

import common
import train_star as star
from tests.star.support import TINY, call, config, tiny_arguments
from tests.support import (
    ROOT,
    TORCHRUN,
    HostWaits,
    checkpoint,
    gpu_waits_forbidden,
    launch,
    log,
    metrics,
    needs_gpu,
    slow,
)

CFG = config("wflw", *TINY)


def random_batch():
    crops, points = torch.randint(256, (2, 32, 32, 3), dtype=torch.uint8), 32 * torch.rand(2, 98, 2)
    return 2 * [common.MicroBatch(star.Batch(crops, points), 2, 0.5)]


def stepper(model, dtype, cfg=CFG):
    ema, logger = common.EMA(model, 0.9), common.MetricLogger()
    updater = common.Updater(model, star.build_optimizer(model, cfg), dtype, max_grad_norm=1)

    def step(batch):
        star.train_step(model, updater, batch, cfg, logger)
        ema.update()
        return logger

    return step


@pytest.mark.parametrize("optimizer", ["adam", "sgd"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_step_reads_no_value_and_sends_no_list(optimizer, dtype):
    step = stepper(star.StackedHourglass(CFG), dtype, config("wflw", *TINY, f"optimizer={optimizer}"))
    batch = random_batch()
    step(batch)
    with HostWaits() as waits:
        step(batch)
    assert not waits.found


def test_the_watch_for_waits_sees_them():
    x = torch.ones(3)
    for wait in (lambda: bool(x[0]), lambda: x[x > 0], lambda: x[[0, 1]], x.tolist, x.cpu, lambda: x.new_tensor([1])):
        with HostWaits() as waits:
            wait()
        assert waits.found


@pytest.mark.thorough
def test_a_whole_step_on_the_meta_device(monkeypatch):
    """A tensor left on the CPU, or a value read back, raises here."""
    monkeypatch.setattr(sys.modules["torch.optim.adam"], "_device_dtype_check_for_fused", lambda *_, **__: None)
    monkeypatch.setattr(common, "autocast", lambda *_: torch.autocast("cpu", enabled=False))
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: torch.amp.autocast("cpu", enabled=False))
    model = star.StackedHourglass(CFG).to("meta", memory_format=torch.channels_last)
    step, batch = stepper(model, torch.float32), random_batch()
    with FakeTensorMode(allow_non_fake_inputs=True):
        step(batch)
        logger = step(batch)
    assert [value.device.type for value, _ in logger.grad_norm._pending] == ["meta", "meta"]


def test_forward_and_loss_on_a_fake_gpu():
    with FakeTensorMode():
        with torch.device("cuda"):
            model = star.StackedHourglass(CFG)
            batch = random_batch()[0].tensors
        losses = star.compute_losses(model(star.network_input(batch.crops)), batch, model, CFG)
    assert {(loss.device.type, loss.dtype) for loss in losses.values()} == {("cuda", torch.float32)}


@needs_gpu
def test_gpu_and_cpu_agree(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch.manual_seed(0)
    model, batch = star.StackedHourglass(CFG), random_batch()
    on_gpu = stepper(copy.deepcopy(model).to("cuda", memory_format=torch.channels_last), torch.float32)(batch)
    on_cpu = stepper(model, torch.float32)(batch)
    assert on_gpu.loss.value == pytest.approx(on_cpu.loss.value, rel=1e-3)
    assert on_gpu.grad_norm.value == pytest.approx(on_cpu.grad_norm.value, rel=0.03)


@needs_gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_step_never_waits_for_the_gpu(dtype):
    step = stepper(star.StackedHourglass(CFG).to("cuda", memory_format=torch.channels_last), dtype)
    batch = [micro._replace(tensors=pin_memory(micro.tensors)) for micro in random_batch()]
    step(batch)
    with gpu_waits_forbidden():
        logger = step(batch)
    assert logger.loss.value > 0


@needs_gpu
@pytest.mark.parametrize("opt", ["precision=bf16", "precision=fp16", "compile=true"])
def test_a_gpu_run_learns_resumes_and_is_scored_alike_on_the_cpu(drawn, tmp_path, opt):
    arguments = tiny_arguments(drawn, tmp_path, "device=cuda", "epochs=10", "milestones=[]", "workers=2", opt)
    call(*arguments, "max_steps=7")
    call(*arguments)
    losses = [row["loss"] for row in log(tmp_path) if "loss" in row]
    assert len(losses) == 50 and losses[-1] < losses[0]
    call("--eval", "--weights", tmp_path / "last.pt", "--output", tmp_path / "cpu", "--opts", "device=cpu")
    assert metrics(tmp_path / "cpu")["nme"] == pytest.approx(metrics(tmp_path)["nme"], rel=0.02)


@pytest.mark.parametrize("device", [slow("cpu"), pytest.param("cuda", marks=needs_gpu)])
def test_shared_batchnorm_is_that_of_the_whole_batch_and_never_waits(device):
    command = *TORCHRUN, "--nproc-per-node=2", "-m", "tests.star.ranks", device
    assert "all agree" in launch(*command, cwd=ROOT, env=None).stdout


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA GPUs")
def test_two_gpus_with_shared_batchnorm_equal_one(drawn, tmp_path):
    opts = "device=cuda", "max_steps=2"
    call(*tiny_arguments(drawn, tmp_path / "one", *opts))
    arguments = tiny_arguments(drawn, tmp_path / "two", *opts)
    launch(*TORCHRUN, "--nproc-per-node=2", ROOT / "train_star.py", *arguments, env=None)
    assert log(tmp_path / "two")[0]["loss"] == pytest.approx(log(tmp_path / "one")[0]["loss"], rel=1e-3)
    assert checkpoint(tmp_path / "two")["model"].keys() == checkpoint(tmp_path / "one")["model"].keys()
