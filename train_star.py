"""Facial landmarks from a stacked hourglass, or a pretrained ResNet, trained with the STAR loss.

Zhou, Li, Liu, Wang, Yu and Ji, "STAR Loss: Reducing Semantic Ambiguity in Facial Landmark Detection", CVPR 2023.
The authors' code is github.com/ZhenglinZhou/STAR, and the network is ADNet's (ICCV 2021). Manual: docs/star.md.

  torchrun --nproc-per-node=4 train_star.py --config wflw --opts data=/datasets/WFLW
  python train_star.py --eval --weights runs/wflw/last.pt
  python train_star.py --config faces_fast --opts data=/datasets/300W
  python train_star.py --predict photos/ clip.mp4 --weights runs/faces_fast/last.pt

Shapes: B faces, P points, E edges, C channels; crops are S x S and maps H x W, with H = W = S / 4.
Points are (x, y): in pixels, 0-based with integers at the centres, or as labels, where the crop spans -1 to 1.
A point that is not labelled is NaN.
"""

import argparse
import itertools
import math
import random
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, cast

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageFilter
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR, LRScheduler

import common
from common import Amount, BelowOne, Count, Whole, print0
from formats import face_folders, face_pictures, face_results, resnets, star_weights, videos
from formats.census import Census
from formats.config import describe_keys
from formats.errors import UserError, require
from formats.face_crops import bounding_square, crop_matrix, enlarged, move_points, warp
from formats.face_detector import load_detector
from formats.face_results import Found
from formats.faces import Face, face_items
from formats.images import as_photo, in_batches, list_images, read_image, write_image
from formats.keypoints import describe_points

Distance = Literal["smoothl1", "wing", "l1", "l2"]


@dataclass
class Config(common.RunConfig):
    # The paper's recipe. RunConfig holds the keys for hardware, logging and saving.
    batch_size: Count = 128  # faces per optimizer step, over all processes
    epochs: Count = 500  # passes over the training set
    optimizer: Literal["adam", "adamw", "sgd", "rmsprop"] = "adam"  # adam, adamw, sgd or rmsprop
    lr: Amount = 1e-3  # peak learning rate
    schedule: Literal["steps", "cosine"] = "steps"  # down at each milestone; or up for 5% of the run, then a cosine
    milestones: list[int] = field(default_factory=lambda: [200, 350, 450])  # epochs after which lr drops
    lr_drop: Amount = 0.1  # factor at each milestone
    momentum: BelowOne = 0.9  # of SGD and RMSprop; Adam's beta1
    beta2: BelowOne = 0.999  # decay of the squared gradients in Adam and RMSprop
    weight_decay: Amount = 0.0  # the authors configure 1e-5, but it never reaches their Adam
    max_grad_norm: Amount | None = None  # clip the gradient to this norm
    ema: bool = True  # keep a moving average of the weights
    ema_half_life: float = 10_000  # in faces; shorten it for short runs
    sync_bn: bool = True  # share BatchNorm statistics between GPUs
    augment: bool = True  # flip, jitter, occlusion, blur, gamma, noise and grey
    rotation: Amount = 18.0  # the jitter's standard deviation, in degrees
    distortion: Amount = 1.0  # factor on the chances of the last five

    # The loss
    loss: Literal["star_v2", "star_v1", "smoothl1", "wing", "l1", "l2"] = "star_v2"  # or star_v1, or a plain distance
    star_distance: Distance = "smoothl1"  # inside STAR: smoothl1, wing, l1 or l2
    star_weight: float = 1.0  # w, the penalty on a map's spread (the paper's value restriction)
    awing_weight: float = 10.0  # of the AWing loss on the point maps and edge maps
    heat_weight: float = 0.0  # of the cross-entropy between each heatmap and a Gaussian, which speeds up the start

    # The network
    backbone: str = ""  # a ResNet's weights in place of the hourglasses: a hub id, a folder or a file
    input_size: int = 256  # side of the crop in pixels; a multiple of 4 x 2^depth
    stacks: Count = 4  # hourglasses
    width: Count = 256  # channels in each; a multiple of 8
    depth: Count = 4  # times that each halves its maps
    coordinates: bool = True  # give the stem and each hourglass the pixels' coordinates
    attention: bool = True  # mask the heatmaps by predicted point and edge maps (ADNet's AAM)

    # The crops
    crop: Literal["points", "box", "picture"] = "points"  # around the true points, the labelled box or the picture
    margin: Amount = 0.0  # share by which the crop's side exceeds that square's
    flip_test: bool = False  # score and predict with the mean of the crop and its mirror image, if there are flip_pairs
    detector: str = "none"  # for --predict: none, or YuNet as a hub id or an ONNX file

    # The landmark scheme; each dataset's config sets it
    points: Whole = 98  # landmarks on a face, numbered from 0; 0: take them, and the next three keys, from the data
    names: list[str] = field(default_factory=list)  # of the points, if they have any
    edges: list[list[int]] = field(default_factory=list)  # contours; a closed one ends with its first point again
    flip_pairs: list[list[int]] = field(default_factory=list)  # points that swap in a mirror; none: no flipping
    normaliser: list[list[int]] = field(default_factory=list)  # NME's unit: two groups of points; none: the box's side
    failure_threshold: float = 0.1  # NME, as a fraction, above which a face fails; also where AUC ends
    authors_offset: float = 0.0  # pixels by which the authors' TSV files and weights exceed the true points
    train_folders: list[str] = field(default_factory=list)  # where .pts files lie under data; else train/ and test/
    test_folders: list[str] = field(default_factory=list)  # the same for testing

    @staticmethod
    def model_keys() -> set[str]:
        network = {"backbone", "input_size", "stacks", "width", "depth", "coordinates", "attention"}
        return network | {"crop", "margin", "points", "names", "edges"}

    def default_weights(self) -> str:
        return self.backbone

    def free_keys(self) -> set[str]:
        return super().free_keys() | {"detector", "flip_test"}

    def __post_init__(self) -> None:
        require(self.ema_half_life >= 1, f"ema_half_life: expected at least 1, got {self.ema_half_life}")
        require(0 < self.failure_threshold <= 1, "failure_threshold: expected a fraction, such as 0.1 for 10%")
        require(self.width % 8 == 0, f"width: expected a multiple of 8, got {self.width}")
        unit = 4 * 2**self.depth
        fits = self.input_size > 0 and self.input_size % unit == 0
        require(fits, f"input_size: expected a multiple of {unit} at depth {self.depth}, got {self.input_size}")
        require(
            not self.backbone or (self.depth < 4 and not self.attention),
            "backbone: needs attention=false and depth < 4",
        )
        for key in ("edges", "flip_pairs", "normaliser") if self.points else ():
            strays = [index for group in getattr(self, key) for index in group if not 0 <= index < self.points]
            require(not strays, f"{key}: {strays[:3]} not among the {self.points} points, which count from 0")
        require(all(len(set(edge)) > 1 for edge in self.edges), "edges: each needs two points or more")
        paired = [index for pair in self.flip_pairs for index in pair]
        are_pairs = all(len(pair) == 2 for pair in self.flip_pairs) and len(set(paired)) == len(paired)
        require(are_pairs, "flip_pairs: expected pairs, with no point twice")
        require(len(self.normaliser) in (0, 2) and all(self.normaliser), "normaliser: expected two lists of points")


# ---------------------------------------------------------------------------------------------------------------------
# Data: crops and augmentation, in the workers


def read_faces(cfg: Config, split: str, census: Census) -> list[Face]:
    """True, 0-based points, whatever the files' own convention."""
    folders = {"train": cfg.train_folders, "test": cfg.test_folders}
    data = cfg.data_path if cfg.data_path.is_file() else cfg.require_data()
    faces, origin = face_folders.find_faces(data, split, cfg.points, folders, cfg.authors_offset, census)
    faces = face_folders.labelled_faces(faces, cfg.points, cfg.names)
    if faces and cfg.crop != "points":
        faces = face_folders.crop_without_points(faces, use_boxes=cfg.crop == "box")
    require(faces, f"data: no {split} faces in {origin}; expected {face_folders.LAYOUTS}")
    missing = [face.path for face in faces if not face.path.is_file()]
    allowed = cfg.most_unreadable(len(faces)) if split == "train" else 0  # training resamples; a score needs all
    if len(missing) > allowed:
        raise UserError(f"{missing[0]}: no such photo ({len(missing)} of {len(faces)} missing from {origin})")
    print0(f"{split}: {len(faces)} faces from {origin}")
    return faces


def read_test_faces(run: common.Run[Config], cfg: Config) -> list[Face]:
    """Those that the weights were not trained on. Training picks its best on val, if the data has that and test."""
    faces = read_faces(cfg, "val" if run.spec.training else "test", run.census)
    faces = list(itertools.compress(faces, run.census.add_test(face_items(cfg.data_path, faces), "data")))
    return face_folders.leave_out(faces, np.isnan(error_units(faces, cfg)).tolist(), "their normaliser is not labelled")


def with_scheme(cfg: Config, scheme: Mapping[str, Any]) -> Config:
    """With `points: 0`, the data's or a checkpoint's scheme fills in the keys that the config leaves empty."""
    return cfg if cfg.points else replace(cfg, **{key: getattr(cfg, key) or scheme[key] for key in scheme})


def mirror_order(cfg: Config) -> list[int]:
    partner = {a: b for pair in cfg.flip_pairs for a, b in (pair, pair[::-1])}
    return [partner.get(index, index) for index in range(cfg.points)]


def distort_colours(pixels: np.ndarray, chance: float = 1) -> np.ndarray:
    """Occlude, blur, gamma, noise and grey, each by chance. (S, S, 3) uint8, RGB."""
    size = len(pixels)
    crop = Image.fromarray(pixels)
    if random.random() < 0.4 * chance:
        tall = random.uniform(0.2, 0.8)
        wide = tall + random.uniform(-0.2, 0.2)
        dx, dy = (int(size / 2 * extent) // 2 for extent in (wide, tall))
        x, y = (int((size - 1) * random.random()) for _ in range(2))
        crop.paste(0, (x - dx, y - dy, x + dx + 1, y + dy + 1))
    if random.random() < 0.3 * chance and (width := int(random.uniform(0, size / 20))) > 1:
        # An even width stays centred, with half weight at both ends; the authors' moves the face by half a pixel.
        padded = Image.fromarray(np.pad(np.asarray(crop), ((width, width), (width, width), (0, 0)), "reflect"))
        crop = padded.filter(ImageFilter.BoxBlur((width - 1) / 2)).crop((width, width, size + width, size + width))
    if random.random() < 0.2 * chance:
        gamma = random.uniform(0.25, 1) if random.random() < 0.5 else random.uniform(1, 4)
        crop = crop.point(3 * [int(255 * (value / 255) ** gamma) for value in range(256)])
    if random.random() < 0.2 * chance:
        noise = Image.frombytes("RGB", crop.size, random.randbytes(pixels.size))
        crop = Image.blend(crop, noise, random.uniform(0, 0.5))
    if random.random() < 0.2 * chance:
        crop = crop.convert("L").convert("RGB")
    return np.array(crop)


class Batch(NamedTuple):
    """The dataset gives one face in this form, and the loader stacks them."""

    crops: Tensor  # (B, S, S, 3) uint8 RGB
    points: Tensor  # (B, P, 2) in the crop's pixels


@dataclass
class FaceCrops(torch.utils.data.Dataset):
    """The loader seeds `random` for each face."""

    faces: Sequence[Face]
    cfg: Config
    augment: bool = False

    def __len__(self) -> int:
        return len(self.faces)

    def __getitem__(self, index: int) -> Batch:
        face = self.faces[index]
        size = self.cfg.input_size
        points = face.points
        box = enlarged(face.box, self.cfg.margin)
        if self.augment and face.spare_box is not None and random.random() < 0.3:
            box = enlarged(face.spare_box, self.cfg.margin)
        matrix = crop_matrix(box, size)
        if self.augment:
            flip = random.random() < 0.5 and bool(self.cfg.flip_pairs)
            shift = random.gauss(0, 0.05), random.gauss(0, 0.05)
            angle = math.radians(random.gauss(0, self.cfg.rotation))
            zoom = random.gauss(1, 0.1)
            matrix = crop_matrix(box, size, flip, shift, angle, zoom)
            if flip:
                points = points[mirror_order(self.cfg)]
        crop = warp(face.photo(), matrix, size)
        if self.augment:
            crop = distort_colours(crop, self.cfg.distortion)
        return Batch(torch.from_numpy(crop), torch.from_numpy(move_points(points, matrix)).float())


def network_input(crops: Tensor) -> Tensor:
    """(B, S, S, 3) uint8 RGB -> (B, 3, S, S) BGR in [-1, 1], channels last in memory."""
    return (crops.flip(3).permute(0, 3, 1, 2).float() - 127.5) / 127.5


# ---------------------------------------------------------------------------------------------------------------------
# Model


class Residual(nn.Module):
    """A pre-activation bottleneck."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        middle = outputs // 2
        self.norm1 = nn.BatchNorm2d(inputs)
        self.conv1 = nn.Conv2d(inputs, middle, 1)
        self.norm2 = nn.BatchNorm2d(middle)
        self.conv2 = nn.Conv2d(middle, middle, 3, padding=1)
        self.norm3 = nn.BatchNorm2d(middle)
        self.conv3 = nn.Conv2d(middle, outputs, 1)
        self.skip = nn.Identity() if inputs == outputs else nn.Conv2d(inputs, outputs, 1)

    @common.compiled
    def forward(self, x: Tensor) -> Tensor:
        y = self.conv1(self.norm1(x).relu_())
        y = self.conv2(self.norm2(y).relu_())
        return self.conv3(self.norm3(y).relu_()).add_(self.skip(x))


class Hourglass(nn.Module):
    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.across = Residual(width, width)
        self.down = Residual(width, width)
        self.up = Residual(width, width)
        self.inner = Hourglass(width, depth - 1) if depth > 1 else Residual(width, width)

    def forward(self, x: Tensor) -> Tensor:
        coarse = self.up(self.inner(self.down(F.max_pool2d(x, 2))))
        return add_upsampled(self.across(x), coarse)


@common.compiled
def add_upsampled(x: Tensor, coarse: Tensor) -> Tensor:
    with common.full_precision(x.device):  # on a GPU, autocast would copy these values in fp32
        return x + F.interpolate(coarse, scale_factor=2)


class CoordConv(nn.Conv2d):
    """A convolution that also sees row, column and radius, and, if `gated`, row and column where a gate is open."""

    planes: Tensor

    def __init__(self, inputs: int, outputs: int, size: int, enabled: bool, gated: bool = False, **shape: Any) -> None:
        if enabled:
            inputs += 5 if gated else 3
        super().__init__(inputs, outputs, **shape)
        row, column = torch.meshgrid(2 * [torch.linspace(-1, 1, size)], indexing="ij")
        planes = torch.stack([row, column, row.hypot(column) / math.sqrt(2)])[None]
        self.register_buffer("planes", planes if enabled else None, persistent=False)

    def forward(self, x: Tensor, gate: Tensor | None = None) -> Tensor:
        if self.planes is None:
            return super().forward(x)
        planes = self.planes.expand(x.shape[0], -1, -1, -1)
        if gate is not None:
            planes = torch.cat([planes, planes[:, :2] * gate], 1)
        layout = torch.contiguous_format if x.is_contiguous() else torch.channels_last  # or cat would drop it
        return super().forward(torch.cat([x, planes.to(x.dtype).contiguous(memory_format=layout)], 1))


def side_by_side(convs: Collection[Any], x: Tensor) -> Sequence[Tensor]:
    """[conv(x) for conv in convs], for 1 x 1 convolutions, in one pass over x."""
    weight = torch.cat([conv.weight for conv in convs])
    bias = torch.cat([conv.bias for conv in convs])
    return F.conv2d(x, weight, bias).split([conv.out_channels for conv in convs], 1)


def summed(convs: Collection[Any], inputs: list[Tensor]) -> Tensor:
    """sum(conv(x) for conv, x in zip(convs, inputs)), for 1 x 1 convolutions, in one pass over the output."""
    weight = torch.cat([conv.weight for conv in convs], 1)
    bias = torch.stack([conv.bias for conv in convs]).sum(0)
    return F.conv2d(torch.cat(inputs, 1), weight, bias)


class Stack(nn.Module):
    """One hourglass, its maps, and the convolutions that feed both back into the stream."""

    on_edge: Tensor

    def __init__(self, cfg: Config, first: bool, last: bool) -> None:
        super().__init__()
        width = cfg.width
        self.entry = CoordConv(width, width, cfg.input_size // 4, cfg.coordinates, gated=not first, kernel_size=1)
        self.hourglass = Hourglass(width, cfg.depth)
        self.refine = Residual(width, width)
        self.conv = nn.Conv2d(width, width, 1)
        self.norm = nn.BatchNorm2d(width)
        channels = {"heat": cfg.points}
        if cfg.attention:
            channels["point"] = cfg.points
        if cfg.attention and cfg.edges:
            channels["edge"] = len(cfg.edges)
        self.heads = nn.ModuleDict({name: nn.Conv2d(width, count, 1) for name, count in channels.items()})
        merged = {} if last else {"features": width, **channels}
        self.merges = nn.ModuleDict({name: nn.Conv2d(count, width, 1) for name, count in merged.items()})
        self.register_buffer("on_edge", edge_membership(cfg), persistent=False)

    def forward(self, x: Tensor, gate: Tensor | None) -> tuple[Tensor, dict[str, Tensor]]:
        return self.read_out(x, self.refine(self.hourglass(self.entry(x, gate))))

    @common.compiled
    def read_out(self, x: Tensor, features: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        features = self.norm(self.conv(features)).relu_()  # (B, C, H, W)
        logits = dict(zip(self.heads, side_by_side(self.heads.values(), features), strict=True))
        # fp32: the errors that matter are about 0.01 of the crop, near the resolution of bf16.
        with common.full_precision(features.device):
            heat = logits.pop("heat").float()
            heat = heat - heat.mean((2, 3), keepdim=True)  # instance norm; PyTorch's kernels would change the layout
            heat = (heat * (heat.square().mean((2, 3), keepdim=True) + 1e-5).rsqrt()).relu_()
            maps = {"heat": heat} | {name: values.float().sigmoid() for name, values in logits.items()}
            maps["fused"] = heat * maps["point"] if "point" in maps else heat
            if "edge" in maps:  # the sum of the edges through each point, or 1 if there is none
                maps["fused"] = maps["fused"] * F.conv2d(maps["edge"], self.on_edge, 1 - self.on_edge.amax((1, 2, 3)))
        if self.merges:
            merged = summed([self.merges[name] for name in self.heads], [maps[name].to(x.dtype) for name in self.heads])
            x = self.merges["features"](features).add_(merged).add_(x)
        return x, maps


def edge_membership(cfg: Config) -> Tensor:
    """(P, E, 1, 1): 1 where the point lies on the edge."""
    return torch.tensor([[float(point in edge) for edge in cfg.edges] for point in range(cfg.points)])[..., None, None]


class StackedHourglass(nn.Module):
    def __init__(self, cfg: Config) -> None:
        super().__init__()
        self.cfg = cfg
        quarter = cfg.width // 4
        half = cfg.width // 2
        self.stem = nn.Sequential(
            CoordConv(3, quarter, cfg.input_size, cfg.coordinates, kernel_size=7, stride=2, padding=3),
            nn.BatchNorm2d(quarter),
            nn.ReLU(inplace=True),
            Residual(quarter, half),
            nn.MaxPool2d(2),
            Residual(half, half),
            Residual(half, cfg.width),
        )
        self.stacks = nn.ModuleList(Stack(cfg, k == 0, k == cfg.stacks - 1) for k in range(cfg.stacks))

    def forward(self, images: Tensor) -> list[dict[str, Tensor]]:
        """Each stack's maps: `heat`, `point` and `fused` (B, P, H, W), `edge` (B, E, H, W). The last predicts."""
        x = self.stem(images)
        gate = None
        outputs = []
        for stack in self.stacks:
            x, maps = stack(x, gate)
            gate = maps["heat"][:, -1:] > 0.05  # the last landmark's map alone, as in the released weights
            outputs.append(maps)
        return outputs


def conv_norm_relu(inputs: int, outputs: int, kernel: int) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


class Pyramid(nn.Module):
    """A ResNet's first `depth` + 1 stages and a top-down path, as in FPN (Lin et al., CVPR 2017). Not the paper's."""

    def __init__(self, cfg: Config, resnet: Any) -> None:
        super().__init__()
        self.cfg = cfg
        self.backbone = resnet
        self.laterals = nn.ModuleList(conv_norm_relu(count, cfg.width, 1) for count in resnet.channels)
        self.blends = nn.ModuleList(conv_norm_relu(cfg.width, cfg.width, 3) for _ in range(cfg.depth))
        self.heads = nn.ModuleDict({"heat": nn.Conv2d(cfg.width, cfg.points, 1)})

    @common.compiled
    def forward(self, images: Tensor) -> list[dict[str, Tensor]]:
        """As the hourglasses', but with one stack, whose maps are a softmax."""
        stages = resnets.stage_outputs(self.backbone, images.flip(1) / 2 + 0.5)  # finest first
        x = self.laterals[-1](stages[-1])
        for level in reversed(range(self.cfg.depth)):
            x = F.interpolate(x, scale_factor=2, mode="bilinear")
            x = self.blends[level](x + self.laterals[level](stages[level]))
        with common.full_precision(x.device):
            logits = self.heads["heat"](x.float())  # (B, P, H, W)
        return [{"fused": logits.flatten(2).softmax(2).view(logits.shape)}]


Network = StackedHourglass | Pyramid


class _NormaliseOverRanks(torch.autograd.Function):
    """nn.SyncBatchNorm's kernels. That also looks for ranks without samples, for which the host waits in each layer."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, norm: Any) -> Tensor:
        mean, inverse_std = torch.batch_norm_stats(x, norm.eps)
        table = mean.new_zeros(3, common.get_world_size(), len(mean))  # each rank fills in its own row
        table[:, common.get_rank()] = torch.stack([mean, inverse_std, torch.full_like(mean, x.numel() // len(mean))])
        torch.distributed.all_reduce(table)
        counts = table[2, :, 0].contiguous()
        running = (norm.running_mean, norm.running_var, norm.momentum)
        mean, inverse_std = torch.batch_norm_gather_stats_with_counts(x, table[0], table[1], *running, norm.eps, counts)
        ctx.save_for_backward(x, mean, inverse_std, weight, counts[:, None].int())
        return torch.batch_norm_elemt(x, weight, bias, mean, inverse_std, norm.eps)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        x, mean, inverse_std, weight, counts = ctx.saved_tensors
        given = (gradient.contiguous(memory_format=torch.channels_last), x, mean, inverse_std, weight)
        *local_sums, weight_gradient, bias_gradient = torch.batch_norm_backward_reduce(*given, True, True, True)
        sums = torch.stack(local_sums)
        torch.distributed.all_reduce(sums)
        return torch.batch_norm_backward_elemt(*given, sums[0], sums[1], counts), weight_gradient, bias_gradient, None


class SharedBatchNorm(nn.BatchNorm2d):
    """Trains with the statistics of all GPUs."""

    @torch._disable_dynamo  # these kernels cannot be traced; the public decorator would import the compiler now
    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return super().forward(x)
        if self.num_batches_tracked is not None:
            self.num_batches_tracked.add_(1)
        return _NormaliseOverRanks.apply(x.contiguous(memory_format=torch.channels_last), self.weight, self.bias, self)


def share_statistics(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is nn.BatchNorm2d and module.affine and module.momentum is not None:
            module.__class__ = SharedBatchNorm


def load_model(cfg: Config, checkpoint: Mapping[str, Any], source: object, fresh: Sequence[str] = ()) -> Network:
    """From our checkpoint or the authors'. With `fresh` heads, theirs may have been trained on other points."""
    state = star_weights.read_weights(checkpoint, source, None if fresh else edge_membership(cfg))
    if not fresh:
        star_weights.require_points(state, source, cfg.points)
    if cfg.backbone:
        model: Network = Pyramid(cfg, resnets.shaped_like(state, source, cfg.depth + 1, prefix="backbone."))
    else:
        model = StackedHourglass(cfg)
    common.load_weights(model, state, source, fresh)
    return model


# ---------------------------------------------------------------------------------------------------------------------
# Targets, drawn in batches on the device


def draw_point_maps(points: Tensor, size: int) -> Tensor:
    """Gaussians of 1.5 crop pixels, snapped to a pixel; cell i is the mean of pixels 4i + 1 and 4i + 2."""
    points = points.clamp(0, size - 1).mT.contiguous()[:, :, None]  # (B, 2, 1, P): P innermost, as in the network
    low = (points - 4.5).trunc()
    high = (points + 5.5).trunc()
    pixels = torch.arange(size, device=points.device)[:, None]
    profile = torch.exp(-((pixels - low - 5).square() / (2 * 1.5**2)).clamp(max=50))
    profile = torch.where((low <= pixels) & (pixels < high), profile, 0)  # (B, 2, S, P)
    along_x, along_y = ((profile[:, :, 1::4] + profile[:, :, 2::4]) / 2).unbind(1)
    return (along_y[:, :, None] * along_x[:, None]).permute(0, 3, 1, 2)  # (B, P, H, W)


def trace_spline(knots: Tensor, closed: bool) -> Tensor:
    """(B, N + 1, 2) -> (B, 5N + 1, 2) along the cubic spline by chord length: periodic if closed, else not-a-knot."""
    chords = knots.diff(dim=1)  # (B, N, 2)
    lengths = chords.norm(dim=2, keepdim=True)
    count = chords.shape[1]
    bends = torch.zeros_like(knots)  # second derivatives; zero gives straight lines
    if count >= 3:
        fits = lengths.amin(1, keepdim=True) > 1e-4  # no spline passes through coinciding points
        lengths = torch.where(fits, lengths, 1)
        # Row i asks for equal slopes on both sides of knot i, which lies between segments i - 1 and i.
        unit = torch.eye(count, count if closed else count + 1, device=knots.device)
        previous = unit.roll(-1, 1)
        following = unit.roll(1, 1)
        before = lengths.roll(1, 1)
        matrix = before * previous + 2 * (before + lengths) * unit + lengths * following
        turns = 6 * (chords / lengths - (chords / lengths).roll(1, 1))
        if not closed:  # in place of the ends' rows: no jump in the third derivative at the knots next to them
            jumps = lengths * previous - (before + lengths) * unit + before * following
            matrix = torch.cat([jumps[:, 1:2], matrix[:, 1:], jumps[:, -1:]], 1)
            turns = F.pad(turns[:, 1:], (0, 0, 1, 1))
        bends = torch.where(fits, torch.linalg.solve_ex(matrix, turns).result, 0)
        bends = torch.cat([bends, bends[:, :1]], 1) if closed else bends
    t = torch.arange(5, device=knots.device)[:, None] / 5
    bulge = ((1 - t) ** 3 - (1 - t)) * bends[:, :-1, None] + (t**3 - t) * bends[:, 1:, None]  # (B, N, 5, 2)
    curve = knots[:, :-1, None] + t * chords[:, :, None] + bulge * lengths[..., None] ** 2 / 6
    return torch.cat([curve.flatten(1, 2), knots[:, -1:]], 1)


def draw_line(line: Tensor, size: int) -> Tensor:
    """(B, N, 2) crop pixels -> (B, H, W): the share of each cell's central 2 x 2 pixels that the polyline covers."""
    # The authors draw it 5 wide on a canvas of 4 times the crop. We set down a round pen at T even steps along it.
    line = (4 * line.clamp(0, size - 1) + 0.5).floor().mT  # (B, 2, N)
    segments = line.diff(dim=2)
    lengths = segments.norm(dim=1)
    ends = lengths.cumsum(1)
    stops = ends[:, -1:] * torch.linspace(0, 1, 6 * size, device=line.device)  # (B, T)
    segment = torch.searchsorted(ends, stops).clamp(max=ends.shape[1] - 1)
    left = (ends.gather(1, segment) - stops) / lengths.gather(1, segment).clamp(min=1)
    segment = segment[:, None].expand(-1, 2, -1)
    pen = (line.gather(2, segment + 1) - left[:, None] * segments.gather(2, segment))[:, :, None]  # (B, 2, 1, T)
    around = pen.round() + torch.arange(-2, 3, device=line.device)[:, None]  # (B, 2, 5, T)
    # Of a cell's 16 rows and columns on that canvas only the middle 8 count, so ours holds no others.
    side = 2 * size
    cell = (around / 16).floor()
    within = around - 16 * cell - 4
    dx2, dy2 = torch.where((within >= 0) & (within < 8), (around - pen).square(), torch.inf).unbind(1)
    x, y = (8 * cell + within).long().unbind(1)
    is_outside = dy2[:, :, None] + dx2[:, None] > 2.5**2  # of the pen: (B, 5, 5, T)
    inked = (side * y[:, :, None] + (x[:, None] + 1)).masked_fill_(is_outside, 0)  # canvas[0] is dropped below
    canvas = torch.zeros(len(line), 1 + side * side, dtype=torch.uint8, device=line.device)
    canvas = canvas.scatter_(1, inked.flatten(1), 1)[:, 1:].unflatten(1, (size // 4, 8, size // 4, 8))
    return canvas.sum(2, dtype=torch.uint8).sum(3) / 64


def draw_targets(points: Tensor, cfg: Config) -> dict[str, Tensor]:
    """From (B, P, 2) crop pixels: `labels` (B, P, 2) and, for attention, `point` (B, P, H, W), `edge` (B, E, H, W)."""
    size = cfg.input_size
    targets = {"labels": ((2 * points + 1) / size - 1).clamp(-1, 1)}
    if cfg.attention:
        points = points.nan_to_num()
        targets["point"] = draw_point_maps(points, size)
    if cfg.attention and cfg.edges:
        each = points.unbind(1)  # indexing by a list would copy it to the device, and wait
        curves = [trace_spline(torch.stack([each[i] for i in edge], 1), edge[0] == edge[-1]) for edge in cfg.edges]
        longest = max(curve.shape[1] for curve in curves)  # the others stay on their last point, to draw all at once
        lines = torch.stack([F.pad(c.mT, (0, longest - c.shape[1]), "replicate").mT for c in curves], 1)
        maps = draw_line(lines.flatten(0, 1), size).unflatten(0, lines.shape[:2])
        targets["edge"] = maps.contiguous(memory_format=torch.channels_last)
    return targets


# ---------------------------------------------------------------------------------------------------------------------
# Loss. To use STAR in another heatmap model, copy star_loss, the three functions above it and the Distance type.


def map_moments(maps: Tensor) -> tuple[Tensor, Tensor]:
    """Mean (B, P, 2) and unbiased covariance (B, P, 2, 2) of non-negative (B, P, H, W) maps, in label units."""
    maps = maps.float()
    # The grid runs from corner cell to corner cell, unlike the labels' cell centres. Trained weights allow for it.
    y, x = (torch.linspace(-1, 1, size, device=maps.device) for size in maps.shape[2:])
    with torch.autocast(maps.device.type, enabled=False):  # each row's sum, plain and weighted by x: (B, P, H)
        rows, rows_x = (torch.stack([torch.ones_like(x), x]) @ maps.permute(0, 2, 3, 1)).permute(2, 0, 3, 1)
    columns = maps.sum(2)  # (B, P, W)
    mass = rows.sum(2).clamp(min=1e-6)
    mean = torch.stack([(columns * x).sum(2), (rows * y).sum(2)], 2) / mass[..., None]
    dx, dy = x - mean[..., :1], y - mean[..., 1:]  # centred first: raw moments cancel badly on sharp maps
    xx = (columns * dx * dx).sum(2)
    yy = (rows * dy * dy).sum(2)
    xy = ((rows_x - mean[..., :1] * rows) * dy).sum(2)
    v1 = rows.sum(2) / mass + 1e-5  # the paper's V1 and V2: the sums of the weights and of their squares
    v2 = (maps * maps).sum((2, 3)) / mass**2 + 1e-5
    divisor = mass * (v1 - v2 / v1).clamp(min=1e-5)
    return mean, (torch.stack([xx, xy, xy, yy], 2) / divisor[..., None]).unflatten(2, (2, 2))


def principal_axes(covariance: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Eigenvalues (..., 2) of (..., 2, 2) covariances, in closed form, and the cosine and sine of the first's axis."""
    xx, xy, _, yy = covariance.flatten(-2).unbind(-1)
    # A round map has no axes of its own, and the angle's gradient there is infinite. It keeps x and y.
    is_round = torch.hypot(xx - yy, 2 * xy) <= 1e-4 * (xx + yy) + 1e-10
    angle = torch.atan2(torch.where(is_round, 0, 2 * xy), torch.where(is_round, 1, xx - yy)) / 2
    cos, sin = angle.cos(), angle.sin()
    major = xx * cos**2 + 2 * xy * cos * sin + yy * sin**2
    return torch.stack([major, xx + yy - major], -1).clamp(min=0), cos, sin


def distance(errors: Tensor, kind: Distance) -> Tensor:
    """(..., D) -> (...). smoothl1 and wing act on the error's length; l1 and l2 average over its coordinates."""
    if kind in ("l1", "l2"):
        return (errors.abs() if kind == "l1" else errors.square()).mean(-1)
    squared = errors.square().sum(-1)
    length = squared.clamp(min=1e-6).sqrt()
    if kind == "smoothl1":
        return torch.where(length < 0.01, squared / (2 * 0.01), length - 0.005)
    return torch.where(length < 0.01, 0.01 * torch.log1p(length / 2), length - 0.01 + 0.01 * math.log(1.005))


def star_loss(maps: Tensor, labels: Tensor, kind: Distance = "smoothl1", weight: float = 1, version: int = 2) -> Tensor:
    """The error along each map's principal axes, discounted by its spread there, plus a penalty on that spread.

    `maps` are (B, P, H, W), non-negative, of any sum; `labels` are (B, P, 2), x and y in [-1, 1]. Nothing is detached.
    A label that is NaN has no loss.
    """
    mean, covariance = map_moments(maps)
    variances, cos, sin = principal_axes(covariance)
    dx, dy = (labels.nan_to_num() - mean).unbind(2)
    errors = torch.stack([dx * cos + dy * sin, dy * cos - dx * sin], 2)
    deviations = (variances + 1e-5).sqrt()
    if version == 1:
        fit = distance(errors / deviations, kind)
    else:
        fit = (distance(errors[..., None], kind) / deviations).sum(2)
    return ((fit + weight * variances.sum(2)) * labels[..., 0].isfinite()).mean()


@common.compiled
def awing_losses(predictions: Sequence[Tensor], target: Tensor, counts: Tensor) -> list[Tensor]:
    """The adaptive wing loss (Wang, Bo and Fuxin, ICCV 2019) of each prediction against one (B, C, H, W) target.

    Omega is 14, theta 0.5 and epsilon 1. Cells on or next to the target's peaks count 11 times, and a map `counts`
    (B, C) once or not at all.
    """
    peak = F.pad(target >= 0.2, (1, 1, 1, 1))
    peak = peak[:, :, :-2] | peak[:, :, 1:-1] | peak[:, :, 2:]  # a 3 x 3 dilation, without pooling's indices
    peak = peak[..., :-2] | peak[..., 1:-1] | peak[..., 2:]
    weight = torch.where(peak, 11.0, 1.0).mul_(counts[..., None, None])
    exponent = 2.1 - target
    slope = 2 * exponent / (1 + exponent.exp2())  # at theta, past which the loss is a straight line
    losses = []
    for prediction in predictions:
        error = (prediction - target).abs()
        near = error.clamp(1e-12, 0.5)
        loss = torch.addcmul(near.pow(exponent).log1p(), slope, error - near)
        losses.append(14 * (weight * loss).mean())
    return losses


@common.compiled
def landmark_loss(maps: Tensor, labels: Tensor, cfg: Config) -> Tensor:
    if cfg.loss == "star_v1" or cfg.loss == "star_v2":
        return star_loss(maps, labels, cfg.star_distance, cfg.star_weight, version=int(cfg.loss[-1]))
    errors = labels.nan_to_num() - map_moments(maps)[0]
    return (distance(errors, cfg.loss) * labels[..., 0].isfinite()).mean()


@common.compiled
def heat_loss(maps: Tensor, labels: Tensor) -> Tensor:
    """The cross-entropy between each map and a Gaussian of one cell around its label."""
    size = maps.shape[2]
    offsets = (labels.nan_to_num()[..., None] + 1) / 2 * (size - 1) - torch.arange(size, device=maps.device)
    along_x, along_y = (-offsets.square() / 2).softmax(3).unbind(2)  # (B, P, W) and (B, P, H)
    log_maps = (maps + 1e-12).log()
    log_likelihood = ((log_maps * along_x[:, :, None]).sum(3) * along_y).sum(2) - (maps.sum((2, 3)) + 1e-12).log()
    return -(log_likelihood * labels[..., 0].isfinite()).mean()


def compute_losses(
    outputs: Sequence[dict[str, Tensor]], batch: Batch, model: Network, cfg: Config
) -> dict[str, Tensor]:
    """`loss` and the parts that sum to it. Each stack counts half as much as the next."""
    targets = draw_targets(batch.points, cfg)
    parts = {"landmark": [landmark_loss(maps["fused"], targets["labels"], cfg) for maps in outputs]}
    if cfg.heat_weight:
        parts["heat"] = [cfg.heat_weight * heat_loss(maps["fused"], targets["labels"]) for maps in outputs]
    if isinstance(model, StackedHourglass):
        unlabelled = targets["labels"][..., 0].isnan()  # (B, P)
        on_edge = cast(Stack, model.stacks[0]).on_edge.flatten(1)  # (P, E)
        counts = {"point": ~unlabelled, "edge": unlabelled.float() @ on_edge == 0}
        for name in filter(targets.__contains__, counts):
            awing = awing_losses([maps[name] for maps in outputs], targets[name], counts[name])
            parts[name] = [cfg.awing_weight * loss for loss in awing]
    losses = {
        f"loss_{name}": torch.stack([value / 2**k for k, value in enumerate(reversed(values))]).sum()
        for name, values in parts.items()
    }
    return {"loss": torch.stack(list(losses.values())).sum(), **losses}


# ---------------------------------------------------------------------------------------------------------------------
# Metric

HEADLINES = [["nme", "fr", "auc"]]  # the scores that are shown; the first of each group earns a best_*.pt


def error_units(faces: Sequence[Face], cfg: Config) -> np.ndarray:
    """The length that each face's error is divided by."""
    if not cfg.normaliser:
        return np.array([face.box[2] for face in faces])
    left, right = (np.stack([face.points[group].mean(0) for face in faces]) for group in cfg.normaliser)
    units = np.linalg.norm(left - right, axis=1)
    require(units.all(), f"{faces[units.argmin()].path}: the normaliser's two points coincide, so NME is undefined")
    return units


def face_errors(predicted: np.ndarray, faces: Sequence[Face], cfg: Config) -> np.ndarray:
    """Each face's NME as a fraction, against its labelled points as given, also where they lie outside the crop."""
    truth = np.stack([face.points for face in faces])
    return np.nanmean(np.linalg.norm(predicted - truth, axis=2), 1) / error_units(faces, cfg)


def summarise(errors: np.ndarray, threshold: float) -> dict[str, float]:
    return {
        "nme": 100 * float(errors.mean()),
        "fr": 100 * (1 - float((errors <= threshold).mean())),
        "auc": float(np.maximum(0, 1 - errors / threshold).mean()),  # the exact area under the error curve
    }


@torch.no_grad()
def locate(model: Network, crops: Tensor) -> tuple[Tensor, Tensor]:
    """Landmarks (B, P, 2) and their covariances (B, P, 2, 2), in label units."""
    maps = model.eval()(network_input(crops))[-1]["fused"]
    if model.cfg.flip_test and model.cfg.flip_pairs:
        maps = maps + model(network_input(crops.flip(2)))[-1]["fused"][:, mirror_order(model.cfg)].flip(3)
    return map_moments(maps)


def in_photo(labels: Tensor, boxes: np.ndarray) -> np.ndarray:
    """(..., P, 2) in the pixels of the photos that the crops' boxes (..., 3) refer to."""
    return boxes[..., None, :2] + boxes[..., None, 2:] / 2 * labels.cpu().numpy()


def evaluate(run: common.Run[Config], model: Network, tests: Sequence[Face]) -> dict[str, float]:
    """Score all the faces and each subset, list them, and draw some."""
    cfg = model.cfg
    with run.scoring():
        labels = [locate(model, batch.crops)[0] for batch in run.test_batches(FaceCrops(tests, cfg))]
    predicted = in_photo(common.gather_rows(labels), enlarged(np.stack([face.box for face in tests]), cfg.margin))
    errors = face_errors(predicted, tests, cfg)
    subsets = sorted({name for face in tests for name in face.subsets})
    groups = {"all": errors} | {name: errors[[name in face.subsets for face in tests]] for name in subsets}
    scores: dict[str, float] = {}
    for group, among in groups.items():
        summary = summarise(among, cfg.failure_threshold) | {"faces": len(among)}
        scores |= {name if group == "all" else f"{name}_{group}": value for name, value in summary.items()}
    if common.is_main_process():
        face_results.write_samples(run.folder.path, tests, predicted, errors, cfg.names)
        write_image(run.folder.path / "evaluation.png", face_pictures.draw_evaluation(tests, predicted, errors))
        write_image(run.folder.path / "error_curve.png", face_pictures.draw_error_curves(groups, cfg.failure_threshold))
    return scores


# ---------------------------------------------------------------------------------------------------------------------
# Prediction


def fit(model: Network, faces: Sequence[Found]) -> None:
    """Give each face the landmarks in its present box."""
    cfg = model.cfg
    for start in range(0, len(faces), cfg.micro_batch_size):
        batch = faces[start : start + cfg.micro_batch_size]
        squares = enlarged(np.stack([face.box for face in batch]), cfg.margin)
        matrices = [crop_matrix(square, cfg.input_size) for square in squares]
        crops = np.stack(
            [warp(face.photo, matrix, cfg.input_size) for face, matrix in zip(batch, matrices, strict=True)]
        )
        labels, spreads = locate(model, torch.from_numpy(crops).to(next(model.parameters()).device))
        points = in_photo(common.require_finite(labels), squares)
        covariances = (squares[:, 2, None, None, None] / 2) ** 2 * spreads.cpu().numpy()
        for face, *results in zip(batch, points, covariances, strict=True):
            face.points, face.covariance = results


def refine(model: Network, faces: Sequence[Found], recrops: int = 30) -> None:
    """Fit each face in its box, and then in up to `recrops` squares around its landmarks, until those settle."""
    cfg = model.cfg
    # No landmark can lie outside its crop, so without a margin a loose box shrinks but a tight one never widens.
    # Slack widens it, but lets a loose box run away. So settle without, then with, then without again.
    slacks = {face: [0.0] if cfg.margin or cfg.crop != "points" else [0, 0.06, 0] for face in faces}
    moving = list(faces)
    for remaining in reversed(range(recrops + 1)):
        fit(model, moving)
        for face in moving:
            square = bounding_square(face.points) if cfg.crop == "points" else face.box  # as in training
            if np.abs(enlarged(square, slacks[face][0]) - face.box).max() <= max(0.02 * face.box[2], 2):
                slacks[face].pop(0)
            face.settled = not slacks[face]
            if remaining and not face.settled:
                face.box = enlarged(square, slacks[face][0])
        moving = [face for face in moving if not face.settled]


def align(
    model: Network, photo: Image.Image, box: np.ndarray, recrops: int = 30
) -> tuple[np.ndarray, np.ndarray, bool]:
    """For a notebook: landmarks, covariances, and whether the crop settled, from a square (centre x, y, side)."""
    face = Found(photo, box)
    refine(model, [face], recrops)
    return face.points, face.covariance, face.settled


def faces_in(model: Network, photo: Image.Image | str | Path) -> list[dict[str, Any]]:
    """For a notebook: what --predict lists under `faces`."""
    faces = face_results.first_boxes(as_photo(photo), load_detector(model.cfg.detector))
    refine(model, faces)
    return [face.record() for face in face_results.distinct(faces)]


def follow(model: Network, path: Path, box: Sequence[float] | None, recrops: int) -> Iterator[face_results.Frame]:
    """Each frame of a video, with its faces. They start where the frame before left them."""
    detector = None if box else load_detector(model.cfg.detector)
    identities = itertools.count()
    faces: list[Found] = []
    for seconds, photo in videos.play(path):
        if detector:
            faces = face_results.match(faces, detector(photo, [face.box for face in faces]), photo, identities)
        elif not faces or (model.cfg.crop != "points" and not box) or faces[0].confidence < 0.3:
            faces = face_results.first_boxes(photo, None, box, path)
            first = faces[0]
        elif model.cfg.crop == "points":
            faces = [Found(photo, bounding_square(faces[0].points))]
        else:  # --box keeps its size, and moves with the points
            faces = [Found(photo, first.box + (*(faces[0].points - first.points).mean(0), 0))]
        refine(model, faces, recrops)
        faces = face_results.distinct(faces)
        yield face_results.Frame(seconds, photo, faces)


def predictions(
    run: common.Run[Config], model: Network, files: Sequence[Path], args: argparse.Namespace
) -> Iterator[dict[str, Any]]:
    """A row for each file. The faces of a batch of photos are fitted together."""
    cfg = model.cfg
    detector = None if args.box else load_detector(cfg.detector)
    boxes = args.box or [None]
    for numbers in in_batches(files, cfg.micro_batch_size):
        rows: dict[int, dict[str, Any]] = {number: {"file": str(files[number])} for number in numbers}
        frames = {}
        for number in numbers:
            path = files[number]
            box = boxes[number % len(boxes)]
            overlay = run.folder.picture_path("landmarks", number, path)
            try:
                if videos.is_film(path):
                    rows[number] |= face_pictures.write_video(
                        overlay, follow(model, path, box, args.recrops), cfg.edges
                    )
                else:
                    photo = read_image(path)
                    frames[number] = overlay, photo, face_results.first_boxes(photo, detector, box, path)
            except UserError as error:
                rows[number]["error"] = str(error)
        refine(model, [face for *_, faces in frames.values() for face in faces], args.recrops)
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:  # compressing a PNG frees the interpreter
            jobs = {n: pool.submit(face_pictures.write_photo, *frame, cfg.edges) for n, frame in frames.items()}
        for number, row in rows.items():
            yield row | jobs[number].result() if number in jobs else row


def predict(run: common.Run[Config], args: argparse.Namespace) -> None:
    """Write predictions.json, and a copy of each photo or video with its landmarks."""
    files = run.folder.inputs(args.predict, lambda folder: list_images(folder, videos.VIDEO_SUFFIXES))
    require(len(args.box or [None]) in (1, len(files)), f"--box: give one for all {len(files)} photos, or one for each")
    require(args.recrops >= 0, "--recrops: expected at least 0")
    if not common.is_main_process():
        return
    model = on_device(build_model(run.spec), run.device)
    torch.backends.cudnn.benchmark = False  # it would search anew for each size of batch
    with run.scoring():
        rows = common.progress_bar(predictions(run, model, files, args), total=len(files), desc="predicting")
        run.folder.write_predictions(face_results.reported(rows, len(files), print0))


# ---------------------------------------------------------------------------------------------------------------------
# Training


def build_optimizer(model: Network, cfg: Config) -> torch.optim.Optimizer:
    shared: dict[str, Any] = {"params": model.parameters(), "lr": cfg.lr, "weight_decay": cfg.weight_decay}
    if cfg.optimizer in ("adam", "adamw"):
        kind = torch.optim.Adam if cfg.optimizer == "adam" else torch.optim.AdamW
        return kind(**shared, betas=(cfg.momentum, cfg.beta2), fused=True)
    if cfg.optimizer == "sgd":
        return torch.optim.SGD(**shared, momentum=cfg.momentum, fused=True)
    return torch.optim.RMSprop(**shared, momentum=cfg.momentum, alpha=cfg.beta2, foreach=True)


def learning_rate(step: int, order: common.Order, cfg: Config) -> float:
    if cfg.schedule == "cosine":
        steps = cfg.epochs * order.steps_per_epoch
        return cfg.lr * min((step + 1) / (0.05 * steps), (1 + math.cos(math.pi * step / steps)) / 2)
    passed = [milestone for milestone in cfg.milestones if step // order.steps_per_epoch >= milestone]
    return cfg.lr * cfg.lr_drop ** len(passed)


def build_scheduler(optimizer: torch.optim.Optimizer, order: common.Order, cfg: Config) -> LRScheduler:
    """It scales the rate that each parameter group starts with, and is stepped after every update."""
    return LambdaLR(optimizer, lambda step: learning_rate(step, order, cfg) / (cfg.lr or 1))


def train_step(
    model: Network,
    updater: common.Updater,
    micro_batches: Sequence[common.MicroBatch],
    cfg: Config,
    log: common.MetricLogger,
) -> None:
    """One optimizer step. Read no tensor's value in here: that would make the host wait for the GPU."""
    for micro in updater.accumulate(micro_batches):
        batch: Batch = micro.tensors
        with common.autocast(updater.device, updater.dtype):
            outputs = updater.forward(network_input(batch.crops))
        losses = compute_losses(outputs, batch, model, cfg)
        del outputs  # so that backward can free the maps as it goes
        updater.backward(losses["loss"], micro.share)
        log.update(n=micro.size, **losses)
    log.update(**updater.rates(), grad_norm=updater.step())


def train(run: common.Run[Config]) -> None:
    faces = read_faces(run.cfg, "train", run.census)
    run.census.add_training(face_items(run.cfg.data_path, faces))
    scheme = describe_points(faces[0])
    cfg = with_scheme(run.cfg, scheme)
    if not run.cfg.points:
        print0("\n".join(f"{key}: {getattr(cfg, key) or 'none'}" for key in scheme))
    dataset = FaceCrops(faces, cfg, cfg.augment)
    tests = read_test_faces(run, cfg)

    model = on_device(build_model(replace(run.spec, cfg=cfg)), run.device)
    if cfg.sync_bn and run.device.type == "cuda" and common.get_world_size() > 1:
        share_statistics(model)
    order = common.Order(len(dataset), cfg)
    single = cfg.input_size == 4 * 2**cfg.depth and any(part.stop - part.start < 2 for part in order.parts)
    require(not single, "depth: BatchNorm cannot train on the 1 x 1 maps of a single face; lower depth, or batch more")

    optimizer = build_optimizer(model, cfg)
    scheduler = build_scheduler(optimizer, order, cfg)
    updater = common.Updater(model, optimizer, run.dtype, cfg.max_grad_norm, cfg.compile)
    ema = common.EMA(model, 0.5 ** (order.batch_size / cfg.ema_half_life)) if cfg.ema else None
    progress = common.Progress(run, order, dataset)
    extra = {"scheme": {key: getattr(cfg, key) for key in scheme}}
    checkpoints = common.Checkpoints(run, progress, model, ema, updater, scheduler, extra)  # restores them, if resuming
    log = common.Log(run, progress, model)
    batches = run.training_batches(dataset, order.batches(progress.steps_left), order.parts, progress.unreadable)

    model.train()
    while True:
        if progress.evaluation_due():  # first, so that a run that was stopped in an evaluation repeats it
            models = common.models_to_score(model, ema)
            scores = {prefix: evaluate(run, scored, tests) for prefix, scored in models.items()}
            log.write_scores(scores, HEADLINES)
            checkpoints.keep_best(scores, lowest=HEADLINES)
            model.train()
        if progress.step >= progress.last_step:
            break

        micro_batches = log.next_batch(batches)
        run.signals.defer()  # until this step is saved
        run.seed_step(progress.step)
        progress.step += 1
        train_step(model, updater, micro_batches, cfg, log)
        scheduler.step()
        if ema:
            ema.update()

        log.end_step()
        if progress.log_due():
            log.write_steps()
        if run.signals.stop_requested():
            break
        if checkpoints.due():
            checkpoints.save()
        progress.unreadable.require_few()

    log.write_steps()
    checkpoints.save()
    log.write_outcome()


def score(run: common.Run[Config]) -> None:
    """Of our checkpoints, the average and the live weights."""
    spec = run.spec
    states = {"": spec.checkpoint} | ({"ema_": spec.checkpoint["ema"]} if "ema" in spec.checkpoint else {})
    chosen = "ema_" if spec.checkpoint.get("best_for", "").startswith("ema_") else ""
    models = {
        prefix: build_model(spec, states[prefix]) for prefix in sorted(states, key=chosen.__eq__)
    }  # last, so that its pictures stay
    cfg = models[""].cfg
    tests = read_test_faces(run, cfg)
    if cfg.authors_offset and star_weights.is_authors(spec.checkpoint):
        print0(f"the authors' weights learned labels that are off by {cfg.authors_offset:+g} px; scoring against those")
        tests = [face.shifted(cfg.authors_offset) for face in tests]
    run.describe()
    scores: dict[str, float] = {}
    for prefix, model in models.items():
        scores |= {prefix + name: value for name, value in evaluate(run, on_device(model, run.device), tests).items()}
    columns = [prefix + name for prefix in sorted(models) for name in HEADLINES[0]]
    print0(f"{'':14}{'faces':>6}" + "".join(f"{name:>9}" for name in columns))
    for suffix in (key.removeprefix("faces") for key in scores if key.startswith("faces")):
        cells = "".join(f"{scores[name + suffix]:9.3f}" for name in columns)
        print0(f"{suffix[1:] or 'all':14}{scores['faces' + suffix]:6}{cells}")
    run.folder.write_metrics(scores)
    if cfg.crop == "points":
        print0("as in the paper, each crop is cut around the true points; --predict has to find its own")
    print0(f"scored {spec.weights}; metrics.json, samples.csv and the pictures are in {run.folder.path}")


# ---------------------------------------------------------------------------------------------------------------------
# The start


def build_model(spec: common.Spec[Config], checkpoint: Mapping[str, Any] | None = None) -> Network:
    """On the CPU, with this launch's weights or new ones."""
    cfg = with_scheme(spec.cfg, spec.checkpoint.get("scheme", {}))
    require(cfg.points, "points: 0 takes them from the data or from one of our checkpoints; give their number")
    if not spec.weights:
        return Pyramid(cfg, resnets.read_resnet(cfg.backbone, cfg.depth + 1)) if cfg.backbone else StackedHourglass(cfg)
    if not spec.training:
        spec.require_as_trained("input_size", "edges")  # no tensor's shape would give these away
    return load_model(cfg, checkpoint or spec.chosen_checkpoint(), spec.weights, spec.fresh)


def on_device(model: Network, device: torch.device) -> Network:
    return model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]


def load(weights: str | Path, config: str | Path = "", *opts: str) -> Network:
    """A trained model for a notebook, on the CPU. The authors' weights need their `config`."""
    model = build_model(common.read_spec(Config, weights, config, opts))
    return on_device(model, torch.device("cpu")).eval()


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=describe_keys(Config), formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--config", type=Path, metavar="FILE", help="a YAML file, or a shipped one's name; checkpoints have theirs")
    add("--opts", nargs="+", action="extend", default=[], metavar="KEY=VALUE", help="override config keys")
    add("--output", type=Path, metavar="DIR", help="the run's folder (default: runs/<config name>)")
    add("--weights", type=Path, metavar="FILE", help="start from, or score, these weights: ours or the authors'")
    add("--resume", type=Path, metavar="FILE", help="continue that run (default: DIR/last.pt when it exists)")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--eval", action="store_true", help="score only; needs no training data")
    mode.add_argument(
        "--predict", type=Path, nargs="+", metavar="FILE", help="find landmarks in photos, videos, folders"
    )
    box_help = (
        "for --predict: the face, in pixels; once, or once per photo (default: the detector's, or the whole photo)"
    )
    add("--box", type=float, nargs=4, action="append", metavar=("X0", "Y0", "X1", "Y1"), help=box_help)
    add("--recrops", type=int, default=30, metavar="N", help="for --predict: the most new crops to try")
    args = parser.parse_args(argv)
    require(args.predict or not args.box, "--box goes with --predict")
    with common.Run(Config, args) as run:
        if args.eval:
            score(run)
        elif args.predict:
            predict(run, args)
        else:
            train(run)


if __name__ == "__main__":
    with common.exit_on_user_error():
        main()
