"""torchvision's ResNets, whose tensors timm's plain ones share."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from formats.checkpoints import find_weights
from formats.errors import as_user_error, require
from formats.hub import read_pretrained

KINDS = "a ResNet, ResNeXt or Wide ResNet as torchvision builds them, such as timm/resnet18.a1_in1k"


def shaped_like(state: Mapping[str, Tensor], source: object, stages: int = 4, prefix: str = "") -> Any:
    """A new ResNet that fits the tensors under `prefix`, cut to so many stages. Their widths are in `channels`."""
    from torchvision.models import resnet  # takes a second, which the other networks are spared

    state = {name.removeprefix(prefix): tensor for name, tensor in state.items()}
    require(state.keys() >= {"conv1.weight", "layer1.0.conv2.weight"}, f"{source}: does not hold {KINDS}")
    blocks = [sum(bool(re.fullmatch(rf"layer{n}\.\d+\.conv1\.weight", name)) for name in state) for n in (1, 2, 3, 4)]
    channels, per_group = state["layer1.0.conv2.weight"].shape[:2]
    block = resnet.Bottleneck if "layer1.0.conv3.weight" in state else resnet.BasicBlock
    network = resnet.ResNet(block, blocks, num_classes=1, groups=channels // per_group, width_per_group=per_group)
    for name in ["layer1", "layer2", "layer3", "layer4", "fc"][stages:]:
        delattr(network, name)
    network.channels = [64 * block.expansion * 2**stage for stage in range(stages)]
    network.register_buffer("mean", torch.tensor([0.485, 0.456, 0.406])[:, None, None], persistent=False)  # ImageNet's
    network.register_buffer("std", torch.tensor([0.229, 0.224, 0.225])[:, None, None], persistent=False)
    return network


def read_resnet(source: str, stages: int = 4) -> Any:
    """With the weights of a hub id, a folder or a file."""
    state = find_weights(read_pretrained(source), "state_dict")
    network = shaped_like(state, source, stages)
    layers = dict(network.named_children())
    with as_user_error(f"{source}: does not hold {KINDS}", RuntimeError):
        network.load_state_dict({name: tensor for name, tensor in state.items() if name.partition(".")[0] in layers})
    return network


def stage_outputs(network: Any, images: Tensor) -> list[Tensor]:
    """From (B, 3, H, W) RGB between 0 and 1: maps at strides of 4, 8, 16 and 32, as far as the network goes."""
    x = network.conv1((images - network.mean) / network.std)
    x = network.maxpool(network.relu(network.bn1(x)))
    outputs = []
    for stage in range(1, len(network.channels) + 1):
        x = getattr(network, f"layer{stage}")(x)
        outputs.append(x)
    return outputs
