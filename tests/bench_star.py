"""The benchmark of train_star.py; run it through bench.py."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from bench_timing import ROOT, command_seconds, loader_seconds, logged_speed, matmul_ceiling, median_seconds, report
from PIL import Image
from torch.utils.flop_counter import FlopCounterMode

import common
import demo
import train_star as star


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


def bench_loader(cfg, faces, name):
    seconds = loader_seconds(
        star.FaceCrops(faces, cfg, augment=True), [(epoch, list(range(16))) for epoch in range(10)]
    )
    report(f"loader, {name}", 160 / seconds, "faces/s", "per worker")


def bench_model(cfg, faces, device, dtype, ceiling):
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


def bench_commands(config, opts, photo, output):
    seconds = partial(command_seconds, "train_star.py", "--config", config, "--output", output)
    report("command: one step, score, save", seconds("--opts", *opts, "max_steps=1"), "s")
    seconds("--opts", *opts, "max_steps=16", "log_every=4", "eval_every=100")
    report("training, loading included", logged_speed(output, after_step=4), "faces/s")
    report("command: --eval of 4 faces", seconds("--eval", "--opts", *opts), "s")
    report("command: --predict, one pass", seconds("--predict", photo, "--recrops", "0", "--opts", *opts), "s")


def bench(args, folder):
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
        bench_loader(cfg, faces, "144 x 144 photos")
        bench_loader(cfg, list(large_photos(faces[:16], folder)), "1024 x 768 photos")
        bench_model(cfg, faces, device, dtype, ceiling)
        bench_commands(config, opts, faces[0].path, folder / name)
