"""From text to the tokens that each kind of model reads."""

from collections.abc import Sequence

from mpitrain.data.vocabulary import Vocabulary


def encode_context(vocabulary: Vocabulary, text: str) -> list[int]:
    """A language model's input, as Transformers tokenizes it. An empty text still needs a token to predict from."""
    tokens = vocabulary.encode([text])[0]
    if tokens and vocabulary.start_id == vocabulary.end_id:
        return tokens
    return [vocabulary.start_id, *tokens]


def decoder_input(vocabulary: Vocabulary, tokens: Sequence[int]) -> list[int]:
    """A translator's."""
    return [vocabulary.start_id, *vocabulary.target_start, *tokens]
