"""Several samples of a prompt, the choice among them, and the other metrics."""

import numpy as np
import pytest
import sacrebleu

import mpitrain
from mpitrain.decode import mbr
from mpitrain.errors import InputError
from tests import tiny
from tests.commands import json_lines, run, run_json
from tests.decode.test_model import REFERENCES, SOURCES

EXACT = "--precision", "float64"
PROMPTS = ["The", "", "The", "A cat sees"]


def test_a_sample_depends_on_its_line_and_number_alone(launch, language_model_run, language_model, tmp_path):
    three = language_model.generate(PROMPTS, 9, samples=3)
    assert [some[:2] for some in three] == language_model.generate(PROMPTS, 9, samples=2)
    assert [some[0] for some in three] == language_model.generate(PROMPTS, 9)
    assert three[0] == language_model.generate(PROMPTS[0], 9, samples=3)
    assert all(len(set(some)) == 3 for some in three)

    path, _ = tiny.write_pairs(tmp_path, "prompts", zip(PROMPTS, PROMPTS, strict=True))
    words = "generate", language_model_run, "--input", path, "--samples", 3, "--max-tokens", 9, *EXACT
    lines = json_lines(run(*words, "--json"))
    assert [(each["line"], each["sample"]) for each in lines] == list(np.ndindex(len(PROMPTS), 3))
    assert all(PROMPTS[each["line"]] + each["text"] == three[each["line"]][each["sample"]] for each in lines)
    assert run(*words).count("\n") == len(lines)


def chrf_against_the_others(texts):
    return [
        np.mean([sacrebleu.sentence_chrf(text, [other]).score for other in texts[:at] + texts[at + 1 :]])
        for at, text in enumerate(texts)
    ]


def test_the_mean_chrf_is_sacrebleus():
    texts = [*REFERENCES, REFERENCES[0], "", "a", "ab ab ab ab", "abab", "犬が走る"]
    np.testing.assert_allclose(mbr.mean_chrf(texts), chrf_against_the_others(texts), atol=1e-9)
    assert mbr.mean_chrf(["", ""]).tolist() == [0, 0]


def test_mbr_gives_the_sample_nearest_to_the_others(translator):
    options = {"temperature": 0.8, "max_tokens": 8}
    drawn = translator.translate(SOURCES, nbest=5, **options)
    for some, ranked in zip(drawn, translator.translate(SOURCES, mbr=5, nbest=2, **options), strict=True):
        texts = [each["text"] for each in some]
        if len(texts) > 1:
            scores = chrf_against_the_others(texts)
            assert ranked[0]["text"] == texts[np.argmax(scores)]
            assert [each["score"] for each in ranked] == pytest.approx(sorted(scores, reverse=True)[:2])
    for bad, message in [({"beam": 2}, "no beam"), ({"nbest": 6}, "--mbr 6")]:
        with pytest.raises(InputError, match=message):
            translator.translate(SOURCES, mbr=5, **bad)


def test_hypotheses_get_the_chosen_metrics(launch, tmp_path):
    ours = [line[:-4] for line in REFERENCES]
    hypotheses, references = tiny.write_pairs(tmp_path, "test", zip(ours, REFERENCES, strict=True))
    words = "evaluate", "--hypotheses", hypotheses, "--reference", references, "--metric", "ter", "--metric", "chrf++"
    scores = run_json(*words, "--against", references)
    assert scores["ter"] == sacrebleu.corpus_ter(ours, [REFERENCES]).score > scores["against_ter"] == 0
    assert scores["chrf++"] == sacrebleu.corpus_chrf(ours, [REFERENCES], word_order=2).score
    assert "bleu" not in scores
    assert f"chrF++ {scores['chrf++']:.2f}, TER {scores['ter']:.2f}" in run(*words)
    with pytest.raises(InputError, match="no flag that translates"):
        run(*words, "--beam", 2)


@pytest.mark.parametrize("family", ["llama", "translator"])
def test_a_callback_generates_with_the_present_weights_and_changes_nothing(comm, corpora, common_path, family):
    class Ask:
        def on_step(self, run, metrics):
            self.said = run.generate(PROMPTS, max_tokens=5, temperature=0.7)

    data, ask = comm.broadcast_object(corpora.of(family)), Ask()
    options = {"comm": comm, "data": data, "precision": "float64", "zero": 3, "settings": tiny.settings(family)}
    asked = mpitrain.train(out=common_path / "asked", callbacks=[ask], **options)
    np.testing.assert_array_equal(tiny.curve(asked), tiny.curve(mpitrain.train(out=common_path / "plain", **options)))
    model = mpitrain.load(asked, comm=comm, precision="float64")
    call = model.generate if family == "llama" else model.translate
    assert ask.said == call(PROMPTS, max_tokens=5, temperature=0.7)
    model.close()
