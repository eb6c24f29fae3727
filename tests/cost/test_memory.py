"""The memory model, against what a real engine allocates."""

import contextlib
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mpitrain.batch import Lengths
from mpitrain.config import PRESETS, Layout, TrainConfig
from mpitrain.console import Console
from mpitrain.cost import fitting, limits, peak_memory, zero_trace
from mpitrain.cost.micro_batches import HOST_TOKENS, default_micro_batches
from mpitrain.cost.peak_memory import memory_of
from mpitrain.cost.step_time import StepTimeModel
from mpitrain.cost.workload import Workload
from mpitrain.kernels import host_kernels
from mpitrain.kernels.arena import HEADROOM
from mpitrain.model.workspace import StepContext
from mpitrain.optim import make_optimizer
from mpitrain.parallel.dry_run import typical_batch
from mpitrain.parallel.engine import Engine
from mpitrain.plan.cluster_files import read_cluster
from mpitrain.plan.kernel_rates import TimedKernels
from mpitrain.training.teacher import Teacher
from tests import tiny
from tests.kernels.narrow import narrow_kernels

GIB = 1 << 30
TRAIN = TrainConfig(attention_dropout=0.1, eval_every=0)


def lengths_of(model):
    return Lengths(12 if model.encoder_layers else 0, 16)


def stepped(comm, model, layout, kernels, examples, train=TRAIN):
    engine = Engine(comm, model, layout, kernels, lengths_of(model), train)
    engine.load(lambda parameter, box: parameter.initial(1, box))
    context = StepContext(train, np.ones(1, np.uint64), np.ones(1, kernels.sum_dtype))
    batch = engine.pack(typical_batch(examples, lengths_of(model)), layout.micro_batches)
    for _ in range(2):
        getattr(kernels, "start", lambda: None)()
        engine.forward_backward(batch, context)
        engine.finish_gradient_sync()
    return contextlib.closing(engine)


def allocated(engine, train):
    """As the parts of `Memory`."""
    buffers, executor = engine.buffers, engine.executor
    arenas = [*executor.spare, executor.scratch]
    gradients = list(buffers.all_gradients)
    if buffers.exact:
        gradients += [*buffers.rounded_gradients.values(), *buffers.squares.values(), *buffers.exact.spare]
    return {
        "weights": sum(array.nbytes for array in buffers.flat_weights.values()),
        "gradients": sum(array.nbytes for array in gradients),
        "optimizer": sum(
            array.nbytes for each in make_optimizer(engine, train).arrays.values() for array in each.arrays
        ),
        "activations": sum(arena.capacity for arena in arenas) / HEADROOM,
        "pools": sum(buffer.nbytes for pool in buffers.pools for buffer in pool.spare),
    }


def changed_model(family, vocab_size=23, **changes):
    return replace(tiny.model_config(family, vocab_size), **changes)


@pytest.mark.parametrize(
    ("model", "train"),
    [
        *(pytest.param(tiny.model_config(family), {}, id=family) for family in tiny.FAMILIES),
        pytest.param(
            changed_model("llama", decoder_layers=3, sliding_window=4, full_attention_layers=(1,)), {}, id="windows"
        ),
        pytest.param(changed_model("qwen3.5"), {}, id="delta"),
        pytest.param(changed_model("llama"), {"lora_rank": 2}, id="LoRA"),
        pytest.param(changed_model("marian"), {"consistency": 1.0}, id="R-Drop"),
        pytest.param(changed_model("t5"), {"freeze": ("embedding.*", "encoder.0.*", "decoder.1.*")}, id="frozen"),
    ],
)
@pytest.mark.parametrize("layout", [{}, {"recompute": True, "tiles": 2}], ids=["plain", "recomputed"])
def test_a_dry_run_makes_the_real_calls(solo, model, train, layout):
    layout, train = Layout(micro_batches=1, **layout), replace(TRAIN, **train)
    timed = TimedKernels(host_kernels("float64"))
    traces = Workload(model, train, 48, lengths_of(model), timed.kernels).traces(layout, 3)
    with stepped(solo, model, layout, timed, 3, train):
        real = [call for call, _ in timed.samples if call.kernel != "upload"][1:-1]  # The units' calls only.
    expected = [call for trace in traces for call in trace.forward.calls]
    expected += [call for trace in traces[::-1] for call in trace.backward.calls]
    if train.consistency:  # Pairing the rows needs their labels' values, so a dry run's uploads and copies differ.
        real, expected = ([call for call in each if call.kernel not in ("upload", "copy")] for each in (real, expected))
    if model.experts:  # A dry run routes evenly, and so cuts the same arithmetic at other places.
        assert sum(call.flops for call in real) == sum(call.flops for call in expected)
        real, expected = ([c for c in each if c.kernel not in ("upload", "matmul")] for each in (real, expected))
    assert [call[:2] for call in real] == [call[:2] for call in expected]
    assert sum(call.nbytes for call in real) == pytest.approx(sum(call.nbytes for call in expected), rel=0.02)


@pytest.mark.parametrize(
    ("family", "ranks", "layout", "train"),
    [
        ("translator", 1, {}, {}),
        ("t5", 1, {"recompute": True, "precision": "bfloat16"}, {}),
        ("llama", 1, {}, {"lora_rank": 2}),
        ("gpt2", 2, {"zero": 1}, {}),
        ("marian", 2, {"zero": 2}, {}),
        ("translator", 2, {"zero": 3}, {}),
        ("llama", 2, {"zero": 3}, {"lora_rank": 2}),
        ("translator", 2, {"zero": 2}, {"freeze": ("encoder.*",)}),
        ("llama", 2, {"zero": 3, "tiles": 2, "cp": 2}, {}),
        ("qwen3.5", 2, {"cp": 2}, {}),
        ("llama", 2, {"tp": 2, "sequence_parallel": True}, {}),
        ("translator", 2, {"pp": 2, "schedule": "gpipe"}, {}),
        ("gpt2", 2, {"pp": 2, "schedule": "zero-bubble", "recompute": True}, {}),
        ("translator", 4, {"pp": 2, "tp": 2, "schedule": "interleaved"}, {}),
        ("gpt2", 4, {"zero": 3, "zero_group": 2}, {}),
        ("shared", 2, {"ep": 2, "zero": 2}, {}),
        ("olmoe", 4, {"ep": 2, "zero": 3}, {}),
        ("gpt2", 1, {"precision": "float32"}, {"bitwise": True, "piece_tokens": 64}),
        ("translator", 2, {"zero": 2, "precision": "float32"}, {"bitwise": True, "piece_tokens": 32}),
    ],
    ids=str,
)
def test_the_model_equals_what_the_largest_rank_allocates(comm, family, ranks, layout, train):
    if comm.size < ranks:
        pytest.skip(f"needs {ranks} ranks")
    if (group := comm.split(0 if comm.rank < ranks else None)) is None:
        return
    model, train = changed_model(family, 96, decoder_layers=5), replace(TRAIN, **train)
    layout = Layout(**{"micro_batches": 4, "precision": "float64"} | layout)
    kernels = narrow_kernels(layout.precision)
    with stepped(group, model, layout, kernels, 16, train) as engine:
        everyone = group.gather_objects(allocated(engine, train))
    group.free()
    workload = Workload(model, train, 16 * 16, lengths_of(model), kernels, ranks)
    expected = memory_of(workload, layout)
    inputs = 2 * 4 * workload.micro_batch(layout, workload.largest_micro_batch(layout))[1]  # They lie in no arena.
    assert sum(expected[:5]) >= 0.97 * max(sum(parts.values()) for parts in everyone)
    real = next(parts for parts in everyone if tuple(parts.values())[:2] == expected[:2])
    assert expected.optimizer == pytest.approx(real["optimizer"], rel=0.02)  # It has no state for padding.
    assert expected.activations - inputs == pytest.approx(real["activations"], rel=0.08)
    if layout.pp == 1:
        assert expected.buffers == pytest.approx(real["pools"], rel=0.02)


@given(
    st.sampled_from(["gpipe", "1f1b", "interleaved", "zero-bubble"]),
    st.integers(1, 5),
    st.integers(2, 3),
    st.integers(1, 70),
)
def test_a_few_rounds_tell_how_many_micro_batches_are_in_flight(schedule, pp, interleave, micros):
    layout = Layout(pp=pp, schedule=schedule, interleave=interleave, micro_batches=micros)
    assert peak_memory.in_flight(big(), layout) == peak_memory.most_in_flight(layout, micros)


def big(ranks=4, ranks_per_node=1, tokens=8000):
    model = replace(PRESETS["big"].model, vocab_size=32000)
    return Workload(model, TRAIN, tokens, Lengths(25, 25), host_kernels("float16"), ranks, ranks_per_node)


def test_zero_divides_the_state_and_offload_moves_it():
    workload, parameters = big(), 209_129_472
    for zero, bytes_each in enumerate([2 + 4 + 12, 2 + 4 + 12 / 4, 2 + 16 / 4, 18 / 4]):
        assert sum(memory_of(workload, Layout(zero=zero, micro_batches=2))[:3]) == parameters * bytes_each
    offloaded = memory_of(workload, Layout(offload="disk", micro_batches=2))
    assert (offloaded.offloaded, offloaded.optimizer) == (12 * parameters, 12 << 20)


def test_hybrid_sharding_divides_by_its_group_and_frozen_weights_cost_only_themselves():
    parameters = 209_129_472
    assert sum(memory_of(big(ranks=8), Layout(zero=3, zero_group=2, micro_batches=2))[:3]) == parameters * 18 / 2
    lora = replace(big(), train=replace(TRAIN, lora_rank=8))
    adapters = lora.model(Layout()).trained_parameter_count
    assert sum(memory_of(lora, Layout(micro_batches=2))[:3]) == 2 * parameters + 18 * adapters < 3 * parameters


@pytest.mark.parametrize("lora_rank", [0, 8])
def test_a_few_layers_tell_the_size_of_zeros_pools(monkeypatch, lora_rank):
    def pools():
        model = replace(big().config, decoder_layers=20, width=256, ffn_width=700)
        workload = replace(big(), config=model, train=replace(TRAIN, lora_rank=lora_rank))
        return memory_of(workload, Layout(zero=3, micro_batches=1)).buffers

    sampled = pools()
    monkeypatch.setattr(zero_trace, "SAMPLED", 20)
    assert sampled == pytest.approx(pools(), rel=0.1)


def test_neighbours_buffers_count_as_resident_but_take_no_room():
    apart, together = (memory_of(big(ranks_per_node=count), Layout(micro_batches=2)) for count in (1, 4))
    assert together.total == apart.total == apart.resident == together.resident - together.gradients * 3 // 4


def test_the_default_is_efficient_until_memory_demands_more():
    workload, layout = big(), Layout()
    need = {micros: memory_of(workload, replace(layout, micro_batches=micros)).total for micros in range(1, 81)}
    efficient = -(-2000 // HOST_TOKENS)
    assert default_micro_batches(workload, layout, 100 * GIB) == efficient
    assert default_micro_batches(workload, layout, need[10]) == 10
    assert default_micro_batches(workload, layout, need[10] - 1) == min(n for n in need if need[n] < need[10])
    hopeless = default_micro_batches(workload, layout, GIB)
    assert efficient <= hopeless < 80 and need[hopeless] <= 1.02 * need[80]
    assert default_micro_batches(big(tokens=50), Layout(pp=4), 100 * GIB) == 2  # there are only two examples


def test_the_advice_is_one_that_fits():
    workload = big()
    assert fitting.advice_to_fit(workload, Layout(micro_batches=1), 3 * GIB).startswith(
        "It would fit with --zero 1 --micro"
    )
    assert "--offload disk" in fitting.advice_to_fit(big(ranks=1), Layout(micro_batches=1), 2 * GIB)
    assert "mpitrain plan" in fitting.advice_to_fit(workload, Layout(micro_batches=1), GIB // 8)


def test_training_says_what_it_needs_and_warns_with_the_advice(solo, corpora, tmp_path, monkeypatch, capsys):
    tiny.train(solo, corpora, tmp_path / "roomy", steps=1)
    assert "A rank will need about" in (said := capsys.readouterr().err) and "out of memory" not in said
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


def test_saves_pause_for_the_true_reason(solo, capsys):
    workload = replace(big(ranks=1), config=tiny.model_config("translator"))
    assert not fitting.fit_to_memory(solo, workload, Layout(offload="disk"), Console(True)).async_save
    assert "pause training, since --offload disk" in capsys.readouterr().err


@pytest.mark.parametrize("loss", ["distill", "dpo"])
def test_a_teachers_or_a_references_pass_is_planned(solo, loss):
    """With the memory that it really takes, and with the time of its own matmuls."""
    model, teacher = changed_model("llama", 96), changed_model("llama", 96, width=24) if loss == "distill" else None
    train = replace(TRAIN, loss=loss, beta=0.1, teacher="name", lora_rank=0 if teacher else 2)
    layout, lengths = Layout(micro_batches=4), Lengths(0, 32, group=2)
    timed = TimedKernels(host_kernels("float64"))
    with contextlib.closing(Engine(solo, model, layout, timed, lengths, train)) as engine:
        engine.load(read := lambda parameter, box: parameter.initial(1, box))
        engines = [engine, engine.frozen_beside(teacher, read)] if teacher else [engine]
        engine.teacher = Teacher(engines[1]) if teacher else None
        batch = engine.pack(typical_batch(16, lengths), 4)
        for _ in range(2):
            timed.start()
            engine.forward_backward(batch, StepContext(train, np.ones(1, np.uint64), np.ones(1)))
    arenas = [
        arena for one in engines for arena in (*one.executor.spare, one.executor.scratch, *one.executor.alternating)
    ]
    arenas += [engine.teacher.arena] if teacher else []
    workload = Workload(model, train, 16 * 32, lengths, timed.kernels, teacher=teacher)
    memory = memory_of(workload, layout)
    assert memory.weights == sum(array.nbytes for one in engines for array in one.buffers.flat_weights.values())
    assert 1 <= memory.activations / (sum(arena.capacity for arena in arenas) / HEADROOM) < 1.2
    traces = [trace for each in (workload, workload.companion) for trace in each.traces(layout, 4)]
    planned = 4 * sum(call.flops for trace in traces for call in trace.forward.calls + trace.backward.calls)
    # The teacher's logits are planned in its own pass, and made in the student's.
    assert planned == sum(call.flops for call, _ in timed.samples)
    alone = Workload(model, replace(train, loss="cross-entropy"), 16 * 32, lengths, timed.kernels)
    with_it, without = (
        StepTimeModel(each, read_cluster("epyc").resized(1, 1).with_links()).step_time(layout)
        for each in (workload, alone)
    )
    assert with_it.compute > 1.2 * without.compute
