"""What test_devices.py runs on two processes, which may share one GPU: SharedBatchNorm against PyTorch's two kinds."""

import copy
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.modules._functions import SyncBatchNorm

import train_star as star
from tests.support import HostWaits

CALLS = []
AXES = (0, 2, 3)


def per_channel(*vectors):
    return [vector[:, None, None] for vector in vectors]


# The five kernels exist only for GPUs. These are their formulas.


def stats(x, eps):
    variance, mean = torch.var_mean(x.float(), AXES, correction=0)
    return mean, (variance + eps).rsqrt()


def gather_stats_with_counts(x, means, inverse_stds, running_mean, running_var, momentum, eps, counts):
    shares = counts / counts.sum()
    mean = shares @ means
    variance = shares @ (inverse_stds**-2 - eps + (means - mean) ** 2)
    running_mean.lerp_(mean, momentum)
    running_var.lerp_(variance * counts.sum() / (counts.sum() - 1), momentum)
    return mean, (variance + eps).rsqrt()


def elemt(x, weight, bias, mean, inverse_std, eps):
    mean, scale, bias = per_channel(mean, weight * inverse_std, bias)
    return ((x - mean) * scale + bias).to(x.dtype)


def backward_reduce(gradient, x, mean, inverse_std, weight, *wanted):
    plain = gradient.float().sum(AXES)
    centred = (gradient * (x - mean[:, None, None])).sum(AXES)
    return plain, centred, centred * inverse_std, plain.clone()


def backward_elemt(gradient, x, mean, inverse_std, weight, plain, centred, counts):
    count = counts.sum()
    mean, shift, slope, scale = per_channel(mean, plain / count, centred / count * inverse_std**2, weight * inverse_std)
    return ((gradient - shift - (x - mean) * slope) * scale).to(x.dtype)


def record(name, kernel):
    def recorded(*given):
        CALLS.append([name, *((x.dtype, x.shape, x.stride()) if torch.is_tensor(x) else x for x in given)])
        return kernel(*given)

    setattr(torch, name, recorded)


def results(norm, function, x, gradient):
    x = x.clone().requires_grad_()
    y = function(x)
    y.backward(gradient)
    return [y, x.grad, norm.weight.grad, norm.bias.grad, norm.running_mean, norm.running_var]


def check(device, dtype):
    torch.manual_seed(0)
    x, gradient = (3 + torch.randn(2, 5, 6, 4, 4)).to(device, dtype)
    x, gradient = (tensor.contiguous(memory_format=torch.channels_last) for tensor in (x, gradient))
    rows = [slice(0, 3), slice(3, 5)][dist.get_rank()]
    plain = nn.BatchNorm2d(6, device=device)
    nn.init.normal_(plain.weight)
    ours, theirs = copy.deepcopy(plain), copy.deepcopy(plain)
    star.share_statistics(ours)
    state = (theirs.weight, theirs.bias, theirs.running_mean, theirs.running_var, theirs.eps, theirs.momentum)

    CALLS.clear()
    with HostWaits() as waits:
        found = results(ours, ours, x[rows], gradient[rows])
    expected = results(theirs, lambda x: SyncBatchNorm.apply(x, *state, dist.group.WORLD, 2), x[rows], gradient[rows])
    assert not waits.found and len(CALLS) == 10 and CALLS[:5] == CALLS[5:], CALLS
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    if dtype == torch.float32:
        whole = results(plain, plain, x, gradient)
        for summed in found[2:4]:  # as DDP does
            dist.all_reduce(summed)
        torch.testing.assert_close(found, [whole[0][rows], whole[1][rows], *whole[2:]], rtol=1e-4, atol=1e-4)
        assert ours.num_batches_tracked == 1


if __name__ == "__main__":
    dist.init_process_group("gloo")
    for formula in (stats, gather_stats_with_counts, elemt, backward_reduce, backward_elemt):
        name = f"batch_norm_{formula.__name__}"
        record(name, formula if sys.argv[1] == "cpu" else getattr(torch, name))
    for dtype in (torch.float32, torch.bfloat16):
        check(sys.argv[1], dtype)
    dist.barrier()
    print("all agree")
    dist.destroy_process_group()
