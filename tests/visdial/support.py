"""Helpers for the tests of train_visdial.py."""

import json
import shutil

import h5py
import numpy as np
import torch

import common
import train_visdial as visdial
from formats import words
from formats.config import load_config
from tests.reference.fill import fill
from tests.support import ROOT

REFERENCE = ROOT / "tests/reference/visdial"
SIZES = ["embedding_size=8", "hidden_size=12", "feature_size=24"]
QUIET = ["dropout=0", "dropout_fc=0"]
# The reference cases' names, and our keys for them.
MODELS = {
    "lf": ["encoder=lf"],
    "lf_gen": ["encoder=lf", "decoder=gen"],
    "lf_enhanced": ["encoder=lf_enhanced", "p1=false"],
    "lf_enhanced_p1": ["encoder=lf_enhanced", "p1=true"],
    "hciae": ["encoder=hciae", "p1=false"],
    "hciae_p1": ["encoder=hciae", "p1=true"],
    "coatt": ["encoder=coatt", "p1=false"],
    "coatt_p1": ["encoder=coatt", "p1=true"],
    "rva_qi": ["encoder=rva", "p1=false"],
    "rva_qi_p1": ["encoder=rva", "p1=true"],
}


def config(data, *opts, name="visdial"):
    places = [f"data={data}", f"cache_folder={data.parent / 'cache'}"]
    return load_config(visdial.Config, ROOT / f"configs/{name}.yml", [*places, *opts])


def call(*arguments):
    visdial.main([str(argument) for argument in arguments])


def arguments(data, output, *opts, name="visdial"):
    opts = [f"data={data}", f"cache_folder={data.parent / 'cache'}", "precision=fp32", "device=cpu", *opts]
    return ["--config", str(ROOT / f"configs/{name}.yml"), "--output", str(output), "--opts", *opts]


def tiny_arguments(data, output, *opts, name="visdial"):
    """Two epochs of a tiny model; on the `dialogs` fixture that is 4 batches, of 7 and 4 dialogs."""
    return arguments(data, output, *SIZES, "batch_size=7", "epochs=2", "log_every=1", *opts, name=name)


def made_up(name):
    return fill(json.loads((REFERENCE / f"{name}.json").read_text()))


def write_features(path, ids, features, column="image_id"):
    with h5py.File(path, "w") as file:
        file[column] = np.asarray(ids)
        file["features"] = np.asarray(features)


def write_reference_data(folder):
    folder.mkdir(parents=True)
    for path in REFERENCE.glob("visdial_1.0_*"):
        shutil.copy(path, folder)
    for split in ("train", "val", "test"):
        write_features(folder / f"features_faster_rcnn_x101_{split}.h5", *made_up("features").values())
    return folder


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def dataset(cfg, training=True, name="train"):
    """With the counts of its words."""
    split = visdial.read_split(cfg, name, cfg.dense)
    counts = cfg.data_path / words.WORD_COUNTS
    counts = words.read_word_counts(counts) if counts.exists() else split.word_counts()
    if cfg.loss == "qt":
        visdial.mark_usual_answers([split], cfg.min_count)
    dialogs = visdial.Dialogs([split], words.make_vocabulary(counts, cfg.min_count), cfg.layout, training)
    dialogs.cfg = cfg
    return dialogs, counts


def tiny_model(data, *opts, device="cpu"):
    """With its training set."""
    cfg = config(data, *SIZES, *opts)
    dialogs, counts = dataset(cfg)
    torch.manual_seed(0)
    return visdial.VisDial(cfg, words.make_vocabulary(counts, cfg.min_count)).to(device).train(), dialogs


def collate(dialogs, indices=None):
    return dialogs.collate([dialogs[index] for index in (range(len(dialogs)) if indices is None else indices)])


def micro_batch(dialogs, turn=0, indices=None):
    regions, turns = collate(dialogs, indices)
    return common.MicroBatch(visdial.Batch(regions, turns[turn]), len(regions), len(regions) / len(dialogs))


def gradients(data, *opts, device="cpu", dtype=torch.float32):
    """Of the last step on a batch of all dialogs, without dropout, divided as a run would divide them."""
    model, dialogs = tiny_model(data, *QUIET, *opts, device=device)
    found = {}
    optimizer = visdial.build_optimizer(model, dialogs.cfg)
    optimizer.register_step_pre_hook(
        lambda *_: found.update({name: p.grad.cpu().clone() for name, p in model.named_parameters()})
    )
    parts = common.Order(len(dialogs), dialogs.cfg).parts
    micro_batches = [micro_batch(dialogs, -1, range(len(dialogs))[part]) for part in parts]
    updater = common.Updater(model, optimizer, dtype)
    visdial.train_step(model, updater, micro_batches, dialogs.cfg, common.MetricLogger())
    return found


def assert_same_gradients(first, second):
    scale = max(gradient.abs().max() for gradient in first.values())
    torch.testing.assert_close(first, second, rtol=1e-4, atol=1e-5 * scale)
