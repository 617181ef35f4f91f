"""The benchmark of train_video_clip.py; run it through bench.py. The weights are random, and nothing is downloaded."""

import importlib.util
import shutil
from dataclasses import replace
from functools import partial

import av
import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch.utils.data import default_collate

import common
import demo
import train_video_clip as video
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


def write_pan(path, codec, width, height, count):
    """A slow pan over a textured scene, with the encoder's defaults."""
    cells = np.random.default_rng(0).integers(0, 256, (height // 8, width // 4, 3), dtype=np.uint8)
    scene = np.asarray(Image.fromarray(cells).resize((2 * width, height)))
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate=30, width=width, height=height)
        for left in np.linspace(0, width, count).astype(int):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(scene[:, left : left + width].copy(), "rgb24")))
        container.mux(stream.encode())
    return path


def random_clip(vocabulary, patch=16):
    """ViT-B, under our names."""
    model = video.VideoClip(video.Sizes(768, 12, patch, 224 // patch, 512, 12, 77, vocabulary, 512), video.Config())
    scales = {name: 1 if "norm" in name and "weight" in name else 0 for name in model.state_dict()}
    return {name: 0.02 * torch.randn_like(tensor) + scales[name] for name, tensor in model.state_dict().items()}


def class_ids(count):
    """As long as Kinetics' texts: five shared tokens, a name of one to four, a full stop and the end."""
    names = [[10 + number // 2, *[10 + number] * (number % 2 + number % 3)] for number in range(count)]
    return [(0, 1, 2, 3, 1, *name, 4, 999) for name in names]


def bench_model(state, cfg, classes, device, dtype, ceiling):
    model = video.load_model(cfg, state, "random weights", prompt=[1, 2, 3, 1]).to(device)
    size, side, texts = cfg.batch_size, model.input_size, video.pack_texts(class_ids(classes), classes, device)
    updater = common.Updater(model, video.build_optimizer(model, cfg), dtype, compile=cfg.compile)
    clip = torch.randint(256, (cfg.frames, 3, side, side)).byte()
    tensors = common.to_device(
        default_collate(size * [(clip, 0, *video.draw_colours(cfg), video.draw_mix(cfg, side))]), device
    )

    def step():
        with common.autocast(device, dtype):
            encoded = model.encode_texts(texts)
        video.train_step(
            updater, [common.MicroBatch(tensors, size, 1)], [1e-6], cfg, common.MetricLogger(), texts, encoded
        )

    def forward():
        with common.autocast(device, dtype):
            model(video.normalise(tensors[0]), texts, model.encode_texts(texts))

    print(f" {cfg.method}, {classes} classes, {size} clips of {cfg.frames} frames, patches of {model.sizes.patch}")
    bare = report_step("bare step", size, median_seconds(step, device, 3), "clips/s", forward, ceiling)
    with torch.no_grad():
        score = partial(video.classify, model, tensors[0][:, None], texts, model.encode_texts(texts), size)
    report_scoring("scoring", size, "views/s", score, device, dtype)
    return bare


def transformers_step_seconds(cfg, classes, size, device, dtype):
    """ViFi-CLIP as it is usually written: transformers' ViT-B/32, with the texts padded to 77 tokens."""
    import transformers

    model = transformers.CLIPModel(transformers.CLIPConfig(vision_config={"patch_size": 32})).to(device)
    model.text_model.embeddings.token_embedding.requires_grad_(False)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-6, fused=True)
    ids = torch.tensor([[*text, *[0] * (77 - len(text))] for text in class_ids(classes)], device=device)
    frames = torch.randn(size * cfg.frames, 3, 224, 224, device=device)

    def step():
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            logits = model(input_ids=ids, pixel_values=frames).logits_per_image.unflatten(0, (size, -1)).mean(1)
        F.cross_entropy(logits.float(), ids[:size, 0]).backward()
        optimizer.step()
        optimizer.zero_grad()

    return median_seconds(step, device, 3)


def bench(args, folder):
    files = {
        "MPEG-4 320 x 240, 6 s": write_pan(folder / "ucf.avi", "mpeg4", 320, 240, 180),
        "H.264 340 x 256, 10 s": write_pan(folder / "kinetics.mp4", "libx264", 340, 256, 300),
        "H.264 1280 x 720, 10 s": write_pan(folder / "large.mp4", "libx264", 1280, 720, 300),
    }
    demo.write_clips(data := folder / "data", train=8, test=1)
    words = ClipTokenizer((data / "tokenizer.json").read_text(), data).size
    sizes = (
        ("video_clip_demo", batch_opts(args, 16, 32, False), 100, video.our_state(demo.untrained_clip(1000), "demo")),
        ("vifi_k400", ["frames=8", "test_clips=1", "test_crops=1", *batch_opts(args, 2, 4)], 8, random_clip(1000)),
    )
    for config, batch, steps, state in sizes:
        cfg, *setting = prepare(video.Config, config, batch)
        side = video.read_sizes(state, config).patch * video.read_sizes(state, config).grid
        for name, path in files.items():
            dataset = video.TrainingClips(video.VideoSet(["a"], [path], [0], []), cfg, side, mirror=True)
            seconds = loader_seconds(dataset, [(epoch, [0]) for epoch in range(8)])
            report(f"loader, {name}", 8 / seconds, "clips/s", "per worker")
        bare = bench_model(state, cfg, 6, *setting)
        torch.save(state | {"text.tokens": state["text.tokens"][:words]}, data / "clip.pt")
        opts = [f"data={data}", f"backbone={data / 'clip.pt'}", *batch]
        clip = [folder / "kinetics.mp4", "--classes", "a", "b"]
        bench_commands("train_video_clip.py", config, opts, folder / config, steps, "clips/s", bare, "6 videos", clip)
        for path in data.rglob("*.mp4"):  # for the published size
            shutil.copy(folder / "kinetics.mp4", path)
    for method, classes, frames in (("vifi", 400, 8), ("tc_clip", 400, 8), ("vifi", 51, 32)):
        bench_model(state, replace(cfg, method=method, frames=frames), classes, *setting)
    bare = bench_model(random_clip(1000, patch=32), replace(cfg, batch_size=4), 101, *setting)
    if importlib.util.find_spec("transformers"):
        report("bare step against transformers'", transformers_step_seconds(cfg, 101, 4, *setting[:2]) / 4 * bare, "x")
