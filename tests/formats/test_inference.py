"""Readers do not guess: splits, class names and lists have one reading, or are refused with both."""

import json

import pytest
import torch
from safetensors.torch import save_file

from formats.errors import UserError
from formats.hub import read_pretrained
from formats.labels import name_folders, read_class_arguments
from formats.text import read_table
from tests.groupvit.support import picture, write_tar
from tests.groupvit.test_data import PAIRS, mask, named, only_test_set, training_pairs, tree
from tests.star.support import config, read_faces
from tests.star.test_data import assert_faces, some_faces, tsv_row, write_pts
from tests.video_clip.test_lists import read


def empty(root, *names):
    return tree(root, dict.fromkeys(names, ""))


def test_split_folders_in_other_spellings_are_no_classes(tmp_path, caplog):
    empty(tmp_path, "training/a/1.mp4", "validation/a/2.MTS", "validation/a/x.doc", "testing/a/3.mp4", "extra/a/4.mp4")
    assert read(tmp_path, "train") == {"training/a/1.mp4": "a"}
    assert read(tmp_path, "val") == {"validation/a/2.MTS": "a"}
    assert "(not extra, testing, training)" in caplog.text and "1 files are left out as no videos" in caplog.text


def test_a_folder_named_train_beside_others(tmp_path):
    assert set(read(empty(tmp_path / "a", "train/1.mp4", "bus/2.mp4")).values()) == {"train", "bus"}
    with pytest.raises(UserError, match="train/ could be a split or a class, beside holdout/"):
        read(empty(tmp_path / "b", "train/a/1.mp4", "holdout/a/2.mp4"))


def test_tsns_list_of_folder_frames_and_label(tmp_path):
    empty(tmp_path, "x/clip 1/img_1.jpg", "x/clip 2/img_1.jpg")
    tree(tmp_path, {"l.txt": "x/clip 1 12 1\nx/clip 2 0\n", "n.txt": "red\nblue"})
    assert read(tmp_path, "val", "l.txt", "n.txt") == {"x/clip 1": "blue", "x/clip 2": "red"}


@pytest.mark.parametrize("folders", [("x", "x"), ("run", "sit")])
def test_a_title_among_names_without_ids_is_refused(tmp_path, folders):
    videos = [f"{folder}/{number}.mp4" for number, folder in enumerate(folders)]
    lines = "".join(f"{video} {number}\n" for number, video in enumerate(videos))
    tree(empty(tmp_path, *videos), {"val.txt": lines, "labels.txt": "My actions\nrun\nsit"})
    with pytest.raises(UserError, match="'My actions'.*begin each line with its id"):
        read(tmp_path)
    tree(tmp_path, {"labels.txt": "0 run\n1 sit\n2 walk"})
    assert list(read(tmp_path).values()) == ["run", "sit"]


def test_a_title_among_the_names_of_masks_and_shards_is_refused(tmp_path):
    names = {"classes.txt": "My plants\nsoil\nweed"}
    tree(tmp_path / "a", {"images/a.jpg": picture(size=(2, 1)), "masks/a.png": mask(0, 1)} | names)
    members = [("a.jpg", picture()), ("a.cls", "0"), ("b.jpg", picture()), ("b.cls", "1")]
    write_tar(tree(tmp_path / "b", names) / "0.tar", members)
    for folder, opts in (("a", []), ("b", ["classification=0.tar"])):
        with pytest.raises(UserError, match="If 'My plants' is a title"):
            only_test_set(tmp_path / folder, *opts)


def test_kinetics_replacements_and_links(tmp_path):
    whole = "replacement/replacement_for_corrupted_k400/a_000001_000011.mp4"
    videos = ["train/a_000001_000011.mp4", "train/b_000001_000011.mp4"]
    tree(empty(tmp_path, whole, *videos), {"train.csv": "label,youtube_id,time_start,time_end\nx,a,1,11\nx,b,1,11"})
    (tmp_path / "videos/train/x").mkdir(parents=True)
    for target in (whole, videos[1]):
        (tmp_path / "videos/train/x" / target[-19:]).symlink_to(tmp_path / target)
    assert list(read(tmp_path, "train")) == [whole, videos[1]]


@pytest.mark.parametrize(
    ("folders", "text", "expected"),
    [
        (["Zebra", "ant"], "ant\nzebra", ["zebra", "ant"]),
        (["Zebra", "ant", "b"], "ant\nbee\nzebra", ["zebra", "ant", "bee"]),
        (["1", "10", "2"], "id,name\n10,ten\n2,two\n1,one", ["one", "ten", "two"]),
        (["n01", "n02"], "id,name\nn02,dog\nn01,cat\nn03,cow", ["cat", "dog"]),
        (["n01", "n02"], "n02 great dane\nn01 cat", ["cat", "great dane"]),
        (["a", "b", "c"], "a ant\nb bee\nx cow", "names most folders, but not c"),
        (["cat", "dog"], "cat face\ndog face", ["cat face", "dog face"]),
        (["a", "b"], "ant\nbee", ["ant", "bee"]),
        (["Z", "a"], "ant\nzebra", "the folder a could be 'zebra' or 'ant'"),
        (["c10", "c2"], "two\nten", "the folder c2 could be 'ten' or 'two'"),
        (["a", "b", "cow"], "cow\nant\nbee", "the folder cow could be 'bee' or 'cow'"),
        (["0", "1"], "Animals\nant\nbee", "is a title"),
    ],
)
def test_class_folders_get_their_names_by_key(tmp_path, folders, text, expected):
    path = tree(tmp_path, {"classes.txt": text}) / "classes.txt"
    if isinstance(expected, list):
        assert name_folders(path, folders) == expected
    else:
        with pytest.raises(UserError, match=expected):
            name_folders(path, folders)


def test_own_classes_in_vocs_layout(tmp_path):
    files = {"JPEGImages/a.jpg": picture(size=(3, 1)), "SegmentationClass/a.png": mask(0, 1, 2, mode="P")}
    tree(tmp_path, files | {"ImageSets/Segmentation/val.txt": "a"})
    with pytest.raises(UserError, match="mask_names=FILE for classes of your own, or mask_names=voc"):
        only_test_set(tmp_path)
    assert named(only_test_set(tmp_path, "mask_names=voc")) == ["background", "aeroplane", "bicycle"]
    tree(tmp_path, {"labelmap.txt": "# label:color_rgb:parts:actions\nbackground:0,0,0::\nweed:1,2,3::\ncrop:4,5,6::"})
    assert named(only_test_set(tmp_path)) == ["background", "weed", "crop"]


def test_classes_may_be_one_file(tmp_path):
    path = str(tree(tmp_path, {"names.txt": "\ufeffcat\r\n\r\nsea lion\r\n"}) / "names.txt")
    assert read_class_arguments([path]) == read_class_arguments(["cat", "sea lion"]) == ["cat", "sea lion"]
    for arguments, message in ((["absent.txt"], "No such file"), (["background", path], "names or one file")):
        with pytest.raises(UserError, match=message):
            read_class_arguments(arguments)


def test_dots_in_a_shards_names(tmp_path):
    members = [(f"a at 10.{n}{suffix}", data) for n in (1, 2) for suffix, data in ((".jpg", picture()), (".txt", "x"))]
    write_tar(tmp_path / "0.tar", members + members[2:])
    assert training_pairs(tmp_path) == 3 * [(0, "x")]


def test_shards_and_rows_that_are_marked_for_testing_are_not_trained_on(tmp_path, caplog):
    for name in ("part-0", "val-0", "test-0"):
        write_tar(tmp_path / f"a/{name}.tar", PAIRS)
    assert len(training_pairs(tmp_path / "a")) == 2 and "2 files are left out as not named for train" in caplog.text
    (tmp_path / "a/part-0.tar").unlink()
    with pytest.raises(UserError, match="only test files"):
        training_pairs(tmp_path / "a")
    tree(tmp_path / "b", {"a.jpg": picture(), "a.csv": "image,caption,split\na.jpg,x,test\na.jpg,y,Testing"})
    with pytest.raises(UserError, match="no row is for train; it has 2 for test"):
        training_pairs(tmp_path / "b")


def test_only_the_authors_tsv_is_moved(tmp_path):
    (face,) = some_faces(1, 68)
    write_pts(tmp_path / "a.png", *face)
    (tmp_path / "test.tsv").write_text(tsv_row("a.png", face[1]))
    assert_faces(read_faces(config("300w", f"data={tmp_path}"), "test"), [face])


def test_a_binary_file_is_not_called_text_in_another_encoding(tmp_path):
    for content, message in ((b"PK\3\4\0\0\xff", "a binary file"), ("image".encode("utf-16"), "not UTF-8")):
        with pytest.raises(UserError, match=message):
            read_table(tree(tmp_path, {"a.csv": content}) / "a.csv", "image")


def test_sharded_weights(tmp_path):
    for name in "ab":
        save_file({name: torch.ones(1)}, tmp_path / f"{name}.safetensors")
    index = json.dumps({"weight_map": {name: f"{name}.safetensors" for name in "ab"}})
    tree(tmp_path, {"model.safetensors.index.json": index, "config.json": "{}"})
    assert read_pretrained(tmp_path).keys() == {"a", "b", "config.json"}
