"""Flags that the commands of inference share."""

from __future__ import annotations

import argparse
import contextlib
import json
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from mpitrain.cli import options

if TYPE_CHECKING:
    from mpitrain.api.loading import LoadedModels
    from mpitrain.api.streaming import Job

DIRECTION = ("prefix", "target_prefix", "source_lang", "target_lang")
SEARCH = ("beam", "length_penalty", "mbr")
SAMPLING = ("max_tokens", "temperature", "top_k", "top_p")


def add_models(parser: argparse.ArgumentParser, count: str = "+") -> None:
    parser.add_argument("models", nargs=count, metavar="MODEL", help=f"{options.MODEL_HELP}; several are an ensemble")
    parser.add_argument(
        "--ignore-generation-config", action="store_true", help="take mpitrain's defaults in place of the model's"
    )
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


def add_direction(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("direction (default: the one that the model was trained in)")
    group.add_argument("--prefix", metavar="TEXT", help="put before each source, such as T5's task")
    group.add_argument("--target-prefix", metavar="TEXT", help="starts each target, and is not scored")
    group.add_argument("--source-lang", metavar="CODE", help="a multilingual model's code, such as fra_Latn")
    group.add_argument("--target-lang", metavar="CODE", help="the same for the target")


def add_truncate(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--truncate", action="store_true", help="of a text too long for the model, read only the end")


def add_sampling(parser: Any) -> None:
    parser.add_argument("--temperature", type=float, metavar="X", help="0 is greedy (default: the model's, or 1)")
    parser.add_argument("--top-k", type=int, metavar="N", help="draw from the N likeliest tokens")
    parser.add_argument("--top-p", type=float, metavar="P", help="draw from the likeliest that sum to P")
    parser.add_argument(
        "--seed", dest="sampling_seed", type=int, metavar="N", help="one seed gives one text (default 1)"
    )


def add_search(parser: argparse.ArgumentParser) -> None:
    add_direction(parser)
    group = parser.add_argument_group("search")
    group.add_argument("--beam", type=int, metavar="N", help="1 is greedy (default: the model's, or 4)")
    group.add_argument(
        "--length-penalty",
        type=float,
        metavar="X",
        help="scores are divided by ((5 + length) / 6)^X (default: the model's penalty, or 0.6)",
    )
    group.add_argument("--max-tokens", type=int, metavar="N", help="of a translation (default: until it ends)")
    group = parser.add_argument_group("sampling, which any of the first four puts in place of the search")
    group.add_argument("--mbr", type=int, metavar="N", help="of N samples, give the one nearest to the others by chrF")
    add_sampling(group)


def sampling_keywords(args: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(args, name) for name in SAMPLING} | {"seed": args.sampling_seed}


def direction_keywords(args: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(args, name) for name in DIRECTION}


def search_keywords(args: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(args, name) for name in SEARCH} | direction_keywords(args) | sampling_keywords(args)


def guarded(args: argparse.Namespace, inputs: Sequence[str]) -> contextlib.AbstractContextManager[None]:
    """Checks the output before all else, since loading may take minutes."""
    from mpitrain.api.common import guarded_output
    from mpitrain.comm import world
    from mpitrain.system.outputs import TEXT
    from mpitrain.weights.choosing import split_step

    models = [split_step(name)[0] for name in args.models]
    return guarded_output(world(), args.output or "-", TEXT, [*inputs, *models], flag="--output")


def load(args: argparse.Namespace) -> LoadedModels:
    from mpitrain.api.loading import LoadedModels
    from mpitrain.comm import world

    changes = options.changes(args)
    return LoadedModels(
        world(), args.models, changes, args.average, args.best, args.last, args.ignore_generation_config
    )


def stream(args: argparse.Namespace, inputs: Sequence[str], job_for: Callable[[LoadedModels], Job]) -> None:
    from mpitrain.api.streaming import Stream

    with guarded(args, inputs):
        loaded = load(args)
        if "-" in inputs:
            loaded.console.say("Reading standard input. Only a job that reads and writes files can be continued.")
        Stream(loaded, job_for(loaded), inputs, args.output or "-", args.stop_before, args.began).run()


def json_line(value: Any) -> str:
    """Unicode's own line breaks are escaped, so that every reader finds one line."""
    text = json.dumps(value, ensure_ascii=False)
    return text.replace("\x85", "\\u0085").replace("\u2028", "\\u2028").replace("\u2029", "\\u2029") + "\n"
