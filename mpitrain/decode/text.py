"""Between a language model's text and its tokens."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

from mpitrain.data.vocabulary import Vocabulary
from mpitrain.errors import InputError


def encode_context(vocabulary: Vocabulary, text: str) -> list[int]:
    """A language model's input, as Transformers tokenizes it. An empty text still needs a token to predict from."""
    tokens = vocabulary.encode([text])[0]
    if tokens and vocabulary.start_id == vocabulary.end_id:
        return tokens
    return [vocabulary.start_id, *tokens]


def check_fits(name: str, tokens: int, window: int) -> None:
    if tokens > window:
        raise InputError(
            f"{name} has {tokens:,} tokens, which is longer than the model's context of {window:,}. "
            "With --truncate the model reads only its end."
        )


@cache
def letter_ids(vocabulary: Vocabulary) -> list[int]:
    """One token that is a plain letter, if there is any."""
    letters = (number for number, token in enumerate(vocabulary.tokens) if len(token) == 1 and token.isalnum())
    return next(([number] for number in letters if vocabulary.decode([[number]])[0].isalnum()), [])


def decode_continuation(vocabulary: Vocabulary, tokens: Sequence[int], keep_special: bool = False) -> str:
    """As it reads after other text. Many tokenizers drop a text's first space, so a letter goes before it."""
    letter = letter_ids(vocabulary)
    return vocabulary.decode([[*letter, *tokens]], keep_special)[0][len(letter) :]
