"""Faces that were found in a photo or a frame, and their form in predictions.json and samples.csv."""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from formats import outputs
from formats.errors import require
from formats.face_crops import corners, overlap, square_around, whole_square
from formats.face_detector import SAME_FACE, Detector
from formats.faces import Face


@dataclass(eq=False)
class Found:
    """It begins as a square, and the network fills in the rest."""

    photo: Image.Image
    box: np.ndarray  # (3,) the square that was cropped last, without the margin
    score: float = 1  # the detector's
    identity: int = 0  # the same in each frame of a video
    points: np.ndarray = field(init=False)  # (P, 2)
    covariance: np.ndarray = field(init=False)  # (P, 2, 2)
    settled: bool = False

    @property
    def uncertainty(self) -> np.ndarray:
        """(P,) in pixels: the geometric mean of each heatmap's two standard deviations."""
        return np.linalg.det(self.covariance).clip(0) ** 0.25

    @property
    def confidence(self) -> float:
        """The detector's score, discounted for wide heatmaps: by half at a seventh of the box."""
        return self.score / (1 + (7 * self.uncertainty.mean() / self.box[2]) ** 4)

    def record(self) -> dict[str, Any]:
        return {
            "box": corners(self.box).round(3),
            "landmarks": self.points.round(3),
            "confidence": round(float(self.confidence), 4),
            "uncertainty": self.uncertainty.round(3),
            "covariance": self.covariance.round(4),
            "settled": self.settled,
        }

    def frame_record(self) -> dict[str, Any]:
        """Shorter, as a video has many."""
        record = self.record()
        return {"id": self.identity} | {key: record[key] for key in ("box", "landmarks", "confidence")}


class Frame(NamedTuple):
    seconds: float
    photo: Image.Image
    faces: list[Found]


def first_boxes(
    photo: Image.Image, detector: Detector | None, box: Sequence[float] | None = None, source: object = ""
) -> list[Found]:
    """From --box; else from the detector; else the whole photo."""
    if box:
        left, top, right, bottom = box
        overlaps = max(left, 0) < min(right, photo.width) and max(top, 0) < min(bottom, photo.height)
        problem = f"--box: expected left, top, right, bottom of a face in {source}, which measures {photo.size}"
        require(overlaps and math.isfinite(sum(box)), problem)
        return [Found(photo, square_around(*box))]
    if detector:
        return [Found(photo, square, score) for square, score in detector(photo)]
    return [Found(photo, whole_square(*photo.size))]


def match(
    before: Sequence[Found], detected: Iterable[tuple[np.ndarray, float]], photo: Image.Image, new_ids: Iterator[int]
) -> list[Found]:
    """A frame's detections. One that overlaps a face of the frame `before` takes over its box and identity."""
    unclaimed = list(before)
    faces = []
    for square, score in detected:
        overlaps = [overlap(square, face.box) for face in unclaimed]
        if max(overlaps, default=0) > SAME_FACE:
            known = unclaimed.pop(int(np.argmax(overlaps)))
            faces.append(Found(photo, known.box, score, known.identity))
        else:
            faces.append(Found(photo, square, score, next(new_ids)))
    return faces


def distinct(faces: Sequence[Found]) -> list[Found]:
    """Largest first. Of two crops that have come to rest on one face, the surer stays."""
    kept: list[Found] = []
    for face in sorted(faces, key=lambda face: -face.confidence):
        if all(overlap(face.box, other.box) < 0.6 for other in kept):
            kept.append(face)
    return sorted(kept, key=lambda face: -face.box[2])


def photo_record(faces: Sequence[Found]) -> dict[str, Any]:
    """The first face's keys also stand beside the list."""
    records = [face.record() for face in faces]
    first = records[0] if records else {}
    return {key: first.get(key) for key in ("landmarks", "uncertainty", "covariance", "settled")} | {"faces": records}


def reported(rows: Iterable[dict[str, Any]], count: int, say: Callable[[str], None]) -> Iterator[dict[str, Any]]:
    """Pass the rows on. Each of a few gets a line; of many, only the sums do."""
    sizes = []
    for row in rows:
        if "faces" in row:
            sizes.append(len(row["faces"]))
            unsettled = "; the first did not settle: try a --box" if row["settled"] is False else ""
            if count <= 20:
                say(f"{row['file']} -> {row['overlay']} ({sizes[-1]} found{unsettled})")
        elif "frames" in row:
            say(f"{row['file']} -> {row['overlay']} ({len(row['frames'])} frames)")
        yield row
    if len(sizes) > 1:
        say(f"{sum(sizes)} found in {len(sizes)} photos, of which {sizes.count(0)} have none")


def write_samples(
    folder: Path, faces: Sequence[Face], predicted: np.ndarray, errors: np.ndarray, names: Sequence[str]
) -> None:
    """Points are JSON, with null where one is not labelled."""
    rows = []
    for face, guess, error in zip(faces, predicted, errors, strict=True):
        worst = int(np.nanargmax(np.linalg.norm(guess - face.points, axis=1)))
        rows.append(
            {
                "file": str(face.path) if face.mat_index is None else f"{face.path}, {face.name}",
                "truth": json.dumps(face.points.round(2).tolist()).replace("[NaN, NaN]", "null"),
                "prediction": json.dumps(guess.round(2).tolist()),
                "error": round(100 * float(error), 4),
                "worst_point": names[worst] if names else worst,
            }
        )
    outputs.write_samples(folder, rows)
