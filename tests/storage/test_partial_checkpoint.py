"""Version 2 of the checkpoint, which holds only what trains. Its base is the stored checkpoint of version 1."""

import json
import shutil

import h5py
import numpy as np
import pytest

import mpitrain
from mpitrain.console import Console
from mpitrain.errors import InputError
from mpitrain.model import Transformer
from mpitrain.run.files import path_of
from mpitrain.weights.choosing import describe, open_checkpoint
from mpitrain.weights.opening import open_model
from tests import tiny
from tests.launch import ROOT

FORMATS = ROOT / "tests/formats"
BASE, PARTIAL = "checkpoint-v1.h5", "checkpoint-v2.h5"


@pytest.fixture(autouse=True)
def among_copies(tmp_path, monkeypatch):
    for name in BASE, PARTIAL, "corpus-v1.h5":
        shutil.copy(FORMATS / name, tmp_path)
    monkeypatch.chdir(tmp_path)


def test_it_reads_as_its_base_plus_its_adapters(solo):
    model = open_model(solo, PARTIAL, Console(False))
    with h5py.File(BASE, locking=False) as base, h5py.File(PARTIAL, locking=False) as partial:
        assert all(".lora_" in name for name in partial["weights"])
        for name, parameter in Transformer(model.model).parameters.items():
            expected = base["weights"][name][:]
            if parameter.is_projection:
                a, b = (partial["weights"][name.replace(".weight", f".lora_{factor}.weight")][:] for factor in "ab")
                assert b.any()
                expected += 2 * b @ a
            np.testing.assert_allclose(model.read(parameter, parameter.box), expected, rtol=1e-6, atol=1e-7)


def test_it_resumes_as_it_did(solo, tmp_path):
    expected = json.loads((FORMATS / PARTIAL).with_suffix(".json").read_text())
    assert {key: describe(PARTIAL)[key] for key in expected["facts"]} == expected["facts"]
    path_of(tmp_path / "run", 2).parent.mkdir(parents=True)
    shutil.copy(PARTIAL, path_of(tmp_path / "run", 2))
    run = mpitrain.train(comm=solo, data="corpus-v1.h5", out=tmp_path / "run", steps=5, precision="float64")
    np.testing.assert_allclose(tiny.curve(run), expected["curve"], rtol=1e-9)


def test_a_changed_or_missing_base_is_named(solo, tmp_path):
    other = open_checkpoint(mpitrain.train(comm=solo, data="corpus-v1.h5", init=BASE, out="run", steps=1, eval_every=0))
    shutil.copy(other.path, BASE)
    with pytest.raises(InputError, match=f"needs its base model {BASE}: .* has other weights"):
        open_model(solo, PARTIAL, Console(False))
    (tmp_path / BASE).unlink()
    with pytest.raises(InputError, match=f"needs its base model {BASE}: .* does not exist"):
        open_model(solo, PARTIAL, Console(False))
