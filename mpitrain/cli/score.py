from __future__ import annotations

import argparse
from typing import TYPE_CHECKING

from mpitrain.cli import decoding, options
from mpitrain.errors import InputError

if TYPE_CHECKING:
    from mpitrain.api.loading import LoadedModels
    from mpitrain.decode.scorer import Score


def add_arguments(parser: argparse.ArgumentParser) -> None:
    decoding.add_models(parser)
    decoding.add_file(parser, "--source", "a translator's sources, or a language model's contexts")
    decoding.add_file(parser, "--target", "the text to score after each source")
    decoding.add_file(parser, "--chat", "conversations, of which the parts that would carry loss are scored")
    decoding.add_columns(parser, "SOURCE,TARGET")
    decoding.add_truncate(parser)
    decoding.add_output(parser)
    decoding.add_direction(parser)
    options.add_layout(parser)


def as_json(number: int, score: Score) -> str:
    return decoding.json_line(score.as_json())


def run(args: argparse.Namespace) -> None:
    from mpitrain.api.streaming import Job
    from mpitrain.data.formats import read_aligned, read_conversations

    direction = decoding.direction_keywords(args)
    if not bool(args.source) == bool(args.target) != bool(args.chat):
        raise InputError("give --source and --target, or --chat")
    if args.chat and any(direction.values()):
        raise InputError("a conversation takes no prefix and no language")

    def score_pairs(loaded: LoadedModels) -> Job:
        return Job(
            task=loaded.pair_scorer(direction, args.truncate),
            read=lambda say: (
                (source, target) for source, (target,) in read_aligned(args.source, [args.target], args.columns, say)
            ),
            render=as_json,
            settings=("score", direction),
        )

    def score_conversations(loaded: LoadedModels) -> Job:
        return Job(
            task=loaded.chat_scorer(args.truncate),
            read=lambda say: read_conversations(args.chat, args.columns, say),
            render=as_json,
            settings="score --chat",
        )

    if args.chat:
        decoding.stream(args, [args.chat], score_conversations)
    else:
        decoding.stream(args, [args.source, args.target], score_pairs)
