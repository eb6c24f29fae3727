"""Saving `base` with its optimiser state, against a plain write and sync of as many bytes by one process.

[mpiexec -n N] python benchmarks/checkpoint.py [--folder DIR] [--zero N] [--tp N]
"""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import mpitrain
from mpitrain.comm import Communicator, world
from mpitrain.console import Console
from mpitrain.data.synthetic import generate
from mpitrain.optim.adamw import Optimizer
from mpitrain.parallel.devices import choose_kernels
from mpitrain.parallel.engine import Engine
from mpitrain.storage import scratch_folder
from mpitrain.system.files import write_whole
from mpitrain.training.run_folder import RunFolder
from mpitrain.training.saving import Saver
from mpitrain.training.setup import settle
from mpitrain.training.step import Progress
from mpitrain.weights.checkpoint import path_of


def base_saver(comm: Communicator, folder: Path, layout: dict[str, int]) -> Saver:
    """The trainer's own, on random weights and moments."""
    text = "".join(f"{source}\t{target}\n" for source, target in generate(500, seed=1))
    comm.on_root(lambda: write_whole(folder / "pairs.tsv", text.encode()))
    corpus, console = mpitrain.prepare(folder / "corpus.h5", pairs=folder / "pairs.tsv"), Console(comm.rank == 0)
    changes = {"data.corpora": corpus, "train.preset": "base", "model.vocab_size": 32_000} | layout
    setup = settle(comm, changes, None, console)
    config, chance = setup.config, np.random.default_rng(1)
    engine = Engine(
        comm, config.model, config.layout, choose_kernels(comm, config.layout, console), setup.lengths(), True
    )
    optimizer = Optimizer(engine)
    optimizer.load([lambda _, box: chance.random([axis.stop - axis.start for axis in box], np.float32)] * 3)
    return Saver(optimizer, setup, RunFolder(comm, folder, console), Progress([], None), resumed=False)


def write_plainly(path: Path, data: bytes) -> None:
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def timed(comm: Communicator, write: Callable[[], None], path: Path) -> float:
    def clear() -> None:
        path.unlink(missing_ok=True)
        os.sync()

    comm.on_root(clear)
    began = time.perf_counter()
    write()
    return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path(tempfile.gettempdir()), help="on the disk to measure")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--zero", type=int, default=0)
    parser.add_argument("--tp", type=int, default=1)
    args, comm = parser.parse_args(), world()
    with scratch_folder(comm, args.folder / "benchmark") as folder:
        saver = base_saver(comm, folder, {"layout.zero": args.zero, "layout.tp": args.tp})
        saved, plain = path_of(folder, 0), folder / "plain"
        saver.save()
        size = comm.on_root(lambda: saved.stat().st_size)
        data = np.random.default_rng(2).bytes(size) if comm.rank == 0 else b""
        writers = {saved: saver.save, plain: lambda: comm.on_root(lambda: write_plainly(plain, data))}
        rounds = []
        for _ in range(args.repeats):
            rounds.append([timed(comm, write, path) for path, write in writers.items()])
            Console(comm.rank == 0).say("checkpoint {:.2f} s, plain {:.2f} s".format(*rounds[-1]))
    if comm.rank == 0:
        ours, theirs = zip(*rounds, strict=True)
        print(f"{size / 1e6:,.0f} MB on {comm.size} rank(s), medians of {args.repeats} alternating runs")
        for name, seconds in ("checkpoint", ours), ("plain write and sync", theirs):
            print(f"{name}: {statistics.median(seconds):.2f} s ({min(seconds):.2f} to {max(seconds):.2f})")
        print(f"ratio: {statistics.median(ours) / statistics.median(theirs):.2f}")


if __name__ == "__main__":
    main()
