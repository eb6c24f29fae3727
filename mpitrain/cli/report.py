import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="run folders, finished or not")
    parser.add_argument("--out", type=Path, metavar="FILE.html", help="the page to write")
    parser.add_argument("--csv", type=Path, metavar="FILE", help="a table to write, with a row for each run")


def run(args: argparse.Namespace) -> None:
    from mpitrain.report.page import write_report

    write_report(args.runs, args.out, args.csv)
