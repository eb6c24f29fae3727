"""Add a learning-rate schedule, a loss, a loss term, a reward or a sublayer from your own file. See docs/extending.md.

    @extend.schedule("name")    def rate(step, config) -> float                       train.schedule = "name"
    @extend.loss("name")        class Loss(extend.SequenceLoss)                       train.loss = "name"
    @extend.loss_term("name")   def term(log_z, log_p) -> (value, dlog_z, dlog_p)     train.loss_terms = ["name"]
    @extend.reward("name")      def score(prompts, completions, **columns) -> list    train.rewards = ["name"]
    @extend.sublayer("name")    class Layer(extend.Sublayer)                          model.sublayers = ["name"]

`extend.check("name")` compares a backward pass with finite differences.
"""

from mpitrain.extend.checking import check
from mpitrain.extend.loading import load
from mpitrain.model.extensions import (
    LOSS_TERMS,
    LOSSES,
    REWARDS,
    SCHEDULES,
    SUBLAYERS,
    Context,
    SequenceLoss,
    Sublayer,
    Weight,
)

schedule = SCHEDULES.register
loss = LOSSES.register
loss_term = LOSS_TERMS.register
reward = REWARDS.register
sublayer = SUBLAYERS.register

__all__ = [
    "Context",
    "SequenceLoss",
    "Sublayer",
    "Weight",
    "check",
    "load",
    "loss",
    "loss_term",
    "reward",
    "schedule",
    "sublayer",
]
