"""What drawing a step's samples asks of a rank. Every sample is taken to reach `train.max_new_tokens`."""

from __future__ import annotations

import math
from typing import NamedTuple

from mpitrain.config import Layout
from mpitrain.cost.workload import Stage, Workload
from mpitrain.model.decode_state import DEVICE_CACHE_VALUES, HOST_CACHE_VALUES, MOST_LOGPROBS, TYPICAL_TOKENS

LOGIT_COPIES = 3
"""The parts of the vocabulary are joined on the host."""
SECONDS_A_LOGIT = 5e-9
"""For the host to draw from a whole distribution, as measured on one core of a server's processor."""


class Sampling(NamedTuple):
    prompts: int
    """Those of the data rank that has most."""
    samples: int
    at_once: int
    tokens: int
    """That each sample draws."""
    values: float
    """The decoding state of a finished sample, in the whole model."""
    host_logits: int
    """Those that the host reads for a draw."""

    @property
    def steps(self) -> int:
        return math.ceil(self.samples / self.at_once) * self.tokens


def cache_values(workload: Workload) -> int:
    return DEVICE_CACHE_VALUES if workload.kernels.on_device else HOST_CACHE_VALUES


def sampling_of(workload: Workload, layout: Layout) -> Sampling | None:
    train, lengths = workload.train, workload.lengths
    if not (train and train.samples):
        return None
    prompts = math.ceil(train.batch_prompts / workload.data_ranks(layout))
    samples = prompts * train.group_size
    tokens = min(train.max_new_tokens, round(lengths.target))
    size = workload.model(layout).decode_size
    values = size.per_source_token * lengths.source + size.per_token * lengths.target + size.per_sequence
    expected = values - size.per_token * max(tokens - TYPICAL_TOKENS, 0)
    draws_on_device = workload.kernels.on_device and layout.tp == layout.tiles == 1
    logits = 0 if draws_on_device else workload.config.vocab_size
    at_once = min(samples, cache_values(workload) // max(expected, 1), MOST_LOGPROBS // max(logits, 1))
    return Sampling(prompts, samples, max(int(at_once), 1), tokens, values, logits)


def sampling_bytes(workload: Workload, layout: Layout, stage: Stage) -> int:
    """The decoding states, which outlast the sampling, and the distributions that are drawn from."""
    if not (sampling := sampling_of(workload, layout)):
        return 0
    units = workload.model(layout).units
    own = sum(sum(units[at].decode_size) for chunk in stage.chunks for at in chunk)
    share = own / max(sum(workload.model(layout).decode_size), 1) / layout.tp
    states = share * min(sampling.at_once * sampling.values, max(cache_values(workload), sampling.values))
    if workload.kernels.on_device:
        return int(2 * states * workload.weight_size)  # A full cache doubles.
    logits = LOGIT_COPIES * sampling.at_once * sampling.host_logits
    return int(states * workload.weight_size) + logits * workload.sum_size
