"""Ask a Visual Dialog model about a photo. It remembers the questions and its answers so far.

  python -m tools.ask --weights runs/visdial_own/last.pt photo.jpg "what is it" "what colour is it"
  python -m tools.ask --weights runs/visdial_own/last.pt --caption "a dog in a park" photo.jpg

Without a question it is a chat, which an empty line ends. Manual: docs/visdial.md.
"""

import argparse
import dataclasses
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import common
import train_visdial
from common import print0
from formats import dialogs, words
from formats.buckets import bucket_texts
from formats.dialog_turns import Dialogs
from formats.errors import as_user_error, require
from formats.files import write_json
from formats.outputs import set_aside
from formats.own_dialogs import Dialog
from formats.photo_features import Backbone, read_pixels
from tools.weights import read_spec


class OnePhoto:
    """Stands in for a file of features."""

    def __init__(self, regions: Tensor, path: Path) -> None:
        self.regions = regions
        self.shape = tuple(regions.shape)
        self.path = path

    def __getitem__(self, _: int) -> Tensor:
        return self.regions

    def source(self, _: int) -> str:
        return str(self.path)


@dataclasses.dataclass
class Chat:
    model: train_visdial.VisDial
    photo: Any
    caption: str
    answers: Sequence[str]  # from which a discriminative model picks
    history: list[tuple[str, str]] = dataclasses.field(default_factory=list)

    def __post_init__(self) -> None:
        cfg = self.model.cfg
        if cfg.decoder == "disc":
            tokens = words.token_table(self.answers, self.model.vocabulary, cfg.max_length)
            self.answer_states = self.model.encode_answers(bucket_texts(tokens))

    def ask(self, question: str) -> str:
        rounds = [*self.history[1 - dialogs.MAX_ROUNDS :], (question, "?")]
        split = dialogs.Split(
            self.photo.path, dialogs.tabulate_own([Dialog("photo", self.caption, rounds)], "the chat")
        )
        split.is_asked[0, :-1] = False
        split.features = self.photo
        dataset = Dialogs([split], self.model.vocabulary, self.model.cfg.layout, training=False)
        regions, (turn,) = dataset.collate([dataset[0]])
        if self.model.cfg.decoder == "gen":
            tokens = self.model.write(regions, turn)
            answer = as_text([self.model.vocabulary[token] for token in tokens])
        else:
            turn = turn._replace(options=torch.arange(len(self.answers))[None, None])
            answer = self.answers[int(self.model(regions, turn, self.answer_states).argmax())]
        self.history.append((question, answer))
        return answer


def as_text(tokens: Sequence[str]) -> str:
    """Undo the tokeniser's spaces."""
    return re.sub(r" (?=[.,!?;:%)]|n't\b|'(?:s|m|d|ll|re|ve)\b)|(?<=[(]) |(?<=\bcan) (?=not\b)", "", " ".join(tokens))


def typed_questions() -> Iterator[str]:
    while True:
        if sys.stdin.isatty():
            print("> ", end="", flush=True)
        if not (question := sys.stdin.readline().strip()):
            return
        yield question


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        "python -m tools.ask", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("photo", type=Path)
    add("questions", nargs="*", metavar="question")
    add("--weights", required=True, help="of train_visdial.py, trained on features from tools.features")
    add("--caption", default="", metavar="TEXT", help="give one if the training dialogs had them")
    add("--backbone", help="where the backbone of the features is now (default: as it was named then)")
    add("--output", type=Path, default=Path("runs/ask"), metavar="DIR", help="for answers.json (default: runs/ask)")
    args = parser.parse_intermixed_args(argv)
    pixels = read_pixels(args.photo)
    _, spec = read_spec(args.weights, "", [], tasks=["visdial"])
    model = train_visdial.build_model(spec).eval()
    require(model.backbone, f"{args.weights}: its features were not made by tools.features, so no photo can be encoded")
    backbone = Backbone(args.backbone or model.backbone["backbone"], torch.device("cpu"))
    is_same = backbone.record["checksum"] == model.backbone["checksum"]
    require(is_same, f"--backbone: {backbone.record['backbone']} has other weights than the training features had")
    with as_user_error(args.output, OSError):
        args.output.mkdir(parents=True, exist_ok=True)
    path = args.output / "answers.json"
    if path.exists():
        set_aside(path)
    rows = []
    with torch.no_grad():
        photo = OnePhoto(backbone(pixels[None])[0].float(), args.photo)
        chat = Chat(model, photo, args.caption, spec.checkpoint["answers"])
        for question in args.questions or typed_questions():
            rows.append({"question": question, "answer": chat.ask(question)})
            print0(f"{question}\n  {rows[-1]['answer']}" if args.questions else rows[-1]["answer"])
            write_json(path, rows)


if __name__ == "__main__":
    with common.exit_on_user_error():
        main()
