"""What the tests of train_star.py share."""

import json

import torch
from torchvision.models import resnet

import train_star as star
from formats.census import Census
from formats.config import load_config
from tests.support import ROOT

REFERENCE = ROOT / "tests/reference/star"
TINY = ["input_size=32", "stacks=2", "width=16", "depth=2", "batch_size=4", "precision=fp32", "ema_half_life=8"]
TINY += ["detector=none"]


def config(name="wflw", *opts):
    return load_config(star.Config, ROOT / f"configs/{name}.yml", opts)


def read_faces(cfg, split):
    """As training does."""
    return star.read_faces(cfg, split, Census(cfg.data_path, {}, training=True))


def tiny_arguments(data, output, *opts):
    """Two epochs of a tiny network; on the `drawn` fixture that is 10 steps."""
    opts = [f"data={data}", *TINY, "epochs=2", "milestones=[1]", "log_every=1", "device=cpu", *opts]
    return ["--config", str(ROOT / "configs/wflw.yml"), "--output", str(output), "--opts", *opts]


def tiny_resnet(path):
    """Untrained, with one block in each stage."""
    torch.manual_seed(0)
    torch.save(resnet.ResNet(resnet.BasicBlock, [1, 1, 1, 1]).state_dict(), path)
    return [f"backbone={path}", "input_size=32", "depth=1", "width=16", "batch_size=4", "precision=fp32", "device=cpu"]


def predictions(folder):
    return json.loads((folder / "predictions.json").read_text())


def call(*arguments):
    """Run train_star.py in this process, which saves importing torch again."""
    star.main([str(argument) for argument in arguments])
