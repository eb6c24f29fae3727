"""What a release stored opens in every later one. The files in tests/formats are never rewritten."""

import json
import shutil

import numpy as np
import pytest

import mpitrain
from mpitrain.weights.checkpoint import Checkpoint
from mpitrain.weights.choosing import describe, open_checkpoint
from tests import tiny
from tests.launch import ROOT
from tests.released.store import PREFIX

FORMATS = ROOT / "tests/formats"


@pytest.mark.parametrize("version", [1])
def test_an_old_checkpoint_translates_and_resumes_as_it_did(solo, tmp_path, version):
    path = FORMATS / f"checkpoint-v{version}.h5"
    expected = json.loads(path.with_suffix(".json").read_text())
    assert {key: describe(path)[key] for key in expected["facts"]} == expected["facts"]
    assert mpitrain.load(path, comm=solo, precision="float64").translate(["The dog."]) == expected["translation"]
    (tmp_path / "checkpoints").mkdir()
    shutil.copy(path, tmp_path / "checkpoints/step-00000002.h5")
    mpitrain.train(comm=solo, data=FORMATS / "corpus-v1.h5", out=tmp_path, steps=5, precision="float64")
    np.testing.assert_allclose(tiny.curve(tmp_path), expected["curve"], rtol=1e-9)
    first, *_ = tiny.records(tmp_path)
    assert first["tokens_seen"] == first["tokens"] + 2 * Checkpoint(path).config.train.batch_tokens


def test_an_old_run_finds_its_prefix_from_another_folder():
    stored = ROOT / "tests/released/stored/d6c4975"
    assert open_checkpoint(stored / "prefix").spec.only_direction.prefix == PREFIX
