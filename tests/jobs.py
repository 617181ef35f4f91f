"""Runs the scripts as processes that a test can signal, kill and sabotage.

Ranks are forked from a server that has imported torch, which saves seconds each. As under plain srun, no launcher
cleans up after them. A `cold` job is the command that a user types: python, or torchrun for several ranks.
"""

import contextlib
import gc
import importlib
import multiprocessing
import os
import re
import resource
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import common
from tests.support import ENV, ROOT, TORCHRUN

PATIENCE = 180  # seconds after which a job counts as hung
SERVER = multiprocessing.get_context("forkserver")
SERVER.set_forkserver_preload(
    ["torch._dynamo", "torch.distributed.nn", "torchvision", "av", "ftfy", "h5py", "pytest", "yaml"]
)


def before(owner, name, action):
    """For sabotage: call `action` with the arguments of each call of that function, before it."""
    function = getattr(owner, name)

    def sabotaged(*given, **named):
        action(*given)
        return function(*given, **named)

    setattr(owner, name, sabotaged)


def cap_memory(spare_mb=400):
    """For sabotage: so much memory beyond the present, and half a minute of a CPU."""
    present = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, 2 * [present + spare_mb * 2**20])
    resource.setrlimit(resource.RLIMIT_CPU, (30, 30))


def run_rank(name, arguments, folder, env, sabotage, source):
    gc.freeze()  # or each collection would copy the server's pages
    os.setsid()
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(env)
    for stream, file in ((sys.stdout, "out"), (sys.stderr, "err")):
        os.dup2(os.open(file, os.O_WRONLY | os.O_APPEND), stream.fileno())
    torch.set_num_threads(1)
    sys.path.insert(0, str(source))
    script = importlib.import_module(name)
    made = []
    before(common.Progress, "__init__", lambda progress, *_: made.append(progress))
    exec(sabotage, globals() | {"script": script, "rank": int(env["RANK"]), "step": lambda: made[-1].step})
    with common.exit_on_user_error():
        script.main(arguments)


def wait_for(condition, pause=0.01, patience=PATIENCE):
    deadline = time.monotonic() + patience
    while not (result := condition()):
        assert time.monotonic() < deadline, "it hangs"
        time.sleep(pause)
    return result


class Job:
    """A started script, from the folder `source`.

    `sabotage` is code that each rank runs first. It has this module's names, `script`, `rank`, and `step()`, which is
    the step under way, from 1.
    """

    def __init__(self, name, *arguments, ranks=1, sabotage="", env=None, cold=False, launcher=None, source=ROOT):
        self._folder = tempfile.TemporaryDirectory()
        self.folder = Path(self._folder.name).resolve()
        arguments = list(map(str, arguments))
        env = ENV | (env or {})
        with (self.folder / "out").open("a") as out, (self.folder / "err").open("a") as err:
            if cold:
                launcher = (
                    [*(launcher or TORCHRUN), f"--nproc-per-node={ranks}"]
                    if launcher or ranks > 1
                    else [sys.executable]
                )
                options = {"cwd": self.folder, "env": env, "stdout": out, "stderr": err, "start_new_session": True}
                self.processes = [subprocess.Popen([*launcher, source / f"{name}.py", *arguments], **options)]
                return
        with socket.create_server(("127.0.0.1", 0)) as probe:
            env |= {"WORLD_SIZE": str(ranks), "MASTER_PORT": str(probe.getsockname()[1])}
        self.processes = [
            SERVER.Process(
                target=run_rank, args=(name, arguments, self.folder, env | {"RANK": str(rank)}, sabotage, source)
            )
            for rank in range(ranks)
        ]
        for process in self.processes:
            process.start()

    @property
    def out(self):
        return (self.folder / "out").read_text()

    @property
    def err(self):
        return (self.folder / "err").read_text()

    @property
    def statuses(self):
        return [each.poll() if isinstance(each, subprocess.Popen) else each.exitcode for each in self.processes]

    @property
    def step(self):
        return max(map(int, re.findall(r"  \[(\d+)/\d+\]", self.out)), default=0)

    def living(self):
        """All of the job's processes, loaders included: they are the ones that work in its folder."""
        found = []
        for link in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if (link / "cwd").readlink() == self.folder:
                    found.append(int(link.name))
        return found

    def until(self, condition, **pace):
        """Whether it came true while the job ran."""
        return wait_for(lambda: "ended" if None not in self.statuses else condition(), **pace) != "ended"

    def signal(self, number, pids=None):
        for pid in pids or self.living():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    def end(self, status=0):
        """Wait until no process is left. All ranks must have this status, unless it is None."""
        try:
            wait_for(lambda: None not in self.statuses and not self.living())
        finally:
            self.signal(signal.SIGKILL)
        assert status is None or set(self.statuses) == {status}, (self.statuses, self.out[-2000:] + self.err)
        return self

    def refusal(self):
        """The one line of a user's mistake."""
        (line,) = self.end(2).err.splitlines()
        assert line.startswith("error: ")
        return line
