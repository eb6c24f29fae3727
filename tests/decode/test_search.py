import itertools
import json
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import log_softmax

import mpitrain
from mpitrain.batch import Batch, offsets_of
from mpitrain.data.synthetic import generate
from mpitrain.decode.beam import Search
from mpitrain.decode.decoder import Decoder
from mpitrain.decode.sampling import Sampler
from mpitrain.errors import InputError
from tests import tiny

START, END, BLANK, VOCAB = 0, 1, 2, 5


class Toy:
    """A decoder whose next-token distribution is a seeded function of the source and the prefix."""

    def __init__(self, seed):
        self.seed = seed

    def distribution(self, source, prefix):
        return log_softmax(2 * np.random.default_rng([self.seed, source, len(prefix), *prefix]).normal(size=VOCAB))

    def anyone(self, wants_more):
        return wants_more

    def begin(self, sources):
        self.owners, self.prefixes = np.arange(len(sources)), [() for _ in sources]

    def select(self, parents):
        self.owners, self.prefixes = self.owners[parents], [self.prefixes[parent] for parent in parents]

    def best(self, tokens, count):
        self.prefixes = [(*prefix, *new) for prefix, new in zip(self.prefixes, tokens.tolist(), strict=True)]
        values = np.array([self.distribution(*each) for each in zip(self.owners, self.prefixes, strict=True)])
        ids = np.argsort(-values, axis=1)[:, :count]
        return np.take_along_axis(values, ids, 1), ids

    def log_probability(self, source, tokens):
        return sum(self.distribution(source, (START, *tokens[:at]))[token] for at, token in enumerate(tokens))


def search(beam, penalty):
    return Search(beam, penalty, START, END, np.array([START]), np.array([START, END, BLANK]))


@given(st.integers(0, 1000), st.sampled_from([-0.5, 0.0, 0.6, 2.0]))
def test_a_wide_beam_equals_exhaustive_search(seed, penalty):
    toy, wide, limits = Toy(seed), search(200, penalty), np.array([4, 3])
    for source, found in enumerate(wide.run(toy, [[], []], limits)):
        limit = limits[source]
        bodies = [body for n in range(limit + 1) for body in itertools.product(range(BLANK, VOCAB), repeat=n)]
        scores = {
            body: toy.log_probability(source, whole := (*body, END)[:limit]) / wide.penalty(len(whole))
            for body in bodies
            if set(body[:2]) - {BLANK}
        }
        assert tuple(found) == max(scores, key=scores.get)


@given(st.integers(0, 1000))
def test_a_beam_of_one_is_greedy(seed):
    toy, tokens = Toy(seed), []
    while len(tokens) < 8 and END not in tokens:
        values = toy.distribution(0, (START, *tokens))
        values[[START, *([END] if not tokens else [END, BLANK] if tokens == [BLANK] else [])]] = -np.inf
        tokens.append(values.argmax())
    assert search(1, 0.6).run(toy, [[]], np.array([8])) == [[token for token in tokens if token != END]]


@pytest.fixture(scope="module")
def model(solo, corpora, tmp_path_factory):
    run = tiny.train(solo, corpora, tmp_path_factory.mktemp("run"), layout={"precision": "float32"}, steps=60)
    return mpitrain.load(run, comm=solo, precision="float64")


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_cached_equals_uncached(solo, corpora, tmp_path, family):
    engine = mpitrain.load(tiny.train(solo, corpora, tmp_path, family), comm=solo, precision="float64")._engine
    source, target = np.array([5, 9, 3] if engine.model.config.encoder_layers else [], int), np.arange(4, 20)
    example = Batch(source, offsets_of([len(source)]), target[:-1], target[1:], offsets_of([len(target) - 1]))
    decoder = Decoder(engine)
    decoder.begin([source])
    cached = [log_softmax(decoder.logits(np.array([[token]]))[0])[token + 1] for token in target[:-1]]
    assert -np.mean(cached) == pytest.approx(engine.mean_loss([example], 1)[0], rel=1e-12)
    decoder.begin([source])
    assert log_softmax(decoder.logits(target[None, :-1])[0])[target[-1]] == pytest.approx(cached[-1], rel=1e-12)


def test_a_translation_depends_on_neither_batch_nor_order(model):
    lines = [english for english, _ in generate(4, seed=9)]
    together = model.translate(lines)
    assert together == [model.translate([line])[0] for line in lines] == model.translate(lines[::-1])[::-1]


def test_lines_in_equal_lines_out(model):
    lines = ["", "The dog.", " \t", "\N{SNOWMAN}", "cat " * 70]  # the last is longer than the model's context
    assert [bool(line) for line in model.translate(lines, beam=1)] == [False, True, False, True, True]
    assert model.translate([]) == []


def test_scores_equal_the_sacrebleu_command(model, tmp_path):
    sources, references = zip(*generate(6, seed=3), strict=True)
    hypotheses, reference = tiny.write_pairs(tmp_path, "test", zip(model.translate(sources), references, strict=True))
    command = [sys.executable, "-m", "sacrebleu", reference, "-i", hypotheses, "-m", "bleu", "chrf", "-w", "6"]
    bleu, chrf = json.loads(subprocess.run(command, capture_output=True, check=True, timeout=100).stdout)
    expected = {"bleu": bleu["score"], "chrf": chrf["score"], "signature": bleu["signature"]}
    assert model.evaluate(sources, references) == pytest.approx(expected, abs=1e-6)
    assert chrf["score"] > 0


def test_the_wrong_kind_of_model_is_refused(model):
    with pytest.raises(InputError, match="is a translator"):
        model.generate("The")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0.15, 0.5, 0.05, 0.3]),
        ({"temperature": 0}, [0, 1, 0, 0]),
        ({"temperature": 0.5}, np.array([0.15, 0.5, 0.05, 0.3]) ** 2 / 0.365),
        ({"top_k": 2}, [0, 0.625, 0, 0.375]),
        ({"top_p": 0.85}, np.array([0.15, 0.5, 0, 0.3]) / 0.95),
    ],
)
def test_sampling_follows_the_distribution(options, expected):
    draws = [Sampler(**options).choose(np.log([0.15, 0.5, 0.05, 0.3]), draw) for draw in range(3000)]
    np.testing.assert_allclose(np.bincount(draws, minlength=4) / 3000, expected, atol=0.025)
