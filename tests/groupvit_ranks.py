"""Run under torchrun: save each rank's gradients in a folder, for each of the options that follow it."""

import sys
from pathlib import Path

import torch

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
    from groupvit_support import gradients

    import common

    common.init_distributed("cpu")
    for number, opt in enumerate(sys.argv[2:]):
        torch.save(gradients("micro_batch_size=3", opt)[0], Path(sys.argv[1], f"{number}_{common.get_rank()}.pt"))
    torch.distributed.destroy_process_group()
