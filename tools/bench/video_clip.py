"""The benchmark of train_video_clip.py. The weights are random, and nothing is downloaded."""

import argparse
import importlib.util
import shutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import av
import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from torch.utils.data import default_collate

import common
import demo
import train_video_clip as video
from formats.action_lists import VideoSet
from formats.clip_weights import Sizes, our_state, read_sizes
from formats.tokenizer import ClipTokenizer
from tools.bench import timing

VOCABULARY = 1000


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


def random_clip(patch: int = 16) -> dict[str, Tensor]:
    """ViT-B, under our names."""
    sizes = Sizes(768, 12, patch, 224 // patch, 512, 12, 77, VOCABULARY, 512)
    return video.VideoClip(sizes, video.Config()).state_dict()


def class_ids(count: int) -> list[tuple[int, ...]]:
    """As long as Kinetics' texts: five shared tokens, a name of one to four, a full stop and the end."""
    names = [[10 + number // 2, *[10 + number] * (number % 2 + number % 3)] for number in range(count)]
    return [(0, 1, 2, 3, 1, *name, 4, VOCABULARY - 1) for name in names]


def bench_loader(cfg: video.Config, files: Mapping[str, Path], side: int) -> None:
    for name, path in files.items():
        dataset = video.TrainingClips(VideoSet(["a"], [path], [0], []), cfg, side, mirror=True)
        seconds = timing.loader_seconds(dataset, [(epoch, [0]) for epoch in range(8)])
        timing.report(f"loader, {name}", 8 / seconds, "clips/s", "per worker")


def bench_model(state: dict[str, Tensor], cfg: video.Config, classes: int, machine: timing.Machine) -> float:
    size = cfg.batch_size
    model = video.load_model(cfg, state, "random weights", prompt=[1, 2, 3, 1]).to(machine.device)
    texts = video.pack_texts(class_ids(classes), classes, machine.device)
    updater = common.Updater(model, video.build_optimizer(model, cfg), machine.dtype, compile=cfg.compile)
    side = model.input_size
    clip = torch.randint(256, (cfg.frames, 3, side, side), dtype=torch.uint8)
    sample = video.Batch(clip, torch.tensor(0), *video.draw_colours(cfg), video.draw_mix(cfg, side))
    batch = common.to_device(default_collate(size * [sample]), machine.device)
    micro_batches = [common.MicroBatch((batch, slice(None)), size, 1.0)]

    def step() -> None:
        with common.autocast(machine.device, machine.dtype):
            encoded = model.encode_texts(texts)
        video.train_step(model, updater, micro_batches, cfg, common.MetricLogger(), texts, encoded)

    def forward() -> None:
        with common.autocast(machine.device, machine.dtype):
            model(video.normalise(batch.clips), texts, model.encode_texts(texts))

    print(f" {cfg.method}, {classes} classes, {size} clips of {cfg.frames} frames, patches of {model.sizes.patch}")
    speed = timing.report_step("bare step", size, "clips/s", step, forward, machine)
    with torch.no_grad():
        encoded = model.encode_texts(texts)
    views = batch.clips[:, None]
    timing.report_scoring(
        "scoring", size, "views/s", lambda: video.classify(model, views, texts, encoded, size), machine
    )
    return speed


def transformers_speed(cfg: video.Config, classes: int, machine: timing.Machine) -> float:
    """Clips a second of ViFi-CLIP as it is usually written: transformers' ViT-B/32, with texts padded to 77 tokens."""
    transformers = importlib.import_module("transformers")
    size = cfg.batch_size
    model = transformers.CLIPModel(transformers.CLIPConfig(vision_config={"patch_size": 32})).to(machine.device)
    model.text_model.embeddings.token_embedding.requires_grad_(False)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-6, fused=True)
    ids = torch.tensor([[*text, *[0] * (77 - len(text))] for text in class_ids(classes)], device=machine.device)
    frames = torch.randn(size * cfg.frames, 3, 224, 224, device=machine.device)

    def step() -> None:
        with common.autocast(machine.device, machine.dtype):
            logits = model(input_ids=ids, pixel_values=frames).logits_per_image.unflatten(0, (size, -1)).mean(1)
        F.cross_entropy(logits.float(), ids[:size, 0]).backward()
        optimizer.step()
        optimizer.zero_grad()

    return size / timing.median_seconds(step, machine.device, 3)


def bench(args: argparse.Namespace, folder: Path) -> None:
    kinetics = write_pan(folder / "kinetics.mp4", "libx264", 340, 256, 300)
    files = {
        "MPEG-4 320 x 240, 6 s": write_pan(folder / "ucf.avi", "mpeg4", 320, 240, 180),
        "H.264 340 x 256, 10 s": kinetics,
        "H.264 1280 x 720, 10 s": write_pan(folder / "large.mp4", "libx264", 1280, 720, 300),
    }
    data = folder / "data"
    demo.write_clips(data, train=8, test=1)
    words = ClipTokenizer((data / "tokenizer.json").read_text(), data).size
    tiny = our_state(demo.untrained_clip(VOCABULARY), "demo")
    one_view = ["frames=8", "test_clips=1", "test_crops=1"]
    for config, batch, steps, state in (
        ("video_clip_demo", timing.batch_opts(args, 16, 32, is_published=False), 100, tiny),
        ("vifi_k400", [*one_view, *timing.batch_opts(args, 2, 4)], 8, random_clip()),
    ):
        opts = [f"data={data}", f"backbone={data / 'clip.pt'}", *batch]
        cfg, machine = timing.prepare(video.Config, config, opts)
        sizes = read_sizes(state, config)
        bench_loader(cfg, files, sizes.patch * sizes.grid)
        speed = bench_model(state, cfg, 6, machine)
        torch.save(state | {"text.tokens": state["text.tokens"][:words]}, data / "clip.pt")
        predict = [kinetics, "--classes", "a", "b"]
        output = folder / config
        timing.bench_commands("train_video_clip.py", config, opts, output, steps, "clips/s", speed, "6 videos", predict)
        for path in data.rglob("*.mp4"):  # for the published size
            shutil.copy(kinetics, path)
    bench_model(state, cfg, 400, machine)
    bench_model(state, replace(cfg, method="tc_clip"), 400, machine)
    bench_model(state, replace(cfg, frames=32), 51, machine)
    cfg = replace(cfg, batch_size=4)
    speed = bench_model(random_clip(patch=32), cfg, 101, machine)
    if importlib.util.find_spec("transformers"):
        timing.report("bare step against transformers'", speed / transformers_speed(cfg, 101, machine), "x")
