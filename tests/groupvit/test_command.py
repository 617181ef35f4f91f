"""train_groupvit.py as users run it, on drawn scenes."""

import json
import shutil
import sys

import numpy as np
import pytest
import torch
from PIL import Image

import train_groupvit as groupvit
from formats.census import Census
from formats.dataset_paths import expand_braces
from formats.errors import UserError
from formats.masks import read_mask_set
from tests.groupvit.support import QUIET, REFERENCE, call, config, picture, tiny_arguments, write_tar
from tests.jobs import Job
from tests.support import HUB_MODEL, ROOT, SHARED, assert_same_run, checkpoint, hub_file, launch, log, metrics

SCRIPT = ROOT / "train_groupvit.py"
HEADLINES = ["top1", "miou", "rank1"]


@pytest.fixture(scope="module")
def trained(scenes, tmp_path_factory):
    output = tmp_path_factory.mktemp("trained")
    call(*tiny_arguments(scenes, output, "micro_batch_size=3", "ema=true"))
    return output


def test_a_run_keeps_a_best_for_each_evaluation(trained):
    scores = [row for row in log(trained) if "miou" in row]
    assert [row["step"] for row in scores] == [3, 6]
    for name in [*HEADLINES, *(f"ema_{name}" for name in HEADLINES)]:
        best = max(scores, key=lambda row: row[name])
        assert checkpoint(trained, f"best_{name}.pt")["step"] == best["step"]
        assert metrics(trained)[f"best_{name}"] == best[name]
    others = {"top5", "val_loss", "iou_background", "iou_tomato", "rank5", "rank10", "map", "minp"}
    assert others <= metrics(trained).keys()
    first = log(trained)[0]
    assert first["loss"] == pytest.approx(first["caption_loss"] + first["multi_label_loss"])
    assert Image.open(trained / "evaluation.png").size == (5 * 256, 4 * 256)


@pytest.mark.thorough
def test_resuming_is_exact_with_other_workers(scenes, trained, tmp_path):
    for opts in (["max_steps=2"], ["max_steps=4", "workers=2"], []):
        call(*tiny_arguments(scenes, tmp_path, "micro_batch_size=3", "ema=true", *opts))
    assert_same_run(trained, tmp_path)
    for name in HEADLINES:
        assert checkpoint(tmp_path, f"best_{name}.pt")["step"] == checkpoint(trained, f"best_{name}.pt")["step"]


def test_processes_train_as_one_does(scenes, tmp_path):
    """Each has an index folder of its own, as on nodes that share none."""
    opts = *QUIET, "max_steps=2", "classification=", "segmentation=", "retrieval=[]"
    call(*tiny_arguments(scenes, tmp_path / "one", *opts))
    sabotage = f"before(script, 'main', lambda given: given.append('index_folder={tmp_path}/' + str(rank)))"
    arguments = tiny_arguments(scenes, tmp_path / "two", *opts, "micro_batch_size=3")
    Job("train_groupvit", *arguments, ranks=2, sabotage=sabotage).end()
    one, two = ([[row["loss"], row["grad_norm"]] for row in log(tmp_path / name)] for name in ("one", "two"))
    assert len(one) == 2
    np.testing.assert_allclose(one, two, rtol=1e-4)


def test_a_run_without_test_sets_saves_each_epoch_and_scores_nothing(scenes, tmp_path, monkeypatch):
    saved = []
    save = torch.save
    monkeypatch.setattr(torch, "save", lambda state, file: saved.append(state["step"]) or save(state, file))
    for pause in ("max_steps=4", "max_steps=none"):
        call(*tiny_arguments(scenes, tmp_path, "classification=", "segmentation=", "retrieval=", pause))
    assert saved == [3, 4, 6]
    assert [row["step"] for row in log(tmp_path)] == [1, 2, 3, 4, 5, 6]
    assert not (tmp_path / "metrics.json").exists()


def test_fresh_tensors_start_anew(scenes, trained, tmp_path):
    arguments = [*tiny_arguments(scenes, tmp_path, "embedding_size=8", "max_steps=0"), "--weights", trained / "last.pt"]
    with pytest.raises(UserError, match="4 of another shape"):
        call(*arguments)
    call(*arguments, "--opts", "fresh=[head.*.down.*]")
    before = checkpoint(trained)["model"]
    after = checkpoint(tmp_path)["model"]
    changed = {name for name in after if not torch.equal(before[name], after[name])}
    assert changed == {f"head.{tower}.down.{kind}" for tower in ("image", "text") for kind in ("weight", "bias")}


def test_scores_are_the_same_on_three_processes(scenes, trained, tmp_path):
    """With two masks, one rank gets none."""
    shutil.copytree(scenes, tmp_path / "data")
    for path in sorted((tmp_path / "data/images").iterdir())[2:]:
        path.unlink()
    given = "--eval", "--weights", trained / "last.pt", "--opts", f"data={tmp_path / 'data'}", "reid_split=val"
    call(*given, "--output", tmp_path / "one")
    Job("train_groupvit", *given, "micro_batch_size=2", "--output", tmp_path / "three", ranks=3).end()
    assert metrics(tmp_path / "three") == pytest.approx(metrics(tmp_path / "one"), abs=1e-4)
    assert metrics(tmp_path / "one")["map"] == pytest.approx(metrics(trained)["map"])


@pytest.mark.parametrize(
    ("kept", "key", "name"),
    [
        (["val"], "classification=val", "top1"),
        (["images", "masks", "classes.txt"], "classification=", "miou"),
        (["imgs", "reid_raw.json"], "classification=", "rank1"),
    ],
)
def test_each_evaluation_needs_only_its_own_data(scenes, trained, tmp_path, kept, key, name):
    for entry in kept:
        (tmp_path / entry).symlink_to(scenes / entry)
    opts = f"data={tmp_path}", key, "reid_split=val"
    call("--eval", "--weights", trained / f"best_ema_{name}.pt", "--output", tmp_path / "out", "--opts", *opts)
    scores = metrics(tmp_path / "out")
    assert {key: scores[key] for key in HEADLINES if key in scores} == {name: metrics(trained)[f"best_ema_{name}"]}


@pytest.mark.parametrize("names", [["background", "tree", "{0} <b>\ncrème"], [f"thing {n}" for n in range(300)]])
def test_predict(scenes, trained, tmp_path, names):
    files = [scenes / "images/0.jpg", tmp_path / "0.png"]
    Image.new("LA", (90, 7)).save(files[1])
    call("--predict", *files, "--classes", *names, "--weights", trained / "last.pt", "--output", tmp_path)
    results = json.loads((tmp_path / "predictions.json").read_text())
    for path, result in zip(files, results, strict=True):
        assert result["file"] == str(path) and list(result["probabilities"]) == [n for n in names if n != "background"]
        assert sum(result["probabilities"].values()) == pytest.approx(1, abs=1e-5)
        mask = Image.open(result["mask"])
        assert mask.size == Image.open(path).size and np.max(mask) < len(names)
        assert Image.open(result["picture"]).width == 4 * 448  # the photo, two stages and the labels


def test_a_checkpoint_needs_no_other_file(scenes, tmp_path):
    shutil.copytree(scenes, tmp_path / "data")
    (tmp_path / "data/templates.txt").write_text("a {}\n{} on sand\n")
    opts = "max_steps=1", f"class_templates={tmp_path / 'data/templates.txt'}"
    call(*tiny_arguments(tmp_path / "data", tmp_path, *opts))
    results = []
    for _ in range(2):
        call("--predict", scenes / "images/0.jpg", "--classes", "tree", "box", "--output", tmp_path)
        results.append((tmp_path / "predictions.json").read_text())
        shutil.rmtree(tmp_path / "data", ignore_errors=True)
    assert results[0] == results[1]


@pytest.mark.thorough
def test_many_micro_batches_keep_few_files_open(scenes, tmp_path):
    opts = "batch_size=28", "micro_batch_size=1", "workers=1", "max_steps=1"
    launch(
        "bash",
        "-c",
        'ulimit -n 100; exec "$@"',
        "bash",
        sys.executable,
        SCRIPT,
        *tiny_arguments(scenes, tmp_path, *opts),
    )
    assert checkpoint(tmp_path)["step"] == 1


def test_broken_pairs_are_named_and_resampled(scenes, tmp_path, capsys):
    members = [(f"{n}.{kind}", content) for n in range(16) for kind, content in (("jpg", picture(n)), ("txt", "a box"))]
    members[6] = "3.jpg", picture()[:200]
    opts = f"train_data={write_tar(tmp_path / 'a.tar', members)}", "epochs=1"
    call(*tiny_arguments(scenes, tmp_path / "run", *opts))
    assert "a.tar: sample 3" in capsys.readouterr().out and list(checkpoint(tmp_path / "run")["unreadable"]) == [3]
    with pytest.raises(UserError, match="max_unreadable is passed"):
        call(*tiny_arguments(scenes, tmp_path / "strict", *opts, "max_unreadable=0"))


def test_fine_tuning_only_the_projectors_for_person_search(scenes, trained, tmp_path):
    records = json.loads((scenes / "reid_raw.json").read_text())
    records = [record | {"split": "train"} if record["split"] == "test" else record for record in records]
    (tmp_path / "reid_raw.json").write_text(json.dumps(records))
    (tmp_path / "imgs").symlink_to(scenes / "imgs")
    opts = f"data={tmp_path}", "train_data=auto", "classification=", "image_size=[48,16]", "multi_label=0"
    call(*tiny_arguments(scenes, tmp_path / "run", *opts, "freeze=[encoders.*]"), "--weights", trained / "last.pt")
    before, after = checkpoint(trained)["model"], checkpoint(tmp_path / "run", "best_rank1.pt")["model"]
    assert all(torch.equal(before[name], after[name]) for name in after if name.startswith("encoders"))
    assert not torch.equal(before["head.text.up.weight"], after["head.text.up.weight"])


@pytest.mark.parametrize(
    ("opts", "message"),
    [
        (["train_data=train-{000000..000004}.tar"], r"train-000004\.tar: no such file"),
        (["train_data=train-000000.tar", "train_data=train-000001.tar"], "put it in quotes"),
        (["segmentation=val"], "segmentation: .* holds none of"),
        (["segmentation=classes.txt"], "segmentation: .* expected a dataset's folder"),
        (["classification=classes.txt"], "classification: .* is neither a tar shard nor a folder"),
        (["depths=[1,1]"], "group_tokens and groups"),
        (["image_size=[32]"], r"image_size: expected \[height, width\]"),
        (["freeze=[*]"], "not valid YAML"),
        (["freeze=['*']"], "nothing to train"),
        (["class_templates=nowhere.txt"], "class_templates: 'nowhere.txt' has no"),
    ],
)
def test_mistakes_are_named_before_training(scenes, tmp_path, opts, message):
    with pytest.raises(UserError, match=message):
        call(*tiny_arguments(scenes, tmp_path, *opts))
    assert not (tmp_path / "last.pt").exists()


def test_mistakes_in_scoring(scenes, trained, tmp_path):
    weights = "--weights", trained / "last.pt", "--output", tmp_path
    cases = {
        "no weights to use": ["--eval", *tiny_arguments(scenes, tmp_path)],
        "no test set found": ["--eval", *weights, "--opts", f"data={tmp_path}", "classification=auto"],
        "heads: .* was trained with 2": ["--eval", *weights, "--opts", "heads=4"],
        "go together": ["--predict", scenes / "images/0.jpg", *weights],
        "different names": ["--predict", scenes / "images/0.jpg", "--classes", "a", "a", *weights],
        "cannot identify image": ["--predict", scenes / "classes.txt", "--classes", "a", *weights],
    }
    for message, arguments in cases.items():
        with pytest.raises(UserError, match=message):
            call(*arguments)


def test_masks_of_0_and_255_are_refused(scenes, trained, tmp_path):
    shutil.copytree(scenes, tmp_path / "data")
    for path in (tmp_path / "data/masks").iterdir():
        Image.open(path).point(lambda value: 255 if value else 0).save(path)
    with pytest.raises(UserError, match="hold only 0, and 255"):
        call("--eval", "--weights", trained / "last.pt", "--output", tmp_path, "--opts", f"data={tmp_path / 'data'}")


@pytest.mark.parametrize(
    ("name", "shards", "prompts"), [("yfcc", 437 + 1944 + 1889, 3), ("redcaps", 437 + 1944 + 1212, 0)]
)
def test_published_recipes(name, shards, prompts):
    cfg = config(name=f"groupvit_gcc_{name}")
    assert (sum(len(list(expand_braces(p))) for p in cfg.train_data), cfg.multi_label) == (shards, prompts)
    assert (cfg.batch_size, cfg.epochs, cfg.max_grad_norm, cfg.min_crop_area, cfg.erase) == (4096, 30, 5, 0.08, 0.25)


def test_a_checkpoint_of_format_1_opens(scenes, tmp_path):
    """format_1.pt stays as it was written: later code has to read it."""
    places = f"data={scenes}", f"index_folder={tmp_path}"
    call("--resume", REFERENCE / "format_1.pt", "--output", tmp_path, "--opts", *places)
    assert [row["step"] for row in log(tmp_path)] == [6, 6]
    given = "--predict", REFERENCE / "scene.png", "--classes", "tree", "box", "--output", tmp_path
    call(*given, "--weights", REFERENCE / "format_1.pt", "--opts", "precision=fp32")
    (result,) = json.loads((tmp_path / "predictions.json").read_text())
    assert result["probabilities"]["tree"] == pytest.approx(0.46466, abs=1e-4)


@pytest.mark.thorough
def test_the_demo_learns_all_three_tasks(tmp_path):
    launch(sys.executable, ROOT / "demo.py", "groupvit", cwd=tmp_path)
    scores = metrics(tmp_path / "runs/groupvit_demo")
    truths = [
        torch.tensor(labels)
        for _, labels in read_mask_set(tmp_path / "data/groupvit_demo/masks", "", Census(tmp_path, {}, False))
    ]
    shared, true, painted = sum(groupvit.count_overlap(torch.zeros_like(truth), truth, 7) for truth in truths)
    assert 100 * (shared / (true + painted - shared)).mean() == pytest.approx(10.8, abs=0.05)  # as the demo says
    assert scores["top1"] > 90 and scores["rank1"] > 60 and scores["miou"] > 60


@pytest.mark.thorough
@pytest.mark.skipif(not SHARED.exists(), reason="needs the real samples")
@pytest.mark.parametrize("pairs", ["annotations/captions_train2017.json", "shard-000000.tar"])
def test_real_pairs_are_learned_and_voc_is_scored(pairs, tmp_path):
    hub_file("tokenizer.json")
    data = [f"data={SHARED / 'data/captions'}", f"train_data={pairs}", f"retrieval={pairs}", "classification="]
    places = [f"segmentation={SHARED / 'data/voc'}", f"tokenizer={HUB_MODEL}", f"index_folder={tmp_path}"]
    recipe = ["freeze=[]", "min_crop_area=0.4", "lr=2e-3", "eval_every=1000", "epochs=240"]
    call("--config", ROOT / "configs/groupvit_demo.yml", "--output", tmp_path, "--opts", *data, *places, *recipe)
    assert metrics(tmp_path)["rank1"] > 90
    assert sum(name.startswith("iou_") and value is not None for name, value in metrics(tmp_path).items()) == 21
