import copy
import math
import pickle

import pytest
import torch

import common
from tests.support import HostWaits


def test_summaries_are_weighted_by_batch_size():
    meter = common.SmoothedValue(window_size=2)
    for value, n in ((1.0, 6), (torch.tensor(4.0), 1), (torch.tensor([2.0]), 3), (math.nan, 0)):
        meter.update(value, n)
    assert (meter.median, meter.avg, meter.max, meter.value) == (3, 2.5, 4, 2)
    assert (meter.global_avg, meter.count, meter.total) == (1.6, 10, 16)
    assert str(meter) == "3.0000 (1.6000)"


def test_the_mean_of_nothing_is_not_a_number():
    meter = common.SmoothedValue()
    assert all(math.isnan(getattr(meter, name)) for name in ("median", "avg", "global_avg", "max", "value"))


def test_tensors_are_read_late_but_as_they_were():
    logger, loss = common.MetricLogger(), torch.ones((), requires_grad=True) * 2
    with HostWaits() as waits:
        for _ in logger.log_every(iter(range(5)), print_freq=10):
            logger.update(loss=loss)
    loss.detach().zero_()
    assert not waits.found
    assert logger.loss.global_avg == 2


def test_logger_copies_and_pickles():
    logger = common.MetricLogger(delimiter="|")
    logger.add_meter("lr", common.SmoothedValue(1, "{value:.1f}"))
    logger.update(lr=0.5, loss=1)
    for twin in (copy.deepcopy(logger), pickle.loads(pickle.dumps(logger))):
        assert str(twin) == "lr: 0.5|loss: 1.0000 (1.0000)"
    with pytest.raises(AttributeError):
        _ = logger.absent


def test_eta_leaves_out_start_up(monkeypatch, capsys, tmp_path):
    now = [0.0]
    monkeypatch.setattr(common.time, "perf_counter", lambda: now[0])
    for item in common.MetricLogger(log_file=tmp_path / "log.txt").log_every(range(5), 2, "train"):
        now[0] += 10 if item else 500
    lines = capsys.readouterr().out.splitlines()
    assert [line.split("  ")[1:3] for line in lines] == [
        ["[2/5]", "eta: 0:00:30"],
        ["[4/5]", "eta: 0:00:10"],
        ["[5/5]", "eta: 0:00:00"],
    ]
    assert all(word in lines[0] for word in ("time: ", "data: ", "max mem: "))
    assert (tmp_path / "log.txt").read_text().splitlines() == lines


@pytest.mark.parametrize("items", [[], [1, 2, 3]])
def test_log_every_needs_no_length_and_no_items(items):
    assert list(common.MetricLogger().log_every(iter(items), 2)) == items
    assert list(common.MetricLogger().log_every(items, 2)) == items
