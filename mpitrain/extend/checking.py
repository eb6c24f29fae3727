"""Checks a user's extension in float64: its gradients, and the promises that let any layout give the same result."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from mpitrain.config import Config, ModelConfig, TrainConfig, changed
from mpitrain.errors import InputError
from mpitrain.kernels import host_kernels
from mpitrain.losses.sequence import UsersLoss
from mpitrain.model.extensions import LOSS_TERMS, LOSSES, SUBLAYERS, Context

STEP = 1e-6
TOLERANCE = 1e-5
SMALL_MODEL = {"model.width": 16, "model.heads": 2, "model.ffn_width": 24}
LENGTHS = (5, 1, 7)


def check(name: str, settings: Mapping[str, Any] | None = None) -> None:
    """Raises an error that names the fault, if the loss, loss term or sublayer of this name has one.

    `settings`, such as `{"model.width": 64}`, change the small run that it is built for.
    """
    if not any(name in kind.entries for kind in (LOSSES, LOSS_TERMS, SUBLAYERS)):
        raise InputError(f"no loss, loss term or sublayer is registered as {name!r}")
    config = changed(Config(), SMALL_MODEL | dict(settings or {}))
    if name in LOSSES.entries:
        check_loss(dataclasses.replace(config.train, loss=name))
    if name in LOSS_TERMS.entries:
        check_loss_term(name)
    if name in SUBLAYERS.entries:
        SublayerCheck(name, config.model).run()


def close(first: Any, second: Any) -> bool:
    return np.allclose(first, second, rtol=TOLERANCE, atol=TOLERANCE / 100)


def check_gradient(what: str, objective: Callable[[], float], x: np.ndarray, dx: Any) -> None:
    """Compares slopes along a random direction, so that two evaluations cover every element of `x`."""
    direction = np.random.default_rng(1).normal(size=x.shape)
    original = x.copy()
    x[...] = original + STEP * direction
    above = objective()
    x[...] = original - STEP * direction
    below = objective()
    x[...] = original
    given = np.sum(dx * direction)
    expected = (above - below) / (2 * STEP)
    if not close(given, expected):
        raise InputError(f"{what} is wrong: it gives a slope of {given:.6g}, and finite differences {expected:.6g}")


def check_loss(train: TrainConfig) -> None:
    loss = UsersLoss(train)
    for length in LENGTHS:
        log_p = -np.random.default_rng(length).uniform(0.05, 6, length)
        results = loss.of_sequence(log_p)
        if not all(map(np.array_equal, results, loss.of_sequence(log_p))):
            raise InputError(f"the loss {train.loss!r} must give one finite result for one input")
        check_gradient(f"the derivative of the loss {train.loss!r}", partial(value_of, loss, log_p), log_p, results[0])


def value_of(loss: UsersLoss, log_p: np.ndarray) -> float:
    return loss.of_sequence(log_p)[1][0]


def check_loss_term(name: str) -> None:
    term = LOSS_TERMS.find(name)
    rng = np.random.default_rng(0)
    log_z = rng.normal(3, 2, 20)
    log_p = -rng.uniform(0.05, 6, 20)

    def values(tokens: slice = slice(None)) -> np.ndarray:
        return np.broadcast_to(term(log_z[tokens].copy(), log_p[tokens].copy())[0], log_z[tokens].shape)

    # A term with a small coefficient is held to the same relative bound.
    size = np.abs(values()).mean() or 1.0
    if not close(values()[:7] / size, values(slice(7)) / size):
        raise InputError(f"the loss term {name!r} lets a token's value depend on other tokens, and so on the layout")
    _, dlog_z, dlog_p = term(log_z.copy(), log_p.copy())
    check_gradient(f"dlog_z of the loss term {name!r}", lambda: values().sum() / size, log_z, dlog_z / size)
    check_gradient(f"dlog_p of the loss term {name!r}", lambda: values().sum() / size, log_p, dlog_p / size)


class SublayerCheck:
    def __init__(self, name: str, config: ModelConfig) -> None:
        self.what = f"the sublayer {name!r}"
        self.layer = SUBLAYERS.find(name)(config)
        self.kernels = host_kernels("float64")
        rng = np.random.default_rng(0)
        # The weights are random, since one that starts at zero would hide the other gradients.
        self.weights = {key: rng.normal(0, 0.4, weight.shape) for key, weight in self.layer.weights().items()}
        self.positions = np.concatenate([np.arange(length, dtype=np.int32) for length in LENGTHS])
        self.x, self.dy = rng.normal(size=(2, sum(LENGTHS), config.width))

    def context(self, rows: slice = slice(None)) -> Context:
        return Context(self.kernels, self.positions[rows], lambda *shape, dtype=None: np.full(shape, np.nan))

    def forward(self, rows: slice = slice(None)) -> tuple[np.ndarray, Any]:
        x = self.x[rows].copy()
        lent = {key: weight.copy() for key, weight in self.weights.items()}
        y, saved = self.layer.forward(self.context(rows), lent, x)
        if np.shape(y) != x.shape or not np.isfinite(y).all():
            raise InputError(f"forward of {self.what} must give a finite array {x.shape}")
        if not np.array_equal(x, self.x[rows]) or any(not np.array_equal(lent[k], self.weights[k]) for k in lent):
            raise InputError(f"forward of {self.what} changes its input or a weight")
        y = y.copy()
        for weight in lent.values():  # ZeRO-3 takes the weights back after each pass
            weight[...] = np.nan
        return y, saved

    def check_rows(self) -> None:
        whole, _ = self.forward()
        if not np.array_equal(whole, self.forward()[0]):
            raise InputError(f"{self.what} gives two results for one input, so no run could be repeated")
        last = sum(LENGTHS[:-1])
        if not close(self.forward(slice(last, None))[0], whole[last:]):
            raise InputError(f"{self.what} mixes different sequences; a new one starts where context.positions is 0")
        if not close(self.forward(slice(last + 3))[0], whole[: last + 3]):
            raise InputError(f"{self.what} lets a token see later ones, which gives a decoder its labels")
        if not self.layer.mixes_tokens and not close(self.forward(slice(last + 3, None))[0], whole[last + 3 :]):
            raise InputError(f"{self.what} mixes the tokens of a sequence, so its class needs mixes_tokens = True")

    def check_gradients(self) -> None:
        gradients = {key: np.ones_like(weight) for key, weight in self.weights.items()}
        first, saved = self.forward()
        self.forward(slice(LENGTHS[0]))  # a pipeline runs other micro-batches between the two passes
        dx = self.layer.backward(self.context(), self.weights, dict(gradients), self.dy.copy(), saved)
        if np.shape(dx) != self.x.shape or not np.isfinite(dx).all():
            raise InputError(f"backward of {self.what} must give a finite array {self.x.shape}; did it save a weight?")

        def objective() -> float:
            return float(np.vdot(self.forward()[0] - first, self.dy))

        check_gradient(f"the gradient of x in {self.what}", objective, self.x, dx)
        for key, weight in self.weights.items():
            check_gradient(f"what {self.what} adds to the gradient of {key!r}", objective, weight, gradients[key] - 1)

    def run(self) -> None:
        self.check_rows()
        self.check_gradients()
