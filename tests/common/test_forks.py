"""The scripts away from this folder: copied, changed, imported and installed."""

import ast
import importlib
import importlib.metadata
import re
import shutil
import sys

import pytest
import torch
from packaging.requirements import Requirement

from tests.conftest import TASKS
from tests.star.support import tiny_arguments
from tests.support import ENV, ROOT, TORCHRUN, checkpoint, launch, log, metrics

SCRIPTS = [f"train_{name}" for name in TASKS]
ALONE = ENV | {"PYTHONPATH": ""}
MANUAL = (ROOT / "docs/forking.md").read_text()


def block(language, first_line):
    return re.search(rf"```{language}\n({re.escape(first_line)}.*?)```", MANUAL, re.DOTALL)[1]


def apply(diff, source):
    for hunk in diff.split("@@\n")[1:]:
        old, new = ("".join(line[1:] for line in hunk.splitlines(True) if line[0] != other) for other in "+-")
        assert source.count(old) == 1
        source = source.replace(old, new)
    return source


def test_a_copy_with_the_manuals_change_trains(task, tmp_path):
    script = f"train_{task.name}.py"
    shutil.copytree(ROOT / "configs", tmp_path / "configs")
    shutil.copy(ROOT / "common.py", tmp_path)
    (tmp_path / script).write_text(apply(block("diff", f"--- {script}"), (ROOT / script).read_text()))
    arguments = [part.replace(f"{ROOT}/configs", "configs") for part in task.arguments("run", "max_steps=2")]
    launch(sys.executable, script, *arguments, cwd=tmp_path, env=ALONE)
    changed, plain = log(tmp_path / "run")[0], log(task.unbroken(ranks=1))[0]
    (part,) = changed.keys() - plain.keys()
    assert changed[part] != 0 and changed["loss"] == pytest.approx(plain["loss"] + changed[part], rel=1e-5)
    assert changed["grad_norm"] != plain["grad_norm"]
    assert checkpoint(tmp_path / "run")["step"] == 2 and metrics(tmp_path / "run")


@pytest.fixture(scope="module")
def core_only(tmp_path_factory):
    """How to start a Python that finds the five core packages, what they require, and nothing else."""
    site, wanted = tmp_path_factory.mktemp("site"), ["torch", "torchvision", "numpy", "pyyaml", "tqdm"]
    for name in wanted:  # which grows by their requirements
        package = importlib.metadata.distribution(name)
        needs = [own for own in map(Requirement, package.requires or []) if not own.marker or own.marker.evaluate()]
        wanted += [own.name for own in needs if own.name not in wanted]
        for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (site / top).exists():
                (site / top).symlink_to(package.locate_file(top))
    return lambda *command, **options: launch(
        sys.executable, "-S", *command, env=ENV | {"PYTHONPATH": f"{site}:{ROOT}"}, **options
    )


def test_star_needs_only_the_core_packages(core_only, drawn, tmp_path):
    core_only(ROOT / "train_star.py", *tiny_arguments(drawn, tmp_path, "max_steps=2"))
    assert checkpoint(tmp_path)["step"] == 2


@pytest.mark.parametrize(("name", "package"), [("groupvit", "tokenizers"), ("visdial", "h5py")])
def test_a_missing_format_library_is_named(core_only, tasks, tmp_path, name, package):
    (line,) = core_only(ROOT / f"train_{name}.py", *tasks(name).arguments(tmp_path), status=2).stderr.splitlines()
    assert f"pip install {package}" in line


def test_importing_does_nothing(core_only, tmp_path):
    code = f"""
import os, random, signal, threading, numpy, torch
def state():
    switches = torch.get_num_threads(), torch.backends.cudnn.benchmark, torch.is_grad_enabled()
    generators = random.getstate(), str(numpy.random.get_state()), torch.get_rng_state().tolist()
    return switches, generators, dict(os.environ), list(map(signal.getsignal, range(1, 16))), threading.active_count()
before = state()
import demo, {", ".join(SCRIPTS)}
assert state() == before"""
    done = core_only("-c", code, cwd=tmp_path)
    assert (done.stdout, done.stderr, list(tmp_path.iterdir())) == ("", "", [])


def test_the_manuals_three_lines_load_a_trained_model(task, tmp_path, monkeypatch):
    run, lines, names = task.unbroken(ranks=1), block("python", "import train_star"), {}
    monkeypatch.chdir(tmp_path)
    exec(lines.replace("train_star", f"train_{task.name}").replace("runs/star_demo", str(run)), names)
    assert len(lines.splitlines()) == 3 and not names["model"].training and not list(tmp_path.iterdir())
    torch.testing.assert_close(names["model"].state_dict(), checkpoint(run)["model"], rtol=0, atol=0)


def test_the_scripts_have_the_same_parts_in_the_same_order():
    parts = re.findall(r"`(\w+)[`(]", "".join(re.findall(r"^\| [^|]+ \| (`.*?) \|", MANUAL, re.MULTILINE)))
    assert len(parts) > 10
    for name in SCRIPTS:
        body = ast.parse((ROOT / f"{name}.py").read_text()).body
        defined = [node.targets[0] if isinstance(node, ast.Assign) else node for node in body]
        names = [getattr(node, "name", None) or getattr(node, "id", None) for node in defined]
        assert [own for own in names if own in parts] == parts, name


def test_an_installed_wheel_finds_its_configs_by_name(drawn, tmp_path):
    source, site, work = (tmp_path / name for name in ("source", "site", "work"))
    shutil.copytree(ROOT / "configs", source / "configs")
    for path in [*ROOT.glob("*.py"), *(ROOT / name for name in ("pyproject.toml", "requirements.txt", "README.md"))]:
        shutil.copy(path, source)
    launch(
        sys.executable, "-m", "pip", "install", "--no-index", "--no-deps", "--no-build-isolation", "-t", site, source
    )
    shipped, own = (
        {str(p.relative_to(at)) for p in at.rglob("*.*")}
        for at in (site / "single_file_vision_configs", ROOT / "configs")
    )
    assert shipped == own
    (site / "configs").mkdir()  # another package's
    work.mkdir()
    opts = tiny_arguments(drawn, "", "max_steps=2")[4:]
    launch(*TORCHRUN, "-m", "train_star", "--config", "wflw", *opts, cwd=work, env=ENV | {"PYTHONPATH": str(site)})
    assert checkpoint(work / "runs/wflw")["step"] == 2
