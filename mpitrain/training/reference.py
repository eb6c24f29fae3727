"""The reference: the model that a run starts from, which some losses compare the trained one with.

New adapters leave it whole, so it is the model without them. Otherwise a corpus of preferences is scored once, and the
scores are kept in the run's folder. Only a loss on new samples then needs a second model.
"""

from __future__ import annotations

import contextlib
import hashlib
import itertools
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from mpitrain import storage
from mpitrain.batch import Batch
from mpitrain.data.batches import in_order
from mpitrain.data.examples import Examples
from mpitrain.errors import InputError
from mpitrain.model import PackedBatch
from mpitrain.model.loss import REFERENCE
from mpitrain.parallel.engine import Engine
from mpitrain.resolve.companions import open_reference
from mpitrain.run.files import REFERENCE_SCORES
from mpitrain.stopping.monitor import Stop
from mpitrain.training.start import Start
from mpitrain.weights.tuned import starting_reader

Check = Callable[[], None]
Scores = tuple[np.ndarray, np.ndarray]
"""Each sequence's key, and the sum of its labels' log-probabilities."""
NO_SCORES = np.empty(0, np.uint64), np.empty(0)


def attach_reference(engine: Engine, start: Start, check: Check) -> None:
    """Collective. `check` may raise Stop, and then the next start goes on from there."""
    if not engine.loss.needs_reference or has_only_new_adapters(engine, start):
        return
    if engine.loss.stores_reference:
        engine.reference = stored = StoredReference(engine, start)
        stored.complete(check)
    else:
        engine.reference = partial(
            second_model(engine, start).score_into, REFERENCE, temperature=engine.loss.temperature
        )


def has_only_new_adapters(engine: Engine, start: Start) -> bool:
    base, reference = start.setup.base, start.setup.reference
    only_adapters = all(".lora_" in name for name in engine.model.trained_shapes)
    return only_adapters and base is not None and reference is not None and base["digest"] == reference["digest"]


def second_model(engine: Engine, start: Start) -> Engine:
    config, record = start.setup.config, start.setup.reference
    assert record is not None
    origin = open_reference(engine.comm, config, record, start.trunk or start.folder.path, start.folder.console)
    if origin and not engine.loss.stores_reference:
        start.folder.keep_model(origin.source, record["digest"])
    return engine.frozen_beside(config.model, starting_reader(origin, config.train.seed))


def keys_of(batch: Batch) -> np.ndarray:
    """A hash of each sequence's tokens, so that a score does not depend on where its example is stored."""
    sources, targets = (itertools.pairwise(offsets) for offsets in (batch.source_offsets, batch.target_offsets))
    digests = []
    for (first, last), (start, stop) in zip(sources, targets, strict=True):
        tokens = [
            np.array([last - first]),
            batch.source[first:last],
            batch.inputs[start:stop],
            batch.labels[start:stop],
        ]
        digests.append(hashlib.blake2b(np.concatenate(tokens).astype("<i4").tobytes(), digest_size=8).digest())
    return np.frombuffer(b"".join(digests), "<u8")


def joined(parts: Sequence[Scores]) -> Scores:
    """Sorted by key."""
    keys, sums = map(np.concatenate, zip(NO_SCORES, *parts, strict=True))
    order = np.lexsort([sums, keys])
    return keys[order], sums[order]


class StoredReference:
    """Every rank holds all scores, which take 32 bytes a pair."""

    def __init__(self, engine: Engine, start: Start) -> None:
        """Collective."""
        config, record = start.setup.config, start.setup.reference
        assert record is not None
        self.engine = engine
        self.start = start
        self.path = start.folder.path / REFERENCE_SCORES
        self.is_trained = start.progress.step > 0
        self.identity = record["digest"] or f"seed {config.train.seed}"
        self.scores, self.done = engine.comm.ask_root(self._read)
        """`done` has the examples that are scored of each corpus's splits."""

    def __call__(self, micro_batches: Sequence[PackedBatch]) -> None:
        keys, sums = self.scores
        for part in micro_batches:
            batch = part.host.batch
            column = batch.columns[REFERENCE] = np.zeros(len(batch.labels))
            column[batch.target_offsets[:-1]] = sums[np.searchsorted(keys, keys_of(batch))]

    def _read(self) -> tuple[Scores, dict[str, int]]:
        """A file that no checkpoint belongs to may be from other settings. A damaged one is made again."""
        start = self.start
        path = start.trunk / REFERENCE_SCORES if start.trunk else self.path
        with contextlib.suppress(InputError):
            if start.earlier:
                with storage.open(path, kind="reference", newest_version=1) as file:
                    file.verify()
                    if file.attributes["model"] == self.identity:
                        return (file.read("keys"), file.read("sums")), file.attributes["done"]
        return NO_SCORES, {}

    def complete(self, check: Check) -> None:
        """Collective. Scores what is missing, and never with weights that have been trained."""
        splits = {}
        for corpus in self.start.setup.corpora:
            splits[f"{corpus.digest}/train"] = corpus.training_examples(0)
            splits[f"{corpus.digest}/valid"] = corpus.validation_examples(0)
        missing = {name: split for name, split in splits.items() if self.done.get(name, 0) < split.count}
        if not (missing or self.start.trunk):
            return
        scorer = second_model(self.engine, self.start) if missing and self.is_trained else self.engine
        found: list[Scores] = []
        try:
            for name, split in missing.items():
                self._score(scorer, name, split, found, check)
        except Stop:
            self._save(found)
            raise
        self._save(found)

    def _score(self, scorer: Engine, name: str, split: Examples, found: list[Scores], check: Check) -> None:
        engine, mesh = self.engine, self.engine.mesh
        reports = engine.executor.has_head and mesh.tensor.rank == mesh.context.rank == 0
        done = self.done.get(name, 0)
        batches = in_order(split.spans()[done:], split.examples, self.start.setup.config.train.batch_tokens)
        with self.start.folder.console.progress("the reference's score of pair", split.count, done) as advance:
            for batch in batches:
                check()
                parts = engine.own_micro_batches(batch, engine.layout.micro_batches)
                scorer.score_into(REFERENCE, parts)
                for own in (part.host.batch for part in parts if reports):
                    found.append((keys_of(own), np.add.reduceat(own.columns[REFERENCE], own.target_offsets[:-1])))
                done = self.done[name] = done + len(batch)
                advance(done)

    def _save(self, found: Sequence[Scores]) -> None:
        comm = self.engine.comm
        parts = comm.gather_to_root(joined(found))
        self.scores = comm.ask_root(lambda: joined([self.scores, *(parts or ())]))
        arrays = dict(zip(("keys", "sums"), self.scores, strict=True))
        datasets = {name: (values.shape, values.dtype) for name, values in arrays.items()}
        with storage.create(
            self.path, datasets, comm, {"model": self.identity, "done": self.done}, kind="reference"
        ) as file:
            for name, values in arrays.items():
                file.write(name, values if comm.rank == 0 else values[:0])
