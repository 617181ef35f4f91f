"""Backbones other than OpenAI's, against the libraries that they come from."""

import json
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file

import demo
import train_video_clip as video
from formats.clip_configs import IMAGENET, OPENAI, SIGLIP
from formats.errors import UserError
from formats.hub import find_pretrained
from formats.tokenizer import SiglipTokenizer
from tests.support import assert_same_run, checkpoint, slow
from tests.video_clip.support import call, tiny_arguments

CLASSES = ["a b", "b"]
TOWER = {"hidden_size": 48, "num_attention_heads": 3, "intermediate_size": 80, "num_hidden_layers": 2}


def write_pieces(folder):
    """A tokenizer like SigLIP's, with a token for each letter. Returns its size."""
    pieces = [[piece, -1.0] for piece in ("<pad>", "</s>", "<unk>", "▁", *"abcdefghijklmnopqrstuvwxyz.")]
    model = {"type": "Unigram", "unk_id": 2, "vocab": pieces}
    spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always"}
    definition = {"version": "1.0", "added_tokens": [], "pre_tokenizer": spaces, "model": model}
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    return len(pieces)


def disturbed(model):
    for parameter in model.requires_grad_(False).parameters():
        parameter += 0.05 * torch.randn_like(parameter)
    return model.eval()


def save_transformers(folder, kind, **changes):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    size = demo.write_tokenizer(folder, ["photo of"]) if kind == "clip" else write_pieces(folder)
    text = TOWER | changes | {"vocab_size": size, "max_position_embeddings": 40}
    text |= {"bos_token_id": size - 2, "eos_token_id": size - 1, "pad_token_id": 0}
    image = TOWER | changes | {"patch_size": 8} | ({"num_patches": 16} if kind == "siglip2" else {"image_size": 32})
    model = transformers.AutoModel.from_config(
        transformers.AutoConfig.for_model(kind, text_config=text, vision_config=image)
    )
    disturbed(model).save_pretrained(folder)
    return model


def assert_agrees(ours, pixels, frames, encode_texts, pad, statistics):
    """With the other library's features of these (N, 32, 32, 3) uint8 pixels, and of the classes' tokens."""
    assert (ours.sizes.architecture.mean, ours.sizes.architecture.std) == statistics
    ids = video.class_tokens(CLASSES, ["{}"], ours.cfg, ours.tokenizer, 40)
    texts = encode_texts(torch.tensor([[*text, *[pad] * (40 - len(text))] for text in ids]))
    features = F.normalize(frames.mean(0, keepdim=True))
    expected = (ours.logit_scale.exp() * features @ F.normalize(texts).T).softmax(1), features
    found = video.classifier(ours, CLASSES)(pixels.permute(0, 3, 1, 2)[None, None])
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-5)


def random_pixels(statistics):
    pixels = torch.randint(256, (3, 32, 32, 3), dtype=torch.uint8)
    mean, std = map(torch.tensor, statistics)
    return pixels, ((pixels / 255 - mean) / std).permute(0, 3, 1, 2)


@torch.no_grad()
@pytest.mark.parametrize(
    ("kind", "changes", "library", "statistics"),
    [
        ("clip", {"hidden_size": 64, "num_attention_heads": 1}, "", IMAGENET),
        ("clip", {}, "", OPENAI),
        ("clip", {"hidden_act": "gelu"}, "", OPENAI),
        ("clip", {"hidden_act": "relu"}, "transformers", OPENAI),
        ("siglip", {}, "transformers", SIGLIP),
        ("siglip2", {}, "transformers", SIGLIP),
    ],
)
def test_transformers_layout(tmp_path, kind, changes, library, statistics):
    theirs = save_transformers(tmp_path, kind, **changes)
    ours = video.load(tmp_path, "vifi_small", "template={}")
    assert ours.sizes.architecture.library == library
    pixels, normalised = random_pixels(statistics)
    inputs = {"pixel_values": normalised}
    if kind == "siglip2":
        processor = pytest.importorskip("transformers").Siglip2ImageProcessor(patch_size=8, max_num_patches=16)
        inputs = processor(list(pixels.numpy()), return_tensors="pt")
    frames = theirs.get_image_features(**inputs).pooler_output
    assert_agrees(
        ours, pixels, frames, lambda ids: theirs.get_text_features(ids).pooler_output, kind != "clip", statistics
    )


@torch.no_grad()
@pytest.mark.parametrize("kind", ["gelu", "quick_gelu", slow("siglip")])
def test_open_clips_layout(tmp_path, kind):
    open_clip = pytest.importorskip("open_clip")
    torch.manual_seed(0)
    image = {"image_size": 32, "patch_size": 8, "layers": 2, "width": 48, "head_width": 24, "mlp_ratio": 2.5}
    text = {"context_length": 40, "width": 32, "heads": 4, "layers": 2}
    settings = {"embed_dim": 192, "vision_cfg": image, "text_cfg": text, "quick_gelu": kind == "quick_gelu"}
    text["vocab_size"] = write_pieces(tmp_path) if kind == "siglip" else demo.write_tokenizer(tmp_path, [])
    if kind == "siglip":
        text |= {"no_causal_mask": True, "proj_bias": True, "pool_type": "last"}
        settings["vision_cfg"] = {"image_size": 32, "timm_model_name": "vit_tiny_patch16_224", "timm_proj": "none"}
        settings["vision_cfg"]["timm_model_kwargs"] = {"img_size": 32}
        settings["init_logit_bias"] = -10
    theirs = disturbed((open_clip.CustomTextCLIP if kind == "siglip" else open_clip.CLIP)(**settings))
    save_file(theirs.state_dict(), tmp_path / "open_clip_model.safetensors")
    statistics = (0.4, 0.5, 0.6), (0.2, 0.3, 0.4)
    config = {"model_cfg": settings, "preprocess_cfg": {"mean": statistics[0], "std": statistics[1]}}
    (tmp_path / "open_clip_config.json").write_text(json.dumps(config))
    pixels, normalised = random_pixels(statistics)
    for source in (tmp_path, tmp_path / "open_clip_model.safetensors"):
        ours = video.load(source, "vifi_small", "template={}")
        assert_agrees(ours, pixels, theirs.encode_image(normalised), theirs.encode_text, kind == "siglip", statistics)


def test_a_bare_state_dict_means_quick_gelu_and_says_so(clips, caplog):
    bare = clips / "clip.pt", "vifi_small", f"tokenizer={clips}"
    assert video.load(*bare).image.blocks[0].activation == "quick_gelu"
    assert "QuickGELU" in caplog.text and "activation=gelu" in caplog.text
    assert video.load(*bare, "activation=gelu").text.blocks[0].activation == "gelu"


@pytest.mark.parametrize(
    ("kind", "method"),
    [("siglip", "vifi"), slow("clip", "tc_clip"), slow("siglip", "vifi_image"), slow("siglip2", "vifi_text")],
)
def test_they_train_resume_and_predict_without_the_backbone(clips, tmp_path, kind, method):
    (backbone := tmp_path / "backbone").mkdir()
    save_transformers(backbone, kind, hidden_act="gelu")
    if method == "tc_clip":  # needs features as wide as the text
        save_transformers(backbone, kind, hidden_act="gelu", hidden_size=512, num_attention_heads=4)
    opts = f"backbone={backbone}", f"method={method}", "template={}"
    call(*tiny_arguments(clips, tmp_path / "unbroken", *opts))
    call(*tiny_arguments(clips, tmp_path / "paused", *opts, "max_steps=0"))
    start = checkpoint(tmp_path / "paused")["model"]
    shutil.rmtree(backbone)
    call(*tiny_arguments(clips, tmp_path / "paused", *opts))
    assert_same_run(tmp_path / "paused", tmp_path / "unbroken")
    model = video.load(tmp_path / "paused/last.pt")
    changed = {
        name.split(".")[0] for name, tensor in model.state_dict().items() if not torch.equal(tensor, start[name])
    }
    assert changed == {"vifi_image": {"image"}, "vifi_text": {"text"}}.get(method, {"image", "text", "logit_scale"})
    assert sum(video.recognise(model, min(clips.rglob("*.mp4")), CLASSES).values()) == pytest.approx(1)


def test_what_is_refused(tmp_path):
    save_transformers(tmp_path, "siglip")
    with pytest.raises(UserError, match="tc_clip reaches into CLIP's blocks"):
        video.load(tmp_path, "vifi_small", "method=tc_clip")
    save_transformers(tmp_path, "clip")
    with pytest.raises(UserError, match="activation: .* has quick_gelu"):
        video.load(tmp_path, "vifi_small", "activation=gelu")
    (tmp_path / "config.json").write_text('{"model_type": "blip"}')
    with pytest.raises(UserError, match="its model_type is blip"):
        video.load(tmp_path, "vifi_small")


def test_siglips_tokens(tmp_path):
    write_pieces(tmp_path)
    definition = (tmp_path / "tokenizer.json").read_text()
    plain, strict = (SiglipTokenizer(definition, "", drops_punctuation) for drops_punctuation in (False, True))
    assert plain.enclose(plain.encode("A  b.")) == (3, 4, 3, 5, 30, 1)
    assert strict.encode("A_b.") == [3, 4, 3, 5]


@pytest.mark.thorough
@torch.no_grad()
def test_the_real_siglip_agrees_with_transformers():
    transformers = pytest.importorskip("transformers")
    name = "google/siglip-base-patch16-224"
    try:
        folder = [find_pretrained(name, file) for file in ("model.safetensors", "config.json", "tokenizer.json")][
            0
        ].parent
    except UserError:
        pytest.skip(f"needs the network, for {name}")
    theirs = transformers.AutoModel.from_pretrained(folder)
    pixels = torch.from_numpy(np.random.default_rng(0).integers(256, size=(2, 3, 224, 224), dtype=np.uint8))
    frames = theirs.get_image_features(pixels / 127.5 - 1).pooler_output
    _, features = video.classifier(video.load(name, "vifi_small"), [])(pixels[None, None])
    torch.testing.assert_close(features, F.normalize(frames.mean(0, keepdim=True)), rtol=0, atol=1e-4)
