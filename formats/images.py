"""Image files."""

import contextlib
import io
import struct
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from formats.errors import as_user_error, require
from formats.files import atomic_write, list_files

IMAGE_SUFFIXES = {".jpg", ".jpeg", ".png", ".bmp", ".ppm", ".pgm", ".tif", ".tiff", ".webp"}
IMAGE_FORMATS = ("JPEG", "PNG", "BMP", "PPM", "TIFF", "WEBP", "GIF")  # whatever the suffix; EPS would start Ghostscript
MAX_PIXELS = 80_000_000  # of an image or a frame; below where Pillow begins to warn


@contextlib.contextmanager
def open_image(path: Path | str, content: bytes | None = None) -> Iterator[Image.Image]:
    """The picture as it is stored: in a file, or in `content`, which `path` then only names."""
    too_large = f"is past the limit of {MAX_PIXELS:,} pixels"
    with as_user_error(path, OSError, SyntaxError, ValueError, TypeError, struct.error):  # damage is any of these
        try:
            with warnings.catch_warnings(action="error", category=Image.DecompressionBombWarning):
                image = Image.open(path if content is None else io.BytesIO(content), formats=IMAGE_FORMATS)
        except Image.UnidentifiedImageError:  # its message would hold an address in memory
            raise ValueError("cannot identify image file") from None
        except (Image.DecompressionBombWarning, Image.DecompressionBombError):
            raise ValueError(too_large) from None
        with image:
            require(image.width * image.height <= MAX_PIXELS, f"{path}: {too_large}")
            yield image


def read_image(path: Path | str, content: bytes | None = None) -> Image.Image:
    """The upright RGB picture. Transparency is dropped."""
    with open_image(path, content) as image:
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode[0] in "IF":  # 16-bit grey, which convert() would clip at 255
            grey = np.asarray(image)
            is_16_bit = image.mode != "F" and grey.min() >= 0 and grey.max() < 2**16
            require(is_16_bit, f"{path}: its 32-bit or signed pixels have no agreed range; save it with 8 or 16 bits")
            return Image.fromarray((grey >> 8).astype(np.uint8)).convert("RGB")
        image.info.pop("transparency", None)
        return image if image.mode == "RGB" else image.convert("RGB")


def list_images(folder: Path) -> list[Path]:
    return [path for path in list_files(folder) if path.suffix.lower() in IMAGE_SUFFIXES]


def write_image(path: Path, image: Image.Image) -> None:
    with atomic_write(path) as file:
        image.save(file, "PNG", compress_level=1)
