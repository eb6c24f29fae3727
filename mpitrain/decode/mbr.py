"""Minimum Bayes risk: of many samples, the best is the one that is most like the others (Eikema and Aziz, 2020)."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

ORDERS = 6
BETA = 2


def shared_ngrams(texts: Sequence[str], order: int) -> np.ndarray:
    """[texts, texts]. An n-gram's second occurrence is a feature of its own, so a product clips the matches."""
    from scipy.sparse import csr_array  # Here, since it is slow to import.

    features: dict[tuple[str, int], int] = {}
    rows, columns = [], []
    for row, text in enumerate(texts):
        for ngram, count in Counter(text[at : at + order] for at in range(len(text) - order + 1)).items():
            columns += [features.setdefault((ngram, occurrence), len(features)) for occurrence in range(count)]
            rows += [row] * count
    has = csr_array((np.ones(len(rows)), (rows, columns)), shape=(len(texts), len(features)))
    return (has @ has.T).toarray()


def pairwise_chrf(texts: Sequence[str]) -> np.ndarray:
    """[hypotheses, references], as sacreBLEU gives each. That would count a text's n-grams again for every pair."""
    texts = ["".join(text.split()) for text in texts]
    precision, orders = np.zeros((2, len(texts), len(texts)))
    for order in range(1, ORDERS + 1):
        matches = shared_ngrams(texts, order)
        counts = matches.diagonal()
        precision += matches / np.maximum(counts, 1)[:, None]
        orders += np.outer(counts, counts) > 0
    precision /= np.maximum(orders, 1)
    recall = precision.T
    return 100 * (1 + BETA**2) * precision * recall / np.where(precision > 0, BETA**2 * precision + recall, 1)


def mean_chrf(samples: Sequence[str]) -> np.ndarray:
    """Of each sample against all the others."""
    distinct, numbers, counts = np.unique(np.array(samples, object), return_inverse=True, return_counts=True)
    chrf = pairwise_chrf(distinct.tolist())
    return (chrf @ counts - chrf.diagonal())[numbers] / max(len(samples) - 1, 1)
