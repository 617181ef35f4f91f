"""Files as people save them, files with damage, mistakes and limits, through all four commands."""

import io
import json
import os
import random
import re
import shutil
import struct
import wave
import zlib
from dataclasses import replace

import av
import h5py
import numpy as np
import pytest
import torch
from PIL import Image

from formats.captions import read_captions
from formats.errors import UserError
from formats.images import IMAGE_FORMATS, read_image
from formats.text import read_table
from formats.videos import read_frames
from formats.words import read_glove
from tests.conftest import TASKS
from tests.groupvit.support import picture, write_tar
from tests.jobs import Job
from tests.support import assert_same_run, checkpoint, metrics, untimed_log
from tests.video_clip.support import write_video

CAPPED = "before(common.Run, '__enter__', lambda _: cap_memory())"


def copy_of(task, folder):
    return replace(task, data=shutil.copytree(task.data, folder))


def add_text_formats(task):
    """Adds the readers that the drawn data does without. Returns their keys."""
    data = task.data
    if task.name == "star":
        (listing,) = data.rglob("*_test.txt")
        rows = []
        for *numbers, name in map(str.split, listing.read_text().splitlines()):
            rows.append("\t".join([name, ",".join(10 * "0"), ",".join(numbers[:196]), "4.5e-1", "72", "72"]))
        (data / "test.tsv").write_text("\n".join(rows))
    if task.name == "video_clip":
        names = sorted(path.name for path in (data / "train").iterdir())
        (data / "labels.csv").write_text("id,name\n" + "\n".join(f"{n},{name}" for n, name in enumerate(names)))
        for part in ("train", "val"):
            paths = sorted(path.relative_to(data) for path in data.glob(f"{part}/*/*"))
            (data / f"{part}.txt").write_text("\n".join(f"{path} {names.index(path.parent.name)}" for path in paths))
    if task.name == "groupvit":
        rows = (f'imgs/{path.name},"a box, {n} é"' for n, path in enumerate(sorted(data.glob("imgs/test_*"))))
        (data / "train.csv").write_text("image,caption\n" + "\n".join(rows))
        return ["train_data=train.*sv", "epochs=1"]
    if task.name == "visdial":
        (data / "glove.6B.8d.txt").write_text("\n".join(f"{word} {7 * '0.5 '}1e-4" for word in ("the", "cat", "unk")))
    return ["epochs=1"]


def test_files_as_people_save_them_give_the_same_run(task, tmp_path):
    clean = copy_of(task, tmp_path / "clean/data")
    messy = copy_of(task, tmp_path / "mes données [1]/été 2")
    add_text_formats(clean)
    opts = add_text_formats(messy)
    given = messy.arguments(tmp_path / "ma sortie é", *opts)
    recipe = "".join(
        f"{key}: {json.dumps(value) if key in ('data', 'backbone') else value}\n"
        for key, value in dict(opt.split("=", 1) for opt in given[5:]).items()
    )
    (messy.data / "recipe.yml").write_text(f"_base_: {given[1]}\n{recipe}")
    for path in list(messy.data.rglob("*.*")):
        if path.suffix in (".txt", ".tsv", ".csv", ".json", ".yml"):
            path.write_bytes(
                ("\ufeff\n" + path.read_text().replace("\n", "\n\n") + "\n \n").replace("\n", "\r\n").encode()
            )
        if path.is_file() and path.name not in ("tokenizer.json", "clip.pt") and path.suffix != ".tar":
            path.rename(path.with_suffix(path.suffix.upper()))
    given = "--config", messy.data / "recipe.YML", *given[2:4]
    if task.name == "groupvit":
        given += "--opts", "train_data=train.CSV"
    clean.start(tmp_path / "out", *opts).end()
    Job(f"train_{task.name}", *given).end()
    assert_same_run(tmp_path / "ma sortie é", tmp_path / "out")


def break_sample(task, part):
    """Returns how messages name it."""
    if task.name == "visdial":
        with h5py.File(task.data / f"features_faster_rcnn_x101_{part}.h5", "r+") as file:
            file["features"][2] = np.nan
            return f"image {file['image_id'][2]}:"
    patterns = {"star": f"**/{part.replace('val', 'test')}_1.jpg", "video_clip": f"{part}/falling*/1.mp4"}
    (path,) = task.data.glob(patterns.get(task.name, "imgs/test_1.jpg" if part == "train" else "images/1.jpg"))
    path.write_bytes(path.read_bytes()[:700])
    return str(path)


@pytest.mark.thorough
def test_a_bad_training_sample_is_named_and_replaced_alike_on_every_rerun(task, tmp_path):
    task = copy_of(task, tmp_path / "data")
    opts = *add_text_formats(task), "epochs=2", "batch_size=100"
    name = break_sample(task, "train")
    assert task.start(tmp_path / "whole", *opts).end().out.count(name) == 1
    assert name in task.start(tmp_path / "parts", *opts, "max_unreadable=0", "workers=1").refusal()
    task.start(tmp_path / "parts", *opts, "workers=2").end()
    assert_same_run(tmp_path / "parts", tmp_path / "whole")
    assert untimed_log(tmp_path / "parts") == untimed_log(tmp_path / "whole")
    assert [name in reason for reason in checkpoint(tmp_path / "parts")["unreadable"].values()] == [True]


@pytest.mark.usually("star", "video_clip")
def test_a_score_never_hides_a_bad_sample(task, tmp_path):
    flags = "--eval", "--weights", task.unbroken(ranks=1) / "last.pt"
    task = copy_of(task, tmp_path / "data")
    name = break_sample(task, "val")
    job = task.start(tmp_path, flags=flags, ranks=2)
    if task.name == "video_clip":  # Kinetics' test set has holes, so they are counted
        assert name in job.end().out and (metrics(tmp_path)["videos"], metrics(tmp_path)["listed"]) == (11, 12)
    else:
        assert name in job.refusal() and not (tmp_path / "metrics.json").exists()


def test_a_missing_photo_is_replaced_in_training_and_refused_in_scoring(tasks, tmp_path):
    task = copy_of(tasks("star"), tmp_path / "data")
    next(task.data.rglob("train_3.jpg")).unlink()
    assert "train_3.jpg: No such file" in task.start(tmp_path / "run").end().out
    next(task.data.rglob("test_3.jpg")).unlink()
    assert "test_3.jpg: no such photo" in task.start(tmp_path / "other").refusal()


@pytest.mark.usually("star")
def test_mistakes_end_in_one_line_and_status_2(task, tmp_path):
    (tmp_path / "empty").mkdir()
    assert "unknown key 'epoch'" in task.start(tmp_path, "epoch=3", ranks=2).refusal()
    assert "lr: expected float from 0, got 'fast'" in task.start(tmp_path, "lr=fast").refusal()
    for flags in ([], ["--eval", "--weights", task.unbroken(ranks=1) / "last.pt"]):
        assert str(tmp_path / "empty") in task.start(tmp_path, f"data={tmp_path / 'empty'}", flags=flags).refusal()


@pytest.mark.usually("video_clip")
def test_broken_weights_end_in_one_line_and_run_no_code(task, tasks, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    whole = task.unbroken(ranks=1) / "last.pt"
    (tmp_path / "cut.pt").write_bytes(whole.read_bytes()[:-100])
    torch.save({"model": MakesFolder()}, tmp_path / "code.pt")
    wider = checkpoint(whole.parent)
    wider["model"] = {name: torch.cat([t, t]) if t.ndim else t for name, t in wider["model"].items()}
    torch.save(wider, tmp_path / "wider.pt")
    others = [tasks(name).unbroken(ranks=1) / "last.pt" for name in TASKS if name != task.name]
    for weights in [*tmp_path.glob("*.pt"), *others]:
        assert str(weights) in task.start(tmp_path / "run", flags=["--weights", weights]).refusal()
    assert str(others[0]) in task.start(tmp_path / "run", flags=["--resume", others[0]]).refusal()
    assert str(others[0]) in Job(f"train_{task.name}", "--eval", "--weights", others[0]).refusal()
    assert not (tmp_path / "ran").exists()


def encoded(image, kind, **options):
    image.save(content := io.BytesIO(), kind, **options)
    return content.getvalue()


def test_every_kind_of_image_gives_the_same_upright_picture(recwarn):
    grey = Image.fromarray(np.arange(0, 240, 5, dtype=np.uint8).reshape(6, 8))
    deep = Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)
    files = [encoded(grey.convert(mode), "PNG") for mode in ("L", "LA", "P", "RGB", "RGBA")]
    files += [encoded(grey.convert("P"), "PNG", transparency=bytes(range(256))), encoded(grey.convert("CMYK"), "TIFF")]
    files += [encoded(deep, kind) for kind in ("PNG", "TIFF", "PPM")]
    turns = {2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM", 6: "ROTATE_90", 8: "ROTATE_270"}
    for orientation, turn in turns.items():
        (exif := Image.Exif())[0x0112] = orientation
        files += [encoded(grey.transpose(Image.Transpose[turn]), kind, exif=exif) for kind in ("PNG", "TIFF")]
    for content in files:
        np.testing.assert_array_equal(read_image("a", content), grey.convert("RGB"))
    printed = read_image("a", encoded(grey.convert("CMYK"), "JPEG", quality=100))
    np.testing.assert_allclose(np.asarray(printed, int), grey.convert("RGB"), atol=2)
    assert not recwarn
    for image in (grey.convert("F"), Image.fromarray(np.asarray(deep).astype(np.int32) << 8)):
        with pytest.raises(UserError, match="a: .* no agreed range"):
            read_image("a", encoded(image, "TIFF"))


@pytest.mark.filterwarnings("ignore:Corrupt EXIF", "ignore:Truncated File")
@pytest.mark.parametrize("kind", IMAGE_FORMATS)
def test_an_image_that_is_cut_anywhere_is_named(kind):
    content = encoded(Image.frombytes("RGB", (32, 24), random.Random(0).randbytes(2304)), kind)
    for length in range(0, len(content) - 30, 29):
        with pytest.raises(UserError, match="^photo: "):
            read_image("photo", content[:length])


@pytest.mark.parametrize(
    ("name", "codec"), [("a.webm", "libvpx-vp9"), ("a.mkv", "libx264"), ("a.avi", "mpeg4"), ("a.mp4", "libx264")]
)
def test_a_video_that_is_cut_anywhere_is_named(tmp_path, name, codec):
    noise = np.random.default_rng(0).integers(0, 256, (40, 32, 32, 3), dtype=np.uint8)
    path = write_video(
        tmp_path / name, noise, codec, container_options={"movflags": "faststart"} if "mp4" in name else {}
    )
    content = path.read_bytes()
    with av.open(str(path)) as container:
        starts = [packet.pos for packet in container.demux() if packet.size]
    for length in [0, 20, *(start + offset for start in starts[:25:6] for offset in (-8, 0, 50))]:
        path.write_bytes(content[:length])
        with pytest.raises(UserError, match=f"{name}: "):
            read_frames(path, np.arange, 32)


def test_odd_videos_are_predicted_and_one_without_pictures_is_named(tasks, tmp_path):
    frames = np.full((9, 32, 48, 3), 90, np.uint8)
    files = [
        write_video(tmp_path / "one frame.MP4", frames[:1]),
        write_video(tmp_path / "uneven.mkv", frames, times=[0, 1, 2, 30, 31, 90, 91, 92, 200]),
        write_video(tmp_path / "phone.mov", frames, rotation=90),
        write_video(tmp_path / "web.webm", frames, "libvpx-vp9"),
    ]
    weights = "--weights", tasks("video_clip").unbroken(ranks=1) / "last.pt", "--output", tmp_path
    Job("train_video_clip", *weights, "--predict", *files).end()
    first, *others = (result["probabilities"] for result in json.loads((tmp_path / "predictions.json").read_text()))
    assert others == 3 * [pytest.approx(first, abs=0.01)]
    with wave.open(str(tmp_path / "sound.mp4"), "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(bytes(1600))
    assert "sound.mp4: has no video" in Job("train_video_clip", *weights, "--predict", tmp_path / "sound.mp4").refusal()


def test_tables_keep_odd_characters_and_name_the_line_of_a_mistake(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text("image,caption\na.jpg,one\u2028two\x0cthree\nb.jpg,four\n")
    assert [row["caption"] for _, row in read_table(path, "image", "caption")] == ["one\u2028two\x0cthree", "four"]
    for text, cause in [("caf\xe9", "not UTF-8"), ("x" * 200_000, "field larger")]:
        path.write_bytes(f"image,caption\na.jpg,one\nb.jpg,{text}\n".encode("latin-1"))
        with pytest.raises(UserError, match=f"a.csv:3: {cause}"):
            read_table(path, "image", "caption")


def test_a_tables_test_rows_are_not_trained_on(tmp_path):
    path = tmp_path / "a.csv"
    (tmp_path / "a.jpg").touch()
    path.write_text("image,caption,Split\na.jpg,one,Training\na.jpg,two,validation\na.jpg,three,train\n")
    for split, expected in {"train": ["one", "three"], "val": ["two"], "test": ["two"]}.items():
        assert [texts for _, texts, _ in read_captions(path, split, False)] == [expected]
    path.write_text(path.read_text() + "a.jpg,four,spare\n")
    with pytest.raises(UserError, match="a.csv:5: split: expected train, val or test"):
        read_captions(path, "train", False)


def test_a_gap_in_a_folder_of_shards_is_named(tasks, tmp_path):
    task = copy_of(tasks("groupvit"), tmp_path / "data")
    (task.data / "train-000001.tar").unlink()
    printed = task.start(tmp_path, "train_data=*.tar", "max_steps=1").end().out
    assert "train-*.tar: 1 shards are absent from the series, from number 1 on" in printed


def test_glove_in_another_encoding_is_named_by_line(tmp_path):
    (tmp_path / "glove.txt").write_bytes("the 1 2\ncafé 3 4\n".encode("latin-1"))
    with pytest.raises(UserError, match="glove.txt:2: not UTF-8"):
        read_glove(tmp_path / "glove.txt", ["the"], 2)


def blank_png(side):
    """A whole, valid file of a few kilobytes."""

    def chunk(kind, content):
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    header = struct.pack(">IIBBBBB", side, side, 1, 0, 0, 0, 0)
    rows = zlib.compress(bytes(side * (1 + side // 8)), 1)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", rows) + chunk(b"IEND", b"")


@pytest.mark.parametrize(
    ("name", "side"), [("star", 9000), ("star", 16000), ("groupvit", 12000), ("video_clip", 12000)]
)
def test_too_many_pixels_are_refused_under_a_memory_cap(tasks, tmp_path, name, side):
    (tmp_path / "huge.png").write_bytes(blank_png(side))
    given = "--weights", tasks(name).unbroken(ranks=1) / "last.pt", "--predict", tmp_path / "huge.png"
    classes = [] if name == "star" else ["--classes", "a", "b"]
    job = Job(f"train_{name}", *given, *classes, sabotage=CAPPED)
    assert re.search("huge.png: .* past the limit of 80,000,000 pixels", job.refusal())


def test_too_long_a_text_is_refused_under_a_memory_cap(tasks, tmp_path):
    text = "&amp;" * 2_000_000
    limit = "past the limit of 10,000"
    shard = write_tar(tmp_path / "a.tar", [("0.jpg", picture()), ("0.txt", text), ("1.jpg", picture()), ("1.txt", "a")])
    refusal = (
        tasks("groupvit").start(tmp_path / "g", f"train_data={shard}", "max_unreadable=0", sabotage=CAPPED).refusal()
    )
    assert f"a.tar: sample 0: its text is {limit}" in refusal
    flags = "--predict", next(tasks("video_clip").data.rglob("*.mp4")), "--classes", text
    assert limit in tasks("video_clip").start(tmp_path / "v", flags=flags, sabotage=CAPPED).refusal()
    task = copy_of(tasks("visdial"), tmp_path / "dialogs")
    path = task.data / "visdial_1.0_train.json"
    path.write_text(path.read_text().replace('"caption": "', f'"caption": "{text}', 1))
    assert re.search(f"train.json: .*{limit}", task.start(tmp_path / "d", sabotage=CAPPED).refusal())


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("edges: " + "[" * 100_000, "nested past"),
        ("edges: &a [*a]", "nested past"),
        (f"milestones: &a [{'1,' * 5000}]\nedges: [{'*a,' * 5000}]", "expands past"),
        ("a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(30)), "expands past"),
        ("_base_: [recipe.yml, recipe.yml]", "leads back"),
        ("# " * 300_000, "limit of 500,000 bytes"),
    ],
    ids=["nesting", "cycle", "square", "tower", "bases", "size"],
)
def test_yaml_past_its_limits_is_refused_under_a_memory_cap(tmp_path, text, cause):
    (tmp_path / "recipe.yml").write_text(text)
    assert re.search(
        f"recipe.yml: .*{cause}", Job("train_star", "--config", tmp_path / "recipe.yml", sabotage=CAPPED).refusal()
    )
