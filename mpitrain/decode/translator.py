"""Translates lines of text, by beam search or by sampling."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from mpitrain.console import Console
from mpitrain.data.losses import kinds_of_loss
from mpitrain.data.vocabulary import Vocabulary
from mpitrain.decode import limits
from mpitrain.decode.beam import BeamSearch, Hypothesis, length_penalty
from mpitrain.decode.decoder import Decoder
from mpitrain.decode.ensemble import AnyDecoder
from mpitrain.decode.replicas import Pause, batches, run_everywhere
from mpitrain.decode.sampling import Sample, Sampler, draw
from mpitrain.decode.search import Search
from mpitrain.decode.text import decoder_input
from mpitrain.errors import InputError
from mpitrain.parallel.engine import Engine

HOST_ROWS, DEVICE_ROWS = 8192, 131072
"""Source tokens times the beam in one batch, which is about how many rows its cache grows to."""
HOST_CACHE_VALUES = 1 << 25
"""Small models take more rows, up to this cache, since their steps are so short that Python's share shows."""


class Candidate(NamedTuple):
    text: str
    logprob: float
    score: float


class Translation(NamedTuple):
    hypotheses: list[Candidate]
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
    """Of the translation's tokens."""


@cache
def blank_ids(vocabulary: Vocabulary) -> np.ndarray:
    printed = vocabulary.decode([token] for token in range(vocabulary.size))
    return np.union1d([token for token, text in enumerate(printed) if not text.strip()], [vocabulary.end_id])


class Translator:
    title = "translating"
    block = 1024

    def __init__(self, decoder: AnyDecoder, vocabulary: Vocabulary, search: Search) -> None:
        self.decoder, self.engine = decoder, decoder.engines[0]
        self.vocabulary, self.search = vocabulary, search
        configs = [engine.model.config for engine in decoder.engines]
        self.banned_ids = limits.unwanted_ids(vocabulary, decoder.vocab_size)
        self.target_prefix = vocabulary.encode_targets([search.target_prefix])[0]
        self.forced_ids = decoder_input(vocabulary, self.target_prefix)
        self.context = min(config.context for config in configs)
        learned = [config.context for config in configs if config.positions == "learned"]
        self.longest_output = min(learned, default=limits.MOST_TOKENS) - len(self.forced_ids) + 1
        self.prefix_tokens = len(vocabulary.encode([search.prefix.rstrip()])[0])
        self.room = max(self.context - len(vocabulary.framed_source([])), 1) - self.prefix_tokens
        """For a part's own tokens."""
        if self.room < 1 or self.longest_output < 1:
            raise InputError(f"the prefix leaves no room in the model's context of {self.context:,} tokens")

    def size(self, line: str) -> int:
        return len(line)

    def work(self, numbers: Sequence[int], lines: Sequence[str], pause: Pause) -> list[Translation]:
        """A blank line stays blank."""
        with self.engine.comm.together():
            parts = self.parts_of(lines)
        found: dict[int, list[Hypothesis]] = {}
        budget, sampler = self.batch_tokens(), self.search.sampler
        for batch in batches(self.engine, [self.cost(part, budget) for part in parts], budget, pause):
            some = [parts[index] for index in batch]
            results = self.sample(some, numbers, sampler) if sampler else self.beam_search(some)
            found |= zip(batch, results, strict=True)
        by_line: list[list[list[Hypothesis]]] = [[] for _ in lines]
        for index, part in enumerate(parts):
            by_line[part.line].append(found[index])
        lost = kinds_of_loss(self.vocabulary, lines)
        return [self.joined(hypotheses, remarks) for hypotheses, remarks in zip(by_line, lost, strict=True)]

    def parts_of(self, lines: Sequence[str]) -> list[Part]:
        vocabulary, skipped = self.vocabulary, self.prefix_tokens
        indices = [index for index, line in enumerate(lines) if line.strip()]
        encoded = vocabulary.encode([self.search.prefix + lines[index] for index in indices])
        parts = []
        for index, ids in zip(indices, encoded, strict=True):
            for start in range(skipped, len(ids), self.room):
                source = vocabulary.framed_source(ids[:skipped] + ids[start : start + self.room])
                limit = self.search.max_tokens or 2 * len(source) + 16
                parts.append(Part(index, source, min(limit, self.longest_output)))
        return parts

    @property
    def width(self) -> int:
        """Sequences for each source."""
        return self.search.nbest if self.search.sampler else self.search.beam

    def batch_tokens(self) -> int:
        """Of the sources. The encoder's memory grows with them whatever the beam, so they have a limit of their own."""
        if self.engine.kernels.on_device:
            return DEVICE_ROWS // self.width
        rows = max(HOST_ROWS, limits.cache_rows(self.engine, HOST_CACHE_VALUES))
        return min(HOST_ROWS, rows // self.width)

    def cost(self, part: Part, budget: int) -> int:
        """Its tokens, or more where whole distributions come to the host and so limit a batch's sequences."""
        if self.search.sampler is None and len(self.decoder.engines) == 1:
            return len(part.source)
        return max(len(part.source), budget * self.width * self.decoder.vocab_size // limits.MOST_LOGPROBS)

    def beam_search(self, parts: Sequence[Part]) -> list[list[Hypothesis]]:
        search = BeamSearch(
            beam=self.search.beam,
            nbest=self.search.nbest,
            length_penalty=self.search.length_penalty,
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
            score = sample.logprob / length_penalty(length, self.search.length_penalty)
            return Hypothesis(sample.tokens, sample.logprob, score, cut=not ended)

        end_ids = [self.vocabulary.end_id]
        by_part = [
            [
                Sample(part.source, self.forced_ids, sampler.key(numbers[part.line], number), part.limit, end_ids)
                for number in range(self.search.nbest)
            ]
            for part in parts
        ]
        samples = [sample for some in by_part for sample in some]
        draw(self.decoder, samples, sampler, self.banned_ids)
        return [sorted(map(hypothesis, some), key=lambda each: -each.score) for some in by_part]

    def joined(self, parts: Sequence[Sequence[Hypothesis]], remarks: list[str]) -> Translation:
        """A line's n-th hypothesis joins the n-th of each of its parts."""
        candidates = []
        for hypotheses in zip(*parts, strict=False):
            texts = self.vocabulary.decode([*self.target_prefix, *each.tokens] for each in hypotheses)
            text = " ".join(line for text in texts for line in text.splitlines())  # A byte token may spell a line end.
            logprob = sum(each.logprob for each in hypotheses)
            candidates.append(Candidate(text.strip(), logprob, sum(each.score for each in hypotheses)))
        if len(parts) > 1:
            remarks.append(f"exceeded the model's context of {self.context:,} tokens, and were translated in parts")
        if any(hypotheses[0].cut for hypotheses in parts if hypotheses):
            remarks.append("had their translation cut at its length limit; --max-tokens sets that limit")
        return Translation(candidates or [Candidate("", 0.0, 0.0)], remarks)


def translate_lines(
    engine: Engine, vocabulary: Vocabulary, lines: Sequence[str], beam: int, console: Console, target_prefix: str = ""
) -> list[str]:
    """Collective. For validation, where cut translations are usual at first, and not worth a remark."""
    translator = Translator(Decoder(engine), vocabulary, Search(beam, target_prefix=target_prefix))
    return [translation.text for translation in run_everywhere(translator, lines, console)]
