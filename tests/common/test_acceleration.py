"""What speed rests on, without timing it: compiled blocks, attention without masks, and copies ahead of use."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import common
from tests.groupvit import support as groupvit_support
from tests.support import assert_same_run, log, needs_gpu
from tests.video_clip import support as video_support


def test_without_a_compiler_a_run_says_so_and_trains(tasks, tmp_path):
    task = tasks("star")
    assert "absent++ is not installed" in task.start(tmp_path, "compile=true", env={"CXX": "absent++"}).end().out
    assert_same_run(tmp_path, task.unbroken(ranks=1))


@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=pytest.mark.thorough)])
@pytest.mark.usually("video_clip")
def test_compiled_blocks_give_the_same_steps(task, tmp_path, backend):
    """`eager` traces them, and generates no code. The rate is 0, since Adam would make whole steps of rounding."""
    quiet = {"groupvit": ["drop_path=0"], "visdial": ["dropout_fc=0"]}.get(task.name, [])  # Inductor draws its own
    opts = ["lr=0", "max_steps=2", *(quiet if backend == "inductor" else [])]
    sabotage = f"""
import functools
torch.compile = functools.partial(torch.compile, backend="{backend}")
before(common.Run, "__exit__", lambda *_: print("graphs:", torch._dynamo.utils.counters["stats"]["unique_graphs"]))
"""
    job = task.start(tmp_path, *opts, "compile=true", sabotage=sabotage)
    job.until(lambda: job.step > 1, patience=900)
    assert "graphs: " in job.end().out and "graphs: 0" not in job.out
    for compiled, plain in zip(log(tmp_path)[:2], log(task.unbroken(*opts, ranks=1)), strict=False):
        assert [compiled["loss"], compiled["grad_norm"]] == pytest.approx([plain["loss"], plain["grad_norm"]], rel=1e-3)


def image_tower(name, device):
    if name == "groupvit":
        model, shape = groupvit_support.tiny_model(device=device)[0].encoders, (2, 3, 32, 32)
    else:
        model, shape = video_support.tiny_model(name, device=device)[0], (2, 2, 3, 32, 32)
    return lambda: model.image(torch.randn(shape, device=device))[0].sum().backward()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize("name", ["vifi", "vifi_prompted", "tc_clip", "groupvit"])
def test_image_towers_suit_flash_attention(name, device, monkeypatch):
    calls, attention = [], common.attention
    monkeypatch.setattr(common, "attention", lambda *given, scale: calls.append(given) or attention(*given, scale))
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION), torch.autocast("cuda", enabled=device == "cuda"):
        image_tower(name, device)()
    assert calls and all(mask is None and q.shape[-1] % 8 == 0 for q, _, _, mask in calls)


@needs_gpu
def test_batches_that_are_copied_beside_gpu_work_arrive_whole():
    device, sums, busy = torch.device("cuda", 0), [], torch.randn(4096, 4096, device="cuda")
    for value in range(50):
        (pixels,) = common.to_device([torch.full([2**22], value, dtype=torch.uint8).pin_memory()], device)
        busy = (busy @ busy).tanh()
        sums.append(pixels.sum())
    assert torch.stack(sums).tolist() == [value * 2**22 for value in range(50)]
