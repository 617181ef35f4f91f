"""The benchmark of train_star.py; run it through bench.py."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from bench_timing import (
    batch_opts,
    bench_commands,
    loader_seconds,
    median_seconds,
    prepare,
    report,
    report_scoring,
    report_step,
)
from PIL import Image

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
    crops = tensors[0].to(device)

    def step():
        star.train_step(updater, [common.MicroBatch(tensors, size, 1.0)], cfg.lr, cfg, common.MetricLogger())
        ema.update()

    def forward():
        with common.autocast(device, dtype):
            model.train()(star.network_input(crops))

    bare = report_step("bare step", size, median_seconds(step, device), "faces/s", forward, ceiling)
    report_scoring("scoring", size, "faces/s", partial(star.locate, model, crops), device, dtype)
    return bare


def bench(args, folder):
    demo.write_faces(folder / "data", train=max(512, args.batch or 0), test=16)
    for config, batch, steps in (
        ("star_demo", batch_opts(args, 16, 128, False), 200),
        ("wflw", batch_opts(args, 4, 32), 16),
    ):
        opts = [f"data={folder / 'data'}", *batch]
        cfg, device, dtype, ceiling = prepare(star.Config, config, opts)
        faces = star.read_faces(cfg, "train")
        bench_loader(cfg, faces, "144 x 144 photos")
        bench_loader(cfg, list(large_photos(faces[:16], folder)), "1024 x 768 photos")
        bare, photo = bench_model(cfg, faces, device, dtype, ceiling), [faces[0].path, "--recrops", 0]
        bench_commands("train_star.py", config, opts, folder / config, steps, "faces/s", bare, "16 faces, twice", photo)
