"""What Multi30k's recipes cost in core-minutes: their steps, times a step's seconds on one core.

    python benchmarks/recipes.py --data DIR    # DIR holds multi30k-tok/train.{en,de}

PyTorch runs the published recipe's shapes and batch. Contenders take turns, and every ratio is taken within a round.
"""

import argparse
import json
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path
from statistics import mean

from training import MPITRAIN, OWN_PEER, WARMUP, logged_steps, run, summary
from tuning import add_precision, tcmalloc

from mpitrain.config import read_recipe

JOBS = Path(__file__).parent.parent / "jobs"
PIECES = {"multi30k": 10_000, "multi30k-fast": 5_000}


def texts(args):
    return ["--source", args.data / "multi30k-tok/train.en", "--target", args.data / "multi30k-tok/train.de"]


def ours(args, name):
    shutil.rmtree(args.work / "run", ignore_errors=True)
    files = [JOBS / f"{name}.toml", "--data", args.work / f"{name}.h5", "--out", args.work / "run"]
    flags = ["--steps", WARMUP + args.steps, "--threads", 1, "--device", "cpu", "--precision", args.precision]
    run(*MPITRAIN, "train", *files, *flags)
    seconds = mean(step["seconds"] for step in logged_steps(args)[WARMUP:] if "loss" in step)
    return seconds * read_recipe(JOBS / f"{name}.toml")["train.steps"] / 60


def pytorch(args, *flags):
    recipe = read_recipe(JOBS / "multi30k.toml")
    sizes = ["--model", "tiny", "--batch-tokens", recipe["train.batch_tokens"], "--steps", args.steps]
    peer = [
        "env",
        f"LD_PRELOAD={tcmalloc()}",
        sys.executable,
        OWN_PEER,
        *["--bfloat16"] * (args.precision == "bfloat16"),
    ]
    done = run(*peer, *texts(args), "--vocab", args.work / "pieces.model", *sizes, *flags)
    speed = json.loads(done.stdout.splitlines()[-1])["tokens_per_second"]
    return recipe["train.steps"] * recipe["train.batch_tokens"] / speed / 60


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--compile", action="store_true", help="also time compiled PyTorch")
    add_precision(parser)
    args = parser.parse_args()
    contenders = {name: partial(ours, args, name) for name in PIECES} | {"eager PyTorch": partial(pytorch, args)}
    if args.compile:
        contenders["compiled PyTorch"] = partial(pytorch, args, "--compile")
    with tempfile.TemporaryDirectory() as work:
        args.work = Path(work)
        for name, pieces in PIECES.items():
            vocabulary = ["--vocab-type", "bpe", "--vocab-size", pieces]
            run(*MPITRAIN, "prepare", *texts(args), *vocabulary, "--out", args.work / f"{name}.h5")
        run(*MPITRAIN, "inspect", args.work / "multi30k.h5", "--save-vocab", args.work / "pieces.model")
        rounds = [{name: minutes() for name, minutes in contenders.items()} for _ in range(args.rounds)]
    for name in contenders:
        ratios = summary(each[name] / each["multi30k-fast"] for each in rounds)
        print(f"{name}: {summary((each[name] for each in rounds), 0)} core-minutes, {ratios} times the fast recipe's")


if __name__ == "__main__":
    main()
