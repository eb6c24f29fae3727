"""Measures kernel rates by training a few of the model's own layers, through the real executor."""

from __future__ import annotations

import contextlib
import dataclasses
import gc
import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from mpitrain.comm import Communicator
from mpitrain.config import Layout, ModelConfig, TrainConfig
from mpitrain.cost import memory
from mpitrain.cost.cluster import KernelRate
from mpitrain.cost.dry_run import KernelCall, call_of, typical_examples
from mpitrain.cost.workload import Workload
from mpitrain.kernels import Adam, Kernels
from mpitrain.model import Transformer
from mpitrain.model.workspace import StepContext
from mpitrain.optim.adamw import Optimizer
from mpitrain.parallel.engine import Engine
from mpitrain.parallel.partition import Lengths

Sample = tuple[KernelCall, float]
RUN_SECONDS = 1.0
"""The most that one micro-batch should take."""
REPEATS = 3
HOST_PARAMETERS, DEVICE_PARAMETERS = 24 << 20, 512 << 20
BYTES_A_PARAMETER = 64
"""Four times its state, which leaves room for activations."""


class TimedKernels:
    """Kernels whose calls are timed. The Python that leads up to a call counts as part of it."""

    def __init__(self, kernels: Kernels) -> None:
        self.kernels = kernels
        self.start()

    def start(self) -> None:
        self.samples: list[Sample] = []
        self.last = time.perf_counter()

    def replay(self, key: Any, work: Callable[[], None]) -> None:
        work()

    def __getattr__(self, name: str) -> Any:
        member = getattr(self.kernels, name)
        if not callable(member) or name in ("empty", "capacity", "download", "synchronize"):
            return member

        def timed(*arguments: Any, **options: Any) -> None:
            member(*arguments, **options)
            self.kernels.synchronize()
            seconds = time.perf_counter() - self.last
            self.samples.append((call_of(name, arguments, self.kernels.download), seconds))
            self.last = time.perf_counter()

        return timed


def halved(config: ModelConfig) -> ModelConfig:
    """With the shapes that one of two tensor ranks has."""
    heads = -(-config.heads // 2)
    return dataclasses.replace(
        config,
        heads=heads,
        kv_heads=int(np.gcd(heads, config.key_heads)) if config.key_heads % 2 else config.key_heads // 2,
        head_width=config.head_size,
        ffn_width=-(-config.ffn_width // 2),
        vocab_size=-(-config.vocab_size // 2),
    )


def specimen(config: ModelConfig, most: int) -> ModelConfig:
    """Of at most so many parameters; and with enough layers to outgrow the caches, if the model does."""

    def with_layers(config: ModelConfig, layers: int) -> ModelConfig:
        encoder, decoder = min(config.encoder_layers, layers), min(config.decoder_layers, layers)
        return dataclasses.replace(config, encoder_layers=encoder, decoder_layers=decoder)

    config = dataclasses.replace(config, vocab_size=min(config.vocab_size, max(most // 3 // config.width, 1)))
    while (size := Transformer(with_layers(config, 1)).parameter_count) > most and config.width > 64:
        config = halved(config)
        if config.width > config.ffn_width:
            config = dataclasses.replace(config, width=config.width // 4 * 2)
    return with_layers(config, max(most // 6 // size, 1))


class Trial:
    """Steps of one model on this rank alone."""

    def __init__(self, engine: Engine, train: TrainConfig) -> None:
        self.engine, self.optimizer, self.chance = engine, Optimizer(engine), np.random.default_rng(0)
        self.optimizer.load([lambda _, box: self.weights([span.stop - span.start for span in box])])
        kernels = engine.kernels
        self.training = StepContext(train, kernels.empty(1, np.uint64), kernels.empty(1, kernels.sum_dtype))
        kernels.upload(self.training.dropout_key, np.ones(1, np.uint64))
        kernels.upload(self.training.loss_scale, np.ones(1))

    def weights(self, shape: list[int]) -> np.ndarray:
        return (self.chance.random(shape, np.float32) - 0.5) / 16

    def step(self, tokens: int, lengths: Lengths) -> list[Sample]:
        watch: Any = self.engine.kernels
        shorter = min(1.0, tokens / lengths.target, self.engine.model.config.context / max(lengths))
        lengths = Lengths(lengths.source * shorter, max(lengths.target * shorter, 1))
        batch = typical_examples(max(1, round(tokens / lengths.target)), lengths)
        for ids in (batch.source, batch.inputs):
            ids[:] = self.chance.integers(self.engine.model.config.vocab_size, size=len(ids))
        watch.start()
        with np.errstate(all="ignore"):
            self.engine.executor.run(batch, 1, self.training)
            self.optimizer.squared_norm()
            self.optimizer.update(Adam(0.0, 0.9, 0.98, 1e-9, 0.0, 1, 1.0))
        packing = sum(seconds for call, seconds in watch.samples if call.kernel == "upload")
        others = (sample for sample in watch.samples if sample[0].kernel != "upload")
        return [(KernelCall("pack", 0, len(batch.source) + len(batch.labels)), packing), *others]

    def samples(self, tokens: int, lengths: Lengths) -> Iterator[Sample]:
        """The largest micro-batch comes first, so that memory is in place for the others."""
        self.step(32, lengths)
        slow = sum(seconds for call, seconds in self.step(32, lengths) if call.flops) / RUN_SECONDS
        tokens = int(min(tokens, max(32 / slow, 32)))
        self.step(tokens, lengths)
        unlike = 16.0 if lengths.target > 64 else 256.0  # tells attention's cost for each pair from that for each row
        sizes = (tokens, lengths), (tokens // 4, lengths), (tokens // 16, lengths)
        for count, shape in (*sizes, (tokens // 4, Lengths(unlike * bool(lengths.source), unlike))):
            steps = [self.step(count, shape) for _ in range(REPEATS + 1)]
            for same in zip(*steps[1:], strict=True):
                yield same[0][0], float(np.median([seconds for _, seconds in same]))


def measured(alone: Communicator, workload: Workload, config: ModelConfig, tokens: int) -> list[Sample]:
    watch: Any = TimedKernels(workload.kernels)
    with contextlib.closing(Engine(alone, config, Layout(), watch, workload.lengths, True)) as engine:
        return list(Trial(engine, workload.train or TrainConfig()).samples(tokens, workload.lengths))


def fitted_rate(samples: list[Sample]) -> KernelRate:
    """Least squares with no term below zero. Long calls count for more, as they do in a step."""
    seconds = np.array([max(seconds, 1e-9) for _, seconds in samples])
    terms = np.array([(1, call.flops, call.size) for call, _ in samples]) / np.sqrt(seconds)[:, None]
    scales = np.maximum(terms.max(axis=0), 1e-300)
    fits = []
    for used in itertools.product((0, 1), repeat=3):
        rate = np.linalg.lstsq(terms / scales * used, np.sqrt(seconds), rcond=1e-9)[0] * used / scales
        if (rate >= 0).all() and (rate[1] > 0 or not terms[:, 1].any()):
            fits.append((float(np.square(terms @ rate - np.sqrt(seconds)).sum()), KernelRate(*(rate + 0.0).tolist())))
    return min(fits)[1]


def kernel_rates(comm: Communicator, workload: Workload, limit: int) -> dict[str, KernelRate]:
    """Collective. All ranks work at once, as they will in training, and the slowest one's rates count."""
    kernels, samples = workload.kernels, defaultdict(list)
    most = min(DEVICE_PARAMETERS if kernels.on_device else HOST_PARAMETERS, limit // BYTES_A_PARAMETER)
    efficient = memory.DEVICE_TOKENS // 4 if kernels.on_device else memory.HOST_TOKENS
    tokens = min(efficient, max(workload.batch_tokens, 64))
    whole = specimen(workload.config, most)
    alone = comm.split(comm.rank)
    for config in (whole, halved(whole)):
        comm.barrier()
        with comm.busy("measuring the kernels"):
            for call, seconds in measured(alone, workload, config, tokens):
                samples[call.kernel].append((call, seconds))
        gc.collect()  # an engine refers to itself, and training needs its memory
    alone.free()
    pace = sum(seconds for _, seconds in samples["matmul"]) / sum(call.flops for call, _ in samples["matmul"])
    rates = {name: fitted_rate(each) for name, each in samples.items()}
    return max(comm.gather_objects((pace, rates)), key=lambda pair: pair[0])[1]
