"""Keeps a special token that a message spells as text, so that only the template can open or close a turn.

Before rendering, each such spelling is hidden behind an alias of the same length. Then the two are swapped, for a
tokenizer that reads the aliases as the special tokens and their spellings as plain text.
"""

import json
import re
from collections.abc import Collection, Mapping
from functools import cached_property
from typing import Any

from mpitrain.data.vocabulary import HuggingFaceVocabulary
from mpitrain.data.vocabulary.huggingface import Offsets
from mpitrain.errors import InputError

FIRST_ALIAS = 0xF0000
"""From here on, characters are for private use."""
PADDING = "\ufdd0"
ALIAS = f"[{chr(FIRST_ALIAS)}-{chr(0xFFFFD)}]{PADDING}*"
WITHIN_ANSWERS = re.compile(r"think|thought|reason|tool_call", re.IGNORECASE)
"""The special tokens that a model writes inside its own turn, and that an assistant's message therefore means."""


class LiteralText:
    def __init__(self, vocabulary: HuggingFaceVocabulary, ids: Collection[int]) -> None:
        self._vocabulary = vocabulary
        added = vocabulary.added_tokens
        self._ids = {added[number].content: number for number in sorted(ids) if number in added}
        self._aliases = {
            token: chr(FIRST_ALIAS + index).ljust(len(token), PADDING) for index, token in enumerate(self._ids)
        }
        self._tokens = {alias: token for token, alias in self._aliases.items()}
        spellings = "|".join(map(re.escape, sorted(self._ids, key=len, reverse=True))) or "(?!)"
        self.spelling = re.compile(spellings)
        self._to_json = json.JSONEncoder(default=str).encode
        self._in_json = re.compile("|".join(re.escape(json.dumps(token)[1:-1]) for token in self._ids) or "(?!)")
        self._either = re.compile(f"{spellings}|{ALIAS}")

    def occurs_in(self, value: Any) -> bool:
        return bool(self._in_json.search(self._to_json(value)))

    def hidden(self, value: Any, in_answer: bool = False) -> Any:
        """A copy of any part of a conversation, with aliases in place of the special tokens."""
        if isinstance(value, str):
            return self.spelling.sub(self._in_answer if in_answer else self._alias, value)
        if isinstance(value, Mapping):
            in_answer = in_answer or value.get("role") == "assistant"
            return {self.hidden(key): self.hidden(inner, in_answer) for key, inner in value.items()}
        return [self.hidden(inner, in_answer) for inner in value] if isinstance(value, list) else value

    def _alias(self, found: re.Match[str]) -> str:
        return self._aliases[found[0]]

    def _in_answer(self, found: re.Match[str]) -> str:
        return found[0] if WITHIN_ANSWERS.search(found[0]) else self._alias(found)

    def shown(self, text: str) -> str:
        return re.sub(ALIAS, lambda found: self._tokens.get(found[0], found[0]), text)

    def encode(self, text: str) -> tuple[list[int], Offsets]:
        """`text` was rendered from a hidden conversation."""
        swaps = self._aliases | self._tokens
        tokenizer, meant = self._swapping
        found = tokenizer.encode(
            self._either.sub(lambda one: swaps.get(one[0], one[0]), text), add_special_tokens=False
        )
        if forged := set(found.ids).intersection(meant.values()):
            token = self._vocabulary.tokens[min(forged)]
            raise InputError(f"a message holds {token!r}, which this tokenizer can read only as a special token")
        return [meant.get(number, number) for number in found.ids], found.offsets

    @cached_property
    def _swapping(self) -> tuple[Any, dict[int, int]]:
        """The tokenizer, and the id that each alias's id stands for."""
        from tokenizers import AddedToken

        added = self._vocabulary.added_tokens
        tokenizer = self._vocabulary.new_tokenizer()
        tokenizer.add_special_tokens(list(self._ids))
        tokenizer.encode_special_tokens = True
        for token, number in self._ids.items():
            options = {key: getattr(added[number], key) for key in ("lstrip", "rstrip", "normalized")}
            tokenizer.add_tokens([AddedToken(self._aliases[token], **options)])
        return tokenizer, {tokenizer.token_to_id(self._aliases[token]): number for token, number in self._ids.items()}
