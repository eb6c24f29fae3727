"""Trains with this checkout and with another one, in alternating runs on 2 ranks, and compares speed and losses.

    mkdir old && git archive 50183ef | tar -x -C old
    python benchmarks/versions.py old --data CORPUS

CORPUS must be one that both can read.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

WARM_UP = 3


def train(checkout, args):
    """Returns the seconds of the steps and of the whole command, and the losses."""
    with tempfile.TemporaryDirectory() as folder:
        command = ["mpiexec", "-n", "2", sys.executable, "-m", "mpitrain", "train", "--data", args.data.resolve()]
        command += ["--out", "run", "--preset", args.preset, "--steps", str(args.steps), "--eval-every", "0"]
        environment = os.environ | {"PYTHONPATH": str(checkout.resolve())}
        began = time.perf_counter()
        subprocess.run(command, cwd=folder, env=environment, check=True, capture_output=True)
        whole = time.perf_counter() - began
        records = [json.loads(line) for line in Path(folder, "run/metrics.jsonl").read_text().splitlines()]
    return sum(record["seconds"] for record in records[WARM_UP:]), whole, [record["loss"] for record in records]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("other", type=Path, help="a folder that holds the other version's mpitrain/")
    parser.add_argument("--data", type=Path, required=True, metavar="CORPUS")
    parser.add_argument("--preset", default="tiny")
    parser.add_argument("--steps", type=int, default=15)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    checkouts = [Path(__file__).parent.parent, args.other]
    rounds = []
    for number in range(args.rounds):
        results = {checkout: train(checkout, args) for checkout in checkouts[:: -1 if number % 2 else 1]}
        rounds.append([results[checkout] for checkout in checkouts])
    for index, what in enumerate(["steps", "the whole command"]):
        ratios = [theirs[index] / ours[index] for ours, theirs in rounds]
        print(f"speed of {what}: {statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})")
    ours, theirs = rounds[0]
    print(f"losses differ by at most {max(abs(a - b) for a, b in zip(ours[2], theirs[2], strict=True)):.1e}")


if __name__ == "__main__":
    main()
