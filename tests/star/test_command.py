"""train_star.py as users run it."""

import json
import re
import shutil
import sys

import numpy as np
import pytest
import torch
from PIL import Image

import common
import train_star as star
from formats.checkpoints import read_checkpoint
from formats.config import load_config
from formats.errors import UserError
from tests.star.support import REFERENCE, call, config, read_faces, tiny_arguments
from tests.support import ENV, ROOT, SHARED, assert_same_run, checkpoint, launch, log, metrics, slow

SCRIPT = ROOT / "train_star.py"


@pytest.fixture(scope="module")
def unbroken(drawn, tmp_path_factory):
    output = tmp_path_factory.mktemp("unbroken")
    call(*tiny_arguments(drawn, output, "save_every=3", "keep=2"))
    return output


def losses(folder):
    return [(row["step"], row["loss"]) for row in log(folder) if "loss" in row]


def test_what_a_run_leaves(unbroken):
    checkpoints = {"last.pt", "best_nme.pt", "best_ema_nme.pt", "step_00000006.pt", "step_00000009.pt"}
    assert {path.name for path in unbroken.glob("*.pt")} == checkpoints
    assert (unbroken / "train_star.py").read_text() == SCRIPT.read_text()
    assert json.loads((unbroken / "environment.json").read_text())["torch"] == torch.__version__
    assert vars(load_config(star.Config, unbroken / "config.yml")) == checkpoint(unbroken)["config"]
    assert Image.open(unbroken / "evaluation.png").size == (6 * 256, 2 * 256)
    steps, scores = ([row for row in log(unbroken) if key in row] for key in ("loss", "nme"))
    assert [(row["step"], row["epoch"]) for row in steps] == [(n + 1, n // 5 + 1) for n in range(10)]
    assert [row["lr"] for row in steps] == pytest.approx(5 * [1e-3] + 5 * [1e-4])
    for row in steps:
        assert row["loss"] == pytest.approx(row["loss_landmark"] + row["loss_point"] + row["loss_edge"])
        assert min(row["grad_norm"], row["samples_per_s"], row["data_wait_s"]) > 0
    assert [row["step"] for row in scores] == [5, 10]
    for prefix in ("", "ema_"):
        best = min(scores, key=lambda row: row[f"{prefix}nme"])
        assert checkpoint(unbroken, f"best_{prefix}nme.pt")["step"] == best["step"]
        for name in (prefix + name for name in star.HEADLINES[0]):
            assert (metrics(unbroken)[name], metrics(unbroken)[f"best_{name}"]) == (scores[-1][name], best[name])


@pytest.mark.parametrize("pauses", [[3], slow([0, 5, 7])])
def test_a_paused_run_equals_an_unbroken_one(drawn, unbroken, tmp_path, pauses):
    for pause in pauses:
        call(*tiny_arguments(drawn, tmp_path, f"max_steps={pause}", f"workers={pause % 3}"))
        assert checkpoint(tmp_path)["step"] == log(tmp_path)[-1]["step"] == pause
    call("--resume", tmp_path / "last.pt", "--opts", "precision=fp32", "device=cpu")
    assert_same_run(tmp_path, unbroken)
    assert losses(tmp_path) == losses(unbroken)


@pytest.mark.thorough
def test_a_crash_in_evaluation_loses_no_score_and_repeats_no_line(drawn, unbroken, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(star, "evaluate", lambda *_: 1 / 0)
        call(*tiny_arguments(drawn, tmp_path, "save_every=5"))
    with (tmp_path / "log.jsonl").open("a") as file:
        file.write('{"step": 6, "samples_per_s": 1}\n{"step": 7, "lo')
    call(*tiny_arguments(drawn, tmp_path))
    assert_same_run(tmp_path, unbroken)
    assert [row["step"] for row in log(tmp_path)] == [row["step"] for row in log(unbroken)]


@pytest.mark.thorough
def test_a_finished_run_stays_and_can_be_extended(drawn, unbroken, tmp_path):
    output = shutil.copytree(unbroken, tmp_path / "run")
    call(*tiny_arguments(drawn, output))
    assert log(output) == log(unbroken)
    call(*tiny_arguments(drawn, output, "epochs=3"))
    assert [step for step, _ in losses(output)] == list(range(1, 16))


def test_a_checkpoint_of_format_1_still_scores_and_resumes(tmp_path):
    """Never write this file again: a new format needs a migration, and a file of its own."""
    saved = ROOT / "tests/reference/format_1.pt"
    data = shutil.copytree(REFERENCE / "e2e/WFLW", tmp_path / "WFLW")
    shutil.copy(data / "test.tsv", data / "train.tsv")
    opts = "--opts", f"data={data}", "precision=fp32"
    call("--eval", "--weights", saved, "--output", tmp_path / "scores", *opts)
    assert metrics(tmp_path / "scores")["nme"] == pytest.approx(read_checkpoint(saved)["best"]["best_nme"], 1e-4)
    call("--resume", saved, "--output", tmp_path / "run", *opts, "epochs=2")
    assert [step for step, _ in losses(tmp_path / "run")] == [2]


def test_saving_by_the_clock(drawn, tmp_path, monkeypatch):
    monkeypatch.setattr(common, "SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr(star, "learning_rate", lambda step, *_: 1e-3 / (6 - step))
    with pytest.raises(ZeroDivisionError):
        call(*tiny_arguments(drawn, tmp_path, "eval_every=2"))
    assert checkpoint(tmp_path)["step"] == 5


def test_no_run_overwrites_another(drawn, unbroken, tmp_path):
    output = shutil.copytree(unbroken, tmp_path / "run")
    with pytest.raises(UserError, match=r"another lr \(0.001 -> 0.5\), seed"):
        call(*tiny_arguments(drawn, output, "lr=0.5", "seed=1"))
    with pytest.raises(UserError, match="other weights than --weights"):
        call("--weights", unbroken / "best_nme.pt", *tiny_arguments(drawn, output))
    (output / "last.pt").unlink()
    with pytest.raises(UserError, match="best_.* another lr"):
        call(*tiny_arguments(drawn, output, "lr=0.5"))
    assert log(output) == log(unbroken)


def test_eval_needs_no_config_and_leaves_the_run_alone(unbroken, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = shutil.copytree(unbroken, tmp_path / "runs/mine")
    call("--eval", "--weights", "runs/mine/best_nme.pt")
    assert metrics(run / "eval_best_nme")["nme"] == pytest.approx(metrics(unbroken)["best_nme"])
    assert metrics(run) == metrics(unbroken)
    with pytest.raises(UserError, match="input_size: .* was trained with 32"):
        call("--eval", "--weights", run / "last.pt", "--opts", "input_size=64")


@pytest.mark.parametrize(("name", "key"), [("last.pt", "model"), ("best_ema_nme.pt", "ema")])
def test_fine_tuning_starts_a_new_run_from_the_weights_that_the_file_is_named_for(drawn, unbroken, tmp_path, name, key):
    arguments = ["--weights", unbroken / name, *tiny_arguments(drawn, tmp_path, "lr=0.01")]
    call(*arguments, "max_steps=0")
    torch.testing.assert_close(checkpoint(tmp_path)["model"], checkpoint(unbroken, name)[key], rtol=0, atol=0)
    call(*arguments, "max_steps=1")
    assert [step for step, _ in losses(tmp_path)] == [1]


def test_fine_tuning_on_other_points_with_the_manuals_fresh(authors_file, authors_state):
    (opt,) = re.findall(r"'(fresh=.*)'", (ROOT / "docs/star.md").read_text())
    spec = common.read_spec(star.Config, authors_file, "300w", [opt], training=True)
    model = star.build_model(spec)
    assert model.stacks[0].heads["heat"].out_channels == 68
    assert torch.equal(model.stem[0].weight, authors_state["pre.0.conv.weight"])
    with pytest.raises(UserError, match="for 98 points, not 68"):
        star.load(authors_file, "300w", opt)
    with pytest.raises(UserError, match="other points or edges"):
        star.load(authors_file, "wflw", "edges=[[0,1]]")


@pytest.mark.parametrize(
    "opts",
    [
        "loss=star_v1 star_distance=wing optimizer=rmsprop",
        "loss=star_v2 star_distance=wing optimizer=sgd max_grad_norm=1",
        "loss=l1 attention=false coordinates=false ema=false stacks=1",
        "loss=wing edges=[] flip_pairs=[] normaliser=[] stacks=3",
        "loss=smoothl1 precision=bf16 micro_batch_size=3 edges=[[0,5],[1,9,60,1]]",
    ],
)
@pytest.mark.thorough
def test_variants_learn(drawn, tmp_path, opts):
    call(*tiny_arguments(drawn, tmp_path, "batch_size=21", "augment=false", "epochs=6", "eval_every=6", *opts.split()))
    assert losses(tmp_path)[-1][1] < losses(tmp_path)[0][1]
    assert np.isfinite(metrics(tmp_path)["nme"])


def test_a_loss_that_stays_non_finite_stops_the_run(drawn, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(star, "landmark_loss", lambda maps, *_: maps.sum() * torch.nan)
    monkeypatch.setattr(common, "MAX_SKIPPED_IN_A_ROW", 7)
    with pytest.raises(UserError, match="not finite from step 1 to 7, in epoch 2: loss, loss_landmark, grad"):
        call(*tiny_arguments(drawn, tmp_path))
    assert "step 3 was skipped" in capsys.readouterr().out
    assert log(tmp_path)[0]["loss"] is None
    assert all(tensor.isfinite().all() for key in ("model", "ema") for tensor in checkpoint(tmp_path)[key].values())


def test_tensorboard_mirrors_the_log(drawn, tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    call(*tiny_arguments(drawn, tmp_path, "tensorboard=true", "max_steps=2"))
    board = events.EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    np.testing.assert_allclose([(event.step, event.value) for event in board.Scalars("loss")], losses(tmp_path), 1e-6)


@pytest.mark.thorough
def test_wandb_mirrors_the_log_offline(drawn, tmp_path):
    records = pytest.importorskip("wandb.proto.wandb_internal_pb2")
    env = ENV | {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": str(tmp_path)}
    launch(sys.executable, SCRIPT, *tiny_arguments(drawn, tmp_path, "wandb=true", "max_steps=2"), env=env)
    (path,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    for _, loss in losses(tmp_path):  # a record of the history holds its values as JSON
        item = records.HistoryItem(nested_key=["loss"], value_json=json.dumps(loss))
        assert item.SerializeToString() in path.read_bytes()


def test_predict(drawn, unbroken, tmp_path):
    face = read_faces(config("wflw", f"data={drawn}"), "test")[0]
    turned = tmp_path / "türned photo.PNG"
    exif = Image.Exif()
    exif[0x0112] = 6  # stored on its side
    face.photo().rotate(90, expand=True).save(turned, exif=exif)
    (x, y), half = face.box[:2], face.box[2] / 2
    flags = ["--weights", unbroken / "last.pt", "--output", tmp_path, "--predict", face.path, turned]
    call(*flags, "--box", x - half, y - half, x + half, y + half, "--recrops", 0)
    upright, sideways = json.loads((tmp_path / "predictions.json").read_text())
    assert [upright["file"], sideways["file"]] == [str(face.path), str(turned)]
    assert upright["landmarks"] == sideways["landmarks"]
    assert len(upright["uncertainty"]) == 98 and min(upright["uncertainty"]) > 0
    assert upright["overlay"] != sideways["overlay"] and Image.open(upright["overlay"]).format == "PNG"
    model = star.load(unbroken / "last.pt")
    crop = star.FaceCrops([face], model.cfg)[0].crops
    as_in_evaluation = star.in_photo(star.locate(model, crop[None])[0], face.box[None])
    np.testing.assert_allclose(upright["landmarks"], as_in_evaluation[0], atol=1e-2)
    with pytest.raises(UserError, match="--box: expected left, top"):
        call(*flags, "--box", 900, 900, 950, 950)


@pytest.mark.thorough
def test_a_broken_photo_is_one_line_and_status_2_even_from_a_worker(drawn, tmp_path):
    data = shutil.copytree(drawn, tmp_path / "data")
    for photo in data.rglob("train_*.jpg"):
        photo.write_bytes(photo.read_bytes()[:900])
    done = launch(sys.executable, SCRIPT, *tiny_arguments(data, tmp_path / "run", "workers=1"), status=2)
    (line,) = done.stderr.splitlines()
    assert ".jpg: image file is truncated" in line


@pytest.mark.thorough
def test_the_code_and_config_in_a_runs_folder_repeat_the_run(unbroken, tmp_path):
    copy = shutil.copytree(unbroken, tmp_path / "copy")
    launch(sys.executable, "train_star.py", "--config", "config.yml", cwd=copy, env=ENV | {"PYTHONPATH": ""})
    assert_same_run(copy / "runs/config", unbroken)


@pytest.mark.thorough
def test_the_demo_learns_and_its_network_finds_faces(tmp_path):
    command, options = [sys.executable, ROOT / "demo.py", "star"], {"cwd": tmp_path, "env": None}
    launch(*command, "--data-only", **options)
    assert not (tmp_path / "runs").exists()
    first, second = (launch(*command, **options).stdout for _ in range(2))
    assert first.splitlines()[-4:] == second.splitlines()[-4:]
    run = tmp_path / "runs/star_demo"
    assert log(run)[0]["nme"] > 40 and metrics(run)["nme"] < 5
    cfg = config("star_demo", f"data={tmp_path / 'data/star_demo'}")
    faces = read_faces(cfg, "test")[:12]
    call("--weights", run / "last.pt", "--output", tmp_path, "--predict", *(face.path for face in faces))
    results = json.loads((tmp_path / "predictions.json").read_text())
    assert sum(result["settled"] for result in results) >= 10
    errors = star.face_errors(np.array([result["landmarks"] for result in results]), faces, cfg)
    assert np.median(errors) < 0.05  # a single pass over the whole photo gives about 0.2


@pytest.mark.thorough
@pytest.mark.skipif(not (SHARED / "data/faces").is_dir(), reason="needs the LFPW sample")
def test_real_faces_are_learned(tmp_path):
    opts = f"data={SHARED / 'data/faces'}", "epochs=8", "milestones=[7]", "eval_every=8"
    call("--config", ROOT / "configs/lfpw_small.yml", "--output", tmp_path, "--opts", *opts)
    assert metrics(tmp_path)["faces"] == 150
    assert metrics(tmp_path)["nme"] < 9  # the mean shape scores 15.7
