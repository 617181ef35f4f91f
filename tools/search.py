"""Rank a folder of photos and videos by a sentence, or by an example.

  python -m tools.search --weights microsoft/xclip-base-patch32 --gallery videos/ --query "a person blowing glass"
  python -m tools.search --weights runs/groupvit_reid/last.pt --gallery people/ --query "a red coat" example.jpg

The embeddings stay in --output, so a second search encodes only new or changed files. Manual: docs/tools.md.
"""

import argparse
import functools
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

import common
from common import print0
from formats import galleries, video_parts
from formats.errors import UserError, as_user_error, preview, require
from formats.files import write_json, write_text
from formats.images import write_image
from formats.resizing import centre_crop
from formats.samples import Photo
from formats.video_parts import Part
from formats.video_results import mean_feature
from formats.videos import is_film, spaced_frames
from tools.weights import read_spec


class Encoder(NamedTuple):
    """One model's way into the space of its embeddings."""

    name: str  # differs wherever the files' embeddings would
    crop: Callable[[Image.Image], np.ndarray]  # a photo -> (H, W, 3)
    read_video: Callable[[int, Path], Iterator[Part]]
    embed_views: Callable[[Tensor], Tensor]  # (B, V, T, 3, H, W) uint8 -> (B, D)
    embed_text: Callable[[str], Tensor]  # -> (D,)
    batch_size: int  # of videos


def name_of(towers: Sequence[nn.Module], settings: object) -> str:
    checksum = 0
    for tower in towers:
        for tensor in tower.state_dict().values():
            checksum = zlib.crc32(tensor.cpu().contiguous().numpy().data, checksum)
    return f"{checksum:08x} {settings}"


def groupvit_encoder(script: Any, model: Any) -> Encoder:
    height, width = size = model.cfg.image_size
    model.templates["query"] = ["{}"]

    def crop(photo: Image.Image) -> np.ndarray:
        if size == model.cfg.person_size:  # as person search is scored
            return np.array(photo.resize((width, height), Image.Resampling.BILINEAR))
        return centre_crop(photo, size)

    def crop_frames(frames: Tensor) -> Tensor:
        pictures = (Image.fromarray(frame.permute(1, 2, 0).numpy()) for frame in frames[0])
        return torch.from_numpy(np.stack(list(map(crop, pictures)))).permute(0, 3, 1, 2)[None]

    def read_video(number: int, path: Path) -> Iterator[Part]:
        choose = lambda count: spaced_frames(count, 4, 0.5)[None]  # noqa: E731
        return video_parts.read_parts(number, path, 10, choose, max(size), crop_frames)

    def embed_views(views: Tensor) -> Tensor:
        frames = model.embed_images(script.normalise(views.flatten(0, 2).permute(0, 2, 3, 1)))
        return F.normalize(F.normalize(frames).unflatten(0, (len(views), -1)).mean(1))

    name = name_of([model.encoders.image, model.head.image], (size, size == model.cfg.person_size))
    return Encoder(name, crop, read_video, embed_views, lambda text: model.embed_classes([text], "query")[0], 8)


def video_encoder(script: Any, model: Any) -> Encoder:
    cfg = model.cfg
    model.templates = ["{}." if cfg.has_prompts else "{}"]
    classify = script.classifier(model, [])
    if cfg.method == "tc_clip":
        print0(
            "tc_clip adapts a text to each video, which stored embeddings rule out; its prompts are used as they are"
        )

    def embed_text(text: str) -> Tensor:
        texts = model.class_texts([text])
        encoded = model.encode_texts(texts)
        return (
            script.class_features(model.text.finish(encoded, texts), texts.order)[0]
            if encoded.ndim == 3
            else encoded[0]
        )

    def read_video(number: int, path: Path) -> Iterator[Part]:
        return script.TestViews({number: path}, cfg, model.input_size).parts(number)

    keys = {
        key: getattr(cfg, key) for key in ("test_clips", "test_crops", "segment_seconds", *sorted(cfg.model_keys()))
    }
    name = name_of([model.image], (keys, model.sizes.architecture[:5]))
    crop = functools.partial(centre_crop, size=(model.input_size, model.input_size))
    return Encoder(name, crop, read_video, lambda views: classify(views)[1], embed_text, cfg.videos_at_once)


def embed_files(
    encoder: Encoder, paths: Sequence[Path], device: torch.device, workers: int
) -> Iterator[tuple[int, Any]]:
    """Each file's number, with its embedding, or with the reason why it cannot be read."""

    def read(number: int) -> Iterator[Part]:
        if is_film(paths[number]):
            yield from encoder.read_video(number, paths[number])
            return
        try:
            pixels = torch.tensor(encoder.crop(Photo(paths[number]).read()))
            yield Part(number, views=pixels.permute(2, 0, 1)[None, None])
        except UserError as error:
            yield Part(number, error=str(error))

    def embed(views: Tensor) -> tuple[Tensor, Tensor]:
        features = common.require_finite(encoder.embed_views(views.to(device)))
        return features[:, :0], features

    for are_videos, size in ((False, 32), (True, encoder.batch_size)):  # the two differ in shape
        numbers = [number for number, path in enumerate(paths) if is_film(path) == are_videos]
        for parts in video_parts.score_videos(common.load_stream(read, numbers, workers), embed, size):
            yield parts[0].video, parts[0].error or mean_feature(np.stack([part.features for part in parts]))


def update(
    store: galleries.Store, gallery: Path, embed: Callable[[Sequence[Path]], Iterator[tuple[int, Any]]]
) -> list[str]:
    """Encode what the store lacks. Returns why some files could not be read."""
    names = store.missing()
    print0(f"{gallery}: {len(store.files)} files are encoded already, and {len(names)} are new or changed")
    rows = {}
    unreadable = []
    try:
        for number, result in common.progress_bar(embed([gallery / name for name in names]), total=len(names)):
            if isinstance(result, str):
                unreadable.append(result)
            else:
                rows[names[number]] = result
    finally:
        store.add(rows)  # also after Ctrl-C
    return sorted(unreadable)


def rank(store: galleries.Store, gallery: Path, query: np.ndarray, top: int) -> list[dict[str, Any]]:
    scores = store.rows @ query
    best = np.argsort(-scores, kind="stable")[:top]
    return [{"file": str(gallery / store.files[index]), "score": round(float(scores[index]), 6)} for index in best]


def search(args: argparse.Namespace, encoder: Encoder, device: torch.device, workers: int) -> list[Mapping[str, Any]]:
    embed = functools.partial(embed_files, encoder, device=device, workers=workers)
    queries = []
    for text in args.query:  # first, so that a mistake in one costs no time
        is_example = text.lower().endswith(galleries.MEDIA_SUFFIXES)
        queries.append(
            next(embed([Path(text)], workers=0))[1] if is_example else encoder.embed_text(text).cpu().numpy()
        )
        require(not isinstance(queries[-1], str), f"--query: {queries[-1]}")
    store = galleries.Store(args.output, encoder.name, galleries.list_gallery(args.gallery, without=args.output))
    unreadable = update(store, args.gallery, embed)
    (args.output / "unreadable.txt").unlink(missing_ok=True)
    if unreadable:
        write_text(args.output / "unreadable.txt", "\n".join(unreadable) + "\n")
        print0(f"{len(unreadable)} files cannot be read; unreadable.txt names them all: {preview(unreadable)}")
    require(store.files, f"--gallery: none of the files in {args.gallery} can be read")
    ranked = (rank(store, args.gallery, query, args.top) for query in queries)
    return [{"query": text, "results": results} for text, results in zip(args.query, ranked, strict=True)]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        "python -m tools.search", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--weights", required=True, help="a GroupViT or video checkpoint, or any CLIP or SigLIP")
    add("--gallery", type=Path, required=True, metavar="DIR", help="photos and videos, at any depth")
    add("--query", nargs="+", action="extend", required=True, metavar="TEXT", help="sentences, or photos or videos")
    add("--top", type=int, default=10, metavar="K", help="results for each query (default: 10)")
    add("--output", type=Path, default=Path("runs/search"), metavar="DIR", help="default: runs/search")
    add("--config", default="", metavar="FILE", help="for the authors' checkpoints: their recipe")
    add("--opts", nargs="+", action="extend", default=[], metavar="KEY=VALUE", help="override config keys")
    args = parser.parse_args(argv)
    require(args.top > 0, "--top: expected at least 1")
    require(all(text.strip() for text in args.query), "--query: a sentence is empty")
    require(args.gallery.is_dir(), f"--gallery: {args.gallery} is not a folder")
    with as_user_error(args.output, OSError):
        args.output.mkdir(parents=True, exist_ok=True)
    script, spec = read_spec(args.weights, args.config, args.opts, tasks=("groupvit", "video_clip"))
    device = common.choose_device(spec.cfg.device, common.Launch())
    cpus = common.tune_process(device, spec.cfg.precision)
    model = script.build_model(spec).to(device).eval()
    with common.scoring(device, torch.float32):  # so that stored embeddings do not depend on the device
        encoder = (groupvit_encoder if script.__name__ == "train_groupvit" else video_encoder)(script, model)
        results = search(args, encoder, device, common.count_workers(spec.cfg, device, cpus))
    write_json(args.output / "results.json", results)
    write_image(args.output / "results.png", galleries.draw_sheet(results))
    for result in results:
        print0(
            "\n".join([result["query"], *(f"  {row['score']:.3f}  {row['file']}" for row in result["results"][:10])])
        )
    print0(f"wrote results.json and results.png in {args.output}")


if __name__ == "__main__":
    with common.exit_on_user_error():
        main()
