import inspect
import math
import runpy
from types import SimpleNamespace

import numpy as np
import pytest
import tomli_w

import mpitrain
from mpitrain.config import flags
from mpitrain.errors import InputError
from mpitrain.run.files import path_of, saved_steps
from mpitrain.run.migration import read_ending
from mpitrain.weights.checkpoint import Checkpoint
from mpitrain.weights.choosing import open_checkpoint
from tests import tiny
from tests.launch import ROOT
from tests.training import runs

FLOAT64 = {"layout.precision": "float64"}


class Tensors:
    def on_step(self, run, metrics):
        self.gradients = {name: run.gradient(name) for name in run.names}
        self.weights = {name: run.weight(name) for name in run.names}
        self.norm = metrics["grad_norm"]

    def flat(self):
        return np.concatenate([x.ravel() for x in (*self.gradients.values(), *self.weights.values())])


def tensors_of(comm, corpus, out, **layout):
    seen = Tensors()
    runs.train(comm, corpus, out, [seen], FLOAT64 | {f"layout.{key}": n for key, n in layout.items()}, steps=2)
    return seen


@pytest.fixture(scope="module")
def on_one_rank(solo, corpora, tmp_path_factory):
    return tensors_of(solo, corpora.pairs, tmp_path_factory.mktemp("one"))


@pytest.mark.parametrize("layout", [{"tp": 2}, {"pp": 2, "micro_batches": 2}, {"zero": 3}], ids=["tp", "pp", "zero"])
def test_a_callback_sees_one_ranks_tensors_in_any_layout(comm, corpora, common_path, on_one_rank, layout):
    if comm.size % 2:
        pytest.skip("needs an even number of ranks")
    seen = tensors_of(comm, comm.broadcast_object(corpora.pairs), common_path, **layout)
    np.testing.assert_allclose(seen.flat(), on_one_rank.flat(), rtol=0, atol=1e-9)


@pytest.mark.parametrize("precision", ["float64", "float16"])
def test_the_tensors_are_those_of_the_norm_and_of_the_checkpoint(solo, corpora, tmp_path, precision):
    seen = tensors_of(solo, corpora.pairs, tmp_path, precision=precision)
    assert math.hypot(*(np.linalg.norm(x) for x in seen.gradients.values())) == pytest.approx(seen.norm, rel=1e-5)
    file = open_checkpoint(tmp_path).file
    for name, weight in seen.weights.items():
        np.testing.assert_array_equal(weight, file.read(f"weights/{name}"))


def test_a_stop_on_one_rank_saves_that_step_and_returns(comm, corpora, common_path):
    def on_step(run, metrics):
        if run.step == 2 and run.rank == comm.size - 1:
            run.stop()

    corpus = comm.broadcast_object(corpora.pairs)
    stopped = runs.train(comm, corpus, common_path / "stopped", [SimpleNamespace(on_step=on_step)], steps=4)
    assert saved_steps(stopped) == [2]
    assert (read_ending(stopped)["state"], read_ending(stopped)["step"]) == ("stopped", 2)
    comm.barrier()
    both = [runs.train(comm, corpus, common_path / name, steps=4) for name in ("stopped", "whole")]
    np.testing.assert_array_equal(*map(tiny.tensors, both))


def test_rank_0s_keys_are_logged_and_choose_the_best(comm, corpora, common_path):
    class Own:
        def on_step(self, run, metrics):
            metrics |= {"twice": np.int64(2 * run.step), "lost": np.float32("nan"), "step": -1}

        def on_validation(self, run, metrics):
            metrics["own"] = -abs(run.step - 2)

    corpus = comm.broadcast_object(corpora.pairs)
    callbacks = [Own()] if comm.rank == 0 else []
    run = runs.train(comm, corpus, common_path, callbacks, steps=9, eval_every=1, best_by="own", patience=2, keep=1)
    assert [(one["step"], one["twice"], one["lost"]) for one in tiny.records(run)] == [
        (n, 2 * n, None) for n in (1, 2, 3, 4)
    ]
    assert [one["own"] for one in tiny.records(run, "own")] == [-1, 0, -1, -2]
    assert saved_steps(run) == [2, 4]


def test_each_checkpoint_is_whole_when_its_callback_runs(comm, corpora, common_path):
    seen = []

    def on_checkpoint(run, path):
        seen.append((run.step, Checkpoint(path).step, path))

    corpus = comm.broadcast_object(corpora.pairs)
    runs.train(comm, corpus, common_path, [SimpleNamespace(on_checkpoint=on_checkpoint)], save_every=2)
    assert seen == [(step, step, path_of(common_path, step)) for step in (2, 3)]


def test_a_score_that_no_callback_adds_is_refused_and_no_work_is_lost(solo, corpora, tmp_path):
    with pytest.raises(InputError, match="not 'belu'; the nearest is 'bleu'"):
        runs.train(solo, corpora.pairs, tmp_path, best_by="belu", eval_every=1)
    assert not list(tmp_path.iterdir())
    other = SimpleNamespace(on_validation=lambda run, metrics: metrics.update(other=1))
    with pytest.raises(InputError, match="no callback added such a number; they added: other"):
        runs.train(solo, corpora.pairs, tmp_path, [other], best_by="own", eval_every=2)
    assert saved_steps(tmp_path) == [2]


@pytest.mark.parametrize(
    ("callbacks", "message"),
    [(Tensors(), "takes a list"), ([Tensors], r"Tensors\(\)"), ([print], "none of the methods")],
)
def test_what_is_not_a_list_of_callbacks_is_refused(solo, corpora, tmp_path, callbacks, message):
    with pytest.raises(InputError, match=message):
        runs.train(solo, corpora.pairs, tmp_path, callbacks)


FAILING = """
import sys
from mpitrain.comm import world
from tests.training import runs

class Failing:
    def on_step(self, run, metrics):
        if run.step == 2 and run.rank == 1:
            raise LookupError("a slip of mine")
        run.gradient(run.names[0])

runs.train(world(), sys.argv[1], sys.argv[2], [Failing()], steps=10**6, save_every=1)
"""


def test_an_exception_on_one_rank_ends_the_job_with_its_traceback(launch, corpora, tmp_path):
    with launch.start(2, "-c", FAILING, corpora.pairs, tmp_path) as job:
        _, said = job.communicate(timeout=100)
    assert job.returncode == 1 and "in on_step" in said and "LookupError: a slip of mine" in said, said
    ending = read_ending(tmp_path)
    assert (ending["state"], ending["step"], ending["cause"]) == ("failed", 2, "LookupError on rank 1: a slip of mine")
    assert saved_steps(tmp_path) == [1]


def test_every_flag_is_a_keyword_with_its_help():
    assert set(inspect.signature(mpitrain.train).parameters) > set(flags.KEYS)
    assert "batch_tokens: Tokens that carry loss" in mpitrain.train.__doc__
    with pytest.raises(InputError, match="the nearest is 'steps'"):
        mpitrain.train(out="unused", step=3)


def run_example(comm, name, corpora, folder, *arguments):
    recipe = folder / f"recipe-{comm.rank}.toml"
    tables = {}
    for key, value in runs.settings(steps=20, eval_every=2, lr=0.03).items():
        tables.setdefault(key.split(".")[0], {})[key.split(".")[1]] = value
    recipe.write_text(tomli_w.dumps(tables))
    words = [recipe, "--data", comm.broadcast_object(corpora.pairs), "--out", folder / "run", *arguments]
    runpy.run_path(str(ROOT / "examples" / name))["main"]([str(word) for word in words])
    comm.barrier()
    return folder / "run"


def test_the_example_stops_on_its_own_metric(comm, corpora, common_path):
    run = run_example(comm, "stop_on_own_metric.py", corpora, common_path, "--goal", 300)
    *earlier, last = tiny.records(run, "minus_perplexity")
    assert earlier and all(one["minus_perplexity"] < -300 for one in earlier) and last["minus_perplexity"] >= -300
    assert open_checkpoint(run).progress["best"]["step"] == last["step"] == saved_steps(run)[-1] < 20


def test_the_example_sends_metrics_to_a_tracker(comm, corpora, common_path):
    pytest.importorskip("tensorboardX")
    run = run_example(comm, "send_to_tracker.py", corpora, common_path, "--events", common_path / "events")
    sent = runs.scalars_in(common_path / "events")
    for key in "loss", "valid_loss", "embedding_grad_norm":
        assert sent[key] == pytest.approx([one[key] for one in tiny.records(run, key)]) and sent[key]
