import argparse

from mpitrain.cli import decoding, options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    decoding.add_models(parser)
    decoding.add_file(parser, "--source", "a translator's sources, or a language model's contexts", required=True)
    decoding.add_file(parser, "--target", "the text to score after each source", required=True)
    decoding.add_columns(parser, "SOURCE,TARGET")
    decoding.add_prefix(parser)
    decoding.add_output(parser)
    options.add_layout(parser)


def run(args: argparse.Namespace) -> None:
    from mpitrain.api.streaming import Job, Stream
    from mpitrain.data.formats import read_aligned

    loaded = decoding.load(args, [args.source, args.target])
    job = Job(
        task=loaded.scorer(args.prefix),
        inputs=[args.source, args.target],
        read=lambda say: (
            (source, target) for source, (target,) in read_aligned(args.source, [args.target], args.columns, say)
        ),
        output=args.output or "-",
        render=lambda number, score: decoding.json_line(score.as_json()),
        settings=("score", args.prefix),
        time_limit=args.stop_before,
        began=args.began,
    )
    Stream(loaded, job).run()
