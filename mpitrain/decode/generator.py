"""Continues prompts with a language model, many at a time."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple

from mpitrain.console import Console
from mpitrain.data.chat import ChatTemplate
from mpitrain.data.round_trip import kinds_of_loss
from mpitrain.data.vocabulary import Vocabulary
from mpitrain.decode import limits
from mpitrain.decode.defaults import ModelDefaults
from mpitrain.decode.ensemble import AnyDecoder
from mpitrain.decode.replicas import Pause
from mpitrain.decode.sampling import Drawer, Finish, Sample, Sampler
from mpitrain.decode.text import check_fits, decode_continuation, encode_context
from mpitrain.errors import InputError
from mpitrain.weights.spec import InferenceSpec

Prompt = Any
"""Text; or a conversation, as its messages or as a record that has them."""
BLOCK_SAMPLES = 128
TOKENS_BETWEEN_PAUSES = 64


@dataclass(frozen=True)
class GenerationSettings:
    max_tokens: int | None = None
    """None writes to the end token, within the model's own limit or its window."""
    sampler: Sampler = field(default_factory=Sampler)
    chat: bool = False
    """Takes a prompt of plain text for a user's message."""
    stop: tuple[str, ...] = ()
    samples: int = 1
    truncate: bool = field(default=False, repr=False)
    """It is no part of a job's identity, so that one which met a long prompt can go on with it."""

    def __post_init__(self) -> None:
        limits.check_range("the number of tokens to generate", self.max_tokens or 0, 0, limits.MOST_TOKENS)
        limits.check_range("the number of samples", self.samples, 1, limits.MOST_HYPOTHESES)
        if "" in self.stop:
            raise InputError("a text to stop at cannot be empty")


def check_conversations(items: Sequence[Prompt]) -> None:
    if isinstance(items, Mapping) or any(isinstance(item, Mapping) and "role" in item for item in items):
        raise InputError("this takes a list of prompts or conversations, so put a single conversation in a list")


def as_texts(given: str | Sequence[str] | None) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given or ())


def generation_for(
    defaults: ModelDefaults,
    *,
    max_tokens: int | None = None,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int | None = None,
    chat: bool = False,
    stop: str | Sequence[str] = (),
    samples: int | None = None,
    truncate: bool = False,
) -> GenerationSettings:
    """From a user's options, where None is one that was not given."""
    samples = 1 if samples is None else samples
    sampler = defaults.sampler(temperature, top_k, top_p, seed, must_draw=samples > 1)
    stops = as_texts(stop) or as_texts(defaults.stop_strings)
    return GenerationSettings(max_tokens, sampler, chat, stops, samples, truncate)


class Continuation(NamedTuple):
    text: str
    finish: Finish | None
    tokens: list[int]


class Generation(NamedTuple):
    echo: str
    """The prompt as it was given; or nothing, before a conversation's answer."""
    samples: list[Continuation]
    remarks: list[str]

    @property
    def text(self) -> str:
        return self.samples[0].text

    @property
    def texts(self) -> list[str]:
        """Each sample, after the prompt."""
        return [self.echo + sample.text for sample in self.samples]


class Generator:
    title = "generating"

    def __init__(
        self,
        decoder: AnyDecoder,
        vocabulary: Vocabulary,
        spec: InferenceSpec,
        settings: GenerationSettings,
        defaults: ModelDefaults,
    ) -> None:
        self.decoder = decoder
        self.engine = decoder.engines[0]
        self.vocabulary = vocabulary
        self.spec = spec
        self.settings = settings
        self.defaults = defaults
        self.block = -(-BLOCK_SAMPLES // settings.samples)

    @cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self.vocabulary, source=self.spec.template)

    def size(self, prompt: Prompt) -> int:
        return len(str(prompt))

    def work(self, numbers: Sequence[int], prompts: Sequence[Prompt], pause: Pause) -> list[Generation]:
        with self.engine.comm.together():
            groups = [self.group(number, prompt) for number, prompt in zip(numbers, prompts, strict=True)]
        self.draw_all([sample for group in groups for sample in group], pause)
        return [self.result(prompt, group) for prompt, group in zip(prompts, groups, strict=True)]

    def draw_all(self, samples: Sequence[Sample], pause: Pause) -> None:
        drawer = Drawer(
            decoder=self.decoder,
            sampler=self.settings.sampler,
            banned_ids=limits.unwanted_ids(self.vocabulary, self.decoder.vocab_size),
            constraints=self.defaults.constraints,
            window=self.spec.window,
            cache_rows=limits.sampling_rows(self.decoder.engines),
            stopped=lambda sample: self.before_stop(sample) is not None,
        )
        done = 0
        for batch in drawer.batches(samples, pause):
            self.draw(drawer, batch, partial(pause, done / max(len(samples), 1)))
            done += len(batch)

    def draw(self, drawer: Drawer, samples: list[Sample], pause: Callable[[], None]) -> None:
        """A model that repeats itself writes to the end of its context, which must neither look nor act like a hang."""

        def on_token(tokens: int) -> None:
            advance(tokens)
            # Several replicas draw different numbers of tokens, so they can pause together only between batches.
            if tokens % TOKENS_BETWEEN_PAUSES == 0 and self.engine.mesh.data.size == 1:
                pause()

        most = max((sample.limit for sample in samples), default=0)
        with Console(self.engine.comm.rank == 0).progress("token", most) as advance:
            dataclasses.replace(drawer, on_token=on_token).draw(samples)

    def is_text(self, prompt: Prompt) -> bool:
        return isinstance(prompt, str) and not self.settings.chat

    def group(self, number: int, prompt: Prompt) -> list[Sample]:
        first = self.sample(number, prompt)
        keys = (self.settings.sampler.key(number, index) for index in range(self.settings.samples))
        return [dataclasses.replace(first, key=key, tokens=[]) for key in keys]

    def sample(self, number: int, prompt: Prompt) -> Sample:
        name = f"prompt {number + 1:,}"
        end_ids = set(self.spec.stop_ids)
        if self.is_text(prompt):
            tokens = encode_context(self.vocabulary, prompt)
            continues_text = bool(prompt)
        else:
            conversation = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            end_ids |= self.template.stop_ids
            try:
                tokens = self.template.encode_prompt(conversation)
            except InputError as error:
                raise InputError(f"{name}: {error}") from None
            continues_text = False
        if not self.settings.truncate:
            check_fits(name, len(tokens), self.spec.window)
        key = self.settings.sampler.key(number)
        return Sample((), tokens, key, self.limit(len(tokens)), end_ids, continues_text=continues_text)

    def limit(self, prompt_tokens: int) -> int:
        if self.settings.max_tokens is not None:
            return self.settings.max_tokens
        window = self.spec.window
        room = window if prompt_tokens > window else max(window - prompt_tokens, 1)
        return min(room, self.defaults.limit(prompt_tokens) or room)

    def text_of(self, sample: Sample, count: int | None = None, keep_special: bool = False) -> str:
        """What its first `count` tokens, or all, add to the prompt."""
        if sample.continues_text:
            return decode_continuation(self.vocabulary, sample.tokens[:count], keep_special)
        return self.vocabulary.decode([sample.tokens[:count]], keep_special)[0]

    def before_stop(self, sample: Sample) -> str | None:
        """The text before the first stop, if there is one. A stop may spell special tokens, which the text lacks."""
        if not self.settings.stop:
            return None
        spelt = self.text_of(sample, keep_special=True)
        end = min((spelt.index(stop) for stop in self.settings.stop if stop in spelt), default=None)
        if end is None:
            return None
        count = len(sample.tokens)
        while not spelt[:end].startswith(whole_tokens := self.text_of(sample, count, keep_special=True)):
            count -= 1
        return self.text_of(sample, count) + spelt[len(whole_tokens) : end]

    def continuation(self, sample: Sample) -> Continuation:
        text = self.before_stop(sample)
        return Continuation(self.text_of(sample) if text is None else text, sample.finish, sample.written)

    def result(self, prompt: Prompt, group: Sequence[Sample]) -> Generation:
        window = self.spec.window
        echo = prompt if self.is_text(prompt) else ""
        remarks = kinds_of_loss(self.vocabulary, [echo])[0]
        longest = max(group, key=lambda sample: len(sample.tokens))
        if len(longest.prompt) > window:
            remarks.append(f"had a prompt longer than the model's {window:,} tokens, whose start was not read")
        elif len(longest.prompt) + len(longest.tokens) - 1 > window:
            remarks.append(f"outgrew the model's {window:,} tokens, and went on from the last half of them")
        if longest.finish == "length" and self.settings.max_tokens is None:
            remarks.append("reached the model's own limit before they ended; with --max-tokens they go on")
        return Generation(echo, list(map(self.continuation, group)), remarks)
