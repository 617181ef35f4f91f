"""Resizing photos and maps, with the grey levels that published scores depend on."""

from collections.abc import Sequence
from fractions import Fraction

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from torchvision.transforms.functional import center_crop

MAX_VALUES = 2**25  # of enlarged maps that are held at once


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


def enlarged_argmax(maps: Tensor, size: Sequence[int]) -> Tensor:
    """(B, any, h, w) -> (B, *size): which map is highest, once enlarged."""
    at_once = max(MAX_VALUES // (len(maps) * size[0] * size[1]), 1)
    first, *others = maps.split(at_once, dim=1)
    dtype = torch.uint8 if maps.shape[1] <= 256 else torch.int32
    highest, labels = F.interpolate(first, tuple(size), mode="bilinear").max(1)
    labels = labels.to(dtype)
    for number, part in enumerate(others, 1):
        values, indices = F.interpolate(part, tuple(size), mode="bilinear").max(1)
        labels = torch.where(values > highest, indices.to(dtype) + number * at_once, labels)
        highest.clamp_(min=values)
    return labels.long()
