"""Run under torchrun with -m: save each rank's gradients in a folder, for each of the options that follow it."""

import sys
from pathlib import Path

import torch

import common
from tests.groupvit.support import floats_of, gradients

if __name__ == "__main__":
    common.init_distributed("cpu")
    for number, opt in enumerate(sys.argv[2:]):
        for bits in (32, 64):
            with floats_of(bits):
                found, _ = gradients("micro_batch_size=3", *opt.split())
            torch.save(found, Path(sys.argv[1], f"{number}_{bits}_{common.get_rank()}.pt"))
    torch.distributed.destroy_process_group()
