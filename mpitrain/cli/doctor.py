"""`mpitrain doctor`: checks a cluster, and names the fix for each problem."""

import argparse
import json
from pathlib import Path

from mpitrain.errors import MpitrainError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", nargs="?", type=Path, default=Path(), help="where runs will be kept; default: here")
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")


def run(args: argparse.Namespace) -> None:
    from mpitrain.doctor.diagnosis import diagnose
    from mpitrain.doctor.table import render

    findings = diagnose(args.folder)
    if "launcher" in findings:
        print(json.dumps(findings, indent=2) if args.json else render(findings), flush=True)
    if fatal := [problem for problem in findings["problems"] if problem["fatal"]]:
        raise MpitrainError(f"training cannot work here: {fatal[0]['problem']}")
