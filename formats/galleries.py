"""A folder of photos and videos to search: its files, their stored embeddings, and a sheet of results."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from formats.errors import UserError, as_user_error, notes, require
from formats.files import atomic_write, is_loop, is_visible, note_left_out, write_json
from formats.images import IMAGE_SUFFIXES, read_image
from formats.outputs import set_aside
from formats.text import read_json
from formats.videos import VIDEO_SUFFIXES, is_film, read_frames, spaced_frames

MEDIA_SUFFIXES = tuple(IMAGE_SUFFIXES | VIDEO_SUFFIXES)
TILE = 160
COLUMNS = 10


def list_gallery(folder: Path, without: Path) -> dict[str, str]:
    """Each photo and video below it, by its relative path, with its size and time. Texts are far quicker than Paths."""
    stamps = {}
    others = []

    def walk(parent: str) -> None:
        with as_user_error(folder / parent, OSError), os.scandir(folder / parent) as listing:
            entries = [entry for entry in listing if is_visible(entry.name)]
        for entry in entries:
            if entry.is_dir():
                if not is_loop(Path(entry)) and not os.path.samefile(entry, without):
                    walk(f"{parent}{entry.name}/")
            elif entry.name.lower().endswith(MEDIA_SUFFIXES) and entry.is_file():
                status = entry.stat()
                stamps[parent + entry.name] = f"{status.st_size} {status.st_mtime_ns}"
            else:
                others.append(parent + entry.name)

    require(folder.is_dir(), f"--gallery: {folder} is not a folder")
    require(not folder.samefile(without), "--output: the gallery would then hold the results; choose another folder")
    walk("")
    note_left_out(folder, others, "neither photos nor videos")
    require(stamps, f"--gallery: {folder} holds no photos or videos")
    return stamps


class Store:
    """embeddings.npy has a row for each line of files.txt. index.json says which model made them, from which files."""

    def __init__(self, folder: Path, model: str, gallery: Mapping[str, str]) -> None:
        """Keeps the rows of this model for the `gallery`'s unchanged files. Others' files get another name."""
        self.paths = [folder / name for name in ("index.json", "files.txt", "embeddings.npy")]
        self.model = model
        self.gallery = gallery
        self.files: list[str] = []
        self.rows = np.zeros((0, 0), np.float32)
        self.is_saved = False
        is_ours = False
        with contextlib.suppress(UserError, OSError, ValueError, KeyError, TypeError, EOFError):
            index = read_json(self.paths[0])
            rows = np.load(self.paths[2], mmap_mode="r")
            stamps = index["files"]
            if index["model"] == model and len(stamps) == len(rows) and not gallery.keys().isdisjoint(stamps):
                is_current = [gallery.get(name) == stamp for name, stamp in stamps.items()]
                self.is_saved = all(is_current)
                self.files = [name for name, keep in zip(stamps, is_current, strict=True) if keep]
                self.rows = rows if self.is_saved else rows[is_current]
                is_ours = True
        if not is_ours and any(path.exists() for path in self.paths):
            notes.warning(f"{folder} holds the embeddings of another model or gallery")
            for path in filter(Path.exists, self.paths):
                set_aside(path)

    def missing(self) -> list[str]:
        return sorted(self.gallery.keys() - set(self.files))

    def add(self, rows: Mapping[str, np.ndarray]) -> None:
        """And save. The index goes first and comes back last, so that it never describes other files."""
        if rows:
            new = np.stack(list(rows.values()))
            self.rows = np.concatenate([self.rows, new]) if self.files else new
            self.files += rows
        elif self.is_saved or not self.files:
            return
        index, files, embeddings = self.paths
        index.unlink(missing_ok=True)
        with atomic_write(embeddings) as file:
            np.save(file, self.rows)
        with atomic_write(files) as file:
            file.writelines(os.fsencode(name.replace("\n", "\\n")) + b"\n" for name in self.files)
        write_json(index, {"model": self.model, "files": {name: self.gallery[name] for name in self.files}})
        self.is_saved = True


def _thumbnail(path: Path) -> Image.Image:
    with contextlib.suppress(UserError):  # it may have gone since
        if is_film(path):
            (frame,) = read_frames(path, lambda count: spaced_frames(count, 1, 0.5), TILE)
            return Image.fromarray(frame.permute(1, 2, 0).numpy())
        return read_image(path, at_least=TILE)
    return Image.new("RGB", (TILE, TILE))


def draw_sheet(results: Sequence[Mapping]) -> Image.Image:
    """Under each query of results.json, its first 50 files."""
    blocks = []
    for result in results:
        shown = result["results"][:50]
        block = Image.new("RGB", (COLUMNS * TILE, 26 + (TILE + 18) * -(-len(shown) // COLUMNS)))
        draw = ImageDraw.Draw(block)
        draw.text((4, 4), " ".join(result["query"].split()), "white", font_size=16)
        for number, found in enumerate(shown):
            left = TILE * (number % COLUMNS)
            top = 26 + (TILE + 18) * (number // COLUMNS)
            block.paste(ImageOps.pad(_thumbnail(Path(found["file"])), (TILE - 4, TILE)), (left + 2, top))
            name = ascii(os.path.basename(found["file"]))[1:-1]
            draw.text((left + 2, top + TILE + 1), f"{found['score']:.3f}  {name[:18]}", "white", font_size=11)
        blocks.append(np.asarray(block))
    return Image.fromarray(np.vstack(blocks))
