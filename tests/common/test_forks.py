"""The scripts away from this folder: copied, changed, imported and installed."""

import ast
import importlib
import importlib.metadata
import json
import re
import shutil
import sys

import pytest
import torch
from packaging.requirements import Requirement

from tests.conftest import TASKS
from tests.star.support import config, read_faces, tiny_arguments
from tests.support import ENV, ROOT, TORCHRUN, assert_same_run, checkpoint, launch, log, metrics

SCRIPTS = [f"train_{name}" for name in TASKS]
ALONE = ENV | {"PYTHONPATH": ""}
MANUAL = (ROOT / "docs/forking.md").read_text()


def block(section, language, first_line):
    """The manual's first such block of code from that heading on."""
    pattern = rf"## {section}\n.*?```{language}\n({re.escape(first_line)}.*?)```"
    return re.search(pattern, MANUAL, re.DOTALL)[1]


def apply(diff, source):
    for hunk in diff.split("@@\n")[1:]:
        old, new = ("".join(line[1:] for line in hunk.splitlines(True) if line[0] != other) for other in "+-")
        assert source.count(old) == 1
        source = source.replace(old, new)
    return source


def changed_copy(section, task, folder):
    script = f"train_{task.name}.py"
    (folder / script).write_text(apply(block(section, "diff", f"--- {script}"), (ROOT / script).read_text()))
    return folder


@pytest.mark.thorough
def test_the_files_that_the_manual_names_are_a_whole_fork(task, tmp_path):
    script = f"train_{task.name}.py"
    for name in ("configs", "formats"):
        shutil.copytree(ROOT / name, tmp_path / name)
    for name in ("common.py", script):
        shutil.copy(ROOT / name, tmp_path)
    arguments = [part.replace(f"{ROOT}/configs", "configs") for part in task.arguments("run")]
    launch(sys.executable, script, *arguments, cwd=tmp_path, env=ALONE)
    assert_same_run(tmp_path / "run", task.unbroken(ranks=1))


def test_the_manuals_dataset_gives_the_run_that_wflws_layout_gives(tasks, tmp_path):
    task = tasks("star")
    for split in ("train", "test"):
        faces = read_faces(config("wflw", f"data={task.data}"), split)
        rows = [{"image": shutil.copy(face.path, tmp_path), "points": face.points.tolist()} for face in faces]
        (tmp_path / f"{split}.json").write_text(json.dumps(rows))
    task.start(tmp_path / "run", f"data={tmp_path}", source=changed_copy("Add a dataset", task, tmp_path)).end()
    assert metrics(tmp_path / "run")["nme"] == metrics(task.unbroken(ranks=1))["nme"]


def test_the_manuals_backbone_trains_in_front_of_trained_stacks(tasks, tmp_path):
    task = tasks("star")
    trained = task.unbroken(ranks=1)
    options = {"flags": ["--weights", trained / "last.pt"], "source": changed_copy("Swap the backbone", task, tmp_path)}
    task.start(tmp_path / "run", "fresh=[stem.*]", "lr=0", "max_steps=2", **options).end()
    state = checkpoint(tmp_path / "run")["model"]
    assert state["stem.0.weight"].shape == (64, 3, 7, 7)
    assert torch.equal(state["stacks.1.conv.weight"], checkpoint(trained)["model"]["stacks.1.conv.weight"])


def test_the_manuals_loss_trains(task, tmp_path):
    task.start(tmp_path / "run", "max_steps=2", source=changed_copy("A new loss in each", task, tmp_path)).end()
    changed = log(tmp_path / "run")[0]
    plain = log(task.unbroken(ranks=1))[0]
    (part,) = changed.keys() - plain.keys()
    assert changed[part] != 0 and changed["loss"] == pytest.approx(plain["loss"] + changed[part], rel=1e-5)
    assert changed["grad_norm"] != plain["grad_norm"]
    assert checkpoint(tmp_path / "run")["step"] == 2 and metrics(tmp_path / "run")


@pytest.fixture(scope="module")
def core_only(tmp_path_factory):
    """How to start a Python that finds the five core packages, what they require, and nothing else."""
    site = tmp_path_factory.mktemp("site")
    wanted = ["torch", "torchvision", "numpy", "pyyaml", "tqdm"]
    for name in wanted:  # which grows by their requirements
        package = importlib.metadata.distribution(name)
        needs = [need for need in map(Requirement, package.requires or []) if not need.marker or need.marker.evaluate()]
        wanted += [need.name for need in needs if need.name not in wanted]
        for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (site / top).exists():
                (site / top).symlink_to(package.locate_file(top))
    return lambda *command, **options: launch(
        sys.executable, "-S", *command, env=ENV | {"PYTHONPATH": f"{site}:{ROOT}"}, **options
    )


def test_star_needs_only_the_core_packages(core_only, drawn, tmp_path):
    core_only(ROOT / "train_star.py", *tiny_arguments(drawn, tmp_path, "max_steps=2"))
    assert checkpoint(tmp_path)["step"] == 2


@pytest.mark.thorough
@pytest.mark.parametrize(("name", "package"), [("groupvit", "tokenizers"), ("visdial", "h5py")])
def test_a_missing_format_library_is_named(core_only, tasks, tmp_path, name, package):
    (line,) = core_only(ROOT / f"train_{name}.py", *tasks(name).arguments(tmp_path), status=2).stderr.splitlines()
    assert f"pip install {package}" in line


def test_imports_only_go_down():
    """From tools to the demo, the scripts, common.py and formats/. No script imports another."""
    levels = {"formats": 0, "common": 1, **dict.fromkeys(SCRIPTS, 2), "demo": 3, "tools": 4}
    for path in [*ROOT.glob("*.py"), *ROOT.glob("formats/*.py")]:
        importer = path.relative_to(ROOT).parts[0].removesuffix(".py")
        imported = set(re.findall(r"^ *(?:from|import) (\w+)", path.read_text(), re.MULTILINE)) - {importer}
        assert all(levels[name] < levels[importer] for name in imported & levels.keys()), path


@pytest.mark.thorough
def test_importing_does_nothing(core_only, tmp_path):
    code = f"""
import os, random, signal, threading, numpy, torch, torchvision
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
    run = task.unbroken(ranks=1)
    lines = block("In a notebook", "python", "import train_star")
    names = {}
    monkeypatch.chdir(tmp_path)
    exec(lines.replace("train_star", f"train_{task.name}").replace("runs/star_demo", str(run)), names)
    assert len(lines.splitlines()) == 3 and not names["model"].training and not list(tmp_path.iterdir())
    torch.testing.assert_close(names["model"].state_dict(), checkpoint(run)["model"], rtol=0, atol=0)


def test_the_scripts_have_the_same_parts_in_the_same_order():
    table = MANUAL[: MANUAL.index("| Class |")]
    parts = re.findall(r"`(\w+)`", "".join(re.findall(r"^\| [^|]+ \| (`.*?) \|", table, re.MULTILINE)))
    assert len(parts) > 10
    for name in SCRIPTS:
        body = ast.parse((ROOT / f"{name}.py").read_text()).body
        defined = [node.targets[0] if isinstance(node, ast.Assign) else node for node in body]
        names = [getattr(node, "name", None) or getattr(node, "id", None) for node in defined]
        assert [part for part in names if part in parts] == parts, name


@pytest.mark.thorough
def test_an_installed_wheel_finds_its_configs_by_name(drawn, tmp_path):
    source, site, work = (tmp_path / name for name in ("source", "site", "work"))
    for name in ("configs", "formats", "tools"):
        shutil.copytree(ROOT / name, source / name)
    for path in [*ROOT.glob("*.py"), *(ROOT / name for name in ("pyproject.toml", "requirements.txt", "README.md"))]:
        shutil.copy(path, source)
    launch(
        sys.executable, "-m", "pip", "install", "--no-index", "--no-deps", "--no-build-isolation", "-t", site, source
    )
    shipped, expected = (
        {str(p.relative_to(at)) for p in at.rglob("*.*")}
        for at in (site / "single_file_vision_configs", ROOT / "configs")
    )
    assert shipped == expected
    for package in ("formats", "tools"):
        assert {path.relative_to(site) for path in site.glob(f"{package}/**/*.py")} == {
            path.relative_to(ROOT) for path in ROOT.glob(f"{package}/**/*.py")
        }
    (site / "configs").mkdir()  # another package's
    work.mkdir()
    opts = tiny_arguments(drawn, "", "max_steps=2")[4:]
    launch(*TORCHRUN, "-m", "train_star", "--config", "wflw", *opts, cwd=work, env=ENV | {"PYTHONPATH": str(site)})
    assert checkpoint(work / "runs/wflw")["step"] == 2
