"""Cuts the list of units into pipeline chunks."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from mpitrain.batch import Lengths
from mpitrain.config import Layout, ModelConfig, TrainConfig
from mpitrain.parallel.dry_run import model_flops


def balanced_cuts(costs: Sequence[float], chunks: int) -> tuple[int, ...]:
    """Cuts into runs that are not empty and whose squared costs have the least sum, which evens them out."""
    totals = np.concatenate([[0], np.cumsum(costs)])
    run = totals[None, :] - totals[:, None]
    penalty = np.where(np.triu(np.ones(run.shape, bool), 1), run**2, np.inf)
    best, choices = penalty[0], []
    for _ in range(chunks - 1):
        joined = best[:, None] + penalty
        best = joined.min(axis=0)
        choices.append(joined.argmin(axis=0))
    cuts = [len(costs)]
    for choice in reversed(choices):
        cuts.append(int(choice[cuts[-1]]))
    return tuple(cuts[:0:-1])


def partition(
    config: ModelConfig, train: TrainConfig | None, layout: Layout, lengths: Lengths, on_device: bool
) -> list[slice]:
    """Each chunk's units. Unless the layout names its cuts, the chunks get near-equal FLOPs in a dry run."""
    cuts = layout.cuts
    if not cuts and layout.chunks > 1:
        # A device makes logits for every row.
        rows = (lengths._replace(loss_share=1.0) if on_device else lengths).rows(examples=1)
        cuts = balanced_cuts((model_flops(config, train, lengths) @ rows).tolist(), layout.chunks)
    return [slice(start, stop) for start, stop in itertools.pairwise([0, *cuts, None])]
