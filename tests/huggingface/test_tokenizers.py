"""All that decides a published tokenizer's ids, or when generation stops, comes in and goes out again."""

import io
import json
import shutil

import numpy as np
import pytest
from sentencepiece import SentencePieceProcessor, SentencePieceTrainer

import mpitrain
from mpitrain.data.direction import Direction, Framing
from mpitrain.errors import InputError
from mpitrain.model import Transformer
from mpitrain.weights.huggingface import export
from mpitrain.weights.opening import open_model
from tests import tiny
from tests.huggingface import peer
from tests.huggingface.ours import SILENT
from tests.huggingface.peer import PAIRS, SOURCES, TARGETS, transformers
from tests.huggingface.test_folders import edit

pytestmark = pytest.mark.filterwarnings("ignore:Recommended")
LINES = [*SOURCES[:5], TARGETS[0], "A ☃ fin"]


def both_ways(solo, folder):
    """The model in a folder and in its export, each with its vocabulary here and its tokenizer in Transformers."""
    export(solo, open_model(solo, folder, SILENT), folder.with_name("export"), SILENT)
    for each in (folder, folder.with_name("export")):
        yield open_model(solo, each, SILENT).vocabulary, transformers.AutoTokenizer.from_pretrained(each)


def sources(vocabulary, lines):
    return [Framing(vocabulary, Direction()).source(ids) for ids in vocabulary.encode(lines)]


def test_tokens_that_were_added_to_marian(solo, random_folder, tmp_path):
    model, tokenizer = (
        peer.load(random_folder("marian")),
        transformers.AutoTokenizer.from_pretrained(random_folder("marian")),
    )
    tokenizer.add_tokens(["[TERM]"])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    for each in (model, tokenizer):
        each.save_pretrained(tmp_path / "model")
    lines = ["A [TERM] likes hats.", "[TERM][TERM]"]
    expected = tokenizer(lines).input_ids
    assert expected[1][:2] == [307, 307]
    for vocabulary, again in both_ways(solo, tmp_path / "model"):
        assert sources(vocabulary, lines) == again(lines).input_ids == expected


def test_stop_tokens_special_tokens_and_templates(solo, random_folder, tmp_path):
    folder = shutil.copytree(random_folder("llama"), tmp_path / "model")
    released = open_model(solo, folder, SILENT).vocabulary.digest
    edit(folder / "generation_config.json", eos_token_id=[2, 1])
    edit(folder / "tokenizer_config.json", sep_token="<pad>", additional_special_tokens=["<s>"])
    for vocabulary, tokenizer in both_ways(solo, folder):
        assert (vocabulary.end_id, vocabulary.stop_ids, vocabulary.digest) == (1, {1, 2}, released)
        assert (tokenizer.sep_token, tokenizer.chat_template) == ("<pad>", "{{ messages[0].content }}")
    assert peer.load(tmp_path / "export").generation_config.eos_token_id == [1, 2]


def test_bart_begins_both_sides_with_its_start_token(solo, random_folder, tmp_path):
    for vocabulary, tokenizer in both_ways(solo, shutil.copytree(random_folder("bart"), tmp_path / "model")):
        assert sources(vocabulary, LINES) == tokenizer(LINES).input_ids
        assert (vocabulary.start_id, vocabulary.target_start) == (1, (2,))
    assert peer.load(tmp_path / "export").generation_config.forced_bos_token_id == 2


def test_only_a_mask_token_may_lack_its_row(solo, random_folder, tmp_path):
    def with_last_token(token):
        folder = shutil.copytree(random_folder("bart"), tmp_path / token.strip("<>"))
        tokenizer = peer.tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        tokenizer.add_special_tokens([*(f"<{number}>" for number in range(tokenizer.get_vocab_size(), 307)), token])
        tokenizer.save(str(folder / "tokenizer.json"))
        return open_model(solo, folder, SILENT).vocabulary

    vocabulary = with_last_token("<mask>")
    assert vocabulary.size == 307 and vocabulary.decode(vocabulary.encode(["<mask>"])) == ["<mask>"]
    with pytest.raises(InputError, match=r"the tokenizer \(308 tokens\) does not fit the model \(307"):
        with_last_token("<new>")


def published(folder, model_type, pieces_file, kind, tokenizer_config, **ids):
    """A random model beside a SentencePiece model, with no tokenizer.json. Returns the pieces."""
    folder.mkdir()
    options = {"vocab_size": 120, "hard_vocab_limit": False, "minloglevel": 2, "model_type": kind, **ids}
    pieces = io.BytesIO()
    SentencePieceTrainer.Train(sentence_iterator=iter(SOURCES + TARGETS), model_writer=pieces, **options)
    (folder / pieces_file).write_bytes(pieces.getvalue())
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
    settings = peer.MODELS[model_type][1] | {"vocab_size": 400}
    if model_type != "mt5":
        settings |= {"bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 2}
    config = transformers.AutoConfig.for_model(model_type, **settings)
    peer.auto_class(config).from_config(config).save_pretrained(folder)
    processor = SentencePieceProcessor(model_proto=pieces.getvalue())
    return processor.IdToPiece(list(range(len(processor))))


def test_mt5_needs_only_its_sentencepiece_model(solo, tmp_path):
    config = {"tokenizer_class": "T5Tokenizer", "extra_ids": 0}
    published(tmp_path / "model", "mt5", "spiece.model", "unigram", config, pad_id=0, eos_id=1, unk_id=2, bos_id=-1)
    expected = transformers.AutoTokenizer.from_pretrained(tmp_path / "model")(LINES).input_ids
    for vocabulary, tokenizer in both_ways(solo, tmp_path / "model"):
        assert sources(vocabulary, LINES) == tokenizer(LINES).input_ids == expected


def multilingual(folder, name):
    """Gives its tokenizer. M2M-100 and mBART-50 are published without a tokenizer.json."""
    config = {"tokenizer_class": f"{name}Tokenizer"}
    model_type, kind = ("mbart", "unigram") if "MBart" in name else ("m2m_100", "bpe")
    pieces = published(folder, model_type, "sentencepiece.bpe.model", kind, config)
    if name == "M2M100":
        tokens = ["<s>", "<pad>", "</s>", "<unk>", *reversed(pieces[3:])]
        (folder / "vocab.json").write_text(json.dumps({token: number for number, token in enumerate(tokens)}))
    if name == "MBart50":  # from the file, Transformers 5.27 puts the pieces into fairseq's order twice
        model = SentencePieceProcessor(str(folder / "sentencepiece.bpe.model"))
        vocab = [(piece, model.GetScore(number)) for number, piece in enumerate(pieces)]
        original = transformers.MBart50Tokenizer(vocab=vocab)
    else:
        languages = {"extra_special_tokens": ["eng_Latn", "fra_Latn", "deu_Latn"]} if name == "Nllb" else {}
        original = transformers.AutoTokenizer.from_pretrained(folder, **languages)
    if name in ("MBart", "Nllb"):
        original.save_pretrained(folder)
    else:
        codes = original.lang_token_to_id if name == "M2M100" else original.lang_code_to_id
        (folder / "special_tokens_map.json").write_text(json.dumps({"additional_special_tokens": list(codes)}))
    return original


@pytest.mark.parametrize("name", ["M2M100", "MBart50", "MBart", "Nllb"])
def test_language_codes(solo, tmp_path, name):
    french, code = {"M2M100": ("fr", "__fr__"), "Nllb": ("fra_Latn",) * 2}.get(name, ("fr_XX",) * 2)
    original = multilingual(tmp_path / "model", name)
    expected = original(LINES).input_ids
    original.src_lang = french
    for vocabulary, _ in both_ways(solo, tmp_path / "model"):
        assert sources(vocabulary, LINES) == expected
        assert sources(vocabulary, [f"{code} {line}" for line in LINES]) == original(LINES).input_ids
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "export")(LINES).input_ids == expected


@pytest.mark.parametrize("name", ["marian", "llama"])
def test_new_symbols_grow_the_embedding(solo, random_folder, tmp_path, name):
    base, symbols = open_model(solo, random_folder(name), SILENT), [f"<tag{number}>" for number in range(9)]
    source, target = tiny.write_pairs(tmp_path, "train", [(symbols[-1] + a, b) for a, b in PAIRS[:20]])
    files = {"source": source, "target": target} if base.model.is_encoder_decoder else {"text": source}
    corpus = mpitrain.prepare(tmp_path / "corpus.h5", comm=solo, vocab=random_folder(name), symbols=symbols, **files)
    flags = {"steps": 1, "lr": 0, "batch_tokens": 60, "eval_every": 0, "settings": {"layout.tiles": 3}}
    tuned = open_model(
        solo, mpitrain.train(comm=solo, data=corpus, init=random_folder(name), out=tmp_path / "run", **flags), SILENT
    )
    assert tuned.model.vocab_size == base.vocabulary.size + 9 > 307

    old, new = (each.read(p := Transformer(each.model).parameters["embedding.weight"], p.box) for each in (base, tuned))
    assert np.array_equal(new[:307], old) and len(np.unique(new[307:], axis=0)) == len(new) - 307
    assert np.abs(new[307:] - old.mean(axis=0)).max() < 0.5 * old.std()
    export(solo, tuned, tmp_path / "export", SILENT)
    assert peer.logit_error(solo, tuned, peer.load(tmp_path / "export")) < 1e-5
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "export")
    assert tokenizer(symbols[-1], add_special_tokens=False).input_ids == [len(new) - 1]
