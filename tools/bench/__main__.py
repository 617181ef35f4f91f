"""Check a GPU's results against the CPU's, then time the papers' recipes on it, eager and compiled.

  python -m tools.bench [star | video_clip | groupvit | visdial | commands] [--all] [--batch N] [--opts KEY=VALUE ...]

The data is generated and the weights are random, so nothing is downloaded. Without a GPU it times the CPU, eager, on
small batches. `commands` times the tools and --predict. docs/performance.md explains the columns.
"""

import argparse
import gc
import importlib
import math
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType

import torch

import common
from formats.errors import require
from tools.bench import commands, timing

TASKS = ("star", "video_clip", "groupvit", "visdial")
TOLERANCES = {"loss": 1e-3, "grad_norm": 3e-2}  # relative, in fp32, where rounding can still change an argmax
COLUMNS = ("Recipe", "Batch", "Compiled", "Bare step, ms", "Samples/s", "Waiting for data", "GB", "First step, s")


def prepare(task: ModuleType, config: str, opts: Sequence[str], device: torch.device) -> timing.Bare:
    """Set this process up as a run's, with the same weights on any device."""
    torch.compiler.reset()
    spec = common.read_spec(task.script.Config, None, config, opts, training=True)
    common.tune_process(device, spec.cfg.precision)
    common.seed_device(device, 0)
    return task.prepare(spec, device, common.choose_precision(spec.cfg.precision, device))


def check_against_cpu(task: ModuleType, recipe: timing.Recipe, opts: Sequence[str], device: torch.device) -> None:
    """One step at the published size, on a small batch and without the noise that each device draws for itself."""
    opts = [*opts, *task.QUIET, f"batch_size={recipe.cpu_batch_size}", "precision=fp32", "compile=false"]
    on_cpu = common.MetricLogger()
    on_gpu = common.MetricLogger()
    prepare(task, recipe.config, opts, timing.CPU).step(on_cpu)
    prepare(task, recipe.config, opts, device).step(on_gpu)
    for name, tolerance in TOLERANCES.items():
        expected = on_cpu.meters[name].global_avg
        found = on_gpu.meters[name].global_avg
        comparison = f"{recipe.config}: {name} is {found:.6g} on the GPU, and {expected:.6g} on the CPU"
        require(math.isclose(found, expected, rel_tol=tolerance), comparison)
        print(comparison, flush=True)


def time_bare_step(task: ModuleType, config: str, opts: Sequence[str], device: torch.device, warm_up: int) -> float:
    step = prepare(task, config, opts, device).step
    return timing.seconds_each(lambda: step(common.MetricLogger()), device, warm_up)


def time_the_rest(task: ModuleType, config: str, opts: Sequence[str], device: torch.device, run: Path) -> Iterator[str]:
    """Loading, scoring, and the commands that use the weights in `run`."""
    cfg = common.read_spec(task.script.Config, None, config, opts).cfg
    for name, speed in task.loading_speeds(cfg):
        yield f"loading {name}: {speed:.1f} samples/s for each worker"
    score = prepare(task, config, opts, device).score
    for dtype in dict.fromkeys([torch.float32, common.choose_precision(cfg.precision, device)]):
        with common.scoring(device, dtype):
            speed = score() / timing.seconds_each(score, device)
        yield f"scoring in {str(dtype).removeprefix('torch.')}: {speed:.1f} samples/s"
    for flags in (["--eval"], ["--predict", *task.predict_arguments(cfg)]):
        lines = timing.timed_lines(task.script.__file__, *flags, "--output", run)
        yield f"{flags[0]}: {lines[-1][0]:.1f} s"


def bench(task: ModuleType, args: argparse.Namespace, device: torch.device, folder: Path) -> Iterator[list[str]]:
    """The task's rows of the table."""
    is_gpu = device.type == "cuda"
    sizes = [args.batch or (recipe.batch_size if is_gpu else recipe.cpu_batch_size) for recipe in task.RECIPES]
    steps_per_line = task.STEPS_PER_LINE if is_gpu else 2
    data = task.write_data(folder, samples=timing.BATCHES * max(sizes))
    for recipe, size in zip(task.RECIPES, sizes, strict=True):
        if is_gpu:
            check_against_cpu(task, recipe, [*data, *args.opts], device)
        opts = [*data, f"batch_size={size}", f"device={device.type}", *args.opts]
        for compiled in (False, True) if is_gpu else (False,):
            run = folder / f"{recipe.config}_{compiled}"
            keys = [f"compile={compiled}", *opts]
            gc.collect()
            torch.cuda.empty_cache()  # the command needs the memory; it goes first, to compile from the start
            training = timing.time_training(task.script.__file__, recipe.config, keys, run, steps_per_line)
            seconds = time_bare_step(task, recipe.config, keys, device, steps_per_line)
            speeds = [f"{1000 * seconds:.1f}", f"{training.samples_per_s:.1f}", f"{training.waiting:.0%}"]
            costs = [f"{training.memory_gb:.1f}", f"{training.first_step_s:.0f}"]
            yield [recipe.config, str(size), "yes" if compiled else "no", *speeds, *costs]
        if args.all:
            for line in time_the_rest(task, recipe.config, opts, device, run):
                print(f"{recipe.config}: {line}", flush=True)


def table_row(cells: Sequence[str]) -> str:
    return "| " + " | ".join(cells) + " |"


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        "python -m tools.bench", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("task", nargs="?", choices=[*TASKS, "commands"], help="default: each task in turn")
    parser.add_argument("--all", action="store_true", help="also time loading, scoring, --eval and --predict")
    parser.add_argument("--batch", type=int, metavar="N", help="default: one GPU's part of the paper's batch")
    parser.add_argument("--opts", nargs="+", default=[], metavar="KEY=VALUE", help="override config keys")
    args = parser.parse_args(argv)
    device = common.init_distributed()
    print(f"{common.device_name(device)}, torch {torch.__version__}", flush=True)
    columns = commands.COLUMNS if args.task == "commands" else COLUMNS
    rows = [columns, ["---"] * len(columns)]
    for name in [args.task] if args.task else TASKS:
        module = importlib.import_module(f"tools.bench.{name}")
        with tempfile.TemporaryDirectory() as scratch:
            for row in (
                commands.bench(Path(scratch)) if module is commands else bench(module, args, device, Path(scratch))
            ):
                print(table_row(row), flush=True)
                rows.append(row)
    print("", *map(table_row, rows), sep="\n")


if __name__ == "__main__":
    with common.exit_on_user_error():
        main()
