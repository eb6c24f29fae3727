import argparse
import json

from mpitrain.cli import options
from mpitrain.config.layout import MOST_RANKS

RUN_FLAGS = (
    "data",
    "preset",
    "init",
    "steps",
    "epochs",
    "total_tokens",
    "batch_tokens",
    "lora",
    "dropout",
    "loss",
    "teacher",
    "bitwise",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("recipe", nargs="?", metavar="RECIPE.toml", help="settings, as for train")
    options.add_flags(parser, RUN_FLAGS)
    count = options.bounded(1, MOST_RANKS)
    parser.add_argument("--nodes", type=count, metavar="N", help="by default, those that plan was started on")
    parser.add_argument("--ranks-per-node", type=count, metavar="N", help="likewise")
    parser.add_argument("--memory", metavar="SIZE", help="the most for each rank, such as 16G; by default what it has")
    source = parser.add_mutually_exclusive_group()
    source.add_argument(
        "--cluster",
        action=options.Once,
        metavar="FILE",
        help="a calibration or description, or a100, h100 or epyc (128 cores)",
    )
    source.add_argument(
        "--save-calibration", action=options.Once, metavar="FILE", help="keep what was measured, for --cluster"
    )
    parser.add_argument("--json", action="store_true", help="for programs")
    options.add_layout(parser)
    parser.epilog = "A layout flag fixes that choice; the others are searched."


def run(args: argparse.Namespace) -> None:
    from mpitrain.plan.command import PlanRequest, plan
    from mpitrain.plan.summary import as_text

    request = PlanRequest(
        args.recipe, args.cluster, args.nodes, args.ranks_per_node, args.memory, args.save_calibration
    )
    if result := plan(request, options.changes(args)):
        print(json.dumps(result, indent=2) if args.json else as_text(result))
