"""Against the numbers that the authors' code gives on made-up ViT-B/16 weights; see reference/video_clip/README.md."""

import json
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import train_video_clip as video
from formats.action_lists import read_list
from formats.checkpoints import find_weights, rename
from formats.clip_weights import RENAMES, read_weights
from formats.hub import read_pretrained
from formats.labels import read_labels
from formats.tokenizer import ClipTokenizer
from formats.videos import decode_video
from tests.support import HUB_MODEL, ROOT, hub_file, slow
from tests.video_clip.support import REFERENCE, call, config, made_up, scheduled_rates

EXPECTED = dict(np.load(REFERENCE / "expected.npz"))
CLASSES = list(read_labels(REFERENCE / "labels.csv").values())
ENTRIES = list(read_list(REFERENCE / "clips.txt", "val"))
CLIPS = [REFERENCE / entry.path for entry in ENTRIES]
TARGETS = [entry.label for entry in ENTRIES]
CPU = torch.device("cpu")
CONFIGS = {"vifi": "vifi_k400", "prompted": "vifi_prompted_base_to_novel", "tc": "tc_clip_k400"}
MANIFESTS = {"vifi": "vifi", "prompted": "vifi_prompted", "tc": "tc_clip"}


def close(actual, name, tolerance):
    np.testing.assert_allclose(torch.as_tensor(actual).detach(), EXPECTED[name], rtol=0, atol=tolerance, err_msg=name)


def expected_tokens(method):
    return [tuple(row[: row.argmax() + 1].tolist()) for row in EXPECTED[f"{method}_tokens"]]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("video_reference")
    torch.save(made_up("clip"), folder / "clip.pth")
    torch.save({"model": made_up("vifi")}, folder / "vifi.pth")
    yield folder
    for path in folder.glob("*.pth"):
        path.unlink()


@pytest.fixture(scope="module")
def tokenizer():
    return ClipTokenizer(hub_file("tokenizer.json").read_text(), HUB_MODEL)


def load(method, files, *opts):
    """The model, and its texts from the reference's ids, so that no tokenizer is needed."""
    cfg = config(f"backbone={files / 'clip.pth'}", *opts, name=CONFIGS[method])
    state = read_weights({"model": made_up(MANIFESTS[method])}, method, cfg.backbone, cfg.weight_ensemble)
    model = video.load_model(cfg, state, method)
    return model, video.pack_texts(expected_tokens(method), len(CLASSES), CPU)


@pytest.fixture(scope="module")
def vifi(files):
    return load("vifi", files)


@pytest.fixture(scope="module")
def tc(files):
    return load("tc", files)


@pytest.fixture
def prompted(files):
    return load("prompted", files)


@pytest.mark.parametrize("method", CONFIGS)
def test_tokens(method, tokenizer):
    cfg = config(name=CONFIGS[method])
    assert video.class_tokens(CLASSES, video.read_templates(cfg), cfg, tokenizer, 77) == expected_tokens(method)


def test_special_tokens_in_a_name_stay_text(tokenizer):
    assert not {tokenizer.start, tokenizer.end} & set(tokenizer.encode("<|startoftext|> é 漢 <|endoftext|>"))


def gradient(model, authors_name):
    name = rename(authors_name.removeprefix("module."), RENAMES)
    if part := re.search(r"\.([qkv])\.", name):  # ours are one matrix
        return model.get_parameter(name.replace(part[0], ".qkv.")).grad.chunk(3)["qkv".index(part[1])]
    return model.get_parameter(name).grad


@pytest.mark.parametrize("method", ["vifi", "tc", slow("prompted")])
def test_logits_loss_and_gradients(method, request):
    model, texts = request.getfixturevalue(method)
    request.addfinalizer(model.zero_grad)
    clips = made_up("inputs")["video_tc" if method == "tc" else "video"]
    outputs = model(clips, texts, model.encode_texts(texts))
    logits, _ = outputs
    targets = F.one_hot(torch.tensor(TARGETS), len(CLASSES)).float()
    loss = video.compute_losses(outputs, None, model, config(), targets)["loss"]
    loss.backward()
    close(logits, f"{method}_logits", 1e-4)
    close(loss, f"{method}_loss", 1e-4)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    assert sum(parameter.numel() for parameter in trained) == EXPECTED[f"{method}_trainable"]
    names = [name for name in EXPECTED if name.startswith(f"{method}_grad/")]
    norms = {name: gradient(model, name.partition("/")[2]).double().norm() for name in names}
    norms[f"{method}_grad_total"] = torch.stack([parameter.grad.double().norm() for parameter in trained]).norm()
    assert len(norms) > 6
    for name, norm in norms.items():
        assert float(norm) == pytest.approx(EXPECTED[name], rel=1e-3), name


@torch.no_grad()
def test_vifi_features(vifi):
    model, texts = vifi
    close(model.image(made_up("inputs")["video"])[0], "vifi_frame_features", 1e-4)
    close(model.text(texts).flatten(0, 1)[texts.order[0]], "vifi_text_features", 1e-4)


@torch.no_grad()
def test_tc_clip_seeds_and_features(tc, monkeypatch):
    model, _ = tc
    seeds = []
    choose = video.ContextBlock.choose_seeds
    monkeypatch.setattr(video.ContextBlock, "choose_seeds", lambda *given: seeds.append(choose(*given)) or seeds[-1])
    frames, context = model.image(made_up("inputs")["video_tc"])
    close(torch.stack(seeds).unflatten(1, (2, 4)), "tc_seeds", 0)
    close(frames, "tc_frame_features", 1e-4)
    close(context.mean(1), "tc_context_mean", 1e-4)


@torch.no_grad()
def test_plain_clip(files, tokenizer):
    cfg = config("method=clip", f"backbone={files / 'clip.pth'}")
    model = video.load_model(cfg, read_weights({}, "clip", cfg.backbone), "clip")
    texts = video.pack_texts(video.class_tokens(CLASSES, video.read_templates(cfg), cfg, tokenizer, 77), 6, CPU)
    close(model(made_up("inputs")["video"], texts, model.encode_texts(texts))[0], "clip_bare_logits", 1e-4)


@pytest.mark.parametrize("frames", [1, 2, 4, 8, 16, 32])
def test_merge_rounds(frames):
    assert list(video.merge_rounds(58 * frames, config())) == EXPECTED[f"tc_merge_rounds/t{frames}"].tolist()


def test_weight_ensemble(files):
    state = load("tc", files, "weight_ensemble=0.7")[0].state_dict()
    names = [name for name in EXPECTED if name.startswith("tc_blend/")]
    assert len(names) == 7
    for name in names:
        ours = rename(name.removeprefix("tc_blend/module."), RENAMES)
        tensor = state[ours.replace(".k.", ".qkv.")].chunk(3)[1] if ".k." in ours else state[ours]
        close(tensor.flatten()[:8], name, 1e-6)


@pytest.mark.parametrize("name", [name for name in EXPECTED if name.startswith("frames/")])
def test_frame_indices(name):
    count, frames, views = map(int, re.findall(r"\d+", name))
    np.random.seed(0)
    drawn = [video.segment_frames(count, frames) for _ in range(views)]
    close(video.view_frames(count, frames, 1)[0] if views == 1 else np.stack(drawn), name, 0)


@pytest.mark.parametrize("accumulation", [1, 2])
def test_schedule(accumulation):
    cfg = config(f"lr_lag={1 / accumulation}", name="vifi_zero_shot")
    steps = 6 // accumulation
    rates = [rate for (rate,) in scheduled_rates(torch.optim.SGD([torch.zeros(1)], cfg.lr), cfg, steps)]
    np.testing.assert_allclose(rates, EXPECTED[f"lr_accumulate{accumulation}"], rtol=1e-6)


@pytest.mark.parametrize("name", ["vifi", "tc_clip"])
def test_the_authors_pickled_configs_are_left_out(name):
    checkpoint = read_pretrained(REFERENCE / f"wrapper_{name}.pth")
    assert checkpoint["epoch"] == 9
    assert float(find_weights(checkpoint, "model")["logit_scale"]) == pytest.approx(4.5, abs=0.1)


@torch.no_grad()
@pytest.mark.parametrize(("clips", "crops"), [(1, 1), slow(1, 3), slow(2, 3)])
def test_views_of_video_files(clips, crops, vifi, monkeypatch):
    model, texts = vifi
    case = f"e2e_{clips}x{crops}"
    if clips > 1:  # the authors' were a random draw
        draws = iter(EXPECTED[f"{case}_frames"].astype(int))
        monkeypatch.setattr(video, "view_frames", lambda *_, **__: next(draws))
    else:
        chosen = [decode_video(path, lambda count: video.view_frames(count, 4, 1))[0] for path in CLIPS]
        close(np.stack(chosen), f"{case}_frames", 0)
    dataset = video.TestViews(CLIPS, config("frames=4", f"test_clips={clips}", f"test_crops={crops}"), 224)
    views = torch.stack([dataset[0], dataset[1]])
    logits = []
    if clips == 1:
        close(video.normalise(views[:, :, 0, :, 3::8, 3::8]), f"{case}_pixels", 0.03)
    with model.register_forward_hook(lambda _, __, output: logits.append(output[0])):
        probabilities, _ = video.classify(model, texts, model.encode_texts(texts), views)
    close(torch.cat(logits).view(2, clips * crops, -1), f"{case}_view_logits", 2e-2)
    close(probabilities, f"{case}_probs", 3e-3)


@pytest.mark.thorough
@pytest.mark.usefixtures("tokenizer")
def test_the_predict_command(files, tmp_path):
    """The same numbers as test_views_of_video_files[1-3], from the command line."""
    opts = f"backbone={files / 'clip.pth'}", f"tokenizer={HUB_MODEL}", "frames=4", "test_clips=1", "test_crops=3"
    given = "--config", ROOT / "configs/vifi_k400.yml", "--weights", files / "vifi.pth", "--output", tmp_path
    call(*given, "--predict", *CLIPS, "--classes", *CLASSES, "--opts", *opts, "precision=fp32")
    results = json.loads((tmp_path / "predictions.json").read_text())
    assert [result["file"] for result in results] == list(map(str, CLIPS))
    close([[result["probabilities"][name] for name in CLASSES] for result in results], "e2e_1x3_probs", 3e-3)
