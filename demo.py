"""Draw a small dataset in a task's real file formats, then train on it. Needs no network and no GPU.

python demo.py star
python demo.py video_clip
python demo.py groupvit
python demo.py visdial
"""

import argparse
import io
import itertools
import json
import shlex
import shutil
import subprocess
import sys
import tarfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml
from PIL import Image, ImageDraw, ImageFilter
from torch import Tensor

import common
from formats.errors import import_optional
from formats.files import CONFIGS
from formats.logs import read_log

Colour = tuple[int, ...]


def arc(centre: tuple[float, float], radii: tuple[float, float], count: int, turns: float = 1) -> np.ndarray:
    """Points of an ellipse from its left end, clockwise on the screen."""
    angles = np.pi + 2 * np.pi * turns * np.linspace(0, 1, count, endpoint=turns != 1)
    return np.column_stack([np.cos(angles), np.sin(angles)]) * radii + centre


def face_shape(random: np.random.Generator, yaw: float) -> np.ndarray:
    """WFLW's 98 points for one face, about 2 wide, with y downwards."""
    vary = random.uniform
    eye_x, eye_y = vary(0.36, 0.48), vary(-0.36, -0.24)
    eye_size = vary(0.15, 0.21), vary(0.05, 0.11)
    brow_y = eye_y - vary(0.16, 0.28)
    brow_size = vary(0.2, 0.27), vary(0.04, 0.12)
    nose_y = vary(0.12, 0.28)
    nose_width = vary(0.13, 0.22)
    mouth_y = nose_y + vary(0.3, 0.38)
    mouth_width = vary(0.24, 0.42)
    gap = vary(0.01, 0.12)
    left_brow, right_brow = (arc((x, brow_y), brow_size, 5, 0.5) for x in (-eye_x, eye_x))
    lips = np.vstack([arc((0, mouth_y), (mouth_width, gap + 0.07), 12), arc((0, mouth_y), (0.8 * mouth_width, gap), 8)])
    lips[:, 1] -= vary(-0.4, 0.9) * lips[:, 0] ** 2  # the smile
    nostrils = np.linspace(-1, 1, 5)
    points = np.vstack(
        [
            arc((0, -0.3), (vary(0.85, 1.05), vary(1.3, 1.5)), 33, -0.5),
            left_brow,
            left_brow[:0:-1] + (0, 0.07),
            right_brow,
            right_brow[-2::-1] + (0, 0.07),
            np.linspace((0, eye_y), (0, nose_y - 0.08), 4),
            np.column_stack([nose_width * nostrils, nose_y + 0.05 * (1 - nostrils**2)]),
            arc((-eye_x, eye_y), eye_size, 8),
            arc((eye_x, eye_y), eye_size, 8),
            lips,
            np.array([(-eye_x, eye_y), (eye_x, eye_y)]) + (vary(-0.06, 0.06), 0),
        ]
    )
    depth = np.r_[np.zeros(33), np.full(65, 0.5)]
    depth[51:60] += (0.05, 0.15, 0.25, 0.35, 0.1, 0.15, 0.2, 0.15, 0.1)
    points[:, 0] += depth * yaw
    return points


def draw_face(random: np.random.Generator, size: int = 144) -> tuple[Image.Image, np.ndarray, np.ndarray]:
    """A photo, its 98 points, and WFLW's six flags."""
    flags = random.random(6) < 0.15
    turned, _, dim, makeup, occluded, blurred = flags
    shape = face_shape(random, yaw=random.uniform(-1, 1) * (0.6 if turned else 0.25))
    flags[1] = shape[94, 1] - shape[90, 1] > 0.2  # expression: an open mouth
    roll = random.normal(0, 0.2)
    scale = size * random.uniform(0.25, 0.32)
    pose = scale * np.array([[np.cos(roll), np.sin(roll)], [-np.sin(roll), np.cos(roll)]])
    centre = size * random.uniform(0.46, 0.54, 2)

    def colour(low: Colour | int, high: Colour | int) -> Colour:
        return tuple(random.integers(low, high, 3).tolist())

    def canvas(points: np.ndarray) -> list[float]:  # drawn at twice the size, for smooth outlines
        return (2 * (points @ pose + centre) + 0.5).ravel().tolist()

    photo = Image.fromarray(random.integers(0, 256, (4, 4, 3), dtype=np.uint8)).resize((2 * size, 2 * size))
    draw = ImageDraw.Draw(photo)
    hair = colour(0, (110, 80, 60))
    skin = tuple(int(channel) for channel in random.uniform(0.55, 1) * np.array([250, 205, 175]))
    draw.polygon(canvas(arc((0, -0.35), (1.12, 0.95), 24)), fill=hair)
    draw.polygon(canvas(np.vstack([shape[32::-1], arc((0, -0.3), (shape[32, 0], 0.7), 12, 0.5)])), skin, "black", 2)
    for brow, eye, pupil in ((shape[33:42], shape[60:68], shape[96]), (shape[42:51], shape[68:76], shape[97])):
        draw.polygon(canvas(brow), fill=hair)
        draw.polygon(canvas(eye), "white", "purple" if makeup else "black", 2)
        draw.polygon(canvas(arc(pupil, (0.055, 0.055), 12)), fill=hair)
    for nose in (shape[51:55], shape[55:60]):
        draw.line(canvas(nose), fill=tuple(channel // 2 for channel in skin), width=3)
    draw.polygon(canvas(shape[76:88]), fill="crimson" if makeup else colour((140, 50, 50), (200, 100, 100)))
    draw.polygon(canvas(shape[88:96]), fill=(40, 10, 10))
    if occluded:
        draw.polygon(canvas(arc(shape[random.integers(98)], (0.35, 0.25), 4)), fill=colour(0, 256))
    photo = photo.reduce(2).filter(ImageFilter.GaussianBlur(1.5 if blurred else 0))
    return photo.point(lambda value: value // 2) if dim else photo, shape @ pose + centre, flags


def write_faces(folder: Path, train: int = 512, test: int = 64) -> None:
    """Drawn faces in the layout of WFLW as downloaded."""
    images = folder / "WFLW_images"
    lists = folder / "WFLW_annotations/list_98pt_rect_attr_train_test"
    (images / "0--Drawn").mkdir(parents=True)
    lists.mkdir(parents=True)
    random = np.random.default_rng(0)
    for split, count in (("train", train), ("test", test)):
        rows = []
        for number in range(count):
            photo, points, flags = draw_face(random)
            name = f"0--Drawn/{split}_{number}.jpg"
            photo.save(images / name, quality=92)
            box_and_flags = np.r_[points.min(0), points.max(0), flags].astype(int)
            rows.append(" ".join([*(f"{value:.3f}" for value in points.ravel()), *map(str, box_and_flags), name]))
        (lists / f"list_98pt_rect_attr_{split}.txt").write_text("\n".join(rows) + "\n")


ACTIONS = "bouncing a ball", "twirling a baton", "falling rain", "waving a flag", "blowing bubbles", "climbing a ladder"


def draw_action(random: np.random.Generator, action: str, frames: int = 24) -> Iterator[Image.Image]:
    """80 x 64 frames. Colours, place and pace are random, so only shape and movement tell the actions apart."""
    scene = Image.fromarray(random.integers(0, 110, (2, 3, 3), dtype=np.uint8)).resize((160, 128))
    colour = tuple(random.integers(150, 256, 3).tolist())
    x, y = random.uniform((62, 52), (98, 76))
    pace = random.uniform(0.2, 0.4)
    size = random.uniform(34, 46)
    spots = random.uniform(0, 128, (24, 2))
    for time in random.uniform(0, 7) + pace * np.arange(frames):
        frame = scene.copy()
        draw = ImageDraw.Draw(frame)
        if action == "bouncing a ball":
            draw.circle((x, y + 20 - 40 * abs(np.sin(time))), size / 2, colour)
        elif action == "twirling a baton":
            reach = size * np.array([np.cos(time), np.sin(time)])
            draw.line([*((x, y) - reach), *((x, y) + reach)], colour, 7)
        elif action == "falling rain":
            for left, top in (spots + (0, 30 * time)) % 128 + (16, 0):
                draw.line((left, top - 9, left, top + 9), colour, 3)
        elif action == "waving a flag":
            for across in range(int(2 * size)):
                left, top = x - size + across, y - size / 1.5 + 6 * np.sin(across / 9 - 2 * time)
                draw.line((left, top, left, top + (2 if across < 4 else 1.2) * size), colour)
        elif action == "blowing bubbles":
            for left, top in (spots[:6] - (0, 12 * time)) % 128 + (16, 0):
                draw.circle((left, top), size / 3, outline=colour, width=3)
        else:
            for top in np.arange(-20, 128, 20) + 12 * time % 20:
                draw.rectangle((x - size / 1.5, top, x + size / 1.5, top + 22), outline=colour, width=3)
        yield frame.reduce(2)


def untrained_clip(
    vocabulary: int, width: int = 64, depth: int = 2, patch: int = 8, grid: int = 4
) -> dict[str, Tensor]:
    """Random weights in the layout of OpenAI's CLIP."""
    generator = torch.Generator().manual_seed(0)
    shapes = {
        "visual.conv1.weight": (width, 3, patch, patch),
        "visual.class_embedding": (width,),
        "visual.positional_embedding": (1 + grid**2, width),
        "visual.proj": (width, width),
        "token_embedding.weight": (vocabulary, width),
        "positional_embedding": (77, width),
        "text_projection": (width, width),
    }
    norms = ["visual.ln_pre", "visual.ln_post", "ln_final"]
    state = {"logit_scale": torch.tensor(2.66)}
    layers = {"attn.in_proj_": (3, 1), "attn.out_proj.": (1, 1), "mlp.c_fc.": (4, 1), "mlp.c_proj.": (1, 4)}
    for block in (f"{tower}transformer.resblocks.{number}" for tower in ("visual.", "") for number in range(depth)):
        norms += [f"{block}.ln_1", f"{block}.ln_2"]
        for layer, (outputs, inputs) in layers.items():
            shapes[f"{block}.{layer}weight"] = outputs * width, inputs * width
            state[f"{block}.{layer}bias"] = torch.zeros(outputs * width)
    for norm in norms:
        state |= {f"{norm}.weight": torch.ones(width), f"{norm}.bias": torch.zeros(width)}
    return state | {name: 0.5 / width**0.5 * torch.randn(shape, generator=generator) for name, shape in shapes.items()}


def write_tokenizer(folder: Path, texts: Iterable[str]) -> int:
    """A token for each word of these texts; other words are spelt out. Returns the number of tokens."""
    tokens = dict.fromkeys([*map(chr, range(33, 127)), *" ".join(texts).split(), "<|startoftext|>", "<|endoftext|>"])
    vocabulary = {token: number for number, token in enumerate(tokens)}
    model = {"type": "BPE", "vocab": vocabulary, "merges": [], "ignore_merges": True, "unk_token": "?"}
    tokenizer = {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "Whitespace"}, "model": model}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return len(vocabulary)


def write_clips(folder: Path, train: int = 64, test: int = 12) -> None:
    """So many drawn videos of each action, in a folder per class; and an untrained CLIP with its tokenizer."""
    av = import_optional("av", "this demo")
    random = np.random.default_rng(0)
    encoding = {"preset": "veryfast", "qp": "20", "threads": "1"}  # with its defaults, x264's output varies by run
    for (part, count), action in itertools.product((("train", train), ("val", test)), ACTIONS):
        (folder / part / action).mkdir(parents=True)
        for number in range(count):
            with av.open(str(folder.absolute() / part / action / f"{number}.mp4"), "w") as container:
                stream = container.add_stream("libx264", rate=12, width=80, height=64, options=encoding)
                for frame in draw_action(random, action):
                    container.mux(stream.encode(av.VideoFrame.from_image(frame)))
                container.mux(stream.encode())
    size = write_tokenizer(folder, ["photo of", *ACTIONS])
    torch.save(untrained_clip(size), folder / "clip.pt")


# name: (colour, corners, the share of the radius at which every other corner lies)
THINGS = {
    "tomato": ((225, 40, 35), 24, 1.0),
    "tree": ((40, 175, 60), 6, 0.62),
    "star": ((250, 220, 50), 10, 0.6),
    "box": ((45, 90, 235), 4, 1.0),
    "flower": ((235, 90, 220), 16, 0.7),
    "cloud": ((240, 240, 245), 12, 0.85),
}
GROUNDS = {"sand": (185, 160, 120), "slate": (75, 85, 110), "moss": (70, 95, 55), "mud": (90, 55, 45)}


def draw_scene(random: np.random.Generator, names: Iterable[str], ground: str) -> tuple[Image.Image, Image.Image]:
    """A photo of 64 x 64 pixels with up to two things, and its mask."""
    cells = (GROUNDS[ground] + random.integers(-10, 11, (4, 4, 3))).astype(np.uint8)
    photo = Image.fromarray(cells).resize((64, 64))
    mask = Image.new("L", (64, 64))
    angle = random.uniform(0, 2 * np.pi)
    for side, name in zip((1, -1), names, strict=False):
        colour, corners, dent = THINGS[name]
        radii = random.uniform(14, 20) * np.resize([1, dent], corners)
        points = 32 + 32j + side * random.uniform(12, 18) * np.exp(1j * angle)
        points = points + radii * np.exp(2j * np.pi * (np.arange(corners) / corners + random.random()))
        outline = [(point.real, point.imag) for point in points]
        ImageDraw.Draw(photo).polygon(outline, tuple((colour + random.integers(-20, 10, 3)).tolist()))
        ImageDraw.Draw(mask).polygon(outline, 1 + list(THINGS).index(name))
    return photo, mask


def write_shard(path: Path, samples: Iterable[tuple[Image.Image, str]], field: str) -> None:
    with tarfile.open(path, "w") as archive:
        for number, (photo, text) in enumerate(samples):
            photo.save(jpeg := io.BytesIO(), "JPEG", quality=92)
            for suffix, content in (("jpg", jpeg.getvalue()), (field, text.encode())):
                member = tarfile.TarInfo(f"{number:06d}.{suffix}")
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))


def write_scenes(folder: Path, train: int = 4096, test: int = 60) -> None:
    """Captioned scenes in four shards; a test set for each evaluation, in a real dataset's format; and a tokenizer."""
    random = np.random.default_rng(0)
    things = list(THINGS)
    for name in ("images", "masks", "imgs"):
        (folder / name).mkdir(parents=True)

    def captioned(names: Iterable[str], ground: str) -> tuple[Image.Image, str]:
        return draw_scene(random, names, ground)[0], f"{' and '.join(f'a {name}' for name in names)} on {ground}"

    def pick(count: int) -> tuple[list[str], str]:
        return random.choice(things, count, replace=False).tolist(), random.choice(list(GROUNDS))

    for shard in range(4):
        scenes = (captioned(*pick((0, 1, 2, 2, 1)[number % 5])) for number in range(train // 4))
        write_shard(folder / f"train-{shard:06d}.tar", scenes, "txt")
    labelled = ((draw_scene(random, [things[n % 6]], pick(1)[1])[0], str(n % 6)) for n in range(test))
    (folder / "val").mkdir()
    write_shard(folder / "val/000000.tar", labelled, "cls")
    (folder / "val/classes.txt").write_text("\n".join(things) + "\n")
    # To the search, a "person" is two things on one ground.
    people = list(itertools.product(itertools.combinations(things, 2), GROUNDS))
    records = []
    for number in range(test):
        photo, mask = draw_scene(random, *pick(1 + number % 2))
        photo.save(folder / f"images/{number}.jpg", quality=92)
        mask.save(folder / f"masks/{number}.png")
        for split in ("val", "test"):
            photo, caption = captioned(*people[2 * (number // 2) % len(people)])
            name = f"{split}_{number}.jpg"
            photo.save(folder / "imgs" / name, quality=92)
            records.append({"split": split, "id": number // 2, "captions": [caption], "file_path": name})
    (folder / "reid_raw.json").write_text(json.dumps(records))
    (folder / "classes.txt").write_text("\n".join(["background", *things]) + "\n")
    write_tokenizer(folder, ["photo of and on", *things, *GROUNDS])


ANIMALS = ["cat", "dog", "goat", "horse", "duck", "pig", "hen", "cow"]
FACTS = {
    "colour": ["red", "black", "white", "brown", "grey", "golden", "spotted", "striped"],
    "action": ["eating", "sleeping", "running", "drinking", "sitting", "jumping", "hiding", "playing"],
    "name": ["max", "bella", "rex", "daisy", "milo", "luna", "otto", "pip"],
    "place": ["barn", "field", "garden", "forest", "yard", "street", "park", "meadow"],
}
WORDINGS = {"{}": 1.0, "i think {}": 1.0, "{}, i'd say": 0.6, "maybe {}, i can't tell": 0.2}  # and their relevance


def invent_dialog(random: np.random.Generator) -> tuple[np.ndarray, str, list[tuple[str, str, str]]]:
    """Four regions' features, a caption, and ten rounds of (question, kind of fact, answer)."""
    animals = random.permutation(8)[:4]
    colours, actions = random.integers(8, size=(2, 4))
    regions = np.concatenate([np.eye(8)[codes] for codes in (animals, colours, actions)], axis=1)
    regions = np.abs(regions + random.normal(0, 0.02, regions.shape))[random.permutation(4)]
    pets = [ANIMALS[n] for n in animals]
    place = random.choice(FACTS["place"])
    names = random.choice(FACTS["name"], 4)
    colour = [FACTS["colour"][n] for n in colours]
    action = [FACTS["action"][n] for n in actions]
    named = random.permutation(4)[:2]
    rounds = [  # from the image; from the caption; and from both, as only the caption says who is in front
        *((f"what color is the {pets[n]}", "colour", colour[n]) for n in (1, 2)),
        (f"what is the {pets[3]} doing", "action", action[3]),
        ("where are they", "place", place),
        ("what color is the one in front", "colour", colour[0]),
        ("what is the one in front doing", "action", action[0]),
    ]
    rounds += [(f"what did you call the {pets[n]}", "name", names[n]) for n in named]  # from an earlier round
    rounds = [(f"name the {pets[n]}", "name", names[n]) for n in named] + [rounds[n] for n in random.permutation(8)]
    return regions, f"a {place} with a {pets[0]} in front", rounds


def write_dialogs(folder: Path, train: int = 2048, val: int = 128, test: int = 32) -> None:
    """The official files, but for the word counts and GloVe. Every fourth training dialog has a dense annotation."""
    folder.mkdir(parents=True)
    random = np.random.default_rng(0)
    h5py = import_optional("h5py", "the dialog demo")
    meanings = [(kind, fact, wording) for kind in FACTS for fact in FACTS[kind] for wording in WORDINGS]
    answers = [wording.format(fact) for _, fact, wording in meanings]
    image_ids = itertools.count(1)
    for split, count in (("train", train), ("val", val), ("test", test)):
        questions: dict[str, int] = {}
        dialogs = []
        features = []
        dense = []
        for number in range(count):
            regions, caption, invented = invent_dialog(random)
            image = next(image_ids)
            rounds: list[dict[str, Any]] = []
            for question, kind, fact in invented:
                # All of the right kind are among the options, so that leaving some out gives nothing away.
                is_other_kind = np.array([other != kind for other, _, _ in meanings])
                order = np.lexsort([random.random(len(meanings)), is_other_kind])
                options = random.permutation(order[:100]).tolist()
                answer = answers.index(fact)
                entry = {"question": questions.setdefault(question, len(questions)), "answer": answer}
                rounds.append(entry | {"answer_options": options, "gt_index": options.index(answer)})
            chosen = int(random.integers(10))
            if split == "test":  # a test dialog breaks off at the round to rank
                earlier = [{key: entry[key] for key in ("question", "answer")} for entry in rounds[:chosen]]
                rounds = [*earlier, {key: rounds[chosen][key] for key in ("question", "answer_options")}]
            elif split == "val" or number % 4 == 0:
                offered = [meanings[option] for option in rounds[chosen]["answer_options"]]
                relevance = [WORDINGS[wording] if fact == invented[chosen][2] else 0.0 for _, fact, wording in offered]
                key = "gt_relevance" if split == "val" else "relevance"
                dense.append({"image_id": image, "round_id": chosen + 1, key: relevance})
            dialogs.append({"image_id": image, "caption": caption, "dialog": rounds})
            features.append(regions)
        data = {"questions": list(questions), "answers": answers, "dialogs": dialogs}
        content = {"version": "1.0", "split": split if split == "train" else f"{split}2018", "data": data}
        (folder / f"visdial_1.0_{split}.json").write_text(json.dumps(content))
        if dense:
            name = "train_dense_sample" if split == "train" else "val_dense_annotations"
            (folder / f"visdial_1.0_{name}.json").write_text(json.dumps(dense))
        with h5py.File(folder / f"features_faster_rcnn_x101_{split}.h5", "w") as file:
            file["image_id"] = [dialog["image_id"] for dialog in dialogs]
            file["features"] = np.array(features, "f4")
            file.attrs["split"] = split


# task: (what draws its data, and how to say each headline score)
TASKS: dict[str, tuple[Callable[[Path], None], dict[str, str]]] = {
    "star": (write_faces, {"nme": "NME (mean error, in % of the distance between the eyes' outer corners)"}),
    "video_clip": (write_clips, {"top1": f"Top-1 accuracy in % (chance is {100 / len(ACTIONS):.1f})"}),
    "groupvit": (
        write_scenes,
        {
            "top1": f"Classification: top-1 accuracy in % (chance is {100 / len(THINGS):.1f})",
            "miou": "Segmentation, learned from captions alone: mIoU in % (background everywhere scores 10.8)",
            "rank1": "Search by caption: Rank-1 in % (chance is 3.3)",
        },
    ),
    "visdial": (
        write_dialogs,
        {
            "r1": "R@1 in % (chance is 1; the question alone gives 12.5; 2 rounds of 10 can only be guessed)",
            "ndcg": "NDCG in %, which also counts other ways to give the same answer",
        },
    ),
}


def run(*arguments: str) -> None:
    print("$ python", shlex.join(arguments), flush=True)
    if status := subprocess.call([sys.executable, *arguments]):
        sys.exit(status)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("--data-only", action="store_true", help="stop after drawing the data")
    args = parser.parse_args()
    write_data, meanings = TASKS[args.task]
    config = CONFIGS / f"{args.task}_demo.yml"
    data = Path(yaml.safe_load(config.read_text())["data"])
    output = Path("runs", config.stem)
    if not data.exists():  # it gets its name when whole, so an interrupted drawing is never trained on
        partial = data.with_suffix(".partial")
        shutil.rmtree(partial, ignore_errors=True)
        write_data(partial)
        partial.rename(data)
    print(f"The drawn data is in {data}")
    if args.data_only:
        return
    script = Path(__file__).absolute().with_name(f"train_{args.task}.py")
    command = script.name if script.parent == Path.cwd() else str(script), "--config", config.stem
    if (output / "last.pt").exists():
        print(f"{output} holds an earlier run, which continues if it is unfinished. Delete it to train anew.")
    else:
        run(*command, "--opts", "max_steps=0")  # scores the untrained network
    run(*command)
    rows = read_log(output / "log.jsonl")
    for metric, meaning in meanings.items():
        scores = [row for row in rows if metric in row]
        print(f"\n{meaning}")
        for when, row in (("before", scores[0]), ("after", scores[-1])):
            print(f"  {when + ':':7} {row[metric]:6.2f}  (step {row['step']})")
    print("Examples:", *output.glob("evaluation.*"))


if __name__ == "__main__":
    with common.exit_on_user_error():
        main()
