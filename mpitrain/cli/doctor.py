"""`mpitrain doctor`: checks a cluster, and names the cure for each problem."""

import argparse
import json

from mpitrain.errors import MpitrainError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")


def run(args: argparse.Namespace) -> None:
    from mpitrain.doctor.diagnosis import diagnose, render

    findings, speaks = diagnose()
    if speaks:
        print(json.dumps(findings, indent=2) if args.json else render(findings), flush=True)
    if fatal := [problem for problem in findings["problems"] if problem["fatal"]]:
        raise MpitrainError(f"training cannot work here: {fatal[0]['problem']}")
