"""YAML files and KEY=VALUE overrides, read as the typed fields of a dataclass, the `schema`.

A field is a str, int, float, bool, None, Literal, list or union of those. `Annotated[int, "from 1", test]` adds a
limit: in words, and as a function.
"""

import contextlib
import difflib
import inspect
import itertools
import math
import os
import re
import reprlib
import types
import typing
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import yaml

from formats.errors import UserError, as_user_error, notes, require
from formats.files import CONFIGS, find_config_file
from formats.text import read_text

SchemaT = TypeVar("SchemaT")

MAX_YAML_BYTES = 500_000
MAX_YAML_VALUES = 50_000  # an alias counts as all that it stands for
MAX_YAML_DEPTH = 8
MAX_YAML_FILES = 32  # through _base_
BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


def _convert(value: Any, kind: Any) -> Any:
    """Turn text, or nested lists of text, into the declared type; ValueError if it is not one."""
    origin = typing.get_origin(kind)
    options = typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        for option in options:
            with contextlib.suppress(ValueError):
                return _convert(value, option)
    elif origin is Annotated:
        number_kind, _, is_allowed = options
        number = _convert(value, number_kind)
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


def _describe_type(kind: Any) -> str:
    origin = typing.get_origin(kind)
    parts = [_describe_type(option) for option in typing.get_args(kind)]
    if origin is Annotated:
        return " ".join(parts[:2])
    if origin is list:
        return f"list[{parts[0]}]"
    if origin:
        return " or ".join(parts)
    return kind.__name__.removesuffix("Type") if isinstance(kind, type) else str(kind)


def _parse_yaml(text: str, source: str) -> yaml.Node | None:
    # Nodes keep their line and their text, so YAML 1.1 guesses no types (1e-4 a string, 010 eight, `no` false).
    too_deep = f"{source}: is nested past the limit of {MAX_YAML_DEPTH} levels"
    try:
        root = yaml.compose(text, yaml.BaseLoader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        line = f":{mark.line + 1}" if mark else ""
        raise UserError(f"{source}{line}: not valid YAML: {getattr(error, 'problem', error)}") from None
    except RecursionError:
        raise UserError(too_deep) from None
    pending: list[tuple[Any, int]] = [(root, 0)]
    for node, depth in pending:  # breadth first: the list grows by each node's children
        if isinstance(node, yaml.CollectionNode):
            children = node.value if isinstance(node, yaml.SequenceNode) else itertools.chain(*node.value)
            pending += [(child, depth + 1) for child in children]
        require(depth <= MAX_YAML_DEPTH, too_deep)
        require(len(pending) <= MAX_YAML_VALUES, f"{source}: expands past the limit of {MAX_YAML_VALUES:,} values")
    return root


def _typed_value(schema: type, key: str, value: yaml.Node | str, source: str) -> Any:
    kinds = typing.get_type_hints(schema, include_extras=True)
    if key not in kinds:
        close = difflib.get_close_matches(key.lower(), kinds, n=1)
        hint = f"; did you mean {close[0]}?" if close else ""
        raise UserError(f"{source}: unknown key {key!r}{hint}")
    kind = kinds[key]
    takes_list = any(typing.get_origin(option) is list for option in (kind, *typing.get_args(kind)))
    plain: Any = value
    if takes_list and isinstance(value, str) and value.lstrip().startswith("["):
        plain = _parse_yaml(value, source)
    try:
        if isinstance(plain, yaml.Node):
            plain = yaml.constructor.BaseConstructor().construct_document(plain)
        return _convert(plain, kind)
    except (ValueError, yaml.YAMLError):
        raise UserError(f"{source}: {key}: expected {_describe_type(kind)}, got {reprlib.repr(plain)}") from None


def _read_file(schema: type, path: Path, files_read: list[Path]) -> dict[str, Any]:
    """The keys that a YAML file sets, over those of its `_base_` (a path, or a list of them, relative to the file)."""
    files_read.append(path)
    circular = f"{path}: _base_ leads back to itself, or to over {MAX_YAML_FILES} files"
    require(len(files_read) <= MAX_YAML_FILES, circular)
    with as_user_error(path, OSError):
        require(path.stat().st_size <= MAX_YAML_BYTES, f"{path}: is past a config's limit of {MAX_YAML_BYTES:,} bytes")
    root = _parse_yaml(read_text(path), str(path))
    require(root is None or isinstance(root, yaml.MappingNode), f"{path}: expected lines of `key: value`")
    inherited = {}
    values = {}
    seen = set()
    for key_node, node in root.value if root else []:
        key = key_node.value
        source = f"{path}:{key_node.start_mark.line + 1}"
        require(isinstance(key, str), f"{source}: expected `key: value`")
        require(key not in seen, f"{source}: {key} is given twice")
        seen.add(key)
        if key != "_base_":
            values[key] = _typed_value(schema, key, node, source)
            continue
        for base in node.value if isinstance(node, yaml.SequenceNode) else [node]:
            require(isinstance(base, yaml.ScalarNode), f"{source}: _base_: expected a path or a list of paths")
            inherited.update(_read_file(schema, find_config_file(base.value, ".yml", path.parent), files_read))
    return inherited | values


def load_config(
    schema: type[SchemaT],
    path: str | Path | None,
    opts: Sequence[str] = (),
    saved: Mapping[str, Any] | None = None,
    inherited: Iterable[str] = (),
) -> SchemaT:
    """The defaults, then the file or shipped config (without one, the `saved` values), then KEY=VALUE overrides.

    The `inherited` keys keep their saved values over the file's.
    """
    values = dict(saved or {})
    kept = {key: values[key] for key in inherited if key in values}
    if path:
        path = find_config_file(str(path), ".yml")
        close = difflib.get_close_matches(path.stem, [shipped.stem for shipped in CONFIGS.glob("*.yml")])
        hint = f"; did you mean the shipped {' or '.join(close)}?" if close else ""
        require(os.path.exists(path), f"{path}: no such file{hint}")
        values = _read_file(schema, path, [])
        for key in kept.keys() & values.keys() - {opt.partition("=")[0] for opt in opts}:
            if values[key] != kept[key]:
                notes.warning(f"{key}: {kept[key]!s:.60} as in the checkpoint, not the config's; --opts overrides both")
        values |= kept
    for opt in opts:
        key, equals, text = opt.partition("=")
        require(equals, f"--opts: expected KEY=VALUE, got {opt!r}")
        values[key] = _typed_value(schema, key, text, "--opts")
    return schema(**values)


def config_text(cfg: object) -> str:
    return yaml.safe_dump(vars(cfg), sort_keys=False, default_flow_style=None)


def _class_source(schema: type) -> str:
    """inspect.getsource would parse the whole file, which slows every start."""
    text = read_text(Path(inspect.getfile(schema)))
    return "".join(re.findall(rf"^class {schema.__name__}\b.*?(?=^\S|\Z)", text, re.MULTILINE | re.DOTALL))


def describe_keys(schema: type) -> str:
    """For --help: each key with its default, and the comment beside its field."""
    classes = reversed(schema.__mro__[:-1])  # a subclass's comments replace its base's
    source = "".join(map(_class_source, classes))
    meanings = dict(re.findall(r"^    (\w+): .*?  # (.*)$", source, re.MULTILINE))
    lines = [f"  {f'{key}={value}':26} {meanings.get(key, '')}" for key, value in vars(schema()).items()]
    return "\n".join(["config keys and their defaults:", *lines])
