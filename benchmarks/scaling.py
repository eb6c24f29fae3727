"""Counts what a steady training step costs the busiest rank, as the job grows and each rank's batch stays the same.

    python benchmarks/scaling.py                 # 4, 16 and 64 ranks, as pretend nodes of 4
    python benchmarks/scaling.py --experts --ranks 16 64    # with the even routing that the plan assumes

Counts are exact on any machine, however few its cores. A call into one of MPI's own collectives is one message. Traffic
through a node's shared memory is not counted. The planner's figures are in brackets.
"""

import argparse
import os
import signal
import sys
import tempfile
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np

import mpitrain
from mpitrain.comm import runtime, world
from mpitrain.cost.traffic import step_traffic
from mpitrain.cost.workload import Workload
from mpitrain.data.batches import training_batches
from mpitrain.data.corpus import Corpus
from mpitrain.data.synthetic import generate
from mpitrain.kernels import host_kernels
from mpitrain.model.mixture import MixtureOfExperts
from mpitrain.storage.reader import StoredFile
from mpitrain.weights.choosing import open_checkpoint

RANKS_PER_NODE = 4
TOKENS_PER_RANK = 128
WARM_STEPS = 2
LAYOUTS = {
    "plain": {},
    "ZeRO-1": {"zero": 1},
    "ZeRO-3": {"zero": 3},
    "hybrid": {"zero": 3, "zero_group": RANKS_PER_NODE},
    "3D": {"tp": 2, "pp": 2, "zero": 1, "micro_batches": 2},
}
EXPERTS = {"model.experts": 64, "model.decoder_layers": 2, "model.ffn_width": 32, "data.window": TOKENS_PER_RANK}
EXPERT_LAYOUTS = {"ep 16": {"ep": 16}, "ep 8, tp 2, ZeRO-3": {"ep": 8, "tp": 2, "zero": 3}}
COUNTS = ("messages", "bytes sent", "tokens read", "file calls")
FILE_CALLS = ("open", "stat", "fstat", "pread", "preadv", "pwrite", "write", "fsync", "rename", "replace", "listdir")


class Counting:
    """A callback that notes this rank's running counts after each step."""

    def __init__(self):
        self.counts = Counter()
        self.steps = []

    def __enter__(self):
        gather = StoredFile.gather

        def counted_gather(file, name, starts, lengths):
            self.counts["tokens read"] += int(lengths.sum()) if name.endswith("/tokens") else 0
            return gather(file, name, starts, lengths)

        self.patches = [mock.patch.object(os, name, self.counted(getattr(os, name))) for name in FILE_CALLS]
        self.patches.append(mock.patch("io.open", self.counted(open)))
        self.patches.append(mock.patch("builtins.open", self.counted(open)))
        self.patches.append(mock.patch.object(StoredFile, "gather", counted_gather))
        for patch in self.patches:
            patch.start()
        return self

    def __exit__(self, *_):
        for patch in self.patches:
            patch.stop()

    def counted(self, function):
        def call(*arguments, **options):
            self.counts["file calls"] += 1
            return function(*arguments, **options)

        return call

    def on_step(self, run, metrics):
        traffic = runtime.traffic()
        self.steps.append([traffic.messages, traffic.bytes, self.counts["tokens read"], self.counts["file calls"]])


def count(comm, corpus, out, layout, settings, steps=2):
    """Collective. The busiest rank's counts in an average steady step, and the plan's."""
    settings = settings | {
        "train.steps": WARM_STEPS + steps,
        "train.batch_tokens": TOKENS_PER_RANK * comm.size,
        "train.eval_every": 0,
    }
    settings |= {f"layout.{key}": value for key, value in ({"micro_batches": 1, "threads": 1} | layout).items()}
    with Counting() as counting:
        mpitrain.train(comm=comm, data=corpus, out=out, settings=settings, callbacks=[counting])
    counts = np.subtract(counting.steps[WARM_STEPS - 1 + steps], counting.steps[WARM_STEPS - 1]) / steps
    comm.all_reduce(counts, "max")
    return dict(zip(COUNTS, counts.tolist(), strict=True)), comm.on_root(lambda: planned(comm, out))


def planned(comm, run):
    """The planner's traffic for a finished run, on these ranks."""
    config = open_checkpoint(run).config
    batches = training_batches([Corpus(path) for path in config.data.corpora], config)
    workload = Workload(
        config=config.model,
        train=config.train,
        batch_tokens=config.train.batch_tokens,
        lengths=batches.lengths(),
        kernels=host_kernels("float32"),
        ranks=comm.size,
        ranks_per_node=comm.ranks_per_node,
    )
    traffic = step_traffic(workload, config.layout, oversubscribed=comm._group.engine.crowded)
    return {"messages": traffic.messages, "bytes sent": traffic.bytes, "link bytes": traffic.link_bytes}


def in_turn(unit, work, choice):
    return np.arange(choice.chosen.size) % unit.config.experts


@mock.patch.object(MixtureOfExperts, "assignments", in_turn)
def job(folder, experts):
    comm = world()
    for name, layout in (EXPERT_LAYOUTS if experts else LAYOUTS).items():
        settings = {"train.preset": "tiny", "train.peak_teraflops": 1}  # so that no rank stops to measure its rate
        settings |= EXPERTS if experts else {}
        counts, plan = count(comm, folder / "corpus.h5", folder / f"{name}-{comm.size}", layout, settings, steps=1)
        if comm.rank == 0:
            cells = [f"{counts[key]:,.0f}" + (f" ({plan[key]:,.0f})" if key in plan else "") for key in COUNTS]
            print(f"| {name} | {comm.size} | {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--ranks", type=int, nargs="+", default=[4, 16, 64])
    parser.add_argument("--experts", action="store_true", help="needs a multiple of 16 ranks")
    parser.add_argument("--job", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.job:
        job(args.job, args.experts)
        return
    sys.path.insert(0, str(Path(__file__).parent.parent))
    from tests.launch import Launcher

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the launcher ends its ranks
    launch = Launcher()
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        lines = folder / ("text.txt" if args.experts else "pairs.tsv")
        lines.write_text("".join(f"{a}\t{b}\n" for a, b in generate(4000, 0)), "utf-8")
        vocabulary = ("--vocab-size", 500, "--vocab-type", "bpe")
        kind = "--text" if args.experts else "--pairs"
        launch.mpitrain(0, "prepare", kind, lines, *vocabulary, "--out", folder / "corpus.h5")
        print(f"| Layout | Ranks | {' | '.join(name.capitalize() for name in COUNTS)} |\n|{' --- |' * 6}", flush=True)
        for ranks in args.ranks:
            nodes = {"MPITRAIN_PRETEND_NODE_SIZE": str(RANKS_PER_NODE)}
            launch.python(ranks, __file__, "--job", folder, *sys.argv[1:], env=nodes, timeout=1800, stdout=None)


if __name__ == "__main__":
    main()
