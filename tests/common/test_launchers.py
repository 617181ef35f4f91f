"""Start-up under each launcher, and runs on several processes."""

import itertools
import os
import shutil
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import common
from formats.errors import UserError
from tests.support import ROOT, TORCHRUN, assert_same_run, launch, log

SCRIPT = ROOT / "train_star.py"
SRUN = {
    "SLURM_JOB_ID": "7",
    "SLURM_STEP_ID": "0",
    "SLURM_PROCID": "3",
    "SLURM_LOCALID": "0",
    "SLURM_STEP_NUM_TASKS": "4",
    "SLURM_NODELIST": "node[1-3]",
    "SLURM_STEP_NODELIST": "node[2-3]",
}
MPI = {
    f"OMPI_COMM_WORLD_{name}": n for name, n in {"RANK": "1", "SIZE": "2", "LOCAL_RANK": "1", "LOCAL_SIZE": "2"}.items()
}


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ({}, (0, 1, 0)),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "4"}, (0, 1, 0)),  # plain python in sbatch
        (SRUN | {"SLURM_PTY_PORT": "1"}, (0, 1, 0)),
        (SRUN, (3, 4, 0)),
        (SRUN | {"RANK": "5", "WORLD_SIZE": "8", "LOCAL_RANK": "1"}, (5, 8, 1)),
        (SRUN | MPI, (1, 2, 1)),
        (SRUN | {"SLURM_LOCALID": "1", "RANK": "3", "WORLD_SIZE": "4"}, (3, 4, 1)),
        (SRUN | {"RANK": "0", "WORLD_SIZE": "4"}, (3, 4, 0)),  # exported once, by the batch script
    ],
)
def test_who_launched_me(env, expected):
    assert common.detect_launch(env)[:3] == expected


def test_where_ranks_meet():
    assert common.detect_launch(SRUN).address == "node2"
    assert common.detect_launch(SRUN | {"RANK": "3", "WORLD_SIZE": "4"}).address == "node2"
    ports = {common.detect_launch(SRUN | other).port for other in ({}, {"SLURM_STEP_ID": "1"}, {"SLURM_JOB_ID": "8"})}
    assert len(ports) == 3 and all(20000 <= port < 30000 for port in ports)
    assert common.detect_launch(SRUN | {"MASTER_ADDR": "head", "MASTER_PORT": "12"})[3:] == ("head", 12)
    with pytest.raises(UserError, match="MASTER_ADDR"):
        common.detect_launch(MPI | {"OMPI_COMM_WORLD_LOCAL_SIZE": "1"})


@pytest.mark.parametrize(
    ("hosts", "first"),
    [("gpu[08-11,15],cpu3", "gpu08"), ("a1,b[2-3]", "a1"), ("r[1-2]n[03-04]", "r1n03"), ("n-[009-010]", "n-009")],
)
def test_first_host(hosts, first):
    assert common.first_host(hosts) == first


NAMES = st.text("abn019-_.", min_size=1, max_size=4)
RANGES = st.lists(st.tuples(st.integers(0, 120), st.integers(0, 2), st.integers(1, 4)), min_size=1, max_size=3)


@given(st.lists(st.tuples(NAMES, st.lists(st.tuples(RANGES, NAMES | st.just("")), max_size=2)), min_size=1, max_size=3))
def test_the_first_host_is_the_first_of_the_expanded_list(groups):
    """A group is a prefix, then brackets of ranges (start, length, digits), each followed by more of the name."""
    texts, hosts = [], []
    for text, brackets in groups:
        choices = [[text]]
        for ranges, suffix in brackets:
            spans = [[f"{n:0{digits}}" for n in range(start, start + more + 1)] for start, more, digits in ranges]
            text += f"[{','.join('-'.join(dict.fromkeys([span[0], span[-1]])) for span in spans)}]{suffix}"
            choices.append([number + suffix for span in spans for number in span])
        texts.append(text)
        hosts += map("".join, itertools.product(*choices))
    assert common.first_host(",".join(texts)) == hosts[0]


def test_choice_of_gpu():
    second = common.Launch(rank=5, world_size=8, local_rank=1)
    assert common.gpu_index(second, 4, SRUN) == 1
    assert common.gpu_index(second, 1, SRUN) == 0
    with pytest.raises(UserError, match="local rank 1 has no GPU"):
        common.gpu_index(second, 1, {"LOCAL_RANK": "1"})


@pytest.mark.parametrize(("counted", "visible"), [(1, ""), (0, "0,1")])
def test_a_gpu_that_cannot_be_used_stops_the_run(monkeypatch, counted, visible):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: counted)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    with pytest.raises(UserError, match="finds no GPU that it can use; install a build .* or give device=cpu"):
        common.choose_device("auto", common.Launch())
    assert common.choose_device("cpu", common.Launch()).type == "cpu"


def test_a_card_that_is_too_old_for_the_wheel_stops_the_run(monkeypatch):
    answers = {"is_available": True, "device_count": 1, "get_device_capability": (7, 0), "get_device_name": "V100"}
    for name, answer in (answers | {"get_arch_list": ["sm_75", "sm_100", "compute_120"]}).items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    with pytest.raises(UserError, match="has no kernels for V100"):
        common.choose_device("auto", common.Launch())


def test_the_collectives_timeout_has_a_key(tasks, tmp_path):
    timeout = "torch.distributed.group.WORLD._get_backend(torch.device('cpu')).options._timeout"
    sabotage = f"before(common.Progress, '__init__', lambda *_: print({timeout}))"
    assert (
        "1:30:00"
        in tasks("star").start(tmp_path, "timeout_minutes=90", "max_steps=0", ranks=2, sabotage=sabotage).end().out
    )


def test_a_closed_standard_output_and_a_huge_seed(tasks, tmp_path):
    task = tasks("star")
    assert not task.start(tmp_path, "max_steps=1", f"seed={2**64 - 1}", sabotage="sys.stdout = None").end().err
    assert "seed: expected int from 0 to below 2^64" in task.start(tmp_path, f"seed={2**64}").refusal()


@pytest.mark.thorough
def test_meters_gather_and_gradients_on_three_processes():
    done = launch(*TORCHRUN, "--nproc-per-node=3", "-m", "tests.common.collectives", cwd=ROOT)
    assert "all agree" in done.stdout


@pytest.mark.thorough
def test_torchrun_speaks_once_and_equals_ranks_without_a_launcher(tasks, tmp_path):
    assert tasks("star").start(tmp_path, ranks=2, cold=True).end().out.count("batch 4 over 2 process(es)") == 1
    assert_same_run(tmp_path, tasks("star").unbroken(ranks=2))


@pytest.mark.thorough
def test_two_processes_see_what_two_micro_batches_see(tasks):
    one, two = tasks("star").unbroken("micro_batch_size=2", "max_steps=1"), tasks("star").unbroken(ranks=2)
    for key in ("loss", "grad_norm"):
        assert log(one)[0][key] == pytest.approx(log(two)[0][key], rel=1e-3)


@pytest.mark.skipif(not shutil.which("ompi_info"), reason="needs Open MPI")
def test_mpirun(tasks, tmp_path):
    flags = ["--oversubscribe", "-n", "2"]
    if os.geteuid() == 0:
        flags.append("--allow-run-as-root")
    launch("mpirun", *flags, sys.executable, SCRIPT, *tasks("star").arguments(tmp_path))
    assert_same_run(tmp_path, tasks("star").unbroken(ranks=2))
