"""The user's own points: their formats, the ones without a label, and crops that do not come from them."""

import csv
import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

import train_star as star
from formats.errors import UserError
from formats.images import upright_size
from formats.keypoints import mirror_pairs
from tests.star.support import TINY, call, config, predictions, read_faces, tiny_resnet
from tests.support import assert_same_run, checkpoint, metrics

NAMES = ["left_eye", "right_eye", "nose"]
BOX = [8, 6, 44, 36]


def points_of(number):
    return np.array([[20, 15], [40, 16], [30, 30]]) + (number % 7, number % 5)


def write_picture(path, number):
    path.parent.mkdir(parents=True, exist_ok=True)
    picture = Image.new("RGB", (64, 48), "grey")
    for point, colour in zip(points_of(number).tolist(), ("red", "red", "blue"), strict=True):
        ImageDraw.Draw(picture).circle(point, 3, colour)
    picture.save(path)


def write_coco(path, folder, numbers, change=lambda listing: None):
    """Each split names its pictures from 0.png. The nose of the first is not labelled."""
    category = {"id": 1, "name": "pet", "keypoints": NAMES, "skeleton": [[1, 3], [2, 3]]}
    listing = {"images": [], "annotations": [], "categories": [{"id": 0, "name": "pets"}, category]}
    for index, number in enumerate(numbers):
        write_picture(folder / f"{index}.png", number)
        keypoints = np.column_stack([points_of(number), [2, 1, 2 if index else 0]]).ravel().tolist()
        listing["images"].append({"id": index, "file_name": f"{index}.png", "width": 64, "height": 48})
        listing["annotations"].append({"image_id": index, "category_id": 1, "keypoints": keypoints, "bbox": BOX})
    change(listing)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(listing))


def write_table(folder, header, row, count=12):
    for number in range(count):
        write_picture(folder / f"images/{number}.png", number)
    lines = [header, *(row.format(number, *points_of(number).ravel()) for number in range(count))]
    (folder / "labels.csv").write_text("\n".join(lines))


def own(data, *opts):
    return config("own_points", f"data={data}", *opts)


@pytest.mark.parametrize(
    ("listing", "folder"),
    [
        ("annotations/person_keypoints_{}2017.json", "{}2017"),
        ("annotations/person_keypoints_{}.json", "images/{}"),  # CVAT
        ("{}/_annotations.coco.json", "{}"),  # Roboflow
    ],
)
def test_cocos_layouts(tmp_path, listing, folder):
    for split, numbers in (("train", range(4)), ("val", range(4, 6))):
        write_coco(tmp_path / listing.format(split), tmp_path / folder.format(split), numbers)
    assert len(read_faces(own(tmp_path), "train")) == 4
    first, second = read_faces(own(tmp_path), "test")
    assert second.path == tmp_path / folder.format("val") / "1.png"
    np.testing.assert_array_equal(second.points, points_of(5))
    assert first.is_labelled.tolist() == [True, True, False]
    assert first.box.tolist() == [30, 24, 44] and first.spare_box.tolist() == [31.5, 23.5, 64]
    assert read_faces(own(tmp_path, "crop=picture"), "test")[0].box.tolist() == [31.5, 23.5, 64]
    scheme = {"points": 3, "names": NAMES, "edges": [[0, 2], [1, 2]], "flip_pairs": [[0, 1]]}
    assert star.describe_points(first) == scheme


def test_boxes_that_were_made_from_the_points_are_not_scored_on(tmp_path):
    def enclose(listing):
        for annotation in listing["annotations"]:
            points = np.array([point[:2] for point in np.reshape(annotation["keypoints"], (3, 3)) if point[2]])
            annotation["bbox"] = [*points.min(0).tolist(), *np.ptp(points, 0).tolist()]

    write_coco(tmp_path / "annotations/person_keypoints_default.json", tmp_path / "images/default", range(11), enclose)
    assert [face.box[2] for face in read_faces(own(tmp_path), "test")] == [64, 64]


def test_two_objects_of_a_picture_stay_on_one_side_of_the_split(tmp_path):
    def double(listing):
        listing["annotations"] += [one | {"keypoints": [9, 9, 2] * 3} for one in listing["annotations"]]

    write_coco(tmp_path / "all.json", tmp_path, range(11), double)
    train, test = (read_faces(own(tmp_path / "all.json"), split) for split in ("train", "test"))
    assert (len(train), len(test)) == (18, 4)
    assert not {face.path for face in train} & {face.path for face in test}
    assert all(face.spare_box is None for face in train)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda listing: listing["annotations"][1].update(keypoints=[1, 2, 2]), "annotation 1: expected x, y and vis"),
        (lambda listing: listing["annotations"][1].update(keypoints=[None, 2, 2] * 3), "annotation 1: a labelled"),
        (lambda listing: listing["annotations"][1].update(image_id=99), "annotation 1: its image_id is not among"),
        (lambda listing: listing["annotations"][1].update(category_id=0), r"categories \(pets, pet\) have different"),
        (lambda listing: listing["images"][1].update(width=48, height=64), r"1.png: its labels are for \(48, 64\)"),
    ],
)
def test_a_wrong_list_is_named(tmp_path, change, message):
    write_coco(tmp_path / "train.json", tmp_path, range(3), change)
    with pytest.raises(UserError, match=message):
        read_faces(own(tmp_path), "train")[0].photo()


@pytest.mark.parametrize(
    ("header", "row", "names"),
    [
        ("image,x0,y0,x1,y1,x2,y2", "{}.png,{},{},{},{},{},{}", []),
        (
            "\ufeffMy labels\r\n\r\nFile Name;X_1;Y_1;X_2;Y_2;X_3;Y_3;Note",
            "images\\{}.png;{},0;{};{};{};{};{};ok\r",
            [],
        ),
        ("image,x1,y1,x10,y10,x2,y2", "{0}.png,{1},{2},{5},{6},{3},{4}", []),
        ("image,x0,x1,x2,y0,y1,y2", "{0}.png,{1},{3},{5},{2},{4},{6}", []),
        ("image," + ",".join(f"{name}_x,{name}_y" for name in NAMES), "{}.png,{},{},{},{},{},{}", NAMES),
    ],
)
def test_tables(tmp_path, header, row, names):
    write_table(tmp_path, header, row)
    faces = read_faces(own(tmp_path), "test")
    assert [face.path for face in faces] == [tmp_path / "images/0.png", tmp_path / "images/10.png"]
    np.testing.assert_array_equal(faces[1].points, points_of(10))
    assert faces[1].names == names and faces[1].box.tolist() == [31.5, 23.5, 64]


@pytest.mark.parametrize("cells", ["-1,-1,", ",,", "NaN,NaN,", "0,0,", "30,30,0"])
def test_ways_to_write_that_a_point_has_no_label(tmp_path, cells):
    write_table(tmp_path, "image,x0,y0,x1,y1,x2,y2,v2", "{}.png,{},{},{},{}," + cells, count=2)
    assert read_faces(own(tmp_path), "train")[0].is_labelled.tolist() == [True, True, False]


@pytest.mark.parametrize(
    ("header", "row", "message"),
    [
        ("image,x0,y0,x1", "{}.png,{},{},{}", "point 1 needs a column for x and one for y"),
        ("image,x0,y0", "{}.png,{},", "labels.csv:2: .* lacks x or y"),
        ("image,x0,y0", "{}.png,0.{},0.{}", "in pixels, not as fractions"),
        ("image,x0,y0,split", "{}.png,{},{},later", "labels.csv:2: split: expected train"),
        ("image,a,b", "{}.png,{},{}", "no train faces .* a CSV of image,x0,y0"),
    ],
)
def test_a_wrong_table_is_named(tmp_path, header, row, message):
    write_table(tmp_path, header, row, count=2)
    with pytest.raises(UserError, match=message):
        read_faces(own(tmp_path), "train")


def test_300vw_holds_out_whole_videos(tmp_path):
    for video in ("001", "002", "003"):
        (tmp_path / video / "annot").mkdir(parents=True)
        for frame in range(2):
            write_picture(tmp_path / f"{video}/imgs/{frame:06}.jpg", frame)
            (tmp_path / f"{video}/annot/{frame:06}.pts").write_text("version: 1\n{\n21 16\n41 17\n-1 -1\n}\n")
    faces = read_faces(own(tmp_path, "crop=points"), "test")
    assert [face.path for face in faces] == [tmp_path / f"001/imgs/{frame:06}.jpg" for frame in range(2)]
    np.testing.assert_array_equal(faces[0].points, [[20, 15], [40, 16], [np.nan, np.nan]])
    assert faces[0].box.tolist() == [30, 15.5, 20]


@pytest.mark.parametrize(
    ("names", "pairs"),
    [
        (["nose", "LWrist", "RWrist", "eye_l", "Eye R"], [[1, 2], [3, 4]]),
        (["top-right", "top-left", "leftear", "rightear"], [[0, 1], [2, 3]]),
        (["left_eye", "right_eye", "left_paw"], []),
        (["1", "2", "lip", "rip"], []),
    ],
)
def test_pairs_come_from_the_names(names, pairs):
    assert mirror_pairs(names) == pairs


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".webp"])
def test_the_size_of_a_turned_picture(tmp_path, suffix):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (64, 48)).save(tmp_path / f"a{suffix}", exif=exif)
    assert upright_size(tmp_path / f"a{suffix}") == star.read_image(tmp_path / f"a{suffix}").size == (48, 64)


@pytest.mark.parametrize("loss", ["star_v2", "l1"])
def test_a_point_without_a_label_has_no_loss(loss):
    cfg = config("own_points", *TINY, "backbone=", "attention=true", "points=3", "edges=[[0,1],[1,2]]", f"loss={loss}")
    torch.manual_seed(0)
    maps = {
        name: torch.rand(2, count, 8, 8).requires_grad_() for name, count in {"fused": 3, "point": 3, "edge": 2}.items()
    }
    points = 30 * torch.rand(2, 3, 2)
    points[0, 2] = torch.nan
    star.compute_losses([maps], star.Batch(None, points), star.StackedHourglass(cfg), cfg)["loss"].backward()
    assert all(values.grad.isfinite().all() for values in maps.values())
    is_trained = {name: values.grad.flatten(2).any(2).tolist() for name, values in maps.items()}
    assert is_trained["fused"] == is_trained["point"] == [[True, True, False], [True, True, True]]
    assert is_trained["edge"] == [[True, False], [True, True]]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A run's folder, and its arguments but for --output."""
    folder = tmp_path_factory.mktemp("own")
    for split, numbers in (("train", range(12)), ("valid", range(12, 15))):
        write_coco(folder / f"data/{split}/_annotations.coco.json", folder / "data" / split, numbers)
    opts = [f"data={folder / 'data'}", *tiny_resnet(folder / "resnet.pt"), "epochs=20", "augment=false"]
    call("--output", folder / "run", "--config", "own_points", "--opts", *opts)
    return folder / "run", ["--config", "own_points", "--opts", *opts]


@pytest.mark.parametrize("crop", ["box", "picture"])
@pytest.mark.parametrize("margin", [0, 0.15])
def test_a_crop_that_is_not_from_the_points_stays_where_it_is(trained, crop, margin):
    model = star.load(trained[0] / "last.pt")
    model.cfg.crop, model.cfg.margin = crop, margin
    face = star.Found(Image.new("RGB", (64, 48)), np.array([30.0, 20, 400]))
    star.refine(model, [face])
    assert face.box.tolist() == [30, 20, 400] and face.settled


def test_predict_gives_what_was_scored_and_listed(trained, tmp_path):
    run, _ = trained
    with (run / "samples.csv").open() as file:
        rows = list(csv.DictReader(file))
    errors = [float(row["error"]) for row in rows]
    assert errors == sorted(errors, reverse=True)
    assert np.mean(errors) == pytest.approx(metrics(run)["nme"], abs=1e-3) and metrics(run)["nme"] < 4
    assert Image.open(run / "error_curve.png").width == 640
    box = "--box", *BOX[:2], *np.add(BOX[:2], BOX[2:])
    call("--weights", run / "last.pt", "--output", tmp_path, "--predict", *(row["file"] for row in rows), *box)
    for row, result in zip(rows, predictions(tmp_path), strict=True):
        np.testing.assert_allclose(result["landmarks"], json.loads(row["prediction"]), atol=0.01)
        truth = json.loads(row["truth"])
        misses = [np.hypot(*np.subtract(a, b)) for a, b in zip(truth, result["landmarks"], strict=True) if a]
        assert len(misses) == (2 if row["file"].endswith("0.png") else 3)
        assert 100 * np.mean(misses) / 44 == pytest.approx(float(row["error"]), abs=0.01)


def test_it_resumes_and_loads_without_the_backbones_file(trained, tmp_path):
    run, arguments = trained
    call("--output", tmp_path, *arguments, "max_steps=55")
    backbone = run.parent / "resnet.pt"
    moved = shutil.move(backbone, tmp_path / "elsewhere")
    try:
        call("--output", tmp_path, *arguments)
        model = star.load(tmp_path / "last.pt")
    finally:
        shutil.move(moved, backbone)
    assert_same_run(tmp_path, run)
    assert (model.cfg.points, model.cfg.names, model.cfg.flip_pairs) == (3, NAMES, [[0, 1]])


def test_other_points_fine_tune_as_the_refusal_says(trained, tmp_path):
    run, arguments = trained
    write_table(tmp_path / "data", "image,x0,y0,x1,y1", "{}.png,{},{},{},{}")
    flags = ["--weights", run / "last.pt", "--output", tmp_path / "run"]
    for given in (arguments, ["--opts"]):  # the second takes its config from the weights
        with pytest.raises(UserError, match="are for 3 points, not 2; .* 'fresh=") as refusal:
            call(*flags, *given, f"data={tmp_path / 'data'}")
    call(*flags, *arguments, f"data={tmp_path / 'data'}", "max_steps=0", str(refusal.value).split("'")[-2])
    before, after = checkpoint(run)["model"], checkpoint(tmp_path / "run")["model"]
    assert len(after["heads.heat.bias"]) == 2
    assert torch.equal(after["backbone.conv1.weight"], before["backbone.conv1.weight"])


def test_a_users_own_samples_csv_is_kept_and_names_stay_text(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_table(tmp_path / "=1+1", "image,x0,y0,x1,y1,x2,y2", "{}.png,{},{},{},{},{},{}", count=2)
    (tmp_path / "samples.csv").write_text("mine")
    call("--eval", "--weights", trained[0] / "last.pt", "--output", ".", "--opts", "data==1+1")
    assert (tmp_path / "samples.1.csv").read_text() == "mine"
    assert (tmp_path / "samples.csv").read_text().splitlines()[1].startswith("\"'=1+1/images/")
