"""A model's chat template: conversations to text and tokens, and which of those tokens are the assistant's."""

from __future__ import annotations

import datetime
import json
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, NoReturn

import numpy as np

from mpitrain.data.characters import shared_length
from mpitrain.data.vocabulary import HuggingFaceVocabulary, Vocabulary
from mpitrain.errors import InputError

Message = Mapping[str, Any]
Tools = Sequence[Any] | None
PLACEHOLDER = "\ue000"
"""Stands in for a turn's text, to show where the template puts it. It is a character for private use."""


class Conversation(NamedTuple):
    ids: list[int]
    trained: np.ndarray
    """Bool [tokens]: which are the assistant's, and so carry loss."""


class ChatTemplate:
    def __init__(self, vocabulary: Vocabulary, now: datetime.datetime | None = None) -> None:
        """Some templates write the date: give every rank the same `now`."""
        source = vocabulary.settings.get("chat_template")
        if isinstance(source, list):
            source = {one.get("name"): one.get("template") for one in source}.get("default")
        if not isinstance(source, str) or not isinstance(vocabulary, HuggingFaceVocabulary):
            raise InputError(
                "this model's tokenizer has no chat template. Name an instruction-tuned model, "
                "or put a template in the model's folder as chat_template.jinja."
            )
        self.vocabulary = vocabulary
        self._template = _compile(source, now or datetime.datetime.now())
        self._token_names = {key: value for key, value in vocabulary.settings.items() if key.endswith("_token")}
        self._token_names |= vocabulary.extras.get("special_tokens", {})

    def render(self, messages: Sequence[Message], add_generation_prompt: bool = False, tools: Tools = None) -> str:
        try:
            return self._template.render(
                messages=messages,
                tools=tools,
                documents=None,
                add_generation_prompt=add_generation_prompt,
                **self._token_names,
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            raise InputError(f"the chat template refuses this conversation: {str(error)[:300]!r}") from None

    def encode_prompt(self, messages: Sequence[Message]) -> list[int]:
        """All that the model reads before it answers. The template writes any start token itself."""
        return self.vocabulary.encode([self.render(messages, add_generation_prompt=True)])[0]

    def encode(self, messages: Sequence[Message], tools: Tools, limit: int) -> Conversation | None:
        """None if it has more than `limit` tokens."""
        text = self.render(messages, tools=tools)
        if len(text) > limit * self._longest_token:  # Tokenising takes hundreds of bytes for each character.
            return None
        ids, offsets = self.vocabulary.encode_with_offsets(text)
        if len(ids) > limit:
            return None
        trained = np.zeros(len(ids), bool)
        for start, stop in self._answers(messages, tools, text):
            first = np.searchsorted(offsets[:, 1], start, side="right")
            trained[first : self._end_of_turn(text, ids, offsets, stop)] = True
        trained[:1] = False  # Nothing comes before it to predict it from.
        return Conversation(ids, trained)

    @cached_property
    def _longest_token(self) -> int:
        return max(map(len, self.vocabulary.tokens))

    @cached_property
    def end_of_turn_id(self) -> int | None:
        """The special token that follows an answer, if the template writes one."""
        text = self.render([{"role": "user", "content": "a"}, {"role": "assistant", "content": PLACEHOLDER}])
        ids, offsets = self.vocabulary.encode_with_offsets(text)
        stop = text.rfind(PLACEHOLDER) + 1
        last = self._end_of_turn(text, ids, offsets, stop) - 1
        return ids[last] if stop and offsets[last, 0] >= stop else None

    @property
    def stop_ids(self) -> frozenset[int]:
        """Any of these ends an answer."""
        end_of_turn = [] if self.end_of_turn_id is None else [self.end_of_turn_id]
        return self.vocabulary.stop_ids.union(end_of_turn)

    def _answers(self, messages: Sequence[Message], tools: Tools, text: str) -> Iterator[tuple[int, int]]:
        """The characters of `text` at which each of the assistant's turns starts and stops.

        A turn is where the text differs from that of the same conversation with a placeholder for that turn. This
        needs no `generation` tags, and holds for templates that trim turns or move the system prompt.
        """
        for index, message in enumerate(messages):
            if message["role"] != "assistant" or message.get("weight") == 0:
                continue
            placeholder = PLACEHOLDER * (text.count(PLACEHOLDER) + 1)
            blanked = [*messages[:index], {"role": "assistant", "content": placeholder}, *messages[index + 1 :]]
            before, found, after = self.render(blanked, tools=tools).partition(placeholder)
            if not found:  # The template leaves this turn out.
                continue
            start = shared_length(before, text)
            stop = len(text) - shared_length(after[::-1], text[start:][::-1])
            # Whatever lies between the prompt and the answer, such as an empty thought, the model must write too.
            prompt = self.render(messages[:index], add_generation_prompt=True, tools=tools) if index else before
            yield min(start, len(prompt)) if text.startswith(prompt) else start, stop

    def _end_of_turn(self, text: str, ids: list[int], offsets: np.ndarray, stop: int) -> int:
        """One past the last token of a turn whose text stops at `stop`, with the special token that closes it."""
        after = int(np.searchsorted(offsets[:, 0], stop))
        if after and offsets[after - 1, 1] > stop and ids[after - 1] in self.vocabulary.special_ids:
            return after
        for index in range(after, len(ids)):
            if text[offsets[index, 0] : offsets[index, 1]].strip():
                closes = ids[index] in self.vocabulary.special_ids or ids[index] in self.vocabulary.symbol_ids
                return index + 1 if closes else after
        return after


def _compile(source: str, now: datetime.datetime) -> Any:
    """In Jinja's sandbox, with the options, filter and functions that Transformers gives a template."""
    try:
        import jinja2.ext
        import jinja2.sandbox
    except ImportError:
        raise InputError("a chat template needs Jinja: pip install 'mpitrain[hf]'") from None

    class GenerationTags(jinja2.ext.Extension):
        """Accepts {% generation %}, and keeps what it encloses."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: Any) -> Any:
            line = next(parser.stream).lineno
            return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)

    def raise_exception(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    def tojson(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, **options)

    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[GenerationTags, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = tojson
    try:
        return environment.from_string(source, {"raise_exception": raise_exception, "strftime_now": now.strftime})
    except (jinja2.TemplateError, RecursionError, SyntaxError) as error:
        raise InputError(f"the model's chat template is not valid Jinja: {error}") from None
