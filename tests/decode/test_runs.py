"""A run is used as it was trained: which checkpoint it means, and with which prefixes and lengths."""

import json
import os
import shutil

import pytest

import mpitrain
from mpitrain.console import Console
from mpitrain.data.corpus import Corpus
from mpitrain.data.direction import Direction
from mpitrain.decode.tagging import PairTagger
from mpitrain.errors import InputError
from mpitrain.run.files import path_of
from mpitrain.weights.huggingface import export
from mpitrain.weights.opening import open_model
from mpitrain.weights.spec import InferenceSpec
from tests import tiny
from tests.launch import ROOT

SILENT = Console(False)
SHAPE = {"model.encoder_layers": 1, "model.decoder_layers": 1, "model.width": 32, "model.ffn_width": 64}
FLAGS = {"steps": 120, "batch_tokens": 200, "lr": 0.02, "warmup": 10, "dropout": 0, "threads": 1}
SOURCES = ["a", "b"]
LONG = [" ".join("cdefghijklmnopqrstuvwxyz"), " ".join("CDEFGHIJKLMNOPQRSTUVWXYZ")]
SHORT = ["x y", "y x"]


def prepare(solo, folder, name, targets, **options):
    source, target = tiny.write_pairs(folder, name, zip(SOURCES, targets, strict=True))
    valid = tiny.write_pairs(folder, f"valid-{name}", [("A", targets[0])])
    files = {"source": source, "target": target, "valid_source": valid[0], "valid_target": valid[1]}
    return mpitrain.prepare(folder / f"{name}.h5", comm=solo, **files, **options)


@pytest.fixture(scope="module")
def tagged(solo, corpora, tmp_path_factory):
    """A run that has learnt two tasks, one with long targets; and that one's corpus."""
    folder = tmp_path_factory.mktemp("tagged")
    options = {"vocab": corpora.pairs}
    long = prepare(solo, folder, "long", LONG, prefix="long: ", target_prefix="so: ", **options)
    short = prepare(solo, folder, "short", SHORT, prefix="short: ", target_prefix="so: ", **options)
    return mpitrain.train(comm=solo, data=[long, short], out=folder / "run", settings=SHAPE, **FLAGS), long


def test_a_run_and_its_export_ask_for_one_of_several_prefixes(solo, tagged, tmp_path):
    run, _ = tagged
    export(solo, open_model(solo, run, SILENT), tmp_path / "export", SILENT)
    for model in (mpitrain.load(name, comm=solo) for name in (run, tmp_path / "export")):
        with pytest.raises(InputError, match=r"several directions.*--prefix 'long: '.*--prefix 'short: '"):
            model.translate(SOURCES)
        assert model.translate(SOURCES, prefix="short:") == SHORT
        assert model.translate(["short: b", "long: a"]) == [SHORT[1], LONG[0]]


def test_a_translation_runs_to_its_end_and_validation_sees_the_same(solo, tagged):
    run, _ = tagged
    model = mpitrain.load(run, comm=solo)
    vocabulary = model._loaded.vocabulary
    assert model.translate(SOURCES, prefix="long: ") == model.translate(SOURCES, top_k=1, prefix="long: ") == LONG
    # The validation's source is unseen, so its letters vary with the processor's rounding.
    validated = tiny.records(run, "valid")[-1]["samples"][0]["translation"]
    assert [validated] == model.translate(["A"], beam=1, prefix="long: ")
    usual_limit = 2 * (len(vocabulary.encode(["long: b"])[0]) + 1) + 16
    assert min(map(len, vocabulary.encode([LONG[1], validated]))) > usual_limit


def test_a_single_direction_needs_no_flag(solo, tagged, tmp_path):
    run, corpus = tagged
    model = mpitrain.load(mpitrain.train(comm=solo, init=run, data=corpus, out=tmp_path, steps=1, lr=1e-9), comm=solo)
    assert model.translate(SOURCES) == model.translate([f"long: {line}" for line in SOURCES]) == LONG
    scores = model.score(SOURCES, LONG)
    assert scores == model.score(SOURCES, LONG, "long: ", target_prefix="so: ")
    assert scores[0]["logprob"] > model.score(SOURCES, LONG, "short: ")[0]["logprob"] + 1
    assert scores[0]["tokens"] == len(model._loaded.vocabulary.encode(LONG)[0]) + 1


def test_text_that_begins_like_a_prefix_of_plain_words_keeps_its_start(corpora):
    vocabulary = Corpus(corpora.pairs).vocabulary
    tagger = PairTagger(vocabulary, [Direction("The ", "Der")], {})
    [(tags, ids)], (forced, labels) = tagger.sources(["The dog"]), tagger.target("Der Hund")
    assert vocabulary.decode([tags + ids, forced + labels]) == ["The The dog", "DerDer Hund"]


class Scores:
    """Makes step 2 the best."""

    def on_validation(self, run, record):
        record["mine"] = -abs(run.step - 2)


@pytest.fixture(scope="module")
def validated(solo, corpora, tmp_path_factory):
    settings = tiny.settings("gpt2", steps=4, eval_every=1, save_every=1, keep=4, best_by="mine")
    out = tmp_path_factory.mktemp("validated")
    return mpitrain.train(comm=solo, data=corpora.text, out=out, settings=settings, callbacks=[Scores()])


def test_a_validated_run_means_its_best_checkpoint(solo, validated, language_model_run):
    best = open_model(solo, validated, SILENT)
    assert best.description == f"{validated} at step 2, its best (finished at step 4)"
    assert open_model(solo, validated, SILENT, best=True).step == 2
    assert open_model(solo, validated, SILENT, last=True).step == 4
    assert open_model(solo, f"{validated}@3", SILENT).step == 3
    with pytest.raises(InputError, match="has no best checkpoint"):
        open_model(solo, language_model_run, SILENT, best=True)


@pytest.mark.parametrize(("step", "choice"), [(2, {}), (4, {}), (4, {"last": True})])
def test_damage_is_refused_and_not_passed_over(solo, validated, tmp_path, step, choice):
    run = shutil.copytree(validated, tmp_path / "run")
    os.truncate(path_of(run, step), 5000)
    with pytest.raises(InputError, match=rf"step-0000000{step}\.h5.*run@STEP"):
        open_model(solo, run, SILENT, **choice)
    assert open_model(solo, f"{run}@3", SILENT).step == 3


def test_a_checkpoint_of_format_3_keeps_its_direction(solo):
    path = ROOT / "tests/formats/checkpoint-v3.h5"
    expected = json.loads(path.with_suffix(".json").read_text())
    assert open_model(solo, path, SILENT).spec == InferenceSpec(64, (Direction("en: ", "de: "),), stop_ids=(3,))
    [score] = mpitrain.load(path, comm=solo, precision="float64").score(["The dog."], ["Der Hund."])
    assert score == pytest.approx(expected["score"], rel=1e-9)
