"""The benchmark of train_visdial.py; run it through bench.py. The dialogs are generated with the real ones' lengths."""

import json
import time
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import h5py
import numpy as np
import torch

import common
import train_visdial as visdial
from tools.bench.timing import (
    batch_opts,
    bench_commands,
    loader_seconds,
    median_seconds,
    prepare,
    report,
    report_step,
)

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


def bench_step(cfg, split, vocabulary, device, dtype, ceiling):
    """The model, and its rounds a second."""
    dataset, model = visdial.Dialogs([split], vocabulary, cfg, True), visdial.VisDial(cfg, vocabulary).to(device)
    updater, size = (
        common.Updater(model, visdial.build_optimizer(model, cfg), dtype, compile=cfg.compile),
        cfg.batch_size,
    )
    regions, *turns = tensors = common.to_device(dataset.collate([dataset[n] for n in range(size)]), device)

    def all_rounds():
        for number in range(len(turns)):
            visdial.train_step(updater, [common.MicroBatch(tensors, size, 1)], 1e-4, cfg, common.MetricLogger(), number)

    def forward():
        with common.autocast(device, dtype):
            for turn in turns:
                model(regions, turn)

    seconds = median_seconds(all_rounds, device, 3 if size <= 16 or device.type == "cuda" else 1, 1)
    name = f"bare step, {cfg.encoder}{' + gen' * (cfg.decoder == 'gen')}, batch {size}"
    return model, report_step(name, 10 * size, seconds, "rounds/s", forward, ceiling)


def bench_scoring(model, split, device, dtype):
    for precision in dict.fromkeys([torch.float32, dtype]):
        run = SimpleNamespace(cfg=replace(model.cfg, micro_batch_size=128), device=device, workers=0)
        run.test_batches, run.scoring = (
            partial(common.Run.test_batches, run),
            partial(common.scoring, device, precision),
        )
        seconds = median_seconds(partial(visdial.score_options, run, model, split), device, 1, 0)
        report(f"scoring {len(split)} dialogs, {str(precision)[6:]}", 10 * len(split) / seconds, "rounds/s")


def bench(args, folder):
    for config, batch, steps in (
        ("visdial_demo", batch_opts(args, 16, 128, False), 100),
        ("visdial", batch_opts(args, 128, 128), 40),
    ):
        (data := folder / config).mkdir()
        opts = [f"data={data}", f"cache_folder={data}", *batch]
        cfg, *setting = prepare(visdial.Config, config, opts)
        write_data(data, cfg, {"train": max(2064, cfg.batch_size), "val": 64})
        for start in ("first", "second"):
            began, split = time.perf_counter(), visdial.read_split(cfg, "train")
            report(f"{start} reading of {len(split)} dialogs", time.perf_counter() - began, "s")
        vocabulary = visdial.make_vocabulary(visdial.read_word_counts(data / visdial.WORD_COUNTS), cfg.min_count)
        dataset = visdial.Dialogs([split], vocabulary, cfg, training=True)
        report("loader", 128 / loader_seconds(dataset, [(0, list(range(128)))]), "dialogs/s", "per worker")
        model, rounds = bench_step(cfg, split, vocabulary, *setting)
        bench_scoring(model, split, *setting[:2])
        bare, val = rounds / 10 * dataset.steps_per_batch, [data / "visdial_1.0_val.json"]  # as the log counts samples
        bench_commands("train_visdial.py", config, opts, data / "run", steps, "samples/s", bare, "64 dialogs", val)
    for changes in (
        {"encoder": "rva"},
        {"encoder": "lf", "p1": False},
        {"encoder": "lf", "p1": False, "decoder": "gen"},
    ):
        bench_step(replace(cfg, batch_size=16, **changes), split, vocabulary, *setting)
