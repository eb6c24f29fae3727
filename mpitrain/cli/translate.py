from __future__ import annotations

import argparse
from typing import TYPE_CHECKING

from mpitrain.cli import decoding, options

if TYPE_CHECKING:
    from mpitrain.api.loading import LoadedModels
    from mpitrain.decode.translator import Translation


def add_arguments(parser: argparse.ArgumentParser) -> None:
    decoding.add_models(parser)
    decoding.add_file(parser, "--input", "a sentence a line, or a table (default: standard input)")
    decoding.add_columns(parser, "SOURCE")
    decoding.add_output(parser)
    parser.add_argument("--nbest", type=int, metavar="N", help="N lines of `number ||| text ||| logprob ||| score`")
    parser.add_argument("--json", action="store_true", help="a line of JSON for each input, with its hypotheses")
    decoding.add_search(parser)
    options.add_layout(parser)


def as_text(number: int, translation: Translation) -> str:
    return translation.text + "\n"


def as_json(number: int, translation: Translation) -> str:
    return decoding.json_line(translation.as_json())


def as_nbest_list(number: int, translation: Translation) -> str:
    """The format of Moses, which rerankers read. It numbers lines from 0."""
    return "".join(
        f"{number} ||| {each.text} ||| {each.logprob:.6f} ||| {each.score:.6f}\n" for each in translation.hypotheses
    )


def run(args: argparse.Namespace) -> None:
    from mpitrain.api.streaming import Job
    from mpitrain.data.formats import read_lines

    source = args.input or "-"
    render = as_json if args.json else as_nbest_list if args.nbest else as_text

    def job_for(loaded: LoadedModels) -> Job:
        translator = loaded.translator(nbest=args.nbest, **decoding.search_keywords(args))
        return Job(
            task=translator,
            read=lambda say: read_lines(source, side="source", columns=args.columns, say=say),
            render=render,
            settings=(translator.search, decoding.direction_keywords(args), render.__name__),
        )

    decoding.stream(args, [source], job_for)
