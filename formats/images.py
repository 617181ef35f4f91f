"""Image files."""

import contextlib
import io
import struct
import warnings
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageFile

from formats.errors import UserError, as_user_error, require
from formats.files import atomic_write, list_files, note_left_out

# A file is read by its content, whatever its suffix. Pillow has more formats, but EPS would start Ghostscript.
IMAGE_FORMATS = ("JPEG", "PNG", "BMP", "PPM", "TIFF", "WEBP", "GIF", "AVIF", "JPEG2000", "PCX", "QOI", "SGI", "TGA")
IMAGE_SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".ppm", ".pgm", ".pbm", ".pnm", ".tif", ".tiff"}
IMAGE_SUFFIXES |= {".webp", ".gif", ".avif", ".jp2", ".pcx", ".qoi", ".sgi", ".tga"}
# By EXIF's orientation: what makes the stored picture upright. From 5 on, its sides swap.
TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
DAMAGE = (OSError, SyntaxError, ValueError, TypeError, struct.error)  # Pillow raises any of these
MAX_PIXELS = 80_000_000  # of an image or a frame; below where Pillow begins to warn


@contextlib.contextmanager
def _despite_bad_metadata() -> Iterator[None]:
    """Pillow has one switch for bad chunks in a PNG's header and for missing pixels. It is on only for the header."""
    before = ImageFile.LOAD_TRUNCATED_IMAGES
    ImageFile.LOAD_TRUNCATED_IMAGES = True
    try:
        with warnings.catch_warnings(action="ignore"):
            warnings.simplefilter("error", Image.DecompressionBombWarning)
            yield
    finally:
        ImageFile.LOAD_TRUNCATED_IMAGES = before


@contextlib.contextmanager
def open_image(path: Path | str, content: bytes | None = None) -> Iterator[Image.Image]:
    """The picture as it is stored: in a file, or in `content`, which `path` then only names."""
    too_large = f"is past the limit of {MAX_PIXELS:,} pixels"
    with as_user_error(path, *DAMAGE):
        try:
            with _despite_bad_metadata():
                image = Image.open(path if content is None else io.BytesIO(content), formats=IMAGE_FORMATS)
        except Image.UnidentifiedImageError:  # its message would hold an address in memory
            raise ValueError("cannot identify image file") from None
        except (Image.DecompressionBombWarning, Image.DecompressionBombError):
            raise ValueError(too_large) from None
        with image:
            require(image.width * image.height <= MAX_PIXELS, f"{path}: {too_large}")
            yield image


def orientation(image: Image.Image) -> int:
    """Only this tag is read: ImageOps.exif_transpose writes all the others anew, and fails on odd ones."""
    with contextlib.suppress(*DAMAGE), warnings.catch_warnings(action="ignore"):
        value = image.getexif().get(ExifTags.Base.Orientation)
        return value if value in TURNS else 1
    return 1


def upright(image: Image.Image) -> Image.Image:
    image.load()  # first, since this turns a TIFF and drops its tag
    turn = TURNS.get(orientation(image))
    return image if turn is None else image.transpose(turn)


def upright_size(path: Path) -> tuple[int, int]:
    """Width and height, from the header alone."""
    with open_image(path) as image:
        is_turned = orientation(image) >= 5 and image.format != "TIFF"  # Pillow has swapped a TIFF's already
        return (image.height, image.width) if is_turned else image.size


def to_rgb(image: Image.Image, source: object) -> Image.Image:
    """Transparency is dropped."""
    if image.mode[0] in "IF":  # 16-bit grey, which convert() would clip at 255
        grey = np.asarray(image)
        is_16_bit = image.mode != "F" and grey.min() >= 0 and grey.max() < 2**16
        require(is_16_bit, f"{source}: its 32-bit or signed pixels have no agreed range; save it with 8 or 16 bits")
        return Image.fromarray((grey >> 8).astype(np.uint8)).convert("RGB")
    image.info.pop("transparency", None)
    return image if image.mode == "RGB" else image.convert("RGB")


def read_image(path: Path | str, content: bytes | None = None, at_least: int = 0) -> Image.Image:
    """The upright RGB picture. A large JPEG is decoded smaller, and quicker, if its sides need be only `at_least`."""
    with open_image(path, content) as image:
        if at_least:
            image.draft(None, (at_least, at_least))
        return to_rgb(upright(image), path)


def as_photo(photo: Image.Image | str | Path) -> Image.Image:
    """The upright RGB picture, from a path or from a picture that a notebook has opened."""
    return (
        to_rgb(upright(photo), "the photo") if isinstance(photo, Image.Image) else read_image(Path(photo).expanduser())
    )


def is_image(path: Path) -> bool:
    """By its suffix, so that a broken one counts too; else by its content."""
    if path.suffix.lower() in IMAGE_SUFFIXES:
        return True
    if path.is_file():
        with contextlib.suppress(UserError), open_image(path):
            return True
    return False


def list_images(folder: Path, other_suffixes: Collection[str] = ()) -> list[Path]:
    """Those below a folder, and the files with the `other_suffixes`. The rest are counted."""
    kinds = {path: path.suffix.lower() in other_suffixes or is_image(path) for path in list_files(folder)}
    note_left_out(folder, [path for path in kinds if not kinds[path]], "no images")
    return [path for path in kinds if kinds[path]]


def in_batches(paths: Sequence[Path], size: int) -> Iterator[list[int]]:
    """The indices of `size` files at a time, or of fewer if they are large pictures."""
    batch: list[int] = []
    pixels = 0
    for index, path in enumerate(paths):
        batch.append(index)
        with contextlib.suppress(UserError), open_image(path) as image:
            pixels += image.width * image.height
        if len(batch) == size or pixels > MAX_PIXELS / 2 or index == len(paths) - 1:
            yield batch
            batch = []
            pixels = 0


def write_image(path: Path, image: Image.Image) -> None:
    with atomic_write(path) as file:
        image.save(file, "PNG", compress_level=1)
