"""Parquet, Arrow, folders and patterns."""

import json
import sys

import pytest

from mpitrain.data import synthetic
from mpitrain.data.formats import read_documents, read_lines
from mpitrain.data.formats.limits import LINE_LIMIT
from mpitrain.data.prepare import line_index
from mpitrain.errors import InputError
from tests.data.files import PAIRS, aligned, examples, lines, prepared, write
from tests.data.test_readers import table, tmx, tsv, zstd


def save(path, rows, **options):
    pyarrow = pytest.importorskip("pyarrow")
    from pyarrow import ipc, parquet

    path.parent.mkdir(parents=True, exist_ok=True)
    data = pyarrow.Table.from_pylist(rows)
    if path.suffix == ".parquet":
        parquet.write_table(data, path, **options)
    else:
        with (ipc.new_stream if path.suffix == ".arrow" else ipc.new_file)(path, data.schema) as out:
            out.write_table(data, max_chunksize=70)
    return path


def nested(pairs):
    return [{"id": 1, "translation": {"de": de, "en": en}} for en, de in pairs]


def every_form(folder, pairs):
    flat = [{"en": en, "de": de} for en, de in pairs]
    for number in range(12):
        part = slice(number * len(pairs) // 12, (number + 1) * len(pairs) // 12)
        save(folder / f"hub/de-en/train-{number:05}-of-00012.parquet", nested(pairs[part]))
        write(folder / f"part-{number}.jsonl.zst", zstd(lines(map(json.dumps, flat[part])).encode()))
    save(folder / "hub/de-en/test-00000-of-00001.parquet", nested(PAIRS))
    write(folder / "hub/README.md", "A data set")
    save(folder / "saved/train/data-00000-of-00001.arrow", nested(pairs))
    write(folder / "saved/dataset_dict.json", "{}")
    write(folder / "saved/train/state.json", "{}")
    named = [
        folder / "hub",
        folder / "saved",
        folder / "part-*.zst",
        save(folder / "x.parquet", flat, row_group_size=70),
        save(folder / "x.feather", flat),
        write(folder / "x.json", json.dumps(flat)),
        write(folder / "x.tmx", tmx(pairs)),
        write(folder / "x.csv", table([("en", "de"), *pairs])),
    ]
    bare = [write(folder / "x.tsv", tsv(pairs)), write(folder / "x.txt", lines(map(" ||| ".join, pairs)))]
    return [{"pairs": path, "columns": "en,de"} for path in named] + [{"pairs": path} for path in bare]


def test_every_form_gives_one_digest_on_any_number_of_ranks(comm, solo, common_path, tmp_path, monkeypatch):
    pytest.importorskip("pyarrow")
    monkeypatch.setattr(line_index, "BLOCK", 4096)
    pairs = PAIRS + synthetic.generate(200, seed=1)
    files = aligned(tmp_path, pairs)
    alone = prepared(solo, tmp_path, **files, valid_source=files["source"], valid_target=files["target"])
    assert examples(alone) == pairs
    for number, form in enumerate(comm.on_root(lambda: every_form(common_path, pairs))):
        valid = common_path / "x.parquet" if "columns" in form else form["pairs"]
        assert prepared(comm, common_path, f"{number}.h5", **form, valid_pairs=valid).digest == alone.digest, form


def test_a_data_sets_folder_gives_each_flag_its_split(solo, tmp_path, capsys):
    for split, pairs in (("train", PAIRS[:2]), ("validation", PAIRS[2:3]), ("test", PAIRS[3:])):
        save(tmp_path / f"set/data/{split}-0.parquet", nested(pairs))
    folder = tmp_path / "set"
    corpus = prepared(solo, tmp_path, pairs=folder, valid_pairs=folder, columns="en,de")
    assert (examples(corpus), examples(corpus, "valid")) == (PAIRS[:2], PAIRS[2:3])
    said = capsys.readouterr().err
    assert "taking the train split; other files left out: 2" in said
    assert "reading Parquet, columns 'en' and 'de'" in said
    assert list(read_lines(folder, columns="de")) == [PAIRS[3][1]]


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["README.md"], "holds no data files"),
        (["a.en", "a.de"], r"several kinds of file \(.de, .en\)"),
        (["de-en/train.tsv", "fr-en/train.tsv"], r"several subsets \(de-en, fr-en\)"),
        (["emma.tsv", "the-train-robbery.tsv"], "names a split in the-train-robbery.tsv, but none in emma.tsv"),
        (["test.tsv"], "no train split"),
        (["train_sft.tsv", "train_gen.tsv", "test_sft.tsv", "test_gen.tsv"], r"train splits \(train_gen, train_sft\)"),
        (["train_a-0-of-1.tsv", "train_b-0-of-1.tsv"], "several train splits"),
        (["a-00-of-03.tsv", "a-02-of-03.tsv"], r"shards are missing: .*a-01-of-03\. .*--allow missing-shards"),
    ],
)
def test_an_ambiguous_folder_is_refused(solo, tmp_path, names, cause):
    for name in names:
        (tmp_path / "set" / name).parent.mkdir(parents=True, exist_ok=True)
        write(tmp_path / "set" / name, tsv(PAIRS))
    with pytest.raises(InputError, match=cause):
        prepared(solo, tmp_path, pairs=tmp_path / "set")


def test_null_rows_and_line_breaks_in_parquet_are_counted(solo, tmp_path):
    rows = [*nested(PAIRS * 40), {"translation": None}, *nested([("a\nb", "c"), ("d", None)])]
    corpus = prepared(solo, tmp_path, pairs=save(tmp_path / "x.parquet", rows), columns="en,de")
    assert examples(corpus) == [*PAIRS * 40, ("a b", "c")]
    notes = "\n".join(corpus.describe()["notes"])
    assert "line breaks became spaces: 1, such as" in notes
    assert "empty: 2, such as" in notes
    assert "x.parquet, record 161" in notes
    assert list(read_documents(save(tmp_path / "y.parquet", [{"text": "a\nb"}, {"text": None}]))) == ["a\nb"]


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([{"source": "a"}, {"source": "x" * (LINE_LIMIT + 1)}], "record 2: longer than the limit"),
        ([{"source": "x" * 5 * LINE_LIMIT}], "a record from 1 on: longer than the limit"),
        ([{"source": 3}], "record 1: the source is not a string"),
        ([{"de": "a", "en": "b"}], "cannot tell which column is the source.*'de', 'en'"),
    ],
    ids=range(4),
)
def test_bad_parquet_is_refused_with_the_cause(tmp_path, rows, cause):
    with pytest.raises(InputError, match=cause):
        list(read_lines(save(tmp_path / "x.parquet", rows)))


@pytest.mark.parametrize("name", ["x.parquet", "x.arrow", "x.feather"])
def test_a_cut_file_is_refused(tmp_path, name):
    path = save(tmp_path / name, nested(PAIRS))
    with pytest.raises(InputError, match="damaged or cut short"):
        list(read_lines(write(path, path.read_bytes()[:-30]), columns="en"))


def test_the_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(InputError, match=r"pip install 'mpitrain\[parquet\]'"):
        read_lines(write(tmp_path / "x.parquet", b"PAR1\x15\0"))
