"""An exported tokenizer gives our ids, and our text back, through stock AutoTokenizer."""

import io

import pytest
from hypothesis import given
from hypothesis import strategies as st
from sentencepiece import SentencePieceTrainer

import mpitrain
from mpitrain.config import ModelConfig
from mpitrain.data.corpus import Corpus
from mpitrain.data.vocabulary import Vocabulary
from mpitrain.weights.huggingface.tokenizer import tokenizer_files
from mpitrain.weights.spec import InferenceSpec
from tests import tiny
from tests.huggingface.peer import PAIRS, SOURCES, TARGETS, transformers

ODD = [" ", "  ", "\t", "\n", "\n\n", "▁", "🙂", "日本", "ﬁ", "é", "\u00a0", "<0x41>", "<", "[x]", "7", ".", "\r"]
TEXTS = st.lists(st.sampled_from(ODD) | st.sampled_from(sorted(set(" ".join(SOURCES).split()))), max_size=8)
OTHERS = {"normalised": {}, "symbols": {"model_type": "bpe", "user_defined_symbols": ["[x]"], "byte_fallback": True}}


def make_vocabulary(solo, folder, vocab_type, kind):
    if vocab_type in OTHERS:  # as users bring them to --vocab
        model, options = io.BytesIO(), {"vocab_size": 400, "hard_vocab_limit": False, "minloglevel": 2}
        SentencePieceTrainer.Train(sentence_iterator=iter(SOURCES), model_writer=model, **options | OTHERS[vocab_type])
        return Vocabulary.from_sentencepiece(model.getvalue())
    if (vocab_type, kind) == ("char", "text"):
        return Vocabulary.from_characters("".join(SOURCES + TARGETS + ODD))
    source, target = tiny.write_pairs(folder, "train", PAIRS)
    files = {"source": source, "target": target} if kind == "pairs" else {"text": source}
    return Corpus(mpitrain.prepare(folder / "corpus.h5", comm=solo, vocab_type=vocab_type, **files)).vocabulary


@pytest.mark.parametrize("kind", ["pairs", "text"])
@pytest.mark.parametrize("vocab_type", ["unigram", "bpe", "char", *OTHERS])
def test_same_ids_and_text(solo, tmp_path, vocab_type, kind):
    vocabulary = make_vocabulary(solo, tmp_path, vocab_type, kind)
    model = ModelConfig(encoder_layers=int(kind == "pairs"))
    for name, data in tokenizer_files(vocabulary, InferenceSpec(window=model.context), model)[0].items():
        (tmp_path / name).write_bytes(data)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    before = [vocabulary.start_id] if kind == "text" and vocabulary.start_id != vocabulary.end_id else []
    after = [vocabulary.end_id] if kind == "pairs" else []

    def check(text):
        ids = vocabulary.encode([text])[0]
        assert tokenizer(text).input_ids == before + ids + after
        if not set(ids) & set(vocabulary.banned_ids):
            assert tokenizer.decode(ids + after, skip_special_tokens=True) == vocabulary.decode([ids])[0]

    for text in SOURCES + TARGETS + ODD:
        check(text)
    given(TEXTS.map("".join))(check)()
