"""Whatever a file holds, a reader gives its records or one message, and loses none uncounted."""

import contextlib
import csv
import json
import tempfile
from pathlib import Path
from xml.sax.saxutils import escape

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mpitrain.data.formats.base import LINE_BREAKS, Wanted
from mpitrain.data.formats.files import InputFile
from mpitrain.data.formats.readers import find_format
from mpitrain.data.tally import Tally
from mpitrain.errors import InputError
from tests.data.files import lines, write
from tests.data.test_readers import BOTH_SIDES, segments, table, tmx

TEXT = st.text("ab ,;|\t\n\"'\\<&{€", max_size=8)
WRITERS = {
    "x.csv": lambda pairs: table([("source", "target"), *pairs]),
    "semicolons.csv": lambda pairs: table([("Export",), ("en", "de"), *pairs], ";"),
    "x.tsv": lambda pairs: table([("source", "target"), *pairs], "\t", quoting=csv.QUOTE_ALL),
    "x.jsonl": lambda pairs: lines(json.dumps({"src": one, "tgt": other}) for one, other in pairs),
    "x.json": lambda pairs: json.dumps([{"src": one, "tgt": other} for one, other in pairs], indent=1),
    "x.tmx": tmx,
}
CHAT = {"system": "s", "tools": "[]", "conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]}
SAMPLES = {name: text for name, (text, _) in BOTH_SIDES.items()} | {
    "x.sgm": f'<refset>\n<doc sysid="a">\n{segments("abc")}</doc></refset>',
    "chat.jsonl": lines([json.dumps(CHAT)] * 2),
    "alpaca.json": json.dumps([{"instruction": "a", "input": "b", "output": "c", "history": [["d", "e"]]}]),
}
SPLICES = [
    '"',
    "\t",
    ",",
    "\n",
    "\r",
    "\0",
    "|||",
    "[",
    "{",
    "}",
    "null",
    "1",
    "<seg>",
    "</seg>",
    "<tu/>",
    "\\ud800",
    "",
]
ROLES = ["pairs", "source", "target", "text", "chat", "prompt"]


def read(name, content, wanted):
    with tempfile.TemporaryDirectory() as folder:
        file, tally = InputFile(str(write(Path(folder, name), content))), Tally()
        return list(find_format(file, wanted, tally).read(file, tally)), tally


@pytest.mark.parametrize("name", WRITERS)
@given(st.lists(st.tuples(TEXT, TEXT), min_size=1, max_size=5))
def test_each_record_comes_back_or_is_counted(name, pairs):
    records, tally = read(name, WRITERS[name](pairs), Wanted("pairs"))
    assert len(records) == len(pairs)
    changed = 0
    for record, pair in zip(records, pairs, strict=True):
        for found, text in zip(record or ["", ""], pair, strict=True):
            assert found.split() == text.split()
            changed += found.strip() != text.strip()
    assert changed <= tally.counts[LINE_BREAKS] <= sum("\n" in text for pair in pairs for text in pair)


@given(st.lists(TEXT, min_size=1, max_size=5))
def test_each_sgml_segment_comes_back(texts):
    records, _ = read("x.sgm", f"<srcset>{segments(map(escape, texts))}</srcset>", Wanted("source"))
    assert [record[0].split() for record in records] == [text.split() for text in texts]


@settings(max_examples=600)
@given(
    st.sampled_from(list(SAMPLES)),
    st.lists(st.tuples(st.integers(0, 999), st.integers(0, 12), st.sampled_from(SPLICES)), max_size=3),
    st.sampled_from(ROLES),
    st.sampled_from([None, None, ("en", "de"), ("2", "1"), ("0", "9")]),
)
def test_a_damaged_file_gives_whole_records_or_one_message(name, splices, role, columns):
    text = SAMPLES[name]
    for at, count, splice in splices:
        at %= len(text) + 1
        text = text[:at] + splice + text[at + count :]
    wanted = Wanted(role, columns and (columns[:1] if role in ("text", "prompt") else columns))
    with contextlib.suppress(InputError):
        for record in filter(None, read(name, text, wanted)[0]):
            assert len(record) == len(wanted.sides)
            assert not wanted.sentences or "\n" not in "".join(record)
