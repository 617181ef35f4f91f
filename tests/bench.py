"""Measure speed on whatever device there is, on generated inputs.

python tests/bench.py [star] [--batch N] [--opts KEY=VALUE ...]
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

import numpy as np  # noqa: E402
import torch  # noqa: E402
from PIL import Image  # noqa: E402
from torch.utils.flop_counter import FlopCounterMode  # noqa: E402

import common  # noqa: E402
import demo  # noqa: E402
import train_star as star  # noqa: E402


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


def large_photos(faces, folder):
    """The faces at twice their size in grainy 1024 x 768 JPEG files, which is the scale of WFLW's."""
    random = np.random.default_rng(0)
    for face in faces:
        photo = Image.fromarray(random.integers(0, 240, (48, 64, 3), dtype=np.uint8)).resize((1024, 768))
        photo.paste(face.photo().resize((288, 288)), (300, 200))
        grainy = (np.asarray(photo) + random.normal(0, 4, (768, 1024, 1))).clip(0, 255).astype(np.uint8)
        Image.fromarray(grainy).save(folder / face.path.name, quality=80)
        points = 2 * face.points + (300.5, 200.5)
        yield replace(face, path=folder / face.path.name, points=points, box=star.bounding_square(points))


def bench_star_loader(cfg, faces, name):
    threads, cpu = torch.get_num_threads(), torch.device("cpu")
    torch.set_num_threads(1)  # as in a worker
    keys = [(epoch, list(range(16))) for epoch in range(10)]
    dataset = star.FaceCrops(faces, cfg, augment=True)
    seconds = median_seconds(lambda: list(common.load_batches(dataset, keys, 0, 0, cpu)), cpu, 3, 1)
    torch.set_num_threads(threads)
    report(f"loader, {name}", 160 / seconds, "faces/s", "per worker")


def bench_star_model(cfg, faces, device, dtype, ceiling):
    model = star.StackedHourglass(cfg).to(device, memory_format=torch.channels_last)
    updater = common.Updater(model, star.build_optimizer(model, cfg), dtype, compile=cfg.compile)
    ema, size = common.EMA(model, 0.99), cfg.batch_size
    (tensors,) = common.load_batches(star.FaceCrops(faces, cfg, True), [(0, list(range(size)))], 0, 0, device)
    crops, boxes = tensors[0].to(device), np.stack([face.box for face in faces[:size]])

    def step():
        star.train_step(updater, [common.MicroBatch(tensors, size, 1.0)], cfg.lr, cfg, common.MetricLogger())
        ema.update()

    seconds = median_seconds(step, device)
    with FlopCounterMode(display=False) as counter, common.autocast(device, dtype):
        model(star.network_input(crops))
    share = 3 * counter.get_total_flops() / seconds / ceiling  # backward is twice the forward
    report("bare step", size / seconds, "faces/s", f"{share:.0%} of the matmul ceiling")
    report("peak memory so far", common.peak_memory_mb(), "MB")
    for precision in dict.fromkeys([torch.float32, dtype]):
        seconds = median_seconds(lambda p=precision: star.locate(model, crops, boxes, p), device, 3, 1)
        report(f"scoring, {precision}", size / seconds, "faces/s")


def bench_star_commands(config, opts, photo, output):
    def seconds(*arguments):
        began = time.perf_counter()
        command = [sys.executable, ROOT / "train_star.py", "--config", config, "--output", output, *arguments]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return time.perf_counter() - began

    report("command: one step, score, save", seconds("--opts", *opts, "max_steps=1"), "s")
    seconds("--opts", *opts, "max_steps=16", "log_every=4", "eval_every=100")
    rows = [json.loads(line) for line in (output / "log.jsonl").read_text().splitlines()]
    speeds = [row["samples_per_s"] for row in rows if "loss" in row and row["step"] > 4]
    report("training, loading included", statistics.median(speeds), "faces/s")
    report("command: --eval of 4 faces", seconds("--eval", "--opts", *opts), "s")
    report("command: --predict, one pass", seconds("--predict", photo, "--recrops", "0", "--opts", *opts), "s")


def bench_star(args, folder):
    device = common.init_distributed(common.load_config(star.Config, None, args.opts).device)
    batch = args.batch or (32 if device.type == "cuda" else 4)
    demo.write_faces(folder / "data", train=64 * batch, test=4)
    for name, size in (("star_demo", 4 * batch), ("wflw", batch)):
        config = ROOT / f"configs/{name}.yml"
        opts = [f"data={folder / 'data'}", f"batch_size={size}", f"micro_batch_size={size}", *args.opts]
        cfg = common.load_config(star.Config, config, opts)
        common.tune_process(device, cfg.precision)
        dtype, faces = common.choose_precision(cfg.precision, device), star.read_faces(cfg, "train")
        ceiling = matmul_ceiling(device, dtype)
        print(f"{config.name}, batch {size}, {device}, {dtype}, matmul ceiling {ceiling / 1e9:.0f} GFLOP/s")
        bench_star_loader(cfg, faces, "144 x 144 photos")
        bench_star_loader(cfg, list(large_photos(faces[:16], folder)), "1024 x 768 photos")
        bench_star_model(cfg, faces, device, dtype, ceiling)
        bench_star_commands(config, opts, faces[0].path, folder / name)


TASKS = {"star": bench_star}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", nargs="?", choices=TASKS)
    parser.add_argument("--batch", type=int, help="at the published size (default: 4 on a CPU, 32 on a GPU)")
    parser.add_argument("--opts", nargs="+", default=[], metavar="KEY=VALUE")
    args = parser.parse_args()
    for task in [args.task] if args.task else TASKS:
        with tempfile.TemporaryDirectory() as scratch:
            TASKS[task](args, Path(scratch))
