"""What is written about classified videos: the rows of predictions.json, features, and the mistakes."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from formats import outputs, video_pictures
from formats.action_lists import VideoSet, write_unread
from formats.files import atomic_write, write_json
from formats.images import write_image
from formats.video_parts import Part


class Result(NamedTuple):
    video: int
    row: dict[str, Any]
    features: np.ndarray | None = None  # (parts, D)


def mean_probabilities(parts: Sequence[Part]) -> np.ndarray:
    return np.mean([part.probabilities for part in parts], 0)


def mean_feature(features: np.ndarray) -> np.ndarray:
    mean = features.mean(0)
    return mean / np.linalg.norm(mean)


def describe(parts: Sequence[Part], path: Path, classes: Sequence[str], strip: Path, timeline: Path) -> Result:
    """Of one video. Writes its strip, and if it has several parts and any classes, its timeline."""
    if parts[0].error:
        return Result(parts[0].video, {"file": str(path), "error": parts[0].error})

    def named(probabilities: np.ndarray) -> dict[str, Any]:
        return {"probabilities": dict(zip(classes, probabilities.tolist(), strict=True))} if classes else {}

    mean = mean_probabilities(parts)
    stills = [still for part in parts for still in part.stills]
    write_image(strip, video_pictures.draw_strip(stills, path.name, classes, mean))
    segments = [{"start": round(p.start, 3), "end": p.end and round(p.end, 3), **named(p.probabilities)} for p in parts]
    row = {"file": str(path), **named(mean), "segments": segments, "strip": str(strip)}
    if classes and len(parts) > 1:
        shares = np.stack([part.probabilities for part in parts])
        write_image(timeline, video_pictures.draw_timeline(stills, path.name, classes, shares, parts[-1].end or 0))
        row["timeline"] = str(timeline)
    return Result(parts[0].video, row, np.stack([part.features for part in parts]))


def summary(row: dict[str, Any]) -> str:
    """A line for the terminal."""
    shares = row.get("probabilities", {})
    likeliest = ", ".join(f"{name} {shares[name]:.1%}" for name in sorted(shares, key=shares.get, reverse=True)[:3])
    return row.get("error") or f"{row['file']}: {likeliest or 'encoded'} -> {row.get('timeline', row['strip'])}"


def write_features(folder: Path, results: Sequence[Result], size: int) -> list[Path]:
    """A row for each input, NaN if it is broken; and a row for each segment of predictions.json."""
    videos = [np.full(size, np.nan) if r.features is None else mean_feature(r.features) for r in results]
    segments = np.concatenate([np.zeros((0, size)), *(r.features for r in results if r.features is not None)])
    for name, rows in zip(outputs.FEATURE_FILES, (videos, segments), strict=True):
        with atomic_write(folder / name) as file:
            np.save(file, np.asarray(rows, np.float32))
    return [folder / name for name in outputs.FEATURE_FILES]


class Report:
    """The files of one evaluation. They are complete after each test set that is added."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.samples: list[dict[str, Any]] = []
        self.by_class: dict[str, dict[str, float]] = {}

    def add(self, prefix: str, videos: VideoSet, probabilities: np.ndarray, per_class: Mapping[int, float]) -> str:
        """Returns a line on the most confused pairs."""
        classes = videos.classes
        labels = np.array(videos.labels)
        write_unread(self.folder / f"unread_{prefix}val.txt", videos.missing)
        if not self.samples:
            sheet = video_pictures.draw_evaluation(videos.paths, classes, probabilities, labels)
            write_image(self.folder / "evaluation.png", sheet)
        self.by_class[f"{prefix}top1"] = {classes[label]: value for label, value in per_class.items()}
        write_json(self.folder / "per_class.json", self.by_class)

        is_true = np.arange(len(classes)) == labels[:, None]
        rivals = np.where(is_true, -1, probabilities)
        leads = rivals.max(1).clip(0) - probabilities[is_true]
        predicted = np.where(leads < 0, labels, rivals.argmax(1))  # a tie counts against the label
        for index, path in enumerate(videos.paths):
            sample = {"file": str(path), "truth": classes[labels[index]], "prediction": classes[predicted[index]]}
            numbers = {"error": leads[index], "probability": probabilities[index, predicted[index]]}
            self.samples.append(
                sample | {key: round(float(numbers[key]), 6) for key in numbers} | {"set": f"{prefix}val"}
            )
        outputs.write_samples(self.folder, self.samples)
        return self._write_confusion(prefix, classes, labels, predicted)

    def _write_confusion(self, prefix: str, classes: Sequence[str], labels: np.ndarray, predicted: np.ndarray) -> str:
        counts = np.zeros((len(classes), len(classes)), int)
        np.add.at(counts, (labels, predicted), 1)
        table = ([name, *row] for name, row in zip(classes, counts.tolist(), strict=True))
        outputs.write_table(self.folder / f"{prefix}confusion.csv", [["truth / prediction", *classes], *table])
        pairs = sorted(((a, b) for a, b in np.argwhere(counts).tolist() if a != b), key=lambda pair: -counts[pair])
        write_image(self.folder / f"{prefix}confusion.png", video_pictures.draw_confusion(counts, classes, pairs))
        worst = [f"{classes[a]} as {classes[b]} ({counts[a, b]} of {counts[a].sum()})" for a, b in pairs[:5]]
        return f"most confused: {'; '.join(worst) or 'none'}"
