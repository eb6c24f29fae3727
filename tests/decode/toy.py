"""A decoder whose next-token distribution is a seeded function of the source and the prefix."""

import numpy as np
from scipy.special import log_softmax

from mpitrain.decode.decoder import Candidates
from mpitrain.decode.ensemble import Ensemble

START, END, BLANK, VOCAB = 0, 1, 2, 5


class Toy:
    engines, vocab_size = (), VOCAB

    def __init__(self, seed):
        self.seed = seed

    def distribution(self, source, prefix):
        return log_softmax(2 * np.random.default_rng([self.seed, source, len(prefix), *prefix]).normal(size=VOCAB))

    def anyone(self, wants_more):
        return wants_more

    def begin(self, sources):
        self.sources, self.prefixes = [source for (source,) in sources], [() for _ in sources]

    def select(self, parents):
        self.sources, self.prefixes = ([values[row] for row in parents] for values in (self.sources, self.prefixes))

    def logprobs(self, tokens):
        self.prefixes = [(*prefix, *map(int, new)) for prefix, new in zip(self.prefixes, tokens, strict=True)]
        return np.array([self.distribution(*each) for each in zip(self.sources, self.prefixes, strict=True)])

    logits = logprobs

    def best(self, tokens, count):
        values = self.logprobs(tokens)
        ids = np.argsort(-values, axis=1)[:, :count]
        return Candidates(np.take_along_axis(values, ids, 1), ids)


def decoder_of(toys):
    return toys[0] if len(toys) == 1 else Ensemble(toys)


def log_probability(toys, source, tokens):
    """Under the mean of the toys' probabilities."""
    steps = [
        [toy.distribution(source, (START, *tokens[:at]))[token] for toy in toys] for at, token in enumerate(tokens)
    ]
    return np.log(np.exp(steps).mean(axis=1)).sum()
