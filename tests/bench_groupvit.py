"""The benchmark of train_groupvit.py; run it through bench.py. The weights are random, and nothing is downloaded."""

import importlib.util
import random
import time
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from bench_timing import ROOT, command_seconds, loader_seconds, logged_speed, matmul_ceiling, median_seconds, report
from PIL import Image
from torch.utils.flop_counter import FlopCounterMode

import common
import demo
import train_groupvit as groupvit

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
    known = [*WORDS, (groupvit.CONFIGS / "clip_templates.txt").read_text().replace(".", " ")]
    spare = 49408 - demo.write_tokenizer(folder, known)
    demo.write_tokenizer(folder, [*known, *(f"spare{number}" for number in range(spare))])
    return common.ClipTokenizer((folder / "tokenizer.json").read_text(), folder)


def training_set(folder, tokenizer, cfg):
    shard = groupvit.Shard(folder / "0.tar", (".txt",), folder)
    shard.write_index()
    templates = common.read_templates("", str(groupvit.CONFIGS / "clip_templates.txt"))
    return groupvit.TrainingPairs(shard, tokenizer, templates, cfg)


def bench_step(model, dataset, size, device, dtype, ceiling):
    cfg = dataset.cfg
    optimizer = groupvit.build_optimizer(model, cfg)
    updater = common.Updater(model.encoders, optimizer, dtype, cfg.max_grad_norm, cfg.compile, model.head)
    tensors = common.to_device(dataset.collate([dataset[n % len(dataset)] for n in range(size)]), device)

    def seconds_a_pair(count):
        batch = count * [common.MicroBatch(tensors, size, 1 / count)]
        step = partial(groupvit.train_step, updater, batch, [count * size], 1e-6, common.MetricLogger())
        return median_seconds(step, device, 5 if count == 1 else 3, 2 if count == 1 else 1) / (count * size)

    seconds = seconds_a_pair(1)
    with FlopCounterMode(display=False) as counter, common.autocast(device, dtype):
        model.encoders(groupvit.normalise(*tensors[:2]), *tensors[2:])
    share = 3 * counter.get_total_flops() / size / seconds / ceiling  # backward is twice the forward
    report(f"bare step, batch {size}", 1 / seconds, "pairs/s", f"{share:.0%} of the matmul ceiling")
    report("peak memory so far", common.peak_memory_mb(), "MB")
    report(f"with replay, batch 8 x {size}", 1 / seconds_a_pair(8), "pairs/s")
    report("peak memory so far", common.peak_memory_mb(), "MB")
    return seconds


@torch.no_grad()
def bench_scoring(zero_shot, size, device, dtype):
    model, classes = zero_shot.model.eval(), zero_shot.embed_mask_classes(WORDS[:20])
    pixels = torch.tensor(np.array(photo(500, 375))[None], device=device)
    crops = pixels[:, :224, :224].expand(size, -1, -1, -1)
    for precision in dict.fromkeys([torch.float32, dtype]):
        with common.autocast(device, precision):
            seconds = median_seconds(lambda: model.embed_images(groupvit.normalise(crops)), device, 3, 1)
            report(f"classifying, {precision}", size / seconds, "images/s")
            seconds = median_seconds(lambda: groupvit.segment(zero_shot, pixels, classes, 0.95), device)
            report(f"segmenting, {precision}", 1 / seconds, "images/s", "500 x 375")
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


def bench_commands(data, output, size, opts):
    seconds = partial(command_seconds, "train_groupvit.py", "--output", output)
    places = f"data={data}", f"tokenizer={data / 'tokenizer.json'}", f"index_folder={data}"
    training = "--config", ROOT / "configs/groupvit_finetune.yml", "--opts", *places, f"batch_size={size}"
    training += f"micro_batch_size={size}", *opts
    report("command: one step, score, save", seconds(*training, "max_steps=1"), "s")
    report("command: --eval of 8 masks", seconds("--eval", "--opts", *places, *opts), "s")
    report("command: --predict, one image", seconds("--predict", data / "images/0.jpg", "--classes", "a", "b"), "s")
    seconds(*training, "max_steps=10", "log_every=2", "eval_every=100")
    report("training, loading included", logged_speed(output, after_step=4), "pairs/s")


def bench(args, folder):
    cfg = common.load_config(groupvit.Config, None, args.opts)
    device = common.init_distributed(cfg.device)
    common.tune_process(device, cfg.precision)
    common.seed_host(0)
    dtype, size = common.choose_precision(cfg.precision, device), args.batch or (256 if device.type == "cuda" else 16)
    ceiling = matmul_ceiling(device, dtype)
    print(f"GroupViT, {device}, {dtype}, matmul ceiling {ceiling / 1e9:.0f} GFLOP/s")
    for sides, pairs in (((2000, 1500), 16), ((341, 256), 64), ((683, 512), 4 * size)):
        data = folder / str(sides[0])
        tokenizer = write_data(data, sides, pairs)
        dataset = training_set(data, tokenizer, cfg)
        seconds = loader_seconds(dataset, [(epoch, list(range(16))) for epoch in range(8)])
        report(f"loader, JPEG {sides[0]} x {sides[1]}", 128 / seconds, "pairs/s")
    model = groupvit.GroupViT(cfg, tokenizer.size).to(device)
    seconds = bench_step(model, dataset, size, device, dtype, ceiling)
    if importlib.util.find_spec("transformers"):
        report("bare step against transformers'", transformers_seconds_a_pair(size, device, dtype) / seconds, "x")
    bench_scoring(groupvit.ZeroShot(model, tokenizer, cfg, groupvit.read_templates(cfg, {})), size, device, dtype)
    bench_commands(data, folder / "run", size, args.opts)
