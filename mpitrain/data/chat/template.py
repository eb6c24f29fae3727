"""The one rendering of a conversation, for training and for use."""

from __future__ import annotations

import contextlib
import datetime
import functools
import json
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from mpitrain.data.chat import tracing
from mpitrain.data.chat.answers import Answers, Tokenised
from mpitrain.data.chat.literal import LiteralText
from mpitrain.data.chat.tracing import NO_MESSAGE, Passage, Tagger, Trace
from mpitrain.data.formats.conversations import (
    REASONING_KEYS,
    Conversation,
    Message,
    answers_of,
    as_conversation,
    text_of,
)
from mpitrain.data.tally import excerpt
from mpitrain.data.vocabulary import HuggingFaceVocabulary, Vocabulary
from mpitrain.errors import InputError

Given = Mapping[str, Any] | Sequence[Mapping[str, Any]]
"""A record in any form that `prepare --chat` reads, or a list of messages."""
Note = Callable[[str, str], None]
MARKUP = re.compile(r"</?[\w|/]{1,30}>|\[/?[A-Z_]{1,30}\]")
QUESTION = {"role": "user", "content": "a"}


class ChatExample(NamedTuple):
    ids: list[int]
    trained: np.ndarray
    """Bool [tokens]: which carry loss."""


class ChatTemplate:
    def __init__(self, vocabulary: Vocabulary, now: datetime.datetime | None = None, source: Any = None) -> None:
        """Some templates write the date: give every rank the same `now`. `source` replaces the vocabulary's."""
        source = source or vocabulary.settings.get("chat_template")
        sources = {one.get("name"): one.get("template") for one in source} if isinstance(source, list) else source
        sources = sources if isinstance(sources, dict) else {"default": source}
        if not isinstance(sources.get("default"), str) or not isinstance(vocabulary, HuggingFaceVocabulary):
            raise InputError(
                "this model's tokenizer has no chat template. Name an instruction-tuned model, "
                "or put a template in the model's folder as chat_template.jinja."
            )
        try:
            from mpitrain.data.chat.sandbox import Sandbox
        except ImportError:
            raise InputError("a chat template needs Jinja: pip install 'mpitrain[hf]'") from None
        now = now or datetime.datetime.now()
        self.vocabulary = vocabulary
        self._plain = Sandbox(sources["default"], now)
        self._with_tools = Sandbox(sources["tool_use"], now) if sources.get("tool_use") else self._plain
        self._token_names = {key: value for key, value in vocabulary.settings.items() if key.endswith("_token")}
        self._token_names |= vocabulary.extras.get("special_tokens", {})
        self._whole_ids = vocabulary.special_ids | vocabulary.symbol_ids
        markup = sorted(set(MARKUP.findall(self._plain.source + self._with_tools.source)))
        self._markup = re.compile(f"({'|'.join(map(re.escape, markup)) or '(?!)'})")

    def render(self, given: Given, add_generation_prompt: bool = False, continue_final_message: bool = False) -> str:
        """The text alone, as Transformers gives it. With `continue_final_message`, the last turn is left open."""
        conversation = self._with_arguments(as_conversation(given, for_training=False))
        if not continue_final_message:
            return self._render(conversation, add_generation_prompt)
        *before, last = conversation["messages"]
        end = tracing.tag(0)
        text = self._render(conversation | {"messages": [*before, last | {"content": f"{text_of(last)}{end} "}]})
        text, found, rest = text.partition(end)
        if not found:
            raise InputError("the chat template leaves out the last message, so it cannot be continued")
        return text if rest.startswith(" ") else text.rstrip()

    def encode_prompt(self, given: Given) -> list[int]:
        """All that the model reads before it answers. The template writes any start token itself."""
        conversation, is_hidden = self._renderable(as_conversation(given, for_training=False), as_prompt=True)
        for passage in self._trace(conversation, as_prompt=True).lost:
            # A template may drop the reasoning of earlier answers.
            if passage.is_needed and (passage.key == "tool_calls" or not _in_answer(conversation, passage)):
                raise self._loses(conversation, passage)
        return self._tokenised(self._render(conversation, add_generation_prompt=True), is_hidden).ids

    def examples(self, given: Given, limit: int) -> list[ChatExample] | None:
        """One example; or one for each answer, if the template writes an answer whole only while it is the last.

        None if an example has more than `limit` tokens.
        """
        return self.examples_of(as_conversation(given), limit, note=lambda what, example: None)

    def examples_of(self, conversation: Conversation, limit: int, note: Note) -> list[ChatExample] | None:
        """As `examples`, for what a reader gave. `note` hears of what is left out and does not stop training."""
        conversation, is_hidden = self._renderable(conversation, as_prompt=False)
        messages = conversation["messages"]
        answers = answers_of(conversation)
        text = self._render(conversation)
        if len(text) > limit * self._longest_token:  # Tokenising takes hundreds of bytes for each character.
            return None
        trace = self._trace(conversation)
        abridged = self._abridged_answers(conversation, trace)
        self._note_the_rest(conversation, trace, note)
        if abridged.isdisjoint(answers):
            for index in sorted(abridged):
                first = conversation | {"messages": messages[: index + 1]}
                self._abridged_answers(first, self._trace(first))
            example = self._example(conversation, text, trace, set(answers), is_hidden, limit)
            return example and [example]
        examples = []
        for index in sorted(abridged.union(answers)):
            first = conversation | {"messages": messages[: index + 1]}
            trace = self._trace(first)
            self._abridged_answers(first, trace)
            if index in answers:
                if not (example := self._example(first, self._render(first), trace, {index}, is_hidden, limit)):
                    return None
                examples.append(example)
        return examples

    @cached_property
    def end_of_turn_id(self) -> int | None:
        """The special token that follows an answer, if the template writes one."""
        answer = tracing.tag(0)
        tokens = self._tokenised(self.render([QUESTION, {"role": "assistant", "content": answer}]), is_hidden=False)
        before, found, _ = tokens.text.partition(answer)
        index = tokens.next_visible(len(before + found))
        return tokens.ids[index] if index is not None and tokens.ids[index] in self._whole_ids else None

    @cached_property
    def stop_ids(self) -> frozenset[int]:
        """Any of these ends an answer."""
        end_of_turn = [] if self.end_of_turn_id is None else [self.end_of_turn_id]
        return self.vocabulary.stop_ids.union(end_of_turn)

    @cached_property
    def literal(self) -> LiteralText:
        """It covers the special tokens, and any other added token with which the template frames a turn."""
        framing = self.vocabulary.encode([self.render([QUESTION, {"role": "assistant", "content": "b"}, QUESTION])])[0]
        return LiteralText(self.vocabulary, self.vocabulary.special_ids | self._whole_ids.intersection(framing))

    @cached_property
    def _longest_token(self) -> int:
        return max(map(len, self.vocabulary.tokens))

    def _render(self, conversation: Conversation, add_generation_prompt: bool = False, **marks: Any) -> str:
        variables = {"documents": None, **self._token_names, **conversation["chat_template_kwargs"]}
        variables["messages"] = list(map(_for_template, conversation["messages"]))
        variables["tools"] = conversation["tools"]
        variables["add_generation_prompt"] = add_generation_prompt
        return self._sandbox(conversation).render(variables, **marks)

    def _sandbox(self, conversation: Conversation) -> Any:
        return self._with_tools if conversation["tools"] else self._plain

    def _renderable(self, conversation: Conversation, as_prompt: bool) -> tuple[Conversation, bool]:
        """The conversation as the template is to get it, and whether special tokens had to be hidden in it."""
        conversation = self._with_arguments(conversation)
        hidden = self.literal.hidden(conversation) if self.literal.occurs_in(conversation) else conversation
        if hidden == conversation:
            return conversation, False
        if self.literal.shown(self._render(hidden, as_prompt)) != self._render(conversation, as_prompt):
            raise InputError("a message spells a special token, which this chat template would not keep as text")
        return hidden, True

    def _with_arguments(self, conversation: Conversation) -> Conversation:
        """Gives the arguments of calls the form that the template takes, so that they are encoded once."""
        if not any(message.get("tool_calls") for message in conversation["messages"]):
            return conversation
        convert = self._argument_forms[bool(conversation["tools"])]

        def converted(call: Any) -> Any:
            if not isinstance(call, dict):
                return call
            if "function" in call:
                return call | {"function": converted(call["function"])}
            return call | {"arguments": convert(call["arguments"])} if "arguments" in call else call

        messages = [
            message | {"tool_calls": list(map(converted, message["tool_calls"]))}
            if message.get("tool_calls")
            else message
            for message in conversation["messages"]
        ]
        return conversation | {"messages": messages}

    @cached_property
    def _argument_forms(self) -> list[Callable[[Any], Any]]:
        """Without tools and with them. A template wants text if it fails on an object, or prints it as Python does."""

        def written(sandbox: Any, arguments: Any) -> str:
            call = {"id": "123456789", "type": "function", "function": {"name": "f", "arguments": arguments}}
            messages = [QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}]
            with contextlib.suppress(InputError):
                return sandbox.render({**self._token_names, "messages": messages, "tools": []})
            return ""

        forms: list[Callable[[Any], Any]] = []
        for sandbox in (self._plain, self._with_tools):
            from_object = written(sandbox, {"zq": 1})
            wants_text = '{"zq": 1}' in written(sandbox, '{"zq": 1}') and (not from_object or "{'zq'" in from_object)
            forms.append(_as_text if wants_text else _as_object)
        return forms

    def _trace(self, conversation: Conversation, as_prompt: bool = False, answers_only: bool = False) -> Trace:
        render = functools.partial(self._render, add_generation_prompt=as_prompt)
        return Trace(conversation, Tagger(self._markup, answers_only), render, self._sandbox(conversation).source)

    def _abridged_answers(self, conversation: Conversation, trace: Trace) -> set[int]:
        """The answers before the last message of which the template drops a part. Any other loss is refused."""
        lost = [passage for passage in trace.lost if passage.is_needed]
        for passage in lost:
            if not _in_answer(conversation, passage) or passage.message == len(conversation["messages"]) - 1:
                raise self._loses(conversation, passage)
        return {passage.message for passage in lost}

    def _loses(self, conversation: Conversation, passage: Passage) -> InputError:
        what, key = f"the {passage.key}", passage.key
        if passage.message != NO_MESSAGE:
            role = conversation["messages"][passage.message]["role"]
            what += f" of message {passage.message + 1} ({role})"
            key = role if key == "content" else key
        fix = "Put a template that writes it in the model's folder as chat_template.jinja"
        if key not in ("user", "assistant"):
            fix += f", or leave it out; `prepare --ignore-keys {key}` does"
        return InputError(f"the chat template drops {what}, {excerpt(self.literal.shown(passage.text))}. {fix}.")

    def _note_the_rest(self, conversation: Conversation, trace: Trace, note: Note) -> None:
        if lost := [passage for passage in trace.lost if not passage.is_needed]:
            note("conversations with a tool's description that the template leaves out", excerpt(lost[0].text))
        source = self._sandbox(conversation).source
        for message in conversation["messages"]:
            for key in sorted(message.keys() - tracing.STRUCTURE - set(REASONING_KEYS)):
                if key not in source and not tracing.LABELS.fullmatch(key) and message["role"] != "tool":
                    note(f"messages whose key {key[:30]!r} the template does not read", excerpt(str(message[key])))

    def _tokenised(self, text: str, is_hidden: bool) -> Tokenised:
        return Tokenised(text, *(self.literal.encode if is_hidden else self.vocabulary.encode_with_offsets)(text))

    def _example(
        self, conversation: Conversation, text: str, trace: Trace, answers: Collection[int], is_hidden: bool, limit: int
    ) -> ChatExample | None:
        tokens = self._tokenised(text, is_hidden)
        if len(tokens.ids) > limit:
            return None
        if trace.text != text:  # The template looks at the very ends of some text.
            trace = self._trace(conversation, answers_only=True)
        if trace.text != text:
            raise InputError("the chat template rewrites the answers, so their tokens cannot be told from the rest")
        finder = Answers(trace, tokens, self.stop_ids, self._whole_ids)
        trained = finder.mask(answers, by_blocks=self._sandbox(conversation).has_generation_blocks)
        if not trained.any():
            raise InputError("the chat template leaves out all of the assistant's turns")
        return ChatExample(tokens.ids, trained)


def _in_answer(conversation: Conversation, passage: Passage) -> bool:
    return passage.message != NO_MESSAGE and conversation["messages"][passage.message]["role"] == "assistant"


def _for_template(message: Message) -> Message:
    """Without what says that it carries no loss, and with any reasoning under the keys that Transformers fills."""
    if "weight" in message or not isinstance(message["content"], str):
        message = {key: value for key, value in message.items() if key != "weight"} | {"content": text_of(message)}
    for key in REASONING_KEYS:
        if key in message:
            return {"thinking": message[key], **message, "reasoning_content": message[key]}
    return message


def _as_object(arguments: Any) -> Any:
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(arguments, str) and isinstance(parsed := json.loads(arguments.strip() or "{}"), dict):
            return parsed
    return arguments


def _as_text(arguments: Any) -> Any:
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
