"""Beam search and sampling, on toys whose every sequence can be listed."""

import collections
import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mpitrain.decode.beam import BeamSearch
from mpitrain.decode.sampling import Drawer, Sample, Sampler
from mpitrain.decode.search import Search
from tests.decode.toy import BLANK, END, START, VOCAB, Toy, decoder_of, log_probability


def search(beam, penalty, nbest=1):
    return BeamSearch(
        Search(beam, penalty, nbest=nbest), [START], END, np.array([START]), np.array([START, END, BLANK])
    )


@settings(max_examples=20)
@given(st.integers(0, 1000), st.sampled_from([-0.5, 0.0, 0.6, 2.0]), st.sampled_from([1, 5]), st.sampled_from([1, 2]))
def test_a_wide_beam_equals_exhaustive_search(seed, penalty, nbest, members):
    toys, limits = [Toy(seed + member) for member in range(members)], np.array([4, 3])
    for source, found in enumerate(search(200, penalty, nbest).run(decoder_of(toys), [[0], [1]], limits)):
        limit = limits[source]
        bodies = [body for n in range(limit + 1) for body in itertools.product(range(BLANK, VOCAB), repeat=n)]
        wholes = {body: (*body, END)[:limit] for body in bodies if set(body[:2]) - {BLANK}}
        logprobs = {body: log_probability(toys, source, whole) for body, whole in wholes.items()}
        scores = {body: logprobs[body] / ((5 + len(whole)) / 6) ** penalty for body, whole in wholes.items()}
        best = sorted(scores, key=scores.get, reverse=True)[:nbest]
        assert [tuple(each.tokens) for each in found] == best
        assert [each.logprob for each in found] == pytest.approx([logprobs[body] for body in best])
        assert [each.score for each in found] == pytest.approx([scores[body] for body in best])
        assert [each.cut for each in found] == [len(body) == limit for body in best]


@given(st.integers(0, 1000))
def test_a_beam_of_one_is_greedy(seed):
    toy, tokens = Toy(seed), []
    while len(tokens) < 8 and END not in tokens:
        values = toy.distribution(0, (START, *tokens))
        values[[START, *([END] if not tokens else [END, BLANK] if tokens == [BLANK] else [])]] = -np.inf
        tokens.append(values.argmax())
    [[found]] = search(1, 0.6).run(toy, [[0]], np.array([8]))
    assert found.tokens == [token for token in tokens if token != END]


@given(st.integers(0, 1000))
def test_asking_for_a_list_keeps_the_best(seed):
    [[alone]], [listed] = (search(3, 0.6, nbest).run(Toy(seed), [[0]], np.array([8])) for nbest in (1, 3))
    assert len(listed) == 3
    assert listed[0] == alone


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
def test_a_draw_follows_the_distribution(options, expected):
    sampler = Sampler(**options)
    draws = [sampler.choose(np.log([0.15, 0.5, 0.05, 0.3]), sampler.key(0), number) for number in range(3000)]
    np.testing.assert_allclose(np.bincount(draws, minlength=4) / 3000, expected, atol=0.025)


@given(st.integers(0, 1000), st.integers(1, 40))
def test_a_small_cache_changes_no_sample_and_is_not_outgrown(seed, rows):
    class Counting(Toy):
        def begin(self, sources):
            super().begin(sources)
            self.rows = 0

        def logprobs(self, tokens):
            assert self.rows <= max(rows, 12)
            self.rows += sum(map(len, tokens))
            return super().logprobs(tokens)

    def drawn(toy, **limit):
        samples = [Sample([0], [START] * (1 + line % 3), Sampler().key(line), 9, [END]) for line in range(8)]
        Drawer(toy, Sampler(), np.empty(0, int), **limit).draw(samples)
        return samples

    assert drawn(Counting(seed), cache_rows=rows) == drawn(Toy(seed))


@pytest.mark.parametrize("members", [1, 2])
def test_samples_of_many_lines_follow_the_model(members):
    toys, sampler, count = [Toy(3 + member) for member in range(members)], Sampler(), 2000
    samples = [Sample([0], [START], sampler.key(line), limit=2, end_ids=[END]) for line in range(count)]
    Drawer(decoder_of(toys), sampler, banned_ids=np.empty(0, int)).draw(samples)
    seen = collections.Counter((*sample.tokens, END)[:2] for sample in samples)
    for tokens in [(END,), *itertools.product(set(range(VOCAB)) - {END}, range(VOCAB))]:
        expected = count * np.exp(log_probability(toys, 0, tokens))
        assert abs(seen[tokens] - expected) < 4 * np.sqrt(expected) + 1
    assert samples[0].logprob == pytest.approx(log_probability(toys, 0, (*samples[0].tokens, END)[:2]))
