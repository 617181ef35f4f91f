"""Pictures of classified videos."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from formats.errors import UserError
from formats.videos import read_frames, spaced_frames

TILE = 144  # pixels: the side of a frame
PANEL = 340  # the width of the classes' bars
TITLE = 20  # the height of the file's name


def draw_strip(path: Path, classes: Sequence[str], probabilities: np.ndarray, label: int | None = None) -> Image.Image:
    """Six frames of a video beside its five likeliest classes. The true one, if known, is green."""
    strip = Image.new("RGB", (6 * TILE + PANEL, TITLE + TILE))
    with contextlib.suppress(UserError):  # damage to frames that were not scored must not end a run
        frames = read_frames(path, lambda count: spaced_frames(count, 6, 0.5), 2 * TILE)
        for number, frame in enumerate(frames):
            picture = ImageOps.pad(Image.fromarray(frame.permute(1, 2, 0).numpy()), (TILE - 2, TILE - 2))
            strip.paste(picture, (number * TILE, TITLE))
    draw = ImageDraw.Draw(strip)
    title = path.name if label is None else f"{path.name}  ({classes[label]})"
    draw.text((3, 2), title, fill="white", font_size=13)
    left = 6 * TILE + 4
    for row, index in enumerate(np.argsort(-probabilities, kind="stable")[:5]):
        top = TITLE + 2 + 28 * row
        share = probabilities[index]
        name = " ".join(classes[index].split())  # on one line
        draw.rectangle((left, top, left + share * (PANEL - 8), top + 23), "green" if index == label else "steelblue")
        draw.text((left + 4, top + 3), f"{share:.0%}  {name}", fill="white", font_size=14)
    return strip


def draw_evaluation(
    paths: Sequence[Path], classes: Sequence[str], probabilities: np.ndarray, labels: np.ndarray
) -> Image.Image:
    """Six videos, from the highest probability for the true class to the lowest."""
    ranked = np.argsort(-probabilities[np.arange(len(labels)), labels], kind="stable")
    chosen = ranked[np.linspace(0, len(ranked) - 1, min(6, len(ranked))).astype(int)]
    strips = [np.asarray(draw_strip(paths[i], classes, probabilities[i], labels[i])) for i in chosen]
    return Image.fromarray(np.vstack(strips))
