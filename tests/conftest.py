import json

import pytest
import torch
from hypothesis import settings
from reference.fill import fill
from support import REFERENCE

import demo

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def exact_floats():
    """A run in this process turns denormals off, and Hypothesis then refuses to draw floats."""
    torch.set_flush_denormal(False)


@pytest.fixture(scope="session")
def authors_state():
    """Made-up weights of the published size, under the authors' names."""
    return fill(json.loads((REFERENCE / "weights.json").read_text()))


@pytest.fixture(scope="session")
def authors_file(authors_state, tmp_path_factory):
    path = tmp_path_factory.mktemp("weights") / "W.pkl"
    torch.save({"net": authors_state}, path)
    return path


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
