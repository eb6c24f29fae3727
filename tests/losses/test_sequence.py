"""A user's loss over whole sequences: the example's, and the cross-entropy written as one."""

import numpy as np
import pytest

import mpitrain
from mpitrain import extend
from mpitrain.errors import InputError
from mpitrain.model.extensions import LOSSES
from tests import tiny
from tests.launch import ROOT
from tests.model import test_gradients
from tests.model.runs import SP, assert_layout_matches, assert_same, ids, train

HARDEST = {"train.loss": "hardest"}


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setattr(LOSSES, "entries", {})
    extend.load(ROOT / "examples/loss.py")


def register(name, compute, metrics=()):
    extend.loss(name)(type(name, (extend.SequenceLoss,), {"compute": staticmethod(compute), "metrics": metrics}))


@pytest.mark.parametrize("tiles", [1, 3])
def test_the_gradient_matches_finite_differences(tiles, monkeypatch):
    model = test_gradients.model_of(tiny.model_config("marian"), tiles, loss="hardest")
    test_gradients.assert_gradients(model.head, monkeypatch)


def test_the_cross_entropy_as_a_users_loss_trains_as_the_built_in_one(solo, corpora, tmp_path):
    register("plain", lambda log_p: (-log_p.sum(), -1.0, len(log_p)), metrics=("tokens",))
    run = train(solo, corpora, tmp_path / "own", "translator", {"train.loss": "plain"}, eval_every=3)
    expected = train(solo, corpora, tmp_path / "built in", "translator", {}, label_smoothing=0, eval_every=3)
    assert_same(run, expected)
    assert [record["plain/tokens"] for record in tiny.records(run)] == [1, 1, 1]
    valid, same = (tiny.records(each, "valid_loss")[-1]["valid_loss"] for each in (run, expected))
    assert valid == pytest.approx(same)
    LOSSES.entries.clear()
    mpitrain.load(run, comm=solo).close()  # A model opens without the loss that trained it.


def test_a_loss_on_its_own_scale_is_not_taken_to_diverge(solo, corpora, tmp_path):
    register("lengthy", lambda log_p: (-log_p.sum() * len(log_p) ** 2, -(len(log_p) ** 2)))
    run = tiny.train(solo, corpora, tmp_path, loss="lengthy", steps=12, batch_tokens=1)
    assert len(tiny.records(run)) == 12


@pytest.mark.parametrize(
    ("family", "ranks", "layout"),
    [
        ("translator", 1, {"micro_batches": 9, "tiles": 2}),
        ("translator", 3, {"cp": 3}),
        ("llama", 4, {"tp": 2, "cp": 2, **SP}),
    ],
    ids=ids,
)
def test_layout_matches_one_process(comm, solo, corpora, common_path, family, ranks, layout):
    assert_layout_matches(comm, solo, corpora, common_path, family, HARDEST, ranks, layout)


@pytest.mark.parametrize(
    ("compute", "fault"),
    [
        (lambda log_p: (log_p @ log_p, log_p), "derivative of the loss 'faulty' is wrong"),
        (lambda log_p: (np.random.random(), 0), "one finite result"),
        (lambda log_p: (-log_p, -1), r"must return: the loss, its derivative \(5,\)"),
        (lambda log_p: -log_p.sum(), "must return"),
    ],
)
def test_the_check_names_a_fault(compute, fault):
    register("faulty", compute)
    with pytest.raises(InputError, match=fault):
        extend.check("faulty")


@pytest.mark.parametrize(
    ("settings", "message"),
    [(HARDEST | {"train.consistency": 1}, "train.loss replaces"), ({"train.loss": "absent"}, "--extension FILE")],
)
def test_a_loss_that_cannot_run_is_refused_before_the_run_exists(solo, corpora, tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        train(solo, corpora, tmp_path / "run", "gpt2", settings)
    assert not (tmp_path / "run/config.toml").exists()
