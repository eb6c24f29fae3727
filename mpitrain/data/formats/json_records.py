"""JSON Lines, and JSON arrays or objects that span lines."""

import decimal
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from mpitrain.data.formats import limits
from mpitrain.data.formats.base import Format, LineFormat, ObjectFormat, Record, Wanted
from mpitrain.data.formats.files import READ_BYTES, InputFile
from mpitrain.data.formats.limits import NESTING_LIMIT
from mpitrain.data.tally import Tally

SUFFIXES = (".jsonl", ".ndjson", ".json")
DECODER = json.JSONDecoder(strict=False)
DEPTH_CHANGES = {"start_map": 1, "start_array": 1, "end_map": -1, "end_array": -1}
ARRAY_OF_OBJECTS = re.compile(r'\s*\[\s*\{\s*"')


def find_json(file: InputFile, wanted: Wanted) -> Format | None:
    """By the file's name; or by its beginning, if that has what is wanted."""
    lines = [(number, line) for number, line in enumerate(file.first_lines(20), 1) if line.strip()]
    number, line = lines[0] if lines else (1, "")
    try:
        first = DECODER.decode(line)
    except (ValueError, RecursionError):
        first = None
    is_one_of_many = bool(lines[1:]) or wanted.role == "tokens"
    array_a_line = isinstance(first, list) and file.suffix != ".json" and is_one_of_many
    if file.suffix in SUFFIXES:
        opening = file.head.lstrip()[:1]
        spans_lines = first is None and (file.suffix == ".json" or line.strip() == "{")
        if (opening == "[" and not array_a_line) or (opening == "{" and spans_lines):
            return JsonStream(file.name, wanted)
    elif ARRAY_OF_OBJECTS.match(file.head) and file.suffix != ".txt" and not array_a_line:
        return JsonStream(file.name, wanted)
    elif not isinstance(first, dict) or not _is_record(first, wanted):
        return None
    found = JsonLines(file.name, wanted)
    list(found.parse([line], number, Tally()))  # It describes itself by its first record.
    return found


def _is_record(first: dict[str, Any], wanted: Wanted) -> bool:
    """Where a line of plain text is wanted, JSON may be that text, as in generation from data."""
    if wanted.has_parts or wanted.columns or "translation" in first:
        return True
    return wanted.choose(list(first)) is not None


def _depth(value: Any) -> int:
    depth = 0
    level = [value]
    while level := [one for one in level if isinstance(one, dict | list)]:
        depth += 1
        level = [inner for one in level for inner in (one.values() if isinstance(one, dict) else one)]
    return depth


class JsonLines(ObjectFormat, LineFormat):
    title = description = "JSON Lines"

    def parse(self, lines: Iterable[str], first_line: int, tally: Tally) -> Iterator[Record]:
        for number, line in enumerate(map(str.strip, lines), first_line):
            if not line:
                yield []
                continue
            try:
                found, end = DECODER.raw_decode(line)  # Beside this, `decode` takes half as long again.
                if end < len(line):
                    raise ValueError("more follows the first value")
            except RecursionError:
                raise limits.too_deep(self.place(number)) from None
            except ValueError as error:
                problem = f"not JSON ({getattr(error, 'msg', error)}). JSON Lines has one whole object on each line."
                raise self.refuse(number, problem) from None
            may_be_deep = len(line) > 2 * NESTING_LIMIT and (line.rfind("{") > 0 or "[" in line)
            if may_be_deep and line.count("{") + line.count("[") > NESTING_LIMIT and _depth(found) > NESTING_LIMIT:
                raise limits.too_deep(self.place(number))
            yield self.pick(found, number, tally)


class JsonStream(ObjectFormat):
    """Each item of an outermost array is a record, and so is each outermost object."""

    title = description = "JSON"
    unit = "record"

    def read(self, file: InputFile, tally: Tally) -> Iterator[Record]:
        from ijson import ObjectBuilder

        self._number = 1
        builder = ObjectBuilder()
        in_array = False
        depth = 0
        values = 0
        for event, value in self._events(file):
            if not depth and event == ("end_array" if in_array else "start_array"):
                in_array = not in_array
                continue
            builder.event(event, float(value) if isinstance(value, decimal.Decimal) else value)
            depth += DEPTH_CHANGES.get(event, 0)
            values += 1
            if depth > NESTING_LIMIT:
                raise limits.too_deep(self.place(self._number))
            if values > limits.VALUE_LIMIT:
                raise limits.too_many_values(self.place(self._number))
            if not depth:
                yield self.pick(builder.value, self._number, tally)
                builder = ObjectBuilder()
                values = 0
                self._number += 1

    def _events(self, file: InputFile) -> Iterator[tuple[str, Any]]:
        """ijson's plain events. Its `items` would spell out a path for each, in memory that is quadratic in depth."""
        import ijson

        events = ijson.sendable_list()
        parser = ijson.basic_parse_coro(events, multiple_values=True)
        open_characters = 0
        try:
            for text in file.texts():
                number = self._number
                if data := text.replace("\ufeff", "").encode():
                    parser.send(data)
                yield from events
                events.clear()
                open_characters = open_characters + len(text) if self._number == number else 0
                if open_characters > self.wanted.limit + READ_BYTES:
                    raise limits.too_long(self.place(number), self.wanted.limit)
            parser.close()
        except (ijson.JSONError, ValueError, ArithmeticError) as error:
            yield from events  # They bring the count to the record that is broken.
            cause = str(error).partition("\n")[0][:100]
            raise self.refuse(self._number, f"not JSON ({cause!r}). Mend it, or fetch it again.") from None
        yield from events
