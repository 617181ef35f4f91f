"""GroupViT's code for GPUs. Where that is enough, it runs on the meta device."""

import pytest
import torch
from torch.utils.data._utils.pin_memory import pin_memory

import common
import train_groupvit as groupvit
from tests.groupvit.support import call, collate, floats_of, gradients, random_pairs, step, tiny_arguments, tiny_model
from tests.groupvit.test_model import assert_same_gradients
from tests.support import HostWaits, gpu_waits_forbidden, log, metrics, needs_gpu


def prepared_step(device, dtype):
    model, cfg = tiny_model("image_size=[48,16]", device=device)
    updater = common.Updater(model, groupvit.build_optimizer(model, cfg), dtype, 5, forward=model.encoders)
    batch = [common.MicroBatch(collate(random_pairs(size, cfg)), size, size / 7) for size in (4, 3)]
    if device == "cuda":
        batch = [micro._replace(tensors=pin_memory(micro.tensors)) for micro in batch]
    return lambda: groupvit.train_step(model, updater, batch, cfg, common.MetricLogger(), [7])


def test_a_step_never_waits_for_the_device():
    take_step = prepared_step("cpu", torch.bfloat16)
    take_step()  # makes the optimizer's state
    with HostWaits() as waits:
        take_step()
    assert waits.found == []


def test_no_tensor_is_left_on_the_host():
    model, cfg = tiny_model("image_size=[48,16]", device="meta")
    batch = collate(random_pairs(2, cfg))
    pixels, erased, texts, _ = common.to_device(batch, torch.device("meta"))
    outputs = model.head(model.encoders(groupvit.normalise(pixels, erased), texts))
    groupvit.compute_losses(outputs, [batch], model, cfg)["loss"].backward()
    assert all(parameter.grad.is_meta for parameter in model.parameters())


@needs_gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_step_on_a_gpu_never_synchronises(dtype):
    take_step = prepared_step("cuda", dtype)
    take_step()
    with gpu_waits_forbidden():
        take_step()


@needs_gpu
@pytest.mark.parametrize("bits", [32, 64])
def test_micro_batches_on_a_gpu_give_the_gradient_of_one_pass(bits):
    with floats_of(bits):
        assert_same_gradients(*(gradients(f"micro_batch_size={micro}", device="cuda")[0] for micro in (3, 11)))


@needs_gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_rerun_on_a_gpu_has_the_noise_of_the_first_pass(dtype):
    model, cfg = tiny_model("micro_batch_size=3", "drop_path=0.5", "erase=1", device="cuda")
    seen = []
    model.encoders.register_forward_hook(lambda module, inputs, output: seen.append(output.detach()))
    step(model, cfg, random_pairs(11, cfg), dtype)
    torch.testing.assert_close(seen[:3], seen[4:], rtol=0, atol=0)


@needs_gpu
@pytest.mark.parametrize("precision", ["auto", "fp16", "fp32"])
def test_a_run_on_a_gpu(scenes, tmp_path, precision):
    call(*tiny_arguments(scenes, tmp_path, "device=cuda", f"precision={precision}", "micro_batch_size=3"))
    assert all(row["loss"] > 0 for row in log(tmp_path) if "loss" in row)
    assert {"top1", "miou", "rank1"} <= metrics(tmp_path).keys()
    call("--predict", scenes / "images/0.jpg", "--classes", "background", "box", "--output", tmp_path)
    assert (tmp_path / "mask_0_0.png").exists()
