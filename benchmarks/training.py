"""Training on two cores: against PyTorch and the limit that the matmuls set, and by itself.

    python benchmarks/training.py race --data DIR --preset tiny    # against eager and compiled PyTorch DDP
    python benchmarks/training.py scale --data DIR --preset tiny   # two ranks, and two threads, against one
    python benchmarks/training.py matmuls                          # the matmul kernel against NumPy's BLAS
    python benchmarks/training.py decoding                         # the same for few rows, with weights from memory
    python benchmarks/training.py window                           # attention in a sliding window, against without
    python benchmarks/training.py start --data DIR                 # seconds to the first step
    python benchmarks/training.py memory --data DIR                # resident memory over 2,000 steps

The data folder holds multi30k/train.{en,de}. Contenders take turns, and every ratio is taken within a round.
"""

import os

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # before NumPy loads

import argparse
import json
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np
from tuning import add_precision, tcmalloc

from mpitrain.config.presets import PRESETS
from mpitrain.kernels import Attention, Segments, host_kernels
from mpitrain.kernels.cpu import CpuKernels

MPITRAIN = [sys.executable, "-m", "mpitrain"]
OWN_PEER = Path(__file__).with_name("torch_peer.py")
VOCAB, TOKENS, WARMUP = 8000, 4096, 2


class Result(NamedTuple):
    speed: float
    """Target tokens a second."""
    mebibytes: int = 0


def run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=3600)
    if done.returncode:
        sys.exit(f"{command} failed:\n{done.stderr}")
    return done


def summary(values, digits=2):
    values = list(values)
    return f"{median(values):,.{digits}f} ({min(values):,.{digits}f} to {max(values):,.{digits}f})"


def texts(args):
    return ["--source", args.data / "multi30k/train.en", "--target", args.data / "multi30k/train.de"]


def prepare(args):
    if not (args.work / "pieces.model").exists():
        run(*MPITRAIN, "prepare", *texts(args), "--vocab-size", VOCAB, "--out", args.work / "corpus.h5")
        run(*MPITRAIN, "inspect", args.work / "corpus.h5", "--save-vocab", args.work / "pieces.model")


def train_command(args, steps, tokens=TOKENS, threads=1):
    shutil.rmtree(args.work / "run", ignore_errors=True)
    files = ["--data", args.work / "corpus.h5", "--out", args.work / "run"]
    flags = ["--preset", args.preset, "--steps", steps, "--batch-tokens", tokens, "--threads", threads]
    return [*MPITRAIN, "train", *map(str, files + flags), "--device", "cpu", "--eval-every", "0"]


def logged_steps(args):
    path = args.work / "run/metrics.jsonl"
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def mpitrain(args, ranks, threads=1):
    launcher = ["mpiexec", "-n", ranks] if ranks > 1 else []
    log = run(
        *launcher, *train_command(args, WARMUP + args.steps, threads=threads), "--precision", args.precision
    ).stderr
    steps = [step for step in logged_steps(args) if "seconds" in step][WARMUP:]
    speed = sum(step["tokens"] for step in steps) / sum(step["seconds"] for step in steps)
    return Result(speed, int(re.search(r"Peak memory[^\d]*([\d,]+) MiB", log)[1].replace(",", "")))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def pytorch(args, script, *flags):
    """Yields each turn's result. Our own peer stays between turns, so that it compiles once; others start anew."""
    sizes = ["--model", args.preset, "--batch-tokens", TOKENS, "--steps", args.steps, "--warmup", WARMUP]
    sizes += ["--bfloat16"] * (args.precision == "bfloat16")
    sizes += ["--turns"] * (script == OWN_PEER)
    command = [sys.executable, script, *texts(args), "--vocab", args.work / "pieces.model", *sizes, *flags]
    start = partial(subprocess.Popen, list(map(str, command)), 0, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    while True:
        world = os.environ | {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        world |= {"LD_PRELOAD": tcmalloc(), "OMP_NUM_THREADS": "1"}
        ranks = [start(env=world | {"RANK": rank}) for rank in "01"]
        for result in (json.loads(line) for line in ranks[0].stdout if line.startswith(b"{")):
            yield Result(result["tokens_per_second"], result["peak_rss_mib"])
            for rank in ranks if script == OWN_PEER else ():
                rank.stdin.write(b"\n")
        if any(rank.wait() for rank in ranks):
            sys.exit(f"{command} failed")


def flops_per_token(preset):
    """In the weights' matmuls, forward and backward, with one source token for each target token."""
    model = PRESETS[preset].model
    square, feed = model.width**2, 2 * model.width * model.ffn_width
    layers = model.encoder_layers * (4 * square + feed) + model.decoder_layers * (8 * square + feed)
    return 6 * (layers + VOCAB * model.width)


def seconds_of(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def matmul_limit(args, size=2048):
    """The speed if a step were only its matmuls, at the rate of large ones on both cores at once.

    The faster of NumPy's BLAS and our kernel sets it: OpenBLAS uses AVX2 on a processor that it does not know.
    """

    def rate(matmul):
        a, b, out = np.random.default_rng(0).random((3, size, size), np.float32)
        return 2 * size**3 / min(seconds_of(partial(matmul, out, a, b)) for _ in range(7))

    blas = [lambda out, a, b: np.matmul(a, b, out)] * 2
    ours = [host_kernels(args.precision).matmul for _ in range(2)]
    with ThreadPoolExecutor() as pool:
        return Result(max(sum(pool.map(rate, cores)) for cores in (blas, ours)) / flops_per_token(args.preset))


def take_turns(contenders, rounds):
    results = {name: [] for name in contenders}
    for number in range(rounds):
        for name in list(contenders)[:: -1 if number % 2 else 1]:
            results[name].append(contenders[name]())
            print(f"  round {number + 1}, {name}: {results[name][-1].speed:,.0f} tokens/s", file=sys.stderr)
    for name, found in results.items():
        memory = f", {max(result.mebibytes for result in found)} MiB a rank" if found[0].mebibytes else ""
        print(f"{name}: {summary((result.speed for result in found), 0)} tokens/s{memory}")
    return results


def print_ratio(results, name, *rivals):
    rounds = zip(results[name], *(results[rival] for rival in rivals), strict=True)
    ratios = [ours.speed / max(other.speed for other in others) for ours, *others in rounds]
    print(f"{name} / {'the fastest peer' if len(rivals) > 1 else rivals[0]}: {summary(ratios)}")


def race(args):
    peers = {}
    for script in args.peer or [OWN_PEER]:
        for mode in args.modes:
            peers[f"{script.stem}, {mode}"] = partial(next, pytorch(args, script, *["--compile"] * (mode != "eager")))
    for untimed_turn in peers.values():
        untimed_turn()
    ours = {"matmul limit": partial(matmul_limit, args), "mpitrain": partial(mpitrain, args, 2)}
    results = take_turns(ours | peers, args.rounds)
    for rival in ["matmul limit", *peers]:
        print_ratio(results, "mpitrain", rival)
    if len(peers) > 1:
        print_ratio(results, "mpitrain", *peers)


def scale(args):
    layouts = {"two ranks": (2, 1), "one thread": (1, 1), "two threads": (1, 2)}
    results = take_turns({name: partial(mpitrain, args, *layout) for name, layout in layouts.items()}, args.rounds)
    for name in "two ranks", "two threads":
        print_ratio(results, name, "one thread")


def random_matrix(kernels, rows, columns):
    out = kernels.empty(rows * columns, np.float32).reshape(rows, columns)
    np.random.default_rng(0).random(dtype=np.float32, out=out)
    return out


def matmuls(args):
    """On one core, the three matmuls that each matrix of the preset takes part in."""
    kernels, model, rows = host_kernels(args.precision), PRESETS[args.preset].model, 1024
    matrix = partial(random_matrix, kernels)
    for outputs in model.width, 3 * model.width, model.ffn_width, VOCAB:
        x, weight, y = matrix(rows, model.width), matrix(outputs, model.width), matrix(rows, outputs)
        for name, (a, b) in {"forward": (x, weight.T), "input": (y, weight), "weight": (y.T, x)}.items():
            out = matrix(len(a), b.shape[1])
            both = partial(kernels.matmul, out, a, b), partial(np.matmul, a, b, out)
            pairs = [[seconds_of(work) for work in both] for _ in range(5 * args.rounds)]
            rate = 2e-9 * out.size * len(b) / median(ours for ours, _ in pairs)
            ratio = summary(blas / ours for ours, blas in pairs)
            print(f"{model.width} -> {outputs}, {name}: {rate:.0f} GFLOP/s, {ratio} times NumPy")


def decoding(args, width=576, outputs=3072, matrices=24):
    """SmolLM2-135M's widest layer on one core. The matrices together are several times as large as a cache."""
    kernels = CpuKernels(1)
    weights = random_matrix(kernels, matrices * outputs, width).reshape(matrices, outputs, width)
    for rows in 1, 8, 32, 128:
        x, out = random_matrix(kernels, rows, width), random_matrix(kernels, rows, outputs)

        def ours(x=x, out=out):
            for weight in weights:
                kernels.matmul(out, x, weight.T)

        def blas(x=x, out=out):
            for weight in weights:
                np.matmul(x, weight.T, out)

        pairs = [(seconds_of(ours), seconds_of(blas)) for _ in range(args.rounds)]
        rate = 2e-9 * rows * weights.size / median(ours for ours, _ in pairs)
        print(f"{rows} rows: {rate:.0f} GFLOP/s, {summary(blas / ours for ours, blas in pairs)} times NumPy")


def window(args, length=4096, size=512, heads=4):
    kernels = CpuKernels(1)
    q, k, v, out, dq, dk, dv, dout = (random_matrix(kernels, length, 64 * heads) for _ in range(8))
    lse = random_matrix(kernels, length, heads)
    segments = Segments(np.array([[0, length, 0, length]], np.int32), np.arange(length, dtype=np.int32), length, length)

    def both_passes(window):
        attention = Attention(64, 0.125, causal=True, window=window)
        kernels.attend(out, lse, q, k, v, segments, attention)
        kernels.attend_backward(dq, dk, dv, None, dout, out, lse, q, k, v, segments, attention)

    shares = [seconds_of(partial(both_passes, size)) / seconds_of(partial(both_passes, 0)) for _ in range(args.rounds)]
    seen = np.arange(1, length + 1)
    print(f"a window of {size} in {length:,} tokens has {np.minimum(seen, size).sum() / seen.sum():.2f} of the scores,")
    print(f"and takes {summary(shares)} of the time")


def start(args):
    def until_first_step():
        command, began = train_command(args, 2), time.perf_counter()
        with subprocess.Popen(["mpiexec", "-n", "2", *command], stderr=subprocess.DEVNULL) as process:
            while not (steps := logged_steps(args)):
                if process.poll() is not None:
                    sys.exit(f"{command} failed")
                time.sleep(0.01)
            return time.perf_counter() - began - steps[0]["seconds"]

    with tempfile.TemporaryDirectory() as empty:
        load = [sys.executable, "-c", "from mpitrain.kernels.cpu import CpuKernels; CpuKernels()"]
        cold = partial(run, "env", f"XDG_CACHE_HOME={empty}", f"TMPDIR={empty}", *load)
        print(f"compiling the kernels, once: {seconds_of(cold):.1f} s")
    print(f"until the first step begins: {summary(until_first_step() for _ in range(args.rounds))} s")
    print(f"--help: {summary(seconds_of(partial(run, *MPITRAIN, '--help')) for _ in range(args.rounds))} s")


def memory(args, steps=2000):
    marks = [steps * percent // 100 - 50 for percent in (7, 25, 50, 75, 100)]  # clear of the checkpoints
    with subprocess.Popen(train_command(args, steps, tokens=128), stderr=subprocess.DEVNULL) as process:
        while marks and process.poll() is None:
            if (step := len(logged_steps(args))) >= marks[0]:
                resident = re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]
                print(f"step {step}: {int(resident) / 1024:.1f} MiB", flush=True)
                marks.pop(0)
            time.sleep(0.25)
    if process.returncode:
        sys.exit("training failed")


def main():
    tasks = {task.__name__: task for task in (race, scale, matmuls, decoding, window, start, memory)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("task", choices=tasks)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--work", type=Path, help="keeps the prepared corpus for the next time")
    parser.add_argument("--preset", choices=["tiny", "small"], default="tiny")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=8, help="timed in each run")
    parser.add_argument("--peer", type=Path, action="append", help="scripts with torch_peer.py's flags and output")
    parser.add_argument("--modes", nargs="+", choices=["eager", "compiled"], default=["eager", "compiled"])
    add_precision(parser)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        args.work = args.work or Path(temporary)
        if args.task not in ("matmuls", "decoding", "window"):
            if args.data is None:
                parser.error(f"{args.task} needs --data")
            args.work.mkdir(parents=True, exist_ok=True)
            prepare(args)
        tasks[args.task](args)


if __name__ == "__main__":
    main()
