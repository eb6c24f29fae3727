import argparse

from mpitrain.cli import decoding, options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=options.MODEL_HELP)
    parser.add_argument(
        "--out", required=True, action=options.Once, metavar="DIR", help="a new or empty folder, or an earlier export"
    )
    decoding.add_choice(parser)
    parser.add_argument("--adapter", action="store_true", help="write LoRA as a PEFT adapter, instead of merging it")


def run(args: argparse.Namespace) -> None:
    from mpitrain.comm import world
    from mpitrain.console import Console
    from mpitrain.weights.huggingface import export, export_adapter
    from mpitrain.weights.opening import open_model

    comm = world()
    console = Console(comm.rank == 0)
    saved = open_model(comm, args.model, console, args.average, args.best, args.last)
    console.say(f"Model: {saved.description}")
    if args.adapter:
        export_adapter(comm, saved, args.out, console)
        return
    # Only what was trained here has dropout rates.
    config = None if saved.step is None else getattr(saved, "config", None)
    export(comm, saved, args.out, console, config and config.train)
