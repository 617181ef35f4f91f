"""Chosen frames of a video: a file that FFmpeg reads, or a folder of pictures."""

import bisect
import contextlib
import functools
import itertools
import math
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from formats.errors import UserError, as_user_error, import_optional, require
from formats.files import atomic_write, list_files
from formats.images import IMAGE_SUFFIXES, MAX_PIXELS, is_image, read_image

# These count as videos even when they are broken. Any other file counts if FFmpeg finds moving pictures in it.
VIDEO_SUFFIXES = {".mp4", ".avi", ".webm", ".mkv", ".mov", ".m4v", ".mpg", ".mpeg", ".wmv", ".flv", ".ogv", ".gif"}
VIDEO_SUFFIXES |= {".mts", ".m2ts", ".ts", ".3gp", ".3g2", ".vob", ".mxf", ".asf", ".dv", ".y4m"}
HDR_TRANSFERS = (16, 18)  # FFmpeg's numbers for PQ and HLG
WIDE_PRIMARIES = (9, 11, 12)  # and for BT.2020 and the two P3
TIMED_CODECS = ("h264", "hevc", "vp9", "libdav1d")  # those with one frame to a packet
Chooser = Callable[[int], np.ndarray]  # the number of frames in a video -> the indices that are wanted


class Picture(NamedTuple):
    pixels: np.ndarray  # (h, w, 3) upright RGB
    pixel_shape: float = 1  # a pixel's width over its height, which DV and broadcast video stretch

    @property
    def size(self) -> tuple[int, int]:
        """Width and height as shown. A slight stretch is left by rounding, and published scores ignore it."""
        height, width = self.pixels.shape[:2]
        return round(width * self.pixel_shape) if abs(self.pixel_shape - 1) > 0.02 else width, height


def spaced_frames(count: int, frames: int, phase: float | np.ndarray) -> np.ndarray:
    """One frame from each of `frames` equal parts of a video, at `phase`, from 0 to 1, within the part."""
    return ((np.arange(frames) + phase) * count / frames).astype(int)


def open_video(path: Path) -> tuple[Any, Any]:
    """The container and its video stream."""
    container = import_optional("av", "video").open(str(path.absolute()))  # or a colon would make it a URL
    stream = container.streams.best("video")
    require(stream and stream.codec_context, f"{path}: has no video stream that can be decoded")
    codec = stream.codec_context
    is_allowed = codec.width * codec.height <= MAX_PIXELS
    require(is_allowed, f"{path}: its frames are past the limit of {MAX_PIXELS:,} pixels")
    codec.thread_type = "AUTO"
    codec.thread_count = torch.get_num_threads()
    return container, stream


def is_video(path: str) -> bool:
    suffix = os.path.splitext(path)[1].lower()
    if suffix in VIDEO_SUFFIXES:
        return True
    if suffix in IMAGE_SUFFIXES or not os.path.isfile(path):
        return False
    av = import_optional("av", "video")
    with contextlib.suppress(UserError, av.FFmpegError):
        container, stream = open_video(Path(path))
        with container:  # FFmpeg also opens still pictures, songs with a cover, playlists, and text as terminal art
            is_other = re.fullmatch(r"image2|.*_pipe|tty|bin|xbin|adf|idf|hls|dash|concat", container.format.name)
            return not is_other and av.stream.Disposition.attached_pic not in stream.disposition
    return False


def is_film(path: Path) -> bool:
    """For a script that takes photos too, and so reads a GIF as one."""
    return path.suffix.lower() in VIDEO_SUFFIXES - IMAGE_SUFFIXES


def read_timestamps(path: Path, container: Any, stream: Any) -> tuple[list[Any], list[Any]]:
    """Of the frames and of the keyframes. Headers miscount, but packets are cheap to read."""
    kind = container.format.name
    times = []
    keyframes = []
    ends = defaultdict(list)  # of the packets, by stream
    is_cut = False
    for packet in container.demux():
        ends[packet.stream_index].append((packet.pts or packet.dts or 0) + (packet.duration or 0))
        if packet.is_corrupt:
            is_cut = True
        elif packet.stream_index == stream.index and packet.size:
            if packet.is_keyframe:
                keyframes.append(packet.pts)
            if not (packet.is_discard or (packet.size == 1 and kind == "avi")):  # AVI's mark of a dropped frame
                times.append(packet.pts)
    if is_cut:
        require(len(times) >= 0.9 * stream.frames, f"{path}: ends after {len(times)} of {stream.frames} frames")
    # A file that is cut between packets decodes without complaint. Only these formats state their length.
    if kind.startswith(("mov", "matroska", "avi", "flv")):
        seconds = [max(ends[index]) * (container.streams[index].time_base or 0) for index in ends]
        reached = float(max(seconds, default=0))
        stated = float(stream.frames * stream.time_base) if kind == "avi" else (container.duration or 0) / 1e6
        require(reached >= 0.9 * stated - 0.25, f"{path}: ends after {reached:.1f} of {stated:.1f} seconds")
    return times, keyframes


def can_seek(container: Any, codec: Any, times: Sequence[Any], keyframes: Sequence[Any]) -> bool:
    """Only these containers store display times, and files converted from AVI have lost theirs."""
    is_timed = container.format.name.startswith(("mov", "matroska")) and codec.name in TIMED_CODECS
    if not (is_timed and times and keyframes) or None in (*times, *keyframes) or len(set(times)) < len(times):
        return False
    return min(keyframes) <= min(times) and not (codec.has_b_frames and times == sorted(times))


def decode_by_time(container: Any, stream: Any, times: Sequence[int], keyframes: Sequence[int]) -> list[Any] | None:
    """The frames with these ascending timestamps, decoding little else. None if the timestamps prove unsound."""
    codec = stream.codec_context
    found = []
    for keyframes_before, group in itertools.groupby(times, key=lambda time: bisect.bisect_right(keyframes, time)):
        wanted = list(group)
        latest = -math.inf
        container.seek(keyframes[max(keyframes_before - 1, 0)], stream=stream)
        for packet in container.demux(stream):
            if packet.is_corrupt:
                continue
            if codec.name == "h264":  # elsewhere, a "non-reference" frame may still be referred to
                codec.skip_frame = "DEFAULT" if packet.pts in wanted else "NONREF"
            for frame in packet.decode():
                if frame.pts is None or frame.pts <= latest:
                    return None
                latest = frame.pts
                if latest in wanted:
                    found.append(frame)
            if latest >= wanted[-1]:
                break
    return found if len(found) == len(times) else None


def decode_all(path: Path) -> Iterator[Any]:
    with as_user_error(path, import_optional("av", "video").FFmpegError):
        container, stream = open_video(path)
        with container:
            for packet in container.demux(stream):
                if not packet.is_corrupt:
                    yield from packet.decode()


def decode_in_order(path: Path, wanted: set[int]) -> tuple[list[Any], int]:
    """The frames with these indices, and the number of all frames."""
    found = []
    count = 0
    for frame in decode_all(path):
        if count in wanted:
            found.append(frame)
        count += 1
    return found, count


class Timing(NamedTuple):
    starts: np.ndarray  # of each frame, in seconds from the first
    duration: float
    pixel_shape: float


def read_timing(path: Path) -> Timing:
    """From the packets, without decoding them."""
    with as_user_error(path, import_optional("av", "video").FFmpegError):
        container, stream = open_video(path)
        with container:
            times = read_timestamps(path, container, stream)[0]
            require(times, f"{path}: has no frames")
            interval = 1 / float(stream.average_rate or stream.guessed_rate or 25)
            starts = np.arange(len(times)) * interval
            if None not in times and len(set(times)) == len(times):
                starts = (np.sort(times) - min(times)) * float(stream.time_base)
            return Timing(starts, starts[-1] + interval, float(stream.sample_aspect_ratio or 1))


def play(path: Path) -> Iterator[tuple[float, Image.Image]]:
    """Every frame as it is shown, and its time in seconds. Only one is held."""
    timing = read_timing(path)
    later = itertools.count(timing.duration, timing.duration / len(timing.starts))  # a packet may hold two frames
    pictures = as_displayed(decode_all(path), timing.pixel_shape, path)
    for seconds, picture in zip(itertools.chain(timing.starts.tolist(), later), pictures, strict=False):
        yield seconds, Image.fromarray(np.ascontiguousarray(picture.pixels)).resize(picture.size)


@contextlib.contextmanager
def video_writer(path: Path) -> Iterator[Callable[[float, Image.Image], None]]:
    """A function that adds a picture, at a time in seconds, to an H.264 file."""
    av = import_optional("av", "video")
    tick = Fraction(1, 90_000)
    with atomic_write(path) as file, av.open(file, "w", "mp4") as container:
        stream = container.add_stream("h264", options={"preset": "veryfast"}, time_base=tick)

        def write(seconds: float, picture: Image.Image) -> None:
            codec = stream.codec_context
            if not codec.is_open:
                codec.width, codec.height = (side + side % 2 for side in picture.size)  # H.264 needs even sides
            frame = av.VideoFrame.from_ndarray(np.asarray(picture), "rgb24")
            frame.pts = round(seconds / tick)
            frame.time_base = tick
            container.mux(stream.encode(frame))

        yield write
        container.mux(stream.encode())


def decode_video(path: Path, choose: Chooser) -> tuple[np.ndarray, list[Any], float]:
    """The chosen indices, which count frames as the decoder does; each distinct one's frame; the pixels' shape."""
    with as_user_error(path, import_optional("av", "video").FFmpegError):
        container, stream = open_video(path)
        with container:
            pixel_shape = float(stream.sample_aspect_ratio or 1)
            times, keyframes = read_timestamps(path, container, stream)
            count = len(times)
            if can_seek(container, stream.codec_context, times, keyframes):
                indices = choose(count)
                wanted = np.sort(times)[np.unique(indices)].tolist()
                if frames := decode_by_time(container, stream, wanted, sorted(keyframes)):
                    return indices, frames, pixel_shape
        for _ in range(2):  # again, if packets and frames differ in number
            require(count, f"{path}: has no frames")
            indices = choose(count)
            frames, decoded = decode_in_order(path, set(indices.flat))
            if decoded == count:
                return indices, frames, pixel_shape
            count = decoded
    raise UserError(f"{path}: decodes to another number of frames each time")


def is_flow(name: str) -> bool:
    """Whether a picture is optical flow, as TSN and mmaction2 name it."""
    return bool(re.match(r"flow|[xy]_\d+\.", name, re.IGNORECASE))


def list_frames(folder: Path) -> list[Path]:
    """Its pictures in numerical order. They must be one series, such as img_1.jpg, img_2.jpg, or have no pattern."""
    files = [file for file in list_files(folder) if not is_flow(file.name) and is_image(file)]
    require(files, f"{folder}: a folder, but it holds no frames")
    series = {(file.parent, re.sub(r"\d+", "", file.stem)): file for file in files}
    if 1 < len(series) <= len(files) / 2:
        first, second, *_ = (file.relative_to(folder) for file in series.values())
        raise UserError(f"{folder}: its frames could be those like {first} or like {second}; keep one series in it")
    return sorted(files, key=lambda file: re.sub(r"\d+", lambda digits: digits[0].zfill(20), file.name))  # 2 before 10


@functools.lru_cache(maxsize=4)
def _srgb_filter(source: str) -> Any:
    """Kept, since FFmpeg takes over a second to make its table of colours."""
    graph = import_optional("av.filter", "video").Graph()
    graph.threads = 1  # threads would not survive a loader's fork
    scale = graph.add("scale", "out_transfer=iec61966-2-1:out_primaries=bt709")
    graph.link_nodes(graph.add("buffer", source), scale, graph.add("format", "rgb24"), graph.add("buffersink"))
    graph.configure()
    return graph


def to_srgb(frame: Any, converter: Any) -> np.ndarray:
    """(h, w, 3). PyAV's converter applies the frame's matrix, but neither its transfer curve nor its primaries."""
    if frame.color_trc not in HDR_TRANSFERS and frame.color_primaries not in WIDE_PRIMARIES:
        return converter.reformat(frame, format="rgb24", threads=1).to_ndarray()
    layout = f"video_size={frame.width}x{frame.height}:pix_fmt={frame.format.name}:time_base=1"
    graph = _srgb_filter(f"{layout}:colorspace={frame.colorspace}:range={frame.color_range}")
    graph.push(frame)
    return graph.pull().to_ndarray()


def as_displayed(frames: Iterable[Any], pixel_shape: float, path: Path) -> Iterator[Picture]:
    """In sRGB, and turned and mirrored by the display matrix, whose rows say where the stored x and y go."""
    av = import_optional("av", "video")
    converter = av.video.reformatter.VideoReformatter()
    frames = iter(frames)
    first = next(frames, None)
    if first is None:
        raise UserError(f"{path}: has no frames")
    matrix = first.side_data.get("DISPLAYMATRIX")
    (x_to_x, x_to_y), (y_to_x, y_to_y) = np.frombuffer(matrix, np.int32).reshape(3, 3)[:2, :2] if matrix else np.eye(2)
    for frame in itertools.chain([first], frames):
        with as_user_error(f"{path}: FFmpeg cannot convert its colours (matrix {frame.colorspace})", av.FFmpegError):
            pixels = to_srgb(frame, converter)
        if abs(x_to_y) > abs(x_to_x):
            yield Picture(pixels.swapaxes(0, 1)[:: int(np.sign(x_to_y)), :: -1 if y_to_x < 0 else 1], 1 / pixel_shape)
        else:
            yield Picture(pixels[:: -1 if y_to_y < 0 else 1, :: -1 if x_to_x < 0 else 1], pixel_shape)


def read_pictures(path: Path, choose: Chooser) -> tuple[np.ndarray, Iterator[Picture]]:
    """The chosen indices, and each distinct one's picture, in order."""
    if path.is_dir():
        files = list_frames(path)
        indices = choose(len(files))
        return indices, (Picture(np.array(read_image(files[index]))) for index in np.unique(indices))
    indices, frames, pixel_shape = decode_video(path, choose)
    return indices, as_displayed(frames, pixel_shape, path)


def resize(frames: Tensor, height: int, width: int) -> Tensor:
    """Without antialiasing, like the authors' OpenCV: their weights expect it."""
    return frames if frames.shape[2:] == (height, width) else F.interpolate(frames, (height, width), mode="bilinear")


def read_frames(path: Path, choose: Chooser, short_side: int) -> Tensor:
    """The chosen frames of a video file or a folder of pictures, upright and resized: (..., 3, h, w) uint8."""
    return stack_pictures(path, *read_pictures(path, choose), short_side)


def stack_pictures(path: Path, indices: np.ndarray, pictures: Iterable[Picture], short_side: int) -> Tensor:
    """There is a picture for each distinct index."""
    frames: list[Tensor] = []
    for picture in pictures:
        if not frames:
            width, height = picture.size
            require(max(height, width) <= 20 * min(height, width), f"{path}: {width} x {height} is narrower than 20:1")
            factor = short_side / min(height, width)
            size = int(height * factor + 0.5), int(width * factor + 0.5)
        pixels = torch.from_numpy(np.ascontiguousarray(picture.pixels))[None].permute(0, 3, 1, 2)
        frames.append(resize(pixels, *size)[0].permute(1, 2, 0))  # channels stay last, where resizing is fast
    places = np.searchsorted(np.unique(indices), indices)
    return torch.stack([frames[place] for place in places.flat]).unflatten(0, indices.shape).movedim(-1, -3)
