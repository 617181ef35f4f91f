"""Visual Dialog's code for GPUs. The meta device stands in for one where that is enough."""

import pytest
import torch

import common
import train_visdial as visdial
from tests.support import HostWaits, gpu_waits_forbidden, log, metrics, needs_gpu
from tests.visdial.support import MODELS, assert_same_gradients, call, collate, gradients, tiny_arguments, tiny_model

RECIPES = [*MODELS.values(), ["loss=r3"], ["loss=r4", "encoder=rva"]]


def prepared_step(data, opts, device, dtype):
    """With a fused optimizer: Adamax has none, so the host waits to see whether its step is to be skipped."""
    model, dialogs = tiny_model(data, *opts, device=device)
    updater = common.Updater(model, torch.optim.Adam(model.parameters(), fused=True), dtype)
    batch = [common.MicroBatch(common.to_device(collate(dialogs), updater.device), len(dialogs), 1)]
    return lambda: visdial.train_step(updater, batch, 1e-3, dialogs.cfg, common.MetricLogger(), 0)


@pytest.mark.parametrize("opts", RECIPES, ids=" ".join)
def test_the_model_and_the_loss_never_wait_for_the_device(dialogs, opts):
    take_step = prepared_step(dialogs, opts, "cpu", torch.bfloat16)
    with HostWaits() as waits:
        take_step()
    assert waits.found == []


@pytest.mark.parametrize("opts", RECIPES, ids=" ".join)
def test_no_tensor_is_left_on_the_host(dialogs, opts):
    model, dataset = tiny_model(dialogs, *opts, "layers=1", device="meta")
    regions, turn, *_ = common.to_device(collate(dataset), torch.device("meta"))
    visdial.compute_losses(model(regions, turn), turn, dataset.cfg)["loss"].backward()
    assert all(parameter.grad.is_meta for parameter in model.parameters())


@needs_gpu
@pytest.mark.parametrize("opts", RECIPES, ids=" ".join)
def test_a_step_on_a_gpu_never_synchronises(dialogs, opts):
    take_step = prepared_step(dialogs, opts, "cuda", torch.bfloat16)
    take_step()
    with gpu_waits_forbidden():
        take_step()


@needs_gpu
@pytest.mark.parametrize("name", ["lf", "lf_gen", "lf_enhanced_p1", "hciae", "coatt"])
def test_a_gpu_gives_the_gradient_of_the_cpu(dialogs, name):
    assert_same_gradients(*(gradients(dialogs, *MODELS[name], device=device) for device in ("cpu", "cuda")))


@needs_gpu
@pytest.mark.parametrize("precision", ["auto", "fp16", "fp32"])
@pytest.mark.parametrize("name", ["lf_gen", "lf_enhanced_p1", "rva_qi_p1"])
def test_a_run_on_a_gpu(dialogs, tmp_path, name, precision):
    call(*tiny_arguments(dialogs, tmp_path, *MODELS[name], "device=cuda", f"precision={precision}", "workers=2"))
    assert all(row["loss"] > 0 for row in log(tmp_path) if "loss" in row) and "ndcg" in metrics(tmp_path)
    call("--predict", dialogs / "visdial_1.0_test.json", "--output", tmp_path)
    assert (tmp_path / "visdial_1.0_test_ranks.json").exists()
