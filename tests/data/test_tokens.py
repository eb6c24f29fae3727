"""`prepare --tokens`."""

import json
import struct

import numpy as np
import pytest

from mpitrain.data import synthetic
from mpitrain.data.prepare import line_index
from mpitrain.data.vocabulary import Vocabulary
from mpitrain.errors import InputError
from tests.data.files import EVERY_CHARACTER, lines, prepared, write
from tests.data.test_shards import save
from tests.data.test_vocabulary import byte_level_tokenizer

SENTENCES = [source for source, _ in synthetic.generate(90, seed=1)]
DOCUMENTS = [*SENTENCES[:30], " ".join(SENTENCES[30:80]), *SENTENCES[80:]]


def megatron(path, documents, dtype="<u2", code=8):
    """Each document is two sequences."""
    sequences = [part for ids in documents for part in (ids[:2], ids[2:])]
    lengths = np.array(list(map(len, sequences)), "<i4")
    pointers = (np.cumsum(lengths) - lengths).astype("<i8") * np.dtype(dtype).itemsize
    edges = np.arange(0, len(sequences) + 1, 2, dtype="<i8")
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(sequences), len(edges))
    write(path.with_suffix(".idx"), header + lengths.tobytes() + pointers.tobytes() + edges.tobytes())
    return write(path, np.concatenate(sequences).astype(dtype).tobytes())


def llm_c(path, ids, version=1):
    return write(path, struct.pack("<3i", 20240520, version, len(ids)).ljust(1024, b"\0") + ids.astype("<u2").tobytes())


def every_form(folder, vocabulary):
    documents = vocabulary.encode(DOCUMENTS)
    start, end = vocabulary.start_id, vocabulary.end_id
    framed = np.concatenate([[start, *ids, end] for ids in documents])
    np.save(folder / "x.npy", framed.astype(">i4"))
    padded = [{"input_ids": [*ids, 5], "attention_mask": [1] * len(ids) + [0]} for ids in documents]
    (folder / "set").mkdir()
    megatron(folder / "set/x.bin", [[*ids, end] for ids in documents])
    return [
        {"tokens": folder / "set"},
        {"tokens": megatron(folder / "wide.bin", documents, "<i4", 4).with_suffix("")},
        {"tokens": llm_c(folder / "c.bin", np.concatenate([[start, *ids] for ids in documents]))},
        {"tokens": folder / "x.npy"},
        {"tokens": write(folder / "bare.npy", framed.astype("<u4").tobytes()), "token_type": "uint32"},
        {"tokens": write(folder / "x.jsonl", lines(json.dumps({"input_ids": [start, *ids]}) for ids in documents))},
        {"tokens": write(folder / "x.txt", lines(" ".join(map(str, ids)) for ids in documents))},
        {"tokens": save(folder / "x.parquet", padded)},
    ]


@pytest.mark.parametrize("start", [0, 1])
def test_each_form_gives_the_tokens_of_the_text_on_any_number_of_ranks(
    comm, solo, common_path, tmp_path, monkeypatch, start
):
    monkeypatch.setattr(line_index, "BLOCK", 16)
    vocabulary = Vocabulary.from_tokenizer_json(byte_level_tokenizer().model, start, 0, [])
    text = write(tmp_path / "text.jsonl", lines(json.dumps({"text": one}) for one in DOCUMENTS))
    expected = prepared(solo, tmp_path, text=text, vocab=vocabulary)
    for form in comm.on_root(lambda: every_form(common_path, vocabulary)):
        corpus = prepared(comm, common_path, **form, vocab=vocabulary)
        assert corpus.digest == expected.digest, form
        assert corpus.describe()["lengths"] == expected.describe()["lengths"]
        assert [record for _, record in corpus.origins(range(len(DOCUMENTS)))] == list(range(1, len(DOCUMENTS) + 1))


def test_tokens_are_cleaned_and_held_out_as_text_is(solo, tmp_path):
    text = write(tmp_path / "x.jsonl", lines(json.dumps({"text": one}) for one in SENTENCES * 2))
    tokens = megatron(tmp_path / "x.bin", EVERY_CHARACTER.encode(SENTENCES * 2))
    options = {"deduplicate": True, "valid_fraction": 0.1}
    corpus = prepared(solo, tmp_path, tokens=tokens, **options)
    assert (corpus.count("train"), corpus.count("valid")) == (81, 9)
    assert corpus.digest == prepared(solo, tmp_path, text=text, **options).digest


def cut(path):
    return write(path, path.read_bytes()[:-2])


def with_wrong_length(path):
    index = path.with_suffix(".idx")
    write(index, index.read_bytes().replace(struct.pack("<2i", 2, 1), struct.pack("<2i", 1, 2)))
    return path


IDS = np.array([5, 6, 7])


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda at: cut(megatron(at / "x.bin", [IDS])), r"x\.bin has 4 bytes, but its index .* describes 6"),
        (lambda at: cut(megatron(at / "x.bin", [IDS]).with_suffix(".idx")), r"x\.idx is cut short"),
        (lambda at: with_wrong_length(megatron(at / "x.bin", [IDS])), r"x\.idx, sequence 2: .* disagree"),
        (lambda at: megatron(at / "x.bin", [IDS, -IDS], "<i4", 4), r"x\.bin, token 4: the id -5 is outside"),
        (lambda at: cut(llm_c(at / "x.bin", IDS)), r"x\.bin has 1,028 bytes, where 3 ids take 1,030"),
        (lambda at: llm_c(at / "x.bin", IDS, version=2), "unknown version 2"),
        (lambda at: llm_c(at / "x.bin", IDS * 50), r"x\.bin, token 2: the id 300 is outside the vocabulary"),
        (lambda at: np.save(at / "x.npy", IDS / 2) or at / "x.npy", "holds float64"),
        (lambda at: np.save(at / "x.npy", IDS) or cut(at / "x.npy"), r"x\.npy is cut short"),
        (lambda at: write(at / "x.bin", IDS.tobytes()), "--token-type uint16 or uint32"),
        (lambda at: write(at / "x.jsonl", '{"input_ids": [5]}\n{"input_ids": [999]}'), "line 2: the id 999 is outside"),
        (lambda at: write(at / "x.jsonl", '{"input_ids": [5, "a"]}'), "line 1: the tokens are not a list of whole"),
        (lambda at: write(at / "x.jsonl", '{"input_ids": [5, 6], "labels": [-100, 6]}'), "its labels spare some"),
    ],
    ids=range(13),
)
def test_a_bad_shard_is_refused_with_its_place(solo, tmp_path, make, cause):
    with pytest.raises(InputError, match=cause):
        prepared(solo, tmp_path, tokens=make(tmp_path))


def test_ids_given_as_text_are_pointed_to_tokens(solo, tmp_path):
    digits = write(tmp_path / "x.txt", " ".join(map(str, range(99))))
    for path in (digits, llm_c(tmp_path / "x.bin", IDS * 30)):
        with pytest.raises(InputError, match="--tokens"):
            prepared(solo, tmp_path, text=path)
    assert prepared(solo, tmp_path, text=digits, allow="numbers").count("train") == 1
