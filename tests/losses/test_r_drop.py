"""R-Drop: its loss is the paper's, its gradient is that loss's, and no layout changes either."""

import numpy as np
import pytest
from scipy.special import log_softmax, rel_entr

from mpitrain.kernels import NO_LABEL
from mpitrain.model import Activations
from tests import tiny
from tests.model import test_gradients
from tests.model.runs import assert_layout_matches, assert_same, ids, train

R_DROP = {"train.consistency": 5}


def head(tiles):
    return test_gradients.model_of(tiny.model_config("marian"), tiles, consistency=5.0).head


@pytest.mark.parametrize("tiles", [1, 3])
def test_the_gradient_matches_finite_differences(tiles, monkeypatch):
    test_gradients.assert_gradients(head(tiles), monkeypatch)


def test_the_loss_is_half_of_the_papers():
    unit, rng = head(1), np.random.default_rng(0)
    work = test_gradients.workspace(unit, rng)
    hidden = rng.normal(size=(len(work.batch.labels), unit.config.width))
    unit.backward(work, Activations(), unit.forward(work, Activations(hidden))[1])

    table, bias = (bucket.views(work.buffers.values[bucket])["table"] for bucket in unit.shared)
    labelled = work.batch.labels != NO_LABEL
    log_p = log_softmax(hidden[labelled] @ table.T + bias, axis=1)
    at_label = log_p[np.arange(len(log_p)), work.batch.labels[labelled]]
    cross_entropies = -(0.9 * at_label + 0.1 * log_p.mean(axis=1)).sum()
    p, q = np.split(np.exp(log_p), 2)
    paper = cross_entropies + 5 / 2 * (rel_entr(p, q).sum() + rel_entr(q, p).sum())
    assert work.batch.metrics[:, 0].sum() == pytest.approx(paper / 2, rel=1e-12)


def test_the_two_passes_differ_by_their_dropout_alone(solo, corpora, tmp_path):
    def curve(name, settings, dropout):
        rates = {"dropout": dropout, "attention_dropout": 0, "activation_dropout": 0}
        return tiny.curve(train(solo, corpora, tmp_path / name, "translator", settings, steps=1, **rates))[0]

    np.testing.assert_allclose(curve("twice", R_DROP, 1e-13), curve("once", {}, 0), rtol=1e-9)
    assert curve("strong", R_DROP, 0.3)[3] > curve("weak", {"train.consistency": 1}, 0.3)[3] + 0.1


@pytest.mark.parametrize(
    ("family", "ranks", "layout"),
    [
        ("translator", 1, {"micro_batches": 9, "tiles": 2, "recompute": True}),
        ("llama", 4, {"tp": 2, "zero": 3, "tiles": 2}),
    ],
    ids=ids,
)
def test_layout_matches_one_process(comm, solo, corpora, common_path, family, ranks, layout):
    assert_layout_matches(comm, solo, corpora, common_path, family, R_DROP, ranks, layout)


def test_the_fast_kernels_agree(solo, corpora, tmp_path):
    fast = train(solo, corpora, tmp_path / "fast", "translator", R_DROP, {"precision": "float32"})
    assert_same(fast, train(solo, corpora, tmp_path / "exact", "translator", R_DROP), bound=1e-4)
