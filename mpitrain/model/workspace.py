"""All that a unit is lent for one pass: kernels, the packed batch, weights, memory, and the hooks of parallelism."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Annotated, Any, Protocol

import numpy as np

from mpitrain.config import TrainConfig
from mpitrain.kernels import Accum, Array, Dropout, Float, Index, Kernels
from mpitrain.kernels.arena import Arena
from mpitrain.model.balance import Balance
from mpitrain.model.dispatch import Dispatch, Itinerary, by_expert
from mpitrain.model.packed_batch import PackedBatch, Sequences
from mpitrain.model.parameters import Bucket, Shard, Views
from mpitrain.model.positions import PositionTables


class Lender(Protocol):
    """Lends weights and gradients. Views are valid inside the block only, since ZeRO gathers them for it."""

    def weights(self, bucket: Bucket) -> AbstractContextManager[Views]: ...

    def gradients(self, bucket: Bucket) -> AbstractContextManager[Views]: ...


class Hooks:
    """Where parallelism enters the model. These are one process's, and do nothing; `parallel/` has the collectives.

    The first two are each other's backward pass, as are the last two pairs. "own_rows" are all rows, except under
    sequence parallelism.
    """

    def copy_to_tensor_parallel_region(
        self, x: Annotated[Float, "own_rows width"], sequences: Sequences, arena: Arena, /
    ) -> Annotated[Float, "rows width"]:
        """Nothing to do, or an all-gather under sequence parallelism."""
        return x

    def reduce_from_tensor_parallel_region(
        self, x: Annotated[Float, "rows width"], sequences: Sequences, arena: Arena, /
    ) -> Annotated[Float, "own_rows width"]:
        """An all-reduce of partial sums, or a reduce-scatter under sequence parallelism. It may overwrite `x`."""
        return x

    def all_gather_over_tensor_ranks(self, x: Array, arena: Arena, /) -> Array:
        """Joins the tensor ranks' arrays along the first axis."""
        return x

    def context_shard(self, sequences: Sequences, /) -> Shard:
        return Shard()

    def all_gather_over_context_ranks(
        self, x: Annotated[Accum, "rows/cp columns"], sequences: Sequences, arena: Arena, /
    ) -> Annotated[Accum, "rows columns"]:
        """The rows lie as attention's keys do."""
        return x

    def all_gather_keys_values(
        self, keys_values: Annotated[Float, "rows/cp kv/tp"], sequences: Sequences, arena: Arena, /
    ) -> Annotated[Float, "rows kv/tp"]:
        """From the keys and values of this rank's rows to all that its queries may see."""
        return keys_values

    def reduce_scatter_keys_values(
        self, gradient: Annotated[Float, "rows kv/tp"], sequences: Sequences, arena: Arena, /
    ) -> Annotated[Float, "rows/cp kv/tp"]:
        """From this rank's gradient of all keys and values to all ranks' gradient of its own."""
        return gradient

    def itinerary(self, chosen: np.ndarray, counts: np.ndarray, capacity: int, /) -> Itinerary:
        """How assignments reach the `chosen` experts, which get `counts`. With filler there would be `capacity`."""
        return Itinerary(by_expert(chosen), [Dispatch(slice(None), counts.tolist(), capacity)])

    def rows_to_heads(
        self,
        x: Annotated[Float, "rows/cp width"],
        widths: Sequence[int],
        sequences: Sequences,
        arena: Arena,
        scratch: Arena,
        /,
    ) -> Annotated[Float, "rows width/cp"]:
        """All ranks' rows, as keys lie, of this rank's part of each block of columns. `widths` are the blocks'."""
        return x

    def heads_to_rows(
        self,
        x: Annotated[Float, "rows width/cp"],
        widths: Sequence[int],
        sequences: Sequences,
        arena: Arena,
        scratch: Arena,
        /,
    ) -> Annotated[Float, "rows/cp width"]:
        return x


@dataclass(frozen=True)
class StepContext:
    config: TrainConfig
    dropout_key: Array
    loss_scale: Annotated[Accum, "1"]
    """1 / the step's global token count, times float16's loss scale."""
    balance: Balance | None = None


@contextmanager
def merged(blocks: Sequence[AbstractContextManager[Views]]) -> Iterator[Views]:
    with ExitStack() as stack:
        views: Views = {}
        for block in blocks:
            views |= stack.enter_context(block)
        yield views


@dataclass
class Workspace:
    kernels: Kernels
    buffers: Lender
    hooks: Hooks
    tables: PositionTables
    batch: PackedBatch
    keep: Arena
    """Memory that lasts until this micro-batch's backward pass has ended."""
    scratch: Arena
    """Memory that lasts until the unit returns."""
    training: StepContext | None = None
    deferred: list[Callable[[], None]] | None = None
    """If given, weight gradients are listed here for the schedule to run later."""
    dry_run: bool = False
    """The arrays have shapes but no values, so users' code must not see them."""
    adapts: bool = True
    """Whether LoRA's adapters count. Without them, a forward pass is that of the base model."""
    states: Mapping[str, Any] = field(default_factory=dict)
    """While decoding, each unit's `DecodeState`, by its name."""

    @property
    def operands(self) -> Arena:
        """Memory for the arrays that `weight_gradient` reads."""
        return self.scratch if self.deferred is None else self.keep

    def weights(self, *buckets: Bucket) -> AbstractContextManager[Views]:
        blocks = [self.buffers.weights(bucket) for bucket in buckets]
        return blocks[0] if len(blocks) == 1 else merged(blocks)

    def gradients(self, *buckets: Bucket) -> AbstractContextManager[Views]:
        """A frozen parameter has no gradient, and so is missing from the views."""
        blocks = [self.buffers.gradients(bucket) for bucket in buckets if not bucket.frozen]
        return blocks[0] if len(blocks) == 1 else merged(blocks)

    def weight_gradient(self, buckets: Sequence[Bucket], accumulate: Callable[[Views], None]) -> None:
        """Calls `accumulate` with the buckets' gradients: now, or when a zero-bubble schedule has time."""

        def run() -> None:
            with self.gradients(*buckets) as gradients:
                accumulate(gradients)

        if self.deferred is None:
            run()
        else:
            self.deferred.append(run)

    def dropout(
        self, setting: str, site: int, token_indices: Annotated[Index, "rows"], first_column: int = 0
    ) -> Dropout | None:
        """The mask at a site, with the rate of a `[train]` setting; None if nothing is dropped."""
        if self.training is None or not (rate := getattr(self.training.config, setting)):
            return None
        return Dropout(rate, self.training.dropout_key, site, token_indices, first_column)
