"""The benchmark of train_video_clip.py; run it through bench.py. The weights are random, and nothing is downloaded."""

import importlib.util
import shutil
from functools import partial

import av
import numpy as np
import torch
import torch.nn.functional as F
from bench_timing import ROOT, command_seconds, loader_seconds, logged_speed, matmul_ceiling, median_seconds, report
from PIL import Image
from torch.utils.flop_counter import FlopCounterMode

import common
import demo
import train_video_clip as video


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


def random_clip(vocabulary):
    """ViT-B/16, under our names."""
    model = video.VideoClip(video.Sizes(768, 12, 16, 14, 512, 12, 77, vocabulary, 512), video.Config())
    scales = {name: 1 if "norm" in name and "weight" in name else 0 for name in model.state_dict()}
    return {name: 0.02 * torch.randn_like(tensor) + scales[name] for name, tensor in model.state_dict().items()}


def class_ids(count):
    """As long as Kinetics' texts: five shared tokens, a name of one to four, a full stop and the end."""
    names = [[10 + number // 2, *[10 + number] * (number % 2 + number % 3)] for number in range(count)]
    return [(0, 1, 2, 3, 1, *name, 4, 999) for name in names]


def bench_model(state, cfg, classes, size, device, dtype, ceiling):
    model = video.load_model(cfg, state, "random weights", prompt=[1, 2, 3, 1]).to(device)
    optimizer, texts = video.build_optimizer(model, cfg), video.pack_texts(class_ids(classes), classes, device)
    updater, clip = common.Updater(model, optimizer, dtype, compile=cfg.compile), (cfg.frames, 3, 224, 224)
    draws = [(torch.randint(256, clip).byte(), 0, *video.draw_colours(cfg), video.draw_mix(cfg, 224))] * size
    tensors = common.to_device(torch.utils.data.default_collate(draws), device)

    def step():
        with common.autocast(device, dtype):
            encoded = model.encode_texts(texts)
        rates, log = [1e-6 for _ in optimizer.param_groups], common.MetricLogger()
        video.train_step(updater, [common.MicroBatch(tensors, size, 1)], texts, encoded, rates, cfg, log)

    print(f" {cfg.method}, {classes} classes, {size} clips of {cfg.frames} frames")
    seconds = median_seconds(step, device, 3)
    with FlopCounterMode(display=False) as counter, common.autocast(device, dtype):
        model(video.normalise(tensors[0]), texts, model.encode_texts(texts))
    share = 3 * counter.get_total_flops() / seconds / ceiling  # backward is twice the forward
    report("bare step", size / seconds, "clips/s", f"{share:.0%} of the matmul ceiling")
    for precision in dict.fromkeys([torch.float32, dtype]):
        with torch.no_grad(), common.autocast(device, precision):
            score = partial(video.classify, model, tensors[0][:, None], texts, model.encode_texts(texts), size)
            report(f"scoring, {precision}", size / median_seconds(score, device, 3, 1), "views/s")
    return seconds


def transformers_step_seconds(cfg, classes, size, device, dtype):
    """ViFi-CLIP as it is usually written: transformers' CLIP, with the texts padded to 77 tokens."""
    import transformers

    model = transformers.CLIPModel(transformers.CLIPConfig(vision_config={"patch_size": 16})).to(device)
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


def bench_commands(opts, clip, output):
    seconds = partial(command_seconds, "train_video_clip.py", "--config", ROOT / "configs/vifi_k400.yml")
    opts = "--output", output, "--opts", *opts, "test_clips=1", "test_crops=1"
    report("command: --eval of 6 videos", seconds("--eval", *opts), "s")
    report("command: --predict, one view", seconds("--predict", clip, "--classes", "a", "b", *opts), "s")
    report("command: one step, score, save", seconds(*opts, "max_steps=1"), "s")
    seconds(*opts, "max_steps=8", "log_every=2")
    report("training, loading included", logged_speed(output, after_step=4), "clips/s")


def bench(args, folder):
    cfg, data = common.load_config(video.Config, None, ["frames=8", *args.opts]), folder / "data"
    device = common.init_distributed(cfg.device)
    common.tune_process(device, cfg.precision)
    dtype, size = common.choose_precision(cfg.precision, device), args.batch or (4 if device.type == "cuda" else 2)
    ceiling = matmul_ceiling(device, dtype)
    print(f"ViT-B/16, {device}, {dtype}, matmul ceiling {ceiling / 1e9:.0f} GFLOP/s")
    files = {
        "MPEG-4 320 x 240, 6 s": write_pan(folder / "ucf.avi", "mpeg4", 320, 240, 180),
        "H.264 340 x 256, 10 s": write_pan(folder / "kinetics.mp4", "libx264", 340, 256, 300),
        "H.264 1280 x 720, 10 s": write_pan(folder / "large.mp4", "libx264", 1280, 720, 300),
    }
    for name, path in files.items():
        dataset = video.TrainingClips(video.VideoSet(["a"], [path], [0], []), cfg, 224, mirror=True)
        report(f"loader, {name}", 8 / loader_seconds(dataset, [(epoch, [0]) for epoch in range(8)]), "clips/s")
    state = random_clip(1000)
    for method, classes, frames in (("vifi", 400, 8), ("tc_clip", 400, 8), ("vifi", 51, 32), ("vifi", 101, 8)):
        shape = common.load_config(video.Config, None, [f"method={method}", f"frames={frames}", *args.opts])
        seconds = bench_model(state, shape, classes, size, device, dtype, ceiling)
    report("peak memory so far", common.peak_memory_mb(), "MB")
    if importlib.util.find_spec("transformers"):
        report(
            "that step against transformers'", transformers_step_seconds(shape, 101, size, device, dtype) / seconds, "x"
        )
    demo.write_clips(data, train=2, test=1)
    for path in data.rglob("*.mp4"):
        shutil.copy(folder / "kinetics.mp4", path)
    tokenizer = common.ClipTokenizer((data / "tokenizer.json").read_text(), data)
    torch.save(state | {"text.tokens": state["text.tokens"][: tokenizer.size]}, data / "clip.pt")
    opts = [f"data={data}", f"backbone={data / 'clip.pt'}", "frames=8", f"batch_size={size}", *args.opts]
    print(f" vifi, 6 classes, {size} clips of 8 frames")
    bench_commands(opts, folder / "kinetics.mp4", folder / "run")
