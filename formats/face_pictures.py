"""Pictures of landmarks."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from formats.charts import draw_curves
from formats.face_crops import crop_matrix, move_points, warp
from formats.face_results import Found, Frame, distinct, photo_record
from formats.faces import Face
from formats.images import write_image
from formats.videos import video_writer

TILE = 256  # pixels: the side of a face in the evaluation's picture


def _draw_dot(draw: ImageDraw.ImageDraw, point: np.ndarray, colour: str, radius: float) -> None:
    x, y = point
    draw.ellipse((x - radius, y - radius, x + radius, y + radius), fill=colour)


def _draw_errors(face: Face, predicted: np.ndarray, title: str) -> np.ndarray:
    """The crop, with true points in green and predicted ones in red."""
    matrix = crop_matrix(face.box, TILE, zoom=0.8)
    truth = move_points(face.points[face.is_labelled], matrix)
    guess = move_points(predicted[face.is_labelled], matrix)
    picture = Image.fromarray(warp(face.photo(), matrix, TILE))
    draw = ImageDraw.Draw(picture)
    for start, end in zip(truth, guess, strict=True):
        draw.line([*start, *end], fill="yellow")
    for points, colour in ((truth, "lime"), (guess, "red")):
        for point in points:
            _draw_dot(draw, point, colour, 1.5)
    draw.rectangle((0, 0, picture.width, 15), fill="black")
    draw.text((3, 1), title, fill="white")
    return np.asarray(picture)


def draw_evaluation(faces: Sequence[Face], predicted: np.ndarray, errors: np.ndarray) -> Image.Image:
    """A row of faces from the best to the 90th percentile, above a row of the worst."""
    ranked = errors.argsort()
    columns = min(6, len(faces))
    shown = {"typical": ranked[np.linspace(0, 0.9 * len(faces), columns).astype(int)], "worst": ranked[::-1][:columns]}
    rows = [
        np.hstack([_draw_errors(faces[i], predicted[i], f"{kind}  NME {errors[i]:.1%}  {faces[i].name}") for i in row])
        for kind, row in shown.items()
    ]
    return Image.fromarray(np.vstack(rows))


def draw_error_curves(errors: Mapping[str, np.ndarray], threshold: float) -> Image.Image:
    """The cumulative distribution of each named set of errors, up to twice the threshold."""
    limits = np.linspace(0, 2 * threshold, 201)
    curves = {}
    for name, values in errors.items():
        shares = np.searchsorted(np.sort(values), limits, "right") / len(values)
        curves[f"{name}: {len(values)} faces, NME {values.mean():.2%}"] = 100 * np.column_stack([limits, shares])
    return draw_curves(curves, "Faces within an error, %", "NME, %")


def draw_overlay(photo: Image.Image, faces: Sequence[Found], edges: Sequence[list[int]]) -> Image.Image:
    """The photo, enlarged if small, with edges and points: from green, a face's surest, to red, its least sure."""
    zoom = max(1, 768 // max(photo.size))
    picture = photo.resize((zoom * photo.width, zoom * photo.height))
    draw = ImageDraw.Draw(picture)
    for face in faces:
        points = zoom * (face.points + 0.5) - 0.5
        side = zoom * face.box[2]
        for edge in edges:
            draw.line(points[edge].ravel().tolist(), fill="white", width=max(1, round(side / 400)))
        uncertainty = face.uncertainty
        hues = np.interp(uncertainty, (uncertainty.min(), uncertainty.max()), (120, 0))
        for point, hue in zip(points, hues, strict=True):
            _draw_dot(draw, point, f"hsl({hue:.0f}, 100%, 50%)", max(1, side / 100))
    return picture


def write_photo(path: Path, photo: Image.Image, faces: Sequence[Found], edges: Sequence[list[int]]) -> dict[str, Any]:
    """Write the overlay. Returns the photo's keys for predictions.json."""
    faces = distinct(faces)
    write_image(path, draw_overlay(photo, faces, edges))
    return photo_record(faces) | {"overlay": str(path)}


def write_video(path: Path, frames: Iterable[Frame], edges: Sequence[list[int]]) -> dict[str, Any]:
    """The same for a video, as an MP4 without sound."""
    path = path.with_suffix(".mp4")
    records = []
    with video_writer(path) as write:
        for seconds, photo, faces in frames:
            write(seconds, draw_overlay(photo, faces, edges))
            records.append({"time": round(seconds, 4), "faces": [face.frame_record() for face in faces]})
    return {"frames": records, "overlay": str(path)}
