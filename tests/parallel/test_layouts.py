"""The layout never changes the result. One process is the oracle; `make test` runs this on 8 ranks.

Rows whose every setting another row has too, and those of `NEWER`, are left to `make test-slow`.
With MPITRAIN_PRETEND_NODE_SIZE=2 in the environment, every layout runs across pretend nodes.
"""

import numpy as np
import pytest

import mpitrain
from mpitrain.data.corpus import Corpus
from mpitrain.errors import InputError
from mpitrain.weights.choosing import open_checkpoint
from tests import rewarded, tiny
from tests.comm.nodes import on_pretend_nodes
from tests.data.files import write
from tests.launch import ROOT
from tests.parallel.steps import first_ranks

SP = {"sequence_parallel": True}
INTERLEAVED, ZERO_BUBBLE = {"schedule": "interleaved"}, {"schedule": "zero-bubble"}
TABLE = [
    ("translator", 1, {"micro_batches": 3, "recompute": True, "tiles": 2, "offload": "disk"}),
    ("translator", 2, {}),
    ("translator", 3, {}),
    ("translator", 4, {}),
    ("translator", 7, {"micro_batches": 4}),  # more micro-batches than sentences
    ("translator", 3, {"zero": 1, "offload": "host"}),
    ("translator", 3, {"zero": 2, "micro_batches": 2, "offload": "disk"}),
    ("translator", 5, {"zero": 3, "tiles": 3, "recompute": True}),
    ("translator", 3, {"tp": 3}),
    ("translator", 4, {"tp": 4, **SP}),
    ("translator", 3, {"cp": 3}),
    ("translator", 2, {"pp": 2, "schedule": "gpipe", "micro_batches": 1}),
    ("translator", 5, {"pp": 5, "micro_batches": 12}),
    ("translator", 3, {"pp": 3, **INTERLEAVED, "micro_batches": 4}),
    ("translator", 3, {"pp": 3, **ZERO_BUBBLE, "micro_batches": 4}),
    ("translator", 6, {"pp": 3, "cuts": [1, 13], "zero": 3, "micro_batches": 2}),  # only an embedding; only the head
    ("translator", 4, {"pp": 4, "cuts": [5, 6, 7], "micro_batches": 2}),  # on both sides of the bridge
    ("translator", 8, {"pp": 2, "tp": 2, "zero": 1, "micro_batches": 2}),
    ("translator", 8, {"pp": 2, "tp": 2, "cp": 2, **SP, **ZERO_BUBBLE, "zero": 3, "micro_batches": 2}),
    ("marian", 6, {"tp": 3, **SP, "zero": 2, "tiles": 2, "recompute": True}),
    ("marian", 4, {"pp": 2, **ZERO_BUBBLE, "zero": 2, "recompute": True, "micro_batches": 3}),
    ("marian", 4, {"tp": 2, "cp": 2}),
    ("t5", 6, {"tp": 2, "pp": 3, **SP, "micro_batches": 2}),
    ("t5", 4, {"cp": 2, "pp": 2, **INTERLEAVED, "interleave": 3, "zero": 3, "micro_batches": 3}),
    ("gpt2", 6, {"tp": 3, "zero": 3}),
    ("gpt2", 4, {"tp": 2, "pp": 2, **SP, "schedule": "gpipe", "recompute": True, "micro_batches": 3}),
    ("gpt2", 5, {"cp": 5, "zero": 1}),
    ("llama", 6, {"tp": 3, "cp": 2, **SP}),
    ("llama", 6, {"pp": 3, **INTERLEAVED, "zero": 2, "micro_batches": 2}),
    ("llama", 8, {"tp": 2, "cp": 2, "zero": 3, "tiles": 2, "offload": "disk"}),
    ("shared", 3, {"ep": 3}),  # 5 experts
    ("shared", 8, {"ep": 2, "tp": 2, **SP, "zero": 3, "micro_batches": 2}),
]
COVERED = [TABLE[index] for index in (1, 3, 8, 10, 12, 13, 14, 17, 21)]
FAST_KERNELS = [TABLE[index] for index in (1, 20, 25, 18, 22, 29)]
HYBRID = {"zero_group": 2}
CHAT = {"corpus": "chat", "batch_tokens": 20, "data.window": None}
NEWER = [  # on pretend nodes of 2 ranks
    (
        "llama3",
        8,
        {"tp": 2, "pp": 2, "zero": 3, "micro_batches": 2},
        {"lora_rank": 2, "lora_alpha": 16, "lora_dropout": 0.1, "steps": 20},
    ),
    (
        "qwen2",
        4,
        {"zero": 2, **HYBRID, "micro_batches": 2},
        CHAT,
    ),
    ("qwen3", 8, {"tp": 2, "pp": 2, "zero": 1}, {"optimizer": "muon", "lr_scale": {"*norm*": 2}}),
    ("qwen3.5", 6, {"tp": 2, "cp": 3, **SP, "zero": 3, "recompute": True}, {"optimizer": "muon"}),
    (
        "qwen3.5",
        4,
        {"cp": 2, "pp": 2, **ZERO_BUBBLE, "zero": 2, "micro_batches": 2},
        {"lora_rank": 2, "lora_alpha": 64},
    ),
    ("qwen3.5-moe", 6, {"tp": 3, "zero": 1}, {"corpus": "documents", "data.isolate_documents": True}),
    ("delta-translator", 8, {"tp": 2, "pp": 2, **INTERLEAVED, "micro_batches": 2}, {}),
    ("mistral", 6, {"cp": 3, "zero": 3, **HYBRID}, {"corpus": "documents", "data.isolate_documents": True}),
    ("gemma3", 4, {"tp": 2, "cp": 2, **SP, "recompute": True}, {"decay": "wsd", "warmup": 0, "cooldown": 0.7}),
    ("bart", 4, {"pp": 2, **ZERO_BUBBLE, "zero": 2, "micro_batches": 2}, {"freeze": ["encoder.*"]}),
    ("mbart", 6, {"zero": 1, "zero_group": 3, "cp": 2}, {"data.subword_dropout": 0.2, "consistency": 2.0}),
    ("marian", 8, {"tp": 2, "cp": 2, "pp": 2, **SP, **ZERO_BUBBLE, "micro_batches": 2}, {"lora_rank": 2}),
    ("marian", 8, {"tp": 2, "cp": 2, "pp": 2, **SP, "micro_batches": 2}, {"consistency": 3.0}),
    ("nllb", 3, {"micro_batches": 2}, {"corpus": "two", "data.temperature": 3}),
    ("mt5", 8, {"pp": 2, "zero": 3, **HYBRID, "tiles": 2, "micro_batches": 2}, {"consistency": 1.0}),
    ("olmoe", 8, {"ep": 2, "tp": 2, "cp": 2, **SP, "zero": 1, "recompute": True}, {"optimizer": "muon"}),
    (
        "experts",
        8,
        {"ep": 4, "pp": 2, **ZERO_BUBBLE, "zero": 3, "micro_batches": 3},
        {"lora_rank": 2, "lora_alpha": 16},
    ),
    ("switch", 8, {"ep": 2, "zero": 2, "zero_group": 4, "micro_batches": 4}, {"freeze": ["*.0.*.experts.*"]}),
]
BITWISE = [  # A family, its settings, and a layout for each step. More than 2 ranks lie on pretend nodes.
    (
        "translator",
        {"eval_sentences": 0},
        [(3, {"zero": 1, "threads": 2}), (8, {"pp": 2, **ZERO_BUBBLE, "zero": 3}), (5, {"micro_batches": 2})],
    ),
    (
        "t5",
        {"consistency": 1.0, "data.subword_dropout": 0.2, "layout.precision": "bfloat16"},
        [(4, {"pp": 2, **INTERLEAVED, "zero": 2}), (6, {"zero": 3, **HYBRID}), (2, {"recompute": True})],
    ),
    (
        "qwen3",
        {"optimizer": "muon"},
        [(5, {"zero": 2, "offload": "disk"}), (6, {"pp": 3, "schedule": "gpipe"}), (3, {"zero": 3})],
    ),
    (
        "qwen2",
        {"lora_rank": 2, "lora_dropout": 0.1, **CHAT, "piece_tokens": 8},
        [(2, {"zero": 3}), (4, {"pp": 2, **ZERO_BUBBLE, "recompute": True}), (3, {})],
    ),
    ("shared", {}, [(3, {"zero": 2}), (4, {"pp": 2, **ZERO_BUBBLE, "recompute": True}), (2, {"threads": 2})]),
    ("qwen3.5", {}, [(3, {"zero": 3, "threads": 2}), (4, {"pp": 2, **ZERO_BUBBLE}), (2, {"recompute": True})]),
    ("llama", {"loss": "dpo"}, [(3, {"zero": 3}), (4, {"pp": 2, **ZERO_BUBBLE})]),
    ("translator", {"loss": "cpo", "lora_rank": 2}, [(3, {}), (2, {"pp": 2})]),
    ("gpt2", {"loss": "distill"}, [(3, {"zero": 3}), (4, {"pp": 2})]),
]
NOT_BITWISE = {"bitwise": False, "piece_tokens": None}
VALIDATED = {"eval_every": 3, "eval_sentences": 2}


def named(cases, slow=()):
    def param(case):
        name = "-".join([case[0], str(case[1]), *(f"{key}={value}" for key, value in case[2].items())])
        return pytest.param(*case, id=name, marks=[pytest.mark.slow] * (case in slow))

    return list(map(param, cases))


@pytest.fixture(scope="module")
def shared(comm, corpora):
    return comm.broadcast_object(corpora)


@pytest.fixture(scope="module")
def oracle(solo, corpora, tmp_path_factory):
    folder = tmp_path_factory.mktemp("oracle")

    def run(family, precision="float64", steps=3):
        out = folder / f"{family}-{precision}-{steps}"
        if not out.exists():
            tiny.train(solo, corpora, out, family, {"precision": precision}, steps=steps, **VALIDATED)
        return out

    return run


def assert_same(run, expected, relative=1e-9):
    assert (tiny.curve(expected)[:, 4] > tiny.TRAINING["clip"]).all()
    np.testing.assert_allclose(tiny.curve(run), tiny.curve(expected), rtol=relative)
    loads = [[record.get("expert_load") for record in tiny.records(each)] for each in (run, expected)]
    assert loads[0] == loads[1]
    ours, theirs = (tiny.records(each, "valid_loss")[-1] for each in (run, expected))
    assert ours["valid_loss"] == pytest.approx(theirs["valid_loss"], rel=relative)
    # The first moment is a sum of gradients, so it shows a wrong scale that Adam would hide.
    moments = [tiny.tensors(each, "first_moment") for each in (run, expected)]
    np.testing.assert_allclose(*moments, rtol=0, atol=relative * np.abs(moments[1]).max())
    if relative == 1e-9:
        np.testing.assert_allclose(tiny.tensors(run), tiny.tensors(expected), rtol=0, atol=1e-9)
        assert ours.get("samples") == theirs.get("samples")


@pytest.mark.parametrize(("family", "ranks", "layout"), named(TABLE, slow=COVERED))
def test_layout_matches_one_process(comm, shared, oracle, common_path, family, ranks, layout):
    with first_ranks(comm, ranks) as group:
        if group:
            tiny.train(group, shared, common_path, family, layout, **VALIDATED)
    if comm.rank == 0:
        assert_same(common_path, oracle(family))


def other_corpora(solo, shared, folder, kind):
    if kind == "chat":
        return ROOT / "tests/formats/corpus-v2.h5"
    if kind == "two":
        return [shared.pairs, tiny.prepare_pairs(solo, folder, 9, vocab=shared.pairs)]
    if kind == "documents":
        paths = [write(folder / f"{number}.txt", "The cat sat."[number:]) for number in range(8)]
        return mpitrain.prepare(folder / "text.h5", comm=solo, text=paths, valid_text=paths, vocab_type="char")
    return None


def data_and_settings(comm, solo, shared, folder, family, settings):
    settings = VALIDATED | settings
    kind = settings.pop("corpus", None)
    data = comm.on_root(lambda: other_corpora(solo, shared, folder, kind))
    if "lora_rank" in settings:
        base = {"steps": 1, "data.window": None} if data else {"steps": 1}
        settings["init"] = comm.on_root(lambda: tiny.train(solo, shared, folder / "base", family, data=data, **base))
    return data, settings


@pytest.mark.slow
@pytest.mark.parametrize(("family", "ranks", "layout", "settings"), named(NEWER))
def test_layout_across_nodes_matches_one_process(comm, solo, shared, common_path, family, ranks, layout, settings):
    data, settings = data_and_settings(comm, solo, shared, common_path, family, settings)
    with first_ranks(comm, ranks) as group:
        if group:
            nodes = on_pretend_nodes(group, 2)
            tiny.train(nodes, shared, common_path / "run", family, layout, data, **settings)
            nodes.free()
    if comm.rank == 0:
        assert_same(common_path / "run", tiny.train(solo, shared, common_path / "one", family, data=data, **settings))


def post_training(comm, solo, shared, oracle, folder, family, settings):
    """The data and settings for a loss that needs a teacher, or preferences and a model to start from."""
    data = shared.of(family)
    settings = settings | {"eval_every": 3, "eval_sentences": 0}
    if settings["loss"] == "distill":
        other = {"model.width": 16, "model.decoder_layers": 1, "steps": 1}
        settings["teacher"] = comm.on_root(lambda: tiny.train(solo, shared, folder / "teacher", family, **other))
    else:
        data = comm.on_root(lambda: tiny.prepare_preferences(solo, folder, data, data == shared.pairs))
        base = comm.on_root(lambda: oracle(family))
        settings = {"init": base, "beta": 0.5, "batch_tokens": 250, "data.window": None} | settings
    return data, settings


def all_bits(run):
    """The digest of the weights and the optimizer's state, and every logged number but the time."""
    return open_checkpoint(run).file.digest(), [record | {"seconds": 0} for record in tiny.records(run, "step")]


@pytest.mark.parametrize(
    ("family", "settings", "legs"),
    [pytest.param(*row, id=f"{row[0]}-{at}", marks=[pytest.mark.slow] * (at > 0)) for at, row in enumerate(BITWISE)],
)
def test_bitwise_gives_the_bits_of_one_process(comm, solo, shared, oracle, common_path, family, settings, legs):
    if "loss" in settings:
        data, settings = post_training(comm, solo, shared, oracle, common_path, family, settings)
    else:
        data, settings = data_and_settings(comm, solo, shared, common_path, family, settings)
    settings = {"bitwise": True, "piece_tokens": 16} | settings | {"eval_every": 1}
    float32 = {"precision": "float32", "threads": 1}
    for step, (ranks, layout) in enumerate(legs, 1):
        with first_ranks(comm, ranks) as group:
            if group:
                nodes = on_pretend_nodes(group, 2)
                tiny.train(nodes, shared, common_path / "run", family, float32 | layout, data, steps=step, **settings)
                nodes.free()
    if comm.rank == 0:
        expected = tiny.train(solo, shared, common_path / "one", family, float32, data, steps=len(legs), **settings)
        assert all_bits(common_path / "run") == all_bits(expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings"),
    [("llama", {"piece_tokens": 16, "beta": 0.5}), ("translator", {"piece_tokens": 24, "lora_rank": 2})],
)
def test_bitwise_draws_and_trains_as_one_process_does(comm, solo, shared, oracle, common_path, family, settings):
    """A bundle has one prompt, or two; and the last step has fewer of them than there are ranks."""
    base, data = comm.on_root(lambda: (oracle(family), rewarded.prepare(solo, shared, common_path, family)))
    settings = settings | {"bitwise": True, "init": base, "max_new_tokens": 4, "eval_every": 1}
    legs = [(3, {"zero": 3, "threads": 2}), (4, {"pp": 2, **ZERO_BUBBLE}), (5, {})]
    float32 = {"precision": "float32", "threads": 1}
    for step, (ranks, layout) in enumerate(legs, 1):
        with first_ranks(comm, ranks) as group:
            if group:
                rewarded.train(group, data, common_path / "run", family, float32 | layout, steps=step, **settings)
    if comm.rank == 0:
        expected = rewarded.train(solo, data, common_path / "one", family, float32, steps=len(legs), **settings)
        assert all_bits(common_path / "run") == all_bits(expected)
        plain = rewarded.train(solo, data, common_path / "plain", family, **settings | NOT_BITWISE)
        assert rewarded.curve(plain)[:, -1].all()
        np.testing.assert_allclose(rewarded.curve(expected), rewarded.curve(plain), rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("axis", ["tp", "cp", "ep"])
def test_bitwise_refuses_what_cuts_a_piece(comm, shared, common_path, axis):
    with first_ranks(comm, 2) as group:
        if group:
            with pytest.raises(InputError, match=f"cannot give equal bits with --{axis} 2"):
                tiny.train(group, shared, common_path, "switch", {axis: 2, "precision": "float32"}, bitwise=True)


@pytest.mark.parametrize(("family", "ranks", "layout"), named(FAST_KERNELS, slow=FAST_KERNELS[3:]))
def test_fast_kernels_match_to_rounding(comm, shared, oracle, common_path, family, ranks, layout):
    with first_ranks(comm, ranks) as group:
        if group:
            tiny.train(group, shared, common_path, family, layout | {"precision": "float32"}, **VALIDATED)
    if comm.rank == 0:
        assert_same(common_path, oracle(family), relative=1e-4)


def test_a_run_continues_in_any_layout(comm, shared, oracle, common_path):
    legs = [(4, {"tp": 2, "zero": 3}), (1, {}), (3, {"pp": 3, "tiles": 2}), (6, {"tp": 3, "cp": 2, "zero": 1})]
    for leg, (ranks, layout) in enumerate(legs, 1):
        with first_ranks(comm, ranks) as group:
            if group:  # the third leg crosses the end of the first epoch
                tiny.train(group, shared, common_path, layout=layout, steps=4 * leg, eval_every=16 * (leg == 4))
    if comm.rank == 0:
        np.testing.assert_allclose(tiny.curve(common_path), tiny.curve(oracle("translator", steps=16)), rtol=1e-9)
        np.testing.assert_allclose(tiny.tensors(common_path), tiny.tensors(oracle("translator", steps=16)), atol=1e-9)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_resuming_is_bit_exact_in_parallel(comm, shared, common_path, narrow_arrays, precision):
    """A checkpoint holds one copy of each replicated or tied weight, so this also shows the copies equal."""
    layout = {"tp": 2, "pp": 2, "precision": precision, "micro_batches": 2, "zero": 1}
    with first_ranks(comm, 4) as group:
        for name, steps in (("whole", 4), ("resumed", 2), ("resumed", 4)) if group else ():
            tiny.train(group, shared, common_path / name, layout=layout, steps=steps)
    np.testing.assert_array_equal(tiny.tensors(common_path / "resumed", ""), tiny.tensors(common_path / "whole", ""))


@pytest.mark.parametrize("examples", [1, 7, 101])
def test_each_example_is_seen_once_an_epoch(comm, solo, shared, common_path, examples):
    path = comm.on_root(lambda: tiny.prepare_pairs(solo, common_path, examples, vocab=shared.pairs))
    corpus = Corpus(path)
    epoch = sum(len(ids) + 1 for ids in corpus.vocabulary.encode([pair["target"] for pair in corpus.decoded("train")]))
    steps = 2 if examples < 100 else 4
    settings = tiny.settings(steps=steps, batch_tokens=epoch if examples < 100 else epoch * 2 // 3)
    mpitrain.train(comm=comm, data=path, out=common_path / "run", precision="float64", settings=settings)
    assert tiny.curve(common_path / "run")[:, 1].reshape(2, -1).sum(1).tolist() == [epoch, epoch]


@pytest.mark.parametrize(
    ("ranks", "layout"), [(3, {}), (2, {"tp": 2}), (4, {"pp": 2, "zero": 3}), (4, {"cp": 2, "tp": 2, **SP})]
)
def test_decoding_is_the_same_in_any_layout(comm, solo, oracle, ranks, layout):
    translator, writer = comm.on_root(lambda: (oracle("translator"), oracle("llama")))

    def decode(group, **layout):
        models = [mpitrain.load(run, comm=group, precision="float64", **layout) for run in (translator, writer)]
        lines = models[0].translate(["The dog.", "", "A cat sleeps.", "Hi"], beam=3)
        results = lines, models[1].generate("The ", 20, top_p=0.9), round(models[1].evaluate_text("The cat")["loss"], 9)
        for model in models:
            model.close()
        return results

    with first_ranks(comm, ranks) as group:
        results = decode(group, **layout) if group else None
    if comm.rank == 0:
        assert results == decode(solo)


EVERY_AXIS = {"pp": 2, "tp": 2, "cp": 2, "zero": 3, "micro_batches": 2}
NO_DROPOUT = {"dropout": 0, "attention_dropout": 0, "activation_dropout": 0}  # so that a pair shares its prompt
POST_TRAINING = [
    ("llama", 8, EVERY_AXIS, {"loss": "dpo", **NO_DROPOUT}),
    ("translator", 8, EVERY_AXIS | {"tiles": 2}, {"loss": "distill", "teacher_temperature": 2}),
    ("translator", 8, EVERY_AXIS | SP, {"loss": "dpo", "lora_rank": 2}),
    ("translator", 8, EVERY_AXIS | ZERO_BUBBLE, {"loss": "ipo"}),
    ("gpt2", 8, EVERY_AXIS | {"tiles": 2}, {"loss": "simpo", "beta": 2, "label_smoothing": 0.1}),
    ("marian", 8, EVERY_AXIS | INTERLEAVED, {"loss": "cpo", **NO_DROPOUT}),
    ("llama", 8, EVERY_AXIS | SP, {"loss": "distill", "teacher_weight": 0.8}),
]


@pytest.mark.parametrize(("family", "ranks", "layout", "settings"), named(POST_TRAINING, slow=POST_TRAINING[2:]))
def test_post_training_matches_one_process(comm, solo, shared, oracle, common_path, family, ranks, layout, settings):
    """The last step is resumed on replicas, with more micro-batches than there are examples."""
    data, settings = post_training(comm, solo, shared, oracle, common_path, family, settings)
    for steps, count, leg in (2, ranks, layout), (3, 3, {"zero": 3, "micro_batches": 3, "tiles": 2}):
        with first_ranks(comm, count) as group:
            if group:
                tiny.train(group, shared, common_path / "run", family, leg, data, steps=steps, **settings)
    if comm.rank == 0:
        assert_same(common_path / "run", tiny.train(solo, shared, common_path / "one", family, data=data, **settings))


GRPO = [
    ("llama", 8, EVERY_AXIS | SP, {}),
    ("translator", 8, EVERY_AXIS | ZERO_BUBBLE | {"tiles": 2}, {"beta": 0.5, "sample_temperature": 0.8}),
    ("gemma3", 6, {"cp": 2, "recompute": True}, {"beta": 0.5, "lora_rank": 2}),  # more ranks than prompts
    ("gpt2", 4, {"tp": 2, "zero": 1}, {"dropout": 0.1, "attention_dropout": 0.1}),
    ("shared", 4, {"ep": 2, "pp": 2, **INTERLEAVED}, {}),
]


@pytest.mark.parametrize(("family", "ranks", "layout", "settings"), named(GRPO, slow=GRPO[1:]))
def test_grpo_matches_one_process(comm, solo, shared, oracle, common_path, family, ranks, layout, settings):
    """The last step is an epoch's short one, and is resumed on replicas."""
    base, data = comm.on_root(lambda: (oracle(family), rewarded.prepare(solo, shared, common_path, family)))
    settings = settings | VALIDATED | {"init": base, "max_new_tokens": 4}
    for steps, count, leg in (2, ranks, layout), (3, 2, {"zero": 3, "micro_batches": 5}):
        with first_ranks(comm, count) as group:
            if group:
                rewarded.train(group, data, common_path / "run", family, leg, steps=steps, **settings)
    if comm.rank == 0:
        run, expected = common_path / "run", rewarded.train(solo, data, common_path / "one", family, **settings)
        assert rewarded.curve(expected)[:, -1].all()
        np.testing.assert_allclose(rewarded.curve(run), rewarded.curve(expected), rtol=1e-9, atol=1e-12)
        assert tiny.records(run, "valid_reward")[-1] == tiny.records(expected, "valid_reward")[-1]
        for tensors in "weights", "first_moment":
            np.testing.assert_allclose(tiny.tensors(run, tensors), tiny.tensors(expected, tensors), rtol=0, atol=1e-9)
