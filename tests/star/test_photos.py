"""--predict on whole photos and videos."""

import av
import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from scipy import ndimage

import train_star as star
from formats import videos
from formats.errors import UserError
from formats.face_crops import bounding_square, overlap
from formats.face_detector import Detector, load_detector
from formats.faces import read_pts
from formats.images import in_batches, read_image
from tests.star.support import call, config, predictions
from tests.support import SHARED

PHOTOS = SHARED / "data/photos"
needs_photos = pytest.mark.skipif(not PHOTOS.is_dir(), reason="needs the 300-W sample and YuNet")


def scene(*squares):
    """Each face is a white square: its centre x, centre y and side."""
    picture = Image.new("RGB", (201, 121))
    for x, y, side in squares:
        ImageDraw.Draw(picture).rectangle((x - side / 2, y - side / 2, x + side / 2, y + side / 2), "white")
    return picture


class Corners(torch.nn.Module):
    """Stands in for a network: its two points are the top left and bottom right of what is white."""

    def __init__(self, *opts):
        super().__init__()
        self.cfg = config("own_points", "points=2", "edges=[[0,1]]", "crop=points", "margin=0.5", *opts)
        self.unused = torch.nn.Parameter(torch.zeros(1))
        self.batches = []

    def forward(self, images):
        self.batches.append(len(images))
        steps = torch.arange(images.shape[2])
        diagonal = torch.stack([-(steps + steps[:, None]), steps + steps[:, None]])
        logits = torch.where(images[:, :1] > 0, 3.0 * diagonal, -1e4)
        return [{"fused": logits.flatten(2).softmax(2).view(logits.shape)}]


def find_white(photo, known=()):
    """Stands in for the detector, and like it is a little off."""
    parts = ndimage.find_objects(ndimage.label(np.asarray(photo)[..., 0] > 127)[0])
    return [(bounding_square(np.array([(x.start, y.start), (x.stop, y.stop)])) + 3, 0.9) for y, x in parts]


@pytest.fixture
def predict(monkeypatch, tmp_path):
    def run(model, *arguments, detector=find_white):
        monkeypatch.setattr(star, "build_model", lambda _: model)
        monkeypatch.setattr(star, "load_detector", lambda _: detector)
        torch.save({}, tmp_path / "none.pt")
        flags = ["--config", "own_points", "--weights", tmp_path / "none.pt", "--output", tmp_path / "out"]
        call(*flags, "--predict", *arguments)
        return predictions(tmp_path / "out")

    return run


def test_every_face_of_a_folder(predict, tmp_path):
    (tmp_path / "photos").mkdir()
    scene((40, 30, 20), (140, 60, 50)).save(tmp_path / "photos/a.png")
    scene().save(tmp_path / "photos/b.png")
    (tmp_path / "photos/c.png").write_text("broken")
    scene((100, 60, 40)).save(tmp_path / "photos/d.png")
    model = Corners()
    with pytest.raises(UserError, match="1 of 4 inputs failed"):
        predict(model, tmp_path / "photos")
    two, none, broken, one = predictions(tmp_path / "out")
    assert model.batches[0] == 3  # over photos
    truth = [[[115, 35], [165, 85]], [[30, 20], [50, 40]]]
    np.testing.assert_allclose([face["landmarks"] for face in two["faces"]], truth, atol=1)
    np.testing.assert_allclose([face["box"] for face in two["faces"]], np.reshape(truth, (2, 4)), atol=2)
    assert two["landmarks"] == two["faces"][0]["landmarks"] and two["settled"]
    assert (none["faces"], none["landmarks"]) == ([], None)
    assert broken.keys() == {"file", "error"}
    for photo in (tmp_path / "photos/d.png", str(tmp_path / "photos/d.png"), scene((100, 60, 40)).convert("L")):
        (face,) = star.faces_in(model, photo)
        assert face["landmarks"].tolist() == one["landmarks"]


def test_confidence_falls_with_wide_heatmaps(predict, tmp_path):
    scene((100, 60, 80)).save(tmp_path / "a.png")
    scene().save(tmp_path / "b.png")
    face, nothing = predict(Corners(), tmp_path / "a.png", tmp_path / "b.png", "--recrops", 0, detector=None)
    assert face["faces"][0]["confidence"] > 0.9 and nothing["faces"][0]["confidence"] < 0.1


def write_video(path, scenes):
    with videos.video_writer(path) as write:
        for number, squares in enumerate(scenes):
            write(number / 10, scene(*squares).crop((0, 0, 200, 120)))


def test_faces_keep_their_ids_through_a_video(predict, tmp_path):
    moving = [(30 + 4 * frame, 30, 24) for frame in range(8)]
    write_video(tmp_path / "a.mp4", [[face, (150, 70, 40)] if 2 < n < 6 else [face] for n, face in enumerate(moving)])
    (row,) = predict(Corners(), tmp_path / "a.mp4")
    assert [frame["time"] for frame in row["frames"]] == [number / 10 for number in range(8)]
    assert [[face["id"] for face in frame["faces"]] for frame in row["frames"]] == 3 * [[0]] + 3 * [[1, 0]] + 2 * [[0]]
    centres = [np.mean(frame["faces"][-1]["landmarks"], 0) for frame in row["frames"]]
    np.testing.assert_allclose(centres, np.array(moving)[:, :2], atol=1)
    with av.open(row["overlay"]) as copy:
        assert [round(frame.time, 3) for frame in copy.decode(video=0)] == [number / 10 for number in range(8)]


@pytest.mark.parametrize("crop", ["points", "box"])
def test_a_box_follows_its_object_out_of_the_first_crop(predict, tmp_path, crop):
    write_video(tmp_path / "a.mp4", [[(30 + 4 * frame, 30, 24), (150, 70, 40)] for frame in range(12)])
    (row,) = predict(Corners(f"crop={crop}"), tmp_path / "a.mp4", "--box", 18, 18, 42, 42)
    np.testing.assert_allclose(row["frames"][-1]["faces"][0]["landmarks"], [[62, 18], [86, 42]], atol=1)


def test_a_video_of_odd_size_is_written(tmp_path):
    with videos.video_writer(tmp_path / "a.mp4") as write:
        write(0, scene((100, 60, 40)))
    ((_, picture),) = videos.play(tmp_path / "a.mp4")
    assert picture.size == (202, 122) and min(picture.getpixel((100, 60))) > 240


def test_large_photos_make_smaller_batches(tmp_path):
    Image.new("1", (5000, 5000)).save(tmp_path / "large.png")
    scene().save(tmp_path / "small.png")
    assert list(in_batches(5 * [tmp_path / "small.png"], 3)) == [[0, 1, 2], [3, 4]]
    assert list(in_batches(3 * [tmp_path / "large.png"], 3)) == [[0, 1], [2]]


def test_which_recipes_detect():
    for name in ("wflw", "300w", "cofw", "lfpw_small", "faces_fast"):
        assert config(name).detector == "opencv/face_detection_yunet"
    assert [load_detector(config(name).detector) for name in ("star_demo", "own_points")] == [None, None]


@pytest.mark.parametrize("content", [None, b"no network"])
def test_a_detector_that_cannot_be_had_names_the_way_out(tmp_path, content):
    if content:
        (tmp_path / "yunet.onnx").write_bytes(content)
    with pytest.raises(UserError, match="(?s)yunet.onnx: .*detector=none"):
        Detector(str(tmp_path / "yunet.onnx"))


@needs_photos
def test_yunet_finds_the_labelled_faces_at_any_size():
    detector = Detector(str(PHOTOS / "yunet_n_dynamic.onnx"))
    for path in sorted(PHOTOS.glob("*.jpg"))[:3]:
        photo = read_image(path)
        truth = bounding_square(read_pts(path.with_suffix(".pts"), 68))
        for zoom in (1, 4):
            found = detector(photo.resize((zoom * photo.width, zoom * photo.height)))
            assert max(overlap(square, zoom * truth) for square, _ in found) > 0.5
    assert detector(scene((100, 60, 40))) == detector(Image.new("RGB", (3, 900))) == []
