"""Inference gives one process's results in any layout."""

import numpy as np
import pytest

import mpitrain
from tests import tiny
from tests.decode.test_model import PROMPTS, REFERENCES, SOURCES

LAYOUTS = {"dp": {}, "tp": {"tp": 2}, "pp": {"pp": 2}, "zero": {"zero": 3}, "all": {"tp": 2, "pp": 2}}


def flattened(value):
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | np.ndarray):
        return [leaf for part in value for leaf in flattened(part)]
    return [value]


def of_translators(single, ensemble):
    sources = [*SOURCES[:2], "", SOURCES[2]]
    return [
        single.translate(sources, nbest=2, beam=2, max_tokens=5),
        single.translate(sources, nbest=2, temperature=0.8, max_tokens=4),
        single.score(sources, REFERENCES[:4]),
        single.logits(SOURCES[0], "Der"),
        single.hidden_states(SOURCES[0]),
        single.hidden_states(SOURCES[0], "Der"),
        ensemble.translate(sources[:1], nbest=2, beam=2, max_tokens=3),
    ]


def of_language_models(single, ensemble):
    return [
        single.generate(PROMPTS, 4, top_k=5, truncate=True),
        single.score(PROMPTS, ["dog", "A", " a cat", ""], truncate=True),
        single.hidden_states("The dog"),
        ensemble.evaluate_text(["The dog sees the cat. A cat."]),
    ]


@pytest.fixture(
    scope="module", params=[("translator", of_translators), ("llama", of_language_models)], ids=["mt", "lm"]
)
def results_in(request, solo, corpora, tmp_path_factory):
    """Every rank trains the same run for itself. Gives a function of the layout, and one process's results."""
    family, results = request.param
    run = tiny.train(solo, corpora, tmp_path_factory.mktemp(family), family, steps=2, save_every=1)

    def results_in(comm, **layout):
        checkpoints = comm.broadcast_object(sorted((run / "checkpoints").glob("*.h5")))
        models = [
            mpitrain.load(names, comm=comm, precision="float64", **layout) for names in (checkpoints[1], checkpoints)
        ]
        found = flattened(results(*models))
        for model in models:
            model.close()
        return found

    return results_in, results_in(solo)


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_results_equal_one_process(comm, results_in, layout):
    if comm.size % 4:
        pytest.skip("needs 4 ranks")
    results, expected = results_in
    for found, wanted in zip(results(comm, **layout), expected, strict=True):
        assert found == (wanted if isinstance(wanted, str) else pytest.approx(wanted, rel=1e-9, abs=1e-12))
