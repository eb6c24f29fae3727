"""What the communicator costs a training step: its guards, and gradient reduction on a slow link.

    python benchmarks/overlap.py     # needs root; the two hosts are network namespaces

Guards: every collective of a step is charged a whole barrier, which is an agreement and nothing else, and the
watchdog's thread is charged all its processor time. That is an upper bound.

Overlap: the link is limited so that reducing the gradients takes as long as the backward pass. The trainer's
steps then take turns at reducing in the background, reducing at once, and not reducing at all.
"""

import argparse
import json
import sys
import tempfile
import threading
import time
from collections import defaultdict
from pathlib import Path

import numpy as np

import mpitrain
from mpitrain.comm import Communicator, world
from mpitrain.data.synthetic import generate
from mpitrain.parallel.data_parallel import ParameterBuffers

MODES = ("background", "at once", "none")
WARM_STEPS = 3


class Steps:
    """Watches the trainer's steps, and switches how it reduces gradients."""

    def __init__(self, comm):
        self.registry, self.records = comm._group.registry, []
        all_reduce, settle = Communicator.all_reduce, ParameterBuffers.finish_gradient_sync
        self.times, self.nbytes = [], 0

        def reducing(comm, x, op="sum", wait=True):
            if wait:
                return all_reduce(comm, x, op)
            self.times.append(time.perf_counter())
            self.nbytes += x.nbytes
            return all_reduce(comm, x[:0] if self.mode() == "none" else x, op, wait=self.mode() == "at once")

        def settling(buffers):
            settle(buffers)
            calls = sum(self.registry.calls().values())
            self.records.append((self.mode(), self.times[-1] - self.times[0], self.nbytes, calls))
            self.times, self.nbytes = [], 0

        Communicator.all_reduce, ParameterBuffers.finish_gradient_sync = reducing, settling

    def mode(self):
        return MODES[len(self.records) % len(MODES)]


def barrier_seconds(comm):
    times = []
    for _ in range(300):
        began = time.perf_counter()
        comm.barrier()
        times.append(time.perf_counter() - began)
    return float(np.median(times))


def job(args, folder):
    comm = world()
    began, steps = time.monotonic(), Steps(comm)
    if not (corpus := folder / "corpus.h5").exists():
        mpitrain.prepare(corpus, pairs=folder / "pairs.tsv", vocab_size=500, vocab_type="bpe")
    flags = {"preset": args.preset, "batch_tokens": args.batch_tokens, "threads": 1, "eval_every": 0}
    run = mpitrain.train(data=corpus, out=folder / args.job, steps=WARM_STEPS + 3 * args.turns, **flags)
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    measured = list(zip(steps.records, [line["seconds"] for line in lines if "loss" in line], strict=True))
    seconds, backward = defaultdict(list), defaultdict(list)
    for (mode, span, *_), step in measured[WARM_STEPS:]:
        seconds[mode].append(step)
        backward[mode].append(span)
    watchdog = next(thread for thread in threading.enumerate() if thread.name == "mpitrain-watchdog")
    figures = {mode: np.median(seconds[mode]) for mode in MODES} | {
        "backward": np.median(backward["none"]),
        "bytes": steps.records[-1][2],
        "calls": np.median(np.diff([record[3] for record in steps.records])),
        "watchdog": time.clock_gettime(time.pthread_getcpuclockid(watchdog.ident)) / (time.monotonic() - began),
        "barrier": barrier_seconds(comm),
    }
    if comm.rank == 0:
        print(json.dumps(figures))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--preset", default="small")
    parser.add_argument("--batch-tokens", type=int, default=2048)
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--job", help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.job:
        job(args, args.folder)
        return
    sys.path.insert(0, str(Path(__file__).parent.parent))
    from tests.hosts import two_hosts

    with two_hosts() as hosts, tempfile.TemporaryDirectory() as folder:
        Path(folder, "pairs.tsv").write_text("".join(f"{a}\t{b}\n" for a, b in generate(6000, 0)), "utf-8")

        def measure(*options):
            return json.loads(hosts.python(2, *sys.argv, "--folder", folder, *options, timeout=900).stdout)

        free = measure("--job", "free")
        guards = free["calls"] * free["barrier"] / free["background"] + free["watchdog"]
        print(
            f"Guards: {free['calls']:.0f} collectives of {free['barrier'] * 1e6:.0f} us in a step of "
            f"{free['background'] * 1e3:.0f} ms, and {free['watchdog']:.2%} for the watchdog: {guards:.2%}"
        )
        rate = round(free["bytes"] * 8 / free["backward"] / 1e6)
        hosts.limit(f"{rate}mbit")
        slow = measure("--job", "slow")
        hidden = (slow["at once"] - slow["background"]) / (slow["at once"] - slow["none"])
        steps = ", ".join(f"{mode} {slow[mode] * 1e3:.0f} ms" for mode in MODES)
        print(f"At {rate} Mbit/s, with a backward pass of {slow['backward'] * 1e3:.0f} ms: {steps}")
        print(f"Overlap hides {hidden:.0%} of the reduction")


if __name__ == "__main__":
    main()
