"""Take a model out of this repository: its weights alone, and an ONNX file that needs no PyTorch.

  python -m tools.export --weights runs/faces_fast/last.pt --output faces
  python -m tools.export --weights runs/vifi_small/last.pt --output actions --classes juggling "riding a bike"

Manual: docs/tools.md.
"""

import argparse
import json
import logging
import tempfile
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import common
from common import print0
from formats.checkpoints import is_ours
from formats.errors import as_user_error, import_optional, require
from formats.files import atomic_write
from formats.labels import read_class_arguments
from formats.masks import without_background
from formats.outputs import set_aside
from tools.weights import OWN_KEYS, read_spec

TOLERANCE = 1e-3  # or that share of a value above 1
ONLY_FOR_RESUMING = ("updater", "scheduler", "rewarm", "unreadable", "ema", "best_for")


class Graph(NamedTuple):
    shape: tuple[int, ...]  # of one sample's pixels
    run: Callable[[Tensor], dict[str, Tensor]]
    notes: dict[str, Any]  # for the file's metadata


def star_graph(script: Any, model: Any, _: Sequence[str]) -> Graph:
    size = model.cfg.input_size

    def run(pixels: Tensor) -> dict[str, Tensor]:
        labels, covariances = script.locate(model, pixels)
        return {"landmarks": ((labels + 1) * size - 1) / 2, "covariances": covariances * (size / 2) ** 2}

    return Graph((size, size, 3), run, {"margin": model.cfg.margin, "names": model.cfg.names})


def video_clip_graph(script: Any, model: Any, classes: Sequence[str]) -> Graph:
    classify = script.classifier(model, classes)
    _, texts, encoded = classify.args

    def run(pixels: Tensor) -> dict[str, Tensor]:
        clips = script.normalise(pixels.permute(0, 1, 4, 2, 3).float(), model.sizes.architecture)
        logits, embeddings = model(clips, texts, encoded)
        return {"embeddings": embeddings} | ({"probabilities": logits.softmax(1)} if classes else {})

    return Graph((model.cfg.frames, model.input_size, model.input_size, 3), run, {"classes": classes})


def groupvit_graph(script: Any, model: Any, classes: Sequence[str]) -> Graph:
    height, width = model.cfg.image_size
    classes = without_background(classes) if classes else []
    texts = model.embed_classes(classes, "class_templates") if classes else None

    def run(pixels: Tensor) -> dict[str, Tensor]:
        features, assignments = model.encoders.image(script.normalise(pixels))
        embeddings = F.normalize(model.head.image(features.mean(1)), dim=-1)
        outputs = {"embeddings": embeddings}
        if classes:
            outputs["probabilities"] = script.class_logits(model, embeddings, texts).softmax(1)
        outputs["group_embeddings"] = F.normalize(model.head.image(features), dim=-1)
        return outputs | {"assignments": script.group_maps(assignments, height // model.cfg.patch)[-1]}

    return Graph((height, width, 3), run, {"classes": classes})


GRAPHS = {"train_star": star_graph, "train_video_clip": video_clip_graph, "train_groupvit": groupvit_graph}


class Exported(nn.Module):
    def __init__(self, model: nn.Module, graph: Graph) -> None:
        super().__init__()
        self.model = model  # so that its tensors are the module's
        self.run = graph.run

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.run(pixels).values())


def why_no_graph(script: Any, cfg: Any) -> str:
    if script.__name__ not in GRAPHS:
        return "Visual Dialog takes texts and regions, not pixels"
    if getattr(cfg, "method", "") == "tc_clip":
        return "tc_clip merges tokens and rewrites the class texts for each clip"
    return ""


def some_pixels(count: int, shape: Sequence[int]) -> Tensor:
    """Smooth pictures: on noise, a heatmap has no peak and groups tie."""
    *frames, height, width, _ = shape
    coarse = torch.rand(count * int(np.prod(frames)), 3, 6, 6, generator=torch.Generator().manual_seed(count))
    pictures = F.interpolate(coarse, (height, width), mode="bilinear")
    return (255 * pictures).to(torch.uint8).permute(0, 2, 3, 1).reshape(count, *shape).contiguous()


def largest_difference(path: Path, graph: Graph) -> float:
    """Between onnxruntime and PyTorch, at other batch sizes than the exporter saw."""
    session = import_optional("onnxruntime", "model.onnx").InferenceSession(path, providers=["CPUExecutionProvider"])
    differences = []
    for count in (1, 3):
        pixels = some_pixels(count, graph.shape)
        for found, expected in zip(
            session.run(None, {"pixels": pixels.numpy()}), graph.run(pixels).values(), strict=True
        ):
            require(found.shape == expected.shape, f"model.onnx gives {found.shape}, not {tuple(expected.shape)}")
            differences.append(((torch.from_numpy(found) - expected).abs() / expected.abs().clamp(min=1)).max())
    return float(torch.stack(differences).max())


def write_onnx(model: nn.Module, graph: Graph, folder: Path) -> None:
    """It is checked before it takes its place. Above 2 GB, model.onnx.data goes with it."""
    for package in ("onnxscript", "onnxruntime"):
        import_optional(package, "model.onnx")
    example = some_pixels(2, graph.shape)
    names = list(graph.run(example))
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program: Any = torch.onnx.export(
            Exported(model, graph).eval(),
            (example,),
            input_names=["pixels"],
            output_names=names,
            dynamic_shapes=[{0: torch.export.Dim("batch")}],
            verbose=False,
        )
    program.model.metadata_props.update({key: json.dumps(value) for key, value in graph.notes.items()})
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # the exporter's tracebacks, with this machine's paths
    with as_user_error(folder, OSError), tempfile.TemporaryDirectory(prefix=".", dir=folder) as partial:
        program.save(Path(partial, "model.onnx"), external_data=False)
        difference = largest_difference(Path(partial, "model.onnx"), graph)
        require(
            difference <= TOLERANCE, f"onnxruntime differs from PyTorch by {difference:.2g}; no model.onnx is written"
        )
        for path in Path(partial).iterdir():
            path.replace(free_name(folder / path.name))
    print0(f"wrote {folder / 'model.onnx'}: uint8 pixels {('batch', *graph.shape)} -> {', '.join(names)}")
    print0(f"onnxruntime is within {difference:.1g} of PyTorch")


def free_name(path: Path) -> Path:
    if path.exists():
        set_aside(path)
    return path


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        "python -m tools.export", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--weights", required=True, help="a checkpoint of any script; or other weights, for model.onnx alone")
    add("--output", type=Path, required=True, metavar="DIR")
    add("--classes", nargs="+", default=[], metavar="NAME", help="names or a file; adds their probabilities")
    add("--config", default="", metavar="FILE", help="for the authors' checkpoints: their recipe")
    add("--opts", nargs="+", action="extend", default=[], metavar="KEY=VALUE", help="override config keys")
    args = parser.parse_args(argv)
    script, spec = read_spec(args.weights, args.config, args.opts, tasks=list(OWN_KEYS))
    refusal = why_no_graph(script, spec.cfg)
    require(not refusal or (is_ours(spec.checkpoint) and not args.classes), f"there is no model.onnx, as {refusal}")
    require(not args.classes or script.__name__ != "train_star", "--classes: STAR has none")
    classes = read_class_arguments(args.classes) if args.classes else []
    model = script.build_model(spec).eval().requires_grad_(False)
    with as_user_error(args.output, OSError):
        args.output.mkdir(parents=True, exist_ok=True)
    if is_ours(spec.checkpoint):
        weights = {key: value for key, value in spec.chosen_checkpoint().items() if key not in ONLY_FOR_RESUMING}
        with atomic_write(free_name(args.output / "weights.pt")) as file:
            torch.save(weights, file)
        print0(f"wrote {args.output / 'weights.pt'}")
    if refusal:
        print0(f"there is no model.onnx, as {refusal}")
    else:
        write_onnx(model, GRAPHS[script.__name__](script, model, classes), args.output)


if __name__ == "__main__":
    with common.exit_on_user_error():
        main()
