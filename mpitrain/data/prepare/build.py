"""The stages of `prepare`, in order."""

import contextlib
import datetime
import hashlib
import itertools
import os
import secrets
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from mpitrain import storage
from mpitrain.comm import Communicator
from mpitrain.console import Console
from mpitrain.data.corpus import SPLITS, VERSION
from mpitrain.data.formats.files import is_stream
from mpitrain.data.kinds import CorpusKind
from mpitrain.data.prepare import holdout, line_index, refusals, reuse
from mpitrain.data.prepare.blocks import RecordBlock, Records
from mpitrain.data.prepare.duplicates import ValidationKeys, find_duplicates
from mpitrain.data.prepare.encoding import ChatEncoder, Encoder, PairEncoder, TextEncoder
from mpitrain.data.prepare.inputs import Input, cut_into_blocks, find_files, open_inputs
from mpitrain.data.prepare.learning import learn_characters, learn_pieces
from mpitrain.data.prepare.options import Given, Options, Request, read_request
from mpitrain.data.prepare.pool import Series, WorkerPool
from mpitrain.data.prepare.preferences import PreferenceEncoder, TranslationPreferenceEncoder
from mpitrain.data.prepare.prompts import PromptEncoder, SourceEncoder
from mpitrain.data.prepare.splits import EncodedSplit, SplitSummary
from mpitrain.data.prepare.workspace import WorkFolder, workspace
from mpitrain.data.tally import Tally
from mpitrain.data.vocabulary import Vocabulary
from mpitrain.errors import InputError, StoppedEarly
from mpitrain.stopping.monitor import Stop, StopMonitor
from mpitrain.stopping.signals import catching_signals
from mpitrain.system import outputs
from mpitrain.version import __version__

SAVE_SECONDS = 2.0
PIECES_A_CHECK = 1024
Blocks = Series[RecordBlock]
ENCODERS: dict[str, type[Encoder]] = {
    "pairs": PairEncoder,
    "text": TextEncoder,
    "chat": ChatEncoder,
    "preferences": PreferenceEncoder,
    "translation preferences": TranslationPreferenceEncoder,
    "prompts": PromptEncoder,
    "translation prompts": SourceEncoder,
}


def prepare(
    comm: Communicator,
    out: str | os.PathLike,
    *,
    vocab: Vocabulary | None = None,
    vocab_names: Sequence[outputs.Name] = (),
    context: int | None = None,
    translates: bool = False,
    allow: str | Collection[str] | None = None,
    overwrite: bool = False,
    time_limit: str = "",
    **flags: Any,
) -> Path:
    """Collective. Builds the corpus `out`, unless it is up to date. The flags are those of `mpitrain.prepare`.

    `vocab_names` are the files that `vocab` was read from, and `context` and `translates` describe its model.
    """
    out = Path(out)
    pool = WorkerPool(comm, Console(comm.rank == 0))
    request = read_request(flags, vocab, context, translates, allow)
    found = pool.on_root("finding the inputs", lambda: find_files(request, pool.console.say))
    names = [name for _, name in found]
    private = comm.ask_root(lambda: outputs.check(out, reuse.CORPUS, [*vocab_names, *names]))
    job = comm.ask_root(lambda: _identity(request, found))
    with contextlib.ExitStack() as stack:
        stack.enter_context(outputs.withholding(private))
        monitor = None
        if job:
            signals = stack.enter_context(catching_signals())
            monitor = stack.enter_context(
                StopMonitor(comm, signals, time_limit=time_limit, save_minutes=SAVE_SECONDS / 60)
            )
        elif time_limit:
            raise InputError("--time-limit needs files: what is read from a pipe cannot be taken up again")
        work = None
        check = partial(replace(pool, monitor=monitor).check, 0)
        try:
            with workspace(comm, out, job or secrets.token_hex(8), pool.console, check) as work:
                began = work.once("began", datetime.datetime.now, for_all=True)
                assert began is not None
                _build(WorkerPool(comm, pool.console, monitor, began), work, request, found, overwrite)
        except Stop:
            assert monitor is not None
            if comm.ask_root(lambda: work and work.has_advanced):
                monitor.ask_for_requeue()
            raise StoppedEarly(f"stopped by {monitor.reason}. Run the same command to go on with {out}.") from None
    return out


def _identity(request: Request, found: Sequence[tuple[Given, str]]) -> str | None:
    """Equal for two starts of which one may use the other's work. None where a stream is read."""
    if any(is_stream(name) for _, name in found):
        return None
    paths = [Path(name) for _, name in found]
    paths += [path.with_suffix(".idx") for path in paths if path.with_suffix(".idx").exists()]
    files = [(path.resolve(), path.stat().st_size, path.stat().st_mtime_ns, path.stat().st_ctime_ns) for path in paths]
    vocabulary = request.vocab and hashlib.sha256(request.vocab.to_bytes()).hexdigest()
    facts = (
        __version__,
        line_index.BLOCK,
        found,
        files,
        request.options,
        vocabulary,
        request.context,
        request.kind.name,
    )
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


def _build(
    pool: WorkerPool, work: WorkFolder, request: Request, found: Sequence[tuple[Given, str]], overwrite: bool
) -> None:
    kind, options, vocab = request.kind, request.options, request.vocab
    encoder = ENCODERS[kind.name](pool, vocab, options, request.context) if vocab else None
    inputs = work.once("inputs", lambda: open_inputs(pool, work, found, options, vocab)) or []
    recipe = _recipe(inputs, options)
    if _is_up_to_date(pool, work.out, recipe, vocab, overwrite):
        return
    train, valid = _blocks(pool, work, inputs, options)
    if encoder is None:
        vocab = work.once("vocabulary", lambda: _learn(pool, kind, train, valid, request.given, options), for_all=True)
        assert vocab is not None
        encoder = ENCODERS[kind.name](pool, vocab, options, request.context)

    # Validation comes first, so that a fault in it does not wait for the rest.
    splits = {"valid": EncodedSplit(pool, work, "valid", valid, encoder)}
    if any(one.split == "valid" for one in request.given):
        refusals.check_split("validation", splits["valid"].summary, request)
    notes = Tally.merged(one.notes for one in inputs).report()
    held_out = work.once("held-out", lambda: ValidationKeys(pool, valid), for_all=True)
    splits["train"] = EncodedSplit(pool, work, "train", train, encoder, held_out)
    if splits["train"].summary.is_all_in_validation:  # That is no accident, but a test of learning by heart.
        splits["train"] = EncodedSplit(pool, work, "train", train, encoder)
        notes.append("all the training data is validation data too, whose scores so show only memorising")
    refusals.check_split("training", splits["train"].summary, request)

    attributes = recipe | _attributes(kind, encoder, splits, notes)
    pool.comm.ask_root(lambda: reuse.compare(work.out, recipe, None, overwrite))  # Another may have taken the name.
    _write(pool, work.out, encoder.vocabulary, splits, attributes)
    for split in SPLITS:
        if splits[split].summary.count:
            pool.console.say(_describe(split, kind, splits[split].summary))
    _say_notes(pool, attributes["notes"])
    pool.console.say(f"wrote {work.out}, with a vocabulary of {encoder.vocabulary.size:,}")


def _blocks(pool: WorkerPool, work: WorkFolder, inputs: Sequence[Input], options: Options) -> tuple[Blocks, Blocks]:
    """Collective. Those of training, and those of validation."""
    train = pool.series(lambda: cut_into_blocks(inputs, "train"))
    valid = pool.series(lambda: cut_into_blocks(inputs, "valid"))
    if options.deduplicate:
        repeats = work.once("duplicates", lambda: find_duplicates(pool, train)) or {}
        train = train.changed(lambda index, block: replace(block, repeats=repeats.get(index)))
    if fraction := options.valid_fraction:
        return holdout.split(
            pool, train, fraction, work.once("fraction", lambda: holdout.choose(pool, train, fraction))
        )
    return train, valid


def _recipe(inputs: Sequence[Input], options: Options) -> reuse.Recipe:
    files = [
        {
            "split": one.given.split,
            "role": one.given.role,
            "name": "-" if one.given.name == "-" else one.file.name,
            "digest": one.digest,
            "read_as": one.read_as,
        }
        for one in inputs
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
    pool.run("checking", valid, lambda block: len(Records(block).texts))  # A fault should not wait for the vocabulary.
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
    pool: WorkerPool, out: Path, vocabulary: Vocabulary, splits: Mapping[str, EncodedSplit], attributes: dict[str, Any]
) -> None:
    """A stop discards the draft, and the next start has all its time for this."""
    comm = pool.comm
    datasets = splits["train"].datasets() | splits["valid"].datasets()
    pieces = itertools.chain.from_iterable(split.pieces() for split in splits.values())
    most = sum((split.summary.blocks // comm.size + 2) * len(split.datasets()) for split in splits.values())
    with storage.create(
        out,
        datasets,
        comm,
        kind="corpus",
        version=VERSION,
        attributes=attributes,
        blobs={"vocabulary": vocabulary.to_bytes()},
    ) as file:
        for written in range(0, most, PIECES_A_CHECK):
            pool.check(written)
            file.write_pieces(itertools.islice(pieces, PIECES_A_CHECK))


def _describe(split: str, kind: CorpusKind, summary: SplitSummary) -> str:
    examples = f"{summary.count:,} {kind.unit}{'s' if summary.count > 1 else ''}"
    tokens = f"{summary.target_tokens:,} target tokens"
    if kind.holds_prompts:
        tokens = f"{summary.sizes[f'{split}/tokens']:,} tokens"
    if kind.has_masks:
        tokens = f"{summary.sizes[f'{split}/tokens']:,} tokens, of which {summary.target_tokens:,} carry loss"
    return f"{split}: {examples}, {tokens}; dropped {summary.dropped.summary()}"


def _say_notes(pool: WorkerPool, notes: Sequence[str]) -> None:
    for note in notes:
        pool.console.say(f"warning: {note}")
