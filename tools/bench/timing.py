"""What the benchmarks of all tasks share."""

import itertools
import math
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

import common
from formats.logs import read_log

CPU = torch.device("cpu")
BATCHES = 4  # that a bare step takes in turn, since their texts differ in shape


class Recipe(NamedTuple):
    config: str
    batch_size: int  # one GPU's part of the paper's batch
    cpu_batch_size: int


class Bare(NamedTuple):
    """A model and its data, loaded beforehand."""

    step: Callable[[common.MetricLogger], None]  # one optimizer step, on the next batch
    score: Callable[[], int]  # returns the number of samples that it scored


class Training(NamedTuple):
    """What a command's log shows."""

    samples_per_s: float
    waiting: float  # share of the time, for data
    memory_gb: float
    first_step_s: float  # from the command's start to the end of that step


def seconds_each(work: Callable[[], object], device: torch.device, warm_up: int = 1) -> float:
    """The median of three rounds of half a second or more. Within a round, the host may run ahead of a GPU."""

    def timed(count: int) -> float:
        began = time.perf_counter()
        for _ in range(count):
            work()
        if device.type == "cuda":
            torch.cuda.synchronize()
        return (time.perf_counter() - began) / count

    timed(warm_up)
    count = math.ceil(0.5 / timed(1))
    return statistics.median(timed(count) for _ in range(3))


def loaded_batches(dataset: Any, cfg: common.RunConfig, device: torch.device) -> Iterator[list[common.MicroBatch]]:
    """The micro-batches of a few steps, again and again, on the host as the loaders leave them."""
    order = common.Order(len(dataset), cfg)
    keys = [(epoch, indices[part]) for epoch, indices in order.batches(range(BATCHES)) for part in order.parts]
    loaded = iter(list(common.load_batches(dataset, keys, 0, 0, device)))
    sizes = [part.stop - part.start for part in order.parts]
    steps = [[common.MicroBatch(next(loaded), size, size / order.batch_size) for size in sizes] for _ in range(BATCHES)]
    return itertools.cycle(steps)


def loading_speed(dataset: Any, size: int) -> float:
    """Samples a second, in batches of this size, on one thread like a worker."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    keys = [(epoch, [index % len(dataset) for index in range(size)]) for epoch in range(4)]
    seconds = seconds_each(lambda: list(common.load_batches(dataset, keys, 0, 0, CPU)), CPU)
    torch.set_num_threads(threads)
    return len(keys) * size / seconds


def timed_lines(script: str, *arguments: object) -> list[tuple[float, str]]:
    """What the command prints, each line with the seconds since its start; then an empty line for its end."""
    shell = ["sh", "-c", '"$@"; exit $?', "sh"]  # a direct child would inherit this process's peak memory
    command = [*shell, sys.executable, script, *map(str, arguments)]
    began = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        lines = [(time.perf_counter() - began, line) for line in process.stdout or ()]
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return [*lines, (time.perf_counter() - began, "")]


def time_training(script: str, config: str, opts: Sequence[str], output: Path, steps_per_line: int) -> Training:
    """The command as users run it, for four lines of its log. The first line, with the warm-up, does not count."""
    pause = [f"max_steps={4 * steps_per_line}", f"log_every={steps_per_line}", "save_every=1000000"]
    endless = ["epochs=1000000", "eval_every=1000000"]
    lines = timed_lines(script, "--config", config, "--output", output, "--opts", *opts, *pause, *endless)
    _, *rows = (row for row in read_log(output / "log.jsonl") if "loss" in row)
    first, *_, last = ((seconds, line) for seconds, line in lines if "max mem" in line)
    seconds_per_line = (last[0] - first[0]) / len(rows)
    return Training(
        samples_per_s=statistics.harmonic_mean(row["samples_per_s"] for row in rows),
        waiting=statistics.mean(row["data_wait_s"] for row in rows) / seconds_per_line,
        memory_gb=int(re.findall(r"max mem: (\d+)", last[1])[0]) / 1024,
        first_step_s=first[0] - seconds_per_line * (1 - 1 / steps_per_line),
    )
