"""Compare runs: a Markdown table with the mean and deviation over seeds, and a picture of the curves.

  python -m tools.report runs/wflw_*

Manual: docs/tools.md.
"""

import argparse
import dataclasses
import math
import re
import statistics
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from PIL import Image

import common
from common import print0
from formats.charts import draw_curves
from formats.checkpoints import read_checkpoint
from formats.errors import as_user_error, notes, require
from formats.files import write_text
from formats.images import write_image
from formats.logs import read_log
from formats.text import read_json, read_text

# These change no result.
NOT_THE_RECIPE = {"max_steps", "workers", "log_every", "save_every", "eval_every", "keep", "tensorboard", "wandb"}
NOT_THE_RECIPE |= {"timeout_minutes", "index_folder", "cache_folder", "in_memory"}


@dataclasses.dataclass
class Result:
    folder: Path
    keys: dict[str, Any]  # the recipe, with the step that was scored last
    seed: int
    scores: dict[str, float]
    headlines: list[str]
    rows: list[dict[str, Any]]  # of log.jsonl


def read_result(folder: Path) -> Result:
    """Of training, finished or not, or of --eval."""
    described = folder
    while (described / "launch/config.yml").exists():  # the one above it is then the user's
        described /= "launch"
    require((described / "config.yml").exists(), f"{folder}: holds no run")
    with as_user_error(described / "config.yml", yaml.YAMLError, ValueError, TypeError):
        config = dict(yaml.safe_load(read_text(described / "config.yml")))
    keys = {key: value for key, value in config.items() if key not in NOT_THE_RECIPE}
    rows = read_log(folder / "log.jsonl") if (folder / "log.jsonl").exists() else []
    metrics = read_json(folder / "metrics.json") if (folder / "metrics.json").exists() else {}
    scored = [row["step"] for row in rows if "samples_per_s" not in row]
    keys["scored at step"] = scored[-1] if scored else None
    if (folder / "last.pt").exists():
        start = read_checkpoint(folder / "last.pt", lazily=True)["started_from"]
        keys["--weights"] = start and re.sub(
            rf"(?<!\d){config['seed']}(?!\d)", "*", start
        )  # each seed may have its own
    best = [name.removeprefix("best_") for name in metrics if name.startswith("best_")]
    return Result(folder, keys, keys.pop("seed", 0), metrics, best, rows)


def differing_keys(results: Sequence[Result]) -> list[str]:
    keys = dict.fromkeys(key for result in results for key in result.keys)
    return [key for key in keys if len({repr(result.keys.get(key)) for result in results}) > 1]


def mean_and_deviation(values: Sequence[float | None]) -> str:
    """The deviation is the sample's, with n - 1."""
    if None in values:
        return ""
    numbers = [float(value or 0) for value in values]
    return f"{statistics.mean(numbers):.3f}" + (f" ± {statistics.stdev(numbers):.3f}" if len(numbers) > 1 else "")


def table_row(cells: Sequence[object]) -> str:
    texts = (re.sub(r"[\\|<>*\[\]`]", r"\\\g<0>", " ".join(str(cell).split())) for cell in cells)
    return "| " + " | ".join(texts) + " |"


def make_table(results: Sequence[Result], names: Sequence[str]) -> str:
    keys = differing_keys(results)
    groups = defaultdict(list)
    for result in results:
        groups[tuple(str(result.keys.get(key)) for key in keys)].append(result)
    lines = [table_row([*keys, "runs", "seeds", *names]), table_row(["---"] * (len(keys) + 2 + len(names)))]
    for values, group in groups.items():
        seeds = [result.seed for result in group]
        if len(set(seeds)) < len(seeds):
            notes.warning(
                f"some of {', '.join(str(result.folder) for result in group)} share their config and their seed"
            )
        scores = [mean_and_deviation([result.scores.get(name) for result in group]) for name in names]
        lines.append(table_row([*values, len(group), ", ".join(map(str, seeds)), *scores]))
    return "\n".join(lines)


def draw(results: Sequence[Result], names: Sequence[str]) -> Image.Image | None:
    """A chart for each name that any log has, two in a row."""
    charts = []
    for name in names:
        points = {
            str(r.folder): [(row["step"], row[name]) for row in r.rows if row.get(name) is not None] for r in results
        }
        if curves := {label: np.array(curve) for label, curve in points.items() if curve}:
            charts.append(draw_curves(curves, name, "step"))
    if not charts:
        return None
    width, height = charts[0].width, max(chart.height for chart in charts)
    sheet = Image.new("RGB", (width * min(len(charts), 2), height * math.ceil(len(charts) / 2)), "white")
    for number, chart in enumerate(charts):
        sheet.paste(chart, (number % 2 * width, number // 2 * height))
    return sheet


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        "python -m tools.report", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("runs", type=Path, nargs="+", metavar="RUN", help="a run's folder")
    add("--scores", nargs="+", metavar="NAME", help="keys of metrics.json (default: the script's headlines)")
    add("--output", type=Path, default=Path("runs/report"), metavar="DIR", help="default: runs/report")
    args = parser.parse_args(argv)
    folders = {folder.resolve(): folder for folder in args.runs}
    if not (args.output / "config.yml").exists():
        folders.pop(args.output.resolve(), None)  # which runs/* names the second time
    results = [read_result(folder) for folder in folders.values()]
    require(results, "RUN: expected a run's folder")
    names = args.scores or list(dict.fromkeys(name for result in results for name in result.headlines))
    names = names or list(dict.fromkeys(name for result in results for name in result.scores))[:6]  # as after --eval
    for name in names:
        require(any(name in result.scores for result in results), f"--scores: no run has {name}")
    table = make_table(results, names)
    print0(table)
    with as_user_error(args.output, OSError):
        args.output.mkdir(parents=True, exist_ok=True)
    write_text(args.output / "report.md", table + "\n")
    if sheet := draw(results, ["loss", *names]):
        write_image(args.output / "curves.png", sheet)
    print0(f"\nwrote report.md{' and curves.png' if sheet else ''} in {args.output}")


if __name__ == "__main__":
    with common.exit_on_user_error():
        main()
