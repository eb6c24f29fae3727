"""Tiny training runs with settings beyond those of `tests.tiny`'s families."""

import numpy as np

import mpitrain
from tests import tiny
from tests.parallel.test_layouts import first_ranks

SP = {"sequence_parallel": True}


def train(comm, corpora, out, family, settings, layout=None, **changes):
    layout = {f"layout.{key}": value for key, value in ({"precision": "float64"} | (layout or {})).items()}
    settings = tiny.settings(family, **changes) | settings | layout
    return mpitrain.train(comm=comm, data=corpora.of(family), out=out, settings=settings)


def assert_same(run, expected, bound=1e-9):
    np.testing.assert_allclose(tiny.curve(run), tiny.curve(expected), rtol=bound)
    # The first moment is a sum of gradients, so it shows a wrong scale that Adam would hide.
    moments = [tiny.tensors(each, "first_moment") for each in (run, expected)]
    np.testing.assert_allclose(*moments, rtol=0, atol=bound * np.abs(moments[1]).max())
    if bound <= 1e-9:
        np.testing.assert_allclose(tiny.tensors(run), tiny.tensors(expected), rtol=0, atol=bound)


def assert_layout_matches(comm, solo, corpora, folder, family, settings, ranks, layout, steps=3):
    """The run in the layout stops a step early, and one of another kind resumes it."""
    corpora = comm.broadcast_object(corpora)
    with first_ranks(comm, ranks) as group:
        if group:
            train(group, corpora, folder / "run", family, settings, layout, steps=steps - 1)
            train(group, corpora, folder / "run", family, settings, {"zero": 3}, steps=steps)
    if comm.rank == 0:
        assert_same(folder / "run", train(solo, corpora, folder / "alone", family, settings, steps=steps))


def ids(value):
    return "-".join(f"{key}={each}" for key, each in value.items()) if isinstance(value, dict) else None
