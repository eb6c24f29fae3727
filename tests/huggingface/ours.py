"""Logits and gradients of a stored model, as mpitrain computes them."""

import numpy as np

from mpitrain.batch import Batch, Lengths, offsets_of
from mpitrain.config import Layout, TrainConfig
from mpitrain.console import Console
from mpitrain.decode.decoder import Decoder
from mpitrain.model.workspace import StepContext
from mpitrain.parallel.devices import choose_kernels
from mpitrain.parallel.engine import Engine

SILENT = Console(False)


def engine_of(comm, saved, training=None, **layout):
    layout = Layout(**{"precision": "float64", "device": "cpu", "threads": 1} | layout)
    lengths = Lengths(16 if saved.model.is_encoder_decoder else 0, 16)
    engine = Engine(comm, saved.model, layout, choose_kernels(comm, layout, SILENT), lengths, training)
    engine.load(saved.read)
    return engine


def our_logits(comm, saved, source, inputs, **layout):
    """At every position, each after the first through the key/value cache."""
    engine = engine_of(comm, saved, **layout)
    decoder = Decoder(engine)
    decoder.begin([source if saved.model.is_encoder_decoder else []])
    logits = np.vstack([decoder.logits(np.array([[token]])) for token in inputs])
    engine.close()
    return logits


def our_gradients(solo, saved, examples, balance=None):
    """Of the summed loss over (source, inputs, labels), by parameter."""
    train = TrainConfig(label_smoothing=0, dropout=0)
    engine = engine_of(solo, saved, train)
    sources, inputs, labels = zip(*examples, strict=True)
    sources = sources if saved.model.is_encoder_decoder else [[] for _ in sources]
    joined = [np.concatenate(side).astype(np.int32) for side in (sources, inputs, labels)]
    batch = Batch(joined[0], offsets_of(list(map(len, sources))), *joined[1:], offsets_of(list(map(len, inputs))))
    context = StepContext(train, np.zeros(1, np.uint64), np.ones(1), balance=balance)
    engine.forward_backward(engine.pack(batch, 1), context)
    engine.finish_gradient_sync()
    gradients = {parameter: engine.gradient(name) for name, parameter in engine.model.parameters.items()}
    engine.close()
    return gradients
