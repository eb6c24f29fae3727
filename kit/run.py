"""Runs the main job, the GPU tests and the races against PyTorch, from a kit and with no network.

It goes on past failures, and ends within 9 minutes. After each part it adds to summary.txt and logs.zip.
"""

import argparse
import contextlib
import fnmatch
import os
import re
import signal
import socket
import subprocess
import sys
import tarfile
import tempfile
import threading
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from kit.parts import CHECK_SECONDS, Command, Part, parts

PROJECT = Path(__file__).resolve().parent.parent
ALL_SECONDS = 525
"""With the time that it takes to stop a part, under 9 minutes."""
UNAVAILABLE = "unavailable"
GRACE_SECONDS = 3
POLL_SECONDS = 0.1
STAND_INS = {
    "cpu": "The CPU stands in for the card, at small sizes",
    "idle": "The card runs nothing, so only the host's work is done and no value is checked",
}
MPI_SETTINGS = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "PRTE_MCA_hwloc_default_binding_policy": "none",  # parts that run side by side would all take the first cores
    "OMPI_MCA_mpi_yield_when_idle": "1",
    "OMPI_MCA_opal_cuda_support": "1",
    # One host: shared memory alone, with nothing that looks for a network.
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "^ofi,tcp,uct,usnic",
    "OMPI_MCA_osc": "^ucx",
    "OMPI_MCA_coll": "^ucc",
}


def unpack(kit: Path, work: Path) -> dict[str, str]:
    """Returns the environment in which the parts find what was unpacked."""
    mpi, site = work / "mpi", work / "site"
    if not site.exists():
        for name in "mpi.tar.gz", "data.tar.gz":
            with tarfile.open(kit / name) as archive:
                archive.extractall(work, filter="data")
        for wheel in (kit / "wheels").iterdir():
            with zipfile.ZipFile(wheel) as package:
                package.extractall(site)

    def in_front(variable: str, *folders: Path) -> dict[str, str]:
        return {variable: os.pathsep.join(filter(None, [*map(str, folders), os.environ.get(variable)]))}

    environment = os.environ | MPI_SETTINGS | in_front("PATH", mpi / "bin") | in_front("PYTHONPATH", PROJECT, site)
    environment |= dict.fromkeys(["OPAL_PREFIX", "PMIX_PREFIX", "PRTE_PREFIX"], str(mpi))
    environment["MPI4PY_LIBMPI"] = str(mpi / "lib" / "libmpi.so.40")
    return environment | {"PYTHONUNBUFFERED": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "HF_HUB_OFFLINE": "1"}


def on_device(environment: dict[str, str], device: str) -> dict[str, str]:
    if device != "idle":
        return environment | {"MPITRAIN_TEST_DEVICE": device}
    path = os.pathsep.join([str(PROJECT / "tests/kernels/emulator/idle"), environment["PYTHONPATH"]])
    return environment | {"PYTHONPATH": path, "PYTEST_PLUGINS": "sitecustomize"}


def loopback_works() -> bool:
    """Open MPI's launcher reaches its ranks through it, and without it fails with only a status."""
    try:
        with socket.create_server(("127.0.0.1", 0)) as own, socket.create_connection(own.getsockname(), timeout=2):
            return True
    except OSError:
        return False


class Runner:
    def __init__(self, environment: dict[str, str], logs: Path, results: Path) -> None:
        self.environment, self.logs = environment, logs
        self.summary, self.archive = results / "summary.txt", results / "logs.zip"
        self.failed: list[str] = []
        self.unavailable: list[str] = []
        self.writing, self.interrupted = threading.Lock(), threading.Event()
        for folder in logs, results:
            folder.mkdir(parents=True, exist_ok=True)
        self.summary.write_text("")
        self.archive.unlink(missing_ok=True)

    def say(self, line: str) -> None:
        with self.writing, self.summary.open("a", encoding="utf-8") as summary:
            summary.write(line + "\n")
            print(line, flush=True)

    def execute(self, command: Command, log: Path, deadline: float) -> str:
        """Returns what went wrong, if anything did."""
        with log.open("ab") as output:
            try:
                process = subprocess.Popen(
                    command,
                    cwd=PROJECT,
                    env=self.environment,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    start_new_session=True,
                )
            except OSError as error:
                output.write(f"cannot start {command[0]}: {error.strerror}\n".encode())
                return "FAILED"
        while time.monotonic() < deadline and not self.interrupted.wait(POLL_SECONDS):
            if process.poll() is not None:
                return "FAILED" if process.returncode else ""
        for ending in signal.SIGINT, signal.SIGKILL:  # on INT, pytest ends the jobs that its test has started
            with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, ending)
                process.wait(GRACE_SECONDS)
        return "STOPPED" if self.interrupted.is_set() else "TIMED OUT"

    def run(self, part: Part, seconds: float, deadline: float) -> None:
        began, log = time.monotonic(), self.logs / f"{part.name}.log"
        log.write_text("")
        fault = "NOT RUN" if began >= deadline or self.interrupted.is_set() else ""
        if not fault and part.probe and self.execute(part.probe, log, min(began + seconds, deadline)) == "FAILED":
            fault = UNAVAILABLE
        for command in part.commands:
            fault = fault or self.execute(command, log, min(began + seconds, deadline))
        text = log.read_text("utf-8", "replace")
        if not fault and not re.search(part.proof, text):
            fault = "NO TEST RAN"
        if fault:
            (self.unavailable if fault == UNAVAILABLE else self.failed).append(part.name)
        with self.writing, zipfile.ZipFile(self.archive, "a", zipfile.ZIP_DEFLATED) as archive:
            archive.write(log, log.name)
        shown = text.strip().splitlines()[-(7 if fault or part.timed else 1) :]
        heading = f"{part.name:18}{fault or 'passed':12}{time.monotonic() - began:4.0f} s"
        self.say("\n    ".join([heading, *(line[:200] for line in shown)]))

    def run_all(self, chosen: list[Part], at_once: int, patience: float, began: float) -> None:
        deadline = began + ALL_SECONDS * patience
        timed = [part for part in chosen if part.timed]
        checks_end = min(deadline, began + CHECK_SECONDS * patience) if timed else deadline
        with ThreadPoolExecutor(at_once) as pool:
            checks = [part for part in chosen if not part.timed]
            list(pool.map(lambda part: self.run(part, part.seconds * patience, checks_end), checks))
        for part in timed:
            self.run(part, part.seconds * patience, deadline)


def main() -> None:
    began, names = time.monotonic(), [part.name for part in parts(Path(), "cuda")]
    parser = argparse.ArgumentParser(description=__doc__, epilog=f"The parts: {', '.join(names)}.")
    parser.add_argument("parts", nargs="*", metavar="PART", help="names, or patterns such as 'race-*' (default: all)")
    parser.add_argument("--device", choices=["cuda", *STAND_INS], default="cuda", help="cpu and idle try the kit")
    parser.add_argument("--results", type=Path, default=Path("gpu-kit-results"), metavar="DIR")
    parser.add_argument("--work", type=Path, metavar="DIR", help="keeps what is unpacked and prepared, for more runs")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)), help="parts that run side by side")
    parser.add_argument("--patience", type=float, default=1.0, metavar="X", help="multiplies every time limit")
    parser.add_argument("--kit", type=Path, default=PROJECT / "build" / "gpu-kit", metavar="DIR")
    args = parser.parse_args()
    if unknown := [pattern for pattern in args.parts if not fnmatch.filter(names, pattern)]:
        parser.error(f"there is no part {unknown[0]}; choose from {', '.join(names)}")
    if args.jobs < 1 or not args.patience > 0:
        parser.error("--jobs and --patience must be positive")
    if not (args.kit / "python-version").exists():
        parser.error(f"there is no kit in {args.kit}: `make gpu-kit DATA=FOLDER` packs one, on a host with a network")
    packed_for, running = (args.kit / "python-version").read_text(), "{}.{}".format(*sys.version_info)
    if packed_for != running:
        parser.error(
            f"the kit is for Python {packed_for}, not {running}: set PYTHON, or pack it with --python {running}"
        )

    with tempfile.TemporaryDirectory(prefix="gpu-kit-") as temporary:
        work = (args.work or Path(temporary)).resolve()
        runner = Runner(on_device(unpack(args.kit, work), args.device), work / "logs", args.results)
        for ending in signal.SIGINT, signal.SIGTERM:
            signal.signal(ending, lambda *_: runner.interrupted.set())
        if args.device in STAND_INS:
            runner.say(f"{STAND_INS[args.device]}: no figure below says anything about a GPU.")
        if not loopback_works():
            runner.say("Loopback is down, so every part with two ranks will fail; `ip link set lo up` brings it up.")
        chosen = []
        for part in parts(work, args.device):
            if not any(fnmatch.fnmatch(part.name, pattern) for pattern in args.parts or ["*"]):
                continue
            if part.needs_card and args.device == "cpu":
                runner.say(f"{part.name:18}needs a card")
            else:
                chosen.append(part)
        runner.run_all(chosen, args.jobs, args.patience, began)
    verdict = f"; not {', '.join(runner.failed)}" if runner.failed else ""
    verdict += f"; unavailable: {', '.join(runner.unavailable)}" if runner.unavailable else ""
    passed = len(chosen) - len(runner.failed) - len(runner.unavailable)
    runner.say(f"{passed} of {len(chosen)} parts passed in {time.monotonic() - began:.0f} s{verdict}")
    sys.exit(1 if runner.failed else 0)


if __name__ == "__main__":
    main()
