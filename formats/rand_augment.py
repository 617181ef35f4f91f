"""The pixel operations of timm's RandAugment, rand-m9-mstd0.5-inc1, which differ from torchvision's."""

from collections.abc import Callable
from typing import Any

from PIL import Image, ImageEnhance, ImageOps

GEOMETRY: dict[str, Any] = {"resample": Image.Resampling.BILINEAR, "fillcolor": (124, 116, 104)}


def _warp(image: Image.Image, *matrix: float) -> Image.Image:
    return image.transform(image.size, Image.Transform.AFFINE, matrix, **GEOMETRY)


# The strength m runs from -1 to 1.
OPERATIONS: dict[str, Callable[[Image.Image, float], Image.Image]] = {
    "autocontrast": lambda image, m: ImageOps.autocontrast(image),
    "equalize": lambda image, m: ImageOps.equalize(image),
    "invert": lambda image, m: ImageOps.invert(image),
    "rotate": lambda image, m: image.rotate(30 * m, **GEOMETRY),
    "posterize": lambda image, m: image.point(lambda v: v & -(16 << int(4 * abs(m)))),
    "solarize": lambda image, m: ImageOps.solarize(image, 256 - int(256 * abs(m))),
    "lift_shadows": lambda image, m: image.point(lambda v: v + int(110 * abs(m)) if v < 128 else v),
    "colour": lambda image, m: ImageEnhance.Color(image).enhance(1 + 0.9 * m),
    "contrast": lambda image, m: ImageEnhance.Contrast(image).enhance(1 + 0.9 * m),
    "brightness": lambda image, m: ImageEnhance.Brightness(image).enhance(1 + 0.9 * m),
    "sharpness": lambda image, m: ImageEnhance.Sharpness(image).enhance(1 + 0.9 * m),
    "shear_x": lambda image, m: _warp(image, 1, 0.3 * m, 0, 0, 1, 0),
    "shear_y": lambda image, m: _warp(image, 1, 0, 0, 0.3 * m, 1, 0),
    "translate_x": lambda image, m: _warp(image, 1, 0, 0.45 * m * image.width, 0, 1, 0),
    "translate_y": lambda image, m: _warp(image, 1, 0, 0, 0, 1, 0.45 * m * image.height),
}
