"""The benchmark of train_star.py."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import common
import demo
import train_star as script
from formats.census import Census
from tools.bench import timing

RECIPES = [timing.Recipe("wflw", 32, 4)]
QUIET: list[str] = []
STEPS_PER_LINE = 30


def write_data(folder: Path, samples: int) -> list[str]:
    """Drawn faces in grainy 1024 x 768 JPEG files, which is the size of WFLW's."""
    demo.write_faces(folder, train=samples, test=16)
    random = np.random.default_rng(0)
    scene = Image.fromarray(random.integers(0, 240, (48, 64, 3), dtype=np.uint8)).resize((1024, 768))
    grainy = Image.fromarray((np.asarray(scene) + random.normal(0, 4, (768, 1024, 1))).clip(0, 255).astype(np.uint8))
    for path in folder.rglob("*.jpg"):
        with Image.open(path) as face:
            grainy.paste(face)
        grainy.save(path, quality=80)
    return [f"data={folder}"]


def training_set(cfg: script.Config) -> script.FaceCrops:
    return script.FaceCrops(
        script.read_faces(cfg, "train", Census(cfg.data_path, {}, training=True)), cfg, augment=True
    )


def prepare(spec: common.Spec[script.Config], device: torch.device, dtype: torch.dtype) -> timing.Bare:
    cfg = spec.cfg
    model = script.on_device(script.build_model(spec), device)
    updater = common.Updater(model, script.build_optimizer(model, cfg), dtype, compile=cfg.compile)
    ema = common.EMA(model, 0.99)
    batches = timing.loaded_batches(training_set(cfg), cfg, device)

    def step(log: common.MetricLogger) -> None:
        script.train_step(model, updater, next(batches), cfg, log)
        ema.update()

    def score() -> int:
        crops = common.to_device(next(batches)[0].tensors.crops, device)
        script.locate(model, crops)
        return len(crops)

    return timing.Bare(step, score)


def loading_speeds(cfg: script.Config) -> Iterator[tuple[str, float]]:
    yield "JPEGs of 1024 x 768", timing.loading_speed(training_set(cfg), 32)


def predict_arguments(cfg: script.Config) -> list[object]:
    return [min(cfg.data_path.rglob("*.jpg")), "--recrops", 0]
