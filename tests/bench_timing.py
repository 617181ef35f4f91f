"""What the benchmarks of all tasks share."""

import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

import torch

import common

ROOT = Path(__file__).resolve().parent.parent


def median_seconds(work, device, repeats=7, warm_up=2):
    times = []
    for _ in range(warm_up + repeats):
        began = time.perf_counter()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - began)
    return statistics.median(times[warm_up:])


def report(name, value, unit, note=""):
    print(f"  {name:34}{value:10.2f} {unit:9}{note}", flush=True)


def matmul_ceiling(device, dtype):
    matrix = torch.randn(2 * [8192 if device.type == "cuda" else 2048], device=device, dtype=dtype)
    return 2 * len(matrix) ** 3 / median_seconds(lambda: matrix @ matrix, device)


def loader_seconds(dataset, keys):
    """In this process, on one thread like a worker."""
    threads, cpu = torch.get_num_threads(), torch.device("cpu")
    torch.set_num_threads(1)
    seconds = median_seconds(lambda: list(common.load_batches(dataset, keys, 0, 0, cpu)), cpu, 3, 1)
    torch.set_num_threads(threads)
    return seconds


def command_seconds(script, *arguments):
    began = time.perf_counter()
    subprocess.run([sys.executable, ROOT / script, *arguments], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - began


def logged_speed(output, after_step):
    rows = [json.loads(line) for line in (output / "log.jsonl").read_text().splitlines()]
    return statistics.median(row["samples_per_s"] for row in rows if "loss" in row and row["step"] > after_step)
