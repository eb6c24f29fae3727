"""What `mpitrain.load` returns."""

import json
import re
import subprocess
import sys

import numpy as np
import pytest
from scipy.special import log_softmax

import mpitrain
from mpitrain.batch import Batch, offsets_of
from mpitrain.console import Console
from mpitrain.data.synthetic import generate
from mpitrain.decode.decoder import Decoder
from mpitrain.decode.scores import Metric, tokenizer_for
from mpitrain.errors import InputError
from tests import tiny

SOURCES, REFERENCES = map(list, zip(*generate(6, seed=3), strict=True))
PROMPTS = ["The", "", "A cat sees the dog. The dog sees", "Th"]


@pytest.mark.parametrize("family", [*tiny.FAMILIES, "qwen3.5"])
def test_cached_equals_uncached(solo, corpora, tmp_path, family):
    engine = mpitrain.load(tiny.train(solo, corpora, tmp_path, family, steps=1), comm=solo, precision="float64")._engine
    source, target = np.array([5, 9, 3] if engine.model.config.is_encoder_decoder else [], int), np.arange(4, 20)
    example = Batch(source, offsets_of([len(source)]), target[:-1], target[1:], offsets_of([len(target) - 1]))
    decoder = Decoder(engine)
    decoder.begin([source])
    cached = [decoder.logprobs([[token]])[0, token + 1] for token in target[:-1]]
    assert -np.mean(cached) == pytest.approx(engine.mean_loss([example], 1)[0], rel=1e-12)

    decoder.begin([source, source])  # Two sequences of unequal lengths, each read in two parts.
    decoder.logits([target[:3], target[:9]])
    found = decoder.score([target[3:5], target[9:-1]], [target[4:6], target[-2:]])
    np.testing.assert_allclose(found.logprobs, cached[3:5] + cached[-2:], rtol=1e-11)


def test_each_beam_goes_on_from_its_parents_state(solo, corpora, tmp_path):
    run = tiny.train(solo, corpora, tmp_path, "delta-translator", steps=1)
    decoder = Decoder(mpitrain.load(run, comm=solo, precision="float64")._engine)
    sources, written = [[5, 9], [3]], np.array([[4, 7], [8, 6]])
    decoder.begin(sources)
    decoder.logits(written)
    of_source = np.arange(2)
    for parents in [0, 0, 1], [1, 0, 0, 2], [0, 1, 2, 3], [2, 3]:
        decoder.select(np.array(parents))
        written, of_source = np.c_[written[parents], 10 + np.arange(len(parents))], of_source[parents]
        found = decoder.logits(written[:, -1:])
    decoder.begin([sources[index] for index in of_source])
    np.testing.assert_allclose(found, decoder.logits(written), atol=1e-12)


def test_a_translation_depends_on_neither_batch_nor_order(translator):
    together = translator.translate(SOURCES[:4])
    assert together == [translator.translate([line])[0] for line in SOURCES[:4]]
    assert together == translator.translate(SOURCES[3::-1])[::-1]


def test_lines_in_equal_lines_out(translator, capfd):
    lines = ["", "The dog.", " \t", "\N{SNOWMAN}", "cat " * 70]
    assert [bool(line) for line in translator.translate(lines, beam=1)] == [False, True, False, True, True]
    assert "1 of 5 line(s), first line 5, exceeded the model's context of 64 tokens" in capfd.readouterr().err
    assert translator.translate([]) == []


def test_the_prefix_reaches_every_part(translator):
    task = translator._loaded.translator(prefix="The dog sees ")
    prefix, parts = task.vocabulary.encode(["The dog sees"])[0], task.parts_of(["a cat " * 70])
    assert len(parts) > 1
    assert all(part.source[: len(prefix)] == prefix and len(part.source) <= 64 for part in parts)
    assert [token for part in parts for token in part.source[len(prefix) : -1]] == task.vocabulary.encode(
        ["a cat " * 70]
    )[0]


def test_cut_translations_are_counted_and_the_limit_can_be_set(translator, capfd):
    short = translator.translate(SOURCES[:2], beam=1, nbest=1, max_tokens=2)
    assert "2 of 2 line(s), first line 1, had their translation cut" in capfd.readouterr().err
    for [cut], [longer] in zip(short, translator.translate(SOURCES[:2], beam=1, nbest=1, max_tokens=9), strict=True):
        assert longer["text"].startswith(cut["text"]) and longer["logprob"] < cut["logprob"]


def test_a_target_prefix_starts_every_translation(translator):
    assert all(line.startswith("Die Katze") for line in translator.translate(SOURCES[:2], target_prefix="Die Katze"))


def test_scores_follow_from_logits(translator, language_model):
    [found], logits = translator.score(SOURCES[:1], REFERENCES[:1]), translator.logits(SOURCES[0], REFERENCES[0])
    vocabulary = translator._loaded.vocabulary
    labels = [*vocabulary.encode(REFERENCES[:1])[0], vocabulary.end_id]
    assert found == pytest.approx(
        {"logprob": log_softmax(logits, 1)[range(len(labels)), labels].sum(), "tokens": len(labels)}
    )

    [found], logits = language_model.score(["The d"], ["og"]), language_model.logits("The do")
    labels = language_model._loaded.vocabulary.encode(["og"])[0]
    assert found == pytest.approx({"logprob": log_softmax(logits, 1)[[-2, -1], labels].sum(), "tokens": 2})


def test_an_ensemble_takes_the_mean_of_probabilities(solo, translator_run):
    checkpoints = sorted((translator_run / "checkpoints").glob("*.h5"))
    members = [mpitrain.load(path, comm=solo, precision="float64") for path in checkpoints]
    ensemble = mpitrain.load(checkpoints, comm=solo, precision="float64")
    vocabulary = ensemble._loaded.vocabulary
    labels = [*vocabulary.encode(REFERENCES[:1])[0], vocabulary.end_id]
    mean = np.mean([np.exp(log_softmax(member.logits(SOURCES[0], REFERENCES[0]), 1)) for member in members], axis=0)
    assert len(members) == 2
    assert ensemble.score(SOURCES[:1], REFERENCES[:1])[0]["logprob"] == pytest.approx(
        np.log(mean[range(len(labels)), labels]).sum()
    )
    twins = mpitrain.load([translator_run] * 2, last=True, comm=solo, precision="float64")
    assert twins.translate(SOURCES[:2]) == members[-1].translate(SOURCES[:2])


def test_an_ensemble_needs_one_kind_of_model(solo, translator_run, language_model_run):
    with pytest.raises(InputError, match="cannot mix translators and language models"):
        mpitrain.load([translator_run, language_model_run], comm=solo)


def test_a_sample_depends_on_the_seed_and_its_line(translator):
    first, second, third = translator.translate(SOURCES[:1] * 3, temperature=1.0)
    assert len({first, second, third}) == 3
    assert translator.translate([SOURCES[1], SOURCES[0]], temperature=1.0)[1] == second
    assert translator.translate(SOURCES[:1], temperature=1.0, seed=2) != [first]


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_prompt_is_continued_alike_alone_and_in_a_batch(language_model, temperature, capfd):
    together = language_model.generate(PROMPTS, 30, temperature, truncate=True)
    said = capfd.readouterr().err
    assert "1 of 4 line(s), first line 3, had a prompt longer than the model's 17 tokens" in said
    assert all(text.startswith(prompt) for text, prompt in zip(together, PROMPTS, strict=True))
    assert together[0] == language_model.generate(PROMPTS[0], 30, temperature)
    assert together[2] == language_model.generate(["A", "A", PROMPTS[2]], 30, temperature, truncate=True)[2]


def test_a_text_that_does_not_fit_is_refused(language_model):
    for call in (lambda: language_model.generate(PROMPTS, 1), lambda: language_model.score(PROMPTS, ["a"] * 4)):
        with pytest.raises(InputError, match=r"3 has 32 tokens.*context of 17.*--truncate"):
            call()


def test_each_document_is_scored_alone(language_model):
    documents = ["The dog sees the cat. A cat sees", "A cat."]
    alone = [language_model.evaluate_text([document]) for document in documents]
    expected = np.average([each["loss"] for each in alone], weights=[each["tokens"] for each in alone])
    for order in (documents, documents[::-1]):
        assert language_model.evaluate_text(order)["loss"] == pytest.approx(expected, rel=1e-12)


def test_equal_systems_do_not_differ():
    found = Metric(len(SOURCES), [REFERENCES], None, Console(False)).compare(SOURCES, SOURCES)
    assert found["p_value"] == found["chrf_p_value"] == 1


def test_generation_stops_before_a_text(language_model):
    whole = language_model.generate("The", 30)
    stop = whole[12:14]
    assert language_model.generate("The", 30, stop=["never", stop]) == "The" + whole[3:].partition(stop)[0]
    assert language_model.generate("The", 0) == "The"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"beam": 100_000}, "the beam must be from 1 to 4,096"),
        ({"beam": 2, "nbest": 3}, "needs a beam of 3 or more"),
        ({"max_tokens": 10**9}, "max-tokens must be from 1 to 1,048,576"),
        ({"beam": 4, "top_k": 5}, "takes no beam"),
        ({"seed": 3}, "takes no seed"),
        ({"prefix": "dog " * 70}, "leaves no room"),
    ],
)
def test_a_search_that_cannot_work_is_refused(translator, options, message):
    with pytest.raises(InputError, match=message):
        translator.translate(["The dog."], **options)


def test_the_wrong_kind_of_model_is_refused(translator, language_model):
    with pytest.raises(InputError, match="is a translator"):
        translator.generate("The")
    with pytest.raises(InputError, match="is a language model"):
        language_model.translate(["The"])
    with pytest.raises(InputError, match="chat template"):
        language_model.generate("The", chat=True)


def sacrebleu(*arguments):
    command = [sys.executable, "-m", "sacrebleu", *arguments, "-m", "bleu", "chrf", "-w", "6"]
    return subprocess.run(command, capture_output=True, check=True, timeout=100, text=True).stdout


def test_scores_and_p_values_equal_the_sacrebleu_command(translator, tmp_path):
    others = [line.replace("der", "ein").replace("Der", "Ein") for line in REFERENCES]
    references = tiny.write_pairs(tmp_path, "references", zip(REFERENCES, others, strict=True))
    ours, baseline = translator.translate(SOURCES), [*REFERENCES[:2], *SOURCES[2:]]
    systems = tiny.write_pairs(tmp_path, "systems", zip(baseline, ours, strict=True))

    bleu, chrf = json.loads(sacrebleu(*references, "-i", systems[1], "-f", "json"))
    expected = {"bleu": bleu["score"], "chrf": chrf["score"], "signature": bleu["signature"]}
    assert translator.evaluate(SOURCES, [REFERENCES, others]) == pytest.approx(expected, abs=1e-6)
    assert chrf["score"] > 0 and "nrefs:2" in bleu["signature"]

    table = sacrebleu(*references, "-i", *systems, "--paired-bs", "-f", "text")  # Its JSON fails on NumPy's floats.
    expected = [*re.findall(r"([\d.]+) \([\d.]+ ±", table)[:2], *re.findall(r"p = ([\d.]+)\)", table)]
    found = Metric(len(SOURCES), [REFERENCES, others], None, Console(False)).compare(ours, baseline)
    keys = "against_bleu", "against_chrf", "p_value", "chrf_p_value"
    assert [found[key] for key in keys] == pytest.approx(list(map(float, expected)), abs=1e-4)


@pytest.mark.parametrize(
    ("line", "tokenizer"),
    [
        ("Der Hund 狗 schläft.", "13a"),
        ("狗在 Berlin 的河边睡觉。", "zh"),
        ("犬が寝ている。", "char"),
        ("หมานอนหลับ", "char"),
        ("", "13a"),
    ],
)
def test_the_tokenizer_suits_the_script(line, tokenizer):
    assert tokenizer_for([line]) == tokenizer


@pytest.mark.parametrize(
    ("line", "tokenize", "warning"),
    [
        ("the dog sleeps .", None, "end in a tokenized period"),
        ("the dog sleeps .", "none", None),
        ("The dog sleeps.", None, None),
        ("狗在睡觉。", "13a", "--tokenize zh suits them"),
        ("狗在睡觉。", None, "BLEU uses zh"),
    ],
)
def test_a_bleu_that_may_mislead_gets_a_warning(line, tokenize, warning, capfd):
    Metric(1, [[line]], tokenize, Console(True))
    said = capfd.readouterr().err
    assert warning in said if warning else not said
