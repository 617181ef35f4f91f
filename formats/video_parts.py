"""A video of any length as parts of a few seconds, read in one pass."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from formats.errors import UserError, require
from formats.videos import Chooser, Timing, as_displayed, decode_all, read_frames, read_timing, stack_pictures

STILLS = 6  # frames of a video that its pictures show
STILL_SIDE = 128


class Part(NamedTuple):
    video: int  # its number among the inputs
    start: float = 0  # seconds
    end: float | None = None  # a folder of frames has no times
    is_last: bool = True
    views: Any = None  # (V, T, 3, S, S) uint8, until it is scored
    stills: tuple[np.ndarray, ...] = ()  # (h, w, 3) each
    error: str = ""  # if the video cannot be read from here on
    probabilities: Any = None  # (C,) once it is scored
    features: Any = None  # (D,)


def _read_in_one_pass(path: Path, timing: Timing, bounds: np.ndarray, choose: Chooser, side: int) -> Iterator[Tensor]:
    """For each span between the `bounds`, its chosen frames."""
    frames = decode_all(path)
    position = -1
    frame = None
    for first, stop in itertools.pairwise(np.searchsorted(timing.starts, bounds - 1e-6)):
        # A variable rate can leave a span without frames of its own. It then shows the one before.
        indices = first + choose(stop - first) if stop > first else first - 1 + choose(1)
        chosen = []
        for index in np.unique(indices):
            for frame in itertools.islice(frames, max(index - position, 0)):  # noqa: B007, B020
                position += 1
            require(frame and position >= 0.9 * index, f"{path}: only {position + 1} of its frames can be decoded")
            chosen.append(frame)
        yield stack_pictures(path, indices, as_displayed(chosen, timing.pixel_shape, path), side)


def _stills(frames: Tensor, count: int) -> tuple[np.ndarray, ...]:
    """From the first of (V, T, 3, h, w) views."""
    count = min(count, frames.shape[1])
    stride = max(1, min(frames.shape[-2:]) // STILL_SIDE)
    chosen = [frames[0, int((number + 0.5) * frames.shape[1] / count)] for number in range(count)]
    return tuple(frame[:, ::stride, ::stride].permute(1, 2, 0).numpy().copy() for frame in chosen)


def read_parts(
    number: int, path: Path, seconds: float, choose: Chooser, short_side: int, crop: Callable[[Tensor], Tensor]
) -> Iterator[Part]:
    """Equal parts of about so many `seconds`, or with 0 one. `choose` and `crop` make a part's views."""
    try:
        timing = None if path.is_dir() else read_timing(path)
        count = min(round(timing.duration / seconds), len(timing.starts)) if timing and seconds else 1
        if timing is None or count <= 1:
            frames = read_frames(path, choose, short_side)  # which can skip most of them
            yield Part(number, 0, timing and timing.duration, views=crop(frames), stills=_stills(frames, STILLS))
            return
        bounds = np.linspace(0, timing.duration, count + 1)
        stills = np.bincount(((np.arange(STILLS) + 0.5) * count / STILLS).astype(int), minlength=count)
        for index, frames in enumerate(_read_in_one_pass(path, timing, bounds, choose, short_side)):
            start, end = bounds[index : index + 2].tolist()
            yield Part(number, start, end, index == count - 1, crop(frames), _stills(frames, stills[index]))
    except UserError as error:
        yield Part(number, error=str(error))


def score_videos(parts: Iterable[Part], score: Callable[[Tensor], Iterable[Tensor]], size: int) -> Iterator[list[Part]]:
    """Each video's parts, as soon as its last has come; of a broken one, only the error.

    `score` turns the views of `size` parts, of any videos, into their probabilities and features.
    """
    parts = iter(parts)
    waiting = defaultdict(list)
    while batch := list(itertools.islice(parts, size)):
        views = [part.views for part in batch if not part.error]
        outputs = (
            zip(*(output.cpu().numpy() for output in score(torch.stack(views))), strict=True) if views else iter(())
        )
        for part in batch:
            if part.error:
                waiting[part.video] = [part]
            else:
                probabilities, features = next(outputs)
                waiting[part.video].append(part._replace(views=None, probabilities=probabilities, features=features))
            if part.is_last:
                yield waiting.pop(part.video)
