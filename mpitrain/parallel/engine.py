"""A model spread over ranks, and the calls that a training step is made of."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Annotated, Any, NamedTuple

import numpy as np

from mpitrain.batch import Batch, BatchSize, Lengths, micro_batch_edges, piece_count
from mpitrain.comm import Communicator
from mpitrain.config import Layout, ModelConfig, TrainConfig
from mpitrain.data.examples import UnreadBatch
from mpitrain.errors import InputError
from mpitrain.kernels import Array, Kernels
from mpitrain.losses import loss_of
from mpitrain.model import PackedBatch, Transformer
from mpitrain.model.loss import REFERENCE
from mpitrain.model.output_layer import Hidden
from mpitrain.model.parameters import Shard
from mpitrain.model.workspace import StepContext, Workspace
from mpitrain.parallel.bitwise import BINS, binned, check_covered
from mpitrain.parallel.collator import Collator, HostArena
from mpitrain.parallel.data_parallel import ParameterBuffers
from mpitrain.parallel.executor import Ending, Executor
from mpitrain.parallel.flat_buffers import BucketShard
from mpitrain.parallel.loading import Reader, read_owned
from mpitrain.parallel.mesh import Mesh, check_layout, layout_beside
from mpitrain.parallel.narrow_weights import load_narrow
from mpitrain.parallel.partition import partition
from mpitrain.parallel.twins import have_equal_states


class StepBatch(NamedTuple):
    """This rank's part of one step's batch."""

    micro_batches: list[PackedBatch]
    rows: BatchSize
    """The size of the batch over all ranks."""
    position: Any = None
    """Where in the corpora the next batch starts."""
    metrics: Mapping[str, Any] = {}
    """Its source's own."""

    @property
    def tokens(self) -> int:
        return int(self.rows.labelled)


class Engine:
    def __init__(
        self,
        comm: Communicator,
        config: ModelConfig,
        layout: Layout,
        kernels: Kernels,
        lengths: Lengths,
        training: TrainConfig | None,
        mesh: Mesh | None = None,
    ) -> None:
        """Collective. Without `training` there are no gradients. A `mesh` is that of an engine in the same layout."""
        check_layout(config, layout, comm.size)
        check_covered(training, layout, kernels)
        self.piece_tokens = training.fixed_piece_tokens if training else 0
        self.bitwise = bool(self.piece_tokens)
        kernels.bitwise |= self.bitwise
        self.comm = comm
        self.layout = layout
        self.kernels = kernels
        self.lengths = lengths
        self.training = training
        self.mesh = mesh = mesh or Mesh(comm, layout)
        self.loss = loss_of(config, training or TrainConfig())
        experts = Shard(mesh.expert.rank, layout.ep)
        self.model = Transformer(config, mesh.tensor.rank, layout.tp, layout.tiles, training, self.loss, experts)
        spans = partition(config, training, layout, lengths, kernels.on_device)
        chunks = [self.model.units[span] for span in spans]
        self.buffers = ParameterBuffers(chunks, mesh, kernels, layout, training is not None, self.bitwise)
        self.executor = Executor(self.model, chunks, mesh, self.buffers, kernels, layout)
        self.timeline = self.executor.timeline
        self.collator = Collator(
            arena=HostArena(kernels),
            context=Shard(mesh.context.rank, layout.cp),
            sequence=Shard(mesh.tensor.rank, layout.tp) if layout.sequence_parallel else Shard(),
            metrics=len(self.loss.metrics),
            finds_twins=self.loss.repeats_prompts and have_equal_states(self.model, training or TrainConfig()),
        )
        self.squared_norm = kernels.empty(1, np.float64)
        self.reference: Callable[[Sequence[PackedBatch]], None] = self.score_as_reference
        """Fills the column `REFERENCE`. It must be replaced unless the run started from the base of its adapters."""
        self.teacher: Callable[[Sequence[PackedBatch]], None] | None = None
        """Leaves the notes from which the loss makes the teacher's logits."""

    def close(self) -> None:
        self.mesh.free()

    def load(self, read: Reader, trained: bool = True) -> None:
        """Collective. Reads the weights that are not `trained`, and by default those too."""
        is_narrow = self.buffers.may_narrow and load_narrow(self.buffers, read)
        shards = ([] if is_narrow else self.buffers.untrained_shards) + (self.buffers.trained_shards if trained else [])
        for replicas, held in self.buffers.by_holders(shards):
            with self.comm.together(), self.comm.working("loading the weights"):
                for shard, span, values in read_owned(replicas, held, [read], self.kernels.sum_dtype):
                    self.kernels.upload(shard.weights[shard.local(span)], values[0])
        flats = dict.fromkeys(self.buffers.flat_of[shard.bucket] for shard in shards)
        self.buffers.all_gather_weights(list(flats))

    def frozen_beside(self, config: ModelConfig, read: Reader) -> Engine:
        """Collective. Another model, sharded as this one is, for its micro-batches. Closing this one closes both."""
        layout = layout_beside(self.layout, config)
        frozen = Engine(self.comm, config, layout, self.kernels, self.lengths, training=None, mesh=self.mesh)
        frozen.load(read)
        return frozen

    def pack(self, batch: Batch, micro_batches: int) -> StepBatch:
        """This rank's part of a training batch that every rank has whole. A `DataLoader` reads only that part."""
        parts = map(self.loss.expand, self._own_parts(batch, micro_batches))
        rows = BatchSize(len(batch.source), len(batch.labels), batch.tokens)
        return StepBatch([self.collator.collate(part) for part in parts], rows)

    def _own_parts(self, batch: Batch | UnreadBatch, micro_batches: int) -> list[Batch]:
        rows = batch.rows_before
        pieces = piece_count(batch.target_offsets[-1], len(batch), self.piece_tokens)
        edges = micro_batch_edges(rows, rows[-1], self.mesh.replica, self.mesh.replicas, micro_batches, pieces)
        return [batch.cut(start, stop) for start, stop in itertools.pairwise(edges)]

    # A step, in its order. The optimizer's step comes before the last.

    def forward_backward(self, batch: StepBatch, training: StepContext) -> None:
        """Runs every micro-batch, and starts each gradient's sync as soon as that gradient is complete."""
        if self.loss.needs_reference:
            with self.timeline.span("reference"):
                self.reference(batch.micro_batches)
        if self.teacher:
            with self.timeline.span("teacher"):
                self.teacher(batch.micro_batches)
        self._note_counts(batch.micro_batches)
        if self.buffers.exact:
            self.buffers.exact.begin(pieces=training.config.most_pieces(batch.rows.target))
        self.executor.forward_backward(batch.micro_batches, training)

    def score_as_reference(self, micro_batches: Sequence[PackedBatch]) -> None:
        """Collective. Without its adapters, this model fills the column `REFERENCE` where its head is."""
        self.score_into(REFERENCE, micro_batches, adapts=False, temperature=self.loss.temperature)

    def score_into(
        self, column: str, micro_batches: Sequence[PackedBatch], adapts: bool = True, temperature: float = 1.0
    ) -> None:
        def fill(work: Workspace, hidden: Hidden) -> None:
            logits = self.model.head.logits(work, hidden, temperature)
            work.batch.host.batch.columns[column] = logits.log_probabilities()

        self.executor.score(micro_batches, fill, adapts)

    def _note_counts(self, micro_batches: Sequence[PackedBatch]) -> None:
        counts = np.array([self.loss.count(part.host.batch) for part in micro_batches], np.int64).sum(axis=0)
        if len(counts):
            self.mesh.loaders.all_reduce(counts)
            for part in micro_batches:
                part.host.notes["counts"] = counts

    def finish_gradient_sync(self) -> None:
        with self.timeline.span("gradient sync"):
            self.buffers.finish_gradient_sync()
            self.executor.channel.flush()

    def all_reduce_metrics_and_gradient_norm(self) -> tuple[dict[str, float], float]:
        """The loss's metrics, summed over the batch, and the norm. Every rank gets the same, and so decides alike."""
        with self.timeline.span("gradient norm"):
            if self.buffers.exact:
                metrics = self.executor.metrics
                squared_norm = self.buffers.exact.squared_norm(self.buffers.unique_squares())
            else:
                self.kernels.replay((self, "gradient norm"), self._sum_squares)
                # The one place in a step where the host waits for the device.
                metrics, squared_norm = self.kernels.download_all(self.executor.metrics, self.squared_norm)
            sums = self._totals(np.vstack([self._partial_sums(metrics), squared_norm]))
        return dict(zip(self.loss.metrics, sums[:-1].tolist(), strict=True)), math.sqrt(sums[-1])

    def _partial_sums(self, rows: np.ndarray) -> Annotated[np.ndarray, "columns 1|BINS"]:
        """Each column's sum. Under `--bitwise` it is kept in bins, so that nothing is rounded before `_totals`."""
        if self.bitwise:
            return np.stack([binned(column) for column in rows.T])
        return rows.sum(axis=0, dtype=np.float64)[:, None]

    def _totals(self, partial_sums: Annotated[np.ndarray, "columns 1|BINS"]) -> Annotated[np.ndarray, "columns"]:
        """Collective."""
        self.comm.all_reduce(partial_sums, exact=self.bitwise)
        return partial_sums.sum(axis=1)

    def _sum_squares(self) -> None:
        self.kernels.copy(self.squared_norm, None)
        for shard in self.buffers.trained_shards:
            if shard.unique.start < shard.unique.stop:
                self.kernels.sum_squares(self.squared_norm, shard.gradient[shard.local(shard.unique)])

    def all_gather_weights(self) -> None:
        with self.timeline.span("all-gather weights"):
            self.buffers.all_gather_weights(self.buffers.trained)

    # Between steps

    def mean_loss(self, batches: Iterable[Batch | UnreadBatch], micro_batches: int) -> tuple[float, int]:
        """Nats a token, unsmoothed and without dropout; and the number of tokens."""
        sums, tokens = self._score(batches, micro_batches, self.model.head.score)
        return sums[0] / max(tokens, 1), tokens

    def mean_metrics(self, batches: Iterable[Batch | UnreadBatch], micro_batches: int) -> dict[str, float]:
        """Those that the run's loss names as `validated`, without dropout."""
        loss = self.loss

        def evaluate(work: Workspace, hidden: Hidden) -> None:
            loss.evaluate(self.model.head.logits(work, hidden))

        sums, tokens = self._score(batches, micro_batches, evaluate, loss.needs_reference)
        means = loss.means(dict(zip(loss.metrics, sums, strict=True)), tokens)
        return {name: means[name] for name in loss.validated}

    def own_micro_batches(self, batch: Batch | UnreadBatch, micro_batches: int) -> list[PackedBatch]:
        """For scoring, so the loss does not expand them."""
        return [self.collator.collate(part) for part in self._own_parts(batch, micro_batches)]

    def _score(
        self, batches: Iterable[Batch | UnreadBatch], micro_batches: int, ending: Ending, needs_reference: bool = False
    ) -> tuple[list[float], int]:
        sums = np.zeros((len(self.loss.metrics), BINS if self.bitwise else 1))
        tokens = 0
        for batch in batches:
            parts = self.own_micro_batches(batch, micro_batches)
            if needs_reference:
                self.reference(parts)
            self.executor.score(parts, ending)
            sums += self._partial_sums(self.kernels.download(self.executor.metrics))
            tokens += batch.tokens
        return self._totals(sums).tolist(), tokens

    def weight(self, name: str) -> np.ndarray:
        """Collective. A whole logical weight, as the matmuls see it."""
        return self.assemble(name, lambda shard: [(shard.unique, shard.weights[shard.local(shard.unique)])])

    def gradient(self, name: str) -> np.ndarray:
        """Collective. A whole logical gradient, from the end of the gradient sync until the next backward pass."""
        if self.is_frozen(name):
            raise InputError(f"{name} is frozen, and so has no gradient")
        return self.assemble(name, lambda shard: [(shard.unique, shard.gradient[shard.local(shard.unique)])])

    def is_frozen(self, name: str) -> bool:
        return name in self.model.parameters and self.model.parameters[name].frozen

    def assemble(self, name: str, unique: Callable[[BucketShard], Iterable[tuple[slice, Array]]]) -> np.ndarray:
        """Collective. A logical tensor, from ranges that cover each shard's unique part, and their values."""
        shapes = self.model.shapes
        if name not in shapes:
            raise InputError(f"the model has no parameter {name!r}; its first are {', '.join(list(shapes)[:4])}")
        whole = np.zeros(shapes[name], self.kernels.sum_dtype)
        for shard in self._shards_of(name):
            for span, values in unique(shard):
                for parameter, start, place in shard.bucket.pieces(span):
                    if parameter.name == name:
                        found = self.kernels.download(values[place])
                        whole[parameter.box].flat[start : start + len(found)] = found
        self.comm.all_reduce(whole)  # each element is 0 on all ranks but one, so the sum is exact
        return whole

    def _shards_of(self, name: str) -> Iterator[BucketShard]:
        return (shard for shard in self.buffers.shards if any(each.name == name for each in shard.bucket.parameters))
