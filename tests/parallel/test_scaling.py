"""The counts of `benchmarks/scaling.py`, at its small sizes."""

import pytest

from benchmarks import scaling
from tests import tiny
from tests.comm.nodes import on_pretend_nodes
from tests.parallel.steps import first_ranks

LAYOUTS = scaling.LAYOUTS | {"hybrid": {"zero": 3, "zero_group": 2}}


@pytest.mark.parametrize("layout", ["ZeRO-1", "hybrid"])
def test_a_step_s_counts_follow_the_plan_and_a_rank_reads_its_own_tokens(comm, solo, common_path, corpora, layout):
    vocabulary = comm.broadcast_object(corpora).pairs
    corpus = comm.on_root(lambda: tiny.prepare_pairs(solo, common_path, 400, vocab=vocabulary))
    with first_ranks(comm, 4) as group:
        if group:
            nodes = on_pretend_nodes(group, 2)
            counts, plan = scaling.count(nodes, corpus, common_path / "run", LAYOUTS[layout], tiny.settings())
            nodes.free()
            assert counts["messages"] == plan["messages"]
            assert counts["bytes sent"] == pytest.approx(plan["bytes sent"], rel=1e-4)
            assert counts["tokens read"] == pytest.approx(2 * scaling.TOKENS_PER_RANK, rel=0.25)  # on both sides
