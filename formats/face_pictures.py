"""Pictures of landmarks."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw

from formats.faces import bounding_square


def _draw_dot(draw: ImageDraw.ImageDraw, point: np.ndarray, colour: str, radius: float) -> None:
    x, y = point
    draw.ellipse((x - radius, y - radius, x + radius, y + radius), fill=colour)


def draw_errors(crop: np.ndarray, truth: np.ndarray, predicted: np.ndarray, title: str) -> Image.Image:
    """The crop, with true points in green and predicted ones in red."""
    picture = Image.fromarray(crop)
    draw = ImageDraw.Draw(picture)
    for start, end in zip(truth, predicted, strict=True):
        draw.line([*start, *end], fill="yellow")
    for points, colour in ((truth, "lime"), (predicted, "red")):
        for point in points:
            _draw_dot(draw, point, colour, 1.5)
    draw.rectangle((0, 0, picture.width, 15), fill="black")
    draw.text((3, 1), title, fill="white")
    return picture


def contact_sheet(rows: Sequence[Sequence[Image.Image]]) -> Image.Image:
    """Of pictures of one size."""
    return Image.fromarray(np.vstack([np.hstack([np.asarray(tile) for tile in row]) for row in rows]))


def draw_overlay(
    photo: Image.Image, points: np.ndarray, uncertainty: np.ndarray, edges: Sequence[list[int]]
) -> Image.Image:
    """The photo, enlarged if small, with edges and points: from green, this face's surest, to red, its least sure."""
    zoom = max(1, 768 // max(photo.size))
    picture = photo.resize((zoom * photo.width, zoom * photo.height))
    points = zoom * (points + 0.5) - 0.5
    stroke = max(1, round(bounding_square(points)[2] / 400))
    draw = ImageDraw.Draw(picture)
    for edge in edges:
        draw.line(points[edge].ravel().tolist(), fill="white", width=stroke)
    hues = np.interp(uncertainty, (uncertainty.min(), uncertainty.max()), (120, 0))
    for point, hue in zip(points, hues, strict=True):
        _draw_dot(draw, point, f"hsl({hue:.0f}, 100%, 50%)", 3 * stroke)
    return picture
