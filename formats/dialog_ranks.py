"""Ranked answers, written as EvalAI's submission and as dialogs to read. Ranks are (dialogs, asked rounds, options)."""

import json
import re
from pathlib import Path

import numpy as np
from torch import Tensor

from formats import outputs
from formats.dialogs import Split
from formats.files import write_text


def _by_round(split: Split, ranks: Tensor, index: int) -> dict[int, list[int]]:
    """A dialog's ranks by round, from 0. It may have fewer rounds with options than other dialogs."""
    rounds = np.flatnonzero(split.is_asked[index]).tolist()
    return dict(zip(rounds, ranks[index].tolist(), strict=False))


def write_submission(path: Path, split: Split, ranks: Tensor) -> None:
    entries = [
        {"image_id": image, "round_id": number + 1, "ranks": round_ranks}
        for index, image in enumerate(split.image_ids.tolist())
        for number, round_ranks in _by_round(split, ranks, index).items()
    ]
    write_text(path, json.dumps(entries) + "\n")


def write_rounds(folder: Path, split: Split, ranks: Tensor) -> None:
    """samples.csv, with a row for each round. Its error is the number of options that rank above the true one."""
    texts = split.texts()
    rows = []
    for index, number in np.argwhere(split.is_asked).tolist():
        options = split.options[index, number]
        truth = split.truth[index, number]
        order = ranks[index, number].numpy()
        rows.append(
            {
                "file": str(split.images[index]),
                "truth": texts[options[truth]],
                "prediction": texts[options[order.argmin()]],
                "error": int(order[truth]) - 1,
                "round": number + 1,
                "question": texts[split.questions[index, number]],
            }
        )
    outputs.write_samples(folder, rows)


def write_sample(path: Path, split: Split, ranks: Tensor, dialogs: int = 20, top: int = 5) -> None:
    """The first dialogs, with the human's answers and the model's best."""
    texts = split.texts()
    lines = []
    for index in range(min(dialogs, len(split))):
        lines.append(f"Image {split.images[index]}: {texts[split.captions[index]]}")
        ranked = _by_round(split, ranks, index)
        for number in np.flatnonzero(split.questions[index] >= 0).tolist():
            lines.append(f"{number + 1:4}. {texts[split.questions[index, number]]}")
            answer = split.answers[index, number]
            truth = split.truth[index, number]
            if answer >= 0:
                rank = f"  (ranked {ranked[number][truth]})" if number in ranked and truth >= 0 else ""
                lines.append(f"      human: {texts[answer]}{rank}")
            if number in ranked:
                best = split.options[index, number, np.argsort(ranked[number])[:top]]
                lines.append(f"      model: {' | '.join(texts[option] for option in best)}")
        lines.append("")
    control_characters = r"[\x00-\x1f\x7f-\x9f]"
    write_text(path, "".join(re.sub(control_characters, " ", line) + "\n" for line in lines))
