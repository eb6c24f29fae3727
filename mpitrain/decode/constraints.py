"""Rules that a published model sets on its next token, applied as Transformers applies them."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from mpitrain.errors import InputError
from mpitrain.kernels.drawing import penalize


@dataclass(frozen=True)
class Constraints:
    """Each field is named as in generation_config.json."""

    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    min_length: int = 0
    """Counts all that the decoder has read."""
    min_new_tokens: int = 0

    def __post_init__(self) -> None:
        if not self.repetition_penalty > 0:
            raise InputError(f"the model's repetition_penalty must be above 0, not {self.repetition_penalty}")

    def __bool__(self) -> bool:
        return self != NO_CONSTRAINTS

    def apply(self, scores: np.ndarray, prompt: Sequence[int], new: Sequence[int], end_ids: Collection[int]) -> None:
        """Changes one sequence's scores, [vocabulary], in place."""
        penalize(scores, np.array([*prompt, *new], int), self.repetition_penalty)
        scores[self.forbidden(prompt, new, end_ids)] = -np.inf

    def forbidden(self, prompt: Sequence[int], new: Sequence[int], end_ids: Collection[int]) -> np.ndarray:
        """The tokens that may not come next."""
        length, size = len(prompt) + len(new), self.no_repeat_ngram_size
        ids = list(end_ids) if length < self.min_length or len(new) < self.min_new_tokens else []
        if 0 < size <= length:
            read = np.array([*prompt, *new], int)
            ngrams = np.lib.stride_tricks.sliding_window_view(read, size)
            is_begun_again = (ngrams[:, :-1] == read[length - size + 1 :]).all(axis=1)
            ids.extend(ngrams[is_begun_again, -1])
        return np.array(ids, int)


NO_CONSTRAINTS = Constraints()
