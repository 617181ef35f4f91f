"""Measure speed on whatever device there is, on generated inputs.

python tests/bench.py [star | video_clip | groupvit | visdial] [--batch N] [--opts KEY=VALUE ...]
"""

import argparse
import importlib
import sys
import tempfile
from pathlib import Path

TASKS = ("star", "video_clip", "groupvit", "visdial")

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", nargs="?", choices=TASKS)
    parser.add_argument("--batch", type=int, help="at the published size (default: one that suits the device)")
    parser.add_argument("--opts", nargs="+", default=[], metavar="KEY=VALUE")
    args = parser.parse_args()
    for task in [args.task] if args.task else TASKS:
        with tempfile.TemporaryDirectory() as scratch:
            importlib.import_module(f"bench_{task}").bench(args, Path(scratch))
