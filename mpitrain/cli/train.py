import argparse
from pathlib import Path

from mpitrain.cli import options
from mpitrain.config import flags
from mpitrain.stopping.signals import catching_signals


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("recipe", nargs="?", metavar="RECIPE.toml", help="settings; flags override them")
    parser.add_argument(
        "--out", required=True, action=options.Once, metavar="RUN", help="the run's folder; an existing run resumes"
    )
    options.add_flags(parser, flags.TRAINING)
    options.add_layout(parser)


def run(args: argparse.Namespace) -> None:
    with catching_signals() as signals:
        from mpitrain import api
        from mpitrain.comm import world

        api.train_with(signals, world(), args.recipe, Path(args.out), options.changes(args))
