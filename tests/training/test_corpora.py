"""Several corpora, their validation, epochs, and the choice of the best checkpoint."""

from types import SimpleNamespace

import numpy as np
import pytest
import sacrebleu

import mpitrain
from mpitrain.data.corpus import Corpus
from mpitrain.data.synthetic import generate
from mpitrain.errors import InputError
from mpitrain.resolve import length
from mpitrain.run.files import saved_steps
from mpitrain.training import validation
from mpitrain.training.validation import Validator
from mpitrain.weights.choosing import open_checkpoint
from tests import tiny
from tests.launch import ROOT
from tests.training import runs

CHINESE = [(f"sentence {n}", f"这是我们的第{n}个句子") for n in range(8)]


def prepare(solo, folder, name, vocab, train, valid=(), **options):
    files = dict(zip(("source", "target"), tiny.write_pairs(folder, name, train), strict=True))
    if valid:
        files["valid_source"], files["valid_target"] = tiny.write_pairs(folder, f"{name}-valid", valid)
    return mpitrain.prepare(folder / f"{name}.h5", comm=solo, vocab=vocab, **files, **options)


@pytest.fixture(scope="module")
def others(solo, corpora, tmp_path_factory):
    folder = tmp_path_factory.mktemp("others")
    return SimpleNamespace(
        chinese=prepare(solo, folder, "chinese", corpora.pairs, generate(15, seed=8), CHINESE),
        bare=prepare(solo, folder, "bare", corpora.pairs, generate(15, seed=9)),
    )


def test_each_corpus_is_validated_on_an_even_sample(solo, corpora, others, tmp_path, monkeypatch, capsys):
    sources, references = Corpus(corpora.pairs).valid_texts()
    answers = dict(zip(sources, references, strict=True)) | {sources[1]: "nothing like it"}
    answers |= {source: target[:-1] for source, target in CHINESE}
    monkeypatch.setattr(validation, "translate_lines", lambda lines, **_: [answers[line] for line in lines])
    data = [corpora.pairs, others.chinese]
    runs.train(solo, data, tmp_path, steps=1, eval_every=1, eval_sentences=2, best_by="mean_bleu")
    (record,) = tiny.records(tmp_path, "valid")
    pairs, chinese = record["valid"]["pairs"], record["valid"]["chinese"]

    assert record["valid_bleu"] == pairs["bleu"] == pytest.approx(100)  # Sentences 0 and 2 of 5.
    sample = [target for _, target in CHINESE[::4]]
    expected = sacrebleu.corpus_bleu([target[:-1] for target in sample], [sample], tokenize="zh")
    assert chinese["bleu"] == pytest.approx(expected.score) and expected.score > 80
    assert (chinese["sentences"], chinese["of"], chinese["tokenizer"], pairs["tokenizer"]) == (2, 8, "zh", "13a")
    assert record["valid_loss"] == pairs["loss"] != chinese["loss"]
    for key in "loss", "bleu":
        assert record[f"mean_{key}"] == pytest.approx((pairs[key] + chinese[key]) / 2)
    said = capsys.readouterr().err
    assert "chinese: an even sample of 2 of 8 sentences, beam 1, tokenizer zh" in said
    assert "chosen by the mean bleu over pairs, chinese" in said


def test_a_tokenizer_that_was_asked_for_is_used_or_refused(solo, others, tmp_path, capsys):
    changes = {"steps": 1, "eval_every": 1, "eval_sentences": 1}
    with pytest.raises(InputError, match="no tokenizer 'zn'"):
        runs.train(solo, others.chinese, tmp_path, bleu_tokenizer="zn", **changes)
    runs.train(solo, others.chinese, tmp_path, bleu_tokenizer="13a", **changes)
    assert tiny.records(tmp_path, "valid")[0]["valid"]["chinese"]["tokenizer"] == "13a"
    assert "train.bleu_tokenizer=zh suits them" in capsys.readouterr().err


def test_a_validation_set_in_the_second_corpus_alone_is_used(solo, corpora, others, tmp_path, capsys):
    runs.train(solo, [others.bare, corpora.pairs], tmp_path, steps=1, eval_every=1)
    assert list(tiny.records(tmp_path, "valid")[0]["valid"]) == ["pairs"]
    assert "chosen by the mean loss over pairs." in capsys.readouterr().err


def test_temperature_sets_the_shares_that_are_shown_and_taken(solo, corpora, others, tmp_path, capsys):
    runs.train(solo, [corpora.pairs, others.bare], tmp_path, more={"data.temperature": 2}, steps=4, batch_tokens=1000)
    said = capsys.readouterr().err
    assert "pairs.h5: 60 pairs, 66.7% of the examples" in said and "bare.h5: 15 pairs, 33.3% of the examples" in said
    position = open_checkpoint(tmp_path).progress["position"]
    large, small = (epoch * size + cursor for (epoch, cursor), size in zip(position, (60, 15), strict=True))
    assert large / small == pytest.approx(2, rel=0.1)


def scripted(monkeypatch, **scores):
    def validate(self, step, check):
        return {"step": step, "valid_loss": 1.0} | {key: values[step - 1] for key, values in scores.items()}

    monkeypatch.setattr(Validator, "validate", validate)


def test_the_mean_chooses_the_best(solo, corpora, tmp_path, monkeypatch):
    scripted(monkeypatch, valid_loss=[1, 2, 3], mean_loss=[3, 2, 4])
    runs.train(solo, corpora.pairs, tmp_path, eval_every=1, keep=1)
    assert saved_steps(tmp_path) == [2, 3]


@pytest.mark.parametrize(("keep", "best", "words"), [(0, 2, "is that of step 2"), (1, 4, "step 2 had the best score")])
def test_the_best_is_chosen_again_when_best_by_changes(solo, corpora, tmp_path, monkeypatch, capsys, keep, best, words):
    scripted(monkeypatch, valid_loss=[1, 2, 3, 4], valid_bleu=[5, 9, 6, 7])
    runs.train(solo, corpora.pairs, tmp_path, steps=4, eval_every=1, eval_sentences=1, save_every=1, keep=keep)
    assert open_checkpoint(tmp_path).progress["best"]["step"] == 1
    mpitrain.train(comm=solo, out=tmp_path, settings={"train.best_by": "bleu"})
    progress = open_checkpoint(tmp_path).progress
    assert (progress["step"], progress["best"]["step"], progress["since_best"]) == (4, best, 2)
    assert words in capsys.readouterr().err and best in saved_steps(tmp_path)


def test_a_bleu_that_is_no_longer_comparable_is_named(solo, corpora, tmp_path, monkeypatch, capsys):
    scripted(monkeypatch, valid_bleu=[5, 4])
    for steps in 1, 2:
        runs.train(solo, corpora.pairs, tmp_path, steps=steps, eval_every=1, eval_sentences=steps, best_by="bleu")
    assert "train.eval_sentences from 1 to 2 is still compared with that of step 1" in capsys.readouterr().err


def test_a_fine_tune_is_validated_before_its_first_step(solo, corpora, tmp_path):
    old = runs.train(solo, corpora.pairs, tmp_path / "old", eval_every=3)
    stop = SimpleNamespace(on_validation=lambda run, metrics: run.stop())
    for callbacks in [stop], []:
        new = mpitrain.train(
            comm=solo,
            data=corpora.pairs,
            out=tmp_path / "new",
            init=old,
            steps=1,
            lr=9,
            warmup=0,
            callbacks=callbacks,
            settings={"train.eval_sentences": 0},
        )
    before, after = tiny.records(new, "valid_loss")
    assert (before["step"], after["step"]) == (0, 1)
    assert before["valid_loss"] == pytest.approx(tiny.records(old, "valid_loss")[-1]["valid_loss"], rel=1e-5)
    assert after["valid_loss"] > before["valid_loss"] and open_checkpoint(new).progress["best"]["step"] == 1


@pytest.mark.parametrize("kind", ["pairs", "text", "mixed"])
def test_epochs_end_with_the_step_that_completes_them(solo, corpora, others, tmp_path, kind):
    data = {"pairs": corpora.pairs, "text": corpora.text, "mixed": [corpora.pairs, others.bare]}[kind]
    family = "gpt2" if kind == "text" else "translator"
    for wanted in 1, 1.5:
        runs.train(solo, data, tmp_path, family=family, steps=None, epochs=wanted, batch_tokens=340, decay="cosine")
        *_, before, last = records = tiny.records(tmp_path)
        assert before["epoch"] < wanted <= last["epoch"] and last["lr"] == 0
    assert [one["tokens_seen"] for one in records] == np.cumsum([one["tokens"] for one in records]).tolist()
    mpitrain.train(comm=solo, out=tmp_path, steps=last["step"] + 1)
    assert saved_steps(tmp_path)[-1] == last["step"] + 1


def test_a_long_runs_steps_are_estimated_once(solo, corpora, tmp_path, monkeypatch):
    monkeypatch.setattr(length, "MOST_BATCHES", 20)
    stop = SimpleNamespace(on_step=lambda run, metrics: run.stop())
    steps = []
    for callbacks in [stop], []:
        runs.train(solo, corpora.pairs, tmp_path, callbacks, steps=None, epochs=6, batch_tokens=250)
        steps.append(open_checkpoint(tmp_path).config.train.steps)
    assert steps[0] == steps[1] > 20
    assert tiny.records(tmp_path)[-1]["epoch"] == pytest.approx(6, rel=0.05)


def test_steps_and_epochs_together_are_refused(solo, corpora, tmp_path):
    with pytest.raises(InputError, match="--steps, --epochs or"):
        runs.train(solo, corpora.pairs, tmp_path, steps=3, epochs=1)


def test_epochs_of_conversations_count_the_tokens_that_carry_loss(solo, tmp_path):
    path = ROOT / "tests/formats/corpus-v2.h5"
    more = {"data.window": 0, "model.positions": "rotary", "model.context": 512}
    runs.train(solo, path, tmp_path, family="llama", more=more | {"model.kv_heads": 2}, steps=None, epochs=2)
    last = tiny.records(tmp_path)[-1]
    assert (last["epoch"], last["tokens_seen"]) == (2, 2 * Corpus(path).file.read("train/trained").sum())
