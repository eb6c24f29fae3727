import argparse
import os
import sys
from pathlib import Path

from mpitrain.cli import options
from mpitrain.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=options.MODEL_HELP)
    parser.add_argument("--input", default="-", metavar="FILE", help="a sentence a line (default: standard input)")
    parser.add_argument("--output", default="-", metavar="FILE", help="default: standard output")
    options.add_average(parser)
    options.add_search(parser)
    options.add_layout(parser)


def check_output(output: Path, source: Path) -> None:
    """Before the work, so that none is lost."""
    if output.is_dir() or not os.access(output if output.exists() else output.parent, os.W_OK):
        raise InputError(f"cannot write {output}: it is a folder, or its folder is missing or read-only")
    if output.is_file() and source.is_file() and output.samefile(source):
        raise InputError(f"--output would overwrite the input, {source}")


def run(args: argparse.Namespace) -> None:
    from mpitrain import api
    from mpitrain.comm import world
    from mpitrain.data.readers import read_lines
    from mpitrain.system.files import write_whole

    comm = world()
    if args.output != "-":
        comm.on_root(lambda: check_output(Path(args.output), Path(args.input)))
    model = api.load(args.model, average=args.average, settings=options.changes(args))
    if args.input == "-" and comm.rank == 0:
        print("Reading standard input to its end; --input names a file instead.", file=sys.stderr, flush=True)
    lines = comm.on_root(lambda: read_lines(args.input, side="source"))
    text = "".join(line + "\n" for line in model.translate(lines, **options.search(args))).encode()
    if args.output != "-":
        comm.on_root(lambda: write_whole(args.output, text))
    elif comm.rank == 0:
        sys.stdout.buffer.write(text)
