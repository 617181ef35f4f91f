"""The benchmark of train_video_clip.py."""

import os
from collections.abc import Iterator
from pathlib import Path

import av
import numpy as np
import torch
from PIL import Image

import common
import demo
import train_video_clip as script
from formats.action_lists import VideoSet
from formats.clip_weights import Sizes
from tools.bench import timing

RECIPES = [timing.Recipe("vifi_k400", 16, 1), timing.Recipe("tc_clip_k400", 16, 1)]
QUIET = ["frames=4"]  # it has no noise, but fewer frames spare the CPU
STEPS_PER_LINE = 10
WORDS = [letter + other for letter in "abcdefghijklmnopqrst" for other in "abcdefghijklmnopqrst"]
# 400 names as long as Kinetics': one to three tokens, of which the first is often shared.
CLASSES = [" ".join([WORDS[number // 3], *[word] * (number % 3)]) for number, word in enumerate(WORDS)]


def write_pan(path: Path, codec: str, width: int, height: int, count: int) -> Path:
    """A slow pan over a textured scene, with the encoder's defaults."""
    cells = np.random.default_rng(0).integers(0, 256, (height // 8, width // 4, 3), dtype=np.uint8)
    scene = np.asarray(Image.fromarray(cells).resize((2 * width, height)))
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate=30, width=width, height=height)
        assert isinstance(stream, av.VideoStream)
        for left in np.linspace(0, width, count).astype(int):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(scene[:, left : left + width].copy(), "rgb24")))
        container.mux(stream.encode())
    return path


def write_data(folder: Path, samples: int) -> list[str]:
    """Ten-second videos of 340 x 256, as Kinetics is usually kept, and a ViT-B/16."""
    video = write_pan(folder / "video.mp4", "libx264", 340, 256, 300)
    for split, count in (("train", samples), ("val", 2)):
        for number in range(count):
            os.link(video, folder / f"{split}_{number}.mp4")
        lines = [f"{split}_{number}.mp4 {number % len(CLASSES)}\n" for number in range(count)]
        (folder / f"{split}.txt").write_text("".join(lines))
    (folder / "labels.txt").write_text("\n".join(CLASSES))
    vocabulary = demo.write_tokenizer(folder, ["photo of", *CLASSES])
    sizes = Sizes(768, 12, 16, 14, 512, 12, 77, vocabulary, 512)
    torch.save(script.VideoClip(sizes, script.Config()).state_dict(), folder / "clip.pt")
    return [f"data={folder}", f"backbone={folder / 'clip.pt'}", "test_clips=1", "test_crops=1"]


def copies(path: Path, cfg: script.Config) -> script.TrainingClips:
    videos = VideoSet(CLASSES, cfg.batch_size * [path], list(range(cfg.batch_size)), [])
    return script.TrainingClips(videos, cfg, 224, mirror=True)


def prepare(spec: common.Spec[script.Config], device: torch.device, dtype: torch.dtype) -> timing.Bare:
    cfg = spec.cfg
    model = script.build_model(spec).to(device)
    updater = common.Updater(model, script.build_optimizer(model, cfg), dtype, compile=cfg.compile)
    texts = model.class_texts(CLASSES)
    batches = timing.loaded_batches(copies(cfg.data_path / "video.mp4", cfg), cfg, device)
    with torch.no_grad():
        encoded_once = model.encode_texts(texts)

    def step(log: common.MetricLogger) -> None:
        with common.autocast(device, dtype):
            encoded = model.encode_texts(texts)
        micro_batches = [micro._replace(tensors=(micro.tensors, slice(None))) for micro in next(batches)]
        script.train_step(model, updater, micro_batches, cfg, log, texts, encoded)

    def score() -> int:
        views = common.to_device(next(batches)[0].tensors.clips, device)[:, None]
        script.classify(model, texts, encoded_once, views)
        return len(views)

    return timing.Bare(step, score)


def loading_speeds(cfg: script.Config) -> Iterator[tuple[str, float]]:
    files = {
        "MPEG-4 of 320 x 240, 6 s": write_pan(cfg.data_path / "small.avi", "mpeg4", 320, 240, 180),
        "H.264 of 340 x 256, 10 s": cfg.data_path / "video.mp4",
        "H.264 of 1280 x 720, 10 s": write_pan(cfg.data_path / "large.mp4", "libx264", 1280, 720, 300),
    }
    for name, path in files.items():
        yield name, timing.loading_speed(copies(path, cfg), 1)


def predict_arguments(cfg: script.Config) -> list[object]:
    return [cfg.data_path / "video.mp4"]
