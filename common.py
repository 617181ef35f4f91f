"""What the training scripts share. Nothing here knows a task, and importing it changes nothing.

In this order: the shared config keys, distributed start-up, signals, meters, batches, AMP and the update, EMA, the run
and its folder, and what a loop keeps: its progress, log and checkpoints. docs/cluster.md describes the behaviour.
"""

import argparse
import contextlib
import copy
import ctypes
import dataclasses
import fcntl
import fnmatch
import functools
import gc
import importlib
import inspect
import itertools
import json
import logging
import math
import multiprocessing
import os
import platform
import random
import re
import resource
import shutil
import signal
import statistics
import subprocess
import sys
import threading
import time
import traceback
import typing
from collections import defaultdict, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from datetime import timedelta
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self, TypeVar

import numpy as np
import PIL
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.multiprocessing.reductions import reduce_tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim.lr_scheduler import LambdaLR, LRScheduler
from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate, get_worker_info
from tqdm import tqdm

from formats import logs, outputs
from formats.census import Census
from formats.checkpoints import CHECKPOINT_FORMAT, is_ours, read_checkpoint
from formats.config import config_text, load_config
from formats.dataset_paths import follow_data
from formats.errors import UserError, as_user_error, notes, require
from formats.files import ROOT, append_text, atomic_write, to_json, write_json
from formats.hub import read_pretrained, weights_digest
from formats.text import read_text

T = TypeVar("T")
ModuleT = TypeVar("ModuleT", bound=nn.Module)
FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])

SECONDS_BETWEEN_SAVES = 600
MAX_SKIPPED_IN_A_ROW = 30  # fp16 needs up to 16 to find its loss scale
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP)
# In the words of Python, CUDA and its libraries, the CPU's allocator, shared memory, and a loader that was killed.
OUT_OF_MEMORY = (
    r"MemoryError|out of memory|ALLOC_FAILED|can't allocate memory|bad_alloc|/torch_.*No space|by signal: (Killed|Bus)"
)

# ---------------------------------------------------------------------------------------------------------------------
# Config

# Types of keys whose values have limits: the number's type, the limit in words, and its test.
Count = Annotated[int, "from 1", lambda value: value >= 1]
Whole = Annotated[int, "from 0", lambda value: value >= 0]
Seed = Annotated[int, "from 0 to below 2^64", lambda value: 0 <= value < 2**64]
Amount = Annotated[float, "from 0", lambda value: value >= 0]
Share = Annotated[float, "from 0 to 1", lambda value: 0 <= value <= 1]
BelowOne = Annotated[float, "from 0 to below 1", lambda value: 0 <= value < 1]


@dataclasses.dataclass
class RunConfig:
    """The keys of every script. --help shows the comment beside each field, here and in the script's subclass."""

    data: str = ""  # the dataset's folder, as downloaded
    batch_size: Count = 128  # samples per optimizer step, over all processes
    micro_batch_size: Count = 32  # the most samples one process holds at once; accumulation follows from it
    epochs: Count = 1  # passes over the training set
    lr: Amount = 1e-3  # peak learning rate
    seed: Seed = 0  # decides the initial weights, the sample order and the augmentation
    ema: bool = False  # keep a moving average of the weights
    fresh: list[str] = dataclasses.field(default_factory=list)  # patterns of tensors not to take from --weights
    max_unreadable: Share = 0.02  # share of the training samples that may be missing or broken; they are resampled
    max_steps: Whole | None = None  # pause after this many steps in all: save, score, exit. The schedule is unchanged
    workers: Whole | Literal["auto"] = "auto"  # loaders per training process; auto: what its CPUs allow
    device: Literal["auto", "cpu", "cuda"] = "auto"  # auto: cuda where there is a GPU
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"  # auto: bf16 where native, fp16 on older GPUs
    compile: bool | Literal["auto"] = "auto"  # torch.compile for the @compiled blocks, in training; auto: off
    deterministic: bool = False  # only GPU kernels that repeat exactly; slower, and an operation that has none is named
    timeout_minutes: Count | None = None  # for which a process waits for the others; default: 10 on GPUs, else 30
    log_every: Count = 20  # steps between log lines
    save_every: Count = 1000  # steps between numbered checkpoints; last.pt is also saved every 10 minutes
    eval_every: Count = 1  # epochs between evaluations
    keep: Whole = 1  # numbered checkpoints kept
    tensorboard: bool = False  # mirror the log in TensorBoard
    wandb: bool = False  # mirror the log in Weights & Biases

    is_pretrained = False  # no key: whether the script has a model to score without --weights, which may be a hub id

    @staticmethod
    def model_keys() -> set[str]:
        """Those that scoring takes from our checkpoint, whatever the --config."""
        return set()

    @staticmethod
    def data_keys() -> set[str]:
        """Those that name a dataset's files."""
        return set()

    def keys_from_weights(self) -> set[str]:
        """Those that training too takes from our checkpoint."""
        return set()

    def default_weights(self) -> str:
        """What training starts from without --weights, if anything."""
        return ""

    def free_keys(self) -> set[str]:
        """Those that may change on resuming. Every other key is the recipe."""
        return {field.name for field in dataclasses.fields(RunConfig)} - {"batch_size", "lr", "seed", "ema", "fresh"}

    @property
    def data_path(self) -> Path:
        return Path(self.data).expanduser()

    def require_data(self) -> Path:
        require(self.data, "data: not set; give --opts data=FOLDER")
        require(self.data_path.is_dir(), f"data: {self.data} is not a folder; give --opts data=FOLDER")
        return self.data_path

    def most_unreadable(self, samples: int) -> int:
        return math.ceil(round(self.max_unreadable * samples, 6))


ConfigT = TypeVar("ConfigT", bound=RunConfig)

# These describe one launch, so a checkpoint does not pass them on to the next.
LAUNCH_KEYS = {"max_steps", "workers", "device", "precision", "compile"}

# ---------------------------------------------------------------------------------------------------------------------
# Distributed start-up


class Launch(NamedTuple):
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    address: str = "127.0.0.1"  # where rank 0 listens
    port: int = 29500


def first_host(hosts: str) -> str:
    """The first name in a SLURM host list, such as gpu08 in `gpu[08-11,15],cpu3`. Containers often lack scontrol."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", hosts).split(",")[0]


def detect_launch(env: Mapping[str, str]) -> Launch:
    """Who started this process. The order matters: torchrun's and mpirun's workers inherit SLURM's variables."""
    if "OMPI_COMM_WORLD_RANK" in env:
        rank, size, local_rank = (int(env[f"OMPI_COMM_WORLD_{name}"]) for name in ("RANK", "SIZE", "LOCAL_RANK"))
        one_node = int(env.get("OMPI_COMM_WORLD_LOCAL_SIZE", size)) == size
        require(one_node or "MASTER_ADDR" in env, "mpirun over several nodes needs -x MASTER_ADDR=<rank 0's host>")
        job = env.get("PMIX_NAMESPACE", "")
        launch = Launch(rank, size, local_rank, port=20000 + random.Random(job).randrange(10000))
    elif "SLURM_STEP_NUM_TASKS" in env and "SLURM_PROCID" in env and "SLURM_PTY_PORT" not in env:
        # Ranks cannot agree on a free port. Jobs share nodes and steps share jobs, so both ids go into it.
        port = 20000 + (int(env["SLURM_JOB_ID"]) * 101 + int(env["SLURM_STEP_ID"])) % 10000
        rank, size, local_rank = (int(env[f"SLURM_{name}"]) for name in ("PROCID", "STEP_NUM_TASKS", "LOCALID"))
        launch = Launch(rank, size, local_rank, first_host(env["SLURM_STEP_NODELIST"]), port)
    else:
        launch = Launch()
    # Job scripts often export these two themselves, and then srun still knows the local rank and the host.
    if "RANK" in env and "WORLD_SIZE" in env and ("LOCAL_RANK" in env or int(env["WORLD_SIZE"]) != launch.world_size):
        local_rank = int(env.get("LOCAL_RANK", launch.local_rank))
        launch = launch._replace(rank=int(env["RANK"]), world_size=int(env["WORLD_SIZE"]), local_rank=local_rank)
    address = env.get("MASTER_ADDR", launch.address)
    return launch._replace(address=address, port=int(env.get("MASTER_PORT", launch.port)))


def gpu_index(launch: Launch, visible: int, env: Mapping[str, str]) -> int:
    # srun and mpirun can show each task its own GPU, as number 0; torchrun's workers all see the same ones.
    if visible == 1 and "LOCAL_RANK" not in env:
        return 0
    require(launch.local_rank < visible, f"local rank {launch.local_rank} has no GPU: {visible} visible on this node")
    return launch.local_rank


def report_error(error: BaseException, where: str = "") -> int:
    """Say why the process ends. Returns its exit status."""
    if isinstance(error, SystemExit) and isinstance(error.code, int):
        return error.code
    if isinstance(error, KeyboardInterrupt):
        return 128 + signal.SIGINT
    is_users = isinstance(error, UserError)
    text = f"error: {' '.join(str(error).splitlines())}" if is_users else "".join(traceback.format_exception(error))
    print(text.rstrip() + where, file=sys.stderr, flush=True)
    return 2 if is_users else 1


@contextlib.contextmanager
def exit_on_user_error() -> Iterator[None]:
    try:
        yield
    except (UserError, KeyboardInterrupt) as error:
        sys.exit(report_error(error))


class Peers:
    """A key-value store that ranks use to agree and to report errors without a collective, in which one may be stuck.

    As a context manager it ends all ranks together. The first to fail says why, and the others exit at once.
    """

    def __init__(self, launch: Launch) -> None:
        self.launch = launch
        self.all_are_exiting = False
        self.store: Any = dist.HashStore()
        self._decisions = range(0)  # the numbers of those that are still in the store
        if launch.world_size > 1:
            os.environ.update(MASTER_ADDR=launch.address, MASTER_PORT=str(launch.port))
            store = next(dist.rendezvous("env://", launch.rank, launch.world_size))[0]
            # torchrun keeps its store when it restarts the ranks.
            self.store = dist.PrefixStore(f"launch {store.add(f'launches of {launch.rank}', 1)}", store)

    def set_once(self, key: str, value: object) -> str:
        """The value of whichever rank gave one first. An empty one only reads."""
        return self.store.compare_set(key, "", str(value)).decode()

    def decide(self, proposal: int) -> int:
        """The first rank to get here decides for all. Like a collective, all must call it, but none waits."""
        self._decisions = range(self._decisions.start, self._decisions.stop + 1)
        return int(self.set_once(f"decision {self._decisions[-1]}", int(proposal)))

    def barrier(self) -> None:
        gather_objects(None)
        if self.launch.rank == 0:  # all ranks have read these by now
            for number in self._decisions:
                self.store.delete_key(f"decision {number}")
        self._decisions = range(self._decisions.stop, self._decisions.stop)

    def is_first_to_exit(self) -> bool:
        return self.set_once("first to exit", self.launch.rank) == str(self.launch.rank)

    def __enter__(self) -> Self:
        if self.launch.world_size > 1:
            self._watcher = threading.Thread(target=self._watch, args=[self.store.clone()], daemon=True)
            self._watcher.start()
        return self

    def _watch(self, store: Any) -> None:
        status = None
        with contextlib.suppress(dist.DistError):
            store.wait(["status"], timedelta(days=365))
            status = int(store.get("status"))
            store.set(f"told {self.launch.rank}", "")
            if self.launch.rank == 0:  # it may be the store's host
                store.wait([f"told {rank}" for rank in range(self.launch.world_size)], timedelta(seconds=5))
        if status is None:
            os.write(2, f"error: rank {self.launch.rank} has lost rank 0, or its torchrun\n".encode())
        if status != 0:
            os._exit(status or 1)  # the main thread may never return from a collective

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if self.launch.world_size == 1:
            return
        with contextlib.suppress(dist.DistError):  # the watcher notices that too
            if error is None or self.all_are_exiting or (isinstance(error, SystemExit) and not error.code):
                if self.store.add("done", 1) == self.launch.world_size:
                    self.store.set("status", "0")
            elif self.is_first_to_exit():
                self.store.set("status", str(report_error(error, f" (rank {self.launch.rank} on {platform.node()})")))
        self._watcher.join()


def choose_device(device_type: str, launch: Launch) -> torch.device:
    """`auto` takes the CPU only if this process was given no GPU, not if PyTorch fails to use one."""
    given = os.environ.get("CUDA_VISIBLE_DEVICES", os.environ.get("SLURM_JOB_GPUS", ""))
    has_gpu = torch.cuda.device_count() or re.match(r"\d|GPU-|MIG-", given)  # the count needs no working driver
    if device_type == "cpu" or (device_type == "auto" and not has_gpu):
        return torch.device("cpu")
    build = f"PyTorch {torch.__version__}, built for CUDA {torch.version.cuda}"
    fix = "install a build that suits the card and the driver (see nvidia-smi and pytorch.org), or give device=cpu"
    require(torch.cuda.is_available(), f"device: {build}, finds no GPU that it can use; {fix}")
    device = torch.device("cuda", gpu_index(launch, torch.cuda.device_count(), os.environ))
    major, minor = torch.cuda.get_device_capability(device)
    oldest = min(map(int, re.findall(r"sm_(\d+)", " ".join(torch.cuda.get_arch_list()))), default=0)
    require(10 * major + minor >= oldest, f"device: {build}, has no kernels for {device_name(device)}; {fix}")
    torch.cuda.set_device(device)
    return device


def init_distributed(device_type: str = "auto", peers: Peers | None = None, minutes: int | None = None) -> torch.device:
    """Select this process's device and, when there are several processes, join them. They wait so many `minutes`."""
    peers = peers or Peers(detect_launch(os.environ))
    launch = peers.launch
    device = choose_device(device_type, launch)
    if launch.world_size > 1:
        # Imported later, as optimizers do, its default arguments would keep the group alive for good. The group's
        # threads would then outlive the interpreter, and now and then abort a finished run.
        importlib.import_module("torch.distributed.nn")
        options: dict[str, Any] = (
            {"backend": "nccl", "device_id": device} if device.type == "cuda" else {"backend": "gloo"}
        )
        options["timeout"] = timedelta(minutes=minutes) if minutes else None
        dist.init_process_group(store=peers.store, rank=launch.rank, world_size=launch.world_size, **options)
    return device


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else torch.cpu.get_capabilities()["cpu_name"]


def tune_process(device: torch.device, precision: str) -> int:
    """Set the process-wide speed switches. Returns the number of CPUs that this process has to itself."""
    cpus = os.sched_getaffinity(0) if sys.platform == "linux" else set(range(os.cpu_count() or 1))
    place = (platform.node(), cpus)
    own_cpus = max(1, len(cpus) // gather_objects(place).count(place))
    if "OMP_NUM_THREADS" not in os.environ:  # under srun and mpirun each process would take every core
        torch.set_num_threads(min(own_cpus, torch.get_num_threads()))
    torch.set_flush_denormal(True)
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = precision != "fp32"
    if device.type == "cpu" and platform.libc_ver()[0] == "glibc":
        # Keep freed activations in the heap, or each step takes their pages from the kernel again.
        ctypes.CDLL(None).mallopt(-1, -1)  # M_TRIM_THRESHOLD
        ctypes.CDLL(None).mallopt(-4, 0)  # M_MMAP_MAX
    return own_cpus


def use_deterministic_kernels() -> None:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # which older cuBLAS needs for that
    torch.backends.cudnn.benchmark = False
    torch.use_deterministic_algorithms(True)


def count_workers(cfg: RunConfig, device: torch.device, cpus: int) -> int:
    if cfg.workers != "auto":
        return cfg.workers
    # On a CPU the model needs the cores, and loading is a small part of a step.
    return min(cpus - 1, 32) if device.type == "cuda" else cpus // 8


def get_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def get_world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def is_main_process() -> bool:
    return get_rank() == 0


def print0(text: str) -> None:
    if is_main_process():
        encoding = sys.stdout.encoding or "utf-8"
        try:
            tqdm.write(text.encode(encoding, "backslashreplace").decode(encoding))
            sys.stdout.flush()
        except OSError:  # Ctrl-C ends the `| tee` behind a run, and a hang-up its terminal, before it has saved
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


class _PrintOnce(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print0(record.getMessage())


def gather_objects(value: T) -> list[T]:
    """Every rank's value, in rank order, on every rank."""
    values = [value] * get_world_size()
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values


def gather_lists(items: Iterable[T]) -> list[T]:
    """Every rank's items, in rank order, on every rank."""
    return list(itertools.chain(*gather_objects(list(items))))


def rank_batches(rows: Any, size: int) -> list[Any]:
    """This rank's part of the batches of a sequence or tensor. They are the same on any number of ranks."""
    starts = range(0, len(rows), size)
    first, stop = (math.ceil(len(starts) * rank / get_world_size()) for rank in (get_rank(), get_rank() + 1))
    return [rows[start : start + size] for start in starts[first:stop]]


def require_finite(output: Tensor) -> Tensor:
    require(output.isfinite().all(), "the model's output is not finite; try precision=fp32")
    return output


def gather_rows(parts: Iterable[Tensor]) -> Tensor:
    """A model's outputs from all ranks, of which some may have none, on the host."""
    local = list(parts)
    return require_finite(torch.cat(gather_lists([torch.cat(local).cpu()] if local else [])))


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor) -> Tensor:
        parts = [rows.new_empty(rows.shape) for _ in range(get_world_size())]
        dist.all_gather(parts, rows.contiguous())
        return torch.stack(parts)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        gradient = gradient.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(gradient)  # every rank's loss depends on this rank's rows
        return gradient[get_rank()]


def all_gather(rows: Tensor, counts: Sequence[int] | None = None) -> Tensor:
    """Every rank's rows, concatenated and differentiable. Knowing their `counts` saves a wait for the device."""
    if get_world_size() == 1:
        return rows
    counts = counts or gather_objects(len(rows))
    padded = torch.cat([rows, rows.new_zeros(max(counts) - len(rows), *rows.shape[1:])])
    return torch.cat([part[:count] for part, count in zip(_Gather.apply(padded), counts, strict=True)])


# ---------------------------------------------------------------------------------------------------------------------
# Signals


class StopSignals:
    """TERM, INT, HUP and USR1 end the run at once, unless they are deferred because there are steps to save."""

    def __init__(self, peers: Peers, requeues: bool) -> None:
        self.peers = peers
        self.requeues = requeues
        self._is_deferred = False
        self._caught = 0  # the first that has reached this rank
        self._agreed = 0  # the one on which all ranks stop

    def defer(self) -> None:
        self._is_deferred = True

    def stop_requested(self) -> bool:
        """Whether any rank has had a signal. All ranks get the same answer."""
        caught = self.peers.set_once("signal", self._caught or "")
        self._agreed = self.peers.decide(int(caught or 0))
        return bool(self._agreed)

    def release(self) -> None:
        """Everything is saved, so signals need not wait."""
        if not self._agreed:
            self._is_deferred = False
            self._exit_if_caught()

    def _catch(self, number: int, _: object) -> None:
        is_second_ctrl_c = number == self._caught == signal.SIGINT
        self._caught = self._caught or int(number)
        if is_second_ctrl_c or not self._is_deferred:
            self._exit_if_caught()

    def _exit_if_caught(self) -> None:
        if self._caught:
            self.defer()  # launchers send several, which must not disturb the exit
            sys.exit(128 + self._caught)

    @contextlib.contextmanager
    def handled(self) -> Iterator[None]:
        for number in STOP_SIGNALS:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                signal.signal(number, self._catch)
        try:
            yield
            if self._agreed:
                self.peers.all_are_exiting = True
                sys.exit(128 + self._agreed)
        except SystemExit as stop:
            # Only after USR1, since scancel sends TERM too.
            if stop.code == 128 + signal.SIGUSR1 and self.requeues and self.peers.is_first_to_exit():
                requeue(os.environ)
            raise


def requeue(env: Mapping[str, str]) -> None:
    """Put this SLURM job back in the queue."""
    # One task of an array has the array's id, under which all of its tasks would be requeued.
    job = "{SLURM_ARRAY_JOB_ID}_{SLURM_ARRAY_TASK_ID}" if "SLURM_ARRAY_TASK_ID" in env else "{SLURM_JOB_ID}"
    command = ["scontrol", "requeue", job.format_map(env)]
    print(" ".join(command), file=sys.stderr, flush=True)
    with as_user_error("the job cannot be requeued: scontrol", OSError):
        subprocess.run(command)  # it says itself why it refuses


def signal_when_orphaned(number: int) -> None:
    """Have Linux send this signal when the parent dies, even of kill -9."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(1, int(number))  # PR_SET_PDEATHSIG


@contextlib.contextmanager
def reraise_unraisable() -> Iterator[None]:
    """Python drops what a signal's handler raises in a fork or a __del__: our exit, or the news of a dead loader."""
    hook = sys.unraisablehook
    handler = signal.getsignal(signal.SIGALRM)

    def raise_soon(unraisable: Any) -> None:
        error = unraisable.exc_value

        def raise_again(*_: object) -> None:
            raise error

        if isinstance(error, SystemExit) or "DataLoader worker" in str(error):
            signal.signal(signal.SIGALRM, raise_again)
            signal.setitimer(signal.ITIMER_REAL, 0.1)
        else:
            hook(unraisable)

    sys.unraisablehook = raise_soon
    try:
        yield
    finally:
        sys.unraisablehook = hook
        if signal.getsignal(signal.SIGALRM) is not handler:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, handler)


# ---------------------------------------------------------------------------------------------------------------------
# Meters


class SmoothedValue:
    """A series, summarised over a window and over all time. Tensors stay on their device until a summary is read."""

    def __init__(self, window_size: int | None = 20, fmt: str = "{median:.4f} ({global_avg:.4f})") -> None:
        self.fmt = fmt
        self._pending: list[tuple[float | Tensor, float]] = []
        self._window: deque[float] = deque(maxlen=window_size)
        self._sums = np.zeros(2)  # of the weighted values, and of the weights

    def update(self, value: float | Tensor, n: float = 1) -> None:
        """Record a mean over `n` samples."""
        if n:
            self._pending.append((value.detach().clone() if isinstance(value, Tensor) else value, n))

    def _fetch(self) -> None:
        tensors = [value.reshape(()) for value, _ in self._pending if isinstance(value, Tensor)]
        fetched = iter(torch.stack(tensors).tolist() if tensors else [])
        for value, n in self._pending:
            number = float(next(fetched) if isinstance(value, Tensor) else value)
            self._window.append(number)
            self._sums += (number * n, n)
        self._pending.clear()

    @property
    def values(self) -> list[float]:
        self._fetch()
        return list(self._window)

    @property
    def sums(self) -> np.ndarray:
        self._fetch()
        return self._sums

    @property
    def global_avg(self) -> float:
        total, count = self.sums.tolist()
        return total / count if count else math.nan

    @property
    def median(self) -> float:
        return statistics.median(self.values or [math.nan])

    @property
    def value(self) -> float:
        return (self.values or [math.nan])[-1]

    def __str__(self) -> str:
        return self.fmt.format(median=self.median, global_avg=self.global_avg, value=self.value)


class MetricLogger:
    """Meters by name."""

    def __init__(self) -> None:
        self.meters: dict[str, SmoothedValue] = defaultdict(SmoothedValue)

    def update(self, n: float = 1, **values: float | Tensor) -> None:
        """Record means over `n` samples."""
        for name, value in values.items():
            self.meters[name].update(value, n)

    def __getattr__(self, name: str) -> SmoothedValue:
        if name in vars(self).get("meters", ()):
            return self.meters[name]
        raise AttributeError(f"no meter is named {name!r}")

    def __str__(self) -> str:
        return "  ".join(f"{name}: {meter}" for name, meter in self.meters.items())

    def sums_over_ranks(self) -> dict[str, np.ndarray]:
        """Each meter's `sums`, in one exchange. Ranks may hold different meters, or none."""
        totals: dict[str, np.ndarray] = {}
        for name, sums in gather_lists((name, meter.sums) for name, meter in self.meters.items()):
            totals[name] = totals.get(name, 0) + sums
        return totals


def peak_memory_mb() -> float:
    """Of the GPU when one is in use, else of this process."""
    if torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated() / 2**20
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def progress_bar(items: Iterable[T] | None = None, **options: Any) -> tqdm:
    """Shown by rank 0, and only on a terminal."""
    layout = "{desc} {bar:12} {n_fmt}/{total_fmt} {remaining}{postfix}"
    hide = None if is_main_process() else True
    return tqdm(items, leave=False, file=sys.stdout, disable=hide, bar_format=layout, **options)


# ---------------------------------------------------------------------------------------------------------------------
# Batches

BatchKey = tuple[int, list[int]]  # an epoch, and indices into a dataset


class MicroBatch(NamedTuple):
    tensors: Any  # as the dataset has collated them
    size: int  # samples that count
    share: float  # of the step's samples; a filler, which keeps a rank in step with the others, has none


def seed_host(*key: object) -> None:
    """Seed Python's, NumPy's and torch's CPU generators from a key."""
    random.seed(str(key))
    np.random.seed(random.getrandbits(32))
    torch.default_generator.manual_seed(random.getrandbits(63))


def seed_device(device: torch.device, *key: object) -> None:
    """The same, and the generator of the device."""
    seed_host(*key)
    if device.type == "cuda":
        torch.cuda.manual_seed(random.getrandbits(63))


class Order:
    """Which samples each step takes. The seed and the step decide; ranks and micro-batches only divide them up."""

    def __init__(self, samples: int, cfg: RunConfig, world_size: int | None = None) -> None:
        ranks = world_size or get_world_size()
        self.samples = samples
        self.seed = cfg.seed
        self.batch_size = min(cfg.batch_size, samples)
        self.steps_per_epoch = samples // self.batch_size  # the rest, other samples in each epoch, is left out
        # Every rank runs as many micro-batches, since BatchNorm and DDP wait for each other in each.
        self.micro_batches = math.ceil(self.batch_size / (ranks * cfg.micro_batch_size))
        sizes = map(len, np.array_split(range(self.batch_size), self.micro_batches * ranks))
        parts = [slice(*bounds) for bounds in itertools.pairwise(itertools.accumulate(sizes, initial=0))]
        self.parts_by_rank = [parts[rank::ranks] for rank in range(ranks)]  # where its micro-batches lie in a batch
        self.parts = self.parts_by_rank[get_rank()]

    def generator(self, epoch: int) -> np.random.RandomState:
        return np.random.RandomState([self.seed % 2**32, epoch])

    def batches(
        self, steps: range, shuffle: Callable[[np.random.RandomState], Any] | None = None
    ) -> Iterator[BatchKey]:
        """An epoch's order is what `shuffle` draws; by default any permutation."""
        for step in steps:
            epoch, number = divmod(step, self.steps_per_epoch)
            if number == 0 or step == steps.start:
                generator = self.generator(epoch)
                shuffled = shuffle(generator) if shuffle else generator.permutation(self.samples)
            yield epoch, shuffled[number * self.batch_size : (number + 1) * self.batch_size].tolist()


@dataclasses.dataclass
class _SeededBatches(Dataset):
    """Loads a batch so that each sample's random numbers depend on (seed, epoch, index) alone.

    Samples are tuples that stack, unless the dataset has a method `collate` that makes tensors of a list of them.
    """

    dataset: Any
    seed: int
    retries: int  # how many others to try in place of a sample that cannot be read

    def __getitem__(self, key: BatchKey) -> tuple[Any, dict[int, str]]:
        epoch, indices = key
        samples = []
        failures = {}
        for index in indices:
            seed_host(self.seed, epoch, index)
            for _ in range(1 + self.retries):
                try:
                    samples.append(self.dataset[index])
                    break
                except UserError as error:  # raised in a worker, it would come back inside a traceback
                    failures[index] = str(error)
                    index = random.randrange(len(self.dataset))
        if not samples or (self.retries and len(samples) < len(indices)):
            return None, failures
        return getattr(self.dataset, "collate", default_collate)(samples), failures


@dataclasses.dataclass
class _Streams(IterableDataset):
    """Each worker goes through some of the items, and yields all that `read` makes of them."""

    read: Callable[[Any], Iterable[Any]]
    items: Sequence[Any]

    def __iter__(self) -> Iterator[Any]:
        worker = get_worker_info()
        for item in self.items[worker.id :: worker.num_workers] if worker else self.items:
            yield from self.read(item)


# Python 3.14's default on Linux would give each worker its own copy of the dataset.
_Context: Any = type(multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn"))


class _Worker(_Context.Process):
    """A class of its own tells our loaders from the script's other child processes."""


class _WorkerContext(_Context):
    Process = _Worker


def _start_worker(_: int) -> None:
    # Launchers signal workers too, and their death would end the run before it has saved.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    signal_when_orphaned(signal.SIGKILL)
    ForkingPickler.register(Tensor, _send_tensor)
    gc.freeze()  # a collection would write to, and so copy, every page of objects that the fork shares


def _send_tensor(tensor: Tensor) -> Any:
    # Shared memory costs an open file for each tensor, and a batch may have hundreds of small tables of indices.
    if tensor.dtype != torch.int64:
        with contextlib.suppress(RuntimeError):  # /dev/shm is full. The queue would drop the batch, and the run hang
            return reduce_tensor(tensor.share_memory_())
    return torch.from_numpy, (tensor.numpy(),)


def _kill_workers() -> None:
    # Since they ignore TERM, one that an exception left alive would hang the interpreter at exit.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for child in multiprocessing.active_children():
        if isinstance(child, _Worker):
            child.kill()


def _loader(dataset: Dataset, workers: int, **options: Any) -> DataLoader:
    return DataLoader(
        dataset,
        batch_size=None,
        num_workers=workers,
        worker_init_fn=_start_worker,
        multiprocessing_context=_WorkerContext() if workers else None,
        generator=torch.Generator(),
        **options,
    )


def _unchanged(item: T) -> T:
    return item


def load_stream(read: Callable[[Any], Iterable[T]], items: Sequence[Any], workers: int) -> Iterator[T]:
    """All that `read` yields for this rank's share of the items. Workers interleave the items' results."""
    share = items[get_rank() :: get_world_size()]
    return iter(_loader(_Streams(read, share), min(workers, len(share)), collate_fn=_unchanged))


def load_batches(
    dataset: Any,
    keys: Iterable[BatchKey],
    seed: int,
    workers: int,
    device: torch.device,
    unreadable: dict[int, str] | None = None,
    resample: bool = False,
    ahead: int = 0,
) -> Generator[Any, None, None]:
    """One batch on the host for each key. For a GPU, workers load so many `ahead`, or two each if that is more.

    A sample's UserError ends the run, unless there is an `unreadable` to note it in. The sample is then resampled or
    left out; a batch with nothing left is None.
    """
    for batch, failures in _loader(
        _SeededBatches(dataset, seed, retries=100 if resample else 0),
        workers,
        sampler=keys,
        pin_memory=device.type == "cuda",
        prefetch_factor=max(2, math.ceil(ahead / workers)) if workers and device.type == "cuda" else None,
    ):
        if unreadable is not None and (batch is not None or not resample):
            unreadable.update(failures)
        elif failures:
            raise UserError(next(iter(failures.values())))
        # A tensor from a worker keeps a file open until it is copied, and a step may hold hundreds of batches.
        yield copy.deepcopy(batch) if workers and device.type == "cpu" else batch


_copy_stream = functools.cache(torch.cuda.Stream)


def to_device(batch: Any, device: torch.device) -> Any:
    """Move the tensors in nested lists and named tuples."""
    if isinstance(batch, list | tuple):
        return getattr(batch, "_make", list)(to_device(part, device) for part in batch)
    if not isinstance(batch, Tensor):
        return batch
    if device.type != "cuda" or batch.is_cuda or batch.nbytes < 2**20:
        return batch.to(device, non_blocking=True)
    # The host runs ahead of the GPU. On a stream of their own, pixels arrive while earlier work is still under way.
    with torch.cuda.stream(_copy_stream(device)):
        moved = batch.to(device, non_blocking=True)
    torch.cuda.current_stream(device).wait_stream(_copy_stream(device))
    moved.record_stream(torch.cuda.current_stream(device))
    return moved


def constant(values: Sequence[float], device: torch.device) -> Tensor:
    """A few numbers, filled in on the device: torch.tensor would copy them there, and the host wait for that."""
    return torch.stack([torch.full((), float(value), device=device) for value in values])


# ---------------------------------------------------------------------------------------------------------------------
# AMP and the update


def choose_precision(precision: str, device: torch.device) -> torch.dtype:
    if precision != "auto":
        return {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[precision]
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    return torch.bfloat16 if torch.cpu.get_capabilities().get("avx512_bf16") else torch.float32


def autocast(device: torch.device, dtype: torch.dtype) -> torch.amp.autocast:
    return torch.amp.autocast(device.type, dtype, enabled=dtype != torch.float32)


def full_precision(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Turns autocast off, on the devices that have it."""
    # The meta device has no autocast. Asking `is_autocast_available` would make torch 2.11 compile anew at each step.
    return contextlib.nullcontext() if device.type == "meta" else autocast(device, torch.float32)


@contextlib.contextmanager
def scoring(device: torch.device, dtype: torch.dtype) -> Iterator[None]:
    """Autocast without gradients. It casts each weight once for as long as it lasts."""
    with torch.no_grad(), autocast(device, dtype):
        yield


@contextlib.contextmanager
def tf32_products(enabled: bool) -> Iterator[None]:
    """Let a GPU's fp32 matrix products round their inputs to fp16's digits, and run on its tensor cores."""
    before = torch.backends.cuda.matmul.allow_tf32
    torch.backends.cuda.matmul.allow_tf32 = enabled or before
    try:
        yield
    finally:
        torch.backends.cuda.matmul.allow_tf32 = before


def attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """PyTorch's kernel, but for bf16 on a CPU, where that takes twice as long as the bare formula."""
    if mask is None and q.is_cpu and torch.is_autocast_enabled("cpu"):
        return ((scale * q.contiguous()) @ k.contiguous().mT).softmax(-1) @ v
    return nn.functional.scaled_dot_product_attention(q, k, v, mask, scale=scale)


class Compiler:
    """The decorator `compiled`. It acts once an Updater has turned it on, and never in scoring."""

    is_on = False

    def turn(self, on: bool, device: torch.device) -> None:
        needed = os.environ.get("CC", "gcc") if device.type == "cuda" else os.environ.get("CXX", "g++")
        self.is_on = on and bool(shutil.which(needed))
        if self.is_on:
            torch._dynamo.config.recompile_limit = 64  # one block serves many sizes
            torch._dynamo.config.optimize_ddp = False  # it would split blocks at DDP's buckets, and can crash there
        elif on:
            print0(f"compile: {needed} is not installed, so training goes on without")

    def __call__(self, function: FunctionT) -> FunctionT:
        """Mark a repeated block. Its instances share the code, so that takes far less time than the whole model."""
        optimised = functools.cache(lambda: torch.compile(function, dynamic=False))

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            is_wanted = self.is_on and torch.is_grad_enabled() and not torch.compiler.is_compiling()
            return (optimised() if is_wanted else function)(*args, **kwargs)

        return typing.cast(FunctionT, call)

    def varying(self, tensor: Tensor) -> Tensor:
        """Compiled blocks are to take any length of its first axis. Otherwise each new shape is compiled anew."""
        if self.is_on:
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return tensor


compiled = Compiler()


def running_statistics(model: nn.Module) -> list[Tensor]:
    return [buffer for name, buffer in model.named_buffers() if name.endswith(("running_mean", "running_var"))]


class Updater:
    """One optimizer step from any number of micro-batches and ranks, with loss scaling and clipping.

    `forward` is what runs once for each micro-batch, under DDP: the model, unless a part of it is given. Ranks average
    the gradients of the optimizer's other parameters in `step`.

    A step whose loss or gradient is not finite changes neither weights nor BatchNorm statistics. With a fused optimizer
    that is decided on the device, so the host never waits.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        dtype: torch.dtype,
        max_grad_norm: float | None = None,
        compile: bool | Literal["auto"] = False,
        forward: nn.Module | None = None,
    ) -> None:
        self.optimizer = optimizer
        self.dtype = dtype
        self.max_grad_norm = max_grad_norm
        self.parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        self.device = self.parameters[0].device
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=dtype == torch.float16)
        self.statistics = running_statistics(model)
        self._statistics_before: Tensor | None = None
        self.forward: Any = model if forward is None else forward
        self._outside_ddp: list[Tensor] = []
        if get_world_size() > 1:
            inside = {parameter for parameter in self.forward.parameters() if parameter.requires_grad}
            self._outside_ddp = [p for p in self.parameters if p.requires_grad and p not in inside]
            for parameter in self._outside_ddp:
                dist.broadcast(parameter.detach(), 0)
            if inside:
                self.forward = DistributedDataParallel(self.forward, gradient_as_bucket_view=True)
        compiled.turn(compile is True, self.device)
        if isinstance(optimizer, torch.optim.SGD):  # fused SGD leaves momentum uninitialised if it skips step 1
            for parameter in self.parameters:
                optimizer.state[parameter].setdefault("momentum_buffer", torch.zeros_like(parameter))

    def accumulate(self, micro_batches: Sequence[MicroBatch], sync: bool = True) -> Iterator[MicroBatch]:
        """Yield each micro-batch on the device. DDP averages the gradients in the last one only, if it is to `sync`."""
        if self.statistics and self._statistics_before is None:
            self._statistics_before = torch.cat(self.statistics)
        no_sync = getattr(self.forward, "no_sync", contextlib.nullcontext)
        for number, micro in enumerate(micro_batches, 1):
            with contextlib.nullcontext() if sync and number == len(micro_batches) else no_sync():
                yield micro._replace(tensors=to_device(micro.tensors, self.device))

    def backward(self, mean_loss: Tensor, share: float) -> None:
        weight = share * get_world_size()  # DDP divides by it
        # A loss that is not finite may have a finite gradient. Making that NaN skips the update on all ranks.
        weight_or_nan = torch.where(mean_loss.isfinite(), weight, math.nan)
        self.scaler.scale(mean_loss * weight_or_nan).backward()

    def rates(self) -> dict[str, float]:
        """For the log: the optimizer's highest learning rate and, if its groups differ, the lowest."""
        rates = {float(group["lr"]) for group in self.optimizer.param_groups}
        return {"lr": max(rates), "min_lr": min(rates)} if len(rates) > 1 else {"lr": max(rates)}

    def step(self) -> Tensor:
        """Apply and clear the gradient. Returns its norm before clipping."""
        if self._outside_ddp:
            self._average_gradients(self._outside_ddp)
        self.scaler.unscale_(self.optimizer)
        norm = nn.utils.get_total_norm([p.grad for p in self.parameters if p.grad is not None])
        if self.max_grad_norm is not None:
            nn.utils.clip_grads_with_norm_(self.parameters, self.max_grad_norm, norm)
        skip = ~norm.isfinite()
        if getattr(self.optimizer, "_step_supports_amp_scaling", False):  # as fused optimizers do
            self.optimizer.found_inf = skip.float()  # type: ignore[attr-defined]  # as GradScaler.step does
        elif skip:
            self.optimizer.zero_grad()  # it passes over parameters without a gradient
        self.optimizer.step()
        if self._statistics_before is not None:
            now = torch.cat(self.statistics)
            kept = torch.where(skip | ~now.isfinite(), self._statistics_before, now)
            torch._foreach_copy_(self.statistics, kept.split([len(buffer) for buffer in self.statistics]))
            self._statistics_before = None
        self.scaler.update()
        self.optimizer.zero_grad()
        return norm

    @staticmethod
    def _average_gradients(parameters: Sequence[Tensor]) -> None:
        flat = torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in parameters])
        dist.all_reduce(flat.div_(get_world_size()))
        for parameter, mean in zip(parameters, flat.split([p.numel() for p in parameters]), strict=True):
            parameter.grad = torch.empty_like(parameter).copy_(mean.view(parameter.shape))  # in its memory layout

    def state_dict(self) -> dict[str, Any]:
        return {"optimizer": self.optimizer.state_dict(), "scaler": self.scaler.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state["optimizer"])
        if state["scaler"]:  # empty unless that run was in fp16
            self.scaler.load_state_dict(state["scaler"])


class Adamax(torch.optim.Adamax):
    """PyTorch's has no fused kernel, so the host would wait to see whether a step is skipped. Here the device sees."""

    _step_supports_amp_scaling = True
    found_inf = torch.zeros(())  # the Updater sets it to 1 for a step that is to change nothing

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            if parameters := [parameter for parameter in group["params"] if parameter.grad is not None]:
                self.update(parameters, group)

    def update(self, parameters: list[Any], group: Mapping[str, Any]) -> None:
        states = [self.state[parameter] for parameter in parameters]
        for parameter, state in zip(parameters, states, strict=True):
            if not state:
                state.update(exp_avg=torch.zeros_like(parameter), exp_inf=torch.zeros_like(parameter))
        means = [state["exp_avg"] for state in states]
        peaks = [state["exp_inf"] for state in states]
        flat = nn.utils.parameters_to_vector(parameter.grad for parameter in parameters)
        gradients = [
            part.view_as(mean) for part, mean in zip(flat.split([m.numel() for m in means]), means, strict=True)
        ]
        if group["weight_decay"]:
            torch._foreach_add_(gradients, parameters, alpha=group["weight_decay"])
        taken = 1 - self.found_inf.to(flat.device)  # a skipped step has no gradient, decays of 1 and a rate of 0
        flat.masked_fill_(taken == 0, 0)
        beta1, beta2 = group["betas"]
        torch._foreach_mul_(means, beta1**taken)
        torch._foreach_add_(means, gradients, alpha=1 - beta1)
        flat.abs_().add_(group["eps"])
        torch._foreach_mul_(peaks, beta2**taken)
        torch._foreach_maximum_(peaks, gradients)
        count = states[0].get("step", 0) + taken  # one for the whole group
        for state in states:
            state["step"] = count
        updates = torch._foreach_div(means, peaks)
        torch._foreach_mul_(updates, group["lr"] * taken / (1 - beta1 ** count.clamp(min=1)))
        torch._foreach_sub_(parameters, updates)


class EMA(typing.Generic[ModuleT]):
    """An exponential moving average of a model's weights and float buffers, in `module`. Counters are copied."""

    def __init__(self, model: ModuleT, decay: float) -> None:
        self.module = copy.deepcopy(model).float().eval().requires_grad_(False)
        self.decay = decay
        averages, live = ([t.detach() for t in (*m.parameters(), *m.buffers())] for m in (self.module, model))
        self._floats = [[t for t in tensors if t.is_floating_point()] for tensors in (averages, live)]
        self._counters = [[t for t in tensors if not t.is_floating_point()] for tensors in (averages, live)]

    def update(self) -> None:
        torch._foreach_lerp_(self._floats[0], self._floats[1], 1 - self.decay)
        if self._counters[0]:
            torch._foreach_copy_(self._counters[0], self._counters[1])


def models_to_score(model: ModuleT, ema: EMA[ModuleT] | None) -> dict[str, ModuleT]:
    """By the prefix of their scores, and with rank 0's BatchNorm statistics, which are the ones saved."""
    models = {"ema_": ema.module, "": model} if ema else {"": model}  # the live one last, so its pictures stay
    if get_world_size() > 1:
        for buffer in itertools.chain(*map(running_statistics, models.values())):
            dist.broadcast(buffer, 0)
    return models


# ---------------------------------------------------------------------------------------------------------------------
# The run


@dataclasses.dataclass
class Spec(typing.Generic[ConfigT]):
    """A run's identity: its config, and the weights that it starts from. This is all that building its model needs."""

    cfg: ConfigT
    weights: Path | None  # the file that this launch reads: --weights, or the checkpoint that it resumes
    checkpoint: dict[str, Any]  # that file's content
    training: bool = False
    resuming: bool = False
    started_from: str | None = None  # the --weights of the run's first launch
    started_digest: str | None = None  # a hash of those, or of the backbone, if they are on this disk

    @property
    def fresh(self) -> list[str]:
        """Tensors start anew only where training does; resuming and scoring load them all."""
        return self.cfg.fresh if self.training and not self.resuming else []

    def chosen_checkpoint(self) -> dict[str, Any]:
        """The checkpoint, with the average as its `model` if that earned the file its name."""
        is_average = self.checkpoint.get("best_for", "").startswith("ema_") and not self.resuming
        return self.checkpoint | {"model": self.checkpoint["ema"]} if is_average else self.checkpoint

    def census(self) -> Census:
        saved = self.checkpoint if is_ours(self.checkpoint) else {}
        return Census(self.cfg.data_path, saved, self.training, self.resuming)

    def require_as_trained(self, *keys: str) -> None:
        """If the weights are ours, these keys must have the values that they were trained with."""
        if is_ours(self.checkpoint):
            for key in keys:
                then = self.checkpoint["config"][key]
                require(getattr(self.cfg, key) == then, f"{key}: {self.weights} was trained with {then}")

    def require_same_run(self, checkpoint: Mapping[str, Any], path: Path | None) -> None:
        require(is_ours(checkpoint), f"{path}: not one of our runs; choose another --output")
        defaults = vars(type(self.cfg)())  # for keys that were added since
        then = defaults | checkpoint["config"]
        now = vars(self.cfg)
        free = self.cfg.free_keys() | (self.cfg.data_keys() if "digests" in checkpoint else set())  # Progress checks
        changed = [key for key in then if key not in free and then[key] != now.get(key)]
        listed = ", ".join(f"{key} ({then[key]!s:.60} -> {now.get(key)!s:.60})" for key in changed)
        require(not changed, f"{path} is from a run with another {listed}; give this run its own --output")

    def require_same_start(self, checkpoint: Mapping[str, Any], path: Path | None) -> None:
        """By the weights' content; where that is unknown, by their path, or their name if they have moved."""
        then = checkpoint["started_from"] or ""
        now = self.started_from or ""
        if self.started_digest and checkpoint.get("started_digest"):
            is_same = self.started_digest == checkpoint["started_digest"]
        else:
            is_same = then == now or (Path(then).name == Path(now).name and not os.path.exists(then))
        other = f"other weights than {f'--weights {now}' if now else self.cfg.default_weights() or 'none'}"
        require(is_same, f"{path} started from {other}; give this run its own --output, or only --resume {path}")


def _follow_data(schema: type[RunConfig], checkpoint: Mapping[str, Any], opts: Sequence[str]) -> dict[str, Any]:
    """Our checkpoint's config. With a new `data`, its dataset's files are those in there, or are looked for anew."""
    saved = dict(checkpoint["config"])
    given = dict(opt.partition("=")[::2] for opt in opts)
    old = Path(checkpoint["data_path"])
    new = Path(given.get("data", old)).expanduser()
    for key in sorted(schema.data_keys() - given.keys()):
        default = getattr(schema(), key)
        if new.resolve() != old and saved.get(key) and saved[key] != default:
            moved = follow_data(saved[key], old, new)
            if not moved:
                notes.warning(f"{key}: the checkpoint's {saved[key]!s:.60} is not in {new}, so it is not used")
            saved[key] = moved or default
    return saved


def read_spec(
    schema: type[ConfigT],
    weights: str | Path | None,
    config: str | Path | None = None,
    opts: Sequence[str] = (),
    training: bool = False,
    resuming: bool = False,
) -> Spec[ConfigT]:
    """Without a `config`, one of our checkpoints supplies its own. This starts no process and writes no file."""
    path = Path(weights) if weights else None
    read = read_pretrained if schema.is_pretrained else read_checkpoint
    return spec_for(schema, path, read(path) if path else {}, config, opts, training, resuming)


def spec_for(
    schema: type[ConfigT],
    path: Path | None,
    checkpoint: dict[str, Any],
    config: str | Path | None,
    opts: Sequence[str],
    training: bool = False,
    resuming: bool = False,
) -> Spec[ConfigT]:
    """The same, for a `checkpoint` that has been read."""
    saved = checkpoint["config"] if is_ours(checkpoint) else {}
    can_resume = saved and "updater" in checkpoint
    require(can_resume or not resuming, f"{path}: not one of our runs; start from it with --weights")
    require(saved or config, "--config is needed, unless --weights or --resume is one of our checkpoints")
    unknown = ", ".join(sorted(saved.keys() - typing.get_type_hints(schema))[:3])
    require(not unknown or (config and not resuming), f"{path}: is another script's, with keys such as {unknown}")
    if not (config or resuming):
        saved = _follow_data(schema, checkpoint, opts)
    dropped = LAUNCH_KEYS if resuming else LAUNCH_KEYS | {"fresh"}  # what started anew then has been trained since
    saved = {key: value for key, value in saved.items() if key not in dropped}
    cfg = load_config(schema, config, opts, saved, inherited=() if training or unknown else schema.model_keys())
    if training and saved and config and not unknown and cfg.keys_from_weights():
        cfg = load_config(schema, config, opts, saved, inherited=cfg.keys_from_weights())
    if resuming and not any(opt.startswith("keep=") for opt in opts):  # or forgetting it would delete checkpoints
        cfg.keep = max(cfg.keep, saved["keep"])
    return Spec(cfg, path, checkpoint, training, resuming, checkpoint.get("started_from") if resuming else None)


def load_weights(model: nn.Module, state: Mapping[str, Tensor], source: object, fresh: Sequence[str] = ()) -> None:
    """Load every tensor or none, and say what does not fit. Those that match a `fresh` pattern stay as they are."""
    expected = model.state_dict()
    state = dict(state)
    for pattern in fresh:
        names = fnmatch.filter(expected, pattern)
        dropped = fnmatch.filter(state, pattern)
        require(names or dropped, f"fresh: {pattern!r} matches no tensor's name, such as {next(reversed(expected))}")
        print0(f"fresh: {pattern} starts {len(names)} tensors anew, and leaves out {len(dropped)} of {source}")
    state = {name: state[name] for name in state if not any(fnmatch.fnmatch(name, pattern) for pattern in fresh)}
    state |= {name: expected[name] for pattern in fresh for name in fnmatch.filter(expected, pattern)}
    misfits = {
        "missing": [name for name in expected if name not in state],
        "unexpected": [name for name in state if name not in expected],
        "of another shape": [
            f"{name} is {list(state[name].shape)}, not {list(tensor.shape)}"
            for name, tensor in expected.items()
            if name in state and state[name].shape != tensor.shape
        ],
        "not finite": [name for name, tensor in state.items() if not tensor.isfinite().all()],
    }
    problems = "; ".join(f"{len(names)} {kind} (first: {names[0]})" for kind, names in misfits.items() if names)
    hint = "To train some of them anew, name them in fresh=[PATTERN, ...]"
    require(not problems, f"{source}: its tensors do not fit the configured model: {problems}. {hint}")
    model.load_state_dict(state)


class Folder:
    """A run's folder. Only rank 0 writes to it."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @contextlib.contextmanager
    def claimed(self, spec: Spec) -> Iterator[None]:
        """Lock it for training, and refuse it if it holds another run."""
        with (self.path / ".lock").open("w") as lock:
            try:
                fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except (BlockingIOError, PermissionError):
                raise UserError(f"{self.path}: another run is training here; choose another --output") from None
            except OSError as error:
                print0(f"{self.path} cannot be locked ({error.strerror}): start no second run in it")
            if spec.resuming:
                spec.require_same_start(spec.checkpoint, spec.weights)
                spec.started_digest = spec.checkpoint.get("started_digest") or spec.started_digest
            for path in self.checkpoints()[:1]:
                if path != spec.weights:
                    present = read_checkpoint(path, lazily=True)
                    spec.require_same_run(present, path)
                    spec.require_same_start(present, path)
                    digests = [checkpoint.get("digests") for checkpoint in (present, spec.checkpoint)]
                    is_same = None in digests or digests[0] == digests[1]
                    require(is_same, f"{path} is from a run on other data; give this run its own --output")
            for partial in self.path.glob(".*.pt.partial"):
                partial.unlink()
            yield

    def checkpoints(self) -> list[Path]:
        return [path for name in ("last.pt", "best_*.pt", "step_*.pt") for path in sorted(self.path.glob(name))]

    def holds_run(self) -> bool:
        return (self.path / "log.jsonl").exists() or (self.path / "last.pt").exists()

    def newest_checkpoint(self) -> Path | None:
        """For a run that lacks last.pt. If continuing from there would drop logged steps, the user must say so."""
        steps = {}
        for path in self.checkpoints():
            checkpoint = read_checkpoint(path, lazily=True)
            require(is_ours(checkpoint), f"{path}: not one of our runs; choose another --output")
            steps[path] = checkpoint["step"]
        if not steps:
            return None
        newest = max(steps, key=steps.__getitem__)
        log = self.path / "log.jsonl"
        logged = max((row["step"] for row in logs.read_log(log)), default=0) if log.exists() else 0
        lost = f"{self.path} holds a run that reached step {logged}, but no last.pt"
        readings = f"to continue from step {steps[newest]} give --resume {newest}, and to start anew another --output"
        require(logged <= steps[newest], f"{lost}; {readings}")
        return newest

    def say(self, line: str, show: bool = True) -> None:
        """Print a line, and add it to log.txt."""
        if show:
            print0(line)
        if is_main_process():
            append_text(self.path / "log.txt", line + "\n")

    def write_metrics(self, scores: Mapping[str, float]) -> None:
        """Of --eval. Other scores that are there get another name."""
        path = self.path / "metrics.json"
        if is_main_process():
            if path.exists() and read_text(path) != to_json(scores, indent=1):
                outputs.set_aside(path)
            write_json(path, scores)

    def inputs(self, paths: Sequence[Path], list_folder: Callable[[Path], list[Path]]) -> list[Path]:
        """For --predict: each file, and those in each folder but for the pictures of an earlier --predict."""
        earlier = {path.resolve() for path in outputs.earlier_predictions(self.path) or ()}
        files = []
        for path in paths:
            files += [file for file in list_folder(path) if file.resolve() not in earlier] if path.is_dir() else [path]
        require(files, f"--predict: {paths[0]} holds nothing that this script reads")
        return files

    def write_predictions(self, rows: Iterable[Mapping[str, Any]], beside: Iterable[Path] = ()) -> None:
        """Replace the last --predict's results by these rows and the files `beside` them. Any `error` ends the run.

        Each row is written as it comes, so a generator's need no memory. Arrays become lists.
        """
        if not is_main_process():
            return
        earlier = outputs.earlier_predictions(self.path)
        if earlier is None and (self.path / "predictions.json").exists():
            outputs.set_aside(self.path / "predictions.json")
        current = set(beside)
        errors = []
        count = 0
        with atomic_write(self.path / "predictions.json") as file:
            file.write(b"[")
            for count, row in enumerate(rows, 1):
                file.write(b"\n" if count == 1 else b",\n")
                file.write(json.dumps(row, allow_nan=False, default=np.ndarray.tolist).encode())
                current |= {Path(row["file"]), *outputs.files_named([row], self.path)}
                if "error" in row:
                    errors.append(row["error"])
            file.write(b"\n]\n")
        kept = set(map(Path.resolve, current))
        for path in earlier or ():
            if path.resolve() not in kept:
                path.unlink()
        print0(f"wrote predictions.json in {self.path}")
        if errors:
            raise UserError(f"{errors[0]} ({len(errors)} of {count} inputs failed; predictions.json has the rest)")

    def picture_path(self, kind: str, number: int, source: Path) -> Path:
        """For the input of that number to --predict."""
        return self.path / f"{kind}_{number}_{source.stem[:50]}.png"


def read_flags(schema: type[ConfigT], args: argparse.Namespace) -> tuple[Spec[ConfigT], Folder]:
    """From the flags that every script has: --config, --opts, --output, --weights, --resume, --eval and --predict."""
    training = not (args.eval or args.predict)
    if args.predict:
        require(any(map(os.path.exists, args.predict)), f"{args.predict[0]}: no such file")
    require(args.config or args.resume or args.weights or args.output, "give --config FILE; --help lists the options")
    if args.output or args.config:
        output = args.output or Path("runs", args.config.stem)
    else:
        output = args.resume.parent if args.resume else Path("runs", args.weights.resolve().parent.name)
    last = output / "last.pt"
    # A launcher that repeats the command must not rewind to the same --resume each time.
    is_restart = any(os.environ.get(f"{name}_RESTART_COUNT", "0") != "0" for name in ("SLURM", "TORCHELASTIC"))
    resume = last if last.exists() and (not args.resume or (is_restart and training)) else args.resume
    if training and not resume:
        resume = Folder(output).newest_checkpoint()
    resuming = bool(training and resume)
    weights = resume if resuming else args.weights or resume
    no_weights = f"there are no weights to use: give --weights FILE ({last} is absent)"
    require(training or weights or schema.is_pretrained, no_weights)
    if args.eval and Folder(output).holds_run():  # which keeps its metrics.json
        output /= f"eval_{weights.stem if weights else 'backbone'}"
    spec = read_spec(schema, weights, args.config, args.opts, training, resuming)
    if args.weights:  # a hub id stays as it is
        spec.started_from = str(args.weights.resolve() if args.weights.exists() else args.weights)
    if resuming:
        spec.require_same_run(spec.checkpoint, resume)
    return spec, Folder(output)


class Run(typing.Generic[ConfigT]):
    """One launch of a script, as a context manager: its processes, signals, device, precision and loaders."""

    def __init__(self, schema: type[ConfigT], args: argparse.Namespace) -> None:
        self._schema = schema
        self._args = args
        self.script = Path(inspect.getfile(schema))

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as cleanup:
            if sys.stdout is None:  # the shell has closed it
                cleanup.enter_context(contextlib.redirect_stdout(cleanup.enter_context(open(os.devnull, "w"))))
            for number in STOP_SIGNALS:
                cleanup.callback(signal.signal, number, signal.getsignal(number))
            if "TORCHELASTIC_RUN_ID" in os.environ:  # or a killed torchrun would leave its ranks training
                signal_when_orphaned(signal.SIGTERM)
            cleanup.callback(lambda: dist.destroy_process_group() if dist.is_initialized() else None)
            self.peers = cleanup.enter_context(Peers(detect_launch(os.environ)))
            requeues = "SLURM_JOB_ID" in os.environ and not (self._args.eval or self._args.predict)
            self.signals = StopSignals(self.peers, requeues)
            cleanup.enter_context(self.signals.handled())
            notes.addHandler(handler := _PrintOnce(logging.NOTSET if self.peers.launch.rank == 0 else logging.ERROR))
            cleanup.callback(notes.removeHandler, handler)
            self.spec, self.folder = read_flags(self._schema, self._args)
            self.cfg = self.spec.cfg
            self.census = self.spec.census()
            self.device = init_distributed(self.cfg.device, self.peers, self.cfg.timeout_minutes)
            self.dtype = choose_precision(self.cfg.precision, self.device)
            cpus = tune_process(self.device, self.cfg.precision)
            if self.cfg.deterministic:
                use_deterministic_kernels()
                cleanup.callback(torch.use_deterministic_algorithms, False)
            self.workers = count_workers(self.cfg, self.device, cpus)
            cleanup.push(self._explain_out_of_memory)
            cleanup.callback(_kill_workers)
            cleanup.enter_context(reraise_unraisable())
            if is_main_process():
                with as_user_error(self.folder.path, OSError):
                    self.folder.path.mkdir(parents=True, exist_ok=True)
                    require(os.access(self.folder.path, os.W_OK), f"{self.folder.path}: cannot be written to")
                    if self.spec.training:
                        start = self._args.weights or ("" if self._args.resume else self.cfg.default_weights())
                        self.spec.started_digest = weights_digest(str(start))
                        cleanup.enter_context(self.folder.claimed(self.spec))
            torch.manual_seed(self.cfg.seed)
            self.cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *exception: Any) -> None:
        self.signals.defer()
        self.cleanup.__exit__(*exception)

    def _explain_out_of_memory(self, _: object, error: BaseException | None, __: object) -> None:
        cause = f"{type(error).__name__}: {error}".strip() if isinstance(error, RuntimeError | MemoryError) else ""
        if found := [line for line in cause.splitlines() if re.search(OUT_OF_MEMORY, line)]:
            place = " in /dev/shm (Docker's --shm-size)" if re.search("shared memory|/torch_", cause) else ""
            sizes = f"micro_batch_size (now {self.cfg.micro_batch_size}) or, for the host's, workers ({self.workers})"
            raise UserError(f"out of memory{place}; lower {sizes}. {found[0]:.200}")

    def describe(self) -> None:
        """Write down what ran."""
        if not is_main_process():
            return
        git = ["git", "-C", str(self.script.parent), "describe", "--always", "--dirty"]
        environment = {
            "command": sys.argv,
            "commit": shutil.which("git") and subprocess.run(git, capture_output=True, text=True).stdout.strip(),
            "python": platform.python_version(),
            **{module.__name__: str(module.__version__) for module in (torch, np, PIL)},
            "platform": platform.platform(),
            "device": device_name(self.device),
            "processes": get_world_size(),
            "threads": torch.get_num_threads(),
            "workers": self.workers,
            "precision": str(self.dtype),
        }
        sources = {path.name: path for path in (self.script, Path(__file__))}
        sources |= {path.relative_to(ROOT).as_posix(): path for path in ROOT.glob("formats/**/*.py")}
        texts = {"environment.json": to_json(environment, indent=1), "config.yml": config_text(self.cfg)}
        outputs.write_copies(self.folder.path, texts | {name: read_text(path) for name, path in sources.items()})

    @property
    def continues_last(self) -> bool:
        """Whether this launch goes on from its own folder's last.pt, and so replaces no other work there."""
        return (
            self.spec.resuming and Path(self.spec.weights or "").resolve() == (self.folder.path / "last.pt").resolve()
        )

    def seed_step(self, step: int) -> None:
        """Each step is seeded afresh, so that a checkpoint needs no generator states and suits any number of ranks."""
        seed_device(self.device, self.cfg.seed, "step", step, get_rank())

    def scoring(self, auto: torch.dtype = torch.float32) -> contextlib.AbstractContextManager[None]:
        """Under `precision: auto` in fp32, since half precision moves the digits of a published score."""
        return scoring(self.device, auto if self.cfg.precision == "auto" else self.dtype)

    def training_batches(
        self, dataset: Any, batches: Iterable[BatchKey], parts: Sequence[slice], unreadable: "Unreadable"
    ) -> Iterator[list[MicroBatch]]:
        """On the host: these `parts` of each batch. An empty part gets the batch's first sample as a filler."""
        for_workers, batches = itertools.tee(batches)
        keys = ((epoch, indices[part] or indices[:1]) for epoch, indices in for_workers for part in parts)
        loaded = load_batches(dataset, keys, self.cfg.seed, self.workers, self.device, unreadable.new, True, len(parts))
        self.cleanup.callback(loaded.close)
        for _, indices in batches:
            sizes = [len(indices[part]) for part in parts]
            yield [MicroBatch(next(loaded), size, size / len(indices)) for size in sizes]

    def test_batches(
        self, dataset: Any, unreadable: dict[int, str] | None = None, size: int | None = None
    ) -> Iterator[Any]:
        """On the device. The ranks' batches, in order, cover the dataset exactly once.

        Given `unreadable`, samples that cannot be read are left out. At the end it holds the reasons of all ranks.
        """
        keys = [(0, list(indices)) for indices in rank_batches(range(len(dataset)), size or self.cfg.micro_batch_size)]
        batches = load_batches(dataset, keys, self.cfg.seed, min(self.workers, len(keys)), self.device, unreadable)
        for batch in progress_bar(batches, total=len(keys), desc="scoring"):
            if batch is not None:
                yield to_device(batch, self.device)
        if unreadable is not None:
            unreadable.update(gather_lists(unreadable.items()))


# ---------------------------------------------------------------------------------------------------------------------
# What a training loop keeps

Scores = Mapping[str, Mapping[str, float]]  # by the model's prefix, such as `ema_`, then by name
Headlines = Sequence[Sequence[str]]  # groups of scores' names; the first of each decides on a best_*.pt


@dataclasses.dataclass
class Unreadable:
    """The training samples that cannot be read."""

    run: Run
    dataset: Any
    missing: int  # listed, but already left out of the dataset
    reasons: dict[int, str]  # by index; of all ranks, up to the last report
    new: dict[int, str] = dataclasses.field(default_factory=dict)  # what this rank has found since

    def report(self) -> None:
        for index, reason in gather_lists(self.new.items()):
            if index not in self.reasons:
                self.reasons[index] = reason
                self.run.folder.say(f"unreadable, and resampled ({len(self.reasons)} so far): {reason}")
        self.new.clear()

    def __post_init__(self) -> None:
        self._from_checkpoint = list(self.reasons)

    def require_few(self) -> None:
        listed = self.missing + len(self.dataset)
        allowed = self.run.cfg.most_unreadable(listed) - self.missing
        while len(self.reasons) > allowed and self._from_checkpoint:  # they may have been repaired since
            index = self._from_checkpoint.pop()
            with contextlib.suppress(UserError):
                self.dataset[index]
                del self.reasons[index]
        if len(self.reasons) > allowed:
            count = f"{self.missing + len(self.reasons)} of {listed}"
            example = f", such as {next(reversed(self.reasons.values()))}" if self.reasons else ""
            raise UserError(f"max_unreadable is passed: {count} training samples are missing or broken{example}")


class Progress:
    """Where training stands, and what is due there. The loop itself counts `step`."""

    def __init__(self, run: Run, order: Order, dataset: Any, missing: int = 0) -> None:
        self.cfg = run.cfg
        self.order = order
        saved = run.spec.checkpoint if run.spec.resuming else {}
        then = saved.get("samples", order.samples)
        require(then == order.samples, f"data: {order.samples} training samples, but {run.spec.weights} had {then}")
        for kind, digest in saved.get("digests", {}).items():
            other = f"the {kind} set's names or labels are not those of {run.spec.weights}"
            advice = "restore them, or start from it with --weights and another --output"
            require(digest == run.census.digests[kind], f"data: {other}; {advice}")
        self.step: int = saved.get("step", 0)  # optimizer steps taken
        self.scored_step: int = saved.get("scored_step", -1)
        self.best: dict[str, float] = saved.get("best", {})
        self._start = time.monotonic() - saved.get("seconds", 0)
        self._from_weights = bool(run.spec.started_from)
        self.total_steps = run.cfg.epochs * order.steps_per_epoch
        pause = self.total_steps if run.cfg.max_steps is None else run.cfg.max_steps
        self.last_step = max(self.step, min(self.total_steps, pause))  # of this launch
        views = set(gather_objects((self.step, order.samples)))
        require(len(views) == 1, f"the ranks see other files, with (step, samples) {views}: share data and --output")
        self.unreadable = Unreadable(run, dataset, missing, saved.get("unreadable", {}))
        self.unreadable.require_few()

    @property
    def steps_left(self) -> range:
        return range(self.step, self.last_step)

    @property
    def epoch(self) -> int:
        """That of the latest step, from 1."""
        return max(self.step - 1, 0) // self.order.steps_per_epoch + 1

    @property
    def seconds(self) -> float:
        """Of training and scoring, over all launches."""
        return time.monotonic() - self._start

    def log_due(self) -> bool:
        return self.step % self.cfg.log_every == 0 or self.step == self.last_step

    def evaluation_scheduled(self) -> bool:
        period = self.cfg.eval_every * self.order.steps_per_epoch
        return self.step > 0 and (self.step % period == 0 or self.step == self.total_steps)

    def evaluation_due(self) -> bool:
        """Also at a pause, and before the first step from --weights."""
        is_start = self.step == 0 and self._from_weights
        return self.scored_step != self.step and (
            self.evaluation_scheduled() or self.step == self.last_step or is_start
        )


def _with_prefixes(scores: Scores) -> dict[str, float]:
    return {prefix + name: value for prefix in sorted(scores) for name, value in scores[prefix].items()}


def _scored_headlines(scores: Scores, headlines: Headlines) -> list[list[str]]:
    groups = [(prefix, names) for prefix in sorted(scores) for names in headlines if names[0] in scores[prefix]]
    return [[prefix + name for name in names if name in scores[prefix]] for prefix, names in groups]


class Log(MetricLogger):
    """A training run's log: the terminal, log.txt, log.jsonl and the mirrors. Its own meters are the epoch's."""

    RATES = ("lr", "min_lr")  # logged as they stand, where other values are averaged

    def __init__(self, run: Run, progress: Progress, model: nn.Module) -> None:
        super().__init__()
        self.folder = run.folder
        self.progress = progress
        self._interval = MetricLogger()  # since the last line
        self._norms = SmoothedValue(window_size=None)  # of the gradients, since then
        self._skipped_in_a_row = 0
        self._clock = 0.0
        self._workers = run.workers
        self._lines = 0
        self._spent = 0.0  # seconds since the first line
        self._waited = 0.0  # of those, for data
        self._has_advised = False
        self._mirrors: list[logs.Writer] = []
        run.describe()
        if is_main_process():
            logs.rewind_log(self.folder.path / "log.jsonl", progress.step, progress.scored_step, not run.continues_last)
            if run.cfg.tensorboard:
                board = logs.tensorboard_writer(self.folder.path / "tensorboard", progress.step + 1)
                self._mirrors.append(run.cleanup.enter_context(board))
            if run.cfg.wandb:
                wandb = logs.wandb_writer(self.folder.path, run.spec.resuming, run.script.stem, vars(run.cfg))
                self._mirrors.append(run.cleanup.enter_context(wandb))
        self.folder.say(
            f"{self.folder.path}: {'resuming' if run.spec.resuming else 'starting'} at step {progress.step} of"
            f" {progress.total_steps}; batch {progress.order.batch_size} over {get_world_size()} process(es) x"
            f" {progress.order.micro_batches} micro-batch(es); {run.device.type},"
            f" {str(run.dtype).removeprefix('torch.')}, {run.workers} workers"
        )
        total = sum(parameter.numel() for parameter in model.parameters())
        trained = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
        self.folder.say(f"{total:,} parameters, of which {trained:,} are trained")
        self._bar = run.cleanup.enter_context(progress_bar(initial=progress.step, total=progress.last_step))

    def update(self, n: float = 1, **values: float | Tensor) -> None:
        for name in self.RATES:
            if name in values and name not in self.meters:
                self.meters[name] = SmoothedValue(1, "{value:.3g}")
        super().update(n, **values)
        self._interval.update(n, **values)
        if "grad_norm" in values:
            self._norms.update(values["grad_norm"])

    def next_batch(self, batches: Iterator[list[MicroBatch]]) -> list[MicroBatch]:
        """Start a step's clock, and time the wait for its data."""
        if self.progress.step % self.progress.order.steps_per_epoch == 0:
            self.meters.clear()
        self._clock = time.perf_counter()
        batch = next(batches)
        self._interval.update(_wait=time.perf_counter() - self._clock, _samples=sum(micro.size for micro in batch))
        return batch

    def end_step(self) -> None:
        """Stop the clock, so that saving and evaluating do not count."""
        self._count_time()
        self._bar.set_description_str(f"epoch {self.progress.epoch}/{self.progress.cfg.epochs}", refresh=False)
        self._bar.update()

    def _count_time(self) -> None:
        now = time.perf_counter()
        self._interval.update(_seconds=now - self._clock)
        self._clock = now

    def write_steps(self) -> None:
        """Write all ranks' means since the last line, if there has been a step. Here the host waits for the device."""
        if "_wait" not in self._interval.meters:
            return
        sums = self._interval.sums_over_ranks()
        self._count_time()  # that wait belongs to these steps
        meters = self._interval.meters
        self._interval = MetricLogger()
        seconds = float(meters["_seconds"].sums[0])
        waited, steps = meters["_wait"].sums.tolist()
        row = {name: float(total / count) for name, (total, count) in sums.items() if count and name[0] != "_"}
        row |= {name: meters[name].value for name in self.RATES if name in meters}
        self._write_row(row | {"samples_per_s": float(sums["_samples"][0]) / seconds, "data_wait_s": waited})
        progress = self.progress
        eta = timedelta(seconds=round(seconds / steps * len(progress.steps_left)))
        place = f"epoch {progress.epoch}/{progress.cfg.epochs}  [{progress.step}/{progress.last_step}]  eta: {eta}"
        costs = f"time: {seconds / steps:.4f}  data: {waited / steps:.4f}  max mem: {peak_memory_mb():.0f}"
        self.folder.say(f"{place}  {self}  {costs}", show=bool(self._bar.disable))
        self._bar.set_postfix_str(str(self))
        self._report_skipped()
        self._report_waiting(waited, seconds)
        progress.unreadable.report()

    def write_scores(self, scores: Scores, headlines: Headlines) -> None:
        values = _with_prefixes(scores)
        shown = [f"{name}: {values[name]:.3f}" for names in _scored_headlines(scores, headlines) for name in names]
        self.folder.say("  ".join([f"scores at step {self.progress.step}", *shown]))
        self._write_row(values)

    def write_outcome(self) -> None:
        progress = self.progress
        outcome = "finished" if progress.step >= progress.total_steps else "paused"
        place = f"{outcome} at step {progress.step} of {progress.total_steps}"
        total = timedelta(seconds=round(progress.seconds))
        self.folder.say(f"{place}; total time {total}; the weights are in {self.folder.path}")

    def _write_row(self, values: Mapping[str, float]) -> None:
        if is_main_process():
            step = self.progress.step
            logs.append_row(self.folder.path / "log.jsonl", {"step": step, "epoch": self.progress.epoch, **values})
            for mirror in self._mirrors:
                mirror(values, step)

    def _report_waiting(self, waited: float, seconds: float) -> None:
        """Once. The first line does not count, since it covers the loaders' start."""
        self._lines += 1
        if self._lines > 1:
            self._waited += waited
            self._spent += seconds
        if not self._has_advised and self._waited > max(self._spent / 2, 2):
            self._has_advised = True
            self.folder.say(
                f"training waits for data {self._waited / self._spent:.0%} of the time: give it more CPUs and workers"
                f" (now {self._workers}), a local disk, or smaller files; see Feeding a GPU in docs/cluster.md"
            )

    def _report_skipped(self) -> None:
        """Name the steps since the last line that were not finite, and end the run if that persists."""
        norms = self._norms.values
        self._norms = SmoothedValue(window_size=None)
        for step, norm in enumerate(norms, self.progress.step - len(norms) + 1):
            self._skipped_in_a_row = 0 if math.isfinite(norm) else self._skipped_in_a_row + 1
            if self._skipped_in_a_row:
                self.folder.say(f"step {step} was skipped: its gradient is {norm}")
            if self._skipped_in_a_row == MAX_SKIPPED_IN_A_ROW:
                local = (name for name, meter in self.meters.items() if not math.isfinite(meter.global_avg))
                names = ", ".join(dict.fromkeys(gather_lists(local)))
                where = f"from step {step - MAX_SKIPPED_IN_A_ROW + 1} to {step}, in epoch {self.progress.epoch}"
                raise UserError(f"not finite {where}: {names}. No weights took those steps; try a lower lr or fp32")


class Checkpoints:
    """Restores a resumed run's state when it is made, and saves that state with `extra`."""

    def __init__(
        self,
        run: Run,
        progress: Progress,
        model: nn.Module,
        ema: EMA | None,
        updater: Updater,
        scheduler: LRScheduler,
        extra: Mapping[str, Any] | None = None,
    ) -> None:
        self.run = run
        self.progress = progress
        self.models = {"model": model, "ema": ema.module} if ema else {"model": model}
        self.updater = updater
        self.scheduler = scheduler
        self.extra = extra or {}
        self._saved_step = progress.step
        self._saved_scored_step = progress.scored_step
        self._saved_at = time.monotonic()
        self._rewarm: list[float] = []  # after `epochs` was raised: the first and last step, and the rate's first share
        self._has_read_best = False
        if run.spec.resuming:
            self._restore(run.spec.checkpoint)
        run.spec.checkpoint.clear()  # frees its memory
        if is_main_process() and progress.steps_left:
            self._require_room()
        if is_main_process() and not run.continues_last:
            for path in [*run.folder.path.glob("last.pt"), *run.folder.path.glob("metrics.json")]:
                outputs.set_aside(path)
            if run.spec.resuming:
                self._write("last.pt")

    def _restore(self, saved: Mapping[str, Any]) -> None:
        for key, model in self.models.items():
            load_weights(model, saved[key], self.run.spec.weights)
        self.updater.load_state_dict(saved["updater"])
        scheduler = self.scheduler
        scheduler.load_state_dict(scheduler.state_dict() | saved.get("scheduler", {"last_epoch": saved["step"]}))
        if isinstance(scheduler, LambdaLR):
            self._restore_rates(scheduler, saved)

    def _restore_rates(self, scheduler: LambdaLR, saved: Mapping[str, Any]) -> None:
        """From the schedule, which more `epochs` stretch. Its rate may then be far higher, so it is warmed up to."""
        step = self.progress.step
        groups = scheduler.optimizer.param_groups
        self._rewarm = saved.get("rewarm", [])
        scheduled = scheduler.base_lrs[0] * scheduler.lr_lambdas[0](step)
        if saved["config"]["epochs"] != self.run.cfg.epochs and scheduled > groups[0]["lr"] and step:
            length = min(max(self.progress.order.steps_per_epoch, 100), (self.progress.total_steps - step) / 2)
            self._rewarm = [step, step + max(length, 1), max(groups[0]["lr"] / scheduled, 1e-3)]
        if self._rewarm:
            first, last, share = self._rewarm

            def warmed(factor: Callable[[int], float], step: int) -> float:
                return factor(step) * share ** max((last - step) / (last - first), 0)

            scheduler.lr_lambdas = [functools.partial(warmed, factor) for factor in scheduler.lr_lambdas]
        for group, base, factor in zip(groups, scheduler.base_lrs, scheduler.lr_lambdas, strict=True):
            group["lr"] = base * factor(step)

    def _require_room(self) -> None:
        """For last.pt, its successor while that is written, one best and the numbered ones. Quotas are not seen."""
        folder = self.run.folder.path
        disk = shutil.disk_usage(folder)
        moments = 1 if isinstance(self.updater.optimizer, torch.optim.SGD) else 2
        weights = [tensor for model in self.models.values() for tensor in model.state_dict().values()]
        size = sum(tensor.nbytes for tensor in weights + moments * self.updater.parameters)
        count = 3 + min(self.run.cfg.keep, self.progress.last_step // self.run.cfg.save_every)
        needed = max(count * size - sum(path.stat().st_size for path in folder.glob("*.pt")), size)
        problem = f"has {disk.free / 1e6:.1f} MB free, and {count} checkpoints need {needed / 1e6:.1f} MB more"
        require(needed <= disk.free or not disk.total, f"{folder}: {problem}")  # some mounts report no size

    def due(self) -> bool:
        """By the step, before an evaluation, which may fail or be cut short, or by the clock."""
        if self.progress.step % self.run.cfg.save_every == 0 or self.progress.evaluation_due():
            return True
        return bool(self.run.peers.decide(time.monotonic() - self._saved_at > SECONDS_BETWEEN_SAVES))

    def save(self) -> None:
        """Write last.pt, unless it is up to date, and at `save_every` a numbered checkpoint."""
        cfg = self.run.cfg
        step = self.progress.step
        if step == self._saved_step and self.progress.scored_step == self._saved_scored_step:
            return
        self.progress.unreadable.report()
        if is_main_process():
            if step != self._saved_step and step % cfg.save_every == 0 and cfg.keep:
                self._write(f"step_{step:08d}.pt")
            self._write("last.pt")
            # Files past this step stem from before a rewind; they neither count nor go.
            numbered = sorted(self.run.folder.path.glob("step_" + 8 * "[0-9]" + ".pt"), reverse=True)
            for path in [path for path in numbered if int(path.stem[5:]) <= step][cfg.keep :]:
                path.unlink()
        self.run.peers.barrier()  # no rank may end the job while rank 0 writes
        self._saved_step = step
        self._saved_scored_step = self.progress.scored_step
        self._saved_at = time.monotonic()
        self.run.signals.release()

    def keep_best(self, scores: Scores, lowest: Headlines = (), highest: Headlines = ()) -> None:
        """Write metrics.json, and best_<name>.pt for each group of names whose first score is the best so far."""
        progress = self.progress
        values = _with_prefixes(scores)
        winners = []
        for sign, headlines in ((1, lowest), (-1, highest)):
            for names in _scored_headlines(scores, headlines):
                path = self.run.folder.path / f"best_{names[0]}.pt"
                if is_main_process() and not self._has_read_best and path.exists():  # it may be of a later step
                    on_disk = read_checkpoint(path, lazily=True)["best"]
                    progress.best |= {key: on_disk[key] for name in names if (key := f"best_{name}") in on_disk}
                best = progress.best.get(f"best_{names[0]}", sign * math.inf)
                if progress.evaluation_scheduled() and sign * values[names[0]] < sign * best:
                    progress.best |= {f"best_{name}": values[name] for name in names}
                    winners.append(names[0])
                elif math.isinf(best):  # a pause must not change the result, so it counts only until there is a best
                    winners.append(names[0])
        progress.scored_step = progress.step
        self._has_read_best = True
        if is_main_process():
            write_json(self.run.folder.path / "metrics.json", values | progress.best)
            for name in winners:
                self._write(f"best_{name}.pt", best_for=name)

    def _write(self, name: str, **extra: Any) -> None:
        progress = self.progress
        checkpoint: dict[str, Any] = {
            "format": CHECKPOINT_FORMAT,
            "config": vars(self.run.cfg),
            "step": progress.step,
            "scored_step": progress.scored_step,
            "seconds": progress.seconds,
            "best": progress.best,
            "samples": progress.order.samples,
            "data_path": str(self.run.cfg.data_path.resolve()),
            "started_from": self.run.spec.started_from,
            "started_digest": self.run.spec.started_digest,
            **self.run.census.state_dict(),
            "rewarm": self._rewarm,
            "unreadable": progress.unreadable.reasons,
            "updater": self.updater.state_dict(),
            "scheduler": self.scheduler.state_dict(),
            **{key: model.state_dict() for key, model in self.models.items()},
            **self.extra,
            **extra,
        }
        for key in self.models:
            if overflowed := [name for name, tensor in checkpoint[key].items() if not tensor.isfinite().all()]:
                problem = f"{overflowed[0]} is not finite, so nothing is saved; try a lower lr"
                raise UserError(f"step {progress.step}: {problem}")
        with atomic_write(self.run.folder.path / name) as file:
            torch.save(tree_map_only(Tensor, Tensor.cpu, checkpoint), file)  # so that it opens without a GPU
