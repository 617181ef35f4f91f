"""The benchmark of train_visdial.py. The dialogs are generated with the real ones' lengths."""

import argparse
import json
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

import common
import train_visdial as visdial
from formats import words
from formats.dialogs import Split
from formats.errors import import_optional
from tools.bench import timing

WORDS = 11318
ANSWERS = 34821
POPULAR = 30  # answers that are options in every round


def sentences(random: np.random.Generator, count: int, mean_length: float) -> list[str]:
    """Their words follow Zipf's law."""
    lengths = np.maximum(random.gamma(3, mean_length / 3, count).round().astype(int), 1)
    texts = np.split((random.zipf(1.4, lengths.sum()) - 1) % WORDS, lengths.cumsum()[:-1])
    return [" ".join(f"w{word}" for word in text) for text in texts]


def write_data(folder: Path, cfg: visdial.Config, counts: Mapping[str, int]) -> None:
    random = np.random.default_rng(0)
    answers = sentences(random, POPULAR, 1.5) + sentences(random, ANSWERS - POPULAR, 5.8)
    (folder / words.WORD_COUNTS).write_text(json.dumps({f"w{word}": 5 for word in range(WORDS)}))
    for split, count in counts.items():
        dialogs = []
        for image, caption in enumerate(sentences(random, count, 12)):
            options = [[*range(POPULAR), *random.integers(POPULAR, ANSWERS, 70).tolist()] for _ in range(10)]
            truths = random.integers(60, size=10).tolist()
            rounds = [
                {"question": 10 * image + number, "answer": offered[true], "gt_index": true, "answer_options": offered}
                for number, (offered, true) in enumerate(zip(options, truths, strict=True))
            ]
            dialogs.append({"image_id": image, "caption": caption, "dialog": rounds})
        data = {"questions": sentences(random, 10 * count, 5.2), "answers": answers, "dialogs": dialogs}
        (folder / f"visdial_1.0_{split}.json").write_text(json.dumps({"split": split, "data": data}))
        with import_optional("h5py", "this benchmark").File(folder / cfg.features.format(split=split), "w") as file:
            file["image_id"] = range(count)
            file["features"] = random.random((count, 36, cfg.feature_size), np.float32)


def bench_step(cfg: visdial.Config, split: Split, vocabulary: Sequence[str], machine: timing.Machine) -> float:
    """All ten rounds of a batch. Returns rounds a second."""
    size = cfg.batch_size
    dataset = visdial.Dialogs([split], vocabulary, cfg, training=True)
    model = visdial.VisDial(cfg, vocabulary).to(machine.device)
    updater = common.Updater(model, visdial.build_optimizer(model, cfg), machine.dtype, compile=cfg.compile)
    regions, turns = common.to_device(dataset.collate([dataset[index] for index in range(size)]), machine.device)

    def steps() -> None:
        for turn in turns:
            micro = common.MicroBatch(visdial.Batch(regions, turn), size, 1.0)
            visdial.train_step(model, updater, [micro], cfg, common.MetricLogger())

    def forward() -> None:
        # FlopCounterMode does not count the fused LSTMs of cuDNN and oneDNN.
        no_cudnn = torch.backends.cudnn.flags(enabled=False)
        no_onednn = torch.backends.mkldnn.flags(enabled=False, allow_tf32=None)
        with no_cudnn, no_onednn, common.autocast(machine.device, machine.dtype):
            for turn in turns:
                model(regions, turn)

    name = f"bare step, {cfg.encoder} + {cfg.decoder}, batch {size}"
    return timing.report_step(name, 10 * size, "rounds/s", steps, forward, machine)


def bench_scoring(cfg: visdial.Config, split: Split, vocabulary: Sequence[str], machine: timing.Machine) -> None:
    model = visdial.VisDial(cfg, vocabulary).to(machine.device)
    for dtype in dict.fromkeys([torch.float32, machine.dtype]):
        run: Any = SimpleNamespace(cfg=replace(cfg, micro_batch_size=128), device=machine.device, workers=0)
        run.test_batches = partial(common.Run.test_batches, run)
        run.scoring = partial(common.scoring, machine.device, dtype)
        seconds = timing.median_seconds(partial(visdial.score_options, run, model, split), machine.device, 1, 0)
        name = f"scoring {len(split)} dialogs, {str(dtype).removeprefix('torch.')}"
        timing.report(name, 10 * len(split) / seconds, "rounds/s")


def bench(args: argparse.Namespace, folder: Path) -> None:
    for config, batch, steps in (
        ("visdial_demo", timing.batch_opts(args, 16, 128, is_published=False), 100),
        ("visdial", timing.batch_opts(args, 128, 128), 40),
    ):
        data = folder / config
        data.mkdir()
        opts = [f"data={data}", f"cache_folder={data}", *batch]
        cfg, machine = timing.prepare(visdial.Config, config, opts)
        write_data(data, cfg, {"train": max(2064, cfg.batch_size), "val": 64})
        for reading in ("first", "second"):
            began = time.perf_counter()
            split = visdial.read_split(cfg, "train")
            timing.report(f"{reading} reading of {len(split)} dialogs", time.perf_counter() - began, "s")
        vocabulary = words.make_vocabulary(words.read_word_counts(data / words.WORD_COUNTS), cfg.min_count)
        dataset = visdial.Dialogs([split], vocabulary, cfg, training=True)
        seconds = timing.loader_seconds(dataset, [(0, list(range(128)))])
        timing.report("loader", 128 / seconds, "dialogs/s", "per worker")
        rounds = bench_step(cfg, split, vocabulary, machine)
        bench_scoring(cfg, split, vocabulary, machine)
        speed = rounds / 10 * dataset.steps_per_batch  # the log counts a dialog in each of its steps
        predict = [data / "visdial_1.0_val.json"]
        output = data / "run"
        timing.bench_commands(
            "train_visdial.py", config, opts, output, steps, "samples/s", speed, "64 dialogs", predict
        )
    small = replace(cfg, batch_size=16)
    bench_step(replace(small, encoder="rva"), split, vocabulary, machine)
    bench_step(replace(small, encoder="lf", p1=False), split, vocabulary, machine)
    bench_step(replace(small, encoder="lf", p1=False, decoder="gen"), split, vocabulary, machine)
