"""The memory model, against what a real engine allocates."""

import contextlib
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mpitrain.config import PRESETS, Layout, TrainConfig
from mpitrain.cost import limits, memory
from mpitrain.cost.dry_run import kind_of, typical_examples
from mpitrain.cost.memory import default_micro_batches, memory_of
from mpitrain.cost.workload import Workload
from mpitrain.kernels import host_kernels
from mpitrain.model.workspace import StepContext
from mpitrain.optim.adamw import Optimizer
from mpitrain.parallel.engine import Engine
from mpitrain.parallel.partition import Lengths
from mpitrain.plan.kernel_rates import TimedKernels
from tests import tiny

GIB = 1 << 30
TRAIN = TrainConfig(attention_dropout=0.1, eval_every=0)


def lengths_of(model):
    return Lengths(12 if model.encoder_layers else 0, 16)


def stepped(comm, model, layout, kernels, examples):
    engine = Engine(comm, model, layout, kernels, lengths_of(model), True)
    engine.load(lambda parameter, box: parameter.initial(1, box))
    training = StepContext(TRAIN, np.ones(1, np.uint64), np.ones(1, kernels.sum_dtype))
    for _ in range(2):
        getattr(kernels, "start", lambda: None)()
        engine.executor.run(typical_examples(examples, lengths_of(model)), layout.micro_batches, training)
    return contextlib.closing(engine)


def allocated(engine):
    """As the parts of `Memory`."""
    store, executor = engine.buffers, engine.executor
    arenas = [*executor.spare, executor.scratch]
    return {
        "weights": sum(slot.weights.nbytes for slot in store.slots.values()),
        "gradients": store.all_gradients.nbytes,
        "optimiser": sum(array.nbytes for array in Optimizer(engine).state.arrays),
        "activations": sum(len(arena.block) for arena in arenas) / memory.HEADROOM + executor.inputs.used,
        "lent": sum(buffer.nbytes for buffer in (*store.gathered.spare, *store.scattered.spare)),
    }


@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.parametrize("layout", [{}, {"recompute": True, "tiles": 2}])
def test_a_rehearsal_makes_the_real_calls(solo, family, layout):
    model, layout, watch = (
        tiny.model_config(family),
        Layout(micro_batches=1, **layout),
        TimedKernels(host_kernels("float64")),
    )
    workload = Workload(model, TRAIN, 48, lengths_of(model), watch.kernels)
    rehearsed = workload.traces(layout, 3)
    turns = [rehearsed[kind_of(unit)] for unit in workload.model(layout).units]
    with stepped(solo, model, layout, watch, 3):
        real = [call for call, _ in watch.samples if call.kernel != "upload"][1:-1]  # the units' calls only
    expected = [call for turn in turns for call in turn.forward.calls]
    expected += [call for turn in turns[::-1] for call in turn.backward.calls]
    assert [call[:2] for call in real] == [call[:2] for call in expected]
    assert sum(call.size for call in real) == pytest.approx(sum(call.size for call in expected), rel=0.02)


@pytest.mark.parametrize(
    ("family", "ranks", "layout"),
    [
        ("translator", 1, {}),
        ("t5", 1, {"recompute": True, "precision": "bfloat16"}),
        ("gpt2", 2, {"zero": 1}),
        ("marian", 2, {"zero": 2}),
        ("translator", 2, {"zero": 3}),
        ("llama", 2, {"zero": 3, "tiles": 2, "cp": 2}),
        ("llama", 2, {"tp": 2, "sequence_parallel": True}),
        ("translator", 2, {"pp": 2, "schedule": "gpipe"}),
        ("gpt2", 2, {"pp": 2, "schedule": "zero-bubble", "recompute": True}),
        ("translator", 4, {"pp": 2, "tp": 2, "schedule": "interleaved"}),
    ],
    ids=str,
)
def test_the_model_equals_what_the_largest_rank_allocates(comm, family, ranks, layout):
    if comm.size < ranks:
        pytest.skip(f"needs {ranks} ranks")
    if (group := comm.split(0 if comm.rank < ranks else None)) is None:
        return
    model, layout = tiny.model_config(family, 96), Layout(**{"micro_batches": 4, "precision": "float64"} | layout)
    kernels = host_kernels(layout.precision)
    with stepped(group, model, layout, kernels, 16) as engine:
        everyone = group.gather_objects(allocated(engine))
    group.free()
    expected = memory_of(Workload(model, TRAIN, 16 * 16, lengths_of(model), kernels, ranks), layout)
    assert sum(expected[:5]) >= 0.97 * max(sum(parts.values()) for parts in everyone)
    real = next(parts for parts in everyone if tuple(parts.values())[:3] == expected[:3])
    assert expected.activations == pytest.approx(real["activations"], rel=0.08)
    if layout.pp == 1:
        assert expected.buffers == pytest.approx(real["lent"], rel=0.02)


@given(
    st.sampled_from(["gpipe", "1f1b", "interleaved", "zero-bubble"]),
    st.integers(1, 5),
    st.integers(2, 3),
    st.integers(1, 70),
)
def test_a_few_rounds_tell_how_many_micro_batches_are_in_flight(schedule, pp, interleave, micros):
    layout = Layout(pp=pp, schedule=schedule, interleave=interleave, micro_batches=micros)
    assert memory.visits_in_flight(big(), layout) == memory.most_in_flight(layout, micros)


def big(ranks=4, ranks_per_node=1, tokens=8000):
    model = replace(PRESETS["big"].model, vocab_size=32000)
    return Workload(model, TRAIN, tokens, Lengths(25, 25), host_kernels("float16"), ranks, ranks_per_node)


def test_zero_divides_the_state_and_offload_moves_it():
    workload, parameters = big(), 209_129_472
    for zero, bytes_each in enumerate([2 + 4 + 12, 2 + 4 + 12 / 4, 2 + 16 / 4, 18 / 4]):
        assert sum(memory_of(workload, Layout(zero=zero, micro_batches=2))[:3]) == parameters * bytes_each
    offloaded = memory_of(workload, Layout(offload="disk", micro_batches=2))
    assert (offloaded.offloaded, offloaded.optimiser) == (12 * parameters, 12 << 20)


def test_neighbours_buffers_count_as_resident_but_take_no_room():
    apart, together = (memory_of(big(ranks_per_node=count), Layout(micro_batches=2)) for count in (1, 4))
    assert together.total == apart.total == apart.resident == together.resident - together.gradients * 3 // 4


def test_the_default_is_efficient_until_memory_demands_more():
    workload, layout = big(), Layout()
    need = {micros: memory_of(workload, replace(layout, micro_batches=micros)).total for micros in range(1, 81)}
    efficient = -(-2000 // memory.HOST_TOKENS)
    assert default_micro_batches(workload, layout, 100 * GIB) == efficient
    assert default_micro_batches(workload, layout, need[10]) == 10
    assert default_micro_batches(workload, layout, need[10] - 1) == min(n for n in need if need[n] < need[10])
    hopeless = default_micro_batches(workload, layout, GIB)
    assert efficient <= hopeless < 80 and need[hopeless] <= 1.02 * need[80]
    assert default_micro_batches(big(tokens=50), Layout(pp=4), 100 * GIB) == 2  # there are only two examples


def test_the_cure_is_one_that_fits():
    workload = big()
    assert memory.cure(workload, Layout(micro_batches=1), 3 * GIB).startswith("It would fit with --zero 1 --micro")
    assert "--offload disk" in memory.cure(big(ranks=1), Layout(micro_batches=1), 2 * GIB)
    assert "mpitrain plan" in memory.cure(workload, Layout(micro_batches=1), GIB // 8)


def test_training_says_what_it_needs_and_warns_with_the_cure(solo, corpora, tmp_path, monkeypatch, capsys):
    tiny.train(solo, corpora, tmp_path / "roomy", steps=1)
    assert "A rank will need about" in (said := capsys.readouterr().err) and "WARNING" not in said
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "20")
    tiny.train(solo, corpora, tmp_path / "tight", steps=1)
    assert "of its 19 MiB" in (said := capsys.readouterr().err) and "likely to run out of memory. Use --tp" in said


@pytest.mark.parametrize(
    ("files", "environment", "mebibytes"),
    [
        ({"proc/self/cgroup": "0::/job/step\n", "job/memory.max": 64 << 20, "job/step/memory.max": "max\n"}, {}, 64),
        ({"proc/self/cgroup": "3:cpu:/a\n2:memory:/a:b\n", "memory/a:b/memory.limit_in_bytes": 48 << 20}, {}, 48),
        ({"proc/self/cgroup": "0::/outside/the/container\n", "memory.max": 32 << 20}, {"SLURM_MEM_PER_NODE": "0"}, 32),
        ({}, {"SLURM_MEM_PER_CPU": "10", "SLURM_CPUS_ON_NODE": "4", "SLURM_MEM_PER_NODE": "lots"}, 40),
        ({}, {"SLURM_MEM_PER_NODE": "257"}, 256),
    ],
)
def test_the_limit_is_the_least_that_was_granted(tmp_path, files, environment, mebibytes):
    for name, content in files.items():
        path = tmp_path / ("" if name.startswith("proc") else "sys/fs/cgroup") / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(str(content))
    assert limits.node_bytes(tmp_path, environment) == mebibytes << 20


def test_all_ranks_take_the_smallest_limit(comm, monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "64" if comm.rank == comm.size - 1 else "128")
    sharers = Counter(comm.hosts)[comm.hosts[-1]]
    assert limits.rank_limit(comm, host_kernels("float64")) == int(limits.USABLE * ((64 << 20) // sharers))
