"""Pictures are read as a viewer shows them."""

import struct
import zlib
from fractions import Fraction

import av
import numpy as np
import pytest
import torch
from PIL import Image, ImageOps, PngImagePlugin

from formats import resizing
from formats.errors import UserError
from formats.faces import Face, bounding_square
from formats.images import list_images, read_image
from formats.video_folders import videos_in
from formats.videos import read_frames, read_pictures
from tests.groupvit.test_data import only_test_set, tree
from tests.video_clip.support import write_video

STORED = np.full((64, 96, 3), 40, np.uint8)
STORED[:16, :24] = 255, 0, 0
STORED[-16:, :24] = 0, 0, 255


def turned(orientation):
    exif = Image.Exif()
    exif[274] = orientation
    return exif


def first_frame(path, short_side=64):
    return read_frames(path, lambda _: np.array([0]), short_side)[0].permute(1, 2, 0).numpy().astype(int)


@pytest.mark.parametrize("suffix", [".png", ".tif", ".jpg", ".webp"])
@pytest.mark.parametrize("orientation", range(10))
def test_every_orientation(tmp_path, suffix, orientation):
    path = (tmp_path / "a").with_suffix(suffix)
    Image.fromarray(STORED).save(path, exif=turned(orientation))
    with Image.open(path) as image:
        assert np.array_equal(read_image(path), ImageOps.exif_transpose(image))


def test_odd_metadata_hides_no_pixels(tmp_path):
    image = Image.fromarray(STORED)
    # Orientation 6, and a directory of GPS tags whose altitude is a signed fraction.
    tags = struct.pack("<IH" + 2 * "HHII" + "I", 8, 2, 274, 3, 1, 6, 0x8825, 4, 1, 38, 0)
    gps = struct.pack("<HHHIIIii", 1, 6, 10, 1, 56, 0, -33, 1)
    image.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "altitude.png", exif=b"Exif\0\0II*\0" + tags + gps)
    image.save(tmp_path / "headless.png", exif=b"Exif\0\0\0\x08\0\0" + bytes(8))
    info = PngImagePlugin.PngInfo()
    info.add(b"zTXt", b"note\0\0" + zlib.compress(bytes(2**21)))
    image.save(tmp_path / "long.png", pnginfo=info)
    (tmp_path / "checksum.png").write_bytes((tmp_path / "long.png").read_bytes().replace(b"note", b"mote"))
    for path in tmp_path.iterdir():
        assert np.array_equal(read_image(path), STORED), path


def test_what_pillow_reads_is_an_image_and_the_rest_is_counted(tmp_path, caplog):
    for name, kind in {"a.avif": "AVIF", "b": "JPEG", "c.download": "PNG", "d.GIF": "GIF"}.items():
        Image.fromarray(STORED).save(tmp_path / name, kind)
    tree(tmp_path, {"broken.jpg": "", "e.heic": "x", "notes.txt": "x"})
    (tmp_path / "loop").symlink_to(tmp_path)
    assert [path.name for path in list_images(tmp_path)] == ["a.avif", "b", "broken.jpg", "c.download", "d.GIF"]
    assert "2 files are left out as no images" in caplog.text


def test_a_mask_is_turned_like_its_photo(tmp_path):
    tree(tmp_path, {"classes.txt": "background\nred", "images/.keep": "", "masks/.keep": ""})
    Image.fromarray(STORED).save(tmp_path / "images/a.png", exif=turned(3))
    Image.fromarray((STORED[..., 0] == 255).astype(np.uint8)).save(tmp_path / "masks/a.png", exif=turned(3))
    pixels, labels = only_test_set(tmp_path)[0]
    assert np.array_equal(labels, pixels[..., 0] == 255) and labels[-1, -1]


def test_points_beside_the_upright_photo_are_refused(tmp_path):
    Image.fromarray(STORED).save(tmp_path / "a.jpg", exif=turned(6))
    points = np.array([[70.0, 10], [90, 50]])
    with pytest.raises(UserError, match=r"a\.jpg: most of its points lie outside the photo, which is 64 x 96"):
        Face(tmp_path / "a.jpg", points, bounding_square(points)).photo()


def write_stream(path, frame, prepare):
    with av.open(str(path), "w") as file:
        options = {"width": frame.width, "height": frame.height, "pix_fmt": frame.format.name, "options": {"crf": "2"}}
        stream = file.add_stream("libx264", 25, **options)
        prepare(stream)
        file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return path


def stored_frame():
    return av.VideoFrame.from_ndarray(STORED, "rgb24").reformat(format="yuv420p")


@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
@pytest.mark.parametrize("flips", [{}, {"hflip": True}, {"vflip": True}])
def test_a_display_matrix_turns_and_mirrors(tmp_path, degrees, flips):
    path = write_stream(tmp_path / "a.mp4", stored_frame(), lambda s: s.set_display_rotation(degrees, **flips))
    shown = np.flip(np.rot90(STORED, degrees // 90), [{"hflip": 1, "vflip": 0}[name] for name in flips])
    assert np.abs(first_frame(path) - shown).mean() < 3


@pytest.mark.parametrize(("degrees", "shape"), [(0, (64, 128)), (90, (128, 64))])
def test_stretched_pixels_are_made_square(tmp_path, degrees, shape):
    def prepare(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(4, 3)
        stream.set_display_rotation(degrees)

    assert first_frame(write_stream(tmp_path / "a.mp4", stored_frame(), prepare)).shape[:2] == shape


def test_hdr_is_shown_in_srgb(tmp_path):
    """By BT.2408, white is 58% of PQ's range, and BT.2020's primaries hold sRGB's red at these shares."""
    nits = 203 * np.array([[1, 1, 1], [0.6274, 0.0691, 0.0164]])
    power = (nits / 10000) ** (2610 / 16384)
    red, green, blue = (((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375).T
    luma = 0.2627 * red + 0.678 * green + 0.0593 * blue
    values = [64 + 876 * luma, 512 + 896 * (blue - luma) / 1.8814, 512 + 896 * (red - luma) / 1.4746]
    frame = av.VideoFrame(64, 32, "yuv420p10le")
    frame.colorspace = 9
    for plane, halves in zip(frame.planes, values, strict=True):
        row = np.resize(halves.round().repeat(plane.width // 2), plane.line_size // 2)
        plane.update(np.tile(row, plane.height).astype("<u2").tobytes())

    def prepare(stream):
        stream.codec_context.color_primaries = stream.codec_context.colorspace = 9
        stream.codec_context.color_trc = 16

    found = first_frame(write_stream(tmp_path / "a.mp4", frame, prepare), 32)[16, [16, 48]]
    assert np.abs(found - [[255, 255, 255], [255, 0, 0]]).max() < 24


def test_a_colour_matrix_that_ffmpeg_lacks_is_named(tmp_path):
    path = write_stream(tmp_path / "a.mp4", stored_frame(), lambda s: setattr(s.codec_context, "colorspace", 10))
    with pytest.raises(UserError, match=r"a\.mp4: FFmpeg cannot convert its colours \(matrix 10\)"):
        first_frame(path)


def test_only_one_series_of_pictures_is_frames(tmp_path):
    def count():
        return len(read_pictures(tmp_path, np.arange)[0])

    tree(tmp_path, {f"{kind}_{n:05}.jpg": "" for kind in ("img", "flow_x", "flow_y") for n in range(4)})
    assert count() == 4
    tree(tmp_path, {f"depth_{n}.png": "" for n in range(4)})
    with pytest.raises(UserError, match="could be those like depth_3.png or like img_00003.jpg"):
        count()


def test_what_ffmpeg_plays_is_a_video(tmp_path):
    video = write_video(tmp_path / "a.mp4", STORED[None].repeat(3, 0))
    for name in ("b.MTS", "c", "d.bin"):
        (tmp_path / name).write_bytes(video.read_bytes())
    Image.fromarray(STORED).save(tmp_path / "still.dat", "PNG")
    tree(tmp_path, {"read.nfo": "text\n" * 999, "notes.md": "x"})
    assert [path.name for path in videos_in(tmp_path)] == ["a.mp4", "b.MTS", "c", "d.bin"]


def test_a_large_argmax_is_taken_in_parts(monkeypatch):
    maps = torch.rand(2, 7, 5, 4, generator=torch.Generator().manual_seed(0))
    whole = torch.nn.functional.interpolate(maps, (10, 8), mode="bilinear").argmax(1)
    monkeypatch.setattr(resizing, "MAX_VALUES", 2 * 3 * 80)
    assert torch.equal(resizing.enlarged_argmax(maps, (10, 8)), whole)
