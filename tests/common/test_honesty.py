"""A score covers nothing that was trained on, and a run continues only on its own data and weights."""

import json
import shutil
from dataclasses import replace

import h5py
import pytest
import torch

import train_video_clip as video
from formats.errors import UserError
from tests.common.test_folder import call
from tests.star.test_data import some_faces, write_pts
from tests.support import checkpoint, metrics
from tests.visdial.support import edit_json

POINTS = ["points=4", "edges=[]", "flip_pairs=[]", "normaliser=[]"]


def copy_of(task, folder):
    return replace(task, data=shutil.copytree(task.data, folder))


def as_released(path):
    """Without what format 1 did not record at first."""
    saved = torch.load(path, weights_only=True)
    torch.save({key: saved[key] for key in saved.keys() - {"trained", "held_out", "digests", "started_digest"}}, path)


def undivided(tasks, name, folder):
    """A task on a folder without splits, its keys, its score's count, and what adds a sample that sorts first."""
    task = tasks(name)
    if name == "star":
        *faces, extra = some_faces(13, 4)
        for number, face in enumerate(faces):
            write_pts(folder / f"{number:02}.png", *face)
        return replace(task, data=folder), POINTS, "faces", lambda data: write_pts(data / "0.png", *extra)
    shutil.copytree(task.data / "train", folder)
    keys = [f"backbone={task.data / 'clip.pt'}"]
    first = min(folder.glob("*/*"))
    extra = next(task.data.glob("val/*/*"))
    return (
        replace(task, data=folder),
        keys,
        "videos",
        lambda data: shutil.copy(extra, data / first.parent.name / "!.mp4"),
    )


@pytest.mark.parametrize("name", ["star", "video_clip"])
def test_what_was_held_out_is_scored_after_the_folder_has_moved_and_grown(tasks, tmp_path, name):
    task, keys, count, add_sample = undivided(tasks, name, tmp_path / "data")
    call(task, tmp_path / "run", *keys, "max_steps=1")
    as_released(shutil.copy(tmp_path / "run/last.pt", tmp_path / "released.pt"))

    def score(data, weights):
        call(replace(task, data=data), tmp_path / "eval", *keys, flags=["--eval", "--weights", tmp_path / weights])
        scores = metrics(tmp_path / "eval")
        return scores[count], scores["nme" if name == "star" else "top1"]

    expected = score(task.data, "run/last.pt")
    assert expected[0] == metrics(tmp_path / "run")[count]
    moved = shutil.copytree(task.data, tmp_path / "moved")
    assert score(moved, "released.pt") == expected
    for data in (moved, task.data):
        add_sample(data)
        assert score(data, "run/last.pt") == expected
    with pytest.raises(UserError, match="has changed since, and they do not record"):
        score(task.data, "released.pt")


def leak(task):
    """Puts one training sample into the test set. Returns the keys for that."""
    data = task.data
    if task.name == "star":
        train, test = (next(data.rglob(f"*_{split}.txt")) for split in ("train", "test"))
        test.write_text(test.read_text().strip() + "\n" + train.read_text().splitlines()[0])
    if task.name == "video_clip":
        clip = min(data.glob("train/*/*"))
        (data / "val" / clip.parent.name / "link.mp4").symlink_to(clip)
    if task.name == "groupvit":
        rows = [f"imgs/{path.name},a box" for path in sorted(data.glob("imgs/*"))]
        (data / "a.csv").write_text("\n".join(["image,caption", *rows[:3]]))
        (data / "b.csv").write_text("\n".join(["image,caption", *rows[2:6]]).replace("box", "ball"))
        return ["train_data=a.csv", "retrieval=b.csv"]
    if task.name == "visdial":
        train = json.loads((data / "visdial_1.0_train.json").read_text())["data"]

        def add_dialog(content):
            val = content["data"]
            dialog = train["dialogs"][0]
            for entry in dialog["dialog"]:
                entry["question"] += len(val["questions"])
                entry["answer"] += len(val["answers"])
                entry["answer_options"] = [option + len(val["answers"]) for option in entry["answer_options"]]
            val.update({key: val[key] + train[key] for key in ("questions", "answers")})
            val["dialogs"].append(dialog)

        edit_json(data / "visdial_1.0_val.json", add_dialog)
    return []


def test_a_training_sample_in_the_test_set_is_left_out(task, tmp_path, capsys):
    leaky = copy_of(task, tmp_path / "data")
    keys = leak(leaky)
    call(leaky, tmp_path / "run", *keys, "max_steps=0")
    call(leaky, tmp_path / "run", *keys, flags=["--eval"])
    printed = capsys.readouterr().out
    assert printed.count("1 test samples are training samples too") == 2
    if task.name == "groupvit":
        assert printed.count("retrieval: 3 images") == 2
    else:
        call(task, tmp_path / "clean", "max_steps=0")
        assert metrics(tmp_path / "run") == metrics(tmp_path / "clean")


def test_only_the_whole_training_set_is_scored_on_purpose(tasks, tmp_path, capsys):
    task = copy_of(tasks("groupvit"), tmp_path / "data")
    leak(task)
    with pytest.raises(UserError, match="all 3 test samples are training samples too"):
        call(task, tmp_path / "run", "train_data=[a.csv, b.csv]", "retrieval=a.csv")
    call(task, tmp_path / "run", "train_data=a.csv", "retrieval=a.csv", "max_steps=0")
    assert "so their scores are too high" in capsys.readouterr().out


def test_star_picks_its_best_on_val_and_reports_test(tasks, tmp_path):
    faces = iter(some_faces(9, 4))
    for folder, count in {"Training": 4, "validation": 2, "testing": 3}.items():
        for number in range(count):
            write_pts(tmp_path / f"data/{folder}/{number}.png", *next(faces))
    task = replace(tasks("star"), data=tmp_path / "data")
    call(task, tmp_path, *POINTS, "max_steps=0")
    call(task, tmp_path, *POINTS, flags=["--eval"])
    assert (metrics(tmp_path)["faces"], metrics(tmp_path / "eval_last")["faces"]) == (2, 3)


def relabel(task, split):
    """Changes one label, and no count."""
    if task.name == "star":
        path = next(task.data.rglob(f"*_{split.replace('val', 'test')}.txt"))
        path.write_text("1" + path.read_text())
    if task.name == "video_clip":
        first, *_, last = sorted(task.data.glob(f"{split}/*/*"))
        first.rename(last.with_name("moved.mp4"))
    if task.name == "groupvit":
        first, second = sorted(task.data.glob("*.tar"))[:2]
        if split == "train":
            shutil.copy(second, first)
        else:
            (task.data / "classes.txt").write_text((task.data / "classes.txt").read_text().replace("box", "crate"))
    if task.name == "visdial":
        edit_json(task.data / f"visdial_1.0_{split}.json", lambda file: file["data"]["dialogs"][0].update(caption="x"))


@pytest.mark.parametrize(("split", "kind"), [("train", "training"), ("val", "test")])
def test_other_samples_are_another_run_but_a_moved_folder_is_not(task, tmp_path, split, kind):
    output = shutil.copytree(task.unbroken(ranks=1), tmp_path / "run")
    moved = copy_of(task, tmp_path / "data")
    call(moved, output)
    relabel(moved, split)
    with pytest.raises(UserError, match=f"the {kind} set's names or labels are not those of"):
        call(moved, output)


@pytest.mark.usually("star")
def test_starting_weights_are_known_by_their_content(task, tmp_path):
    weights = shutil.copy(task.unbroken(ranks=1) / "last.pt", tmp_path / "start.pt")
    call(task, tmp_path / "run", "max_steps=0", flags=["--weights", weights])
    moved = weights.rename(tmp_path / "moved.pt")
    call(task, tmp_path / "run", "max_steps=1", flags=["--weights", moved])
    shutil.copy(tmp_path / "run/last.pt", weights)
    with pytest.raises(UserError, match="started from other weights than --weights"):
        call(task, tmp_path / "run", flags=["--weights", weights])


def test_another_backbone_under_the_same_path_is_another_run(tasks, tmp_path):
    task = copy_of(tasks("video_clip"), tmp_path / "data")
    output = shutil.copytree(tasks("video_clip").unbroken(ranks=1), tmp_path / "run")
    state = torch.load(task.data / "clip.pt", weights_only=True)
    torch.save({name: 2 * tensor for name, tensor in state.items()}, task.data / "clip.pt")
    with pytest.raises(UserError, match=r"started from other weights than .*clip\.pt"):
        call(task, output)


def test_a_run_continues_once_its_broken_samples_are_repaired(tasks, tmp_path):
    task = copy_of(tasks("visdial"), tmp_path / "data")
    path = task.data / "features_faster_rcnn_x101_train.h5"
    with h5py.File(path, "r+") as file:
        file["features"][:3] = 0
    with pytest.raises(UserError, match="max_unreadable is passed"):
        call(task, tmp_path / "run", "batch_size=11", "save_every=1")
    with pytest.raises(UserError, match="max_unreadable is passed"):
        call(task, tmp_path / "run", "batch_size=11")
    shutil.copy(tasks("visdial").data / path.name, path)
    call(task, tmp_path / "run", "batch_size=11", "max_steps=2")
    assert checkpoint(tmp_path / "run")["step"] == 2


def test_scoring_takes_the_models_keys_from_its_weights_and_no_stale_lists(tasks, tmp_path):
    task = copy_of(tasks("video_clip"), tmp_path / "data")
    listed = sorted(task.data.glob("val/*/*"))[::2]
    (task.data / "some.txt").write_text("\n".join(str(path.relative_to(task.data)) for path in listed))
    call(task, tmp_path, "max_steps=0", "frames=3", "template=a {}", f"val_list={task.data / 'some.txt'}")
    model = video.load(tmp_path / "last.pt", "vifi_k400")
    assert (model.cfg.frames, model.templates, model.cfg.test_crops) == (3, ["a {}"], 3)
    assert video.load(tmp_path / "last.pt", "vifi_k400", "frames=5").cfg.frames == 5
    moved = shutil.copytree(task.data, tmp_path / "moved")
    assert video.load(tmp_path / "last.pt", "", f"data={moved}").cfg.val_list == str(moved / "some.txt")
    assert video.load(tmp_path / "last.pt", "", f"data={tasks('video_clip').data}").cfg.val_list == ""
