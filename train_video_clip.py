"""Action recognition by fine-tuning CLIP on videos: ViFi-CLIP and TC-CLIP. Manual: docs/video_clip.md.

Rasheed, Khattak, Maaz, Khan and Khan, "Fine-tuned CLIP Models are Efficient Video Learners", CVPR 2023, with code at
github.com/muzairkhattak/ViFi-CLIP. Kim, Han, Kim and Han, "Leveraging Temporal Contextualization for Video Action
Recognition", ECCV 2024, with code at github.com/naver-ai/tc-clip.

  torchrun --nproc-per-node=8 train_video_clip.py --config vifi_k400 --opts data=/datasets/k400
  python train_video_clip.py --eval --weights runs/vifi_k400/last.pt --opts data=/datasets/ucf101 'splits=[1,2,3]'
  python train_video_clip.py --predict clip.mp4 --classes juggling "riding a bike" --weights runs/vifi_k400/last.pt

Shapes: B clips of T frames, each S x S pixels or N tokens; V views of a video; C classes and K templates, packed into
R rows of L tokens and up to E texts; W is a tower's width, H its heads, and D the size of a feature.
"""

import argparse
import functools
import math
import random
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR, LRScheduler

import common
from common import Amount, Count, Seed, Share, print0
from formats import action_lists, action_names, clip_weights, hub, library_clips, packing, text, video_results
from formats.action_lists import Lists, VideoSet, as_list, write_unread
from formats.checkpoints import is_ours
from formats.clip_configs import Architecture
from formats.clip_weights import Layer, Sizes, Weights
from formats.config import describe_keys
from formats.errors import as_user_error, require
from formats.labels import read_class_arguments, read_labels
from formats.library_clips import Library
from formats.packing import PackedTexts
from formats.tokenizer import Tokenizer, read_definition, tokenizer_for
from formats.video_folders import DataFolder, videos_in
from formats.video_parts import Part, read_parts, score_videos
from formats.videos import read_frames, resize, spaced_frames

Method = Literal["clip", "vifi", "vifi_image", "vifi_text", "vifi_prompted", "tc_clip"]


@dataclass
class Config(common.RunConfig):
    # ViFi-CLIP's recipe for Kinetics-400. RunConfig holds the keys for hardware, logging and saving.
    batch_size: Count = 512  # clips per optimizer step, over all processes
    micro_batch_size: Count = 4  # the most clips one process holds at once; accumulation follows from it
    epochs: Count = 30  # passes over the training set
    warmup_epochs: Amount = 5  # of linear warm-up; the cosine starts at step 0 all the same
    lr: Amount = 2.2e-5  # peak learning rate; the cosine ends at a hundredth of it
    lr_lag: Share = 0.0  # steps by which the rate trails the schedule; the authors' is 1 / their accumulation
    weight_decay: Amount = 0.001  # AdamW's, on every trained tensor
    label_smoothing: Share = 0.1  # share of the target that is spread over all classes
    ema_decay: Share = 0.999  # with ema=true, which no published recipe has
    seed: Seed = 1024  # decides new weights, the sample order, the augmentation and the `shots`

    # The model
    method: Method = "vifi"  # clip (untrained), vifi, vifi_image, vifi_text, vifi_prompted or tc_clip
    backbone: str = hub.OPENAI_CLIP  # any CLIP or SigLIP: a hub id, a folder, OpenAI's .pt or a state dict
    activation: Literal["auto", "quick_gelu", "gelu"] = "auto"  # of a state dict without a config; auto: quick_gelu
    tokenizer: str = ""  # a hub id, a folder or a tokenizer.json; by default the backbone's, else OpenAI's
    frames: Count = 16  # in a clip
    template: str = "auto"  # a class's text, with {} for its name, or a file of several; auto: the method's
    split_capitals: bool | Literal["auto"] = "auto"  # read TaiChi as Tai Chi; auto: for tc_clip
    prompt_tokens: Count = 4  # vifi_prompted and tc_clip: learned tokens before the text
    prompt_depth: Count = 9  # vifi_prompted: blocks of each tower that get prompts
    prompt_lr_factor: Amount = 10.0  # tc_clip: on the rate of the prompts and of the layer that adapts them
    context_tokens: Count = 96  # tc_clip: tokens that summarise a clip
    seed_share: Share = 0.3  # tc_clip: of each frame's patches, those that go into the summary
    merges_per_round: Count = 100  # tc_clip: the most tokens that one round of merging removes
    weight_ensemble: Share = 1.0  # for --eval and --predict: the fine-tuned weights' share; the rest is the backbone's

    # The data. Files that are not named here are looked for under `data`.
    train_list: str = ""  # lines of PATH LABEL, or an official split file
    val_list: str | list[str] = ""  # the same for testing; several give a mean and a deviation
    labels: str | list[str] = ""  # the class names; one file, or one for each val_list
    splits: list[int] = field(default_factory=lambda: [1])  # of UCF101's or HMDB51's three
    novel_labels: str = ""  # base-to-novel: the classes that are scored apart and never trained on
    novel_list: str = ""  # their videos, unless val_list is an official file, which has them
    shots: Count | None = None  # train on this many videos of each class
    max_unreadable: Share = 0.2  # share of the training videos that may be missing or broken
    test_clips: Count = 1  # views in time
    test_crops: int = 1  # views in space: 1 or 3
    segment_seconds: Amount = 10.0  # --predict cuts a longer video into parts of about this length; 0: never

    # The augmentation
    mirror: bool | Literal["auto"] = "auto"  # half of the clips; auto: unless classes tell left from right, as in SSv2
    colour_jitter: Share = 0.8  # share of the clips
    grey: Share = 0.2  # share of the clips
    mixup_alpha: Amount = 0.8  # of mixup's Beta distribution; 0 turns it off
    cutmix_alpha: Amount = 1.0  # the same for CutMix; with both on, each gets half of the groups
    mix_group: Count = 4  # clips that are mixed among themselves: one GPU's, for the authors

    is_pretrained = True

    def __post_init__(self) -> None:
        require(self.test_crops in (1, 3), f"test_crops: expected 1 or 3, got {self.test_crops}")
        require(self.splits and set(self.splits) <= {1, 2, 3}, "splits: expected some of [1, 2, 3]")

    @staticmethod
    def model_keys() -> set[str]:
        prompts = {"prompt_tokens", "prompt_depth", "context_tokens", "seed_share", "merges_per_round"}
        return {"method", "frames", "template", "split_capitals", *prompts}

    @staticmethod
    def data_keys() -> set[str]:
        return {"train_list", "val_list", "labels", "novel_list", "novel_labels"}

    def default_weights(self) -> str:
        return self.backbone

    def free_keys(self) -> set[str]:
        return super().free_keys() | {"backbone", "tokenizer", "weight_ensemble", "segment_seconds"}

    @property
    def has_prompts(self) -> bool:
        return self.method in ("vifi_prompted", "tc_clip")

    @property
    def videos_at_once(self) -> int:
        return math.ceil(self.micro_batch_size / (self.test_clips * self.test_crops))

    @property
    def lists(self) -> Lists:
        return Lists(self.train_list, self.val_list, self.labels, self.splits, self.novel_list, self.novel_labels)


# ---------------------------------------------------------------------------------------------------------------------
# Data: frames, crops and the random numbers of the augmentation, in the workers


def view_frames(count: int, frames: int, views: int) -> np.ndarray:
    """(V, T) for testing. The authors draw several views at random; ours are evenly staggered."""
    return spaced_frames(count, frames, (np.arange(views)[:, None] + 0.5) / views)


def segment_frames(count: int, frames: int) -> np.ndarray:
    """The authors' random draw: one frame from each segment of a whole number of frames."""
    if count < frames:
        return np.round(np.arange(frames) * count / frames).astype(int) % count
    return np.arange(frames) * (count // frames) + np.random.randint(count // frames, size=frames)


def training_frames(count: int, frames: int) -> np.ndarray:
    if frames < count < 2 * frames:  # segments of one frame would hide the video's end for good
        return spaced_frames(count, frames, np.random.rand(frames))
    return segment_frames(count, frames)


def with_margin(size: int) -> int:
    return size * 256 // 224


def draw_crop(height: int, width: int, size: int) -> tuple[slice, slice]:
    """Sides from four scales, at most one step apart, in a corner or the centre."""
    sides = [int(scale * min(height, width)) for scale in (1, 0.875, 0.75, 0.66)]
    sides = [size if abs(side - size) < 3 else side for side in sides]
    h, w = random.choice([(sides[i], sides[j]) for i in range(4) for j in range(4) if abs(i - j) <= 1])
    down, across = random.choice([(0, 0), (0, 4), (4, 0), (4, 4), (2, 2)])
    top, left = down * ((height - h) // 4), across * ((width - w) // 4)
    return slice(top, top + h), slice(left, left + w)


def draw_colours(cfg: Config) -> tuple[Tensor, Tensor]:
    """ColorJitter(0.4, 0.4, 0.2, 0.1), in its own order for each frame, then grey: blends (T, 7, 3) and hues (T,).

    A blend weighs a pixel, its grey and the frame's mean grey. Three come before the turn of hue and three after it,
    of which those not needed change nothing, so frames in any order make one batch. The seventh is for grey clips.
    """
    blends = np.tile(np.array([1, 0, 0], np.float32), (cfg.frames, 7, 1))
    hues = np.zeros(cfg.frames, np.float32)
    if random.random() < cfg.colour_jitter:
        for frame in range(cfg.frames):
            brightness, contrast, saturation = np.random.uniform((0.6, 0.6, 0.8), (1.4, 1.4, 1.2))
            hues[frame] = np.random.uniform(-0.1, 0.1)
            steps = [(brightness, 0, 0), (contrast, 0, 1 - contrast), (saturation, 1 - saturation, 0)]
            first = random.randrange(4)
            blends[frame, first : first + 3] = random.sample(steps, 3)
    if random.random() < cfg.grey:
        blends[:, 6] = 0, 1, 0
    return torch.from_numpy(blends), torch.from_numpy(hues)


def draw_mix(cfg: Config, size: int) -> Tensor:
    """A clip's rank in its group's shuffle; then, should it lead the group, mixup's lambda and CutMix's box."""
    kept_share = 1.0
    box = [0, 0, 0, 0]
    if cfg.cutmix_alpha and (not cfg.mixup_alpha or random.random() < 0.5):
        reach = int(size * math.sqrt(1 - np.random.beta(cfg.cutmix_alpha, cfg.cutmix_alpha))) // 2
        y, x = random.randrange(size), random.randrange(size)
        box = [y - reach, x - reach, y + reach, x + reach]
    elif cfg.mixup_alpha:
        kept_share = np.random.beta(cfg.mixup_alpha, cfg.mixup_alpha)
    return torch.tensor([random.random(), kept_share, *box], dtype=torch.float32)


def may_mirror(classes: Sequence[str], cfg: Config) -> bool:
    if cfg.mirror != "auto":
        return cfg.mirror
    if action_names.depend_on_direction(classes):
        print0("mirror: off, since these classes are SSv2's or tell left from right")
        return False
    return True


class Batch(NamedTuple):
    """The dataset gives one clip in this form, and the loader stacks them. `augment` applies the last three."""

    clips: Tensor  # (B, T, 3, S, S) uint8 RGB
    labels: Tensor  # (B,)
    blends: Tensor  # (B, T, 7, 3) from draw_colours
    hues: Tensor  # (B, T) from the same
    mixes: Tensor  # (B, 6) from draw_mix


@dataclass
class TrainingClips(torch.utils.data.Dataset):
    """The loader seeds `random` and `np.random` for each clip."""

    videos: VideoSet
    cfg: Config
    size: int
    mirror: bool

    def __len__(self) -> int:
        return len(self.videos.paths)

    def __getitem__(self, index: int) -> Batch:
        choose = functools.partial(training_frames, frames=self.cfg.frames)
        clip = read_frames(self.videos.paths[index], choose, with_margin(self.size))
        rows, columns = draw_crop(clip.shape[2], clip.shape[3], self.size)
        clip = resize(clip[..., rows, columns], self.size, self.size).contiguous()
        if self.mirror and random.random() < 0.5:
            clip = clip.flip(-1)
        label = torch.tensor(self.videos.labels[index])
        return Batch(clip, label, *draw_colours(self.cfg), draw_mix(self.cfg, self.size))


@dataclass
class TestViews(torch.utils.data.Dataset):
    """Each video's views, crop first: (V, T, 3, S, S) uint8."""

    paths: Sequence[Path]
    cfg: Config
    size: int

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Tensor:
        return self.crop(read_frames(self.paths[index], self.choose, self.short_side))

    def parts(self, index: int) -> Iterator[Part]:
        """The same for each segment of a video."""
        return read_parts(index, self.paths[index], self.cfg.segment_seconds, self.choose, self.short_side, self.crop)

    def choose(self, count: int) -> np.ndarray:
        return view_frames(count, self.cfg.frames, self.cfg.test_clips)

    @property
    def short_side(self) -> int:
        return self.size if self.cfg.test_crops == 3 else with_margin(self.size)

    def crop(self, clips: Tensor) -> Tensor:
        # Rounded down like the authors'. torchvision's center_crop rounds to even, which would move the scores.
        top, left = ((side - self.size) // 2 for side in clips.shape[-2:])
        corners = [(0, 0), (2 * top, 2 * left), (top, left)] if self.cfg.test_crops == 3 else [(top, left)]
        return torch.cat([clips[..., y : y + self.size, x : x + self.size] for y, x in corners])


# ---------------------------------------------------------------------------------------------------------------------
# Model


def normal_parameter(*shape: int) -> nn.Parameter:
    return nn.Parameter(0.02 * torch.randn(shape))


def take_rows(x: Tensor, rows: Tensor) -> Tensor:
    """(B, N, W) and (B, n) -> (B, n, W). take_along_dim would first write out an index for every channel."""
    return x.gather(1, rows[..., None].expand(-1, -1, x.shape[2]))


class Block(nn.Module):
    """CLIP's transformer block."""

    def __init__(self, layer: Layer) -> None:
        super().__init__()
        width, self.head, hidden, self.activation = layer
        self.norm1 = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.norm2 = nn.LayerNorm(width)
        self.up = nn.Linear(width, hidden)
        self.down = nn.Linear(hidden, width)

    def project(self, normed: Tensor) -> list[Tensor]:
        """(B, N, W) -> queries, keys and values, each (B, H, N, W / H)."""
        return [part.transpose(1, 2) for part in self.qkv(normed).unflatten(2, (3, -1, self.head)).unbind(2)]

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
        mixed = common.attention(q, k, v, mask, scale=self.head**-0.5)
        return self.out(mixed[..., : self.head].transpose(1, 2).flatten(2))  # less the channels of add_context

    @common.compiled
    def add_mlp(self, x: Tensor) -> Tensor:
        if self.activation == "gelu":
            return x + self.down(F.gelu(self.up(self.norm2(x))))
        # OpenAI's QuickGELU is SiLU(1.702 h) / 1.702. The weights, being far smaller than h, take both factors.
        hidden = F.linear(self.norm2(x), 1.702 * self.up.weight, 1.702 * self.up.bias)
        hidden = F.silu(hidden, inplace=not torch.is_grad_enabled())
        return x + F.linear(hidden, self.down.weight / 1.702, self.down.bias)

    @common.compiled
    def forward(self, x: Tensor, visible: Tensor | None = None, wanted: Tensor | None = None) -> Tensor:
        """(B, N, W) -> the same, or only the tokens at the indices `wanted` (B, E). `visible` is (B, N, N)."""
        q, k, v = self.project(self.norm1(x))
        if wanted is not None:
            x = take_rows(x, wanted)
            q = q.gather(2, wanted[:, None, :, None].expand(-1, q.shape[1], -1, self.head))
            visible = None if visible is None else take_rows(visible, wanted)
        return self.add_mlp(x + self.attend(q, k, v, None if visible is None else visible[:, None]))


def merge_rounds(count: int, cfg: Config) -> Iterator[int]:
    """How many of `count` tokens each round removes."""
    while count > cfg.context_tokens:
        removed = min(cfg.merges_per_round, count - cfg.context_tokens, count // 2)
        yield removed
        count -= removed


def membership(places: Tensor, count: int) -> Tensor:
    """(B, M) -> (B, count, M), with a 1 where the item is in that place."""
    return (places[:, None] == torch.arange(count, device=places.device)[:, None]).float()


@common.compiled
def summarise(seeds: Tensor, cfg: Config) -> Tensor:
    """(B, M, W) -> (B, at most context_tokens, W), by rounds of bipartite matching (Bolya et al., ICLR 2023).

    Weighted means of means are plain means of seeds, and cosines ignore scale. So the rounds only add up and note
    where each seed goes, and the gradient passes through a single product.
    """
    sums = seeds.detach()
    places = torch.arange(sums.shape[1], device=seeds.device).expand(len(seeds), -1)  # (B, M): each seed's sum
    for removed in merge_rounds(seeds.shape[1], cfg):
        even, odd = sums[:, ::2], sums[:, 1::2]
        unit = F.normalize(sums, dim=2)
        similarity, partners = (unit[:, ::2] @ unit[:, 1::2].mT).max(2)
        order = similarity.argsort(dim=1, descending=True, stable=True)
        merged, kept = take_rows(even, order).tensor_split([removed], 1)
        # A product, since a GPU's scatter_add varies from run to run.
        into = membership(partners.gather(1, order[:, :removed]), odd.shape[1])
        sums = torch.cat([kept, odd.baddbmm(into, merged)], 1)
        ranks = order.argsort(1)
        even_places = torch.where(ranks < removed, kept.shape[1] + partners, ranks - removed)
        halves = places // 2
        places = torch.where(places % 2 == 0, even_places.gather(1, halves), kept.shape[1] + halves)
    members = membership(places, sums.shape[1])
    return members @ seeds / members.sum(2, keepdim=True)


class ContextBlock(Block):
    """TC-CLIP's image block: each frame also attends to the clip's summary from the block before."""

    def __init__(self, layer: Layer, is_first: bool, cfg: Config) -> None:
        super().__init__(layer)
        self.cfg = cfg
        if not is_first:  # on each head's scores for its own frame, and for the summary
            self.context_bias = normal_parameter(layer.width // layer.head, 1, 2)

    def add_context(self, q: Tensor, k: Tensor, v: Tensor, context: Tensor) -> list[Tensor]:
        """Each frame's keys and values, followed by those of its clip's summary."""

        def extend(of_frames: Tensor, of_clips: Tensor) -> Tensor:
            by_clip = of_frames.unflatten(0, (len(of_clips), -1))  # (B, T, H, N, W / H)
            return torch.cat([by_clip, of_clips[:, None].expand(*by_clip.shape[:2], -1, -1, -1)], 3).flatten(0, 1)

        _, context_k, context_v = self.project(self.norm1(context))
        k = extend(k, context_k)
        v = extend(v, context_v)
        # A mask that needs a gradient rules out the fast attention kernels. Eight more channels carry the bias instead:
        # a constant in the queries and itself in the keys, which the attention's scale turns into just the bias.
        in_frame = torch.arange(k.shape[2], device=k.device)[:, None] < q.shape[2]
        bias = torch.where(in_frame, self.context_bias[..., :1], self.context_bias[..., 1:]).to(k.dtype)  # (H, keys, 1)
        q = F.pad(q, (0, 8), value=self.head**0.5 / 8)
        return [q, torch.cat([k, bias.expand(len(k), -1, -1, 8)], 3), F.pad(v, (0, 8))]

    def choose_seeds(self, q: Tensor, k: Tensor, patches: int) -> Tensor:
        """(B T, seeds): the patches that the class token attends to most, in descending order."""
        scores = q[:, :, :1].detach().float() @ k.detach().float().mT * self.head**-0.5
        attention = scores[:, :, 0].softmax(2)[..., 1 : 1 + patches].mean(1)
        return attention.topk(max(1, int(self.cfg.seed_share * patches))).indices

    @common.compiled
    def add_attention(self, x: Tensor, context: Tensor | None) -> tuple[Tensor, Tensor]:
        """The frames after attention, and their seeds (B T, seeds, W)."""
        q, k, v = self.project(self.norm1(x))
        if context is not None:
            q, k, v = self.add_context(q, k, v, context)
        x = x + self.attend(q, k, v)
        with common.full_precision(x.device):  # in half precision, the choices are full of ties
            return x, take_rows(x, 1 + self.choose_seeds(q, k, x.shape[1] - 1))

    def contextualise(self, x: Tensor, context: Tensor | None, clips: int, is_last: bool) -> tuple[Tensor, Tensor]:
        """Frames (B T, N, W) and their clips' summaries -> both anew. After the last block only class tokens matter."""
        x, seeds = self.add_attention(x, context)
        with common.full_precision(x.device):
            context = summarise(seeds.float().view(clips, -1, x.shape[2]), self.cfg)
        return self.add_mlp(x[:, :1] if is_last else x), self.add_mlp(context)


class PromptAdapter(Block):
    """TC-CLIP's video-conditional prompting: the prompts attend to a clip's summary."""

    def __init__(self, layer: Layer) -> None:
        super().__init__(layer)
        self.context_norm = nn.LayerNorm(layer.width)

    def adapt(self, prompts: Tensor, context: Tensor) -> Tensor:
        """(1, n, W) and (B, context_tokens, W) -> (B, n, W)."""
        q, _, _ = self.project(self.norm1(prompts))
        _, k, v = self.project(self.context_norm(context))
        return self.add_mlp(prompts + self.attend(q.expand(len(k), -1, -1, -1), k, v))


def overwrite(x: Tensor, start: int, prompts: Tensor) -> Tensor:
    """(..., N, W) with the tokens from `start` on replaced by (..., n, W)."""
    prompts = prompts.to(x.dtype).expand(*x.shape[:-2], -1, -1)
    return torch.cat([x[..., :start, :], prompts, x[..., start + prompts.shape[-2] :, :]], -2)


class ImageTower(nn.Module):
    def __init__(self, sizes: Sizes, cfg: Config) -> None:
        super().__init__()
        layer = sizes.image_layer
        width = layer.width
        self.is_contextual = cfg.method == "tc_clip"
        self.patches = normal_parameter(width, 3, sizes.patch, sizes.patch)
        self.class_token = normal_parameter(width)
        self.positions = normal_parameter(1 + sizes.grid**2, width)
        depth = cfg.prompt_depth if cfg.method == "vifi_prompted" else 0
        self.prompts = nn.ParameterList(normal_parameter(cfg.prompt_tokens, width) for _ in range(depth))
        self.first_norm = nn.LayerNorm(width)
        self.last_norm = nn.LayerNorm(width)
        self.blocks: Any = nn.ModuleList(
            ContextBlock(layer, i == 0, cfg) if self.is_contextual else Block(layer) for i in range(sizes.image_depth)
        )
        self.projection = normal_parameter(width, sizes.feature)

    def forward(self, clips: Tensor) -> tuple[Tensor, Tensor | None]:
        """(B, T, 3, S, S) -> the frames' features (B, T, D), and TC-CLIP's summary (B, context_tokens, D)."""
        # CLIP's convolution, as a product: cuDNN picks its kernel by timing, so its rounding varies from run to run.
        side = self.patches.shape[-1]
        squares = clips.flatten(0, 1).unfold(2, side, side).unfold(3, side, side).permute(0, 2, 3, 1, 4, 5)
        x = F.linear(squares.flatten(3).flatten(1, 2), self.patches.flatten(1))
        x = torch.cat([self.class_token.expand(x.shape[0], 1, -1), x], 1) + self.positions  # (B T, N, W)
        context = None
        class_tokens = torch.zeros_like(x[:, :1, 0], dtype=torch.int64)
        for depth, block in enumerate(self.blocks):
            if depth < len(self.prompts):
                x = overwrite(x, len(self.positions), self.prompts[depth])
            if depth == 0:
                x = self.first_norm(x)
            is_last = block is self.blocks[-1]
            if self.is_contextual:
                x, context = block.contextualise(x, context, len(clips), is_last)
            else:
                x = block(x, wanted=class_tokens if is_last else None)
        features = (self.last_norm(x) @ self.projection).view(*clips.shape[:2], -1)
        return features, None if context is None else self.last_norm(context) @ self.projection


class TextTower(nn.Module):
    def __init__(self, sizes: Sizes, cfg: Config) -> None:
        super().__init__()
        width = sizes.text_width
        self.tokens = normal_parameter(sizes.vocabulary, width)
        self.positions = normal_parameter(sizes.text_length, width)
        depth = {"vifi_prompted": cfg.prompt_depth, "tc_clip": 1}.get(cfg.method, 0)
        self.prompts = nn.ParameterList(normal_parameter(cfg.prompt_tokens, width) for _ in range(depth))
        self.blocks = nn.ModuleList(Block(sizes.text_layer) for _ in range(sizes.text_depth))
        self.last_norm = nn.LayerNorm(width)
        self.projection = normal_parameter(width, sizes.feature)
        self.prompt_adapter = PromptAdapter(sizes.text_layer) if cfg.method == "tc_clip" else None

    def forward(self, texts: PackedTexts) -> Tensor:
        """All that does not depend on a clip: features (R, E, D), or TC-CLIP's states (R, L, W) before the last block.

        Every text begins with the start token and the prompts, so these fill the first slots of every row.
        """
        x = F.embedding(texts.tokens, self.tokens)
        for depth, block in enumerate(self.blocks):
            if depth < len(self.prompts):
                x = overwrite(x, 1, self.prompts[depth])
            if depth == 0:
                x = x + F.embedding(texts.positions, self.positions)
            if block is not self.blocks[-1]:
                x = block(x, texts.visible)
        return x if self.prompt_adapter else self.finish(x, texts)

    def finish(self, x: Tensor, texts: PackedTexts) -> Tensor:
        return self.last_norm(self.blocks[-1](x, texts.visible, texts.ends)) @ self.projection

    def finish_for_clips(self, x: Tensor, texts: PackedTexts, context: Tensor) -> Tensor:
        """TC-CLIP's features (B, R, E, D), from the shared states and each clip's summary."""
        assert self.prompt_adapter
        prompts = self.prompt_adapter.adapt(x[:1, 1 : 1 + len(self.prompts[0])], context.detach())
        features = []
        for part in prompts.split(math.ceil(256 / len(x))):  # few launches, but no more than about 256 rows at once
            rows = torch.arange(len(part) * len(x), device=x.device) % len(x)
            states = overwrite(x.expand(len(part), -1, -1, -1), 1, part[:, None]).flatten(0, 1)
            features.append(self.finish(states, texts.take(rows)).unflatten(0, (len(part), -1)))
        return torch.cat(features)


def class_features(features: Tensor, order: Tensor) -> Tensor:
    """(..., R, E, D) -> (..., C, D), of unit length: CLIP's mean over the templates."""
    by_template = features.flatten(-3, -2)[..., order, :].float()
    return F.normalize(F.normalize(by_template, dim=-1).mean(-3), dim=-1)


# Patterns for the parameters that a method trains, unless that is all of them. None trains the token table.
TRAINED = {"clip": r"$^", "vifi_image": r"image\.", "vifi_text": r"text\.", "vifi_prompted": r"\w+\.prompts\."}
ADDED_TO_CLIP = r"\.(prompts|prompt_adapter|context_bias)\b"  # the tensors that no backbone has


class VideoClip(nn.Module):
    tokenizer: Tokenizer  # these two are for reading class names; build_model sets them
    templates: list[str]

    def __init__(self, sizes: Sizes | Library, cfg: Config) -> None:
        super().__init__()
        self.cfg = cfg
        self.sizes = sizes
        self.input_size = sizes.input_size
        self.text: Any = sizes.text if isinstance(sizes, Library) else TextTower(sizes, cfg)
        self.image = sizes.image if isinstance(sizes, Library) else ImageTower(sizes, cfg)
        self.logit_scale = nn.Parameter(torch.tensor(math.log(1 / 0.07)))
        for name, parameter in self.named_parameters():
            is_table = re.fullmatch(clip_weights.TOKEN_TABLE, name)
            parameter.requires_grad_(bool(re.match(TRAINED.get(cfg.method, ""), name)) and not is_table)

    def class_texts(self, classes: Sequence[str]) -> PackedTexts:
        length = self.sizes.text_length
        ids = class_tokens(classes, self.templates, self.cfg, self.tokenizer, length)
        padding = (length, self.tokenizer.pad) if isinstance(self.sizes, Library) else None
        return pack_texts(ids, len(classes), self.logit_scale.device, padding)

    def encode_texts(self, texts: PackedTexts, share_work: bool = False) -> Tensor:
        """The work that all clips share: class features (C, D), or TC-CLIP's states. Ranks can each do a part."""
        ranks = common.get_world_size() if share_work else 1
        rank = common.get_rank() if share_work else 0
        count = len(texts.tokens)
        each = math.ceil(count / ranks)
        # Spare ranks repeat rows, as DDP awaits gradients from all.
        rows = torch.arange(rank * each, (rank + 1) * each, device=texts.tokens.device) % count
        encoded = torch.cat([self.text(texts.take(part)) for part in rows.split(64)]).float()
        if share_work:
            encoded = common.all_gather(encoded, [each] * ranks)[:count]
        return encoded if self.text.prompt_adapter else class_features(encoded, texts.order)

    def forward(self, clips: Tensor, texts: PackedTexts | None, encoded: Tensor) -> tuple[Tensor, Tensor]:
        """Normalised clips (B, T, 3, S, S) -> logits (B, C), and the clips' features (B, D), of unit length."""
        frames, context = self.image(clips)
        features = F.normalize(frames.float().mean(1), dim=1)
        if texts is None:
            return features[:, :0], features
        if context is not None:
            encoded = class_features(self.text.finish_for_clips(encoded, texts, context), texts.order)
        return self.logit_scale.exp() * (features[:, None] * encoded).sum(2), features  # no matmul: it stays fp32


def initial_additions(model: VideoClip, state: Mapping[str, Tensor], prompt: Sequence[int]) -> dict[str, Tensor]:
    """What the method adds to CLIP, as it starts training. TC-CLIP's adapter is a copy of the last text block."""
    added = {name: tensor for name, tensor in model.state_dict().items() if re.search(ADDED_TO_CLIP, name)}
    last_block = f"blocks.{len(model.text.blocks) - 1}"
    for name in added:
        if "prompt_adapter" in name:
            added[name] = state[name.replace("prompt_adapter", last_block).replace("context_norm", "norm1")]
    if len(prompt) <= 4:
        added["text.prompts.0"] = state["text.tokens"][list(prompt)]
    return added


def load_model(
    cfg: Config, weights: Weights, source: object, fresh: Sequence[str] = (), prompt: Sequence[int] = ()
) -> VideoClip:
    """A model of the kind and size of these weights. To add new prompts for training, give their `prompt_ids`."""
    state, architecture = weights
    if architecture.library:
        others = "use clip, vifi, vifi_image or vifi_text"
        require(not cfg.has_prompts, f"method: {cfg.method} reaches into CLIP's blocks, which {source} lacks; {others}")
        model = VideoClip(library_clips.build(architecture, source, initialise=bool(fresh)), cfg)
    else:
        sizes = clip_weights.read_sizes(weights, source)
        depth = min(sizes.image_depth, sizes.text_depth)
        require(
            cfg.method != "vifi_prompted" or cfg.prompt_depth <= depth, f"prompt_depth: {source} has {depth} blocks"
        )
        require(
            cfg.method != "tc_clip" or sizes.feature == sizes.text_width, "tc_clip needs features as wide as the text"
        )
        model = VideoClip(sizes, cfg)
    held = clip_weights.method_of(state)
    needed = clip_weights.method_of(model.state_dict())
    require(fresh or held in ("", needed), f"{source} is not for this config: it needs --opts {held}")
    if needed and not held:
        require(prompt, f"method: {cfg.method} needs its own trained --weights, but {source} has no prompts")
        with as_user_error(f"{source}: a tensor of CLIP is missing", KeyError):
            state = state | initial_additions(model, state, prompt)
    common.load_weights(model, state, source, fresh)
    return model


# ---------------------------------------------------------------------------------------------------------------------
# Class texts


def read_templates(cfg: Config) -> list[str]:
    if cfg.template != "auto":
        return text.read_templates("template", cfg.template)
    if cfg.has_prompts:
        return ["{}."]
    return ["{}" if cfg.method == "clip" else "a photo of a {}."]


def prompt_ids(cfg: Config, tokenizer: Tokenizer) -> list[int]:
    """Placeholders for the learned prompts, which start as these tokens if there are at most four."""
    count = cfg.prompt_tokens if cfg.has_prompts else 0
    return tokenizer.encode("a photo of a" if count <= 4 else "X " * count)[:count]


def class_tokens(
    classes: Sequence[str], templates: Sequence[str], cfg: Config, tokenizer: Tokenizer, limit: int
) -> list[tuple[int, ...]]:
    """The ids of K x C texts, template by template."""
    is_split = cfg.method == "tc_clip" if cfg.split_capitals == "auto" else cfg.split_capitals
    names = [action_names.split_capitals(name) if is_split else name for name in classes]
    names = [name.replace("_", " ") if cfg.has_prompts else name for name in names]
    return action_names.tokenize(classes, names, templates, prompt_ids(cfg, tokenizer), tokenizer, limit)


def pack_texts(
    texts: Sequence[tuple[int, ...]], classes: int, device: torch.device, padding: tuple[int, int] | None = None
) -> PackedTexts:
    """Their `order` is (K, C). A library's tower takes them one by one, with `padding`: a length and a token."""
    packed = packing.pad_texts(texts, *padding) if padding else packing.pack_texts(texts, row_length=128)
    return common.to_device(packed._replace(order=packed.order.view(-1, classes)), device)


# ---------------------------------------------------------------------------------------------------------------------
# Augmentation, in batches on the device

LUMA = (0.299, 0.587, 0.114)


def turn_hue(frames: Tensor, turns: Tensor) -> Tensor:
    """(F, 3, pixels), each by its fraction of HSV's circle."""
    red, green, blue = frames.unbind(1)
    low = frames.amin(1)
    high = frames.amax(1)
    circle = (high - low).mul_(6).clamp_(min=1e-6)
    # HSV's six cases in one: the way round from red is the sum of three ramps, and green against blue gives its sign.
    hue = (high - red).add_(green).add_(blue).sub_(low, alpha=2).div_(circle).copysign_(green - blue)
    offsets = turns[:, None] + 2 - torch.arange(3, device=frames.device) / 3  # 2 keeps frac's argument positive
    ramps = (hue[:, None] + offsets[..., None]).frac_().sub_(0.5).abs_().sub_(1 / 6).clamp_(0, 1 / 6)
    return ramps.mul_(circle[:, None]).add_(low[:, None])


@common.compiled
def change_colours(frames: Tensor, blends: Tensor, hues: Tensor) -> Tensor:
    """Apply `draw_colours` to (F, 3, pixels); the result is float, 0 to 255."""
    frames = frames.float()
    luma = common.constant(LUMA, frames.device)
    pixel, grey, mean = blends.permute(2, 1, 0)[..., None, None]  # their weights, each (7, F, 1, 1)
    matrices = pixel * torch.eye(3, device=frames.device) + grey * luma
    for step in range(6):
        if step == 3:
            frames = turn_hue(frames, hues)
        offset = mean[step] * (frames.mean(2) @ luma)[:, None, None]
        frames = (matrices[step] @ frames).add_(offset).clamp_(0, 255)
    return matrices[6] @ frames


def mix(clips: Tensor, targets: Tensor, draws: Tensor, group: int) -> tuple[Tensor, Tensor]:
    """Mixup or CutMix of each `group` of neighbouring clips with a shuffle of itself, as its first clip drew it."""
    leaders = torch.arange(len(clips), device=clips.device) // group * group
    partners = (leaders + draws[:, 0] / 2).argsort(stable=True)
    kept_share, top, left, bottom, right = draws[leaders, 1:].T[..., None, None]  # each (B, 1, 1)
    x = torch.arange(clips.shape[-1], device=clips.device)
    pasted = (top <= x[:, None]) & (x[:, None] < bottom) & (left <= x) & (x < right)
    kept = torch.where(pasted, 0, kept_share)  # (B, S, S)
    mixed = clips[partners].lerp_(clips, kept[:, None, None])
    return mixed, targets[partners].lerp(targets, kept.mean((1, 2))[:, None])


def normalise(clips: Tensor, architecture: Architecture = Architecture()) -> Tensor:  # noqa: B008
    """By default with ImageNet's statistics, not CLIP's: the authors trained with those."""
    statistics = ([255 * value for value in values] for values in (architecture.mean, architecture.std))
    mean, std = (common.constant(values, clips.device)[:, None, None] for values in statistics)
    return (clips - mean).div_(std)


def augment(batch: Batch, classes: int, cfg: Config) -> tuple[Tensor, Tensor]:
    """The clips, from 0 to 255, and the mixed targets (B, C) before smoothing."""
    frames = change_colours(batch.clips.flatten(3).flatten(0, 1), batch.blends.flatten(0, 1), batch.hues.flatten())
    one_hot = F.one_hot(batch.labels, classes).float()
    clips, targets = mix(frames.view(batch.clips.shape), one_hot, batch.mixes, cfg.mix_group)
    return clips, targets


# ---------------------------------------------------------------------------------------------------------------------
# Loss


def compute_losses(
    outputs: tuple[Tensor, Tensor], batch: Batch, model: VideoClip, cfg: Config, targets: Tensor
) -> dict[str, Tensor]:
    """`loss`, and any parts to log: means over the clips. `batch` is as it was loaded, and `targets` are mixed."""
    logits, _features = outputs
    return {"loss": F.cross_entropy(logits, targets, label_smoothing=cfg.label_smoothing)}


# ---------------------------------------------------------------------------------------------------------------------
# Metric

HEADLINES = [["top1", "top5", "novel_top1", "hm"]]  # the scores that are shown; the first of a group earns a best_*.pt


def classify(model: VideoClip, texts: PackedTexts | None, encoded: Any, views: Tensor) -> tuple[Tensor, Tensor]:
    """(B, V, T, 3, S, S) uint8 -> probabilities (B, C) and features (B, D) of unit length, averaged over the views."""
    batches = views.flatten(0, 1).split(model.cfg.micro_batch_size)
    outputs = [model(normalise(clips, model.sizes.architecture), texts, encoded) for clips in batches]
    logits, features = (torch.cat(parts).unflatten(0, views.shape[:2]) for parts in zip(*outputs, strict=True))
    return logits.softmax(2).mean(1), F.normalize(features.mean(1), dim=1)


def classifier(model: VideoClip, classes: Sequence[str]) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
    """`classify` among these classes, or none. Their texts are encoded only once, so in fp32."""
    texts = model.class_texts(classes) if classes else None
    with common.scoring(model.logit_scale.device, torch.float32):
        return functools.partial(classify, model.eval(), texts, texts and model.encode_texts(texts))


def scoring(run: common.Run[Config]) -> AbstractContextManager[None]:
    half = torch.float16 if run.device.type == "cuda" else run.dtype  # the papers' type, 8 times finer than bf16
    return run.scoring(auto=torch.float32 if run.cfg.method == "tc_clip" else half)  # rounding changes its merges


def accuracies(probabilities: np.ndarray, labels: np.ndarray) -> tuple[dict[str, float], dict[int, float]]:
    """The scores, and top-1 of each class that has videos. A tie counts against the label."""
    ahead = (probabilities >= np.take_along_axis(probabilities, labels[:, None], 1)).sum(1) - 1
    per_class = {int(label): 100 * float((ahead[labels == label] < 1).mean()) for label in np.unique(labels)}
    scores = {f"top{k}": 100 * float((ahead < k).mean()) for k in (1, 5)}
    return scores | {"class_mean": float(np.mean(list(per_class.values())))}, per_class


def combined_scores(scores: Mapping[str, float], prefixes: Sequence[str]) -> dict[str, float]:
    """The mean and deviation over several splits, and the harmonic mean of base and novel classes."""
    scores = dict(scores)
    if splits := [prefix for prefix in prefixes if prefix.startswith("split")]:
        for name in ("top1", "top5", "class_mean"):
            values = [scores[prefix + name] for prefix in splits]
            scores |= {name: float(np.mean(values)), f"{name}_std": float(np.std(values))}
        scores |= {name: sum(scores[prefix + name] for prefix in splits) for name in ("videos", "listed")}
        print0(f"top1: {scores['top1']:.2f} +- {scores['top1_std']:.2f} over {len(splits)} splits")
    if "novel_" in prefixes:
        base, novel = scores["top1"], scores["novel_top1"]
        scores["hm"] = 2 * base * novel / (base + novel) if base + novel else 0.0
        print0(f"hm: {scores['hm']:.2f}, the harmonic mean of base and novel")
    return scores


def evaluate(run: common.Run[Config], model: VideoClip, tests: Mapping[str, VideoSet]) -> dict[str, float]:
    """Score each set under the prefix that is its key, and write down its mistakes."""
    scores: dict[str, float] = {}
    report = video_results.Report(run.folder.path)
    for prefix, videos in tests.items():
        broken: dict[int, str] = {}
        classify_views = classifier(model, videos.classes)
        with scoring(run):
            batches = run.test_batches(
                TestViews(videos.paths, run.cfg, model.input_size), broken, run.cfg.videos_at_once
            )
            outputs = [classify_views(views)[0] for views in batches]
        require(len(broken) < len(videos.paths), f"none of the {len(broken)} videos can be read: {broken.get(0)}")
        probabilities = common.gather_rows(outputs).numpy()
        read = videos.without(broken)
        summary, per_class = accuracies(probabilities, np.array(read.labels))
        counts = {"videos": len(read.paths), "listed": videos.listed}
        scores |= {prefix + name: value for name, value in (summary | counts).items()}
        shown = "  ".join(f"{prefix}{name}: {value:.2f}" for name, value in summary.items())
        views = f"{run.cfg.test_clips} x {run.cfg.test_crops} views"
        print0(f"{shown}  on {len(read.paths)} of {videos.listed} videos, in {views}")
        if common.is_main_process():
            print0(report.add(prefix, read, probabilities, per_class))
    return combined_scores(scores, list(tests))


# ---------------------------------------------------------------------------------------------------------------------
# Prediction


def classify_parts(model: VideoClip, parts: Iterable[Part], classes: Sequence[str]) -> Iterator[list[Part]]:
    """Each video's parts, with their probabilities and features. Batches run across the videos."""
    classify_views = classifier(model, classes)

    def score_views(views: Tensor) -> Iterator[Tensor]:
        return map(common.require_finite, classify_views(views.to(model.logit_scale.device)))

    return score_videos(parts, score_views, model.cfg.videos_at_once)


@torch.no_grad()
def recognise(model: VideoClip, path: str | Path, classes: Sequence[str]) -> dict[str, float]:
    """For a notebook: each class's probability in a video, as --predict gives it."""
    require(classes and not isinstance(classes, str), "classes: expected a list of names")
    views = TestViews([Path(path).expanduser()], model.cfg, model.input_size)
    (parts,) = classify_parts(model, views.parts(0), classes)
    require(not parts[0].error, parts[0].error)
    return dict(zip(classes, video_results.mean_probabilities(parts).tolist(), strict=True))


def predict(run: common.Run[Config], args: argparse.Namespace) -> None:
    """Write predictions.json, pictures of each video, and on request the features."""
    checkpoint = run.spec.checkpoint
    labels = as_list(run.cfg.labels)[0]
    classes = read_class_arguments(args.classes) if args.classes else checkpoint.get("classes", [])
    if not args.classes and labels and (not classes or run.cfg.labels != checkpoint["config"]["labels"]):
        classes = list(read_labels(Path(labels).expanduser()).values())
    require(classes or args.features, "--predict needs --classes NAME ..., --opts labels=FILE, or --features")
    paths = run.folder.inputs(args.predict, videos_in)
    model = build_model(run.spec).to(run.device)
    views = TestViews(paths, run.cfg, model.input_size)
    results = []
    with scoring(run):
        videos = classify_parts(model, common.load_stream(views.parts, range(len(paths)), run.workers), classes)
        for parts in common.progress_bar(videos, total=math.ceil(len(paths) / common.get_world_size())):
            path = paths[parts[0].video]
            pictures = (run.folder.picture_path(kind, parts[0].video, path) for kind in ("frames", "timeline"))
            results.append(video_results.describe(parts, path, classes, *pictures))
    results = sorted(common.gather_lists(results), key=lambda result: result.video)
    if common.is_main_process():
        print0("\n".join(video_results.summary(result.row) for result in results[:20]))
        beside = video_results.write_features(run.folder.path, results, model.sizes.feature) if args.features else []
        run.folder.write_predictions([result.row for result in results], beside)


# ---------------------------------------------------------------------------------------------------------------------
# Training


def whole_groups(part: slice, group: int) -> tuple[slice, slice]:
    """What a micro-batch must load for its `part` of a batch to be mixed, and where that part lies in it."""
    if part.start == part.stop:  # the loader gives a filler
        return part, slice(None)
    start = part.start // group * group
    return slice(start, math.ceil(part.stop / group) * group), slice(part.start - start, part.stop - start)


def mixing_batches(
    run: common.Run[Config], dataset: TrainingClips, order: common.Order, progress: common.Progress
) -> Iterator[list[common.MicroBatch]]:
    """Each micro-batch holds a Batch of whole mixing groups, and the rows of it that it trains on."""
    parts, rows = zip(*(whole_groups(part, run.cfg.mix_group) for part in order.parts), strict=True)
    sizes = [part.stop - part.start for part in order.parts]
    for loaded in run.training_batches(dataset, order.batches(progress.steps_left), parts, progress.unreadable):
        yield [
            common.MicroBatch((micro.tensors, kept), size, size / order.batch_size)
            for micro, kept, size in zip(loaded, rows, sizes, strict=True)
        ]


def build_optimizer(model: VideoClip, cfg: Config) -> torch.optim.Optimizer:
    """AdamW, in which each group starts with its peak rate. TC-CLIP's prompts learn faster."""
    by_factor = defaultdict(list)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            factor = cfg.prompt_lr_factor if cfg.method == "tc_clip" and "prompt" in name else 1
            by_factor[factor].append(parameter)
    groups = [{"params": parameters, "lr": factor * cfg.lr} for factor, parameters in by_factor.items()]
    return torch.optim.AdamW(groups, cfg.lr, betas=(0.9, 0.98), weight_decay=cfg.weight_decay, fused=True)


def learning_rate(step: int, order: common.Order, cfg: Config, peak: float) -> float:
    """The cosine is not shifted by the warm-up, so the rate drops where that ends. The papers trained this way."""
    epoch = max(step - cfg.lr_lag, 0) / order.steps_per_epoch
    floor = cfg.lr / 100
    if epoch < cfg.warmup_epochs:
        return peak * epoch / cfg.warmup_epochs
    return floor + (peak - floor) * (1 + math.cos(math.pi * epoch / cfg.epochs)) / 2


def build_scheduler(optimizer: torch.optim.Optimizer, order: common.Order, cfg: Config) -> LRScheduler:
    """It scales the rate that each parameter group starts with, and is stepped after every update."""

    def factor(peak: float, step: int) -> float:
        return learning_rate(step, order, cfg, peak) / (peak or 1)

    return LambdaLR(optimizer, [functools.partial(factor, group["lr"]) for group in optimizer.param_groups])


def train_step(
    model: VideoClip,
    updater: common.Updater,
    micro_batches: Sequence[common.MicroBatch],
    cfg: Config,
    log: common.MetricLogger,
    texts: PackedTexts,
    encoded: Tensor,
) -> None:
    """One optimizer step. Read no tensor's value in here: that would make the host wait for the GPU.

    The micro-batches add up their gradients on the `encoded` texts, and the text tower runs backward once for all.
    """
    shared = encoded.detach().requires_grad_(encoded.requires_grad)
    for micro in updater.accumulate(micro_batches):
        groups, rows = micro.tensors
        clips, targets = augment(groups, texts.order.shape[1], cfg)
        batch = Batch(*(tensor[rows] for tensor in groups))
        with common.autocast(updater.device, updater.dtype):
            outputs = updater.forward(normalise(clips[rows], model.sizes.architecture), texts, shared)
        losses = compute_losses(outputs, batch, model, cfg, targets[rows])
        updater.backward(losses["loss"], micro.share)
        log.update(n=micro.size, **losses)
    if encoded.requires_grad:
        encoded.backward(shared.grad)
    log.update(**updater.rates(), grad_norm=updater.step())


def train(run: common.Run[Config]) -> None:
    cfg = run.cfg
    model = build_model(run.spec).to(run.device)

    folder = DataFolder(cfg.require_data())
    listed = action_lists.read_training_set(folder, cfg.lists, run.census)
    if common.is_main_process():
        write_unread(run.folder.path / "unread_train.txt", listed.missing)
    videos = action_lists.pick_shots(listed, cfg.shots, cfg.seed) if cfg.shots else listed
    run.census.add_training(videos.items(folder.root))
    tests = action_lists.read_test_sets(folder, cfg.lists, run.census, videos.classes)
    action_lists.note_unused(folder, [listed, *tests.values()])
    texts = model.class_texts(videos.classes)
    for test in tests.values():
        model.class_texts(test.classes)  # refuses now what would fail after the first epoch
    dataset = TrainingClips(videos, cfg, model.input_size, may_mirror(videos.classes, cfg))
    order = common.Order(len(dataset), cfg)
    extra: dict[str, Any] = {
        "classes": videos.classes,
        "templates": model.templates,
        "tokenizer": model.tokenizer.definition,
    }
    extra["architecture"] = model.sizes.architecture._asdict()
    if run.spec.resuming:
        for key in ("classes", "templates"):
            is_same = run.spec.checkpoint[key] == extra[key]
            require(is_same, f"the {key} differ from those that {run.spec.weights} was trained with")

    optimizer = build_optimizer(model, cfg)
    scheduler = build_scheduler(optimizer, order, cfg)
    updater = common.Updater(model, optimizer, run.dtype, compile=cfg.compile)
    ema = common.EMA(model, cfg.ema_decay) if cfg.ema else None
    progress = common.Progress(run, order, dataset, len(videos.missing))
    checkpoints = common.Checkpoints(run, progress, model, ema, updater, scheduler, extra)  # restores, if resuming
    log = common.Log(run, progress, model)
    batches = mixing_batches(run, dataset, order, progress)
    encoded = None

    model.train()
    while True:
        if progress.evaluation_due():  # first, so that a run that was stopped in an evaluation repeats it
            models = common.models_to_score(model, ema)
            scores = {prefix: evaluate(run, scored, tests) for prefix, scored in models.items()}
            log.write_scores(scores, HEADLINES)
            checkpoints.keep_best(scores, highest=HEADLINES)
            model.train()
        if progress.step >= progress.last_step:
            break

        micro_batches = log.next_batch(batches)
        run.signals.defer()  # until this step is saved
        run.seed_step(progress.step)
        progress.step += 1
        if encoded is None or encoded.requires_grad:  # a frozen text tower runs only once
            with common.autocast(run.device, run.dtype):
                encoded = model.encode_texts(texts, share_work=True)
        train_step(model, updater, micro_batches, cfg, log, texts, encoded)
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
    model = build_model(run.spec).to(run.device)
    checkpoint = run.spec.checkpoint
    if is_ours(checkpoint) and (checkpoint["config"]["shots"] or checkpoint["config"]["labels"]):
        run.census.trained_count = None  # only a part of the videos, so their number tells no folder
    folder = DataFolder(run.cfg.require_data())
    tests = action_lists.read_test_sets(folder, run.cfg.lists, run.census, checkpoint.get("classes", ()))
    run.describe()
    run.folder.write_metrics(evaluate(run, model, tests))
    print0(f"metrics.json, samples.csv, confusion.png and the rest are in {run.folder.path}")


# ---------------------------------------------------------------------------------------------------------------------
# The start


def build_model(spec: common.Spec[Config]) -> VideoClip:
    """On the CPU, with this launch's weights or the backbone's."""
    cfg = spec.cfg
    checkpoint = spec.chosen_checkpoint()
    require(not spec.training or cfg.method != "clip", "method: clip has nothing to train; use --eval or --predict")
    require(checkpoint or not spec.weights, f"{spec.weights}: holds no weights")
    source = spec.weights or cfg.backbone
    tuned_share = 1 if spec.training else cfg.weight_ensemble
    weights = clip_weights.read_weights(checkpoint, source, cfg.backbone, tuned_share, cfg.activation)
    print0(f"weights: {source}" + ("" if spec.weights else " (the backbone, as no --weights are given)"))
    definition = read_definition(cfg.tokenizer, checkpoint, source, cfg.backbone)
    tokenizer = tokenizer_for(weights.architecture.library, *definition)
    model = load_model(cfg, weights, source, spec.fresh, prompt_ids(cfg, tokenizer) if spec.training else ())
    require(tokenizer.size == model.sizes.vocabulary, f"tokenizer: its {tokenizer.size} tokens are not the model's")
    saved = checkpoint["config"] if is_ours(checkpoint) and not spec.training else {}
    as_trained = (saved.get("method"), saved.get("template")) == (cfg.method, cfg.template)
    model.tokenizer = tokenizer
    model.templates = checkpoint["templates"] if as_trained else read_templates(cfg)
    return model


def load(weights: str | Path, config: str | Path = "", *opts: str) -> VideoClip:
    """A trained model for a notebook, on the CPU. The authors' weights need their `config`."""
    return build_model(common.read_spec(Config, weights, config, opts)).eval()


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=describe_keys(Config), formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--config", type=Path, metavar="FILE", help="a YAML file, or a shipped one's name; checkpoints have theirs")
    add("--opts", nargs="+", action="extend", default=[], metavar="KEY=VALUE", help="override config keys")
    add("--output", type=Path, metavar="DIR", help="the run's folder (default: runs/<config name>)")
    add("--weights", type=Path, metavar="FILE", help="start from, or score, ours, the authors' or any CLIP's weights")
    add("--resume", type=Path, metavar="FILE", help="continue that run (default: DIR/last.pt when it exists)")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--eval", action="store_true", help="score only; needs no training data")
    mode.add_argument("--predict", type=Path, nargs="+", metavar="VIDEO", help="classify videos, or folders of them")
    add("--classes", nargs="+", metavar="NAME", help="for --predict: names or a file (default: those trained on)")
    add("--features", action="store_true", help="for --predict: also write features.npy and segment_features.npy")
    args = parser.parse_args(argv)
    require(args.predict or not (args.classes or args.features), "--classes and --features go with --predict")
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
