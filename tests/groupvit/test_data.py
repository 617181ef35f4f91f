"""Shards, lists, masks, prompts and the augmentation."""

import codecs
import collections
import functools
import gzip
import json
import os
import pickle
import random
import tarfile
import types

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import common
import train_groupvit as groupvit
from formats import rand_augment
from formats.census import Census
from formats.dataset_paths import expand_braces
from formats.errors import UserError
from formats.masks import IGNORED
from formats.resizing import resize_like_opencv
from formats.samples import Photo
from formats.shuffles import InBlocks
from formats.text import read_templates
from formats.tokenizer import ClipTokenizer
from tests.groupvit.support import CPU, config, picture, write_tar
from tests.support import ROOT, SHARED

PAIRS = [("0.jpg", picture(0)), ("0.txt", "zero"), ("1.jpg", picture(100)), ("1.txt", "one")]


def run_on(data, *opts, training=True, workers=0):
    cfg = config(f"data={data}", f"index_folder={data}/.index", *opts, name="groupvit_finetune")
    return types.SimpleNamespace(
        cfg=cfg,
        workers=workers,
        spec=types.SimpleNamespace(training=training),
        census=Census(cfg.data_path, {}, training),
    )


def tree(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, Image.Image):
            content.save(folder / name)
        else:
            (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def training_pairs(data, *opts, **options):
    samples = groupvit.read_training_set(run_on(data, *opts, **options), None).samples
    return [(round(np.mean(sample.photo.read()), -1), *sample.texts) for sample in samples]


def only_test_set(data, *opts, **options):
    (found,) = groupvit.read_test_sets(run_on(data, *opts, **options), None).values()
    return found


@pytest.mark.parametrize(
    ("pattern", "first", "last", "count"),
    [
        ("gcc-{000000..00436}.tar", "gcc-000000.tar", "gcc-000436.tar", 437),
        ("{0..10}", "0", "10", 11),
        ("{a,b}/{08..9}", "a/08", "b/09", 4),
        ("{x}", "{x}", "{x}", 1),
    ],
)
def test_braces(pattern, first, last, count):
    names = list(expand_braces(pattern))
    assert (names[0], names[-1], len(set(names))) == (first, last, count)


@pytest.mark.parametrize("layout", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT])
def test_shards_as_people_write_them(tmp_path, layout):
    long = "é" * 120
    members = [
        ("README.md", "no sample"),
        ("./a.b/0.jpg", picture(0)),
        ("./a.b/._0.jpg", b"macOS"),
        ("./a.b/0.json", "{}"),
        ("./a.b/0.seg.png", picture(250, kind="PNG")),
        ("./a.b/0.txt", codecs.BOM_UTF8 + "crème".encode()),
        (f"{long}.text", ""),
        ("2.WEBP", picture(200, kind="WEBP")),
        (f"{long}.JPEG", picture(100)),
        ("2.TXT", "apart from its image"),
        ("./a.b/0.png", picture(50, kind="PNG")),
        ("./a.b/0.txt", "a name again"),
    ]
    write_tar(tmp_path / "00000.tar", members, format=layout)
    write_tar(tmp_path / "00001.tar", [])  # every download failed
    tree(tmp_path, {"00000.parquet": "", "00000_stats.json": "{}", "urls.tsv": "caption\turl"})
    assert training_pairs(tmp_path) == [(0, "crème"), (100, ""), (200, "apart from its image"), (50, "a name again")]


def test_datasets_are_mixed(tmp_path):
    for name in ("a/x-08.tar", "a/x-09.tar", "b/0.tar", "b/1.tar", "c/0.tar"):
        write_tar(tmp_path / name, [("0.jpg", picture()), ("0.txt", name)])
    tree(tmp_path, {"own.csv": "image,caption\np.jpg,own", "p.jpg": picture()})
    pairs = training_pairs(tmp_path, "train_data=['a/x-{08..09}.tar', own.csv, b, 'c/*.tar']", workers=2)
    assert [text for _, text in pairs] == ["a/x-08.tar", "a/x-09.tar", "b/0.tar", "b/1.tar", "c/0.tar", "own"]
    with pytest.raises(UserError, match=r"train_data: .*x-10\.tar: no such file"):
        training_pairs(tmp_path, "train_data=a/x-{08..99}.tar")
    with pytest.raises(UserError, match="no such file"):
        training_pairs(tmp_path, "train_data=b/{0..99999999999}.tar")


def test_a_folders_test_files_are_not_trained_on(tmp_path):
    tree(
        tmp_path,
        {"p.jpg": picture(), "all.csv": "image,caption\np.jpg,a\np.jpg,b", "val.csv": "image,caption\np.jpg,c"},
    )
    assert training_pairs(tmp_path) == [(0, "a"), (0, "b")]
    (tmp_path / "test.csv").touch()
    assert training_pairs(tmp_path) == [(0, "a"), (0, "b")]
    (tmp_path / "more.csv").touch()
    with pytest.raises(UserError, match=r"train_data: name one of .*all\.csv, .*more\.csv"):
        training_pairs(tmp_path)
    (tmp_path / "all.csv").unlink()
    (tmp_path / "more.csv").unlink()
    with pytest.raises(UserError, match="only test files"):
        training_pairs(tmp_path)


def test_a_shard_is_indexed_once_and_again_when_it_changes(tmp_path, monkeypatch):
    write_tar(tmp_path / "0.tar", PAIRS)
    assert training_pairs(tmp_path) == [(0, "zero"), (100, "one")]
    with monkeypatch.context() as patch:
        patch.delattr(tarfile, "open")
        assert len(training_pairs(tmp_path)) == 2
    os.utime(write_tar(tmp_path / "0.tar", PAIRS[::-1]), ns=(1, 1))
    assert training_pairs(tmp_path) == [(100, "one"), (0, "zero")]


@pytest.mark.parametrize("size", [0, 100, 600, 2560, 2700, 3100])
def test_a_truncated_shard_is_an_error(tmp_path, size):
    path = write_tar(tmp_path / "0.tar", PAIRS)
    os.truncate(path, size)
    with pytest.raises(UserError, match=r"0\.tar: (not a whole|truncated)"):
        training_pairs(tmp_path)


def test_shards_that_cannot_serve(tmp_path):
    path = write_tar(tmp_path / "0.tar", [("0.jpg", picture()), ("0.json", "{}")])
    with pytest.raises(UserError, match=r"no image with a \.txt or \.text"):
        training_pairs(tmp_path)
    path.write_bytes(gzip.compress(write_tar(path, PAIRS).read_bytes()))
    with pytest.raises(UserError, match="uncompressed"):
        training_pairs(tmp_path)


def test_broken_samples_are_named(tmp_path):
    broken = [
        ("2.jpg", picture()),
        ("3.txt", "x"),
        ("4.jpg", b"html"),
        ("4.txt", "x"),
        ("5.jpg", picture()),
        ("5.txt", b"\xff"),
    ]
    samples = groupvit.read_training_set(run_on(write_tar(tmp_path / "0.tar", PAIRS + broken).parent), None).samples
    for number, cause in enumerate(["has no text", "has no image", "cannot identify", "'utf-8' codec"], 2):
        with pytest.raises(UserError, match=rf"0\.tar: sample {number}: {cause}"):
            samples[number].photo.read()


def test_what_a_worker_holds_does_not_grow_with_a_shard(tmp_path):
    for name, count in (("a", 2), ("b", 200)):
        write_tar(
            tmp_path / f"{name}.tar", [(f"{n}{suffix}", b"x") for n in range(count) for suffix in (".jpg", ".txt")]
        )
    small, large = (
        pickle.dumps(groupvit.read_training_set(run_on(tmp_path, f"train_data={n}.tar"), None).samples) for n in "ab"
    )
    assert len(small) == len(large)


def shuffled(order, steps, block):
    return [indices for _, indices in order.batches(steps, functools.partial(InBlocks, order.samples, block))]


@given(st.integers(2, 300), st.integers(2, 40), st.integers(1, 20), st.integers(0, 9))
def test_shuffle_blocks_take_each_sample_once_and_resume_anywhere(samples, batch, block, start):
    order = common.Order(samples, config(f"batch_size={batch}"))
    steps = shuffled(order, range(start + order.steps_per_epoch), block)
    epoch = sum(steps[: order.steps_per_epoch], [])
    assert len(set(epoch)) == len(epoch) > samples - batch and max(epoch) < samples
    assert (np.diff(epoch) % samples != 1).sum() <= len(epoch) / block
    assert shuffled(order, range(start, len(steps)), block) == steps[start:]


@pytest.mark.parametrize(
    ("block", "expected"), [(1, [[1, 0, 2, 10, 5], [4, 8, 9, 0, 10]]), (3, [[2, 8, 9, 10, 3], [5, 6, 7, 8, 9]])]
)
def test_the_sample_order_is_the_one_that_paused_runs_expect(block, expected):
    assert shuffled(common.Order(11, config("batch_size=5")), range(1, 3), block) == expected


@pytest.mark.parametrize(
    ("opts", "size"), [([], 3), (["batch_size=4"], 1), (["stretch=5"], 5), (["train_data=pairs.csv"], 1)]
)
def test_only_shards_are_shuffled_in_blocks_by_default(tmp_path, opts, size):
    write_tar(tmp_path / "0.tar", 14 * PAIRS)
    tree(tmp_path, {"a.jpg": picture(), "pairs.csv": "image,caption\n" + 28 * "a.jpg,a\n"})
    run = run_on(tmp_path, *opts)
    dataset = groupvit.read_training_set(run, None)
    assert groupvit.choose_shuffle(dataset, common.Order(len(dataset), run.cfg), run.cfg).args[1] == size


def test_a_batch_of_the_recipe_mixes_the_datasets():
    order = common.Order(30_000_000, config())
    first, later = (np.array(shuffled(order, range(step, step + 1), 64)[0]) for step in (0, order.steps_per_epoch))
    assert len(set(first // 7000)) > 60 and len(set(first // 10_000_000)) == 3
    assert first[0] % 64 != later[0] % 64


@pytest.mark.parametrize(
    "text",
    [
        'image,caption\na b.jpg,"one, two"\nsub/c.JPG,three\n',
        "\ufeffMy pairs\r\n\r\nCaption;File Name;id\r\none, two;a b.jpg;1\r\n\r\nthree;sub\\c.JPG;2\r\n",
        "filepath\ttitle\na b.jpg\tone, two\nsub/c.JPG\tthree",
        "image_name| comment_number| comment\na b.jpg| 0| one, two\nsub/c.JPG| 1| three",
    ],
)
@pytest.mark.parametrize("folder", ["", "images/"])
def test_tables(tmp_path, text, folder):
    tree(tmp_path, {"Pairs.CSV": text, f"{folder}a b.jpg": picture(0), f"{folder}sub/c.JPG": picture(100)})
    assert training_pairs(tmp_path) == [(0, "one, two"), (100, "three")]


def test_a_quote_in_a_tsv_swallows_no_row(tmp_path):
    tree(tmp_path, {"a.jpg": picture(), "a.tsv": 'image\tcaption\na.jpg\t"open\na.jpg\tnext\na.jpg\ta 5" nail\n'})
    with pytest.raises(UserError, match=r"a\.tsv:\d: .*quote"):
        training_pairs(tmp_path)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "a.jpg,one\na.jpg,two", "expected a header with the columns image and caption"),
        ("a.csv", "image,caption\na.jpg,one, two", r"a\.csv:2: more cells"),
        ("a.csv", "image,caption\na.jpg,one\na.jpg,", r"a\.csv:3: expected an image and a caption"),
        ("a.csv", "image,caption\nb.jpg,one", "such as b.jpg, are not in"),
        ("a.csv", "image,caption\na.jpg,one", "at least 2"),
        ("captions_train.json", '{"images": [{}]}', "neither COCO's captions, Karpathy's nor a ReID list"),
        ("reid_raw.json", '[{"split": "train"}]', "neither COCO's captions, Karpathy's nor a ReID list"),
        ("reid_raw.json", '[{"split": "train", "id": 1, "captions": "ab", "file_path": "a"}]', "not text"),
        ("notes.md", "", "holds none of"),
    ],
)
def test_bad_lists(tmp_path, name, text, message):
    with pytest.raises(UserError, match=message):
        training_pairs(tree(tmp_path, {"a.jpg": picture(), name: text}), "reid_split=test")


def test_coco_captions(tmp_path):
    images = [{"id": 7, "file_name": "a.jpg"}, {"id": 3, "file_name": "b.jpg"}]
    annotations = [{"image_id": number, "caption": text} for number, text in ((3, "x"), (7, "y"), (3, "z"))]
    for part in ("train2017", "val2017"):
        listing = json.dumps({"images": images, "annotations": annotations})
        tree(
            tmp_path,
            {f"annotations/captions_{part}.json": listing, f"{part}/a.jpg": picture(0), f"{part}/b.jpg": picture(100)},
        )
    assert training_pairs(tmp_path) == [(100, "x"), (100, "z"), (0, "y")]
    assert [sample.texts for sample in only_test_set(tmp_path).samples] == [["x", "z"], ["y"]]


@pytest.mark.parametrize(
    ("name", "key", "has_val"),
    [
        ("reid_raw.json", "file_path", True),
        ("ICFG-PEDES.json", "file_path", False),
        ("data_captions.json", "img_path", True),
    ],
)
def test_reid(tmp_path, name, key, has_val, caplog):
    splits = 40 * ["train"] + 3 * ["test"]
    if has_val:
        splits += 4 * ["val"]
    records = [{"split": split, "id": n, "captions": ["a", "b"], key: "test/p.jpg"} for n, split in enumerate(splits)]
    tree(tmp_path, {name: json.dumps(records), "imgs/test/p.jpg": picture()})

    def people(samples):
        return [sample.identity for sample in samples]

    trained = people(groupvit.read_training_set(run_on(tmp_path), None).samples)
    assert ("2 people are held out" in caplog.text) != has_val
    picked_on = people(only_test_set(tmp_path).samples)
    assert picked_on == ([43, 44, 45, 46] if has_val else [0, 20])
    assert trained == [n for n in range(40) if n not in picked_on for _ in "ab"]
    assert people(only_test_set(tmp_path, training=False).samples) == [40, 41, 42]
    assert people(only_test_set(tmp_path, "reid_split=test").samples) == [40, 41, 42]
    assert len(training_pairs(tmp_path, "reid_split=test")) == 80


def test_class_folders(tmp_path):
    tree(
        tmp_path, {"val/sea_lion/a.JPEG": picture(), "val/cat/more/b.png": picture(kind="PNG"), "val/cat/notes.md": ""}
    )
    test = only_test_set(tmp_path, "classification=val")
    assert test.classes == ["cat", "sea lion"] and [label for _, label in test] == [0, 1]
    for names, expected in (("sea lion\ncat", ["cat", "sea lion"]), ("kitten\nseal", ["kitten", "seal"])):
        assert only_test_set(tree(tmp_path, {"val/classes.txt": names}), "classification=val").classes == expected
    with pytest.raises(UserError, match="1000 names for 2 folders"):
        only_test_set(tmp_path, "classification=val", "class_names=imagenet")


def test_imagenet_shards(tmp_path):
    members = [("a.jpg", picture()), ("a.cls", "999\n"), ("b.jpg", picture()), ("b.cls", "1000")]
    path = write_tar(tmp_path / "imagenet_shards/imagenet-val-000000.tar", members)
    test = only_test_set(tmp_path)
    assert len(test.classes) == 1000 and test.classes[0] == "tench" and test.classes.count("missile") == 2
    assert test[0][0].shape == (224, 224, 3) and test[0][1] == 999
    with pytest.raises(UserError, match="image 1 has the class '1000'"):
        test[1]
    with pytest.raises(UserError, match="class_names: give a file"):
        only_test_set(tmp_path, f"classification={path.rename(tmp_path / 'pets.tar')}")


def mask(*values, mode="L"):
    image = Image.fromarray(np.array([values], np.uint16 if mode == "I;16" else np.uint8))
    if mode == "P":
        image.putpalette(bytes(range(255, -1, -1)) * 3)
    return image


def threshold(test):
    model = types.SimpleNamespace(cfg=config(), embed_classes=lambda *_: torch.zeros(2, 1))
    background = groupvit.find_background(model, test.classes, test.dataset)
    assert not len(background.rivals)  # as for the authors
    return background.threshold


def named(test):
    return [test.classes[label] if label != IGNORED else None for label in test[0][1][0]]


@pytest.mark.parametrize("given", ["", "VOCdevkit", "VOCdevkit/VOC2012"])
def test_voc(tmp_path, given):
    files = {"JPEGImages/a.jpg": picture(size=(4, 1)), "SegmentationClass/a.png": mask(0, 11, 20, 255, mode="P")}
    tree(tmp_path / "VOCdevkit/VOC2012", files | {"ImageSets/Segmentation/val.txt": "\ufeffa\r\n\r\n"})
    test = only_test_set(tmp_path / given)
    assert (named(test), len(test.classes), threshold(test)) == (["background", "table", "monitor", None], 21, 0.95)


def test_context_as_downloaded_and_as_converted(tmp_path):
    codes = pytest.importorskip("pycocotools.mask")

    def segment(image, category, *pixels):
        code = codes.encode(np.asfortranarray([pixels], np.uint8))
        return {"image_id": image, "category_id": category, "segmentation": code | {"counts": code["counts"].decode()}}

    images = [{"image_id": n, "file_name": f"{n}.jpg", "phase": phase} for n, phase in enumerate(["train", "val"])]
    segments = [
        segment(0, 2, 1, 1, 1, 1),
        segment(1, 458, 0, 1, 1, 0),
        segment(1, 2, 0, 0, 1, 0),
        segment(1, 255, 0, 0, 0, 1),
    ]
    root, expected = tmp_path / "VOCdevkit/VOC2010", ["background", "wood", "airplane", "background"]
    tree(root, {"JPEGImages/1.jpg": picture(size=(4, 1)), "SegmentationClass/1.png": mask(1, 1, 1, 1)})
    with pytest.raises(UserError, match="lacks Context's trainval_merged.json"):
        only_test_set(root)
    tree(root, {"trainval_merged.json": json.dumps({"images": images, "annos_segmentation": segments})})
    test = only_test_set(tmp_path)
    assert (named(test), len(test), len(test.classes), threshold(test)) == (expected, 1, 60, 0.35)
    (root / "trainval_merged.json").unlink()
    tree(root, {"SegmentationClassContext/1.png": mask(0, 59, 1, 0), "ImageSets/SegmentationContext/val.txt": "1"})
    assert named(only_test_set(root)) == expected


@pytest.mark.parametrize(
    ("images", "masks"), [("images/val2017", "annotations"), ("val2017", "stuffthingmaps_trainval2017")]
)
def test_coco_object(tmp_path, images, masks):
    files = {f"{images}/a.jpg": picture(size=(256, 1)), f"{masks}/val2017/a.png": mask(*range(256))}
    test = only_test_set(tree(tmp_path, files))
    objects = [value for value in range(90) if value not in (11, 25, 28, 29, 44, 65, 67, 68, 70, 82)]
    assert test[0][1][0].tolist() == [objects.index(value) + 1 if value in objects else 0 for value in range(256)]
    assert [test.classes[n] for n in (0, 1, 12, 80)] == ["background", "person", "stop sign", "toothbrush"]


def test_own_masks(tmp_path):
    tree(
        tmp_path,
        {"images/a.JPG": picture(size=(3, 1)), "masks/a.png": mask(0, 1, 255), "classes.txt": "background\nweed"},
    )
    assert named(only_test_set(tmp_path)) == ["background", "weed", None]
    assert named(only_test_set(tree(tmp_path, {"classes.txt": "0 soil\n1 weed\n255 crop"}))) == ["soil", "weed", "crop"]
    tree(tmp_path, {"masks/a.png": mask(0, 300, 255, mode="I;16"), "names.csv": "id,name\n0,soil\n300,weed"})
    assert named(only_test_set(tmp_path, f"mask_names={tmp_path / 'names.csv'}")) == ["soil", "weed", None]
    bad = {"value 7 has no name": mask(0, 7, 1), "its size": mask(0, 1), "not RGB": Image.new("RGB", (3, 1))}
    for message, image in bad.items():
        with pytest.raises(UserError, match=rf"a\.png: .*{message}"):
            only_test_set(tree(tmp_path, {"masks/a.png": image}))[0]
    with pytest.raises(UserError, match=r"b\.png: no such file"):
        only_test_set(tree(tmp_path, {"images/b.jpg": picture()}))


def test_prompts():
    random.seed(0)
    caption = "The two big dogs' owner isn't riding a red café-racer, &amp; 3 of Anna's 4x4"
    drawn = [groupvit.make_prompts(caption, ["a {}.", "{}!"], 3) for _ in range(200)]
    words = ["dogs", "owner", "riding", "café-racer", "Anna"]
    assert set(sum(drawn, [])) == {template.format(word) for word in words for template in ("a {}.", "{}!")}
    assert all(len({prompt.strip("a .!") for prompt in prompts}) == 3 for prompts in drawn)
    assert groupvit.make_prompts("a {x} on the", ["see {}"], 3) == ["see x", "a {x} on the", "a {x} on the"]
    assert len(read_templates("", str(ROOT / "configs/clip_templates.txt"))) == 80


@pytest.mark.parametrize("size", [(500, 375), (40, 30), (1, 1), (900, 2)])
def test_the_crop_is_resized_as_by_pillow(size):
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(*size[::-1], 3), dtype=np.uint8))
    ours, _ = groupvit.augment(image, config("image_size=[96,32]", "mirror=false", "rand_augment=0"))
    expected = image.resize((32, 96), Image.Resampling.BILINEAR)
    assert np.abs(np.asarray(ours, int) - np.asarray(expected)).max() <= 1


@pytest.mark.parametrize("turn", [1, 3, 6])
@pytest.mark.parametrize(("side", "decoded"), [(70, 70), (128, 64), (300, 75), (600, 75)])
def test_a_jpeg_is_decoded_no_larger_than_its_crop_needs(tmp_path, turn, side, decoded):
    cells = np.random.default_rng(0).integers(256, size=(7, 9, 3), dtype=np.uint8)
    exif = Image.Exif()
    exif[274] = turn
    Image.fromarray(cells).resize((904, 704)).save(tmp_path / "a.jpg", exif=exif, quality=95)
    photo = Photo(tmp_path / "a.jpg")
    box = (40, 80, 40 + side, 80 + side)
    sizes = []
    crop = photo.read_crop(lambda *size: sizes.append(size) or box, (64, 64))
    assert sizes == [photo.read().size] and crop.size == (decoded, decoded)
    assert np.abs(np.asarray(crop, int) - np.asarray(photo.read().crop(box).resize(crop.size))).mean() < 3


def test_the_augmentations_draws(monkeypatch):
    strengths = collections.defaultdict(list)
    recorders = {
        name: lambda image, m, name=name: strengths[name].append(m) or image for name in rand_augment.OPERATIONS
    }
    monkeypatch.setattr(groupvit, "OPERATIONS", recorders)
    common.seed_host(0)
    cfg, image = config("image_size=[64,64]"), Image.linear_gradient("L").rotate(90).convert("RGB")
    pixels, boxes = map(np.array, zip(*(groupvit.augment(image, cfg) for _ in range(3000)), strict=True))
    assert len(strengths) == 15 and all(155 < len(values) < 245 for values in strengths.values())
    values = np.concatenate(list(strengths.values()))
    assert [abs(values).mean(), abs(values).std(), abs(values).max()] == pytest.approx([0.9, 0.05, 1], abs=0.004)
    assert [(values > 0).mean(), (pixels[:, 0, 0, 0] > pixels[:, 0, -1, 0]).mean()] == pytest.approx(
        [0.5] * 2, abs=0.03
    )
    areas = boxes[:, 2:].prod(1) / 64**2
    assert [(areas > 0).mean(), areas[areas > 0].min(), areas.max()] == pytest.approx([0.25, 0.02, 1 / 3], abs=0.02)


def test_nothing_is_erased_where_no_box_fits():
    common.seed_host(0)
    cfg = config("image_size=[16,4000]", "erase=1")
    assert not any(groupvit.augment(Image.new("RGB", (9, 9)), cfg)[1].any() for _ in range(5))


@pytest.mark.parametrize(
    ("name", "m", "expected"),
    [
        ("invert", 0.9, [245, 228, 105, 5]),
        ("posterize", -0.9, [0, 0, 128, 128]),
        ("posterize", 1, [0, 0, 0, 0]),
        ("solarize", 0.9, [10, 228, 105, 5]),
        ("lift_shadows", -0.9, [109, 126, 150, 250]),
        ("brightness", 1 / 0.9, [20, 54, 255, 255]),
        ("translate_x", 1 / 0.9, [150, 250, 124, 124]),
    ],
)
def test_operations(name, m, expected):
    image = rand_augment.OPERATIONS[name](mask(10, 27, 150, 250).convert("RGB"), m)
    assert np.asarray(image)[0, :, 0].tolist() == expected


def test_resizing_gives_opencvs_grey_levels():
    pixels = torch.tensor([[0, 255], [77, 13]], dtype=torch.uint8)[None, ..., None].expand(-1, -1, -1, 3)
    from_opencv = [[0, 25, 127, 229, 255], [39, 48, 86, 124, 134], [77, 71, 45, 19, 13]]
    assert resize_like_opencv(pixels, 3, 5)[0, ..., 0].tolist() == from_opencv


def test_erasing():
    torch.manual_seed(0)
    pixels = torch.full((2, 50, 80, 3), 255, dtype=torch.uint8)
    plain, erased = groupvit.normalise(pixels), groupvit.normalise(pixels, torch.tensor([[5, 10, 40, 60], [0] * 4]))
    noise = erased[0, :, 5:45, 10:70]
    assert (plain != erased).sum() == noise.numel()
    assert [noise.mean(), noise.std()] == pytest.approx([0, 1], abs=0.04)


def test_the_training_set_reaches_a_spawned_worker(scenes):
    tokenizer = ClipTokenizer((scenes / "tokenizer.json").read_text(), "demo")
    dataset = groupvit.read_training_set(run_on(scenes, "train_data=*.tar"), tokenizer)
    batches = [
        next(common.load_batches(d, [(0, [3, 20])], 0, 0, CPU)) for d in (dataset, pickle.loads(pickle.dumps(dataset)))
    ]
    torch.testing.assert_close(*batches, rtol=0, atol=0)


@pytest.mark.skipif(not SHARED.exists(), reason="needs the real samples")
def test_real_files(tmp_path):
    captions, index = SHARED / "data/captions", f"index_folder={tmp_path}"
    assert len(training_pairs(captions, index)) == 250
    in_shard = training_pairs(captions, index, "train_data=shard-000000.tar")
    assert len(in_shard) == 16
    assert set(in_shard) <= set(training_pairs(captions, "train_data=annotations/captions_val2017.json"))
    truths = [torch.tensor(labels) for _, labels in only_test_set(SHARED / "data/voc")]
    shared, true, painted = sum(groupvit.count_overlap(torch.zeros_like(truth), truth, 21) for truth in truths)
    assert 100 * (shared / (true + painted - shared)).mean() == pytest.approx(3.457, abs=5e-4)
