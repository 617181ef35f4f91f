import dataclasses
import functools
import gc
import importlib
import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

import demo
from tests.jobs import Job

# Two test processes share the cores, and more threads than cores spin for each other.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="also the long runs, and faults and scale at full size")


def pytest_collection_finish():
    gc.freeze()  # the imported modules, which each collection would go through again


def pytest_runtest_setup(item):
    if item.get_closest_marker("thorough") and not item.config.getoption("thorough"):
        pytest.skip("takes minutes; give --thorough")


@pytest.fixture(scope="session")
def thorough(request):
    return request.config.getoption("thorough")


@pytest.fixture(autouse=True)
def exact_floats():
    """A run in this process turns denormals off, and Hypothesis then refuses to draw floats."""
    torch.set_flush_denormal(False)


@pytest.fixture(scope="session")
def drawn(tmp_path_factory):
    """21 training and 7 test faces in WFLW's layout: numbers that no batch or world size divides."""
    folder = tmp_path_factory.mktemp("drawn") / "WFLW"
    demo.write_faces(folder, train=21, test=7)
    return folder


@pytest.fixture(scope="session")
def clips(tmp_path_factory):
    """18 training and 12 test videos in a folder per class, with a tiny untrained CLIP and its tokenizer."""
    folder = tmp_path_factory.mktemp("drawn") / "clips"
    demo.write_clips(folder, train=3, test=2)
    return folder


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    """28 captioned scenes in four shards, and 7 images for each of GroupViT's evaluations."""
    folder = tmp_path_factory.mktemp("drawn") / "scenes"
    demo.write_scenes(folder, train=28, test=7)
    return folder


@pytest.fixture(scope="session")
def dialogs(tmp_path_factory):
    """11 training, 5 val and 7 test dialogs in VisDial's files; three of the first have dense annotations."""
    folder = tmp_path_factory.mktemp("drawn") / "dialogs"
    demo.write_dialogs(folder, train=11, val=5, test=7)
    return folder


# For each script: the fixture with its data, and its steps in an epoch.
TASKS = {"star": ("drawn", 5), "video_clip": ("clips", 2), "groupvit": ("scenes", 3), "visdial": ("dialogs", 20)}


@dataclasses.dataclass(frozen=True)
class Task:
    """A script with a tiny model and an average of it, for the tests that all four must pass."""

    name: str
    data: Path
    temporary: pytest.TempPathFactory = dataclasses.field(compare=False)

    @property
    def steps_per_epoch(self):
        return TASKS[self.name][1]

    def arguments(self, output, *opts):
        tiny_arguments = importlib.import_module(f"tests.{self.name}.support").tiny_arguments
        return tiny_arguments(self.data, output, "ema=true", "eval_every=1", *opts)

    def start(self, output, *opts, flags=(), **options):
        return Job(f"train_{self.name}", *flags, *self.arguments(output, *opts), **options)

    @functools.cache  # noqa: B019
    def unbroken(self, *opts, ranks=1):
        """The folder of a finished run, which tests share."""
        output = self.temporary.mktemp("unbroken")
        self.start(output, *opts, ranks=ranks).end()
        return output


@pytest.fixture
def tasks(request, tmp_path_factory):
    return lambda name: Task(name, request.getfixturevalue(TASKS[name][0]), tmp_path_factory)


@pytest.fixture
def task(request, tasks):
    return tasks(request.param)


def pytest_generate_tests(metafunc):
    """A test that takes `task` runs on all four scripts; marked `usually(NAME)`, on the others only if --thorough."""
    if "task" in metafunc.fixturenames:
        usually = metafunc.definition.get_closest_marker("usually")
        quick = usually.args if usually else TASKS
        names = [name if name in quick else pytest.param(name, marks=pytest.mark.thorough) for name in TASKS]
        metafunc.parametrize("task", names, indirect=True)
