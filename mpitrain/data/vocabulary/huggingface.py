"""A Hugging Face tokenizer.json."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from mpitrain.data.vocabulary.base import Ids, ImportedVocabulary, Vocabulary, by_id
from mpitrain.errors import InputError

Offsets = list[tuple[int, int]]
"""The characters at which each token starts and stops."""


class HuggingFaceVocabulary(ImportedVocabulary):
    kind = "tokenizers"

    def _open(self) -> None:
        self._tokenizer = self.new_tokenizer()
        self.size = len(self.tokens)

    def new_tokenizer(self) -> Any:
        """It encodes plainly, whatever truncation, padding or dropout it was saved with."""
        tokenizer = _parse(self.model)
        tokenizer.no_truncation()
        tokenizer.no_padding()
        if getattr(tokenizer.model, "dropout", None):
            tokenizer.model.dropout = None
        return tokenizer

    @cached_property
    def added_tokens(self) -> dict[int, Any]:
        return self._tokenizer.get_added_tokens_decoder()

    def encode(self, lines: Sequence[str], threads: int = 1) -> list[list[int]]:
        if threads == 1:  # The batch call takes every core that it can see.
            return [self._tokenizer.encode(line, add_special_tokens=False).ids for line in lines]
        return [found.ids for found in self._tokenizer.encode_batch_fast(list(lines), add_special_tokens=False)]

    def encode_with_offsets(self, text: str) -> tuple[list[int], Offsets]:
        found = self._tokenizer.encode(text, add_special_tokens=False)
        return found.ids, found.offsets

    def decode(self, sequences: Iterable[Ids], keep_special: bool = False) -> list[str]:
        return [
            self._tokenizer.decode(np.asarray(ids).tolist(), skip_special_tokens=not keep_special) for ids in sequences
        ]

    @cached_property
    def tokens(self) -> list[str]:
        return by_id(self._tokenizer.get_vocab())

    @cached_property
    def special_ids(self) -> frozenset[int]:
        return frozenset([self.end_id, *(number for number, token in self.added_tokens.items() if token.special)])

    @cached_property
    def symbol_ids(self) -> frozenset[int]:
        return frozenset(self.added_tokens) - self.special_ids

    def with_symbols(self, symbols: Sequence[str]) -> Vocabulary:
        from tokenizers import AddedToken

        tokenizer = _parse(self.model)
        whole = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
        if not (new := [AddedToken(symbol, normalized=False) for symbol in symbols if symbol not in whole]):
            return self
        tokenizer.add_tokens(new)
        return self._load(tokenizer.to_str().encode(), self._header())


def _parse(model: bytes) -> Any:
    try:
        import tokenizers
    except ImportError:
        raise InputError("this vocabulary needs Hugging Face's tokenizers: pip install 'mpitrain[hf]'") from None
    if not tokenizers.__version__.startswith("0."):
        raise InputError(f"tokenizers {tokenizers.__version__} has another interface: pip install 'tokenizers<1'")
    try:
        return tokenizers.Tokenizer.from_buffer(model)
    except Exception as error:  # The library raises nothing narrower.
        raise InputError(f"cannot read the tokenizer: {error}") from error
