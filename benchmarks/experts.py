"""Times a layer of experts against a dense feed-forward layer with the same arithmetic, forward and backward.

    python benchmarks/experts.py    # a layer of Granite 3.1 1B-A400M

The two take turns. The weights are as they start, and the rows random, so the routing is nearly even.
"""

import argparse
import dataclasses
import time

import numpy as np

from mpitrain.batch import Lengths
from mpitrain.comm import world
from mpitrain.config import Layout, ModelConfig, TrainConfig
from mpitrain.kernels import host_kernels
from mpitrain.model import Activations
from mpitrain.parallel.dry_run import typical_batch
from mpitrain.parallel.engine import Engine


def engine_of(config, kernels):
    engine = Engine(world(), config, Layout(), kernels, Lengths(0, 1), TrainConfig())
    random = np.random.default_rng(0)
    engine.load(lambda _, box: (random.random([span.stop - span.start for span in box], np.float32) - 0.5) / 16)
    return engine


def seconds(engine, x):
    (unit,) = (unit for unit in engine.model.units if unit.name.endswith("feed_forward"))
    (batch,) = engine.pack(typical_batch(1, Lengths(0, len(x))), 1).micro_batches
    work = engine.executor.workspace(batch)
    began = time.perf_counter()
    out, saved = unit.forward(work, Activations(x))
    work.scratch.clear()
    unit.backward(work, out, saved)
    engine.executor.release(work)
    return time.perf_counter() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default in {"width": 1024, "expert-width": 512, "experts": 32, "chosen": 8, "threads": 2}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--tokens", type=int, nargs="+", default=[2048, 1024, 256, 64])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--precision", choices=["float32", "bfloat16"], default="float32")
    args = parser.parse_args()
    shape = {"encoder_layers": 0, "decoder_layers": 1, "vocab_size": 2, "gated": True, "activation": "silu"}
    dense = ModelConfig(width=args.width, ffn_width=args.chosen * args.expert_width, biases=False, **shape)
    sparse = dataclasses.replace(
        dense, experts=args.experts, experts_per_token=args.chosen, expert_width=args.expert_width
    )
    kernels = host_kernels(args.precision, args.threads)
    engines = [engine_of(config, kernels) for config in (dense, sparse)]
    for tokens in args.tokens:
        x = np.random.default_rng(0).standard_normal((tokens, args.width), np.float32)
        warm_up = 2 if tokens == args.tokens[0] else 1
        times = np.array([[seconds(engine, x) for engine in engines] for _ in range(warm_up + args.rounds)])[warm_up:]
        speeds = times[:, 0] / times[:, 1]
        print(
            f"{tokens} tokens, {tokens * args.chosen // args.experts} rows an expert: {np.median(times[:, 1]):.3f} s, "
            f"{np.median(speeds):.2f} ({speeds.min():.2f} to {speeds.max():.2f}) of the dense layer's speed"
        )


if __name__ == "__main__":
    main()
