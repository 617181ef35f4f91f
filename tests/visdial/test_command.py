"""train_visdial.py as users run it."""

import json
import shutil
import sys
from unittest.mock import Mock

import h5py
import numpy as np
import pytest
import torch

import train_visdial as visdial
from formats import words
from formats.errors import UserError
from tests.jobs import Job
from tests.support import ROOT, SHARED, assert_same_run, checkpoint, launch, log, metrics
from tests.visdial.support import (
    MODELS,
    QUIET,
    REFERENCE,
    arguments,
    call,
    config,
    edit_json,
    made_up,
    tiny_arguments,
    write_features,
    write_reference_data,
)

NAMES = {"r1", "r5", "r10", "mrr", "mean_rank", "ndcg"}
USUAL = {"lf_gen", "lf_enhanced_p1", "rva_qi_p1"}


def thorough(value):
    return pytest.param(value, marks=pytest.mark.thorough)


@pytest.fixture(scope="module")
def trained(dialogs, tmp_path_factory):
    output = tmp_path_factory.mktemp("trained")
    call(*tiny_arguments(dialogs, output))
    return output


def losses(folder):
    return [row["loss"] for row in log(folder) if "loss" in row]


def assert_valid_submission(path, dialogs_path, rounds_of):
    dialogs = json.loads(dialogs_path.read_text())["data"]["dialogs"]
    entries = json.loads(path.read_text())
    expected = [(dialog["image_id"], number) for dialog in dialogs for number in rounds_of(dialog["dialog"])]
    assert [(entry["image_id"], entry["round_id"]) for entry in entries] == expected
    assert all(len(entry) == 3 and sorted(entry["ranks"]) == list(range(1, 101)) for entry in entries)
    return entries


def test_a_run_takes_a_step_per_round_keeps_the_last_batch_and_follows_its_schedule(trained):
    rates = [row["lr"] for row in log(trained) if "loss" in row]
    assert rates == pytest.approx(np.repeat([8e-4, 8e-4, 2.4e-3, 4e-3], 10))
    assert metrics(trained).keys() >= NAMES and "human:" in (trained / "evaluation.txt").read_text()
    assert checkpoint(trained)["vocabulary"][:5] == [*words.SPECIAL_WORDS, "?"]
    assert checkpoint(trained, "best_ndcg.pt")["config"]["p1"] is True


def test_an_epoch_asks_each_dialog_its_rounds_in_order(dialogs, tmp_path, monkeypatch):
    batches = []
    monkeypatch.setattr(visdial, "train_step", lambda model, updater, micro, *_: batches.append(micro[0].tensors))
    monkeypatch.setattr(visdial, "build_scheduler", lambda *_: Mock(state_dict=dict))
    call(*tiny_arguments(dialogs, tmp_path, "epochs=1"))
    assert [batch.turn.asked.unique().tolist() for batch in batches] == [[step % 10] for step in range(20)]
    assert all(torch.equal(batch.regions, batches[step // 10 * 10].regions) for step, batch in enumerate(batches))
    regions = torch.cat([batches[0].regions, batches[10].regions])
    assert len(regions) == len(regions.unique(dim=0)) == 11


@pytest.mark.thorough
def test_resuming_within_a_batch_with_other_hardware_keys_is_exact(dialogs, trained, tmp_path):
    for opts in (["max_steps=3"], ["max_steps=15", "workers=2"], ["max_steps=20"], ["in_memory=true"]):
        call(*tiny_arguments(dialogs, tmp_path, *opts))
    assert_same_run(trained, tmp_path)
    assert losses(tmp_path) == losses(trained)


@pytest.mark.parametrize("name", [name if name in USUAL else thorough(name) for name in MODELS])
def test_every_model_trains_resumes_and_scores_its_checkpoint_alone(dialogs, tmp_path, name):
    opts = *MODELS[name], "step_per=dialog", "batch_size=5", "epochs=1", "ema=true", "ema_decay=0.5"
    call(*tiny_arguments(dialogs, tmp_path / "whole", *opts))
    call(*tiny_arguments(dialogs, tmp_path / "parts", *opts, "max_steps=2"))
    call(*tiny_arguments(dialogs, tmp_path / "parts", *opts))
    assert_same_run(tmp_path / "whole", tmp_path / "parts")
    for weights, prefix in (("last.pt", ""), ("best_ema_mrr.pt", "ema_")):
        call("--eval", "--weights", tmp_path / "whole" / weights, "--output", tmp_path / "eval")
        assert metrics(tmp_path / "eval") == {key: metrics(tmp_path / "whole")[prefix + key] for key in NAMES}


@pytest.mark.parametrize("opts", [thorough(["batch_size=10"]), ["encoder=lf", "decoder=gen", "batch_size=5"]])
def test_three_processes_give_the_losses_and_scores_of_one(dialogs, tmp_path, opts):
    """The last batch is one dialog, so two ranks have none of it."""
    opts = *opts, *QUIET, "epochs=1", f"cache_folder={tmp_path / 'cache'}"
    Job("train_visdial", *tiny_arguments(dialogs, tmp_path / "three", *opts, "micro_batch_size=2"), ranks=3).end()
    call(*tiny_arguments(dialogs, tmp_path / "one", *opts))
    for key in ("loss", "grad_norm"):
        one, three = ([row[key] for row in log(tmp_path / name) if key in row] for name in ("one", "three"))
        assert three == pytest.approx(one, rel=1e-4)
    call("--eval", "--weights", tmp_path / "three/last.pt", "--output", tmp_path / "eval")
    assert metrics(tmp_path / "eval") == {key: metrics(tmp_path / "three")[key] for key in NAMES}


@pytest.mark.parametrize("opts", [["loss=R4"], ["train_split=trainval"], ["overfit=true"]])
def test_stage_2_tunes_on_the_annotated_dialogs(dialogs, trained, tmp_path, opts):
    call(
        "--weights",
        trained / "last.pt",
        *tiny_arguments(dialogs, tmp_path, "batch_size=12", *opts, name="visdial_dense"),
    )
    assert checkpoint(tmp_path)["samples"] == (8 if "train_split=trainval" in opts else 3)
    assert [row["lr"] for row in log(tmp_path) if "loss" in row] == [2e-3, 2e-3]


@pytest.mark.thorough
def test_overfit_learns_its_five_dialogs(dialogs, tmp_path):
    opts = "overfit=true", "hidden_size=32", "layers=1", "lr=0.02", "epochs=20", "milestones=[]", "eval_every=20"
    call(*tiny_arguments(dialogs, tmp_path, *opts, *QUIET))
    assert checkpoint(tmp_path)["samples"] == 5 and metrics(tmp_path)["train_r1"] > 80 > metrics(tmp_path)["r1"]


def test_predict_needs_only_the_dialogs_and_their_features(dialogs, trained, tmp_path):
    for path in [*dialogs.glob("*val.*"), *dialogs.glob("*test.*")]:
        shutil.copy(path, tmp_path)
    val, test = (tmp_path / f"visdial_1.0_{name}.json" for name in ("val", "test"))
    call("--predict", val, test, "--weights", trained / "last.pt", "--output", tmp_path / "out", "--opts", "data=gone")
    results = json.loads((tmp_path / "out/predictions.json").read_text())
    assert [result["file"] for result in results] == [str(val), str(test)]
    assert_valid_submission(ROOT / results[1]["submission"], test, lambda rounds: [len(rounds)])
    entries = assert_valid_submission(ROOT / results[0]["submission"], val, lambda rounds: range(1, 11))
    content = json.loads(val.read_text())["data"]
    rounds = [entry for dialog in content["dialogs"] for entry in dialog["dialog"]]
    true = [entry["ranks"][asked["gt_index"]] for entry, asked in zip(entries, rounds, strict=True)]
    assert np.mean(true) == pytest.approx(metrics(trained)["mean_rank"])
    best = content["answers"][rounds[0]["answer_options"][entries[0]["ranks"].index(1)]]
    assert (ROOT / results[0]["sample"]).read_text().splitlines()[3].startswith(f"      model: {best} | ")


@pytest.mark.parametrize("name", ["lf_gen", "lf_enhanced", "coatt", "rva_qi"])
def test_a_dialog_that_breaks_off_gets_the_scores_of_its_round_in_the_whole_one(tmp_path, monkeypatch, name):
    data = write_reference_data(tmp_path / "data")
    seen = []
    score_options = visdial.score_options
    monkeypatch.setattr(visdial, "score_options", lambda *given: seen.append(score_options(*given)) or seen[-1])
    call(*tiny_arguments(data, tmp_path, *MODELS[name], "feature_size=2048", "max_steps=0"))
    call("--predict", data / "visdial_1.0_test.json", "--output", tmp_path)
    rounds = [entry["round_id"] - 1 for entry in json.loads((tmp_path / "visdial_1.0_test_ranks.json").read_text())]
    torch.testing.assert_close(seen[1][:, 0], seen[0][range(4), rounds])


def test_broken_features_are_resampled_in_training_and_never_hidden_in_a_score(dialogs, tmp_path, capsys):
    data = shutil.copytree(dialogs, tmp_path / "data")
    for split in ("train", "val"):
        with h5py.File(data / f"features_faster_rcnn_x101_{split}.h5", "r+") as file:
            file["features"][2] = 0
    call(*tiny_arguments(data, tmp_path / "run", "epochs=1"))
    printed = capsys.readouterr().out
    assert "image 3: its features are all zero" in printed and "all zeros, such as [14]" in printed
    with h5py.File(data / "features_faster_rcnn_x101_val.h5", "r+") as file:
        file["features"][2] = np.nan
    with pytest.raises(UserError, match="image 14: its features are not finite"):
        call("--eval", "--output", tmp_path / "run")


@pytest.mark.parametrize(
    ("opts", "message"),
    [
        (["loss=r3"], "give stage 1's with --weights"),
        (["loss=r5"], "loss: expected ce or qt or r0"),
        (["loss=r3", "decoder=gen"], "needs decoder=disc"),
        (["encoder=lf", "p1=true"], "lf has no such version"),
        (["glove=absent.txt"], "absent.txt: No such file"),
        (["features=absent.h5"], "features: absent.h5 is neither"),
        (["data=."], "holds no visdial_1.0_train.json"),
    ],
)
def test_mistakes_in_the_config(dialogs, tmp_path, opts, message):
    with pytest.raises(UserError, match=message):
        call(*tiny_arguments(dialogs, tmp_path, *opts))


def test_weights_that_do_not_fit_are_refused(trained, tmp_path):
    data = write_reference_data(tmp_path / "data")

    def refused(state, message, *opts):
        torch.save(state, tmp_path / "W.pth")
        with pytest.raises(UserError, match=message):
            call("--eval", "--weights", tmp_path / "W.pth", *arguments(data, tmp_path, *opts))

    state = made_up("lf")
    rva = made_up("rva_qi")
    refused(checkpoint(trained), "p1: .* was trained with True", "p1=false", "feature_size=2048")
    refused(torch.load(REFERENCE.parent / "format_1.pt"), "another script's")
    refused(
        {"model": state},
        "as encoder=hciae p1=True decoder=disc dictionary=none: its tensors do not fit",
        "encoder=hciae",
    )
    refused({"model": state}, "has 183 words, but .* gives", "encoder=lf", "min_count=20")
    refused({"model": state | {"decoder.word_embed.weight": torch.zeros(183, 300)}}, "two word embeddings differ")
    refused(
        {"model": rva | {"encoder.Wii.2.num_batches_tracked": torch.tensor(9)}}, "trained with False", "encoder=rva"
    )
    (data / words.WORD_COUNTS).unlink()
    refused({"model": state}, f"needs the {words.WORD_COUNTS}", "encoder=lf")


def test_a_fresh_decoder_joins_a_trained_encoder(dialogs, trained, tmp_path):
    opts = "decoder=gen", "fresh=[decoder.*]", "lr=0", "max_steps=1"
    call("--weights", trained / "last.pt", *tiny_arguments(dialogs, tmp_path, *opts))
    before = checkpoint(trained)["model"]
    after = checkpoint(tmp_path)["model"]
    kept = {name for name in before if torch.equal(before[name], after[name])}
    assert kept == {name for name in after if not name.startswith("decoder.")}


def test_val_without_dense_annotations_has_no_ndcg(dialogs, trained, tmp_path, capsys):
    data = shutil.copytree(dialogs, tmp_path / "data", ignore=shutil.ignore_patterns("*dense*", "*train*"))
    edit_json(data / "visdial_1.0_val.json", lambda content: content["data"]["dialogs"][0].update(caption="\x1b[2J\na"))
    call("--eval", "--weights", trained / "last.pt", "--output", tmp_path, "--opts", f"data={data}")
    assert metrics(tmp_path).keys() == NAMES - {"ndcg"} and "NDCG needs" in capsys.readouterr().out
    assert (tmp_path / "evaluation.txt").read_text().startswith("Image 12:  [2J a\n")


@pytest.mark.parametrize(
    ("name", "recipe"),
    [
        ("visdial", ("lf_enhanced", True, "disc", "ce", 128, 15, 0.004, 1, 0.4, [5, 7, 9], 0.4, 0.25)),
        ("visdial_rva", ("rva", True, "disc", "ce", 16, 15, 0.004, 1, 0.4, [5, 7, 9], 0.4, 0.25)),
        ("visdial_dense", ("lf_enhanced", True, "disc", "r3", 12, 3, 0.002, 0, 0.3, [2], 0.4, 0.25)),
        ("visdial_lf_disc", ("lf", False, "disc", "ce", 128, 20, 0.01, 1, 0.1, [4, 7, 10], 0.5)),
        ("visdial_lf_gen", ("lf", False, "gen", "ce", 224, 20, 0.01, 1, 0.1, [4, 7, 10], 0.2)),
    ],
)
def test_the_configs_hold_the_published_recipes(tmp_path, name, recipe):
    keys = "encoder p1 decoder loss batch_size epochs lr warmup_epochs gamma milestones dropout dropout_fc"
    assert tuple(getattr(config(tmp_path, name=name), key) for key in keys.split())[: len(recipe)] == recipe


def test_a_checkpoint_of_format_1_scores_and_resumes(dialogs, tmp_path):
    places = "--opts", f"data={dialogs}", f"cache_folder={tmp_path}", "precision=fp32", "device=cpu"
    call("--eval", "--weights", REFERENCE / "format_1.pt", "--output", tmp_path / "eval", *places)
    assert metrics(tmp_path / "eval")["mean_rank"] == pytest.approx(14.62, abs=0.1)
    call("--resume", REFERENCE / "format_1.pt", "--output", tmp_path / "run", *places)
    assert [row["step"] for row in log(tmp_path / "run") if "loss" in row] == list(range(24, 41))


@pytest.mark.thorough
def test_the_demo_learns_from_images_and_history_and_stage_2_raises_its_ndcg(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "evaluation.txt" in launch(sys.executable, ROOT / "demo.py", "visdial").stdout
    run = tmp_path / "runs/visdial_demo"
    val = tmp_path / "data/visdial_demo/visdial_1.0_val.json"
    first = metrics(run)
    assert first["r1"] > 55  # without the image or without the history, about 40 is the most
    dense = "--opts", "loss=r1", "epochs=3", "warmup_epochs=0", "lr=5e-3"
    call("--weights", run / "last.pt", "--output", "dense", *dense)
    assert metrics(tmp_path / "dense")["ndcg"] > first["ndcg"] + 10
    edit_json(val, lambda content: [dialog.update(caption="a") for dialog in content["data"]["dialogs"]])
    call("--eval", "--weights", run / "last.pt", "--output", "no_caption")
    assert metrics(tmp_path / "no_caption")["r1"] < first["r1"] - 10


@pytest.mark.thorough
@pytest.mark.skipif(not SHARED.exists(), reason="needs the real samples")
def test_real_dialogs_with_made_up_features(tmp_path):
    data = shutil.copytree(SHARED / "data/visdial", tmp_path / "data", copy_function=shutil.copyfile)
    data.chmod(0o755)
    for split in ("val", "test"):
        ids = [
            entry["image_id"]
            for entry in json.loads((data / f"visdial_1.0_{split}.json").read_text())["data"]["dialogs"]
        ]
        features = np.random.default_rng(0).random((len(ids), 36, 24))
        write_features(data / f"features_faster_rcnn_x101_{split}.h5", ids, features)
    opts = "train_split=val", "batch_size=16", "epochs=4", "lr=0.02", "hidden_size=32", "layers=1", "log_every=70"
    call(*tiny_arguments(data, tmp_path, *opts))
    assert metrics(tmp_path)["mean_rank"] < 25 and metrics(tmp_path)["ndcg"] > 15
    call("--predict", data / "visdial_1.0_test.json", "--output", tmp_path)
    ranks = tmp_path / "visdial_1.0_test_ranks.json"
    assert len(assert_valid_submission(ranks, data / "visdial_1.0_test.json", lambda rounds: [len(rounds)])) == 50
