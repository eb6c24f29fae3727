"""The log-probability of given targets after their sources."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from mpitrain.batch import offsets_of
from mpitrain.data.losses import kinds_of_loss
from mpitrain.data.vocabulary import Vocabulary
from mpitrain.decode.ensemble import AnyDecoder
from mpitrain.decode.replicas import Pause, batches
from mpitrain.decode.text import decoder_input, encode_context
from mpitrain.errors import InputError
from mpitrain.parallel.engine import Engine

HOST_TOKENS, DEVICE_TOKENS = 2048, 32768
"""In one batch."""


class Score(NamedTuple):
    logprob: float
    tokens: int
    greedy: bool
    """Whether each token was the likeliest one."""
    remarks: Sequence[str]

    def as_json(self) -> dict[str, Any]:
        return {"logprob": self.logprob, "tokens": self.tokens}


class Example(NamedTuple):
    source: list[int]
    inputs: list[int]
    labels: list[int]
    """What follows each of the last inputs."""
    remarks: Sequence[str] = ()


def check_positions(engines: Sequence[Engine], example: Example, name: str) -> None:
    tokens = max(len(example.source), len(example.inputs))
    for config in (engine.model.config for engine in engines):
        if config.positions == "learned" and tokens > config.context:
            raise InputError(f"{name} has {tokens:,} tokens, but the model has learned {config.context:,} positions")


class TokenScorer:
    title = "scoring"
    block = 1024

    def __init__(self, decoder: AnyDecoder) -> None:
        self.decoder, self.engine = decoder, decoder.engines[0]

    def size(self, example: Example) -> int:
        return len(example.source) + len(example.inputs)

    def work(self, numbers: Sequence[int], examples: Sequence[Example], pause: Pause) -> list[Score]:
        budget = DEVICE_TOKENS if self.engine.kernels.on_device else HOST_TOKENS
        scores = {}
        for batch in batches(self.engine, [self.size(example) for example in examples], budget, pause):
            labels = [examples[index].labels for index in batch]
            self.decoder.begin([examples[index].source for index in batch])
            found = self.decoder.score([examples[index].inputs for index in batch], labels)
            offsets = offsets_of([len(each) for each in labels]).tolist()
            for index, start, stop in zip(batch, offsets, offsets[1:], strict=False):
                logprob = float(found.logprobs[start:stop].sum())
                greedy = bool(found.greedy[start:stop].all())
                scores[index] = Score(logprob, stop - start, greedy, examples[index].remarks)
        return [scores[index] for index in range(len(examples))]


class Scorer:
    """Of pairs of texts."""

    title, block = TokenScorer.title, TokenScorer.block

    def __init__(self, decoder: AnyDecoder, vocabulary: Vocabulary, window: int, prefix: str) -> None:
        self.decoder, self.engine = decoder, decoder.engines[0]
        self.vocabulary, self.window, self.prefix = vocabulary, window, prefix

    def size(self, pair: Sequence[str]) -> int:
        return sum(map(len, pair))

    def work(self, numbers: Sequence[int], pairs: Sequence[Sequence[str]], pause: Pause) -> list[Score]:
        with self.engine.comm.together():
            examples = [
                self.example(self.prefix + source, target, f"line {number + 1:,}")
                for number, (source, target) in zip(numbers, pairs, strict=True)
            ]
        return TokenScorer(self.decoder).work(numbers, examples, pause)

    def example(self, source: str, target: str, name: str) -> Example:
        vocabulary, config = self.vocabulary, self.engine.model.config
        remarks = kinds_of_loss(vocabulary, [f"{source} {target}"])[0]
        if not config.is_encoder_decoder:
            context, continuation = encode_context(vocabulary, source), vocabulary.encode([target])[0]
            example = continuation_example(context, continuation, self.window, name)
            return example._replace(remarks=[*remarks, *example.remarks])
        example = translation_example(vocabulary, source, target)
        check_positions(self.decoder.engines, example, name)
        if max(len(example.source), len(example.inputs)) > config.context:
            remarks.append(f"exceeded the model's context of {config.context:,} tokens, but were scored whole")
        return example._replace(remarks=remarks)


def translation_example(vocabulary: Vocabulary, source: str, target: str) -> Example:
    tokens = vocabulary.encode_targets([target])[0]
    return Example(
        source=vocabulary.framed_source(vocabulary.encode([source])[0]),
        inputs=decoder_input(vocabulary, tokens),
        labels=[*tokens, vocabulary.end_id],
    )


def continuation_example(context: list[int], continuation: list[int], window: int, name: str) -> Example:
    if len(continuation) > window:
        raise InputError(f"{name}: the target has {len(continuation):,} tokens, but the model reads {window:,}")
    inputs = context + continuation[:-1]
    remarks = [f"exceeded the model's {window:,} tokens, so their start was not read"] if len(inputs) > window else []
    return Example([], inputs[-window:], continuation, remarks)


def windows(tokens: list[int], window: int) -> list[Example]:
    """Consecutive windows, in which every token but the first is a label once."""
    inputs, labels = tokens[:-1], tokens[1:]
    return [Example([], inputs[at : at + window], labels[at : at + window]) for at in range(0, len(labels), window)]
