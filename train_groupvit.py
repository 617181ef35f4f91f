"""GroupViT: segmentation that is learned from captions alone. Manual: docs/groupvit.md.

Xu, De Mello, Liu, Byeon, Breuel, Kautz and Wang, "GroupViT: Semantic Segmentation Emerges from Text Supervision",
CVPR 2022, with code at github.com/NVlabs/GroupViT. Person search is scored as by Jiang and Ye (IRRA, CVPR 2023).

  torchrun --nproc-per-node=8 train_groupvit.py --config groupvit_gcc_yfcc --opts data=/datasets
  python train_groupvit.py --eval --weights runs/groupvit_gcc_yfcc/last.pt --opts data=/datasets/VOCdevkit
  python train_groupvit.py --predict photo.jpg --classes background cat sofa --weights runs/groupvit_gcc_yfcc/last.pt

Shapes: B images of H x W pixels in a micro-batch, and N in the whole batch; S tokens and G groups in a stage; K texts
of an image, packed into R rows of L tokens; C classes; E is an encoder's width, and D the size of an embedding.
"""

import argparse
import fnmatch
import functools
import itertools
import math
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR, LRScheduler
from torch.utils.checkpoint import checkpoint as recompute
from torchvision.ops import stochastic_depth
from torchvision.transforms import RandomErasing, RandomResizedCrop

import common
from common import Amount, BelowOne, Count, Share, Whole, print0
from formats import captions, class_sets, dataset_paths, groupvit_weights, mask_pictures, masks, sample_tables, shards
from formats.caption_texts import load_templates, make_prompts, pack_texts, tokenize
from formats.config import describe_keys
from formats.errors import UserError, require
from formats.files import CONFIGS
from formats.images import list_images, write_image
from formats.labels import read_class_arguments
from formats.outputs import write_samples
from formats.packing import PackedTexts
from formats.rand_augment import OPERATIONS
from formats.resizing import centre_crop, enlarged_argmax, resize_like_opencv, resize_like_pillow
from formats.samples import Box, Photo
from formats.shuffles import InBlocks, by_identity
from formats.text import read_templates
from formats.tokenizer import ClipTokenizer, load_tokenizer


@dataclass
class Config(common.RunConfig):
    # The paper's recipe. RunConfig holds the keys for hardware, logging and saving.
    batch_size: Count = 4096  # pairs per optimizer step, over all processes; each is a negative for all the others
    micro_batch_size: Count = 64  # the most pairs one process holds at once; the gradient does not depend on it
    epochs: Count = 30  # passes over the training set
    warmup_epochs: Amount = 2  # of linear warm-up; the cosine starts at step 0 all the same
    lr: Amount = 1.6e-3  # peak learning rate
    warmup_lr: Amount = 4e-6  # where the warm-up starts
    min_lr: Amount = 4e-5  # where the cosine ends
    lr_batch_size: Count = 4096  # the three rates are for this batch, and scale linearly with batch_size
    weight_decay: Amount = 0.05  # AdamW's, on all but the vectors
    max_grad_norm: float = 5.0  # the gradient is clipped to this norm
    multi_label: Whole = 3  # prompts made from the words of each caption; 0 turns the multi-label loss off
    sdm_weight: Amount = 0.0  # of IRRA's similarity-distribution loss, for samples with identities
    id_weight: Amount = 0.0  # of its identity loss, whose classifier learns at five times the rate
    per_identity: Count = 1  # above 1, batches are drawn by identity, with so many pairs of each
    freeze: list[str] = field(default_factory=list)  # patterns of parameters that stay as they are, such as encoders.*
    ema_decay: Share = 0.999  # with ema=true, which no published recipe has

    # The model
    image_size: list[int] = field(default_factory=lambda: [224, 224])  # height and width, to train and to classify
    patch: Count = 16  # pixels along its side
    position_grid: Count = 14  # side of the table of positions, which is resampled to any other grid of patches
    width: Count = 384  # of the image encoder
    heads: Count = 6  # of its attention
    depths: list[Whole] = field(default_factory=lambda: [6, 3, 3])  # blocks before each grouping, and after the last
    group_tokens: list[Count] = field(default_factory=lambda: [64, 8])  # learned tokens that join each grouping stage
    groups: list[Count] = field(default_factory=lambda: [64, 8])  # tokens that leave it
    drop_path: BelowOne = 0.1  # stochastic depth in the last block; it rises linearly from 0
    gumbel: bool = True  # add noise to the assignments in training
    small_group: Amount = 0  # tokens at which a group is half replaced by the mean of the groups; not the paper's
    text_width: Count = 256  # of the text encoder
    text_heads: Count = 4  # of its attention
    text_depth: Count = 12  # its blocks
    text_length: int = 77  # tokens; longer texts are cut
    projector_width: Count = 4096  # hidden units of each projector
    embedding_size: Count = 256  # of the space that images and texts share
    tokenizer: str = ""  # a hub id, a folder or a tokenizer.json; by default that of the weights, else OpenAI's CLIP's

    # The data. Paths start at `data` or at the current folder. auto: what `data` holds under a known name; []: none.
    train_data: str | list[str] = "auto"  # tar shards such as a-{00..99}.tar, lists of captions, or folders
    classification: str | list[str] = "auto"  # test set: shards with `cls`, or a folder of class folders
    segmentation: str | list[str] = "auto"  # test set: a public dataset's folder, or one of images/ and masks/
    retrieval: str | list[str] = "auto"  # test set: a ReID dataset, or anything that train_data takes
    class_names: str = ""  # for classification: a file, or `imagenet`; by default classes.txt, or the folders' names
    mask_names: str = ""  # for segmentation: a file; by default the paper's names, or classes.txt
    ignored_value: Whole | None = None  # in the masks; by default 255, and in ADE20K 0
    reid_split: Literal["auto", "val", "test"] = "auto"  # auto: val during training, test for --eval
    stretch: Count | Literal["auto"] = "auto"  # samples in a shuffle block; auto: for shards batch_size / 8, to 64
    index_folder: str = captions.INDEX_FOLDER  # keeps the index of each shard, and the images from parquet files

    # The augmentation
    min_crop_area: Share = 0.08  # share of the image
    mirror: bool = True  # half of the images
    rand_augment: Whole = 2  # operations drawn for an image, of which each is applied half of the time
    erase: Share = 0.25  # share of the images in which noise replaces a box
    prompt_templates: str = ""  # for multi_label: a text with {} for the word, or a file of several; default: CLIP's 80

    # Zero-shot use
    class_templates: str = ""  # the same for classification; default: the paper's seven
    mask_templates: str = "a photo of a {}."  # the same for segmentation
    mask_size: int = 448  # short side to which an image is scaled for segmentation
    window: int = 448  # side of the windows, which overlap by half; 2048 takes each image whole
    background_threshold: Share | Literal["auto"] = "auto"  # groups that score less; auto: 0.95, on Context 0.35
    background_words: list[str] = field(default_factory=list)  # such as sky: groups like these are background
    person_size: list[int] = field(default_factory=lambda: [384, 128])  # to which ReID test images are squeezed

    is_pretrained = True

    def __post_init__(self) -> None:
        require(min(self.batch_size, self.text_length) >= 2, "batch_size and text_length: expected at least 2")
        require(min(self.mask_size, self.window) >= 2 * self.patch, "mask_size and window: expected at least 2 patches")
        require(self.max_grad_norm > 0, f"max_grad_norm: expected more than 0, got {self.max_grad_norm}")
        for key, size in (("image_size", self.image_size), ("person_size", self.person_size)):
            require(len(size) == 2 and min(size) >= self.patch, f"{key}: expected [height, width] of at least a patch")
        require(self.width % self.heads == self.text_width % self.text_heads == 0, "heads must divide their width")
        stages_match = len(self.depths) - 1 == len(self.group_tokens) == len(self.groups) > 0
        require(stages_match, "group_tokens and groups: expected one number for each of the depths but the last")

    @staticmethod
    def model_keys() -> set[str]:
        image = {"image_size", "patch", "position_grid", "width", "heads", "depths", "group_tokens", "groups"}
        text = {"text_width", "text_heads", "text_depth", "text_length"}
        return image | text | {"small_group", "projector_width", "embedding_size"}

    @staticmethod
    def data_keys() -> set[str]:
        return {"train_data", "classification", "segmentation", "retrieval", "class_names", "mask_names"}

    def free_keys(self) -> set[str]:
        return super().free_keys() | {"tokenizer", "index_folder"}


# ---------------------------------------------------------------------------------------------------------------------
# Data: texts and augmentation, in the workers


def random_crop(photo: Photo, cfg: Config) -> Image.Image:
    aspects = [factor * cfg.image_size[1] / cfg.image_size[0] for factor in (3 / 4, 4 / 3)]

    def draw_box(*size: int) -> Box:
        shape = torch.empty(0, *size[::-1])
        top, left, height, width = RandomResizedCrop.get_params(shape, [cfg.min_crop_area, 1], aspects)
        return left, top, left + max(width, 1), top + max(height, 1)

    return photo.read_crop(draw_box, cfg.image_size)


def augment(crop: Image.Image, cfg: Config) -> tuple[np.ndarray, np.ndarray]:
    """Pixels (H, W, 3), and the box (top, left, height, width) that is to be erased once they are normalised."""
    image = resize_like_pillow(crop, *cfg.image_size)
    if cfg.mirror and random.random() < 0.5:
        image = ImageOps.mirror(image)
    for operation in random.choices(list(OPERATIONS.values()), k=cfg.rand_augment):
        if random.random() < 0.5:
            image = operation(image, random.choice((-1, 1)) * min(random.gauss(0.9, 0.05), 1))
    if random.random() < cfg.erase:
        *box, _ = RandomErasing.get_params(torch.empty(0, *cfg.image_size), (0.02, 1 / 3), (0.3, 1 / 0.3), [0])
        if box[2:] != cfg.image_size:  # which it gives if no box fits
            return np.asarray(image), np.array(box)
    return np.asarray(image), np.zeros(4, int)


@common.compiled
def normalise(pixels: Tensor, erased: Tensor | None = None) -> Tensor:
    """(B, H, W, 3) from 0 to 255 -> (B, 3, H, W), with noise in the `erased` boxes (B, 4)."""
    mean = 255 * common.constant((0.485, 0.456, 0.406), pixels.device)[:, None, None]  # ImageNet's
    std = 255 * common.constant((0.229, 0.224, 0.225), pixels.device)[:, None, None]
    images = (pixels.permute(0, 3, 1, 2).contiguous().float() - mean).div_(std)
    if erased is None:
        return images
    top, left, height, width = erased.T[:, :, None, None, None]
    y, x = (torch.arange(side, device=images.device) for side in images.shape[2:])
    inside = ((left <= x) & (x < left + width)) & ((top <= y[:, None]) & (y[:, None] < top + height))
    return torch.where(inside, torch.randn_like(images), images)


class Batch(NamedTuple):
    pixels: Tensor  # (B, H, W, 3) uint8 RGB
    erased: Tensor  # (B, 4) the boxes that noise replaces
    texts: PackedTexts  # B x K: each image's caption, then its prompts
    identities: Tensor | None = None  # (B,) the person, or else the image; shards have none


@dataclass
class TrainingPairs:
    """The loader seeds `random` and torch for each pair."""

    samples: Any
    tokenizer: ClipTokenizer
    templates: list[str]
    cfg: Config
    identities: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray, list[list[int]], int | None]:
        photo, (caption,), _ = self.samples[index]
        texts = [caption, *make_prompts(caption, self.templates, self.cfg.multi_label)]
        pixels, erased = augment(random_crop(photo, self.cfg), self.cfg)
        ids = [tokenize(text, self.tokenizer, self.cfg.text_length) for text in texts]
        return pixels, erased, ids, None if self.identities is None else self.identities[index]

    @staticmethod
    def collate(samples: Sequence[Any]) -> Batch:
        pixels, erased, texts, identities = zip(*samples, strict=True)
        arrays = torch.from_numpy(np.stack(pixels)), torch.from_numpy(np.stack(erased))
        packed = pack_texts(itertools.chain(*texts))
        return Batch(*arrays, packed, None if None in identities else torch.tensor(identities))


def locate(cfg: Config, key: str) -> list[Path]:
    return dataset_paths.find_dataset(key, getattr(cfg, key), cfg.data)


def open_shards(run: common.Run[Config], paths: Sequence[Path], suffixes: tuple[str, ...]) -> list[shards.Shard]:
    """Ranks divide the indexing. In a second round each does what it cannot see, if the folder is not shared."""
    found = shards.find_shards(paths, suffixes, run.cfg.index_folder)
    for part in (found[common.get_rank() :: common.get_world_size()], found):
        jobs = [shard for shard in part if not shard.index.exists()]
        if jobs:
            print0(f"indexing {dataset_paths.describe([shard.path for shard in jobs])}, once")
        keys = [(0, [number]) for number in range(len(jobs))]
        done = common.load_batches(shards.Indexing(jobs), keys, 0, min(run.workers, len(jobs)), torch.device("cpu"))
        for _ in common.progress_bar(range(max(common.gather_objects(len(jobs)))), desc="indexing"):
            next(done, None)
            common.gather_objects(None)  # one long wait at the end would time out
    return found


def read_training_set(run: common.Run[Config], tokenizer: ClipTokenizer) -> TrainingPairs:
    cfg = run.cfg
    paths = locate(cfg, "train_data")
    require(paths, "data: not set; give --opts data=FOLDER")
    if cfg.train_data == "auto":
        tested = locate(cfg, "classification") + locate(cfg, "retrieval")
        paths = dataset_paths.without_test_files(paths, tested, cfg.data)
    run.census.places |= set(map(str, paths))
    indexed = open_shards(run, paths, shards.CAPTION_SUFFIXES)
    samples, identities = captions.read_training_pairs(paths, indexed, cfg.reid_split, run.census, cfg.index_folder)
    if identities is None and (cfg.sdm_weight or cfg.id_weight or cfg.per_identity > 1):
        print0("sdm_weight, id_weight and per_identity do nothing, as shards have no identities")
    print0(f"train_data: {len(samples)} pairs in {dataset_paths.describe(paths)}")
    source = cfg.prompt_templates or str(CONFIGS / "clip_templates.txt")
    templates = read_templates("prompt_templates", source) if cfg.multi_label else []
    return TrainingPairs(samples, tokenizer, templates, cfg, identities)


# ---------------------------------------------------------------------------------------------------------------------
# Model


def quick_gelu(x: Tensor) -> Tensor:
    """CLIP's x sigmoid(1.702 x), in the form that keeps one tensor for the backward pass."""
    return F.silu(1.702 * x, inplace=not torch.is_grad_enabled()).div_(1.702)


class Mlp(nn.Module):
    def __init__(self, inputs: int, hidden: int, outputs: int, activation: Callable[[Tensor], Tensor] = F.gelu) -> None:
        super().__init__()
        self.up = nn.Linear(inputs, hidden)
        self.down = nn.Linear(hidden, outputs)
        self.activation = activation

    def forward(self, x: Tensor) -> Tensor:
        return self.down(self.activation(self.up(x)))


class TokenMixer(nn.Module):
    """Makes another number of tokens, by an MLP along the token axis."""

    def __init__(self, width: int, inputs: int, outputs: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.mlp = Mlp(inputs, width // 2, outputs)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.mlp(self.norm(tokens).mT.contiguous()).mT.float()


def attend(q: Tensor, k: Tensor, v: Tensor, heads: int, visible: Tensor | None = None) -> Tensor:
    q, k, v = (part.unflatten(2, (heads, -1)).transpose(1, 2) for part in (q, k, v))
    return common.attention(q, k, v, visible, scale=q.shape[3] ** -0.5).transpose(1, 2).flatten(2)


class Block(nn.Module):
    def __init__(self, width: int, heads: int, activation: Callable[[Tensor], Tensor], drop_path: float = 0) -> None:
        super().__init__()
        self.heads = heads
        self.drop_path = drop_path
        self.norm1 = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.norm2 = nn.LayerNorm(width)
        self.mlp = Mlp(width, 4 * width, width, activation)

    def forward(self, x: Tensor, visible: Tensor | None = None) -> Tensor:
        # Stochastic depth is drawn out here, so that blocks of any rate share their compiled code.
        kept = stochastic_depth(x.new_ones(2 * len(x), 1, 1), self.drop_path, "row") if self.drops else None
        return self.add_branches(x, visible, kept)

    @property
    def drops(self) -> bool:
        return self.training and self.drop_path > 0

    @common.compiled
    def add_branches(self, x: Tensor, visible: Tensor | None, kept: Tensor | None) -> Tensor:
        q, k, v = self.qkv(self.norm1(x)).chunk(3, dim=2)
        attended = self.out(attend(q, k, v, self.heads, visible))
        x = x + attended if kept is None else x.addcmul(attended, kept[: len(x)])
        transformed = self.mlp(self.norm2(x))
        return x + transformed if kept is None else x.addcmul(transformed, kept[len(x) :])


class Grouping(nn.Module):
    """Assigns each token to one group, and makes a token of each group (Eq. 3 to 5)."""

    def __init__(self, cfg: Config, stage: int) -> None:
        super().__init__()
        width = cfg.width
        self.heads = cfg.heads
        self.gumbel = cfg.gumbel
        self.small_group = cfg.small_group
        self.mixer = TokenMixer(width, cfg.group_tokens[stage], cfg.groups[stage])
        self.token_norm = nn.LayerNorm(width)
        self.group_norm = nn.LayerNorm(width)
        self.mlp_norm = nn.LayerNorm(width)
        self.look_mlp_norm = nn.LayerNorm(width)
        self.look_norm = nn.LayerNorm(width)
        self.look_q, self.look_k, self.look_v, self.look_out = (nn.Linear(width, width) for _ in range(4))
        self.assign_q, self.assign_k, self.assign_v, self.assign_out = (nn.Linear(width, width) for _ in range(4))
        self.look_mlp = Mlp(width, 4 * width, width)
        self.mlp = Mlp(width, 4 * width, width)

    @common.compiled
    def forward(self, x: Tensor, group_tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Tokens (B, S, E) -> groups (B, G, E), and the logits (B, G, S) of the assignment, without noise."""
        x = self.token_norm(x)
        groups = self.group_norm(self.mixer(group_tokens))
        # The groups first look at the tokens. The authors' code has this step, and their paper does not.
        groups = groups + self.look_out(attend(self.look_q(groups), self.look_k(x), self.look_v(x), self.heads))
        groups = self.look_norm(groups + self.look_mlp(self.look_mlp_norm(groups)))
        q = self.assign_q(groups).float()
        k = self.assign_k(x).float()
        with common.full_precision(x.device):  # half precision would make ties
            logits = q @ k.mT / math.sqrt(x.shape[2])
            soft = F.gumbel_softmax(logits, dim=1) if self.training and self.gumbel else logits.softmax(1)
            one_hot = torch.zeros_like(soft).scatter_(1, soft.max(1, keepdim=True).indices, 1)
            hard = one_hot + (soft - soft.detach())  # the straight-through estimator
            weights = hard / (hard.sum(2, keepdim=True) + 1)
        groups = groups + self.assign_out(weights @ self.assign_v(x))
        groups = groups + self.mlp(self.mlp_norm(groups))
        if self.small_group:  # a simple scene leaves most groups empty, and their mean is like no single group
            kept = 1 - self.small_group / (hard.sum(2, keepdim=True) + self.small_group)
            groups = kept * groups + (1 - kept) * (kept * groups).sum(1, keepdim=True) / kept.sum(1, keepdim=True)
        return groups, logits


class Stage(nn.Module):
    """Blocks on the tokens and the group tokens, then a grouping. The last stage has only the blocks."""

    def __init__(self, cfg: Config, number: int) -> None:
        super().__init__()
        first = sum(cfg.depths[:number])
        rates = np.linspace(0, cfg.drop_path, sum(cfg.depths))[first : first + cfg.depths[number]]
        self.blocks = nn.ModuleList(Block(cfg.width, cfg.heads, F.gelu, rate) for rate in rates.tolist())
        if number < len(cfg.groups):
            count = cfg.group_tokens[number]
            std = 0.02 if number == 0 else 0  # later stages add theirs to what they inherit
            self.group_tokens = nn.Parameter(std * torch.randn(1, count, cfg.width))
            self.inherit = TokenMixer(cfg.width, cfg.group_tokens[number - 1], count) if number > 0 else None
            self.grouping = Grouping(cfg, number)

    def forward(self, x: Tensor) -> Tensor:
        for block in self.blocks:
            x = block(x)
        return x


class ImageEncoder(nn.Module):
    def __init__(self, cfg: Config) -> None:
        super().__init__()
        self.patch = cfg.patch
        self.grid = cfg.position_grid
        self.patches = nn.Conv2d(3, cfg.width, cfg.patch, cfg.patch)
        self.first_norm = nn.LayerNorm(cfg.width)
        self.positions = nn.Parameter(0.02 * torch.randn(1, self.grid**2, cfg.width))
        self.stages: Any = nn.ModuleList(Stage(cfg, number) for number in range(len(cfg.depths)))
        self.last_norm = nn.LayerNorm(cfg.width)
        for module in self.modules():
            if isinstance(module, nn.Linear):
                nn.init.normal_(module.weight, std=0.02)
                nn.init.zeros_(module.bias)

    def forward(self, images: Tensor) -> tuple[Tensor, list[Tensor]]:
        """(B, 3, H, W) -> the last groups' features (B, G, E), and each grouping's logits (B, G, S)."""
        patches = images.unfold(2, self.patch, self.patch).unfold(3, self.patch, self.patch)
        x = patches.permute(0, 2, 3, 1, 4, 5).flatten(3).flatten(1, 2)  # (B, S, pixels)
        x = F.linear(x, self.patches.weight.flatten(1), self.patches.bias)  # the convolution, as a product
        x = self.first_norm(x.float()) + self.positions_for(patches.shape[2:4])
        inherited = None
        assignments = []
        for stage in self.stages[:-1]:
            group_tokens = stage.group_tokens.expand(x.shape[0], -1, -1)
            if stage.inherit:
                group_tokens = group_tokens + stage.inherit(inherited)
            joined = stage(torch.cat([x, group_tokens], dim=1))
            x, inherited = joined.split([x.shape[1], group_tokens.shape[1]], dim=1)
            x, logits = stage.grouping(x, inherited)
            assignments.append(logits)
        return self.last_norm(self.stages[-1](x)), assignments

    def positions_for(self, grid: Sequence[int]) -> Tensor:
        if tuple(grid) == (self.grid, self.grid):
            return self.positions
        table = self.positions.unflatten(1, (self.grid, self.grid)).permute(0, 3, 1, 2)
        return F.interpolate(table, tuple(grid), mode="bicubic").flatten(2).mT


class TextEncoder(nn.Module):
    """CLIP's."""

    def __init__(self, cfg: Config, vocabulary: int) -> None:
        super().__init__()
        width = cfg.text_width
        self.tokens = nn.Parameter(0.02 * torch.randn(vocabulary, width))
        self.positions = nn.Parameter(0.01 * torch.randn(cfg.text_length, width))
        blocks = [Block(width, cfg.text_heads, quick_gelu) for _ in range(cfg.text_depth)]
        self.blocks = nn.ModuleList(blocks)
        self.last_norm = nn.LayerNorm(width)
        for block in blocks:
            nn.init.normal_(block.qkv.weight, std=width**-0.5)
            nn.init.normal_(block.mlp.up.weight, std=(2 * width) ** -0.5)
            for layer in (block.out, block.mlp.down):
                nn.init.normal_(layer.weight, std=(2 * cfg.text_depth * width) ** -0.5)
            nn.init.zeros_(block.qkv.bias)
            nn.init.zeros_(block.out.bias)

    def forward(self, texts: PackedTexts) -> Tensor:
        """A feature (E) for each text."""
        x = F.embedding(texts.tokens, self.tokens) + F.embedding(texts.positions, self.positions)
        visible = common.compiled.varying(texts.visible[:, None])
        for block in self.blocks:
            x = block(common.compiled.varying(x), visible)
        at_ends = x.take_along_dim(texts.ends[..., None], 1).flatten(0, 1)
        return self.last_norm(at_ends.index_select(0, texts.order))


class Encoders(nn.Module):
    """The part of the model that sees each pair by itself, and so can take a batch in pieces."""

    def __init__(self, cfg: Config, vocabulary: int) -> None:
        super().__init__()
        self.image = ImageEncoder(cfg)
        self.text = TextEncoder(cfg, vocabulary)

    def forward(self, images: Tensor, texts: PackedTexts) -> Tensor:
        """A row for each pair: the feature of its image, then those of its caption and prompts."""
        return torch.cat([self.image(images)[0].mean(1), self.text(texts).view(len(images), -1)], dim=1)


class Projector(nn.Module):
    def __init__(self, width: int, cfg: Config) -> None:
        super().__init__()
        self.up = nn.Linear(width, cfg.projector_width)
        self.norm = nn.BatchNorm1d(cfg.projector_width)
        self.down = nn.Linear(cfg.projector_width, cfg.embedding_size)

    def forward(self, features: Tensor) -> Tensor:
        """(..., E) -> (..., D), in fp32: BatchNorm magnifies the small differences between features."""
        with common.full_precision(features.device):
            return self.down(self.norm(self.up(features.flatten(0, -2))).relu_()).unflatten(0, features.shape[:-1])


class Head(nn.Module):
    """The part that needs the whole batch: the projectors, for their BatchNorm."""

    def __init__(self, cfg: Config) -> None:
        super().__init__()
        self.image = Projector(cfg.width, cfg)
        self.text = Projector(cfg.text_width, cfg)
        self.logit_scale = nn.Parameter(torch.tensor(math.log(1 / 0.07)))
        self.multi_label_logit_scale: Any = nn.Parameter(self.logit_scale.detach().clone()) if cfg.multi_label else None
        self.classifier: Any = None  # of identities; only training has one

    def add_classifier(self, identities: int) -> None:
        self.classifier = nn.Linear(self.image.down.out_features, identities).to(self.logit_scale.device)
        nn.init.normal_(self.classifier.weight, std=0.001)
        nn.init.zeros_(self.classifier.bias)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """The encoders' features of all pairs -> unit embeddings of the images (N, D) and texts (N, K, D)."""
        width = self.image.up.in_features
        images = self.image(features[:, :width])
        texts = self.text(features[:, width:].unflatten(1, (-1, self.text.up.in_features)))
        return F.normalize(images, dim=1), F.normalize(texts, dim=2)


class GroupViT(nn.Module):
    tokenizer: ClipTokenizer  # these two are for reading class names; build_model sets them
    templates: dict[str, list[str]]  # by their key in the config

    def __init__(self, cfg: Config, vocabulary: int) -> None:
        super().__init__()
        self.cfg = cfg
        self.encoders = Encoders(cfg, vocabulary)
        self.head = Head(cfg)
        names = [name for name, _ in self.named_parameters()]
        for pattern in cfg.freeze:
            matches = fnmatch.filter(names, pattern)
            require(matches, f"freeze: {pattern!r} matches no name, such as encoders.image.* or head.text.*")
            for name in matches:
                self.get_parameter(name).requires_grad_(False)

    def train(self, mode: bool = True) -> "GroupViT":
        """A frozen BatchNorm keeps its statistics too."""
        super().train(mode)
        for norm in (self.head.image.norm, self.head.text.norm):
            norm.train(mode and norm.weight.requires_grad)
        return self

    def embed_images(self, images: Tensor) -> Tensor:
        return self.head.image(self.encoders.image(images)[0].mean(1))

    def embed_texts(self, texts: PackedTexts) -> Tensor:
        return self.head.text(self.encoders.text(texts))

    def embed_classes(self, classes: Sequence[str], key: str) -> Tensor:
        """(C, D), of unit length. Unlike CLIP, the authors normalise after averaging. All ranks must call this."""
        device = self.head.logit_scale.device
        texts = [template.replace("{}", name) for name in classes for template in self.templates[key]]
        parts = []
        with common.scoring(device, torch.float32):
            for batch in common.rank_batches(texts, 512):
                ids = [tokenize(text, self.tokenizer, self.cfg.text_length) for text in batch]
                parts.append(self.embed_texts(common.to_device(pack_texts(ids), device)))
        embeddings = common.gather_rows(parts).to(device)
        return F.normalize(embeddings.unflatten(0, (len(classes), -1)).mean(1), dim=1)

    def embed_mask_classes(self, classes: Sequence[str]) -> Tensor:
        return self.embed_classes(masks.without_background(classes), "mask_templates")


def load_model(cfg: Config, checkpoint: Mapping[str, Any], source: object, fresh: Sequence[str] = ()) -> GroupViT:
    """From our checkpoint, the authors' or transformers'. The multi-label scale is added or dropped as needed."""
    state = groupvit_weights.read_weights(checkpoint, source, sizes=vars(cfg))
    model = GroupViT(cfg, len(state["encoders.text.tokens"]))
    if cfg.multi_label:
        state.setdefault("head.multi_label_logit_scale", model.head.multi_label_logit_scale.detach())
    else:
        state.pop("head.multi_label_logit_scale", None)
    state = {name: tensor for name, tensor in state.items() if not name.startswith("head.classifier.")}
    common.load_weights(model, state, source, fresh)
    return model


# ---------------------------------------------------------------------------------------------------------------------
# Loss


def capped(logit_scale: Tensor) -> Tensor:
    return logit_scale.exp().clamp(max=100)


def contrastive_loss(images: Tensor, texts: Tensor, rows: slice, identities: Tensor | None = None) -> Tensor:
    """Images (N, D), times the logit scale, and K texts of each (N, K, D) -> the mean loss of the pairs in `rows`.

    For an image it averages the log-probabilities of its K texts, as the authors' code does; the paper sums inside.
    Other pairs with the same of the `identities` (N) are no negatives.
    """

    def summed(some: slice) -> Tensor:
        to_texts = (images[some] @ texts.flatten(0, 1).T).unflatten(1, texts.shape[:2])  # (n, N, K)
        to_images = texts[some] @ images.T  # (n, K, N)
        if identities is not None:
            places = torch.arange(len(images), device=images.device)
            is_kin = (identities[some, None] == identities) & (places[some, None] != places)
            to_texts = to_texts.masked_fill(is_kin[:, :, None], -math.inf)
            to_images = to_images.masked_fill(is_kin[:, None], -math.inf)
        totals = to_texts.flatten(1).logsumexp(1) + to_images.logsumexp(2).mean(1)
        return (totals / 2 - (images[some, None] * texts[some]).sum(2).mean(1)).sum()

    # Backward makes each piece's logits again, so memory does not grow with the square of the batch.
    start, stop, _ = rows.indices(len(images))
    pieces = [slice(first, min(first + 256, stop)) for first in range(start, stop, 256)] or [rows]
    sums = [recompute(summed, piece, use_reentrant=False, preserve_rng_state=False) for piece in pieces]
    return torch.stack(sums).sum() / max(stop - start, 1)


def sdm_loss(images: Tensor, texts: Tensor, identities: Tensor, rows: slice) -> Tensor:
    """IRRA's similarity distribution matching, of unit embeddings (N, D): the divergence from the true matches."""
    matches = (identities[rows, None] == identities).to(images.dtype)
    log_truth = (matches / matches.sum(1, keepdim=True) + 1e-8).log()
    similarities = torch.stack([images[rows] @ texts.T, texts[rows] @ images.T])
    log_shares = (similarities / 0.02).log_softmax(2)
    return (log_shares.exp() * (log_shares - log_truth)).sum() / max(len(matches), 1)


def identity_loss(images: Tensor, texts: Tensor, identities: Tensor, classifier: nn.Module) -> Tensor:
    """One classifier names the identity from either embedding (n, D)."""
    logits = classifier(torch.cat([images, texts]))
    return F.cross_entropy(logits, identities.repeat(2), reduction="sum") / max(len(logits), 1)


def compute_losses(
    outputs: tuple[Tensor, Tensor],
    batch: Sequence[Batch],
    model: GroupViT,
    cfg: Config,
    rows: slice = slice(None),
    identities: Tensor | None = None,
) -> dict[str, Tensor]:
    """`loss` and the parts that sum to it: means over this rank's pairs, which may be none.

    `outputs` and `identities` are of all N pairs. This rank's are the `rows`; `batch` has their micro-batches (host).
    """
    images, texts = outputs
    losses = {"caption_loss": contrastive_loss(capped(model.head.logit_scale) * images, texts[:, :1], rows, identities)}
    if identities is not None and cfg.sdm_weight:
        losses["sdm_loss"] = cfg.sdm_weight * sdm_loss(images, texts[:, 0], identities, rows)
    if identities is not None and cfg.id_weight:  # IRRA classifies CLIP's embeddings, whose length is about 10
        own = 10 * images[rows], 10 * texts[rows, 0], identities[rows]
        losses["id_loss"] = cfg.id_weight * identity_loss(*own, model.head.classifier)
    if cfg.multi_label:
        scale = capped(model.head.multi_label_logit_scale)
        losses["multi_label_loss"] = contrastive_loss(scale * images, texts[:, 1:].contiguous(), rows, identities)
    return {"loss": torch.stack(list(losses.values())).sum(), **losses}


# ---------------------------------------------------------------------------------------------------------------------
# Metric: classification, retrieval and segmentation

# The scores that are shown; the first of each group earns a best_*.pt.
HEADLINES = [["top1", "top5", "val_loss"], ["miou"], ["rank1", "rank5", "rank10", "map", "minp"]]
Scored = tuple[dict[str, float], list[dict[str, Any]]]  # the scores, and the rows for samples.csv
NEAREST = 5  # classes that are most like the whole image; its groups choose among them


def class_logits(model: GroupViT, embeddings: Tensor, classes: Tensor) -> Tensor:
    """(..., D) and (C, D) -> (..., C)."""
    with common.full_precision(classes.device):
        return capped(model.head.logit_scale) * F.normalize(embeddings, dim=-1) @ classes.T


def score_classification(run: common.Run[Config], model: GroupViT, test: class_sets.ClassSet) -> Scored:
    classes = model.embed_classes(test.classes, "class_templates")
    results = []
    for pixels, labels in run.test_batches(test):
        logits = class_logits(model, model.embed_images(normalise(pixels)), classes)
        order = logits.argsort(dim=1, descending=True, stable=True)  # ImageNet has two names twice, which tie
        ranks = (order == labels[:, None]).int().argmax(1)
        results.append(torch.stack([ranks, order[:, 0], F.cross_entropy(logits, labels, reduction="none")], 1))
    ranks, predicted, losses = common.gather_rows(results).double().T
    scores = {f"top{k}": 100 * int((ranks < k).sum()) / len(ranks) for k in (1, 5)} | {"val_loss": losses.mean().item()}
    return scores, sample_tables.of_classes(test.samples, test.classes, predicted.long(), losses)


def rank_gallery(similarity: Tensor, query_ids: Tensor, gallery_ids: Tensor) -> Tensor:
    """For each query, in percent: Rank-1, 5 and 10, AP and INP; then its first image. Ties keep the gallery's order."""
    order = similarity.argsort(dim=1, descending=True, stable=True)
    queries, ranks = (query_ids[:, None] == gallery_ids).gather(1, order).nonzero().T  # of the hits, from 0
    hits = queries.bincount(minlength=len(similarity))
    number = torch.arange(len(queries), device=queries.device) - (hits.cumsum(0) - hits)[queries] + 1  # in its query
    precision = number / (ranks + 1.0).double()
    parts = [((number == 1) & (ranks < k)).double() for k in (1, 5, 10)]
    parts += [precision / hits[queries], torch.where(number == hits[queries], precision, 0)]
    scores = 100 * precision.new_zeros(len(similarity), 5).index_add_(0, queries, torch.stack(parts, dim=1))
    return torch.cat([scores, order[:, :1]], 1)


def rank_all(queries: Tensor, query_ids: Tensor, gallery: Tensor, gallery_ids: Tensor) -> Tensor:
    """Processes divide the queries, and take a few at a time."""
    at_once = math.ceil(2**22 / len(gallery))
    pieces = zip(common.rank_batches(queries, at_once), common.rank_batches(query_ids, at_once), strict=True)
    return common.gather_rows(rank_gallery(piece @ gallery.T, ids, gallery_ids) for piece, ids in pieces)


def score_retrieval(run: common.Run[Config], model: GroupViT, test: captions.RetrievalSet) -> Scored:
    batches = [
        (F.normalize(model.embed_texts(texts)), text_ids, F.normalize(model.embed_images(normalise(pixels))), image_ids)
        for pixels, image_ids, texts, text_ids in run.test_batches(test)
    ]
    with common.full_precision(run.device):
        results = rank_all(*(common.gather_rows(batch[n] for batch in batches).to(run.device) for n in range(4)))
    scores = dict(zip(("rank1", "rank5", "rank10", "map", "minp"), results[:, :5].mean(0).tolist(), strict=True))
    return scores, sample_tables.of_queries(test.samples, best=results[:, 5], precisions=results[:, 3])


def scale_for_masks(pixels: Tensor, cfg: Config) -> Tensor:
    """(1, H, W, 3) uint8 -> normalised, at the size for segmentation."""
    sides = pixels.shape[1:3]
    factor = min(cfg.mask_size / min(sides), cfg.mask_size * 2048 / 448 / max(sides))
    height, width = (max(int(side * factor + 0.5), cfg.patch) for side in sides)
    return normalise(resize_like_opencv(pixels, height, width))  # as the authors do; one grey level can move a group


def group_maps(assignments: Sequence[Tensor], rows: int) -> list[Tensor]:
    """Each grouping's soft map of the patches, (B, G, rows, columns)."""
    with common.full_precision(assignments[0].device):
        maps = [assignments[0].softmax(1)]
        for logits in assignments[1:]:
            maps.append(logits.softmax(1) @ maps[-1])
    return [soft.unflatten(2, (rows, -1)) for soft in maps]


class Background(NamedTuple):
    threshold: float  # groups that score less
    rivals: Tensor  # (0 or more, D): embeddings that take a share of the scores, and are no class


def group_scores(model: GroupViT, features: Tensor, classes: Tensor, background: Background | None) -> Tensor:
    """(B, G, E) and (C, D) -> (B, G, C). A `background` comes first, as one more class."""
    texts = torch.cat([classes, background.rivals]) if background else classes
    whole = class_logits(model, model.head.image(features.mean(1, keepdim=True)), texts)
    logits = class_logits(model, model.head.image(features), texts)
    nearest = whole.topk(min(NEAREST, len(texts))).indices
    among_nearest = (logits + torch.full_like(whole, -math.inf).scatter_(2, nearest, 0)).softmax(2)
    scores = common.require_finite(among_nearest * logits.softmax(2))[..., : len(classes)]
    if background is None:
        return scores
    best = scores.amax(2, keepdim=True)
    is_background = best < best.amax(1, keepdim=True).clamp(max=background.threshold)
    if model.cfg.background_words:
        is_background = logits.argmax(2, keepdim=True) >= len(classes)
    return torch.cat([is_background.to(scores.dtype), scores], dim=2)


def pixel_scores(
    model: GroupViT, image: Tensor, classes: Tensor, background: Background | None, window: int
) -> tuple[Tensor, Tensor]:
    """For one image (1, 3, H, W): the labels that score anywhere, and their scores (1, labels, H, W)."""
    tops, lefts = ([*range(0, side - window, window // 2), max(side - window, 0)] for side in image.shape[2:])
    boxes = [(..., slice(top, top + window), slice(left, left + window)) for top in tops for left in lefts]
    windows = torch.cat([image[box] for box in boxes])
    features, assignments = model.encoders.image(windows)
    soft = group_maps(assignments, windows.shape[2] // model.cfg.patch)[-1]
    pixel_groups = enlarged_argmax(soft, windows.shape[2:])  # (windows, height, width)
    scores = group_scores(model, features, classes, background)
    labels = scores.flatten(0, 1).any(0).nonzero()[:, 0]
    total = image.new_zeros(1, len(labels), *image.shape[2:])
    count = image.new_zeros(image.shape[2:])
    for box, table, groups in zip(boxes, scores[..., labels].mT.contiguous(), pixel_groups, strict=True):
        total[box] += table.gather(1, groups.view(1, -1).expand(len(table), -1)).unflatten(1, groups.shape)
        count[box] += 1
    return labels, total.div_(count)


def find_background(model: GroupViT, classes: Sequence[str], dataset: str = "") -> Background | None:
    """Scores are shares among the classes, so a few would each win somewhere. Those get two texts to compete with."""
    if not masks.has_background(classes):
        return None
    threshold = model.cfg.background_threshold
    if threshold == "auto":
        threshold = 0.35 if dataset == "context" else 0.95
    rivals = model.embed_classes(model.cfg.background_words or ["", "background"], "mask_templates")
    return Background(threshold, rivals if model.cfg.background_words or len(classes) <= NEAREST else rivals[:0])


def segment(model: GroupViT, pixels: Tensor, classes: Tensor, background: Background | None) -> Tensor:
    """(1, H, W, 3) uint8 -> labels (H, W)."""
    image = scale_for_masks(pixels, model.cfg)
    labels, scores = pixel_scores(model, image, classes, background, model.cfg.window)
    return enlarged_argmax(scores, pixels.shape[1:3], labels.int())[0]


def count_overlap(predicted: Tensor, truth: Tensor, classes: int) -> Tensor:
    """(3, C): each class's pixels in both, in the truth and in the prediction, of those that are not IGNORED."""
    pairs = ((truth.long() - masks.IGNORED) * classes + predicted).flatten()
    confusion = pairs.bincount(minlength=(classes + 1) * classes).view(-1, classes)[1:]
    return torch.stack([confusion.diagonal(), confusion.sum(1), confusion.sum(0)])


def draw_masks(
    model: GroupViT, pixels: Tensor, classes: Sequence[str], labels: Sequence[Tensor], width: int
) -> Image.Image:
    """The photo, the groups of each stage when it is seen whole, and each mask of `labels`."""
    image = scale_for_masks(pixels, model.cfg)
    groups = group_maps(model.encoders.image(image)[1], image.shape[2] // model.cfg.patch)
    return mask_pictures.draw_panels(pixels[0], groups, labels, classes, width)


def score_segmentation(run: common.Run[Config], model: GroupViT, test: masks.MaskSet) -> Scored:
    classes = model.embed_mask_classes(test.classes)
    background = find_background(model, test.classes, test.dataset)
    counts = []
    pictures: list[Image.Image] = []
    for pixels, (truth,) in run.test_batches(test, size=1):
        predicted = segment(model, pixels, classes, background)
        counts.append(count_overlap(predicted, truth, len(test.classes))[None])
        if common.is_main_process() and len(pictures) < 4:
            pictures.append(draw_masks(model, pixels, test.classes, [predicted, truth], width=256))
    by_image = common.gather_rows(counts)
    shared, true, painted = by_image.sum(0).double()
    require(true[1:].any(), "segmentation: the masks hold only 0, and 255, which is ignored")
    if pictures:
        write_image(run.folder.path / "evaluation.png", mask_pictures.stack_rows(pictures))
    ious = 100 * shared / (true + painted - shared)  # NaN where a class is neither present nor predicted
    names = [f"iou_{name}" for name in test.distinct_names()]
    scores = {"miou": ious.nanmean().item()} | dict(zip(names, ious.tolist(), strict=True))
    return scores, sample_tables.of_masks(test, by_image)


def read_test_sets(run: common.Run[Config], tokenizer: ClipTokenizer) -> dict[str, Any]:
    """Those that there are, by their key in the config."""
    cfg = run.cfg
    census = run.census
    tests: dict[str, Any] = {}
    for key in ("classification", "segmentation", "retrieval"):
        paths = locate(cfg, key)
        if key == "retrieval" and not paths and cfg.retrieval == "auto":
            paths = captions.test_split_of(cfg.train_data, cfg.data, cfg.index_folder)
        if not paths:
            print0(f"{key}: no test set")
            continue
        dataset_paths.require_one_dataset(key, paths)
        census.places |= set(map(str, paths))
        if key == "classification":
            indexed = open_shards(run, paths, shards.CLASS_SUFFIXES)
            tests[key] = class_sets.read_class_set(paths, indexed, cfg.image_size, cfg.class_names, census)
        elif key == "segmentation":
            tests[key] = masks.read_mask_set(paths[0], cfg.mask_names, census, cfg.ignored_value)
        else:
            indexed = open_shards(run, paths, shards.CAPTION_SUFFIXES)
            samples = captions.read_test_pairs(paths, indexed, cfg.reid_split, census, cfg.index_folder)
            tests[key] = captions.RetrievalSet(samples, tokenizer, cfg.text_length, cfg.image_size, cfg.person_size)
        print0(f"{key}: {len(tests[key])} images in {dataset_paths.describe(paths)}")
    if cfg.data and cfg.data_path.is_dir():
        dataset_paths.note_unused(cfg.data_path, census.places)
    return tests


def evaluate(run: common.Run[Config], model: GroupViT, tests: Mapping[str, Any]) -> dict[str, float]:
    scorers = {"classification": score_classification, "segmentation": score_segmentation, "retrieval": score_retrieval}
    scores: dict[str, float] = {}
    rows = []
    for key, test in tests.items():
        with run.scoring():
            new_scores, new_rows = scorers[key](run, model.eval(), test)  # type: ignore[operator]
        scores |= new_scores
        rows += new_rows
    if common.is_main_process():
        write_samples(run.folder.path, rows)
    return scores


# ---------------------------------------------------------------------------------------------------------------------
# Prediction


def predict(run: common.Run[Config], args: argparse.Namespace) -> None:
    """Write predictions.json, and a mask and a picture for each image."""
    names = read_class_arguments(args.classes)
    paths = run.folder.inputs(args.predict, list_images)
    model = build_model(run.spec).to(run.device).eval()
    objects = masks.without_background(names)
    require(objects and len(set(names)) == len(names), "--classes: expected different names, and not only background")
    classes = model.embed_classes(objects, "class_templates")
    mask_classes = model.embed_mask_classes(names)
    background = find_background(model, names)
    results: list[dict[str, Any]] = []
    with run.scoring():
        for ((number, path),) in common.rank_batches(list(enumerate(paths)), 1):
            try:
                image = Photo(path).read()
            except UserError as error:
                results.append({"file": str(path), "error": str(error)})
                continue
            crop = torch.tensor(centre_crop(image, run.cfg.image_size)[None], device=run.device)
            logits = class_logits(model, model.embed_images(normalise(crop)), classes)[0]
            shares = dict(zip(objects, logits.softmax(0).tolist(), strict=True))
            pixels = torch.from_numpy(np.array(image)[None]).to(run.device)
            labels = segment(model, pixels, mask_classes, background)
            mask = run.folder.picture_path("mask", number, path)
            picture = run.folder.picture_path("groups", number, path)
            mask_pictures.write_mask(mask, labels.cpu().numpy(), names)
            write_image(picture, draw_masks(model, pixels, names, [labels], width=448))
            results.append({"file": str(path), "probabilities": shares, "mask": str(mask), "picture": str(picture)})
            likeliest = sorted(shares, key=lambda name: -shares[name])[:3]
            print0(f"{path}: {', '.join(f'{name} {shares[name]:.1%}' for name in likeliest)} -> {picture}")
    run.folder.write_predictions(common.gather_lists(results))


# ---------------------------------------------------------------------------------------------------------------------
# Training


def build_optimizer(model: GroupViT, cfg: Config) -> torch.optim.Optimizer:
    """AdamW. As for the authors, only vectors escape the decay: tables, group tokens and the two scales do not."""
    named = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    trained = [parameter for name, parameter in named.items() if not name.startswith("head.classifier.")]
    require(trained, "freeze: it leaves nothing to train")
    groups = [
        {"params": [p for p in trained if p.ndim != 1], "weight_decay": cfg.weight_decay},
        {"params": [p for p in trained if p.ndim == 1], "weight_decay": 0.0},
    ]
    if model.head.classifier:
        groups.append({"params": model.head.classifier.parameters(), "weight_decay": 0.0, "lr": 5 * cfg.lr})
    return torch.optim.AdamW(groups, cfg.lr, fused=True)


def learning_rate(step: int, order: common.Order, cfg: Config) -> float:
    """The authors' rate trails the schedule by a step, and drops a little where the warm-up ends."""
    epoch = max(step - 1, 0) / order.steps_per_epoch
    scale = order.batch_size / cfg.lr_batch_size
    if epoch < cfg.warmup_epochs:
        return scale * (cfg.warmup_lr + (cfg.lr - cfg.warmup_lr) * epoch / cfg.warmup_epochs)
    return scale * (cfg.min_lr + (cfg.lr - cfg.min_lr) * (1 + math.cos(math.pi * epoch / cfg.epochs)) / 2)


def build_scheduler(optimizer: torch.optim.Optimizer, order: common.Order, cfg: Config) -> LRScheduler:
    """It scales the rate that each parameter group starts with, and is stepped after every update."""
    return LambdaLR(optimizer, lambda step: learning_rate(step, order, cfg) / (cfg.lr or 1))


def choose_shuffle(dataset: TrainingPairs, order: common.Order, cfg: Config) -> Callable[..., Any]:
    if cfg.per_identity > 1 and dataset.identities is not None:
        return functools.partial(by_identity, dataset.identities, cfg.per_identity)
    has_shards = isinstance(dataset.samples.datasets[0], shards.Shard)
    auto = min(max(order.batch_size // 8, 1), 64) if has_shards else 1
    return functools.partial(InBlocks, order.samples, auto if cfg.stretch == "auto" else cfg.stretch)


def train_step(
    model: GroupViT,
    updater: common.Updater,
    micro_batches: Sequence[common.MicroBatch],
    cfg: Config,
    log: common.MetricLogger,
    counts: Sequence[int],
) -> None:
    """One optimizer step, with the gradient of the whole batch, of which each rank has one of the `counts`.

    Gradient caching: the loss is taken over all pairs' features. Only the last micro-batch keeps its graph; the others
    are rerun with the same noise, to take their features' gradient. Read no tensor's value here: the host would wait.
    """
    seed = random.getrandbits(63)

    def encode(number: int, micro: common.MicroBatch) -> Tensor:
        common.seed_device(updater.device, seed, number)
        batch: Batch = micro.tensors
        with common.autocast(updater.device, updater.dtype):
            return updater.forward(normalise(batch.pixels, batch.erased), batch.texts)[: micro.size]

    rerun = micro_batches[:-1]
    features = []
    for number, micro in enumerate(updater.accumulate(micro_batches, sync=not rerun)):
        # Not under no_grad: PyTorch might choose other kernels there, and their rounding would change assignments.
        features.append(encode(number, micro))
        if number < len(rerun):
            features[-1] = features[-1].detach().requires_grad_(features[-1].requires_grad)
    rank = common.get_rank()
    rows = slice(sum(counts[:rank]), sum(counts[: rank + 1]))
    identities = None
    if micro_batches[0].tensors.identities is not None:
        own = torch.cat([micro.tensors.identities[: micro.size] for micro in micro_batches])
        identities = common.all_gather(common.to_device(own, updater.device), counts)
    with common.tf32_products(updater.dtype != torch.float32):  # the features are no finer than that
        outputs = model.head(common.all_gather(torch.cat(features), counts))
        batch = [micro.tensors for micro in micro_batches if micro.size]
        losses = compute_losses(outputs, batch, model, cfg, rows, identities)
        updater.backward(losses["loss"], counts[rank] / sum(counts))
    if features[0].requires_grad:  # unless the encoders are frozen
        for number, micro in enumerate(updater.accumulate(rerun)):
            encode(number, micro).backward(features[number].grad)
    log.update(n=counts[rank], **losses)
    log.update(**updater.rates(), grad_norm=updater.step())


def train(run: common.Run[Config]) -> None:
    cfg = run.cfg
    model = build_model(run.spec).to(run.device)

    dataset = read_training_set(run, model.tokenizer)
    tests = read_test_sets(run, model.tokenizer)
    if cfg.id_weight and dataset.identities is not None:
        common.seed_host(cfg.seed, "classifier")  # indexing shards, which happens only once, moves the generator
        model.head.add_classifier(int(dataset.identities.max()) + 1)
    order = common.Order(len(dataset), cfg)
    counts = [sum(part.stop - part.start for part in parts) for parts in order.parts_by_rank]

    optimizer = build_optimizer(model, cfg)
    scheduler = build_scheduler(optimizer, order, cfg)
    updater = common.Updater(model, optimizer, run.dtype, cfg.max_grad_norm, cfg.compile, forward=model.encoders)
    ema = common.EMA(model, cfg.ema_decay) if cfg.ema else None
    progress = common.Progress(run, order, dataset)
    extra = {"tokenizer": model.tokenizer.definition, "templates": model.templates}
    checkpoints = common.Checkpoints(run, progress, model, ema, updater, scheduler, extra)  # restores them, if resuming
    log = common.Log(run, progress, model)
    keys = order.batches(progress.steps_left, choose_shuffle(dataset, order, cfg))
    batches = run.training_batches(dataset, keys, order.parts, progress.unreadable)

    model.train()
    while True:
        if tests and progress.evaluation_due():  # first, so that a run that was stopped in an evaluation repeats it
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
        train_step(model, updater, micro_batches, cfg, log, counts)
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
    tests = read_test_sets(run, model.tokenizer)
    require(tests, f"data: no test set found in {run.cfg.data!r}; give classification, segmentation or retrieval")
    run.describe()
    scores = evaluate(run, model, tests)
    for names in HEADLINES:
        if names[0] in scores:
            print0("  ".join(f"{name}: {scores[name]:.2f}" for name in names))
    run.folder.write_metrics(scores)
    print0(f"wrote metrics.json and samples.csv in {run.folder.path}")


# ---------------------------------------------------------------------------------------------------------------------
# The start


def build_model(spec: common.Spec[Config]) -> GroupViT:
    """On the CPU, with this launch's weights or new ones."""
    cfg = spec.cfg
    checkpoint = spec.chosen_checkpoint()
    require(spec.training or spec.weights, "there are no weights to use: give --weights FILE")
    loaded = load_model(cfg, checkpoint, spec.weights, spec.fresh) if spec.weights else None
    spec.require_as_trained("heads", "text_heads")  # no tensor's shape would give these away
    tokenizer = load_tokenizer(cfg.tokenizer, checkpoint, spec.weights)
    model = loaded or GroupViT(cfg, tokenizer.size)
    require(tokenizer.size == len(model.encoders.text.tokens), f"tokenizer: its {tokenizer.size} tokens do not fit")
    model.tokenizer = tokenizer
    keys = ("class_templates", "mask_templates")
    model.templates = {key: load_templates(key, getattr(cfg, key), checkpoint) for key in keys}
    return model


def load(weights: str | Path, config: str | Path = "", *opts: str) -> GroupViT:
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
    add("--weights", type=Path, metavar="FILE", help="start from, or score, these weights: a file, folder or hub id")
    add("--resume", type=Path, metavar="FILE", help="continue that run (default: DIR/last.pt when it exists)")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--eval", action="store_true", help="score only; needs no training data")
    mode.add_argument("--predict", type=Path, nargs="+", metavar="PHOTO", help="classify and segment photos or folders")
    add("--classes", nargs="+", metavar="NAME", help="for --predict: names or a file; the first may be background")
    args = parser.parse_args(argv)
    require(bool(args.predict) == bool(args.classes), "--predict FILE ... and --classes NAME ... go together")
    keys = [opt.partition("=")[0] for opt in args.opts if opt.lower().endswith(".tar")]
    require(len(keys) == len(set(keys)), "--opts: the shell has expanded a range of shards; put it in quotes")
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
