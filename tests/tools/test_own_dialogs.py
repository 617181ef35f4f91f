"""From the user's photos and dialogs to a conversation: tools.features, visdial_own.yml and tools.ask."""

import csv
import io
import json
import shutil

import h5py
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw

import train_visdial as visdial
from formats import words
from formats.errors import UserError
from formats.hub import find_pretrained
from formats.own_dialogs import draw_options
from tests.star.support import tiny_resnet
from tests.support import metrics, slow
from tests.visdial.support import arguments, call, config
from tools import ask, features

COLOURS = ["red", "green", "blue", "yellow"]
NAMES = ["Max", "Luna", "Otto", "Pip"]
SMALL = ["embedding_size=16", "hidden_size=64", "min_epoch=480", "lr=1e-2", "dropout_fc=0", "eval_every=8"]


def write_dialogs(folder, train, val):
    """The colour is only in the photo, and the name only in an earlier round."""
    random = np.random.default_rng(0)
    (folder / "photos").mkdir(parents=True)
    for split, count in (("train", train), ("val", val)):
        lines = []
        for number in range(count):
            colour, name = random.choice(COLOURS), random.choice(NAMES)
            photo = Image.new("RGB", (96, 64), tuple(random.integers(90, 160, 3).tolist()))
            centre = random.integers((30, 24), (66, 40)).tolist()
            ImageDraw.Draw(photo).regular_polygon((centre, int(random.integers(20, 30))), 3 + number % 4, fill=colour)
            photo.save(folder / f"photos/{split}{number}.jpg")
            rounds = [(f"Call it {name}", "OK"), ("What is its name?", f"It's {name}")]
            rounds.insert(random.integers(3), ("What colour is it?", colour.title()))
            rounds += [("Is it flat?", "Yes")] * (number % 2)
            dialog = [{"question": question, "answer": answer} for question, answer in rounds]
            lines.append(json.dumps({"image": f"photos/{split}{number}.jpg", "caption": "A shape", "dialog": dialog}))
        (folder / f"{split}.jsonl").write_text("\n".join(lines))


def encode(data, backbone):
    features.main(["--data", str(data), "--backbone", str(backbone), "--device", "cpu"])
    with h5py.File(data / "features.h5") as file:
        return file["features"][:]


def train(data, output, *opts):
    call(*arguments(data, output, *opts, name="visdial_own"))
    return output / "last.pt"


def accuracy(folder, question):
    rows = csv.DictReader((folder / "samples.csv").read_text().splitlines())
    return np.mean([row["truth"] == row["prediction"] for row in rows if row["question"] == question])


def check_the_whole_way(data, folder, *opts):
    weights = train(data, folder / "run", *opts)
    assert (
        accuracy(folder / "run", "what colour is it?") >= 0.9 and accuracy(folder / "run", "what is its name?") >= 0.9
    )
    entry = json.loads((data / "val.jsonl").read_text().splitlines()[0])
    (colour,) = (turn["answer"].lower() for turn in entry["dialog"] if "colour" in turn["question"])
    for name in NAMES[:2]:
        questions = [f"CALL IT {name}", "What colour is it", "what is its name?"]
        flags = ["--weights", weights, "--output", folder, "--caption", "A shape", data / entry["image"]]
        ask.main([*map(str, flags), *questions])
        answers = [row["answer"] for row in json.loads((folder / "answers.json").read_text())]
        assert answers == ["ok", colour, f"it's {name.lower()}"]

    shuffled = shutil.copytree(data, folder / "shuffled")
    with h5py.File(shuffled / "features.h5", "r+") as file:
        file["features"][:] = np.random.default_rng(0).permutation(file["features"][:])
    call("--eval", "--weights", weights, "--output", folder / "wrong", "--opts", f"data={shuffled}")
    assert accuracy(folder / "wrong", "what colour is it?") <= 0.6 < accuracy(folder / "wrong", "what is its name?")
    return weights


@pytest.fixture(scope="module")
def encoded(tmp_path_factory):
    """The data's folder. Beside it is resnet.pt, an untrained backbone."""
    folder = tmp_path_factory.mktemp("own")
    write_dialogs(folder / "data", train=72, val=12)
    tiny_resnet(folder / "resnet.pt")
    encode(folder / "data", folder / "resnet.pt")
    return folder / "data"


@pytest.mark.parametrize("decoder", ["gen", slow("disc")])
def test_answers_follow_the_photo_and_the_history(encoded, tmp_path, decoder):
    check_the_whole_way(encoded, tmp_path, *SMALL, f"decoder={decoder}")


@pytest.mark.thorough
def test_the_same_with_the_real_backbone_and_the_defaults(tmp_path):
    try:
        find_pretrained("timm/resnet18.a1_in1k", "model.safetensors")
    except UserError:
        pytest.skip("needs the network, for timm/resnet18.a1_in1k")
    write_dialogs(tmp_path / "data", train=100, val=40)
    encode(tmp_path / "data", "timm/resnet18.a1_in1k")
    check_the_whole_way(tmp_path / "data", tmp_path)


def test_a_chat_with_a_discriminative_model(encoded, tmp_path, monkeypatch):
    weights = train(encoded, tmp_path / "run", *SMALL, "decoder=disc", "step_per=round", "max_steps=4")
    assert 0 < metrics(tmp_path / "run")["mrr"] <= 100
    monkeypatch.setattr("sys.stdin", io.StringIO("Ünknown words\nis it flat\n\nnot read\n"))
    ask.main(["--weights", str(weights), "--output", str(tmp_path), str(encoded / "photos/val0.jpg")])
    rows = json.loads((tmp_path / "answers.json").read_text())
    assert [row["question"] for row in rows] == ["Ünknown words", "is it flat"]
    assert all(row["answer"] in (encoded / "train.jsonl").read_text().lower() for row in rows)


def test_features_continue_and_backbones_never_mix(encoded, tmp_path, monkeypatch, capsys):
    data = tmp_path / "data"
    backbone = encoded.parent / "resnet.pt"
    write_dialogs(data, train=3, val=2)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(features, "merge", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        encode(data, backbone)
    (data / "photos/val1.jpg").write_text("broken")
    with pytest.raises(UserError, match="1 photos cannot be read"):
        encode(data, backbone)
    shutil.copy(data / "photos/train0.jpg", data / "photos/val1.jpg")
    stored = encode(data, backbone)
    assert capsys.readouterr().out.count("; 1 are to be encoded") == 2
    np.testing.assert_allclose(stored[4], stored[0], atol=1e-2)
    assert stored.any((1, 2)).all() and not (data / ".features").exists()

    weights = train(data, tmp_path / "run", *SMALL, "max_steps=0")
    state = torch.load(backbone)
    torch.save(state | {"conv1.weight": -state["conv1.weight"]}, tmp_path / "other.pt")
    assert not np.allclose(encode(data, tmp_path / "other.pt"), stored) and (data / "features.1.h5").exists()
    with pytest.raises(UserError, match="features are from .*other.pt, but .* those of .*resnet.pt"):
        call("--eval", "--weights", weights, "--output", tmp_path)
    with pytest.raises(UserError, match="other weights than the training features"):
        ask.main(["--weights", str(weights), "--backbone", str(tmp_path / "other.pt"), str(data / "photos/val0.jpg")])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"image": "a.jpg"}', "train.jsonl:1: lacks a key: 'dialog'"),
        ('{"image": "a.jpg", "dialog": [{"question": "a", "answer": null}]}', "train.jsonl:1: expected a text"),
        ("[", "train.jsonl:1: Expecting value"),
        ('{"image": "a.jpg", "dialog": [{"question": "a", "answer": 2}]}', "run python -m tools.features"),
    ],
)
def test_mistakes_are_named(tmp_path, line, message):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/train.jsonl").write_text(line)
    with pytest.raises(UserError, match=message):
        visdial.read_split(config(tmp_path / "data", name="visdial_own"), "train")


@given(st.lists(st.integers(-1, 30), max_size=40), st.integers(1, 12))
def test_drawn_options_are_distinct_and_hold_the_answer(answers, count):
    answers = np.array([[3, *answers]])
    (options,), (truth,) = draw_options(answers, count, seed=0)
    for answer, row, place in zip(answers[0], options, truth, strict=True):
        assert row[place] == answer
        assert answer < 0 or (len(set(row)) == min(count, len(set(answers[0]) - {-1})) and set(row) <= set(answers[0]))


def test_capitals_find_the_lower_case_word():
    assert words.word_ids(["Yes", "Paris", "paris"], [*words.SPECIAL_WORDS, "yes", "Paris"]).tolist() == [4, 5, 3]
