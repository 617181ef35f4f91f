"""The rows of samples.csv for classification, segmentation and retrieval. An error is from 0 to 1."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from formats.masks import MaskSet


def _described(samples: Any) -> Iterator[tuple[str, list[str]]]:
    """Each one's file and texts, without its image."""
    for part in getattr(samples, "datasets", [samples]):
        yield from map(part.describe, range(len(part)))


def _row(kind: str, file: object, truth: str, prediction: str, error: float) -> dict[str, Any]:
    return {"file": str(file), "truth": truth, "prediction": prediction, "error": round(error, 6), "set": kind}


def of_classes(samples: Any, classes: Sequence[str], predicted: Tensor, losses: Tensor) -> list[dict[str, Any]]:
    """The error is the probability of all wrong classes."""
    results = zip(_described(samples), predicted.tolist(), (1 - (-losses).exp()).tolist(), strict=True)
    return [
        _row("classification", file, classes[int(texts[0])], classes[best], error)
        for (file, texts), best, error in results
    ]


def of_masks(test: MaskSet, confusions: Tensor) -> list[dict[str, Any]]:
    """From each image's (3, C) counts of intersection, truth and prediction. The error is 1 less its mean IoU."""
    rows = []
    for image, (shared, true, predicted) in zip(test.images, confusions.numpy(), strict=True):
        union = true + predicted - shared
        error = float(1 - (shared[union > 0] / union[union > 0]).mean()) if union.any() else 0.0
        names = ("; ".join(test.classes[n] for n in np.argsort(-counts) if counts[n]) for counts in (true, predicted))
        rows.append(_row("segmentation", image, next(names), next(names), error))
    return rows


def of_queries(samples: Any, best: Tensor, precisions: Tensor) -> list[dict[str, Any]]:
    """A row for each caption, with its own image and the `best` one. The error is 1 less its average precision."""
    described = list(_described(samples))
    queries = [(file, text) for file, texts in described for text in texts]
    results = zip(queries, best.tolist(), precisions.tolist(), strict=True)
    return [
        _row("retrieval", file, text, described[int(first)][0], 1 - ap / 100) for (file, text), first, ap in results
    ]
