"""`--bitwise` on one rank. `tests/parallel/test_layouts.py` has it on several."""

import math

import numpy as np
import pytest

from mpitrain.data.batches import Batches
from mpitrain.data.corpus import Corpus
from mpitrain.errors import InputError
from mpitrain.kernels.cpu import CpuKernels
from mpitrain.kernels.cpu.target import Target
from mpitrain.parallel.bitwise import binned
from mpitrain.run.progress import NotFiniteError
from mpitrain.weights.choosing import describe
from tests import tiny

FLOAT32 = {"precision": "float32", "threads": 1}
WIDE = {"model.width": 128, "model.heads": 4, "model.head_width": 32, "model.ffn_width": 128, "batch_tokens": 600}
"""Large enough for threads to share the kernels."""


def train(solo, corpora, out, family="translator", layout=None, **changes):
    return tiny.train(solo, corpora, out, family, FLOAT32 | (layout or {}), **{"bitwise": True} | changes)


@pytest.mark.parametrize(("family", "settings"), [("t5", {}), ("gpt2", {"optimizer": "muon", "data.window": 64})])
def test_threads_change_the_bits_only_without_the_flag(solo, corpora, tmp_path, family, settings):
    def digest(threads, bitwise):
        out, layout = tmp_path / f"{threads}-{bitwise}", {"threads": threads, "micro_batches": 1}
        return describe(train(solo, corpora, out, family, layout, bitwise=bitwise, steps=2, **WIDE, **settings))[
            "digest"
        ]

    assert digest(1, True) == digest(3, True)
    assert digest(1, False) != digest(3, False)


def test_it_computes_what_float64_does_and_logs_the_digest(solo, corpora, tmp_path, capsys):
    run = train(solo, corpora, tmp_path / "bits", piece_tokens=20, eval_every=3)
    assert f"step 3: saved, with weights of digest {describe(run)['digest']}" in capsys.readouterr().err
    expected = tiny.train(solo, corpora, tmp_path / "float64", eval_every=3)
    np.testing.assert_allclose(tiny.curve(run), tiny.curve(expected), rtol=1e-5)
    np.testing.assert_allclose(*(tiny.tensors(each, "first_moment") for each in (run, expected)), atol=1e-7)
    ours, theirs = (tiny.records(each, "valid_loss")[-1] for each in (run, expected))
    assert (ours["valid_loss"], ours["samples"]) == (pytest.approx(theirs["valid_loss"], rel=1e-5), theirs["samples"])


def test_a_resumed_run_keeps_it_and_tells_of_another_processor(solo, corpora, tmp_path, capsys, monkeypatch):
    train(solo, corpora, tmp_path, steps=1)
    tiny.train(solo, corpora, tmp_path, layout=FLOAT32, steps=2)
    assert "may part" not in capsys.readouterr().err
    elsewhere = CpuKernels()
    elsewhere.processor = "another"
    monkeypatch.setattr("mpitrain.parallel.devices.host_kernels", lambda *_: elsewhere)
    tiny.train(solo, corpora, tmp_path, layout=FLOAT32, steps=3)
    said = capsys.readouterr().err
    assert f"from {Target.host().cpu} " in said and "to another: the bits may part after step 2" in said


@pytest.mark.parametrize(("value", "words"), [(np.nan, r"norm nan\)"), (5000.0, "norm inf: too large for the sums")])
def test_a_gradient_that_integers_cannot_hold_ends_the_run(solo, corpora, tmp_path, monkeypatch, value, words):
    """5,000 fits a term, but not the sum of five pieces that each use the table three times."""
    monkeypatch.setattr(CpuKernels, "embed_backward", lambda _, dtable, *__: dtable[:1, :1].fill(value))
    with pytest.raises(NotFiniteError, match=words):
        train(solo, corpora, tmp_path, piece_tokens=20)


@pytest.mark.parametrize(
    ("layout", "words"), [({"tiles": 2}, "layout.tiles 2"), ({"precision": "float64"}, "--precision float64")]
)
def test_what_it_does_not_cover_is_refused(solo, corpora, tmp_path, layout, words):
    with pytest.raises(InputError, match=f"--bitwise cannot give equal bits with {words}"):
        train(solo, corpora, tmp_path, layout=layout)


def test_a_gpu_is_refused(solo, corpora, tmp_path, monkeypatch):
    monkeypatch.setattr(CpuKernels, "on_device", True)
    with pytest.raises(InputError, match="equal bits with GPUs"):
        train(solo, corpora, tmp_path)


def test_a_piece_has_one_example_at_least(corpora):
    batches = Batches([Corpus(corpora.text)], [1], seed=1, context=17)
    for piece_tokens, sizes in (1, [1] * 6), (34, [2] * 3), (1000, [6]):
        shard = batches.take_shard(batches.first, 6 * 17, micro_batches=4, piece_tokens=piece_tokens)
        assert list(map(len, shard.micro_batches)) == sizes


def test_bins_hold_an_exact_sum():
    chance = np.random.default_rng(0)
    values = (chance.normal(size=5000) * 10.0 ** chance.integers(-44, 30, 5000)).astype(np.float32)
    assert math.fsum([*binned(values), *-values.astype(float)]) == 0
