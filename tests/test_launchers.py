"""Start-up under each launcher, and runs on several processes."""

import os
import shutil
import subprocess
import sys

import pytest
from support import ENV, ROOT, SHARED, TORCHRUN, assert_same_run, call, launch, log, metrics, tiny_arguments

import common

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
    ],
)
def test_who_launched_me(env, expected):
    assert common.detect_launch(env)[:3] == expected


def test_where_ranks_meet():
    assert common.detect_launch(SRUN).address == "node2"
    ports = {common.detect_launch(SRUN | other).port for other in ({}, {"SLURM_STEP_ID": "1"}, {"SLURM_JOB_ID": "8"})}
    assert len(ports) == 3 and all(20000 <= port < 30000 for port in ports)
    assert common.detect_launch(SRUN | {"MASTER_ADDR": "head", "MASTER_PORT": "12"})[3:] == ("head", 12)
    with pytest.raises(common.UserError, match="MASTER_ADDR"):
        common.detect_launch(MPI | {"OMPI_COMM_WORLD_LOCAL_SIZE": "1"})


@pytest.mark.parametrize(
    ("hosts", "first"),
    [("gpu[08-11,15],cpu3", "gpu08"), ("a1,b[2-3]", "a1"), ("r[1-2]n[03-04]", "r1n03"), ("n-[009-010]", "n-009")],
)
def test_first_host(hosts, first):
    assert common.first_host(hosts) == first


def test_choice_of_gpu():
    second = common.Launch(rank=5, world_size=8, local_rank=1)
    assert common.gpu_index(second, 4, SRUN) == 1
    assert common.gpu_index(second, 1, SRUN) == 0
    with pytest.raises(common.UserError, match="local rank 1 has no GPU"):
        common.gpu_index(second, 1, {"LOCAL_RANK": "1"})


def on_slurm(*command, gpus=0):
    cluster = SHARED / "tools/local-slurm"
    if not cluster.exists():
        pytest.skip("needs the throw-away SLURM cluster")
    env = ENV | {"FAKE_NODES": "2", "FAKE_GPUS": str(gpus), "PYTHONPATH": str(ROOT)}
    done = subprocess.run(["bash", cluster, *command], env=env, capture_output=True, text=True)
    if done.returncode == 77:
        pytest.skip(done.stderr.splitlines()[-1])
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("request_for_gpus", ["--gpus-per-task=1", "--gpus-per-node=2"])
def test_each_slurm_task_takes_its_own_gpu(request_for_gpus):
    code = """import common; from os import environ as env
visible = env["CUDA_VISIBLE_DEVICES"].split(",")
print(visible[common.gpu_index(common.detect_launch(env), len(visible), env)])"""
    chosen = on_slurm("srun", "-N1", "-n2", request_for_gpus, sys.executable, "-c", code, gpus=2)
    assert sorted(chosen.split()) == ["0", "1"]


def test_meters_gather_and_gradients_on_three_processes():
    done = launch(*TORCHRUN, "--nproc-per-node=3", ROOT / "tests/collectives.py", env=ENV | {"PYTHONPATH": str(ROOT)})
    assert "all agree" in done.stdout


@pytest.fixture(scope="module")
def torchrun_output(drawn, tmp_path_factory):
    output = tmp_path_factory.mktemp("torchrun")
    done = launch(*TORCHRUN, "--nproc-per-node=2", SCRIPT, *tiny_arguments(drawn, output))
    assert done.stdout.count("batch 4 over 2 process(es)") == 1
    return output


def test_two_processes_resume_bit_for_bit(drawn, torchrun_output, tmp_path):
    launch(*TORCHRUN, "--nproc-per-node=2", SCRIPT, *tiny_arguments(drawn, tmp_path, "max_steps=3"))
    launch(*TORCHRUN, "--nproc-per-node=2", SCRIPT, *tiny_arguments(drawn, tmp_path, "workers=1"))
    assert_same_run(tmp_path, torchrun_output)


def test_two_processes_see_what_two_micro_batches_see(drawn, torchrun_output, tmp_path):
    call(*tiny_arguments(drawn, tmp_path, "micro_batch_size=2", "max_steps=1"))
    for key in ("loss", "grad_norm"):
        assert log(tmp_path)[0][key] == pytest.approx(log(torchrun_output)[0][key], rel=1e-3)


def test_scores_do_not_depend_on_the_number_of_processes(drawn, torchrun_output, tmp_path):
    flags = ["--eval", "--weights", torchrun_output / "last.pt", "--output"]
    call(*flags, tmp_path / "all")
    assert metrics(tmp_path / "all") == pytest.approx(
        {k: v for k, v in metrics(torchrun_output).items() if "best" not in k}
    )
    data = shutil.copytree(drawn, tmp_path / "two faces")  # which leaves the third rank without any
    (listing,) = data.rglob("*_test.txt")
    listing.write_text("\n".join(listing.read_text().splitlines()[:2]))
    call(*flags, tmp_path / "one", "--opts", f"data={data}")
    launch(*TORCHRUN, "--nproc-per-node=3", SCRIPT, *flags, tmp_path / "three", "--opts", f"data={data}")
    assert metrics(tmp_path / "three") == pytest.approx(metrics(tmp_path / "one"))


@pytest.mark.parametrize(
    "launcher",
    [["srun", "-N2", "-n2", sys.executable], ["srun", "-n1", *TORCHRUN, "--nproc-per-node=2"]],
    ids=["srun on two nodes", "srun and torchrun"],
)
def test_slurm_equals_torchrun(drawn, torchrun_output, tmp_path, launcher):
    on_slurm(*launcher, SCRIPT, *tiny_arguments(drawn, tmp_path))
    assert_same_run(tmp_path, torchrun_output)


@pytest.mark.skipif(not shutil.which("ompi_info"), reason="needs Open MPI")
def test_mpirun_equals_torchrun(drawn, torchrun_output, tmp_path):
    flags = ["--oversubscribe", "-n", "2"] + ["--allow-run-as-root"] * (os.geteuid() == 0)
    launch("mpirun", *flags, sys.executable, SCRIPT, *tiny_arguments(drawn, tmp_path))
    assert_same_run(tmp_path, torchrun_output)
