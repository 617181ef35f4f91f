"""Texts, the sources of weights, and the step, on tiny models."""

import copy
import json
import zipfile

import ftfy
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import common
import demo
import train_video_clip as video
from formats.clip_weights import Weights, read_weights
from formats.errors import UserError
from formats.tokenizer import ClipTokenizer
from tests.support import ROOT
from tests.video_clip.support import METHODS, config, random_batch, scheduled_rates, tiny_model

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def hub_clip(tmp_path_factory):
    """A transformers CLIP whose towers differ in every size, and the folder that it is saved in."""
    transformers = pytest.importorskip("transformers")
    text = {"hidden_size": 64, "num_attention_heads": 1, "intermediate_size": 256, "num_hidden_layers": 3}
    text |= {"vocab_size": 20, "bos_token_id": 18, "eos_token_id": 19}
    image = {"hidden_size": 128, "num_attention_heads": 2, "intermediate_size": 512, "num_hidden_layers": 2}
    image |= {"image_size": 42, "patch_size": 14}
    torch.manual_seed(0)
    model = transformers.CLIPModel(transformers.CLIPConfig(text_config=text, vision_config=image, projection_dim=48))
    for parameter in model.requires_grad_(False).parameters():
        parameter += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(folder := tmp_path_factory.mktemp("clip"))
    return model, folder


def load_backbone(source):
    return video.load_model(config(), read_weights({}, source, str(source)), source)


@torch.no_grad()
def test_any_size_and_any_packing_agree_with_transformers(hub_clip):
    theirs, folder = hub_clip
    ours = load_backbone(folder)
    clips = torch.randn(2, 3, 3, 42, 42)
    frames = theirs.visual_projection(theirs.vision_model(clips.flatten(0, 1)).pooler_output).view(2, 3, -1)

    @given(st.lists(st.lists(st.integers(0, 2), max_size=75), min_size=1, max_size=12), st.integers(1, 3))
    def check(words, templates):
        ids = [
            (18, *range(3, 3 + template), *text[: 75 - template], 19) for template in range(templates) for text in words
        ]
        padded = torch.tensor([[*text, *[0] * (77 - len(text))] for text in ids])
        each = F.normalize(theirs.text_projection(theirs.text_model(padded).pooler_output), dim=1)
        classes = F.normalize(each.view(templates, len(words), -1).mean(0), dim=1)
        expected = theirs.logit_scale.exp() * F.normalize(frames.mean(1), dim=1) @ classes.T
        texts = video.pack_texts(ids, len(words), CPU)
        torch.testing.assert_close(ours(clips, texts, ours.encode_texts(texts))[0], expected, rtol=0, atol=1e-4)

    check()


def test_shared_prefixes_are_packed_once():
    texts = video.pack_texts([(9, 1, 2, 3, number, 8) for number in range(10, 30)], 20, CPU)
    assert texts.tokens.shape == (1, 4 + 2 * 20)


def test_a_folder_with_pytorch_model_bin_and_its_config(hub_clip, tmp_path):
    theirs, folder = hub_clip
    torch.save(theirs.state_dict(), tmp_path / "pytorch_model.bin")
    settings = json.loads((folder / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(settings))
    torch.testing.assert_close(load_backbone(tmp_path).state_dict(), load_backbone(folder).state_dict())


class Holder(nn.Module):
    def forward(self, x):
        return x


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_openais_torchscript_archive_is_read_without_its_code(tmp_path):
    state = {name: tensor.half() for name, tensor in demo.untrained_clip(10).items()}
    root = Holder()
    for name, tensor in state.items():
        *parents, leaf = name.split(".")
        module = root
        for parent in parents:
            if not hasattr(module, parent):
                module.add_module(parent, Holder())
            module = getattr(module, parent)
        module.register_parameter(leaf, nn.Parameter(tensor))
    for name in ("input_resolution", "context_length", "vocab_size"):
        root.register_buffer(name, torch.tensor(32))
    torch.jit.script(root).save(tmp_path / "ViT.pt")
    torch.save(state, tmp_path / "plain.pt")
    with zipfile.ZipFile(tmp_path / "ViT.pt") as archive, zipfile.ZipFile(tmp_path / "garbled.pt", "w") as garbled:
        for name in archive.namelist():
            garbled.writestr(name, b"not code" if "/code/" in name else archive.read(name))
    for name in ("ViT.pt", "garbled.pt"):
        loaded = load_backbone(tmp_path / name).state_dict()
        torch.testing.assert_close(loaded, load_backbone(tmp_path / "plain.pt").state_dict(), rtol=0, atol=0)
        assert loaded["image.projection"].dtype == torch.float32


def test_weights_load_whole_or_not_at_all(tmp_path):
    clip = demo.untrained_clip(10)
    torch.save(clip, tmp_path / "clip.pt")
    tuned = {name: tensor for name, tensor in clip.items() if "token_embedding" not in name}
    prompted, tc_clip = (tiny_model(method)[0].state_dict() for method in ("vifi_prompted", "tc_clip"))
    wider = {name: tensor for name, tensor in demo.untrained_clip(10, 128).items() if name in tuned}
    cases = [
        ({name: tensor for name, tensor in tuned.items() if name != "ln_final.bias"}, "vifi", "1 missing"),
        (tuned | {"head.weight": torch.ones(1)}, "vifi", "1 unexpected"),
        (wider, "vifi", "is not the CLIP that W was tuned from"),
        ({"pre.0.conv.weight": torch.ones(1)}, "vifi", "holds no CLIP"),
        (prompted, "vifi", "needs --opts method=vifi_prompted prompt_tokens=3 prompt_depth=2"),
        (tc_clip, "vifi", "needs --opts method=tc_clip"),
        (tuned, "tc_clip", "needs its own trained --weights"),
    ]
    for state, method, message in cases:
        cfg = config(f"backbone={tmp_path / 'clip.pt'}", f"method={method}")
        with pytest.raises(UserError, match=message):
            video.load_model(cfg, read_weights({"model": state}, "W", cfg.backbone), "W")


@pytest.mark.parametrize("method", ["vifi_prompted", "tc_clip"])
def test_any_tensor_can_start_fresh(method):
    trained, texts, cfg = tiny_model(method)
    model = video.load_model(cfg, Weights(trained.state_dict()), "W", fresh=["*"])
    assert all(0 < tensor.abs().max() < 3 for name, tensor in model.state_dict().items() if "norm" not in name)
    assert not torch.equal(model.image.patches, trained.image.patches)
    clips, _ = video.augment(random_batch(2, cfg), 5, cfg)
    assert model(clips, texts, model.encode_texts(texts))[0].isfinite().all()


def test_fresh_prompts_may_differ_in_number_from_the_checkpoints():
    state = tiny_model("vifi_prompted")[0].state_dict()
    cfg = config("method=vifi_prompted", "prompt_tokens=5", "prompt_depth=1")
    model = video.load_model(cfg, Weights(state), "W", fresh=["*.prompts.*"])
    assert [len(prompts) for prompts in model.image.prompts] == [5]
    assert torch.equal(model.image.patches, state["image.patches"])


def test_what_tc_clip_starts_from():
    model, _, cfg = tiny_model("tc_clip", "lr_lag=0")
    adapter = model.text.prompt_adapter.state_dict()
    last = model.text.blocks[-1].state_dict()
    assert all(torch.equal(tensor, last[name.replace("context_norm", "norm1")]) for name, tensor in adapter.items())
    assert torch.equal(model.text.prompts[0], model.text.tokens[[1, 2, 3]])
    optimizer = video.build_optimizer(model, cfg)
    _, fast = optimizer.param_groups
    assert {*fast["params"]} == {*model.text.prompts, *model.text.prompt_adapter.parameters()}
    rates = list(scheduled_rates(optimizer, cfg, steps_per_epoch=10))
    share = 1 / (10 * cfg.warmup_epochs)
    assert rates[1] == pytest.approx([share * cfg.lr, share * 10 * cfg.lr])
    assert rates[-1] == pytest.approx([cfg.lr / 100, cfg.lr / 100], rel=0.03)  # both end at the same floor


@pytest.mark.parametrize(
    ("method", "moves"),
    [
        ("vifi", lambda name: True),
        ("vifi_image", lambda name: name.startswith("image.")),
        ("vifi_text", lambda name: name.startswith("text.")),
        ("vifi_prompted", lambda name: ".prompts." in name),
        ("tc_clip", lambda name: True),
    ],
)
def test_what_each_method_trains(method, moves):
    model, texts, cfg = tiny_model(method, "lr=0.01")
    before = copy.deepcopy(model.state_dict())
    updater = common.Updater(model, video.build_optimizer(model, cfg), torch.float32)
    micro_batches = [common.MicroBatch((random_batch(4, cfg), slice(None)), 4, 1)]
    video.train_step(model, updater, micro_batches, cfg, common.MetricLogger(), texts, model.encode_texts(texts))
    moved = [name for name, tensor in model.state_dict().items() if not torch.equal(tensor, before[name])]
    assert moved == [name for name in before if moves(name) and name != "text.tokens"]


@pytest.mark.parametrize("method", METHODS)
def test_micro_batches_and_one_text_pass_give_the_whole_batchs_gradient(method, monkeypatch):
    model, texts, cfg = tiny_model(method, "batch_size=10", "micro_batch_size=3")
    whole = random_batch(10, cfg)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    clips, targets = video.augment(whole, 5, cfg)
    clips = video.normalise(clips)
    loss = F.cross_entropy(model(clips, texts, model.encode_texts(texts))[0], targets, label_smoothing=0.1)
    expected = torch.autograd.grad(loss, trained)
    micro_batches = []
    for part in common.Order(10, cfg).parts:
        loaded, rows = video.whole_groups(part, cfg.mix_group)
        groups = video.Batch(*(tensor[loaded] for tensor in whole))
        size = part.stop - part.start
        micro_batches.append(common.MicroBatch((groups, rows), size, size / 10))
    log = common.MetricLogger()
    updater = common.Updater(model, video.build_optimizer(model, cfg), torch.float32)
    monkeypatch.setattr(updater, "step", lambda *_: 0)
    video.train_step(model, updater, micro_batches, cfg, log, texts, model.encode_texts(texts))
    torch.testing.assert_close([parameter.grad for parameter in trained], list(expected), rtol=1e-4, atol=1e-5)
    assert log.loss.global_avg == pytest.approx(loss.item(), abs=1e-5)


@given(st.integers(1, 40), st.integers(1, 12), st.integers(1, 9))
def test_a_summary_is_the_papers_rounds_of_weighted_means(count, target, step):
    cfg = config(f"context_tokens={target}", f"merges_per_round={step}")
    seeds = torch.randn(1, count, 8, generator=torch.Generator().manual_seed(count))
    tokens = [(seed, 1) for seed in seeds[0]]
    for removed in video.merge_rounds(count, cfg):
        even, odd = tokens[::2], tokens[1::2]
        best = [max((float(F.cosine_similarity(a, b, 0)), j) for j, (b, _) in enumerate(odd)) for a, _ in even]
        ranked = sorted(range(len(even)), key=lambda i: -best[i][0])
        for i in ranked[:removed]:
            (a, m), (b, n) = even[i], odd[best[i][1]]
            odd[best[i][1]] = (m * a + n * b) / (m + n), m + n
        tokens = [even[i] for i in ranked[removed:]] + odd
    torch.testing.assert_close(video.summarise(seeds, cfg)[0], torch.stack([token for token, _ in tokens]))


def test_class_texts(clips):
    tokenizer = ClipTokenizer((clips / "tokenizer.json").read_text(), "demo")

    def tokens(*classes, method="vifi"):
        return video.class_tokens(classes, ["{} {0}"], config(f"method={method}"), tokenizer, 77)

    assert tokens("Fish &amp;  Chips") == tokens("fish & chips")
    assert tokens("PlayFIFAOnline_now", method="tc_clip") == tokens("play fifa online now", method="tc_clip")
    for classes, message in ((["a", "A"], "the same text"), (["z " * 80], "CLIP takes 77"), ([" "], "empty")):
        with pytest.raises(UserError, match=message):
            tokens(*classes)
    assert len(video.read_templates(config(f"template={ROOT / 'configs/action_templates.txt'}"))) == 8
    with pytest.raises(UserError, match="no {} for the name"):
        video.read_templates(config("template=a photo"))


@given(st.text(st.characters(min_codepoint=32, max_codepoint=126, exclude_characters="&")))
def test_ftfy_leaves_plain_text_alone_so_the_tokenizer_may_skip_it(text):
    assert ftfy.fix_text(text) == text


def test_accuracies():
    shares = np.array([[7, 6, 5, 4, 3, 2, 1]] * 4) / 28
    scores, per_class = video.accuracies(shares, np.array([0, 0, 4, 5]))
    assert scores == {"top1": 50, "top5": 75, "class_mean": pytest.approx(100 / 3)}
    assert per_class == {0: 100, 4: 0, 5: 0}
    assert video.accuracies(np.array([[0.9, 0.1], [0.5, 0.5]]), np.array([1, 0]))[0]["top5"] == 100
