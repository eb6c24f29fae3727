"""Greedy decoding of one prompt, against the rate at which these threads can read the model's weights.

    python benchmarks/one_prompt.py [--gguf FILE...]

With GGUF files of the same model, llama.cpp's `llama-bench` takes its turns too. Reading the prompt is not timed.
"""

import argparse
import json
import resource
from functools import partial

import numpy as np
from training import Result, print_ratio, run, seconds_of, take_turns

import mpitrain
from mpitrain.kernels.cpu import CpuKernels

PROMPT = "Once upon a time"


def ours(model, tokens):
    first, whole = (seconds_of(partial(model.generate, [PROMPT], count, temperature=0)) for count in (1, 1 + tokens))
    return Result(tokens / (whole - first))


def memory_limit(kernels, weights):
    return Result(1 / min(seconds_of(partial(kernels.sum_squares, np.zeros(1), weights)) for _ in range(5)))


def llama_cpp(args, file):
    done = run("llama-bench", "-m", file, "-t", args.threads, "-p", 0, "-n", args.tokens, "-r", 1, "-o", "json")
    return Result(json.loads(done.stdout)[0]["avg_ts"])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--megabytes", type=int, default=269, help="the size of its weights")
    parser.add_argument("--gguf", nargs="+", default=[])
    parser.add_argument("--tokens", type=int, default=48)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    model = mpitrain.load(args.model, threads=args.threads, device="cpu")
    if len({model.generate(PROMPT, count, temperature=0) for count in (args.tokens, args.tokens + 1)}) == 1:
        parser.error("the model ends its text before so many tokens")
    print(f"mpitrain's peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024} MiB")
    kernels = CpuKernels(args.threads)
    weights = kernels.empty(args.megabytes * 250_000, np.float32)
    weights[:] = 1
    rivals = {"memory limit": partial(memory_limit, kernels, weights)}
    rivals |= {f"llama.cpp, {file}": partial(llama_cpp, args, file) for file in args.gguf}
    results = take_turns({"mpitrain": partial(ours, model, args.tokens)} | rivals, args.rounds)
    for rival in rivals:
        print_ratio(results, "mpitrain", rival)


if __name__ == "__main__":
    main()
