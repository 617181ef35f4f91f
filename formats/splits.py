"""Which part of a dataset a name stands for."""

import re

SPELLINGS = {"train": "train(ing)?", "val": "val(id|idate|idation)?|dev|eval", "test": "test(ing)?"}


def split_named(name: str) -> str | None:
    """Of a folder or a table's cell, such as `Training`, `valid`, `test_set` or `val2017`."""
    for split, spelling in SPELLINGS.items():
        if re.fullmatch(rf"({spelling})[ _-]?(set|data|split|images|videos|\d*)", name, re.IGNORECASE):
            return split
    return None


def splits_among(name: str) -> set[str]:
    """Those that the words of a file's name mention, such as `val` in `cc3m-validation-0001.tar`."""
    return {split for word in re.findall("[A-Za-z]+", name) if (split := split_named(word))}


def for_use(use: str) -> tuple[str, ...]:
    """The splits that can serve, best first. Training is scored on `val`, and --eval on `test`."""
    return {"train": ("train",), "val": ("val", "test"), "test": ("test", "val")}[use]
