"""Tests of the characters of many texts at once, which cost little beside tokenising them."""

import sys
from collections.abc import Callable, Sequence

import numpy as np

from mpitrain.batch import offsets_of


def shared_length(one: str, other: str) -> int:
    """How many characters two texts begin with alike."""
    if other.startswith(one):
        return len(one)
    return next((at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), len(other))


class Characters:
    """The code points of some texts, joined, for checks that NumPy makes on all of them at once."""

    def __init__(self, texts: Sequence[str]) -> None:
        self.texts = texts
        self.codes = np.frombuffer("".join(texts).encode("utf-32-le", "surrogatepass"), np.uint32)
        self.lengths = np.fromiter(map(len, texts), np.int64, len(texts))
        self.offsets = offsets_of(self.lengths)

    def holding(self, character: str) -> list[int]:
        """The texts that have this character."""
        found = self.codes == ord(character)
        return self.holders(np.flatnonzero(found)).tolist() if found.any() else []

    def holders(self, positions: np.ndarray) -> np.ndarray:
        """The texts in which these positions lie, each once."""
        return np.unique(np.searchsorted(self.offsets, positions, side="right") - 1)


class CharacterTest:
    """A test of single characters that is made once for each."""

    UNTRIED = 2

    def __init__(self, test: Callable[[str], bool]) -> None:
        self._test = test
        self._results = np.full(sys.maxunicode + 1, self.UNTRIED, np.uint8)

    def __call__(self, codes: np.ndarray) -> np.ndarray:
        results = self._results.take(codes)
        if results.max(initial=0) == self.UNTRIED:
            for code in np.unique(codes[results == self.UNTRIED]).tolist():
                self._results[code] = self._test(chr(code))
            results = self._results.take(codes)
        return results.view(bool)
