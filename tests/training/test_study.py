"""A pre-training study: branches, anneals, mixes, growing batches, skipped steps, and what each step read."""

import shutil

import numpy as np
import pytest

import mpitrain
from mpitrain.errors import InputError
from mpitrain.resolve import length
from mpitrain.run.files import saved_steps
from mpitrain.weights.choosing import open_checkpoint
from tests import tiny
from tests.training import runs

EXACT = {"layout.precision": "float64"}


@pytest.fixture(scope="module")
def trunk(solo, corpora, tmp_path_factory):
    changes = {"steps": 8, "keep_every": 3, "keep": 1, "eval_every": 2, "decay": "cosine"}
    return runs.train(solo, corpora.text, tmp_path_factory.mktemp("trunk"), family="gpt2", more=EXACT, **changes)


def rates(run):
    return [record["lr"] for record in tiny.records(run)]


def test_multiples_of_keep_every_are_kept(trunk):
    assert saved_steps(trunk) == [3, 6, 8]


def test_a_branch_follows_its_trunk_in_another_layout_and_then_needs_nothing_of_it(comm, trunk, common_path):
    class Stop:
        def on_step(self, run, metrics):
            run.stop()

    trunk = comm.broadcast_object(trunk)
    copy = comm.ask_root(lambda: shutil.copytree(trunk, common_path / "trunk"))
    command = {"comm": comm, "branch": f"{copy}@3", "out": common_path / "branch", "zero": 3, "micro_batches": 2}
    mpitrain.train(**command, callbacks=[Stop()])
    comm.ask_root(lambda: shutil.rmtree(copy))
    branch = mpitrain.train(**command)
    np.testing.assert_allclose(tiny.curve(branch), tiny.curve(trunk), rtol=1e-9)
    np.testing.assert_allclose(tiny.tensors(branch), tiny.tensors(trunk), rtol=1e-6, atol=1e-9)


def test_an_annealed_branch_ends_at_the_final_rate_with_a_best_of_its_own(solo, trunk, tmp_path):
    for _ in range(2):
        run = mpitrain.train(
            comm=solo, branch=f"{trunk}@6", out=tmp_path / "run", anneal=4, settings={"train.final_lr": 0}
        )
    start = rates(trunk)[5]
    assert rates(run) == pytest.approx([*rates(trunk)[:6], 0.75 * start, 0.5 * start, 0.25 * start, 0])
    assert open_checkpoint(run).progress["best"]["step"] > 6
    again = mpitrain.train(run / "config.toml", comm=solo, out=tmp_path / "again")
    np.testing.assert_array_equal(tiny.curve(again), tiny.curve(run))


def test_a_branch_may_change_what_changes_no_shape(solo, trunk, tmp_path):
    longer = {"data.window": 34, "model.norm_epsilon": 1e-6}
    run = mpitrain.train(comm=solo, branch=trunk, out=tmp_path / "run", steps=9, settings=longer)
    assert (open_checkpoint(run).spec.window, tiny.records(run)[-1]["tokens"] % 34) == (34, 0)
    with pytest.raises(InputError, match=r"keeps its shape, but this changes model\.context"):
        mpitrain.train(comm=solo, branch=trunk, out=tmp_path / "other", settings={"model.context": 128})


def test_init_goes_on_where_its_run_was(solo, corpora, trunk, tmp_path):
    options = {"steps": 2, "batch_tokens": open_checkpoint(trunk).config.train.batch_tokens}
    run = mpitrain.train(comm=solo, data=corpora.text, init=f"{trunk}@6", out=tmp_path, **options)
    assert open_checkpoint(run).progress["position"] == open_checkpoint(trunk).progress["position"]
    assert [record["epoch"] for record in tiny.records(run)] == [record["epoch"] for record in tiny.records(trunk)[:2]]


def test_skipped_steps_use_up_their_batches_and_change_nothing(solo, trunk, tmp_path):
    run = mpitrain.train(comm=solo, branch=f"{trunk}@3", out=tmp_path, steps=6, skip_steps=["4-5", "6"])
    at_six = open_checkpoint(f"{trunk}@6").progress
    assert open_checkpoint(run).progress["position"] == at_six["position"]
    assert open_checkpoint(run).file.digest() == open_checkpoint(f"{trunk}@3").file.digest()
    with pytest.raises(InputError, match="at step 6 already"):
        mpitrain.train(comm=solo, out=run, steps=9, skip_steps="2-7")


@pytest.mark.parametrize("counted", [5000, 2])
def test_a_growing_batch_reaches_its_total_tokens(solo, corpora, tmp_path, monkeypatch, counted):
    monkeypatch.setattr(length, "MOST_BATCHES", counted)
    growth = {"batch_tokens": 85, "first_batch_tokens": 17, "ramp_steps": 4, "steps": None, "total_tokens": 300}
    run = runs.train(solo, corpora.text, tmp_path, family="gpt2", **growth)
    assert [record["tokens"] for record in tiny.records(run)] == [17, 34, 51, 68, 85, 85]


@pytest.mark.parametrize(
    "change", [{"cooldown": 0.2}, {"final_lr": 0.001}, {"best_by": "mean_loss"}, {"more": {"data.window": 9}}]
)
def test_a_setting_without_effect_is_refused(solo, corpora, tmp_path, change):
    with pytest.raises(InputError, match="would have no effect"):
        runs.train(solo, corpora.pairs, tmp_path, **change)
