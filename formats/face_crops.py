"""Square crops of a photo. A square is its centre x, centre y and side, in pixels."""

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image


def bounding_square(points: np.ndarray) -> np.ndarray:
    """The crop of STAR's authors: no margin, so the outermost points touch its border."""
    low = np.floor(np.nanmin(points, 0))
    high = np.ceil(np.nanmax(points, 0))
    return np.array([*(low + high) / 2, max(*high - low, 1)])


def square_around(left: float, top: float, right: float, bottom: float) -> np.ndarray:
    return np.array([(left + right) / 2, (top + bottom) / 2, max(right - left, bottom - top)])


def whole_square(width: int, height: int) -> np.ndarray:
    """Around a picture, whose pixels have integers at their centres."""
    return square_around(-0.5, -0.5, width - 0.5, height - 0.5)


def enlarged(squares: np.ndarray, margin: float) -> np.ndarray:
    return squares * (1, 1, 1 + margin)


def corners(square: np.ndarray) -> np.ndarray:
    """Left, top, right, bottom."""
    return np.concatenate([square[:2] - square[2] / 2, square[:2] + square[2] / 2])


def overlap(one: np.ndarray, other: np.ndarray) -> float:
    """Intersection over union."""
    both = np.stack([corners(one), corners(other)])
    shared = (both[:, 2:].min(0) - both[:, :2].max(0)).clip(0).prod()
    return shared / (one[2] ** 2 + other[2] ** 2 - shared)


def crop_matrix(
    box: np.ndarray, size: int, flip: bool = False, shift: Sequence[float] = (0, 0), angle: float = 0, zoom: float = 1
) -> np.ndarray:
    """The (2, 3) map from photo pixels to crop pixels. `shift` is in crop widths and `angle` in radians."""
    cos, sin = math.cos(angle), math.sin(angle)
    linear = zoom * size / box[2] * np.array([[cos, -sin], [sin, cos]]) * (-1 if flip else 1, 1)
    return np.column_stack([linear, (size - 1) * (0.5 + np.array(shift)) - linear @ box[:2]])


def move_points(points: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    return points @ matrix[:, :2].T + matrix[:, 2]


def warp(photo: Image.Image, matrix: np.ndarray, size: int) -> np.ndarray:
    """The (S, S, 3) uint8 crop: bilinear, black outside the photo and, as the authors', not antialiased."""
    inverse = np.linalg.inv(np.vstack([matrix, (0, 0, 1)]))[:2]
    corners = move_points(np.array([(0, 0), (0, size), (size, 0), (size, size)]), inverse)
    low = np.floor(corners.min(0)).clip(0, np.array(photo.size) - 1).astype(int)
    high = (np.floor(corners.max(0)) + 2).clip(low + 1, photo.size).astype(int)
    region = torch.from_numpy(np.array(photo.crop((*low.tolist(), *high.tolist())))).permute(2, 0, 1).float()
    # grid_sample spans the region with -1 to 1.
    inverse[:, 2] -= (low + high - 1) / 2
    per_x, per_y, origin = torch.from_numpy(inverse.T * 2 / (high - low)).float()[:, :, None, None]  # (2, 1, 1) each
    steps = torch.arange(size)
    grid = (per_x * steps + origin) + per_y * steps[:, None]  # (2, S, S)
    crop = F.grid_sample(region[None], grid.permute(1, 2, 0)[None].contiguous(), align_corners=False)[0]
    return np.stack(list(crop.round_().to(torch.uint8).numpy()), -1)
