import numpy as np
import pytest

from mpitrain.config import TrainConfig
from mpitrain.parallel.engine import Engine
from mpitrain.run.files import path_of
from mpitrain.run.progress import Progress
from mpitrain.training.spikes import is_spike
from mpitrain.training.step import Stepper
from mpitrain.weights.checkpoint import Checkpoint
from tests import tiny
from tests.training import runs

GUARDED = {"steps": 24, "skip_spikes": 6}
FLOAT64 = {"layout.precision": "float64"}


def skipped(run):
    return [record["step"] for record in tiny.records(run, "skipped")]


def plant_spike(monkeypatch):
    """Step 20's gradient is really 30 times as large, as after a bad batch."""
    step, set_context = Stepper.step, Stepper.set_context

    def noting_step(self, progress):
        self.factor = 30 if progress.step + 1 == 20 else 1
        return step(self, progress)

    monkeypatch.setattr(Stepper, "step", noting_step)
    monkeypatch.setattr(
        Stepper,
        "set_context",
        lambda self, dropout_key, loss_weight: set_context(self, dropout_key, loss_weight * self.factor),
    )


@pytest.fixture(scope="module")
def on_one_rank(solo, corpora, tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        plant_spike(monkeypatch)
        out = tmp_path_factory.mktemp("one")
        return runs.train(solo, corpora.pairs, out, more=FLOAT64, save_every=1, keep=0, **GUARDED)


def test_a_spike_changes_neither_weights_nor_moments(on_one_rank):
    assert skipped(on_one_rank) == [20]
    before, after, later = (Checkpoint(path_of(on_one_rank, step)).file.digest() for step in (19, 20, 21))
    assert before == after != later


@pytest.mark.parametrize("layout", [{"tp": 2}, {"pp": 2}, {"cp": 2}, {"zero": 3}], ids=str)
def test_all_layouts_skip_alike_across_a_resume(comm, corpora, common_path, monkeypatch, on_one_rank, layout):
    if comm.size % 2 and "zero" not in layout:
        pytest.skip("needs an even number of ranks")
    plant_spike(monkeypatch)
    corpus, more = comm.broadcast_object(corpora.pairs), FLOAT64 | {f"layout.{key}": n for key, n in layout.items()}
    for steps in 18, 24:
        runs.train(comm, corpus, common_path, more=more, **GUARDED | {"steps": steps})
    assert skipped(common_path) == [20]
    np.testing.assert_allclose(tiny.curve(common_path), tiny.curve(on_one_rank), rtol=1e-9)


def test_a_clean_run_skips_nothing_even_at_the_end_of_an_epoch(solo, corpora, tmp_path):
    guarded = runs.train(solo, corpora.pairs, tmp_path / "guarded", steps=60, skip_spikes=6, batch_tokens=400)
    assert min(tiny.curve(guarded)[:, 1]) < 125 and not skipped(guarded)


def test_the_log_names_the_spike(solo, corpora, tmp_path, monkeypatch, capsys):
    sums = Engine.all_reduce_metrics_and_gradient_norm
    factors = iter([1] * 17 + [5])

    def spiking(self):
        metrics, norm = sums(self)
        return metrics | {"loss": metrics["loss"] * next(factors)}, norm

    monkeypatch.setattr(Engine, "all_reduce_metrics_and_gradient_norm", spiking)
    runs.train(solo, corpora.pairs, tmp_path, steps=18, skip_spikes=6)
    assert "step 18 is skipped as a spike: loss" in capsys.readouterr().err


def test_steps_without_a_gradient_make_no_spike_of_the_next():
    progress, config = Progress([], None), TrainConfig(skip_spikes=6)
    assert not any(is_spike(progress, config, 0.0, norm, 1.0) for norm in [0] * 20 + [1] * 20)


def test_a_spike_hides_no_later_one_and_a_lasting_rise_is_accepted():
    progress, config, noise = Progress([], None), TrainConfig(skip_spikes=6), np.random.default_rng(1)

    def decisions(losses):
        return [is_spike(progress, config, loss + noise.normal(0, 0.05), 1.0, 1.0) for loss in losses]

    assert not any(decisions([3] * 200))
    assert decisions([1e6, 3, 4]) == [True, False, True]
    after_rise = decisions([6] * 60)
    assert after_rise[0] and not any(after_rise[30:])
