"""Helpers for the tests of train_video_clip.py."""

import json

import av
import numpy as np
import torch

import common
import demo
import train_video_clip as video
from formats import clip_weights
from formats.config import load_config
from tests.reference.fill import fill
from tests.support import ROOT

REFERENCE = ROOT / "tests/reference/video_clip"
METHODS = ["vifi", "vifi_image", "vifi_text", "vifi_prompted", "tc_clip"]
PROMPTS = ["prompt_tokens=3", "prompt_depth=2", "context_tokens=3", "merges_per_round=2"]
TINY = ["frames=2", "batch_size=8", "epochs=2", "warmup_epochs=0.5", "lr=1e-3", "precision=fp32", "device=cpu"]


def config(*opts, name="vifi_k400"):
    return load_config(video.Config, ROOT / f"configs/{name}.yml", opts)


def call(*arguments):
    video.main([str(argument) for argument in arguments])


def tiny_arguments(data, output, *opts):
    """Two epochs of the demo's model; on the `clips` fixture that is 4 steps."""
    opts = [f"data={data}", f"backbone={data / 'clip.pt'}", *TINY, *PROMPTS, "log_every=1", *opts]
    return ["--config", str(ROOT / "configs/video_clip_demo.yml"), "--output", str(output), "--opts", *opts]


def tiny_model(method, *opts, device="cpu"):
    """An untrained model, texts for five classes, and their config."""
    torch.manual_seed(0)
    cfg = config(f"method={method}", "frames=2", *PROMPTS, *opts)
    weights = clip_weights.our_weights(demo.untrained_clip(10), "tiny")
    model = video.load_model(cfg, weights, "tiny", prompt=[1, 2, 3])
    ids = [(8, 1, 2, 3, *[number] * 20 * (1 + number % 3), 9) for number in range(5)]  # two rows
    return model.to(device), video.pack_texts(ids, 5, torch.device(device)), cfg


def random_batch(size, cfg):
    common.seed_host(size)
    clips = torch.randint(256, (size, cfg.frames, 3, 32, 32), dtype=torch.uint8)
    samples = [
        video.Batch(clip, number % 5, *video.draw_colours(cfg), video.draw_mix(cfg, 32))
        for number, clip in enumerate(clips)
    ]
    return torch.utils.data.default_collate(samples)


def scheduled_rates(optimizer, cfg, steps_per_epoch):
    """Each group's rate at each step of a whole run."""
    scheduler = video.build_scheduler(optimizer, common.Order(steps_per_epoch * cfg.batch_size, cfg), cfg)
    for _ in range(cfg.epochs * steps_per_epoch):
        yield [group["lr"] for group in optimizer.param_groups]
        optimizer.step()
        scheduler.step()


def made_up(name):
    return fill(json.loads((REFERENCE / f"{name}.json").read_text()))


def numbered_frames(count, height=48, width=64):
    """Frames that tell their number by their brightness, with a moving bar so that encoders predict between them."""
    frames = np.zeros((count, height, width, 3), np.uint8)
    for number, frame in enumerate(frames):
        frame[:] = 20 + 3 * number % 216
        frame[: height // 4, number % width :] = 200, 30, 30
    return frames


def write_video(path, frames, codec="libx264", options=None, times=None, container_options=None, rotation=0):
    with av.open(str(path), "w", options=container_options or {}) as container:
        stream = container.add_stream(codec, rate=25, options=options or {})
        stream.codec_context.height, stream.codec_context.width = frames.shape[1:3]
        stream.codec_context.pix_fmt = "rgb8" if codec == "gif" else "yuv420p"
        if rotation:
            stream.set_display_rotation(rotation)
        for number, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.pts = number if times is None else times[number]
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def decode_all(path):
    """The plain way: every frame, in the decoder's order."""
    with av.open(str(path)) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
