"""The benchmark of train_groupvit.py. The weights are random, and nothing is downloaded."""

import argparse
import importlib
import importlib.util
import random
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

import common
import demo
import train_groupvit as groupvit
from formats.files import CONFIGS
from formats.shards import CAPTION_SUFFIXES, Shard
from formats.text import read_templates
from formats.tokenizer import ClipTokenizer
from tools.bench import timing

WORDS = [f"word{letter}{other}" for letter in "abcdefghij" for other in "abcdefghij"]
TEMPLATES = CONFIGS / "clip_templates.txt"


def photo(width: int, height: int) -> Image.Image:
    """About as large in JPEG as a photograph."""
    cells = np.random.randint(256, size=(height // 5, width // 5, 3), dtype=np.uint8)
    return Image.fromarray(cells // 2 + 64).resize((width, height))


def caption() -> str:
    """Of about 14 tokens, as COCO's."""
    return " ".join(random.choices(WORDS, k=random.randint(7, 17)))


def write_data(folder: Path, width: int, height: int, pairs: int) -> None:
    """A shard, 8 masks of VOC's size, and a tokenizer of CLIP's size."""
    (folder / "images").mkdir(parents=True)
    (folder / "masks").mkdir()
    demo.write_shard(folder / "0.tar", ((photo(width, height), caption()) for _ in range(pairs)), "txt")
    for number in range(8):
        photo(500, 375).save(folder / f"images/{number}.jpg")
        Image.new("L", (500, 375), 1).save(folder / f"masks/{number}.png")
    (folder / "classes.txt").write_text("\n".join(["background", *WORDS[:20]]))
    known = [*WORDS, TEMPLATES.read_text().replace(".", " ")]
    spare = 49408 - demo.write_tokenizer(folder, known)
    demo.write_tokenizer(folder, [*known, *(f"spare{number}" for number in range(spare))])


def training_set(folder: Path, cfg: groupvit.Config) -> groupvit.TrainingPairs:
    shard = Shard(folder / "0.tar", CAPTION_SUFFIXES, folder)
    shard.write_index()
    tokenizer = ClipTokenizer((folder / "tokenizer.json").read_text(), folder)
    return groupvit.TrainingPairs(shard, tokenizer, read_templates("prompt_templates", str(TEMPLATES)), cfg)


def bench_loader(dataset: groupvit.TrainingPairs, name: str) -> None:
    seconds = timing.loader_seconds(dataset, [(epoch, list(range(16))) for epoch in range(8)])
    timing.report(f"loader, {name}", 128 / seconds, "pairs/s", "per worker")


def bench_step(model: groupvit.GroupViT, dataset: groupvit.TrainingPairs, machine: timing.Machine) -> float:
    cfg = model.cfg
    size = cfg.batch_size
    optimizer = groupvit.build_optimizer(model, cfg)
    for group in optimizer.param_groups:
        group["lr"] = 1e-6  # there is no warm-up here
    updater = common.Updater(model, optimizer, machine.dtype, cfg.max_grad_norm, cfg.compile, forward=model.encoders)
    batch = common.to_device(dataset.collate([dataset[n] for n in range(size)]), machine.device)

    def step(count: int = 1) -> None:
        micro_batches = count * [common.MicroBatch(batch, size, 1 / count)]
        groupvit.train_step(model, updater, micro_batches, cfg, common.MetricLogger(), [count * size])

    def forward() -> None:
        with common.autocast(machine.device, machine.dtype):
            model.encoders(groupvit.normalise(batch.pixels, batch.erased), batch.texts)

    speed = timing.report_step("bare step", size, "pairs/s", step, forward, machine)
    seconds = timing.median_seconds(lambda: step(8), machine.device, 2, 1)
    timing.report("gradient caching, 8 micro-batches", 8 * size / seconds, "pairs/s")
    return speed


def bench_scoring(model: groupvit.GroupViT, machine: timing.Machine) -> None:
    height, width = model.cfg.image_size
    size = model.cfg.batch_size
    classes = model.eval().embed_mask_classes(WORDS[:20])
    pixels = torch.tensor(np.array(photo(500, 375))[None], device=machine.device)
    crops = pixels[:, :height, :width].expand(size, -1, -1, -1)

    def classify() -> None:
        model.embed_images(groupvit.normalise(crops))

    timing.report_scoring("classifying", size, "images/s", classify, machine)
    timing.report_scoring("segmenting", 1, "images/s", lambda: groupvit.segment(model, pixels, classes, 0.95), machine)


def bench_ranking(device: torch.device) -> None:
    queries, gallery = F.normalize(torch.randn(2, 20000, 256, device=device), dim=2)
    people = torch.arange(20000, device=device) % 1000
    seconds = timing.median_seconds(lambda: groupvit.retrieval_scores(queries, people, gallery, people), device, 1, 0)
    timing.report("ranking 20,000 x 20,000", seconds, "s")


def transformers_speed(size: int, machine: timing.Machine) -> float:
    """Pairs a second of transformers' GroupViT, with four texts an image, padded to 77 tokens as the authors' are."""
    transformers = importlib.import_module("transformers")
    device = machine.device
    model = transformers.GroupViTModel(transformers.GroupViTConfig()).to(device).train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-6, fused=True)
    ids = torch.randint(49406, (4 * size, 77), device=device)
    images = torch.randn(size, 3, 224, 224, device=device)
    labels = torch.arange(size, device=device)

    def step() -> None:
        with common.autocast(device, machine.dtype):
            logits = model(input_ids=ids, pixel_values=images).logits_per_image
        F.cross_entropy(logits.float(), labels).backward()
        optimizer.step()
        optimizer.zero_grad()

    return size / timing.median_seconds(step, device, 3)


def bench(args: argparse.Namespace, folder: Path) -> None:
    for config, batch, steps in (
        ("groupvit_demo", timing.batch_opts(args, 32, 256, is_published=False), 200),
        ("groupvit_finetune", timing.batch_opts(args, 16, 256), 16),
    ):
        cfg, machine = timing.prepare(groupvit.Config, config, batch)
        for width, height, pairs in ((2000, 1500, 16), (683, 512, 64), (341, 256, 4 * max(cfg.batch_size, 4))):
            data = folder / config / str(width)
            write_data(data, width, height, pairs)
            dataset = training_set(data, cfg)
            bench_loader(dataset, f"JPEG {width} x {height}")
        model = groupvit.GroupViT(cfg, dataset.tokenizer.size).to(machine.device)
        model.tokenizer = dataset.tokenizer
        model.templates = {"mask_templates": read_templates("mask_templates", cfg.mask_templates)}
        speed = bench_step(model, dataset, machine)
        bench_scoring(model, machine)
        opts = [f"data={data}", f"tokenizer={data / 'tokenizer.json'}", f"index_folder={data}", *batch]
        opts += ["train_data=0.tar", "classification=[]"]
        predict = [data / "images/0.jpg", "--classes", "a", "b"]
        output = data / "run"
        timing.bench_commands("train_groupvit.py", config, opts, output, steps, "pairs/s", speed, "8 masks", predict)
    if importlib.util.find_spec("transformers"):
        timing.report("bare step against transformers'", speed / transformers_speed(cfg.batch_size, machine), "x")
    bench_ranking(machine.device)
