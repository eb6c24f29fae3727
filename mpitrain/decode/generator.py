"""Continues prompts with a language model, many at a time."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from mpitrain.data.chat import ChatTemplate
from mpitrain.data.losses import kinds_of_loss
from mpitrain.data.vocabulary import Vocabulary
from mpitrain.decode import limits
from mpitrain.decode.ensemble import AnyDecoder
from mpitrain.decode.replicas import Pause, batches
from mpitrain.decode.sampling import Finish, Sample, Sampler, draw
from mpitrain.decode.text import encode_context
from mpitrain.errors import InputError

Prompt = str | Sequence[Mapping[str, Any]]
"""Text, or a conversation's messages."""
HOST_CACHE_VALUES, DEVICE_CACHE_VALUES = 1 << 27, 1 << 31
LEAD_IN = 8
"""Tokens of the prompt that are decoded with a continuation, whose first space and character depend on them."""


@dataclass(frozen=True)
class GenerationSettings:
    max_tokens: int = 100
    sampler: Sampler = field(default_factory=Sampler)
    chat: bool = False
    """Takes a prompt of plain text for a user's message."""
    stop: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        limits.check_range("the number of tokens to generate", self.max_tokens, 0, limits.MOST_TOKENS)
        if "" in self.stop:
            raise InputError("a text to stop at cannot be empty")


class Generation(NamedTuple):
    echo: str
    """The prompt as it was given; or nothing, before a conversation's answer."""
    text: str
    finish: Finish | None
    remarks: list[str]


class Generator:
    title = "generating"
    block = 128

    def __init__(self, decoder: AnyDecoder, vocabulary: Vocabulary, window: int, settings: GenerationSettings) -> None:
        self.decoder, self.engine = decoder, decoder.engines[0]
        self.vocabulary, self.window, self.settings = vocabulary, window, settings
        self.banned_ids = limits.unwanted_ids(vocabulary, decoder.vocab_size)

    @cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self.vocabulary)

    def size(self, prompt: Prompt) -> int:
        return len(str(prompt))

    def work(self, numbers: Sequence[int], prompts: Sequence[Prompt], pause: Pause) -> list[Generation]:
        settings = self.settings
        with self.engine.comm.together():
            samples = [self.sample(number, prompt) for number, prompt in zip(numbers, prompts, strict=True)]
        values = DEVICE_CACHE_VALUES if self.engine.kernels.on_device else HOST_CACHE_VALUES
        budget = limits.cache_rows(self.engine, values)
        least = budget * self.decoder.vocab_size // limits.MOST_LOGPROBS
        costs = [max(min(len(sample.prompt) + sample.limit, self.window), least) for sample in samples]
        for batch in batches(self.engine, costs, budget, pause):
            draw(
                self.decoder,
                [samples[index] for index in batch],
                settings.sampler,
                banned_ids=self.banned_ids,
                window=self.window,
                stopped=self.stopped,
            )
        return [self.result(prompt, sample) for prompt, sample in zip(prompts, samples, strict=True)]

    def sample(self, number: int, prompt: Prompt) -> Sample:
        if isinstance(prompt, str) and not self.settings.chat:
            tokens, end_ids = encode_context(self.vocabulary, prompt), self.vocabulary.stop_ids
        else:
            messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            tokens, end_ids = self.template.encode_prompt(messages), self.template.stop_ids
        return Sample((), tokens, self.settings.sampler.key(number), self.settings.max_tokens, end_ids)

    def continuation(self, sample: Sample) -> str:
        lead_in = sample.prompt[-LEAD_IN:]
        before, whole = self.vocabulary.decode([lead_in, [*lead_in, *sample.tokens]])
        return whole[len(os.path.commonprefix([before, whole])) :]  # noqa: RUF071

    def stopped(self, sample: Sample) -> bool:
        if not self.settings.stop:
            return False
        text = self.continuation(sample)
        return any(stop in text for stop in self.settings.stop)

    def result(self, prompt: Prompt, sample: Sample) -> Generation:
        text = self.continuation(sample)
        end = min((text.index(stop) for stop in self.settings.stop if stop in text), default=None)
        echo = prompt if isinstance(prompt, str) and not self.settings.chat else ""
        remarks = kinds_of_loss(self.vocabulary, [prompt if isinstance(prompt, str) else ""])[0]
        if len(sample.prompt) > self.window:
            remarks.append(f"had a prompt longer than the model's {self.window:,} tokens, whose start was not read")
        elif len(sample.prompt) + len(sample.tokens) - 1 > self.window:
            remarks.append(f"outgrew the model's {self.window:,} tokens, and went on from the last half of them")
        return Generation(echo, text[:end], sample.finish, remarks)
