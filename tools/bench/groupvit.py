"""The benchmark of train_groupvit.py; run it through bench.py. The weights are random, and nothing is downloaded."""

import importlib.util
import random
import time
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

import common
import demo
import train_groupvit as groupvit
from formats.files import CONFIGS
from formats.text import read_templates
from formats.tokenizer import ClipTokenizer
from tools.bench.timing import (
    batch_opts,
    bench_commands,
    loader_seconds,
    median_seconds,
    prepare,
    report,
    report_scoring,
    report_step,
)

WORDS = [f"word{letter}{other}" for letter in "abcdefghij" for other in "abcdefghij"]


def photo(width, height):
    """About as large in JPEG as a photograph."""
    cells = np.random.randint(256, size=(height // 5, width // 5, 3), dtype=np.uint8)
    return Image.fromarray(cells // 2 + 64).resize((width, height))


def write_data(folder, sides, pairs):
    """A shard with captions of about 14 tokens, as COCO's; 8 masks of VOC's size; and a tokenizer of CLIP's size."""
    (folder / "images").mkdir(parents=True)
    (folder / "masks").mkdir()
    captioned = ((photo(*sides), " ".join(random.choices(WORDS, k=random.randint(7, 17)))) for _ in range(pairs))
    demo.write_shard(folder / "0.tar", captioned, "txt")
    for number in range(8):
        photo(500, 375).save(folder / f"images/{number}.jpg")
        Image.new("L", (500, 375), 1).save(folder / f"masks/{number}.png")
    (folder / "classes.txt").write_text("\n".join(["background", *WORDS[:20]]))
    known = [*WORDS, (CONFIGS / "clip_templates.txt").read_text().replace(".", " ")]
    spare = 49408 - demo.write_tokenizer(folder, known)
    demo.write_tokenizer(folder, [*known, *(f"spare{number}" for number in range(spare))])
    return ClipTokenizer((folder / "tokenizer.json").read_text(), folder)


def training_set(folder, tokenizer, cfg):
    shard = groupvit.Shard(folder / "0.tar", (".txt",), folder)
    shard.write_index()
    templates = read_templates("", str(CONFIGS / "clip_templates.txt"))
    return groupvit.TrainingPairs(shard, tokenizer, templates, cfg)


def bench_step(model, dataset, size, device, dtype, ceiling):
    cfg = dataset.cfg
    optimizer = groupvit.build_optimizer(model, cfg)
    updater = common.Updater(model.encoders, optimizer, dtype, cfg.max_grad_norm, cfg.compile, model.head)
    tensors = common.to_device(dataset.collate([dataset[n % len(dataset)] for n in range(size)]), device)

    def seconds(count):
        batch = count * [common.MicroBatch(tensors, size, 1 / count)]
        step = partial(groupvit.train_step, updater, batch, 1e-6, cfg, common.MetricLogger(), [count * size])
        return median_seconds(step, device, 5 if count == 1 else 2, 2 if count == 1 else 1)

    def forward():
        with common.autocast(device, dtype):
            model.encoders(groupvit.normalise(*tensors[:2]), tensors[2])

    bare = report_step("bare step", size, seconds(1), "pairs/s", forward, ceiling)
    report("with replay, in 8 micro-batches", 8 * size / seconds(8), "pairs/s")
    return bare


def bench_scoring(model, device, dtype):
    (height, width), size = model.cfg.image_size, model.cfg.batch_size
    classes, pixels = (
        model.eval().embed_mask_classes(WORDS[:20]),
        torch.tensor(np.array(photo(500, 375))[None], device=device),
    )
    crops = pixels[:, :height, :width].expand(size, -1, -1, -1)
    report_scoring(
        "classifying", size, "images/s", lambda: model.embed_images(groupvit.normalise(crops)), device, dtype
    )
    report_scoring("segmenting", 1, "images/s", partial(groupvit.segment, model, pixels, classes, 0.95), device, dtype)


def bench_ranking(device):
    queries, gallery = F.normalize(torch.randn(2, 20000, 256, device=device), dim=2)
    people, began = torch.arange(20000, device=device) % 1000, time.perf_counter()
    groupvit.retrieval_scores(queries, people, gallery, people)
    report("ranking 20,000 x 20,000", time.perf_counter() - began, "s")


def transformers_seconds_a_pair(size, device, dtype):
    """transformers' GroupViT, with four texts an image that are padded to 77 tokens, as the authors' are."""
    import transformers

    model = transformers.GroupViTModel(transformers.GroupViTConfig()).to(device).train()
    optimizer, labels = torch.optim.AdamW(model.parameters(), 1e-6, fused=True), torch.arange(size, device=device)
    ids, images = torch.randint(49406, (4 * size, 77), device=device), torch.randn(size, 3, 224, 224, device=device)

    def step():
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            logits = model(input_ids=ids, pixel_values=images).logits_per_image
        F.cross_entropy(logits.float(), labels).backward()
        optimizer.step()
        optimizer.zero_grad()

    return median_seconds(step, device, 3) / size


def bench(args, folder):
    sizes = (
        ("groupvit_demo", batch_opts(args, 32, 256, False), 200),
        ("groupvit_finetune", batch_opts(args, 16, 256), 16),
    )
    for config, batch, steps in sizes:
        cfg, device, dtype, ceiling = prepare(groupvit.Config, config, batch)
        for sides, pairs in (((2000, 1500), 16), ((683, 512), 64), ((341, 256), 4 * cfg.batch_size)):
            data = folder / config / str(sides[0])
            tokenizer = write_data(data, sides, pairs)
            dataset = training_set(data, tokenizer, cfg)
            seconds = loader_seconds(dataset, [(epoch, list(range(16))) for epoch in range(8)])
            report(f"loader, JPEG {sides[0]} x {sides[1]}", 128 / seconds, "pairs/s", "per worker")
        model = groupvit.GroupViT(cfg, tokenizer.size).to(device)
        model.tokenizer, model.templates = tokenizer, groupvit.read_templates(cfg, {})
        bare = bench_step(model, dataset, cfg.batch_size, device, dtype, ceiling)
        bench_scoring(model, device, dtype)
        opts = [f"data={data}", f"tokenizer={data / 'tokenizer.json'}", f"index_folder={data}", *batch]
        opts += ["train_data=0.tar", "classification=[]"]
        image = [data / "images/0.jpg", "--classes", "a", "b"]
        bench_commands("train_groupvit.py", config, opts, data / "run", steps, "pairs/s", bare, "8 masks", image)
    if importlib.util.find_spec("transformers"):
        report(
            "bare step against transformers'", transformers_seconds_a_pair(cfg.batch_size, device, dtype) * bare, "x"
        )
    bench_ranking(device)
