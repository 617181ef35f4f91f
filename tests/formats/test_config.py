import dataclasses
import importlib
import typing

import pytest
import torch
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

import common
import train_star as star
from formats.config import load_config
from formats.errors import UserError
from tests.conftest import TASKS
from tests.star.support import config


def load(tmp_path, text, *opts):
    path = tmp_path / "recipe.yml"
    path.write_bytes(text.encode())
    return load_config(star.Config, path, opts)


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("lr", "1e-4", 1e-4),
        ("lr", "1", 1.0),
        ("epochs", "010", 10),
        ("data", "2024-01-01", "2024-01-01"),
        ("data", "no", "no"),
        ("data", "3.10", "3.10"),
        ("ema", "Off", False),
        ("max_steps", "None", None),
        ("max_steps", "0", 0),
        ("workers", "3", 3),
        ("compile", "true", True),
        ("precision", "FP32", "fp32"),
        ("milestones", "[1, 08]", [1, 8]),
        ("normaliser", "[[1], [2,3]]", [[1], [2, 3]]),
    ],
)
def test_the_declared_type_decides_in_files_and_overrides(tmp_path, key, text, value):
    for cfg in (load(tmp_path, f"{key}: {text}"), load(tmp_path, "", f"{key}={text}")):
        assert getattr(cfg, key) == value
        assert type(getattr(cfg, key)) is type(value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("lr: 1\nepoch: 3", r"recipe.yml:2: unknown key 'epoch'; did you mean epochs"),
        ("lr: 1\n\nlr: 2", r"recipe.yml:3: lr is given twice"),
        ("epochs: 1.5", r"recipe.yml:1: epochs: expected int from 1, got '1.5'"),
        ("lr: nan", "lr: expected float"),
        ("ema: maybe", "ema: expected bool"),
        ("optimizer: lion", "optimizer: expected adam or adamw or sgd or rmsprop"),
        ("milestones: 3", r"milestones: expected list\[int\]"),
        ("edges: &a [*a]", "nested past"),
        ("lr: [1", "recipe.yml:1: not valid YAML"),
        ("- lr", "expected lines of `key: value`"),
        ("_base_: recipe.yml", "leads back"),
        ("_base_: absent.yml", "absent.yml: No such file"),
        ("batch_size: 0", "recipe.yml:1: batch_size: expected int from 1, got '0'"),
        ("workers: -1", "workers: expected int from 0 or auto"),
        ("max_unreadable: 20", "max_unreadable: expected float from 0 to 1"),
        ("momentum: 1", "momentum: expected float from 0 to below 1"),
        ("input_size: 100", "input_size: expected a multiple of 64"),
        ("points: 5\nedges: [[0, 5]]", r"edges: \[5\] not among the 5 points"),
        ("flip_pairs: [[0, 1], [1, 2]]", "flip_pairs"),
        ("edges: " + "[" * 5000, "recipe.yml"),
    ],
    ids=lambda text: text[:30],
)
def test_mistakes_are_named(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        load(tmp_path, text)


@pytest.mark.parametrize("name", TASKS)
def test_a_script_that_gives_a_shared_key_its_own_default_keeps_its_limits(name):
    schemas = common.RunConfig, importlib.import_module(f"train_{name}").Config
    shared, redefined = (typing.get_type_hints(schema, include_extras=True) for schema in schemas)
    assert {key: redefined[key] for key in shared} == shared


def test_later_sources_win(tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/a.yml").write_text("lr: 1\nseed: 1\nepochs: 1\nkeep: 1")
    (tmp_path / "sub/b.yml").write_text("_base_: a.yml\nseed: 2")
    (tmp_path / "c.yml").write_text("stacks: 2")
    cfg = load(tmp_path, "\ufeffepochs: 3\r\n\r\n_base_: [sub/b.yml, c.yml]\r\nkeep: 3\r\n", "keep=4", "data=a #b=c: d")
    assert (cfg.lr, cfg.seed, cfg.stacks, cfg.epochs, cfg.keep, cfg.data) == (1, 2, 2, 3, 4, "a #b=c: d")


@given(data=st.text(), lr=st.floats(0, 1e30), steps=st.none() | st.integers(0), drops=st.lists(st.integers(0)))
def test_a_written_config_reads_back(tmp_path_factory, data, lr, steps, drops):
    cfg = star.Config(data=data, lr=lr, max_steps=steps, milestones=drops)
    assert load(tmp_path_factory.getbasetemp(), yaml.safe_dump(vars(cfg))) == cfg


KEYS = st.sampled_from([field.name for field in dataclasses.fields(star.Config)])
PIECES = [*"[]{},:-&*!|>#'\"\t\n ", "a", "0", "1", "e", ".", "auto", "true", "null", "nan", "\x00", "é", "<<", "? "]


@settings(max_examples=400)
@given(KEYS, st.lists(st.sampled_from(PIECES), max_size=6).map("".join))
def test_any_value_is_read_and_reads_back_or_is_a_users_mistake(tmp_path_factory, key, text):
    folder = tmp_path_factory.getbasetemp()
    for given_as in ([f"{key}: {text}"], ["", f"{key}={text}"]):
        try:
            cfg = load(folder, *given_as)
        except UserError as error:
            assert key in str(error) or "recipe.yml" in str(error) or "--opts" in str(error) or key == "depth"
        else:
            assert load(folder, yaml.safe_dump(vars(cfg))) == cfg


def test_a_checkpoint_passes_on_its_recipe_but_not_its_hardware(tmp_path):
    saved = vars(config("cofw", "device=cuda", "precision=fp16", "max_steps=3", "fresh=[stem.*]"))
    torch.save({"format": 1, "config": saved, "step": 3, "model": {}, "data_path": "/data"}, tmp_path / "last.pt")
    assert common.read_spec(star.Config, tmp_path / "last.pt").cfg == config("cofw")


@pytest.mark.parametrize("name", TASKS)
def test_help_explains_every_key_and_shared_flag(name, capsys):
    script = importlib.import_module(f"train_{name}")
    with pytest.raises(SystemExit):
        script.main(["--help"])
    lines = capsys.readouterr().out.splitlines()
    for key, default in vars(script.Config()).items():
        start = f"  {key}={default}"
        (line,) = [line for line in lines if line.startswith(start)]
        assert line.removeprefix(start).strip(), key
    flags = {line.split()[0] for line in lines if line.startswith("  --")}
    assert flags >= {"--config", "--opts", "--output", "--weights", "--resume", "--eval", "--predict"}


@pytest.mark.parametrize("name", ["wflw", "300w", "cofw", "lfpw_small", "star_demo"])
def test_shipped_configs_define_a_scheme(name):
    cfg = config(name)
    assert cfg.data and cfg.edges and cfg.flip_pairs and cfg.normaliser
