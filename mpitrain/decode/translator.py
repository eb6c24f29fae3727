"""Translates lines of text, by beam search or by sampling."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from mpitrain.console import Console
from mpitrain.data.direction import Direction
from mpitrain.data.round_trip import kinds_of_loss
from mpitrain.data.vocabulary import Vocabulary
from mpitrain.decode import limits, mbr
from mpitrain.decode.beam import BeamSearch, Hypothesis
from mpitrain.decode.decoder import Decoder
from mpitrain.decode.defaults import ModelDefaults
from mpitrain.decode.ensemble import AnyDecoder
from mpitrain.decode.replicas import Pause, batches, run_everywhere
from mpitrain.decode.sampling import Drawer, Sample, Sampler
from mpitrain.decode.search import Search
from mpitrain.decode.tagging import PairTagger
from mpitrain.errors import InputError
from mpitrain.model.decode_state import MOST_LOGPROBS
from mpitrain.parallel.engine import Engine

HOST_ROWS = 8192
DEVICE_ROWS = 131072
"""Source tokens times the beam in one batch, which is about how many rows its cache grows to."""
HOST_CACHE_VALUES = 1 << 25
"""Small models take more rows, up to this cache, since their steps are so short that Python's share shows."""


class Alternative(NamedTuple):
    text: str
    logprob: float
    score: float


class Translation(NamedTuple):
    hypotheses: list[Alternative]
    """Best first."""
    remarks: list[str]

    @property
    def text(self) -> str:
        return self.hypotheses[0].text

    def as_json(self) -> dict[str, Any]:
        return {"hypotheses": [each._asdict() for each in self.hypotheses]}


class Part(NamedTuple):
    """A line, or as much of it as the model's context holds."""

    line: int
    """Its index among this replica's."""
    source: list[int]
    limit: int
    """The most tokens that its translation may have."""


@cache
def blank_ids(vocabulary: Vocabulary) -> np.ndarray:
    printed = vocabulary.decode([token] for token in range(vocabulary.size))
    return np.union1d([token for token, text in enumerate(printed) if not text.strip()], [vocabulary.end_id])


def count_cut(hypotheses: Sequence[Hypothesis]) -> int:
    return sum(hypothesis.cut for hypothesis in hypotheses)


class Translator:
    title = "translating"
    block = 1024

    def __init__(
        self, decoder: AnyDecoder, tagger: PairTagger, search: Search, window: int, defaults: ModelDefaults
    ) -> None:
        self.decoder = decoder
        self.engine = decoder.engines[0]
        self.tagger = tagger
        self.vocabulary = tagger.vocabulary
        self.search = search
        self.banned_ids = limits.unwanted_ids(self.vocabulary, decoder.vocab_size)
        self.forced_ids = tagger.forced()
        configs = [engine.model.config for engine in decoder.engines]
        self.context = min(config.context for config in configs)
        learned = [config.context for config in configs if config.positions == "learned"]
        self.positions = min(learned, default=limits.MOST_TOKENS) - len(self.forced_ids) + 1
        """How many tokens the decoder can write at all."""
        if self.positions < 1:
            raise InputError(f"the target prefix leaves no room in the model's context of {self.context:,} tokens")
        own_limit = defaults.limit(read=1)
        self.stated_limit = search.max_tokens or (own_limit and max(own_limit - len(self.forced_ids) + 1, 1))
        self.usual_limit = min(2 * window, self.context)
        """A model writes little more than the longest example that it has seen, unless it has fallen into a loop."""

    def size(self, line: str) -> int:
        return len(line)

    def work(self, numbers: Sequence[int], lines: Sequence[str], pause: Pause) -> list[Translation]:
        """A blank line stays blank."""
        with self.engine.comm.together():
            parts = self.parts_of(lines)
        found = self.translate(parts, numbers, pause)
        # A high limit slows every search, so only those that reach the first one are made again with the whole.
        whole = min(self.stated_limit or self.usual_limit, self.positions)
        again = [index for index, part in enumerate(parts) if part.limit < whole and count_cut(found[index])]
        longer = self.translate([parts[index]._replace(limit=whole) for index in again], numbers, lambda _: pause(1))
        for index, hypotheses in zip(again, longer, strict=True):
            if self.stated_limit or count_cut(hypotheses) < count_cut(found[index]):
                found[index] = hypotheses
        by_line: list[list[list[Hypothesis]]] = [[] for _ in lines]
        for part, hypotheses in zip(parts, found, strict=True):
            by_line[part.line].append(hypotheses)
        lost = kinds_of_loss(self.vocabulary, lines)
        return [self.joined(hypotheses, remarks) for hypotheses, remarks in zip(by_line, lost, strict=True)]

    def translate(self, parts: Sequence[Part], numbers: Sequence[int], pause: Pause) -> list[list[Hypothesis]]:
        found: dict[int, list[Hypothesis]] = {}
        budget = self.batch_tokens()
        sampler = self.search.sampler
        for batch in batches(self.engine, [self.cost(part, budget) for part in parts], budget, pause):
            some = [parts[index] for index in batch]
            results = self.sample(some, numbers, sampler) if sampler else self.beam_search(some)
            found |= zip(batch, results, strict=True)
        return [found[index] for index in range(len(parts))]

    def parts_of(self, lines: Sequence[str]) -> list[Part]:
        framing = self.tagger.framing
        indices = [index for index, line in enumerate(lines) if line.strip()]
        parts = []
        for index, (tags, ids) in zip(indices, self.tagger.sources([lines[index] for index in indices]), strict=True):
            room = self.context - len(framing.source(tags))
            if room < 1:
                raise InputError(f"the prefix leaves no room in the model's context of {self.context:,} tokens")
            for start in range(0, len(ids), room):
                source = framing.source(tags + ids[start : start + room])
                limit = self.search.max_tokens or min(2 * len(source) + 16, self.stated_limit or self.positions)
                parts.append(Part(index, source, min(limit, self.positions)))
        return parts

    @property
    def width(self) -> int:
        """Sequences for each source."""
        return (self.search.mbr or self.search.nbest) if self.search.sampler else self.search.beam

    def batch_tokens(self) -> int:
        """The encoder's memory grows with the sources' tokens whatever the beam, so they have a limit of their own."""
        if self.engine.kernels.on_device:
            return DEVICE_ROWS // self.width
        rows = max(HOST_ROWS, limits.cache_rows(self.engine, HOST_CACHE_VALUES))
        return min(HOST_ROWS, rows // self.width)

    def cost(self, part: Part, budget: int) -> int:
        """Its tokens, or more where whole distributions come to the host and so limit a batch's sequences."""
        tokens = len(part.source) if self.search.max_tokens else max(len(part.source), part.limit // 2 - 8)
        tokens += limits.state_rows(self.engine)
        searches_best = len(self.decoder.engines) == 1 and not self.search.constraints
        if self.decoder.draws if self.search.sampler else searches_best:
            return tokens
        return max(tokens, budget * self.width * self.decoder.vocab_size // MOST_LOGPROBS)

    def beam_search(self, parts: Sequence[Part]) -> list[list[Hypothesis]]:
        search = BeamSearch(
            search=self.search,
            forced_ids=self.forced_ids,
            end_id=self.vocabulary.end_id,
            banned_ids=self.banned_ids,
            blank_ids=blank_ids(self.vocabulary),
        )
        return search.run(self.decoder, [part.source for part in parts], np.array([part.limit for part in parts], int))

    def sample(self, parts: Sequence[Part], numbers: Sequence[int], sampler: Sampler) -> list[list[Hypothesis]]:
        def hypothesis(sample: Sample) -> Hypothesis:
            ended = sample.finish == "end"
            length = len(sample.tokens) + 1 if ended else len(sample.tokens)
            score = sample.logprob / self.search.penalty(length, forced=len(self.forced_ids) - 1)
            return Hypothesis(sample.tokens, sample.logprob, score, cut=not ended)

        end_ids = [self.vocabulary.end_id]
        by_part = [
            [
                Sample(part.source, self.forced_ids, sampler.key(numbers[part.line], number), part.limit, end_ids)
                for number in range(self.width)
            ]
            for part in parts
        ]
        drawer = Drawer(self.decoder, sampler, self.banned_ids, self.search.constraints)
        drawer.draw([sample for some in by_part for sample in some])
        return [sorted(map(hypothesis, some), key=lambda each: -each.score) for some in by_part]

    def joined(self, parts: Sequence[Sequence[Hypothesis]], remarks: list[str]) -> Translation:
        """A line's n-th hypothesis joins the n-th of each of its parts."""
        alternatives = []
        for hypotheses in zip(*parts, strict=False):
            texts = self.tagger.decode([each.tokens for each in hypotheses])
            text = " ".join(line for text in texts for line in text.splitlines())  # A byte token may spell a line end.
            logprob = sum(each.logprob for each in hypotheses)
            alternatives.append(Alternative(text.strip(), logprob, sum(each.score for each in hypotheses)))
        if self.search.mbr and alternatives:
            agreement = mbr.mean_chrf([each.text for each in alternatives]).tolist()
            scored = [each._replace(score=score) for each, score in zip(alternatives, agreement, strict=True)]
            order = sorted(range(len(scored)), key=lambda index: -agreement[index])[: self.search.nbest]
            alternatives = [scored[index] for index in order]
            parts = [[hypotheses[index] for index in order] for hypotheses in parts]
        if len(parts) > 1:
            remarks.append(f"exceeded the model's context of {self.context:,} tokens, and were translated in parts")
        if any(hypotheses[0].cut for hypotheses in parts if hypotheses):
            remarks.append("had their translation cut, since the model did not end it; --max-tokens sets the limit")
        return Translation(alternatives or [Alternative("", 0.0, 0.0)], remarks)


def translate_lines(
    engine: Engine,
    vocabulary: Vocabulary,
    window: int,
    direction: Direction,
    lines: Sequence[str],
    beam: int,
    console: Console,
    piece: int = 0,
) -> list[str]:
    """Collective. For validation, where cut translations are usual at first, and not worth a remark."""
    tagger = PairTagger(vocabulary, [direction], {"prefix": ""})  # A corpus stores its validation lines with theirs.
    translator = Translator(Decoder(engine), tagger, Search(beam), window, ModelDefaults())
    return [translation.text for translation in run_everywhere(translator, lines, console, piece)]
