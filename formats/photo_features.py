"""A grid of regions for each photo, from a pretrained ResNet."""

import zlib
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from formats import resnets
from formats.images import read_image

SIDE = 224  # to which a photo is squeezed, so that all of it is seen
GRID = 4  # regions along a side


def read_pixels(path: Path) -> Tensor:
    """(S, S, 3) uint8."""
    photo = read_image(path, at_least=2 * SIDE)
    return torch.from_numpy(np.array(photo.resize((SIDE, SIDE), Image.Resampling.BILINEAR)))


class Backbone:
    def __init__(self, source: str, device: torch.device) -> None:
        """From a hub id, a folder or a file."""
        path = Path(source).expanduser()
        self.network = resnets.read_resnet(source).eval()
        checksum = 0
        for tensor in self.network.state_dict().values():
            checksum = zlib.crc32(tensor.numpy().tobytes(), checksum)
        # What the features and the checkpoints record. The checksum decides, so the weights may move.
        self.record = {"backbone": str(path.resolve()) if path.exists() else source, "checksum": f"{checksum:08x}"}
        self.network.to(device, memory_format=torch.channels_last)
        self.device = device

    @torch.no_grad()
    def __call__(self, pixels: Tensor) -> Tensor:
        """(B, S, S, 3) uint8 -> (B, regions, D) fp16. Early stages keep colour and texture, which the last drops."""
        stages = resnets.stage_outputs(self.network, pixels.to(self.device).permute(0, 3, 1, 2) / 255)
        pooled = torch.cat([F.adaptive_avg_pool2d(maps, GRID) for maps in stages], 1)
        return pooled.flatten(2).mT.half().cpu()
