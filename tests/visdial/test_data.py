"""Reading dialogs, annotations, features and GloVe."""

import hashlib
import json
import pickle
import shutil

import h5py
import numpy as np
import pytest
import torch

import common
import train_visdial as visdial
from formats import words
from formats.dialog_turns import normalise
from formats.dialogs import parse_dialogs
from formats.errors import UserError
from formats.text import read_text
from tests.support import SHARED
from tests.visdial.support import SIZES, collate, config, dataset, edit_json, write_features

TRAIN = "visdial_1.0_train.json"
VAL_DENSE = "visdial_1.0_val_dense_annotations.json"
FEATURES = "features_faster_rcnn_x101_train.h5"
CPU = torch.device("cpu")


@pytest.fixture
def data(dialogs, tmp_path):
    return shutil.copytree(dialogs, tmp_path / "my dätä")


def split(data, *opts, name="train"):
    return visdial.read_split(config(data, *SIZES, *opts), name)


def first_round(content):
    return content["data"]["dialogs"][1]["dialog"][0]


@pytest.mark.skipif(not SHARED.exists(), reason="needs the real samples")
def test_the_tokens_of_the_real_tables():
    tables = json.loads((SHARED / "data/visdial/visdial_1.0_val.json").read_text())["data"]
    questions = [question + "?" for question in tables["questions"]]
    for texts, count, digest in (
        (questions, 316777, "795c574d707ead3f"),
        (tables["answers"], 217727, "9c8d4a2a71cd3400"),
    ):
        tokens = list(words.tokenise(texts))
        assert sum(map(len, tokens)) == count
        assert hashlib.sha256("\n".join(map(" ".join, tokens)).encode()).hexdigest().startswith(digest)


def test_texts_stay_apart_whatever_they_hold():
    texts = ["", "a\nb.", '"c', " \r\n", "d\u2028e,", "1 <PAD>"]
    expected = [[], ["a", "b", "."], ["``", "c"], [], ["d", "e", ","], ["1", "<", "PAD", ">"]]
    assert list(words.tokenise(texts)) == expected


def test_dialogs_as_people_save_them(data):
    clean = parse_dialogs(data / TRAIN)
    content = json.loads((data / TRAIN).read_text())
    content["data"]["questions"] = [question + "?" for question in content["data"]["questions"]]
    text = json.dumps(content, indent=1, sort_keys=True, separators=(" ,", " : "))
    (data / TRAIN).write_text("\n" + text + "\n\n", encoding="utf-8-sig", newline="\r\n")
    np.testing.assert_equal(*({k: np.asarray(v) for k, v in p.items()} for p in (clean, parse_dialogs(data / TRAIN))))


def test_a_text_that_looks_like_a_key_stays_text(data):
    trap = '"answers": [], "dialogs": ["'
    edit_json(data / TRAIN, lambda content: content["data"]["questions"].append(trap))
    assert len(split(data)) == 11


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda c: first_round(c).update(question=999), "dialog 2: round 1: question is missing or out of range"),
        (lambda c: first_round(c).update(gt_index=100), "dialog 2: round 1: gt_index"),
        (lambda c: first_round(c).update(answer=2**40), "dialog 2: round 1: answer is"),
        (lambda c: first_round(c).pop("answer"), "dialog 2: round 1: answer is"),
        (lambda c: first_round(c).pop("question"), "dialog 2: lacks a key: 'question'"),
        (lambda c: first_round(c).pop("gt_index"), "image 2: round 1 of 10 needs answer_options and gt_index"),
        (lambda c: first_round(c).update(answer="yes"), "dialog 2: expected whole numbers"),
        (lambda c: first_round(c).update(answer_options=[-1, *range(99)]), "round 1: answer_options"),
        (lambda c: first_round(c)["answer_options"].pop(), "equally many"),
        (lambda c: c["data"]["dialogs"][1].update(dialog=51 * [first_round(c)]), "has 51 rounds"),
        (lambda c: c["data"]["dialogs"][1].update(image_id=777), r"lacks 1 of the dialogs' images, such as \[777\]"),
        (lambda c: c["data"]["dialogs"][1].pop("dialog"), "dialog 2: lacks a key: 'dialog'"),
        (lambda c: c["data"].update(dialogs=[]), "holds no dialogs"),
        (lambda c: c["data"].update(dialogs={}), "expected a list of dialogs"),
        (lambda c: c["data"].update(answers=[1]), "lists of texts"),
        (lambda c: c["data"].pop("answers"), "has no 'answers'"),
    ],
)
def test_mistakes_in_dialogs_are_named(data, change, message):
    edit_json(data / TRAIN, change)
    with pytest.raises(UserError, match=message):
        split(data)


def test_a_label_that_is_not_the_answer_is_reported(data, caplog):
    edit_json(data / TRAIN, lambda content: first_round(content)["answer_options"].reverse())
    split(data)
    assert "in 1 rounds the option at gt_index" in caplog.text


@pytest.mark.parametrize("end", [-3, -4, -500])
def test_a_truncated_file_is_refused(data, end):
    (data / TRAIN).write_text((data / TRAIN).read_text()[:end])
    with pytest.raises(UserError, match="not valid JSON"):
        split(data)


def test_the_cache_follows_the_content_and_not_the_name(data, monkeypatch):
    parsed = []
    monkeypatch.setattr("formats.dialogs.read_text", lambda path: parsed.append(path.name) or read_text(path))
    first = split(data)
    split(shutil.copytree(data, data.parent / "moved"), "min_count=1", "max_length=5")
    assert parsed.count(TRAIN) == 1
    (data / TRAIN).write_text((data / TRAIN).read_text().replace("color", "shade"))
    assert "color" in first.words and "color" not in split(data).words
    for cache in (data.parent / "cache").iterdir():
        cache.unlink()
        cache.write_bytes(b"PK")
    with pytest.raises(UserError, match="is damaged; delete it"):
        split(data)


def test_overfit_uses_only_the_first_dialogs(data):
    edit_json(data / TRAIN, lambda content: content["data"]["dialogs"][9].update(caption=None))
    assert split(data, "overfit=true").image_ids.tolist() == [1, 2, 3, 4, 5]
    assert not (data.parent / "cache").exists()


def test_words_are_counted_each_time_that_they_are_said(data):
    counts = split(data).word_counts()
    assert (counts["where"], counts["?"], counts["with"], counts["maybe"]) == (11, 110, 11, 32)


def test_a_count_that_is_no_number_is_named(tmp_path):
    (tmp_path / "counts.json").write_text('{"a": 7, "b": NaN}')
    with pytest.raises(UserError, match="'b' has the count nan"):
        words.read_word_counts(tmp_path / "counts.json")


def test_long_texts_are_cut_as_the_authors_cut_them(data):
    dialogs, _ = dataset(config(data, *SIZES, "max_length=3", "step_per=dialog", "min_count=1"))
    _, (turn,) = collate(dialogs, [0])
    assert turn.questions.count_nonzero(-1).max() == 2 and turn.caption.count_nonzero() == 5
    first_pair = turn.history.buckets[0][turn.history.rows[0, 1]]
    first_answer = dialogs[0][1]["answers"][0]
    assert first_pair[:4].tolist() == [*turn.questions[0, 0, :2], first_answer[0], words.END]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda c: c[1].update(round_id=0), "entry 2: expected a round_id from 1"),
        (lambda c: c[1].update(round_id=11), "its round or its options"),
        (lambda c: c[1]["gt_relevance"].pop(), "its round or its options"),
        (lambda c: c[1].update(gt_relevance=100 * [float("nan")]), "from 0 to 1"),
        (lambda c: c[1].pop("gt_relevance"), "entry 2: lacks a key"),
        (lambda c: c.append(c[0]), "annotated twice"),
    ],
)
def test_mistakes_in_dense_annotations_are_named(data, change, message):
    edit_json(data / VAL_DENSE, change)
    with pytest.raises(UserError, match=message):
        split(data, name="val")


def test_ndcg_leaves_out_rounds_with_nothing_relevant_and_says_so(data, caplog):
    ranks = visdial.rank_options(torch.rand(5, 10, 100, generator=torch.Generator().manual_seed(0)))
    edit_json(data / VAL_DENSE, lambda content: content[0].update(gt_relevance=100 * [0]))
    with_blank = visdial.split_scores(ranks, split(data, name="val"))
    edit_json(data / VAL_DENSE, lambda content: content.pop(0))
    assert with_blank == visdial.split_scores(ranks, split(data, name="val"))
    assert "leaves out 1 rounds" in caplog.text and "4 of its 4 entries belong to the 5 dialogs" in caplog.text


@pytest.mark.parametrize("in_memory", [False, True])
@pytest.mark.parametrize("workers", [0, 2])
def test_features_are_found_by_id_in_any_layout(data, in_memory, workers):
    expected = collate(dataset(config(data, *SIZES))[0])
    with h5py.File(data / FEATURES) as file:
        ids = [99, *file["image_id"][:][::-1]]
        features = np.concatenate([np.ones((1, 4, 24)), file["features"][:][::-1]])
    with h5py.File(data / "other_train.h5", "w") as file:
        file["image_ids"] = ids
        file.create_dataset("features", data=features, compression="gzip")
    dialogs = dataset(config(data, *SIZES, f"in_memory={in_memory}", "features=other_{split}.h5"))[0]
    if in_memory:
        (data / "other_train.h5").unlink()
    spawned = pickle.loads(pickle.dumps(dialogs))
    found = list(common.load_batches(spawned, 2 * [(0, list(range(11)))], 0, workers, CPU))
    torch.testing.assert_close(found, 2 * [expected], rtol=0, atol=0)


def test_one_vector_an_image_is_normalised_over_its_channels(data):
    write_features(data / FEATURES, range(1, 12), np.tile(np.float32([3, 4]), (11, 1)))
    regions = split(data, "feature_size=2").features[0]
    torch.testing.assert_close(normalise(regions, "image 1"), torch.tensor([[0.6, 0.8]]))
    with pytest.raises(UserError, match=r"features is \(11, 2\), for 11 ids and feature_size=24"):
        split(data)


def test_a_truncated_file_of_features_is_named(data):
    (data / FEATURES).write_bytes((data / FEATURES).read_bytes()[:3000])
    with pytest.raises(UserError, match=FEATURES):
        split(data)


def test_train_and_val_together(data):
    cfg = config(data, *SIZES)
    splits = [split(data), split(data, name="val")]
    vocabulary = words.make_vocabulary(split(data).word_counts(), 1)
    both = visdial.Dialogs(splits, vocabulary, cfg.layout, training=True)
    alone = visdial.Dialogs(splits[1:], vocabulary, cfg.layout, training=True)
    assert len(both) == 16
    torch.testing.assert_close(collate(both, [11, 15]), collate(alone, [0, 4]), rtol=0, atol=0)


WORDS = [*words.SPECIAL_WORDS, "café", "3", "rare"]
GLOVE = "3 1 2\nunk 5e-1 -0.5\ncafé 7 8\nother 0 0\n3 2 1 9 9\n"


@pytest.mark.parametrize(
    "text",
    [
        GLOVE,
        "\ufeff" + GLOVE.replace("\n", " \r\n\r\n"),
        GLOVE.replace(" ", "\t"),
        "3 2\n" + GLOVE,
        "word a b\n" + GLOVE,
    ],
)
def test_glove_as_people_save_it(tmp_path, text):
    (tmp_path / "glove.txt").write_bytes(text.encode())
    expected = [[0, 0], [0, 0], [0, 0], [0.5, -0.5], [7, 8], [1, 2], [0.5, -0.5]]
    assert words.read_glove(tmp_path / "glove.txt", WORDS, 2).tolist() == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a 1 2\ncafé 1\n", ":2: has 1 numbers, but embedding_size is 2"),
        ("café 1 x\n", ":1: could not convert"),
        ("café,1,2\n", "has none of the words"),
        ("café nan 1\n", "not finite"),
    ],
)
def test_mistakes_in_glove_are_named(tmp_path, text, message):
    (tmp_path / "glove.txt").write_text(text)
    with pytest.raises(UserError, match=message):
        words.read_glove(tmp_path / "glove.txt", WORDS, 2)


def test_glove_npy_needs_the_counts_that_ordered_it(data):
    cfg = config(data, *SIZES)
    train = split(data)
    table = np.random.rand(len(words.make_vocabulary(train.word_counts(), 5)), 8).astype("f4")
    np.save(data / "glove.npy", table)
    with pytest.raises(UserError, match="its rows are in the order of"):
        visdial.new_model(cfg, None, train)
    (data / words.WORD_COUNTS).write_text(json.dumps(train.word_counts()))
    np.testing.assert_array_equal(visdial.new_model(cfg, data / words.WORD_COUNTS, train).embed.weight.data, table)
    (data / "glove.6B.8d.txt").write_text("unk" + 8 * " 2")
    assert (visdial.new_model(cfg, None, train).embed.weight[3:] == 2).all()
    np.save(data / "glove.npy", np.array([print], object))
    with pytest.raises(UserError, match="glove.npy"):
        visdial.new_model(cfg, data / words.WORD_COUNTS, train)
