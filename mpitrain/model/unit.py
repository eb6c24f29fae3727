"""A unit is one piece of the model: an embedding, an attention or feed-forward sublayer, the bridge, or the head.

The model is a list of units, each with a forward and a backward pass that is written out. The bridge ends the encoder.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable
from functools import cached_property
from typing import Annotated, Any, NamedTuple

from mpitrain.kernels import Dropout, Float, Kernels
from mpitrain.model.decode_state import DecodeSize, DecodeState
from mpitrain.model.packed_batch import Stack
from mpitrain.model.parameters import Bucket
from mpitrain.model.spec import ModelSpec
from mpitrain.model.workspace import Workspace


class Activations(NamedTuple):
    """What passes from unit to unit, and in the backward pass its gradient."""

    hidden: Annotated[Float, "own_rows width"] = None
    """The hidden states."""
    encoder_output: Annotated[Float, "source_rows width"] = None
    """It lies inside the tensor-parallel region: a rank holds all its rows, and a partial sum of its gradient."""


class Unit(ABC):
    """A unit holds no arrays, so ZeRO, activation checkpointing and pipelines can act on the model from outside."""

    own_buckets: tuple[Bucket, ...] = ()
    """The weights that only this unit uses, which ZeRO-3 fetches ahead: those that train, and those that are frozen."""
    shared: tuple[Bucket, ...] = ()
    """Its other buckets: tables that other units may name too."""
    saves = True
    """Whether the backward pass needs anything from the forward one."""
    needs_backward = True
    """False where this unit and all before it are frozen."""
    replayable = True
    """Whether a pass calls nothing but kernels, so that a CUDA graph can record it."""
    decode_size = DecodeSize()

    def __init__(self, spec: ModelSpec, name: str, stack: Stack, index: int) -> None:
        self.config = spec.config
        self.tensor = spec.tensor
        self.name = name
        self.stack = stack
        # A site tells one dropout mask from all others in the model.
        self.residual_site = 2 * index
        self.inner_site = 2 * index + 1

    @property
    def buckets(self) -> tuple[Bucket, ...]:
        return self.own_buckets + self.shared

    @property
    def logical_buckets(self) -> tuple[Bucket, ...]:
        """With the experts that other ranks hold."""
        return self.buckets

    @cached_property
    def kind(self) -> Hashable:
        """Units of one kind allocate, compute and exchange alike, so the cost model runs only one of them."""
        parameters = tuple((p.view, p.shape, p.frozen) for bucket in self.buckets for p in bucket.parameters)
        return type(self), self.stack, self.needs_backward, parameters, self.variant()

    def variant(self) -> Hashable:
        """Whatever sets this unit's work apart from that of others with the same class and parameters."""
        return None

    def decode_state(self, kernels: Kernels) -> DecodeState | None:
        """What `forward` finds in `work.states` while decoding."""
        return None

    def residual_dropout(self, work: Workspace) -> Dropout | None:
        sequences = work.batch.sequences(self.stack)
        return work.dropout("dropout", self.residual_site, sequences.token_indices[sequences.own])

    @abstractmethod
    def forward(self, work: Workspace, activations: Activations) -> tuple[Activations, Any]:
        """Returns the next activations, and what `backward` needs. Leaves `activations` as it is."""

    @abstractmethod
    def backward(self, work: Workspace, gradient: Activations, saved: Any) -> Activations:
        """Adds to the weights' gradients and returns the input's. May overwrite `gradient`."""
