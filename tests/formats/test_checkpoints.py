"""Checkpoint files: written whole, and read without running their code."""

import argparse
import os

import numpy as np
import pytest
import torch

from formats.checkpoints import find_weights, read_checkpoint
from formats.errors import UserError
from formats.files import atomic_write, write_text


def test_a_failed_write_keeps_the_old_file(tmp_path):
    write_text(tmp_path / "file", "old")
    with pytest.raises(UserError, match="file: No space"), atomic_write(tmp_path / "file") as file:
        file.write(b"half")
        raise OSError(28, "No space left on device")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("file", "old")]


def test_foreign_objects_are_left_out(tmp_path):
    state = {"module._orig_mod.weight": torch.ones(2)}
    torch.save({"net": state, "args": argparse.Namespace(lr=1), "best": np.float64(3)}, tmp_path / "w.pth")
    weights = find_weights(read_checkpoint(tmp_path / "w.pth"), "net")
    torch.testing.assert_close(weights, {"weight": torch.ones(2)})


@pytest.mark.parametrize("zipped", [True, False])
def test_code_in_a_checkpoint_does_not_run(tmp_path, zipped):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"net": MakesFolder()}, tmp_path / "w.pth", _use_new_zipfile_serialization=zipped)
    with pytest.raises(UserError, match="w.pth: cannot be read safely"):
        read_checkpoint(tmp_path / "w.pth")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("length", [0, 100, -100])
def test_a_truncated_checkpoint_is_refused(tmp_path, length):
    path = tmp_path / "w.pth"
    torch.save({"weight": torch.ones(1000)}, path)
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(UserError, match="truncated"):
        read_checkpoint(path)
