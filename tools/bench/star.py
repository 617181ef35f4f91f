"""The benchmark of train_star.py."""

import argparse
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

import common
import demo
import train_star as star
from formats.faces import Face, bounding_square
from tools.bench import timing


def large_photos(faces: Sequence[Face], folder: Path) -> Iterator[Face]:
    """The faces at twice their size in grainy 1024 x 768 JPEG files, which is the scale of WFLW's."""
    random = np.random.default_rng(0)
    for face in faces:
        photo = Image.fromarray(random.integers(0, 240, (48, 64, 3), dtype=np.uint8)).resize((1024, 768))
        photo.paste(face.photo().resize((288, 288)), (300, 200))
        grainy = (np.asarray(photo) + random.normal(0, 4, (768, 1024, 1))).clip(0, 255).astype(np.uint8)
        Image.fromarray(grainy).save(folder / face.path.name, quality=80)
        points = 2 * face.points + (300.5, 200.5)
        yield replace(face, path=folder / face.path.name, points=points, box=bounding_square(points))


def bench_loader(cfg: star.Config, faces: Sequence[Face], name: str) -> None:
    keys = [(epoch, list(range(16))) for epoch in range(10)]
    seconds = timing.loader_seconds(star.FaceCrops(faces, cfg, augment=True), keys)
    timing.report(f"loader, {name}", 160 / seconds, "faces/s", "per worker")


def bench_model(cfg: star.Config, faces: Sequence[Face], machine: timing.Machine) -> float:
    size = cfg.batch_size
    model = star.on_device(star.StackedHourglass(cfg), machine.device)
    updater = common.Updater(model, star.build_optimizer(model, cfg), machine.dtype, compile=cfg.compile)
    ema = common.EMA(model, 0.99)
    (batch,) = common.load_batches(star.FaceCrops(faces, cfg, True), [(0, list(range(size)))], 0, 0, machine.device)
    crops = batch.crops.to(machine.device)

    def step() -> None:
        star.train_step(model, updater, [common.MicroBatch(batch, size, 1.0)], cfg, common.MetricLogger())
        ema.update()

    def forward() -> None:
        with common.autocast(machine.device, machine.dtype):
            model.train()(star.network_input(crops))

    speed = timing.report_step("bare step", size, "faces/s", step, forward, machine)
    timing.report_scoring("scoring", size, "faces/s", lambda: star.locate(model, crops), machine)
    return speed


def bench(args: argparse.Namespace, folder: Path) -> None:
    demo.write_faces(folder / "data", train=max(512, args.batch or 0), test=16)
    for config, batch, steps in (
        ("star_demo", timing.batch_opts(args, 16, 128, is_published=False), 200),
        ("wflw", timing.batch_opts(args, 4, 32), 16),
    ):
        opts = [f"data={folder / 'data'}", *batch]
        cfg, machine = timing.prepare(star.Config, config, opts)
        faces = star.read_faces(cfg, "train")
        bench_loader(cfg, faces, "144 x 144 photos")
        bench_loader(cfg, list(large_photos(faces[:16], folder)), "1024 x 768 photos")
        speed = bench_model(cfg, faces, machine)
        predict = [faces[0].path, "--recrops", 0]
        output = folder / config
        timing.bench_commands(
            "train_star.py", config, opts, output, steps, "faces/s", speed, "16 faces, twice", predict
        )
