"""Text files as people save them: lines, JSON, tables and prompt templates."""

import csv
import io
import itertools
import json
import os
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from formats.errors import UserError, as_user_error, require
from formats.files import find_config_file

MAX_TEXT_LENGTH = 10_000  # characters of a caption, a question or a class's text


def read_text(path: Path) -> str:
    with as_user_error(path, OSError):
        try:
            return path.read_text(encoding="utf-8-sig")
        except UnicodeDecodeError as error:
            is_binary = b"\0" in error.object and not error.object.startswith((BOM_UTF16_LE, BOM_UTF16_BE))
            require(not is_binary, f"{path}: a binary file, where text is expected; export a spreadsheet as CSV")
            line = error.object.count(b"\n", 0, error.start) + 1
            raise UserError(f"{path}:{line}: not UTF-8 text; save it as that") from None


def require_short(text: str, source: object) -> None:
    if len(text) > MAX_TEXT_LENGTH:
        raise UserError(f"{source}: a text of {len(text):,} characters is past the limit of {MAX_TEXT_LENGTH:,}")


def read_json(path: Path, **options: Any) -> Any:
    with as_user_error(f"{path}: not valid JSON", ValueError, RecursionError):
        return json.loads(read_text(path), **options)


def read_lines(path: Path) -> Iterator[tuple[str, str]]:
    """(file:line, text) of each line that is not blank."""
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if line.strip():
            yield f"{path}:{number}", line.strip()


def _find_header(lines: Sequence[str], columns: Sequence[str]) -> tuple[int, str, list[str]] | None:
    """The index, delimiter and names of the first of the top ten lines that has these columns."""
    for index, line in enumerate(lines[:10]):
        for delimiter in ",;\t|":
            cells = next(csv.reader([line], delimiter=delimiter))
            header = ["_".join(cell.lower().split()) for cell in cells]
            renames = {}
            for column in columns:
                aliases = column.split("|")
                if present := [alias for alias in aliases if alias in header]:
                    renames[present[0]] = aliases[0]
            if len(renames) == len(columns):
                return index, delimiter, [renames.get(name, name) for name in header]
    return None


def read_table(path: Path, *columns: str) -> list[tuple[str, dict[str, str]]] | None:
    """(file:line, row) below the header that has these columns, in snake case; None if the file has no such header.

    A column `a|b` may have either name, and the rows call it `a`.
    """
    lines = io.StringIO(read_text(path)).readlines()  # splitlines would also end a row at U+2028 in a caption
    with as_user_error(path, csv.Error):
        found = _find_header(lines, columns)
    if not found:
        return None
    start, delimiter, header = found
    reader = csv.reader(itertools.islice(lines, start, None), delimiter=delimiter, skipinitialspace=True)
    rows = []
    try:
        for cells in itertools.islice(reader, 1, None):
            source = f"{path}:{start + reader.line_num}"
            cells = [cell.strip() for cell in cells]
            require(not any(cells[len(header) :]), f"{source}: more cells than columns; quote text with {delimiter!r}")
            if any(cells):
                rows.append((source, dict(itertools.zip_longest(header, cells[: len(header)], fillvalue=""))))
    except csv.Error as error:
        raise UserError(f"{path}:{start + reader.line_num}: {error}; is a quote left open?") from None
    return rows


def read_templates(key: str, value: str) -> list[str]:
    """A config's text with {} for a name, or those in the file that it names."""
    if "{}" in value:
        return [value]
    path = find_config_file(value)
    require(os.path.isfile(path), f"{key}: {value!r} has no {{}} for the name, and is no file")
    lines = [(source, line) for source, line in read_lines(path) if not line.startswith("#")]
    require(lines, f"{path}: holds no templates")
    for source, line in lines:
        require("{}" in line, f"{source}: has no {{}} for the class's name")
    return [line for _, line in lines]
