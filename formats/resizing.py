"""Resizing photos and maps, with the grey levels that published scores depend on."""

from collections.abc import Sequence
from fractions import Fraction

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from torchvision.transforms.functional import center_crop

MAX_VALUES = 2**23  # of enlarged maps that are held at once


def centre_crop(image: Image.Image, size: Sequence[int]) -> np.ndarray:
    """(H, W, 3). For 224 x 224: the short side to 256, then the middle."""
    height, width = (side * 256 // 224 for side in size)
    scale = max(Fraction(width, image.width), Fraction(height, image.height))
    image = image.resize((int(scale * image.width), int(scale * image.height)), Image.Resampling.BILINEAR)
    return np.array(center_crop(image, size))


def resize_like_pillow(image: Image.Image, height: int, width: int) -> Image.Image:
    """Bilinear, to within one grey level. PyTorch resizes four interleaved bytes four times as fast as Pillow does."""
    pixels = torch.frombuffer(bytearray(image.tobytes("raw", "RGBX")), dtype=torch.uint8)
    pixels = pixels.view(1, image.height, image.width, 4).permute(0, 3, 1, 2)
    pixels = F.interpolate(pixels, (height, width), mode="bilinear", antialias=True)[0].permute(1, 2, 0)
    return Image.frombytes("RGB", (width, height), pixels.contiguous().numpy(), "raw", "RGBX")


def _weighted_neighbours(x: Tensor, axis: int, count: int) -> tuple[Tensor, Tensor]:
    """The values before and after each of `count` even places along an axis, times weights that sum to 2048."""
    length = x.shape[axis]
    places = ((torch.arange(count, device=x.device).double() + 0.5) * (length / count) - 0.5).float()
    index = places.floor().long()
    before = x.index_select(axis, index.clamp(0, length - 1)).int()
    after = x.index_select(axis, (index + 1).clamp(0, length - 1)).int()
    weight = (2048 * (places - places.floor())).round().int()
    weight = weight.view([count if dimension == axis else 1 for dimension in range(x.ndim)])
    return before * (2048 - weight), after * weight


def resize_like_opencv(pixels: Tensor, height: int, width: int) -> Tensor:
    """(B, H, W, 3) from 0 to 255, bilinear without antialiasing, in OpenCV's fixed point."""
    left, right = _weighted_neighbours(pixels, 2, width)
    above, below = _weighted_neighbours((left + right) >> 4, 1, height)
    return ((above >> 16) + (below >> 16) + 2) >> 2


def enlarged_argmax(maps: Tensor, size: Sequence[int], labels: Tensor | None = None) -> Tensor:
    """(B, any, h, w) -> (B, *size): which map is highest once enlarged, or its entry of `labels`.

    They are widened first, and then made taller a few columns at a time.
    """
    height, width = size
    wide = F.interpolate(maps, (maps.shape[2], width), mode="bilinear")
    bands = []
    for band in wide.split(max(MAX_VALUES // (maps.shape[0] * maps.shape[1] * height), 1), dim=3):
        highest = F.interpolate(band, (height, band.shape[3]), mode="bilinear").max(1).indices
        bands.append(highest if labels is None else labels[highest])
    return torch.cat(bands, dim=2)
