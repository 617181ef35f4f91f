"""train_groupvit.py against the outputs of the authors' code; see reference/groupvit/README.md."""

import html
import json

import ftfy
import numpy as np
import pytest
import tokenizers
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import common
import train_groupvit as groupvit
from formats.caption_texts import CLASS_TEMPLATES
from formats.checkpoints import rename
from formats.errors import UserError
from formats.groupvit_weights import RENAMES
from formats.hub import read_pretrained
from formats.images import read_image
from formats.labels import read_labels
from formats.masks import IGNORED
from formats.tokenizer import ClipTokenizer
from tests.groupvit.support import QUIET, REFERENCE, ROOT, call, config, made_up
from tests.support import HUB_MODEL, hub_file

EXPECTED = np.load(REFERENCE / "expected.npz")
TEXTS = json.loads((REFERENCE / "texts.json").read_text())
INPUTS = made_up("inputs")
IMAGES = INPUTS["noise"] + INPUTS["tint"]
PACKED = groupvit.pack_texts(np.trim_zeros(ids, "b") for ids in INPUTS["tokens"].flatten(0, 1).tolist())


def check(name, actual, tolerance):
    np.testing.assert_allclose(torch.as_tensor(actual).detach(), EXPECTED[name], rtol=0, atol=tolerance, err_msg=name)


def read_pixels(name):
    return torch.tensor(np.array(read_image(REFERENCE / name))[None])


@pytest.fixture(scope="module")
def state():
    return made_up("weights")


@pytest.fixture(scope="module")
def model(state):
    return groupvit.load_model(config(), {"model": state}, "made up").eval().requires_grad_(False)


@pytest.fixture(scope="module")
def tokenizer():
    return ClipTokenizer(hub_file("tokenizer.json").read_text(), HUB_MODEL)


@pytest.fixture(scope="module")
def whole_texts():
    bpe = tokenizers.Tokenizer.from_str(hub_file("tokenizer.json").read_text())
    return bpe.compile() if hasattr(bpe, "compile") else bpe


@pytest.fixture(scope="module")
def zero_shot(model, tokenizer):
    model.tokenizer = tokenizer
    model.templates = {"class_templates": CLASS_TEMPLATES, "mask_templates": [model.cfg.mask_templates]}
    return model


def test_size(model):
    assert sum(parameter.numel() for parameter in model.parameters()) == 55_726_610
    assert len(model.state_dict()) == 407


def test_images(model):
    features, assignments = model.encoders.image(IMAGES)
    check("image_pooled", features.mean(1), 1e-4)
    check("image_embedding", model.embed_images(IMAGES), 1e-4)
    check("group_embedding", model.head.image(features[:2]), 1e-4)
    check("tall_embedding", model.embed_images(INPUTS["tall_noise"] + INPUTS["tall_tint"]), 1e-4)
    check("soft_assign_1", assignments[0].softmax(1)[:2, :, ::4], 1e-4)
    check("soft_assign_2", assignments[1].softmax(1)[:2], 1e-4)
    check("hard_assign_1", assignments[0].argmax(1), 0)
    check("hard_assign_2", assignments[1].argmax(1), 0)


def test_texts(model):
    check("text_pooled", model.encoders.text(PACKED)[::4], 1e-4)
    check("text_embedding", model.embed_texts(PACKED).view(6, 4, -1), 1e-4)


def test_losses_and_gradients(state):
    model = groupvit.load_model(config(*QUIET), {"model": state}, "made up").train()
    losses = groupvit.compute_losses(model.head(model.encoders(IMAGES, PACKED)), [], model, model.cfg)
    losses["loss"].backward()
    check("loss", losses["caption_loss"], 1e-3)
    check("multi_label_loss", losses["multi_label_loss"], 1e-3)
    check("text_bn_running_mean", model.head.text.norm.running_mean[:64], 1e-5)
    names = [rename(name, RENAMES) for name in EXPECTED["grad_names"]]
    norms = [model.get_parameter(name).grad.norm() for name in names]
    np.testing.assert_allclose(norms, EXPECTED["grad_norms"], rtol=1e-3)
    total = torch.nn.utils.get_total_norm([parameter.grad for parameter in model.parameters()])
    np.testing.assert_allclose(total, EXPECTED["grad_norm_total"], rtol=1e-3)


def test_weight_decay():
    with torch.device("meta"):
        model = groupvit.GroupViT(config(), 49408)
    decays = {
        p: group["weight_decay"]
        for group in groupvit.build_optimizer(model, config()).param_groups
        for p in group["params"]
    }
    decayed = {rename(name, RENAMES) for name in EXPECTED["decayed_names"]}
    for name, parameter in model.named_parameters():
        assert decays[parameter] == (0.05 if name in decayed else 0), name
    assert sum(map(bool, decays.values())) == len(EXPECTED["decayed_names"])


def test_schedule():
    def rate(step, batch_size=4096):
        cfg = config(f"batch_size={batch_size}")
        return groupvit.learning_rate(step, common.Order(100 * batch_size, cfg), cfg)

    rates = [rate(step + 1) for step in EXPECTED["lr_steps"]]
    check("lr_values", np.array(rates), 1e-9)
    assert rate(0) == rates[0]
    assert [rate(step + 1, 1024) * 4 for step in EXPECTED["lr_steps"]] == rates


def test_caption_tokens(tokenizer):
    def padded(text):
        ids = groupvit.tokenize(text, tokenizer, 77)
        return ids + [0] * (77 - len(ids))

    assert [padded(text) for text in TEXTS["captions"]] == EXPECTED["caption_tokens"].tolist()
    assert [list(map(padded, texts)) for texts in TEXTS["train_texts"]] == INPUTS["tokens"].tolist()


@given(st.text() | st.text("a's .1é\u0301\n"))
def test_word_by_word_gives_the_tokens_of_the_whole_text(tokenizer, whole_texts, text):
    cleaned = html.unescape(html.unescape(ftfy.fix_text(text)))
    assert tokenizer.encode(text) == whole_texts.encode(" ".join(cleaned.lower().split())).ids[1:-1]


def test_person_search():
    ids = INPUTS["reid_query_ids"], INPUTS["reid_gallery_ids"]
    results = groupvit.rank_all(INPUTS["reid_similarity"], ids[0], torch.eye(40), ids[1])
    check("reid_metrics", results[:, :5].mean(0).tolist(), 1e-3)


def test_miou():
    truth = INPUTS["miou_label"].where(INPUTS["miou_label"] != 255, IGNORED)
    intersection, true, painted = sum(map(groupvit.count_overlap, INPUTS["miou_prediction"], truth, [7] * 3))
    union = true + painted - intersection
    check("miou_per_class", intersection / union, 1e-6)
    check("miou", (intersection / union).nanmean(), 1e-6)


def test_pixels():
    crops = [groupvit.centre_crop(read_image(REFERENCE / name), [224, 224]) for name in TEXTS["e2e_images"]]
    check("e2e_pixels", groupvit.normalise(torch.tensor(np.stack(crops)))[..., ::16, ::16], 1e-4)
    scaled = groupvit.scale_for_masks(read_pixels("wide.png"), config())[0]
    check("seg_input_shape", scaled.shape, 0)
    check("seg_input_pixels", scaled[:, ::12, ::12], 1e-5)  # 0.02 would allow a grey level


def test_classes(zero_shot):
    assert TEXTS["e2e_templates"] == CLASS_TEMPLATES
    classes = zero_shot.embed_classes(TEXTS["e2e_classes"], "class_templates")
    check("e2e_class_embedding", classes, 1e-4)
    crops = [groupvit.centre_crop(read_image(REFERENCE / name), [224, 224]) for name in TEXTS["e2e_images"]]
    images = zero_shot.embed_images(groupvit.normalise(torch.tensor(np.stack(crops))))
    check("e2e_cosine", F.normalize(images) @ classes.T, 1e-4)


@pytest.mark.parametrize(
    ("name", "image", "threshold", "window"),
    [
        ("seg_slide_095", "scene.png", 0.95, 448),
        ("seg_slide_035", "scene.png", 0.35, 448),
        ("seg_whole_035", "scene.png", 0.35, 2048),
        ("seg_resized_035", "portrait.png", 0.35, 448),
    ],
)
def test_masks(zero_shot, name, image, threshold, window, monkeypatch):
    monkeypatch.setattr(zero_shot.cfg, "window", window)
    monkeypatch.setattr(zero_shot.cfg, "background_threshold", threshold)
    classes = zero_shot.embed_mask_classes(TEXTS["seg_classes"])
    labels = groupvit.segment(
        zero_shot, read_pixels(image), classes, groupvit.find_background(zero_shot, TEXTS["seg_classes"])
    )
    assert (labels.numpy() == EXPECTED[name]).mean() >= 0.999


def test_mask_scores(zero_shot):
    assert TEXTS["seg_classes"] == list(read_labels(ROOT / "configs/classes/voc.txt").values())
    assert TEXTS["seg_template"] == zero_shot.cfg.mask_templates
    model, image = zero_shot, groupvit.scale_for_masks(read_pixels("scene.png"), config())
    background = groupvit.find_background(model, TEXTS["seg_classes"], "context")
    labels, scores = groupvit.pixel_scores(
        model, image, model.embed_mask_classes(TEXTS["seg_classes"]), background, 448
    )
    check("seg_scores_035", torch.zeros(21, 14, 22).index_copy(0, labels, scores[0, :, 8::32, 8::32]), 1e-3)
    soft = groupvit.group_maps(model.encoders.image(image[..., :448])[1], 28)[-1]
    check("seg_group_map", F.interpolate(soft, 448, mode="bilinear")[0, :, 8::16, 8::16].permute(1, 2, 0), 1e-3)


@pytest.mark.thorough
def test_command(state, tmp_path):
    hub_file("tokenizer.json")
    torch.save({"model": state}, tmp_path / "W.pth")
    files, names = [REFERENCE / name for name in TEXTS["e2e_images"]], TEXTS["e2e_classes"]
    flags = ["--config", ROOT / "configs/groupvit_gcc_yfcc.yml", "--weights", tmp_path / "W.pth", "--output", tmp_path]
    call(*flags, "--predict", *files, "--classes", *names, "--opts", f"tokenizer={HUB_MODEL}", "precision=fp32")
    results = json.loads((tmp_path / "predictions.json").read_text())
    assert [result["file"] for result in results] == list(map(str, files))
    check("e2e_probability", [[result["probabilities"][name] for name in names] for result in results], 2e-3)
    assert all(Image.open(result["mask"]).size == Image.open(result["file"]).size for result in results)


@pytest.mark.thorough
def test_transformers_model(tmp_path):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    theirs = transformers.GroupViTModel(transformers.GroupViTConfig()).eval().requires_grad_(False)
    for name, tensor in theirs.state_dict().items():  # biases, norms and group tokens start out all alike
        if tensor.is_floating_point() and (tensor.ndim != 2 or "group" in name):
            tensor += 0.02 * torch.randn_like(tensor)
    theirs.save_pretrained(tmp_path)
    ours = groupvit.load_model(config(), read_pretrained(tmp_path), tmp_path).eval()
    expected = theirs(input_ids=INPUTS["tokens"].flatten(0, 1), pixel_values=IMAGES)
    torch.testing.assert_close(F.normalize(ours.embed_images(IMAGES)), expected.image_embeds, rtol=0, atol=1e-5)
    torch.testing.assert_close(F.normalize(ours.embed_texts(PACKED)), expected.text_embeds, rtol=0, atol=1e-5)
    with pytest.raises(UserError, match="needs --opts heads=6"):
        groupvit.load_model(config("heads=12"), read_pretrained(tmp_path), tmp_path)
