"""python -m tools.export"""

import importlib
import json
import re
import sys

import numpy as np
import pytest
import torch
from PIL import Image

import train_star
from formats.errors import UserError
from tests.star import support as star_support
from tests.support import ROOT, checkpoint, launch, metrics, slow
from tools import export

onnxruntime = pytest.importorskip("onnxruntime")


def run_tool(weights, output, *flags):
    export.main(["--weights", str(weights), "--output", str(output), *flags])


def outputs_of(folder, pixels):
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    return dict(
        zip((output.name for output in session.get_outputs()), session.run(None, {"pixels": pixels}), strict=True)
    )


@pytest.mark.thorough
def test_weights_alone_score_the_same_and_cannot_resume(task, tmp_path, monkeypatch):
    monkeypatch.setattr(export, "write_onnx", lambda *_: None)
    best = min(task.unbroken().glob("best_ema_*.pt"))
    run_tool(best, tmp_path)
    assert (tmp_path / "weights.pt").stat().st_size < 0.6 * best.stat().st_size
    script = importlib.import_module(f"train_{task.name}")
    script.main(["--eval", "--weights", str(tmp_path / "weights.pt"), "--output", str(tmp_path)])
    name = best.stem.removeprefix("best_ema_")
    assert metrics(tmp_path)[name] == pytest.approx(checkpoint(best.parent, best.name)["best"][f"best_ema_{name}"])
    with pytest.raises(UserError, match="start from it with --weights"):
        script.main(["--resume", str(tmp_path / "weights.pt")])


@pytest.mark.parametrize("network", ["resnet", slow("hourglass")])
def test_the_manuals_lines_give_our_landmarks_without_torch(drawn, tmp_path, network):
    opts = [*star_support.tiny_resnet(tmp_path / "resnet.pt"), "attention=false", "flip_test=true"]
    star_support.call(*star_support.tiny_arguments(drawn, tmp_path, "max_steps=1", *opts * (network == "resnet")))
    run_tool(tmp_path / "last.pt", tmp_path / "faces")
    photo = Image.open(min(drawn.rglob("*.jpg"))).resize((32, 32))
    photo.save(tmp_path / "face.jpg", "PNG")
    (code,) = re.findall(r"```python\n(import numpy.*?)```", (ROOT / "docs/tools.md").read_text(), re.DOTALL)
    guard = "import sys; sys.modules['torch'] = None\n"
    printed = launch(sys.executable, "-c", f"{guard}{code}print(points.tolist())", cwd=tmp_path).stdout
    expected, covariances, _ = train_star.align(
        train_star.load(tmp_path / "last.pt"), photo, np.array([15.5, 15.5, 32]), 0
    )
    np.testing.assert_allclose(json.loads(printed), expected, atol=1e-3)
    found = outputs_of(tmp_path / "faces", np.stack(5 * [np.asarray(photo)]))["covariances"]
    np.testing.assert_allclose(found[4], covariances, atol=1e-3, rtol=1e-3)
    assert str(ROOT).encode() not in (tmp_path / "faces/model.onnx").read_bytes()


@pytest.mark.thorough
@pytest.mark.parametrize(("name", "shape"), [("video_clip", (2, 32, 32, 3)), ("groupvit", (32, 32, 3))])
def test_probabilities_are_those_of_the_script(tasks, tmp_path, name, shape):
    weights = tasks(name).unbroken() / "last.pt"
    run_tool(weights, tmp_path, "--classes", "tree", "box", "star")
    pixels = export.some_pixels(5, shape)
    found = outputs_of(tmp_path, pixels.numpy())
    script = importlib.import_module(f"train_{name}")
    model = script.load(weights).requires_grad_(False)
    if name == "video_clip":
        expected, _ = script.classifier(model, ["tree", "box", "star"])(pixels.movedim(-1, 2)[:, None])
    else:
        texts = model.embed_classes(["tree", "box", "star"], "class_templates")
        expected = script.class_logits(model, model.embed_images(script.normalise(pixels)), texts).softmax(1)
        assert (found["group_embeddings"].shape, found["assignments"].shape) == ((5, 3, 16), (5, 3, 4, 4))
    np.testing.assert_allclose(found["probabilities"], expected, atol=1e-4)


@pytest.mark.thorough
def test_a_file_that_differs_is_not_written(tmp_path):
    noisy = export.Graph((4, 4, 3), lambda pixels: {"sum": pixels.float().mean((1, 2)) + torch.rand(3)}, {})
    with pytest.raises(UserError, match="onnxruntime differs from PyTorch"):
        export.write_onnx(torch.nn.Identity(), noisy, tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.thorough
def test_what_has_no_graph_is_named(tasks, tmp_path, capsys):
    run_tool(tasks("visdial").unbroken() / "last.pt", tmp_path)
    assert "no model.onnx, as Visual Dialog" in capsys.readouterr().out
    with pytest.raises(UserError, match="no model.onnx, as tc_clip"):
        run_tool(tasks("video_clip").unbroken() / "last.pt", tmp_path, "--classes", "a", "--opts", "method=tc_clip")
