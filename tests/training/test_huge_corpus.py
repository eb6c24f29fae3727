"""A start costs the same for any size of corpus."""

import tracemalloc

import h5py
import numpy as np
import pytest

from mpitrain import storage
from mpitrain.data.batches import Batches
from mpitrain.data.corpus import VERSION, Corpus
from mpitrain.data.examples import START
from mpitrain.errors import InputError
from tests import tiny
from tests.storage.test_library import allow_gaps
from tests.training import runs

TOKENS = 10**12


def test_a_trillion_tokens_train_at_once_and_damage_is_refused_when_it_is_reached(solo, corpora, tmp_path, monkeypatch):
    """The file is sparse: one document of zeros, with the vocabulary and validation set of a small corpus."""
    allow_gaps(monkeypatch)
    path = tmp_path / "huge.h5"
    with storage.open(corpora.text) as small:
        values = {name: small.read(name) for name in small.datasets if not name.startswith("train/")}
        values["train/offsets"] = np.array([0, TOKENS])
        datasets = {name: (array.shape, array.dtype) for name, array in values.items()} | {
            "train/tokens": (TOKENS, "u2")
        }
        like = {"attributes": small.attributes, "blobs": {"vocabulary": small.blob("vocabulary")}}
        with storage.create(path, datasets, solo, kind="corpus", version=VERSION, **like) as file:
            for name, array in values.items():
                file.write(name, array, at=0)

    tracemalloc.start()
    runs.train(solo, path, tmp_path / "run", family="gpt2", batch_tokens=17, steps=2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100 << 20

    (span,) = Batches([Corpus(path)], [1], seed=1, context=17).spans_at([[0, 3]], 17)
    with h5py.File(path, "r+", locking=False) as plain:
        plain["train/tokens"][span[START]] = 7
    with pytest.raises(InputError, match="train/tokens fails its checksum in the block"):
        runs.train(solo, path, tmp_path / "run", family="gpt2", batch_tokens=17, steps=9)
    assert tiny.records(tmp_path / "run")[-1]["step"] <= 3
