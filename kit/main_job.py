"""Multi30k from text to BLEU, as `jobs/README.md` gives it. On the CPU it takes a few steps, and asks for no score."""

import argparse
import json
import shutil
import subprocess
import sys
from pathlib import Path

NEEDED_BLEU = 40.3
FEW_STEPS = ["--steps", "12", "--batch-tokens", "512", "--save-every", "1", "--eval-every", "0"]
FEW_LINES = 20
FEW_VALIDATIONS = ["--eval-every", "4000"]
"""They change no weight, and the recipe's 32 would add much to the host's work."""


def mpitrain(*arguments: str | Path) -> str:
    print("mpitrain", *arguments, flush=True)
    done = subprocess.run([sys.executable, "-m", "mpitrain", *arguments], stdout=subprocess.PIPE, text=True)
    if done.returncode:
        sys.exit(f"mpitrain {arguments[0]} failed with status {done.returncode}")
    return done.stdout


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path, help="emptied first")
    parser.add_argument("--device", choices=["cuda", "cpu"], required=True)
    parser.add_argument("--any-score", action="store_true", help="for a card that runs nothing")
    args = parser.parse_args()
    data, work, on_card = args.data, args.work, args.device == "cuda"
    shutil.rmtree(work, ignore_errors=True)
    work.mkdir(parents=True)
    for language in "en", "de":
        lines = (data / f"test2016.{language}").read_bytes().splitlines(keepends=True)
        (work / f"test.{language}").write_bytes(b"".join(lines if on_card else lines[:FEW_LINES]))

    corpus, run, source = work / "multi30k.h5", work / "run", work / "test.en"
    texts = ["--source", data / "train.en", "--target", data / "train.de"]
    texts += ["--valid-source", data / "val.en", "--valid-target", data / "val.de"]
    mpitrain("prepare", "--out", corpus, "--vocab-type", "bpe", "--vocab-size", "10000", *texts)
    length = FEW_VALIDATIONS if on_card else FEW_STEPS
    mpitrain("train", "jobs/multi30k.toml", "--data", corpus, "--out", run, "--device", args.device, *length)
    model = [run, "--average", "10", "--beam", "5", "--length-penalty", "1", "--device", args.device]
    print(*mpitrain("translate", *model, "--input", source).splitlines()[:3], sep="\n")
    scoring = ["--source", source, "--reference", work / "test.de", "--tokenize", "none", "--json"]
    bleu = json.loads(mpitrain("evaluate", *model, *scoring))["bleu"]
    if not on_card:
        print(f"BLEU {bleu:.2f}, after only {FEW_STEPS[1]} steps and on {FEW_LINES} lines")
    elif args.any_score:
        print("No score is asked for")
    elif bleu >= NEEDED_BLEU:
        print(f"BLEU {bleu:.2f} (meets {NEEDED_BLEU})")
    else:
        sys.exit(f"BLEU {bleu:.2f} (MISSES {NEEDED_BLEU})")


if __name__ == "__main__":
    main()
