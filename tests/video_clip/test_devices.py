"""The GPU path of train_video_clip.py: on fake devices everywhere, and on a real GPU where there is one."""

import sys

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils.data._utils.pin_memory import pin_memory

import common
import train_video_clip as video
from tests.support import ROOT, TORCHRUN, HostWaits, gpu_waits_forbidden, launch, log, metrics, needs_gpu
from tests.video_clip.support import METHODS, call, random_batch, tiny_arguments, tiny_model


def stepper(method, dtype, device="cpu"):
    model, texts, cfg = tiny_model(method, device=device)
    updater = common.Updater(model, video.build_optimizer(model, cfg), dtype)
    logger = common.MetricLogger()
    group = random_batch(4, cfg)
    if device == "cuda":
        group = pin_memory(group)
    micro_batches = [common.MicroBatch((group, rows), 2, 0.5) for rows in (slice(0, 2), slice(2, 4))]

    def step():
        with common.autocast(updater.device, dtype):
            encoded = model.encode_texts(texts, share_work=True)
        video.train_step(model, updater, micro_batches, cfg, logger, texts, encoded)
        return logger

    return step


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_step_reads_no_value_and_sends_no_list(method, dtype):
    step = stepper(method, dtype)
    step()
    with HostWaits() as waits:
        logger = step()
    assert not waits.found
    assert logger.loss.values[0] == pytest.approx(stepper(method, torch.float32)().loss.values[0], rel=0.05)


@pytest.mark.parametrize("method", ["vifi_prompted", "tc_clip"])
def test_a_whole_step_on_the_meta_device(method, monkeypatch):
    """A tensor left on the CPU, or a value read back, raises here."""
    monkeypatch.setattr(sys.modules["torch.optim.adam"], "_device_dtype_check_for_fused", lambda *_, **__: None)
    monkeypatch.setattr(common, "autocast", lambda *_: torch.autocast("cpu", enabled=False))
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: torch.amp.autocast("cpu", enabled=False))
    step = stepper(method, torch.float32, "meta")
    with FakeTensorMode(allow_non_fake_inputs=True):
        logger = step()
    assert [value.device.type for value, _ in logger.grad_norm._pending] == ["meta"]


@needs_gpu
@pytest.mark.parametrize("method", METHODS)
def test_gpu_and_cpu_agree(method, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    on_cpu, on_gpu = (stepper(method, torch.float32, device)() for device in ("cpu", "cuda"))
    assert on_gpu.loss.value == pytest.approx(on_cpu.loss.value, rel=1e-3)
    assert on_gpu.grad_norm.value == pytest.approx(on_cpu.grad_norm.value, rel=1e-2)


@needs_gpu
@pytest.mark.parametrize("method", ["vifi", "vifi_prompted", "tc_clip"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_step_never_waits_for_the_gpu(method, dtype):
    step = stepper(method, dtype, "cuda")
    step()
    with gpu_waits_forbidden():
        logger = step()
    assert logger.loss.value > 0


@needs_gpu
@pytest.mark.parametrize("opt", ["method=vifi", "method=tc_clip", "precision=fp16", "compile=true"])
def test_a_gpu_run_learns_resumes_and_scores_the_same_twice(clips, tmp_path, opt):
    arguments = tiny_arguments(clips, tmp_path, "device=cuda", "precision=auto", "epochs=60", "workers=2", opt)
    call(*arguments, "max_steps=7")
    call(*arguments)
    losses = [row["loss"] for row in log(tmp_path) if "loss" in row]
    assert sum(losses[-20:]) < sum(losses[:20])
    scores = metrics(tmp_path)
    call("--eval", *arguments)
    assert metrics(tmp_path)["top1"] == scores["top1"]


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA GPUs")
def test_two_gpus_equal_one(clips, tmp_path):
    call(*tiny_arguments(clips, tmp_path / "one", "device=cuda"))
    arguments = tiny_arguments(clips, tmp_path / "two", "device=cuda")
    launch(*TORCHRUN, "--nproc-per-node=2", ROOT / "train_video_clip.py", *arguments, env=None)
    assert log(tmp_path / "two")[1]["grad_norm"] == pytest.approx(log(tmp_path / "one")[1]["grad_norm"], rel=1e-2)
