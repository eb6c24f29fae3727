"""The time model and the search, on described clusters."""

import itertools
from dataclasses import replace

import pytest

from mpitrain.batch import Lengths
from mpitrain.cli import options, parse
from mpitrain.config import PRESETS, Config, Layout, changed
from mpitrain.cost.cluster import Cluster, Link, Offload, Rank
from mpitrain.cost.network import Network, Topology
from mpitrain.cost.step_time import StepTimeModel
from mpitrain.errors import InputError
from mpitrain.parallel.mesh import check_layout
from mpitrain.parallel.tracing import Collective
from mpitrain.plan.planner import Scenario, best_layouts, flags_of

MIB, PLENTY = 1 << 20, 1 << 40
CORE = Rank(device="cpu", precision="float32", memory="1T", teraflops=0.1, efficiency=1, memory_gb_per_s=20)
FAST, SLOW, FREE = Link(5, overlap=0), Link(0.01, overlap=0.9), Link(1e9, microseconds=0)


def cluster(nodes=1, ranks_per_node=2, between=FAST, **others):
    fields = {"rank": CORE, "inside_node": FAST, "between_nodes": between} | others
    return Cluster(nodes=nodes, ranks_per_node=ranks_per_node, **fields)


def scenario(preset="small", tokens=4096, window=0, vocab=8000, layers=None, **layout):
    changes = {"model.vocab_size": vocab, "train.batch_tokens": tokens}
    changes |= {"model.encoder_layers": 0} if window else {}
    changes |= {"model.decoder_layers": layers} if layers else {}
    config = changed(PRESETS[preset], changes | {f"layout.{name}": value for name, value in layout.items()})
    return Scenario(config, Lengths(0, window) if window else Lengths(16, 16), set(layout))


def timing(scenario, cluster, **layout):
    workload = scenario.workload(cluster.idle_kernels(), cluster.ranks, cluster.ranks_per_node)
    return StepTimeModel(workload, cluster).step_time(Layout(**{"micro_batches": 1} | layout))


def test_products_cost_the_known_operations():
    """Six for each parameter and token, and seven products of attention over the causal pairs."""
    pure = replace(CORE, memory_gb_per_s=1e9, call_microseconds=0, attention_efficiency=1)
    matrices = 3 * (4 * 256**2 + 2 * 256 * 1024) + 8000 * 256
    flops = 6 * matrices * 4096 + 3 * 7 * 2 * 256 * 8 * (512 * 513 // 2)
    assert timing(scenario(window=512), cluster(1, 1, rank=pure)).compute == pytest.approx(flops / 1e11, rel=1e-4)


def test_mfu_counts_what_the_model_needs_and_lora_needs_no_weight_gradients():
    kernels, text = cluster().idle_kernels(), scenario(window=512)
    matrices, pairs = 3 * (4 * 256**2 + 2 * 256 * 1024) + 8000 * 256, 513 / 2
    assert text.workload(kernels).step_flops() / 4096 == 6 * matrices + 3 * 12 * 256 * pairs
    lora = replace(text, config=changed(text.config, {"train.lora_rank": 1}))
    assert lora.workload(kernels).step_flops() / 4096 == pytest.approx(4 * matrices + 3 * 12 * 256 * pairs, rel=0.02)


def with_experts(plain, **shape):
    shape = {"experts": 16, "experts_per_token": 2, "expert_width": 512} | shape
    return replace(plain, config=changed(plain.config, {f"model.{key}": value for key, value in shape.items()}))


def test_mfu_counts_only_the_experts_that_a_token_passes():
    kernels, dense = cluster().idle_kernels(), scenario(window=512)
    routers = 3 * 16 * 256
    flops = [each.workload(kernels).step_flops() / 4096 for each in (dense, with_experts(dense))]
    assert flops[1] == flops[0] + 6 * routers


def test_rows_travel_to_the_experts_where_those_outweigh_them():
    def chosen(tokens, **shape):
        given = scenario(tokens=tokens, window=64, vocab=256, tp=1, cp=1, pp=1)
        (best,) = best_layouts(with_experts(given, **shape), cluster(2, 2, SLOW), PLENTY, 1)
        return best.layout

    assert "--ep 4" in " ".join(flags_of(chosen(256)))
    assert chosen(65536, expert_width=8).ep < 4


def test_muons_iterations_are_shared_out_over_the_ranks():
    pure = replace(CORE, memory_gb_per_s=1e9, call_microseconds=0)
    adamw = scenario(window=512)
    muon = replace(adamw, config=changed(adamw.config, {"train.optimizer": "muon"}))
    flops = 3 * 5 * (4 * 6 * 256**3 + 2 * (4 * 1024 * 256**2 + 2 * 256**3))
    for ranks in 1, 2:
        assert timing(muon, cluster(1, ranks, rank=pure)).update == pytest.approx(flops / ranks / 1e11, rel=1e-4)


def test_the_bubble_is_that_of_the_schedule():
    even, ideal = scenario("base", 8192, window=64, vocab=8, layers=8), cluster(1, 4, inside_node=FREE)
    bubbles = {}
    for schedule, cuts in (("1f1b", (5, 9, 13)), ("zero-bubble", (5, 9, 13)), ("interleaved", tuple(range(3, 17, 2)))):
        times = timing(even, ideal, pp=4, schedule=schedule, cuts=cuts, micro_batches=8)
        bubbles[schedule] = times.bubble / times.compute
    assert bubbles["1f1b"] == pytest.approx(3 / 8, rel=0.03)
    assert bubbles["interleaved"] == pytest.approx(3 / 16, rel=0.05)
    assert bubbles["zero-bubble"] == pytest.approx(1 / 8, rel=0.2)


def test_a_slow_link_costs_its_bytes_less_what_the_backward_pass_hides():
    wire = 7_578_624 * 4 / 0.01e9  # each of two ranks sends half of the gradients, twice
    alone = timing(scenario(), cluster(2, 1, replace(SLOW, overlap=0)))
    assert alone.communication == pytest.approx(wire, rel=0.01)
    hidden = wire - timing(scenario(), cluster(2, 1, replace(SLOW, overlap=1))).communication
    assert 0.3 * alone.compute < hidden < 0.75 * alone.compute
    gathering = timing(scenario(), cluster(2, 1, replace(SLOW, overlap=0)), zero=3, micro_batches=4).communication
    assert gathering > 4 * 1.5 * wire


def network(cluster, **layout):
    workload = scenario().workload(cluster.idle_kernels(), cluster.ranks, cluster.ranks_per_node)
    return Network(cluster, Topology(workload, Layout(**layout)))


def test_groups_share_their_nodes_link():
    eight = cluster(2, 8, Link(1, 0), inside_node=FREE)
    activations, gradients = (Collective(axis, "all_reduce", 10**9) for axis in ("tensor", "replicate"))
    assert network(eight, tp=8).time(activations).seconds == pytest.approx(0, abs=1e-6)
    assert network(eight, tp=8).time(gradients).seconds == pytest.approx(8, rel=1e-4)
    assert network(eight).time(gradients).seconds == pytest.approx(1, rel=1e-4)
    assert [round(network(eight, pp=4).transfer_seconds(stage, stage + 1, 1e9)) for stage in range(3)] == [0, 4, 0]


def test_latency_grows_with_the_logarithm_of_the_nodes():
    gather = Collective("shard", "all_gather", 16 * MIB, blocking=False)
    latency_only = (cluster(nodes, 8, Link(1e9, 1), inside_node=FREE) for nodes in (8, 64, 512))
    assert [round(1e6 * network(each, zero=3).time(gather).seconds) for each in latency_only] == [6, 12, 18]


def first(scenario, cluster, limit=PLENTY):
    return best_layouts(scenario, cluster, limit, count=1)[0]


def test_the_choice_follows_the_link():
    fast, slow = (first(scenario(), cluster(2, 1, link)).layout for link in (FAST, SLOW))
    assert (fast.tp, fast.cp, fast.pp, slow.pp) == (1, 1, 1, 2)


def test_weights_are_sharded_inside_a_node_when_the_link_is_slow_and_they_must_be_sharded():
    base, machines = (
        scenario("base", 65536, tp=1, cp=1, pp=1, zero=3, micro_batches=8, recompute=True),
        cluster(4, 4, Link(0.1)),
    )
    hybrid = first(base, machines)
    assert hybrid.layout.zero_group == 4
    assert first(base, machines, 500 * MIB).layout.zero_group == 0


def test_a_copy_for_saving_is_planned_only_where_it_fits():
    fixed = scenario(micro_batches=4, recompute=False)
    roomy = first(fixed, cluster(1, 1))
    assert roomy.layout.async_save and roomy.memory.snapshot == pytest.approx(12 * 7_578_624, rel=0.001)
    tight = first(fixed, cluster(1, 1), roomy.memory.resident - MIB)
    assert tight.memory == roomy.memory._replace(snapshot=0) and "layout.async_save=false" in flags_of(tight.layout)
    brief = replace(fixed, config=changed(fixed.config, {"train.steps": 10}))
    assert first(brief, cluster(1, 1)).memory.snapshot == 0


def test_one_long_sequence_is_split():
    layout = first(scenario(tokens=4096, window=4096), cluster(1, 4)).layout
    assert layout.tp * layout.cp == 4


def test_the_choice_follows_the_memory():
    base, disk = scenario("base", 2048), cluster(offload=Offload(disk_space="1T", disk_gb_per_s=1))
    options = [first(base, disk)]
    with pytest.raises(InputError, match="no layout fits"):
        for _ in range(30):
            options.append(first(base, disk, limit := int(0.8 * options[-1].memory.resident)))
            assert options[-1].memory.resident <= limit
    assert len(options) > 3 and options[-1].layout.offload == "disk"
    assert options[0].time.seconds < options[-1].time.seconds


def test_what_would_fit_does():
    with pytest.raises(
        InputError, match=r"It would fit with (\d+) MiB .* leaving out .* or with (\d+) nodes"
    ) as failure:
        first(scenario("base", zero=1, tp=1, pp=1), cluster(), 850 * MIB)
    words = str(failure.value).split()
    assert first(scenario("base", zero=1, tp=1, pp=1), cluster(), int(words[words.index("for") - 2]) * MIB)
    assert first(scenario("base", zero=1, tp=1, pp=1), cluster(int(words[-2])), 850 * MIB)


def test_pruning_loses_nothing_to_trying_everything():
    small, machines, limit = scenario("tiny", 256), cluster(2, 2, Link(0.05, overlap=0.5)), 200 * MIB
    search = small.search(machines, limit)
    outlines = (outline for mesh in search.meshes() for outline in search.outlines(mesh))
    layouts = (each for outline in outlines for each in search.varied(outline, recompute=[False, True]))
    layouts = (each for layout in layouts for each in search.shardings(layout))
    fastest = min(search.time_model.step_time(layout).seconds for layout in map(search.fitted, layouts) if layout)
    assert first(small, machines, limit).time.seconds <= 1.02 * fastest


@pytest.mark.parametrize(
    ("ranks", "given"),
    [
        (1, {"recompute": True}),
        (6, {}),
        (7, {"micro_batches": 500}),
        (4, {"pp": 2, "schedule": "gpipe", "zero": 3, "tiles": 3}),
        (4, {"cuts": (4,), "offload": "disk", "precision": "float32"}),
    ],
    ids=str,
)
def test_layouts_keep_what_was_given_and_train_takes_their_flags(ranks, given):
    small = scenario("tiny", 1024, **given)
    found = best_layouts(small, cluster(1, ranks), PLENTY)
    assert all(a.time.seconds <= b.time.seconds for a, b in itertools.pairwise(found))
    for layout, _, _ in found:
        assert given.items() <= vars(layout).items()
        check_layout(small.config.model, layout, ranks)
        assert changed(Config(), options.changes(parse(["train", "--out", "run", *flags_of(layout)]))).layout == layout


def test_a_layout_that_cannot_work_is_refused_with_the_nearest():
    with pytest.raises(InputError, match=r"tp 3 does not divide.*nearest"):
        first(scenario(tp=3), cluster(1, 3))


def test_a_bitwise_run_is_planned_in_its_pieces_and_in_layouts_that_keep_its_bits():
    plain = scenario(micro_batches=64)
    exact = replace(plain, config=changed(plain.config, {"train.bitwise": True}))
    layouts = [candidate.layout for candidate in best_layouts(exact, cluster(ranks_per_node=4), PLENTY, count=20)]
    assert {(each.tp, each.cp, each.pp, each.micro_batches) for each in layouts} == {(1, 1, n, n) for n in (1, 2, 4)}
    with pytest.raises(InputError, match="equal bits with --tp 2"):
        best_layouts(replace(exact, config=changed(exact.config, {"layout.tp": 2})), cluster(), PLENTY)
