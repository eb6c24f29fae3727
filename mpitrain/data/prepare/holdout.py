"""`--valid-fraction`: whole documents, drawn evenly from all files; and the tail of each that spans blocks."""

import functools
import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mpitrain.batch import offsets_of
from mpitrain.data.prepare.blocks import RecordBlock, Records
from mpitrain.data.prepare.pool import Series, WorkerPool
from mpitrain.system.hashing import splitmix64, stable_hash

Blocks = Series[RecordBlock]


class Border(NamedTuple):
    """Where the validation text begins."""

    block: int
    characters: int


class HeldOut(NamedTuple):
    """It is the root's."""

    documents_before: np.ndarray
    """For each block, the whole documents in those before it."""
    borders: dict[int, Border]
    """From the first block of a text that gives its tail to the border."""
    is_one_text: bool
    """Whether the draw gave nothing, so that all documents count as one text."""


def is_drawn(fraction: float, first: int, count: int) -> np.ndarray:
    """One of every `1 / fraction` documents. Its place among them is a hash, lest it follow a pattern in the data."""
    numbers = first + np.arange(count)
    strata = np.floor(numbers * fraction)
    starts, stops = (np.ceil(edges / fraction).astype(np.int64) for edges in (strata, strata + 1))
    chance = splitmix64(stable_hash("validation"), strata.astype(np.int64)) / 2.0**64
    return numbers == starts + (chance * (stops - starts)).astype(np.int64)


def _is_kept(fraction: float, first: int, count: int) -> np.ndarray:
    return ~is_drawn(fraction, first, count)


def _measure(block: RecordBlock) -> tuple[int, int, bool, bool]:
    texts = Records(block).texts
    return (
        len(texts) if block.whole else 0,
        sum(map(len, texts)),
        block.opens and not block.closes,
        block.closes and not block.opens,
    )


def choose(pool: WorkerPool, blocks: Blocks, fraction: float) -> HeldOut:
    """Collective."""
    documents, characters, opens, closes = np.fromiter(pool.map("checking", blocks, _measure), (np.int64, 4)).T
    edges = offsets_of(characters)
    texts = list(zip(np.flatnonzero(opens).tolist(), np.flatnonzero(closes).tolist(), strict=True))
    is_one_text = not texts and documents.sum() * fraction < 1
    borders = {}
    for first, last in [(0, len(characters) - 1)] if is_one_text and len(characters) else texts:
        border = edges[first] + max(1, int((1 - fraction) * (edges[last + 1] - edges[first])))
        at = min(int(np.searchsorted(edges, border)) - 1, last)
        borders[first] = Border(at, int(border - edges[at]))
    return HeldOut(offsets_of(documents), borders, bool(is_one_text))


def split(pool: WorkerPool, blocks: Blocks, fraction: float, chosen: HeldOut | None) -> tuple[Blocks, Blocks]:
    """Collective. The blocks of training, and those of validation."""

    def parts(validating: bool) -> Iterator[RecordBlock]:
        assert chosen is not None
        border = Border(0, 0)
        for index, block in enumerate(blocks.items()):
            border = chosen.borders.get(index, border)
            block = replace(block, is_second_reading=validating and (index <= border.block or not chosen.is_one_text))
            if block.whole and not chosen.is_one_text:
                choice = is_drawn if validating else _is_kept
                yield replace(block, chooses=functools.partial(choice, fraction, int(chosen.documents_before[index])))
            elif index == border.block and validating:
                yield replace(block, opens=True, characters=slice(border.characters, sys.maxsize))
            elif index == border.block:
                yield replace(block, closes=True, characters=slice(0, border.characters))
            elif (index > border.block) == validating:
                yield block

    return pool.series(functools.partial(parts, False)), pool.series(functools.partial(parts, True))
