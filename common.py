"""Plumbing that the training scripts share. Nothing here knows a task, and importing it changes nothing.

A training loop meets four classes: Run (config, device, folder), Progress (batches, log, checkpoints), Updater (mixed
precision, accumulation, DDP) and EMA. To follow a script, read Run's and Progress's docstrings at the end of this file,
and Updater. The other sections each stand alone. docs/cluster.md describes the behaviour.
"""

import argparse
import contextlib
import copy
import csv
import ctypes
import dataclasses
import difflib
import fcntl
import functools
import gc
import glob
import html
import importlib
import inspect
import io
import itertools
import json
import math
import multiprocessing
import os
import platform
import random
import re
import reprlib
import resource
import shutil
import signal
import statistics
import struct
import subprocess
import sys
import threading
import time
import traceback
import types
import typing
import warnings
import zipfile
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence, Sized
from datetime import timedelta
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self, TypeVar

import numpy as np
import torch
import torch.distributed as dist
import yaml
from PIL import Image, ImageOps
from torch import Tensor, nn
from torch.multiprocessing.reductions import reduce_tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, default_collate
from tqdm import tqdm

T = TypeVar("T")
ModuleT = TypeVar("ModuleT", bound=nn.Module)
FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])

# A wheel installs configs/ under a name that no other package has; see pyproject.toml.
CONFIGS = Path(__file__).with_name("single_file_vision_configs")
CONFIGS = CONFIGS if CONFIGS.is_dir() else CONFIGS.with_name("configs")
CHECKPOINT_FORMAT = 1
OPENAI_CLIP = "openai/clip-vit-base-patch16"
SECONDS_BETWEEN_SAVES = 600
MAX_SKIPPED_IN_A_ROW = 30  # fp16 needs up to 16 to find its loss scale
IMAGE_SUFFIXES = {".jpg", ".jpeg", ".png", ".bmp", ".ppm", ".pgm", ".tif", ".tiff", ".webp"}
IMAGE_FORMATS = ("JPEG", "PNG", "BMP", "PPM", "TIFF", "WEBP", "GIF")  # whatever the suffix; EPS would start Ghostscript
MAX_PIXELS = 80_000_000  # of an image or a frame; below where Pillow begins to warn
MAX_TEXT_LENGTH = 10_000  # characters of a caption, a question or a class's text
MAX_YAML_BYTES, MAX_YAML_VALUES, MAX_YAML_DEPTH, MAX_YAML_FILES = 500_000, 50_000, 8, 32  # aliases count in full
RATES = ("lr", "min_lr")  # logged as they stand, where other values are averaged
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
# In the words of Python, CUDA and its libraries, the CPU's allocator, shared memory, and a loader that was killed.
OUT_OF_MEMORY = (
    r"MemoryError|out of memory|ALLOC_FAILED|can't allocate memory|bad_alloc|/torch_.*No space|by signal: (Killed|Bus)"
)


# ---------------------------------------------------------------------------------------------------------------------
# Users' mistakes and files


class UserError(Exception):
    """A mistake in a command, config or file. It is shown as one line, without a traceback."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


def report(error: BaseException, where: str = "") -> int:
    """Say why the process ends. Returns its exit status."""
    if isinstance(error, SystemExit) and isinstance(error.code, int):
        return error.code
    if isinstance(error, KeyboardInterrupt):
        return 128 + signal.SIGINT
    is_users = isinstance(error, UserError)
    text = f"error: {' '.join(str(error).splitlines())}" if is_users else "".join(traceback.format_exception(error))
    print(text.rstrip() + where, file=sys.stderr, flush=True)
    return 2 if is_users else 1


@contextlib.contextmanager
def exit_on_user_error() -> Iterator[None]:
    try:
        yield
    except (UserError, KeyboardInterrupt) as error:
        sys.exit(report(error))


@contextlib.contextmanager
def blame(source: object, *kinds: type[Exception]) -> Iterator[None]:
    """Report these exceptions as a UserError about `source`: a file, a line or a key."""
    try:
        yield
    except kinds as error:
        raise UserError(f"{source}: {getattr(error, 'strerror', None) or error}") from None


def import_optional(package: str, purpose: str) -> Any:
    with blame(f"{purpose} needs `pip install {package.partition('.')[0]}`", ImportError):
        return importlib.import_module(package)


def read_text(path: Path) -> str:
    with blame(path, OSError):
        try:
            return path.read_text(encoding="utf-8-sig")
        except UnicodeDecodeError as error:
            line = error.object.count(b"\n", 0, error.start) + 1
            raise UserError(f"{path}:{line}: not UTF-8 text; save it as that") from None


def require_short(text: str, source: object) -> None:
    if len(text) > MAX_TEXT_LENGTH:
        raise UserError(f"{source}: a text of {len(text):,} characters is past the limit of {MAX_TEXT_LENGTH:,}")


def in_either_case(path: Path) -> Path:
    """The path; or, where only that exists, the same with its suffix in the other letter case."""
    if os.path.exists(path):
        return path
    other = path.parent / (path.stem + path.suffix.swapcase())
    return other if os.path.exists(other) else path


def or_shipped(path: Path, name: str, suffix: str = "") -> Path:
    """`path`; or, if there is no such file, the one in configs/ that has this name, with or without the suffix."""
    options = path, CONFIGS / name, CONFIGS / (name + suffix), CONFIGS / name.removeprefix("configs/")
    return next(filter(os.path.isfile, options), path)


def read_json(path: Path) -> Any:
    with blame(f"{path}: not valid JSON", ValueError, RecursionError):
        return json.loads(read_text(path))


def read_lines(path: Path) -> Iterator[tuple[str, str]]:
    """(file:line, text) of each line that is not blank."""
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if line.strip():
            yield f"{path}:{number}", line.strip()


def read_table(path: Path, *columns: str) -> list[tuple[str, dict[str, str]]] | None:
    """(file:line, row) below the header that has these columns, in snake case; None if the file has no such header.

    A column `a|b` may have either name, and the rows call it `a`.
    """
    lines = io.StringIO(read_text(path)).readlines()  # splitlines would also end a row at U+2028 in a caption
    with blame(path, csv.Error):
        for start, delimiter in itertools.product(range(min(len(lines), 10)), ",;\t|"):
            reader = csv.reader(itertools.islice(lines, start, None), delimiter=delimiter, skipinitialspace=True)
            header = ["_".join(cell.lower().split()) for cell in next(csv.reader([lines[start]], delimiter=delimiter))]
            found = [next((name for name in column.split("|") if name in header), None) for column in columns]
            if all(found):
                break
        else:
            return None
        header = [columns[found.index(name)].partition("|")[0] if name in found else name for name in header]
    rows = []
    try:
        for cells in itertools.islice(reader, 1, None):
            source, cells = f"{path}:{start + reader.line_num}", [cell.strip() for cell in cells]
            require(not any(cells[len(header) :]), f"{source}: more cells than columns; quote text with {delimiter!r}")
            if any(cells):
                rows.append((source, dict(itertools.zip_longest(header, cells[: len(header)], fillvalue=""))))
    except csv.Error as error:
        raise UserError(f"{path}:{start + reader.line_num}: {error}; is a quote left open?") from None
    return rows


def read_labels(path: Path) -> dict[int, str]:
    """Names by id, from a table of `id,name`, lines of `ID NAME` or of names alone, or JSON either way round."""
    pairs: list[tuple[object, Any, Any]]
    if path.suffix.lower() == ".json":
        loaded = read_json(path)
        require(isinstance(loaded, dict | list), f"{path}: expected names by id, ids by name, or a list of names")
        items = list(loaded.items() if isinstance(loaded, dict) else enumerate(loaded))
        ids_first = all(str(key).isdecimal() for key, _ in items)
        pairs = [(path, key, value) if ids_first else (path, value, key) for key, value in items]
    elif (rows := read_table(path, "id", "name")) is not None:
        pairs = [(source, row["id"].removesuffix(".0"), row["name"]) for source, row in rows]
    else:
        lines = [(source, line) for source, line in read_lines(path) if not line.startswith("# ")]
        numbered = [(source, re.fullmatch(r'(\d+)[\s,;]+"?(.+?)"?', line)) for source, line in lines]
        ids = [int(match[1]) for _, match in numbered if match]
        if len(ids) > len(lines) / 2 and min(ids) <= 1:  # "100 metres" is a name
            pairs = [(source, match and match[1], match and match[2]) for source, match in numbered]
        else:
            require(path.suffix.lower() != ".csv", f"{path}: expected a header with the columns id and name")
            pairs = [(source, number, line) for number, (source, line) in enumerate(lines)]
            has_title = lines and re.fullmatch(r"((class|label|name)(e?s)?[ _]?)+|#.*|.*:", lines[0][1], re.IGNORECASE)
            require(not has_title, f"{path}: the first line looks like a title, which would shift every id; remove it")
    names: dict[int, str] = {}
    for source, number, name in pairs:
        require(str(number).isdecimal() and isinstance(name, str) and name, f"{source}: expected an id and a name")
        require(int(number) not in names, f"{source}: id {number} is given twice")
        names[int(number)] = name
    require(names, f"{path}: holds no class names")
    return dict(sorted(names.items()))


@contextlib.contextmanager
def open_image(path: Path | str, content: bytes | None = None) -> Iterator[Image.Image]:
    """The picture as it is stored: in a file, or in `content`, which `path` then only names."""
    limit = f"the limit of {MAX_PIXELS:,} pixels"
    with blame(path, OSError, SyntaxError, ValueError, TypeError, struct.error):  # damage comes as any of these
        try:
            with warnings.catch_warnings(action="error", category=Image.DecompressionBombWarning):
                image = Image.open(path if content is None else io.BytesIO(content), formats=IMAGE_FORMATS)
        except Image.UnidentifiedImageError:  # its message would hold an address in memory
            raise ValueError("cannot identify image file") from None
        except (Image.DecompressionBombWarning, Image.DecompressionBombError):
            raise ValueError(f"is past {limit}") from None
        with image:
            require(image.width * image.height <= MAX_PIXELS, f"{path}: is past {limit}")
            yield image


def read_image(path: Path | str, content: bytes | None = None) -> Image.Image:
    """The upright RGB picture. Transparency is dropped."""
    with open_image(path, content) as image:
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode[0] in "IF":  # 16-bit grey, which convert() would clip at 255
            grey = np.asarray(image)
            is_16_bit = image.mode != "F" and grey.min() >= 0 and grey.max() < 2**16
            require(is_16_bit, f"{path}: its 32-bit or signed pixels have no agreed range; save it with 8 or 16 bits")
            return Image.fromarray((grey >> 8).astype(np.uint8)).convert("RGB")
        image.info.pop("transparency", None)
        return image if image.mode == "RGB" else image.convert("RGB")


def list_files(folder: Path) -> list[Path]:
    """Every file below a folder, sorted, through links, and without hidden ones such as macOS's `._photo.jpg`."""
    pattern = os.path.join(glob.escape(str(folder)), "**", "*.*")
    return sorted(map(Path, glob.glob(pattern, recursive=True)))


def list_images(folder: Path) -> list[Path]:
    return [path for path in list_files(folder) if path.suffix.lower() in IMAGE_SUFFIXES]


@contextlib.contextmanager
def atomic_write(path: Path, shared: bool = False) -> Iterator[typing.BinaryIO]:
    """Whatever happens, `path` keeps its old content or has all of the new. Others may be writing a `shared` one."""
    partial = path.with_name(f".{path.name}{os.urandom(8).hex() if shared else ''}.partial")
    with blame(path, OSError):
        try:
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        except RuntimeError as error:  # torch.save hides a full disk behind its failure to close the archive
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None
        finally:
            partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as file:
        file.write(text.encode(errors="backslashreplace"))  # file names need not be UTF-8


def write_image(path: Path, image: Image.Image) -> None:
    with atomic_write(path) as file:
        image.save(file, "PNG", compress_level=1)


def to_json(value: Any, indent: int | None = None) -> str:
    """JSON has no NaN or infinity; they become null."""
    return json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None), indent=indent) + "\n"


# ---------------------------------------------------------------------------------------------------------------------
# Config and command line

# Types of keys whose values have limits: the number's type, the limit in words, and its test.
Count = Annotated[int, "from 1", lambda value: value >= 1]
Whole = Annotated[int, "from 0", lambda value: value >= 0]
Amount = Annotated[float, "from 0", lambda value: value >= 0]
Share = Annotated[float, "from 0 to 1", lambda value: 0 <= value <= 1]
BelowOne = Annotated[float, "from 0 to below 1", lambda value: 0 <= value < 1]


@dataclasses.dataclass
class RunConfig:
    """The keys of every script. --help shows the comment beside each field, here and in the script's subclass."""

    data: str = ""  # the dataset's folder, as downloaded
    batch_size: Count = 128  # samples per optimizer step, over all processes
    micro_batch_size: Count = 32  # the most samples one process holds at once; accumulation follows from it
    epochs: Count = 1  # passes over the training set
    lr: Amount = 1e-3  # peak learning rate
    seed: Whole = 0  # decides the initial weights, the sample order and the augmentation
    ema: bool = False  # keep a moving average of the weights
    max_unreadable: Share = 0.02  # share of the training samples that may be missing or broken; others stand in
    max_steps: Whole | None = None  # pause after this many steps in all: save, score, exit. The schedule is unchanged
    workers: Whole | Literal["auto"] = "auto"  # loaders per training process; auto: what its CPUs allow
    device: Literal["auto", "cpu", "cuda"] = "auto"  # auto: cuda where there is a GPU
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"  # auto: bf16 where native, fp16 on older GPUs
    compile: bool | Literal["auto"] = "auto"  # torch.compile for the @compiled blocks, in training; auto: off
    log_every: Count = 20  # steps between log lines
    save_every: Count = 1000  # steps between numbered checkpoints; last.pt is also saved every 10 minutes
    eval_every: Count = 1  # epochs between evaluations
    keep: Whole = 1  # numbered checkpoints kept
    tensorboard: bool = False  # mirror the log in TensorBoard
    wandb: bool = False  # mirror the log in Weights & Biases

    is_pretrained = False  # no key: whether the script has a model to score without --weights, which may be a hub id

    def free_keys(self) -> set[str]:
        """Those that may change on resuming. Every other key is the recipe."""
        return {field.name for field in dataclasses.fields(RunConfig)} - {"batch_size", "lr", "seed", "ema"}

    @property
    def data_path(self) -> Path:
        return Path(self.data).expanduser()

    def require_data(self) -> Path:
        require(self.data, "data: not set; give --opts data=FOLDER")
        require(self.data_path.is_dir(), f"data: {self.data} is not a folder; give --opts data=FOLDER")
        return self.data_path

    def most_unreadable(self, samples: int) -> int:
        return math.ceil(round(self.max_unreadable * samples, 6))


ConfigT = TypeVar("ConfigT", bound=RunConfig)

# These describe one launch, so a checkpoint does not pass them on to the next.
LAUNCH_KEYS = {"max_steps", "workers", "device", "precision", "compile"}
BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


def _convert(value: Any, kind: Any) -> Any:
    """Turn text, or nested lists of text, into the declared type; ValueError if it is not one."""
    origin, options = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        for option in options:
            with contextlib.suppress(ValueError):
                return _convert(value, option)
    elif origin is Annotated:
        number, is_allowed = _convert(value, options[0]), options[2]
        if is_allowed(number):
            return number
    elif origin is list and isinstance(value, list):
        return [_convert(item, options[0]) for item in value]
    elif isinstance(value, str):
        word = value.strip().lower()
        if kind in (str, int) or (kind is float and math.isfinite(float(value))):
            return kind(value)
        if kind is bool and word in BOOLEANS:
            return BOOLEANS[word]
        if kind is types.NoneType and word in ("", "~", "null", "none"):
            return None
        if origin is Literal and word in options:
            return word
    raise ValueError


def _describe(kind: Any) -> str:
    origin, parts = typing.get_origin(kind), list(map(_describe, typing.get_args(kind)))
    if origin is Annotated:
        return " ".join(parts[:2])
    if origin:
        return f"list[{parts[0]}]" if origin is list else " or ".join(parts)
    return kind.__name__.removesuffix("Type") if isinstance(kind, type) else str(kind)


def _parse_yaml(text: str, source: str) -> yaml.Node | None:
    # Nodes keep their line and their text, so YAML 1.1 guesses no types (1e-4 a string, 010 eight, `no` false).
    too_deep = f"{source}: is nested past the limit of {MAX_YAML_DEPTH} levels"
    try:
        root = yaml.compose(text, yaml.BaseLoader)
    except yaml.YAMLError as error:
        line = f":{mark.line + 1}" if (mark := getattr(error, "problem_mark", None)) else ""
        raise UserError(f"{source}{line}: not valid YAML: {getattr(error, 'problem', error)}") from None
    except RecursionError:
        raise UserError(too_deep) from None
    pending: list[tuple[Any, int]] = [(root, 0)]
    for node, depth in pending:  # which grows by their children, so an alias counts as all that it stands for
        if isinstance(node, yaml.CollectionNode):
            children = node.value if isinstance(node, yaml.SequenceNode) else itertools.chain(*node.value)
            pending += [(child, depth + 1) for child in children]
        require(depth <= MAX_YAML_DEPTH, too_deep)
        require(len(pending) <= MAX_YAML_VALUES, f"{source}: expands past the limit of {MAX_YAML_VALUES:,} values")
    return root


def _typed_value(schema: type[RunConfig], key: str, value: yaml.Node | str, source: str) -> Any:
    kinds = typing.get_type_hints(schema, include_extras=True)
    if key not in kinds:
        hint = "".join(f"; did you mean {close}?" for close in difflib.get_close_matches(key.lower(), kinds, n=1))
        raise UserError(f"{source}: unknown key {key!r}{hint}")
    kind = kinds[key]
    takes_list = any(typing.get_origin(option) is list for option in (kind, *typing.get_args(kind)))
    is_list = takes_list and isinstance(value, str) and value.lstrip().startswith("[")
    plain: Any = _parse_yaml(str(value), source) if is_list else value
    try:
        if isinstance(plain, yaml.Node):
            plain = yaml.constructor.BaseConstructor().construct_document(plain)
        return _convert(plain, kind)
    except (ValueError, yaml.YAMLError):
        raise UserError(f"{source}: {key}: expected {_describe(kind)}, got {reprlib.repr(plain)}") from None


def read_config(schema: type[RunConfig], path: Path, read: list[Path] | None = None) -> dict[str, Any]:
    """The keys that a YAML file sets, over those of its `_base_` (a path, or a list of them, relative to the file)."""
    read = [] if read is None else read
    read.append(path)
    require(len(read) <= MAX_YAML_FILES, f"{path}: _base_ leads back to itself, or to over {MAX_YAML_FILES} files")
    with blame(path, OSError):
        require(path.stat().st_size <= MAX_YAML_BYTES, f"{path}: is past a config's limit of {MAX_YAML_BYTES:,} bytes")
    root = _parse_yaml(read_text(path), str(path))
    require(root is None or isinstance(root, yaml.MappingNode), f"{path}: expected lines of `key: value`")
    inherited, own, seen = {}, {}, set()
    for key_node, node in root.value if root else []:
        source, key = f"{path}:{key_node.start_mark.line + 1}", key_node.value
        require(isinstance(key, str), f"{source}: expected `key: value`")
        require(key not in seen, f"{source}: {key} is given twice")
        seen.add(key)
        if key != "_base_":
            own[key] = _typed_value(schema, key, node, source)
            continue
        for base in node.value if isinstance(node, yaml.SequenceNode) else [node]:
            require(isinstance(base, yaml.ScalarNode), f"{source}: _base_: expected a path or a list of paths")
            inherited.update(read_config(schema, or_shipped(path.parent / base.value, base.value, ".yml"), read))
    return inherited | own


def load_config(
    schema: type[ConfigT], path: Path | None, opts: Sequence[str] = (), saved: Mapping[str, Any] | None = None
) -> ConfigT:
    """The defaults, then the file (without one, a checkpoint's `saved` config), then KEY=VALUE overrides."""
    values = {key: value for key, value in (saved or {}).items() if key not in LAUNCH_KEYS}
    if path:
        path = or_shipped(path, str(path), ".yml")
        close = difflib.get_close_matches(path.stem, [shipped.stem for shipped in CONFIGS.glob("*.yml")])
        hint = f"; did you mean the shipped {' or '.join(close)}?" if close else ""
        require(os.path.exists(path), f"{path}: no such file{hint}")
        values = read_config(schema, path)
    for opt in opts:
        key, equals, text = opt.partition("=")
        require(equals, f"--opts: expected KEY=VALUE, got {opt!r}")
        values[key] = _typed_value(schema, key, text, "--opts")
    return schema(**values)


def argument_parser(schema: type[RunConfig], description: str | None) -> argparse.ArgumentParser:
    """The flags of every script; a script may add its own."""
    source = "".join(inspect.getsource(cls) for cls in reversed(schema.__mro__[:-1]))
    meanings = dict(re.findall(r"^    (\w+): .*?  # (.*)$", source, re.MULTILINE))
    keys = [f"  {f'{key}={value}':26} {meanings.get(key, '')}" for key, value in vars(schema()).items()]
    parser = argparse.ArgumentParser(
        description=description,
        epilog="\n".join(["config keys and their defaults:", *keys]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add, add_mode = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    add("--config", type=Path, metavar="FILE", help="a YAML file, or a shipped one's name; checkpoints have theirs")
    add("--opts", nargs="+", action="extend", default=[], metavar="KEY=VALUE", help="override config keys")
    add("--output", type=Path, metavar="DIR", help="the run's folder (default: runs/<config name>)")
    add("--weights", type=Path, metavar="FILE", help="start from, or score, these weights; for CLIP also a hub id")
    add("--resume", type=Path, metavar="FILE", help="continue that run (default: DIR/last.pt when it exists)")
    add_mode("--eval", action="store_true", help="score only; needs no training data")
    add_mode("--predict", type=Path, nargs="+", metavar="FILE", help="run on your own files; needs no dataset")
    return parser


# ---------------------------------------------------------------------------------------------------------------------
# Processes


class Launch(NamedTuple):
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    address: str = "127.0.0.1"  # where rank 0 listens
    port: int = 29500


def first_host(hosts: str) -> str:
    """The first name in a SLURM host list, such as gpu08 in `gpu[08-11,15],cpu3`. Containers often lack scontrol."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", hosts).split(",")[0]


def detect_launch(env: Mapping[str, str]) -> Launch:
    """Who started this process. The order matters: torchrun's and mpirun's workers inherit SLURM's variables."""
    if "RANK" in env and "WORLD_SIZE" in env:
        launch = Launch(int(env["RANK"]), int(env["WORLD_SIZE"]), int(env.get("LOCAL_RANK", 0)))
    elif "OMPI_COMM_WORLD_RANK" in env:
        rank, size, local_rank = (int(env[f"OMPI_COMM_WORLD_{name}"]) for name in ("RANK", "SIZE", "LOCAL_RANK"))
        one_node = int(env.get("OMPI_COMM_WORLD_LOCAL_SIZE", size)) == size
        require(one_node or "MASTER_ADDR" in env, "mpirun over several nodes needs -x MASTER_ADDR=<rank 0's host>")
        job = env.get("PMIX_NAMESPACE", "")
        launch = Launch(rank, size, local_rank, port=20000 + random.Random(job).randrange(10000))
    elif "SLURM_STEP_NUM_TASKS" in env and "SLURM_PROCID" in env and "SLURM_PTY_PORT" not in env:
        # Ranks cannot agree on a free port. Jobs share nodes and steps share jobs, so both ids go into it.
        port = 20000 + (int(env["SLURM_JOB_ID"]) * 101 + int(env["SLURM_STEP_ID"])) % 10000
        rank, size, local_rank = (int(env[f"SLURM_{name}"]) for name in ("PROCID", "STEP_NUM_TASKS", "LOCALID"))
        launch = Launch(rank, size, local_rank, first_host(env["SLURM_STEP_NODELIST"]), port)
    else:
        launch = Launch()
    return launch._replace(
        address=env.get("MASTER_ADDR", launch.address), port=int(env.get("MASTER_PORT", launch.port))
    )


def gpu_index(launch: Launch, visible: int, env: Mapping[str, str]) -> int:
    # srun and mpirun can show each task its own GPU, as number 0; torchrun's workers all see the same ones.
    if visible == 1 and "LOCAL_RANK" not in env:
        return 0
    require(launch.local_rank < visible, f"local rank {launch.local_rank} has no GPU: {visible} visible on this node")
    return launch.local_rank


class Peers:
    """A line between the ranks beside the collectives. Nobody waits on it, and it reaches a rank that is stuck in one.

    As a context manager it ends all ranks together. The first to fail says why, and the others leave at once.
    """

    def __init__(self, launch: Launch) -> None:
        self.launch, self.agree_to_exit = launch, False
        self.store: Any = dist.HashStore()
        if launch.world_size > 1:
            os.environ.update(MASTER_ADDR=launch.address, MASTER_PORT=str(launch.port))
            store = next(dist.rendezvous("env://", launch.rank, launch.world_size))[0]
            # torchrun keeps its store when it restarts the ranks.
            self.store = dist.PrefixStore(f"launch {store.add(f'launches of {launch.rank}', 1)}", store)

    def first(self, key: str, value: object) -> str:
        """The value of whichever rank gave one first. An empty one only asks."""
        return self.store.compare_set(key, "", str(value)).decode()

    def has_last_word(self) -> bool:
        return self.first("last word", self.launch.rank) == str(self.launch.rank)

    def __enter__(self) -> Self:
        if self.launch.world_size > 1:
            self._watcher = threading.Thread(target=self._watch, args=[self.store.clone()], daemon=True)
            self._watcher.start()
        return self

    def _watch(self, store: Any) -> None:
        status = None
        with contextlib.suppress(dist.DistError):
            store.wait(["status"], timedelta(days=365))
            status = int(store.get("status"))
            store.set(f"told {self.launch.rank}", "")
            if self.launch.rank == 0:  # it may be the store's host
                store.wait([f"told {rank}" for rank in range(self.launch.world_size)], timedelta(seconds=5))
        if status is None:
            os.write(2, f"error: rank {self.launch.rank} has lost rank 0, or its torchrun\n".encode())
        if status != 0:
            os._exit(status or 1)  # the main thread may never return from a collective

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if self.launch.world_size == 1:
            return
        with contextlib.suppress(dist.DistError):  # the watcher notices that too
            if error is None or self.agree_to_exit or (isinstance(error, SystemExit) and not error.code):
                if self.store.add("done", 1) == self.launch.world_size:
                    self.store.set("status", "0")
            elif self.has_last_word():
                self.store.set("status", str(report(error, f" (rank {self.launch.rank} on {platform.node()})")))
        self._watcher.join()


def init_distributed(device_type: str = "auto", peers: Peers | None = None) -> torch.device:
    """Select this process's device and, when there are several processes, join them."""
    peers = peers or Peers(detect_launch(os.environ))
    launch, device = peers.launch, torch.device("cpu")
    if device_type == "cuda" or (device_type == "auto" and torch.cuda.is_available()):
        require(torch.cuda.is_available(), "device: cuda was asked for, but PyTorch finds no GPU")
        device = torch.device("cuda", gpu_index(launch, torch.cuda.device_count(), os.environ))
        torch.cuda.set_device(device)
    if launch.world_size > 1:
        # Imported later, as optimizers do, its default arguments would keep the group alive for good. The group's
        # threads would then outlive the interpreter, and now and then abort a finished run.
        importlib.import_module("torch.distributed.nn")
        backend, device_id = ("nccl", device) if device.type == "cuda" else ("gloo", None)
        dist.init_process_group(
            backend, store=peers.store, rank=launch.rank, world_size=launch.world_size, device_id=device_id
        )
    return device


def signal_when_orphaned(number: int) -> None:
    """Have Linux send this signal when the parent dies, even of kill -9."""
    if sys.platform == "linux":
        set_parent_death_signal = 1  # from prctl.h
        ctypes.CDLL(None).prctl(set_parent_death_signal, int(number))


@contextlib.contextmanager
def lost_exits_repeated() -> Iterator[None]:
    """Python drops what a signal's handler raises in a fork or a __del__: our exit, or the news of a dead loader."""
    hook, handler = sys.unraisablehook, signal.getsignal(signal.SIGALRM)

    def repeat_soon(lost: Any) -> None:
        error = lost.exc_value

        def repeat(*_: object) -> None:
            raise error

        if isinstance(error, SystemExit) or "DataLoader worker" in str(error):
            signal.signal(signal.SIGALRM, repeat)
            signal.setitimer(signal.ITIMER_REAL, 0.1)
        else:
            hook(lost)

    sys.unraisablehook = repeat_soon
    try:
        yield
    finally:
        sys.unraisablehook = hook
        if signal.getsignal(signal.SIGALRM) is not handler:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, handler)


def requeue(env: Mapping[str, str]) -> None:
    """Put this SLURM job back in the queue."""
    # One task of an array has the array's id, under which all of its tasks would be requeued.
    job = "{SLURM_ARRAY_JOB_ID}_{SLURM_ARRAY_TASK_ID}" if "SLURM_ARRAY_TASK_ID" in env else "{SLURM_JOB_ID}"
    command = ["scontrol", "requeue", job.format_map(env)]
    print(" ".join(command), file=sys.stderr, flush=True)
    with blame("the job cannot be requeued: scontrol", OSError):
        subprocess.run(command)  # it says itself why it refuses


def get_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def get_world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def is_main_process() -> bool:
    return get_rank() == 0


def print0(text: str) -> None:
    if is_main_process():
        encoding = sys.stdout.encoding or "utf-8"
        try:
            tqdm.write(text.encode(encoding, "backslashreplace").decode(encoding))
            sys.stdout.flush()
        except BrokenPipeError:  # Ctrl-C also ends the `| tee` behind a run, which has yet to save
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def gather_objects(value: T) -> list[T]:
    """Every rank's value, in rank order, on every rank."""
    values = [value] * get_world_size()
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values


def own_share(rows: Any) -> Any:
    """This rank's part of a sequence or a tensor. The ranks' parts, in order, make the whole."""
    ranks, rank = get_world_size(), get_rank()
    return rows[math.ceil(len(rows) * rank / ranks) : math.ceil(len(rows) * (rank + 1) / ranks)]


def own_batches(rows: Any, size: int) -> list[Any]:
    """This rank's share of the whole's batches. They are the same on any number of ranks, and so is their rounding."""
    return [rows[start : start + size] for start in own_share(range(0, len(rows), size))]


def require_finite(output: Tensor) -> Tensor:
    require(output.isfinite().all(), "the model's output is not finite; try precision=fp32")
    return output


def gather_rows(parts: Iterable[Tensor]) -> Tensor:
    """A model's outputs from all ranks, of which some may have none, on the host."""
    own = list(parts)
    ranks = gather_objects([torch.cat(own).cpu()] if own else [])
    return require_finite(torch.cat(list(itertools.chain(*ranks))))


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor) -> Tensor:
        parts = [rows.new_empty(rows.shape) for _ in range(get_world_size())]
        dist.all_gather(parts, rows.contiguous())
        return torch.stack(parts)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        gradient = gradient.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(gradient)  # every rank's loss depends on this rank's rows
        return gradient[get_rank()]


def all_gather(rows: Tensor, counts: Sequence[int] | None = None) -> Tensor:
    """Every rank's rows, concatenated and differentiable. Knowing their `counts` saves a wait for the device."""
    if get_world_size() == 1:
        return rows
    counts = counts or gather_objects(len(rows))
    padded = torch.cat([rows, rows.new_zeros(max(counts) - len(rows), *rows.shape[1:])])
    return torch.cat([part[:count] for part, count in zip(_Gather.apply(padded), counts, strict=True)])


def tune_process(device: torch.device, precision: str) -> int:
    """Set the process-wide speed switches. Returns the number of CPUs that this process has to itself."""
    cpus = os.sched_getaffinity(0) if sys.platform == "linux" else set(range(os.cpu_count() or 1))
    place = (platform.node(), cpus)
    own_cpus = max(1, len(cpus) // gather_objects(place).count(place))
    if "OMP_NUM_THREADS" not in os.environ:  # under srun and mpirun each process would take every core
        torch.set_num_threads(min(own_cpus, torch.get_num_threads()))
    torch.set_flush_denormal(True)
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = precision != "fp32"
    if device.type == "cpu" and platform.libc_ver()[0] == "glibc":
        # Keep freed activations in the heap, or each step takes their pages from the kernel again.
        trim_threshold, mmap_max = -1, -4  # from malloc.h
        ctypes.CDLL(None).mallopt(trim_threshold, -1)
        ctypes.CDLL(None).mallopt(mmap_max, 0)
    return own_cpus


# ---------------------------------------------------------------------------------------------------------------------
# Meters


class SmoothedValue:
    """A series, summarised over a window and over all time. Tensors stay on their device until a summary is read."""

    def __init__(self, window_size: int | None = 20, fmt: str | None = None) -> None:
        self.fmt = fmt or "{median:.4f} ({global_avg:.4f})"
        self._pending: list[tuple[float | Tensor, float]] = []
        self._window: deque[tuple[float, float]] = deque(maxlen=window_size)
        self._own = np.zeros(2)  # weighted sum and weight, of this rank
        self._others = np.zeros(2)  # the same of the other ranks, when last synchronised

    def update(self, value: float | Tensor, n: float = 1) -> None:
        """Record a mean over `n` samples."""
        if n:
            self._pending.append((value.detach().clone() if isinstance(value, Tensor) else value, n))

    def _read(self) -> deque[tuple[float, float]]:
        tensors = [value.reshape(()) for value, _ in self._pending if isinstance(value, Tensor)]
        fetched = iter(torch.stack(tensors).tolist() if tensors else [])
        for value, n in self._pending:
            number = float(next(fetched) if isinstance(value, Tensor) else value)
            self._window.append((number, n))
            self._own += (number * n, n)
        self._pending.clear()
        return self._window

    def _sums(self) -> np.ndarray:
        self._read()
        return self._own

    def synchronize_between_processes(self) -> None:
        """Make `total`, `count` and `global_avg` cover all ranks. The window stays this rank's."""
        self._others = sum(gather_objects(self._sums())) - self._own

    @property
    def values(self) -> list[float]:
        return [value for value, _ in self._read()]

    @property
    def total(self) -> float:
        return float((self._sums() + self._others)[0])

    @property
    def count(self) -> float:
        return float((self._sums() + self._others)[1])

    @property
    def global_avg(self) -> float:
        return self.total / self.count if self.count else math.nan

    @property
    def avg(self) -> float:
        window = self._read()
        return sum(value * n for value, n in window) / sum(n for _, n in window) if window else math.nan

    @property
    def median(self) -> float:
        return statistics.median(self.values or [math.nan])

    @property
    def max(self) -> float:
        return max(self.values, default=math.nan)

    @property
    def value(self) -> float:
        return (self.values or [math.nan])[-1]

    def __str__(self) -> str:
        return self.fmt.format(**{key: getattr(self, key) for key in ("median", "avg", "global_avg", "max", "value")})


def peak_memory_mb() -> float:
    """Of the GPU when one is in use, else of this process."""
    if torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated() / 2**20
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def progress_bar(items: Iterable[T] | None = None, **options: Any) -> tqdm:
    """Shown by rank 0, and only on a terminal."""
    layout, hide = "{desc} {bar:12} {n_fmt}/{total_fmt} {remaining}{postfix}", None if is_main_process() else True
    return tqdm(items, leave=False, file=sys.stdout, disable=hide, bar_format=layout, **options)


class MetricLogger:
    """Named meters, and a loop wrapper that shows them: as a bar on a terminal, else as lines, and in `log_file`."""

    def __init__(self, delimiter: str = "  ", log_file: Path | None = None) -> None:
        self.meters: dict[str, SmoothedValue] = defaultdict(SmoothedValue)
        self.delimiter, self.log_file = delimiter, log_file
        self.step_time, self.data_time = SmoothedValue(), SmoothedValue()  # seconds, measured by log_every
        self._step_began, self._first_step_time, self._shown = 0.0, 0.0, ""

    def update(self, n: float = 1, **values: float | Tensor) -> None:
        """Record means over `n` samples."""
        for name, value in values.items():
            self.meters[name].update(value, n)

    def add_meter(self, name: str, meter: SmoothedValue) -> None:
        self.meters[name] = meter

    def __getattr__(self, name: str) -> SmoothedValue:
        if name in vars(self).get("meters", ()):
            return self.meters[name]
        raise AttributeError(f"no meter is named {name!r}")

    def __str__(self) -> str:
        return self.delimiter.join(f"{name}: {meter}" for name, meter in self.meters.items())

    def synchronize_between_processes(self) -> None:
        """One exchange for all meters. Ranks may hold different meters, or none."""
        ranks = gather_objects({name: meter._sums() for name, meter in self.meters.items()})
        for name in dict.fromkeys(itertools.chain(*ranks)):
            others = [sums[name] for rank, sums in enumerate(ranks) if name in sums and rank != get_rank()]
            self.meters[name]._others = sum(others, np.zeros(2))

    def log_every(
        self, iterable: Iterable[T], print_freq: int, header: str = "", start: int = 0, total: int | None = None
    ) -> Iterator[T]:
        """Yield the items, numbered from `start` + 1 of `total`, and report after every `print_freq`-th."""
        if total is None and isinstance(iterable, Sized):
            total = start + len(iterable)
        with progress_bar(desc=header, initial=start, total=total, postfix=self._shown) as bar:
            self._step_began = time.perf_counter()
            for number, item in enumerate(iterable, start + 1):
                self.data_time.update(time.perf_counter() - self._step_began)
                yield item
                began, self._step_began = self._step_began, time.perf_counter()
                self.step_time.update(self._step_began - began)
                self._first_step_time = self._first_step_time or self.step_time.value
                bar.update()
                if number % print_freq == 0 or number == total:
                    eta = self._eta(total - number) if total else "?"
                    times = f"time: {self.step_time.avg:.4f}", f"data: {self.data_time.avg:.4f}"
                    parts = header, f"[{number}/{total or '?'}]", f"eta: {eta}", str(self), *times
                    line = self.delimiter.join([*filter(None, parts), f"max mem: {peak_memory_mb():.0f}"])
                    self.say(line, show=bool(bar.disable))
                    self._shown = str(self)
                    bar.set_postfix_str(self._shown)

    def _eta(self, steps_left: int) -> timedelta:
        seconds, steps = self.step_time.total, self.step_time.count
        pace = (seconds - self._first_step_time) / (steps - 1) if steps > 1 else seconds  # the first holds start-up
        return timedelta(seconds=round(pace * steps_left))

    def say(self, line: str, show: bool = True) -> None:
        if show:
            print0(line)
        if self.log_file and is_main_process():
            with blame(self.log_file, OSError), self.log_file.open("a", encoding="utf-8", errors="replace") as file:
                file.write(line + "\n")


# ---------------------------------------------------------------------------------------------------------------------
# Batches


def seed_host(*key: object) -> None:
    """Seed Python's, NumPy's and torch's CPU generators from a key."""
    random.seed(str(key))
    np.random.seed(random.getrandbits(32))
    torch.default_generator.manual_seed(random.getrandbits(63))


def seed_device(device: torch.device, *key: object) -> None:
    """The same, and the generator of the device."""
    seed_host(*key)
    if device.type == "cuda":
        torch.cuda.manual_seed(random.getrandbits(63))


class Order:
    """Which samples each step takes. The seed and the step decide; ranks and micro-batches only divide them up.

    An epoch leaves out the samples, different each time, that do not fill a last batch, unless it is to `keep_rest`.
    Where each `group` of neighbours in a batch is mixed, a micro-batch loads whole groups, and `rows` says which part
    is its own. A `stretch` of neighbours in the dataset is shuffled as one, so that it is read in sequence. A batch
    serves `repeats` steps in a row.
    """

    def __init__(
        self,
        samples: int,
        cfg: RunConfig,
        rank: int = 0,
        world_size: int = 1,
        group: int = 1,
        stretch: int = 1,
        repeats: int = 1,
        keep_rest: bool = False,
    ) -> None:
        self.samples, self.seed, self.stretch, self.repeats = samples, cfg.seed, stretch, repeats
        self.batch_size = min(cfg.batch_size, samples)
        self.steps_per_epoch = repeats * (math.ceil if keep_rest else math.floor)(samples / self.batch_size)
        self.micro_batches = math.ceil(self.batch_size / (world_size * cfg.micro_batch_size))
        # Every rank runs as many micro-batches, since BatchNorm and DDP wait for each other in each.
        self.parts = np.array_split(np.arange(self.batch_size), self.micro_batches * world_size)
        self.positions = self.parts[rank::world_size]  # in the batch, of each of this rank's micro-batches
        self.counts = [sum(map(len, self.parts[other::world_size])) for other in range(world_size)]  # of each rank
        self._loaded: list[slice] = []
        self.rows: list[slice] = []
        for positions in self.positions:
            first, stop = (int(positions[0]), int(positions[-1]) + 1) if len(positions) else (0, 1)  # else a filler
            start = first - first % group
            self._loaded.append(slice(start, min(math.ceil(stop / group) * group, self.batch_size)))
            self.rows.append(slice(first - start, stop - start))

    def span(self, step: int) -> range:
        """The places of that step's batch in its epoch."""
        first = step % self.steps_per_epoch // self.repeats * self.batch_size
        return range(first, min(first + self.batch_size, self.samples))

    def micro_batch_indices(self, start: int, stop: int) -> Iterator[tuple[int, list[int]]]:
        """(epoch, indices) of this rank's micro-batches in steps `start` to `stop`; a repeated batch comes once."""
        for step in (step for step in range(start, stop) if step == start or step % self.repeats == 0):
            epoch, position = divmod(step, self.steps_per_epoch)
            if position == 0 or step == start:
                draws = np.random.RandomState([self.seed % 2**32, epoch])
                stretches = np.append(draws.permutation(self.samples // self.stretch), self.samples // self.stretch)
                shift = draws.randint(self.samples) if self.stretch > 1 else 0  # each epoch cuts at other places
            numbers, within = np.divmod(self.span(step), self.stretch)
            batch = ((stretches[numbers] * self.stretch + within + shift) % self.samples).tolist()
            for part in self._loaded:
                yield epoch, batch[part] or batch[:1]


@dataclasses.dataclass
class _SeededBatches(Dataset):
    """Loads a batch so that each sample's random numbers depend on (seed, epoch, index) alone.

    Samples are tuples that stack, unless the dataset has a method `collate` that makes tensors of a list of them.
    """

    dataset: Any
    seed: int
    stand_ins: int  # how many others to try in place of a sample that cannot be read

    def __getitem__(self, key: tuple[int, list[int]]) -> tuple[Any, dict[int, str]]:
        epoch, indices = key
        samples, failures = [], {}
        for index in indices:
            seed_host(self.seed, epoch, index)
            for _ in range(1 + self.stand_ins):
                try:
                    samples.append(self.dataset[index])
                    break
                except UserError as error:  # raised in a worker, it would come back inside a traceback
                    failures[index] = str(error)
                    index = random.randrange(len(self.dataset))
        whole = len(samples) == len(indices) or not self.stand_ins
        collate = getattr(self.dataset, "collate", default_collate)
        return collate(samples) if samples and whole else None, failures


def _start_worker(_: int) -> None:
    # Launchers signal workers too, and their death would end the run before it has saved.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    signal_when_orphaned(signal.SIGKILL)
    ForkingPickler.register(Tensor, _send_tensor)
    gc.freeze()  # a collection would write to, and so copy, every page of objects that the fork shares


def _send_tensor(tensor: Tensor) -> Any:
    # Shared memory costs an open file for each tensor, and a batch may have hundreds of small tables of indices.
    if tensor.dtype != torch.int64:
        with contextlib.suppress(RuntimeError):  # /dev/shm is full. The queue would drop the batch, and the run hang
            return reduce_tensor(tensor.share_memory_())
    return torch.from_numpy, (tensor.numpy(),)


def _kill_workers() -> None:
    # Since they ignore TERM, one that an exception left alive would hang the interpreter at exit.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for worker in multiprocessing.active_children():
        worker.kill()


def load_batches(
    dataset: Any,
    keys: Iterable[tuple[int, list[int]]],
    seed: int,
    workers: int,
    device: torch.device,
    unreadable: dict[int, str] | None = None,
    replace: bool = False,
    ahead: int = 0,
) -> Generator[Any, None, None]:
    """One batch on the host for each (epoch, indices).

    A sample's UserError ends the run, unless there is an `unreadable` to note it in. The sample is then replaced by
    a seeded draw of another, or left out; a batch with nothing left is None. For a GPU, workers load so many
    batches `ahead`, or two each if that is more.
    """
    for batch, failures in DataLoader(
        _SeededBatches(dataset, seed, stand_ins=100 if replace else 0),
        batch_size=None,
        sampler=keys,
        num_workers=workers,
        pin_memory=device.type == "cuda",
        prefetch_factor=max(2, math.ceil(ahead / workers)) if workers and device.type == "cuda" else None,
        worker_init_fn=_start_worker,
        # Python 3.14's default would give each worker its own copy of the dataset.
        multiprocessing_context="fork" if workers and sys.platform == "linux" else None,
        generator=torch.Generator(),
    ):
        if unreadable is not None and (batch is not None or not replace):
            unreadable.update(failures)
        elif failures:
            raise UserError(next(iter(failures.values())))
        # A tensor from a worker keeps a file open until it is copied, and a step may hold hundreds of batches.
        yield copy.deepcopy(batch) if workers and device.type == "cpu" else batch


@functools.cache
def constant(values: tuple[float, ...], device: torch.device) -> Tensor:
    """Sent to the device once, since the host waits for that."""
    return torch.tensor(values, device=device)


_copy_stream = functools.cache(torch.cuda.Stream)


def to_device(batch: Any, device: torch.device) -> Any:
    """Move the tensors in nested lists and named tuples."""
    if isinstance(batch, list | tuple):
        return getattr(batch, "_make", list)(to_device(part, device) for part in batch)
    if not isinstance(batch, Tensor):
        return batch
    if device.type != "cuda" or batch.is_cuda or batch.nbytes < 2**20:
        return batch.to(device, non_blocking=True)
    # The host runs ahead of the GPU. On a stream of their own, pixels arrive while earlier work is still under way.
    with torch.cuda.stream(_copy_stream(device)):
        moved = batch.to(device, non_blocking=True)
    torch.cuda.current_stream(device).wait_stream(_copy_stream(device))
    moved.record_stream(torch.cuda.current_stream(device))
    return moved


class MicroBatch(NamedTuple):
    tensors: list[Any]  # as the dataset has collated them
    size: int  # samples that count
    share: float  # of the step's samples; a filler, which keeps a rank in step with the others, has none
    rows: slice = slice(None)  # of the tensors; the rest are only there to be mixed with (see Order)


# ---------------------------------------------------------------------------------------------------------------------
# Updates

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def choose_precision(precision: str, device: torch.device) -> torch.dtype:
    if precision != "auto":
        return DTYPES[precision]
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    return torch.bfloat16 if torch.cpu.get_capabilities().get("avx512_bf16") else torch.float32


def autocast(device: torch.device, dtype: torch.dtype) -> torch.amp.autocast:
    return torch.amp.autocast(device.type, dtype, enabled=dtype != torch.float32)


def full_precision(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Turns autocast off, on the devices that have it."""
    return autocast(device, torch.float32) if torch.amp.is_autocast_available(device.type) else contextlib.nullcontext()


def attention(q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None, scale: float) -> Tensor:
    """PyTorch's kernel, but for bf16 on a CPU, where each of its kernels takes twice as long as the bare formula."""
    if not (q.is_cpu and torch.is_autocast_enabled("cpu")):
        return nn.functional.scaled_dot_product_attention(q, k, v, visible, scale=scale)
    logits = (scale * q.contiguous()) @ k.contiguous().mT
    return (logits if visible is None else logits.masked_fill_(~visible, -math.inf)).softmax(-1) @ v


class _AvoidMkl(torch.overrides.TorchFunctionMode):
    """For fp32 on a CPU. On AMD's, oneDNN's products are twice as fast as MKL's, and a sigmoid five times its tanh."""

    def __torch_function__(self, function: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_mkls = function is Tensor.tanh_ or function is nn.functional.linear
        if is_mkls and args and args[0].dtype == torch.float32 and args[0].numel() and not torch.is_grad_enabled():
            if function is Tensor.tanh_:
                return args[0].mul_(2).sigmoid_().mul_(2).sub_(1)
            return function(args[0].contiguous().to_mkldnn(), *args[1:], **kwargs or {}).to_dense()
        return function(*args, **kwargs or {})


@contextlib.contextmanager
def scoring(device: torch.device, dtype: torch.dtype) -> Iterator[None]:
    """Autocast without gradients. It casts each weight once for as long as it lasts."""
    has_choice = device.type == "cpu" and dtype == torch.float32 and torch.backends.mkldnn.is_available()
    with torch.no_grad(), autocast(device, dtype), _AvoidMkl() if has_choice else contextlib.nullcontext():
        yield


class Compiler:
    """The decorator `compiled`. It acts once an Updater has turned it on, and never in scoring."""

    is_on = False

    def turn(self, on: bool, device: torch.device) -> None:
        needed = os.environ.get("CC", "gcc") if device.type == "cuda" else os.environ.get("CXX", "g++")
        self.is_on = on and bool(shutil.which(needed))
        if self.is_on:
            torch._dynamo.config.recompile_limit = 64  # one block serves many sizes
        elif on:
            print0(f"compile: {needed} is not installed, so training goes on without")

    def __call__(self, function: FunctionT) -> FunctionT:
        """Mark a repeated block. Its instances share the code, so that takes far less time than the whole model."""
        optimised = functools.cache(lambda: torch.compile(function))

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            is_wanted = self.is_on and torch.is_grad_enabled() and not torch.compiler.is_compiling()
            return (optimised() if is_wanted else function)(*args, **kwargs)

        return typing.cast(FunctionT, call)


compiled = Compiler()


def running_statistics(model: nn.Module) -> list[Tensor]:
    return [buffer for name, buffer in model.named_buffers() if name.endswith(("running_mean", "running_var"))]


def _distribute(module: nn.Module) -> nn.Module:
    is_needed = get_world_size() > 1 and any(parameter.requires_grad for parameter in module.parameters())
    return DistributedDataParallel(module, gradient_as_bucket_view=True) if is_needed else module


class Updater:
    """One optimizer step from any number of micro-batches and ranks, with loss scaling and clipping.

    A step whose loss or gradient is not finite changes neither weights nor BatchNorm statistics. With a fused optimizer
    that is decided on the device, so the host never waits.

    `forward` runs the model. A `head` is a second module, run once a step on what all micro-batches have given.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        dtype: torch.dtype,
        max_grad_norm: float | None = None,
        compile: bool | Literal["auto"] = False,
        head: nn.Module | None = None,
    ) -> None:
        self.optimizer, self.dtype, self.max_grad_norm = optimizer, dtype, max_grad_norm
        self.parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        self.statistics = running_statistics(model) + (running_statistics(head) if head else [])
        self._statistics_before: Tensor | None = None
        self.device = self.parameters[0].device
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=dtype == torch.float16)
        model = _distribute(model)
        self.head: Any = _distribute(head) if head else None
        self.no_sync: Any = getattr(model, "no_sync", contextlib.nullcontext)
        self.forward: Any = model
        compiled.turn(compile is True, self.device)
        if isinstance(optimizer, torch.optim.SGD):  # fused SGD leaves momentum uninitialised if it skips step 1
            for parameter in self.parameters:
                optimizer.state[parameter].setdefault("momentum_buffer", torch.zeros_like(parameter))

    def accumulate(self, micro_batches: Sequence[MicroBatch], exchange: bool = True) -> Iterator[MicroBatch]:
        """Yield each micro-batch on the device. Ranks `exchange` gradients in the last one only."""
        if self.statistics and self._statistics_before is None:
            self._statistics_before = torch.cat(self.statistics)
        for number, micro in enumerate(micro_batches, 1):
            with contextlib.nullcontext() if exchange and number == len(micro_batches) else self.no_sync():
                yield micro._replace(tensors=to_device(micro.tensors, self.device))

    def backward(self, mean_loss: Tensor, share: float) -> None:
        # DDP divides by the world size. A loss that is not finite spoils the gradient, so all ranks skip the step.
        self.scaler.scale(mean_loss * (share * get_world_size() + 0 * mean_loss.detach())).backward()

    def step(self, *rates: float) -> Tensor:
        """Apply and clear the gradient, given one rate or each group's. Returns its norm before clipping."""
        self.scaler.unscale_(self.optimizer)
        norm = nn.utils.get_total_norm([p.grad for p in self.parameters if p.grad is not None])
        if self.max_grad_norm is not None:
            nn.utils.clip_grads_with_norm_(self.parameters, self.max_grad_norm, norm)
        for group, rate in zip(self.optimizer.param_groups, itertools.cycle(rates)):
            group["lr"] = rate
        skip = ~norm.isfinite()
        if self.optimizer.defaults.get("fused"):
            self.optimizer.found_inf = skip.float()  # type: ignore[attr-defined]  # as GradScaler.step does
            self.optimizer.step()
        elif not skip:
            self.optimizer.step()
        if self._statistics_before is not None:
            now = torch.cat(self.statistics)
            kept = torch.where(skip | ~now.isfinite(), self._statistics_before, now)
            torch._foreach_copy_(self.statistics, kept.split([len(buffer) for buffer in self.statistics]))
            self._statistics_before = None
        self.scaler.update()
        self.optimizer.zero_grad()
        return norm

    def state_dict(self) -> dict[str, Any]:
        return {"optimizer": self.optimizer.state_dict(), "scaler": self.scaler.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state["optimizer"])
        if state["scaler"]:  # empty unless that run was in fp16
            self.scaler.load_state_dict(state["scaler"])


class EMA(typing.Generic[ModuleT]):
    """An exponential moving average of a model's weights and float buffers, in `module`. Counters are copied."""

    def __init__(self, model: ModuleT, decay: float) -> None:
        self.module, self.decay = copy.deepcopy(model).float().eval().requires_grad_(False), decay
        averages, live = ([t.detach() for t in (*m.parameters(), *m.buffers())] for m in (self.module, model))
        pairs = list(zip(averages, live, strict=True))
        self._floats = list(zip(*(pair for pair in pairs if pair[0].is_floating_point()), strict=True))
        self._counters = list(zip(*(pair for pair in pairs if not pair[0].is_floating_point()), strict=True))

    def update(self) -> None:
        torch._foreach_lerp_(self._floats[0], self._floats[1], 1 - self.decay)
        if self._counters:
            torch._foreach_copy_(self._counters[0], self._counters[1])


# ---------------------------------------------------------------------------------------------------------------------
# Checkpoints


class _IgnoredArray:
    def __init__(self, *_: object) -> None: ...
    def __setstate__(self, _: object) -> None: ...


class _IgnoredObject:
    def __new__(cls, *_: object) -> Any:
        return OrderedDict()  # the safe unpickler fills no other kind of mapping


def _load_safely(file: Path | io.BytesIO, zipped: bool) -> Any:
    names = torch.serialization.get_unsafe_globals_in_checkpoint(file) if zipped else []
    stand_ins: list[Any] = [(_IgnoredArray if name.startswith("numpy") else _IgnoredObject, name) for name in names]
    if isinstance(file, io.BytesIO):
        file.seek(0)
    with torch.serialization.safe_globals(stand_ins):
        return torch.load(file, map_location="cpu", weights_only=True)


def _load_torchscript(archive: zipfile.ZipFile) -> dict[str, Tensor]:
    """torch.jit.load would run the archive's code. Without that code, it is a checkpoint of nested objects."""

    def tensors(module: Any, prefix: str) -> Iterator[tuple[str, Tensor]]:
        for name, value in vars(module).items():
            if isinstance(value, Tensor):
                yield prefix + name, value.detach()
            elif isinstance(value, OrderedDict):
                yield from tensors(value, f"{prefix}{name}.")

    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as plain:
        for name in archive.namelist():
            if not name.partition("/")[2].startswith(("code/", "constants")):
                plain.writestr(name, archive.read(name))
    buffer.seek(0)
    return dict(tensors(_load_safely(buffer, zipped=True), ""))


def _load_file(path: Path) -> Any:
    if path.suffix.lower() == ".safetensors":
        return import_optional("safetensors.torch", str(path)).load_file(path)
    if not zipfile.is_zipfile(path):
        return _load_safely(path, zipped=False)
    with zipfile.ZipFile(path) as archive:
        is_torchscript = any(name.endswith("/constants.pkl") for name in archive.namelist())
        return _load_torchscript(archive) if is_torchscript else _load_safely(path, zipped=True)


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Anyone's checkpoint, without running its code: objects other than tensors and containers are left out."""
    require(path.is_file(), f"{path}: no such file")
    try:
        checkpoint = _load_file(path)
    except UserError:
        raise
    except Exception as error:  # a damaged pickle can raise anything
        cause = f"truncated, of another format, or holding code ({type(error).__name__})"
        raise UserError(f"{path}: cannot be read safely as a checkpoint: it is {cause}") from None
    require(isinstance(checkpoint, dict), f"{path}: holds no dictionary of weights")
    if is_ours(checkpoint):
        require(checkpoint["format"] <= CHECKPOINT_FORMAT, f"{path}: format {checkpoint['format']} needs newer code")
    return checkpoint


def is_ours(checkpoint: Mapping[str, Any]) -> bool:
    return isinstance(checkpoint.get("format"), int) and {"config", "step", "model"} <= checkpoint.keys()


def find_weights(checkpoint: Mapping[str, Any], key: str) -> dict[str, Tensor]:
    """The tensors under `key`, or at the top, without the prefixes that DDP and torch.compile add."""
    state = checkpoint[key] if isinstance(checkpoint.get(key), Mapping) else checkpoint
    prefix = re.compile(r"^(module\.|_orig_mod\.)+")
    return {prefix.sub("", str(name)): value for name, value in state.items() if isinstance(value, Tensor)}


def rename(name: str, renames: Iterable[tuple[str, Any]]) -> str:
    """A tensor's name after each (pattern, replacement) in turn."""
    for pattern, replacement in renames:
        name = re.sub(pattern, replacement, name)
    return name


def join_qkv(state: dict[str, Tensor], source: object) -> None:
    """Replace the layers named q, k and v by one named qkv."""
    with blame(f"{source}: queries, keys and values do not fit together", KeyError, RuntimeError):
        for name in [name for name in state if ".q." in name]:
            parts = [state.pop(name.replace(".q.", f".{letter}.")) for letter in "qkv"]
            state[name.replace(".q.", ".qkv.")] = torch.cat(parts)


def load_weights(model: nn.Module, state: Mapping[str, Tensor], source: object) -> None:
    """Load every tensor or none, and say what does not fit."""
    own = model.state_dict()
    misfits = {
        "missing": [name for name in own if name not in state],
        "unexpected": [name for name in state if name not in own],
        "of another shape": [
            f"{name} is {list(state[name].shape)}, not {list(own[name].shape)}"
            for name in own
            if name in state and state[name].shape != own[name].shape
        ],
        "not finite": [name for name, tensor in state.items() if not tensor.isfinite().all()],
    }
    problems = [f"{len(names)} {kind} (first: {names[0]})" for kind, names in misfits.items() if names]
    require(not problems, f"{source}: its tensors do not fit the configured model: {'; '.join(problems)}")
    model.load_state_dict(state)


# ---------------------------------------------------------------------------------------------------------------------
# Pretrained models and their text


def find_pretrained(source: str | Path, *names: str) -> Path:
    """`source` if it is a file; else the first of `names` in that folder, or in that model of the Hugging Face hub."""
    path = Path(source).expanduser()
    if path.is_dir():
        present = [path / name for name in names if (path / name).is_file()]
        require(present, f"{path}: holds no {' or '.join(names)}")
        return present[0]
    is_file_name = path.suffix.lower() in (".pt", ".pth", ".pkl", ".bin", ".ckpt", ".safetensors", ".json", ".gz")
    if path.is_file() or is_file_name or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", str(source)):
        require(path.is_file(), f"{path}: no such file")
        return path
    hub = import_optional("huggingface_hub", f"fetching {source}")
    # The cache comes first: nodes without internet would wait for a timeout.
    for cached, name in itertools.product((True, False), names):
        try:
            return Path(hub.hf_hub_download(str(source), name, local_files_only=cached))
        except Exception as error:  # of the hub, its HTTP library or the disk
            cause = getattr(error, "strerror", None) or type(error).__name__
    problem = f"no such file or folder, and the hub gave no {' or '.join(names)} ({cause})"
    raise UserError(f"{source}: {problem}; without internet, download it elsewhere and give its path")


def read_pretrained(source: str | Path) -> dict[str, Any]:
    """A checkpoint file; or the tensors of a transformers model, with its settings under `config.json`."""
    path = find_pretrained(source, "model.safetensors", "pytorch_model.bin")
    checkpoint = read_checkpoint(path)
    folder = path.parent if Path(source).expanduser().is_file() else source
    if folder is source or (path.parent / "config.json").is_file():
        checkpoint["config.json"] = read_json(find_pretrained(folder, "config.json"))
    return checkpoint


class ClipTokenizer:
    """CLIP's byte-level BPE, from the text of a tokenizer.json. Checkpoints carry that text, `definition`."""

    def __init__(self, definition: str, source: object) -> None:
        tokenizers, self._ftfy = (import_optional(name, "CLIP's text") for name in ("tokenizers", "ftfy"))
        with blame(f"{source}: not a tokenizer.json", Exception):
            settings = json.loads(definition)
            ids = settings["model"]["vocab"] | {token["content"]: token["id"] for token in settings["added_tokens"]}
            # Without added tokens, a user's "<|endoftext|>" stays text.
            plain = settings | {"added_tokens": [], "truncation": None, "padding": None, "post_processor": None}
            bpe = tokenizers.Tokenizer.from_str(json.dumps(plain))
            bpe = bpe.compile() if hasattr(bpe, "compile") else bpe  # tokenizers 1; transformers installs 0
        self._word_ids = functools.lru_cache(2**14)(lambda word: list(bpe.encode(word).ids))  # no token spans a space
        require("<|startoftext|>" in ids and "<|endoftext|>" in ids, f"{source}: not CLIP's tokenizer")
        self.definition, self.size = definition, len(ids)
        self.start, self.end = ids["<|startoftext|>"], ids["<|endoftext|>"]

    def __reduce__(self) -> tuple[type, tuple[str, str]]:  # for workers that are spawned
        return ClipTokenizer, (self.definition, "tokenizer")

    def encode(self, text: str) -> list[int]:
        """The ids, without those of the start and the end."""
        require_short(text, reprlib.repr(text))
        if not (text.isascii() and text.isprintable()) or "&" in text:  # else there is nothing for slow ftfy to mend
            text = html.unescape(html.unescape(self._ftfy.fix_text(text)))
        return [token for word in text.lower().split() for token in self._word_ids(word)]


class PackedTexts(NamedTuple):
    """For a causal transformer: R rows of L tokens, in each of which up to E texts end."""

    tokens: Tensor  # (R, L)
    positions: Tensor  # (R, L) of each token within its text
    visible: Tensor  # (R, L, L) what each token attends to: itself and those before it in its text
    ends: Tensor  # (R, E) where the row's texts end; padded with 0
    order: Tensor  # each text's place among the R x E ends

    def take(self, rows: Tensor) -> "PackedTexts":
        return PackedTexts(self.tokens[rows], self.positions[rows], self.visible[rows], self.ends[rows], self.order)


def pack_texts(texts: Sequence[tuple[int, ...]], row_length: int) -> PackedTexts:
    """Texts lie end to end in sorted order. Each leaves out the beginning that it shares with the one before it."""
    length, places = max([row_length, *map(len, texts)]), {}
    rows: list[list[tuple[int, int]]] = [[]]  # of (position, token)
    row_ends: list[list[int]] = [[]]
    for before, text in itertools.pairwise([(), *sorted(set(texts))]):
        shared = next((n for n, token in enumerate(before) if token != text[n]), len(before))
        if len(rows[-1]) + len(text) - shared > length:
            shared = 0
            rows.append([])
            row_ends.append([])
        rows[-1] += enumerate(text[shared:], shared)
        places[text] = len(rows) - 1, len(row_ends[-1])
        row_ends[-1].append(len(rows[-1]) - 1)
    length, most_ends = length if len(rows) > 1 else len(rows[0]) or 1, max(map(len, row_ends))
    positions, tokens = np.array([row + [(0, 0)] * (length - len(row)) for row in rows]).transpose(2, 0, 1).copy()
    ends = np.array([own + [0] * (most_ends - len(own)) for own in row_ends], np.int64)
    # A token is seen until another takes its position, or an earlier one.
    is_replaced = np.logical_or.accumulate(np.tril(positions[:, :, None] <= positions[:, None], -1), axis=1)
    order = np.array([places[text][0] * most_ends + places[text][1] for text in texts], np.int64)
    return PackedTexts(*map(torch.from_numpy, (tokens, positions, np.tril(~is_replaced), ends, order)))


def load_tokenizer(
    asked: str, checkpoint: Mapping[str, Any], source: object, backbone: str = OPENAI_CLIP
) -> ClipTokenizer:
    """The one that is asked for; else our checkpoint's own, the one beside the weights or the backbone, or OpenAI's."""
    if is_ours(checkpoint) and asked in ("", checkpoint["config"]["tokenizer"]):
        return ClipTokenizer(checkpoint["tokenizer"], source)
    origin = Path(str(source if "config.json" in checkpoint else backbone)).expanduser()
    beside = (origin.parent if origin.is_file() else origin) / "tokenizer.json"
    default = beside if beside.is_file() else OPENAI_CLIP if origin.exists() else origin
    with blame("tokenizer", UserError):
        path = find_pretrained(asked or default, "tokenizer.json")
        return ClipTokenizer(read_text(path), path)


def read_templates(key: str, value: str) -> list[str]:
    """A config's text with {} for a name, or those in the file that it names."""
    if "{}" in value:
        return [value]
    path = or_shipped(Path(value).expanduser(), value)
    require(os.path.isfile(path), f"{key}: {value!r} has no {{}} for the name, and is no file")
    lines = [(source, line) for source, line in read_lines(path) if not line.startswith("#")]
    require(lines, f"{path}: holds no templates")
    for source, line in lines:
        require("{}" in line, f"{source}: has no {{}} for the class's name")
    return [line for _, line in lines]


# ---------------------------------------------------------------------------------------------------------------------
# The run


class Run(typing.Generic[ConfigT]):
    """One launch of a script, as a context manager: its config, folder, starting checkpoint, device and precision."""

    def __init__(self, schema: type[ConfigT], args: argparse.Namespace) -> None:
        self._request = schema, args
        self.training, self.script = not (args.eval or args.predict), Path(inspect.getfile(schema))
        self.signal = 0  # the first that has come
        self.signals_wait = False  # while there are steps to save; otherwise a signal ends the run at once

    @classmethod
    def for_loading(cls, schema: type[ConfigT], weights: str | Path, config: str | Path, opts: Sequence[str]) -> Self:
        """Enough of a run to build its model on the CPU. It joins no process, catches no signal and writes no file."""
        flags = ["--eval", f"--weights={weights}", *(f"--opts={opt}" for opt in opts)]
        run = cls(schema, argument_parser(schema, None).parse_args(flags + [f"--config={config}"] * bool(config)))
        run._read_request(*run._request)
        run.device = torch.device("cpu")
        return run

    def _read_request(self, schema: type[ConfigT], args: argparse.Namespace) -> None:
        given, pretrained = args.resume or args.weights, schema.is_pretrained
        for path in args.predict or ():
            require(os.path.exists(path), f"{path}: no such file")
        require(args.config or given or args.output, "give --config FILE; --help lists the options")
        if args.output or args.config:
            self.output: Path = args.output or Path("runs", args.config.stem)
        else:
            self.output = args.resume.parent if args.resume else Path("runs", given.resolve().parent.name)
        last = self.output / "last.pt"
        # A launcher that repeats the command must not rewind to the same --resume each time.
        is_repeat = any(os.environ.get(f"{name}_RESTART_COUNT", "0") != "0" for name in ("SLURM", "TORCHELASTIC"))
        resume = last if last.exists() and (not args.resume or (is_repeat and self.training)) else args.resume
        self.resuming = bool(self.training and resume)
        self.weights: Path | None = resume if self.resuming else args.weights or resume
        usable = self.training or self.weights or pretrained
        require(usable, f"there are no weights to use: give --weights FILE ({last} is absent)")
        if self.weights and args.eval and not args.output and last.exists():  # the run there keeps its metrics.json
            self.output /= f"eval_{self.weights.stem}"
        read = read_pretrained if pretrained else read_checkpoint
        self.checkpoint = read(self.weights) if self.weights else {}
        saved = self.checkpoint["config"] if is_ours(self.checkpoint) else None
        require(saved or not self.resuming, f"{resume}: not one of our runs; start from it with --weights")
        require(saved or args.config, "--config is needed, unless --weights or --resume is one of our checkpoints")
        foreign = ", ".join(sorted((saved or {}).keys() - typing.get_type_hints(schema))[:3])
        is_needed = self.resuming or not args.config
        require(not (foreign and is_needed), f"{self.weights}: is another script's, with keys such as {foreign}")
        self.cfg = load_config(schema, args.config, args.opts, saved)
        self.started_from = self.checkpoint.get("started_from")
        if args.weights:  # a hub id stays as it is
            self.started_from = str(args.weights.resolve() if args.weights.exists() else args.weights)
        if self.resuming:
            self._require_same_run(self.checkpoint, resume)

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as self.cleanup:
            for number in STOP_SIGNALS:
                self.cleanup.callback(signal.signal, number, signal.getsignal(number))
            if "TORCHELASTIC_RUN_ID" in os.environ:  # or a killed torchrun would leave its ranks training
                signal_when_orphaned(signal.SIGTERM)
            self.cleanup.callback(lambda: dist.destroy_process_group() if dist.is_initialized() else None)
            self.peers = self.cleanup.enter_context(Peers(detect_launch(os.environ)))
            self.cleanup.push(self._conclude)
            for number in STOP_SIGNALS:
                signal.signal(number, self._catch_signal)
            self._read_request(*self._request)
            self.device = init_distributed(self.cfg.device, self.peers)
            self.cleanup.callback(_kill_workers)
            self.cleanup.enter_context(lost_exits_repeated())
            cpus = tune_process(self.device, self.cfg.precision)
            # On a CPU the model needs the cores, and loading is a small part of a step.
            spare_cpus = min(cpus - 1, 16) if self.device.type == "cuda" else cpus // 8
            self.workers = spare_cpus if self.cfg.workers == "auto" else self.cfg.workers
            self.dtype = choose_precision(self.cfg.precision, self.device)
            if is_main_process():
                with blame(self.output, OSError):
                    self.output.mkdir(parents=True, exist_ok=True)
                    require(os.access(self.output, os.W_OK), f"{self.output}: cannot be written to")
                    if self.training:
                        self._claim_folder()
            torch.manual_seed(self.cfg.seed)
            self.cleanup = self.cleanup.pop_all()
        return self

    def __exit__(self, *exception: Any) -> None:
        self.signals_wait = True
        self.cleanup.__exit__(*exception)

    def _catch_signal(self, number: int, _: object) -> None:
        is_second_ctrl_c = number == self.signal == signal.SIGINT
        self.signal = self.signal or number
        if is_second_ctrl_c or not self.signals_wait:
            self.exit_if_signalled()

    def exit_if_signalled(self) -> None:
        if self.signal:
            self.signals_wait = True  # launchers send several, which must not disturb the exit
            sys.exit(128 + self.signal)

    def _conclude(self, _: object, error: BaseException | None, __: object) -> None:
        # Only after USR1, since scancel sends TERM too.
        is_interrupted = isinstance(error, SystemExit) and self.signal == signal.SIGUSR1
        if is_interrupted and self.training and "SLURM_JOB_ID" in os.environ and self.peers.has_last_word():
            requeue(os.environ)
        cause = f"{type(error).__name__}: {error}".strip() if isinstance(error, RuntimeError | MemoryError) else ""
        if re.search(OUT_OF_MEMORY, cause) and hasattr(self, "workers"):
            place = " in /dev/shm (Docker's --shm-size)" * bool(re.search("shared memory|/torch_", cause))
            sizes = f"micro_batch_size (now {self.cfg.micro_batch_size}) or, for the host's, workers ({self.workers})"
            found = next(line for line in cause.splitlines() if re.search(OUT_OF_MEMORY, line))
            raise UserError(f"out of memory{place}; lower {sizes}. {found:.200}")

    def _claim_folder(self) -> None:
        lock = self.cleanup.enter_context((self.output / ".lock").open("w"))
        try:
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise UserError(f"{self.output}: another run is training here; choose another --output") from None
        except OSError as error:
            print0(f"{self.output} cannot be locked ({error.strerror}): start no second run in it")
        present = [path for name in ("last.pt", "best_*.pt", "step_*.pt") for path in self.output.glob(name)]
        if present and present[0] != self.weights:
            self._require_same_run(read_checkpoint(present[0]), present[0])
        for torn in self.output.glob(".*.pt.partial"):
            torn.unlink()

    def _require_same_run(self, checkpoint: Mapping[str, Any], path: Path | None) -> None:
        require(is_ours(checkpoint), f"{path}: not one of our runs; choose another --output")
        then = checkpoint["config"] | {"--weights": checkpoint["started_from"]}
        now = vars(self.cfg) | {"--weights": self.started_from}
        changed = [key for key in then if key not in self.cfg.free_keys() and then[key] != now.get(key)]
        listed = ", ".join(f"{key} ({then[key]!s:.60} -> {now.get(key)!s:.60})" for key in changed)
        require(not changed, f"{path} is from a run with another {listed}; give this run its own --output")

    def require_as_trained(self, *keys: str) -> None:
        """If the weights are ours, these keys must have the values that they were trained with."""
        for key in keys if is_ours(self.checkpoint) else ():
            then = self.checkpoint["config"][key]
            require(getattr(self.cfg, key) == then, f"{key}: {self.weights} was trained with {then}")

    def chosen_checkpoint(self) -> dict[str, Any]:
        """The checkpoint, with the average as its `model` if that earned the file its name."""
        is_average = self.checkpoint.get("best_for", "").startswith("ema_") and not self.resuming
        return self.checkpoint | {"model": self.checkpoint["ema"]} if is_average else self.checkpoint

    def weights_saw_data(self) -> bool:
        """Whether the weights were trained on this launch's `data` folder."""
        return self.checkpoint.get("data_path") == str(self.cfg.data_path.resolve())

    def describe(self) -> None:
        """Write down what ran. Scoring leaves a training run's description alone."""
        if not is_main_process() or (not self.training and (self.output / "log.jsonl").exists()):
            return
        git = ["git", "-C", str(self.script.parent), "describe", "--always", "--dirty"]
        cpu_name = torch.cpu.get_capabilities().get("cpu_name")
        environment = {
            "command": sys.argv,
            "commit": shutil.which("git") and subprocess.run(git, capture_output=True, text=True).stdout.strip(),
            "python": platform.python_version(),
            **{module.__name__: str(module.__version__) for module in (torch, np, Image)},
            "platform": platform.platform(),
            "device": torch.cuda.get_device_name() if self.device.type == "cuda" else cpu_name,
            "processes": get_world_size(),
            "threads": torch.get_num_threads(),
            "workers": self.workers,
            "precision": str(self.dtype),
        }
        write_text(self.output / "environment.json", to_json(environment, indent=1))
        write_text(self.output / "config.yml", yaml.safe_dump(vars(self.cfg), sort_keys=False, default_flow_style=None))
        for source in (self.script, Path(__file__)):
            if source.parent.resolve() != self.output.resolve():
                write_text(self.output / source.name, read_text(source))

    def scoring(self, auto: torch.dtype = torch.float32) -> contextlib.AbstractContextManager[None]:
        """Under `precision: auto` in fp32, since half precision moves the digits of a published score."""
        return scoring(self.device, auto if self.cfg.precision == "auto" else self.dtype)

    def test_batches(
        self, dataset: Any, unreadable: dict[int, str] | None = None, size: int | None = None
    ) -> Iterator[list[Any]]:
        """On the device. The ranks' batches, in order, cover the dataset exactly once.

        Given `unreadable`, samples that cannot be read are left out. At the end it holds the reasons of all ranks.
        """
        keys = [(0, list(indices)) for indices in own_batches(range(len(dataset)), size or self.cfg.micro_batch_size)]
        batches = load_batches(dataset, keys, self.cfg.seed, min(self.workers, len(keys)), self.device, unreadable)
        for batch in progress_bar(batches, total=len(keys), desc="scoring"):
            if batch is not None:
                yield to_device(batch, self.device)
        if unreadable is not None:
            unreadable.update(itertools.chain(*gather_objects(list(unreadable.items()))))

    def write_metrics(self, scores: Mapping[str, float]) -> None:
        if is_main_process():
            write_text(self.output / "metrics.json", to_json(scores, indent=1))

    def write_predictions(self, predictions: Sequence[Mapping[str, Any]]) -> None:
        if is_main_process():
            write_text(self.output / "predictions.json", to_json(predictions, indent=1))
            print0(f"wrote predictions.json in {self.output}")

    def picture_path(self, kind: str, number: int, source: Path) -> Path:
        """For the input of that number to --predict."""
        return self.output / f"{kind}_{number}_{source.stem[:50]}.png"


class Log(MetricLogger):
    """A training run's log: the terminal, log.txt, log.jsonl and the mirrors. It continues from a checkpoint's step."""

    def __init__(self, run: Run, step: int, scored_step: int) -> None:
        super().__init__(log_file=run.output / "log.txt")
        self.path = run.output / "log.jsonl"
        self._mirrors: list[Callable[[dict[str, float], int], object]] = []
        self._skipped_in_a_row, self._seconds_logged, self._waited_logged = 0, 0.0, 0.0
        self._interval, self._norms = MetricLogger(), SmoothedValue(window_size=None)
        if not is_main_process():
            return
        # What follows the checkpoint will be logged again. The piece after the last newline is empty or torn.
        with blame(self.path, ValueError):
            rows = [json.loads(line) for line in read_text(self.path).split("\n")[:-1]] if self.path.exists() else []
        kept = [row for row in rows if row["step"] <= (step if "samples_per_s" in row else scored_step)]
        write_text(self.path, "".join(map(to_json, kept)))
        if run.cfg.tensorboard:
            import_optional("tensorboard", "tensorboard=true")
            from torch.utils.tensorboard import SummaryWriter

            board = run.cleanup.enter_context(SummaryWriter(run.output / "tensorboard", purge_step=step + 1))
            self._mirrors.append(lambda values, step: [board.add_scalar(*pair, step) for pair in values.items()])
            self._mirrors.append(lambda *_: board.flush())  # or a killed run would lose two minutes
        if run.cfg.wandb:  # each launch is a run in one group, since W&B cannot take steps back
            project, group = os.environ.get("WANDB_PROJECT", run.script.stem), run.output.resolve().name
            wandb = import_optional("wandb", "wandb=true")
            session = wandb.init(project=project, group=group, dir=run.output, config=vars(run.cfg))
            run.cleanup.callback(session.finish)
            self._mirrors.append(lambda values, step: session.log(values, step=step))

    def update(self, n: float = 1, **values: float | Tensor) -> None:
        for name in RATES:
            if name in values and name not in self.meters:
                self.add_meter(name, SmoothedValue(1, "{value:.3g}"))
        super().update(n, **values)
        self._interval.update(n, **values)
        if "grad_norm" in values:
            self._norms.update(values["grad_norm"])

    def write(self, step: int, epoch: int, values: dict[str, float]) -> None:
        if is_main_process():
            with blame(self.path, OSError), self.path.open("a") as file:
                file.write(to_json({"step": step, "epoch": epoch + 1, **values}))
            for mirror in self._mirrors:
                mirror(values, step)

    def write_interval(self, step: int, epoch: int, samples: int) -> None:
        """Write all ranks' means since the last call."""
        self._interval.synchronize_between_processes()
        means = {name: meter.global_avg for name, meter in self._interval.meters.items()}
        # Read after that wait for the device, which belongs to these steps. Evaluations are not counted.
        seconds, waited = self.step_time.total + time.perf_counter() - self._step_began, self.data_time.total
        times = {
            "samples_per_s": samples / (seconds - self._seconds_logged),
            "data_wait_s": waited - self._waited_logged,
        }
        self._seconds_logged, self._waited_logged = seconds, waited
        rates = {name: meter.value for name, meter in self._interval.meters.items() if name in RATES}
        self.write(step, epoch, means | rates | times)
        self._interval = MetricLogger()

    def report_skipped(self, step: int, epoch: int) -> None:
        """Name the steps since the last call that were not finite, and end the run if that persists."""
        norms, self._norms = self._norms.values, SmoothedValue(window_size=None)
        for number, norm in enumerate(norms, step - len(norms) + 1):
            self._skipped_in_a_row = 0 if math.isfinite(norm) else self._skipped_in_a_row + 1
            if self._skipped_in_a_row:
                self.say(f"step {number} was skipped: its gradient is {norm}")
            if self._skipped_in_a_row == MAX_SKIPPED_IN_A_ROW:
                own = [name for name, meter in self.meters.items() if not math.isfinite(meter.global_avg)]
                names = ", ".join(dict.fromkeys(itertools.chain(*gather_objects(own))))
                where = f"from step {number - MAX_SKIPPED_IN_A_ROW + 1} to {number}, in epoch {epoch + 1}"
                raise UserError(f"not finite {where}: {names}. No weights took those steps; try a lower lr or fp32")


class Progress:
    """Where training stands. It restores that, hands out the batches that are left, and logs and saves on the way.

    for epoch in progress.epochs():
        for micro_batches in progress.steps():
            ...
        if progress.evaluation_due():
            progress.record({prefix: evaluate(own) for prefix, own in progress.scored.items()}, lowest=[["error"]])

    Samples that cannot be read are named and replaced, up to max_unreadable; so many `missing` ones, which the dataset
    has left out, count too. `extra` goes into every checkpoint. Other keywords are Order's.
    """

    def __init__(
        self,
        run: Run,
        dataset: Any,
        model: nn.Module,
        updater: Updater,
        ema: EMA | None = None,
        extra: Mapping[str, Any] | None = None,
        missing: int = 0,
        **ordering: Any,
    ) -> None:
        self.run, self.cfg, self.updater = run, run.cfg, updater
        self.models = {"model": model} | ({"ema": ema.module} if ema else {})
        # By the prefix of their scores. The live model comes last, so an evaluation's files are its own.
        self.scored: dict[str, Any] = ({"ema_": ema.module} if ema else {}) | {"": model}
        self.order = order = Order(len(dataset), run.cfg, get_rank(), get_world_size(), **ordering)
        self.extra, self.missing = extra or {}, missing
        self.unreadable: dict[int, str] = {}  # why, by index; of all ranks, up to the last log line
        self._failures: dict[int, str] = {}  # of this rank, since then
        self.step, self.scored_step = 0, -1
        self.best: dict[str, float] = {}
        if run.resuming:
            self._restore(run.checkpoint)
        run.checkpoint.clear()  # frees its memory
        views = set(gather_objects((self.step, order.samples)))
        require(len(views) == 1, f"the ranks see other files, with (step, samples) {views}: share data and --output")
        self._require_enough_samples()
        # A run saved at the end of an epoch enters it again, without steps, for an evaluation that may be owed.
        self.epoch = max(self.step - 1, 0) // order.steps_per_epoch
        self.total_steps = run.cfg.epochs * order.steps_per_epoch
        pause = self.total_steps if run.cfg.max_steps is None else run.cfg.max_steps
        self.last_step = max(self.step, min(self.total_steps, pause))
        keys = order.micro_batch_indices(self.step, self.last_step)
        ahead = order.micro_batches  # a step starts when all of its micro-batches are there
        self._batches = load_batches(dataset, keys, run.cfg.seed, run.workers, run.device, self._failures, True, ahead)
        run.cleanup.callback(self._batches.close)
        if is_main_process() and self.step < self.last_step:
            self._require_room()
        run.describe()
        self.log = Log(run, self.step, self.scored_step)
        self._logged_step, self._saved_at = self.step, time.monotonic()
        self._stop_signal = 0  # that all ranks have agreed on

    def _require_room(self) -> None:
        """For last.pt, its successor while that is written, one best and the numbered ones. Quotas are not seen."""
        output, disk = self.run.output, shutil.disk_usage(self.run.output)
        moments = 1 if isinstance(self.updater.optimizer, torch.optim.SGD) else 2
        weights = [tensor for model in self.models.values() for tensor in model.state_dict().values()]
        size = sum(tensor.nbytes for tensor in weights + moments * self.updater.parameters)
        count = 3 + min(self.cfg.keep, self.last_step // self.cfg.save_every)
        needed = max(count * size - sum(path.stat().st_size for path in output.glob("*.pt")), size)
        problem = f"has {disk.free / 1e6:.1f} MB free, and {count} checkpoints need {needed / 1e6:.1f} MB more"
        require(needed <= disk.free or not disk.total, f"{output}: {problem}")  # some mounts report no size

    def epochs(self) -> Iterator[int]:
        """The epochs that are left, from 0; the first and last perhaps in part. After a signal the process exits."""
        run, order = self.run, self.order
        self.log.say(
            f"{run.output}: {'resuming' if run.resuming else 'starting'} at step {self.step} of {self.total_steps};"
            f" batch {order.batch_size} over {get_world_size()} process(es) x {order.micro_batches} micro-batch(es);"
            f" {run.device.type}, {str(run.dtype).removeprefix('torch.')}, {run.workers} workers"
        )
        yield self.epoch
        while self.step < self.last_step and not self._stop_signal:
            self.epoch += 1
            yield self.epoch
        outcome = "finished" if self.step >= self.total_steps and not self._stop_signal else "paused"
        self.log.say(f"{outcome} at step {self.step} of {self.total_steps}; the weights are in {run.output}")
        if self._stop_signal:
            run.signal, run.peers.agree_to_exit = self._stop_signal, True
            run.exit_if_signalled()

    def _load_steps(self) -> Iterator[list[MicroBatch]]:
        order = self.order
        tensors: list[Any] = []
        while self.step < min((self.epoch + 1) * order.steps_per_epoch, self.last_step) and not self._stop_signal:
            if not tensors or self.step % order.repeats == 0:
                tensors = [next(self._batches) for _ in order.positions]
            if order.repeats > 1:  # or each of its steps would send it again
                tensors = to_device(tensors, self.run.device)
            whole = len(order.span(self.step))
            sizes = [int((positions < whole).sum()) for positions in order.positions]
            yield list(map(MicroBatch, tensors, sizes, [size / whole for size in sizes], order.rows))

    def _report_unreadable(self) -> None:
        for index, reason in itertools.chain(*gather_objects(list(self._failures.items()))):
            if index not in self.unreadable:
                self.unreadable[index] = reason
                self.log.say(f"unreadable, so others stand in for it ({len(self.unreadable)} so far): {reason}")
        self._failures.clear()

    def _require_enough_samples(self) -> None:
        count, listed = self.missing + len(self.unreadable), self.missing + self.order.samples
        example = "".join(f", such as {reason}" for reason in itertools.islice(reversed(self.unreadable.values()), 1))
        problem = f"max_unreadable is passed: {count} of {listed} training samples are missing or broken{example}"
        require(count <= self.cfg.most_unreadable(listed), problem)

    def _verdict(self) -> str:
        """What follows this step: a signal's number, `save` or `go`. The first rank to get here decides for all."""
        peers, overdue = self.run.peers, time.monotonic() - self._saved_at > SECONDS_BETWEEN_SAVES
        caught = peers.first("signal", int(self.run.signal) or "")
        return peers.first(f"after {self.step}", caught or ("save" if overdue else "go"))

    def steps(self) -> Iterator[list[MicroBatch]]:
        """This rank's micro-batches for each step that is left in the epoch."""
        cfg, header = self.cfg, f"epoch {self.epoch + 1}/{self.cfg.epochs}"
        self.log.meters.clear()  # the means in brackets are the epoch's
        for micro_batches in self.log.log_every(self._load_steps(), cfg.log_every, header, self.step, self.last_step):
            self.run.signals_wait = True
            # Seeded afresh, so that a checkpoint needs no generator states and suits any number of ranks.
            seed_device(self.run.device, cfg.seed, "step", self.step, get_rank())
            yield micro_batches
            self.step += 1
            verdict = self._verdict()
            self._stop_signal = int(verdict) if verdict.isdecimal() else 0
            is_last, is_numbered = self._stop_signal or self.step == self.last_step, self.step % cfg.save_every == 0
            # Saving before an evaluation means that nothing is lost if that fails, or is cut short.
            save_due = is_last or is_numbered or verdict == "save" or self._on_schedule()
            if is_last or self.step % cfg.log_every == 0:
                self._write_interval()
            if save_due or self.step == self._logged_step:
                self.log.report_skipped(self.step, self.epoch)
                self._report_unreadable()
                if is_numbered and cfg.keep:
                    self.save(f"step_{self.step:08d}.pt")
                if save_due:
                    self._save_last()
                self._require_enough_samples()

    def _write_interval(self) -> None:
        steps, self._logged_step = range(self._logged_step, self.step), self.step
        self.log.write_interval(self.step, self.epoch, sum(len(self.order.span(step)) for step in steps))
        for step in steps if is_main_process() else ():  # all ranks have read these verdicts by now
            self.run.peers.store.delete_key(f"after {step + 1}")

    def _on_schedule(self) -> bool:
        period = self.cfg.eval_every * self.order.steps_per_epoch
        return self.step > 0 and (self.step % period == 0 or self.step == self.total_steps)

    def evaluation_due(self) -> bool:
        """Whether to score now. If so, all ranks get rank 0's BatchNorm statistics, which are the ones saved."""
        if (
            self._stop_signal
            or self.scored_step == self.step
            or not (self._on_schedule() or self.step == self.last_step)
        ):
            return False
        self.run.exit_if_signalled()  # during the save
        if get_world_size() > 1:
            for model in self.models.values():
                for buffer in running_statistics(model):
                    dist.broadcast(buffer, 0)
        return True

    def record(
        self,
        by_prefix: Mapping[str, Mapping[str, float]],
        lowest: Sequence[Sequence[str]] = (),
        highest: Sequence[Sequence[str]] = (),
    ) -> None:
        """Log the scores and save. Each group of names that was scored keeps best_<its first>.pt, and best_* scores."""
        prefixes = sorted(by_prefix)
        scores = {prefix + name: value for prefix in prefixes for name, value in by_prefix[prefix].items()}
        groups = [
            (sign, [prefix + name for name in names if name in by_prefix[prefix]])
            for prefix in prefixes
            for sign, names in [*((1, names) for names in lowest), *((-1, names) for names in highest)]
            if names[0] in by_prefix[prefix]
        ]
        shown = [f"{name}: {scores[name]:.3f}" for _, names in groups for name in names]
        self.log.say("  ".join([f"scores at step {self.step}", *shown]))
        winners = []
        for sign, names in groups:
            best = self.best.get(f"best_{names[0]}", sign * math.inf)
            if self._on_schedule() and sign * scores[names[0]] < sign * best:
                self.best |= {f"best_{name}": scores[name] for name in names}
                winners.append(names[0])
            elif math.isinf(best):  # a pause must not change the result, so its score only stands in for a first best
                winners.append(names[0])
        self.run.write_metrics(scores | self.best)
        self.log.write(self.step, self.epoch, scores)
        self.scored_step = self.step
        for name in winners:
            self.save(f"best_{name}.pt", best_for=name)
        if self.step == self.last_step:  # otherwise the next save will do, and a crash before it only scores again
            self._save_last()

    def _save_last(self) -> None:
        self.save("last.pt")
        if is_main_process():  # files past this step stem from before a rewind; they neither count nor go
            numbered = sorted(self.run.output.glob("step_" + 8 * "[0-9]" + ".pt"), reverse=True)
            for path in [path for path in numbered if int(path.stem[5:]) <= self.step][self.cfg.keep :]:
                path.unlink()
        gather_objects(None)  # no rank may end the job while rank 0 writes
        self._saved_at, self.run.signals_wait = time.monotonic(), bool(self._stop_signal)

    def save(self, name: str, **extra: Any) -> None:
        if not is_main_process():
            return
        checkpoint: dict[str, Any] = {
            "format": CHECKPOINT_FORMAT,
            "config": vars(self.cfg),
            "step": self.step,
            "scored_step": self.scored_step,
            "best": self.best,
            "samples": self.order.samples,
            "data_path": str(self.cfg.data_path.resolve()),
            "started_from": self.run.started_from,
            "unreadable": self.unreadable,
            "updater": self.updater.state_dict(),
            **{key: model.state_dict() for key, model in self.models.items()},
            **self.extra,
            **extra,
        }
        for key in self.models:
            if spoilt := [name for name, tensor in checkpoint[key].items() if not tensor.isfinite().all()]:
                raise UserError(f"step {self.step}: {spoilt[0]} is not finite, so nothing is saved; try a lower lr")
        with atomic_write(self.run.output / name) as file:
            torch.save(checkpoint, file)

    def _restore(self, saved: dict[str, Any]) -> None:
        samples, source = self.order.samples, self.run.weights
        require(saved["samples"] == samples, f"data: {samples} training samples, but {source} had {saved['samples']}")
        for name, model in self.models.items():
            load_weights(model, saved[name], source)
        self.updater.load_state_dict(saved["updater"])
        self.step, self.scored_step, self.best = saved["step"], saved["scored_step"], saved["best"]
        self.unreadable = saved.get("unreadable", {})
