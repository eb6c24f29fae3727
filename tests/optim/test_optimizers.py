import numpy as np
import pytest

from mpitrain.config import TrainConfig
from mpitrain.errors import InputError
from mpitrain.model import Bucket, Parameter
from mpitrain.model.parameter_groups import ADAMW
from mpitrain.model.parameters import ZEROS
from mpitrain.optim import offload
from mpitrain.optim.ranges import update_ranges
from mpitrain.parallel.flat_buffers import BucketShard
from mpitrain.weights.choosing import open_checkpoint
from tests import tiny
from tests.model.runs import assert_layout_matches
from tests.parallel.steps import Steps, assert_close, first_ranks

SCALES = {"encoder.*": 0.5, "*.key.*": 3.0, "embedding.weight": 0.0}


def scale_of(name):
    return 0.0 if name == "embedding.weight" else 3.0 if ".key." in name else 0.5 if name.startswith("encoder") else 1.0


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_updates_follow_pytorch(solo, monkeypatch, optimizer):
    torch = pytest.importorskip("torch", reason="oracle: needs PyTorch")
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)  # PyTorch's Muon iterates in bfloat16
    settings = {"beta1": 0.8, "beta2": 0.9, "epsilon": 1e-6, "weight_decay": 0.3}
    with Steps(solo, "marian", optimizer=optimizer, lr_scale=SCALES, **settings) as run:
        weights = {name: torch.tensor(values) for name, values in run.weights().items()}
        theirs = {}
        for name, weight in weights.items():
            if optimizer == "muon" and weight.ndim == 2 and name != "embedding.weight":
                theirs[name] = torch.optim.Muon([weight], weight_decay=0.3, adjust_lr_fn="match_rms_adamw")
            else:
                decay = 0.3 if weight.ndim == 2 else 0.0
                theirs[name] = torch.optim.AdamW([weight], betas=(0.8, 0.9), eps=1e-6, weight_decay=decay)
        for lr, gradient_scale in [(0.01, 1.0), (0.03, 0.2), (0.02, 0.7)]:
            run.step(lr, gradient_scale)
            for name, gradient in run.gradients().items():
                weights[name].grad = torch.tensor(gradient * gradient_scale)
                theirs[name].param_groups[0]["lr"] = lr * scale_of(name)
                theirs[name].step()
        assert_close(run.weights(), {name: weight.numpy() for name, weight in weights.items()}, 1e-11)


@pytest.mark.parametrize(
    "layout",
    [
        {"zero": 1, "offload": "disk"},
        {"zero": 2, "zero_group": 2},
        {"zero": 3, "tp": 2},
        {"pp": 2},
    ],
    ids=str,
)
def test_muon_is_the_same_in_any_layout(comm, solo, monkeypatch, layout):
    monkeypatch.setattr(offload, "PIECE", 100)  # so that matrices pass in several pieces

    def weights(group, layout):
        with Steps(group, "qwen3", layout, optimizer="muon") as run:
            run.step()
            run.step()
            return run.weights()

    with first_ranks(comm, 4) as group:
        ours = weights(group, layout) if group else None
    if comm.rank == 0:
        assert_close(ours, weights(solo, {}), 1e-9)


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.15)])
def test_muon_in_lower_precision_follows_float64(solo, precision, tolerance):
    def change(precision):
        with Steps(solo, "llama", {"precision": precision}, optimizer="muon") as run:
            before = run.optimizer.weight(name := "decoder.0.feed_forward.up.weight")
            run.step()
            assert run.engine.weight(name) == pytest.approx(run.optimizer.weight(name), rel=2**-8)
            return run.optimizer.weight(name) - before

    expected = change("float64")
    assert np.linalg.norm(change(precision) - expected) < tolerance * np.linalg.norm(expected)


def test_muon_resumes_exactly(solo, corpora, tmp_path):
    for name, steps in (("whole", 3), ("resumed", 2), ("resumed", 3)):
        tiny.train(solo, corpora, tmp_path / name, "gpt2", steps=steps, optimizer="muon")
    np.testing.assert_array_equal(tiny.tensors(tmp_path / "resumed", ""), tiny.tensors(tmp_path / "whole", ""))


def test_a_replicated_matrix_decays_though_vectors_follow_it():
    shapes = {"norm": ((5,), None), "replicated": ((3, 4), None), "bias": ((6,), 0), "split": ((6, 2), 0)}
    bucket = Bucket("unit", [Parameter(name, name, shape, ZEROS, axis) for name, (shape, axis) in shapes.items()])
    whole = slice(0, bucket.size)
    decayed = np.zeros(bucket.size, bool)
    for group in update_ranges(BucketShard(bucket, whole, whole, None, None), TrainConfig(), ADAMW):
        decayed[group.decay_from : group.span.stop] = True
    found = {name: set(view.ravel()) for name, view in bucket.views(decayed).items()}
    assert found == {"norm": {False}, "replicated": {True}, "bias": {False}, "split": {True}}


def test_a_pattern_that_matches_nothing_is_refused(solo):
    with pytest.raises(InputError, match=r"'encoder\.\*' matches no parameter"):
        Steps(solo, "llama", lr_scale={"encoder.*": 0.1})


def test_muon_keeps_no_second_moment_for_a_matrix_and_resumes_in_another_layout(comm, solo, corpora, common_path):
    settings = {"train.optimizer": "muon"}
    assert_layout_matches(comm, solo, corpora, common_path, "gpt2", settings, 1, {"offload": "disk"})
    stored = open_checkpoint(common_path / "run").file.datasets
    assert {"first_moment/decoder.0.attention.key.weight", "second_moment/decoder.0.attention.key.bias"} < set(stored)
    assert "second_moment/decoder.0.attention.key.weight" not in stored
