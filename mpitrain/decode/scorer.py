"""The log-probability of given targets after their sources."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from mpitrain.batch import offsets_of
from mpitrain.data.chat import ChatTemplate
from mpitrain.data.round_trip import kinds_of_loss
from mpitrain.decode.ensemble import AnyDecoder
from mpitrain.decode.limits import MOST_TOKENS
from mpitrain.decode.replicas import Pause, batches
from mpitrain.decode.tagging import PairTagger
from mpitrain.decode.text import check_fits, encode_context
from mpitrain.errors import InputError
from mpitrain.parallel.engine import Engine

HOST_TOKENS = 2048
DEVICE_TOKENS = 32768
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
    counted: np.ndarray | slice = slice(None)
    """The labels that are scored."""


def check_positions(engines: Sequence[Engine], example: Example, name: str) -> None:
    tokens = max(len(example.source), len(example.inputs))
    for config in (engine.model.config for engine in engines):
        if config.positions == "learned" and tokens > config.context:
            raise InputError(f"{name} has {tokens:,} tokens, but the model has learned {config.context:,} positions")


class TokenScorer:
    title = "scoring"
    block = 1024

    def __init__(self, decoder: AnyDecoder) -> None:
        self.decoder = decoder
        self.engine = decoder.engines[0]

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
                example = examples[index]
                logprobs = found.logprobs[start:stop][example.counted]
                greedy = bool(found.greedy[start:stop][example.counted].all())
                scores[index] = Score(float(logprobs.sum()), len(logprobs), greedy, example.remarks)
        return [scores[index] for index in range(len(examples))]


class Scorer:
    """Scores a user's items, each of which `examples` turns into tokens."""

    title = TokenScorer.title
    block = TokenScorer.block

    def __init__(self, decoder: AnyDecoder, examples: Callable[[Any, str], list[Example]]) -> None:
        """`examples` takes an item, and its name for a message."""
        self.decoder = decoder
        self.engine = decoder.engines[0]
        self.examples = examples

    def size(self, item: Any) -> int:
        return len(str(item))

    def work(self, numbers: Sequence[int], items: Sequence[Any], pause: Pause) -> list[Score]:
        with self.engine.comm.together():
            by_item = [self.examples(item, f"line {n + 1:,}") for n, item in zip(numbers, items, strict=True)]
        scores = iter(TokenScorer(self.decoder).work(numbers, list(itertools.chain(*by_item)), pause))
        return [summed([next(scores) for _ in examples]) for examples in by_item]


def summed(scores: Sequence[Score]) -> Score:
    return Score(
        logprob=math.fsum(score.logprob for score in scores),
        tokens=sum(score.tokens for score in scores),
        greedy=all(score.greedy for score in scores),
        remarks=list(dict.fromkeys(remark for score in scores for remark in score.remarks)),
    )


def translation_example(engines: Sequence[Engine], tagger: PairTagger, pair: Sequence[str], name: str) -> Example:
    source, target = pair
    [(tags, ids)] = tagger.sources([source])
    forced, labels = tagger.target(target)
    remarks = kinds_of_loss(tagger.vocabulary, [f"{source} {target}"])[0]
    example = Example(tagger.framing.source(tags + ids), forced + labels[:-1], labels, remarks)
    check_positions(engines, example, name)
    context = engines[0].model.config.context
    if max(len(example.source), len(example.inputs)) > context:
        remarks.append(f"exceeded the model's context of {context:,} tokens, but were scored whole")
    return example


def continuation_example(
    context: list[int], continuation: list[int], window: int, name: str, truncate: bool
) -> Example:
    if len(continuation) > window:
        raise InputError(f"{name}: the target has {len(continuation):,} tokens, but the model reads {window:,}")
    inputs = context + continuation[:-1]
    if not truncate:
        check_fits(name, len(inputs), window)
    remarks = [f"exceeded the model's {window:,} tokens, so their start was not read"] if len(inputs) > window else []
    return Example([], inputs[-window:], continuation, remarks)


def text_example(tagger: PairTagger, pair: Sequence[str], window: int, name: str, truncate: bool) -> Example:
    """For a language model, whose context is the source between the two prefixes."""
    source, target = pair
    vocabulary = tagger.vocabulary
    context = encode_context(vocabulary, tagger.direction.prefix + source + tagger.direction.target_prefix)
    example = continuation_example(context, vocabulary.encode([target])[0], window, name, truncate)
    return example._replace(remarks=[*kinds_of_loss(vocabulary, [f"{source} {target}"])[0], *example.remarks])


def chat_examples(template: ChatTemplate, record: Any, window: int, name: str, truncate: bool) -> list[Example]:
    """Those that `prepare` would store, of which the tokens that carry loss are scored."""
    try:
        conversations = template.examples(record, MOST_TOKENS)
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
    if conversations is None:
        raise InputError(f"{name} has more than {MOST_TOKENS:,} tokens")
    examples = []
    for ids, trained in conversations:
        if trained.any():
            first, last = np.flatnonzero(trained)[[0, -1]]
            example = continuation_example(ids[:first], ids[first : last + 1], window, name, truncate)
            examples.append(example._replace(counted=trained[first : last + 1]))
    return examples


def windows(tokens: list[int], window: int) -> list[Example]:
    """Consecutive windows, in which every token but the first is a label once."""
    inputs = tokens[:-1]
    labels = tokens[1:]
    return [Example([], inputs[at : at + window], labels[at : at + window]) for at in range(0, len(labels), window)]
