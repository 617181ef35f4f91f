"""Question types, the hidden dictionary and ensembles. Numbers are from visdial-principles at b363b9c."""

import json
import shutil

import numpy as np
import pytest
import torch

import train_visdial as visdial
from formats.buckets import bucket_texts
from formats.errors import UserError
from formats.question_types import mark_usual_answers
from tests.support import assert_same_run, checkpoint, log, metrics
from tests.visdial.support import SIZES, arguments, call, config, tiny_arguments


def test_the_question_type_loss_is_the_authors():
    scores = torch.arange(60.0).mul(1.7).sin().mul(3).view(2, 30).requires_grad_()
    is_usual = (torch.arange(60) % 3 == 0).float().view(2, 30)
    loss = visdial.question_type_loss(scores, torch.tensor([4, 17]), is_usual, visdial.Config(ce_weight=0.4)).mean()
    assert loss.item() == pytest.approx(3.18655944, rel=1e-6)
    assert torch.autograd.grad(loss, scores)[0].norm().item() == pytest.approx(0.30374819, rel=1e-5)


def test_the_authors_dictionary_gives_their_scores():
    shapes = {"user_dict": (100, 12), "word_embed.weight": (10, 8)}
    for rnn in ("hist", "option"):
        for layer, inputs in enumerate((8, 12)):
            kinds = {"weight_ih": (48, inputs), "weight_hh": (48, 12), "bias_ih": (48,), "bias_hh": (48,)}
            shapes |= {f"{rnn}_rnn.rnn_model.{kind}_l{layer}": shape for kind, shape in kinds.items()}
    for name, shape in {"Wc": (12, 24), "Wd": (12, 12), "Wall": (1, 12)}.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    state = {name: (torch.arange(np.prod(shape)) * len(name) + 1).sin().view(shape) for name, shape in shapes.items()}
    cfg = visdial.Config(dictionary="alone", embedding_size=8, hidden_size=12)
    model = visdial.load_model(cfg, {"theirs": {"model": state}}, list("0123456789")).eval()
    history = bucket_texts(np.array([[[4, 5, 0], [6, 7, 2], [9, 9, 9]]]))  # round 1 does not see the last
    answers = bucket_texts(np.array([[[[8, 0], [9, 4], [5, 0]]]]))
    turn = visdial.Turn(torch.tensor([[1]]), None, None, history, answers, answers.rows, None, None, 1)
    assert model(None, turn).flatten().tolist() == pytest.approx([0.06809375, 0.08812602, 0.06685381], abs=1e-6)


def usual_answers(split, dialog, number):
    return {
        text for text, usual in zip(split.texts(), split.is_usual[split.types[dialog, number]], strict=True) if usual
    }


def test_types_are_derived_or_read(dialogs, tmp_path):
    data = shutil.copytree(dialogs, tmp_path / "data")
    split = visdial.read_split(config(data, *SIZES), "train")
    texts = split.texts()
    mark_usual_answers([split], min_count=1)
    opening = texts[split.questions[0, 0]].split()[:2]
    pairs = zip(split.questions.flat, split.answers.flat, strict=True)
    assert usual_answers(split, 0, 0) == {
        texts[answer] for asked, answer in pairs if texts[asked].split()[:2] == opening
    }
    names = [opening[0], " ".join(opening), "other"]  # the last that fits counts
    (data / "qt_count.json").write_text(json.dumps(dict.fromkeys(names, 9)))
    (data / "qt_scores.json").write_text(json.dumps({name: {str(number): 1} for number, name in enumerate(names)}))
    mark_usual_answers([split], min_count=1)
    assert usual_answers(split, 0, 0) == {texts[1]} and split.types.max() == 2


@pytest.fixture(scope="module")
def stage_1(dialogs, tmp_path_factory):
    output = tmp_path_factory.mktemp("stage_1")
    call(*tiny_arguments(dialogs, output, "encoder=hciae", "p1=false", "max_steps=2"))
    return output / "last.pt"


def tune(dialogs, output, name, weights, *opts):
    call("--weights", *weights, *arguments(dialogs, output, "log_every=1", *opts, name=name))
    return output / "last.pt"


@pytest.mark.parametrize("name", ["visdial_qt", "visdial_dense"])
def test_p2_takes_the_model_from_its_weights_and_resumes(dialogs, stage_1, tmp_path, name):
    tune(dialogs, tmp_path / "unbroken", name, [stage_1], "max_steps=2")
    for pause in (1, 2):
        tune(dialogs, tmp_path / "paused", name, [stage_1], f"max_steps={pause}")
    assert_same_run(tmp_path / "paused", tmp_path / "unbroken")
    saved = checkpoint(tmp_path / "paused")["config"]
    assert (saved["encoder"], saved["p1"], saved["hidden_size"]) == ("hciae", False, 12)


def test_the_dictionarys_three_steps(dialogs, stage_1, tmp_path):
    call(*tiny_arguments(dialogs, tmp_path / "1", "max_steps=2", name="visdial_dict"))
    tuned = tune(dialogs, tmp_path / "2", "visdial_dict_dense", [tmp_path / "1/last.pt"], "max_steps=1")
    joint = tune(dialogs, tmp_path / "3", "visdial_dict_joint", [stage_1, tuned], "max_steps=0")
    assert (log(tmp_path / "2")[1]["lr"], checkpoint(tmp_path / "3")["step"]) == (2e-3, 0)
    models = [visdial.load(path) for path in (stage_1, tuned, joint)]
    test = visdial.Dialogs([visdial.read_split(models[0].cfg, "val")], models[0].vocabulary, models[0].cfg.layout, True)
    regions, turns = test.collate([test[0], test[1]])
    main, prior, both = (model(regions, turns[3]) for model in models)
    torch.testing.assert_close(both, main + 0.1 * prior)
    tune(dialogs, tmp_path / "3", "visdial_dict_joint", [stage_1, tuned], "max_steps=1")
    assert log(tmp_path / "3")[-2]["min_lr"] == pytest.approx(2e-3 / 20)
    with pytest.raises(UserError, match="dictionary=added: .* missing"):
        tune(dialogs, tmp_path / "4", "visdial_dict_joint", [stage_1])


def test_ensembles_and_the_blend(dialogs, stage_1, tmp_path, monkeypatch):
    call(*tiny_arguments(dialogs, tmp_path / "other", "encoder=lf", "decoder=gen", "max_steps=1"))
    weights = stage_1, tmp_path / "other/last.pt"
    seen = []
    score_options = visdial.score_options
    monkeypatch.setattr(visdial, "score_options", lambda *given: seen.append(score_options(*given)) or seen[-1])

    def order(*flags):
        call("--weights", *weights, "--output", tmp_path, *flags, "--predict", dialogs / "visdial_1.0_val.json")
        entries = json.loads((tmp_path / "visdial_1.0_val_ranks.json").read_text())
        return np.argsort(entries[0]["ranks"]).tolist()

    together = order()
    first, second = (scores[0, 0] for scores in seen)
    assert together == (first.log_softmax(0) + second.log_softmax(0)).argsort(descending=True, stable=True).tolist()
    top = int(first.argmax())
    assert order("--blend") == [top, *(n for n in second.argsort(descending=True, stable=True).tolist() if n != top)]
    call("--weights", *weights, "--output", tmp_path, "--eval", "--blend")
    assert metrics(tmp_path)["r1"] == metrics(stage_1.parent)["r1"]


def test_files_of_any_name_and_training_without_val(dialogs, tmp_path):
    data = shutil.copytree(dialogs, tmp_path / "data")
    names = {"train_json": "train", "val_json": "val", "val_dense_json": "val_dense_annotations"}
    for key, name in names.items():
        (data / f"visdial_1.0_{name}.json").rename(tmp_path / f"{key}.json")
    opts = [f"{key}={tmp_path / key}.json" for key in names]
    call(*tiny_arguments(data, tmp_path / "run", opts[0], "max_steps=1"))
    assert not (tmp_path / "run/metrics.json").exists()
    call("--eval", "--weights", tmp_path / "run/last.pt", "--output", tmp_path, "--opts", *opts[1:])
    assert "ndcg" in metrics(tmp_path)
    assert len((tmp_path / "samples.csv").read_text().splitlines()) == 1 + 50
