"""What the benchmarks of all tasks share."""

import argparse
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.utils.flop_counter import FlopCounterMode

import common
from formats.config import load_config
from formats.files import ROOT
from formats.logs import read_log

CPU = torch.device("cpu")
Work = Callable[[], object]


class Machine(NamedTuple):
    device: torch.device
    dtype: torch.dtype
    ceiling: float  # FLOP/s of a large matrix product


def median_seconds(work: Work, device: torch.device, repeats: int = 7, warm_up: int = 2) -> float:
    times = []
    for _ in range(warm_up + repeats):
        began = time.perf_counter()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - began)
    return statistics.median(times[warm_up:])


def report(name: str, value: float, unit: str, note: str = "") -> None:
    print(f"  {name:38}{value:10.2f} {unit:10}{note}", flush=True)


def matmul_ceiling(device: torch.device, dtype: torch.dtype) -> float:
    side = 8192 if device.type == "cuda" else 2048
    matrix = torch.randn(side, side, device=device, dtype=dtype)
    return 2 * side**3 / median_seconds(lambda: matrix @ matrix, device)


def loader_seconds(dataset: Any, keys: Sequence[common.BatchKey]) -> float:
    """In this process, on one thread like a worker."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    seconds = median_seconds(lambda: list(common.load_batches(dataset, keys, 0, 0, CPU)), CPU, 3, 1)
    torch.set_num_threads(threads)
    return seconds


def prepare(schema: type[common.ConfigT], config: str, opts: Sequence[str]) -> tuple[common.ConfigT, Machine]:
    """Read the config, and set this process up as a run's."""
    cfg = load_config(schema, config, opts)
    device = common.init_distributed(cfg.device)
    common.tune_process(device, cfg.precision)
    common.seed_host(0)
    dtype = common.choose_precision(cfg.precision, device)
    ceiling = matmul_ceiling(device, dtype)
    print(f"{config}, batch {cfg.batch_size}, {device}, {dtype}, matmul ceiling {ceiling / 1e9:.0f} GFLOP/s")
    return cfg, Machine(device, dtype, ceiling)


def batch_opts(args: argparse.Namespace, on_cpu: int, on_gpu: int, is_published: bool = True) -> list[str]:
    size = on_gpu if torch.cuda.is_available() else on_cpu
    if is_published and args.batch:
        size = args.batch
    return [f"batch_size={size}", f"micro_batch_size={size}", *args.opts]


def report_step(name: str, samples: int, unit: str, step: Work, forward: Work, machine: Machine) -> float:
    """Backward counts as twice the `forward`. Returns samples a second."""
    seconds = median_seconds(step, machine.device)
    with FlopCounterMode(display=False) as counter, torch.compiler.set_stance("force_eager"):
        forward()
    share = 3 * counter.get_total_flops() / seconds / machine.ceiling
    report(name, samples / seconds, unit, f"{share:.0%} of the matmul ceiling")
    return samples / seconds


def report_scoring(name: str, samples: int, unit: str, work: Work, machine: Machine) -> None:
    for dtype in dict.fromkeys([torch.float32, machine.dtype]):
        with common.scoring(machine.device, dtype):
            seconds = median_seconds(work, machine.device, 3, 1)
        report(f"{name}, {str(dtype).removeprefix('torch.')}", samples / seconds, unit)


def timed_lines(script: str, *arguments: object) -> list[tuple[float, str]]:
    """What the command prints, each line with the seconds since its start; then an empty line for its end."""
    shell = ["sh", "-c", '"$@"; exit $?', "sh"]  # a direct child would inherit this process's peak memory
    command = [*shell, sys.executable, str(ROOT / script), *map(str, arguments)]
    began = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        lines = [(time.perf_counter() - began, line) for line in process.stdout or ()]
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return [*lines, (time.perf_counter() - began, "")]


def bench_commands(
    script: str,
    config: str,
    opts: Sequence[str],
    output: Path,
    steps: int,
    unit: str,
    bare_speed: float,
    test_set: str,
    predict: Sequence[object],
) -> None:
    """The commands as users run them. They log four times in `steps`; the first quarter is not counted as training."""
    given = ["--config", config, "--opts", *opts]
    timed_lines(script, *given, "max_steps=0", "--output", output / "warm")  # fills the caches
    pause = [f"max_steps={steps}", f"log_every={steps // 4}", "eval_every=1000", "epochs=999", "keep=0"]
    lines = timed_lines(script, *given, *pause, "--output", output)
    first, *rows = (row for row in read_log(output / "log.jsonl") if "loss" in row)
    ready = next(seconds for seconds, line in lines if "starting at step" in line)
    report("command to the first step", ready + first["data_wait_s"], "s")
    speed = statistics.median(row["samples_per_s"] for row in rows)
    report("training, loading included", speed, unit, f"{speed / bare_speed:.0%} of the bare step")
    report("its peak memory", int(re.findall(r"max mem: (\d+)", "".join(line for _, line in lines))[-1]), "MB")
    *_, before, last = sorted(output.glob("*.pt"), key=lambda path: path.stat().st_mtime)  # written in a row
    report("saving", last.stat().st_mtime - before.stat().st_mtime, "s", f"{last.stat().st_size / 1e6:.0f} MB")
    report("command: --eval", timed_lines(script, "--eval", *given, "--output", output)[-1][0], "s", test_set)
    report("command: --predict", timed_lines(script, "--predict", *predict, *given, "--output", output)[-1][0], "s")
