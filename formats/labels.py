"""Class names: their files, and how they are tied to ids and to folders."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from formats.errors import UserError, preview, require
from formats.text import read_json, read_lines, read_table

LabelRow = tuple[object, Any, Any]  # source, id and name, not yet checked
MOST_TITLES = 2  # lines


class Labels(dict[int, str]):
    """Names by id, in the order of the ids."""

    def __init__(self, path: Path, rows: Iterable[LabelRow], by_position: bool = False) -> None:
        self.path = path
        self.by_position = by_position  # the file has no ids
        names: dict[int, str] = {}
        for source, number, name in rows:
            is_whole = str(number).isdecimal() and isinstance(name, str) and name
            require(is_whole, f"{source}: expected an id and a name")
            require(int(number) not in names, f"{source}: id {number} is given twice")
            names[int(number)] = name
        require(names, f"{path}: holds no class names")
        super().__init__(sorted(names.items()))

    def require_no_title(self, in_use: Iterable[int]) -> None:
        """A title among names without ids shifts them all. It shows as a name too many for the labels `in_use`."""
        if not self.by_position:
            return
        last = len(self) - 1
        used = set()
        for label in in_use:
            used.add(label)
            if last in used:
                return
        used &= self.keys()
        if len(used) > 1 and last - max(used) <= MOST_TITLES and len(used) > max(used) - min(used):
            raise UserError(
                f"{self.path}: has {len(self)} names, but the labels end at {max(used)}. If {self[0]!r} is a title,"
                f" remove it; if {self[last]!r} just has no samples, begin each line with its id"
            )


def name_key(name: str) -> str:
    return re.sub(r"[\s_]", "", name).casefold()


def _labels_in_json(path: Path) -> Labels:
    loaded = read_json(path)
    require(isinstance(loaded, dict | list), f"{path}: expected names by id, ids by name, or a list of names")
    items = list(loaded.items() if isinstance(loaded, dict) else enumerate(loaded))
    if all(str(key).isdecimal() for key, _ in items):
        return Labels(path, [(path, number, name) for number, name in items])
    return Labels(path, [(path, number, name) for name, number in items])


def _labels_in_lines(path: Path) -> Labels:
    lines = [(source, line) for source, line in read_lines(path) if not line.startswith("# ")]
    lines = [(source, re.sub(r":\d+,\d+,\d+:.*", "", line)) for source, line in lines]  # CVAT adds a colour
    lines = [(source, line) for source, line in lines if line != "__ignore__"]  # labelme's name for the value 255
    numbered = [(source, re.fullmatch(r'(\d+)[\s,;]+"?(.+?)"?', line)) for source, line in lines]
    ids = [int(match[1]) for _, match in numbered if match]
    if len(ids) > len(lines) / 2 and min(ids) <= 1:  # "100 metres" is a name
        return Labels(path, [(source, m[1], m[2]) if m else (source, None, None) for source, m in numbered])
    require(path.suffix.lower() != ".csv", f"{path}: expected a header with the columns id and name")
    has_title = lines and re.fullmatch(r"((class|label|name)(e?s)?[ _]?)+|#.*|.*:", lines[0][1], re.IGNORECASE)
    require(not has_title, f"{path}: the first line looks like a title, which would shift every id; remove it")
    return Labels(path, [(source, number, line) for number, (source, line) in enumerate(lines)], by_position=True)


def read_labels(path: Path) -> Labels:
    """From a table of `id,name`, lines of `ID NAME` or of names alone, or JSON either way round."""
    if path.suffix.lower() == ".json":
        return _labels_in_json(path)
    if (table := read_table(path, "id", "name")) is not None:
        return Labels(path, [(source, row["id"].removesuffix(".0"), row["name"]) for source, row in table])
    return _labels_in_lines(path)


def read_class_arguments(arguments: Sequence[str]) -> list[str]:
    """The names after --classes, or those in the one file that follows it."""
    files = [text for text in arguments if re.search(r"\.(txt|csv|tsv|json|names)$", text, re.IGNORECASE)]
    if not files and not (len(arguments) == 1 and os.path.isfile(arguments[0])):
        return list(arguments)
    require(len(arguments) == 1, f"--classes: expected names or one file of names, but got {' '.join(arguments):.80}")
    return list(read_labels(Path(arguments[0]).expanduser()).values())


def _names_by_folder(path: Path, folders: Sequence[str]) -> Mapping[str, str]:
    """From a file whose ids are the folders' names: a table, JSON, or lines of `FOLDER NAME`."""
    if path.suffix.lower() == ".json":
        loaded = read_json(path)
        pairs = list(loaded.items()) if isinstance(loaded, dict) else []
    elif (table := read_table(path, "id|folder", "name")) is not None:
        pairs = [(row["id"], row["name"]) for _, row in table]
    else:
        matches = (re.fullmatch(r'([^\s,;]+)[\s,;]+"?(.+?)"?', line) for _, line in read_lines(path))
        pairs = [(match[1], match[2]) for match in matches if match]
    names = {name_key(key): name for key, name in pairs if name and isinstance(name, str)}
    return {folder: names[name_key(folder)] for folder in folders if name_key(folder) in names}


def name_folders(path: Path, folders: Sequence[str]) -> list[str]:
    """Each class folder's name in this file: by id, by its own name, or by position if all orders agree."""
    keyed = _names_by_folder(path, folders)
    if len(set(keyed.values())) > len(folders) / 2:
        unnamed = [folder for folder in folders if folder not in keyed]
        require(not unnamed, f"class_names: {path} names most folders, but not {preview(unnamed)}")
        return [keyed[folder] for folder in folders]
    labels = read_labels(path)
    names = list(labels.values())
    by_key = {name_key(name): name for name in names}
    matched = {folder: by_key[name_key(folder)] for folder in folders if name_key(folder) in by_key}
    numbers = [int(folder) for folder in folders if folder.isdecimal()]
    if len(numbers) == len(folders) and set(numbers) <= labels.keys():
        labels.require_no_title(numbers)
        return [labels[number] for number in numbers]
    if len(matched) == len(folders):
        return [matched[folder] for folder in folders]
    require(len(names) == len(folders), f"class_names: {path} has {len(names)} names for {len(folders)} folders")
    spare = [name for name in names if name not in matched.values()]
    if len(spare) == 1:
        return [matched.get(folder, spare[0]) for folder in folders]
    in_order = dict(zip(sorted(folders), names, strict=True))
    as_shown = sorted(folders, key=lambda folder: re.sub(r"\d+", lambda digits: digits[0].zfill(20), folder.casefold()))
    for folder, name in (dict(zip(as_shown, names, strict=True)) | matched).items():
        readings = f"the folder {folder} could be {in_order[folder]!r} or {name!r}"
        require(in_order[folder] == name, f"class_names: by {path}, {readings}; write lines of `FOLDER NAME`")
    return [in_order[folder] for folder in folders]
