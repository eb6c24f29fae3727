import gzip
import json
import os
import tempfile
from pathlib import Path

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mpitrain.data import synthetic
from mpitrain.data.corpus import Corpus, read_vocabulary
from mpitrain.data.prepare import learning, line_index, prepare
from mpitrain.data.vocabulary import Vocabulary
from mpitrain.errors import InputError
from tests.data.files import EVERY_CHARACTER, PAIRS, aligned, examples, lines, made_up, prepared, write
from tests.launch import ROOT

LINE = st.text("ab €🙂\r\x85\u2028", max_size=12).map(lambda line: f"<{line}>")
SMALL_BLOCKS = st.integers(1, 40)


@settings(max_examples=25)
@given(
    st.lists(st.tuples(LINE, LINE), min_size=1, max_size=12),
    SMALL_BLOCKS,
    st.sampled_from(["\n", "\r\n"]),
    st.data(),
)
def test_any_cut_by_bytes_yields_each_pair_once(solo, pairs, block, end, data):
    cut = data.draw(st.integers(0, len(pairs)))
    with tempfile.TemporaryDirectory() as name, pytest.MonkeyPatch.context() as patch:
        patch.setattr(line_index, "BLOCK", block)
        folder = Path(name)
        source = write(folder / "s", lines((one for one, _ in pairs), end).removesuffix(end))
        parts = {"t0": pairs[:cut], "t1": pairs[cut:]}
        target = [write(folder / key, lines((one for _, one in part), end)) for key, part in parts.items()]
        both = write(folder / "x.tsv", lines(["title", "en\tde", *map("\t".join, pairs)], end))
        corpus = prepared(solo, folder, source=source, target=target, valid_pairs=both)
        assert examples(corpus) == examples(corpus, "valid") == pairs


@settings(max_examples=25)
@given(st.text("ab €🙂\n", max_size=60), st.integers(5, 40), st.floats(0, 0.4))
def test_any_cut_by_bytes_keeps_a_text_whole(solo, text, block, fraction):
    text = f"<<\n\n{text}>>"
    with tempfile.TemporaryDirectory() as name, pytest.MonkeyPatch.context() as patch:
        patch.setattr(line_index, "BLOCK", block)
        path = write(Path(name, "x"), text.replace("\n", "\r\n"))
        corpus = prepared(solo, Path(name), text=path, vocab_type="char", valid_fraction=fraction)
        border = int((1 - fraction) * len(text))
        assert examples(corpus) == [(text[:border],)]
        assert examples(corpus, "valid") == ([(text[border:],)] if text[border:] else [])
        assert corpus.vocabulary.size == len(set(text)) + 1
        assert corpus.describe()["lengths"] == {"text": {str(1 << (border - 1).bit_length()): 1}}


@pytest.mark.parametrize("count", [1, 3, 200])
def test_the_corpus_is_the_same_on_any_number_of_ranks(comm, solo, common_path, tmp_path, monkeypatch, count):
    monkeypatch.setattr(line_index, "BLOCK", 256)
    pairs = synthetic.generate(count, seed=1)
    files = comm.on_root(lambda: aligned(common_path, pairs + pairs[::3]))
    packed = comm.on_root(lambda: write(common_path / "de.gz", gzip.compress(files["target"].read_bytes())))
    options = {"source": files["source"], "target": packed, "deduplicate": True}
    options |= {"valid_source": files["source"], "valid_target": packed}
    corpus = prepared(comm, common_path, **options)
    assert examples(corpus) == pairs
    assert corpus.describe() == prepared(solo, tmp_path, **options).describe()


def test_the_sample_spans_the_corpus_on_any_number_of_ranks(comm, solo, common_path, tmp_path, monkeypatch):
    monkeypatch.setattr(line_index, "BLOCK", 4096)
    pairs = synthetic.generate(4000, seed=1)
    pairs[-300:] = [(f"{source} Zyx", target) for source, target in pairs[-300:]]
    files = comm.on_root(lambda: aligned(common_path, pairs))
    samples, train = [], learning._train
    monkeypatch.setattr(learning, "SAMPLE_CHARACTERS", 1)
    monkeypatch.setattr(learning, "_train", lambda sample, *rest: samples.append(sample) or train(sample, *rest))
    alone = prepared(solo, tmp_path, **files, vocab_size=400)
    assert prepared(comm, common_path, **files, vocab_size=400).digest == alone.digest
    table = comm.on_root(lambda: write(common_path / "x.tsv", lines(map("\t".join, [("en", "de"), *pairs]), "\r\n")))
    assert prepared(comm, common_path, pairs=table, vocab_size=400).digest == alone.digest
    assert sum(map(len, samples[0])) == pytest.approx(400 * 400, rel=0.05)
    assert sum(line.endswith("Zyx") for line in samples[0]) > 60


def test_a_fault_in_one_ranks_share_stops_all(comm, common_path, monkeypatch):
    monkeypatch.setattr(line_index, "BLOCK", 16)
    path = comm.on_root(lambda: write(common_path / "x.tsv", b"abc\tdef\n" * 7 + b"\xff\tx\n"))
    with pytest.raises(InputError, match=r"x\.tsv, line 8"):
        prepared(comm, common_path, pairs=path)
    comm.barrier()
    assert os.listdir(common_path) == ["x.tsv"]


@pytest.mark.slow
def test_the_command_gives_one_digest_on_1_2_3_and_7_ranks(launch, tmp_path):
    files = made_up(tmp_path, 20_000)
    for ranks in (1, 2, 3, 7):
        flags = ["--source", files["source"], "--target", files["target"], "--vocab-size", 500]
        launch.mpitrain(ranks, "prepare", "--out", tmp_path / f"{ranks}.h5", *flags)
    assert len({Corpus(tmp_path / f"{ranks}.h5").digest for ranks in (1, 2, 3, 7)}) == 1


def test_cleaning_is_counted_and_spares_validation(solo, tmp_path, capsys):
    kept = [("one", "eins"), ("x" * 10, "y" * 10), ("one", "ein")]
    dirt = [("", "leer"), ("blank", " \t"), ("x" * 11, "y" * 9), ("a", "bcd"), (" one ", "eins")]
    files = aligned(tmp_path, kept + dirt)
    options = {"valid_source": files["source"], "valid_target": files["target"]}
    corpus = prepared(solo, tmp_path, **files, **options, max_length=10, max_ratio=2, deduplicate=True)
    facts = corpus.describe()
    assert examples(corpus) == kept
    assert facts["dropped"] == {"empty": 2, "too_long": 1, "ratio": 1, "duplicate": 1, "in_validation": 0}
    assert facts["lengths"]["source"] == {"4": 2, "16": 1}
    assert "dropped 2 empty, 1 duplicate, 1 too long, 1 ratio" in capsys.readouterr().err
    assert list(zip(*corpus.valid_texts(), strict=True)) == kept + dirt[2:]
    assert corpus.longest == 12


def test_whole_documents_are_held_out_evenly_from_all_files(comm, common_path, monkeypatch):
    monkeypatch.setattr(line_index, "BLOCK", 512)
    sources = {
        name: [f"{name} {number}" for number in range(count)] for name, count in (("a", 200), ("b", 100), ("c", 20))
    }
    files = comm.on_root(
        lambda: [
            write(common_path / f"{name}.jsonl", lines(json.dumps({"body": text}) for text in [*texts, " ", texts[0]]))
            for name, texts in sources.items()
        ]
    )
    corpus = prepared(comm, common_path, text=files, columns="body", deduplicate=True, valid_fraction=0.1)
    train, valid = ([text for (text,) in examples(corpus, split)] for split in ("train", "valid"))
    assert sorted(train + valid) == sorted(text for texts in sources.values() for text in texts)
    assert [sum(text[0] == name for text in valid) for name in sources] == [20, 10, 2]
    assert corpus.origins(range(len(train))) == [
        (f"{common_path}/{text[0]}.jsonl", int(text[2:]) + 1) for text in train
    ]
    assert corpus.describe()["dropped"] == {"empty": 3, "too_long": 0, "ratio": 0, "duplicate": 3, "in_validation": 0}
    assert not any(corpus.describe()["valid_dropped"].values())
    assert corpus.valid_bytes == sum(map(len, valid))


def test_an_example_knows_its_record_below_a_header(solo, tmp_path):
    corpus = prepared(solo, tmp_path, pairs=write(tmp_path / "x.tsv", "en\tde\na\tb\n\tc\nd\te\n"))
    assert [record for _, record in corpus.origins(corpus.documents_at([0, 3, 4, 7]))] == [1, 1, 3, 3]
    with pytest.raises(InputError, match="does not record where"):
        Corpus(ROOT / "tests/formats/corpus-v1.h5").origins([0])


def test_unequal_sides_are_refused_even_if_the_totals_agree(solo, tmp_path):
    two, three = write(tmp_path / "two", "a\nb"), write(tmp_path / "three", "a\nb\nc\n")
    with pytest.raises(InputError, match=r"two has 2 lines but .*three has 3"):
        prepared(solo, tmp_path, source=[two, three], target=[three, two])
    with pytest.raises(InputError, match=r"none has 0 lines but .*two has 2"):
        prepared(solo, tmp_path, source=write(tmp_path / "none", ""), target=two)
    padded = write(tmp_path / "padded", "c\nd\n\n\n")
    corpus = prepared(solo, tmp_path, source=[two, padded], target=[padded, two])
    assert examples(corpus) == [("a", "c"), ("b", "d"), ("c", "a"), ("d", "b")]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"target": None}, "give --source and --target"),
        ({"pairs": "x"}, "give --source and --target"),
        ({"valid_source": "x"}, "give --valid-source and --valid-target"),
        ({"valid_text": "x"}, "--text goes with --valid-text"),
        ({"source": "absent"}, "absent does not exist"),
        ({"source": "absent*"}, "no file matches absent"),
        ({"columns": "en,de"}, "--columns was given, but there are no such columns in .*train.source"),
        ({"symbols": ["a b"]}, "a symbol has no white space"),
        ({"prefix": "a\nb"}, "--prefix must be printable"),
        ({"vocab_type": "bpe", "vocab_temperature": 0.5}, "--vocab-temperature must"),
        ({"source": None, "target": None, "chat": "x", "vocab_size": 9}, "--chat needs --vocab"),
        ({"columns": "a,A"}, "--columns takes two different names"),
        ({"max_length": 0}, "--max-length must"),
        ({"max_length": 1}, r"no examples: all were dropped \(4 too long\)"),
        ({"max_ratio": float("nan")}, "--max-ratio must"),
        ({"valid_fraction": 0.1}, "--valid-fraction is for --text"),
        ({"vocab": EVERY_CHARACTER, "vocab_size": 9}, "--vocab brings its own"),
        ({"vocab_size": 0}, "--vocab-size must"),
        ({"vocab_size": 9}, r"too small for the \d+ different characters.*or more"),
        ({"vocab_size": 9000}, r"too large for this corpus.*--vocab-size \d+ or less"),
    ],
)
def test_bad_options_are_explained_and_leave_the_old_corpus(solo, tmp_path, options, cause):
    files = aligned(tmp_path, PAIRS)
    before = prepared(solo, tmp_path, **files).path.read_bytes()
    with pytest.raises(InputError, match=cause):
        prepared(solo, tmp_path, **files | options)
    assert (tmp_path / "corpus.h5").read_bytes() == before
    assert len(os.listdir(tmp_path)) == 3


def test_a_corpus_is_reused_or_rebuilt_by_content(solo, tmp_path, capsys):
    options = aligned(tmp_path, PAIRS)

    def said(**changes):
        options.update(changes)
        capsys.readouterr()
        prepared(solo, tmp_path, **options)
        return capsys.readouterr().err

    said()
    identity, source = (tmp_path / "corpus.h5").stat().st_ino, options["source"]
    assert "up to date" in said(target=write(tmp_path / "de.gz", gzip.compress(options["target"].read_bytes())))
    assert (tmp_path / "corpus.h5").stat().st_ino == identity
    old, times = Corpus(tmp_path / "corpus.h5"), source.stat()
    source.write_bytes(source.read_bytes().replace(b"Hello", b"Jello"))
    os.utime(source, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert "train.source changed" in said()
    assert examples(old) == PAIRS != examples(Corpus(tmp_path / "corpus.h5"))
    assert "--max-length changed from 256 to 99" in said(max_length=99)
    wider = Vocabulary.from_characters(json.loads(EVERY_CHARACTER.model)["characters"] + "中")
    assert "the vocabulary changed" in said(vocab=wider)
    with h5py.File(tmp_path / "corpus.h5", "r+") as file:
        file["train/tokens"][3] += 1
    assert "train/tokens fails its checksum" in said()
    assert "up to date" in said()


@pytest.mark.parametrize("name", ["train.source", "other.h5", "folder"])
def test_what_is_no_corpus_is_never_replaced(solo, tmp_path, name):
    files = aligned(tmp_path, PAIRS)
    h5py.File(tmp_path / "other.h5", "w").close()
    (tmp_path / "folder").mkdir()
    before = (tmp_path / name).stat()
    with pytest.raises(InputError, match=r"overwrite the input|is no corpus.*left as it is|is a folder"):
        prepare(solo, tmp_path / name, **files)
    assert (tmp_path / name).stat().st_mtime_ns == before.st_mtime_ns


def test_a_different_corpus_is_replaced_only_with_overwrite(solo, tmp_path):
    files = aligned(tmp_path, PAIRS) | {"overwrite": False}
    first = prepared(solo, tmp_path, **files)
    for other in (aligned(tmp_path, PAIRS[:2], "other"), {"prefix": "a"}):
        with pytest.raises(InputError, match=r"is a different corpus \(.* changed.*--overwrite"):
            prepared(solo, tmp_path, **files | other)
    assert Corpus(first.path).digest == first.digest
    aligned(tmp_path, PAIRS[:3])
    edited = prepared(solo, tmp_path, **files)
    assert examples(edited) == PAIRS[:3]
    edited.mark_as_used()
    aligned(tmp_path, PAIRS[:2])
    with pytest.raises(InputError, match="which a run may need"):
        prepared(solo, tmp_path, **files)
    assert examples(prepared(solo, tmp_path, **files | {"overwrite": True})) == PAIRS[:2]


def test_a_corpus_of_private_text_is_private(solo, tmp_path):
    files = aligned(tmp_path, PAIRS)
    files["target"].chmod(0o600)
    assert prepared(solo, tmp_path, **files).path.stat().st_mode & 0o777 == 0o600


def test_equal_vocabularies_are_parsed_once(solo, tmp_path):
    one, other = (prepared(solo, tmp_path, f"{n}.h5", **aligned(tmp_path, PAIRS[:n])) for n in (1, 2))
    assert one.vocabulary is other.vocabulary


def test_an_instruction_is_not_left_out_of_pairs(solo, tmp_path):
    records = write(tmp_path / "x.jsonl", json.dumps({"instruction": "a", "input": "b", "output": "c"}))
    for path in (records, write(tmp_path / "x.csv", "instruction,input,output\na,b,c\n")):
        with pytest.raises(InputError, match="its instruction would be left out"):
            prepared(solo, tmp_path, pairs=path)
        assert examples(prepared(solo, tmp_path, pairs=path, columns="input,output")) == [("b", "c")]


def test_plain_h5py_reads_a_corpus(solo, tmp_path):
    corpus = prepared(solo, tmp_path, **aligned(tmp_path, PAIRS))
    with h5py.File(corpus.path) as file:
        tokens, offsets = file["train/tokens"][:], file["train/offsets"][:]
        assert file["mpitrain/blobs/vocabulary"][:].tobytes() == EVERY_CHARACTER.to_bytes()
    assert offsets.dtype == np.int64
    assert tokens[offsets[3] : offsets[4]].tolist() == [*EVERY_CHARACTER.encode([PAIRS[1][1]])[0], 0]


def test_opening_a_corpus_reads_none_of_its_data(comm, common_path):
    def bytes_read():
        return int(Path("/proc/thread-self/io").read_text().split()[1])

    text = comm.on_root(lambda: write(common_path / "x.txt", "ab" * 200_000))
    corpus = prepared(comm, common_path, text=text)
    before = bytes_read()
    assert Corpus(corpus.path, comm).digest == corpus.digest
    assert bytes_read() - before < (100_000 if comm.rank == 0 else 1000) < corpus.path.stat().st_size / 8


def test_format_1_stays_readable():
    corpus = Corpus(ROOT / "tests/formats/corpus-v1.h5")
    corpus.file.verify()
    assert corpus.digest == "b8122a4c32d806c55938a55bdfedf738dedaaf458361614a020a550502b0e734"
    assert examples(corpus) == PAIRS
    assert corpus.valid_texts() == ([PAIRS[0][0]], [PAIRS[0][1]])


def test_format_3_stays_readable():
    corpus = Corpus(ROOT / "tests/formats/corpus-v3.h5")
    corpus.file.verify()
    assert corpus.digest == "c6dd1425dc42e5f0e5a8c913b78b0b281420848f4ae037083e48643cde19ada0"
    assert examples(corpus) == [(source,) for source, _ in PAIRS[1:]]
    assert corpus.file.read("valid/tokens").tolist() == [1, *corpus.vocabulary.encode([PAIRS[0][0]])[0], 2]


def test_inspect_spells_out_names_and_saves_over_no_other_file(solo, tmp_path, capsys, monkeypatch):
    from mpitrain.cli import inspect, parse

    monkeypatch.setattr("mpitrain.comm.launcher.VARIABLES", ())
    text = write(tmp_path / "a\x1b[2J\nkind", "abc")
    path = str(prepared(solo, tmp_path, text=text).path)
    for _ in range(2):
        inspect.run(parse(["inspect", path, "--save-vocab", str(tmp_path / "saved")]))
    assert "a\\x1b[2J\\nkind\n" in capsys.readouterr().out
    with pytest.raises(InputError, match="is no saved vocabulary"):
        inspect.run(parse(["inspect", path, "--save-vocab", str(text)]))
    assert text.read_text() == "abc"


def test_the_commands(launch, tmp_path):
    out, model = tmp_path / "new" / "corpus.h5", tmp_path / "saved.model"
    text = lines(map("\t".join, PAIRS))
    made = launch.mpitrain(2, "prepare", "--out", out, "--pairs", "-", input=text)
    assert made.stderr.count("train: 4 pairs") == 1
    facts = json.loads(launch.mpitrain(2, "inspect", out, "--json", "--save-vocab", model).stdout)
    assert (facts["format"], facts["examples"]) == (3, {"train": 4, "valid": 0})
    assert read_vocabulary(model).digest == read_vocabulary(out).digest == facts["vocabulary"]["digest"]


def test_inspect_prints_examples_and_histograms(solo, tmp_path, capsys):
    from mpitrain.cli import inspect, parse

    path = str(prepared(solo, tmp_path, **aligned(tmp_path, [*PAIRS, ("", "")])).path)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("mpitrain.comm.launcher.VARIABLES", ())
        inspect.run(parse(["inspect", path, "--dump", "train"]))
        dumped = capsys.readouterr().out.splitlines()
        inspect.run(parse(["inspect", path]))
        with pytest.raises(InputError, match="--save-vocab would overwrite the input"):
            inspect.run(parse(["inspect", path, "--save-vocab", path]))
    assert list(map(json.loads, dumped)) == [{"source": source, "target": target} for source, target in PAIRS]
    words = " ".join(capsys.readouterr().out.split())
    assert "dropped empty 1" in words
    assert "source lengths in tokens 9-16 1 ######## 17-32 3 ####" in words
