"""Checks of quality that need real corpora and minutes of time. Each exits with 1 if it misses its mark.

python benchmarks/pretrained.py t5 --data FOLDER           t5-small's BLEU here and in Transformers
python benchmarks/pretrained.py export RUN --data FOLDER   a Multi30k run's greedy translations in both
python benchmarks/pretrained.py finetune --data FOLDER     distilgpt2 on Shakespeare, in four layouts
python benchmarks/pretrained.py shakespeare --data FOLDER  the recipe jobs/shakespeare.toml
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from sacrebleu import corpus_bleu

from mpitrain.data.formats import read_lines

JOBS = Path(__file__).parent.parent / "jobs"
ROUNDING = {"float32": 1e-4, "float64": 1e-10}
"""Of the loss. The gradient norm feels rounding far more: in float32, one rank's is 1e-4 off after two steps."""
LAYOUTS = {"1 rank": (1,), "tp 2": (2, "--tp", 2), "pp 2": (2, "--pp", 2), "ZeRO-3": (2, "--zero", 3)}


def mpitrain(*arguments, ranks=1, lines=()):
    command = [*(["mpiexec", "-n", ranks] if ranks > 1 else []), sys.executable, "-m", "mpitrain", *arguments]
    text = "".join(line + "\n" for line in lines)
    return subprocess.run(map(str, command), input=text, stdout=subprocess.PIPE, encoding="utf-8", check=True).stdout


def greedy_in_both(args, model, exported, lines, prefix=""):
    from peers import Transformers

    search = ["--beam", 1, "--prefix", prefix, "--threads", args.threads]
    ours = mpitrain("translate", model, *search, lines=lines).splitlines()
    theirs = Transformers(exported, args.threads, 25).translate([prefix + line for line in lines], 1)
    same = sum(a == b for a, b in zip(ours, theirs, strict=True))
    print(f"{same} of {len(lines)} greedy translations are the same")
    return ours, theirs, same / len(lines)


def t5(args, scratch):
    lines, references = (list(read_lines(args.data / "wmt" / f"newstest2014.{side}"))[:500] for side in ("en", "de"))
    name = "google-t5/t5-small"
    *both, _ = greedy_in_both(args, name, name, lines, "translate English to German: ")
    ours, theirs = (corpus_bleu(translations, [references]).score for translations in both)
    print(f"BLEU {ours:.2f} here, {theirs:.2f} in Transformers")
    return abs(ours - theirs) <= 0.3


def export(args, scratch):
    mpitrain("export", args.run, "--out", scratch / "export")
    lines = list(read_lines(args.data / "multi30k" / "test2016.en"))
    return greedy_in_both(args, args.run, scratch / "export", lines)[2] >= 0.99


def prepare_shakespeare(args, scratch, *vocabulary, held_out=None):
    """The first 90% trains."""
    text = (args.data / "shakespeare" / "input.txt").read_text()
    cut, train, valid = len(text) * 9 // 10, scratch / "train.txt", scratch / "valid.txt"
    train.write_text(text[:cut])
    valid.write_text(text[cut:][:held_out])
    mpitrain("prepare", "--text", train, "--valid-text", valid, *vocabulary, "--out", scratch / "corpus.h5")
    return scratch / "corpus.h5"


def metrics(run, key):
    records = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return np.array([record[key] for record in records if key in record])


def finetune(args, scratch):
    """The recipe, cut down to a few small steps."""
    corpus = prepare_shakespeare(args, scratch, "--vocab", "distilbert/distilgpt2", held_out=8000)
    recipe = [JOBS / "finetune.toml", "--data", corpus, "--batch-tokens", 512, "--threads", args.threads]

    recipe += ["--precision", args.precision]

    def train(ranks, *flags):
        run = scratch / "run"
        mpitrain("train", *recipe, "--out", run, *flags, ranks=ranks)
        found = metrics(run, "loss"), metrics(run, "grad_norm"), np.exp(metrics(run, "valid_loss")[-1])
        shutil.rmtree(run)
        return found

    before = train(1, "--steps", 1, "--lr", 0)[2]
    runs = {name: train(*layout, "--steps", args.steps, "--warmup", 2) for name, layout in LAYOUTS.items()}
    passed = True
    for name, (*curves, after) in runs.items():
        loss, norm = (np.abs(mine / first - 1).max() for mine, first in zip(curves, runs["1 rank"], strict=False))
        print(
            f"{name:7} perplexity {before:.2f} to {after:.2f}; from 1 rank, loss {loss:.1e}, gradient norm {norm:.1e}"
        )
        passed &= loss < ROUNDING[args.precision] and norm < 100 * ROUNDING[args.precision] and after < before
    return passed


def shakespeare(args, scratch):
    corpus = prepare_shakespeare(args, scratch, "--vocab-type", "char")
    flags = ["--out", scratch / "run", "--seed", args.seed, "--threads", args.threads]
    mpitrain("train", JOBS / f"{args.recipe}.toml", "--data", corpus, *flags)
    loss = metrics(scratch / "run", "valid_loss")[-1]
    print(f"{loss:.3f} nats a character")
    return loss <= 1.92


def main():
    checks = {check.__name__: check for check in (t5, export, finetune, shakespeare)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("check", choices=checks)
    parser.add_argument("run", nargs="?", help="for export: a run on Multi30k, English to German")
    parser.add_argument("--data", type=Path, required=True, help="holds wmt/, multi30k/ and shakespeare/")
    parser.add_argument("--threads", type=int, default=1, help="of each rank")
    parser.add_argument("--steps", type=int, default=10, help="for finetune")
    parser.add_argument("--precision", choices=ROUNDING, default="float32", help="for finetune")
    parser.add_argument("--recipe", choices=["shakespeare", "shakespeare-fast"], default="shakespeare")
    parser.add_argument("--seed", type=int, default=1, help="for shakespeare")
    args = parser.parse_args()
    if args.check == "export" and not args.run:
        parser.error("export needs a run")
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(0 if checks[args.check](args, Path(scratch)) else 1)


if __name__ == "__main__":
    main()
