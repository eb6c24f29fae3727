"""Sends metrics to an experiment tracker from rank 0, with one gradient's norm beside them.

    mpiexec -n 2 python examples/send_to_tracker.py --data corpus.h5 --out run --events events

The tracker here is TensorBoard (extra `tensorboard`). Any other needs only its own `send`: for Weights & Biases that
is `wandb.log(numbers, step=step)`, and for MLflow `mlflow.log_metrics(numbers, step=step)`.
"""

import argparse

import numpy as np
from tensorboardX import SummaryWriter

import mpitrain


class Tracker:
    def __init__(self, folder):
        self.folder = folder
        self.writer = None

    def on_step(self, run, metrics):
        # `run.gradient` is collective, so every rank calls it. It moves the whole tensor, so not at every step.
        if run.step % 10 == 0:
            metrics["embedding_grad_norm"] = float(np.linalg.norm(run.gradient("embedding.weight")))
        self.send(run, metrics)

    def on_validation(self, run, metrics):
        self.send(run, metrics)

    def on_checkpoint(self, run, path):
        if self.writer:
            self.writer.add_text("checkpoint", str(path), run.step)

    def send(self, run, metrics):
        if run.rank != 0:
            return
        self.writer = self.writer or SummaryWriter(self.folder)
        for name, value in metrics.items():
            if isinstance(value, int | float):
                self.writer.add_scalar(name, value, run.step)

    def close(self):
        if self.writer:
            self.writer.close()


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe", nargs="?")
    parser.add_argument("--data", required=True)
    parser.add_argument("--out", required=True)
    parser.add_argument("--events", required=True, help="the folder for TensorBoard's files")
    args = parser.parse_args(argv)
    tracker = Tracker(args.events)
    try:
        mpitrain.train(args.recipe, data=args.data, out=args.out, callbacks=[tracker])
    finally:
        tracker.close()


if __name__ == "__main__":
    main()
