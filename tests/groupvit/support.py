"""Helpers for the tests of train_groupvit.py."""

import contextlib
import dataclasses
import io
import json
import tarfile
from unittest import mock

import numpy as np
import torch
from PIL import Image

import common
import train_groupvit as groupvit
from formats.config import load_config
from tests.reference.fill import fill
from tests.support import ROOT

REFERENCE = ROOT / "tests/reference/groupvit"
CPU = torch.device("cpu")
SIZES = ["image_size=[32,32]", "patch=8", "position_grid=4", "width=16", "heads=2", "depths=[1,1,1]"]
SIZES += ["group_tokens=[6,3]", "groups=[6,3]", "text_width=16", "text_heads=2", "text_depth=1", "projector_width=32"]
SIZES += ["embedding_size=16", "mask_size=32", "window=32", "person_size=[48,16]"]
QUIET = ["gumbel=false", "drop_path=0", "erase=0"]  # no noise


def config(*opts, name="groupvit_gcc_yfcc"):
    return load_config(groupvit.Config, ROOT / f"configs/{name}.yml", opts)


def call(*arguments):
    groupvit.main([str(argument) for argument in arguments])


def tiny_arguments(data, output, *opts):
    """Two epochs of a tiny model; on the `scenes` fixture that is 6 steps."""
    places = [f"data={data}", f"tokenizer={data / 'tokenizer.json'}", f"index_folder={data.parent / 'index'}"]
    recipe = ["batch_size=8", "epochs=2", "warmup_epochs=0.5", "eval_every=1", "log_every=1", "stretch=2"]
    recipe += ["gumbel=true", "drop_path=0.1", "erase=0.25", "rand_augment=2"]  # the demo goes without these
    recipe += ["small_group=0", "background_words=[]"]
    opts = [*places, *SIZES, *recipe, "precision=fp32", "device=cpu", *opts]
    return ["--config", str(ROOT / "configs/groupvit_demo.yml"), "--output", str(output), "--opts", *opts]


def tiny_model(*opts, device="cpu"):
    torch.manual_seed(0)
    cfg = config(*SIZES, *opts)
    model = groupvit.GroupViT(cfg, 20)
    if cfg.id_weight:
        model.head.add_classifier(4)
    return model.to(device).train(), cfg


def random_pairs(count, cfg):
    """As TrainingPairs gives them, with 19 for the end token."""
    common.seed_host(count)
    cells = np.random.randint(256, size=(count, 3, 3, 3)).astype(np.uint8)
    photos = [Image.fromarray(colours).resize((40, 40)) for colours in cells]
    lengths = np.random.randint(1, 30, (count, 1 + cfg.multi_label))
    texts = [[[18, *np.random.randint(18, size=length).tolist(), 19] for length in row] for row in lengths]
    people = np.arange(count) % 4 if cfg.id_weight else count * [None]
    return [(*groupvit.augment(photo, cfg), *rest) for photo, *rest in zip(photos, texts, people, strict=True)]


def collate(pairs):
    return groupvit.TrainingPairs.collate(pairs)


def step(model, cfg, pairs, dtype=torch.float32, rate=1e-3, seed=0, before_update=None):
    """One optimizer step on these pairs, divided as a run would divide them."""
    optimizer = groupvit.build_optimizer(model, dataclasses.replace(cfg, lr=rate))
    if before_update:
        optimizer.register_step_pre_hook(before_update)
    updater = common.Updater(model, optimizer, dtype, forward=model.encoders)
    order = common.Order(len(pairs), cfg)
    counts = [sum(len(pairs[part]) for part in parts) for parts in order.parts_by_rank]
    micro_batches = [common.MicroBatch(collate(pairs[part] or pairs[:1]), len(pairs[part]), 0) for part in order.parts]
    log = common.MetricLogger()
    common.seed_host(seed)
    groupvit.train_step(model, updater, micro_batches, cfg, log, counts)
    return log


@contextlib.contextmanager
def floats_of(bits):
    """With 64, also wherever the script asks for fp32."""
    dtype = getattr(torch, f"float{bits}")
    torch.set_default_dtype(dtype)
    try:
        with mock.patch.object(torch.Tensor, "float", lambda tensor: tensor.to(dtype)):
            yield
    finally:
        torch.set_default_dtype(torch.float32)


def gradients(*opts, device="cpu"):
    """Of a step on 11 pairs, without noise; and the model."""
    model, cfg = tiny_model(*QUIET, *opts, device=device)
    found = {}

    def keep(*_):
        found.update({name: p.grad.cpu().clone() for name, p in model.named_parameters() if p.grad is not None})
        model.zero_grad()  # no update is wanted

    step(model, cfg, random_pairs(11, cfg), before_update=keep)
    return found, model


def made_up(name):
    return fill(json.loads((REFERENCE / f"{name}.json").read_text()))


def picture(value=0, size=(12, 10), kind="JPEG"):
    buffer = io.BytesIO()
    Image.new("RGB", size, (value, value, value)).save(buffer, kind)
    return buffer.getvalue()


def write_tar(path, members, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w", **options) as archive:
        for name, content in members:
            content = content.encode() if isinstance(content, str) else content
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return path
