"""Subword sampling on stored tokens: as in BPE-dropout (Provilkov et al., 2020), merges are undone at random.

It needs only the vocabulary's list of tokens, so it serves every kind. Each draw is a hash of the sequence's seed
and the token's place, so no layout or batch changes it.
"""

import re

import numpy as np

from mpitrain.batch import offsets_of
from mpitrain.data.vocabulary import Vocabulary
from mpitrain.system.hashing import splitmix64

NOT_TEXT = re.compile(r"<0x[0-9A-F]{2}>|>>.*<<|##.+")
"""A byte, one of Marian's languages, or the rest of a WordPiece word: their spelling is not their text."""


class SubwordSampler:
    """Splits each token in two with probability `rate`, and each half likewise. The text stays the same."""

    def __init__(self, vocabulary: Vocabulary, rate: float) -> None:
        self._threshold = np.uint64(rate * 2**32)
        whole = vocabulary.special_ids | vocabulary.symbol_ids
        ids = {
            token: number
            for number, token in enumerate(vocabulary.tokens)
            if number not in whole and not NOT_TEXT.fullmatch(token)
        }
        splits = [_splits(token, ids) if token in ids else [] for token in vocabulary.tokens]
        self._counts = np.array([len(ways) for ways in splits], np.uint64)
        self._firsts = offsets_of(self._counts)
        self._halves = np.array([way for ways in splits for way in ways], np.int32).reshape(-1, 2)

    def sample(
        self, tokens: np.ndarray, offsets: np.ndarray, seeds: np.ndarray, longest: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Packed sequences, split further, with their new offsets. `seeds` is uint64 [sequences].

        A sequence that would have more than `longest` tokens stays as it is.
        """
        lengths = np.diff(offsets)
        owners = np.repeat(np.arange(len(lengths)), lengths)
        draws = splitmix64(seeds[owners], np.arange(1, len(tokens) + 1) - offsets[owners])
        sampled, origins = self._split(tokens, draws)
        too_long = np.bincount(owners[origins], minlength=len(lengths)) > longest
        if too_long.any():
            never = np.iinfo(np.uint64).max
            sampled, origins = self._split(tokens, np.where(too_long[owners], never, draws))
        return sampled, offsets_of(np.bincount(owners[origins], minlength=len(lengths)))

    def _split(self, tokens: np.ndarray, draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The new tokens, and the index of the one that each came from."""
        origins = np.arange(len(tokens))
        while True:
            # A draw's high half decides whether to split, and the draw modulo the count of ways decides where.
            splitting = (draws >> np.uint64(32) < self._threshold) & (self._counts[tokens] > 0)
            if not splitting.any():
                return tokens, origins
            parents, parent_draws = tokens[splitting], draws[splitting]
            ways = self._firsts[parents] + (parent_draws % self._counts[parents]).astype(np.int64)
            copies = np.where(splitting, 2, 1)
            halves = splitting.repeat(copies)
            tokens, draws, origins = tokens.repeat(copies), draws.repeat(copies), origins.repeat(copies)
            tokens[halves] = self._halves[ways].ravel()
            draws[halves] = splitmix64(parent_draws[:, None], np.array([1, 2])).ravel()


def _splits(token: str, ids: dict[str, int]) -> list[tuple[int, int]]:
    cuts = [(token[:at], token[at:]) for at in range(1, len(token))]
    return [(ids[left], ids[right]) for left, right in cuts if left in ids and right in ids]
