"""Decoding, frame choice and augmentation."""

import random
import wave
from unittest import mock

import av
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision.transforms.v2 import functional as tv

import common
import train_video_clip as video
from formats.action_lists import VideoSet
from formats.errors import UserError
from formats.videos import decode_video, read_frames
from tests.support import SHARED
from tests.video_clip.support import config, decode_all, numbered_frames, write_video

REAL = SHARED / "data/actions/videos"


def assert_decodes_like_the_plain_way(path):
    """Returns the number of frames."""
    everything = decode_all(path)
    counts = []
    for seed, size in enumerate([1, 3, 8, 40]):

        def choose(count, seed=seed, size=size):
            counts.append(count)
            return np.random.RandomState(seed).randint(count, size=size)

        frames = read_frames(path, choose, min(everything.shape[1:3]))
        assert counts[-1] == len(everything)
        np.testing.assert_array_equal(frames.movedim(1, -1), everything[choose(len(everything))])
    return len(everything)


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        ("pyramid.mp4", "libx264", {"x264-params": "bframes=3:b-adapt=0:keyint=250"}),
        ("short_runs.mov", "libx264", {"x264-params": "bframes=2:b-adapt=0:keyint=10"}),
        ("open_runs.mp4", "libx264", {"x264-params": "bframes=3:b-adapt=0:keyint=11:open-gop=1"}),
        ("open_runs.mkv", "libx264", {"x264-params": "bframes=3:b-adapt=0:keyint=11:open-gop=1"}),
        ("refresh.mp4", "libx264", {"x264-params": "intra-refresh=1:keyint=10"}),
        ("h264.avi", "libx264", {"x264-params": "bframes=3:b-adapt=0:keyint=20"}),
        ("hevc.mp4", "libx265", {"x265-params": "keyint=12:log-level=none"}),
        ("vp9.webm", "libvpx-vp9", {"g": "16"}),
        ("vp8.webm", "libvpx", {}),
        ("mpeg4.avi", "mpeg4", {"bf": "2"}),
        ("a:b.mpg", "mpeg1video", {"bf": "2"}),
        ("moving.gif", "gif", {}),
    ],
)
def test_each_format_gives_the_frames_of_a_plain_decode(tmp_path, name, codec, options):
    assert assert_decodes_like_the_plain_way(write_video(tmp_path / name, numbered_frames(61), codec, options)) == 61


def test_tags_that_are_not_utf8_as_in_hmdb51(tmp_path):
    path = write_video(tmp_path / "a.avi", numbered_frames(5), "mpeg4")
    assert b"Lavf" in path.read_bytes()  # the name of the software
    path.write_bytes(path.read_bytes().replace(b"Lavf", b"L\xe9\xff\xfe"))
    assert assert_decodes_like_the_plain_way(path) == 5


@pytest.mark.parametrize(("name", "codec"), [("a.mp4", "libx264"), ("a.webm", "libvpx-vp9")])
def test_timestamps_spare_a_second_pass(tmp_path, monkeypatch, name, codec):
    path = write_video(tmp_path / name, numbered_frames(61), codec, {"g": "16"})
    monkeypatch.setattr(av, "open", mock.Mock(wraps=av.open))
    assert len(decode_video(path, lambda count: video.view_frames(count, 4, 2))[1]) == 8
    assert av.open.call_count == 1


def test_variable_rate_trimmed_and_single_frame_videos(tmp_path):
    frames = numbered_frames(40)
    uneven = write_video(tmp_path / "uneven.mp4", frames, times=np.cumsum(np.arange(40) % 7 + 1).tolist())
    assert assert_decodes_like_the_plain_way(uneven) == 40
    trimmed = write_video(tmp_path / "trimmed.mp4", frames, times=range(-9, 31))  # an edit list hides the first nine
    assert assert_decodes_like_the_plain_way(trimmed) == 31
    assert assert_decodes_like_the_plain_way(write_video(tmp_path / "one.mp4", frames[:1])) == 1


def test_a_copy_from_avi_whose_timestamps_are_in_decoding_order(tmp_path):
    source = write_video(tmp_path / "a.avi", numbered_frames(40), options={"x264-params": "bframes=3:b-adapt=0"})
    with av.open(str(source)) as reader, av.open(str(tmp_path / "a.mp4"), "w") as writer:
        stream = writer.add_stream_from_template(reader.streams.video[0])
        for number, packet in enumerate(packet for packet in reader.demux() if packet.size):
            packet.stream = stream
            packet.pts = packet.dts = number
            writer.mux(packet)
    assert assert_decodes_like_the_plain_way(tmp_path / "a.mp4") == 40


@pytest.mark.skipif(not REAL.is_dir(), reason="needs the real clips")
def test_real_files():
    patterns = "soEc*", "ZQV4*", "v_Apply*.avi", "v_Tennis*", "*.mpg", "Golf*"
    counts = [assert_decodes_like_the_plain_way(next(REAL.glob(pattern))) for pattern in patterns]
    assert counts == [108, 300, 123, 77, 151, 89]


def test_a_rotated_video_is_upright(tmp_path):
    frames = numbered_frames(3)
    path = write_video(tmp_path / "phone.mp4", np.rot90(frames, -1, (1, 2)).copy(), options={"crf": "0"}, rotation=90)
    upright = read_frames(path, np.arange, 48).movedim(1, -1).numpy()
    assert np.abs(upright - frames.astype(int)).mean() < 2


def test_a_folder_of_frames_is_read_in_numerical_order(tmp_path):
    frames = numbered_frames(12)
    for number, frame in enumerate(frames):
        Image.fromarray(frame).save(tmp_path / f"frame{number}.PNG")
    (tmp_path / "notes.txt").write_text("no frame")
    np.testing.assert_array_equal(read_frames(tmp_path, np.arange, 48).movedim(1, -1), frames)


def test_broken_files_are_named(tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (30, 48, 64, 3), dtype=np.uint8)
    whole = write_video(tmp_path / "whole.mp4", noise).read_bytes()
    streamable = write_video(tmp_path / "whole.mp4", noise, container_options={"movflags": "faststart"}).read_bytes()
    contents = {"empty": b"", "text": b"<html>", "cut": whole[:-2000], "half": streamable[: len(streamable) // 2]}
    for name, content in contents.items():
        (tmp_path / f"{name}.mp4").write_bytes(content)
    with wave.open(str(tmp_path / "sound.mp4"), "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(bytes(1600))
    for name in [*contents, "sound", "absent"]:
        with pytest.raises(UserError, match=f"{name}.mp4: "):
            read_frames(tmp_path / f"{name}.mp4", np.arange, 48)
    (tmp_path / "nearly.mp4").write_bytes(streamable[:-20])
    assert len(read_frames(tmp_path / "nearly.mp4", np.arange, 48)) == 29


@given(st.integers(1, 400), st.integers(1, 32), st.integers(1, 4))
def test_chosen_frames_exist_and_span_the_video(count, frames, views):
    np.random.seed(count)
    chosen = video.view_frames(count, frames, views)
    drawn = video.training_frames(count, frames)
    assert (chosen.shape, drawn.shape) == ((views, frames), (frames,))
    assert min(chosen.min(), drawn.min()) >= 0
    assert max(chosen.max(), drawn.max()) < count
    assert chosen[:, -1].min() >= count - count / frames - 1
    assert count < frames * views or len(np.unique(chosen)) == frames * views


def test_training_sees_the_end_of_a_short_video():
    np.random.seed(0)
    assert set(np.concatenate([video.training_frames(31, 16) for _ in range(50)])) == set(range(31))


def test_crops_are_the_papers():
    random.seed(0)
    crops = {tuple((s.start, s.stop - s.start) for s in video.draw_crop(256, 341, 224)) for _ in range(2000)}
    sides = {(height, width) for (_, height), (_, width) in crops}
    assert len(sides) == 10
    assert {height for height, _ in sides} == {256, 224, 192, 168}
    corners = {(top, left) for (top, height), (left, width) in crops if (height, width) == (192, 224)}
    assert corners == {(0, 0), (0, 116), (64, 0), (64, 116), (32, 58)}


def test_colours_are_torchvisions_in_every_order():
    common.seed_host(0)
    blends, hues = video.draw_colours(config("frames=200", "colour_jitter=1", "grey=0"))
    frames = torch.randint(256, (200, 3, 8, 8), dtype=torch.uint8)
    frames[..., 0, 0] = 99  # a grey pixel
    frames[:, 1, 0, 1] = frames[:, 2, 0, 1]  # one with equal green and blue
    changed = video.change_colours(frames.flatten(2), blends, hues).view(frames.shape)
    orders = set()
    for frame, steps, hue, ours in zip(frames / 255, blends.tolist(), hues.tolist(), changed / 255, strict=True):
        order = []
        for number, (factor, grey, mean) in enumerate(steps):
            if number == 3:
                order.append((tv.adjust_hue, hue))
            if grey:
                order.append((tv.adjust_saturation, factor))
            elif mean:
                order.append((tv.adjust_contrast, factor))
            elif factor != 1:
                order.append((tv.adjust_brightness, factor))
        for adjust, amount in order:
            frame = adjust(frame, amount)
        orders.add(tuple(adjust for adjust, _ in order))
        torch.testing.assert_close(ours, frame, rtol=0, atol=2e-4)  # torchvision's luma has 0.2989 for 0.299
    assert len(orders) == 24
    assert 0.09 < hues.abs().max() <= 0.1


def test_grey_and_untouched_clips():
    frames = torch.randint(256, (2, 3, 64), dtype=torch.uint8)
    plain, grey = (video.draw_colours(config("frames=2", "colour_jitter=0", f"grey={share}")) for share in (0, 1))
    torch.testing.assert_close(video.change_colours(frames, *plain), frames.float(), rtol=0, atol=1e-3)
    expected = tv.rgb_to_grayscale(frames[..., None].float(), 3)[..., 0]
    torch.testing.assert_close(video.change_colours(frames, *grey), expected, rtol=0, atol=0.03)


@pytest.mark.parametrize("off", ["mixup_alpha=0", "cutmix_alpha=0"])
def test_a_target_is_each_clips_share_of_the_pixels(off):
    """Clip i is 1 in channel i, so a mixed clip's mean is its target."""
    clips = torch.eye(10)[:, None, :, None, None].expand(10, 2, 10, 32, 32)
    times_mixed = 0
    for seed in range(20):
        common.seed_host(seed)
        draws = torch.stack([video.draw_mix(config(off), 32) for _ in clips])
        mixed, targets = video.mix(clips, torch.eye(10), draws, group=4)
        torch.testing.assert_close(mixed.mean((1, 3, 4)), targets)
        torch.testing.assert_close(targets.sum(0), torch.ones(10))  # the partners are a permutation
        assert not targets[~torch.block_diag(*(torch.ones(n, n) for n in (4, 4, 2))).bool()].any()
        assert torch.equal(mixed[:, 0], mixed[:, 1])
        assert (set(mixed.unique().tolist()) <= {0, 1}) == (off == "mixup_alpha=0" or bool(targets.trace() == 10))
        if targets.trace() < 10:
            times_mixed += 1
    assert times_mixed > 15


def test_what_is_mirrored(tmp_path):
    cfg = config("frames=1")
    assert not video.may_mirror(["Closing something", "Moving something up"], cfg)
    assert not video.may_mirror(["SwipeLeft", "swipe_right", "wave"], cfg)
    assert video.may_mirror(["leftovers", "doing it right", "wave"], cfg)
    assert video.may_mirror(["left", "right"], config("mirror=true"))
    ramp = np.broadcast_to(np.arange(0, 256, 4, dtype=np.uint8)[:, None], (3, 48, 64, 3)).copy()
    videos = VideoSet(["a"], [write_video(tmp_path / "ramp.mp4", ramp)], [0], [])
    for mirror in (False, True):
        common.seed_host(0)
        clips = [video.TrainingClips(videos, cfg, 32, mirror)[0].clips for _ in range(12)]
        assert {bool(clip[0, 0, 0, 0] > clip[0, 0, 0, -1]) for clip in clips} == {False, mirror}
