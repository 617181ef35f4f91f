"""Start-up grows no faster than the lists, and memory does not grow with the steps. Work is counted, never timed."""

import cProfile
import json
import math
import re
import sys
import tracemalloc

import numpy as np
import pytest

import train_visdial as visdial
from formats.captions import read_captions
from formats.samples import Listed
from formats.shards import Shard
from tests.groupvit.support import write_tar
from tests.star.support import config as star_config
from tests.star.support import read_faces
from tests.video_clip.test_lists import video_set
from tests.visdial.support import config as visdial_config
from tests.visdial.support import write_features

NUMBERS = [f"{n}.125" for n in range(196)]


def touch(paths):
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()


# Each writes `count` samples, and returns what reads them and says how many it has found.


def wflw_list(folder, count):
    listing = folder / "WFLW_annotations/list_98pt_rect_attr_train_test/list_98pt_rect_attr_train.txt"
    touch([listing, *(folder / f"{n}.jpg" for n in range(count))])
    listing.write_text("".join(f"{' '.join(NUMBERS)}{' 0' * 10} {n}.jpg\n" for n in range(count)))
    return lambda: len(read_faces(star_config("wflw", f"data={folder}"), "train"))


def tsv_with_holes(folder, count):
    touch(folder / f"{n}.jpg" for n in range(count) if n % 50)
    (folder / "train.tsv").write_text("".join(f"{n}.jpg\t0\t{','.join(NUMBERS)}\t1\t5\t5\n" for n in range(count)))
    return lambda: len(read_faces(star_config("wflw", f"data={folder}"), "train"))


def pts_files(folder, count):
    touch(folder / f"train/{n}.jpg" for n in range(count))
    for n in range(count):
        (folder / f"train/{n}.pts").write_text(f"{{\n{' '.join(NUMBERS)}\n}}")
    return lambda: len(read_faces(star_config("wflw", f"data={folder}"), "train"))


def videos_of_few_names(folder, count):
    names = [f"{n // 100}/{n % 100}.mp4" for n in range(count)]
    touch(folder / name for name in names)
    (folder / "train.txt").write_text("".join(f"{name} {n % 400}\n" for n, name in enumerate(names)))
    (folder / "labels.txt").write_text("".join(f"class {n}\n" for n in range(400)))
    return lambda: len(video_set(folder, "train").paths)


def videos_of_one_name(folder, count):
    touch(folder / f"videos/clip{n}/rgb.mp4" for n in range(count))
    (folder / "train.txt").write_text("".join(f"clip{n}/rgb.mp4 {n % 2}\n" for n in range(count)))
    (folder / "labels.txt").write_text("sit\nrun")
    return lambda: len(video_set(folder, "train").paths)


def kinetics_table(folder, count):
    touch(folder / f"train/{n:011}_000001_000011.mp4" for n in range(count))
    rows = "".join(f"class {n % 400},{n:011},1,11\n" for n in range(count))
    (folder / "train.csv").write_text("label,youtube_id,time_start,time_end\n" + rows)
    return lambda: len(video_set(folder, "train").paths)


def caption_table(folder, count):
    touch([folder / "0.jpg"])
    (folder / "a.csv").write_text("image,caption\n" + "".join(f"{n // 5}.jpg,a dog number {n}\n" for n in range(count)))
    return lambda: 5 * len(Listed(read_captions(folder / "a.csv", "train", False)))


def coco_captions(folder, count):
    touch([folder / "0.jpg"])
    images = [{"id": n, "file_name": f"{n}.jpg"} for n in range(count // 5)]
    annotations = [{"image_id": n // 5, "caption": f"a dog number {n}"} for n in range(count)]
    (folder / "a.json").write_text(json.dumps({"images": images, "annotations": annotations}))
    return lambda: 5 * len(Listed(read_captions(folder / "a.json", "train", False)))


def shard(folder, count):
    members = ((f"{n}.{kind}", "x") for n in range(count) for kind in ("jpg", "txt"))
    archive = Shard(write_tar(folder / "a.tar", members), (".txt",), folder)
    return lambda: archive.write_index() or len(archive)


def dialogs(folder, count):
    rounds = [{"question": 0, "answer": 1, "gt_index": 1, "answer_options": list(range(100))}] * 10
    entries = [{"image_id": n, "caption": f"a dog number {n}", "dialog": rounds} for n in range(count)]
    texts = {"questions": [f"is it {n}" for n in range(3 * count)], "answers": [f"no, {n}" for n in range(3 * count)]}
    touch([path := folder / "visdial_1.0_train.json"])
    path.write_text(json.dumps({"split": "train", "data": texts | {"dialogs": entries}}))
    write_features(folder / "features_faster_rcnn_x101_train.h5", range(count), np.ones((count, 1)))
    return lambda: len(visdial.read_split(visdial_config(folder, "feature_size=1"), "train"))


# The readers, and the samples in the usual file of each.
USUAL = {
    wflw_list: 7500,
    tsv_with_holes: 7500,
    pts_files: 3150,
    videos_of_few_names: 24_000,
    videos_of_one_name: 2400,
    kinetics_table: 24_000,
    caption_table: 160_000,
    coco_captions: 60_000,
    shard: 10_000,
    dialogs: 2065,
}


@pytest.mark.thorough
@pytest.mark.parametrize("write", USUAL, ids=lambda write: write.__name__)
def test_ten_times_the_data_takes_at_most_ten_times_the_calls_and_memory(write, tmp_path, thorough, monkeypatch):
    monkeypatch.setattr(sys, "intern", str)  # pathlib's calls now and then reallocate the whole interpreter's table
    costs = []
    usual = USUAL[write] if thorough else 200
    for count in (50, usual, 10 * usual):  # the first fills Python's caches
        read = write(tmp_path / f"{count:08}", count)
        tracemalloc.start()
        with cProfile.Profile() as profile:
            assert read() == count
        costs.append([sum(entry.callcount for entry in profile.getstats()), tracemalloc.get_traced_memory()[1]])
        tracemalloc.stop()
    print("calls and bytes:", costs)
    assert (np.divide(costs[2], costs[1]) < [10.5, 13]).all()  # tables grow in jumps, and numbers get longer


# At each log line: the megabytes of the rank and its loaders, and the rank's Python objects.
WEIGH = """
import gc
def weigh(log, *_):
    pids = [os.getpid(), *(child.pid for child in multiprocessing.active_children())]
    sizes = [re.search(r"Anonymous: *(\\d+)", Path(f"/proc/{pid}/smaps_rollup").read_text())[1] for pid in pids]
    str(log), log._norms.values  # reads the tensors that wait for a log line
    torch.multiprocessing.reductions.shared_cache.free_dead_references()  # it fills up and empties by turns
    gc.collect()
    print("weighed", sum(map(int, sizes)) // 1024, len(gc.get_objects()))
before(common.Log, "write_steps", weigh)
"""


@pytest.mark.thorough
def test_host_memory_stays_flat(task, tmp_path, thorough):
    steps = 1976 if thorough else 76  # three quarters are a multiple of 57, the keys that itertools.tee holds on to
    opts = f"epochs={math.ceil(steps / task.steps_per_epoch) + 9}", f"max_steps={steps}", f"log_every={steps // 4}"
    job = task.start(
        tmp_path, *opts, f"eval_every={math.ceil(steps / 8 / task.steps_per_epoch)}", "workers=1", sabotage=WEIGH
    )
    for step in range(0, steps, steps // 8):  # each wait has its own patience
        job.until(lambda step=step: job.step > step, pause=0.2)
    early, _, _, late, *_ = np.array(re.findall(r"weighed (\d+) (\d+)", job.end().out), int)
    print("megabytes and objects, after a quarter and at the end:", early, late)
    assert late[0] < 1.03 * early[0] and late[1] - early[1] < steps / 4
