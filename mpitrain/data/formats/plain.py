"""Text with no structure: a sentence or a prompt a line, or a whole file as one document."""

from collections.abc import Iterable, Iterator

from mpitrain.data.formats.base import Format, LineFormat, Record
from mpitrain.data.formats.files import InputFile, decode
from mpitrain.data.tally import Tally


class PlainLines(LineFormat):
    has_columns = False

    def parse(self, lines: Iterable[str], first_line: int, tally: Tally) -> Iterator[Record]:
        if self.wanted.role == "prompts":
            return (self.record(["prompt"], [line], number, tally) for number, line in enumerate(lines, first_line))
        count = len(self.wanted.sides)
        return ([line] * count for line in lines)


class IdLines(LineFormat):
    has_columns = False
    description = "a document's ids on each line"

    def parse(self, lines: Iterable[str], first_line: int, tally: Tally) -> Iterator[Record]:
        return (self.record(["tokens"], [line], number, tally) for number, line in enumerate(lines, first_line))


class PlainText(Format):
    has_columns = False

    def read(self, file: InputFile, tally: Tally) -> Iterator[Record]:
        yield [decode(b"".join(file.blocks()), file.name, 1)]
