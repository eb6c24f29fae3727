import argparse
import json
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from mpitrain.cli.options import Once
from mpitrain.console import printable
from mpitrain.errors import InputError

BAR = 24
ESCAPED = {code: f"\\u{code:04x}" for code in (*range(0x7F, 0xA0), 0x2028, 0x2029)}
"""JSON lets these stand in a string, but a terminal obeys some, and some readers of lines split at others."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", type=Path, metavar="PATH", help="a corpus, a checkpoint, a run folder or RUN@STEP")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--dump", choices=["train", "valid"], help="print a corpus's examples as JSON Lines")
    parser.add_argument("--batch", type=int, metavar="STEP", help="print the examples that a run's step trained on")
    parser.add_argument("--save-vocab", type=Path, action=Once, metavar="FILE", help="write the vocabulary to it")


def run(args: argparse.Namespace) -> None:
    from mpitrain import storage
    from mpitrain.comm.launcher import launch
    from mpitrain.data.corpus import Corpus
    from mpitrain.weights import choosing

    if launch().rank > 0:
        return
    if args.batch is not None:
        from mpitrain.resolve.batch_of_step import examples_of

        _print(json.dumps(one, ensure_ascii=False).translate(ESCAPED) for one in examples_of(args.path, args.batch))
        return
    if not choosing.split_step(args.path)[0].is_dir() and storage.open(args.path).kind == "corpus":
        corpus = Corpus(args.path)
        corpus.file.verify()
        if args.save_vocab:
            _save(args.save_vocab, corpus.vocabulary.model, args.path)
        if args.dump:
            examples = (json.dumps(example, ensure_ascii=False) for example in corpus.decoded(args.dump))
            _print(example.translate(ESCAPED) for example in examples)
        else:
            _print(
                [json.dumps(corpus.describe())]
                if args.json
                else _corpus_lines(corpus.describe(), corpus.traits.has_masks)
            )
        return
    if args.dump:
        raise InputError(f"--dump prints the examples of a corpus, and {args.path} is not one")
    facts = choosing.describe(args.path)
    if args.save_vocab:
        _save(args.save_vocab, choosing.open_checkpoint(args.path).vocabulary.model, args.path)
    _print([json.dumps(facts)] if args.json else _lines(facts))


def _save(path: Path, model: bytes, source: Path) -> None:
    from mpitrain.data.corpus import read_vocabulary
    from mpitrain.system import outputs
    from mpitrain.system.files import write_whole

    def is_vocabulary(other: Path) -> bool:
        with other.open("rb") as file:
            start = file.read(len(model) + 1)
        return start == model or (not start.startswith(b"\x89HDF") and read_vocabulary(other).size > 0)

    kind = outputs.OutputKind("saved vocabulary", is_vocabulary)
    with outputs.withholding(outputs.check(path, kind, [source], "--save-vocab")):
        write_whole(path, model)


def _print(lines: Iterable[str]) -> None:
    sys.stdout.buffer.writelines(f"{printable(line)}\n".encode() for line in lines)


def _shown(value: Any) -> str:
    if isinstance(value, dict):
        known = {key: inner for key, inner in value.items() if inner is not None}
        return ", ".join(f"{key.replace('_', ' ')} {_shown(inner)}" for key, inner in known.items())
    return f"{value:,}" if type(value) is int else str(value)


def _lines(facts: dict[str, Any]) -> Iterator[str]:
    width = max(map(len, facts))
    return (f"{key.replace('_', ' '):{width}}  {_shown(value)}" for key, value in facts.items())


def _corpus_lines(facts: dict[str, Any], has_masks: bool) -> Iterator[str]:
    shown = {key: facts[key] for key in ("kind", "format", "digest", "examples", "tokens")}
    if has_masks:
        shown["with loss"] = {split: facts["target_tokens"][split] for split in facts["tokens"]}
    for key in ("dropped", "valid_dropped"):
        shown[key] = {reason: count for reason, count in facts[key].items() if count} or "none"
    shown["vocabulary"] = "{kind}, {size:,} tokens".format_map(facts["vocabulary"])
    names = [one["name"] for one in facts["inputs"]]
    shown["made from"] = ", ".join(names[:8]) + (f" and {len(names) - 8:,} more" if names[8:] else "")
    chosen = {key: facts["options"].get(key) for key in ("prefix", "target_prefix", "source_lang", "target_lang")}
    yield from _lines(shown | {key: repr(value) for key, value in chosen.items() if value})
    yield from (f"warning: {note}" for note in facts["notes"])
    for side, counts in facts["lengths"].items():
        yield ""
        yield f"{side} lengths in tokens"
        for top, count in counts.items():
            span = top if int(top) <= 2 else f"{int(top) // 2 + 1}-{top}"
            yield f"{span:>15}  {count:>11,}  {'#' * -(-BAR * count // max(counts.values()))}"
