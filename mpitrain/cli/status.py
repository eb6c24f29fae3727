import argparse
import dataclasses
import json
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    about = "runs, or folders of them; by default those in the present folder and in the queue"
    parser.add_argument("runs", nargs="*", type=Path, metavar="RUN", help=about)
    parser.add_argument("--json", action="store_true", help="print a list for programs")


def run(args: argparse.Namespace) -> None:
    from mpitrain.status.runs import statuses
    from mpitrain.status.table import table

    rows = statuses(args.runs)
    if args.json:
        print(json.dumps([dataclasses.asdict(row) for row in rows], indent=2))
    else:
        print(table(rows) if rows else "There are no runs in this folder, and none in the queue.")
