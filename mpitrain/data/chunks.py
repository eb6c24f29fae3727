"""The unit of work in `prepare`, and the cleaning that needs no vocabulary."""

import hashlib
import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from mpitrain.batch import offsets_of
from mpitrain.data.team import Team


@dataclass(frozen=True)
class Chunk:
    """Some whole pairs, some whole documents, or one stretch of a long document."""

    read: Callable[[], list[str]]
    """Gives the sides of all its records in turn."""
    sides: Sequence[str]
    opens: bool = True
    closes: bool = True
    """Whether its text begins, and whether it ends, with a record."""
    repeats: np.ndarray | None = None
    """A packed bit for each record that is not empty: whether it came before."""
    characters: slice | None = None
    """The part that it keeps, if it lies across the border between training and validation text."""

    @property
    def whole(self) -> bool:
        return self.opens and self.closes

    def cleaned(self) -> tuple[list[str], Counter[str]]:
        """The texts that are kept, and the number of records dropped for each reason."""
        texts, dropped = self.read(), Counter[str]()

        def keep(reason: str, kept: np.ndarray) -> list[str]:
            dropped[reason] = len(kept) - int(kept.sum())
            return list(itertools.compress(texts, kept.repeat(len(self.sides)).tolist())) if dropped[reason] else texts

        if self.whole:
            filled = np.fromiter(map(bool, map(str.strip, texts)), bool, len(texts))
            texts = keep("empty", filled.reshape(-1, len(self.sides)).min(axis=1))
        if self.repeats is not None:
            texts = keep("duplicate", np.unpackbits(self.repeats, count=len(texts) // len(self.sides)) == 0)
        if self.characters is not None:
            start, stop = self.characters.start, self.characters.stop
            befores = itertools.accumulate(map(len, texts), initial=0)
            texts = [text[max(start - at, 0) : max(stop - at, 0)] for text, at in zip(texts, befores, strict=False)]
            texts = [text for text in texts if text or not self.whole]
            if start:  # the training part has counted them
                dropped.clear()
        return texts, dropped


def measure(team: Team, chunks: Sequence[Chunk]) -> np.ndarray:
    """Collective. The number of characters that each chunk keeps."""
    return team.table("checking", len(chunks), 1, lambda at: [sum(map(len, chunks[at].cleaned()[0]))])[:, 0]


def hold_out(team: Team, chunks: list[Chunk], fraction: float) -> tuple[list[Chunk], list[Chunk]]:
    """Collective. Cuts off the last `fraction` of the characters."""
    edges = offsets_of(measure(team, chunks)).tolist()
    border = int((1 - fraction) * edges[-1])
    if not border:
        return [], chunks
    at = int(np.searchsorted(edges, border)) - 1
    chunk, inside, size = chunks[at], border - edges[at], edges[at + 1] - edges[at]
    return (
        [*chunks[:at], replace(chunk, closes=True, characters=slice(0, inside))],
        [replace(chunk, opens=True, characters=slice(inside, size)), *chunks[at + 1 :]],
    )


def mark_repeats(team: Team, chunks: Sequence[Chunk]) -> list[Chunk]:
    """Collective. Marks each record that equals an earlier one, judged by a hash of 128 bits."""

    def hashes(at: int) -> np.ndarray:
        texts = chunks[at].cleaned()[0] if chunks[at].whole else []
        records = zip(*[map(str.strip, texts)] * len(chunks[at].sides), strict=True)
        joined = b"".join(hashlib.blake2b("\n".join(one).encode(), digest_size=16).digest() for one in records)
        keys = np.frombuffer(joined, np.uint64).reshape(-1, 2)
        return np.column_stack([keys, np.arange(len(keys), dtype=np.uint64) + np.uint64(at << 32)])

    mine = team.map("finding duplicates", len(chunks), hashes)
    edges = offsets_of([len(rows) for rows in mine.values()])
    rows = np.concatenate([np.empty((0, 3), np.uint64), *mine.values()])
    mine.clear()
    repeated = _repeated(team, rows)
    bits = {at: np.packbits(repeated[edges[i] : edges[i + 1]]) for i, at in enumerate(team.mine(len(chunks)))}
    marks = team.gather(len(chunks), bits)
    return [replace(one, repeats=mark) if one.whole else one for one, mark in zip(chunks, marks, strict=True)]


def _repeated(team: Team, rows: np.ndarray) -> np.ndarray:
    """For rows of two hash words and a place: whether any rank has that hash at an earlier place.

    Each hash is judged by the rank that it points to, so a rank holds only its share of them.
    """
    comm = team.comm
    judges = rows[:, 0] % np.uint64(comm.size)
    asked = [np.flatnonzero(judges == rank) for rank in range(comm.size)]
    most = np.array([max(1, *map(len, asked))])
    comm.all_reduce(most, op="max")
    sent = np.zeros((comm.size, most[0], 3), np.uint64)
    for rank, own in enumerate(asked):
        sent[rank, : len(own)] = rows[own]
    received = np.empty_like(sent)
    comm.all_to_all(received, sent)
    del sent
    received = received.reshape(-1, 3)
    order = np.lexsort(received.T[::-1])
    verdicts = np.zeros(len(order), np.uint8)
    verdicts[order[1:]] = (np.diff(received[order, 0]) == 0) & (np.diff(received[order, 1]) == 0)
    answers, repeated = np.empty_like(verdicts), np.empty(len(rows), bool)
    comm.all_to_all(answers, verdicts)
    for own, answer in zip(asked, answers.reshape(comm.size, -1), strict=True):
        repeated[own] = answer[: len(own)]
    return repeated
