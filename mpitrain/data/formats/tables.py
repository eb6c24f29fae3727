"""TSV, CSV and `|||` pairs, as people and spreadsheets save them."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from mpitrain.data.formats import columns
from mpitrain.data.formats.base import LINE_BREAKS, LineFormat, Record, Wanted
from mpitrain.data.formats.files import InputFile
from mpitrain.data.formats.limits import too_long
from mpitrain.data.tally import Tally, excerpt
from mpitrain.errors import InputError

SUFFIXES = (".tsv", ".csv")
BARS = "|||"
HEAD_LINES = 200
TITLE_LINES = 20
BARE_TITLES = 2
"""Above a table without a header, more short rows than this are broken rows, not a title."""
QUOTED_FIELD = re.compile(r'"(?:[^"]|"")*+"')
Row = tuple[int, list[str]]
"""The number of the line on which a row begins, and its fields."""


@dataclass(frozen=True)
class Dialect:
    separator: str
    quoted: bool
    """Whether fields follow CSV's rules for quotes, so that a row may span lines. If not, a quote is a character."""
    bare_quotes: bool = False
    """Whether the file has shown quotes that break those rules, which settles that they are characters."""

    def rows(self, name: str, lines: Iterable[str], limit: int, first_line: int = 1) -> Iterator[Row]:
        if not self.quoted:
            for number, line in enumerate(lines, first_line):
                fields = line.split(self.separator)
                yield number, list(map(str.strip, fields)) if self.separator == BARS else fields
            return
        csv.field_size_limit(limit)
        ended = (line.replace("\r", " ") + "\n" for line in lines)
        reader = csv.reader(ended, delimiter=self.separator, strict=True, skipinitialspace=True)
        number = first_line
        try:
            for fields in reader:
                yield number, fields
                number = first_line + reader.line_num
        except csv.Error as error:
            if "limit" in str(error):
                raise InputError(f"{too_long(f'{name}, line {number}', limit)} Or a quote is never closed.") from None
            raise InputError(
                f"{name}, line {number}: a quote is misplaced or never closed ({error}). "
                'In CSV, put a field with quotes between quotes and double its own: "say ""no""".'
            ) from None


class Table(LineFormat):
    """Works out its layout from the first rows."""

    def __init__(self, file: InputFile, wanted: Wanted) -> None:
        super().__init__(file.name, wanted)
        self._numbers = _column_numbers(wanted)
        self.dialect = self._find_dialect(file)
        self.record_a_line = not self.dialect.quoted
        rows = self._head(file, self.dialect)
        if file.head.startswith(f"sep={self.dialect.separator}"):
            rows = rows[1:]
        width = _usual_width(rows)
        at = self._header_row(rows)
        self.header = None if at is None else rows[at][1]
        if at is None:
            self.first_line = max(_below_title(rows, width), rows[0][0] if rows else 1)
            whole = [row for row in rows if len(row[1]) == width and _filled(row[1]) and row[0] >= self.first_line]
            example = whole[0] if whole else (1, [])
            used = sorted({index for _, fields in whole for index in _filled(fields)})
            used = used if len(used) > 1 else list(range(min(width, 2)))
        else:
            example = rows[at]
            self.first_line = rows[at + 1][0] if rows[at + 1 :] else example[0] + 1
            used = _filled(example[1])
        self._title_end = self.first_line if at is None else example[0]
        self.width = used[-1] + 1
        chosen = self._choose(file, used, example)
        self.parts, self.picked = list(chosen), list(chosen.values())
        if self.header is None:
            numbers = " and ".join(str(index + 1) for index in self.picked)
            first = columns.listed([example[1][index] for index in self.picked if index < len(example[1])])
            self.description = f"{'columns' if self.picked[1:] else 'column'} {numbers}, from line {self.first_line}"
            self.description += f", no header (first row: {first})"
        else:
            self.description = (
                f"a table from line {self.first_line}, {self.describe('column', self.header, self.picked)}"
            )
            self.column_names = [columns.plain(self.header[index]) for index in self.picked]

    def parse(self, lines: Iterable[str], first_line: int, tally: Tally) -> Iterator[Record]:
        """The picked fields of each row below the title and header."""
        lines = iter(lines)
        above = max(0, self.first_line - first_line)
        for number, line in enumerate(itertools.islice(lines, above), first_line):
            if number < self._title_end and re.search(r"\w", line) and not line.startswith("sep="):
                tally.add("lines above a table, passed over as its title", f"{self.place(number)}: {excerpt(line)}")
        if self.dialect.quoted:
            lines = self._noting_returns(lines, first_line + above, tally)
        for number, fields in self.dialect.rows(self.name, lines, self.wanted.limit, first_line + above):
            joined = "".join(fields)
            if fields == self.header:  # `cat` repeats it.
                yield []
            elif not joined.strip():  # In a lone column, it may face a line of another file.
                yield [""] if self.width == 1 else []
            elif len(fields) != self.width and (len(fields) < self.width or "".join(fields[self.width :]).strip()):
                separator = self.dialect.separator
                fix = (
                    f"Quote any field that holds {separator!r}." if self.dialect.quoted else f"Check its {separator!r}."
                )
                raise self.refuse(number, f"{len(fields)} fields, not {self.width}. {fix}")
            else:
                picked = [fields[index] for index in self.picked]
                if '"' in joined and not self.dialect.quoted:
                    self._note_quotes(picked, number, tally)
                yield self.record(self.parts, picked, number, tally)

    def _noting_returns(self, lines: Iterable[str], first_line: int, tally: Tally) -> Iterator[str]:
        for number, line in enumerate(lines, first_line):
            if "\r" in line:
                tally.add(LINE_BREAKS, f"{self.place(number)}: {excerpt(line)}")
            yield line

    def _note_quotes(self, fields: list[str], number: int, tally: Tally) -> None:
        for field in filter(QUOTED_FIELD.fullmatch, fields):
            if '""' in field[1:-1] or not self.dialect.bare_quotes:
                what = "fields between quotes, kept with their quotes (if a spreadsheet added them, name the file .csv)"
                tally.add(what, f"{self.place(number)}: {excerpt(field)}")

    def _head(self, file: InputFile, dialect: Dialect) -> list[Row]:
        """The first rows, up to any that cannot be parsed: that is reported when the file is read."""
        rows: list[Row] = []
        try:
            rows.extend(dialect.rows(file.name, file.first_lines(HEAD_LINES), self.wanted.limit))
        except InputError:
            return rows
        return rows

    def _header_row(self, rows: list[Row]) -> int | None:
        """Without names to look for, only what looks like a title may precede the header."""
        width = _usual_width(rows)
        by_name = bool(self.wanted.names) and not self._numbers
        unnamed = Wanted(self.wanted.role)
        data_above = False
        for index, (_, fields) in enumerate(rows[:TITLE_LINES]):
            if by_name and self.wanted.choose(fields):
                return index
            if fields and not by_name and not data_above:
                if len(columns.labels(fields)) >= min(width, 2):
                    return index
                whole = len(fields) >= width and len(_filled(fields)) >= min(width, 2)
                if whole and (columns.is_id(fields[0]) or (self.wanted.role != "pairs" and unnamed.choose(fields))):
                    return index
            filled = len(_filled(fields))
            data_above = bool(filled) and (data_above or (len(fields) == width and filled >= min(width, 2)))
        return None

    def _has_header(self, rows: list[Row]) -> bool:
        return _usual_width(rows) > 1 and self._header_row(rows) is not None

    def _find_dialect(self, file: InputFile) -> Dialect:
        """A header outweighs the file's name."""
        if declared := re.match(r'sep=([^"\s]|\t)\r?\n', file.head):
            return Dialect(declared[1], quoted=True)
        if file.suffix != ".csv" and _most_lines_have(file, BARS) and not _most_lines_have(file, "\t"):
            return Dialect(BARS, quoted=False, bare_quotes=True)
        if file.suffix != ".csv" and "\t" in file.head:
            return self._tab_dialect(file)
        for separator in ",;|" if file.suffix == ".tsv" else "|":
            if self._has_header(self._head(file, Dialect(separator, quoted=True))):
                return Dialect(separator, quoted=True)
        return Dialect("\t", quoted=False) if file.suffix == ".tsv" else self._csv_dialect(file)

    def _tab_dialect(self, file: InputFile) -> Dialect:
        """Quotes are characters, unless the file's head shows that its writer followed CSV's rules."""
        literal, quoted = Dialect("\t", quoted=False), Dialect("\t", quoted=True)
        rows = self._head(file, literal)
        if (at := self._header_row(rows)) is not None and rows[at][1][-1].startswith('"'):
            return quoted
        as_quoted = self._head(file, quoted)
        spans_lines = any("\n" in field for _, fields in as_quoted for field in fields)
        if spans_lines and _is_regular(as_quoted) and not _is_regular(rows):
            return quoted
        fields = [field for line in file.first_lines(len(file.head)) for field in line.split("\t") if field.strip()]
        with_quotes = [field for field in fields if '"' in field]
        if not all(map(QUOTED_FIELD.fullmatch, with_quotes)):
            return Dialect("\t", quoted=False, bare_quotes=True)
        doubled = any('""' in field[1:-1] for field in with_quotes)
        always = all('"' in field or field.isdecimal() for field in fields)
        return quoted if with_quotes and (doubled or always) else literal

    def _csv_dialect(self, file: InputFile) -> Dialect:
        def merit(separator: str) -> tuple[bool, int, bool]:
            rows = self._head(file, Dialect(separator, quoted=True))
            width = _usual_width(rows)
            agreeing = sum(len(fields) == width > 1 for _, fields in rows)
            return self._has_header(rows), agreeing, width == 2

        merits = {separator: merit(separator) for separator in ",;\t"}
        best, second, _ = sorted(merits, key=merits.__getitem__, reverse=True)
        if merits[best] == merits[second] and merits[best][1]:
            problem = f"both {best!r} and {second!r} could separate its columns"
            raise self.refuse(1, f"{problem}. Add a header line, such as source{best}target.")
        return Dialect(best, quoted=True)

    def _choose(self, file: InputFile, used: list[int], example: Row) -> dict[str, int]:
        """The column of each wanted part. `used` has the columns that hold anything."""
        wanted, header = self.wanted, self.header

        def refuse(problem: str, fix: str = f"{wanted.fix}, by header or by number from 1.") -> InputError:
            return self.refuse(example[0], f"{problem} (it has {columns.listed(example[1], ', ') or 'nothing'}). {fix}")

        if wanted.names and not self._numbers and header is None:
            raise refuse(f"no header has {columns.listed(wanted.names)}, once each")
        only_ids = header is not None and columns.is_id(header[used[0]]) and not wanted.names
        if len(used) == len(wanted.sides) == 1 and not wanted.has_parts and not only_ids:
            part = "prompt" if wanted.converses else wanted.role
            return (header and wanted.converses and wanted.choose(header)) or {part: used[0]}
        if len(used) < 2 and wanted.role == "pairs":
            for _ in self.dialect.rows(file.name, file.first_lines(HEAD_LINES), wanted.limit):
                pass  # A misplaced quote is the likelier cause.
            fix = "Separate source and target by a tab, comma, semicolon or |||, or give them as --source and --target."
            if file.suffix == ".tsv":
                fix = "Without a header, a .tsv is split at tabs. If commas or semicolons split it, name it .csv."
            raise refuse("there is only one column", fix)
        if self._numbers:
            if not all(0 <= index <= used[-1] for index in self._numbers):
                raise refuse(f"its columns are numbered from 1 to {used[-1] + 1}")
            if wanted.role != "prompts":
                return dict(zip(wanted.parts, self._numbers, strict=True))
            header = header or [str(index + 1) for index in range(used[-1] + 1)]  # Rewards get every column.
            wanted = Wanted(wanted.role, tuple(header[index] for index in self._numbers), wanted.ignored)
        if wanted.sentences and not wanted.names:
            both = used if header is None else columns.source_and_target(header)
            if len(both) == 2:
                return {side: both[1] if side == "target" else both[0] for side in wanted.sides}
        if chosen := header and wanted.choose(header):
            return chosen
        raise refuse(f"cannot tell which columns hold the {wanted.in_words}")


def find_table(file: InputFile, wanted: Wanted) -> Table | None:
    """A file that could well be plain text is a table only if its name or `--columns` says so."""
    if wanted.has_parts or file.suffix in SUFFIXES:
        return Table(file, wanted)
    if not wanted.columns or (_column_numbers(wanted) and not looks_like_table(file)):
        return None
    try:
        table = Table(file, wanted)
    except InputError:
        return None
    return table if table.width > 1 else None


def looks_like_table(file: InputFile) -> bool:
    """Unlike commas, tabs and bars are rare in a sentence."""
    return _most_lines_have(file, "\t") or _most_lines_have(file, BARS)


def _most_lines_have(file: InputFile, separator: str) -> bool:
    lines = [line.strip() for line in file.first_lines(HEAD_LINES) if line.strip()]
    return 2 * sum(separator in line for line in lines) > len(lines)


def _column_numbers(wanted: Wanted) -> list[int]:
    """From 0, if the columns were given by number."""
    names = wanted.names or ()
    return [int(name) - 1 for name in names] if all(re.fullmatch(r"\d{1,9}", name) for name in names) else []


def _filled(fields: Sequence[str]) -> list[int]:
    return [index for index, field in enumerate(fields) if field.strip()]


def _usual_width(rows: list[Row]) -> int:
    widths = Counter(len(fields) for _, fields in rows if len(fields) > 1 and _filled(fields))
    return max(widths, key=lambda width: (widths[width], -width), default=1)


def _is_regular(rows: list[Row]) -> bool:
    return len({len(fields) for _, fields in rows if _filled(fields)}) == 1


def _below_title(rows: list[Row], width: int) -> int:
    """The first line of data in a table without a header.

    A title is a short row; a spreadsheet pads it, and then only an empty row below tells it from half a pair.
    """
    first_line = 1
    titles = 0
    for number, fields in rows:
        filled = len(_filled(fields))
        if width == 1 or (filled > 1 and len(fields) == width):
            return first_line
        if filled:
            titles += 1
        if titles > BARE_TITLES:
            break
        if not filled or len(fields) < width:
            first_line = number + 1
    return 1
