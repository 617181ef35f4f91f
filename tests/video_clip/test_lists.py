"""Lists, labels and folder layouts. The videos here are empty files: nothing is decoded."""

import json

import pytest

from formats.action_lists import (
    VideoSet,
    pick_shots,
    read_list,
    read_test_sets,
    read_videos,
)
from formats.census import Census
from formats.errors import UserError
from formats.labels import read_labels
from formats.video_folders import DataFolder
from tests.support import SHARED
from tests.video_clip.support import config

EXCERPTS = SHARED / "data/action_lists"
needs_excerpts = pytest.mark.skipif(not EXCERPTS.is_dir(), reason="needs the excerpts of real lists")


def tree(root, files):
    for name, text in (files if isinstance(files, dict) else dict.fromkeys(files, "")).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(text.encode())
    return root


def named(videos, root):
    pairs = zip(videos.paths, videos.labels, strict=True)
    return {path.relative_to(root).as_posix(): videos.classes[label] for path, label in pairs}


def video_set(root, part="val", given_list="", labels="", training=False, **options):
    return read_videos(DataFolder(root), part, given_list, labels, Census(root, {}, training), **options)


def read(root, *arguments, **options):
    return named(video_set(root, *arguments, **options), root)


def read_tests(root, *opts):
    sets = read_test_sets(DataFolder(root), config(*opts).lists, Census(root, {}, training=False))
    return {prefix: named(videos, root) for prefix, videos in sets.items()}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", 'id,name\n0,run\n1,"stop, then go"\n'),
        ("a.csv", '\ufeffID,Name\r\n\r\n1,"stop, then go"\r\n0, run\r\n,\r\n'),
        ("a.csv", "My classes\nname;id;note\nrun;0\nstop, then go;1;x"),
        ("a.tsv", "id\tname\n0\trun\n1\tstop, then go\n"),
        ("a.csv", '0,run\n1,"stop, then go"\n'),
        ("a.txt", "0 run\r\n1 stop, then go\r\n"),
        ("a.txt", "run\n\nstop, then go\n"),
        ("a.json", '{"1": "stop, then go", "0": "run"}'),
        ("a.JSON", '{"stop, then go": "1", "run": "0"}'),
        ("a.json", '["run", "stop, then go"]'),
    ],
)
def test_labels_however_they_are_saved(tmp_path, name, text):
    assert list(read_labels(tree(tmp_path, {name: text}) / name).items()) == [(0, "run"), (1, "stop, then go")]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "id,name\n0,run\n0,walk\n", "a.csv:3: id 0 is given twice"),
        ("a.csv", "id,name\n0,stop, then go\n", "a.csv:2: more cells than columns"),
        ("a.csv", "id,name\nrun,0\n", "a.csv:2: expected an id and a name"),
        ("a.csv", "class\nrun\nwalk\n", "expected a header"),
        ("a.txt", "Class names\nrun\n", "looks like a title"),
        ("a.txt", "", "no class names"),
        ("a.json", "{", "not valid JSON"),
    ],
)
def test_bad_labels_are_refused(tmp_path, name, text, message):
    with pytest.raises(UserError, match=message):
        read_labels(tree(tmp_path, {name: text}) / name)


def test_names_may_begin_with_numbers(tmp_path):
    assert read_labels(tree(tmp_path, {"a": "100 metres\n200 metres"}) / "a") == {
        0: "100 metres",
        1: "200 metres",
    }


@pytest.mark.parametrize(
    "text",
    [
        "my clips/#1 (a) [b].avi 7\n-x.MP4 3\n",
        "\ufeffpath label\r\n\r\nmy clips\\#1 (a) [b].avi\t7 \r\n./-x.MP4   3",
        'video,label\n"my clips/#1 (a) [b].avi",7\n-x.MP4;3\n',
        "#1 (a) [b].mp4 7\n-x 3\nunlabelled.mp4 -1\n",
    ],
)
def test_lists_however_they_are_saved(tmp_path, text):
    files = {"my clips/#1 (a) [b].avi": "", "-x.MP4": "", "l.txt": text, "n.csv": "id,name\n7,seven\n3,three"}
    assert read(tree(tmp_path, files), "val", "l.txt", "n.csv") == {
        "my clips/#1 (a) [b].avi": "seven",
        "-x.MP4": "three",
    }


@pytest.mark.parametrize(
    ("text", "labels", "message"),
    [
        ("a/1.mp4 0\n2.mp4\n", "labels.txt", "l.txt:2: expected PATH LABEL"),
        ("a/1.mp4 2\n", "labels.txt", "l.txt:1: .* has no id 2"),
        ("a/1.mp4 0\n", "", "labels: not set"),
        ("1.mp4 0\n", "labels.txt", "could be a/1.mp4 or b/1.mp4"),
        ("c/1.mp4 0\n", "labels.txt", "none of the 1 val videos"),
        ("a/1.mp4 0\n", "absent.csv", "labels: absent.csv is neither here nor in"),
    ],
)
def test_bad_lists_are_refused(tmp_path, text, labels, message):
    tree(tmp_path, {"a/1.mp4": "", "b/1.mp4": "", "l.txt": text, "labels.txt": "x\ny"})
    with pytest.raises(UserError, match=message):
        read(tmp_path, "val", "l.txt", labels)


def test_a_missing_video_is_not_taken_from_another_class(tmp_path):
    tree(tmp_path, {"a/1.mp4": "", "val.txt": "a/1.mp4 0\nb/1.mp4 1\n", "labels.txt": "x\ny"})
    videos = video_set(tmp_path)
    assert named(videos, tmp_path) == {"a/1.mp4": "x"}
    assert videos.missing == [f"{tmp_path / 'val.txt'}:2: b/1.mp4 is not in {tmp_path}"]


UCF = {
    "UCF-101/TaiChi/v_1.avi": "",
    "UCF-101/TaiChi/v_2.avi": "",
    "UCF-101/YoYo/v_3.avi": "",
    "UCF-101/YoYo/v_4.avi": "",
    "ucfTrainTestlist/classInd.txt": "1 TaiChi\r\n2 YoYo\r\n",
    "ucfTrainTestlist/trainlist01.txt": "TaiChi/v_1.avi 1\r\nYoYo/v_3.avi 2\r\n",
    "ucfTrainTestlist/testlist01.txt": "TaiChi/v_2.avi\r\nYoYo/v_4.avi\r\n",
    "ucfTrainTestlist/testlist03.txt": "TaiChi/v_1.avi\r\n",
}


def test_ucf101_as_downloaded(tmp_path):
    expected = {"UCF-101/TaiChi/v_1.avi": "TaiChi", "UCF-101/YoYo/v_3.avi": "YoYo"}
    assert read(tree(tmp_path, UCF), "train") == expected
    tree(tmp_path, {"from_zero.csv": "id,name\n0,TaiChi\n1,YoYo\n2,Other\n"})
    assert read(tmp_path, "train", labels="from_zero.csv") == expected
    assert read_tests(tmp_path, "splits=[1,3]") == {
        "split1_": {"UCF-101/TaiChi/v_2.avi": "TaiChi", "UCF-101/YoYo/v_4.avi": "YoYo"},
        "split3_": {"UCF-101/TaiChi/v_1.avi": "TaiChi"},
    }


def test_an_absent_split_is_not_replaced_by_the_class_folders(tmp_path):
    with pytest.raises(UserError, match="split 2"):
        read_tests(tree(tmp_path, UCF), "splits=[1,2]")


def test_hmdb51_as_downloaded(tmp_path):
    lists = {"s/brush_hair_test_split1.txt": "#a.avi 1 \nb;).avi 2 \nc.avi 0 \n", "s/eat_test_split1.txt": "d.avi 2 \n"}
    videos = ["v/brush_hair/#a.avi", "v/brush_hair/b;).avi", "v/brush_hair/c.avi", "v/eat/d.avi"]
    tree(tree(tmp_path, videos), lists | {"s/eat_test_split2.txt": "d.avi 1 \n"})
    assert read(tmp_path, "train") == {videos[0]: "brush hair"}
    assert read(tmp_path) == {videos[1]: "brush hair", videos[3]: "eat"}
    assert read(tmp_path, "train", split=2) == {videos[3]: "eat"}


def test_kinetics_as_downloaded(tmp_path):
    header = "label,youtube_id,time_start,time_end,split,is_cc\n"
    lists = {
        "annotations/train.csv": header + 'zumba,-a,1,11,train,0\n"air drumming",b,104,114,train,0\n',
        "annotations/val.csv": header + "zumba,c,0,10,val,0\n",
        "annotations/test.csv": "youtube_id,time_start,time_end,split\nc,0,10,test\n",
    }
    videos = ["train/-a_000001_000011.mp4", "train/air drumming/b_000104_000114.mkv", "val/c_000000_000010.mp4"]
    tree(tree(tmp_path, [*videos, "replacement/-a_000001_000011.mp4"]), lists)
    assert read(tmp_path, "train") == {videos[0]: "zumba", videos[1]: "air drumming"}
    assert read(tmp_path) == {videos[2]: "zumba"}
    with pytest.raises(UserError, match="no labelled val videos"):
        read(tmp_path, "val", "annotations/test.csv")


def test_ssv2_as_downloaded(tmp_path):
    record = {"id": "7", "label": "moving a cup up", "template": "Moving [something] up", "placeholders": ["a cup"]}
    names = {"Dropping something": "0", "Moving something up": "1"}
    lists = {"labels/something-something-v2-validation.json": [record], "labels/labels.json": names}
    tree(tmp_path, {name: json.dumps(content) for name, content in lists.items()} | {"v2/7.webm": ""})
    videos = video_set(tmp_path)
    assert (videos.classes, videos.labels) == (list(names), [1])


def test_class_folders_hold_out_a_fifth(tmp_path):
    files = [f"unpacked/{name}/{number}.MP4" for name in ("ride_bike", "run") for number in range(10)]
    tree(tmp_path, [*files, "unpacked/run/._0.MP4", "unpacked/run/cover.jpg", "__MACOSX/run/0.MP4"])
    train, test = (read(tmp_path, part, training=True) for part in ("train", "val"))
    assert sorted(test.values()) == ["ride bike", "ride bike", "run", "run"]
    assert sorted([*train, *test]) == files == list(read(tmp_path))


def test_train_and_val_folders_and_folders_of_frames(tmp_path):
    tree(tmp_path, ["Train/a/1.mp4", "Train/b/v.2/1.jpg", "Train/b/v.2/2.jpg", "Val/b/3.avi", "test/4.avi"])
    assert read(tmp_path, "train") == {"Train/a/1.mp4": "a", "Train/b/v.2": "b"}
    test = video_set(tmp_path, trained=["a", "b"])
    assert (test.classes, test.labels) == (["a", "b"], [1])
    tree(tmp_path, {"l.txt": "v.2.avi 1\n", "n.txt": "x\ny"})
    assert read(tmp_path, "val", "l.txt", "n.txt") == {"Train/b/v.2": "y"}


def test_base_and_novel_classes(tmp_path):
    names = {"base.txt": "Yo yo", "novel.txt": "TaiChi", "typo.txt": "YoYo\nTaiKi", "ids.txt": "v_4.avi 0"}
    tree(tmp_path, UCF | names)
    expected = {"": {"UCF-101/YoYo/v_4.avi": "Yo yo"}, "novel_": {"UCF-101/TaiChi/v_2.avi": "TaiChi"}}
    assert read_tests(tmp_path, "labels=base.txt", "novel_labels=novel.txt") == expected
    with pytest.raises(UserError, match="has 'TaiKi', which the videos lack, but not their 'TaiChi'"):
        read_tests(tmp_path, "labels=typo.txt")
    with pytest.raises(UserError, match="novel_list: needed"):
        read_tests(tmp_path, "labels=base.txt", "novel_labels=novel.txt", "val_list=ids.txt")


def test_shots_are_seeded_and_nested():
    videos = VideoSet(["a", "b", "c"], list(range(41)), 20 * [0, 1] + [2], [])
    two, four = (pick_shots(videos, shots, seed=1) for shots in (2, 4))
    assert sorted(two.labels) == [0, 0, 1, 1, 2]
    assert [videos.labels[path] for path in four.paths] == four.labels
    assert set(two.paths) < set(four.paths)
    assert two == pick_shots(videos, 2, seed=1) != pick_shots(videos, 2, seed=2)


@needs_excerpts
def test_real_labels():
    labels = {path.stem: read_labels(path) for path in (EXCERPTS / "labels").iterdir()}
    for stem, names in labels.items():
        assert list(names) == list(range(len((EXCERPTS / f"labels/{stem}.csv").read_text().splitlines()) - 1))
    assert labels["ssv2_174_novel_labels"][6].startswith("Trying to pour something into something, but")
    assert read_labels(EXCERPTS / "official/ucf101/classInd.txt")[37] == "HandstandPushups"


@needs_excerpts
def test_real_lists():
    def entries(name, part="val"):
        return [entry[1:] for entry in read_list(EXCERPTS / name, part)]

    for path in (EXCERPTS / "lists").iterdir():
        assert [f"{name} {label}" for name, label in entries(path)] == path.read_text().splitlines()
    handstand = "HandstandPushups/v_HandStandPushups_g{:02}_c01.avi"
    assert entries("official/ucf101/trainlist01.txt")[-1] == (handstand.format(8), "HandstandPushups")
    assert entries("official/ucf101/testlist01.txt")[-1] == (handstand.format(1), "HandstandPushups")
    assert [label for _, label in entries("official/hmdb51", "train")] == 2 * ["brush_hair"] + 3 * ["cartwheel"]
    assert [label for _, label in entries("official/hmdb51")] == ["brush_hair", "cartwheel"]
    assert entries("official/kinetics400/validate.csv")[0] == ("--07WQ2iBlw_000001_000011.mp4", "javelin throw")
    assert entries("official/kinetics400/kinetics_val.csv")[2] == ("--nQbRBEz2s_000104_000114.mp4", "air drumming")
    assert entries("official/kinetics400/kinetics_test.csv")[0] == ("--6bJUbfpnQ_000017_000027.mp4", None)
    assert entries("official/ssv2/validation.json")[2] == ("117478.webm", "Moving something up")
