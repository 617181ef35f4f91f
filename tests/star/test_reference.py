"""Agreement with the authors' code. reference/star/README.md defines each case and its tolerance."""

import json
import shutil

import numpy as np
import pytest
import torch

import common
import train_star as star
from formats.checkpoints import rename
from formats.star_weights import RENAMES
from tests.reference.fill import fill
from tests.star.support import REFERENCE, call, config, read_faces
from tests.support import ROOT, metrics

EXPECTED = np.load(REFERENCE / "expected.npz")
INPUTS = fill(json.loads((REFERENCE / "inputs.json").read_text()))
DATASETS = json.loads((REFERENCE / "datasets.json").read_text())
IMAGES = INPUTS["image_coarse"].repeat_interleave(64, 2).repeat_interleave(64, 3) + INPUTS["image_fine"]
each_dataset = pytest.mark.parametrize("name", DATASETS)


def given(name):
    return torch.from_numpy(EXPECTED[name])


def check(actual, name, atol=0.0, rtol=0.0):
    actual = actual.detach() if isinstance(actual, torch.Tensor) else actual
    np.testing.assert_allclose(np.asarray(actual), EXPECTED[name], atol=atol, rtol=rtol, err_msg=name)


def value_and_gradient_norm(loss, prediction):
    prediction = prediction.clone().requires_grad_()
    value = loss(prediction)
    return [value.item(), torch.autograd.grad(value, prediction)[0].norm().item()]


def landmarks(outputs):
    return torch.stack([star.map_moments(maps["fused"])[0] for maps in outputs])


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_network_in_eval_mode(authors_state, layout):
    model = star.load_model(config(), authors_state, "W").eval().to(memory_format=layout)
    with torch.no_grad():
        outputs = model(IMAGES.contiguous(memory_format=layout))
    check(landmarks(outputs), "eval_landmarks", 1e-4)
    check(outputs[-1]["point"][:, ::7, ::8, ::8], "eval_pointmap", 1e-4)
    check(outputs[-1]["fused"][:, ::7, ::8, ::8], "eval_fused", 1e-4)
    check(outputs[-1]["edge"][:, :, ::8, ::8], "eval_edgemap", 1e-4)


def test_training_pass(authors_state, monkeypatch):
    cfg = config()
    model = star.load_model(cfg, authors_state, "W").train()
    ema = common.EMA(model, 0.5 ** (cfg.batch_size / cfg.ema_half_life))
    targets = {"labels": INPUTS["landmarks"], "point": INPUTS["point_u"] ** 32, "edge": INPUTS["edge_u"] ** 32}
    outputs = model(IMAGES)
    check(landmarks(outputs), "train_landmarks", 1e-4)
    parts = [[star.star_loss(maps["fused"], targets["labels"]) for maps in outputs]]
    parts += [
        star.awing_losses([maps[name] for maps in outputs], targets[name], torch.ones(1)) for name in ("point", "edge")
    ]
    check(torch.stack([torch.stack(part) for part in parts], 1), "train_losses", rtol=1e-4)
    monkeypatch.setattr(star, "draw_targets", lambda *_: targets)
    total = star.compute_losses(outputs, star.Batch(None, None), model, cfg)["loss"]
    check(total, "train_total", rtol=1e-4)
    total.backward()
    norms = {name: parameter.grad.norm() for name, parameter in model.named_parameters()}
    check(
        [norms[rename(name, RENAMES)] for name in EXPECTED["train_grad_names"]],
        "train_grad_norms",
        rtol=0.03,
    )
    check(torch.stack(list(norms.values())).norm(), "train_grad_norm_all", rtol=0.03)
    ema.update()
    variance = rename("pre.0.bn.running_var", RENAMES)
    check(model.state_dict()[variance], "train_bn_running_var", 1e-4)
    check(ema.module.state_dict()[variance], "ema_bn_running_var", 1e-4)


@pytest.mark.parametrize(("name", "count"), [("wflw", 13_476_468), ("300w", 13_368_708), ("cofw", 13_225_028)])
def test_parameter_count(name, count):
    assert sum(parameter.numel() for parameter in star.StackedHourglass(config(name)).parameters()) == count


@pytest.mark.parametrize(
    ("case", "kind", "weight", "version"),
    [(f"star_{kind}", kind, 1, 1) for kind in ("smoothl1", "l1", "l2", "wing")]
    + [(f"star_v2_{kind}", kind, 1, 2) for kind in ("smoothl1", "l1", "l2")]
    + [("star_v2_smoothl1_w5", "smoothl1", 5, 2)],
)
def test_star_loss(case, kind, weight, version):
    cfg = config("wflw", f"loss=star_v{version}", f"star_distance={kind}", f"star_weight={weight}")
    labels = given("in_star_target")
    pair = value_and_gradient_norm(lambda maps: star.landmark_loss(maps, labels, cfg), given("in_star_heat"))
    check(pair, case, rtol=1e-3)


def test_star_moments_and_gradient():
    maps = given("in_star_heat").requires_grad_()
    mean, covariance = star.map_moments(maps)
    star.star_loss(maps, given("in_star_target")).backward()
    cases = {
        "star_mean": mean,
        "star_covariance": covariance,
        "star_eigenvalues": star.principal_axes(covariance)[0].sort().values,
        "star_v2_smoothl1_grad": maps.grad[0],
    }
    for name, actual in cases.items():
        check(actual, name, 1e-3 * np.abs(EXPECTED[name]).max())


@pytest.mark.parametrize("kind", ["smoothl1", "wing", "l1", "l2"])
def test_plain_distances(kind):
    target = INPUTS["pair_target"]
    pair = value_and_gradient_norm(lambda x: star.distance(x - target, kind).mean(), target + INPUTS["pair_error"])
    check(pair, f"plain_{kind}", rtol=1e-4)


def test_awing():
    pair = value_and_gradient_norm(
        lambda x: star.awing_losses([x], INPUTS["map_u"] ** 8, torch.ones(1))[0], INPUTS["map_pred"]
    )
    check(pair, "awing", rtol=1e-4)


@each_dataset
def test_configs_hold_the_published_schemes(name):
    cfg, scheme = config(name.lower()), DATASETS[name]
    assert cfg.edges == [edge["points"] + edge["points"][:1] * edge["closed"] for edge in scheme["edges"]]
    assert cfg.normaliser == scheme["normaliser"][scheme["default_normaliser"]]
    assert (cfg.points, cfg.flip_pairs) == (scheme["points"], scheme["flip_pairs"])
    assert cfg.failure_threshold == scheme["threshold"]
    assert (cfg.batch_size, cfg.epochs, cfg.lr, cfg.milestones) == (128, 500, 1e-3, [200, 350, 450])


@each_dataset
def test_targets(name):
    targets = star.draw_targets(given(f"in_{name}_points")[None], config(name.lower()))
    check(targets["labels"][0], f"{name}_normalised", 1e-5)
    check(targets["point"][0], f"{name}_pointmap", 1e-5)
    expected = given(f"{name}_edgemap")
    assert (targets["edge"][0] - expected).abs().sum() <= 0.06 * expected.sum()


@each_dataset
def test_flip_and_jitter(name):
    x, y, angle, zoom = EXPECTED[f"in_{name}_draws"]
    matrix = star.crop_matrix(np.array([121.5, 150, 200 * 1.3]), 256, True, (x, y), angle, zoom)
    points = EXPECTED[f"in_{name}_points"][star.mirror_order(config(name.lower()))]
    check(star.move_points(points, matrix), f"{name}_augmented", 1e-3)


@each_dataset
@pytest.mark.parametrize("normaliser", ["ocular", "pupil"])
def test_metrics(name, normaliser):
    cfg = config(name.lower(), f"normaliser={DATASETS[name]['normaliser'][normaliser]}")
    truth = INPUTS["metric_truth"][:, : cfg.points].numpy()
    predicted = truth + (INPUTS["metric_error"] * INPUTS["metric_gain"])[:, : cfg.points].numpy()
    faces = [star.Face(ROOT, points, star.bounding_square(points)) for points in truth]
    scores = star.summarise(star.face_errors(predicted, faces, cfg), cfg.failure_threshold)
    nme, fr, auc = EXPECTED[f"metric_{name}_{normaliser}"]
    assert scores["nme"] / 100 == pytest.approx(nme, abs=1e-5)
    assert scores["fr"] / 100 == pytest.approx(fr, abs=0.01 if name == "300W" else 1e-12)
    assert scores["auc"] == pytest.approx(auc, abs=3e-3 if name == "300W" else 1e-3)


def test_from_files_to_landmarks(authors_state):
    cfg = config("wflw", f"data={REFERENCE / 'e2e/WFLW'}")
    faces, size = read_faces(cfg, "test"), cfg.input_size
    boxes = np.stack([face.box for face in faces])
    matrices = [star.crop_matrix(box, size) for box in boxes]
    check([np.vstack([matrix, (0, 0, 1)]) for matrix in matrices], "e2e_matrix", 1e-3)
    crops = torch.stack([star.FaceCrops(faces, cfg)[index].crops for index in range(5)])
    check(star.network_input(crops)[:, :, 4::8, 4::8], "e2e_crop", 0.03)
    pixels = star.in_photo(star.locate(star.load_model(cfg, authors_state, "W"), crops)[0], boxes)
    assert np.abs(pixels - EXPECTED["e2e_pixels"]).mean() <= 0.15
    centres, half_sides = boxes[:, None, :2], boxes[:, None, 2:] / 2
    assert np.abs((pixels - centres) / half_sides - EXPECTED["e2e_landmarks"]).mean() <= 2e-3
    check(star.face_errors(pixels, faces, cfg), "e2e_nme", 1e-3)
    for face, centre, half_side in zip(faces, centres, half_sides, strict=True):
        face.points = face.points.clip(centre - half_side, centre + half_side)
    check(star.face_errors(pixels, faces, cfg), "e2e_nme_clamped", 1e-3)


@pytest.mark.parametrize(("left_out", "faces"), [("nothing", 5), ("test.tsv", 4)])
def test_eval_command(authors_file, tmp_path, left_out, faces):
    data = shutil.copytree(REFERENCE / "e2e/WFLW", tmp_path / "WFLW", ignore=shutil.ignore_patterns(left_out))
    flags = ["--config", ROOT / "configs/wflw.yml", "--eval", "--weights", authors_file, "--output", tmp_path]
    call(*flags, "--opts", f"data={data}", "precision=fp32")
    scores, expected = metrics(tmp_path), EXPECTED["e2e_nme"]
    assert scores["faces"] == faces
    assert scores["nme"] / 100 == pytest.approx(expected[:faces].mean(), abs=1e-3)
    assert scores["nme_illumination"] / 100 == pytest.approx(expected[2], abs=1e-3)
