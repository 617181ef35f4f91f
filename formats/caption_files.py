"""The formats in which images come with captions. Each reader gives rows of one table."""

import ast
import contextlib
import hashlib
import json
import os
import re
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from formats.errors import UserError, as_user_error, import_optional, notes, require
from formats.files import in_either_case, is_visible, list_files, note_left_out
from formats.images import IMAGE_SUFFIXES
from formats.splits import split_named, splits_among
from formats.text import read_json, read_lines, read_table

IMAGE_COLUMN = "image|image_name|filepath|file_name|filename|path"
CAPTION_COLUMN = "caption|text|comment|captions|sentences|raw|title"
COLUMNS = IMAGE_COLUMN, CAPTION_COLUMN
PERSON_COLUMNS = ("identity", "person", "person_id", "pid")


class Row(NamedTuple):
    image: str
    texts: Any  # a list of captions, unless the file is wrong
    split: str | None = None
    person: int | str | None = None


def _subfolders(folder: Path) -> list[Path]:
    with os.scandir(folder) as entries:
        return sorted(Path(entry) for entry in entries if entry.is_dir() and is_visible(entry.name))


def _in_their_folder(path: Path, rows: Sequence[Row], first: Sequence[Path] = ()) -> list[Row]:
    """Finds the images of the list at `path`: in the `first` folders, beside it, in images/, or in another near it."""
    require(rows, f"{path}: holds no captions")
    some = [row.image for row in rows[:100]]

    def holding(folders: Iterable[Path]) -> list[Path]:
        return [folder for folder in folders if any(os.path.isfile(in_either_case(folder / name)) for name in some)]

    usual = [*first, path.parent, path.parent / "images", path.parent.parent / "images"]
    present = holding(usual)[:1]
    if not present:
        near = _subfolders(path.parent)
        near += [folder for folder in _subfolders(path.absolute().parent.parent) if "flick" in folder.name.lower()]
        near = list({folder.resolve(): folder for folder in near}.values())
        present = holding(near) or holding(inner for folder in near for inner in _subfolders(folder))
    require(present, f"{path}: its images, such as {some[0]}, are not in {usual[0]} or a folder near it")
    require(len(present) == 1, f"{path}: its images could be those in {' or '.join(map(str, present[:2]))}")
    return [row._replace(image=os.path.join(present[0], row.image)) for row in rows]


def _from_cells(source: str, cells: Mapping[str, Any]) -> Row:
    """Of a table, a line of JSON or a parquet file. A text may spell a list, as JSON or as Python does."""
    image, texts = (next((cells[name] for name in names.split("|") if name in cells), None) for names in COLUMNS)
    if isinstance(texts, str) and re.fullmatch(r"\[\s*['\"].*['\"]\s*\]", texts, re.DOTALL):
        for parse in (json.loads, ast.literal_eval):
            with contextlib.suppress(ValueError, SyntaxError):
                texts = parse(texts)
                break
    require(isinstance(image, str) and image and texts, f"{source}: expected an image and a caption")
    split = cells.get("split") or None
    if split:
        split = "train" if split == "restval" else split_named(str(split))  # Karpathy's rest of COCO's val
        require(split, f"{source}: split: expected train, val or test, got {cells['split']!r}")
    person = next((cells[name] for name in PERSON_COLUMNS if cells.get(name) not in (None, "")), None)
    return Row(str(image).replace("\\", "/"), [texts] if isinstance(texts, str) else texts, split, person)


def read_caption_table(path: Path) -> list[Row]:
    lines = read_lines(path)
    if re.fullmatch(r"image_name\| *comment_number\| *comment", next(lines, ("", ""))[1]):
        return _read_kaggles_flickr30k(path, lines)
    table = read_table(path, *COLUMNS)
    require(table is not None, f"{path}: expected a header with the columns image and caption")
    rows = []
    for source, cells in table or []:
        holds_next_row = re.search(r"\n.*\.(jpe?g|png|webp)\b", cells["caption"], re.IGNORECASE)
        require(not holds_next_row, f"{source}: a quote that is not closed has joined rows up to here")
        rows.append(_from_cells(source, cells))
    return _in_their_folder(path, rows)


def _read_kaggles_flickr30k(path: Path, lines: Iterable[tuple[str, str]]) -> list[Row]:
    """Its quotes are text, and one of its rows lacks a bar."""
    rows = []
    for source, line in lines:
        if match := re.fullmatch(r"([^|]+)\| *\d+\| *(.+)", line):
            rows.append(Row(match[1], [match[2]]))
        else:
            notes.warning(f"{source}: is left out, as it is not `IMAGE| NUMBER| CAPTION`")
    return _in_their_folder(path, rows)


def read_flickr_tokens(path: Path) -> list[Row]:
    """Lines of `IMAGE#NUMBER CAPTION`. Flickr8k lists each split's images in a file beside it."""
    splits: dict[str, str | None] = {}
    for listing in path.parent.glob("*Images.txt"):
        split = split_named(listing.stem.removesuffix("Images").rpartition(".")[2])
        splits |= {name: split for _, name in read_lines(listing)}
    rows = []
    for source, line in read_lines(path):
        match = re.fullmatch(r"(.+?)#\d+\s+(.+)", line)
        if not match:
            raise UserError(f"{source}: expected IMAGE#NUMBER and a caption")
        rows.append(Row(match[1], [match[2]], splits.get(match[1])))
    return _in_their_folder(path, rows)


def read_json_lines(path: Path) -> list[Row]:
    rows = []
    for source, line in read_lines(path):
        with as_user_error(f"{source}: expected a JSON object", ValueError, TypeError, AttributeError):
            rows.append(_from_cells(source, json.loads(line)))
    return _in_their_folder(path, rows)


def _read_coco(path: Path, loaded: Mapping[str, Any]) -> list[Row]:
    names = {image["id"]: image["file_name"] for image in loaded["images"]}
    rows = [Row(names[annotation["image_id"]], [annotation["caption"]]) for annotation in loaded["annotations"]]
    note_left_out(path, sorted(set(names.values()) - {row.image for row in rows}), "having no caption")
    part = path.stem.removeprefix("captions_")
    root = path.parent.parent
    return _in_their_folder(path, rows, [root / part, root / "images" / part, path.parent / part])


def _read_karpathys(path: Path, images: Iterable[Mapping[str, Any]]) -> list[Row]:
    rows = []
    for image in images:
        name = os.path.join(image.get("filepath", ""), image["filename"])
        texts = [sentence["raw"] for sentence in image["sentences"]]
        rows.append(_from_cells(f"{path}: {name}", {"image": name, "caption": texts, "split": image["split"]}))
    return _in_their_folder(path, rows, [path.parent, path.parent.parent])


def read_caption_json(path: Path) -> list[Row]:
    """COCO's captions, Karpathy's splits, or the list of a ReID dataset."""
    loaded = read_json(path)
    with as_user_error(f"{path}: neither COCO's captions, Karpathy's nor a ReID list", KeyError, TypeError, ValueError):
        if isinstance(loaded, dict):
            return _read_coco(path, loaded) if "annotations" in loaded else _read_karpathys(path, loaded["images"])
        rows = []
        for entry in loaded:
            image = path.parent / "imgs" / (entry["file_path"] if "file_path" in entry else entry["img_path"])
            rows.append(Row(str(image), entry["captions"], entry["split"], int(entry["id"])))
        return rows


def _unpack_images(path: Path, table: Any, column: str, cache: Path) -> Path:
    """A folder with a file for each row. Parquet gives rows only by the hundred, and training takes them one by one."""
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - 2**16, 0))  # its end describes all of it
        folder = cache / f"{path.stem}-{hashlib.sha256(file.read()).hexdigest()[:16]}"
    if not folder.is_dir():
        notes.warning(f"{path}: unpacking its images into {folder}, once")
        with as_user_error(f"index_folder: {cache}", OSError):
            cache.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=cache) as partial:
                (unpacked := Path(partial, "images")).mkdir()
                cells = (cell for batch in table.iter_batches(64, columns=[column]) for cell in batch[0].to_pylist())
                for number, cell in enumerate(cells):
                    if content := cell.get("bytes") if isinstance(cell, dict) else cell:
                        (unpacked / str(number)).write_bytes(content)
                with contextlib.suppress(OSError):  # another process was first
                    unpacked.rename(folder)
    return folder


def read_parquet(path: Path, cache: Path) -> list[Row]:
    """As Hugging Face's datasets write it: a column holds the images' bytes."""
    parquet = import_optional("pyarrow.parquet", str(path))
    with as_user_error(path, ValueError, OSError), parquet.ParquetFile(path) as table:
        pictures = [field.name for field in table.schema_arrow if "binary" in str(field.type)]
        require(len(pictures) == 1, f"{path}: expected one column with the images' bytes, found {len(pictures)}")
        folder = _unpack_images(path, table, pictures[0], cache)
        wanted = {*CAPTION_COLUMN.split("|"), *PERSON_COLUMNS, "split"}
        records = table.read([name for name in table.schema_arrow.names if name.lower() in wanted]).to_pylist()
        require(len(records) == table.metadata.num_rows and all(records), f"{path}: expected a column caption or text")
    rows = []
    for number, record in enumerate(records):
        cells = {name.lower(): cell for name, cell in record.items()} | {"image": str(folder / str(number))}
        rows.append(_from_cells(f"{path}: row {number}", cells))
    return rows


def _read_text_files(folder: Path, files: Sequence[Path]) -> Iterator[tuple[Path, list[Row]]]:
    """A .txt of the same name beside each image, with a caption on each line."""
    by_stem: dict[Path, dict[str, Path]] = defaultdict(dict)
    for path in files:
        by_stem[path.with_suffix("")][path.suffix.lower()] = path
    uncaptioned = []
    for kinds in by_stem.values():
        images = [path for suffix, path in kinds.items() if suffix in IMAGE_SUFFIXES]
        texts = [line for _, line in read_lines(kinds[".txt"])] if images and ".txt" in kinds else []
        if texts:
            yield kinds[".txt"], [Row(str(image), texts) for image in images]
        else:
            uncaptioned += images
    note_left_out(folder, uncaptioned, "images without a caption")


def folder_lists(files: Sequence[Path]) -> list[Path] | None:
    """Of a folder's files: Hugging Face's lists; an empty list if images have a .txt beside them; else None."""
    if metadata := [path for path in files if path.name.lower() in ("metadata.jsonl", "metadata.csv")]:
        return metadata
    captioned = {path.with_suffix("") for path in files if path.suffix.lower() == ".txt"}
    if any(path.suffix.lower() in IMAGE_SUFFIXES and path.with_suffix("") in captioned for path in files):
        return []  # img2dataset's parquet files beside them hold no images
    return [path for path in files if path.suffix.lower() == ".parquet"] or None


def _read_folder(folder: Path, cache: Path) -> list[Row]:
    """The names of the folders and lists in it tell the splits."""
    files = list_files(folder)
    lists = folder_lists(files)
    rows = []
    for path, found in ((path, read_rows(path, cache)) for path in lists) if lists else _read_text_files(folder, files):
        relative = path.relative_to(folder)
        splits = splits_among(str(relative if lists else relative.parent))
        require(len(splits) < 2, f"{path}: could be for {' or '.join(sorted(splits))}; rename it")
        rows += [row._replace(split=row.split or next(iter(splits), None)) for row in found]
    return rows


def read_rows(path: Path, cache: Path) -> list[Row]:
    """From a list of any kind, or a folder. Parquet's images are unpacked into the `cache`."""
    name = path.name.lower()
    if path.is_dir():
        return _read_folder(path, cache)
    if name.endswith(".parquet"):
        return read_parquet(path, cache)
    if name.endswith((".token", ".token.txt")):
        return read_flickr_tokens(path)
    return {".json": read_caption_json, ".jsonl": read_json_lines}.get(path.suffix.lower(), read_caption_table)(path)
