import json

import numpy as np
import pytest

from mpitrain.config import TrainConfig
from mpitrain.errors import MpitrainError
from mpitrain.kernels import Kernels
from mpitrain.kernels.reference import ReferenceKernels
from mpitrain.optim.lr_schedules import learning_rate
from mpitrain.run.progress import Progress
from tests import tiny
from tests.training import runs


@pytest.mark.parametrize(
    ("decay", "rates"),
    [("inverse-sqrt", [0.5, 2, 1, 2 / 7**0.5]), ("cosine", [0.5, 2, 1.1, 0.2]), ("constant", [0.5, 2, 2, 2])],
)
def test_learning_rates(decay, rates):
    config = TrainConfig(lr=2, warmup=4, steps=28, decay=decay, final_lr=0.2)
    assert [learning_rate(config, step) for step in (1, 4, 16, 28)] == pytest.approx(rates)


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_mixed_precision_follows_float64(solo, corpora, tmp_path, monkeypatch, narrow_arrays, precision):
    monkeypatch.setattr(Progress.__init__, "__defaults__", (0, 0, 2.0**10, *Progress.__init__.__defaults__[3:]))
    runs = [tiny.train(solo, corpora, tmp_path / each, layout={"precision": each}) for each in (precision, "float64")]
    np.testing.assert_allclose(*map(tiny.curve, runs), rtol=0.03)
    assert tiny.tensors(runs[0]).dtype == np.float32


def test_float16_skips_a_step_on_every_rank_and_changes_nothing(comm, corpora, common_path, monkeypatch):
    corpora, half = comm.broadcast_object(corpora), {"precision": "float16"}
    before = tiny.tensors(tiny.train(comm, corpora, common_path, layout=half, steps=1), "")
    if comm.rank == comm.size - 1:
        monkeypatch.setattr(ReferenceKernels, "sum_rows", lambda self, dbias, dy: dbias.fill(np.inf))
    tiny.train(comm, corpora, common_path, layout=half, steps=2)
    np.testing.assert_array_equal(tiny.tensors(common_path, ""), before)
    assert tiny.records(common_path)[-1]["skipped"]


def test_running_out_of_memory_says_what_to_change(solo, corpora, tmp_path, monkeypatch):
    monkeypatch.setattr(ReferenceKernels, "empty", lambda self, count, dtype: Kernels.empty(self, 1 << 58, dtype))
    with pytest.raises(MpitrainError, match=r"out of memory.*--micro-batches"):
        tiny.train(solo, corpora, tmp_path)


def test_a_step_allocates_nothing_once_its_shapes_are_known(solo, corpora, tmp_path, monkeypatch):
    def allocations(steps):
        counts = []
        monkeypatch.setattr(ReferenceKernels, "empty", lambda *asked: counts.append(1) or Kernels.empty(*asked))
        tiny.train(solo, corpora, tmp_path / str(steps), "gpt2", steps=steps)
        return len(counts)

    assert allocations(3) == allocations(12)


def test_profile_has_every_rank_and_unit(comm, corpora, common_path):
    tiny.train(comm, comm.broadcast_object(corpora), common_path, profile=True, steps=4)
    events = [
        event for event in json.loads((common_path / "profile.json").read_text())["traceEvents"] if "dur" in event
    ]
    assert sorted(event["pid"] for event in events if event["name"] == "step") == sorted([*range(comm.size)] * 2)
    assert {"data", "decoder.1.cross_attention", "head", "update"} <= {event["name"] for event in events}


def test_tensorboard_gets_the_metrics(solo, corpora, tmp_path):
    pytest.importorskip("tensorboardX")
    tiny.train(solo, corpora, tmp_path, tensorboard=True, eval_every=3, eval_sentences=0)
    values = runs.scalars_in(tmp_path / "tensorboard")
    assert values["loss"] == pytest.approx(tiny.curve(tmp_path)[:, 3])
    assert values["valid/pairs/loss"] == values["valid_loss"]


@pytest.mark.parametrize(
    ("layout", "train"), [({}, {}), ({"tiles": 2}, {}), ({}, {"consistency": 1.0})], ids=["fused", "tiled", "r-drop"]
)
def test_logits_whose_rows_are_padded_give_the_same_numbers(solo, corpora, tmp_path, layout, train):
    """The CPU's kernels pad rows of a multiple of 256 logits, and the reference does not."""
    train = train | {"model.vocab_size": 512, "eval_every": 3}
    runs = [
        tiny.train(solo, corpora, tmp_path / each, layout=layout | {"precision": each}, **train)
        for each in ("float32", "float64")
    ]
    np.testing.assert_allclose(*map(tiny.curve, runs), rtol=1e-4)
    np.testing.assert_allclose(*(tiny.records(run, "valid_loss")[-1]["valid_loss"] for run in runs), rtol=1e-4)
