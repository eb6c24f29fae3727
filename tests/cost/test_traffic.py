"""The planner's counts of messages and bytes, against the communicator's own in a steady step of training."""

import numpy as np
import pytest

import mpitrain
from mpitrain.batch import Lengths
from mpitrain.comm import runtime
from mpitrain.config import Config, changed, read_recipe
from mpitrain.cost.collectives import CONSENSUS_BYTES
from mpitrain.cost.traffic import step_traffic
from mpitrain.cost.workload import Workload
from mpitrain.kernels import host_kernels
from mpitrain.model.mixture import MixtureOfExperts
from tests import tiny
from tests.comm.nodes import on_pretend_nodes


class Counting:
    def __init__(self):
        self.totals = []

    def on_step(self, run, metrics):
        self.totals.append(runtime.traffic())


@pytest.mark.parametrize(
    ("ranks_per_node", "layout"),
    [
        (2, {}),
        (1, {"zero": 3, "micro_batches": 2}),
        (2, {"zero": 2, "zero_group": 2}),
        (1, {"tp": 2, "pp": 2}),
        (1, {"zero": 2, "pp": 2, "precision": "float32"}),  # with --bitwise
        (1, {"cp": 2}),  # with a delta net
        (2, {"ep": 4}),
        (1, {"ep": 2, "zero": 3}),
    ],
    ids=str,
)
def test_a_step_sends_what_the_plan_says(comm, corpora, common_path, monkeypatch, ranks_per_node, layout):
    if comm.size != 4:
        pytest.skip("needs four ranks")
    nodes, counting = on_pretend_nodes(comm, ranks_per_node), Counting()
    # The plan takes the routing to be even.
    monkeypatch.setattr(MixtureOfExperts, "assignments", lambda unit, work, choice: np.arange(choice.chosen.size) % 4)
    family = "olmoe" if "ep" in layout else "qwen3.5" if "cp" in layout else "gpt2"
    window = 16 if "cp" in layout else 17  # It also takes the context ranks to have equal shares.
    settings = tiny.settings(family, steps=4, batch_tokens=8 * window) | {"layout.precision": "float64"}
    settings["data.window"] = window
    settings |= {f"layout.{name}": value for name, value in layout.items()}
    if "precision" in layout:
        settings |= {"train.bitwise": True, "train.piece_tokens": 34}
    data = comm.broadcast_object(corpora.text)
    mpitrain.train(comm=nodes, data=data, out=common_path, settings=settings, callbacks=[counting])
    nodes.free()
    steps = comm.gather_objects(counting.totals[2] - counting.totals[1])
    config = changed(Config(), read_recipe(common_path / "config.toml"))
    kernels = host_kernels(settings["layout.precision"])
    workload = Workload(config.model, config.train, 8 * window, Lengths(0, window), kernels, 4, ranks_per_node)
    planned = step_traffic(workload, config.layout, oversubscribed=comm._group.engine.crowded)
    # An exact sum has two rounds under one agreement, where the plan counts two calls.
    assert planned.messages - max(step.messages for step in steps) == config.train.bitwise
    # A transfer's header spells out its tag and context, and so is a few bytes longer late in a job.
    allowed = 4 * planned.messages + 2 * CONSENSUS_BYTES * config.train.bitwise
    assert planned.bytes == pytest.approx(max(step.bytes for step in steps), abs=allowed)
