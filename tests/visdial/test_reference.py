"""train_visdial.py against what the authors' code gives on made-up weights of the published size."""

import json

import numpy as np
import pytest
import torch

import common
import train_visdial as visdial
from formats import words
from tests.support import metrics
from tests.visdial.support import (
    MODELS,
    QUIET,
    REFERENCE,
    arguments,
    call,
    collate,
    config,
    dataset,
    made_up,
    micro_batch,
    write_reference_data,
)

EXPECTED = dict(np.load(REFERENCE / "expected.npz"))
TOKENS = json.loads((REFERENCE / "tokens.json").read_text())
NAMES = ["r1", "r5", "r10", "mrr", "mean_rank", "ndcg"]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_reference_data(tmp_path_factory.mktemp("reference") / "data")


def authors_model(name, cfg):
    return visdial.load_model(cfg, {name: {"model": made_up(name)}}, TOKENS["vocabulary"])


def authors_file(name, folder):
    """In the format of PyTorch 1.0, as the released files are."""
    state = {"model": made_up(name), "optimizer": {"state": {}, "param_groups": []}}
    torch.save(state, folder / "W.pth", _use_new_zipfile_serialization=False)
    return folder / "W.pth"


def expected_metrics(name):
    values = EXPECTED[f"{name}/metrics"] * [100, 100, 100, 100, 1, 100]
    return dict(zip(NAMES, values.tolist(), strict=True))


def unbucketed(texts):
    rows = [row for bucket in texts.buckets for row in bucket]
    return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)[texts.rows]


def assert_same_tokens(tokens, name):
    expected = EXPECTED[f"data/{name}"]
    width = tokens.shape[-1]
    np.testing.assert_array_equal(tokens, expected[..., :width])
    assert not expected[..., width:].any()


def test_vocabulary_and_awkward_sentences():
    vocabulary = words.make_vocabulary(words.read_word_counts(REFERENCE / words.WORD_COUNTS), 5)
    assert vocabulary == TOKENS["vocabulary"]
    sentences = list(words.tokenise([sentence["text"] for sentence in TOKENS["sentences"]]))
    assert sentences == [sentence["tokens"] for sentence in TOKENS["sentences"]]
    for sentence, ids in zip(sentences, EXPECTED["tokens/ids"], strict=True):
        assert [vocabulary.index(word) if word in vocabulary else 3 for word in sentence] == ids[ids > 0].tolist()


def test_tokens_and_regions_of_the_dialogs(data):
    dialogs, _ = dataset(config(data, "step_per=dialog"))
    regions, (turn,) = collate(dialogs)
    texts = {"ques": turn.questions, "hist": unbucketed(turn.history), "opt": unbucketed(turn.answers)}
    for name, tokens in texts.items():
        assert_same_tokens(tokens, name)
        np.testing.assert_array_equal(np.count_nonzero(tokens, axis=-1), EXPECTED[f"data/{name}_len"])
    np.testing.assert_allclose(regions[:, :, :8], EXPECTED["data/img_feat"], atol=1e-6)


@pytest.mark.parametrize(("model", "name"), [("lf", "concat_hist"), ("lf_gen", "gen_concat_hist")])
def test_joined_history(data, model, name):
    _, (turn,) = collate(dataset(config(data, *MODELS[model]))[0])
    assert_same_tokens(unbucketed(turn.history), name)


@pytest.mark.parametrize("name", MODELS)
def test_eval_gives_the_authors_scores_and_metrics(data, tmp_path, monkeypatch, name):
    seen = []
    score_options = visdial.score_options
    monkeypatch.setattr(visdial, "score_options", lambda *given: seen.append(score_options(*given)) or seen[0])
    weights = authors_file(name, tmp_path)
    call("--eval", "--weights", weights, *arguments(data, tmp_path, *MODELS[name]))
    weights.unlink()
    np.testing.assert_allclose(seen[0], EXPECTED[f"{name}/scores"], rtol=0, atol=5e-4)
    assert metrics(tmp_path) == pytest.approx(expected_metrics(name), rel=1e-5)


@pytest.mark.parametrize("name", MODELS)
def test_metrics_of_the_stored_scores(data, name):
    ranks = visdial.rank_options(torch.from_numpy(EXPECTED[f"{name}/scores"]))
    scores = visdial.split_scores(ranks, visdial.read_split(config(data), "val"))
    assert scores == pytest.approx(expected_metrics(name), rel=1e-5)


def test_the_submission_for_short_dialogs(data, tmp_path):
    weights = authors_file("lf", tmp_path)
    call("--predict", data / "visdial_1.0_test.json", "--weights", weights, *arguments(data, tmp_path, "encoder=lf"))
    submission = json.loads((tmp_path / "visdial_1.0_test_ranks.json").read_text())
    assert submission == json.loads((REFERENCE / "lf_test_ranks.json").read_text())


@pytest.mark.parametrize("split", ["train", "val"])
@pytest.mark.parametrize("loss", ["R0", "R1", "R2", "R3", "R4"])
def test_dense_losses(data, split, loss):
    cfg = config(data, f"loss={loss}")
    _, (turn,) = collate(dataset(cfg, name=split)[0])
    scores = torch.from_numpy(EXPECTED["lf_enhanced_p1/scores"])[torch.arange(4), turn.asked[:, 0]]
    losses = visdial.dense_loss(scores, turn.truth[:, 0], turn.relevance[:, 0], cfg)
    np.testing.assert_allclose(losses, EXPECTED[f"stage2/{split}/{loss}"], rtol=1e-4)


def losses_of_steps(data, name, *opts):
    cfg = config(data, *MODELS[name], *QUIET, "lr=8e-4", *opts)
    model = authors_model(name, cfg).train()
    log = common.MetricLogger()
    dialogs, _ = dataset(cfg)
    updater = common.Updater(model, visdial.build_optimizer(model, cfg), torch.float32)
    for turn in range(dialogs.steps_per_batch):
        visdial.train_step(model, updater, [micro_batch(dialogs, turn)], cfg, log)
    return log.loss.values


@pytest.mark.thorough
def test_ten_steps_of_stage_1(data):
    losses = losses_of_steps(data, "lf_enhanced_p1")
    expected = EXPECTED["stage1/losses"]
    # In step 7 a LeakyReLU's input is within rounding of zero, and its sign moves the tenth loss. The authors' code
    # takes the other branch in float64, or now and then if the features change by 1e-6, and then ends at this value.
    branches = expected, [*expected[:9], 7.20677]
    assert any(np.allclose(losses, branch, rtol=0, atol=1e-2) for branch in branches), losses


def test_a_step_of_stage_2_scores_each_dialog_at_its_own_round(data):
    expected = EXPECTED["stage2/train/R3"].mean()
    assert losses_of_steps(data, "lf_enhanced_p1", "loss=r3") == pytest.approx([expected], rel=1e-4)


def test_the_generative_loss(data):
    assert losses_of_steps(data, "lf_gen") == pytest.approx([EXPECTED["lf_gen/loss"].item()], rel=1e-4)
