"""Training steps on an engine alone, with no corpus and no run folder."""

import contextlib

import numpy as np
import pytest

from mpitrain.batch import Batch, Lengths, offsets_of
from mpitrain.config import Config, changed
from mpitrain.model.workspace import StepContext
from mpitrain.optim import make_optimizer
from mpitrain.parallel.engine import Engine
from tests import tiny
from tests.kernels.narrow import narrow_kernels

VOCABULARY = 23


@contextlib.contextmanager
def first_ranks(comm, count):
    """Yields a communicator of that many ranks, or None on the others."""
    if comm.size < count:
        pytest.skip(f"needs {count} ranks")
    group = comm.split(0 if comm.rank < count else None)
    yield group
    if group is not None:
        group.free()
    comm.barrier()


def initial(parameter, box):
    """Nothing starts at 0 or 1, so that every gradient and every decay shows."""
    noise = np.sin(np.ravel_multi_index(np.ogrid[box], parameter.shape) + len(parameter.name))
    return parameter.initial(1, box) + 0.05 * noise


def random_batch(config, seed):
    chance = np.random.default_rng(seed)
    targets = chance.integers(1, 9, 5)
    sources = chance.integers(1, 7, 5) * config.is_encoder_decoder
    source, inputs, labels = (
        chance.integers(VOCABULARY, size=n.sum(), dtype=np.int32) for n in (sources, targets, targets)
    )
    return Batch(source, offsets_of(sources), inputs, labels, offsets_of(targets))


class Steps:
    def __init__(self, comm, family, layout=None, read=initial, **train):
        layout = {"precision": "float64", "micro_batches": 2} | (layout or {})
        changes = tiny.settings(family, **train) | {f"layout.{key}": value for key, value in layout.items()}
        self.config = config = changed(Config(), changes | {"model.vocab_size": VOCABULARY})
        kernels = narrow_kernels(config.layout.precision)
        lengths = Lengths(4 * config.model.is_encoder_decoder, 5)
        self.engine = Engine(comm, config.model, config.layout, kernels, lengths, config.train)
        self.optimizer = make_optimizer(self.engine, config.train)
        self.optimizer.load([read])
        self.trained = list(self.engine.model.trained_shapes)
        self.done = 0

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.optimizer.close()
        self.engine.close()

    def step(self, lr=0.01, gradient_scale=0.5, batch=None):
        """Returns the summed loss and the gradient norm."""
        engine = self.engine
        self.done += 1
        batch = engine.pack(batch or random_batch(self.config.model, self.done), engine.layout.micro_batches)
        scale = np.array([1 / batch.tokens], engine.kernels.sum_dtype)
        engine.forward_backward(batch, StepContext(self.config.train, np.array([self.done], np.uint64), scale))
        engine.finish_gradient_sync()
        sums, norm = engine.all_reduce_metrics_and_gradient_norm()
        self.optimizer.step(lr=lr, number=self.done, gradient_scale=gradient_scale)
        engine.all_gather_weights()
        return sums["loss"], norm

    def weights(self):
        return {name: self.optimizer.weight(name) for name in self.engine.model.shapes}

    def gradients(self):
        return {name: self.engine.gradient(name) for name in self.trained}


def assert_close(ours, theirs, tolerance):
    assert list(ours) == list(theirs)
    for name, values in ours.items():
        np.testing.assert_allclose(values, theirs[name], rtol=0, atol=tolerance, err_msg=name)
