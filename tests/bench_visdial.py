"""The benchmark of train_visdial.py; run it through bench.py. The dialogs are generated with the real ones' lengths."""

import json
import time
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import h5py
import numpy as np
import torch
from bench_timing import ROOT, command_seconds, loader_seconds, logged_speed, matmul_ceiling, median_seconds, report
from torch.utils.flop_counter import FlopCounterMode

import common
import train_visdial as visdial

WORDS, ANSWERS, POPULAR = 11318, 34821, 30  # the last are options in every round


def sentences(random, count, mean_length):
    """Words follow Zipf's law, so that many sentences begin alike."""
    lengths = np.maximum(random.gamma(3, mean_length / 3, count).round().astype(int), 1)
    words = np.split((random.zipf(1.4, lengths.sum()) - 1) % WORDS, lengths.cumsum()[:-1])
    return [" ".join(f"w{word}" for word in own) for own in words]


def write_data(folder, cfg, counts):
    random = np.random.default_rng(0)
    answers = sentences(random, POPULAR, 1.5) + sentences(random, ANSWERS - POPULAR, 5.8)
    (folder / visdial.WORD_COUNTS).write_text(json.dumps({f"w{word}": 5 for word in range(WORDS)}))
    for split, count in counts.items():
        dialogs = []
        for image, caption in enumerate(sentences(random, count, 12)):
            options = [[*range(POPULAR), *random.integers(POPULAR, ANSWERS, 70).tolist()] for _ in range(10)]
            rounds = [
                {"question": 10 * image + number, "answer": own[true], "gt_index": true, "answer_options": own}
                for number, (own, true) in enumerate(zip(options, random.integers(60, size=10).tolist(), strict=True))
            ]
            dialogs.append({"image_id": image, "caption": caption, "dialog": rounds})
        data = {"questions": sentences(random, 10 * count, 5.2), "answers": answers, "dialogs": dialogs}
        (folder / f"visdial_1.0_{split}.json").write_text(json.dumps({"split": split, "data": data}))
        with h5py.File(folder / cfg.features.format(split=split), "w") as file:
            file["image_id"], file["features"] = range(count), random.random((count, 36, cfg.feature_size), "f4")


def bench_step(cfg, split, vocabulary, size, device, dtype, ceiling):
    dataset, model = visdial.Dialogs([split], vocabulary, cfg, True), visdial.VisDial(cfg, vocabulary).to(device)
    updater = common.Updater(model, visdial.build_optimizer(model, cfg), dtype, compile=cfg.compile)
    batch = [common.MicroBatch(common.to_device(dataset.collate([dataset[n] for n in range(size)]), device), size, 1)]

    def all_rounds():
        for number in range(dataset.steps_per_batch):
            visdial.train_step(updater, batch, number, 1e-4, common.MetricLogger(), cfg)

    with FlopCounterMode(display=False) as counter:
        all_rounds()
    seconds = median_seconds(all_rounds, device, 3 if size <= 16 or device.type == "cuda" else 1, 0)
    share = f"{counter.get_total_flops() / seconds / ceiling:.0%} of the matmul ceiling"
    name = f"{cfg.encoder}{' + gen' * (cfg.decoder == 'gen')}, batch {size}"
    report(f"bare step, {name}", 10 * size / seconds, "rounds/s", share)
    return model


def bench_commands(folder, size, opts):
    seconds = partial(command_seconds, "train_visdial.py", "--output", folder / "run")
    places = f"data={folder}", f"cache_folder={folder}"
    training = "--config", ROOT / "configs/visdial.yml", "--opts", *places, f"batch_size={size}", *opts
    report("command: one step, score, save", seconds(*training, "max_steps=1"), "s")
    report("command: --eval of 64 dialogs", seconds("--eval", "--opts", *places, *opts), "s")
    report("command: --predict of the same", seconds("--predict", folder / "visdial_1.0_val.json"), "s")
    seconds(*training, "max_steps=50", "log_every=10")
    report(f"training with loading, batch {size}", logged_speed(folder / "run", after_step=10), "samples/s")


def bench(args, folder):
    cfg = common.load_config(visdial.Config, None, [f"data={folder}", f"cache_folder={folder}", *args.opts])
    device = common.init_distributed(cfg.device)
    common.tune_process(device, cfg.precision)
    common.seed_host(0)
    dtype, size = common.choose_precision(cfg.precision, device), args.batch or 128
    ceiling = matmul_ceiling(device, dtype)
    print(f"Visual Dialog, {device}, {dtype}, matmul ceiling {ceiling / 1e9:.0f} GFLOP/s")
    write_data(folder, cfg, {"train": max(2064, size), "val": 64})
    for start in ("first", "second"):
        began, split = time.perf_counter(), visdial.read_split(cfg, "train")
        report(f"{start} reading of {len(split)} dialogs", time.perf_counter() - began, "s")
    vocabulary = visdial.make_vocabulary(visdial.read_word_counts(folder / visdial.WORD_COUNTS), cfg.min_count)
    dataset = visdial.Dialogs([split], vocabulary, cfg, training=True)
    report("loader", size / loader_seconds(dataset, [(0, list(range(size)))]), "dialogs/s")
    step = partial(bench_step, split=split, vocabulary=vocabulary, device=device, dtype=dtype, ceiling=ceiling)
    for batch_size in (16, size):
        model = step(cfg, size=batch_size)
        report("peak memory so far", common.peak_memory_mb(), "MB")
    step(replace(cfg, encoder="rva"), size=16)
    for decoder in ("disc", "gen"):
        step(replace(cfg, encoder="lf", p1=False, decoder=decoder), size=size if device.type == "cuda" else 16)
    for precision in dict.fromkeys([torch.float32, dtype]):
        # Any precision but auto makes the scoring follow the run's dtype.
        run = SimpleNamespace(cfg=replace(cfg, precision="fp32"), device=device, dtype=precision, workers=0)
        run.test_batches = partial(common.Run.test_batches, run)
        seconds = median_seconds(partial(visdial.evaluate, run, model, split), device, 1, 0)
        report(f"scoring {len(split)}, {precision}", 10 * len(split) / seconds, "rounds/s")
    bench_commands(folder, size if device.type == "cuda" else 16, args.opts)
