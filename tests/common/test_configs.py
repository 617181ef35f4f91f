"""Every shipped config builds its model, and those of the papers hold the papers' values."""

import importlib
from pathlib import Path

import pytest
import torch

import train_groupvit as groupvit
import train_star as star
import train_video_clip as video
import train_visdial as visdial
from formats.clip_weights import Sizes
from formats.config import load_config
from formats.errors import UserError
from formats.files import CONFIGS
from formats.text import read_templates
from formats.words import SPECIAL_WORDS

STAR = {"batch_size": 128, "epochs": 500, "optimizer": "adam", "lr": 1e-3, "milestones": [200, 350, 450]}
STAR |= {"lr_drop": 0.1, "momentum": 0.9, "beta2": 0.999, "weight_decay": 0, "max_grad_norm": None, "sync_bn": True}
STAR |= {"ema": True, "ema_half_life": 10_000, "loss": "star_v2", "star_distance": "smoothl1", "star_weight": 1}
STAR |= {"awing_weight": 10, "input_size": 256, "stacks": 4, "width": 256, "depth": 4, "augment": True}
STAR |= {"coordinates": True, "attention": True}

VIDEO = {"weight_decay": 0.001, "label_smoothing": 0.1, "mixup_alpha": 0.8, "cutmix_alpha": 1, "mix_group": 4}
VIDEO |= {"colour_jitter": 0.8, "grey": 0.2, "seed": 1024, "ema": False, "backbone": "openai/clip-vit-base-patch16"}
TC_CLIP = {"context_tokens": 96, "seed_share": 0.3, "merges_per_round": 100, "prompt_tokens": 4, "prompt_lr_factor": 10}

GROUPVIT = {"batch_size": 4096, "epochs": 30, "warmup_epochs": 2, "lr": 1.6e-3, "warmup_lr": 4e-6, "min_lr": 4e-5}
GROUPVIT |= {
    "lr_batch_size": 4096,
    "weight_decay": 0.05,
    "max_grad_norm": 5,
    "drop_path": 0.1,
    "image_size": [224, 224],
}
GROUPVIT |= {"min_crop_area": 0.08, "rand_augment": 2, "erase": 0.25, "mirror": True, "gumbel": True, "ema": False}

VISDIAL = {"embedding_size": 300, "hidden_size": 512, "layers": 2, "feature_size": 2048, "min_count": 5}
VISDIAL |= {"max_length": 20, "warmup_factor": 0.2}


def faces(points, normaliser, failure_threshold):
    return star, STAR | locals()


def clips(method, frames, epochs, warmup_epochs, lr, batch_size, test_clips, test_crops, shots, **others):
    recipe = {key: value for key, value in locals().items() if key != "others"}
    return video, VIDEO | (TC_CLIP if method == "tc_clip" else {}) | recipe | others


def dialogs(encoder, batch_size, epochs, lr, gamma, milestones, dropout, **others):
    recipe = {key: value for key, value in locals().items() if key != "others"}
    return visdial, VISDIAL | {"warmup_epochs": 1, "decoder": "disc", "loss": "ce"} | recipe | others


RECIPES = {
    "wflw": faces(98, [[60], [72]], 0.1),
    "300w": faces(68, [[36], [45]], 0.05),
    "cofw": faces(29, [[16], [17]], 0.1),
    "vifi_k400": clips("vifi", 16, 30, 5, 2.2e-5, 512, 4, 3, None),
    "tc_clip_k400": clips("tc_clip", 16, 30, 5, 2.2e-5, 512, 4, 3, None),
    "vifi_zero_shot": clips("vifi", 32, 10, 5, 8e-6, 256, 1, 1, None),
    "tc_clip_zero_shot": clips("tc_clip", 16, 10, 5, 8e-6, 256, 2, 1, None, weight_ensemble=0.7),
    "vifi_base_to_novel": clips("vifi", 32, 11, 5, 2e-6, 64, 1, 1, 16),
    "vifi_prompted_base_to_novel": clips(
        "vifi_prompted", 32, 11, 5, 4e-2, 64, 1, 1, 16, prompt_tokens=16, prompt_depth=9
    ),
    "tc_clip_base_to_novel": clips("tc_clip", 16, 12, 2, 3.33e-6, 64, 2, 1, 16),
    "vifi_few_shot": clips("vifi", 32, 50, 5, 2e-6, 64, 1, 1, 16),
    "vifi_prompted_few_shot": clips("vifi_prompted", 32, 50, 5, 8e-3, 64, 1, 1, 16, prompt_tokens=10, prompt_depth=12),
    "tc_clip_few_shot": clips("tc_clip", 16, 50, 5, 2e-6, 64, 2, 1, 16),
    "groupvit_gcc_yfcc": (groupvit, GROUPVIT | {"multi_label": 3}),
    "groupvit_gcc_redcaps": (groupvit, GROUPVIT | {"multi_label": 0}),
    "visdial": dialogs("lf_enhanced", 128, 15, 4e-3, 0.4, [5, 7, 9], 0.4, p1=True, dropout_fc=0.25),
    "visdial_rva": dialogs("rva", 16, 15, 4e-3, 0.4, [5, 7, 9], 0.4, p1=True, dropout_fc=0.25),
    "visdial_dense": dialogs("lf_enhanced", 12, 3, 2e-3, 0.3, [2], 0.4, p1=True, loss="r3", warmup_epochs=0),
    "visdial_qt": dialogs("lf_enhanced", 128, 6, 4e-3, 0.4, [2, 5], 0.4, loss="qt", ce_weight=0.4),
    "visdial_dict": dialogs("lf_enhanced", 128, 6, 4e-3, 0.2, [4], 0.3, dictionary="alone", dropout_fc=0.1),
    "visdial_dict_dense": dialogs("lf_enhanced", 12, 3, 4e-3, 0.3, [], 0.4, loss="r4", warmup_factor=0.5),
    "visdial_dict_joint": dialogs("lf_enhanced", 12, 3, 2e-3, 0.3, [2], 0.4, loss="r3", warmup_epochs=0),
    "visdial_lf_disc": dialogs("lf", 128, 20, 0.01, 0.1, [4, 7, 10], 0.5),
    "visdial_lf_gen": dialogs("lf", 224, 20, 0.01, 0.1, [4, 7, 10], 0.2, decoder="gen"),
    # These are no paper's.
    "lfpw_small": (star, {"points": 68}),
    "faces_fast": (star, {"points": 68, "crop": "points"}),
    "own_points": (star, {"points": 0, "crop": "box"}),
    "visdial_own": (visdial, {"feature_norm": "training_set"}),
    "vifi_small": (video, {"method": "vifi"}),
    "groupvit_finetune": (groupvit, {"width": 384}),
    "groupvit_reid": (groupvit, {"image_size": [384, 128]}),
    **{
        f"{task}_demo": (importlib.import_module(f"train_{task}"), {"data": f"data/{task}_demo"})
        for task in ("star", "video_clip", "groupvit", "visdial")
    },
}
BUILDERS = {
    star: star.StackedHourglass,
    video: lambda cfg: video.VideoClip(Sizes(768, 12, 16, 14, 512, 12, 77, 49408, 512), cfg),
    groupvit: lambda cfg: groupvit.GroupViT(cfg, 49408),
    visdial: lambda cfg: visdial.VisDial(cfg, SPECIAL_WORDS),
}
PARAMETERS = {"wflw": 13_476_468, "300w": 13_368_708, "cofw": 13_225_028, "groupvit_gcc_yfcc": 55_726_610}


@pytest.mark.parametrize("path", sorted(CONFIGS.glob("*.yml")), ids=lambda path: path.stem)
def test_each_config_holds_its_recipe_and_builds_its_model(path):
    script, recipe = RECIPES[path.stem]
    cfg = load_config(script.Config, path)
    assert {key: getattr(cfg, key) for key in recipe} == recipe
    with torch.device("meta"):
        model = BUILDERS[script](cfg)
    assert script.build_optimizer(model, cfg).param_groups[0]["params"]
    if path.stem in PARAMETERS:
        assert sum(parameter.numel() for parameter in model.parameters()) == PARAMETERS[path.stem]


def test_shipped_files_are_found_by_name_unless_the_user_has_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "cofw").mkdir()
    (tmp_path / "wflw.yml").write_text("_base_: 300w\nlr: 0.5")

    def points(name):
        return load_config(star.Config, Path(name)).points

    expected = {"cofw": 29, "cofw.yml": 29, "configs/cofw.yml": 29, "wflw": 98, "wflw.yml": 68}
    assert {name: points(name) for name in expected} == expected
    assert len(read_templates("template", "action_templates.txt")) == 8
    with pytest.raises(UserError, match="wlfw: no such file; did you mean the shipped wflw"):
        points("wlfw")
    with pytest.raises(UserError, match="mine/cofw.yml: no such file"):
        points("mine/cofw.yml")
