"""Visual Dialog's code for GPUs. Where that is enough, they run on the CPU or the meta device."""

import copy
import math

import pytest
import torch

import common
import train_visdial as visdial
from tests.support import HostWaits, gpu_waits_forbidden, log, metrics, needs_gpu, slow
from tests.visdial.support import (
    MODELS,
    assert_same_gradients,
    call,
    gradients,
    micro_batch,
    tiny_arguments,
    tiny_model,
)

RECIPES = [*MODELS.values(), ["loss=r3"], ["loss=r4", "encoder=rva"]]


def prepared_step(data, opts, device, dtype):
    model, dialogs = tiny_model(data, *opts, device=device)
    updater = common.Updater(model, visdial.build_optimizer(model, dialogs.cfg), dtype)
    micro_batches = [common.to_device(micro_batch(dialogs, -1), updater.device)]
    return lambda: visdial.train_step(model, updater, micro_batches, dialogs.cfg, common.MetricLogger())


@pytest.mark.parametrize("opts", RECIPES, ids=" ".join)
def test_a_step_never_waits_for_the_device(dialogs, opts):
    take_step = prepared_step(dialogs, opts, "cpu", torch.bfloat16)
    with HostWaits() as waits:
        take_step()
    assert waits.found == []


@pytest.mark.parametrize("opts", [*map(slow, RECIPES[:-3]), *RECIPES[-3:]], ids=" ".join)
def test_no_tensor_is_left_on_the_host(dialogs, opts):
    model, dataset = tiny_model(dialogs, *opts, "layers=1", device="meta")
    batch = common.to_device(micro_batch(dataset).tensors, torch.device("meta"))
    visdial.compute_losses(model(*batch), batch, model, dataset.cfg)["loss"].backward()
    assert all(parameter.grad.is_meta for parameter in model.parameters())


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize("decay", [0, 0.1])
def test_adamax_is_pytorchs_but_for_the_steps_that_it_skips(device, decay):
    torch.manual_seed(0)
    ours = torch.nn.Linear(5, 3, device=device)
    theirs = copy.deepcopy(ours)
    reference = torch.optim.Adamax(theirs.parameters(), 0.1, weight_decay=decay)
    updater = common.Updater(ours, common.Adamax(ours.parameters(), 0.1, weight_decay=decay), torch.float32)
    for step, x in enumerate(torch.randn(9, 4, 5, device=device)):
        is_skipped = step in (0, 4)
        updater.backward(ours(x).square().sum() * (math.inf if is_skipped else 1), 1)
        updater.step()
        if not is_skipped:
            theirs(x).square().sum().backward()
            reference.step()
            reference.zero_grad()
        if step == 6:  # a released checkpoint has PyTorch's state
            updater.optimizer.load_state_dict(copy.deepcopy(reference.state_dict()))
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@needs_gpu
@pytest.mark.filterwarnings("error:RNN module weights")  # cuDNN would copy them at each call
@pytest.mark.parametrize("opts", RECIPES, ids=" ".join)
def test_a_step_on_a_gpu_never_synchronises(dialogs, opts):
    take_step = prepared_step(dialogs, opts, "cuda", torch.bfloat16)
    take_step()
    torch.cuda.manual_seed(1)  # as before every step of a run
    with gpu_waits_forbidden():
        take_step()


@needs_gpu
@pytest.mark.parametrize("name", ["lf", "lf_gen", "lf_enhanced_p1", "hciae", "coatt"])
def test_a_gpu_gives_the_gradient_of_the_cpu(dialogs, name, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    assert_same_gradients(*(gradients(dialogs, *MODELS[name], device=device) for device in ("cpu", "cuda")))


@needs_gpu
@pytest.mark.parametrize("precision", ["auto", "fp16", "fp32"])
@pytest.mark.parametrize("name", ["lf_gen", "lf_enhanced_p1", "rva_qi_p1"])
def test_a_run_on_a_gpu(dialogs, tmp_path, name, precision):
    call(*tiny_arguments(dialogs, tmp_path, *MODELS[name], "device=cuda", f"precision={precision}", "workers=2"))
    assert all(row["loss"] > 0 for row in log(tmp_path) if "loss" in row) and "ndcg" in metrics(tmp_path)
    call("--predict", dialogs / "visdial_1.0_test.json", "--output", tmp_path)
    assert (tmp_path / "visdial_1.0_test_ranks.json").exists()
