"""The commands on a real SLURM of two nodes, whose GPUs are placeholders."""

import os
import subprocess
import sys

import pytest

from tests.support import ENV, ROOT, SHARED, TORCHRUN, assert_same_run

CLUSTER = SHARED / "tools/local-slurm"
pytestmark = pytest.mark.skipif(not CLUSTER.exists(), reason="needs the throw-away SLURM cluster")


def on_slurm(*command, gpus=0, status=0):
    path = os.pathsep.join([os.path.dirname(sys.executable), ENV["PATH"]])
    env = ENV | {"FAKE_NODES": "2", "PROCTRACK": "pgid", "FAKE_GPUS": str(gpus), "PYTHONPATH": str(ROOT), "PATH": path}
    # pgid signals only each task's own process group, as the usual cgroup does.
    done = subprocess.run(["bash", CLUSTER, *command], env=env, capture_output=True, text=True, timeout=400)
    if done.returncode == 77:
        pytest.skip(done.stderr.splitlines()[-1])
    assert done.returncode == status, done.stdout + done.stderr
    return done


@pytest.mark.parametrize("request_for_gpus", ["--gpus-per-task=1", "--gpus-per-node=2"])
@pytest.mark.thorough
def test_each_task_takes_its_own_gpu(request_for_gpus):
    code = """import common; from os import environ as env
visible = env["CUDA_VISIBLE_DEVICES"].split(",")
print(visible[common.gpu_index(common.detect_launch(env), len(visible), env)])"""
    chosen = on_slurm("srun", "-N1", "-n2", request_for_gpus, sys.executable, "-c", code, gpus=2).stdout
    assert sorted(chosen.split()) == ["0", "1"]


@pytest.mark.thorough
def test_torchrun_on_one_node_under_srun(tasks, tmp_path):
    task = tasks("star")
    on_slurm("srun", "-n1", *TORCHRUN, "--nproc-per-node=2", ROOT / "train_star.py", *task.arguments(tmp_path))
    assert_same_run(tmp_path, task.unbroken(ranks=2))


@pytest.mark.thorough
def test_a_mistake_on_one_node_ends_the_job(tasks, tmp_path):
    command = sys.executable, ROOT / "train_star.py", *tasks("star").arguments(tmp_path)
    on_node_2 = 'exec "$@" $([ "$SLURM_NODEID" = 1 ] && echo data=/absent)'
    done = on_slurm("srun", "-N2", "-n2", "bash", "-c", on_node_2, "bash", *command, status=2)
    assert done.stderr.count("data: /absent is not a folder") == 1 and "Traceback" not in done.stderr


# Signals the job as sbatch --signal does, but at its first step rather than by the clock.
PREEMPT = """
out=$1; shift
job=$(sbatch --parsable --ntasks-per-node=1 --gpus-per-node=1 --cpus-per-task=1 --output="$out" "$@")
state() { squeue --noheader --states=all --jobs="$job" --format=%T; }
until grep -qs 'epoch 1/' "$out" || [ "$(state)" = FAILED ]; do sleep 0.02; done
scancel --signal=USR1 "$job"
while state | grep -q ING; do sleep 0.5; done
cat "$out"
scontrol show job "$job"
"""


@pytest.mark.thorough
@pytest.mark.parametrize("example", ["srun", "torchrun"])
def test_the_examples_requeue_themselves_and_finish(task, tmp_path, example):
    opts = f"epochs={40 // task.steps_per_epoch}", "eval_every=9"
    command = ROOT / f"slurm/{example}.sbatch", ROOT / f"train_{task.name}.py", *task.arguments(tmp_path, *opts)
    printed = on_slurm("bash", "-c", PREEMPT, "bash", tmp_path / "out", *command, gpus=1).stdout
    for expected in ("over 2 process", "paused at", "resuming at", "finished at", "Restarts=1", "JobState=COMPLETED"):
        assert expected in printed, printed
    assert_same_run(tmp_path, task.unbroken(*opts, ranks=2))
