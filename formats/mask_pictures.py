"""Pictures of groups and masks."""

import colorsys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw
from torch import Tensor

from formats.images import write_image
from formats.masks import has_background
from formats.resizing import enlarged_argmax


def _colours(count: int) -> np.ndarray:
    """Each differs from its neighbours."""
    colours = [colorsys.hsv_to_rgb(0.618 * number % 1, 0.9 - 0.25 * (number % 3), 255) for number in range(count)]
    return np.array(colours, np.uint8)


def _class_colours(classes: Sequence[str]) -> np.ndarray:
    """By label. A background is black, and one more row, for IGNORED, is white."""
    colours = list(_colours(len(classes)))
    if has_background(classes):
        colours = [(0, 0, 0), *colours[:-1]]
    return np.array([*colours, (255, 255, 255)], np.uint8)


def _overlay(photo: Image.Image, labels: np.ndarray, colours: np.ndarray) -> Image.Image:
    return Image.blend(photo, Image.fromarray(colours[labels]), 0.6)


def _write_names(panel: Image.Image, labels: np.ndarray, classes: Sequence[str]) -> None:
    style: dict[str, Any] = {"anchor": "mm", "font_size": 10 + panel.width // 64, "stroke_width": 2, "stroke_fill": 0}
    first_object = 1 if has_background(classes) else 0
    for label in np.unique(labels[labels >= first_object]):
        points = np.argwhere(labels == label)
        y, x = points[np.square(points - points.mean(0)).sum(1).argmin()]  # the centroid itself may lie outside
        ImageDraw.Draw(panel).text((x, y), " ".join(classes[label].split()), "white", **style)


def draw_panels(
    pixels: Tensor, groups: Sequence[Tensor], masks: Sequence[Tensor], classes: Sequence[str], width: int
) -> Image.Image:
    """Side by side: the photo (H, W, 3), each stage's soft `groups` (1, G, h, w), and each mask (H, W) with names."""
    height = min(max(round(width * pixels.shape[0] / pixels.shape[1]), 1), 4 * width)
    photo = Image.fromarray(pixels.cpu().numpy()).resize((width, height))
    panels = [photo]
    for maps in groups:
        labels = enlarged_argmax(maps, (height, width))[0].cpu().numpy()
        panels.append(_overlay(photo, labels, _colours(maps.shape[1])))
    for mask in masks:
        rows = ((np.arange(height) + 0.5) * mask.shape[0] / height).astype(int)
        columns = ((np.arange(width) + 0.5) * mask.shape[1] / width).astype(int)
        labels = mask.cpu().numpy()[np.ix_(rows, columns)]
        panels.append(_overlay(photo, labels, _class_colours(classes)))
        _write_names(panels[-1], labels, classes)
    return Image.fromarray(np.hstack([np.asarray(panel) for panel in panels]))


def stack_rows(rows: Sequence[Image.Image]) -> Image.Image:
    """Of one width."""
    return Image.fromarray(np.vstack([np.asarray(row) for row in rows]))


def write_mask(path: Path, labels: np.ndarray, classes: Sequence[str]) -> None:
    """A pixel's value is the number of its class."""
    if len(classes) <= 256:
        mask = Image.fromarray(labels.astype(np.uint8))
        mask.putpalette(_class_colours(classes)[:-1].tobytes())
    else:
        mask = Image.fromarray(labels.astype(np.uint16))
    write_image(path, mask)
