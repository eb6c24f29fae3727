"""How long a save holds training up: in the background, and as a plain save.

    python benchmarks/checkpoint.py [--ranks N] [--preset small] [--folder DIR]

The pause is the time between the step before a save and the step after it. The loss also counts what the steps
beside the writing are slowed by: it is the time from one save to the next, less as many undisturbed steps. The first
save of a start is given apart: it touches fresh memory, and is read back. A plain write and sync of as many bytes
is timed too.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median


def train_and_time(corpus: str, out: str, settings: str) -> None:
    """On each rank."""
    import mpitrain
    from mpitrain.comm import world
    from mpitrain.training.step import Stepper

    spans, step = [], Stepper.step

    def timed_step(self, progress):
        began = time.perf_counter()
        metrics = step(self, progress)
        spans.append((began, time.perf_counter()))
        return metrics

    Stepper.step = timed_step
    mpitrain.train(data=corpus, out=out, settings=json.loads(settings))
    if world().rank == 0:
        print(json.dumps(spans))


def prepare(folder: Path) -> Path:
    pairs = "".join(f"the word {index} here\tdas Wort {index} hier\n" for index in range(2000))
    (folder / "pairs.tsv").write_text(pairs)
    command = ["prepare", "--out", folder / "corpus.h5", "--pairs", folder / "pairs.tsv", "--vocab-size", 300]
    subprocess.run([sys.executable, "-m", "mpitrain", *map(str, command)], check=True, capture_output=True)
    return folder / "corpus.h5"


def measure(args: argparse.Namespace, corpus: Path, changes: dict) -> tuple[list[float], list[float], int]:
    """Each save's pause and loss, and the size of a checkpoint."""
    every = args.save_every
    settings = {
        "train.preset": args.preset,
        "model.vocab_size": args.vocabulary,
        "train.batch_tokens": args.batch_tokens,
        "train.steps": every * (args.saves + 2) + 1,
        "train.save_every": every,
        "train.eval_every": 0,
        "train.keep": 1,
        "layout.zero": args.zero,
    }
    with tempfile.TemporaryDirectory(dir=args.folder) as out:
        launcher = ["mpiexec", "-n", str(args.ranks)] if args.ranks > 1 else []
        command = [*launcher, sys.executable, __file__, "--rank", str(corpus), out, json.dumps(settings | changes)]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stderr)
        size = max(path.stat().st_size for path in Path(out).glob("checkpoints/*.h5"))
    starts, ends = zip(*json.loads(done.stdout.splitlines()[-1]), strict=True)
    undisturbed = median(ends[step] - ends[step - 1] for step in range(2, every))
    saves = range(every, every * (args.saves + 2), every)
    pauses = [starts[step] - ends[step - 1] for step in saves]
    losses = [ends[step + every - 1] - ends[step - 1] - every * undisturbed for step in saves]
    return pauses, losses, size


def plain_write_seconds(folder: Path, size: int) -> float:
    data = os.urandom(1 << 20) * (size >> 20)
    with tempfile.TemporaryFile(dir=folder) as file:
        began = time.perf_counter()
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
        return time.perf_counter() - began


def spread(values: list[float]) -> str:
    return f"{median(values):.3f} s ({min(values):.3f} to {max(values):.3f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--folder", type=Path, default=Path(tempfile.gettempdir()), help="on the disk to measure")
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--zero", type=int, default=0)
    parser.add_argument("--preset", default="small")
    parser.add_argument("--vocabulary", type=int, default=32_000)
    parser.add_argument("--batch-tokens", type=int, default=64)
    parser.add_argument(
        "--save-every", type=int, default=40, help="enough steps for a save to end; else the next waits"
    )
    parser.add_argument("--saves", type=int, default=3)
    args = parser.parse_args()
    variants = {"background": {}, "plain": {"layout.async_save": False}}
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        corpus = prepare(Path(folder))
        for name, changes in variants.items():
            (first, *pauses), (_, *losses), size = measure(args, corpus, changes)
            print(f"{name}: first pause {first:.3f} s; then pause {spread(pauses)}, loss {spread(losses)}", flush=True)
    plain = [plain_write_seconds(args.folder, size) for _ in range(3)]
    print(f"writing and syncing {size / 1e6:,.0f} MB from one process: {spread(plain)}")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--rank"]:
        train_and_time(*sys.argv[2:])
    else:
        main()
