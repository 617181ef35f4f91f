"""Captions as people have them, identities, two more sets of masks, and samples.csv."""

import csv
import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import train_groupvit as groupvit
from formats.errors import UserError
from formats.masks import IGNORED
from formats.shuffles import by_identity
from tests.groupvit.support import call, picture, tiny_arguments
from tests.groupvit.test_data import only_test_set, run_on, training_pairs, tree
from tests.support import assert_same_run, checkpoint, metrics

# Image n is grey n x 50. The first two are for training, and the others for val.
CAPTIONS = [["zero", "none"], ['one, "the" first'], ["two"], ["three"]]
SPLITS = ["train", "train", "val", "val"]
PAIRS = [(50 * number, text) for number, texts in enumerate(CAPTIONS) for text in texts]


def images(folder):
    return {f"{folder}/{number}.jpg": picture(50 * number) for number in range(4)}


def text_files():
    files = {f"00000/{number}.txt": "\r\n".join(texts) + "\n" for number, texts in enumerate(CAPTIONS)}
    return images("00000") | files | {"00000.parquet": "no images in here", "00000/0.json": "{}"}


def metadata():
    files = {}
    for folder, numbers in (("train", (0, 1)), ("validation", (2, 3))):
        files |= {f"{folder}/{number}.jpg": picture(50 * number) for number in numbers}
        lines = (json.dumps({"file_name": f"{number}.jpg", "text": CAPTIONS[number]}) for number in numbers)
        files[f"{folder}/metadata.jsonl"] = "\ufeff" + "\n\n".join(lines)
    return files


def lists_in_cells():
    cells = [repr(CAPTIONS[0]), json.dumps(CAPTIONS[1]), "two", "three"]
    rows = ['{}.jpg,"{}",{}'.format(n, cell.replace('"', '""'), SPLITS[n]) for n, cell in enumerate(cells)]
    return images("flickr30k-images") | {"annotations.csv": "\n".join(["filename,raw,split", *rows])}


def parquet():
    files = {}
    for name, numbers in (("train", (0, 1)), ("validation", (2, 3))):
        rows = [{"image": {"bytes": picture(50 * n), "path": None}, "caption": CAPTIONS[n]} for n in numbers]
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), buffer := pyarrow.BufferOutputStream())
        files[f"data/{name}-00000-of-00001.parquet"] = buffer.getvalue().to_pybytes()
    return files


def flickr8k():
    lines = [f"{n}.jpg#{k}\t{text}" for n, texts in enumerate(CAPTIONS) for k, text in enumerate(texts)]
    lists = {"Flickr_8k.trainImages.txt": "0.jpg\n1.jpg\n", "Flickr_8k.devImages.txt": "2.jpg\n3.jpg"}
    texts = lists | {"Flickr8k.token.txt": "\n".join(lines)}
    return images("Flicker8k_Dataset") | {f"Flickr8k_text/{name}": text for name, text in texts.items()}


def kaggle_8k():
    rows = ['{}.jpg,"{}"'.format(grey // 50, text.replace('"', '""')) for grey, text in PAIRS]
    return images("Images") | {"captions.txt": "\n".join(["image,caption", *rows])}


def kaggle_30k():
    rows = [f"{grey // 50}.jpg| 0| {text}" for grey, text in PAIRS] + ["1.jpg| 4   a dog runs ."]
    table = "\n".join(["image_name| comment_number| comment", *rows])
    return images("flickr30k_images/flickr30k_images") | {"flickr30k_images/results.csv": table}


def karpathy():
    entries = [
        {"filepath": "val2014", "filename": f"{n}.jpg", "split": split, "sentences": [{"raw": t} for t in CAPTIONS[n]]}
        for n, split in enumerate(["train", "restval", "val", "val"])
    ]
    return images("val2014") | {"dataset_coco.json": json.dumps({"images": entries})}


@pytest.mark.parametrize("layout", [text_files, kaggle_8k, kaggle_30k])
def test_pairs_without_splits_are_all_for_training(tmp_path, layout, caplog):
    assert training_pairs(tree(tmp_path, layout())) == PAIRS
    assert groupvit.read_test_sets(run_on(tmp_path), None) == {}
    assert ("results.csv:7: is left out" in caplog.text) == (layout is kaggle_30k)


@pytest.mark.parametrize("layout", [metadata, lists_in_cells, parquet, flickr8k, karpathy])
def test_splits_are_found_and_kept_apart(tmp_path, layout):
    assert training_pairs(tree(tmp_path, layout())) == PAIRS[:3]
    assert groupvit.read_training_set(run_on(tmp_path), None).identities.tolist() == [0, 0, 1]
    tests = only_test_set(tmp_path).samples
    assert [(round(np.mean(sample.photo.read()), -1), *sample.texts) for sample in tests] == PAIRS[3:]


def test_two_folders_that_hold_the_images_are_named(tmp_path):
    with pytest.raises(UserError, match="could be those in .*large or .*small"):
        training_pairs(tree(tmp_path, images("large") | images("small") | {"a.csv": "image,caption\n0.jpg,zero"}))


def test_a_table_may_name_the_people(tmp_path):
    table = "image,caption,person\n0.jpg,a,Ann\n1.jpg,b,Bo\n2.jpg,c,Ann\n3.jpg,d,\n"
    dataset = groupvit.read_training_set(run_on(tree(tmp_path, images(".") | {"a.csv": table})), None)
    assert dataset.identities.tolist() == [0, 1, 0, 2]


def waves(rows, step):
    return torch.arange(rows * 5, dtype=torch.float64).mul(step).sin().view(rows, 5)


def test_the_losses_give_irras_numbers():
    """From compute_sdm and compute_id of anosorae/IRRA at cfc2378."""
    features = waves(7, 1.3).requires_grad_(), (waves(7, 1.3) + waves(7, 0.7) / 2).requires_grad_()
    people = torch.tensor([0, 1, 0, 2, 1, 0, 3])
    loss = groupvit.sdm_loss(*map(F.normalize, features), people, slice(None))
    assert loss.item() == pytest.approx(20.9043601244, rel=1e-6)
    norms = [gradient.norm().item() for gradient in torch.autograd.grad(loss, features)]
    assert norms == pytest.approx([29.4201103005, 12.9102207087], rel=1e-6)
    assert groupvit.identity_loss(*features, people, lambda x: x @ waves(4, 2.1).T).item() == pytest.approx(1.437438934)


def test_pairs_of_one_identity_are_not_each_others_negatives():
    torch.manual_seed(0)
    images, texts = torch.randn(3, 8), torch.randn(3, 2, 8)
    first = groupvit.contrastive_loss(images, texts, slice(0, 1), torch.tensor([5, 5, 7]))
    torch.testing.assert_close(first, groupvit.contrastive_loss(images[::2], texts[::2], slice(0, 1)))
    distinct = groupvit.contrastive_loss(images, texts, slice(None), torch.arange(3))
    assert distinct == groupvit.contrastive_loss(images, texts, slice(None))


@given(st.lists(st.integers(0, 5), min_size=1, max_size=60), st.integers(2, 5))
def test_an_epoch_by_identity_takes_each_sample_once_and_in_runs(people, size):
    people = np.array(people)
    order = by_identity(people, size, np.random.RandomState(0))
    assert sorted(order) == list(range(len(people)))
    assert np.count_nonzero(np.diff(people[order])) < np.ceil(np.bincount(people) / size).sum()


def test_a_run_with_identities_resumes_and_lists_its_samples(scenes, tmp_path):
    entries = [entry | {"split": "train"} for entry in json.loads((scenes / "reid_raw.json").read_text())[1::2]]
    (tmp_path / "imgs").symlink_to(scenes / "imgs")
    (tmp_path / "people.json").write_text(json.dumps(entries))
    opts = [f"train_data={tmp_path / 'people.json'}", "reid_split=val", "sdm_weight=1", "id_weight=1"]
    opts += ["per_identity=2", "batch_size=4", "eval_every=2"]
    opts += [f"index_folder={tmp_path / 'index'}"]  # so that only the first run indexes
    call(*tiny_arguments(scenes, tmp_path / "unbroken", *opts))
    for pause in (1, 9):
        call(*tiny_arguments(scenes, tmp_path / "paused", *opts, f"max_steps={pause}"))
    assert_same_run(tmp_path / "paused", tmp_path / "unbroken")
    assert len(checkpoint(tmp_path / "paused")["model"]["head.classifier.bias"]) == 3  # one of four is held out
    assert groupvit.load(tmp_path / "paused/last.pt").head.classifier is None

    rows = list(csv.DictReader((tmp_path / "unbroken/samples.csv").read_text().splitlines()))
    errors = [float(row["error"]) for row in rows]
    assert len(rows) == 21 and errors == sorted(errors, reverse=True)
    scores = metrics(tmp_path / "unbroken")
    hits = [row["truth"] == row["prediction"] for row in rows if row["set"] == "classification"]
    assert 100 * np.mean(hits) == pytest.approx(scores["top1"])
    precisions = [1 - float(row["error"]) for row in rows if row["set"] == "retrieval"]
    assert 100 * np.mean(precisions) == pytest.approx(scores["map"], abs=1e-3)
    assert all("background" in row["truth"] for row in rows if row["set"] == "segmentation")


def mask(*values):
    return Image.fromarray(np.array([values], np.uint8))


def test_ade20k_as_downloaded(tmp_path):
    names = "Idx\tRatio\tTrain\tVal\tName\n1\t0.1\t9\t9\twall\n2 \t0.1\t9\t9\tbuilding, edifice \n"
    files = {"images/validation/a.jpg": picture(size=(3, 1)), "annotations/validation/a.png": mask(0, 2, 1)}
    tree(tmp_path / "ADEChallengeData2016", files | {"objectInfo150.txt": names})
    test = only_test_set(tmp_path, training=False)
    assert test.classes == ["wall", "building"] and test[0][1].tolist() == [[IGNORED, 1, 0]]


@pytest.mark.parametrize("folders", [("", ""), ("leftImg8bit_trainvaltest/", "gtFine_trainvaltest/")])
def test_cityscapes_as_downloaded(tmp_path, folders):
    files = {f"{folders[0]}leftImg8bit/val/lindau/a_leftImg8bit.png": picture(size=(4, 1), kind="PNG")}
    files |= {f"{folders[1]}gtFine/val/lindau/a_gtFine_{kind}.png": mask(7, 33, 0, 9) for kind in ("labelIds", "color")}
    test = only_test_set(tree(tmp_path, files), training=False)
    assert (len(test.classes), test.classes[18]) == (19, "bicycle")
    assert test[0][1].tolist() == [[0, 18, IGNORED, IGNORED]]


@pytest.mark.parametrize("names", ["1 cat\n2 dog", "void\ncat\ndog"])
def test_another_ignored_value(tmp_path, names):
    tree(tmp_path, {"images/a.jpg": picture(size=(3, 1)), "masks/a.png": mask(0, 2, 1), "classes.txt": names})
    test = only_test_set(tmp_path, "ignored_value=0", training=False)
    assert test.classes == ["cat", "dog"] and test[0][1].tolist() == [[IGNORED, 1, 0]]
