"""Measures kernel rates by training a few of the model's own layers, through the real executor."""

from __future__ import annotations

import contextlib
import dataclasses
import gc
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from mpitrain.batch import Lengths
from mpitrain.comm import Communicator
from mpitrain.config import Layout, ModelConfig, TrainConfig
from mpitrain.cost.cluster import KernelRate
from mpitrain.cost.micro_batches import DEVICE_TOKENS, HOST_TOKENS
from mpitrain.cost.workload import Workload
from mpitrain.kernels import Kernels
from mpitrain.kernels.work import BOOKKEEPING, FUSIONS, KernelCall, describe_call
from mpitrain.model import Transformer
from mpitrain.model.workspace import StepContext
from mpitrain.optim import make_optimizer
from mpitrain.parallel.dry_run import typical_batch
from mpitrain.parallel.engine import Engine

Sample = tuple[KernelCall, float]
RUN_SECONDS = 1.0
"""The most that one micro-batch should take."""
REPEATS = 3
HOST_PARAMETERS, DEVICE_PARAMETERS = 24 << 20, 512 << 20
BYTES_A_PARAMETER = 64
"""Four times its state, which leaves space for activations."""


class TimedKernels:
    """Kernels whose calls are timed. The Python that leads up to a call counts as part of it."""

    def __init__(self, kernels: Kernels) -> None:
        self.kernels = kernels
        self.start()

    def start(self) -> None:
        self.samples: list[Sample] = []
        self.last = time.perf_counter()

    def replay(self, key: Any, work: Callable[[], Any]) -> Any:
        return work()

    def __getattr__(self, name: str) -> Any:
        member = getattr(self.kernels, name)
        if not callable(member) or name in BOOKKEEPING:
            return member
        if name in FUSIONS:
            return partial(getattr(Kernels, name), self)

        def timed(*arguments: Any, **options: Any) -> None:
            member(*arguments, **options)
            self.kernels.synchronize()
            seconds = time.perf_counter() - self.last
            self.samples.append((describe_call(name, (*arguments, *options.values()), self.kernels.download), seconds))
            self.last = time.perf_counter()

        return timed


def halved(config: ModelConfig) -> ModelConfig:
    """With the shapes that one of two tensor ranks has."""
    heads, delta = -(-config.heads // 2), config.delta_shape
    delta_key_heads = -(-delta.key_heads // 2)
    return dataclasses.replace(
        config,
        heads=heads,
        kv_heads=int(np.gcd(heads, config.key_heads)) if config.key_heads % 2 else config.key_heads // 2,
        head_width=config.head_size,
        delta_heads=delta_key_heads * (delta.heads // delta.key_heads),
        delta_key_heads=delta_key_heads,
        ffn_width=-(-config.ffn_width // 2),
        expert_width=-(-config.expert_width // 2),
        shared_expert_width=-(-config.shared_expert_width // 2),
        vocab_size=-(-config.vocab_size // 2),
    )


def specimen(config: ModelConfig, most: int) -> ModelConfig:
    """A model of at most so many parameters, with enough layers to outgrow the caches, if the model does."""

    def with_layers(config: ModelConfig, layers: int) -> ModelConfig:
        encoder, decoder = min(config.encoder_layers, layers), min(config.decoder_layers, layers)
        delta = tuple(range(0, decoder, 2)) if config.delta_layers else ()  # Attention follows each delta net.
        decoder = max(decoder, 2 * len(delta))
        return dataclasses.replace(config, encoder_layers=encoder, decoder_layers=decoder, delta_layers=delta)

    config = dataclasses.replace(config, vocab_size=min(config.vocab_size, max(most // 3 // config.width, 1)))
    config = dataclasses.replace(config, experts=min(config.experts, 2 * config.experts_per_token))
    while (size := Transformer(with_layers(config, 1)).parameter_count) > most and config.width > 64:
        config = halved(config)
        if config.width > (config.expert_size if config.experts else config.ffn_width):
            config = dataclasses.replace(config, width=config.width // 4 * 2)
    return with_layers(config, max(most // 6 // size, 1))


class TimedTraining:
    """Steps of one model on this rank alone."""

    def __init__(self, engine: Engine, timed: TimedKernels, train: TrainConfig) -> None:
        self.engine = engine
        self.timed = timed
        self.random = np.random.default_rng(0)
        self.optimizer = make_optimizer(engine, train)
        self.optimizer.load([lambda _, box: self.weights([span.stop - span.start for span in box])])
        kernels = engine.kernels
        self.context = StepContext(train, kernels.empty(1, np.uint64), kernels.empty(1, kernels.sum_dtype))
        kernels.upload(self.context.dropout_key, np.ones(1, np.uint64))
        kernels.upload(self.context.loss_scale, np.ones(1))

    def weights(self, shape: list[int]) -> np.ndarray:
        return (self.random.random(shape, np.float32) - 0.5) / 16

    def step(self, tokens: int, lengths: Lengths) -> list[Sample]:
        engine, config = self.engine, self.engine.model.config
        shorter = min(1.0, tokens / lengths.target, config.context / max(lengths.source, lengths.target))
        lengths = Lengths(lengths.source * shorter, max(lengths.target * shorter, 1))
        batch = typical_batch(max(1, round(tokens / lengths.target)), lengths)
        for ids in (batch.source, batch.inputs):
            ids[:] = self.random.integers(config.vocab_size, size=len(ids))
        began = time.perf_counter()
        packed = engine.pack(batch, micro_batches=1)
        packing = time.perf_counter() - began
        self.timed.start()
        with np.errstate(all="ignore"):
            engine.forward_backward(packed, self.context)
            engine.finish_gradient_sync()
            engine.all_reduce_metrics_and_gradient_norm()
            self.optimizer.step(lr=0.0, number=1, gradient_scale=1.0)
        packing += sum(seconds for call, seconds in self.timed.samples if call.kernel == "upload")
        others = [sample for sample in self.timed.samples if sample[0].kernel != "upload"]
        return [(KernelCall("pack", 0, len(batch.source) + len(batch.labels)), packing), *others]

    def samples(self, tokens: int, lengths: Lengths) -> Iterator[Sample]:
        """The largest micro-batch comes first, so that memory is in place for the others."""
        self.step(32, lengths)
        slowness = sum(seconds for call, seconds in self.step(32, lengths) if call.flops) / RUN_SECONDS
        tokens = int(min(tokens, max(32 / slowness, 32)))
        self.step(tokens, lengths)
        # Another length tells attention's cost for each pair from that for each row.
        length = 16.0 if lengths.target > 64 else 256.0
        unlike = Lengths(length if lengths.source else 0.0, length)
        for count, shape in (tokens, lengths), (tokens // 4, lengths), (tokens // 16, lengths), (tokens // 4, unlike):
            _, *steps = [self.step(count, shape) for _ in range(REPEATS + 1)]
            for repeats in zip(*steps, strict=True):
                yield repeats[0][0], float(np.median([seconds for _, seconds in repeats]))


def measured(alone: Communicator, workload: Workload, config: ModelConfig, tokens: int) -> list[Sample]:
    """With cross-entropy and AdamW on all weights: a pattern of names may match none of this model's few layers."""
    timed: Any = TimedKernels(workload.kernels)
    plain = {name: getattr(TrainConfig(), name) for name in ("freeze", "lr_scale", "lora_rank", "optimizer", "loss")}
    train = dataclasses.replace(workload.train or TrainConfig(), **plain)
    with contextlib.closing(Engine(alone, config, Layout(), timed, workload.lengths, train)) as engine:
        return list(TimedTraining(engine, timed, train).samples(tokens, workload.lengths))


def fitted_rate(samples: list[Sample]) -> KernelRate:
    """Least squares with no term below zero. Long calls count for more, as they do in a step."""
    from scipy.optimize import nnls  # Here, since it is slow to import and only a calibration needs it.

    seconds = np.array([max(seconds, 1e-9) for _, seconds in samples])
    terms = np.array([(1, call.flops, call.nbytes) for call, _ in samples]) / np.sqrt(seconds)[:, None]
    scales = np.maximum(terms.max(axis=0), 1e-300)
    rate, _ = nnls(terms / scales, np.sqrt(seconds))
    if terms[:, 1].any() and not rate[1]:  # Without a price on FLOPs, a larger model's matmuls would seem free.
        rate[:2], _ = nnls((terms / scales)[:, :2], np.sqrt(seconds))
        rate[2] = 0
    return KernelRate(*(rate / scales).tolist())


def kernel_rates(comm: Communicator, workload: Workload, limit: int) -> dict[str, KernelRate]:
    """Collective. All ranks work at once, as they will in training, and the slowest one's rates count."""
    kernels, samples = workload.kernels, defaultdict(list)
    most = min(DEVICE_PARAMETERS if kernels.on_device else HOST_PARAMETERS, limit // BYTES_A_PARAMETER)
    efficient = DEVICE_TOKENS // 4 if kernels.on_device else HOST_TOKENS
    tokens = min(efficient, max(workload.batch_tokens, 64))
    whole = specimen(workload.config, most)
    alone = comm.split(comm.rank)
    for config in (whole, halved(whole)):
        comm.barrier()
        with comm.working("measuring the kernels"):
            for call, seconds in measured(alone, workload, config, tokens):
                samples[call.kernel].append((call, seconds))
        gc.collect()  # An engine refers to itself, and training needs its memory.
    alone.free()
    pace = sum(seconds for _, seconds in samples["matmul"]) / sum(call.flops for call, _ in samples["matmul"])
    rates = {name: fitted_rate(each) for name, each in samples.items()}
    _, slowest = comm.all_reduce_object((pace, rates), partial(max, key=lambda pair: pair[0]))
    return slowest
