"""Expert parallelism, beyond the rows that it has in the layout table."""

import numpy as np
import pytest

import mpitrain
from mpitrain.batch import Batch
from mpitrain.config import Layout
from mpitrain.errors import InputError
from mpitrain.parallel import expert_parallel
from mpitrain.parallel.mesh import check_layout
from tests import tiny
from tests.parallel.steps import VOCABULARY, Steps, assert_close, first_ranks, initial
from tests.parallel.test_layouts import VALIDATED, assert_same


@pytest.mark.slow
def test_a_run_resumes_with_another_ep_and_decodes_with_it(comm, solo, corpora, common_path):
    corpora, run = comm.broadcast_object(corpora), common_path / "run"

    def decode(group, **layout):
        model = mpitrain.load(run, comm=group, precision="float64", **layout)
        results = model.translate(["The dog.", "", "Hi"], beam=2)  # fewer than there are ranks
        model.close()
        return results

    with first_ranks(comm, 4) as group:
        if group:
            for steps, layout in enumerate([{"ep": 2, "zero": 1}, {}, {"ep": 2, "tp": 2}], 1):
                tiny.train(group, corpora, run, "switch", layout, steps=steps, **VALIDATED)
            translations = decode(group, ep=2)
    if comm.rank == 0:
        assert_same(run, tiny.train(solo, corpora, common_path / "one", "switch", **VALIDATED))
        assert translations == decode(solo)


@pytest.mark.parametrize(
    "layout", [{}, pytest.param({"schedule": "zero-bubble", "pp": 2, "zero": 2}, marks=pytest.mark.slow)], ids=str
)
def test_all_tokens_choose_one_expert(comm, solo, monkeypatch, layout):
    """A router of zeros takes the first. Its rank then works in rounds, and keeps no more than under even routing."""
    monkeypatch.setattr(expert_parallel, "LEAST_ROOM", 1)
    shape = {"model.experts": 8, "model.experts_per_token": 1, "model.gates_sum_to_one": False}
    tokens = np.random.default_rng(0).integers(VOCABULARY, size=(2, 256), dtype=np.int32)
    batch = Batch(tokens[0, :0], np.zeros(33, int), *tokens, 8 * np.arange(33))

    def stepped(group, layout, router):
        def read(parameter, box):
            return initial(parameter, box) * (router if "router" in parameter.name else 1)

        with Steps(group, "shared", layout, read, **shape) as run:
            run.step(batch=batch)
            kept = max(arena.capacity for arena in run.engine.executor.spare)
            return run.gradients(), kept

    with first_ranks(comm, 4 * layout.get("pp", 1)) as group:
        if group:
            (gradients, kept), (_, usual) = (stepped(group, layout | {"ep": 4}, router) for router in (0, 1))
            assert kept < usual
    if comm.rank == 0:
        assert_close(gradients, stepped(solo, {}, 0)[0], 1e-12)
        assert not gradients["decoder.0.feed_forward.experts.1.up.weight"].any()


@pytest.mark.parametrize(
    ("family", "ranks", "ep", "cause"),
    [
        ("llama", 2, 2, "needs a model with experts. --ep may be 1$"),
        ("experts", 6, 6, "more than the model's 5 experts. --ep may be 1, 2, 3$"),
        ("experts", 4, 3, "does not divide the 4 rank"),
    ],
)
def test_an_ep_that_cannot_work_is_refused(family, ranks, ep, cause):
    with pytest.raises(InputError, match=cause):
        check_layout(tiny.model_config(family), Layout(ep=ep), ranks)
