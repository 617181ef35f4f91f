"""Texts as GroupViT's authors prepare them: a caption's words, the templates for class names, and tokens."""

import os
import random
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from formats import packing
from formats.checkpoints import is_ours
from formats.packing import PackedTexts
from formats.text import read_templates
from formats.tokenizer import ClipTokenizer

CLASS_TEMPLATES = [
    "itap of a {}.",
    "a bad photo of a {}.",
    "a origami {}.",
    "a photo of the large {}.",
    "a {} in a video game.",
    "art of the {}.",
    "a photo of the small {}.",
]

# The authors keep the nouns and verbs that nltk's tagger finds. Leaving these words out comes close.
_STOP_LIST = """
    a an the this that these those some any each every either neither no another other such all both few many much more
    most several i me my mine myself you your yours yourself he him his himself she her hers herself it its itself we us
    our ours they them their theirs themselves who whom whose which what about above across after against along
    alongside among around as at atop before behind below beneath beside besides between beyond by down during for from
    in inside into like near next of off on onto out outside over past per since than through throughout to toward
    towards under underneath until up upon via with within without and or but nor so yet if because while although when
    where why how there here not very too also just together can could may might must shall should will would one two
    three four five six seven eight nine ten black white red green blue yellow orange brown pink purple grey gray
    colorful dark big small large little tiny huge tall long short high young old older new elderly modern
"""
STOP_WORDS = frozenset(_STOP_LIST.split())


def content_words(caption: str) -> list[str]:
    """Roughly the nouns and verbs of an English text."""
    words = re.findall(r"(?<![\w'’&])[^\W\d_]+(?:-[^\W\d_]+)*(?![\w-]|['’]t)", caption)  # no part of isn't or &amp;
    return [word for word in words if word.lower() not in STOP_WORDS]


def make_prompts(caption: str, templates: Sequence[str], count: int) -> list[str]:
    """Words of the caption, each in a template. The caption fills the slots that are left."""
    words = content_words(caption)
    chosen = random.sample(words, min(count, len(words)))
    prompts = [random.choice(templates).replace("{}", word) for word in chosen]
    return prompts + [caption] * (count - len(prompts))


def load_templates(key: str, value: str, checkpoint: Mapping[str, Any]) -> list[str]:
    """Those that a config's value names, else the paper's. Our checkpoint carries its templates, and needs no file."""
    if is_ours(checkpoint) and checkpoint["config"].get(key) == value and not os.path.isfile(value):
        return checkpoint["templates"][key]
    return read_templates(key, value) if value else CLASS_TEMPLATES


def tokenize(text: str, tokenizer: ClipTokenizer, length: int) -> list[int]:
    """As for the authors, the names of the start and end tokens are those tokens."""
    markers = {"<|startoftext|>": [tokenizer.start], "<|endoftext|>": [tokenizer.end]}
    pieces = re.split(r"(<\|(?:start|end)oftext\|>)", text)
    ids = [token for piece in pieces for token in markers.get(piece) or tokenizer.encode(piece)]
    return [tokenizer.start, *ids[: length - 2], tokenizer.end]


def pack_texts(texts: Iterable[list[int]]) -> PackedTexts:
    """Each up to its first end token. CLIP's 77 tokens fit any row, and a single row would be compiled apart."""
    return packing.pack_texts([tuple(text[: text.index(text[-1]) + 1]) for text in texts], row_length=80, min_rows=2)
