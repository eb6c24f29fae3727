"""Translates lines of text, spread over the ranks and returned in order."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from mpitrain.console import Console
from mpitrain.data.vocabulary import Vocabulary
from mpitrain.decode.beam import Search
from mpitrain.decode.decoder import Decoder
from mpitrain.errors import InputError
from mpitrain.parallel.engine import Engine

BEAM, LENGTH_PENALTY = 4, 0.6
BATCHES_APART = 8
"""Replicas meet this often, so that a long input does not end in a wait that the watchdog takes for a hang."""
HOST_ROWS, DEVICE_ROWS = 8192, 131072
"""Source tokens times the beam in one batch, which is about how many rows its cache grows to."""
HOST_CACHE_VALUES = 1 << 25
"""Small models take more rows, up to this cache, since their steps are so short that Python's share shows."""


def unwanted_ids(vocabulary: Vocabulary, vocab_size: int) -> np.ndarray:
    """An embedding may have more rows than the vocabulary has tokens."""
    return np.array([*vocabulary.banned_ids, *range(vocabulary.size, vocab_size)], int)


def batches(order: np.ndarray, lengths: np.ndarray, budget: int) -> Iterator[np.ndarray]:
    while len(order):
        count = max(1, int(np.searchsorted(np.cumsum(lengths[order[:budget]]), budget, "right")))
        yield order[:count]
        order = order[count:]


def batch_tokens(engine: Engine, beam: int) -> int:
    """Of the sources. The encoder's memory grows with them whatever the beam, so they have a limit of their own."""
    if engine.kernels.on_device:
        return DEVICE_ROWS // beam
    config = engine.model.config
    rows = HOST_CACHE_VALUES // (2 * config.decoder_layers * config.key_heads * config.head_size)
    return min(HOST_ROWS, max(HOST_ROWS, rows) // beam)


class Translator:
    def __init__(self, engine: Engine, vocabulary: Vocabulary, console: Console) -> None:
        self.engine, self.vocabulary, self.console = engine, vocabulary, console
        self.banned = unwanted_ids(vocabulary, engine.model.config.vocab_size)
        printed = vocabulary.decode([token] for token in range(vocabulary.size))
        self.blank = np.union1d([token for token, text in enumerate(printed) if not text.strip()], [vocabulary.end_id])

    def translate(
        self, lines: Sequence[str], beam: int = BEAM, length_penalty: float = LENGTH_PENALTY, prefix: str = ""
    ) -> list[str]:
        """Collective: every rank gives the same lines, and gets all translations. A blank line stays blank."""
        if beam < 1 or not math.isfinite(length_penalty):
            raise InputError(f"the beam must be 1 or more and the length penalty finite, not {beam}, {length_penalty}")
        vocabulary, config = self.vocabulary, self.engine.model.config
        room = max(config.context - 1, 1)
        numbers = [number for number, line in enumerate(lines) if line.strip()]
        owners, sources = [], []
        for number, ids in zip(numbers, vocabulary.encode([prefix + lines[n] for n in numbers]), strict=True):
            if len(ids) > room:
                self.console.say(f"Line {number + 1} has {len(ids):,} tokens; it is translated in parts of {room:,}.")
            for start in range(0, len(ids), room):
                owners.append(number)
                sources.append([*ids[start : start + room], vocabulary.end_id])
        search = Search(beam, length_penalty, vocabulary.start_id, vocabulary.end_id, self.banned, self.blank)
        parts: list[list[str]] = [[] for _ in lines]
        for number, text in zip(owners, vocabulary.decode(self._search(search, sources)), strict=True):
            parts[number] += text.splitlines()  # a byte token may spell a line end
        return [" ".join(texts).strip() for texts in parts]

    def _search(self, search: Search, sources: list[list[int]]) -> list[list[int]]:
        engine, replicas, decoder = self.engine, self.engine.mesh.data, Decoder(self.engine)
        lengths = np.array([len(source) for source in sources], int)
        limits = 2 * lengths + 16
        if engine.model.config.positions == "learned":
            limits = limits.clip(max=engine.model.config.context)
        mine = np.argsort(-lengths, kind="stable")[replicas.rank :: replicas.size]
        todo = list(batches(mine, lengths, max(1, batch_tokens(engine, search.beam))))
        todo += [mine[:0]] * (max(replicas.gather_objects(len(todo))) - len(todo))
        found: dict[int, list[int]] = {}
        with self.console.progress("translating", len(sources)) as advance:
            for done, batch in enumerate(todo, 1):
                results = search.run(decoder, [sources[index] for index in batch], limits[batch])
                if done % BATCHES_APART == 0:
                    replicas.barrier()
                found |= dict(zip(batch.tolist(), results, strict=True))
                advance(min(len(found) * replicas.size, len(sources)))
        found = {index: result for theirs in replicas.gather_objects(found) for index, result in theirs.items()}
        return [found[index] for index in range(len(sources))]


def translate_lines(
    engine: Engine, vocabulary: Vocabulary, lines: Sequence[str], beam: int, console: Console
) -> list[str]:
    """Collective. For validation, which has the trainer's engine."""
    return Translator(engine, vocabulary, console).translate(lines, beam)
