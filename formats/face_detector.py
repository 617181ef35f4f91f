"""Faces in whole photos, by YuNet (Wu, Peng and Yu, Machine Intelligence Research, 2023), which OpenCV runs."""

import functools
from collections.abc import Sequence

import numpy as np
from PIL import Image

from formats.errors import UserError, as_user_error, import_optional
from formats.face_crops import overlap
from formats.hub import find_pretrained

HUB_FILE = "face_detection_yunet_2023mar.onnx"
NEW_FACE = 0.7  # the score that a face needs
KNOWN_FACE = 0.3  # and one where the frame before had a face
LARGEST_SIDE = 1280  # of the picture that is searched; YuNet learned faces of 10 to 300 pixels
SAME_FACE = 0.3  # the overlap of two squares


class Detector:
    def __init__(self, source: str) -> None:
        """From a hub id, a folder or an ONNX file."""
        try:
            cv2 = import_optional("cv2", "it", "opencv-python-headless")
            cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_ERROR)  # OpenCV 5 warns about its own defaults
            path = find_pretrained(source, HUB_FILE)
            with as_user_error(f"{path}: not YuNet", cv2.error):
                self.network = cv2.FaceDetectorYN.create(str(path), "", (32, 32), KNOWN_FACE)
                self._search(Image.new("RGB", (32, 32)), 32)
        except UserError as error:
            raise UserError(f"detector: {error}. Or give --box, or --opts detector=none for the whole photo") from None

    def _search(self, photo: Image.Image, side: int) -> list[tuple[np.ndarray, float]]:
        size = tuple(max(1, round(length * side / max(photo.size))) for length in photo.size)
        pixels = np.asarray(photo.resize((size[0], size[1]), Image.Resampling.BILINEAR, reducing_gap=2))
        self.network.setInputSize(size)
        rows = self.network.detect(np.ascontiguousarray(pixels[..., ::-1]))[1]
        found = []
        for row in () if rows is None else rows.astype(float):
            left, top, width, height = row[:4] * max(photo.size) / side
            # The box runs from the hair to the chin. This square fits 300-W's points, which begin at the brows.
            square = np.array([left + width / 2, top + 0.62 * height, 0.45 * (width + height)])
            found.append((square, row[-1]))
        return [(square, score) for square, score in found if np.isfinite(square).all() and square[2] >= 1]

    def __call__(self, photo: Image.Image, known: Sequence[np.ndarray] = ()) -> list[tuple[np.ndarray, float]]:
        """Each face's square and score, the surest first. One near a `known` square needs less of a score."""
        side = min(max(photo.size), LARGEST_SIDE)
        found = self._search(photo, side)
        if side > 300:
            found += self._search(photo, 256)  # for faces that fill the picture
        faces: list[tuple[np.ndarray, float]] = []
        for square, score in sorted(found, key=lambda face: -face[1]):
            is_face = score >= NEW_FACE or any(overlap(square, other) > SAME_FACE for other in known)
            if is_face and all(overlap(square, other) <= SAME_FACE for other, _ in faces):
                faces.append((square, score))
        return faces


@functools.cache
def load_detector(source: str) -> Detector | None:
    return None if source.lower() in ("", "none") else Detector(source)
