"""What a cluster does to a run: kills, signals, other hardware, failing ranks, full disks and bad numbers."""

import math
import random
import re
import shutil
import signal
import subprocess
import sys
import time

import pytest
import torch

from tests.jobs import Job
from tests.support import ROOT, TORCHRUN, assert_same_run, checkpoint, launch, log, metrics, slow, untimed_log


def assert_nothing_lost(output, unbroken):
    assert_same_run(output, unbroken)
    assert untimed_log(output) == untimed_log(unbroken)
    for best in unbroken.glob("best_*.pt"):
        torch.testing.assert_close(*(checkpoint(at, best.name)["model"] for at in (output, unbroken)), rtol=0, atol=0)
    assert not list(output.glob(".*.pt.partial"))


def at_step(step, action, method="step"):
    """Sabotage before that method of the Updater in that step, counted from 1."""
    return f"before(common.Updater, '{method}', lambda *_: step() == {step} and ({action}))\n"


def send(number):
    return f"os.killpg(0, {int(number)})"  # to the rank and its loaders, as launchers do


# Steps and saves last long enough to be hit, also while other tests take the cores.
SLOW = """
before(common.Updater, "step", lambda *_: time.sleep(0.1))
before(torch, "save", lambda *_: time.sleep(0.1))
"""


@pytest.mark.thorough
@pytest.mark.parametrize("ranks", [slow(1), 2])
def test_kill_9_at_random_moments(task, tmp_path, ranks, thorough):
    """The victim is any one process: a rank, a loader or torchrun. A third of the kills take all of them in a save."""
    kills = 20 if thorough else 3
    draws = random.Random(f"{task.name} {ranks}")
    opts = f"epochs={math.ceil(5 * kills / task.steps_per_epoch)}", f"eval_every={math.ceil(8 / task.steps_per_epoch)}"
    unbroken = task.unbroken(*opts, ranks=ranks)
    last = checkpoint(unbroken)["step"]
    landed = landed_in_a_save = 0

    def is_saving():
        return any(tmp_path.glob(".*.pt.partial"))

    for number, step in enumerate(sorted(draws.randrange(last // 2) for _ in range(kills))):
        workers = f"workers={draws.randrange(3)}"
        job = task.start(tmp_path, *opts, workers, "save_every=3", ranks=ranks, cold=thorough, sabotage=SLOW)
        deadline = time.monotonic() + (draws.uniform(0, 3) if number % 7 == 6 else math.inf)  # in the start-up
        job.until(lambda job=job, step=step, deadline=deadline: job.step > step or time.monotonic() > deadline)
        victims = job.living() or [job.processes[0].pid]
        if number % 3 == 1:
            job.until(is_saving, pause=0.0005)
        else:
            victims = [draws.choice(victims)]
            time.sleep(draws.uniform(0, 0.1))
        job.signal(signal.SIGKILL, victims)
        if any(job.end(None).statuses):
            landed += 1
        if is_saving():
            landed_in_a_save += 1
    assert landed >= 2 * kills / 3 and landed_in_a_save >= 1
    task.start(tmp_path, *opts, ranks=ranks, cold=thorough).end()
    assert_nothing_lost(tmp_path, unbroken)


@pytest.mark.parametrize(
    ("action", "status"),
    [("loader.kill()", 2), ("os.kill(os.getpid(), signal.SIGTERM)", 128 + signal.SIGTERM)],
)
def test_what_happens_while_an_evaluation_forks_its_loaders_is_not_lost(tasks, tmp_path, action, status):
    sabotage = f"""
def strike():
    for loader in multiprocessing.active_children():  # the training's
        {action}
        time.sleep(1)
os.register_at_fork(after_in_parent=strike)
before(script.face_pictures, "draw_evaluation", lambda *_: time.sleep(5))
"""
    job = tasks("star").start(tmp_path, "workers=1", "epochs=9", sabotage=sabotage).end(status)
    assert "scores at step" not in job.out and "Exception ignored" not in job.err


def test_kill_9_inside_each_kind_of_write(tasks, tmp_path):
    task = tasks("star")
    for name in ("log.jsonl", "step_00000003.pt", "last.pt", "metrics.json", "best_ema_nme.pt", "evaluation.png"):
        tear = f"os.readlink(f'/proc/self/fd/{{file}}').endswith('.{name}.partial') and not os.ftruncate(file, 9)"
        sabotage = f"before(os, 'fsync', lambda file: {tear} and {send(signal.SIGKILL)})"
        task.start(tmp_path, "save_every=3", sabotage=sabotage).end(-signal.SIGKILL)
    task.start(tmp_path).end()
    assert_nothing_lost(tmp_path, task.unbroken(ranks=1))


@pytest.mark.usually("video_clip")
def test_a_signal_to_any_rank_stops_all_at_one_step(task, tmp_path):
    """That is the step under way, or the next if another rank has already begun it."""
    saved = 0
    opts = ["epochs=4", "eval_every=4"] if task.steps_per_epoch < 20 else ["epochs=1"]
    for number, rank in {signal.SIGTERM: 1, signal.SIGUSR1: 0, signal.SIGINT: 1}.items():
        step = saved + 1
        sabotage = at_step(step, f"rank == {rank} and {send(number)}", "backward")
        sabotage += "before(common.Run, '__exit__', lambda *_: os.write(1, b'left at %d;' % step()))"
        job = task.start(tmp_path, *opts, "workers=1", "log_every=1000", ranks=2, sabotage=sabotage).end(128 + number)
        saved = checkpoint(tmp_path)["step"]
        assert saved in (step, step + 1) and re.findall(r"left at (\d+)", job.out) == 2 * [str(saved)]
        assert f"paused at step {saved}" in job.out and not job.err
    task.start(tmp_path, *opts, ranks=2).end()
    assert_same_run(tmp_path, task.unbroken(*opts, ranks=2))


@pytest.mark.thorough
def test_a_signal_in_an_evaluation_does_not_wait_for_it(task, tmp_path):
    sabotage = f"before(common.Run, 'test_batches', lambda *_: (rank and {send(signal.SIGTERM)}, time.sleep(1000)))"
    task.start(tmp_path, ranks=2, sabotage=sabotage).end(143)
    assert checkpoint(tmp_path)["step"] == task.steps_per_epoch
    task.start(tmp_path, ranks=2).end()
    assert_nothing_lost(tmp_path, task.unbroken(ranks=2))


@pytest.mark.parametrize(("handler", "status", "step"), [("SIG_DFL", 129, 2), ("SIG_IGN", 0, 3)])
def test_a_hang_up_saves_unless_it_is_ignored_as_under_nohup(tasks, tmp_path, handler, status, step):
    sabotage = f"signal.signal(signal.SIGHUP, signal.{handler})\n" + at_step(2, send(signal.SIGHUP))
    tasks("star").start(tmp_path, "max_steps=3", "workers=1", sabotage=sabotage).end(status)
    assert checkpoint(tmp_path)["step"] == step


def test_wandb_sees_one_run_and_a_crash(tasks, tmp_path):
    fake = """
from unittest import mock
sys.modules["wandb"] = wandb = mock.MagicMock()
wandb.init.side_effect = lambda **given: print("id", given["id"], given["resume"]) or mock.DEFAULT
wandb.init.return_value.finish = lambda exit_code=0: print("exit", exit_code)
"""
    task = tasks("star")
    first = task.start(tmp_path, "wandb=true", "max_steps=1", sabotage=fake).end().out
    second = task.start(tmp_path, "wandb=true", sabotage=fake + at_step(2, "1 / 0")).end(1).out
    assert re.search(r"id \w+ allow", first)[0] in second and "exit 0" in first and "exit 1" in second


def test_a_second_ctrl_c_does_not_wait_for_the_step(tasks, tmp_path):
    twice = f"[({send(signal.SIGINT)}, time.sleep(0.05)) for _ in range(2)], time.sleep(1000)"
    assert not tasks("star").start(tmp_path, sabotage=at_step(2, twice)).end(130).err


def test_ctrl_c_saves_although_it_has_ended_the_pipes_reader(tasks, tmp_path):
    close = "os.dup2((ends := os.pipe())[1], 1), os.close(ends[0])"
    job = tasks("star").start(tmp_path, sabotage=at_step(2, f"{close}, {send(signal.SIGINT)}")).end(130)
    assert checkpoint(tmp_path)["step"] == 2 and not job.err


@pytest.mark.parametrize(
    ("number", "env", "asked"),
    [
        (signal.SIGUSR1, {}, "requeue 7\n"),
        (signal.SIGUSR1, {"SLURM_ARRAY_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": "3"}, "requeue 7_3\n"),
        (signal.SIGTERM, {}, ""),
    ],
)
def test_only_usr1_requeues_and_only_once_after_the_save(tasks, tmp_path, number, env, asked):
    (tmp_path / "calls").touch()
    (tmp_path / "scontrol").write_text(f'#!/bin/sh\ntest -e {tmp_path}/last.pt && echo "$@" >> {tmp_path}/calls\n')
    (tmp_path / "scontrol").chmod(0o755)
    env = env | {"SLURM_JOB_ID": "7", "PATH": str(tmp_path)}
    tasks("star").start(tmp_path, ranks=2, env=env, sabotage=at_step(2, send(number))).end(128 + number)
    assert (tmp_path / "calls").read_text() == asked


@pytest.mark.thorough
def test_a_requeued_job_does_not_rewind_to_its_resume_file_again(tasks, tmp_path):
    task, flags = tasks("star"), ("--resume", tmp_path / "step_00000002.pt")
    task.start(tmp_path, "save_every=2", "max_steps=3").end()
    assert "resuming at step 2 " in task.start(tmp_path, "max_steps=4", flags=flags).end().out
    assert "resuming at step 4 " in task.start(tmp_path, flags=flags, env={"SLURM_RESTART_COUNT": "1"}).end().out


@pytest.mark.thorough
@pytest.mark.parametrize(("number", "ranks"), [slow(signal.SIGINT, 2), (signal.SIGKILL, 1)])
def test_a_signal_to_torchrun_alone_saves_and_leaves_no_rank_behind(tasks, tmp_path, number, ranks):
    arguments = tasks("star").arguments(tmp_path, "epochs=1000", "eval_every=1000", "workers=1")
    job = Job("train_star", *arguments, ranks=ranks, cold=True, launcher=TORCHRUN)
    assert job.until(lambda: job.step)
    job.signal(number, [job.processes[0].pid])
    assert "paused at step" in job.end(None).out
    assert checkpoint(tmp_path)["step"] == log(tmp_path)[-1]["step"]


@pytest.mark.thorough
def test_torchrun_restarts_a_failed_job(tasks, tmp_path):
    task = tasks("star")
    launcher = [*TORCHRUN, "--max-restarts=1"]
    job = Job("train_star", *task.arguments(tmp_path, "save_every=1"), ranks=2, cold=True, launcher=launcher)
    assert job.until(lambda: job.step > 1)
    job.signal(signal.SIGKILL, [max(job.living())])
    assert "resuming at step" in job.end().out
    assert_nothing_lost(tmp_path, task.unbroken(ranks=2))


# Each rank names the samples of its steps.
NAME_SAMPLES = """
training_batches = common.Run.training_batches
def name_samples(run, dataset, batches, parts, unreadable):
    def named():
        for epoch, indices in batches:
            for part in parts:
                for place in range(len(indices))[part]:
                    os.write(2, f"took {indices[place]} in place {place} of {indices} in epoch {epoch}\\n".encode())
            yield epoch, indices
    return training_batches(run, dataset, named(), parts, unreadable)
common.Run.training_batches = name_samples
"""


@pytest.mark.thorough
def test_a_run_resumes_on_any_number_of_processes_with_the_same_samples(task, tmp_path):
    def samples(output, ranks, *opts):
        job = task.start(output, "eval_every=9", *opts, ranks=ranks, sabotage=NAME_SAMPLES).end()
        return set(re.findall(r"took .*", job.err))

    whole = samples(tmp_path / "whole", 1)
    pauses = {2: task.steps_per_epoch - 1, 3: task.steps_per_epoch + 1, 1: None}
    parts = [samples(tmp_path, ranks, f"max_steps={pause}", "micro_batch_size=2") for ranks, pause in pauses.items()]
    assert all(parts) and set().union(*parts) == whole
    steps = [[row["step"] for row in log(folder) if "loss" in row] for folder in (tmp_path, tmp_path / "whole")]
    assert steps[0] == steps[1]


@pytest.mark.thorough
def test_scores_are_equal_on_one_two_and_three_processes(task, tmp_path):
    """The test sets are two or three batches, so that some leave a rank without a sample."""
    flags = "--eval", "--weights", task.unbroken(ranks=1) / "last.pt"
    size = {"video_clip": 7, "visdial": 12}.get(task.name, 4)
    for ranks in (1, 2, 3):
        task.start(tmp_path / str(ranks), f"micro_batch_size={size}", flags=flags, ranks=ranks).end()
    assert metrics(tmp_path / "1") == metrics(tmp_path / "2") == metrics(tmp_path / "3")


@pytest.mark.parametrize("failing", [0, 1])
@pytest.mark.usually("star")
def test_a_rank_that_raises_ends_the_job_with_its_message(task, tmp_path, failing):
    """The other is stuck, as in one of NCCL's collectives, which do not notice that a rank has gone."""
    sabotage = at_step(2, f"int('the cause') if rank == {failing} else time.sleep(1000)")
    job = task.start(tmp_path, "workers=1", "save_every=1", ranks=2, sabotage=sabotage).end(1)
    assert job.err.count("Traceback") == 1 and f"'the cause' (rank {failing} on " in job.err
    assert checkpoint(tmp_path)["step"] == 1


@pytest.mark.parametrize("place", ["common, 'load_config'", "script, 'read_faces'", "script, 'evaluate'"])
def test_a_mistake_on_one_rank_is_one_line_wherever_the_others_are(tasks, tmp_path, place):
    sabotage = f"before({place}, lambda *_: common.require(rank != 1, 'this node lacks a file'))"
    assert "lacks a file (rank 1 on " in tasks("star").start(tmp_path, ranks=3, sabotage=sabotage).refusal()


def test_ranks_leave_when_rank_0_is_killed(tasks, tmp_path):
    sabotage = at_step(2, "time.sleep(1000) if rank else os.kill(os.getpid(), 9)")
    job = tasks("star").start(tmp_path, "workers=1", ranks=2, sabotage=sabotage).end(None)
    assert job.statuses == [-9, 1] and "rank 1 has lost rank 0" in job.err


def test_ranks_that_do_not_share_the_folder_are_refused(tasks, tmp_path):
    task, sabotage = tasks("star"), "os.makedirs(f'node{rank}', exist_ok=True); os.chdir(f'node{rank}')"
    sabotage += f"\nif rank == 0: import shutil; shutil.copytree({str(task.unbroken(ranks=1))!r}, 'run')"
    assert "the ranks see other files" in task.start("run", "epochs=3", ranks=2, sabotage=sabotage).refusal()


@pytest.mark.thorough
def test_a_full_disk_leaves_the_last_checkpoint_whole(task, tmp_path):
    task.start(tmp_path, "save_every=1", sabotage=at_step(2, send(signal.SIGKILL))).end(-9)
    before = (tmp_path / "last.pt").read_bytes()
    full = at_step(2, f"resource.setrlimit(resource.RLIMIT_FSIZE, 2 * [{len(before) // 2}])")
    assert "last.pt: File too large" in task.start(tmp_path, sabotage=full).refusal()
    assert (tmp_path / "last.pt").read_bytes() == before and not list(tmp_path.glob(".*.partial"))
    task.start(tmp_path).end()
    assert_nothing_lost(tmp_path, task.unbroken(ranks=1))


@pytest.mark.usually("star")
def test_a_folder_without_room_or_rights_is_refused_before_the_first_step(task, tmp_path):
    size = (task.unbroken(ranks=1) / "last.pt").stat().st_size
    small = f"import shutil; usage = shutil.disk_usage('.')._replace(free={size}); shutil.disk_usage = lambda _: usage"
    job = task.start(tmp_path, sabotage=small)
    assert "checkpoints need" in job.refusal() and not job.step
    (tmp_path / "file").touch()
    assert "file/run: Not a directory" in task.start(tmp_path / "file/run").refusal()


def on_small_disks(*arguments, mounts, status=2):
    """In a namespace of its own, where each folder is a new file system with those options."""
    if subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode:
        pytest.skip("needs the right to mount")
    mount = "".join(f"mount -t tmpfs -o {options} none {folder} && " for folder, options in mounts.items())
    command = ["unshare", "--mount", "sh", "-c", mount + 'exec "$@"', "sh", sys.executable, *arguments]
    printed = launch(*command, status=status, timeout=90).stderr
    assert printed.count("\n") == (1 if status else 0)
    return printed


@pytest.mark.thorough
def test_real_small_and_read_only_disks(task, tmp_path):
    command = ROOT / f"train_{task.name}.py", *task.arguments(tmp_path, "workers=1")
    assert "checkpoints need" in on_small_disks(*command, mounts={tmp_path: "size=64k"})
    assert "cannot be written to" in on_small_disks(*command, mounts={tmp_path: "ro"})


@pytest.mark.thorough
def test_too_little_shared_memory_is_named_or_done_without(tasks, tmp_path):
    mounts = {"/dev/shm": "size=256k"}  # Docker's is 64 MB
    star = tasks("star").arguments(tmp_path / "star", "workers=1", "input_size=256")
    assert "out of memory in /dev/shm" in on_small_disks(ROOT / "train_star.py", *star, mounts=mounts)
    groupvit = tasks("groupvit").arguments(
        tmp_path, "workers=1", "image_size=[128,128]", "classification=", "segmentation=", "retrieval="
    )
    on_small_disks(ROOT / "train_groupvit.py", *groupvit, mounts=mounts, status=0)
    assert checkpoint(tmp_path)["step"] == 6


@pytest.mark.thorough
def test_two_live_runs_cannot_share_a_folder(task, tmp_path):
    first = task.start(tmp_path, sabotage=at_step(2, "wait_for(Path('go').exists)"))
    assert first.until(lambda: first.step)
    assert "another run is training here" in task.start(tmp_path, ranks=2).refusal()
    (first.folder / "go").touch()
    first.end()
    assert_nothing_lost(tmp_path, task.unbroken(ranks=1))


@pytest.mark.thorough
def test_a_changed_recipe_is_refused_but_hardware_and_more_epochs_are_not(task, tmp_path):
    output = shutil.copytree(task.unbroken(ranks=1), tmp_path / "run")
    refusal = task.start(output, "lr=0.5", "batch_size=2", "workers=1").refusal()
    assert re.findall(r"(\w+) \(", refusal) == ["batch_size", "lr"]
    assert_nothing_lost(output, task.unbroken(ranks=1))
    task.start(output, "epochs=3", "workers=1", "micro_batch_size=3", "precision=bf16", "keep=0").end()
    assert [row["step"] for row in log(output) if "loss" in row] == list(range(1, 3 * task.steps_per_epoch + 1))


def spoil_loss(when):
    """An infinite loss with a finite gradient, which only the loss gives away."""
    return f"""
backward = common.Updater.backward
common.Updater.backward = lambda self, loss, share: backward(self, loss + (torch.inf if {when} else 0), share)
"""


@pytest.mark.usually("groupvit")
def test_a_non_finite_loss_on_one_rank_reaches_no_weights(task, tmp_path):
    opts, sabotage = ("save_every=1", "keep=3", "max_steps=3"), spoil_loss("rank == 1 and step() == 2")
    job = task.start(tmp_path, *opts, "log_every=1000", ranks=2, sabotage=sabotage).end()
    first, second, third = (checkpoint(tmp_path, f"step_{step:08d}.pt") for step in (1, 2, 3))
    assert re.findall(r"step (\d) was skipped", job.out) == ["2"]
    for name, tensor in first["model"].items():
        assert "num_batches" in name or torch.equal(tensor, second["model"][name]), name
    torch.testing.assert_close(*(saved["updater"]["optimizer"]["state"] for saved in (first, second)), rtol=0, atol=0)
    assert all(tensor.isfinite().all() for key in ("model", "ema") for tensor in third[key].values())
    assert not all(map(torch.equal, second["model"].values(), third["model"].values()))


@pytest.mark.usually("visdial")
def test_a_loss_that_stays_non_finite_stops_the_run_and_says_where(task, tmp_path):
    sabotage = spoil_loss("step() >= 2") + "common.MAX_SKIPPED_IN_A_ROW = 3"
    refusal = task.start(tmp_path, "save_every=1", sabotage=sabotage).refusal()
    assert f"not finite from step 2 to 4, in epoch {3 // task.steps_per_epoch + 1}" in refusal
    assert checkpoint(tmp_path)["step"] == 3


def test_weights_that_have_overflowed_replace_no_checkpoint(tasks, tmp_path):
    sabotage = (
        "before(common.Checkpoints, 'save', lambda self: step() == 2 and self.updater.parameters[0].data.div_(0))"
    )
    job = tasks("star").start(tmp_path, "save_every=1", sabotage=sabotage)
    assert "is not finite, so nothing is saved" in job.refusal()
    assert checkpoint(tmp_path)["step"] == 1


@pytest.mark.usually("star")
def test_running_out_of_memory_names_micro_batch_size(task, tmp_path):
    wide = {
        "star": ["input_size=1024", "width=256"],
        "video_clip": ["frames=3000"],
        "groupvit": ["image_size=[1024,1024]"],
        "visdial": ["hidden_size=1000", "layers=1", "step_per=dialog"],
    }
    job = task.start(
        tmp_path, *wide[task.name], sabotage="before(common.Run, 'training_batches', lambda *_: cap_memory(100))"
    )
    assert "out of memory; lower micro_batch_size (now " in job.refusal()
