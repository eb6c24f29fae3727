import json
import pickle

import pytest

from mpitrain.data import synthetic
from mpitrain.data.batches import validation
from mpitrain.data.corpus import read_vocabulary
from mpitrain.data.prepare import line_index
from mpitrain.data.vocabulary import Vocabulary
from mpitrain.errors import InputError
from tests.data.files import EVERY_CHARACTER, examples, lines, made_up, prepared, write

RARE = "Ünï ﬁ ½ … 中文 🙂 עברית <s> a\u00a0b"
TEXT = lines(f"  {source}\t{target}\n" for source, target in synthetic.generate(200, seed=1))


@pytest.mark.parametrize(("kind", "size"), [("unigram", 400), ("bpe", 400), ("char", None)])
def test_trained_pieces_lose_nothing_but_odd_spaces(solo, tmp_path, kind, size):
    vocabulary = prepared(solo, tmp_path, **made_up(tmp_path, 200), vocab_type=kind, vocab_size=size).vocabulary
    assert size in (None, vocabulary.size)
    assert (vocabulary.start_id, vocabulary.end_id, vocabulary.banned_ids) == (2, 3, (0, 1, 2))
    assert vocabulary.decode(vocabulary.encode([RARE, "", " a  b "])) == [RARE, "", "a b"]


def test_a_size_without_room_for_bytes_says_so(solo, tmp_path, capsys):
    corpus = prepared(solo, tmp_path, **made_up(tmp_path, 200), vocab_size=100)
    assert corpus.vocabulary.size == 100
    assert examples(corpus) == synthetic.generate(200, seed=1)
    assert "no room for bytes" in capsys.readouterr().err


def byte_level_tokenizer():
    tokenizers = pytest.importorskip("tokenizers")
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([TEXT], vocab_size=400, special_tokens=["<end>"], show_progress=False)
    tokenizer.enable_truncation(5)
    return Vocabulary.from_tokenizer_json(tokenizer.to_str().encode(), 0, 0, [0])


def test_a_tokenizers_library_with_another_interface_is_named(monkeypatch):
    monkeypatch.setattr(pytest.importorskip("tokenizers"), "__version__", "1.0.0")
    with pytest.raises(InputError, match=r"tokenizers 1\.0\.0 .* 'tokenizers<1'"):
        byte_level_tokenizer()


@pytest.mark.parametrize("kind", ["unigram", "bpe", "tokenizers"])
def test_a_long_text_keeps_its_spaces_and_is_tokenised_as_if_whole(solo, tmp_path, monkeypatch, kind):
    monkeypatch.setattr(line_index, "BLOCK", 512)
    options = {"vocab": byte_level_tokenizer()} if kind == "tokenizers" else {"vocab_type": kind, "vocab_size": 400}
    corpus = prepared(solo, tmp_path, text=write(tmp_path / "x", TEXT), **options)
    vocabulary = corpus.vocabulary
    assert examples(corpus) == [(TEXT,)]
    assert corpus.file.read("train/tokens").tolist() == [*vocabulary.encode([TEXT])[0], vocabulary.end_id]
    assert vocabulary.decode(vocabulary.encode([f" {RARE}\n\n "])) == [f" {RARE}\n\n "]
    assert vocabulary.start_id == vocabulary.end_id not in vocabulary.banned_ids
    assert pickle.loads(pickle.dumps(vocabulary)).digest == vocabulary.digest


def test_a_vocabulary_that_marks_the_start_of_a_text_adds_no_space_at_a_cut(solo, tmp_path, monkeypatch):
    vocabulary = prepared(solo, tmp_path, "pairs.h5", **made_up(tmp_path, 200), vocab_size=400).vocabulary
    monkeypatch.setattr(line_index, "BLOCK", 64)
    text = "".join(TEXT.split())[:999]
    assert examples(prepared(solo, tmp_path, text=write(tmp_path / "x", text), vocab=vocabulary)) == [(text,)]


@pytest.mark.parametrize("block", [32, 1000])
def test_a_document_begins_as_a_prompt_will(solo, tmp_path, monkeypatch, block):
    monkeypatch.setattr(line_index, "BLOCK", block)
    vocabulary = Vocabulary.from_tokenizer_json(byte_level_tokenizer().model, 1, 0, [])
    texts = ["The dog sleeps behind the old house. She waits.", "She sings."]
    files = [write(tmp_path / str(number), text) for number, text in enumerate(texts)]
    corpus = prepared(solo, tmp_path, text=files, valid_text=files, vocab=vocabulary)
    first, second = ([1, *ids, 0] for ids in vocabulary.encode(texts))
    assert corpus.file.read("train/tokens").tolist() == first + second
    assert examples(corpus) == [(text,) for text in texts]
    [unread] = validation(corpus, 99, 99, isolate_documents=True)
    batch = unread.cut(0, len(unread))
    assert (batch.inputs.tolist(), batch.target_offsets[1]) == (first + second[:-1], len(first))


def test_a_long_record_is_tokenised_in_stretches_as_if_whole(solo, tmp_path, monkeypatch):
    monkeypatch.setattr("mpitrain.data.prepare.encoding.LONG_TEXT", 500)
    vocabulary = byte_level_tokenizer()
    path = write(tmp_path / "x.jsonl", lines(json.dumps({"text": text}) for text in ("a", TEXT)))
    expected = [token for ids in vocabulary.encode(["a", TEXT]) for token in (*ids, 0)]
    assert prepared(solo, tmp_path, text=path, vocab=vocabulary).file.read("train/tokens").tolist() == expected


def test_a_tokenizers_dropout_is_off():
    plain = byte_level_tokenizer()
    model = plain.model.replace(b'"dropout":null', b'"dropout":0.5')
    assert model != plain.model
    assert Vocabulary.from_tokenizer_json(model, 0, 0, []).encode([TEXT]) == plain.encode([TEXT])


def test_ids_above_16_bits_survive(solo, tmp_path):
    text = "".join(map(chr, range(0x10000, 0x10000 + 70_000)))
    assert examples(prepared(solo, tmp_path, text=write(tmp_path / "x", text), vocab_type="char")) == [(text,)]


def test_a_missing_character_is_named():
    with pytest.raises(InputError, match=r"lacks the character '中' \(U\+4E2D\)"):
        EVERY_CHARACTER.encode(["a中"])


def test_saved_vocabularies_are_read_and_other_files_refused(tmp_path):
    for data in (EVERY_CHARACTER.model, EVERY_CHARACTER.to_bytes()):
        assert read_vocabulary(write(tmp_path / "saved", data)).digest == EVERY_CHARACTER.digest
    for data in (b"", b"<unk>\t0\n", b'{"a": 1}', b"{"):
        with pytest.raises(InputError, match="is not a vocabulary"):
            read_vocabulary(write(tmp_path / "other", data))


def test_the_made_up_german_is_determined_and_grammatical():
    pairs = synthetic.generate(20_000, seed=1)
    assert pairs[:50] == synthetic.generate(50, seed=1) != synthetic.generate(50, seed=2)
    assert len(dict(pairs)) == len(pairs)
    english, german = ("\n".join(side) for side in zip(*pairs, strict=True))
    assert all(right in german for right in ["ein kleines Kind", "dem alten", "Heute hat der", ", weil er schläft."])
    assert not any(wrong in german for wrong in ["der Kind", "ein kleine ", "Heute der", "weil er hat "])
    assert " a apple" not in english
