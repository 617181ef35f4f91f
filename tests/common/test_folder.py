"""Nothing in --output is replaced by something worse or unrelated."""

import importlib
import json
import shutil

import numpy as np
import pytest
import torch

import common
from formats.errors import UserError
from tests.support import assert_same_run, checkpoint, log, metrics


def call(task, output, *opts, flags=()):
    script = importlib.import_module(f"train_{task.name}")
    script.main([*map(str, flags), *task.arguments(output, *opts)])


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def finished(task, tmp_path):
    return shutil.copytree(task.unbroken(ranks=1), tmp_path / "run")


@pytest.mark.usually("star")
def test_a_run_without_last_pt_is_not_started_over(task, tmp_path):
    call(task, tmp_path, "max_steps=3", "save_every=2", "eval_every=9")
    (tmp_path / "last.pt").unlink()
    for best in tmp_path.glob("best_*.pt"):
        best.unlink()
    before = contents(tmp_path)
    with pytest.raises(UserError, match=r"reached step 3, but no last\.pt.*--resume .*step_00000002\.pt.*--output"):
        call(task, tmp_path)
    assert contents(tmp_path) == before


@pytest.mark.usually("video_clip")
def test_a_run_without_last_pt_continues_where_nothing_is_lost(task, tmp_path):
    call(task, tmp_path, f"max_steps={task.steps_per_epoch}", "save_every=1")
    (tmp_path / "last.pt").unlink()
    call(task, tmp_path)
    assert_same_run(tmp_path, task.unbroken(ranks=1))


@pytest.mark.usually("star")
def test_a_log_without_checkpoints_is_set_aside(task, finished):
    before = log(finished), metrics(finished)
    for path in finished.glob("*.pt"):
        path.unlink()
    call(task, finished, "max_steps=1")
    rows = [json.loads(line) for line in (finished / "log.1.jsonl").read_text().splitlines()]
    assert (rows, json.loads((finished / "metrics.1.json").read_text())) == before


@pytest.mark.thorough
def test_a_rewind_keeps_the_better_best_the_later_last_and_the_numbered_ones(tasks, tmp_path, monkeypatch):
    task = tasks("star")
    script = importlib.import_module("train_star")
    scores = iter([9, 9, 5, 5, 7, 7])
    monkeypatch.setattr(script, "evaluate", lambda *_: {"nme": next(scores)})
    call(task, tmp_path, "save_every=2", "keep=9")
    best = (tmp_path / "best_nme.pt").read_bytes()
    call(task, tmp_path, "save_every=2", "max_steps=5", flags=["--resume", tmp_path / "step_00000004.pt"])
    assert (tmp_path / "best_nme.pt").read_bytes() == best and metrics(tmp_path)["best_nme"] == 5
    assert (checkpoint(tmp_path)["step"], checkpoint(tmp_path, "last.1.pt")["step"]) == (5, 10)
    assert len(list(tmp_path.glob("step_*.pt"))) == 5


@pytest.mark.usually("star")
def test_a_users_config_and_edited_script_stay(task, tmp_path):
    (tmp_path / "config.yml").write_text("# mine\n")
    call(task, tmp_path, "max_steps=0")
    assert (tmp_path / "config.yml").read_text() == "# mine\n"
    assert "max_steps: 0" in (tmp_path / "launch/config.yml").read_text()
    output = tmp_path / "other"
    call(task, output, "max_steps=0")
    call(task, output, "max_steps=1")
    assert "max_steps: 1" in (output / "config.yml").read_text() and not (output / "launch").exists()
    (output / f"train_{task.name}.py").write_text("# edited\n")
    call(task, output, "max_steps=2")
    assert (output / f"train_{task.name}.py").read_text() == "# edited\n"


def test_scoring_leaves_a_run_and_earlier_scores_alone(task, finished):
    before = contents(finished)
    (finished / "eval_last").mkdir()
    (finished / "eval_last/metrics.json").write_text("{}")
    call(task, finished, flags=["--eval"])
    assert before.items() <= contents(finished).items()
    assert metrics(finished / "eval_last") and (finished / "eval_last/metrics.1.json").read_text() == "{}"


def inputs_of(task):
    """Two files for --predict, and its other flags."""
    patterns = {
        "star": "**/*.jpg",
        "video_clip": "val/*/*",
        "groupvit": "images/*",
        "visdial": "visdial_1.0_[vt][ae][ls]*.json",
    }
    files = [path for path in sorted(task.data.glob(patterns[task.name])) if "dense" not in path.name][:2]
    return files, {"video_clip": ["--features"], "groupvit": ["--classes", "box", "ball"]}.get(task.name, [])


def test_predict_takes_folders_survives_a_bad_file_and_leaves_nothing_stale(task, tmp_path, capsys):
    (first, second), extra = inputs_of(task)
    folder = tmp_path / "in"
    output = folder / "out"
    output.mkdir(parents=True)
    files = [folder / f"{name}{first.suffix}" for name in "abc"]
    shutil.copy(first, files[0])
    files[1].write_bytes(b"broken")
    shutil.copy(second, files[2])
    (folder / "notes.md").write_text("mine")
    weights = ["--weights", task.unbroken(ranks=1) / "last.pt"]
    with pytest.raises(UserError, match="2 of 4 inputs failed"):
        call(task, output, flags=[*weights, *extra, "--predict", folder, tmp_path / "absent"])
    rows = json.loads((output / "predictions.json").read_text())
    assert [row["file"] for row in rows] == list(map(str, [*files, tmp_path / "absent"]))
    assert [row.keys() == {"file", "error"} for row in rows] == [False, True, False, True]
    assert "1 files are left out" in capsys.readouterr().out
    if task.name == "video_clip":
        assert np.isnan(np.load(output / "features.npy")[:, 0]).tolist() == [False, True, False, True]
        extra = []
    (output / "mine.png").touch()
    call(task, output, flags=[*weights, *extra, "--predict", files[2]])
    (row,) = json.loads((output / "predictions.json").read_text())
    named = {value for key, value in row.items() if isinstance(value, str) and key != "file"}
    assert set(map(str, output.iterdir())) == named | {str(output / "predictions.json"), str(output / "mine.png")}


def test_a_users_own_predictions_and_the_files_that_they_name_stay(tmp_path):
    mine = {"predictions.json": '[{"image": "a.jpg", "mask": "a.png"}]', "a.jpg": "", "a.png": "", "features.npy": ""}
    for name, text in mine.items():
        (tmp_path / name).write_text(text)
    for _ in range(2):
        common.Folder(tmp_path).write_predictions([{"file": "b.jpg", "overlay": "b.png"}])
    assert {path.name for path in tmp_path.iterdir()} == {*mine, "predictions.1.json"}
    assert (tmp_path / "predictions.1.json").read_text() == mine["predictions.json"]


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["video_clip", "groupvit"])
def test_more_epochs_warm_the_rate_up_again(tasks, tmp_path, name):
    task = tasks(name)
    end = 2 * task.steps_per_epoch
    opts = "epochs=8", "eval_every=8", f"max_steps={5 * task.steps_per_epoch + 1}"
    for folder in ("whole", "parts"):
        shutil.copytree(task.unbroken(ranks=1), tmp_path / folder)
    call(task, tmp_path / "whole", *opts)
    call(task, tmp_path / "parts", *opts, f"max_steps={end + 2}")
    call(task, tmp_path / "parts", *opts)
    rates, resumed = ([row["lr"] for row in log(tmp_path / folder) if "lr" in row] for folder in ("whole", "parts"))
    assert rates == resumed
    assert rates[end] <= rates[end - 1] and max(np.divide(rates[end:], rates[end - 1 : -1])) < 2
    script = importlib.import_module(f"train_{name}")
    cfg = script.Config(**checkpoint(tmp_path / "whole")["config"])
    order = common.Order(task.steps_per_epoch * cfg.batch_size, cfg)
    peak = [cfg.lr] if name == "video_clip" else []
    assert rates[-1] == pytest.approx(script.learning_rate(len(rates) - 1, order, cfg, *peak))


def test_checkpoints_hold_only_host_tensors(tasks, tmp_path, monkeypatch):
    """The meta device stands for a GPU."""
    task = tasks("star")
    monkeypatch.setattr(common.Updater, "state_dict", lambda _: {"moments": [torch.ones(1, device="meta")]})
    monkeypatch.setattr(torch.Tensor, "cpu", lambda tensor: torch.zeros(1) if tensor.is_meta else tensor)
    call(task, tmp_path, "max_steps=0")
    assert checkpoint(tmp_path)["updater"]["moments"][0].is_cpu
