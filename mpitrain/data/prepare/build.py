"""The stages of `prepare`, in order."""

import datetime
import itertools
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from mpitrain.comm import Communicator
from mpitrain.console import Console
from mpitrain.data.chat import ChatTemplate
from mpitrain.data.corpus import SPLITS, VERSIONS
from mpitrain.data.prepare import reuse
from mpitrain.data.prepare.blocks import RecordBlock, Records, hold_out
from mpitrain.data.prepare.duplicates import mark_duplicates
from mpitrain.data.prepare.encoding import ChatEncoder, Encoder, PairEncoder
from mpitrain.data.prepare.inputs import Input, cut_into_blocks, open_inputs
from mpitrain.data.prepare.learning import learn_characters, learn_pieces
from mpitrain.data.prepare.line_index import LineIndex
from mpitrain.data.prepare.options import Given, Options, read_flags
from mpitrain.data.prepare.pool import Pool, Sharded
from mpitrain.data.prepare.quality import ValidationOverlap
from mpitrain.data.prepare.splits import EncodedSplit, Spill, Summary
from mpitrain.data.tally import Tally
from mpitrain.data.vocabulary import Vocabulary
from mpitrain.errors import InputError
from mpitrain.placement import default_threads
from mpitrain.storage import create, scratch_folder

UNITS = {"pairs": "pair", "text": "document", "chat": "conversation"}
Blocks = Sharded[RecordBlock]


def prepare(comm: Communicator, out: str | os.PathLike, *, vocab: Vocabulary | None = None, **flags: Any) -> Path:
    """Collective. Builds the corpus `out`, unless it is up to date. The flags are those of `mpitrain.prepare`."""
    out = Path(out)
    pool = Pool(comm, Console(comm.rank == 0))
    kind, given, options = read_flags(flags, vocab)
    if vocab and options.symbols:
        vocab = vocab.with_symbols(options.symbols)
    encoder = _encoder(pool, kind, vocab, options) if vocab else None
    previous = pool.on_root("looking for the corpus", lambda: list(filter(None, [reuse.recipe_of(out)])))
    with scratch_folder(comm, out) as scratch:
        inputs = open_inputs(pool, given, tuple(options.columns) if options.columns else None, scratch)
        recipe = _recipe(inputs, options)
        if _is_up_to_date(pool, out, previous[0] if previous else None, recipe, vocab):
            return out
        train = pool.scatter(pool.on_root("planning", lambda: cut_into_blocks(inputs, "train")))
        valid = pool.scatter(pool.on_root("planning", lambda: cut_into_blocks(inputs, "valid")))
        if options.deduplicate:
            train = mark_duplicates(pool, train)
        if options.valid_fraction:
            train, valid = hold_out(pool, train, options.valid_fraction)
        encoder = encoder or _encoder(pool, kind, _learn(pool, kind, train, valid, given, options), options)
        with comm.together():
            spill = Spill(scratch, out)
        with spill.file:
            splits = _encode(pool, kind, train, valid, given, encoder, spill)
            notes = Tally.merged(one.notes for one, _ in inputs).report()
            attributes = recipe | _attributes(kind, encoder.vocabulary, splits, notes)
            _write(comm, out, kind, encoder.vocabulary, splits, attributes)
    for split in SPLITS:
        if splits[split].summary.count:
            pool.console.say(_describe(split, kind, splits[split].summary))
    _say_notes(pool, attributes["notes"])
    pool.console.say(f"wrote {out}, with a vocabulary of {encoder.vocabulary.size:,}")
    return out


def _encoder(pool: Pool, kind: str, vocabulary: Vocabulary, options: Options) -> Encoder:
    if kind != "chat":
        return (PairEncoder if kind == "pairs" else Encoder)(vocabulary, options, default_threads(pool.comm))
    template = ChatTemplate(vocabulary, now=pool.comm.broadcast_object(datetime.datetime.now()))
    if template.end_of_turn_id is None:
        pool.console.say("warning: this chat template ends an answer with no special token, so none is trained")
    return ChatEncoder(template, options)


def _recipe(inputs: Sequence[tuple[Input, LineIndex]], options: Options) -> reuse.Recipe:
    files = [
        {
            "split": one.given.split,
            "role": one.given.role,
            "name": "-" if one.given.name == "-" else one.file.name,
            "digest": index.digest,
            "read_as": one.read_as,
        }
        for one, index in inputs
    ]
    return {"inputs": files, "options": asdict(options)}


def _is_up_to_date(
    pool: Pool, out: Path, previous: reuse.Recipe | None, recipe: reuse.Recipe, vocabulary: Vocabulary | None
) -> bool:
    """Collective. The recipes are the root's."""
    changes = previous and reuse.changes(previous, recipe, vocabulary.size if vocabulary else None)
    changes = pool.comm.broadcast_object(changes)
    if changes is None:
        return False
    if reasons := changes or reuse.damage(pool.comm, out):
        pool.console.say(f"rebuilding {out}: {'; '.join(reasons)}")
        return False
    _say_notes(pool, (previous or {}).get("notes", []))
    pool.console.say(f"{out} is up to date")
    return True


def _learn(pool: Pool, kind: str, train: Blocks, valid: Blocks, given: Sequence[Given], options: Options) -> Vocabulary:
    pool.map("checking", valid, lambda block: len(Records(block).texts))  # A fault should not wait for the vocabulary.
    if options.vocab_type == "char" and options.vocab_size:
        pool.console.say("--vocab-size is not used: the text decides how many characters there are")
    if options.vocab_type == "char" and kind == "text":
        return learn_characters(pool, [train, valid]).with_symbols(options.symbols or [])
    return learn_pieces(pool, train, given, options, running_text=kind == "text")


def _encode(
    pool: Pool, kind: str, train: Blocks, valid: Blocks, given: Sequence[Given], encoder: Encoder, spill: Spill
) -> dict[str, EncodedSplit]:
    """Validation comes first, so that a fault in it does not wait for the rest."""
    width = 2 if kind == "pairs" else 1
    splits = {"valid": EncodedSplit(pool, "valid", valid, width, encoder, spill)}
    if any(one.split == "valid" for one in given):
        _require_examples("validation", splits["valid"].summary)
    splits["train"] = EncodedSplit(pool, "train", train, width, encoder, spill, ValidationOverlap(pool, valid))
    _require_examples("training", splits["train"].summary)
    return splits


def _require_examples(what: str, summary: Summary) -> None:
    if summary.count:
        return
    if not (dropped := _counted(summary.dropped)):
        raise InputError(f"the {what} data has no examples: it is empty")
    raise InputError("\n  ".join([f"the {what} data has no examples: all were dropped ({dropped})", *summary.notes]))


def _attributes(
    kind: str, vocabulary: Vocabulary, splits: Mapping[str, EncodedSplit], reading_notes: list[str]
) -> dict[str, Any]:
    train, valid = (splits[split].summary for split in SPLITS)
    sides = ("source", "target") if kind == "pairs" else ("text",)
    return {
        "kind": kind,
        "vocabulary": {"kind": vocabulary.kind, "size": vocabulary.size, "digest": vocabulary.digest},
        "longest": max(train.longest, valid.longest),
        "target_tokens": {"valid": valid.target_tokens, "train": train.target_tokens},
        "dropped": train.dropped,
        "valid_dropped": valid.dropped,
        "lengths": dict(zip(sides, train.histograms, strict=True)),
        "notes": [*reading_notes, *train.notes, *(f"in validation, {note}" for note in valid.notes)],
    }


def _write(
    comm: Communicator,
    out: Path,
    kind: str,
    vocabulary: Vocabulary,
    splits: Mapping[str, EncodedSplit],
    attributes: dict[str, Any],
) -> None:
    datasets = splits["train"].datasets() | splits["valid"].datasets()
    comm.on_root(lambda: bool(reuse.recipe_of(out)), bounded=True)  # Something else may have taken the name by now.
    with create(
        comm, out, "corpus", VERSIONS[kind], datasets, attributes, {"vocabulary": vocabulary.to_bytes()}
    ) as file:
        file.write(itertools.chain.from_iterable(split.pieces() for split in splits.values()))


def _counted(dropped: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {reason.replace('_', ' ')}" for reason, count in dropped.items() if count)


def _describe(split: str, kind: str, summary: Summary) -> str:
    examples = f"{summary.count:,} {UNITS[kind]}{'s' if summary.count > 1 else ''}"
    tokens = f"{summary.target_tokens:,} target tokens"
    if kind == "chat":
        tokens = f"{summary.sizes[f'{split}/tokens']:,} tokens, of which {summary.target_tokens:,} carry loss"
    return f"{split}: {examples}, {tokens}; dropped {_counted(summary.dropped) or 'none'}"


def _say_notes(pool: Pool, notes: Sequence[str]) -> None:
    for note in notes:
        pool.console.say(f"warning: {note}")
