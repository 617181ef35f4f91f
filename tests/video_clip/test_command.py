"""train_video_clip.py as users run it."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image

import demo
from formats.errors import UserError
from tests.jobs import Job
from tests.support import HUB_MODEL, ROOT, SHARED, assert_same_run, checkpoint, hub_file, launch, log, metrics, slow
from tests.video_clip.support import REFERENCE, call, tiny_arguments

SCRIPT = ROOT / "train_video_clip.py"
ACTIONS = SHARED / "data/actions"
RECIPES = sorted([*ROOT.glob("configs/vifi_*.yml"), *ROOT.glob("configs/tc_clip_*.yml")])
needs_real_clips = pytest.mark.skipif(not ACTIONS.is_dir(), reason="needs the real clips")


@pytest.fixture(scope="module")
def trained(clips, tmp_path_factory):
    """A finished run whose backbone and template files are gone."""
    folder = tmp_path_factory.mktemp("trained")
    shutil.copytree(clips, folder / "base", ignore=shutil.ignore_patterns("train", "val"))
    (folder / "base/templates.txt").write_text("a photo of a {}.\n{}\n")
    opts = f"backbone={folder / 'base/clip.pt'}", f"template={folder / 'base/templates.txt'}", "test_clips=2"
    call(*tiny_arguments(clips, folder, *opts))
    shutil.rmtree(folder / "base")
    return folder


def predictions(folder):
    return json.loads((folder / "predictions.json").read_text())


@pytest.mark.thorough
def test_the_demo_learns(tmp_path):
    printed = launch(sys.executable, ROOT / "demo.py", "video_clip", cwd=tmp_path).stdout
    run = tmp_path / "runs/video_clip_demo"
    assert metrics(run)["top1"] > 60
    assert f"after:  {metrics(run)['top1']:6.2f}" in printed
    assert Image.open(run / "evaluation.png").height > 500


def test_a_checkpoint_alone_scores_the_same_again(trained, tmp_path):
    call("--eval", "--weights", trained / "last.pt", "--output", tmp_path, "--opts", "precision=fp32", "workers=1")
    assert metrics(tmp_path) == {name: value for name, value in metrics(trained).items() if "best" not in name}
    assert (metrics(tmp_path)["videos"], metrics(tmp_path)["listed"]) == (12, 12)
    per_class = json.loads((tmp_path / "per_class.json").read_text())["top1"]
    assert list(per_class) == sorted(demo.ACTIONS) == checkpoint(trained, "best_top1.pt")["classes"]
    assert np.mean(list(per_class.values())) == pytest.approx(metrics(tmp_path)["top1"])


def test_a_checkpoint_alone_predicts(trained, clips, tmp_path):
    files = sorted(clips.glob("val/b*/0.mp4"))
    given = "--predict", *files, files[0], "--weights", trained / "last.pt", "--output", tmp_path
    call(*given, "--features", "--opts", "precision=fp32")
    results = predictions(tmp_path)
    features = np.load(tmp_path / "features.npy")
    assert [result["file"] for result in results] == [str(file) for file in (*files, files[0])]
    assert list(results[0]["probabilities"]) == sorted(demo.ACTIONS)
    assert sum(results[1]["probabilities"].values()) == pytest.approx(1)
    assert len({result["strip"] for result in results}) == 3
    assert Image.open(results[2]["strip"]).width > 1000
    np.testing.assert_allclose((features @ features.T)[0, [0, 2]], 1, atol=1e-5)
    assert not np.allclose(features[0], features[1], atol=1e-4)
    call(*given, "--classes", "ñ {} <b>", "rain", "--opts", "test_crops=3")
    assert list(predictions(tmp_path)[0]["probabilities"]) == ["ñ {} <b>", "rain"]


def test_a_checkpoint_of_format_1_still_predicts_and_resumes(tmp_path):
    """Never write this file again: a new format needs a migration, and a file of its own."""
    saved = REFERENCE / "format_1.pt"
    opts = "--opts", f"data={tmp_path}", "precision=fp32"
    call("--predict", REFERENCE / "wide.mp4", "--weights", saved, "--output", tmp_path, *opts)
    assert predictions(tmp_path)[0]["probabilities"] == pytest.approx({"ball": 0.45834, "rain": 0.54166}, abs=1e-3)
    (tmp_path / "labels.txt").write_text("ball\nrain")
    for part in ("train", "val"):
        (tmp_path / f"{part}.txt").write_text(f"{REFERENCE}/wide.mp4 0\n{REFERENCE}/tall.mp4 1")
    call("--resume", saved, "--output", tmp_path / "run", *opts, "epochs=3")
    assert [row["step"] for row in log(tmp_path / "run") if "loss" in row] == [3]


@pytest.mark.parametrize("method", [slow("vifi"), slow("vifi_image"), "tc_clip"])
def test_a_resumed_run_equals_an_unbroken_one(clips, tmp_path, method):
    opts = f"method={method}", "micro_batch_size=3", "ema=true"
    call(*tiny_arguments(clips, tmp_path / "whole", *opts))
    call(*tiny_arguments(clips, tmp_path / "parts", *opts, "max_steps=3"))
    call(*tiny_arguments(clips, tmp_path / "parts", *opts, "backbone=moved.pt"))
    assert_same_run(tmp_path / "whole", tmp_path / "parts")
    row = log(tmp_path / "whole")[1]
    if method == "tc_clip":
        assert row["lr"] == pytest.approx(10 * row["min_lr"], rel=0.01)
    else:
        assert "min_lr" not in row
    assert "best_ema_top1" in metrics(tmp_path / "whole")


@pytest.mark.parametrize(
    ("method", "processes", "micro"),
    [("vifi", 3, 2), slow("vifi_text", 2, 1), ("tc_clip", 2, 2), slow("vifi_prompted", 2, 2)],
)
def test_several_processes_train_like_one(clips, tmp_path, method, processes, micro):
    """Texts take several rows, and micro-batches cut through the mixing groups. With one clip each, one is a filler."""
    (tmp_path / "templates.txt").write_text("".join(f"{number} {{}}\n" for number in range(6)))
    opts = f"method={method}", f"template={tmp_path / 'templates.txt'}", "batch_size=7"
    call(*tiny_arguments(clips, tmp_path / "one", *opts))
    arguments = tiny_arguments(clips, tmp_path / "many", *opts, f"micro_batch_size={micro}")
    Job("train_video_clip", *arguments, ranks=processes).end()
    for one, many in zip(log(tmp_path / "one"), log(tmp_path / "many"), strict=True):
        names = one.keys() - {"samples_per_s", "data_wait_s"}
        assert {name: many[name] for name in names} == pytest.approx({name: one[name] for name in names}, rel=1e-3)


def test_prompts_start_from_a_finished_run_and_leave_it_alone(trained, clips, tmp_path):
    call("--weights", trained / "last.pt", *tiny_arguments(clips, tmp_path, "method=vifi_prompted", "backbone=none.pt"))
    before, after = checkpoint(trained)["model"], checkpoint(tmp_path)["model"]
    torch.testing.assert_close({name: after[name] for name in before}, before, rtol=0, atol=0)
    assert len(after) == len(before) + 4


def test_fresh_tensors_start_anew_from_the_backbone_and_are_kept_on_resuming(clips, tmp_path):
    opts = "method=vifi_text", "fresh=[image.projection, text.projection]"
    call(*tiny_arguments(clips, tmp_path / "whole", *opts))
    backbone = torch.load(clips / "clip.pt")
    frozen = checkpoint(tmp_path / "whole")["model"]
    assert torch.equal(frozen["image.class_token"], backbone["visual.class_embedding"])
    assert not torch.equal(frozen["image.projection"], backbone["visual.proj"])
    call(*tiny_arguments(clips, tmp_path / "parts", *opts, "max_steps=2"))
    call(*tiny_arguments(clips, tmp_path / "parts", *opts))
    assert_same_run(tmp_path / "whole", tmp_path / "parts")


def test_a_weight_ensemble_of_nothing_tuned_is_the_backbone(trained, clips, tmp_path):
    given = "--predict", next(clips.glob("val/*/0.mp4")), "--classes", "ball", "rain"
    call(*given, *tiny_arguments(clips, tmp_path / "plain"))
    for share in (0, 0.7):
        call(
            *given,
            "--weights",
            trained / "last.pt",
            *tiny_arguments(clips, tmp_path, f"weight_ensemble={share}", "template=auto"),
        )
        assert (predictions(tmp_path)[0]["probabilities"] == predictions(tmp_path / "plain")[0]["probabilities"]) == (
            share == 0
        )


def test_base_to_novel_with_shots(clips, tmp_path):
    (tmp_path / "base.txt").write_text("\n".join(demo.ACTIONS[:4]))
    (tmp_path / "novel.txt").write_text("\n".join(demo.ACTIONS[4:]))
    call(
        *tiny_arguments(clips, tmp_path, f"labels={tmp_path}/base.txt", f"novel_labels={tmp_path}/novel.txt", "shots=2")
    )
    scores = metrics(tmp_path)
    assert (checkpoint(tmp_path)["samples"], scores["videos"], scores["novel_videos"]) == (8, 8, 4)
    assert scores["hm"] == pytest.approx(2 / (1 / scores["top1"] + 1 / scores["novel_top1"]))
    assert scores["top5"] == 100


@pytest.mark.thorough
@pytest.mark.parametrize("config", RECIPES, ids=lambda path: path.stem)
def test_every_config_trains_and_scores(clips, tmp_path, monkeypatch, config):
    monkeypatch.chdir(tmp_path)
    for name, classes in (("base", demo.ACTIONS[:3]), ("novel", demo.ACTIONS[3:])):
        (tmp_path / f"{name}_labels.csv").write_text("".join(f"{n},{action}\n" for n, action in enumerate(classes)))
    given = "--config", config, "--opts", f"data={clips}", f"backbone={clips / 'clip.pt'}", "prompt_depth=2", "frames=2"
    call(*given, "max_steps=1")
    call(*given, "--eval")
    scores = metrics(tmp_path / "runs" / config.stem / "eval_last")
    assert scores["videos"] + scores.get("novel_videos", 0) == 12
    assert ("hm" in scores) == ("novel" in config.stem)


def test_three_splits_give_a_mean_and_a_deviation(clips, tmp_path):
    """One video under each of the two labels: exactly one of them is right."""
    (tmp_path / "names.txt").write_text("ball\nrain")
    for number, labels in enumerate(([0], [1], [0, 1])):
        (tmp_path / f"{number}.txt").write_text("".join(f"val/falling rain/0.mp4 {label}\n" for label in labels))
    lists = f"val_list=[{tmp_path}/0.txt, {tmp_path}/1.txt, {tmp_path}/2.txt]"
    call("--eval", *tiny_arguments(clips, tmp_path, lists, f"labels={tmp_path}/names.txt"))
    scores = metrics(tmp_path)
    assert (scores["top1"], scores["split3_top1"]) == (50, 50)
    assert scores["top1_std"] == pytest.approx(np.std([0, 50, 100]))


@pytest.fixture
def damaged(clips, tmp_path):
    """In each part, one listed video is absent and one is broken."""
    data = shutil.copytree(clips, tmp_path / "data")
    (data / "labels.txt").write_text("\n".join(demo.ACTIONS))
    for part in ("train", "val"):
        videos = sorted((data / part).glob("*/*"))
        lines = [f"{path.relative_to(data)} {demo.ACTIONS.index(path.parent.name)}" for path in videos]
        (data / f"{part}.txt").write_text("\n".join(lines))
        videos[0].unlink()
        videos[-1].write_bytes(b"")
    return data


def test_missing_and_broken_videos_are_named_and_counted(damaged, tmp_path, capsys):
    call(*tiny_arguments(damaged, tmp_path / "a", "micro_batch_size=1"))
    assert "on 10 of 12 videos" in capsys.readouterr().out
    assert (metrics(tmp_path / "a")["videos"], metrics(tmp_path / "a")["listed"]) == (10, 12)
    assert "train/blowing bubbles/0.mp4 is not in" in (tmp_path / "a/unread_train.txt").read_text()
    assert (tmp_path / "a/log.txt").read_text().count("train/waving a flag/2.mp4") == 1
    absent, broken = (tmp_path / "a/unread_val.txt").read_text().splitlines()
    assert "val/blowing bubbles/0.mp4" in absent
    assert "val/waving a flag/1.mp4" in broken
    call(*tiny_arguments(damaged, tmp_path / "b", "micro_batch_size=1", "max_steps=1"))
    call(*tiny_arguments(damaged, tmp_path / "b", "micro_batch_size=1"))
    assert_same_run(tmp_path / "a", tmp_path / "b")


def test_training_stops_past_max_unreadable_and_resumes_when_it_is_raised(damaged, tmp_path):
    with pytest.raises(UserError, match="max_unreadable is passed: 1 of 18 training samples are missing"):
        call(*tiny_arguments(damaged, tmp_path / "run", "max_unreadable=0"))
    with pytest.raises(UserError, match="max_unreadable is passed: .*waving a flag/2.mp4"):
        call(*tiny_arguments(damaged, tmp_path / "run", "max_unreadable=0.05"))
    call(*tiny_arguments(damaged, tmp_path / "run"))
    assert [row["step"] for row in log(tmp_path / "run") if "loss" in row] == [1, 2, 3, 4]


def test_ranks_count_each_others_broken_videos(damaged, tmp_path):
    call("--eval", *tiny_arguments(damaged, tmp_path / "one"))
    Job("train_video_clip", "--eval", *tiny_arguments(damaged, tmp_path / "two"), ranks=2).end()
    for name in ("metrics.json", "unread_val.txt", "per_class.json"):
        assert (tmp_path / "one" / name).read_text() == (tmp_path / "two" / name).read_text()


def test_edited_names_do_not_slip_into_a_resumed_or_another_run(damaged, tmp_path):
    arguments = tiny_arguments(damaged, tmp_path / "run", "labels=labels.txt")
    call(*arguments, "max_steps=1")
    (damaged / "labels.txt").write_text("\n".join([*demo.ACTIONS[:-1], "something else"]))
    with pytest.raises(UserError, match="the classes differ"):
        call(*arguments)
    (tmp_path / "other.txt").write_text("a.mp4 0")
    with pytest.raises(UserError, match="labels: not set"):
        call("--eval", "--weights", tmp_path / "run/last.pt", "--opts", f"data={tmp_path}", "val_list=other.txt")


@pytest.mark.parametrize(
    ("flags", "opts", "message"),
    [
        (["--eval", "--weights", "absent.pth"], [], "absent.pth: no such file"),
        (["--eval"], ["backbone=absent.pt"], "backbone: absent.pt: no such file"),
        (["--eval"], ["tokenizer=absent.json"], "tokenizer: absent.json: no such file"),
        (["--eval"], [f"tokenizer={SCRIPT}"], "not a tokenizer.json"),
        (["--eval"], ["test_crops=2"], "test_crops: expected 1 or 3"),
        (["--eval"], [f"data={ROOT / 'docs'}"], "no labelled val videos"),
        (["--predict", "absent.mp4", "--classes", "a"], [], "absent.mp4: no such file"),
        (["--predict", SCRIPT, "--classes", "a"], [], "train_video_clip.py: "),
        (["--predict", SCRIPT], [], "needs --classes"),
        ([], ["method=clip"], "nothing to train"),
        ([], ["splits=[1,2]"], "train on one"),
        ([], ["method=vifi_prompted", "prompt_depth=3"], "prompt_depth"),
    ],
)
def test_mistakes_are_named(clips, tmp_path, flags, opts, message):
    with pytest.raises(UserError, match=message):
        call(*flags, *tiny_arguments(clips, tmp_path, *opts))


@pytest.mark.thorough
def test_a_fork_needs_no_format_library_until_it_reads_that_format(clips, tmp_path):
    for name in ("train_video_clip.py", "common.py"):
        shutil.copy(ROOT / name, tmp_path)
    shutil.copytree(ROOT / "formats", tmp_path / "formats")
    for package in ("av", "safetensors", "huggingface_hub"):
        (tmp_path / f"{package}.py").write_text("raise ImportError('absent')")
    command = [sys.executable, "train_video_clip.py", "--eval", *tiny_arguments(clips, tmp_path)]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "pip install av" in done.stderr


def real_arguments(name, output, *opts):
    hub_file("model.safetensors")
    opts = f"backbone={HUB_MODEL}", f"data={ACTIONS / 'videos'}", *opts
    return "--config", ROOT / f"configs/{name}.yml", "--output", output, "--opts", *opts


@pytest.mark.thorough
def test_weights_may_be_a_hub_id(tmp_path):
    hub_file("model.safetensors")
    given = "--config", ROOT / "configs/vifi_small.yml", "--predict", REFERENCE / "wide.mp4", "--classes", "a", "b"
    call(*given, "--output", tmp_path / "weights", "--weights", HUB_MODEL, "--opts", "backbone=unused.pt")
    call(*given, "--output", tmp_path / "backbone", "--opts", f"backbone={HUB_MODEL}")
    assert (
        predictions(tmp_path / "weights")[0]["probabilities"] == predictions(tmp_path / "backbone")[0]["probabilities"]
    )


@pytest.mark.thorough
@needs_real_clips
def test_real_weights_name_real_clips(tmp_path):
    files = f"val_list={ACTIONS / 'novel_val.txt'}", f"labels={ACTIONS / 'novel_labels.csv'}"
    call("--eval", *real_arguments("vifi_k400", tmp_path, *files, "frames=8", "test_clips=1", "test_crops=1"))
    assert metrics(tmp_path)["videos"] == 14
    assert metrics(tmp_path)["top1"] >= 100 * 13 / 14


@pytest.mark.thorough
@needs_real_clips
def test_fine_tuning_learns_permuted_names(tmp_path):
    names = [line.split(",")[1] for line in (ACTIONS / "labels.csv").read_text().splitlines()[1:]]
    (tmp_path / "names.txt").write_text("\n".join(names[1:] + names[:1]))
    files = f"train_list={ACTIONS / 'train.txt'}", f"val_list={ACTIONS / 'val.txt'}", f"labels={tmp_path / 'names.txt'}"
    call("--eval", *real_arguments("vifi_small", tmp_path / "before", *files))
    call(*real_arguments("vifi_small", tmp_path / "after", *files))
    assert metrics(tmp_path / "before")["top1"] <= 100 / 6
    assert metrics(tmp_path / "after")["top1"] > 80
    shutil.rmtree(tmp_path / "after")  # 3 GB
