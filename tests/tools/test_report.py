"""python -m tools.report, and what a run prints about itself."""

import re
import statistics

import pytest
import torch
from PIL import Image

import train_star
from formats.errors import UserError
from tests.star.support import call, tiny_arguments
from tests.support import checkpoint, log, metrics
from tools import report


def test_seeds_are_grouped_and_unfinished_runs_stand_apart(drawn, tmp_path):
    runs = {"a": ["seed=1"], "b": ["seed=2", "log_every=2"], "c": ["seed=1", "lr=0.01"], "d": ["seed=3", "max_steps=2"]}
    for name, opts in runs.items():
        call(*tiny_arguments(drawn, tmp_path / name, "epochs=1", "ema=false", *opts))
    for _ in range(2):
        report.main([*map(str, sorted(tmp_path.iterdir())), "--output", str(tmp_path / "report")])
    header, _, *rows = (
        [cell.strip() for cell in line.split("|")[1:-1]] for line in (tmp_path / "report/report.md").open()
    )
    assert header == ["lr", "scored at step", "runs", "seeds", "nme", "fr", "auc"]
    assert [row[:4] for row in rows] == [["0.001", "5", "2", "1, 2"], ["0.01", "5", "1", "1"], ["0.001", "2", "1", "3"]]
    scores = [metrics(tmp_path / name)["nme"] for name in "ab"]
    assert rows[0][4] == f"{statistics.mean(scores):.3f} ± {statistics.stdev(scores):.3f}"
    assert Image.open(tmp_path / "report/curves.png").width == 1280
    with pytest.raises(UserError, match="holds no run"):
        report.main([str(drawn)])


def test_a_users_text_stays_one_cell():
    assert report.table_row(["a|b\n<c>"]) == r"| a\|b \<c\> |"


@pytest.mark.thorough
def test_a_run_from_weights_scores_them_first_and_tells_its_size_and_time(tasks, drawn, tmp_path, monkeypatch):
    start = tasks("star").unbroken()
    modes = []
    step = train_star.train_step
    monkeypatch.setattr(
        train_star,
        "train_step",
        lambda *given: modes.append(torch.are_deterministic_algorithms_enabled()) or step(*given),
    )
    seconds = []
    for pause in (1, 2):
        call(
            "--weights", start / "last.pt", *tiny_arguments(drawn, tmp_path, f"max_steps={pause}", "deterministic=true")
        )
        seconds.append(checkpoint(tmp_path)["seconds"])
    assert (log(tmp_path)[0]["step"], log(tmp_path)[0]["nme"]) == (0, pytest.approx(metrics(start)["nme"]))
    assert modes == [True, True] and not torch.are_deterministic_algorithms_enabled()
    count = sum(parameter.numel() for parameter in train_star.load(start / "last.pt").parameters())
    text = (tmp_path / "log.txt").read_text()
    assert f"{count:,} parameters" in text and re.search(r"total time \d:\d\d:\d\d", text) and seconds[0] < seconds[1]
