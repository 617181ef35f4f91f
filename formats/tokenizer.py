"""CLIP's tokenizer, from a tokenizer.json."""

import functools
import html
import json
import reprlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from formats.checkpoints import is_ours
from formats.errors import UserError, as_user_error, import_optional, require
from formats.hub import OPENAI_CLIP, find_pretrained
from formats.text import read_text, require_short


class ClipTokenizer:
    """CLIP's byte-level BPE. Our checkpoints carry its `definition`, the text of the file."""

    def __init__(self, definition: str, source: object) -> None:
        tokenizers = import_optional("tokenizers", "CLIP's text")
        self._ftfy = import_optional("ftfy", "CLIP's text")
        with as_user_error(f"{source}: not a tokenizer.json", Exception):
            settings = json.loads(definition)
            ids = settings["model"]["vocab"] | {token["content"]: token["id"] for token in settings["added_tokens"]}
            # Without added tokens, a user's "<|endoftext|>" stays text.
            plain = settings | {"added_tokens": [], "truncation": None, "padding": None, "post_processor": None}
            bpe = tokenizers.Tokenizer.from_str(json.dumps(plain))
            if hasattr(bpe, "compile"):  # tokenizers 1; transformers installs 0
                bpe = bpe.compile()
        require("<|startoftext|>" in ids and "<|endoftext|>" in ids, f"{source}: not CLIP's tokenizer")
        self._word_ids = functools.lru_cache(2**14)(lambda word: list(bpe.encode(word).ids))  # no token spans a space
        self.definition = definition
        self.size = len(ids)
        self.start = ids["<|startoftext|>"]
        self.end = ids["<|endoftext|>"]

    def __reduce__(self) -> tuple[type, tuple[str, str]]:  # for workers that are spawned
        return ClipTokenizer, (self.definition, "tokenizer")

    def encode(self, text: str) -> list[int]:
        """The ids, without those of the start and the end."""
        require_short(text, reprlib.repr(text))
        if not (text.isascii() and text.isprintable()) or "&" in text:  # else there is nothing for slow ftfy to mend
            text = html.unescape(html.unescape(self._ftfy.fix_text(text)))
        return [token for word in text.lower().split() for token in self._word_ids(word)]


def _default_source(weights: Path) -> Path | str:
    """The tokenizer beside local weights, or else OpenAI's; a hub model's own."""
    if not weights.exists():
        return weights
    beside = (weights.parent if weights.is_file() else weights) / "tokenizer.json"
    return beside if beside.is_file() else OPENAI_CLIP


def load_tokenizer(
    asked: str, checkpoint: Mapping[str, Any], source: object, backbone: str = OPENAI_CLIP
) -> ClipTokenizer:
    """The one that is asked for; else our checkpoint's own, the one beside the weights or the backbone, or OpenAI's."""
    if is_ours(checkpoint) and asked in ("", checkpoint["config"]["tokenizer"]):
        return ClipTokenizer(checkpoint["tokenizer"], source)
    weights = Path(str(source if "config.json" in checkpoint else backbone)).expanduser()
    with as_user_error("tokenizer", UserError):
        path = find_pretrained(asked or _default_source(weights), "tokenizer.json")
        return ClipTokenizer(read_text(path), path)
