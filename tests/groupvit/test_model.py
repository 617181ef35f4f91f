"""The model, the loss, the exact large batch and the scores."""

import collections
import itertools
import math
import random
import re
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import train_groupvit as groupvit
from formats.errors import UserError
from formats.hub import read_pretrained
from formats.packing import PackedTexts, pack_texts
from tests.groupvit.support import (
    QUIET,
    SIZES,
    collate,
    config,
    floats_of,
    gradients,
    made_up,
    random_pairs,
    step,
    tiny_model,
)
from tests.support import ROOT, TORCHRUN, launch

# A norm or a softmax cancels these biases, so all that they have for a gradient is rounding.
CANCELLED = r"((mixer|inherit)\.mlp\.down|look_k|assign_q|last_norm|head\.\w+\.up)\.bias"


def assert_same_gradients(actual, expected):
    """The whole to 1e-4 of its norm. In fp64 also each tensor to 1e-10; in fp32, rounding moves small ones by 4e-4."""
    assert actual.keys() == expected.keys()
    errors = {name: (actual[name] - gradient).norm() for name, gradient in expected.items()}
    assert torch.stack(list(errors.values())).norm() <= 1e-4 * torch.nn.utils.get_total_norm(expected.values())
    for name, gradient in expected.items():
        if gradient.dtype == torch.float64 and not re.search(CANCELLED, name):
            assert errors[name] <= 1e-10 * gradient.norm(), name


def one_pass(*opts):
    """The plain way, written without the script's step or loss."""
    model, cfg = tiny_model(*QUIET, *opts)
    pixels, erased, packed, _ = collate(random_pairs(11, cfg))
    images = F.normalize(model.embed_images(groupvit.normalise(pixels, erased)))
    texts = F.normalize(model.embed_texts(packed)).view(11, 4, -1)
    labels = torch.arange(11)
    logits = model.head.logit_scale.exp() * images @ texts[:, 0].T
    loss = F.cross_entropy(logits, labels) + F.cross_entropy(logits.T, labels)
    labels = labels.repeat_interleave(3)
    logits = model.head.multi_label_logit_scale.exp() * images @ texts[:, 1:].flatten(0, 1).T
    loss += F.cross_entropy(logits, F.one_hot(labels).T / 3) + F.cross_entropy(logits.T, labels)
    (loss / 2).backward()
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}, model


@pytest.mark.parametrize("micro", [11, 6, 3, 1])
@pytest.mark.parametrize("freeze", ["[]", "[encoders.*]", "[encoders.text.*]"])
@pytest.mark.parametrize("bits", [32, 64])
def test_micro_batches_give_the_gradient_of_one_pass(micro, freeze, bits):
    with floats_of(bits):
        expected, plain = one_pass(f"freeze={freeze}")
        actual, model = gradients(f"micro_batch_size={micro}", f"freeze={freeze}")
    assert {torch.finfo(gradient.dtype).bits for gradient in expected.values()} == {bits}
    assert_same_gradients(actual, expected)
    torch.testing.assert_close(dict(model.named_buffers()), dict(plain.named_buffers()))


def test_processes_give_the_gradient_of_one_pass(tmp_path):
    """2 x 1, 2 x 2, and 2 x 6, where one rank has a filler; then with either part of the model frozen."""
    cases = ["micro_batch_size=6", "micro_batch_size=3", "micro_batch_size=1", "freeze=[encoders.*]", "freeze=[head.*]"]
    people = "id_weight=1 sdm_weight=1"
    launch(*TORCHRUN, "--nproc-per-node=2", "-m", "tests.groupvit.ranks", tmp_path, *cases, people, cwd=ROOT)
    with floats_of(64):
        expected, _ = gradients(*people.split())
    assert expected["head.classifier.weight"].any()
    for rank in range(2):
        assert_same_gradients(torch.load(tmp_path / f"{len(cases)}_64_{rank}.pt"), expected)
    for (number, case), bits, rank in itertools.product(enumerate(cases), (32, 64), range(2)):
        with floats_of(bits):
            assert_same_gradients(torch.load(tmp_path / f"{number}_{bits}_{rank}.pt"), one_pass(case)[0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("opts", "passes"), [([], 7), (["micro_batch_size=11"], 1), (["freeze=[encoders.*]"], 4)])
def test_a_rerun_has_the_noise_of_the_first_pass(dtype, opts, passes):
    model, cfg = tiny_model("micro_batch_size=3", "drop_path=0.5", "erase=1", *opts)
    seen = []
    model.encoders.register_forward_hook(lambda module, inputs, output: seen.append(output.detach()))
    for _ in range(2):
        step(model, cfg, random_pairs(11, cfg), dtype, rate=0, seed=len(seen))
    assert len(seen) == 2 * passes
    assert all(torch.equal(first, rerun) for first, rerun in zip(seen, seen[4:passes], strict=False))
    assert not torch.allclose(seen[0], seen[passes], atol=1e-3)  # the next step has other noise


def test_saved_activations_follow_the_micro_batch():
    def peak(count, micro):
        class Saved:
            def __init__(self, tensor):
                self.tensor, self.size = tensor.detach(), tensor.nbytes
                held.append(held[-1] + self.size)

            def __del__(self):
                held.append(held[-1] - self.size)

        held, (model, cfg) = [0], tiny_model(f"micro_batch_size={micro}", "image_size=[64,64]")
        with torch.autograd.graph.saved_tensors_hooks(Saved, lambda saved: saved.tensor):
            step(model, cfg, random_pairs(count, cfg))
        return max(held)

    assert peak(64, 8) < 1.25 * peak(8, 8) < peak(64, 64) / 4


def test_the_loss_sees_the_micro_batches_of_its_rows(monkeypatch):
    seen = []
    compute_losses = groupvit.compute_losses
    monkeypatch.setattr(groupvit, "compute_losses", lambda *given: seen.append(given[1]) or compute_losses(*given))
    model, cfg = tiny_model("micro_batch_size=3")
    pairs = random_pairs(5, cfg)
    step(model, cfg, pairs)
    assert torch.equal(torch.cat([batch.pixels for batch in seen[0]]), collate(pairs).pixels)


def test_the_loss_in_pieces():
    torch.manual_seed(0)
    images, texts = torch.randn(600, 8), torch.randn(600, 1, 8)
    logits, labels = images @ texts[:, 0].T, torch.arange(600)
    each = sum(F.cross_entropy(side, labels, reduction="none") for side in (logits, logits.T)) / 2
    torch.testing.assert_close(groupvit.contrastive_loss(images, texts, slice(10, 590)), each[10:590].mean())
    assert groupvit.contrastive_loss(images, texts, slice(600, 600)) == 0


def test_the_noise_draws_groups_by_their_probability():
    model, _ = tiny_model()
    grouping, weights = model.encoders.image.stages[1].grouping, []
    for layer in (grouping.assign_q, grouping.assign_k):
        torch.nn.init.normal_(layer.weight, std=1)
    grouping.assign_v.register_forward_hook(lambda module, inputs, output: torch.ones_like(output))
    grouping.assign_out.register_forward_pre_hook(lambda module, inputs: weights.append(inputs[0][..., 0]))
    token, group_tokens = torch.randn(1, 1, 16), torch.randn(1, 3, 16)
    _, logits = grouping(token.expand(20000, -1, -1), group_tokens.expand(20000, -1, -1))
    assert set(weights[0].unique().tolist()) == {0, 0.5}  # one token, over its count + 1
    assert logits[0].softmax(0).std() > 0.05
    torch.testing.assert_close(2 * weights[0].mean(0), logits[0].softmax(0)[:, 0], atol=0.012, rtol=0)


def test_stochastic_depth():
    with torch.device("meta"):
        blocks = [block for stage in groupvit.ImageEncoder(config()).stages for block in stage.blocks]
    np.testing.assert_allclose([block.drop_path for block in blocks], np.arange(12) / 110)
    torch.manual_seed(0)
    block = groupvit.Block(2, 1, F.gelu, drop_path=0.1).requires_grad_(False)
    for layer, bias in ((block.out, [1.0, 0.0]), (block.mlp.down, [0.0, 1.0])):  # each branch adds to one channel
        layer.weight.zero_()
        layer.bias.copy_(torch.tensor(bias))
    added = block(torch.zeros(5000, 3, 2))
    assert (added == added[:, :1]).all() and added.max() == pytest.approx(1 / 0.9)
    assert (added == 0).float().mean((0, 1)).tolist() == pytest.approx([0.1, 0.1], abs=0.015)
    assert (block.eval()(torch.zeros(100, 3, 2)) == 1).all()


def test_initial_weights():
    torch.manual_seed(0)
    state = groupvit.GroupViT(config("depths=[1,1,1]"), 1000).state_dict()
    image = {"positions": 0.02, "stages.0.group_tokens": 0.02, "stages.1.group_tokens": 0}
    image |= {"stages.0.grouping.assign_q.weight": 0.02, "stages.2.blocks.0.mlp.up.bias": 0}
    text = {"tokens": 0.02, "positions": 0.01, "blocks.3.qkv.weight": 256**-0.5, "blocks.3.mlp.up.weight": 512**-0.5}
    text |= {f"blocks.3.{name}.weight": (256 * 24) ** -0.5 for name in ("out", "mlp.down")} | {"blocks.3.out.bias": 0}
    for tower, deviations in (("image", image), ("text", text)):
        for name, deviation in deviations.items():
            assert state[f"encoders.{tower}.{name}"].square().mean().sqrt() == pytest.approx(deviation, rel=0.03), name
    assert state["head.logit_scale"] == state["head.multi_label_logit_scale"] == pytest.approx(math.log(1 / 0.07))


@pytest.mark.parametrize(
    "opts",
    [
        ["depths=[1,1]", "group_tokens=[6]", "groups=[2]"],
        ["depths=[1,1,1,0]", "group_tokens=[6,4,3]", "groups=[5,3,2]"],
        ["image_size=[50,27]"],
        ["multi_label=0"],
    ],
)
def test_other_shapes_train_and_segment(opts):
    model, cfg = tiny_model("micro_batch_size=3", *opts)
    before = {name: parameter.clone() for name, parameter in model.named_parameters() if parameter.ndim != 1}
    step(model, cfg, random_pairs(5, cfg))
    assert not [name for name, tensor in before.items() if torch.equal(tensor, model.get_parameter(name))]
    classes = F.normalize(torch.randn(3, 16))
    for size in [(100, 150), (1, 1), (3, 900), (33, 32)]:
        labels = groupvit.segment(model.eval(), torch.randint(256, (1, *size, 3)).byte(), classes, None)
        assert labels.shape == size and labels.max() < 3


def test_frozen_parts_stay_as_they_are():
    model, cfg = tiny_model("freeze=[encoders.*,head.text.*]")
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    step(model, cfg, random_pairs(5, cfg))
    changed = {name for name, tensor in model.state_dict().items() if not torch.equal(tensor, before[name])}
    assert {name.split(".")[1] for name in changed} == {"image", "logit_scale", "multi_label_logit_scale"}
    assert all(name.startswith("head.") for name in changed)
    with pytest.raises(UserError, match="'img_encoder.*' matches no name"):
        tiny_model("freeze=[img_encoder.*]")


def test_a_step_that_is_not_finite_changes_nothing():
    model, cfg = tiny_model("micro_batch_size=2")
    before = {name: tensor.clone() for name, tensor in model.state_dict().items() if tensor.is_floating_point()}
    model.encoders.register_forward_hook(lambda module, inputs, output: output * math.nan)
    step(model, cfg, random_pairs(5, cfg))
    assert all(torch.equal(tensor, model.state_dict()[name]) for name, tensor in before.items())


@given(st.lists(st.lists(st.integers(0, 3), min_size=1, max_size=77).map(tuple), max_size=12), st.integers(1, 80))
def test_packing_changes_no_feature(texts, row_length):
    def alone(text):
        length, last = len(text), torch.tensor([[len(text) - 1]])
        causal = torch.ones(1, length, length, dtype=torch.bool).tril()
        return PackedTexts(torch.tensor([text]), torch.arange(length)[None], causal, last, torch.tensor([0]))

    encoder, texts = tiny_model()[0].encoders.text, texts + texts[:2] + [text[:3] for text in texts[:2]]
    expected = torch.cat([torch.zeros(0, 16), *(encoder(alone(text)) for text in texts)])
    torch.testing.assert_close(encoder(pack_texts(texts, row_length)), expected)


def test_a_single_class_leaves_a_background():
    """Of two groups, one is like the class and one is more like no text at all."""
    model, _ = tiny_model()
    model.head.image = torch.nn.Identity()
    model.embed_classes = lambda *_: torch.eye(3)[1:]
    background = groupvit.find_background(model, ["background", "cat"])
    groups = torch.tensor([[[1, 0.2, 0], [0.3, 0.5, 0]]])
    assert groupvit.group_scores(model, groups, torch.eye(3)[:1], background).argmax(2).tolist() == [[1, 0]]


def test_background_words_take_the_groups_that_are_most_like_them():
    model, _ = tiny_model("background_words=[sky, grass]")
    model.head.image = torch.nn.Identity()
    model.embed_classes = lambda words, _: torch.eye(3)[[["cat", "sky", "grass"].index(word) for word in words]]
    background = groupvit.find_background(model, ["background", "cat"])
    groups = torch.tensor([[[1, 0, 0], [0.5, 0.49, 0.49], [0.4, 0, 0.5]]])
    assert groupvit.group_scores(model, groups, torch.eye(3)[:1], background).argmax(2).tolist() == [[1, 1, 0]]


@torch.no_grad()
def test_small_group_makes_empty_groups_the_mean_of_the_others():
    model, cfg = tiny_model("small_group=8")
    grouping = next(part for part in model.eval().modules() if isinstance(part, groupvit.Grouping))
    one_patch, group_tokens = torch.randn(1, 1, cfg.width), torch.randn(1, cfg.group_tokens[0], cfg.width)
    groups, logits = grouping(one_patch, group_tokens)
    grouping.small_group = 0
    plain = grouping(one_patch, group_tokens)[0]
    torch.testing.assert_close(groups, plain[:, logits.argmax()].expand_as(groups))
    assert not torch.allclose(plain, groups)


def test_a_text_ends_at_its_first_end_token():
    assert groupvit.pack_texts([[18, 1, 19, 2, 19]]).tokens[0, :5].tolist() == [18, 1, 19, 0, 0]


def test_one_long_caption_pads_no_other():
    random.seed(0)
    texts = [(*random.choices(range(18), k=random.randint(6, 20)), 19) for _ in range(255)] + [(1,) * 76 + (19,)]
    assert pack_texts(texts, 64).tokens.numel() < 1.08 * sum(map(len, texts))


@given(st.data())
def test_ranking_equals_the_definition(data):
    ids = st.lists(st.integers(0, 4), min_size=1, max_size=15)
    queries, gallery = data.draw(ids), data.draw(ids)
    rows = st.lists(st.integers(0, 3), min_size=len(gallery), max_size=len(gallery))  # full of ties
    similarity, expected = [data.draw(rows) for _ in queries], []
    for row, person in zip(similarity, queries, strict=True):
        order = sorted(range(len(gallery)), key=lambda index: -row[index])
        ranks = [rank for rank, index in enumerate(order, 1) if gallery[index] == person]
        precisions = [number / rank for number, rank in enumerate(ranks, 1)]
        expected.append(
            [*(ranks[0] <= k for k in (1, 5, 10)), np.mean(precisions), precisions[-1]] if ranks else [0] * 5
        )
    actual = groupvit.rank_gallery(torch.tensor(similarity).float(), torch.tensor(queries), torch.tensor(gallery))
    np.testing.assert_allclose(actual[:, :5], 100 * np.array(expected, float))
    assert actual[:, 5].tolist() == np.argmax(similarity, 1).tolist()


def test_the_authors_trainer_file(tmp_path, monkeypatch):
    """It holds a pickled OmegaConf object, which must not need that library, and the RedCaps model has one scale."""
    names = {"omegaconf.dictconfig": "DictConfig", "omegaconf.base": "ContainerMetadata", "omegaconf": "Other"}
    objects = []
    for module, name in names.items():
        monkeypatch.setitem(sys.modules, module, type(sys)(module))
        setattr(sys.modules[module], name, type(name, (), {"__module__": module}))
        objects.append(getattr(sys.modules[module], name)())
    vars(objects[0]).update(_metadata=objects[1], _content={"kind": dict, "cache": collections.defaultdict(dict)})
    state = made_up("weights")
    del state["multi_label_logit_scale"]
    extras = {"config": objects[0], "metrics": collections.defaultdict(float, a=1.0), "max_miou": np.float64(52.3)}
    torch.save({"model": state, "epoch": 29, **extras}, tmp_path / "W.pth")
    monkeypatch.undo()
    checkpoint = read_pretrained(tmp_path / "W.pth")
    model = groupvit.load_model(config(), checkpoint, "W.pth")
    assert torch.equal(model.encoders.image.positions, state["img_encoder.pos_embed"])
    assert model.head.multi_label_logit_scale.item() == pytest.approx(math.log(1 / 0.07))
    assert groupvit.load_model(config(name="groupvit_reid"), checkpoint, "W.pth").head.multi_label_logit_scale is None
    with pytest.raises(UserError, match="do not fit the configured model"):
        groupvit.load_model(config(*SIZES), checkpoint, "W.pth")
    with pytest.raises(UserError, match="holds no GroupViT"):
        groupvit.load_model(config(), {"net": {"weight": torch.zeros(1)}}, "W.pth")
