"""Paths and helpers that several test files use."""

import contextlib
import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from formats.errors import UserError
from formats.hub import find_pretrained

ROOT = Path(__file__).resolve().parent.parent
HUB_MODEL = "microsoft/xclip-base-patch32"
SHARED = ROOT.parent / "shared"
# Threads change the order of sums, and the tests compare launchers bit for bit.
ENV = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
ENV = {name: value for name, value in ENV.items() if not name.startswith("SLURM_")}  # or USR1 would requeue the tests
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def slow(*values):
    """A test's parameters that run only with --thorough."""
    return pytest.param(*values, marks=pytest.mark.thorough)


@functools.cache
def _fetch(name):
    try:
        return find_pretrained(HUB_MODEL, name)
    except UserError:
        return None


def hub_file(name):
    return _fetch(name) or pytest.skip(f"needs the network, for {name} of {HUB_MODEL}")


def launch(*command, status=0, env=ENV, **options):
    done = subprocess.run([str(part) for part in command], env=env, capture_output=True, text=True, **options)
    assert done.returncode == status, done.stdout + done.stderr
    return done


def metrics(folder):
    return json.loads((folder / "metrics.json").read_text())


def log(folder):
    return [json.loads(line) for line in (folder / "log.jsonl").read_text().splitlines()]


def untimed_log(folder):
    return [{key: row[key] for key in row if key not in ("samples_per_s", "data_wait_s")} for row in log(folder)]


def checkpoint(folder, name="last.pt"):
    return torch.load(folder / name, weights_only=True)


def assert_same_run(one, other):
    """Bit for bit: weights, their average, the optimizer's state and the scores."""
    first, second = checkpoint(one), checkpoint(other)
    for key in ("step", "model", "best", "ema") if first["config"]["ema"] else ("step", "model", "best"):
        torch.testing.assert_close(first[key], second[key], rtol=0, atol=0)
    torch.testing.assert_close(*(c["updater"]["optimizer"]["state"] for c in (first, second)), rtol=0, atol=0)
    assert metrics(one) == metrics(other)


@contextlib.contextmanager
def gpu_waits_forbidden():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


class HostWaits(torch.overrides.TorchFunctionMode):
    """Collects the calls that would make the host wait for a GPU: reading a value, or sending a Python list."""

    READS = {"item", "tolist", "numpy", "cpu", "__bool__", "__float__", "__int__", "nonzero", "masked_select", "unique"}
    SENDS = {"tensor", "as_tensor", "new_tensor"}

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = function.__name__
        indices = args[1] if name in ("__getitem__", "__setitem__") else ()
        indices = indices if isinstance(indices, tuple) else (indices,)
        by_list_or_mask = any(isinstance(i, list) or getattr(i, "dtype", None) == torch.bool for i in indices)
        if name in self.READS | self.SENDS or by_list_or_mask:
            self.found.append(name)
        return function(*args, **(kwargs or {}))
