from __future__ import annotations

import argparse
from typing import TYPE_CHECKING

from mpitrain.cli import decoding, options
from mpitrain.errors import InputError

if TYPE_CHECKING:
    from mpitrain.api.loading import LoadedModels
    from mpitrain.decode.generator import Generation


def add_arguments(parser: argparse.ArgumentParser) -> None:
    decoding.add_models(parser)
    prompts = parser.add_mutually_exclusive_group(required=True)
    prompts.add_argument("--prompt", metavar="TEXT", help="printed with its continuation")
    decoding.add_file(prompts, "--input", "a prompt a line, or JSON Lines with `prompt` or `messages`")
    decoding.add_columns(parser, "PROMPT")
    decoding.add_output(parser)
    parser.add_argument("--chat", action="store_true", help="a prompt is a user's message; print the answer alone")
    parser.add_argument("--stop", action="append", default=[], metavar="TEXT", help="end before this; may be repeated")
    parser.add_argument("--json", action="store_true", help="a line of JSON for each prompt, with `text` and `finish`")
    parser.add_argument("--max-tokens", type=int, metavar="N", help="new tokens (default: until the text ends)")
    parser.add_argument("--samples", type=int, metavar="N", help="N results for each prompt, in its order")
    decoding.add_truncate(parser)
    decoding.add_sampling(parser)
    options.add_layout(parser)


def as_text(number: int, result: Generation) -> str:
    return "".join(text + "\n" for text in result.texts)


def as_one_line(number: int, result: Generation) -> str:
    """Line n of the output stays result n."""
    escapes = {ord("\\"): r"\\", ord("\n"): r"\n", ord("\r"): r"\r"}
    return "".join(text.translate(escapes) + "\n" for text in result.texts)


def as_json(number: int, result: Generation) -> str:
    return decoding.json_line({"text": result.text, "finish": result.samples[0].finish})


def as_numbered_json(number: int, result: Generation) -> str:
    return "".join(
        decoding.json_line({"line": number, "sample": index, "text": sample.text, "finish": sample.finish})
        for index, sample in enumerate(result.samples)
    )


def run(args: argparse.Namespace) -> None:
    from mpitrain.api.streaming import Job
    from mpitrain.data.formats import read_prompts

    if args.columns and args.input is None:
        raise InputError("--columns names a column of --input, and --prompt has none")
    inputs = [] if args.input is None else [args.input]
    if args.json:
        render = as_json if args.samples is None else as_numbered_json
    else:
        render = as_one_line if inputs or (args.samples or 1) > 1 else as_text

    def job_for(loaded: LoadedModels) -> Job:
        sampling = decoding.sampling_keywords(args) | {"samples": args.samples}
        generator = loaded.generator(chat=args.chat, stop=args.stop, truncate=args.truncate, **sampling)
        if render is as_one_line:
            loaded.console.say(
                r"Each result is one line, with line breaks as \n and backslashes as \\; --json has the text."
            )
        return Job(
            task=generator,
            read=lambda say: read_prompts(args.input, args.columns, say) if inputs else iter([args.prompt]),
            render=render,
            settings=(generator.settings, render.__name__),
        )

    decoding.stream(args, inputs, job_for)
