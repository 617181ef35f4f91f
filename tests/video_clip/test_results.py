"""Long videos, the files on mistakes, and the halves of base-to-novel."""

import csv
import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import demo
import train_video_clip as video
from formats import video_parts
from formats.action_lists import VideoSet
from formats.errors import UserError
from formats.video_results import Report
from tests.support import checkpoint, metrics
from tests.video_clip.support import call, decode_all, numbered_frames, tiny_arguments, write_video


def predict(clips, output, *arguments, opts=()):
    call("--predict", *arguments, *tiny_arguments(clips, output, "segment_seconds=1", *opts))
    return json.loads((output / "predictions.json").read_text())


def parts_of(path, seconds):
    return list(video_parts.read_parts(0, path, seconds, lambda n: video.view_frames(n, 2, 1), 48, lambda x: x))


@pytest.mark.parametrize(("name", "codec"), [("a.mp4", "libx264"), ("a.avi", "mpeg4")])
def test_parts_have_their_own_frames_from_one_pass(tmp_path, monkeypatch, name, codec):
    path = write_video(tmp_path / name, numbered_frames(72), codec)
    passes = []
    decode = video_parts.decode_all
    monkeypatch.setattr(video_parts, "decode_all", lambda path: passes.append(path) or decode(path))
    parts = parts_of(path, 1)
    np.testing.assert_allclose([(part.start, part.end) for part in parts], [(0, 0.96), (0.96, 1.92), (1.92, 2.88)])
    frames = torch.cat([part.views[0] for part in parts]).permute(0, 2, 3, 1)
    np.testing.assert_array_equal(frames, decode_all(path)[6::12])
    assert len(passes) == 1 and sum(len(part.stills) for part in parts) == 6
    assert [len(parts_of(path, seconds)) for seconds in (0, 2, 1.9, 1e-9)] == [1, 1, 2, 72]


def test_a_span_without_frames_shows_the_one_before(tmp_path):
    path = write_video(tmp_path / "a.mkv", numbered_frames(4), times=[0, 1, 73, 74])
    middle = parts_of(path, 1)[1]
    np.testing.assert_array_equal(middle.views[0].permute(0, 2, 3, 1), decode_all(path)[[1, 1]])


@pytest.mark.parametrize("workers", [0, 2])
def test_a_long_video_is_the_mean_of_its_parts(clips, tmp_path, workers):
    (folder := tmp_path / "videos").mkdir()
    frames = numbered_frames(75)
    lossless = {"qp": "0"}
    write_video(folder / "a.mp4", frames, options=lossless)
    (folder / "b.mp4").write_text("broken")
    for number in range(3):
        write_video(folder / f"c{number}.mp4", frames[25 * number :][:25], options=lossless)
    with pytest.raises(UserError, match="1 of 5 inputs failed"):
        predict(clips, tmp_path, folder, "--features", "--classes", "rising", "falling", opts=[f"workers={workers}"])
    long, broken, *short = json.loads((tmp_path / "predictions.json").read_text())
    assert [(segment["start"], segment["end"]) for segment in long["segments"]] == [(0, 1), (1, 2), (2, 3)]
    shares = [row["probabilities"]["rising"] for row in short]
    assert len(set(shares)) == 3 and broken.keys() == {"file", "error"}
    assert [segment["probabilities"]["rising"] for segment in long["segments"]] == pytest.approx(shares, abs=1e-5)
    assert long["probabilities"]["rising"] == pytest.approx(np.mean(shares), abs=1e-5)
    assert Image.open(long["timeline"]).width > 800 and "timeline" not in short[0]
    features, of_segments = (np.load(tmp_path / name) for name in ("features.npy", "segment_features.npy"))
    assert np.isnan(features).any(1).tolist() == [False, True, False, False, False]
    np.testing.assert_allclose(of_segments, 2 * [*features[2:]], atol=1e-5)
    model = video.load(clips / "clip.pt", "video_clip_demo", f"tokenizer={clips}", "frames=2", "segment_seconds=1")
    assert video.recognise(model, str(folder / "a.mp4"), ["rising", "falling"]) == pytest.approx(long["probabilities"])


def test_features_need_no_classes(clips, tmp_path):
    (row,) = predict(clips, tmp_path, write_video(tmp_path / "a.mp4", numbered_frames(50)), "--features")
    assert row["segments"] == [{"start": 0, "end": 1}, {"start": 1, "end": 2}] and "probabilities" not in row
    np.testing.assert_allclose(np.linalg.norm(np.load(tmp_path / "segment_features.npy"), axis=1), [1, 1], 1e-5)


@pytest.mark.parametrize("count", [5, 400])
def test_mistakes_come_first_and_names_stay_text(tmp_path, count):
    classes = ["=SUM(A1)", "b", "c", *map(str, range(3, count))]
    probabilities = np.zeros((4, count))
    probabilities[:, :3] = [(0.4, 0.3, 0.3), (0.2, 0.8, 0), (0.45, 0.55, 0), (0, 0.5, 0.5)]
    videos = VideoSet(classes, [tmp_path / f"{number}.mp4" for number in range(4)], [0, 0, 0, 1], [])
    line = Report(tmp_path).add("", videos, probabilities, {})
    assert line == "most confused: =SUM(A1) as b (2 of 3); b as c (1 of 1)"
    rows = list(csv.DictReader((tmp_path / "samples.csv").read_text().splitlines()))
    found = [(row["file"][-5], row["truth"], row["prediction"], float(row["error"])) for row in rows]
    text = "'=SUM(A1)"
    assert found == [("1", text, "b", 0.6), ("2", text, "b", 0.1), ("3", "b", "c", 0), ("0", text, text, -0.1)]
    table = list(csv.reader((tmp_path / "confusion.csv").read_text().splitlines()))
    assert len(table) == count + 1 and table[1][:4] == [text, "1", "2", "0"]
    assert max(Image.open(tmp_path / "confusion.png").size) < 1000


def test_the_most_frequent_half_of_own_classes_is_the_base(clips, tmp_path):
    data = shutil.copytree(clips, tmp_path / "data")
    classes = sorted(demo.ACTIONS)
    for name in classes[::2]:
        (data / "train" / name / "0.mp4").unlink()
    halves = "labels=base_labels.csv", "novel_labels=novel_labels.csv"  # as the recipes have them
    call(*tiny_arguments(data, tmp_path / "run", *halves, "max_steps=1"))
    assert checkpoint(tmp_path / "run")["classes"] == classes[1::2]
    by_class = json.loads((tmp_path / "run/per_class.json").read_text())
    assert (list(by_class["top1"]), list(by_class["novel_top1"])) == (classes[1::2], classes[::2])
    call("--eval", *tiny_arguments(data, tmp_path / "untrained", *halves))
    assert list(json.loads((tmp_path / "untrained/per_class.json").read_text())["top1"]) == classes[1::2]
    shutil.rmtree(data / "train")
    call("--eval", "--weights", tmp_path / "run/last.pt", "--output", tmp_path / "scores")
    assert metrics(tmp_path / "scores")["hm"] == metrics(tmp_path / "run")["hm"]
    assert len((tmp_path / "scores/samples.csv").read_text().splitlines()) == 1 + 12
