"""Language codes go where each multilingual family expects them, and stay with a run and its export."""

import shutil

import pytest

import mpitrain
from mpitrain.data.corpus import Corpus
from mpitrain.data.direction import Direction
from mpitrain.errors import InputError
from mpitrain.weights.huggingface import export
from mpitrain.weights.opening import open_model
from tests import tiny
from tests.huggingface import peer
from tests.huggingface.ours import SILENT
from tests.huggingface.peer import transformers
from tests.huggingface.test_tokenizers import multilingual

pytestmark = pytest.mark.filterwarnings("ignore:Recommended")
CODES = {
    "Nllb": {"source_lang": "fra_Latn", "target_lang": "deu_Latn"},
    "M2M100": {"source_lang": "fr", "target_lang": "de"},
    "MBart50": {"source_lang": "fr_XX", "target_lang": "de_DE"},
    "MBart": {"source_lang": "fr_XX", "target_lang": "de_DE"},
    "Marian": {"target_lang": "yy"},
}
PAIRS = [("The dog sees", "Der Hund sieht"), ("A cat", "Eine Katze")]
SOURCES, TARGETS = map(list, zip(*PAIRS, strict=True))


def their_batch(tokenizer, name, source, target):
    if name == "Marian":
        return tokenizer(f">>yy<< {source}", text_target=target, return_tensors="pt")
    tokenizer.src_lang, tokenizer.tgt_lang = CODES[name].values()
    return tokenizer(source, text_target=target, return_tensors="pt")


@pytest.fixture(scope="module", params=CODES)
def family(request, random_folder, tmp_path_factory):
    """Its name, a model's folder, and the tokenizer in Transformers."""
    folder = tmp_path_factory.mktemp(request.param) / "model"
    if request.param != "Marian":
        return request.param, folder, multilingual(folder, request.param)
    table = shutil.copytree(random_folder("marian"), folder) / "vocab.json"
    table.write_text(table.read_text().replace('"\\u2581spare0"', '">>xx<<"').replace('"\\u2581spare1"', '">>yy<<"'))
    return request.param, folder, transformers.AutoTokenizer.from_pretrained(folder)


def test_a_score_is_that_of_transformers(solo, family):
    name, folder, tokenizer = family
    batch = their_batch(tokenizer, name, *PAIRS[0])
    logprobs = peer.load(folder).eval()(**batch).logits[0].log_softmax(-1).gather(1, batch.labels.T)[:, 0]
    without_code = {"Marian": logprobs, "MBart": logprobs[:-1]}.get(name, logprobs[1:])
    [ours] = mpitrain.load(folder, comm=solo).score(SOURCES[:1], TARGETS[:1], **CODES[name])
    assert ours == pytest.approx({"logprob": without_code.sum().item(), "tokens": len(without_code)}, rel=1e-5)


def test_a_missing_or_unknown_code_is_refused(solo, family):
    model = mpitrain.load(family[1], comm=solo)
    assert model.hidden_states(SOURCES[0]).size and model.logits(*PAIRS[0]).size  # These need no code.
    for options, message in [({}, "choose one with --target-lang"), ({"target_lang": "ger"}, "no language 'ger'")]:
        with pytest.raises(InputError, match=message):
            model.translate(SOURCES, **options)
        with pytest.raises(InputError, match=message):
            model.score(SOURCES, TARGETS, **options)


def test_a_corpus_whose_code_was_a_label_is_decoded_so(solo, tmp_path):
    multilingual(tmp_path / "model", "MBart")
    source, target = tiny.write_pairs(tmp_path, "train", PAIRS)
    options = {"vocab": tmp_path / "model", "prefix": "fr_XX ", "target_prefix": "de_DE "}
    corpus = Corpus(mpitrain.prepare(tmp_path / "c.h5", comm=solo, source=source, target=target, **options))
    assert corpus.direction.target_lang == "de_DE"
    corpus.attributes["start_id"] = corpus.vocabulary.start_id  # As the migration of versions 1 and 2 gives it.
    assert corpus.direction == Direction(target_prefix="de_DE ", source_lang="fr_XX")


def test_a_tuned_model_keeps_its_direction(solo, family, tmp_path):
    name, folder, tokenizer = family
    source, target = tiny.write_pairs(tmp_path, "train", PAIRS)
    corpus = mpitrain.prepare(tmp_path / "c.h5", comm=solo, vocab=folder, source=source, target=target, **CODES[name])
    batches = [their_batch(tokenizer, name, *pair) for pair in PAIRS]
    count = -1 if name == "MBart" else None  # Its code is the decoder's first input, and Transformers' last label.
    expected = [n for batch in batches for n in (*batch.input_ids[0].tolist(), *batch.labels[0, :count].tolist())]
    assert Corpus(corpus).file.read("train/tokens").tolist() == expected

    flags = {"steps": 100, "lr": 0.01, "warmup": 5, "dropout": 0, "threads": 1}
    run = mpitrain.train(comm=solo, data=corpus, init=folder, out=tmp_path / "run", **flags)
    export(solo, open_model(solo, run, SILENT), tmp_path / "export", SILENT)
    for model in (mpitrain.load(each, comm=solo) for each in (run, tmp_path / "export")):
        assert model.translate(SOURCES) == TARGETS
        assert model.score(SOURCES, TARGETS) == model.score(SOURCES, TARGETS, **CODES[name])

    exported, theirs = transformers.AutoTokenizer.from_pretrained(tmp_path / "export"), peer.load(tmp_path / "export")
    for (source, target), batch in zip(PAIRS, batches, strict=True):
        inputs = exported(f">>yy<< {source}" if name == "Marian" else source, return_tensors="pt")
        assert inputs.input_ids.tolist() == batch.input_ids.tolist()
        ids = theirs.generate(**inputs)[0]
        assert exported.decode(ids, skip_special_tokens=True) == target
        assert ids[1:].tolist() == batch.labels[0, :count].tolist()
        assert name != "MBart" or ids[0] == batch.labels[0, -1]
