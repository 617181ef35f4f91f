"""Facial landmarks from a stacked hourglass trained with the STAR loss.

Zhou, Li, Liu, Wang, Yu and Ji, "STAR Loss: Reducing Semantic Ambiguity in Facial Landmark Detection", CVPR 2023.
The authors' code is github.com/ZhenglinZhou/STAR, and the network is ADNet's (ICCV 2021). Manual: docs/star.md.

  torchrun --nproc-per-node=4 train_star.py --config wflw --opts data=/datasets/WFLW
  python train_star.py --eval --weights runs/wflw/last.pt
  python train_star.py --predict photo.jpg --box 120 80 360 330 --weights runs/wflw/best_ema_nme.pt

Shapes: B faces, P points, E edges, C channels; crops are S x S and maps H x W, with H = W = S / 4.
Points are (x, y): in pixels, 0-based with integers at the centres, or as labels, where the crop spans -1 to 1.
"""

import argparse
import csv
import functools
import math
import random
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw, ImageFilter
from torch import Tensor, nn

import common
from common import Amount, BelowOne, Count, print0, require

Distance = Literal["smoothl1", "wing", "l1", "l2"]


@dataclass
class Config(common.RunConfig):
    # The paper's recipe. RunConfig holds the keys for hardware, logging and saving.
    batch_size: Count = 128  # faces per optimizer step, over all processes
    epochs: Count = 500  # passes over the training set
    optimizer: Literal["adam", "sgd", "rmsprop"] = "adam"  # adam, sgd or rmsprop
    lr: Amount = 1e-3  # learning rate until the first milestone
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

    # The loss
    loss: Literal["star_v2", "star_v1", "smoothl1", "wing", "l1", "l2"] = "star_v2"  # or star_v1, or a plain distance
    star_distance: Distance = "smoothl1"  # inside STAR: smoothl1, wing, l1 or l2
    star_weight: float = 1.0  # w, the penalty on a map's spread (the paper's value restriction)
    awing_weight: float = 10.0  # of the AWing loss on the point maps and edge maps

    # The network
    input_size: int = 256  # side of the crop in pixels; a multiple of 4 x 2^depth
    stacks: Count = 4  # hourglasses
    width: Count = 256  # channels in each; a multiple of 8
    depth: Count = 4  # times that each halves its maps
    coordinates: bool = True  # give the stem and each hourglass the pixels' coordinates
    attention: bool = True  # mask the heatmaps by predicted point and edge maps (ADNet's AAM)

    # The landmark scheme; each dataset's config sets it
    points: Count = 98  # landmarks on a face, numbered from 0
    edges: list[list[int]] = field(default_factory=list)  # contours; a closed one ends with its first point again
    flip_pairs: list[list[int]] = field(default_factory=list)  # points that swap in a mirror; none: no flipping
    normaliser: list[list[int]] = field(default_factory=list)  # NME's unit: two groups of points; none: the crop's side
    failure_threshold: float = 0.1  # NME, as a fraction, above which a face fails; also where AUC ends
    authors_offset: float = 0.0  # pixels by which the authors' labels (TSV files and weights) exceed the true points
    train_folders: list[str] = field(default_factory=list)  # where .pts files lie under data; else train/ and test/
    test_folders: list[str] = field(default_factory=list)  # the same for testing

    def __post_init__(self) -> None:
        require(self.ema_half_life >= 1, f"ema_half_life: expected at least 1, got {self.ema_half_life}")
        require(0 < self.failure_threshold <= 1, "failure_threshold: expected a fraction, such as 0.1 for 10%")
        require(self.width % 8 == 0, f"width: expected a multiple of 8, got {self.width}")
        unit = 4 * 2**self.depth
        fits = self.input_size > 0 and self.input_size % unit == 0
        require(fits, f"input_size: expected a multiple of {unit} at depth {self.depth}, got {self.input_size}")
        for key in ("edges", "flip_pairs", "normaliser"):
            strays = [index for group in getattr(self, key) for index in group if not 0 <= index < self.points]
            require(not strays, f"{key}: {strays[:3]} not among the {self.points} points, which count from 0")
        require(all(len(set(edge)) > 1 for edge in self.edges), "edges: each needs two points or more")
        paired = [index for pair in self.flip_pairs for index in pair]
        are_pairs = all(len(pair) == 2 for pair in self.flip_pairs) and len(set(paired)) == len(paired)
        require(are_pairs, "flip_pairs: expected pairs, with no point twice")
        require(len(self.normaliser) in (0, 2) and all(self.normaliser), "normaliser: expected two lists of points")


# ---------------------------------------------------------------------------------------------------------------------
# Data: annotation files

WFLW_SUBSETS = ("pose", "expression", "illumination", "makeup", "occlusion", "blur")
SUBSETS_300W = {"helen": "common", "lfpw": "common", "ibug": "challenging"}


@dataclass
class Face:
    path: Path  # a photo, or COFW's .mat
    points: np.ndarray  # (P, 2) in the photo's pixels
    box: np.ndarray  # (3,) the square to crop: centre x, centre y, side
    subsets: Sequence[str] = ()
    mat_index: int | None = None

    def shifted(self, offset: float) -> "Face":
        return replace(self, points=self.points + offset, box=self.box + (offset, offset, 0))

    def photo(self) -> Image.Image:
        if self.mat_index is None:
            return common.read_image(self.path)
        h5py = common.import_optional("h5py", "COFW")
        with common.blame(self.path, OSError, KeyError, IndexError), h5py.File(self.path) as mat:
            pixels = mat[mat["IsTr" if "IsTr" in mat else "IsT"][0, self.mat_index]][()]  # (3, W, H), or (W, H)
        return Image.fromarray(pixels.T).convert("RGB")


def bounding_square(points: np.ndarray) -> np.ndarray:
    """The authors' crop: no margin, so the outermost points touch its border."""
    low, high = np.floor(points.min(0)), np.ceil(points.max(0))
    return np.array([*(low + high) / 2, max(*high - low, 1)])


def number_rows(path: Path) -> Iterator[tuple[str, str]]:
    """(file:line, text) of each row of a wide table of numbers. Lines above it with 8 numbers or fewer are titles."""
    started = False
    for source, line in common.read_lines(path):
        started = started or len(re.findall(r"(?<![\w.:/-])-?\d+\.?\d*(?![\w.:/-])", line)) > 8
        if started:
            yield source, line
        else:
            print0(f"{source}: taken for a title and skipped")


def parse_numbers(fields: Sequence[Any], count: int, source: str, what: str) -> np.ndarray:
    require(len(fields) == count, f"{source}: expected {count} numbers ({what}), found {len(fields)}")
    with common.blame(source, ValueError):
        numbers = np.array(fields, dtype=float)
    require(np.isfinite(numbers).all(), f"{source}: a number is not finite ({what})")
    return numbers


def parse_points(fields: Sequence[Any], cfg: Config, source: str) -> np.ndarray:
    return parse_numbers(fields, 2 * cfg.points, source, f"x and y, as points={cfg.points}").reshape(-1, 2)


def wflw_subsets(flags: Sequence[str], source: str) -> list[str]:
    values = parse_numbers(flags, len(WFLW_SUBSETS), source, "attribute flags")
    require(set(values) <= {0, 1}, f"{source}: expected attribute flags of 0 or 1, found {' '.join(flags)}")
    return [name for name, value in zip(WFLW_SUBSETS, values, strict=True) if value]


def folder_subsets(relative: Path) -> list[str]:
    return [SUBSETS_300W[part.lower()] for part in relative.parts[:1] if part.lower() in SUBSETS_300W]


def read_wflw(path: Path, images: Path, cfg: Config) -> Iterator[Face]:
    """A row holds the points, a detector's box (unused), six flags and the photo."""
    count = 2 * cfg.points + 11
    for source, row in number_rows(path):
        fields = row.split(maxsplit=count - 1)
        require(len(fields) == count, f"{source}: expected {count} fields between spaces, found {len(fields)}")
        points, photo = parse_points(fields[:-11], cfg, source), images / fields[-1].replace("\\", "/")
        yield Face(common.in_either_case(photo), points, bounding_square(points), wflw_subsets(fields[-7:-1], source))


def read_tsv(path: Path, images: Path, mat: Path, cfg: Config) -> Iterator[Face]:
    """The authors' metadata: photo, five points (unused), points, side / 200, centre x, centre y, perhaps flags."""

    @functools.cache
    def spaced_photos(folder: Path) -> dict[str, Path]:  # the list drops the space in `ibug/image_092 _01.jpg`
        return {photo.name.replace(" ", ""): photo for photo in folder.glob("* *")}

    for source, row in number_rows(path):
        with common.blame(source, csv.Error):
            fields = [text.strip() for text in next(csv.reader([row], delimiter="\t", skipinitialspace=True))]
        require(len(fields) in (6, 7), f"{source}: expected 6 or 7 fields between tabs, found {len(fields)}")
        relative = Path(fields[0].replace("\\", "/").rpartition("rawImages/")[2])
        scale, x, y = parse_numbers(fields[3:6], 3, source, "scale and centre")
        require(scale > 0, f"{source}: the scale must be positive")
        flags = fields[6].split(",") if len(fields) == 7 else []
        subsets = wflw_subsets(flags, source) if len(flags) == len(WFLW_SUBSETS) else folder_subsets(relative)
        points = parse_points(fields[2].split(","), cfg, source)
        face = Face(common.in_either_case(images / relative), points, np.array([x, y, 200 * scale]), subsets)
        if not face.path.exists():
            if mat.exists() and relative.stem.isdigit():  # COFW's rows name PNG files that nobody ships
                face.path, face.mat_index = mat, int(relative.stem)
            face.path = spaced_photos(face.path.parent).get(relative.name, face.path)
        yield face.shifted(-cfg.authors_offset)


def read_cofw(path: Path, cfg: Config) -> Iterator[Face]:
    h5py = common.import_optional("h5py", "COFW")
    with common.blame(f"{path}: not COFW's MATLAB 7.3 file", OSError, KeyError), h5py.File(path) as mat:
        rows = mat["phisTr" if "phisTr" in mat else "phisT"][()].T  # all x, all y, all occlusion flags; 1-based
    for index, row in enumerate(rows):
        points = parse_points(row.reshape(3, -1)[:2].T.ravel(), cfg, f"{path}: face {index}") - 1
        yield Face(path, points, bounding_square(points), mat_index=index)


def read_pts(path: Path, cfg: Config) -> np.ndarray:
    """iBUG's format: a header, then 1-based `x y` lines between braces."""
    body = re.fullmatch(r"[^{}]*\{([^{}]*)\}\s*", common.read_text(path))
    if body is None:
        raise common.UserError(f"{path}: expected one list of `x y` lines between {{ and }}")
    return parse_points(body[1].replace(",", " ").split(), cfg, str(path)) - 1


def read_pts_folder(folder: Path, root: Path, cfg: Config) -> Iterator[Face]:
    files, photos = common.list_files(folder), defaultdict(list)
    for path in files:
        if path.suffix.lower() in common.IMAGE_SUFFIXES:
            photos[path.with_suffix("")].append(path)
    labels = [path for path in files if path.suffix.lower() == ".pts"]
    for path in labels:
        found, points = photos.pop(path.with_suffix(""), [path.with_suffix(".jpg")]), read_pts(path, cfg)
        require(len(found) == 1, f"{path}: expected one image of that name beside it, found {len(found)}")
        yield Face(found[0], points, bounding_square(points), folder_subsets(path.relative_to(root)))
    if labels and photos:
        print0(f"{folder}: {len(photos)} images have no .pts file and are left out")


def split_folders(cfg: Config) -> dict[str, list[str]]:
    """The config's folders of .pts files if `data` has any of them, else those that are named after a split."""
    if any((cfg.data_path / name).is_dir() for name in cfg.train_folders + cfg.test_folders):
        return {"train": cfg.train_folders, "test": cfg.test_folders}
    names = sorted(path.name for path in cfg.data_path.iterdir() if path.is_dir())
    train, test, validation = (
        [name for name in names if re.fullmatch(f"{word}(ing)?([ _-]?set)?", name, re.IGNORECASE)]
        for word in ("train", "test", "val(id|idation)?")
    )
    return {"train": train, "test": test or validation}


def find_faces(cfg: Config, split: str, hold_out: bool) -> tuple[list[Face], str]:
    """The faces of a split, from the first layout that `data` holds, and a word on where they came from."""
    root = cfg.require_data()
    images = root / "WFLW_images" if (root / "WFLW_images").is_dir() else root
    tsv, mat = root / f"{split}.tsv", root / f"COFW_{split}_color.mat"
    wflw = root / f"WFLW_annotations/list_98pt_rect_attr_train_test/list_98pt_rect_attr_{split}.txt"
    tsv, mat, wflw = map(common.in_either_case, (tsv, mat, wflw))
    if tsv.exists():
        moved = f", moved by {-cfg.authors_offset:+g} px (authors_offset)" if cfg.authors_offset else ""
        return list(read_tsv(tsv, images, mat, cfg)), f"{tsv}{moved}"
    if wflw.exists():
        return list(read_wflw(wflw, images, cfg)), str(wflw)
    if mat.exists():
        return list(read_cofw(mat, cfg)), str(mat)
    if any((folders := split_folders(cfg)).values()):
        found = {name: list(read_pts_folder(root / name, root, cfg)) for name in folders[split]}
        counts = ", ".join(f"{name}: {len(faces) or 'MISSING'}" for name, faces in found.items())
        return [face for faces in found.values() for face in faces], f"{root} ({counts or f'no {split} folder'})"
    faces = list(read_pts_folder(root, root, cfg))
    if not (hold_out and faces):
        return faces, f"{root} (the whole folder)"
    faces = [face for index, face in enumerate(faces) if (index % 10 == 0) == (split == "test")]
    return faces, f"{root} (no train/ and test/ folders, so every tenth face is held out)"


def read_faces(cfg: Config, split: str, hold_out: bool = True) -> list[Face]:
    """True, 0-based points, whatever the files' own convention."""
    faces, origin = find_faces(cfg, split, hold_out)
    layouts = f"WFLW_annotations, COFW_{split}_color.mat, {split}.tsv, or images with .pts files"
    require(faces, f"data: no {split} faces in {origin}; expected {layouts}")
    missing = [face.path for face in faces if not face.path.is_file()]
    # Training names and replaces a few, as it comes to them. A score must have all.
    if len(missing) > (cfg.most_unreadable(len(faces)) if split == "train" else 0):
        raise common.UserError(f"{missing[0]}: no such photo ({len(missing)} of {len(faces)} missing from {origin})")
    print0(f"{split}: {len(faces)} faces from {origin}")
    return faces


# ---------------------------------------------------------------------------------------------------------------------
# Data: crops and augmentation, in the workers


def crop_matrix(
    box: np.ndarray, size: int, flip: bool = False, shift: Sequence[float] = (0, 0), angle: float = 0, zoom: float = 1
) -> np.ndarray:
    """The (2, 3) map from photo pixels to crop pixels. `shift` is in crop widths and `angle` in radians."""
    cos, sin = math.cos(angle), math.sin(angle)
    linear = zoom * size / box[2] * np.array([[cos, -sin], [sin, cos]]) * (-1 if flip else 1, 1)
    return np.column_stack([linear, (size - 1) * (0.5 + np.array(shift)) - linear @ box[:2]])


def move_points(points: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    return points @ matrix[:, :2].T + matrix[:, 2]


def mirror_order(cfg: Config) -> list[int]:
    partner = {a: b for pair in cfg.flip_pairs for a, b in (pair, pair[::-1])}
    return [partner.get(index, index) for index in range(cfg.points)]


def warp(photo: Image.Image, matrix: np.ndarray, size: int) -> np.ndarray:
    """The (S, S, 3) uint8 crop: bilinear, black outside the photo and, as the authors', not antialiased."""
    inverse = np.linalg.inv(np.vstack([matrix, (0, 0, 1)]))[:2]
    corners = move_points(np.array([(0, 0), (0, size), (size, 0), (size, size)]), inverse)
    low = np.floor(corners.min(0)).clip(0, np.array(photo.size) - 1).astype(int)
    high = (np.floor(corners.max(0)) + 2).clip(low + 1, photo.size).astype(int)
    region = torch.from_numpy(np.array(photo.crop((*low.tolist(), *high.tolist())))).permute(2, 0, 1).float()
    # grid_sample spans the region with -1 to 1.
    inverse[:, 2] -= (low + high - 1) / 2
    per_x, per_y, origin = torch.from_numpy(inverse.T * 2 / (high - low)).float()[:, :, None, None]  # (2, 1, 1) each
    steps = torch.arange(size)
    grid = (per_x * steps + origin) + per_y * steps[:, None]  # (2, S, S)
    crop = F.grid_sample(region[None], grid.permute(1, 2, 0)[None].contiguous(), align_corners=False)[0]
    return np.stack(list(crop.round_().to(torch.uint8).numpy()), -1)


def distort_colours(pixels: np.ndarray) -> np.ndarray:
    """Occlude, blur, gamma, noise and grey, each by chance. (S, S, 3) uint8, RGB."""
    size, crop = len(pixels), Image.fromarray(pixels)
    if random.random() < 0.4:
        tall = random.uniform(0.2, 0.8)
        dx, dy = (int(size / 2 * extent) // 2 for extent in (tall + random.uniform(-0.2, 0.2), tall))
        x, y = (int((size - 1) * random.random()) for _ in range(2))
        crop.paste(0, (x - dx, y - dy, x + dx + 1, y + dy + 1))
    if random.random() < 0.3 and (width := int(random.uniform(0, size / 20))) > 1:
        # An even width stays centred, with half weight at both ends; the authors' moves the face by half a pixel.
        padded = Image.fromarray(np.pad(np.asarray(crop), ((width, width), (width, width), (0, 0)), "reflect"))
        crop = padded.filter(ImageFilter.BoxBlur((width - 1) / 2)).crop((width, width, size + width, size + width))
    if random.random() < 0.2:
        gamma = random.uniform(0.25, 1) if random.random() < 0.5 else random.uniform(1, 4)
        crop = crop.point(3 * [int(255 * (value / 255) ** gamma) for value in range(256)])
    if random.random() < 0.2:
        noise = Image.frombytes("RGB", crop.size, random.randbytes(pixels.size))
        crop = Image.blend(crop, noise, random.uniform(0, 0.5))
    if random.random() < 0.2:
        crop = crop.convert("L").convert("RGB")
    return np.array(crop)


@dataclass
class FaceCrops(torch.utils.data.Dataset):
    """(S, S, 3) uint8 RGB crops with their (P, 2) points in crop pixels. The loader seeds `random` for each one."""

    faces: Sequence[Face]
    cfg: Config
    augment: bool = False

    def __len__(self) -> int:
        return len(self.faces)

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        face, size = self.faces[index], self.cfg.input_size
        points, matrix = face.points, crop_matrix(face.box, size)
        if self.augment:
            flip = random.random() < 0.5 and bool(self.cfg.flip_pairs)
            shift = random.gauss(0, 0.05), random.gauss(0, 0.05)
            matrix = crop_matrix(face.box, size, flip, shift, math.radians(random.gauss(0, 18)), random.gauss(1, 0.1))
            points = points[mirror_order(self.cfg)] if flip else points
        crop = warp(face.photo(), matrix, size)
        return distort_colours(crop) if self.augment else crop, move_points(points, matrix).astype(np.float32)


# ---------------------------------------------------------------------------------------------------------------------
# Data: inputs and targets, in batches on the device


def network_input(crops: Tensor) -> Tensor:
    """(B, S, S, 3) uint8 RGB -> (B, 3, S, S) BGR in [-1, 1], channels last in memory."""
    return (crops.flip(3).permute(0, 3, 1, 2).float() - 127.5) / 127.5


def draw_point_maps(points: Tensor, size: int) -> Tensor:
    """Gaussians of 1.5 crop pixels, snapped to a pixel; cell i is the mean of pixels 4i + 1 and 4i + 2."""
    points = points.clamp(0, size - 1).mT.contiguous()[:, :, None]  # (B, 2, 1, P): P innermost, as in the network
    low, high = (points - 4.5).trunc(), (points + 5.5).trunc()
    pixels = torch.arange(size, device=points.device)[:, None]
    profile = torch.exp(-((pixels - low - 5).square() / (2 * 1.5**2)).clamp(max=50))
    profile = profile * ((low <= pixels) & (pixels < high))  # (B, 2, S, P)
    along_x, along_y = ((profile[:, :, 1::4] + profile[:, :, 2::4]) / 2).unbind(1)
    return (along_y[:, :, None] * along_x[:, None]).permute(0, 3, 1, 2)  # (B, P, H, W)


def trace_spline(knots: Tensor, closed: bool) -> Tensor:
    """(B, N + 1, 2) -> (B, 5N + 1, 2) along the cubic spline by chord length: periodic if closed, else not-a-knot."""
    chords = knots.diff(dim=1)  # (B, N, 2)
    lengths = chords.norm(dim=2, keepdim=True)
    count, bends = chords.shape[1], torch.zeros_like(knots)  # second derivatives; zero gives straight lines
    if count >= 3:
        fits = lengths.amin(1, keepdim=True) > 1e-4  # no spline passes through coinciding points
        lengths = torch.where(fits, lengths, 1)
        # Row i asks for equal slopes on both sides of knot i, which lies between segments i - 1 and i.
        unit = torch.eye(count, count + (not closed), device=knots.device)
        previous, following, before = unit.roll(-1, 1), unit.roll(1, 1), lengths.roll(1, 1)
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
    side, cell = 2 * size, (around / 16).floor()
    within = around - 16 * cell - 4
    dx2, dy2 = torch.where((within >= 0) & (within < 8), (around - pen).square(), torch.inf).unbind(1)
    x, y = (8 * cell + within).long().unbind(1)
    inked = (side * y[:, :, None] + (x[:, None] + 1)).mul_(dy2[:, :, None] + dx2[:, None] <= 2.5**2)  # 0 is a bin
    canvas = torch.zeros(len(line), 1 + side * side, dtype=torch.uint8, device=line.device)
    canvas = canvas.scatter_(1, inked.flatten(1), 1)[:, 1:].unflatten(1, (size // 4, 8, size // 4, 8))
    return canvas.sum(2, dtype=torch.uint8).sum(3) / 64


def draw_targets(points: Tensor, cfg: Config) -> dict[str, Tensor]:
    """From (B, P, 2) crop pixels: `labels` (B, P, 2) and, for attention, `point` (B, P, H, W), `edge` (B, E, H, W)."""
    size = cfg.input_size
    targets = {"labels": ((2 * points + 1) / size - 1).clamp(-1, 1)}
    if cfg.attention:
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
# Model


class Residual(nn.Module):
    """A pre-activation bottleneck."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        middle = outputs // 2
        self.norm1, self.conv1 = nn.BatchNorm2d(inputs), nn.Conv2d(inputs, middle, 1)
        self.norm2, self.conv2 = nn.BatchNorm2d(middle), nn.Conv2d(middle, middle, 3, padding=1)
        self.norm3, self.conv3 = nn.BatchNorm2d(middle), nn.Conv2d(middle, outputs, 1)
        self.skip = nn.Identity() if inputs == outputs else nn.Conv2d(inputs, outputs, 1)

    @common.compiled
    def forward(self, x: Tensor) -> Tensor:
        y = self.conv1(self.norm1(x).relu_())
        y = self.conv2(self.norm2(y).relu_())
        return self.conv3(self.norm3(y).relu_()).add_(self.skip(x))


class Hourglass(nn.Module):
    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.across, self.down, self.up = (Residual(width, width) for _ in range(3))
        self.inner = Hourglass(width, depth - 1) if depth > 1 else Residual(width, width)

    def forward(self, x: Tensor) -> Tensor:
        coarse = self.up(self.inner(self.down(F.max_pool2d(x, 2))))
        return self.across(x).add_(F.interpolate(coarse, scale_factor=2))


class CoordConv(nn.Conv2d):
    """A convolution that also sees row, column and radius, and, if `gated`, row and column where a gate is open."""

    planes: Tensor

    def __init__(self, inputs: int, outputs: int, size: int, enabled: bool, gated: bool = False, **shape: Any) -> None:
        super().__init__(inputs + enabled * (3 + 2 * gated), outputs, **shape)
        row, column = torch.meshgrid(2 * [torch.linspace(-1, 1, size)], indexing="ij")
        planes = torch.stack([row, column, row.hypot(column) / math.sqrt(2)])[None]
        self.register_buffer("planes", planes if enabled else None, persistent=False)

    def forward(self, x: Tensor, gate: Tensor | None = None) -> Tensor:
        if self.planes is None:
            return super().forward(x)
        planes = self.planes.expand(len(x), -1, -1, -1)
        if gate is not None:
            planes = torch.cat([planes, planes[:, :2] * gate], 1)
        layout = torch.contiguous_format if x.is_contiguous() else torch.channels_last  # or cat would drop it
        return super().forward(torch.cat([x, planes.to(x.dtype).contiguous(memory_format=layout)], 1))


def side_by_side(convs: Collection[Any], x: Tensor) -> Sequence[Tensor]:
    """[conv(x) for conv in convs], for 1 x 1 convolutions, in one pass over x."""
    weight, bias = torch.cat([conv.weight for conv in convs]), torch.cat([conv.bias for conv in convs])
    return F.conv2d(x, weight, bias).split([conv.out_channels for conv in convs], 1)


def summed(convs: Collection[Any], inputs: list[Tensor]) -> Tensor:
    """sum(conv(x) for conv, x in zip(convs, inputs)), for 1 x 1 convolutions, in one pass over the output."""
    weight, bias = torch.cat([conv.weight for conv in convs], 1), torch.stack([conv.bias for conv in convs]).sum(0)
    return F.conv2d(torch.cat(inputs, 1), weight, bias)


class Stack(nn.Module):
    """One hourglass, its maps, and the convolutions that feed both back into the stream."""

    on_edge: Tensor

    def __init__(self, cfg: Config, first: bool, last: bool) -> None:
        super().__init__()
        width = cfg.width
        self.entry = CoordConv(width, width, cfg.input_size // 4, cfg.coordinates, gated=not first, kernel_size=1)
        self.hourglass, self.refine = Hourglass(width, cfg.depth), Residual(width, width)
        self.conv, self.norm = nn.Conv2d(width, width, 1), nn.BatchNorm2d(width)
        channels = {"heat": cfg.points, "point": cfg.points * cfg.attention, "edge": len(cfg.edges) * cfg.attention}
        self.heads = nn.ModuleDict({name: nn.Conv2d(width, count, 1) for name, count in channels.items() if count})
        merged = {} if last else {"features": width, **channels}
        self.merges = nn.ModuleDict({name: nn.Conv2d(count, width, 1) for name, count in merged.items() if count})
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
            # Instance norm, in the kernel that keeps the layout. On a CPU it is imprecise unless fed centred maps.
            heat = F.group_norm(heat - heat.detach().mean((2, 3), keepdim=True), heat.shape[1]).relu_()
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
        self.cfg, quarter, half = cfg, cfg.width // 4, cfg.width // 2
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
        x, gate, outputs = self.stem(images), None, []
        for stack in self.stacks:
            x, maps = stack(x, gate)
            gate = maps["heat"][:, -1:] > 0.05  # the last landmark's map alone, as in the released weights
            outputs.append(maps)
        return outputs


# ---------------------------------------------------------------------------------------------------------------------
# Weights

# The authors' names -> ours, applied in this order.
RENAMES = [
    (r"^pre\.0\.conv", "stem.0"),
    (r"^pre\.0\.bn", "stem.1"),
    (r"^pre\.(\d)", lambda match: f"stem.{int(match[1]) + 2}"),
    (r"\.conv\.(weight|bias)$", r".\1"),
    (r"^hgs\.(\d+)\.coordconv", r"stacks.\1.entry"),
    (r"^hgs\.(\d+)", r"stacks.\1.hourglass"),
    (r"^features\.(\d+)\.0", r"stacks.\1.refine"),
    (r"^features\.(\d+)\.1\.bn", r"stacks.\1.norm"),
    (r"^features\.(\d+)\.1", r"stacks.\1.conv"),
    (r"^out_(heat|point|edge)maps\.(\d+)", r"stacks.\2.heads.\1"),
    (r"^merge_(heat|point|edge|features)(?:maps)?\.(\d+)", r"stacks.\2.merges.\1"),
    (r"\bup1\b", "across"),
    (r"\blow1\b", "down"),
    (r"\blow2\b", "inner"),
    (r"\blow3\b", "up"),
    (r"\bbn(\d)", r"norm\1"),
    (r"\bskip_layer\b", "skip"),
]


def is_authors(state: dict[str, Tensor]) -> bool:
    return "pre.0.conv.weight" in state


def load_model(cfg: Config, checkpoint: Mapping[str, Any], source: object) -> StackedHourglass:
    """From our checkpoint or the authors'."""
    model, state = StackedHourglass(cfg), common.find_weights(checkpoint, "net" if "net" in checkpoint else "model")
    if is_authors(state):
        # The authors store the edges as a layer, and give every block a skip convolution that only two of them use.
        if "e2h_transform.weight" in state:
            same = torch.equal(state["e2h_transform.weight"].float(), edge_membership(cfg))
            require(same, f"{source}: these weights were trained with other points or edges than the config's")
        unused = re.compile(r"e2h_transform\.|(?!pre\.[14]\.).*\.skip_layer\.")
        state = {common.rename(name, RENAMES): tensor for name, tensor in state.items() if not unused.match(name)}
    common.load_weights(model, state, source)
    return model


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
    xx, yy = (columns * dx * dx).sum(2), (rows * dy * dy).sum(2)
    xy = ((rows_x - mean[..., :1] * rows) * dy).sum(2)
    v1, v2 = rows.sum(2) / mass + 1e-5, (maps * maps).sum((2, 3)) / mass**2 + 1e-5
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
    """
    mean, covariance = map_moments(maps)
    variances, cos, sin = principal_axes(covariance)
    dx, dy = (labels - mean).unbind(2)
    errors, deviations = torch.stack([dx * cos + dy * sin, dy * cos - dx * sin], 2), (variances + 1e-5).sqrt()
    if version == 1:
        fit = distance(errors / deviations, kind)
    else:
        fit = (distance(errors[..., None], kind) / deviations).sum(2)
    return (fit + weight * variances.sum(2)).mean()


class AWing(torch.autograd.Function):
    """Adaptive wing loss with omega 14, theta 0.5 and epsilon 1 (Wang, Bo and Fuxin, ICCV 2019).

    Past theta it goes on with the slope that it has there, so the value needs the gradient anyway. Handing that to
    autograd saves most of the passes over the largest fp32 tensors of the step.
    """

    @staticmethod
    def forward(ctx: Any, prediction: Tensor, target: Tensor, exponent: Tensor, weight: Tensor) -> Tensor:
        error = prediction - target
        size = error.abs()
        near = size.clamp(1e-12, 0.5)
        power = near.log().mul_(exponent).exp_()
        total = 1 + power
        slope = power.mul_(exponent).div_(total).div_(near).mul_(weight)
        loss = total.log_().mul_(weight).addcmul_(slope, size.sub_(near))
        ctx.save_for_backward(slope.mul_(error.sign_()))
        return 14 * loss.mean()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        (slope,) = ctx.saved_tensors
        return slope * (14 * gradient / slope.numel()), None, None, None


@common.compiled
def awing_losses(predictions: Sequence[Tensor], target: Tensor) -> list[Tensor]:
    """The loss of each prediction against one (B, C, H, W) target. Cells on or next to its peaks count 11 times."""
    peak = F.pad(target >= 0.2, (1, 1, 1, 1))
    peak = peak[:, :, :-2] | peak[:, :, 1:-1] | peak[:, :, 2:]  # a 3 x 3 dilation, without pooling's indices
    peak = peak[..., :-2] | peak[..., 1:-1] | peak[..., 2:]
    exponent, weight = 2.1 - target, peak.float().mul_(10).add_(1)
    return [AWing.apply(prediction, target, exponent, weight) for prediction in predictions]


@common.compiled
def landmark_loss(maps: Tensor, labels: Tensor, cfg: Config) -> Tensor:
    if cfg.loss == "star_v1" or cfg.loss == "star_v2":
        return star_loss(maps, labels, cfg.star_distance, cfg.star_weight, version=int(cfg.loss[-1]))
    return distance(labels - map_moments(maps)[0], cfg.loss).mean()


def compute_losses(outputs: Sequence[dict[str, Tensor]], targets: dict[str, Tensor], cfg: Config) -> dict[str, Tensor]:
    """`loss` and the parts that sum to it. Each stack counts half as much as the next."""
    parts = {"landmark": [landmark_loss(maps["fused"], targets["labels"], cfg) for maps in outputs]}
    for name in ("point", "edge"):
        if name in targets:
            parts[name] = [cfg.awing_weight * x for x in awing_losses([maps[name] for maps in outputs], targets[name])]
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
    """Each face's NME as a fraction, against its points as given, also where they lie outside the crop."""
    truth = np.stack([face.points for face in faces])
    return np.linalg.norm(predicted - truth, axis=2).mean(1) / error_units(faces, cfg)


def summarise(errors: np.ndarray, threshold: float) -> dict[str, float]:
    return {
        "nme": 100 * float(errors.mean()),
        "fr": 100 * (1 - float((errors <= threshold).mean())),
        "auc": float(np.maximum(0, 1 - errors / threshold).mean()),  # the exact area under the error curve
    }


@torch.no_grad()
def locate(model: nn.Module, crops: Tensor) -> tuple[Tensor, Tensor]:
    """Landmarks (B, P, 2) and their covariances (B, P, 2, 2), in label units."""
    return map_moments(model.eval()(network_input(crops))[-1]["fused"])


def in_photo(labels: Tensor, boxes: np.ndarray) -> np.ndarray:
    """(..., P, 2) in the pixels of the photos that the crops' boxes (..., 3) refer to."""
    return boxes[..., None, :2] + boxes[..., None, 2:] / 2 * labels.cpu().numpy()


def evaluate(run: common.Run[Config], model: StackedHourglass, tests: Sequence[Face]) -> dict[str, float]:
    """Score all the faces and each subset, and draw some."""
    cfg, boxes = run.cfg, np.stack([face.box for face in tests])
    with run.scoring():
        own = [locate(model, crops)[0] for crops, _ in run.test_batches(FaceCrops(tests, cfg))]
    predicted = in_photo(common.gather_rows(own), boxes)
    errors = face_errors(predicted, tests, cfg)
    scores = summarise(errors, cfg.failure_threshold) | {"faces": len(tests)}
    for subset in sorted({name for face in tests for name in face.subsets}):
        among = errors[[subset in face.subsets for face in tests]]
        summary = summarise(among, cfg.failure_threshold) | {"faces": len(among)}
        scores |= {f"{name}_{subset}": value for name, value in summary.items()}
    if common.is_main_process():
        common.write_image(run.output / "evaluation.png", draw_evaluation(tests, predicted, cfg))
    return scores


# ---------------------------------------------------------------------------------------------------------------------
# Pictures and prediction


def draw_dots(draw: ImageDraw.ImageDraw, points: np.ndarray, colour: str, radius: float) -> None:
    for x, y in points:
        draw.ellipse((x - radius, y - radius, x + radius, y + radius), fill=colour)


def draw_evaluation(faces: Sequence[Face], predicted: np.ndarray, cfg: Config, tile: int = 256) -> Image.Image:
    """A row of faces from the best to the 90th percentile, above a row of the worst. Truth is green."""
    errors = face_errors(predicted, faces, cfg)
    ranked, columns = errors.argsort(), min(6, len(faces))
    rows = {"typical": ranked[np.linspace(0, 0.9 * len(faces), columns).astype(int)], "worst": ranked[::-1][:columns]}
    sheet = Image.new("RGB", (columns * tile, 2 * tile))
    for row, (title, indices) in enumerate(rows.items()):
        for column, index in enumerate(indices):
            face = faces[index]
            matrix = crop_matrix(face.box, tile, zoom=0.8)
            picture = Image.fromarray(warp(face.photo(), matrix, tile))
            draw = ImageDraw.Draw(picture)
            truth, guess = move_points(face.points, matrix), move_points(predicted[index], matrix)
            for start, end in zip(truth, guess, strict=True):
                draw.line([*start, *end], fill="yellow")
            draw_dots(draw, truth, "lime", 1.5)
            draw_dots(draw, guess, "red", 1.5)
            name = face.path.name if face.mat_index is None else f"face {face.mat_index}"
            draw.rectangle((0, 0, tile, 15), fill="black")
            draw.text((3, 1), f"{title}  NME {errors[index]:.1%}  {name}", fill="white")
            sheet.paste(picture, (column * tile, row * tile))
    return sheet


def draw_overlay(photo: Image.Image, points: np.ndarray, uncertainty: np.ndarray, cfg: Config) -> Image.Image:
    """The photo, enlarged if small, with edges and points: from green, this face's surest, to red, its least sure."""
    zoom = max(1, 768 // max(photo.size))
    picture = photo.resize((zoom * photo.width, zoom * photo.height))
    draw, points = ImageDraw.Draw(picture), zoom * (points + 0.5) - 0.5
    stroke = max(1, round(bounding_square(points)[2] / 400))
    for edge in cfg.edges:
        draw.line(points[edge].ravel().tolist(), fill="white", width=stroke)
    hues = np.interp(uncertainty, (uncertainty.min(), uncertainty.max()), (120, 0))
    for point, hue in zip(points, hues, strict=True):
        draw_dots(draw, point[None], f"hsl({hue:.0f}, 100%, 50%)", 3 * stroke)
    return picture


def align(
    model: StackedHourglass, photo: Image.Image, box: np.ndarray, recrops: int = 30
) -> tuple[np.ndarray, np.ndarray, bool]:
    """Landmarks, covariances, and whether the crop settled, from `box` and up to `recrops` squares around them."""
    device, size = next(model.parameters()).device, model.cfg.input_size
    # No landmark can lie outside its crop, so the training crop's rule shrinks a loose box but never widens a tight
    # one. A margin does, but lets a loose box run away. So settle without, then with, then without again.
    margins = [1, 1.06, 1]
    for _ in range(recrops + 1):
        crop = torch.from_numpy(warp(photo, crop_matrix(box, size), size)).to(device)
        (labels,), (spread,) = locate(model, crop[None])
        points, covariance = in_photo(common.require_finite(labels), box), (box[2] / 2) ** 2 * spread.cpu().numpy()
        square = bounding_square(points)
        if np.abs(square * (1, 1, margins[0]) - box).max() <= max(0.02 * box[2], 2):
            margins.pop(0)
        if not margins:
            break
        box = square * (1, 1, margins[0])
    return points, covariance, not margins


def predict(run: common.Run[Config], args: argparse.Namespace) -> None:
    """Write predictions.json and an overlay for each photo."""
    files, corners = args.predict, args.box or [None]
    require(len(corners) in (1, len(files)), f"--box: give one for all {len(files)} photos, or one for each")
    require(args.recrops >= 0, "--recrops: expected at least 0")
    if not common.is_main_process():
        return
    model, results = build_model(run), []
    for number, path in enumerate(files):
        photo = common.read_image(path)
        x0, y0, x1, y1 = corners[number % len(corners)] or (-0.5, -0.5, photo.width - 0.5, photo.height - 0.5)
        overlaps = max(x0, 0) < min(x1, photo.width) and max(y0, 0) < min(y1, photo.height)
        is_box = overlaps and math.isfinite(x0 + y0 + x1 + y1)
        require(is_box, f"--box: expected left, top, right, bottom of a face in {path}, which measures {photo.size}")
        box = np.array([(x0 + x1) / 2, (y0 + y1) / 2, max(x1 - x0, y1 - y0)])
        with run.scoring():
            points, covariance, settled = align(model, photo, box, args.recrops)
        uncertainty = np.linalg.det(covariance).clip(0) ** 0.25  # pixels: the geometric mean of the map's two sigmas
        overlay = run.picture_path("landmarks", number, path)
        common.write_image(overlay, draw_overlay(photo, points, uncertainty, run.cfg))
        print0(f"{path} -> {overlay}" + ("" if settled or not args.recrops else " (did not settle: try a --box)"))
        results.append(
            {
                "file": str(path),
                "landmarks": points.tolist(),
                "uncertainty": uncertainty.tolist(),
                "covariance": covariance.tolist(),
                "settled": settled,
                "overlay": str(overlay),
            }
        )
    run.write_predictions(results)


# ---------------------------------------------------------------------------------------------------------------------
# Training


def build_optimizer(model: StackedHourglass, cfg: Config) -> torch.optim.Optimizer:
    shared: dict[str, Any] = {"params": model.parameters(), "lr": cfg.lr, "weight_decay": cfg.weight_decay}
    if cfg.optimizer == "adam":
        return torch.optim.Adam(**shared, betas=(cfg.momentum, cfg.beta2), fused=True)
    if cfg.optimizer == "sgd":
        return torch.optim.SGD(**shared, momentum=cfg.momentum, fused=True)
    return torch.optim.RMSprop(**shared, momentum=cfg.momentum, alpha=cfg.beta2, foreach=True)


def learning_rate(step: int, order: common.Order, cfg: Config) -> float:
    return cfg.lr * cfg.lr_drop ** sum(step // order.steps_per_epoch >= milestone for milestone in cfg.milestones)


def train_step(
    updater: common.Updater, batch: Sequence[common.MicroBatch], lr: float, cfg: Config, log: common.MetricLogger
) -> None:
    """One optimizer step. Read no tensor's value in here: that would make the host wait for the GPU."""
    for micro in updater.accumulate(batch):
        crops, points = micro.tensors
        targets = draw_targets(points, cfg)
        with common.autocast(updater.device, updater.dtype):
            outputs = updater.forward(network_input(crops))
        losses = compute_losses(outputs, targets, cfg)
        del outputs, targets  # so that backward can free the maps as it goes
        updater.backward(losses["loss"], micro.share)
        log.update(n=micro.size, **losses)
    log.update(lr=lr, grad_norm=updater.step(lr))


def train(run: common.Run[Config]) -> None:
    cfg, model = run.cfg, build_model(run)
    dataset, tests = FaceCrops(read_faces(cfg, "train"), cfg, cfg.augment), read_faces(cfg, "test")
    error_units(tests, cfg)  # refuses now what would fail after the first epoch
    if cfg.sync_bn and run.device.type == "cuda" and common.get_world_size() > 1:
        model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
    ema = common.EMA(model, 0.5 ** (min(cfg.batch_size, len(dataset)) / cfg.ema_half_life)) if cfg.ema else None
    updater = common.Updater(model, build_optimizer(model, cfg), run.dtype, cfg.max_grad_norm, cfg.compile)
    progress = common.Progress(run, dataset, model, updater, ema)
    single = cfg.input_size == 4 * 2**cfg.depth and any(len(part) < 2 for part in progress.order.parts)
    require(not single, "depth: BatchNorm cannot train on the 1 x 1 maps of a single face; lower depth, or batch more")
    for _ in progress.epochs():
        model.train()
        for batch in progress.steps():
            train_step(updater, batch, learning_rate(progress.step, progress.order, cfg), cfg, progress.log)
            if ema:
                ema.update()
        if progress.evaluation_due():
            scores = {prefix: evaluate(run, scored, tests) for prefix, scored in progress.scored.items()}
            progress.record(scores, lowest=HEADLINES)


def score(run: common.Run[Config]) -> None:
    """Of our checkpoints, the average and the live weights."""
    cfg, checkpoint = run.cfg, run.checkpoint
    models = {"ema_": build_model(run, {"model": checkpoint["ema"]})} if "ema" in checkpoint else {}
    models[""] = build_model(run, checkpoint)
    tests = read_faces(cfg, "test", hold_out=run.weights_saw_data())  # never score the part that they trained on
    if cfg.authors_offset and is_authors(common.find_weights(checkpoint, "net")):
        print0(f"the authors' weights learned labels that are off by {cfg.authors_offset:+g} px; scoring against those")
        tests = [face.shifted(cfg.authors_offset) for face in tests]
    run.describe()
    scores = {prefix + k: v for prefix, model in models.items() for k, v in evaluate(run, model, tests).items()}
    columns = [prefix + name for prefix in sorted(models) for name in HEADLINES[0]]
    print0(f"{'':14}{'faces':>6}" + "".join(f"{name:>9}" for name in columns))
    for suffix in (key.removeprefix("faces") for key in scores if key.startswith("faces")):
        cells = "".join(f"{scores[name + suffix]:9.3f}" for name in columns)
        print0(f"{suffix[1:] or 'all':14}{scores['faces' + suffix]:6}{cells}")
    run.write_metrics(scores)
    print0(f"scored {run.weights}; metrics.json and evaluation.png are in {run.output}")


def build_model(run: common.Run[Config], checkpoint: Mapping[str, Any] | None = None) -> StackedHourglass:
    """On the device: this launch's weights, or new ones."""
    cfg, checkpoint = run.cfg, checkpoint or run.chosen_checkpoint()
    if not run.training:
        run.require_as_trained("input_size", "edges")  # no tensor's shape would give these away
    model = load_model(cfg, checkpoint, run.weights) if run.weights else StackedHourglass(cfg)
    return model.to(run.device, memory_format=torch.channels_last)  # type: ignore[call-overload]


def load(weights: str | Path, config: str | Path = "", *opts: str) -> StackedHourglass:
    """A trained model for a notebook, on the CPU. The authors' weights need their `config`."""
    return build_model(common.Run.for_loading(Config, weights, config, opts)).eval()


def main(argv: Sequence[str] | None = None) -> None:
    parser = common.argument_parser(Config, __doc__)
    box_help = "for --predict: the face, in pixels; once, or once per photo (default: the whole photo)"
    parser.add_argument("--box", type=float, nargs=4, action="append", metavar=("X0", "Y0", "X1", "Y1"), help=box_help)
    parser.add_argument("--recrops", type=int, default=30, metavar="N", help="for --predict: the most new crops to try")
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
