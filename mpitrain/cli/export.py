import argparse
import contextlib

from mpitrain.cli import decoding, options
from mpitrain.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=options.MODEL_HELP)
    parser.add_argument("--out", required=True, action=options.Once, metavar="DIR", help="a new or empty folder")
    parser.add_argument("--overwrite", action="store_true", help="replace another export there")
    parser.add_argument("--adapter", action="store_true", help="write LoRA as a PEFT adapter, instead of merging it")
    parser.add_argument(
        "--dtype",
        choices=["float32", "bfloat16", "float16"],
        default="float32",
        help="of the weights; 16 bits can undo a small fine-tune (default float32)",
    )
    decoding.add_choice(parser)


def run(args: argparse.Namespace) -> None:
    from mpitrain.comm import world
    from mpitrain.console import Console
    from mpitrain.weights.huggingface import export, export_adapter
    from mpitrain.weights.opening import find_again, open_model, places_of

    comm = world()
    console = Console(comm.rank == 0)
    saved = open_model(comm, args.model, console, args.average, args.best, args.last)
    console.say(f"Model: {saved.description}")
    if args.adapter:
        export_adapter(comm, saved, args.out, console, dtype=args.dtype, overwrite=args.overwrite)
        return
    config = None if saved.step is None else getattr(saved, "config", None)  # Only what was trained here has one.
    training = config.train if config else None
    start = getattr(saved, "base", None)
    if args.dtype != "float32" and training and training.init and not start:
        with contextlib.suppress(InputError):  # If it is gone, the rounding is measured against the weights.
            if record := getattr(saved, "checkpoints", [saved])[-1].progress.get("origin"):
                start = find_again(comm, record, places_of(comm, record, training.init), console)
            else:
                start = open_model(comm, training.init, console)
    export(comm, saved, args.out, console, training, dtype=args.dtype, start=start, overwrite=args.overwrite)
