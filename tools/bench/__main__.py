"""Measure speed on whatever device there is, on generated inputs.

python -m tools.bench [star | video_clip | groupvit | visdial] [--batch N] [--opts KEY=VALUE ...]
"""

import argparse
import importlib
import tempfile
from pathlib import Path

import common

TASKS = ("star", "video_clip", "groupvit", "visdial")


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m tools.bench", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("task", nargs="?", choices=TASKS, help="default: all")
    parser.add_argument("--batch", type=int, help="at the published size (default: one that suits the device)")
    parser.add_argument("--opts", nargs="+", default=[], metavar="KEY=VALUE", help="override config keys")
    args = parser.parse_args()
    for task in [args.task] if args.task else TASKS:
        with tempfile.TemporaryDirectory() as scratch:
            importlib.import_module(f"tools.bench.{task}").bench(args, Path(scratch))


if __name__ == "__main__":
    with common.exit_on_user_error():
        main()
