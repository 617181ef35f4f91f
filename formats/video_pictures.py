"""Pictures of classified videos."""

import contextlib
import itertools
import textwrap
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from formats.errors import UserError
from formats.videos import read_frames, spaced_frames

TILE = 144  # pixels: the side of a frame
PANEL = 340  # the width of the classes' bars
TITLE = 20  # the height of the file's name
CELL = 28  # the side of a cell of the confusion matrix, and the height of a class in the timeline
NAME = 230  # the width of a class's name beside them
MOST_CLASSES = 24  # in a confusion matrix


def _short(name: str) -> str:
    """On one line, and without its middle if it is long: classes often differ at their ends."""
    name = " ".join(name.split())
    return name if len(name) <= 34 else f"{name[:18]}..{name[-14:]}"


def _with_stills(picture: Image.Image, stills: Sequence[np.ndarray], left: int, title: str) -> ImageDraw.ImageDraw:
    for number, still in enumerate(stills):
        middle = left + int((number + 0.5) * 6 * TILE / len(stills))
        picture.paste(ImageOps.pad(Image.fromarray(still), (TILE - 2, TILE - 2)), (middle - TILE // 2, TITLE))
    draw = ImageDraw.Draw(picture)
    draw.text((3, 2), " ".join(title.split()), fill="white", font_size=13)
    return draw


def draw_strip(
    stills: Sequence[np.ndarray],
    title: str,
    classes: Sequence[str],
    probabilities: np.ndarray,
    label: int | None = None,
) -> Image.Image:
    """Up to six frames of a video beside its five likeliest classes. The true one, if known, is green."""
    strip = Image.new("RGB", (6 * TILE + PANEL, TITLE + TILE))
    draw = _with_stills(strip, stills, 0, title)
    left = 6 * TILE + 4
    for row, index in enumerate(np.argsort(-probabilities, kind="stable")[:5]):
        top = TITLE + 2 + 28 * row
        share = probabilities[index]
        name = " ".join(classes[index].split())  # on one line
        draw.rectangle((left, top, left + share * (PANEL - 8), top + 23), "green" if index == label else "steelblue")
        draw.text((left + 4, top + 3), f"{share:.0%}  {name}", fill="white", font_size=14)
    return strip


def draw_timeline(
    stills: Sequence[np.ndarray], title: str, classes: Sequence[str], probabilities: np.ndarray, seconds: float
) -> Image.Image:
    """A row of bars for each leading class, from (parts, C) probabilities. A part's likeliest is orange."""
    winners = probabilities.argmax(1)
    ranked = np.lexsort((-probabilities.max(0), -np.bincount(winners, minlength=len(classes))))
    shown = sorted(ranked[: min(max(len(set(winners)), 5), 16)], key=lambda index: probabilities[:, index].argmax())
    bottom = TITLE + TILE + CELL * len(shown)
    picture = Image.new("RGB", (NAME + 6 * TILE + 30, bottom + 24))
    draw = _with_stills(picture, stills, NAME, title)
    edges = np.linspace(NAME, NAME + 6 * TILE, len(probabilities) + 1)
    for row, index in enumerate(shown):
        floor = TITLE + TILE + CELL * (row + 1)
        draw.text((NAME - 6, floor - CELL / 2), _short(classes[index]), "white", anchor="rm", font_size=13)
        draw.line((edges[0], floor, edges[-1], floor), "dimgrey")
        for part, (left, right) in enumerate(itertools.pairwise(edges)):
            bar = (left, floor - probabilities[part, index] * (CELL - 4), max(left, right - 1), floor)
            draw.rectangle(bar, "orange" if winners[part] == index else "steelblue")
    for part in range(0, len(edges), max(1, len(edges) // 8)):
        time = str(timedelta(seconds=round(seconds * part / len(probabilities)))).removeprefix("0:")
        draw.text((edges[part], bottom + 6), time, "white", anchor="mt", font_size=12)
    return picture


def draw_confusion(counts: np.ndarray, classes: Sequence[str], pairs: Sequence[tuple[int, ...]]) -> Image.Image:
    """Rows are the truth. Of many classes, only those of the most confused `pairs`, and a column for all others."""
    shown = list(range(len(classes)))
    title = "Videos by their true class (rows) and their predicted one (columns)"
    if len(classes) > MOST_CLASSES:
        shown = list(dict.fromkeys([*itertools.chain(*pairs), *shown]))[:MOST_CLASSES]
        title += f", for the {MOST_CLASSES} most confused of {len(classes)} classes"
    cells = counts[np.ix_(shown, shown)]
    totals = counts[shown].sum(1)
    names = [_short(classes[index]) for index in shown]
    columns = names
    if len(shown) < len(classes):
        cells = np.column_stack([cells, totals - cells.sum(1)])
        columns = [*names, "(any other)"]
    top = NAME + 40
    picture = Image.new("RGB", (max(NAME + CELL * len(columns) + 10, 440), top + CELL * len(names) + 10), "white")
    draw = ImageDraw.Draw(picture)
    draw.text((6, 4), textwrap.fill(title, picture.width // 7), "black", font_size=13)
    heads = Image.new("RGB", (NAME, CELL * len(columns)), "white")
    for column, name in enumerate(columns):
        ImageDraw.Draw(heads).text((6, CELL * (column + 0.5)), name, "black", anchor="lm", font_size=13)
    picture.paste(heads.rotate(90, expand=True), (NAME, top - NAME))
    for row, name in enumerate(names):
        y = top + CELL * row
        draw.text((NAME - 6, y + CELL / 2), name, "black", anchor="rm", font_size=13)
        for column, count in enumerate(cells[row]):
            x = NAME + CELL * column
            lightness = 90 - 45 * count / totals[row] if count else 100
            draw.rectangle((x, y, x + CELL, y + CELL), f"hsl({120 * (row == column)}, 60%, {lightness:.0f}%)", "silver")
            draw.text((x + CELL / 2, y + CELL / 2), str(count or ""), "black", anchor="mm", font_size=11)
    return picture


def draw_evaluation(
    paths: Sequence[Path], classes: Sequence[str], probabilities: np.ndarray, labels: np.ndarray
) -> Image.Image:
    """Six videos, from the highest probability for the true class to the lowest."""
    ranked = np.argsort(-probabilities[np.arange(len(labels)), labels], kind="stable")
    strips = []
    for index in ranked[np.linspace(0, len(ranked) - 1, min(6, len(ranked))).astype(int)]:
        stills = []
        with contextlib.suppress(UserError):  # damage to frames that were not scored must not end a run
            frames = read_frames(paths[index], lambda count: spaced_frames(count, 6, 0.5), 2 * TILE)
            stills = list(frames.permute(0, 2, 3, 1).numpy())
        title = f"{paths[index].name}  ({classes[labels[index]]})"
        strips.append(np.asarray(draw_strip(stills, title, classes, probabilities[index], labels[index])))
    return Image.fromarray(np.vstack(strips))
