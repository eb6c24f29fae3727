"""Weights that are stored in bfloat16 give the bits that they give in float32."""

import ml_dtypes
import numpy as np
import pytest

from mpitrain.batch import Lengths
from mpitrain.config import Layout, TrainConfig
from mpitrain.decode.decoder import Decoder
from mpitrain.kernels.cpu import CpuKernels
from mpitrain.model.workspace import StepContext
from mpitrain.parallel.dry_run import typical_batch
from mpitrain.parallel.engine import Engine
from tests import tiny
from tests.kernels.bench import Bench
from tests.kernels.test_bfloat16 import AVX2_SHAPE


@pytest.fixture(
    scope="module",
    params=[(1, None, False), (3, None, False), (2, None, True), pytest.param((2, AVX2_SHAPE), marks=pytest.mark.slow)],
    ids=["1-thread", "3-threads", "bfloat16", "8-lanes"],
)
def cpu(request):
    return CpuKernels(*request.param)


@pytest.mark.parametrize("rows", [1, 3, 5, 70, 200])
@pytest.mark.parametrize(("inputs", "outputs"), [(2, 1), (2, 40), (7, 9), (64, 100), (1030, 131)])
def test_a_product(cpu, rows, inputs, outputs):
    make = Bench(cpu)
    x, found, expected = make.values(rows, inputs), make.blank(rows, outputs), make.blank(rows, outputs)
    weight, bias = (make.array(make.values(*shape), ml_dtypes.bfloat16) for shape in [(outputs, inputs), (outputs,)])
    cpu.matmul(found, x, weight.T, bias)
    cpu.matmul(expected, x, weight.astype(np.float32).T, bias.astype(np.float32))
    assert np.isfinite(found).all() and (found == expected).all()
    dx, expected_dx = make.blank(rows, inputs), make.blank(rows, inputs)
    cpu.matmul(dx, found, weight)
    cpu.matmul(expected_dx, found, weight.astype(np.float32))
    assert np.isfinite(dx).all() and (dx == expected_dx).all()
    make.check_fences()


def published(parameter, box):
    values = parameter.initial(0, box) + 0.01
    return values.astype(ml_dtypes.bfloat16).astype(np.float32)


def decoded(comm, family, read, narrow, **layout):
    """The type that the weights are held in, and the logits of a prompt and of one more token."""
    kernels, config = CpuKernels(), tiny.model_config(family)
    kernels.reads_bfloat16_weights = narrow
    engine = Engine(comm, config, Layout(**layout), kernels, Lengths(3, 3), training=None)
    engine.load(read)
    decoder = Decoder(engine)
    decoder.begin([[4, 5, 6], [7, 8]] if config.is_encoder_decoder else [[], []])
    logits = np.stack([decoder.logits([[1, 9, 22], [2, 0]]), decoder.logits([[3], [17]])])
    engine.close()
    return engine.buffers.shards[0].weights.dtype, logits


@pytest.mark.parametrize("family", tiny.FAMILIES | tiny.RELATIVES)
def test_a_published_model_stays_narrow_for_inference(comm, family):
    dtype, logits = decoded(comm, family, published, narrow=True, tp=2 if comm.size % 2 == 0 else 1)
    _, expected = decoded(comm, family, published, narrow=False, tp=2 if comm.size % 2 == 0 else 1)
    assert dtype == ml_dtypes.bfloat16 and np.isfinite(logits).all() and (logits == expected).all()


def test_one_tensor_that_bfloat16_cannot_hold_keeps_all_in_float32(comm):
    def merged(parameter, box):
        return published(parameter, box) + np.float32(1e-5) * (parameter.name == "decoder.1.feed_forward.up.weight")

    dtype, logits = decoded(comm, "llama", merged, narrow=True)
    assert dtype == np.float32 and (logits == decoded(comm, "llama", merged, narrow=False)[1]).all()


@pytest.mark.parametrize("family", [*tiny.FAMILIES, "qwen3.5"])
def test_frozen_weights_stay_narrow_in_training(comm, family):
    def stepped(narrow):
        kernels, config, train = CpuKernels(), tiny.model_config(family), TrainConfig(lora_rank=2)
        kernels.reads_bfloat16_weights, lengths = narrow, Lengths(5 if config.is_encoder_decoder else 0, 6)
        engine = Engine(comm, config, Layout(tp=2 if comm.size % 2 == 0 else 1), kernels, lengths, train)
        engine.load(published)
        context = StepContext(train, np.ones(1, np.uint64), np.ones(1, np.float32))
        engine.forward_backward(engine.pack(typical_batch(4, lengths), 1), context)
        engine.finish_gradient_sync()
        engine.close()
        types = {shard.weights.dtype.name for shard in engine.buffers.untrained_shards}
        return types, np.concatenate([shard.gradient for shard in engine.buffers.trained_shards])

    types, gradients = stepped(narrow=True)
    assert types == {"bfloat16"} and gradients.any() and (gradients == stepped(narrow=False)[1]).all()
