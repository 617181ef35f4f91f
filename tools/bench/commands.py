"""The tools and --predict, timed as commands on a small input and on one ten times as large.

The models are the demos', untrained, so the times are mostly those of our own code around them.
"""

import json
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
import torchvision
from PIL import Image

import demo
from formats.videos import video_writer

COLUMNS = ("Command", "Input", "Small, s", "Ten times that, s")


def seconds(*arguments: object) -> float:
    began = time.perf_counter()
    subprocess.run([sys.executable, "-m", *map(str, arguments)], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - began


def untrained(task: str, output: Path, *opts: str) -> Path:
    seconds(f"train_{task}", "--config", f"{task}_demo", "--output", output, "--opts", "max_steps=0", *opts)
    return output / "last.pt"


def write_inputs(folder: Path, count: int) -> None:
    """So many photos of 640 x 480 with a dialog each, and a video of so many seconds."""
    random = np.random.default_rng(0)
    (folder / "photos").mkdir(parents=True)
    lines = []
    with video_writer(folder / "video.mp4") as write:
        for number in range(count):
            photo = Image.fromarray(random.integers(256, size=(12, 16, 3), dtype=np.uint8)).resize((640, 480))
            photo.save(folder / f"photos/{number}.jpg")
            dialog = [
                {"question": f"what is {word}", "answer": str(word % 50)} for word in random.integers(99, size=10)
            ]
            lines.append(json.dumps({"image": f"photos/{number}.jpg", "dialog": dialog}))
            for frame in range(10):
                write(number + frame / 10, photo.crop((frame, 0, frame + 320, 240)))
    (folder / "train.jsonl").write_text("\n".join(lines))


def time_each(folder: Path, count: int, weights: dict[str, Path]) -> Iterator[tuple[str, str, float]]:
    """Each command's name, its small input, and its seconds on `count` of those."""
    write_inputs(folder, 30 * count)
    photos = folder / "photos"
    output = "--output", folder / "output"
    for task in ("star", "video_clip"):
        video = "--weights", weights[task], "--predict", folder / "video.mp4"
        yield f"train_{task} --predict", "300 frames", seconds(f"train_{task}", *output, *video)
    yield (
        "train_star --predict",
        "30 photos",
        seconds("train_star", *output, "--weights", weights["star"], "--predict", photos),
    )
    search = "tools.search", *output, "--weights", weights["groupvit"], "--gallery", photos, "--query", "a tree"
    yield "tools.search", "30 photos", seconds(*search)
    yield "tools.search, again", "30 photos", seconds(*search)
    yield "tools.features", "30 photos", seconds("tools.features", "--data", folder, "--backbone", weights["resnet"])
    own = "--config", "visdial_own", "--output", folder / "own", "--opts", f"data={folder}", f"cache_folder={folder}"
    yield "train_visdial, to its first step", "30 dialogs", seconds("train_visdial", *own, "max_steps=1")
    ask = "--weights", folder / "own/last.pt", photos / "0.jpg", *["what is 7"] * 5 * count
    yield "tools.ask", "5 questions", seconds("tools.ask", *output, *ask)
    classes = "--classes", *(f"thing {number}" for number in range(20 * count))
    yield "tools.export", "20 classes", seconds("tools.export", *output, "--weights", weights["video_clip"], *classes)
    runs = [shutil.copytree(weights["star"].parent, folder / f"run_{number}") for number in range(3 * count)]
    for seed, run in enumerate(runs):
        config = run / "config.yml"
        config.write_text(config.read_text().replace("seed: 0", f"seed: {seed}"))
    yield "tools.report", "3 runs", seconds("tools.report", *output, *runs)


def bench(folder: Path) -> Iterator[list[str]]:
    demo.write_faces(folder / "faces", train=16, test=4)
    demo.write_clips(folder / "clips", train=2, test=1)
    demo.write_scenes(folder / "scenes", train=8, test=7)
    torch.save(torchvision.models.resnet18().state_dict(), folder / "resnet.pt")
    clips = f"data={folder / 'clips'}", f"backbone={folder / 'clips/clip.pt'}"
    scenes = f"data={folder / 'scenes'}", f"tokenizer={folder / 'scenes/tokenizer.json'}", f"index_folder={folder}"
    weights = {
        "resnet": folder / "resnet.pt",
        "star": untrained("star", folder / "star", f"data={folder / 'faces'}", "crop=picture"),
        "video_clip": untrained("video_clip", folder / "video_clip", *clips),
        "groupvit": untrained("groupvit", folder / "groupvit", *scenes),
    }
    small, large = (time_each(folder / str(count), count, weights) for count in (1, 10))
    for (name, size, first), (_, _, second) in zip(small, large, strict=True):
        yield [f"`{name}`", size, f"{first:.1f}", f"{second:.1f}"]
