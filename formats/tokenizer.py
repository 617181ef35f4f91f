"""CLIP's and SigLIP's tokenizers, from a tokenizer.json."""

import functools
import html
import json
import reprlib
import string
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from formats.checkpoints import is_ours
from formats.errors import UserError, as_user_error, import_optional, require
from formats.hub import OPEN_CLIP_CONFIG, OPENAI_CLIP, find_pretrained
from formats.text import read_text, require_short


def _parse(definition: str, source: object) -> tuple[Any, dict[str, int]]:
    """The tokenizer, and its tokens' ids. It lacks the added tokens, so that a user's "<|endoftext|>" stays text."""
    tokenizers = import_optional("tokenizers", "CLIP's text")
    with as_user_error(f"{source}: not a tokenizer.json", Exception):
        settings = json.loads(definition)
        vocabulary = settings["model"]["vocab"]
        ids = vocabulary if isinstance(vocabulary, dict) else {token: n for n, (token, _) in enumerate(vocabulary)}
        plain = settings | {"added_tokens": [], "truncation": None, "padding": None, "post_processor": None}
        tokenizer = tokenizers.Tokenizer.from_str(json.dumps(plain))
        if hasattr(tokenizer, "compile"):  # tokenizers 1; transformers installs 0
            tokenizer = tokenizer.compile()
        return tokenizer, ids | {token["content"]: token["id"] for token in settings["added_tokens"]}


class ClipTokenizer:
    """CLIP's byte-level BPE. Our checkpoints carry its `definition`, the text of the file."""

    pad = 0

    def __init__(self, definition: str, source: object) -> None:
        bpe, ids = _parse(definition, source)
        self._ftfy = import_optional("ftfy", "CLIP's text")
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

    def enclose(self, ids: Sequence[int]) -> tuple[int, ...]:
        return (self.start, *ids, self.end)


class SiglipTokenizer:
    """SigLIP's pieces of words, or those of Gemma for SigLIP 2. open_clip drops the punctuation for both."""

    def __init__(self, definition: str, source: object, drops_punctuation: bool = False) -> None:
        self._pieces, ids = _parse(definition, source)
        is_gemma = "<eos>" in ids and "<pad>" in ids
        require(is_gemma or "</s>" in ids, f"{source}: not SigLIP's tokenizer")
        self.definition = definition
        self.drops_punctuation = drops_punctuation
        self.size = len([token for token in ids if not token.startswith("<extra_id_")])  # T5's, which SigLIP lacks
        self.end = ids["<eos>" if is_gemma else "</s>"]
        self.pad = ids["<pad>"] if is_gemma else self.end

    def encode(self, text: str) -> list[int]:
        require_short(text, reprlib.repr(text))
        if self.drops_punctuation:
            text = text.replace("_", " ").translate(str.maketrans("", "", string.punctuation))
        return list(self._pieces.encode(" ".join(text.lower().split())).ids)

    def enclose(self, ids: Sequence[int]) -> tuple[int, ...]:
        return (*ids, self.end)


Tokenizer = ClipTokenizer | SiglipTokenizer


def _default_source(weights: Path) -> Path | str:
    """The tokenizer beside local weights, or else OpenAI's; a hub model's own."""
    if not weights.exists():
        return weights
    beside = (weights.parent if weights.is_file() else weights) / "tokenizer.json"
    return beside if beside.is_file() else OPENAI_CLIP


def read_definition(
    asked: str, checkpoint: Mapping[str, Any], source: object, backbone: str = OPENAI_CLIP
) -> tuple[str, object]:
    """The one that is asked for; else our checkpoint's own, the one beside the weights or the backbone, or OpenAI's."""
    if is_ours(checkpoint) and asked in ("", checkpoint["config"]["tokenizer"]):
        return checkpoint["tokenizer"], source
    has_config = "config.json" in checkpoint or OPEN_CLIP_CONFIG in checkpoint
    weights = Path(str(source if has_config else backbone)).expanduser()
    with as_user_error("tokenizer", UserError):
        path = find_pretrained(asked or _default_source(weights), "tokenizer.json")
        return read_text(path), f"tokenizer: {path}"


def load_tokenizer(asked: str, checkpoint: Mapping[str, Any], source: object) -> ClipTokenizer:
    return ClipTokenizer(*read_definition(asked, checkpoint, source))


def tokenizer_for(library: str, definition: str, source: object) -> Tokenizer:
    """For towers that this `library` builds, or with none for the script's own."""
    if library and '"<|startoftext|>"' not in definition:
        return SiglipTokenizer(definition, source, drops_punctuation=library == "open_clip")
    return ClipTokenizer(definition, source)
