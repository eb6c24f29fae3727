"""Optimizers, their state, and learning-rate schedules."""

from mpitrain.config import TrainConfig
from mpitrain.optim.adamw import AdamW
from mpitrain.optim.muon import Muon
from mpitrain.optim.optimizer import Optimizer
from mpitrain.parallel.engine import Engine

__all__ = ["Optimizer", "make_optimizer"]

OPTIMIZERS = {"adamw": AdamW, "muon": Muon}


def make_optimizer(engine: Engine, config: TrainConfig) -> Optimizer:
    """Collective."""
    return OPTIMIZERS[config.optimizer](engine, config)
