"""How readers report: a user's mistake as an exception, anything else worth knowing as a note."""

import contextlib
import importlib
import itertools
import logging
from collections.abc import Iterable, Iterator
from typing import Any

# A run prints these once, from rank 0. Elsewhere Python shows warnings on stderr.
notes = logging.getLogger("formats")


class UserError(Exception):
    """A mistake in a command, config or file. It is shown as one line, without a traceback."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


@contextlib.contextmanager
def as_user_error(source: object, *kinds: type[Exception]) -> Iterator[None]:
    """Raise these exceptions again as a UserError about `source`: a file, a line or a key."""
    try:
        yield
    except kinds as error:
        raise UserError(f"{source}: {getattr(error, 'strerror', None) or error}") from None


def preview(names: Iterable[object]) -> str:
    """The first few, for a note."""
    texts = list(map(str, itertools.islice(names, 9)))
    return ", ".join(texts[:8] + ["..."] if len(texts) > 8 else texts)


def import_optional(module: str, purpose: str, package: str = "") -> Any:
    package = package or module.partition(".")[0]
    with as_user_error(f"{purpose} needs `pip install {package}`", ImportError):
        return importlib.import_module(module)
