import bz2
import csv
import gzip
import io
import json
import lzma
import os
import threading
from pathlib import Path
from xml.sax.saxutils import escape

import pytest
from xopen import xopen

from mpitrain.data import formats
from mpitrain.data.formats import read_aligned, read_documents, read_prompts
from mpitrain.data.formats.limits import LINE_LIMIT
from mpitrain.errors import InputError
from tests.data.files import PAIRS, examples, lines, prepared, write

SOURCES, TARGETS = map(list, zip(*PAIRS, strict=True))


def read_lines(*arguments, **options):
    return list(formats.read_lines(*arguments, **options))


def zstd(data):
    out = io.BytesIO()
    with xopen(out, "wb", format="zst", threads=0) as file:
        file.write(data)
    return out.getvalue()


def table(rows, separator=",", **options):
    out = io.StringIO()
    csv.writer(out, delimiter=separator, lineterminator="\n", **options).writerows(rows)
    return out.getvalue()


def tsv(rows):
    return lines(map("\t".join, rows))


def jsonl(make):
    return lines(json.dumps(make(*pair)) for pair in PAIRS)


def segments(texts):
    return lines(f'<seg id="{number}">{text}</seg>' for number, text in enumerate(texts, 1))


def xml(more=""):
    sources, targets = (segments(map(escape, side)) for side in (SOURCES, TARGETS))
    return (
        f'<?xml version="1.0"?>\n<dataset id="d"><doc id="a"><src lang="en"><p>{sources}</p></src>'
        f'<ref lang="de"><p>{targets}</p></ref><ref lang="de">{sources}</ref></doc>{more}</dataset>'
    )


def tmx(pairs=PAIRS, languages=("en-US", "de-DE"), source="EN-us"):
    def unit(texts):
        variants = zip(languages, map(escape, texts), strict=False)
        return "".join(f'<tuv xml:lang="{language}"><seg>{text}</seg></tuv>' for language, text in variants)

    units = lines(f"<tu>{unit(pair)}</tu>" for pair in pairs)
    return f'<?xml version="1.0"?>\n<tmx version="1.4"><header srclang="{source}"/><body>\n{units}</body></tmx>\n'


SAVED = {
    "plain": str.encode,
    "mark": lambda text: text.encode("utf-8-sig"),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "no last newline": lambda text: text.removesuffix("\n").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 big": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "marks after cat": lambda text: b"".join(line.encode("utf-8-sig") for line in text.splitlines(True)),
    "gzip": lambda text: gzip.compress(text.encode()[:9]) + gzip.compress(text.encode()[9:]),
    "xz": lambda text: lzma.compress(text.encode("utf-16")),
    "bzip2": lambda text: bz2.compress(text.encode()),
    "zstd": lambda text: zstd(text.encode()),
}
NUMBERED = [(str(number), *pair) for number, pair in enumerate(PAIRS)]
REVERSED = [pair[::-1] for pair in PAIRS]
BOTH_SIDES = {
    "bare.tsv": (tsv(PAIRS), None),
    "unnamed": (tsv(PAIRS), None),
    "titled.tsv": (tsv([["My corpus"], [], ["EN", "DE"], *PAIRS[:2], [], ["", ""], *PAIRS[2:]]), None),
    "trailing.tsv": (tsv((*pair, "") for pair in PAIRS), None),
    "numbers.tsv": (tsv(NUMBERED), "2,3"),
    "quoted.tsv": (table([("en", "de"), *PAIRS], "\t", quoting=csv.QUOTE_ALL), None),
    "misnamed.tsv": (table([("en", "de"), *PAIRS], ";"), None),
    "bare titled.tsv": (tsv([["My corpus"], *PAIRS]), None),
    "bare titled.csv": (table([("My corpus", ""), ("", ""), *PAIRS]), None),
    "bare.csv": (table(PAIRS), None),
    "semicolon.csv": (table(PAIRS, ";"), None),
    "quoted.CSV": (table([("English", "German"), *PAIRS], ";", quoting=csv.QUOTE_ALL), None),
    "declared.csv": ("sep=|\n" + table(PAIRS, "|"), None),
    "roles.csv": (table([(" Target Text", "SOURCE_TEXT "), *REVERSED]), None),
    "one role.csv": (table([("Translation", "English"), *REVERSED]), None),
    "locales.csv": (table([("id", "en-US", "de_DE"), *NUMBERED]), None),
    "titled.csv": (table([("Export", "", ""), ("", "", ""), ("Id", "Src", "Tgt"), *NUMBERED, ()], ";"), None),
    "dated.csv": (table([("Saved", "2024-01-01"), (), ("en", "de"), *PAIRS]), None),
    "named.csv": (table([("Mine, all",), ("Zwei", "Eins"), *REVERSED], ";"), "eins, ZWEI"),
    "joined.csv": (table([("en", "de"), *PAIRS[:2], ("en", "de"), *PAIRS[2:]]), None),
    "wrapped.csv": (table([(source.replace(" ", "\n", 1), target) for source, target in PAIRS]), None),
    "flat.jsonl": (jsonl(lambda en, de: {"Target": de, "id": 1, "source": en}) + "\n", None),
    "translation.json": (jsonl(lambda en, de: {"translation": {"de": de, "en": en}}), "en,de"),
    "unnamed json": (jsonl(lambda en, de: {"DE": de, "EN": en}), "en,de"),
    "spreadsheet.tsv": (table([("source", "target"), *PAIRS], "\t"), None),
    "all quoted.tsv": (table(PAIRS, "\t", quoting=csv.QUOTE_ALL), None),
    "piped.csv": (table([("en", "de"), *PAIRS], "|"), None),
    "bars.txt": (lines(map(" ||| ".join, PAIRS)), None),
    "array.json": (json.dumps([{"source": en, "target": de} for en, de in PAIRS], indent=1), None),
    "unnamed array": (json.dumps([{"translation": {"de": de, "en": en}} for en, de in PAIRS]), "en,de"),
    "indented.jsonl": (lines(json.dumps({"src": en, "tgt": de}, indent=2) for en, de in PAIRS), None),
    "memory.tmx": (tmx([*PAIRS, ["Not translated"]]), None),
    "backwards.tmx": (tmx(REVERSED, ("de", "en"), "en"), None),
    "three.xml": (tmx([(de, "oui", en) for en, de in PAIRS], ("DE", "fr", "en-GB"), "*all*"), "en,de"),
    "wmt.xml": (xml('<doc><src lang="en"><seg id="1">Not translated</seg></src></doc>'), None),
}


@pytest.mark.parametrize("name", BOTH_SIDES)
def test_each_format_gives_the_same_pairs_however_it_is_saved(solo, tmp_path, name):
    text, columns = BOTH_SIDES[name]
    files = []
    for how, save in SAVED.items():
        (tmp_path / how).mkdir()
        files.append(write(tmp_path / how / name, save(text)))
    assert examples(prepared(solo, tmp_path, pairs=files, columns=columns)) == PAIRS * len(SAVED)
    if columns or Path(name).suffix not in ("", ".txt"):  # To translate, a file of no known format is plain lines.
        assert list(read_aligned(files[0], [files[0]], columns)) == [(en, [de]) for en, de in PAIRS]


def test_aligned_files_and_sgml_however_they_are_saved(solo, tmp_path):
    sgml = f'<refset setid="x">\n<DOC sysid="ref">\n{segments(TARGETS)}</DOC>\n</refset>\n'
    sources = [write(tmp_path / f"{how}.en", save(lines(SOURCES))) for how, save in SAVED.items()]
    targets = [write(tmp_path / f"{how}.de", save(sgml)) for how, save in SAVED.items()]
    assert examples(prepared(solo, tmp_path, source=sources, target=targets)) == PAIRS * len(SAVED)
    assert [read_lines(path) for path in sources + targets] == [SOURCES] * len(SAVED) + [TARGETS] * len(SAVED)


def test_only_lf_ends_a_line_and_blank_lines_stay(tmp_path):
    odd = ["a\rb", "", "c\x85d\u2028e\x0cf", " ", ""]
    assert read_lines(write(tmp_path / "odd", lines(odd))) == odd
    assert read_lines(write(tmp_path / "empty", "")) == read_lines(write(tmp_path / "mark", "\ufeff")) == []


def test_sgml_entities_and_segments_over_several_lines(tmp_path):
    text = "<srcset>\n<seg id=1> R&D &amp; &lt;b&gt; &copy=1\n  more </seg><SEG id=2></SEG>\n<seg id=3/></srcset>"
    assert read_lines(write(tmp_path / "x.sgm", text)) == ["R&D & <b> &copy=1 more", "", ""]


def test_a_row_that_resembles_a_header_among_the_data_is_data(tmp_path):
    path = write(tmp_path / "x.tsv", tsv([*PAIRS, ("German", "Deutsch")]))
    assert read_lines(path) == [*SOURCES, "German"]


def test_a_lone_column_keeps_its_blank_rows(tmp_path):
    assert read_lines(write(tmp_path / "x.csv", 'Text\n"a, b"\n\nc\n')) == ["a, b", "", "c"]
    assert read_lines(write(tmp_path / "x.csv", "\na\n")) == ["", "a"]


def test_a_quote_in_tsv_is_a_character(tmp_path):
    assert read_lines(write(tmp_path / "x.tsv", '"a\tb\nc\td"\n'), "target") == ["b", 'd"']


REFUSED = {
    "latin.tsv": ("a\tb\nc\tgrün\n".encode("latin-1"), "line 2: byte 0xFC is not UTF-8.*iconv"),
    "unmarked.tsv": ("a\tb\n".encode("utf-16-le"), "line 1: a zero byte.*UTF-16"),
    "broken16.tsv": ("a\tb\nc".encode("utf-16") + b"\x00\xd8a\x00", "line 2: broken UTF-16"),
    "ids.txt": (b"\x93NUMPY\x01\0", "binary.*--tokens"),
    "cut.tsv.gz": (gzip.compress(b"a\tb\n" * 99)[:-9], "cut short"),
    "sheet.xlsx": (b"PK\x03\x04\0", "save it as CSV"),
    "long.tsv": ("a\tb\nc\t" + "x" * LINE_LIMIT + "\n", "line 2: longer than the limit of 1 MiB"),
    "long.tsv.gz": (gzip.compress(b"a\tb\nc\t" + b"x" * LINE_LIMIT), "line 2: longer than the limit"),
    "few.tsv": ("a\tb\nc\td\ne\n", "line 3: 1 fields, not 2"),
    "no title.tsv": ("a b\nc d\ne f\ng\th\n", "line 1: 1 fields, not 2"),
    "many.tsv": ("a\tb\nc\td\ne\tf\tg\n", "line 3: 3 fields, not 2"),
    "three.tsv": (tsv(NUMBERED), "line 1: cannot tell which columns.*--columns"),
    "half.csv": ("id,label\n1,a\n", "line 1: cannot tell which columns"),
    "three.csv": ("en,de,fr\na,b,c\n", "line 1: cannot tell which columns"),
    "either.csv": ("a,b;c\nd;e,f\n", "line 1: both ',' and ';' could separate"),
    "long.csv": ('a,b\nc,"' + ("x" * 99 + "\n") * 11_000 + '"', "line 2: longer than the limit of 1 MiB"),
    "open.csv": ('a,b\nc,"d\ne,f\n', "line 2: a quote is misplaced or never closed"),
    "languages.jsonl": ('{"translation": {"de": "a", "en": "b"}}', "line 1: cannot tell which key.*'de', 'en'"),
    "lacking.jsonl": ('{"src": "a", "tgt": "b"}\n{"src": "c"}', "line 2: cannot tell which key"),
    "broken.jsonl": ('{"src": "a", "tgt": "b"}\n{"src": ', "line 2: not JSON"),
    "cut.json": ('[{"src": "a", "tgt": "b"}, {"src": ', "record 2: not JSON"),
    "wrapped.json": ('{\n"data": [{"src": "a", "tgt": "b"}]}', "record 1: cannot tell.*lie in 'data'"),
    "lists.json": ('[["a", "b"]]', "record 1: not an object"),
    "long.json": (json.dumps([{"src": "a", "tgt": "x" * (LINE_LIMIT + 1)}]), "record 1: longer than the limit"),
    "endless.json": ('[{"src": "' + "x" * 3 * LINE_LIMIT, "record 1: longer than the limit of 1 MiB"),
    "deep.json": ("[" * 100_000, "record 1: nested deeper than the limit of 100"),
    "deep.jsonl": ('{"src": "a", "tgt": "b", "c": ' + "[" * 100 + "]" * 100 + "}", "line 1: nested deeper"),
    "deeper.jsonl": ('{"src": "a", "tgt": "b"}\n' + "[" * 100_000, "line 2: nested deeper"),
    "deep.tmx": ("<tmx>" + "<a>" * 100_000, "nested deeper"),
    "three.tmx": (tmx([("a", "b", "c")], ("en", "de", "fr"), "en"), "several languages.*'de', 'en', 'fr'.*--columns"),
    "undirected.tmx": (tmx(source="*all*"), "several languages.*--columns"),
    "other.xml": ("<?xml version='1.0'?><resources><source>a</source></resources>", "it is <resources>"),
    "pointer.parquet": ("version https://git-lfs.example/spec/v1\noid sha256:0\n", "Git LFS pointer"),
    "page.parquet": ("<html>Not found</html>", "does not begin as Parquet"),
    "cut.tsv.zst": (zstd(b"a\tb\n" * 99)[:-4], "cut short"),
    "number.jsonl": ('{"src": "a", "tgt": 3}', "line 1: the target is not a string"),
    "surrogate.jsonl": ('{"src": "a", "tgt": "\\ud800"}', "line 1: .*surrogate"),
    "cut.xml": (xml()[:-9], "not well-formed XML.*line"),
    "languages.xml": (xml('<doc><ref lang="fr"><seg>a</seg></ref></doc>'), "several languages.*'de', 'fr'"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_an_ambiguous_or_broken_file_is_refused_with_the_cause(solo, tmp_path, name):
    content, cause = REFUSED[name]
    path = write(tmp_path / name, content)
    with pytest.raises(InputError, match=f"{name}.*{cause}"):
        prepared(solo, tmp_path, pairs=path)
    with pytest.raises(InputError, match=f"{name}.*{cause}"):
        read_lines(path, "target")
    assert os.listdir(tmp_path) == [name]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("<srcset>\n<seg>a\n<seg>b</seg>", "line 2: this <seg> is not closed"),
        ("<srcset>\n<seg>a</seg>\n<seg>b", "line 3: this <seg> is not closed"),
        ('<doc sysid="A">\n<seg>a</seg>\n<doc sysid="B">\n<seg>b</seg>', "line 3: a second translation"),
        ("just text\n", "no <seg> elements"),
    ],
)
def test_broken_sgml_is_refused(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        read_lines(write(tmp_path / "x.sgm", text))


def test_missing_columns_are_named(solo, tmp_path):
    with pytest.raises(InputError, match=r"no header has 'en' and 'fr'.*'en', 'de'"):
        prepared(solo, tmp_path, pairs=write(tmp_path / "x.csv", "en,de\na,b\n"), columns="en,fr")


def test_commas_in_a_tsv_without_a_header_are_not_taken_for_separators(solo, tmp_path):
    with pytest.raises(InputError, match=r"only one column.*name it \.csv"):
        prepared(solo, tmp_path, pairs=write(tmp_path / "x.tsv", "a,b\nc,d\n"))


def test_tables_that_run_in_opposite_directions_are_refused(solo, tmp_path):
    files = [write(tmp_path / "a.csv", "en,de\nyes,ja\n"), write(tmp_path / "b.tsv", "DE\tEN\nnein\tno\n")]
    with pytest.raises(InputError, match=r"b\.tsv has its columns the other way round"):
        prepared(solo, tmp_path, pairs=files)
    assert examples(prepared(solo, tmp_path, pairs=files, columns="en,de")) == [("yes", "ja"), ("no", "nein")]


def test_a_line_at_the_limit_is_read(solo, tmp_path):
    path = write(tmp_path / "x", "a\n" + "x" * LINE_LIMIT + "\nb\n")
    assert list(map(len, read_lines(path))) == [1, LINE_LIMIT, 1]
    assert prepared(solo, tmp_path, source=path, target=path, max_length=9).describe()["dropped"]["too_long"] == 1


def test_a_pipe_is_read(solo, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=write, args=(pipe, gzip.compress(tsv(PAIRS).encode())), daemon=True).start()
    assert examples(prepared(solo, tmp_path, pairs=pipe)) == PAIRS


def test_documents_may_be_longer_than_lines(tmp_path):
    long = "x" * (LINE_LIMIT + 9)
    assert list(read_documents(write(tmp_path / "x.txt", f"{long}\r\n"))) == [f"{long}\n"]
    path = write(tmp_path / "x", lines(json.dumps({"id": 1, "Text": text}) for text in ["a\nb", " ", long]))
    assert list(read_documents(path)) == ["a\nb", long]


def said_by(reader, *arguments, **options):
    said = []
    return list(reader(*arguments, **options, say=said.append)), "\n".join(said)


def test_documents_come_from_a_tables_column_with_their_line_breaks(solo, tmp_path):
    documents = ["One, two", 'She said "no".\nHe left.']
    path = write(tmp_path / "x.csv", table([("id", "Text", "label"), *((1, text, 0) for text in documents)]))
    for columns in (None, "text", "2"):
        found, said = said_by(read_documents, path, columns)
        assert found == documents
        assert "column 'Text'; left out 'id', 'label'" in said
    assert examples(prepared(solo, tmp_path, text=path)) == [(text,) for text in documents]
    with pytest.raises(InputError, match="cannot tell which columns hold the text"):
        list(read_documents(write(tmp_path / "x.tsv", tsv(PAIRS))))


@pytest.mark.parametrize(
    ("name", "content", "first", "note"),
    [
        ("x.jsonl", '{"src": "a\\n b", "tgt": "c"}', "a b", "line breaks became spaces: 1, such as x.jsonl, line 1"),
        ("x.csv", '"a\nb",c\n', "a b", "line breaks became spaces: 1, such as x.csv, line 1"),
        ("x.tsv", "Mine\nen\tde\na\tb\n", "a", "passed over as its title: 1, such as x.tsv, line 1: 'Mine'"),
        ("x.tsv", '"a, b"\tc\n', '"a, b"', "fields between quotes, kept with their quotes"),
        ("x.tsv", "question\tanswer\na\tb\n", "question", "no header (first row: 'question')"),
        ("x.txt", "a\tb\n", "a\tb", "most lines have a tab or |||"),
        ("x.en", "a ||| b\n", "a ||| b", "most lines have a tab or |||"),
        ("x.jsonl", '{"note": "a", "input": "b"}', "b", "key 'input'; left out 'note'"),
        ("x.jsonl", '{"src": "a"}\n{"text": "b"}', "a", "other keys than the first: 1, such as x.jsonl, line 2"),
        ("x.tmx", tmx([["a"], ["b", "c"]]), "b", "lack of a translation: 1, such as x.tmx, record 1"),
        ("x.tmx", tmx([["a@b", "c"]]).replace("@", "<ph>{1}</ph><hi>!</hi>"), "a!b", "formatting codes were taken"),
        ("x.tsv", "en\tde\na\tb\n\nen\tde\n", "a", "passed over: 2, such as x.tsv, after record 1"),
        ("x.xml", xml(), SOURCES[0], "further references, which were left out: 1"),
    ],
    ids=range(13),
)
def test_a_reader_says_what_it_takes_and_changes(tmp_path, monkeypatch, name, content, first, note):
    monkeypatch.chdir(tmp_path)
    found, said = said_by(formats.read_lines, write(Path(name), content))
    assert found[0] == first
    assert note in said


def test_columns_that_nothing_uses_are_refused(tmp_path):
    plain = write(tmp_path / "x.txt", lines(SOURCES))
    for columns in ("en", "1,2"):
        with pytest.raises(InputError, match="--columns was given, but there are no such columns"):
            read_lines(plain, columns=columns)
    both = write(tmp_path / "x.csv", table([("de", "en"), *REVERSED]))
    assert list(read_aligned(plain, [both], "en,de")) == [(en, [de]) for en, de in PAIRS]


def test_what_only_resembles_a_format_stays_text(tmp_path):
    for text in ('{"name": "a"}', '[{"name": "a"}]'):
        assert read_lines(write(tmp_path / "x.src", lines([text] * 2))) == [text] * 2
    assert read_lines(write(tmp_path / "x.tsv", "a ||| b\tc\n")) == ["a ||| b"]
    assert read_lines(write(tmp_path / "x.en", "a ||| b\n"), "target", "1,2") == ["b"]


def test_several_references_stay_in_step(tmp_path):
    both = write(tmp_path / "x.csv", "b,a,en\n1,2,3\n")
    assert list(read_aligned(both, [both, both], "en,a,b")) == [("3", ["2", "1"])]
    one, three = write(tmp_path / "one", "a\n"), write(tmp_path / "three", "a\nb\nc\n")
    with pytest.raises(InputError, match=r"one has 1 lines, but .*three has 3"):
        list(read_aligned(one, [one, three]))


def test_a_macs_table_may_break_a_cell_by_lf(tmp_path):
    assert list(read_lines(write(tmp_path / "x.csv", 'en,de\r"a\nb",c\rd,e'))) == ["a b", "d"]


def test_zstd_may_begin_with_a_skippable_frame(tmp_path):
    skippable = b"\x50\x2a\x4d\x18\x04\0\0\0abcd"
    assert list(read_lines(write(tmp_path / "x.zst", skippable + zstd(b"a\n") + skippable + zstd(b"b\n")))) == [
        "a",
        "b",
    ]


def test_an_inline_break_parts_words_and_other_codes_do_not(tmp_path):
    text = tmx([["a1b2c3d", "e"]]).replace("1b", '<ph type="lb"/>b').replace("2c", " <ph>&lt;BR /&gt;</ph>c")
    assert list(read_lines(write(tmp_path / "x.tmx", text.replace("3d", "<bpt>&lt;b&gt;</bpt>d")))) == ["a b cd"]


@pytest.mark.parametrize(
    "text",
    [
        """<xliff version="1.2"><file source-language="en-GB" target-language="de"><body><group>
        <trans-unit><source>a<x ctype="lb"/><g>b</g></source><target>c</target><note>n</note></trans-unit></group>
        <trans-unit><source>d</source><alt-trans><target>e</target></alt-trans></trans-unit>
        <trans-unit><source>f</source><target state="needs-translation">f</target></trans-unit>
        </body></file></xliff>""",
        """<xliff xmlns="urn:oasis:names:tc:xliff:document:2.0" srcLang="en-GB" trgLang="de"><file><unit>
        <segment><source>a<ph subType="xlf:lb"/><pc>b</pc></source><target>c</target></segment>
        <segment state="initial"><source>f</source><target>f</target></segment></unit></file></xliff>""",
    ],
    ids=["1.2", "2.0"],
)
def test_xliff_gives_its_translated_units(tmp_path, text):
    path = write(tmp_path / "x.xlf", text)
    assert list(read_aligned(path, [path])) == [("a b", ["c"])]
    assert list(read_aligned(path, [path], columns="de,en")) == [("c", ["a b"])]
    with pytest.raises(InputError, match="no file in 'en' and 'fr'"):
        list(read_aligned(path, [path], columns="en,fr"))


def test_prompts_are_lines_or_records(tmp_path):
    assert list(read_prompts(write(tmp_path / "x.txt", "a, b\n\nc\n"))) == ["a, b", "", "c"]
    asked = [{"role": "user", "content": "b"}]
    records = [{"prompt": "a\nb"}, {"messages": asked}, {"messages": [*asked, {"from": "gpt", "value": "c"}]}]
    found, said = said_by(read_prompts, write(tmp_path / "x.jsonl", lines(map(json.dumps, records))))
    assert [found[0], found[1]["messages"], found[2]["messages"]] == ["a\nb", asked, asked]
    assert "the assistant's answer, which was left out: 1" in said


def test_real_sgml_equals_the_plain_text(real_data):
    for name, language in [("src", "en"), ("ref", "de")]:
        found = read_lines(real_data / f"wmt-sgml/newstest2014-deen-{name}.{language}.sgm")
        plain = read_lines(real_data / f"wmt/newstest2014.{language}")
        assert len(found) == 3003
        assert [line.split() for line in found] == [line.split() for line in plain]


def test_real_files_stay_aligned(real_data):
    assert {len(read_lines(real_data / f"wmt/train.{language}.gz")) for language in ("en", "de")} == {66248}
    path = real_data / "wmt-sgml/sample-src-ref.en-ha.xml"
    assert len(read_lines(path)) == len(read_lines(path, "target")) > 900
