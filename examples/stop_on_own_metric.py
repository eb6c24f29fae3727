"""Chooses the best checkpoint by a metric of one's own, and stops once that metric is good enough.

mpiexec -n 2 python examples/stop_on_own_metric.py --data corpus.h5 --out run --goal 30
"""

import argparse
import math

import numpy as np

import mpitrain


class StopAtPerplexity:
    def __init__(self, goal):
        self.goal = goal

    def on_validation(self, run, metrics):
        # `run.weight` is collective, so every rank calls it, in any layout.
        embedding = run.weight("embedding.weight")
        metrics["embedding_norm"] = np.linalg.norm(embedding)

        # `train.best_by` takes a higher value for a better one.
        perplexity = math.exp(metrics["valid_loss"])
        metrics["minus_perplexity"] = -perplexity
        if perplexity <= self.goal:
            run.stop()


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe", nargs="?")
    parser.add_argument("--data", required=True)
    parser.add_argument("--out", required=True)
    parser.add_argument("--goal", type=float, required=True, help="the validation perplexity at which to stop")
    args = parser.parse_args(argv)
    mpitrain.train(
        args.recipe,
        data=args.data,
        out=args.out,
        settings={"train.best_by": "minus_perplexity"},
        callbacks=[StopAtPerplexity(args.goal)],
    )


if __name__ == "__main__":
    main()
