"""Makes every input a plain file of one record a line, which all ranks can read in parts, and cuts it into blocks."""

import functools
import itertools
import json
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from mpitrain.data.formats.arrow import ArrowTable
from mpitrain.data.formats.base import PAIR, Format, LineFormat, Record, Wanted
from mpitrain.data.formats.files import InputFile, is_stream
from mpitrain.data.formats.plain import PlainLines, PlainText
from mpitrain.data.formats.readers import find_format, unused_columns
from mpitrain.data.formats.shards import find_shards, missing_shards
from mpitrain.data.prepare.blocks import RecordBlock
from mpitrain.data.prepare.line_index import LineIndex, LineRange, PlainFile, TextRange, digest_of, scan_files
from mpitrain.data.prepare.options import Given, Options, Request
from mpitrain.data.prepare.pool import WorkerPool
from mpitrain.data.prepare.token_files import TokenFile, open_tokens
from mpitrain.data.prepare.workspace import WorkFolder
from mpitrain.data.tally import Tally
from mpitrain.data.vocabulary import Vocabulary
from mpitrain.errors import InputError
from mpitrain.storage import wait_for_path
from mpitrain.system.files import writing

PAIRS_A_LINE = 128
"""In the copy of a Parquet or Arrow file: JSON is far quicker for one long list than for many short ones."""
FILES_A_ROUND = 2
SPARE_BLANK_LINES = 8
"""So many at the very end of one side, as editors leave them, misalign nothing."""


class _Copy(LineFormat):
    """The working copy of a file whose records are not lines. Each line is a JSON list of the sides of records."""

    unit = "record"
    records_a_line = 1

    def lines(self, records: Iterable[Record]) -> Iterator[bytes]:
        encode = json.JSONEncoder(ensure_ascii=False).encode
        records = iter(records)
        while some := list(itertools.islice(records, self.records_a_line)):
            yield f"{encode(list(itertools.chain.from_iterable(some)))}\n".encode()

    def parse(self, lines: Iterable[str], first_line: int, tally: Tally) -> Iterator[Record]:
        return map(json.loads, lines)


@dataclass(frozen=True)
class Input:
    """One file. A folder or a pattern gives several."""

    given: Given
    file: PlainFile | TokenFile
    format: Format | None
    """That of `file`, which may be a copy. A file of ids has none."""
    unit: str
    read_as: str
    has_columns: bool
    column_names: Sequence[str]
    notes: Tally
    scans: np.ndarray = field(default_factory=lambda: np.empty((0, 4), np.int64))
    number: int = 0

    @property
    def digest(self) -> str:
        return digest_of(self.scans)

    def lines(self) -> LineIndex:
        assert isinstance(self.file, PlainFile)
        return LineIndex(self.file, self.scans)


def _stage(given: Given, name: str, wanted: Wanted, copy: Path) -> Input:
    file = InputFile(name)
    notes = Tally()
    original = format = find_format(file, wanted, notes)
    unit = "record"
    limit = None if isinstance(original, PlainText) else wanted.limit
    blocks: Iterable[bytes] | None
    if given.role in PAIR and not isinstance(original, PlainLines):  # As lines, it is counted against the other side.
        format = PlainLines(file.name, wanted)
        blocks = (f"{record[0]}\n".encode() for record in original.read_records(file, notes))
    elif isinstance(original, PlainText) or (isinstance(original, LineFormat) and original.record_a_line):
        unit = "line"
        blocks = None if file.in_place else file.blocks(limit)
    else:
        format = _Copy(file.name, wanted)
        if isinstance(original, ArrowTable) and given.role == "pairs":
            format.records_a_line = PAIRS_A_LINE
        blocks = format.lines(original.read(file, notes))
    if blocks is None:
        plain = PlainFile(file.name, Path(name), os.path.getsize(name), limit)
    else:
        with writing(copy), copy.open("wb") as out:
            out.writelines(blocks)
            out.flush()
            os.fsync(out.fileno())
        plain = PlainFile(file.name, copy, copy.stat().st_size, None)
    has_columns = original.has_columns or not plain.size
    return Input(given, plain, format, unit, original.description, has_columns, original.column_names, notes)


def find_files(request: Request, say: Callable[[str], None]) -> list[tuple[Given, str]]:
    """The files that the names on the command line stand for."""
    found = [(one, name) for one in request.given for name in find_shards(one.name, one.split, say)]
    # An index stands for the ids beside it, unless those are named too.
    indexed = {(one.split, name.removesuffix(".bin") + ".idx") for one, name in found if name.endswith(".bin")}
    found = [
        (one, re.sub(r"\.idx$", ".bin", name) if one.role == "tokens" else name)
        for one, name in found
        if (one.split, name) not in indexed
    ]
    if missing := [name for _, name in found if name != "-" and not os.path.exists(name)]:
        raise InputError(f"{missing[0]} does not exist")
    counts = Counter((one.split, one.role) for one, _ in found)
    shards = [name for one, name in found if name != one.name or counts[one.split, one.role] > 1]
    if "missing-shards" not in request.allowed and (missing := missing_shards(shards)):
        listed = ", ".join(missing[:8]) + (" and more" if missing[8:] else "")
        raise InputError(f"shards are missing: {listed}. Fetch them, or give --allow missing-shards.")
    return found


def open_inputs(
    pool: WorkerPool,
    workspace: WorkFolder,
    found: Sequence[tuple[Given, str]],
    options: Options,
    vocab: Vocabulary | None,
) -> list[Input]:
    """Collective; only the root gives and gets them. One rank copies a file that is packed, or not a record a line."""
    columns = tuple(options.columns) if options.columns else None

    def stage(item: tuple[int, tuple[Given, str]]) -> Input:
        number, (given, name) = item
        if not is_stream(name):
            wait_for_path(name)
        if given.role == "tokens" and vocab and (file := open_tokens(name, vocab, options.token_type)):
            return Input(given, file, None, "document", file.description, False, (), Tally(), number=number)
        if staged := workspace.recall(f"copy-{number}"):
            return staged
        wanted = Wanted(given.role, columns, tuple(options.ignore_keys or ()))
        copy = workspace.path / f"copy-{number}"
        staged = replace(_stage(given, name, wanted, copy), number=number)
        if copy.exists():
            workspace.keep(f"copy-{number}", staged)
        return staged

    streams = [item for item in enumerate(found) if is_stream(item[1][1])]  # A launcher gives its input to rank 0.
    files = pool.series_of([item for item in enumerate(found) if item not in streams])
    staged = pool.on_root("reading", lambda: list(map(stage, streams)), bounded=False)
    staged += itertools.chain.from_iterable(pool.rounds("unpacking", files, stage, each=FILES_A_ROUND, bounded=False))
    inputs = pool.on_root("checking the inputs", lambda: _checked(sorted(staged, key=lambda one: one.number), columns))
    _say_what_is_read(pool, inputs)
    scans = scan_files(pool, [one.file for one in inputs])
    return [replace(one, scans=scanned) for one, scanned in zip(inputs, scans, strict=True)]


def _checked(inputs: list[Input], columns: tuple[str, ...] | None) -> list[Input]:
    if columns and not any(one.has_columns for one in inputs):
        raise unused_columns(one.file.name for one in inputs)
    seen: dict[tuple[str, ...], str] = {}
    for one in inputs:
        if len(set(one.column_names)) == 2 and (other := seen.get(tuple(reversed(one.column_names)))):
            raise InputError(
                f"{one.file.name} has its columns the other way round from {other}: "
                "name the source and the target with --columns SOURCE,TARGET"
            )
        seen[tuple(one.column_names)] = one.file.name
    return inputs


def _say_what_is_read(pool: WorkerPool, inputs: Sequence[Input]) -> None:
    for (_, read_as), group in itertools.groupby(inputs, lambda one: (one.given, one.read_as)):
        first, *more = group
        if more:
            pool.console.say(f"{first.file.name} and {len(more):,} more: reading {read_as or 'plain text'}")
        elif read_as:
            pool.console.say(f"{first.file.name}: reading {read_as}")


def _parsed(format: LineFormat, lines: LineRange, tally: Tally) -> list[str]:
    blank = [""] * len(format.wanted.sides)
    records = format.parse(lines.read(), lines.lines.start + 1, tally)
    return [text for record in records for text in record or blank]


def _stretch(text: TextRange, tally: Tally) -> list[str]:
    return [text.read()]


def _side_by_side(source: LineRange, targets: Sequence[LineRange], tally: Tally) -> list[str]:
    target_lines = itertools.chain.from_iterable(target.read() for target in targets)
    return list(itertools.chain.from_iterable(itertools.zip_longest(source.read(), target_lines, fillvalue="")))


def _check_lengths(sources: Sequence[LineIndex], targets: Sequence[LineIndex]) -> None:
    source_count, target_count = (sum(file.count for file in side) for side in (sources, targets))
    if not (extra := abs(source_count - target_count)):
        return
    last = (sources if source_count > target_count else targets)[-1]
    if extra <= min(last.count - 1, SPARE_BLANK_LINES):
        [ending] = last.lines(last.count - extra, last.count)
        if not "".join(ending.read()).strip():
            return
    source_names, target_names = (" + ".join(file.name for file in side[:8]) for side in (sources, targets))
    raise InputError(
        f"{source_names} has {source_count} lines but {target_names} has {target_count}: "
        "each line of one side must translate the same line of the other"
    )


def _aligned(inputs: Sequence[Input], target_inputs: Sequence[Input]) -> Iterator[RecordBlock]:
    sources = [(one, one.lines()) for one in inputs]
    targets = [one.lines() for one in target_inputs]
    _check_lengths([index for _, index in sources], targets)
    target_starts = list(itertools.accumulate((target.count for target in targets), initial=0))
    before = 0
    for one, source in sources:
        facing = targets[0].name if len(sources) == len(targets) == 1 else f"the target of {source.name}"
        names = [f"{source.name}, {one.unit}", f"{facing}, {one.unit}"]
        for span in source.spans():
            parts = [
                part
                for target, start in zip(targets, target_starts, strict=False)
                for part in target.lines(before + span.start - start, before + span.stop - start)
            ]
            [lines] = source.lines(span.start, span.stop)
            read = functools.partial(_side_by_side, lines, parts)
            yield RecordBlock(read, names, span.start + 1, one.given.number, record=span.start + 1, file=one.number)
        before += source.count


def _blocks_of(one: Input) -> Iterator[RecordBlock]:
    if isinstance(one.file, TokenFile):
        yield from (replace(block, file=one.number) for block in one.file.record_blocks(one.scans, one.given.number))
        return
    index = one.lines()
    role = one.given.role
    block = functools.partial(
        RecordBlock,
        corpus=one.given.number,
        file=one.number,
        holds_ids=role == "tokens",
        holds_prompts=role == "prompts",
    )
    if isinstance(one.format, LineFormat):
        names = [f"{index.name}, {one.unit}"] * len(one.format.wanted.sides)
        records_a_line = one.format.records_a_line if isinstance(one.format, _Copy) else 1
        for span in index.spans():
            [lines] = index.lines(span.start, span.stop)
            read = functools.partial(_parsed, one.format, lines)
            first = max(span.start * records_a_line + 1, one.format.first_line)
            yield block(read, names, first, record=first - one.format.first_line + 1)
        return
    for text in index.texts():
        yield block(
            read=functools.partial(_stretch, text),
            names=[f"{index.name}, from line"],
            first=text.ends_before + 1,
            opens=text.block == 0,
            closes=text.block >= one.file.blocks - 1,
        )


def cut_into_blocks(inputs: Sequence[Input], split: str) -> Iterator[RecordBlock]:
    inputs = [one for one in inputs if one.given.split == split]
    sources, targets = ([one for one in inputs if one.given.role == side] for side in PAIR)
    if not sources:
        return itertools.chain.from_iterable(map(_blocks_of, inputs))
    if len(sources) != len(targets):
        return _aligned(sources, targets)
    # They are checked file by file, lest two faults cancel.
    return (block for source, target in zip(sources, targets, strict=True) for block in _aligned([source], [target]))
