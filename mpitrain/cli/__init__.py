"""The command line. Each command is a module with `add_arguments(parser)` and `run(args)`.

Commands import what they need inside `run`, so that `--help` answers at once and starts no MPI.
"""

import argparse
import importlib
import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from mpitrain.cli.failures import reporting_failures
from mpitrain.errors import InputError
from mpitrain.stopping.signals import WARNINGS, hold_signals
from mpitrain.version import __version__

COMMANDS = {
    "demo": "train a small translator on made-up sentences",
    "prepare": "turn text files into a corpus",
    "train": "train a model, or resume a run",
    "translate": "translate lines of text",
    "generate": "continue a prompt with a language model",
    "score": "give the log-probability of each target after its source",
    "evaluate": "score a model: BLEU and chrF, or perplexity",
    "inspect": "describe a corpus, a run or a checkpoint",
    "export": "write a folder that Hugging Face Transformers loads",
    "status": "show what each run is doing",
    "report": "write an HTML page about one run or several",
    "plan": "find the fastest layout that fits",
    "submit": "run a command as a Slurm job",
    "doctor": "check MPI, cores, GPUs and storage",
}
EXTENSIBLE = ("train", "plan", "translate", "generate", "score", "evaluate")


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see `{self.prog} --help`)")


def parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = Parser(prog="mpitrain", description="Train transformers with MPI.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"mpitrain {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if name in argv[:1]:
            module = importlib.import_module(f"mpitrain.cli.{name}")
            module.add_arguments(command)
            if name in EXTENSIBLE:
                command.add_argument(
                    "--extension", action="append", metavar="FILE", help="Python that registers with mpitrain.extend"
                )
            command.set_defaults(run=module.run)
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> None:
    # The kernels split work over their own threads; a second pool in each rank would only compete.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if argv is None and sys.argv[1:2] == ["train"]:
        hold_signals()  # for the process's whole life: a second signal must not spoil its exit status
    with reporting_failures():
        args = parse(sys.argv[1:] if argv is None else argv)
        if argv is None and hasattr(args, "stop_before"):
            signal.pthread_sigmask(signal.SIG_BLOCK, WARNINGS)  # One that comes while the model loads has to wait.
        if getattr(args, "device", "cpu") != "cpu":
            importlib.import_module("mpitrain.comm.gpus").open_before_mpi()
        for file in getattr(args, "extension", None) or ():
            importlib.import_module("mpitrain.extend").load(file)
        args.run(args)
