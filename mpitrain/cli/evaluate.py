from __future__ import annotations

import argparse
import contextlib
import dataclasses
import json
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mpitrain.cli import decoding, options
from mpitrain.errors import InputError

if TYPE_CHECKING:
    from mpitrain.api.loading import LoadedModels

TRANSLATION_ONLY = (
    *("output", "against", "metric", "tokenize", "sampling_seed"),
    *decoding.DIRECTION,
    *decoding.SEARCH,
    *decoding.SAMPLING,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    decoding.add_models(parser, count="*")
    decoding.add_file(parser, "--hypotheses", "translations that are made already, in place of MODEL and --source")
    decoding.add_file(parser, "--source", "sentences to translate")
    parser.add_argument(
        "--reference", action="append", metavar="FILE", help="their right translations; may be repeated"
    )
    decoding.add_file(parser, "--text", "text for a language model's perplexity")
    decoding.add_file(parser, "--prompts", "prompts to complete, as `prepare --prompts` reads them")
    parser.add_argument(
        "--reward", dest="rewards", action="append", metavar="NAME", help="of the completions; may be repeated"
    )
    decoding.add_columns(parser, "SOURCE,REFERENCE")
    decoding.add_file(parser, "--output", "also write the translations, or completions as JSON Lines, here")
    parser.add_argument(
        "--against", action=options.Once, metavar="MODEL_OR_FILE", help="give the p-value against this other system"
    )
    parser.add_argument(
        "--metric", action="append", choices=["bleu", "chrf", "chrf++", "ter"], help="default: bleu and chrf"
    )
    parser.add_argument(
        "--tokenize", metavar="NAME", help="sacreBLEU's tokenizer (default: 13a, or to suit the script)"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    decoding.add_search(parser)
    options.add_layout(parser)


def what_was_scored(loaded: LoadedModels) -> dict[str, Any]:
    return {"model": loaded.description, "step": loaded.steps[0] if len(loaded.steps) == 1 else loaded.steps}


def read_whole(records: Iterator[Any], paths: list[str]) -> list[Any]:
    """Rank 0 reads, and all get the records."""
    from mpitrain.api.outputs import are_files
    from mpitrain.comm import world

    return world().on_root(lambda: list(records), bounded=are_files(world(), paths))


def write_output(args: argparse.Namespace, lines: Iterable[str]) -> None:
    from mpitrain.api.outputs import are_files, open_output
    from mpitrain.comm import world

    def write() -> None:
        with open_output(args.output) as output:
            output("".join(lines))

    if args.output:
        world().on_root(write, bounded=are_files(world(), [args.output]))


def completions(args: argparse.Namespace, loaded: LoadedModels, prompts: list[Any]) -> list[tuple[str, list[int]]]:
    """Each one's text, and its tokens."""
    if loaded.translates:
        if not all(isinstance(prompt, str) for prompt in prompts):
            raise InputError("a translator's prompts are text, not conversations. Give --columns SOURCE,REFERENCE.")
        texts = [each.text for each in loaded.run(loaded.translator(**decoding.search_keywords(args)), prompts)]
        end = loaded.vocabulary.end_id
        return [(text, [*ids, end]) for text, ids in zip(texts, loaded.vocabulary.encode_targets(texts), strict=True)]
    if given := [name for name in (*decoding.SEARCH, *decoding.DIRECTION) if getattr(args, name) is not None]:
        raise InputError(f"--{given[0].replace('_', '-')} is for a translator, and {loaded.name} is a language model")
    generator = loaded.generator(chat=bool(loaded.spec.template), **decoding.sampling_keywords(args))
    loaded.console.say(f"Completing at temperature {generator.settings.sampler.temperature:g}.")
    return [(each.text, each.samples[0].tokens) for each in loaded.run(generator, prompts)]


def evaluate_prompts(args: argparse.Namespace) -> tuple[dict[str, Any], str]:
    import numpy as np

    from mpitrain.comm import world
    from mpitrain.console import Console
    from mpitrain.data.formats.readers import read_prompt_records
    from mpitrain.decode import rewards

    comm = world()
    if args.against or args.metric or args.tokenize:
        raise InputError("--prompts are scored by --reward, and take no --metric, --tokenize or --against")
    judge = rewards.Rewards(args.rewards, comm)
    records = read_whole(read_prompt_records(args.prompts, args.columns, Console(comm.rank == 0).say), [args.prompts])
    judge.check_answers(records, args.prompts)
    loaded = decoding.load(args)
    found = completions(args, loaded, [record.prompt for record in records])

    def score() -> np.ndarray:
        rows = (
            judge.of(record, f"prompt {number:,} of {args.prompts}", [text], [tokens])
            for number, (record, (text, tokens)) in enumerate(zip(records, found, strict=True), 1)
        )
        return np.vstack([np.empty((0, len(args.rewards))), *rows])

    table = comm.ask_root(score)
    if np.isnan(table).all():
        raise judge.none_applies(args.prompts)
    lines = (
        {"prompt": record.text, "text": text, "answer": record.answer, "reward": rewards.mean(reward)}
        for record, (text, _), reward in zip(records, found, rewards.total(table)[:, None], strict=True)
    )
    write_output(args, map(decoding.json_line, lines))
    means = dict(zip(args.rewards, map(rewards.mean, table.T), strict=True))
    scored = int((~np.isnan(rewards.total(table))).sum())
    result = {"reward": rewards.mean(rewards.total(table)), "rewards": means, "prompts": len(records), "scored": scored}
    each = ", ".join(f"{name} {mean:.4f}" for name, mean in means.items() if mean is not None)
    over = (
        f"{scored:,} prompts" if scored == len(records) else f"the {scored:,} of {len(records):,} prompts that got one"
    )
    return result | what_was_scored(loaded), f"mean reward {result['reward']:.4f} over {over}: {each}"


def evaluate_text(args: argparse.Namespace) -> tuple[dict[str, Any], str]:
    from mpitrain.api.inference import Model
    from mpitrain.comm import world
    from mpitrain.console import Console
    from mpitrain.data.formats import read_documents

    console = Console(world().rank == 0)
    if ignored := sorted(name for name in TRANSLATION_ONLY if getattr(args, name) not in (None, "")):
        console.say(f"A perplexity involves no translation, so these have no effect: {', '.join(ignored)}.")
    documents = read_whole(read_documents(args.text, args.columns, console.say), [args.text])
    loaded = decoding.load(args)
    result = Model(loaded).evaluate_text(documents) | what_was_scored(loaded) | {"window": loaded.window}
    size = sum(len(document.encode()) for document in documents)
    result["bits_per_byte"] = result["loss"] * result["tokens"] / math.log(2) / size
    summary = "loss {loss:.4f}, perplexity {perplexity:.2f} over {tokens:,} tokens; {bits_per_byte:.4f} bits per byte"
    return result, summary.format(**result)


def translations_in(path: str, count: int | None = None, like: str = "", columns: str | None = None) -> list[str]:
    """If `count` is given, they must be as many as in the file `like`."""
    from mpitrain.comm import world
    from mpitrain.console import Console
    from mpitrain.data.formats import read_lines

    lines = read_whole(read_lines(path, "target", columns, Console(world().rank == 0).say), [path])
    if count not in (None, len(lines)):
        raise InputError(f"{like} has {count:,} lines, but {path} has {len(lines):,}")
    return lines


def evaluate_hypotheses(args: argparse.Namespace) -> tuple[dict[str, Any], str]:
    from mpitrain.comm import world
    from mpitrain.console import Console
    from mpitrain.decode.scores import Metric

    lines = translations_in(args.hypotheses)
    references = [translations_in(path, len(lines), args.hypotheses, args.columns) for path in args.reference]
    metric = Metric(len(lines), references, args.tokenize, Console(world().rank == 0), args.metric or ())
    result = world().ask_root(lambda: metric.score(lines))
    result |= {"hypotheses": args.hypotheses, "sentences": len(lines), "references": args.reference}
    if args.against:
        others = translations_in(args.against, len(lines), args.hypotheses)
        result |= world().ask_root(lambda: metric.compare(lines, others)) | {"against": args.against}
    return result, metric.summary(result)


def baseline(args: argparse.Namespace, sources: list[str]) -> tuple[list[str], str]:
    """The other system's translations, and what it is. A run gives its checkpoint in the same way as MODEL."""
    from mpitrain.api.inference import Model
    from mpitrain.api.loading import LoadedModels
    from mpitrain.comm import world
    from mpitrain.weights.opening import is_run

    comm = world()
    path = Path(args.against)
    if comm.ask_root(lambda: path.exists() and not path.is_dir() and path.suffix != ".h5"):
        return translations_in(args.against, len(sources), args.source), args.against
    chooses = comm.ask_root(lambda: is_run(path))
    loaded = LoadedModels(
        comm,
        [args.against],
        options.changes(args),
        average=args.average if chooses else None,
        best=args.best and chooses,
        last=args.last and chooses,
        ignore_generation_config=args.ignore_generation_config,
    )
    with contextlib.closing(loaded):
        return Model(loaded).translate(sources, **decoding.search_keywords(args)), loaded.description


def evaluate_translations(args: argparse.Namespace) -> tuple[dict[str, Any], str]:
    from mpitrain.comm import world
    from mpitrain.console import Console
    from mpitrain.data.formats import read_aligned
    from mpitrain.decode.scores import Metric

    comm = world()
    console = Console(comm.rank == 0)
    inputs = [args.source, *args.reference]
    rows = read_whole(read_aligned(args.source, args.reference, args.columns, console.say), inputs)
    sources = [source for source, _ in rows]
    references = list(zip(*(lines for _, lines in rows), strict=True))
    metric = Metric(len(sources), references, args.tokenize, console, args.metric or ())
    loaded = decoding.load(args)
    translator = loaded.translator(**decoding.search_keywords(args))
    search = translator.search
    against = baseline(args, sources) if args.against else None
    translations = [translation.text for translation in loaded.run(translator, sources)]

    write_output(args, (line + "\n" for line in translations))
    result = comm.ask_root(lambda: metric.score(translations)) | what_was_scored(loaded)
    result |= {"sentences": len(sources), "references": args.reference}
    result["search"] = dataclasses.asdict(search) | dataclasses.asdict(translator.tagger.direction)
    console.say(f"Scored {len(sources):,} sentence(s) against {len(references)} reference(s) each, with {search}.")
    if against:
        result |= comm.ask_root(lambda: metric.compare(translations, against[0])) | {"against": against[1]}
    return result, metric.summary(result)


def check_choice(args: argparse.Namespace) -> None:
    if bool(args.models) == bool(args.hypotheses):
        raise InputError("give a MODEL, or translations that are made already as --hypotheses")
    given = {name for name in ("source", "reference", "text", "prompts", "rewards") if getattr(args, name)}
    if args.hypotheses:
        needs_model = ("output", "sampling_seed", *decoding.DIRECTION, *decoding.SEARCH, *decoding.SAMPLING)
        if given - {"source"} != {"reference"} or any(getattr(args, name) is not None for name in needs_model):
            raise InputError("--hypotheses are scored against a --reference, and take no flag that translates")
    elif given not in ({"source", "reference"}, {"text"}, {"prompts", "rewards"}):
        raise InputError(
            "give --source and --reference for a translator, or --text for a language model, or --prompts and --reward"
        )


def run(args: argparse.Namespace) -> None:
    check_choice(args)
    from mpitrain.comm import world

    if args.hypotheses:
        result, summary = evaluate_hypotheses(args)
    elif args.prompts:
        with decoding.guarded(args, [args.prompts]):
            result, summary = evaluate_prompts(args)
    elif args.text:
        result, summary = evaluate_text(args)
    else:
        with decoding.guarded(args, [args.source, *args.reference, *filter(None, [args.against])]):
            result, summary = evaluate_translations(args)
    if world().rank == 0:
        print(json.dumps(result) if args.json else summary)
