"""How a token is drawn from its logits. `draw` in head.cu follows it."""

from typing import NamedTuple

import numpy as np


def penalize(scores: np.ndarray, seen: np.ndarray, penalty: float) -> None:
    """The repetition penalty of Keskar et al. (2019), in place."""
    values = scores[seen]
    scores[seen] = np.where(values < 0, values * penalty, values / penalty)


class Drawing(NamedTuple):
    temperature: float
    top_k: int
    top_p: float

    def choose(self, logits: np.ndarray, chance: float) -> int:
        """The token at which the mass of the likeliest ones reaches this share, from 0 to 1. Ties go to the left."""
        likeliest = int(logits.argmax())
        if self.temperature == 0 or not np.isfinite(logits[likeliest]):  # Its log-probability then shows the fault.
            return likeliest
        weights = np.exp((logits - logits[likeliest]) / self.temperature)
        if self.top_k:
            order = np.argsort(-logits, kind="stable")[: self.top_k]
            total = weights[order].sum(dtype=np.float64)
        else:
            # The tokens under this floor together weigh too little to be reached, so they need no sorting.
            total = weights.sum(dtype=np.float64)
            floor = (1 - (self.top_p if self.top_p < 1 else chance)) * total / len(weights)
            heavy = np.flatnonzero(weights >= floor)
            order = heavy[np.argsort(-logits[heavy], kind="stable")]
        mass = np.cumsum(weights[order], dtype=np.float64)
        if self.top_p < 1:
            total = mass[np.searchsorted(mass[:-1], self.top_p * total)]
        return int(order[np.searchsorted(mass[:-1], chance * total)])
