"""Logs for programs to read: JSON lines, TensorBoard and Weights & Biases. Each writer takes values and a step."""

import contextlib
import json
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from formats.errors import as_user_error, import_optional
from formats.files import append_text, to_json, write_text
from formats.outputs import set_aside
from formats.text import read_text

Writer = Callable[[Mapping[str, float], int], object]


def read_log(path: Path) -> list[dict[str, Any]]:
    """The rows of a log.jsonl. What follows the last newline is empty, or was cut off by a crash."""
    with as_user_error(path, ValueError):
        return [json.loads(line) for line in read_text(path).split("\n")[:-1]]


def rewind_log(path: Path, step: int, scored_step: int, keep_copy: bool) -> None:
    """Drop the rows of training past `step`, and those of scores past `scored_step`."""
    rows = read_log(path) if path.exists() else []
    kept = [row for row in rows if row["step"] <= (step if "samples_per_s" in row else scored_step)]
    if keep_copy and kept != rows:
        set_aside(path)
    write_text(path, "".join(map(to_json, kept)))


def append_row(path: Path, row: Mapping[str, float]) -> None:
    append_text(path, to_json(row))


@contextlib.contextmanager
def tensorboard_writer(folder: Path, first_step: int) -> Iterator[Writer]:
    import_optional("tensorboard", "tensorboard=true")
    from torch.utils.tensorboard import SummaryWriter

    def write(values: Mapping[str, float], step: int) -> None:
        for name, value in values.items():
            board.add_scalar(name, value, step)
        board.flush()  # or a killed run would lose two minutes

    with SummaryWriter(folder, purge_step=first_step) as board:
        yield write


@contextlib.contextmanager
def wandb_writer(folder: Path, resuming: bool, default_project: str, config: Mapping[str, Any]) -> Iterator[Writer]:
    """All launches continue one run. W&B's own counter cannot go back, as a resumed run does, so `step` is a value."""
    wandb = import_optional("wandb", "wandb=true")
    project = os.environ.get("WANDB_PROJECT", default_project)
    name = os.environ.get("WANDB_NAME", folder.resolve().name)
    id_file = folder / ".wandb_id"
    if not (resuming and id_file.exists()):
        write_text(id_file, os.urandom(8).hex())
    run_id = os.environ.get("WANDB_RUN_ID", read_text(id_file))
    session = wandb.init(project=project, name=name, id=run_id, resume="allow", dir=folder, config=config)
    session.define_metric("*", step_metric="step")
    try:
        yield lambda values, step: session.log({**values, "step": step})
    except BaseException:
        session.finish(exit_code=1)
        raise
    session.finish()
