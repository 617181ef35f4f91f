"""What test_launchers.py runs on three processes: each result must equal that of one process."""

import copy
import gc
from pathlib import Path

import torch
from torch import nn

import common


def check_meters(rank):
    logger = common.MetricLogger()
    if rank == 0:
        logger.update(n=3, a=1.0, b=5.0)
    if rank == 1:  # another order; and rank 2 has no meters at all
        logger.update(b=torch.tensor(1.0), a=5.0)
    for _ in range(2):
        logger.synchronize_between_processes()
        assert (logger.a.global_avg, logger.b.global_avg, logger.a.count) == (2, 4, 4)
    meter = common.SmoothedValue()
    meter.update(rank, n=rank)
    meter.synchronize_between_processes()
    assert (meter.total, meter.count) == (5, 3)


def check_gradient(rank, loss, micro_batch_size):
    torch.manual_seed(0)
    model, x = nn.Linear(4, 3), torch.randn(5, 4)
    expected = copy.deepcopy(model)
    loss(expected(x), lambda rows: rows).backward()
    torch.optim.SGD(expected.parameters(), lr=1).step()
    order = common.Order(5, common.RunConfig(batch_size=5, micro_batch_size=micro_batch_size), rank, 3)
    batch = [common.MicroBatch([x[at if len(at) else [0]]], len(at), len(at) / 5) for at in order.positions]
    updater = common.Updater(model, torch.optim.SGD(model.parameters(), fused=True), torch.float32)
    exchanges = []

    def count_and_average(_, bucket):
        exchanges.append(bucket.index())
        work = torch.distributed.all_reduce(bucket.buffer().div_(3), async_op=True)
        return work.get_future().then(lambda done: done.value()[0])

    updater.forward.register_comm_hook(None, count_and_average)
    for (rows,), _, share, _ in updater.accumulate(batch):
        updater.backward(loss(updater.forward(rows), common.all_gather), share)
    updater.step(1)
    assert exchanges == [0]
    torch.testing.assert_close(model.state_dict(), expected.state_dict())


def contrastive(features, gather):
    everyone = gather(features)
    return (features @ everyone.T).logsumexp(1).mean()


if __name__ == "__main__":
    common.init_distributed("cpu")
    check_meters(common.get_rank())
    check_gradient(common.get_rank(), lambda y, _: y.square().mean(), micro_batch_size=1)  # one is a filler
    check_gradient(common.get_rank(), contrastive, micro_batch_size=2)  # 2, 2 and 1 rows
    torch.distributed.barrier()
    common.print0("all agree")
    torch.distributed.destroy_process_group()
    gc.collect()
    assert not [path for path in Path("/proc/self/task").glob("*/comm") if "gloo" in path.read_text()]
