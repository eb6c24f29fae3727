"""Makes every input a plain file of one record a line, which all ranks can read in parts, and cuts it into blocks."""

import functools
import itertools
import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from mpitrain.data.formats.arrow import ArrowTable
from mpitrain.data.formats.base import PAIR, Format, LineFormat, Record, Wanted
from mpitrain.data.formats.files import InputFile, is_stream
from mpitrain.data.formats.plain import PlainLines, PlainText
from mpitrain.data.formats.readers import find_format, unused_columns
from mpitrain.data.formats.shards import find_shards
from mpitrain.data.prepare.blocks import RecordBlock
from mpitrain.data.prepare.line_index import LineIndex, LineRange, PlainFile, TextRange, index_files
from mpitrain.data.prepare.options import Given, Options
from mpitrain.data.prepare.pool import WorkerPool
from mpitrain.data.tally import Tally
from mpitrain.errors import InputError
from mpitrain.storage import wait_for_path
from mpitrain.system.files import writing

PAIRS_A_LINE = 128
"""In the copy of a Parquet or Arrow file: JSON is far quicker for one long list than for many short ones."""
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
    file: PlainFile
    format: Format
    """Of `file`, which may be a copy."""
    unit: str
    read_as: str
    has_columns: bool
    column_names: Sequence[str]
    notes: Tally


def _stage(given: Given, name: str, wanted: Wanted, copy: Path) -> Input:
    if not is_stream(name):
        wait_for_path(name)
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
        with writing(f"a working copy of {file.name} in {copy.parent.parent}"), copy.open("wb") as out:
            out.writelines(blocks)
        plain = PlainFile(file.name, copy, copy.stat().st_size, None)
    has_columns = original.has_columns or not plain.size
    return Input(given, plain, format, unit, original.description, has_columns, original.column_names, notes)


def find_files(given: Sequence[Given], say: Callable[[str], None]) -> list[tuple[Given, str]]:
    """The files that the names on the command line stand for."""
    found = [(one, name) for one in given for name in find_shards(one.name, one.split, say)]
    if missing := [name for _, name in found if name != "-" and not os.path.exists(name)]:
        raise InputError(f"{missing[0]} does not exist")
    return found


def open_inputs(
    pool: WorkerPool, found: Sequence[tuple[Given, str]], options: Options, scratch: Path
) -> list[tuple[Input, LineIndex]]:
    """Collective; only the root gives and gets them. One rank copies a file that is packed, or not a record a line."""
    columns = tuple(options.columns) if options.columns else None

    def stage(item: tuple[Given, str, Path]) -> Input:
        one, name, copy = item
        return _stage(one, name, Wanted(one.role, columns, tuple(options.ignore_keys or ())), copy)

    items = [(one, name, scratch / str(index)) for index, (one, name) in enumerate(found)]
    streams = [item for item in items if is_stream(item[1])]  # A launcher gives its input to rank 0.
    files = [item for item in items if item not in streams]
    staged = dict(zip(streams, pool.on_root("reading", lambda: list(map(stage, streams)), bounded=False), strict=True))
    staged |= zip(files, pool.gather(pool.map("unpacking", pool.scatter(files), stage, bounded=False)), strict=True)
    inputs = pool.on_root("checking the inputs", lambda: _checked([staged[item] for item in items], columns))
    _say_what_is_read(pool, inputs)
    return list(zip(inputs, index_files(pool, [one.file for one in inputs]), strict=True))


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


def _aligned(sources: Sequence[tuple[Input, LineIndex]], targets: Sequence[LineIndex]) -> Iterator[RecordBlock]:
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
            yield RecordBlock(functools.partial(_side_by_side, lines, parts), names, span.start + 1, one.given.number)
        before += source.count


def _blocks_of(one: Input, index: LineIndex) -> Iterator[RecordBlock]:
    names = [f"{index.name}, {one.unit}"] * len(one.format.wanted.sides)
    if isinstance(one.format, LineFormat):
        records_a_line = one.format.records_a_line if isinstance(one.format, _Copy) else 1
        for span in index.spans():
            [lines] = index.lines(span.start, span.stop)
            read = functools.partial(_parsed, one.format, lines)
            first = max(span.start * records_a_line + 1, one.format.first_line)
            yield RecordBlock(read, names, first, one.given.number)
        return
    texts = index.texts()
    for text in texts:
        yield RecordBlock(
            read=functools.partial(_stretch, text),
            names=[f"{index.name}, from line"],
            first=text.ends_before + 1,
            corpus=one.given.number,
            opens=text is texts[0],
            closes=text is texts[-1],
        )


def cut_into_blocks(inputs: Sequence[tuple[Input, LineIndex]], split: str) -> list[RecordBlock]:
    inputs = [(one, index) for one, index in inputs if one.given.split == split]
    sources = [(one, index) for one, index in inputs if one.given.role == "source"]
    targets = [index for one, index in inputs if one.given.role == "target"]
    if not sources:
        return [block for one, index in inputs for block in _blocks_of(one, index)]
    if len(sources) != len(targets):
        return list(_aligned(sources, targets))
    # They are checked file by file, lest two faults cancel.
    return [block for source, target in zip(sources, targets, strict=True) for block in _aligned([source], [target])]
