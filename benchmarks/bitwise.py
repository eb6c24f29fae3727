"""What `--bitwise` costs: two trainers in one job take the same steps in turn.

mpiexec -n 2 python benchmarks/bitwise.py CORPUS.h5 tiny small
"""

import argparse
import contextlib
import time

import numpy as np

from mpitrain.comm import world
from mpitrain.config import TrainConfig
from mpitrain.console import Console
from mpitrain.cost.fitting import fit_to_memory
from mpitrain.optim import make_optimizer
from mpitrain.parallel.devices import choose_kernels
from mpitrain.parallel.engine import Engine
from mpitrain.plan.planner import Scenario
from mpitrain.resolve.setup import settle
from mpitrain.run.progress import Progress
from mpitrain.training.step import Stepper

WARMUP = 2
SILENT = Console(False)


def step_seconds(comm, changes):
    """Yields each step's time, in the layout that `train` would take."""
    setup = settle(comm, changes, None, SILENT)
    kernels = choose_kernels(comm, setup.config.layout, SILENT)
    workload = Scenario.of(setup, changes).workload(kernels, comm.size, comm.ranks_per_node)
    config = setup.with_layout(fit_to_memory(comm, workload, setup.config.layout, SILENT)).config
    with contextlib.closing(
        Engine(comm, config.model, config.layout, kernels, workload.lengths, config.train)
    ) as engine:
        optimizer = make_optimizer(engine, config.train)
        optimizer.load(setup.readers)
        stepper = Stepper(engine, optimizer, setup.batches(), config, setup.position)
        progress = Progress(setup.digests, setup.position)
        while True:
            comm.barrier()
            began = time.perf_counter()
            stepper.step(progress)
            yield time.perf_counter() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("corpus")
    parser.add_argument("presets", nargs="+")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--precision", default="float32")
    parser.add_argument("--piece-tokens", type=int, default=TrainConfig.piece_tokens)
    args = parser.parse_args()
    comm = world()
    for preset in args.presets:
        changes = {"data.corpora": [args.corpus], "train.preset": preset, "layout.precision": args.precision}
        plain = step_seconds(comm, changes)
        bitwise = step_seconds(comm, changes | {"train.bitwise": True, "train.piece_tokens": args.piece_tokens})
        seconds = np.array([(next(plain), next(bitwise)) for _ in range(WARMUP + args.steps)])[WARMUP:]
        plain.close()
        bitwise.close()
        low, median, high = np.quantile(seconds[:, 1] / seconds[:, 0], [0.25, 0.5, 0.75])
        if comm.rank == 0:
            ratio = f"{median:.3f} times that (quartiles {low:.3f} and {high:.3f})"
            print(f"{preset}: a plain step takes {np.median(seconds[:, 0]):.3f} s, and a bitwise one {ratio}")


if __name__ == "__main__":
    main()
