"""The names of actions: their words, and their texts as CLIP's tokens."""

import itertools
import re
from collections.abc import Sequence

from formats.errors import require
from formats.tokenizer import Tokenizer


def split_capitals(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", " ", name)  # PlayingFIFAOnline keeps its FIFA


def depend_on_direction(classes: Sequence[str]) -> bool:
    """Whether the classes tell left from right, or are SSv2's or some of them."""
    words = [re.findall(r"[a-z]+", split_capitals(name).lower()) for name in classes]
    like_ssv2 = [name for name in words if "something" in name]
    return len(like_ssv2) > len(classes) / 2 or {"left", "right"} <= set(itertools.chain(*words))


def tokenize(
    classes: Sequence[str],
    names: Sequence[str],
    templates: Sequence[str],
    prompt: Sequence[int],
    tokenizer: Tokenizer,
    limit: int,
) -> list[tuple[int, ...]]:
    """The ids of each name in each template, template by template, after the start token and the `prompt`.

    `names` are the `classes` as the texts spell them. Texts past `limit` tokens, or alike for two classes, are refused.
    """
    texts: list[tuple[int, ...]] = []
    for template in templates:
        seen: dict[tuple[int, ...], str] = {}
        for name, given in zip(names, classes, strict=True):
            ids = tokenizer.enclose([*prompt, *tokenizer.encode(template.replace("{}", name))])
            require(name.strip(), "a class's name is empty")
            require(len(ids) <= limit, f"class {given[:60]!r}: its text has {len(ids)} tokens, and CLIP takes {limit}")
            require(ids not in seen, f"the classes {seen.get(ids)!r} and {given!r} have the same text")
            seen[ids] = given
        texts += seen
    return texts
