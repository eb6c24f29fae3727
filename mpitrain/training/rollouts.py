"""GRPO's batches: samples of the step's prompts, drawn from the present weights in the training layout.

Each data rank draws and scores the whole groups of its own prompts. One all-reduce then gives every rank a few numbers
for each sample, and no text leaves its replica. Rounding can flip a drawn token, and it follows the samples that are
drawn together; so under `--bitwise` the prompts come in fixed bundles, each of which is drawn and trained apart.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Annotated, NamedTuple, cast

import numpy as np

from mpitrain.batch import Batch, BatchSize, Lengths, micro_batch_edges, offsets_of, piece_count
from mpitrain.comm import Communicator
from mpitrain.data.batches import BatchShard, Position
from mpitrain.data.corpus import Corpus
from mpitrain.data.examples import CORPUS
from mpitrain.data.prompts import Prompt, Prompts
from mpitrain.decode import limits, rewards
from mpitrain.decode.decoder import Decoder
from mpitrain.decode.sampling import Drawer, Sample, Sampler
from mpitrain.decode.tagging import PairTagger
from mpitrain.decode.text import decode_continuation
from mpitrain.kernels import NO_LABEL
from mpitrain.losses.grpo import ADVANTAGE, advantages
from mpitrain.parallel.engine import Engine
from mpitrain.resolve.setup import Setup
from mpitrain.run.progress import NotFiniteError
from mpitrain.run.records import Record
from mpitrain.weights.spec import template_of

SOURCE_ROWS, TARGET_ROWS, TOKENS, IS_TRUNCATED = range(4)
REWARDS = slice(4, None)
Table = Annotated[np.ndarray, "prompts samples 4+rewards"]
"""What every rank learns of every sample, in the columns above."""
SHOWN = 3
CHECKED = 256
"""So many of a corpus's prompts tell whether it has answers."""


class PromptGroup(NamedTuple):
    """A prompt with its samples."""

    corpus: Corpus
    prompt: Prompt
    samples: list[Sample]


def as_batch(samples: Sequence[Sample], advantage: np.ndarray) -> Batch:
    def joined(parts: Sequence[Sequence[int]]) -> np.ndarray:
        return np.fromiter(itertools.chain.from_iterable(parts), np.int32)

    sources = [sample.source for sample in samples]
    inputs = [[*sample.prompt, *sample.written][:-1] for sample in samples]
    labels = [[NO_LABEL] * (len(sample.prompt) - 1) + sample.written for sample in samples]
    rows = np.array(list(map(len, inputs)), int)
    return Batch(
        source=joined(sources),
        source_offsets=offsets_of(list(map(len, sources))),
        inputs=joined(inputs),
        labels=joined(labels),
        target_offsets=offsets_of(rows),
        columns={ADVANTAGE: np.repeat(advantage, rows)},
    )


class Rollouts:
    """A `BatchSource`. Every method that draws is collective over all ranks."""

    needs_weights = True

    def __init__(self, engine: Engine, setup: Setup, has_been_rewarded: bool) -> None:
        """Collective. Once these rewards have applied, a step in which none does is chance, and no fault."""
        self.engine = engine
        self.mesh = engine.mesh
        self.setup = setup
        self.train = setup.config.train
        self.prompts = setup.batches()
        self.first = self.prompts.first
        self.vocabulary = setup.vocabulary
        self.decoder = Decoder(engine)
        self.rewards = rewards.Rewards(self.train.rewards, engine.comm)
        self.has_been_rewarded = has_been_rewarded
        self.taggers = {
            corpus: PairTagger(self.vocabulary, [corpus.direction], {"prefix": ""})
            for corpus in setup.corpora
            if corpus.traits.translates
        }
        self.end_ids = {self.vocabulary.end_id} if self.taggers else set(setup.spec.stop_ids)
        engine.comm.ask_root(self.check_answers)

    def check_answers(self) -> None:
        """Beside one that has them, a corpus without answers would be sampled for nothing."""
        for corpus in itertools.compress(self.setup.corpora, self.prompts.shares):
            prompts = cast(Prompts, corpus.training_examples(0))
            some = prompts.prompts(np.unique(np.arange(CHECKED) * prompts.count // CHECKED))
            self.rewards.check_answers([prompt.record for prompt in some], f"the training set of {corpus.path}")

    def lengths(self) -> Lengths:
        return self.setup.lengths()

    def epochs(self, position: Position) -> float:
        return self.prompts.epochs(position)

    def take_shard(
        self,
        position: Position,
        token_budget: int,
        micro_batches: int,
        replicas: Communicator | None,
        most_rows: float,
        piece_tokens: int,
    ) -> BatchShard:
        train, mesh = self.train, self.mesh
        count, following = self.prompts.count(position, token_budget, replicas)
        edges = self.dealt(count, train.group_size)
        own = range(*edges[mesh.data.rank : mesh.data.rank + 2])
        first_number, spans = self.prompts.spans_among(position, own)
        sampler = Sampler(train.sample_temperature, seed=train.seed)
        groups = [
            self.group(corpus, prompt, [sampler.key(number, index) for index in range(train.group_size)])
            for number, (corpus, prompt) in enumerate(self.read(spans), first_number)
        ]
        table = self.complete(groups, own, count, train.group_size, sampler)
        total = rewards.total(table[..., REWARDS])
        self.has_been_rewarded |= not np.isnan(total).all()
        if not self.has_been_rewarded:
            raise self.rewards.none_applies("the first batch")
        advantage = advantages(total)

        # Without the KL term, a sample that is no better or worse than its group has no gradient, and needs no pass.
        is_trained = (advantage != 0) | (train.beta > 0)
        rows = table[..., [SOURCE_ROWS, TARGET_ROWS]].astype(np.int64) * is_trained[..., None]
        replica_edges = edges[:: mesh.context.size]
        before = np.vstack([[0, 0], rows.sum(axis=1).cumsum(axis=0)])[replica_edges]
        mine = slice(*replica_edges[mesh.replica : mesh.replica + 2])
        drawn = mesh.context.gather_objects([sample for group in groups for sample in group.samples])
        trained = list(itertools.compress(itertools.chain.from_iterable(drawn), is_trained[mine].ravel()))
        first_source, first_target = before[mesh.replica].tolist()
        batch = as_batch(trained, advantage[mine][is_trained[mine]])
        batch = dataclasses.replace(batch, first_source_index=first_source, first_target_index=first_target)

        if piece_tokens:
            cuts = self.piece_edges(batch, is_trained[mine].sum(axis=1), piece_tokens)
        else:  # The layout's micro-batches are for samples of the greatest length, so shorter ones take fewer.
            fullest = int(np.diff(before.sum(axis=1)).max())
            needed = math.ceil(micro_batches * fullest * mesh.replicas / most_rows)
            parts = max(needed, micro_batches if mesh.pipeline.size > 1 else 1)
            cuts = micro_batch_edges(batch.rows_before, batch.rows_before[-1], 0, 1, parts)
        source_rows, target_rows = before[-1].tolist()
        size = BatchSize(source_rows, target_rows, int(table[..., TOKENS].sum()))
        metrics = self.metrics(table, total) | {"tied_groups": float(np.mean(~advantage.any(axis=1)))}
        return BatchShard([batch.cut(*cut) for cut in itertools.pairwise(cuts)], size, following, metrics)

    def piece_edges(self, batch: Batch, trained: np.ndarray, piece_tokens: int) -> np.ndarray:
        """`trained` counts each prompt's samples in the batch. Replicas with fewer pieces end in empty ones."""
        edges = [0]
        for count in np.add.reduceat(trained, range(0, len(trained), self.bundle(self.train.group_size))):
            bundle = batch.cut(edges[-1], edges[-1] + count)
            pieces = piece_count(len(bundle.labels), count, piece_tokens)
            edges.extend(edges[-1] + micro_batch_edges(bundle.rows_before, bundle.rows_before[-1], 0, 1, pieces)[1:])
        most = np.array([max(len(edges), 2)])
        self.mesh.data.all_reduce(most, "max")
        return np.pad(edges, (0, most[0] - len(edges)), "edge")

    def validate(self, corpus: Corpus, numbers: Sequence[int], check: Callable[[], None]) -> Record:
        """The mean reward of the likeliest completion of these validation prompts, and the first few as `samples`."""
        prompts = cast(Prompts, corpus.validation_examples(0))
        size = self.train.batch_prompts * self.train.group_size
        tables, shown = [], []
        for start in range(0, len(numbers), size):
            check()
            some = np.array(numbers[start : start + size])
            own = range(*self.dealt(len(some), 1)[self.mesh.data.rank : self.mesh.data.rank + 2])
            groups = [self.group(corpus, prompt, keys=[0]) for prompt in prompts.prompts(some[own.start : own.stop])]
            tables.append(self.complete(groups, own, len(some), 1, Sampler(temperature=0), "validation prompt"))
            shown += [
                {"source": group.prompt.record.text, "translation": text, "reference": group.prompt.record.answer or ""}
                for group in groups[: max(SHOWN - start - own.start, 0)]
                for text in self.texts(group)
            ]
        table = np.concatenate(tables)
        scores = self.metrics(table, rewards.total(table[..., REWARDS]))
        if scores["reward"] is None:  # No checkpoint could be the best, and patience would run out.
            raise self.rewards.none_applies(f"the validation set of {corpus.path}")
        samples = self.mesh.data.all_reduce_object(shown, operator.add)
        return {"loss": None, **scores, "prompts": len(numbers), "samples": samples}

    def bundle(self, size: int) -> int:
        """The prompts that stay together, if each has so many samples."""
        return max(self.engine.piece_tokens // (size * self.train.max_new_tokens), 1)

    def dealt(self, prompts: int, size: int) -> np.ndarray:
        """Where each data rank's prompts start, and where the last one's end."""
        bundle, ranks = self.bundle(size), self.mesh.data.size
        return np.minimum(math.ceil(prompts / bundle) * np.arange(ranks + 1) // ranks * bundle, prompts)

    def read(self, spans: np.ndarray) -> list[tuple[Corpus, Prompt]]:
        sources = cast(list[Prompts], self.prompts.sources)
        found = [
            iter(source.prompts(source.numbers(spans[spans[:, CORPUS] == index])))
            for index, source in enumerate(sources)
        ]
        return [(self.setup.corpora[index], next(found[index])) for index in spans[:, CORPUS]]

    def group(self, corpus: Corpus, prompt: Prompt, keys: Sequence[int]) -> PromptGroup:
        source, first = (prompt.tokens, self.taggers[corpus].forced()) if self.taggers else ([], prompt.tokens)
        limit = min(self.train.max_new_tokens, self.setup.config.model.context - len(first) + 1)
        return PromptGroup(corpus, prompt, [Sample(source, first, key, limit, self.end_ids) for key in keys])

    def texts(self, group: PromptGroup) -> list[str]:
        """As `generate` and `translate` give them."""
        tokens = [sample.tokens for sample in group.samples]
        if self.taggers:
            return [text.strip() for text in self.taggers[group.corpus].decode(tokens)]
        if template_of(group.corpus.vocabulary):
            return self.vocabulary.decode(tokens)
        return [decode_continuation(self.vocabulary, ids) for ids in tokens]

    def complete(
        self, groups: Sequence[PromptGroup], own: range, prompts: int, size: int, sampler: Sampler, unit: str = "prompt"
    ) -> Table:
        """Draws and scores this rank's groups of `size` samples, which are the `own` among so many `prompts`."""
        comm = self.engine.comm
        banned_ids = limits.unwanted_ids(self.vocabulary, self.decoder.vocab_size)
        drawer = Drawer(self.decoder, sampler, banned_ids, cache_rows=limits.sampling_rows([self.engine]))
        samples = [sample for group in groups for sample in group.samples]
        with self.engine.timeline.span("sampling"), np.errstate(all="ignore"):
            for batch in drawer.batches(samples, count=self.engine.bitwise * self.bundle(size) * size):
                with comm.working("sampling"):
                    drawer.draw(batch)
        table = np.zeros((prompts, size, REWARDS.start + len(self.rewards.names)))
        with self.engine.timeline.span("rewards"), comm.together():
            if not all(math.isfinite(sample.logprob) for sample in samples):
                raise NotFiniteError("the probabilities that the samples were drawn from are not finite")
            # A reward may not give the same twice, so of the ranks that drew a sample only one scores it.
            if self.mesh.tensor.rank == self.mesh.pipeline.rank == 0:
                for place, group in zip(own, groups, strict=True):
                    table[place] = self.scored(group, unit)
        comm.all_reduce(table)  # Each element is 0 on all ranks but one, so the sum is exact.
        return table

    def scored(self, group: PromptGroup, unit: str) -> np.ndarray:
        ids = [sample.written for sample in group.samples]
        sizes = [
            (len(sample.source), len(sample.prompt) + len(tokens) - 1, len(tokens), sample.end_id is None)
            for sample, tokens in zip(group.samples, ids, strict=True)
        ]
        place = f"{unit} {group.prompt.number + 1:,} of {group.corpus.path.name}"
        return np.hstack([sizes, self.rewards.of(group.prompt.record, place, self.texts(group), ids)])

    def metrics(self, table: Table, total: np.ndarray) -> Record:
        scored = total[~np.isnan(total)]
        names = self.rewards.names
        each = {f"reward/{name}": rewards.mean(table[..., REWARDS][..., index]) for index, name in enumerate(names)}
        return {
            "reward": rewards.mean(total),
            "reward_std": float(scored.std(ddof=1)) if len(scored) > 1 else 0.0,
            **(each if len(names) > 1 else {}),
            "completion_tokens": float(table[..., TOKENS].mean()),
            "truncated": float(table[..., IS_TRUNCATED].mean()),
        }
