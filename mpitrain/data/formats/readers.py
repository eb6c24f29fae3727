"""Chooses how to read a file, and streams its records. Every command reads its input through here."""

import itertools
import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from mpitrain.data.formats.arrow import ArrowTable
from mpitrain.data.formats.base import Columns, Format, Record, Wanted, split_columns
from mpitrain.data.formats.conversations import Conversation
from mpitrain.data.formats.files import InputFile, is_stream
from mpitrain.data.formats.json_records import find_json
from mpitrain.data.formats.markup import find_markup
from mpitrain.data.formats.plain import IdLines, PlainLines, PlainText
from mpitrain.data.formats.prompts import PromptRecord
from mpitrain.data.formats.shards import find_shards
from mpitrain.data.formats.tables import find_table, looks_like_table
from mpitrain.data.tally import Tally, excerpt
from mpitrain.errors import InputError

PathLike = str | os.PathLike[str]
Say = Callable[[str], None]


def find_format(file: InputFile, wanted: Wanted, tally: Tally) -> Format:
    if file.is_columnar:
        return ArrowTable(file.name, wanted)
    if file.suffix in (".parquet", ".arrow", ".feather"):
        raise InputError(f"{file.name} does not begin as Parquet and Arrow files do: fetch it again, or rename it")
    if wanted.role == "tokens":
        return (file.head.strip() and find_json(file, wanted)) or IdLines(file.name, wanted)
    if file.head.strip() and (
        found := find_json(file, wanted) or find_markup(file, wanted) or find_table(file, wanted)
    ):
        return found
    if wanted.role == "text":
        return PlainText(file.name, wanted)
    if looks_like_table(file):
        what = "files read as plain lines, though most lines have a tab or ||| (for a table, give --columns)"
        tally.add(what, f"{file.name}: {excerpt(file.head.strip())}")
    return PlainLines(file.name, wanted)


def check_columns(columns: Sequence[str] | None, counts: Sequence[int], form: str) -> None:
    if columns is None:
        return
    if len(columns) not in counts or len({name.casefold() for name in columns if name}) != len(columns):
        raise InputError(f"--columns takes {form}, not {','.join(columns)!r}")


def unused_columns(names: Iterable[str]) -> InputError:
    listed = " or ".join(itertools.islice(dict.fromkeys(names), 4))
    return InputError(
        f"--columns was given, but there are no such columns in {listed}, read as plain text. "
        "Leave the flag out, or name a table .tsv or .csv."
    )


def _silent(_: str) -> None:
    pass


class _Reader:
    """The records of a file, a folder or a pattern. Its first record is read at once, so that a fault shows early."""

    def __init__(self, path: PathLike, wanted: Wanted, say: Say) -> None:
        self.name = "standard input" if path == "-" else os.fspath(path)
        self.has_columns = False
        records = self._records(os.fspath(path), wanted, say)
        self.records = itertools.chain(list(itertools.islice(records, 1)), records)

    def _records(self, path: str, wanted: Wanted, say: Say) -> Iterator[Record]:
        tally = Tally()
        described = {""}
        for name in find_shards(path, "test", say):
            file = InputFile(name)
            format = find_format(file, wanted, tally)
            self.has_columns |= format.has_columns or not file.head.strip()
            for record in format.read_records(file, tally):
                if format.description not in described:
                    described.add(format.description)
                    say(f"{file.name}: reading {format.description}")
                yield record
        for line in tally.report():
            say(line)


def _open(inputs: Sequence[tuple[PathLike, Wanted]], say: Say) -> list[_Reader]:
    readers = [_Reader(path, wanted, say) for path, wanted in inputs]
    if inputs[0][1].columns and not any(reader.has_columns for reader in readers):
        raise unused_columns(reader.name for reader in readers)
    return readers


def _read_one(path: PathLike, role: str, columns: Columns, say: Say) -> Iterator[Any]:
    wanted = Wanted(role, split_columns(columns))
    if wanted.sentences:
        check_columns(wanted.columns, [1, 2], "one name, or two different ones as SOURCE,TARGET")
    elif role == "prompts":
        check_columns(wanted.columns, [1, 2], "the prompt's name, or two different names as PROMPT,ANSWER")
    elif role == "chat":
        check_columns(wanted.columns, [1, 2], "two different names, as PROMPT,ANSWER, or that of a list of messages")
    else:
        check_columns(wanted.columns, [1], "one name")
    [reader] = _open([(path, wanted)], say)
    return (record[0] for record in reader.records)


def read_lines(path: PathLike, side: str = "source", columns: Columns = None, say: Say = _silent) -> Iterator[str]:
    """The lines or segments of one side, blank ones too.

    As for every reader here, `path` is a file, a folder, a pattern, or "-" for standard input. `say` hears what is
    taken before the first record, and what was changed or passed over after the last.
    """
    return _read_one(path, side, columns, say)


def read_documents(path: PathLike, columns: Columns = None, say: Say = _silent) -> Iterator[str]:
    """A plain file is one document, and a table has one in each record. Blank ones are left out."""
    blank = 0
    for document in _read_one(path, "text", columns, say):
        if document.strip():
            yield document
        else:
            blank += 1
    if blank:
        say(f"blank documents left out: {blank:,}")


def read_prompts(path: PathLike, columns: Columns = None, say: Say = _silent) -> Iterator[str | Conversation]:
    """A line each, or each record's `prompt` or `messages`, with its tools and system prompt."""
    return _read_one(path, "prompt", columns, say)


def read_prompt_records(path: PathLike, columns: Columns = None, say: Say = _silent) -> Iterator[PromptRecord]:
    """As `prepare --prompts` reads them, without the blank ones."""
    return map(PromptRecord.unpacked, filter(None, _read_one(path, "prompts", columns, say)))


def read_conversations(path: PathLike, columns: Columns = None, say: Say = _silent) -> Iterator[Conversation]:
    """As `prepare --chat` reads them."""
    for number, text in enumerate(_read_one(path, "chat", columns, say), 1):
        if not text:
            raise InputError(f"{path}, conversation {number}: it has no prompt")
        yield json.loads(text)


def read_aligned(
    source: PathLike, references: Sequence[PathLike], columns: Columns = None, say: Say = _silent
) -> Iterator[tuple[str, list[str]]]:
    """Each source with its references. One table may be several of them.

    `columns` names the source and then the references: one name for all of them, or one for each.
    """
    names = split_columns(columns)
    check_columns(names, [2, 1 + len(references)], "different names, as SOURCE,TARGET or SOURCE,REFERENCE,REFERENCE")
    paths = [os.fspath(path) for path in (source, *references)]
    if paths == [paths[0]] * 2:
        if is_stream(paths[0]) and not os.path.isdir(paths[0]):  # It can be read only once.
            [both] = _open([(source, Wanted("pairs", names))], say)
            return ((record[0], record[1:]) for record in both.records)
    elif paths.count("-") > 1:
        raise InputError("standard input (-) can be read only once")
    inputs = [(source, Wanted("source", names and names[:2]))]
    for index, reference in enumerate(references, 1):
        own = names and (names[0], names[min(index, len(names) - 1)])
        inputs.append((reference, Wanted("target", own)))
    return _in_step(_open(inputs, say))


def _in_step(readers: Sequence[_Reader]) -> Iterator[tuple[str, list[str]]]:
    for done, records in enumerate(itertools.zip_longest(*(reader.records for reader in readers))):
        if None in records:
            counts = [
                done if record is None else done + 1 + sum(1 for _ in reader.records)
                for reader, record in zip(readers, records, strict=True)
            ]
            other = next(index for index, count in enumerate(counts) if count != counts[0])
            raise InputError(
                f"{readers[0].name} has {counts[0]:,} lines, but {readers[other].name} has {counts[other]:,}"
            )
        yield records[0][0], [record[0] for record in records[1:]]
