"""The stages of `prepare`, in order."""

import itertools
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from mpitrain.comm import Communicator
from mpitrain.console import Console
from mpitrain.data.corpus import SPLITS, VERSION
from mpitrain.data.kinds import CorpusKind
from mpitrain.data.prepare import refusals, reuse
from mpitrain.data.prepare.blocks import RecordBlock, Records, hold_out
from mpitrain.data.prepare.duplicates import ValidationKeys, mark_duplicates
from mpitrain.data.prepare.encoding import ENCODERS, Encoder
from mpitrain.data.prepare.inputs import Input, cut_into_blocks, find_files, open_inputs
from mpitrain.data.prepare.learning import learn_characters, learn_pieces
from mpitrain.data.prepare.line_index import LineIndex
from mpitrain.data.prepare.options import Given, Options, context_of, read_flags
from mpitrain.data.prepare.pool import Sharded, WorkerPool
from mpitrain.data.prepare.splits import EncodedSplit, Spill, SplitSummary
from mpitrain.data.tally import Tally
from mpitrain.data.vocabulary import Vocabulary
from mpitrain.errors import InputError
from mpitrain.storage import create, scratch_folder
from mpitrain.system import outputs

Blocks = Sharded[RecordBlock]
Inputs = Sequence[tuple[Input, LineIndex]]


def prepare(
    comm: Communicator,
    out: str | os.PathLike,
    *,
    vocab: Vocabulary | None = None,
    vocab_names: Sequence[outputs.Name] = (),
    context: int | None = None,
    allow: str | Collection[str] | None = None,
    overwrite: bool = False,
    **flags: Any,
) -> Path:
    """Collective. Builds the corpus `out`, unless it is up to date. The flags are those of `mpitrain.prepare`.

    `vocab_names` are the files that `vocab` was read from, and `context` is its model's.
    """
    out = Path(out)
    pool = WorkerPool(comm, Console(comm.rank == 0))
    kind, given, options = read_flags(flags, vocab)
    allowed = {allow} if isinstance(allow, str) else set(allow or ())
    if not allowed.issubset(refusals.ALLOWABLE):
        raise InputError(f"--allow takes {' or '.join(refusals.ALLOWABLE)}")
    context = context or context_of(vocab)
    if options.max_length:
        allowed.add(refusals.LONG)
    elif not kind.is_stream:
        options = replace(options, max_length=context or kind.max_length)
    if vocab and options.symbols:
        vocab = vocab.with_symbols(options.symbols)
    encoder = ENCODERS[kind.name](pool, vocab, options, context) if vocab else None
    found = pool.on_root("finding the inputs", lambda: find_files(given, pool.console.say))
    sources = [*vocab_names, *(name for _, name in found)]
    private = comm.ask_root(lambda: outputs.check(out, reuse.CORPUS, sources))

    with outputs.withholding(private), scratch_folder(comm, out) as scratch:
        inputs = open_inputs(pool, found, options, scratch)
        recipe = _recipe(inputs, options)
        if _is_up_to_date(pool, out, recipe, vocab, overwrite):
            return out
        train, valid = _blocks(pool, inputs, options)
        if encoder is None:
            encoder = ENCODERS[kind.name](pool, _learn(pool, kind, train, valid, given, options), options, context)
        with comm.together():
            spill = Spill(scratch, out)
        with spill.file:
            # Validation comes first, so that a fault in it does not wait for the rest.
            splits = {"valid": EncodedSplit(pool, "valid", valid, encoder, spill)}
            if any(one.split == "valid" for one in given):
                refusals.check_split("validation", kind, splits["valid"].summary, allowed, options.max_length)
            notes = Tally.merged(one.notes for one, _ in inputs).report()
            splits["train"] = EncodedSplit(pool, "train", train, encoder, spill, ValidationKeys(pool, valid))
            if splits["train"].summary.is_all_in_validation:  # That is no accident, but a test of learning by heart.
                splits["train"] = EncodedSplit(pool, "train", train, encoder, spill)
                notes.append("all the training data is validation data too, whose scores so show only memorising")
            refusals.check_split("training", kind, splits["train"].summary, allowed, options.max_length)
            attributes = recipe | _attributes(kind, encoder, splits, notes)
            comm.ask_root(lambda: reuse.compare(out, recipe, None, overwrite))  # Another may have taken the name.
            _write(comm, out, encoder.vocabulary, splits, attributes)
    for split in SPLITS:
        if splits[split].summary.count:
            pool.console.say(_describe(split, kind, splits[split].summary))
    _say_notes(pool, attributes["notes"])
    pool.console.say(f"wrote {out}, with a vocabulary of {encoder.vocabulary.size:,}")
    return out


def _blocks(pool: WorkerPool, inputs: Inputs, options: Options) -> tuple[Blocks, Blocks]:
    """Collective. Those of training, and those of validation."""
    train = pool.scatter(pool.on_root("planning", lambda: cut_into_blocks(inputs, "train")))
    valid = pool.scatter(pool.on_root("planning", lambda: cut_into_blocks(inputs, "valid")))
    if options.deduplicate:
        train = mark_duplicates(pool, train)
    return hold_out(pool, train, options.valid_fraction) if options.valid_fraction else (train, valid)


def _recipe(inputs: Inputs, options: Options) -> reuse.Recipe:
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
    pool: WorkerPool, out: Path, recipe: reuse.Recipe, vocabulary: Vocabulary | None, overwrite: bool
) -> bool:
    """Collective. The recipe is the root's."""
    previous = pool.comm.ask_root(
        lambda: reuse.compare(out, recipe, vocabulary.size if vocabulary else None, overwrite)
    )
    if previous is None:
        return False
    if reasons := previous.changes or reuse.damage(pool.comm, out):
        pool.console.say(f"rebuilding {out}: {'; '.join(reasons)}")
        return False
    _say_notes(pool, previous.notes)
    pool.console.say(f"{out} is up to date")
    return True


def _learn(
    pool: WorkerPool, kind: CorpusKind, train: Blocks, valid: Blocks, given: Sequence[Given], options: Options
) -> Vocabulary:
    pool.map("checking", valid, lambda block: len(Records(block).texts))  # A fault should not wait for the vocabulary.
    if options.vocab_type == "char" and options.vocab_size:
        pool.console.say("--vocab-size is not used: the text decides how many characters there are")
    if options.vocab_type == "char" and kind.is_stream:
        return learn_characters(pool, [train, valid]).with_symbols(options.symbols or [])
    return learn_pieces(pool, train, given, options, running_text=kind.is_stream)


def _attributes(
    kind: CorpusKind, encoder: Encoder, splits: Mapping[str, EncodedSplit], reading_notes: list[str]
) -> dict[str, Any]:
    train, valid = (splits[split].summary for split in SPLITS)
    vocabulary = encoder.vocabulary
    return {
        "kind": kind.name,
        "vocabulary": {"kind": vocabulary.kind, "size": vocabulary.size, "digest": vocabulary.digest},
        "frames": encoder.frames,
        "start_id": encoder.start_id,
        "longest": max(train.longest, valid.longest),
        "target_tokens": {"valid": valid.target_tokens, "train": train.target_tokens},
        "dropped": {reason: train.dropped.counts[reason] for reason in encoder.reasons},
        "valid_dropped": {reason: valid.dropped.counts[reason] for reason in encoder.reasons},
        "lengths": dict(zip(kind.sides, train.histograms, strict=True)),
        "notes": [*reading_notes, *train.report(), *(f"in validation, {note}" for note in valid.report())],
    }


def _write(
    comm: Communicator,
    out: Path,
    vocabulary: Vocabulary,
    splits: Mapping[str, EncodedSplit],
    attributes: dict[str, Any],
) -> None:
    datasets = splits["train"].datasets() | splits["valid"].datasets()
    with create(comm, out, "corpus", VERSION, datasets, attributes, {"vocabulary": vocabulary.to_bytes()}) as file:
        file.write(itertools.chain.from_iterable(split.pieces() for split in splits.values()))


def _describe(split: str, kind: CorpusKind, summary: SplitSummary) -> str:
    examples = f"{summary.count:,} {kind.unit}{'s' if summary.count > 1 else ''}"
    tokens = f"{summary.target_tokens:,} target tokens"
    if kind.has_masks:
        tokens = f"{summary.sizes[f'{split}/tokens']:,} tokens, of which {summary.target_tokens:,} carry loss"
    return f"{split}: {examples}, {tokens}; dropped {summary.dropped.summary()}"


def _say_notes(pool: WorkerPool, notes: Sequence[str]) -> None:
    for note in notes:
        pool.console.say(f"warning: {note}")
