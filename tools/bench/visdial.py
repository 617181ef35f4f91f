"""The benchmark of train_visdial.py. The dialogs are generated with the real ones' lengths."""

import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

import common
import train_visdial as script
from formats import words
from formats.errors import import_optional
from tools.bench import timing

RECIPES = [timing.Recipe("visdial", 128, 16)]
QUIET = ["dropout=0", "dropout_fc=0"]
STEPS_PER_LINE = 50
WORDS = 11318
ANSWERS = 34821
POPULAR = 30  # answers that are options in every round


def sentences(random: np.random.Generator, count: int, mean_length: float) -> list[str]:
    """Their words follow Zipf's law."""
    lengths = np.maximum(random.gamma(3, mean_length / 3, count).round().astype(int), 1)
    texts = np.split((random.zipf(1.4, lengths.sum()) - 1) % WORDS, lengths.cumsum()[:-1])
    return [" ".join(f"w{word}" for word in text) for text in texts]


def write_data(folder: Path, samples: int) -> list[str]:
    cfg = script.Config()
    random = np.random.default_rng(0)
    answers = sentences(random, POPULAR, 1.5) + sentences(random, ANSWERS - POPULAR, 5.8)
    (folder / words.WORD_COUNTS).write_text(json.dumps({f"w{word}": 5 for word in range(WORDS)}))
    for split, count in (("train", samples), ("val", 64)):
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
    return [f"data={folder}", f"cache_folder={folder}"]


def prepare(spec: common.Spec[script.Config], device: torch.device, dtype: torch.dtype) -> timing.Bare:
    cfg = spec.cfg
    split = script.read_split(cfg, "train")
    model = script.build_model(spec, split).to(device)
    updater = common.Updater(model, script.build_optimizer(model, cfg), dtype, compile=cfg.compile)
    dataset = script.Dialogs([split], model.vocabulary, cfg.layout, training=True)
    batches = script.turn_by_turn(timing.loaded_batches(dataset, cfg, device), device)
    tests = script.Dialogs([script.read_split(cfg, "val")], model.vocabulary, cfg.layout, training=False)
    test_batch = tests.collate([tests[index] for index in range(len(tests))])

    def step(log: common.MetricLogger) -> None:
        script.train_step(model, updater, next(batches), cfg, log)

    def score() -> int:
        states, rows = script.encode_answers(model.eval(), tests, device)
        regions, (turn,) = common.to_device(test_batch, device)
        model(regions, turn._replace(options=rows[turn.options]), states)
        return len(regions)

    return timing.Bare(step, score)


def loading_speeds(cfg: script.Config) -> Iterator[tuple[str, float]]:
    split = script.read_split(cfg, "train")
    dataset = script.Dialogs([split], words.make_vocabulary(split.word_counts(), 1), cfg.layout, training=True)
    yield "dialogs", timing.loading_speed(dataset, cfg.batch_size)


def predict_arguments(cfg: script.Config) -> list[object]:
    return [cfg.data_path / "visdial_1.0_val.json"]
