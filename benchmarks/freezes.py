"""Stops one rank of `prepare`, `train` or `translate` at a random moment between MPI's start and its exit.

    python benchmarks/freezes.py --trials 100

A trial passes if the job ends with an error within its limit, and names the stopped rank. Jobs mostly sleep, so
several run at a time.
"""

import argparse
import contextlib
import os
import random
import re
import signal
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).parent.parent))

from mpitrain.system.processes import is_alive, state
from tests.launch import Launcher

RANKS = 2
ENDING_SECONDS = 12
"""Beyond the time-out: for the report, and for the launcher to end the other ranks."""
WORDS = ["red", "green", "small", "tall", "dog", "cat", "bird", "sees", "hears", "the", "a", "runs"]


class Outcome(NamedTuple):
    command: str
    seconds: float
    named_by: str | None
    output: str


def arguments(command, folder, out):
    """`folder` holds the text, and what the undisturbed runs made of it."""
    return {
        "prepare": ["--source", folder / "source", "--target", folder / "target", "--vocab-size", 40, "--out", out],
        "train": ["--data", folder / "prepare", "--out", out, "--steps", 4, "--save-every", 2, "--batch-tokens", 200],
        "translate": [folder / "train", "--input", folder / "few", "--output", out, "--beam", 2],
    }[command]


def children(process):
    with contextlib.suppress(OSError):
        return [
            int(pid) for path in Path(f"/proc/{process}/task").glob("*/children") for pid in path.read_text().split()
        ]
    return []


def when_starting_mpi(job, rank):
    """The rank's process id, once it has loaded the MPI library."""
    while job.poll() is None:
        for process in children(job.pid):
            with contextlib.suppress(OSError):
                is_it = f"OMPI_COMM_WORLD_RANK={rank}\0".encode() in Path(f"/proc/{process}/environ").read_bytes()
                if is_it and b"libmpi" in Path(f"/proc/{process}/maps").read_bytes():
                    return process
        time.sleep(0.005)
    raise RuntimeError(job.communicate()[1])


def lifetime(command, folder):
    """Of a rank in an undisturbed run."""
    with Launcher().start(RANKS, "-m", "mpitrain", command, *arguments(command, folder, folder / command)) as job:
        process = when_starting_mpi(job, 0)
        began = time.monotonic()
        while is_alive(process):
            time.sleep(0.005)
        seconds = time.monotonic() - began
        errors = job.communicate()[1]
        assert job.returncode == 0, errors
    return seconds


def freeze(command, folder, rank, moment, timeout):
    """None if the rank had exited by that moment."""
    out = Path(tempfile.mkdtemp(dir=folder)) / "out"
    start = ["-m", "mpitrain", command, *arguments(command, folder, out)]
    with Launcher().start(RANKS, *start, env={"MPITRAIN_TIMEOUT": str(timeout)}) as job:
        process = when_starting_mpi(job, rank)
        time.sleep(moment)
        with contextlib.suppress(ProcessLookupError):
            os.kill(process, signal.SIGSTOP)
        began = time.monotonic()
        while is_alive(process) and state(process) != "T":
            time.sleep(0.005)
        if not is_alive(process):
            return None
        output = job.communicate(timeout=10 * (timeout + ENDING_SECONDS))[1]
    named_by = None
    if job.returncode and re.search(rf"rank {rank} on \S+ does not answer", output):
        named_by = "the watchdog's report"
    elif job.returncode and re.search(rf"rank {rank} on \S+ \(process {process}\) has been stopped", output):
        named_by = "its sentinel alone"
    return Outcome(command, time.monotonic() - began, named_by, output)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--trials", type=int, default=100)
    parser.add_argument("--timeout", type=float, default=4)
    parser.add_argument("--at-a-time", type=int, default=4)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        words = random.Random(0)
        lines = [" ".join(words.choices(WORDS, k=6)) + "\n" for _ in range(2000)]
        (folder / "source").write_text("".join(lines))
        (folder / "target").write_text("".join(lines).upper())
        (folder / "few").write_text("".join(lines[:16]))
        lifetimes = {command: lifetime(command, folder) for command in ("prepare", "train", "translate")}

        def trial(number):
            draw = random.Random(number)
            command = list(lifetimes)[number % len(lifetimes)]
            outcome = None
            while outcome is None:  # Jobs that run side by side take longer, so moments are drawn from a longer span.
                moment = draw.uniform(0, 1.3 * lifetimes[command])
                outcome = freeze(command, folder, draw.randrange(RANKS), moment, args.timeout)
            named_by = outcome.named_by or "nobody"
            print(f"{number}: {command} at {moment:.2f} s, named by {named_by}, {outcome.seconds:.1f} s", flush=True)
            return outcome

        with ThreadPoolExecutor(args.at_a_time) as pool:
            outcomes = list(pool.map(trial, range(args.trials)))
    failed = [each for each in outcomes if not each.named_by or each.seconds > args.timeout + ENDING_SECONDS]
    for each in failed:
        print(f"FAILED: {each.command}, after {each.seconds:.1f} s\n{each.output}")
    print(f"{len(outcomes) - len(failed)} of {len(outcomes)} passed, with a time-out of {args.timeout:g} s")
    print(f"The slowest job ended {max(each.seconds for each in outcomes):.1f} s after the stop")
    for named_by, count in Counter(each.named_by for each in outcomes).items():
        print(f"{count} named by {named_by}")
    phases = (re.search(r"has been stopped for \S+ s( while \w+)?", each.output) for each in outcomes)
    for phase, count in Counter(phase and (phase[1] or " at other work") for phase in phases).items():
        print(f"{count} stopped{phase or ' unseen by the sentinel'}")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
