"""Rows that neighbouring sequences have in common, such as the prompt of a group's samples, are computed once.

A row's twin is the first row that has the same hidden states. Only twins pass through the model; attention reaches
their keys and values from every sequence that has them, and sums the gradients.
"""

from __future__ import annotations

import itertools

import numpy as np

from mpitrain.batch import Batch
from mpitrain.config import TrainConfig
from mpitrain.model import Transformer


def have_equal_states(model: Transformer, train: TrainConfig) -> bool:
    """Dropout tells equal rows apart. Experts count each row, and other layers than attention need whole sequences."""
    drops = train.dropout or train.attention_dropout or train.activation_dropout or train.lora_dropout
    return not (drops or model.config.experts or model.config.sublayers or model.decode_size.per_sequence)


def twins_of(batch: Batch) -> tuple[np.ndarray | None, np.ndarray | None]:
    """For each source row and each target row; None for a side on which every row is its own."""
    if len(batch.source):
        return _twins(batch.source, batch.source_offsets, whole=True), None
    # A row that carries loss has its own label and weight, so it gets a number that no other has.
    tokens = np.where(batch.labels < 0, batch.inputs, -1 - np.arange(len(batch.labels)))
    return None, _twins(tokens, batch.target_offsets, whole=False)


def _twins(tokens: np.ndarray, offsets: np.ndarray, whole: bool) -> np.ndarray | None:
    """An encoder's rows see all of their sequence, which must therefore be equal as a `whole`."""
    own = np.arange(len(tokens))
    twins = own.copy()
    for (before, start), (_, stop) in itertools.pairwise(itertools.pairwise(offsets.tolist())):
        most = min(start - before, stop - start)
        is_equal = tokens[before : before + most] == tokens[start : start + most]
        common = int(np.logical_and.accumulate(is_equal).sum())
        if not whole or common == start - before == stop - start:
            twins[start : start + common] = twins[before : before + common]
    return None if np.array_equal(twins, own) else twins
