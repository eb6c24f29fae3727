"""Flags that the commands of inference share."""

from __future__ import annotations

import argparse
import json
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from mpitrain.cli import options

if TYPE_CHECKING:
    from mpitrain.api.loading import LoadedModels

SEARCH = ("beam", "length_penalty", "prefix", "target_prefix", "max_tokens", "temperature", "top_k", "top_p")


def add_models(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("models", nargs="+", metavar="MODEL", help=f"{options.MODEL_HELP}; several are an ensemble")
    add_choice(parser)


def add_choice(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("which checkpoint of a run (default: its best, if validated; RUN@STEP names one)")
    group.add_argument("--best", action="store_true", help="its best; refuses a run that has none")
    group.add_argument("--last", action="store_true", help="its newest")
    group.add_argument("--average", type=int, metavar="N", help="the mean of its N newest")


def add_file(parser: Any, flag: str, text: str, **more: Any) -> None:
    parser.add_argument(flag, action=options.Once, metavar="FILE", help=text, **more)


def add_columns(parser: argparse.ArgumentParser, metavar: str) -> None:
    parser.add_argument("--columns", action=options.Once, metavar=metavar, help="of a table: names, or numbers from 1")


def add_output(parser: argparse.ArgumentParser) -> None:
    add_file(parser, "--output", "default: standard output. Into a file, a stopped job continues")
    parser.add_argument(
        "--time-limit", dest="stop_before", default="", metavar="HH:MM:SS", help="exit with status 75 before this"
    )
    parser.set_defaults(began=time.monotonic())


def add_prefix(parser: Any) -> None:
    parser.add_argument("--prefix", default="", metavar="TEXT", help="put before each source, such as T5's task")


def add_sampling(parser: Any) -> None:
    parser.add_argument("--temperature", type=float, metavar="X", help="0 is greedy (default 1)")
    parser.add_argument("--top-k", type=int, metavar="N", help="draw from the N likeliest tokens")
    parser.add_argument("--top-p", type=float, metavar="P", help="draw from the likeliest that sum to P")
    parser.add_argument(
        "--seed", dest="sampling_seed", type=int, metavar="N", help="one seed gives one text (default 1)"
    )


def add_search(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("search")
    group.add_argument("--beam", type=int, metavar="N", help="1 is greedy (default 4)")
    group.add_argument(
        "--length-penalty", type=float, default=0.6, metavar="X", help="scores are divided by ((5 + length) / 6)^X"
    )
    add_prefix(group)
    group.add_argument(
        "--target-prefix", default="", metavar="TEXT", help="starts each translation, as NLLB's language"
    )
    group.add_argument(
        "--max-tokens", type=int, metavar="N", help="of a translation (default: twice the source's + 16)"
    )
    add_sampling(parser.add_argument_group("sampling, which any of the first three puts in place of the search"))


def search_keywords(args: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(args, name) for name in SEARCH} | {"seed": args.sampling_seed}


def load(args: argparse.Namespace, inputs: Sequence[str]) -> LoadedModels:
    """Checks the output first, since loading may take minutes."""
    from mpitrain.api.loading import LoadedModels
    from mpitrain.api.outputs import check_output
    from mpitrain.comm import world

    world().on_root(lambda: check_output(args.output or "-", inputs), bounded=True)
    loaded = LoadedModels(world(), args.models, options.changes(args), args.average, args.best, args.last)
    loaded.console.say(f"Model: {loaded.description}")
    if "-" in inputs:
        loaded.console.say("Reading standard input. Only a job that reads and writes files can be continued.")
    return loaded


def json_line(value: Any) -> str:
    """Unicode's own line breaks are escaped, so that every reader finds one line."""
    text = json.dumps(value, ensure_ascii=False)
    return text.replace("\x85", "\\u0085").replace("\u2028", "\\u2028").replace("\u2029", "\\u2029") + "\n"
