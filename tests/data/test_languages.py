"""Prefixes, symbols, a fair vocabulary and subword sampling."""

import base64
import json

import numpy as np
import pytest

from mpitrain.batch import offsets_of
from mpitrain.data import synthetic
from mpitrain.data.prepare import learning
from mpitrain.data.subwords import SubwordSampler
from mpitrain.data.vocabulary import MarianVocabulary, Vocabulary
from mpitrain.errors import InputError
from tests.data.files import EVERY_CHARACTER, aligned, examples, made_up, prepared
from tests.data.test_vocabulary import byte_level_tokenizer

PAIRS = synthetic.generate(200, seed=1)


@pytest.fixture(scope="module")
def pieces(solo, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pieces")
    return prepared(solo, folder, **made_up(folder, 200), vocab_size=400, vocab_type="bpe").vocabulary


@pytest.fixture(params=["sentencepiece", "tokenizers", "marian"])
def published(request, pieces):
    if request.param == "marian":
        table = json.dumps({token: number for number, token in enumerate(pieces.tokens)}).encode()
        return MarianVocabulary(MarianVocabulary.pack(pieces.model, pieces.model, table), 0, 3, [0])
    pytest.importorskip("google.protobuf")
    return pieces if request.param == "sentencepiece" else byte_level_tokenizer()


def test_a_prefix_goes_before_each_source_as_one_learned_symbol(solo, tmp_path):
    files = aligned(tmp_path, [*PAIRS, ("", "leer")])
    valid = {"valid_source": files["source"], "valid_target": files["target"]}
    options = {"prefix": "<2de> ", "target_prefix": "<de>", "symbols": ["<2de>", "<de>", "<a,b>"], "vocab_size": 400}
    corpus = prepared(solo, tmp_path, **files, **valid, **options)
    assert examples(corpus) == [(f"<2de> {source}", f"<de>{target}") for source, target in PAIRS]
    assert corpus.valid_texts() == ([f"<2de> {source}" for source, _ in PAIRS], [target for _, target in PAIRS])
    assert (corpus.file.read("train/tokens") == corpus.vocabulary.tokens.index("<2de>")).sum() == len(PAIRS)
    assert "<a,b>" in corpus.vocabulary.tokens


def test_symbols_are_appended_to_a_given_vocabulary(solo, tmp_path, published):
    files = aligned(tmp_path, PAIRS[:3])
    corpus = prepared(solo, tmp_path, **files, vocab=published, prefix="<BT> ", symbols=["<2fr>", "<BT>"])
    wider = corpus.vocabulary
    assert wider.tokens == [*published.tokens, "<2fr>", "<BT>"]
    assert wider.encode([PAIRS[0][0]]) == published.encode([PAIRS[0][0]])
    assert published.size + 1 in wider.encode(["<BT> a"])[0]
    assert examples(corpus)[0] == (f"<BT> {PAIRS[0][0]}", PAIRS[0][1])
    assert wider.with_symbols(["<BT>"]).digest == wider.digest != published.digest
    assert wider.fits(published)
    assert published.fits(wider)
    assert not wider.fits(published.with_symbols(["<BT>"]))
    assert not wider.fits(EVERY_CHARACTER)


def test_characters_hold_no_long_symbol():
    with pytest.raises(InputError, match="cannot hold the symbol '<2de>'"):
        EVERY_CHARACTER.with_symbols(["<2de>"])


def test_extras_are_stored_but_change_no_digest(solo, tmp_path, published):
    files = aligned(tmp_path, PAIRS[:3])
    header, _, model = published.to_bytes().partition(b"\n")
    extended = Vocabulary.from_bytes(header[:-1] + b', "extras": {"stop_ids": [7]}}\n' + model)
    before = prepared(solo, tmp_path, "before.h5", **files, vocab=published)
    after = prepared(solo, tmp_path, **files, vocab=extended)
    assert after.vocabulary.stop_ids == {7, published.end_id}
    assert (after.digest, after.vocabulary.digest) == (before.digest, published.digest)


def test_marians_added_tokens_are_single_ids_and_rebuild_a_corpus(solo, tmp_path, pieces):
    sides = dict.fromkeys(["source", "target"], base64.b64encode(pieces.model).decode())
    model = json.dumps(sides | {"ids": {token: number for number, token in enumerate(pieces.tokens)}}).encode()
    files = aligned(tmp_path, [("The [TERM] sleeps.", "Der [TERM].")])
    prepared(solo, tmp_path, **files, vocab=MarianVocabulary(model, 0, 3, [0]))
    vocabulary = MarianVocabulary(model, 0, 3, [0], extras={"added_tokens": {"[TERM]": 400}})
    corpus = prepared(solo, tmp_path, **files, vocab=vocabulary)
    first, rest = pieces.encode(["The", "sleeps."])
    assert corpus.file.read("train/tokens")[: len(first) + 1 + len(rest)].tolist() == [*first, 400, *rest]
    assert examples(corpus)[0][0] == "The [TERM] sleeps."


def test_a_models_own_ids_frame_each_side(solo, tmp_path):
    settings = {"source_start": [5, 6], "source_end": [7], "target_start": [8]}
    vocabulary = Vocabulary.from_tokenizer_json(byte_level_tokenizer().model, 0, 0, [], settings)
    corpus = prepared(solo, tmp_path, **aligned(tmp_path, [("a", "b"), ("c", "d")]), vocab=vocabulary)
    [a], [b], [c], [d] = vocabulary.encode(list("abcd"))
    assert corpus.file.read("train/tokens").tolist() == [5, 6, a, 0, 7, 8, b, 0, 5, 6, c, 0, 7, 8, d, 0]
    assert corpus.file.read("train/offsets").tolist() == [0, 5, 8, 13, 16]
    assert (corpus.longest, examples(corpus)) == (5, [("a", "b"), ("c", "d")])


def test_a_sources_language_code_replaces_the_default_one(solo, tmp_path):
    base = byte_level_tokenizer().with_symbols(["en_XX", "fr_XX", "de_DE"])
    english, french, german = range(base.size - 3, base.size)
    settings = {"source_end": [english], "language_ids": [english, french, german]}
    vocabulary = Vocabulary.from_tokenizer_json(base.model, 0, 0, [], settings)
    files = aligned(tmp_path, [("fr_XXa", "b"), ("c", "d")])
    corpus = prepared(solo, tmp_path, **files, vocab=vocabulary, source_lang="en_XX", target_lang="de_DE")
    [a], [b], [c], [d] = vocabulary.encode(list("abcd"))
    assert corpus.file.read("train/tokens").tolist() == [a, 0, french, b, 0, c, 0, english, d, 0]
    pairs = corpus.training_examples(window=0)
    assert pairs.examples(pairs.spans()).inputs.tolist() == [german, b, german, d]
    with pytest.raises(InputError, match=r"train\.source, line 2: .* give --source-lang"):
        prepared(solo, tmp_path, **files, vocab=vocabulary, target_lang="de_DE")
    with pytest.raises(InputError, match=r"train\.target, line 1: .* give --target-lang"):
        prepared(solo, tmp_path, **files, vocab=vocabulary, source_lang="fr_XX")
    with pytest.raises(InputError, match="no language 'de_CH'; the nearest are de_DE"):
        prepared(solo, tmp_path, **files, vocab=vocabulary, source_lang="fr_XX", target_prefix="de_CH ")


def test_a_temperature_gives_a_small_corpus_its_share_of_the_sample(solo, tmp_path, monkeypatch):
    large = aligned(tmp_path, synthetic.generate(6400, seed=2), "large")
    small = aligned(tmp_path, [(source.upper(), target.upper()) for source, target in PAIRS], "small")
    files = {side: [large[side], small[side]] for side in large}
    samples = []
    monkeypatch.setattr(learning, "_train", lambda sample, *_: samples.append(sample) or EVERY_CHARACTER)
    monkeypatch.setattr(learning, "CHARACTERS_A_PIECE", 1)
    for temperature in (None, 5):
        prepared(solo, tmp_path, **files, vocab_type="bpe", vocab_temperature=temperature)
    shares = [sum(map(str.isupper, sample)) / len(sample) for sample in samples]
    assert shares == pytest.approx([1 / 33, 1 / (1 + 32 ** (1 / 5))], rel=0.1)


def test_sampled_subwords_spell_the_same_text_whatever_the_batch(published):
    published = published.with_symbols(["dog"])
    sequences = [[*ids, published.end_id] for ids in published.encode([source for source, _ in PAIRS])]
    seeds = np.arange(len(sequences), dtype=np.uint64) ** 2

    def sampled(rate, part=slice(None), seeds=seeds, longest=999):
        tokens, offsets = np.concatenate(sequences[part]).astype(np.int32), offsets_of(list(map(len, sequences[part])))
        tokens, offsets = SubwordSampler(published, rate).sample(tokens, offsets, seeds[part], longest)
        return [ids.tolist() for ids in np.split(tokens, offsets[1:-1])]

    found = sampled(0.3)
    assert published.decode(found) == published.decode(sequences)
    assert sampled(0.3, slice(50, 53)) == found[50:53]
    assert sampled(0) == sequences != found != sampled(0.3, seeds=seeds + np.uint64(1))
    lengths = [sum(map(len, one)) for one in (sequences, sampled(0.1), found, sampled(1))]
    assert lengths == sorted(set(lengths))
    dog = published.tokens.index("dog")
    assert [ids.count(dog) for ids in sampled(1)] == [ids.count(dog) for ids in sequences]
    assert sampled(0.3, longest=25) == [
        new if len(new) <= 25 else old for new, old in zip(found, sequences, strict=True)
    ]
