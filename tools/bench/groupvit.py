"""The benchmark of train_groupvit.py."""

import itertools
import random
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import common
import demo
import train_groupvit as script
from formats.files import CONFIGS
from formats.shards import CAPTION_SUFFIXES, Shard
from formats.text import read_templates
from formats.tokenizer import ClipTokenizer
from tools.bench import timing

RECIPES = [timing.Recipe("groupvit_gcc_yfcc", 256, 16)]
QUIET = ["gumbel=false", "drop_path=0", "erase=0"]
STEPS_PER_LINE = 30
WORDS = ["word" + "".join(letters) for letters in itertools.product("abcdefghij", repeat=3)]
TEMPLATES = CONFIGS / "clip_templates.txt"


def photo(width: int, height: int) -> Image.Image:
    """About as large in JPEG as a photograph."""
    cells = np.random.randint(256, size=(height // 5, width // 5, 3), dtype=np.uint8)
    return Image.fromarray(cells // 2 + 64).resize((width, height))


def caption() -> str:
    """Of about 14 tokens, as COCO's."""
    return " ".join(random.choices(WORDS, k=random.randint(7, 17)))


def write_shard(path: Path, width: int, height: int, pairs: int) -> Path:
    photos = itertools.cycle([photo(width, height) for _ in range(16)])
    demo.write_shard(path, ((next(photos), caption()) for _ in range(pairs)), "txt")
    return path


def write_data(folder: Path, samples: int) -> list[str]:
    """A shard with photos of the size of the paper's, 8 masks of VOC's size, and a tokenizer of CLIP's size."""
    write_shard(folder / "0.tar", 683, 512, samples)
    (folder / "images").mkdir()
    (folder / "masks").mkdir()
    for number in range(8):
        photo(500, 375).save(folder / f"images/{number}.jpg")
        Image.new("L", (500, 375), 1).save(folder / f"masks/{number}.png")
    (folder / "classes.txt").write_text("\n".join(["background", *WORDS[:20]]))
    known = [*WORDS, TEMPLATES.read_text().replace(".", " ")]
    spare = 49408 - demo.write_tokenizer(folder, known)
    demo.write_tokenizer(folder, [*known, *(f"spare{number}" for number in range(spare))])
    places = [f"data={folder}", f"tokenizer={folder / 'tokenizer.json'}", f"index_folder={folder}"]
    return [*places, "train_data=0.tar", "classification=[]"]


def training_set(path: Path, cfg: script.Config) -> script.TrainingPairs:
    shard = Shard(path, CAPTION_SUFFIXES, cfg.data_path)
    shard.write_index()
    tokenizer = ClipTokenizer(Path(cfg.tokenizer).read_text(), cfg.tokenizer)
    return script.TrainingPairs(shard, tokenizer, read_templates("prompt_templates", str(TEMPLATES)), cfg)


def prepare(spec: common.Spec[script.Config], device: torch.device, dtype: torch.dtype) -> timing.Bare:
    cfg = spec.cfg
    model = script.build_model(spec).to(device)
    optimizer = script.build_optimizer(model, cfg)
    for group in optimizer.param_groups:
        group["lr"] = cfg.warmup_lr
    updater = common.Updater(model, optimizer, dtype, cfg.max_grad_norm, cfg.compile, forward=model.encoders)
    batches = timing.loaded_batches(training_set(cfg.data_path / "0.tar", cfg), cfg, device)

    def step(log: common.MetricLogger) -> None:
        script.train_step(model, updater, next(batches), cfg, log, [cfg.batch_size])

    def score() -> int:
        pixels = common.to_device(next(batches)[0].tensors.pixels, device)
        model.eval().embed_images(script.normalise(pixels))
        return len(pixels)

    return timing.Bare(step, score)


def loading_speeds(cfg: script.Config) -> Iterator[tuple[str, float]]:
    for width, height in ((341, 256), (683, 512), (2000, 1500)):
        shard = write_shard(cfg.data_path / f"{width}.tar", width, height, 16)
        yield f"JPEGs of {width} x {height}", timing.loading_speed(training_set(shard, cfg), 16)


def predict_arguments(cfg: script.Config) -> list[object]:
    return [cfg.data_path / "images/0.jpg", "--classes", "a", "b"]
