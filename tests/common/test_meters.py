import copy
import math
import pickle
import re

import pytest
import torch

import common
from tests.support import HostWaits, log


def test_summaries_are_weighted_by_batch_size():
    meter = common.SmoothedValue(window_size=2)
    for value, n in ((1.0, 6), (torch.tensor(4.0), 1), (torch.tensor([2.0]), 3), (math.nan, 0)):
        meter.update(value, n)
    assert (meter.median, meter.value, meter.global_avg) == (3, 2, 1.6)
    assert str(meter) == "3.0000 (1.6000)"


def test_the_mean_of_nothing_is_not_a_number():
    meter = common.SmoothedValue()
    assert all(math.isnan(getattr(meter, name)) for name in ("median", "global_avg", "value"))


def test_tensors_are_read_late_but_as_they_were():
    logger, loss = common.MetricLogger(), torch.ones((), requires_grad=True) * 2
    with HostWaits() as waits:
        for _ in range(5):
            logger.update(loss=loss)
    loss.detach().zero_()
    assert not waits.found
    assert logger.loss.global_avg == 2


def test_logger_copies_and_pickles():
    logger = common.MetricLogger()
    logger.meters["lr"] = common.SmoothedValue(1, "{value:.1f}")
    logger.update(lr=0.5, loss=1)
    for twin in (copy.deepcopy(logger), pickle.loads(pickle.dumps(logger))):
        assert str(twin) == "lr: 0.5  loss: 1.0000 (1.0000)"
    with pytest.raises(AttributeError):
        _ = logger.absent


@pytest.mark.thorough
def test_the_eta_and_the_speed_leave_out_start_up_saving_and_scoring(tasks, tmp_path):
    sabotage = """
now = [0]
def passing(seconds):
    return lambda *_: now.append(now[-1] + seconds)
time.perf_counter = lambda: now[-1]
before(common.Updater, "step", passing(2))
for slow in ((script, "read_faces"), (script, "evaluate"), (common.Checkpoints, "save")):
    before(*slow, passing(1000))
"""
    printed = tasks("star").start(tmp_path, "log_every=3", sabotage=sabotage).end().out
    assert re.findall(r"\[(\d+)/10\]  eta: 0:00:(\d+)", printed) == [
        ("3", "14"),
        ("6", "08"),
        ("9", "02"),
        ("10", "00"),
    ]
    assert {row["samples_per_s"] for row in log(tmp_path) if "loss" in row} == {2}
