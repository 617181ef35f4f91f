"""Line charts. Pillow draws them, since STAR trains without a plotting library."""

import math
from collections.abc import Mapping

import numpy as np
from PIL import Image, ImageDraw

COLOURS = ("#1f77b4", "#ff7f0e", "#2ca02c", "#d62728", "#9467bd", "#8c564b", "#e377c2", "#7f7f7f", "#bcbd22", "#17becf")
WIDTH = 640
HEIGHT = 400  # without the legend
LEFT, TOP, RIGHT, BOTTOM = 64, 32, WIDTH - 24, HEIGHT - 48  # of the axes


def _ticks(low: float, high: float) -> np.ndarray:
    """Round numbers that cover the range."""
    rough = (high - low or abs(high) or 1) / 6
    unit = 10 ** math.floor(math.log10(rough))
    step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
    first = math.floor(round(low / step, 6))
    return step * np.arange(first, max(math.ceil(round(high / step, 6)), first + 1) + 1)


def draw_curves(curves: Mapping[str, np.ndarray], title: str, x_label: str) -> Image.Image:
    """Each curve is finite (n, 2) points, and its name stands in the legend."""
    chart = Image.new("RGB", (WIDTH, HEIGHT + 18 * len(curves) + 8), "white")
    draw = ImageDraw.Draw(chart)
    xs, ys = (_ticks(values.min(), values.max()) for values in np.concatenate(list(curves.values())).T)

    def place(x: float, y: float) -> tuple[float, float]:
        return float(np.interp(x, xs[[0, -1]], (LEFT, RIGHT))), float(np.interp(y, ys[[0, -1]], (BOTTOM, TOP)))

    for x in xs:
        draw.line([place(x, ys[0]), place(x, ys[-1])], "gainsboro")
        draw.text((place(x, 0)[0], BOTTOM + 6), f"{x:g}", "black", anchor="mt", font_size=12)
    for y in ys:
        draw.line([place(xs[0], y), place(xs[-1], y)], "gainsboro")
        draw.text((LEFT - 6, place(0, y)[1]), f"{y:g}", "black", anchor="rm", font_size=12)
    draw.text((LEFT, 8), title, "black", font_size=15)
    draw.text(((LEFT + RIGHT) / 2, BOTTOM + 26), x_label, "black", anchor="mt", font_size=13)
    for row, (name, points) in enumerate(curves.items()):
        colour = COLOURS[row % len(COLOURS)]
        line = [place(x, y) for x, y in points]
        draw.line(line, colour, width=2)
        draw.circle(line[-1], 3, colour)
        draw.line([(LEFT, HEIGHT + 18 * row + 8), (LEFT + 24, HEIGHT + 18 * row + 8)], colour, width=3)
        draw.text((LEFT + 32, HEIGHT + 18 * row), " ".join(name.split()), "black", font_size=13)
    return chart
