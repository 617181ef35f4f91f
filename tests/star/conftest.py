import json

import pytest
import torch

from tests.reference.fill import fill
from tests.star.support import REFERENCE


@pytest.fixture(scope="session")
def authors_state():
    """Made-up weights of the published size, under the authors' names."""
    return fill(json.loads((REFERENCE / "weights.json").read_text()))


@pytest.fixture(scope="session")
def authors_file(authors_state, tmp_path_factory):
    path = tmp_path_factory.mktemp("weights") / "W.pkl"
    torch.save({"net": authors_state}, path)
    return path
