"""A token for each character of a text."""

import json
from collections.abc import Iterable, Sequence

from mpitrain.data.vocabulary.base import Ids, Vocabulary
from mpitrain.errors import InputError


class CharacterVocabulary(Vocabulary):
    kind = "characters"
    start_id = 0
    end_id = 0
    banned_ids = ()

    def __init__(self, model: bytes) -> None:
        self.model = model
        self._characters = ["", *json.loads(model)["characters"]]
        self._ids = {character: index for index, character in enumerate(self._characters)}
        self.size = len(self._characters)

    def encode(self, lines: Sequence[str], threads: int = 1) -> list[list[int]]:
        try:
            return [list(map(self._ids.__getitem__, line)) for line in lines]
        except KeyError as error:
            raise InputError(
                f"the vocabulary lacks the character {error.args[0]!r} (U+{ord(error.args[0]):04X}): it "
                f"has only the {self.size - 1} of the text that it was made from. Take that character out."
            ) from None

    def decode(self, sequences: Iterable[Ids], keep_special: bool = False) -> list[str]:
        return ["".join(map(self._characters.__getitem__, ids)) for ids in sequences]

    @property
    def tokens(self) -> list[str]:
        return self._characters

    @property
    def special_ids(self) -> frozenset[int]:
        return frozenset([self.end_id])

    @property
    def symbol_ids(self) -> frozenset[int]:
        return frozenset()

    def with_symbols(self, symbols: Sequence[str]) -> Vocabulary:
        if longer := [symbol for symbol in symbols if len(symbol) > 1]:
            raise InputError(f"a vocabulary of characters cannot hold the symbol {longer[0]!r}: use unigram or bpe")
        new = [symbol for symbol in symbols if symbol not in self._ids]
        return CharacterVocabulary(json.dumps({"characters": "".join(self._characters + new)}).encode())
