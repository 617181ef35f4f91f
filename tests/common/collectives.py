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
    assert {name: sums.tolist() for name, sums in logger.sums_over_ranks().items()} == {"a": [8, 4], "b": [16, 4]}


def check_gradient(loss, micro_batch_size):
    torch.manual_seed(0)
    model, x = nn.Linear(4, 3), torch.randn(5, 4)
    expected = copy.deepcopy(model)
    loss(expected(x), lambda rows: rows).backward()
    torch.optim.SGD(expected.parameters(), lr=1).step()
    order = common.Order(5, common.RunConfig(batch_size=5, micro_batch_size=micro_batch_size))
    parts = [x[part] for part in order.parts]
    batch = [common.MicroBatch([rows if len(rows) else x[:1]], len(rows), len(rows) / 5) for rows in parts]
    updater = common.Updater(model, torch.optim.SGD(model.parameters(), lr=1, fused=True), torch.float32)
    exchanges = []

    def count_and_average(_, bucket):
        exchanges.append(bucket.index())
        work = torch.distributed.all_reduce(bucket.buffer().div_(3), async_op=True)
        return work.get_future().then(lambda done: done.value()[0])

    updater.forward.register_comm_hook(None, count_and_average)
    for (rows,), _, share in updater.accumulate(batch):
        updater.backward(loss(updater.forward(rows), common.all_gather), share)
    updater.step()
    assert exchanges == [0]
    torch.testing.assert_close(model.state_dict(), expected.state_dict())


def contrastive(features, gather):
    everyone = gather(features)
    return (features @ everyone.T).logsumexp(1).mean()


if __name__ == "__main__":
    common.init_distributed("cpu")
    check_meters(common.get_rank())
    check_gradient(lambda y, _: y.square().mean(), micro_batch_size=1)  # one is a filler
    check_gradient(contrastive, micro_batch_size=2)  # 2, 2 and 1 rows
    torch.distributed.barrier()
    common.print0("all agree")
    torch.distributed.destroy_process_group()
    gc.collect()
    assert not [path for path in Path("/proc/self/task").glob("*/comm") if "gloo" in path.read_text()]
