"""Every annotation format, written here from known faces, and the augmentation."""

import random
import shutil

import h5py
import numpy as np
import pytest
import torch
from PIL import Image
from scipy.interpolate import CubicSpline

import train_star as star
from formats.config import load_config
from formats.errors import UserError
from formats.images import read_image
from tests.star.support import REFERENCE, TINY, call, config, read_faces
from tests.support import ROOT, metrics


def some_faces(count, points):
    rng = np.random.default_rng(0)
    photos = rng.integers(0, 256, (count, 50, 60, 3), dtype=np.uint8)
    return list(zip(photos, rng.uniform(5, 45, (count, points, 2)).round(3), strict=True))


def write_pts(path, photo, points):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(photo).save(path)
    lines = ["version: 1", f"n_points:  {len(points)}", "{", *(f"{x + 1:.3f} {y + 1:.3f}" for x, y in points), "}"]
    path.with_suffix(".pts").write_text("\n".join(lines))


def tsv_row(name, points):
    x, y, side = star.bounding_square(points)
    return "\t".join([name, ",".join(10 * "0"), ",".join(map(str, points.ravel())), str(side / 200), str(x), str(y)])


def write_mat(path, faces, suffix):
    with h5py.File(path, "w", userblock_size=512) as mat:
        photos = [mat.create_dataset(f"#refs#/{n}", data=photo.T).ref for n, (photo, _) in enumerate(faces)]
        mat.create_dataset(f"Is{suffix}", data=[photos], dtype=h5py.ref_dtype)
        mat[f"phis{suffix}"] = np.stack([np.r_[points.T.ravel() + 1, np.zeros(29)] for _, points in faces], 1)


def assert_faces(found, expected):
    for face, (photo, points) in zip(found, expected, strict=True):
        np.testing.assert_allclose(face.points, points, atol=1e-9)
        np.testing.assert_allclose(face.box, star.bounding_square(points), atol=1e-9)
        assert np.array_equal(face.photo(), Image.fromarray(photo).convert("RGB"))


def test_300w_as_downloaded_and_as_the_authors_tsv(tmp_path):
    folders = ["afw", "helen/trainset", "lfpw/trainset", "helen/testset", "lfpw/testset", "ibug"]
    faces, cfg = some_faces(6, 68), config("300w", f"data={tmp_path}")
    for folder, face in zip(folders, faces, strict=True):
        write_pts(tmp_path / folder / ("image_092 _01.png" if folder == "ibug" else "image_092_01.png"), *face)
    assert_faces(read_faces(cfg, "train"), faces[:3])
    raw = read_faces(cfg, "test")
    rows = [tsv_row(f"./rawImages/{folders[n]}/image_092_01.png", faces[n][1] + 1 - 2) for n in (3, 4, 5)]
    (tmp_path / "test.tsv").write_text("\n".join(rows))
    for found in (raw, read_faces(cfg, "test")):
        assert_faces(found, faces[3:])
        assert [face.subsets for face in found] == [["common"], ["common"], ["challenging"]]


def test_a_missing_part_of_300w_is_named(tmp_path, capsys):
    write_pts(tmp_path / "ibug/a.png", *some_faces(1, 68)[0])
    read_faces(config("300w", f"data={tmp_path}"), "test")
    assert "helen/testset: MISSING" in capsys.readouterr().out


def test_cofw_as_downloaded_and_as_the_authors_tsv(tmp_path):
    faces, cfg = some_faces(5, 29), config("cofw", f"data={tmp_path}")
    faces[4] = faces[4][0][..., 0], faces[4][1]  # grey
    write_mat(tmp_path / "COFW_train_color.mat", faces[:3], "Tr")
    write_mat(tmp_path / "COFW_test_color.mat", faces[3:], "T")
    assert_faces(read_faces(cfg, "train"), faces[:3])
    assert_faces(read_faces(cfg, "test"), faces[3:])
    (tmp_path / "test.tsv").write_text(tsv_row("./rawImages/test/1.png", faces[4][1] + 1) + "\t" + ",".join(29 * "1"))
    assert_faces(read_faces(cfg, "test"), faces[4:])


@pytest.mark.parametrize(("name", "offset"), [("300w", -1), ("cofw", 1)])
def test_the_authors_weights_are_scored_in_their_frame_and_ours_in_the_true_one(tmp_path, authors_state, name, offset):
    cfg = config(name, "input_size=64")
    photo, points = some_faces(1, cfg.points)[0]
    write_pts(tmp_path / "true/a.png", photo, points)
    write_pts(tmp_path / "moved/a.png", photo, points + offset)
    sizes = {98: cfg.points, 9: len(cfg.edges)}  # cuts the WFLW network down to this scheme
    state = {key: value[tuple(slice(sizes.get(n)) for n in value.shape)] for key, value in authors_state.items()}
    state["e2h_transform.weight"] = star.edge_membership(cfg)
    torch.save({"net": state}, tmp_path / "theirs.pkl")
    torch.save(star.load_model(cfg, state, "").state_dict(), tmp_path / "ours.pt")

    def nme(weights, data):
        flags = ["--config", ROOT / f"configs/{name}.yml", "--eval", "--weights", tmp_path / weights]
        call(*flags, "--output", tmp_path, "--opts", "input_size=64", f"data={tmp_path / data}")
        return metrics(tmp_path)["nme"]

    assert nme("theirs.pkl", "true") == pytest.approx(nme("ours.pt", "moved"), rel=1e-9)
    assert nme("theirs.pkl", "true") != pytest.approx(nme("ours.pt", "true"), rel=1e-7)


def test_own_points_in_a_plain_folder(tmp_path):
    for number, face in enumerate(some_faces(12, 4)):
        write_pts(tmp_path / f"my [faces]/{number:02}.PNG", *face)
    (tmp_path / "my [faces]/._00.pts").write_bytes(b"\0\5\26\7")
    (tmp_path / "own.yml").write_text(f"data: {tmp_path / 'my [faces]'}\npoints: 4\nedges: [[0, 1, 2, 0]]")
    cfg = load_config(star.Config, tmp_path / "own.yml")
    train, test = ({face.path.stem for face in read_faces(cfg, split)} for split in ("train", "test"))
    assert (len(train), test) == (10, {"00", "10"}) and not train & test
    call("--config", tmp_path / "own.yml", "--output", tmp_path / "run", "--opts", *TINY, "max_steps=2")
    flags = "--eval", "--weights", tmp_path / "run/last.pt", "--output", tmp_path / "scores"
    call(*flags)
    assert metrics(tmp_path / "scores")["faces"] == 2
    for number, face in enumerate(some_faces(9, 4)):
        write_pts(tmp_path / f"other faces/{number:02}.PNG", *face)
    call(*flags, "--opts", f"data={tmp_path / 'other faces'}")
    assert metrics(tmp_path / "scores")["faces"] == 9


def wflw_copy(tmp_path, listing):
    data = shutil.copytree(REFERENCE / "e2e/WFLW", tmp_path / "WFLW")
    if listing != "test.tsv":
        (data / "test.tsv").unlink()
    return config("wflw", f"data={data}"), next(data.rglob(listing))


def described(faces):
    return [(face.path, face.points.tolist(), face.box.round(9).tolist(), face.subsets) for face in faces]


def test_wflws_list_and_the_tsv_agree(tmp_path):
    cfg, tsv = wflw_copy(tmp_path, "test.tsv")
    from_tsv = read_faces(cfg, "test")
    tsv.unlink()
    assert described(read_faces(cfg, "test")) == described(from_tsv[:4])
    assert from_tsv[3].subsets == ["makeup", "occlusion"]


@pytest.mark.parametrize("listing", ["test.tsv", "*_test.txt"])
@pytest.mark.parametrize(
    "resave",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: "\n" + text.replace("\n", " \t\n\n"),
        lambda text: "Faces of 2024-01-31\npath\tx0\ty0\n" + text.rstrip(),
    ],
    ids=["windows", "blank lines", "titles"],
)
def test_lists_as_people_save_them(tmp_path, listing, resave):
    cfg, path = wflw_copy(tmp_path, listing)
    expected = described(read_faces(cfg, "test"))
    path.write_bytes(resave(path.read_text()).encode())
    assert described(read_faces(cfg, "test")) == expected


@pytest.mark.parametrize(
    ("listing", "old", "new", "message"),
    [
        ("test.tsv", "\t", ";", "test.tsv:1: expected 6 or 7 fields between tabs"),
        ("test.tsv", "\t0.385\t", "\tnan\t", "test.tsv:2: a number is not finite"),
        ("test.tsv", "face_3", "face_9", "face_9.png: no such photo"),
        ("*_test.txt", " 33 64 117 160", "", "_test.txt:2: expected 207 fields"),
        ("*_test.txt", "93.950748", "93,950748", "_test.txt:2: could not convert"),
    ],
)
def test_bad_rows_are_named(tmp_path, listing, old, new, message):
    cfg, path = wflw_copy(tmp_path, listing)
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(UserError, match=message):
        read_faces(cfg, "test")


def test_bad_folders_are_named(tmp_path):
    cfg = config("300w", f"data={tmp_path}")
    with pytest.raises(UserError, match="data: no test faces"):
        read_faces(cfg, "test")
    write_pts(tmp_path / "a.png", *some_faces(1, 5)[0])
    with pytest.raises(UserError, match="a.pts: expected 136 numbers .*points=68.*found 10"):
        read_faces(cfg, "test")
    write_pts(tmp_path / "a.jpg", *some_faces(1, 68)[0])
    with pytest.raises(UserError, match="a.pts: expected one image .* found 2"):
        read_faces(cfg, "test")


@pytest.mark.parametrize("folders", [("train", "test", "val"), ("Training", "Validation"), ("trainset", "test_set")])
def test_folders_named_after_a_split(tmp_path, folders):
    faces = some_faces(len(folders), 68)
    for folder, face in zip(folders, faces, strict=True):
        write_pts(tmp_path / folder / "a.png", *face)
    for split, face in zip(("train", "test"), faces, strict=False):
        assert_faces(read_faces(config("300w", f"data={tmp_path}"), split), [face])


@pytest.mark.parametrize("mode", ["L", "P", "RGBA", "CMYK", "I;16"])
def test_image_modes(tmp_path, mode):
    grey = np.array([[0, 51], [153, 255]], dtype=np.uint8)
    image = Image.fromarray(grey.astype(np.uint16) * 257) if mode == "I;16" else Image.fromarray(grey).convert(mode)
    image.save(tmp_path / "a.tif")
    assert np.array_equal(read_image(tmp_path / "a.tif"), np.dstack(3 * [grey]))


def test_augmented_points_stay_on_their_pixels(tmp_path, monkeypatch):
    monkeypatch.setattr(star, "distort_colours", lambda pixels, _: pixels)
    points = np.array([(30.0, 40), (70, 40), (50, 66)])  # one blob in each colour
    y, x = np.mgrid[:100, :110]
    blobs = [255 * np.exp(-((x - a) ** 2 + (y - b) ** 2) / 8) for a, b in points]
    Image.fromarray(np.dstack(blobs).round().astype(np.uint8)).save(tmp_path / "a.png")
    cfg = star.Config(points=3, flip_pairs=[[0, 1]], input_size=128)
    crops = star.FaceCrops([star.Face(tmp_path / "a.png", points, np.array([50, 50, 110]))], cfg, augment=True)
    random.seed(0)
    flips = 0
    for _ in range(40):
        crop, moved = map(np.asarray, crops[0])
        found = np.einsum("dyx,yxc->cd", np.mgrid[:128, :128][::-1], crop / crop.sum((0, 1)))
        flipped = found[0, 0] > found[1, 0]
        np.testing.assert_allclose(moved, found[[1, 0, 2]] if flipped else found, atol=0.05)
        flips += flipped
    assert 10 < flips < 30


def test_colour_distortions_come_at_their_rates():
    pixels = np.full((64, 64, 3), (200, 120, 60), dtype=np.uint8)
    pixels[:, 32:] //= 2
    random.seed(0)
    results = [star.distort_colours(pixels) for _ in range(2000)]
    visible_blur = 0.3 * (1 - 2 / 3.2)
    assert np.mean([np.array_equal(r, pixels) for r in results]) == pytest.approx(
        0.6 * (1 - visible_blur) * 0.8**3, abs=0.03
    )
    assert np.mean([(r[..., 0] == r[..., 2]).all() for r in results]) == pytest.approx(0.2, abs=0.03)
    assert np.mean([len(np.unique(r[:8, :8])) > 20 for r in results]) == pytest.approx(0.2, abs=0.04)


@pytest.mark.parametrize("closed", [False, True])
@pytest.mark.parametrize("count", [4, 5, 33])
def test_splines_are_scipys(closed, count):
    knots = np.random.default_rng(count).uniform(0, 255, (count, 2))
    knots[-1] = knots[0] if closed else knots[-1]
    along = np.r_[0, np.linalg.norm(np.diff(knots, axis=0), axis=1).cumsum()]
    spline = CubicSpline(along, knots, bc_type="periodic" if closed else "not-a-knot")
    expected = spline(np.interp(np.arange(5 * count - 4) / 5, np.arange(count), along))
    np.testing.assert_allclose(star.trace_spline(torch.tensor(knots).float()[None], closed)[0], expected, atol=5e-3)


def test_coinciding_points_give_straight_lines_for_that_face_only():
    knots = torch.tensor([[[0.0, 0], [10, 0], [10, 0], [10, 10]], [[0, 0], [10, 0], [12, 3], [10, 10]]])
    curves = star.trace_spline(knots, closed=False)
    assert curves[0, :6].tolist() == [[x, 0] for x in range(0, 11, 2)]
    torch.testing.assert_close(curves[1], star.trace_spline(knots[1:], closed=False)[0])
    targets = star.draw_targets(torch.full((1, 98, 2), 9.5), config())
    assert targets["edge"].isfinite().all() and targets["edge"][0, :, 2, 2].min() > 0
