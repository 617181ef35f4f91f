"""What speed rests on, without timing it: compiled blocks, attention without masks, and copies ahead of use."""

import random
import re

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import common
from formats.packing import pack_texts
from tests.groupvit import support as groupvit_support
from tests.support import assert_same_run, log, needs_gpu, slow
from tests.video_clip import support as video_support


@pytest.mark.thorough
def test_without_a_compiler_a_run_says_so_and_trains(tasks, tmp_path):
    task = tasks("star")
    assert "absent++ is not installed" in task.start(tmp_path, "compile=true", env={"CXX": "absent++"}).end().out
    assert_same_run(tmp_path, task.unbroken(ranks=1))


COUNT_GRAPHS = """
import functools
torch.compile = functools.partial(torch.compile, backend="{backend}")
counters = torch._dynamo.utils.counters
before(common.Log, "end_step", lambda _: print("graphs:", counters["stats"]["unique_graphs"], *counters["graph_break"]))
"""


@pytest.mark.thorough
@pytest.mark.parametrize("backend", ["eager", slow("inductor")])
@pytest.mark.parametrize(
    ("name", "opt"),
    [
        ("video_clip", "method=tc_clip"),
        ("groupvit", "micro_batch_size=8"),
        slow("video_clip", "method=vifi_prompted"),
        ("star", "stacks=1"),
    ],
)
def test_blocks_compile_whole_and_once_and_give_the_same_steps(tasks, tmp_path, name, opt, backend):
    """`eager` traces them, and generates no code. The rate is 0, since Adam would make whole steps of rounding."""
    task = tasks(name)
    noise = ["gumbel=false", "erase=0"] if (name, backend) == ("groupvit", "inductor") else []  # it draws its own
    opts = [opt, "lr=0", "epochs=9", "eval_every=9", "max_steps=8", *noise]
    job = task.start(tmp_path, *opts, "compile=true", sabotage=COUNT_GRAPHS.format(backend=backend))
    job.until(lambda: job.step > 1, patience=900)
    graphs = re.findall(r"graphs: (.*)", job.end().out)
    assert len(graphs) == 8 and len(set(graphs[2:])) == 1 and int(graphs[-1]) > 0, graphs
    for compiled, plain in zip(log(tmp_path)[:2], log(task.unbroken(*opts, ranks=1)), strict=False):
        assert [compiled["loss"], compiled["grad_norm"]] == pytest.approx([plain["loss"], plain["grad_norm"]], rel=1e-3)


@pytest.mark.thorough
def test_blocks_that_are_larger_than_ddps_buckets_compile_on_two_ranks(tasks, tmp_path):
    opts = "width=384", "heads=6", "batch_size=4", "max_steps=2", "compile=true"
    job = tasks("groupvit").start(tmp_path, *opts, ranks=2, sabotage=COUNT_GRAPHS.format(backend="aot_eager"))
    assert "paused at step 2" in job.end().out


def test_packed_texts_come_in_few_shapes():
    draws = random.Random(0)
    batches = [[(1, *draws.choices(range(3, 999), k=draws.randint(5, 20)), 2) for _ in range(1024)] for _ in range(12)]
    assert len({pack_texts(texts, 64).tokens.shape for texts in batches}) <= 2


@pytest.mark.thorough
def test_a_run_that_mostly_waits_for_data_says_so_once(tasks, tmp_path):
    task = tasks("star")
    slow = "before(script.FaceCrops, '__getitem__', lambda faces, _: faces.augment and time.sleep(0.1))"
    assert task.start(tmp_path, "eval_every=9", sabotage=slow).end().out.count("waits for data") == 1
    assert "waits for data" not in (task.unbroken(ranks=1) / "log.txt").read_text()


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
