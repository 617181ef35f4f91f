"""python -m tools.search"""

import json
import os
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import train_groupvit
from formats.errors import UserError
from formats.images import read_image
from formats.resizing import centre_crop
from tests.support import HUB_MODEL, SHARED, hub_file, slow
from tests.video_clip.support import call, tiny_arguments
from tools import search as tool


def search(weights, gallery, output, *queries, top=100):
    flags = ["--weights", weights, "--gallery", gallery, "--output", output, "--top", top, "--query", *queries]
    tool.main(list(map(str, flags)))
    return [result["results"] for result in json.loads((output / "results.json").read_text())]


@pytest.fixture
def gallery(scenes, clips, tmp_path):
    folder = shutil.copytree(scenes / "images", tmp_path / "gallery")
    shutil.copy(min(clips.rglob("*.mp4")), folder / "clip.MP4")
    return folder


def test_scores_are_the_models_cosines(tasks, gallery, tmp_path):
    weights = tasks("groupvit").unbroken() / "last.pt"
    (gallery / "broken.jpg").write_text("no picture")
    by_text, by_example = search(weights, gallery, gallery / "results", "a tree on sand", gallery / "3.jpg")
    assert len(by_text) == 8 and [row["score"] for row in by_text] == sorted(row["score"] for row in by_text)[::-1]
    assert by_example[0] == {"file": str(gallery / "3.jpg"), "score": pytest.approx(1, abs=1e-5)}
    assert "broken.jpg" in (gallery / "results/unreadable.txt").read_text()
    model = train_groupvit.load(weights, "", "class_templates={}")
    with torch.no_grad():
        pixels = torch.tensor(centre_crop(read_image(gallery / "3.jpg"), model.cfg.image_size)[None])
        image = F.normalize(model.embed_images(train_groupvit.normalise(pixels)))[0]
    cosine = float(image @ model.embed_classes(["a tree on sand"], "class_templates")[0])
    assert {"file": str(gallery / "3.jpg"), "score": pytest.approx(cosine, abs=1e-5)} in by_text
    row = (gallery / "results/files.txt").read_text().splitlines().index("3.jpg")
    np.testing.assert_allclose(np.load(gallery / "results/embeddings.npy")[row], image, atol=1e-5)
    assert len(search(weights, gallery, gallery / "results", "a tree")[0]) == 8  # not its own sheet


def test_only_changes_are_encoded_and_models_never_mix(tasks, gallery, tmp_path, capsys):
    groupvit, video = (tasks(name).unbroken() / "last.pt" for name in ("groupvit", "video_clip"))
    search(groupvit, gallery, tmp_path / "kept", "a tree")
    (gallery / "0.jpg").rename(gallery / "new.jpg")
    os.replace(gallery / "1.jpg", gallery / "2.jpg")
    capsys.readouterr()
    (again,) = search(groupvit, gallery, tmp_path / "kept", "a tree")
    assert "5 files are encoded already, and 2 are new or changed" in capsys.readouterr().out
    (anew,) = search(groupvit, gallery, tmp_path / "anew", "a tree")
    assert again == [row | {"score": pytest.approx(row["score"], abs=1e-5)} for row in anew]
    assert search(video, gallery, tmp_path / "kept", "rising") == search(video, gallery, tmp_path / "other", "rising")
    assert len(np.load(tmp_path / "kept/embeddings.1.npy")) == 7


@pytest.mark.parametrize("method", ["tc_clip", slow("vifi_prompted")])
def test_models_with_prompts(clips, gallery, tmp_path, method):
    call(*tiny_arguments(clips, tmp_path / "run", f"method={method}", "max_steps=0"))
    by_text, by_example = search(tmp_path / "run/last.pt", gallery, tmp_path / "out", "rising", gallery / "clip.MP4")
    assert len(by_text) == 8 and by_example[0]["file"].endswith("clip.MP4")


def test_mistakes_are_named(tasks, gallery, tmp_path):
    with pytest.raises(UserError, match="is not for train_groupvit.py or train_video_clip.py"):
        search(tasks("star").unbroken() / "last.pt", gallery, tmp_path / "out", "a face")
    with pytest.raises(UserError, match="--query: absent.jpg: No such file"):
        search(tasks("groupvit").unbroken() / "last.pt", gallery, tmp_path / "out", "absent.jpg")


@pytest.mark.thorough
@pytest.mark.skipif(not (SHARED / "data/actions").is_dir(), reason="needs the real clips")
def test_real_weights_find_glassblowers(tmp_path):
    hub_file("model.safetensors")
    folder = SHARED / "data/actions"
    lines = (folder / "train.txt").read_text().splitlines() + (folder / "val.txt").read_text().splitlines()
    wanted = {line.split()[0] for line in lines if line.endswith(" 1")}
    (found,) = search(HUB_MODEL, folder, tmp_path, "a person blowing glass", top=10)
    assert sum(os.path.basename(row["file"]) in wanted for row in found) >= 9
