"""Text files as people save them: lines, JSON, tables, class names and prompt templates."""

import csv
import io
import itertools
import json
import os
import re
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
            line = error.object.count(b"\n", 0, error.start) + 1
            raise UserError(f"{path}:{line}: not UTF-8 text; save it as that") from None


def require_short(text: str, source: object) -> None:
    if len(text) > MAX_TEXT_LENGTH:
        raise UserError(f"{source}: a text of {len(text):,} characters is past the limit of {MAX_TEXT_LENGTH:,}")


def read_json(path: Path) -> Any:
    with as_user_error(f"{path}: not valid JSON", ValueError, RecursionError):
        return json.loads(read_text(path))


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


LabelRow = tuple[object, Any, Any]  # source, id and name, not yet checked


def _labels_in_json(path: Path) -> list[LabelRow]:
    loaded = read_json(path)
    require(isinstance(loaded, dict | list), f"{path}: expected names by id, ids by name, or a list of names")
    items = list(loaded.items() if isinstance(loaded, dict) else enumerate(loaded))
    if all(str(key).isdecimal() for key, _ in items):
        return [(path, number, name) for number, name in items]
    return [(path, number, name) for name, number in items]


def _labels_in_lines(path: Path) -> list[LabelRow]:
    lines = [(source, line) for source, line in read_lines(path) if not line.startswith("# ")]
    numbered = [(source, re.fullmatch(r'(\d+)[\s,;]+"?(.+?)"?', line)) for source, line in lines]
    ids = [int(match[1]) for _, match in numbered if match]
    if len(ids) > len(lines) / 2 and min(ids) <= 1:  # "100 metres" is a name
        return [(source, match[1], match[2]) if match else (source, None, None) for source, match in numbered]
    require(path.suffix.lower() != ".csv", f"{path}: expected a header with the columns id and name")
    has_title = lines and re.fullmatch(r"((class|label|name)(e?s)?[ _]?)+|#.*|.*:", lines[0][1], re.IGNORECASE)
    require(not has_title, f"{path}: the first line looks like a title, which would shift every id; remove it")
    return [(source, number, line) for number, (source, line) in enumerate(lines)]


def read_labels(path: Path) -> dict[int, str]:
    """Names by id, from a table of `id,name`, lines of `ID NAME` or of names alone, or JSON either way round."""
    if path.suffix.lower() == ".json":
        rows = _labels_in_json(path)
    elif (table := read_table(path, "id", "name")) is not None:
        rows = [(source, row["id"].removesuffix(".0"), row["name"]) for source, row in table]
    else:
        rows = _labels_in_lines(path)
    names: dict[int, str] = {}
    for source, number, name in rows:
        require(str(number).isdecimal() and isinstance(name, str) and name, f"{source}: expected an id and a name")
        require(int(number) not in names, f"{source}: id {number} is given twice")
        names[int(number)] = name
    require(names, f"{path}: holds no class names")
    return dict(sorted(names.items()))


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
