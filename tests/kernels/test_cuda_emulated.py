"""Training on the emulated GPU, and proof that the emulator and the self-check notice faults."""

import numpy as np
import pytest

import mpitrain
from mpitrain import extend
from mpitrain.data.corpus import Corpus
from mpitrain.errors import InputError, MpitrainError
from mpitrain.kernels.cuda import CudaKernels, check, sources
from mpitrain.optim.offload import OnHost
from tests import rewarded
from tests.kernels.emulator import emulated_kernels
from tests.kernels.emulator.compiler import Fault
from tests.kernels.emulator.runs import FEATURES, SMALL, curve, write_pairs
from tests.launch import ROOT

pytestmark = pytest.mark.slow
for example in ("z_loss", "loss"):
    extend.load(ROOT / f"examples/{example}.py")

T5 = {"model.positions": "relative", "model.norm": "rms", "model.biases": False, "model.gated": True}
T5 |= {"model.scale_logits": True}
ROTARY = {"model.positions": "rotary", "model.kv_heads": 1, "model.norm_place": "post"}


TILES = "attend (several tiles)"


@pytest.mark.parametrize(
    "scenario, file, right, wrong, error, message",
    [
        ("top", "common.cuh", "shared[warp()] = x;\n  __syncthreads();", "shared[warp()] = x;", Fault, "a race"),
        (TILES, "tiles.cuh", "  await_copies();\n", "", Fault, "never awaited"),
        (TILES, "tiles.cuh", "row < count && column < WIDTH", "column < WIDTH", Fault, "write out of bounds"),
        ("loss", "head.cu", "min(aligned, width)", "0", Fault, "misaligned"),
        ("loss", "head.cu", "float smoothing", "int smoothing", Fault, "loss takes int"),
        (TILES, "tiles.cuh", "b[0], b[1]", "b[1], b[0]", MpitrainError, r"kernel attend \(several tiles\) is wrong"),
        ("residual", "common.cuh", "0x846CA68Bu", "0x846CA68Du", MpitrainError, "kernel residual is wrong"),
    ],
    ids=["barrier", "copy", "bounds", "alignment", "argument", "fragment", "mask"],
)
def test_a_planted_fault_is_found(monkeypatch, scenario, file, right, wrong, error, message):
    read = sources.read
    assert right in read(file)
    monkeypatch.setattr(sources, "read", lambda name: read(name).replace(right, wrong) if name == file else read(name))
    monkeypatch.setattr(check, "CHECKS", {scenario: check.CHECKS[scenario]})
    with pytest.raises(error, match=message):
        emulated_kernels("bfloat16").self_check()


@pytest.fixture(scope="module")
def corpus(tmp_path_factory, solo):
    folder = tmp_path_factory.mktemp("corpus")
    source, target = write_pairs(folder, 2)
    return mpitrain.prepare(folder / "corpus.h5", source=[source], target=[target], vocab_type="char", comm=solo)


@pytest.fixture
def train(corpus, solo, tmp_path):
    def run(name, changes=(), steps=4, **flags):
        """Each step takes the whole corpus, so shapes repeat and the last step is replayed."""
        settings = SMALL | dict(changes)
        flags = {"data": [str(corpus)], "steps": steps, "batch_tokens": 1000, "micro_batches": 1} | flags
        return mpitrain.train(out=tmp_path / name, settings=settings, comm=solo, **flags)

    return run


@pytest.mark.parametrize(
    "precision, changes, tolerance",
    [
        ("bfloat16", T5 | {"train.attention_dropout": 0.1, "train.activation_dropout": 0.1}, 3e-2),
        ("float16", ROTARY, 1e-2),
        *(pytest.param("bfloat16", changes, 3e-2, id=name) for name, changes in FEATURES.items()),
        pytest.param("float32", {"train.consistency": 1.0, "train.loss_terms": ["z_loss"]}, 1e-4, id="loss terms"),
        pytest.param("float32", {"train.loss": "hardest", "layout.tiles": 2}, 1e-4, id="sequence loss"),
    ],
)
def test_emulated_training_follows_the_reference(card, train, precision, changes, tolerance):
    if "train.lora_rank" in changes:
        changes = changes | {"train.init": train("base", steps=1), "train.first_new_token": 20}
    expected, replays = curve(train("reference", changes, precision="float64")), card.counts.graph_launches
    found = curve(train("emulated", changes, device="cuda", precision=precision))
    np.testing.assert_allclose(found, expected, rtol=tolerance)
    assert card.counts.graph_launches - replays > len(found), "only the gradient norm was replayed"


@pytest.mark.parametrize(
    ("family", "changes"),
    [("llama", {}), ("translator", {"beta": 0.5, "sample_temperature": 0.8})],
    ids=["llama", "kl"],
)
def test_grpo_on_the_emulated_card_follows_the_reference(card, solo, corpora, tmp_path, family, changes):
    data = rewarded.prepare(solo, corpora, tmp_path, family)
    changes = changes | rewarded.FOR_A_CARD
    found = rewarded.train(solo, data, tmp_path / "card", family, {"device": "cuda", "precision": "float32"}, **changes)
    expected = rewarded.curve(rewarded.train(solo, data, tmp_path / "host", family, **changes))
    assert expected[:, -1].all()
    np.testing.assert_allclose(rewarded.curve(found), expected, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("loss", ["dpo", "distill"])
def test_emulated_post_training_follows_the_reference(card, train, solo, corpus, tmp_path, loss):
    base = train("base", steps=1)
    flags = {"teacher": base, "changes": {"train.teacher_temperature": 2, "layout.tiles": 2}, "steps": 3}
    if loss == "dpo":
        pairs = list(Corpus(corpus).decoded("train"))[:3]
        rows = [f"{pair['source']}\t{pair['target']}\t{pair['target'][::-1]}\n" for pair in pairs]
        (tmp_path / "ranked.tsv").write_text("".join(rows), "utf-8")
        ranked = {"preferences": tmp_path / "ranked.tsv", "columns": "1,2,3", "vocab": base}
        flags = {
            "init": base,
            "lora": 8,
            "data": mpitrain.prepare(tmp_path / "ranked.h5", comm=solo, **ranked),
            "steps": 3,
        }
    expected = curve(train("reference", precision="float64", **flags))
    np.testing.assert_allclose(
        curve(train("emulated", device="cuda", precision="float32", **flags)), expected, rtol=1e-3
    )


def test_uploads_survive_a_lap_of_the_pinned_ring(card, monkeypatch):
    monkeypatch.setattr("mpitrain.kernels.cuda.cupy_device.PINNED_BYTES", 1024)
    kernels, sent = CudaKernels("float32"), []
    for count in [1, 255, 3, 256, 5000, 0, *range(40, 80)]:
        values, out = np.arange(count) + count, kernels.empty(count, np.int32)
        kernels.upload(out, values)
        sent.append((out, values))
    for out, values in sent:
        np.testing.assert_array_equal(kernels.download(out), values)


def test_offloaded_state_gives_the_same_bits_and_resumes(card, train, monkeypatch):
    monkeypatch.setattr("mpitrain.optim.offload.HOST_PIECE", 20_000)
    resident = train("resident", steps=3, device="cuda")
    train("offloaded", steps=2, device="cuda", offload="host")
    assert curve(train("offloaded", steps=3, device="cuda", offload="host")).tolist() == curve(resident).tolist()


def test_offloaded_pieces_travel_beside_the_update(card, monkeypatch):
    """The card does only what is waited for, so what it leaves undone is free to overlap."""
    monkeypatch.setattr("mpitrain.optim.offload.HOST_PIECE", 8)
    kernels, done = CudaKernels("float32"), []
    state = OnHost(kernels, arrays=1, length=24)
    state.host[:] = 1
    kernels.synchronize()
    run, move, waits = card.run, card.move, card.counts.waits
    monkeypatch.setattr(card, "run", lambda kernel: (done.append("update"), run(kernel)))
    monkeypatch.setattr(
        card, "move", lambda to, *rest: (done.append("in" if card.is_on_card(to) else "out"), move(to, *rest))
    )
    for start in 0, 8, 16:
        with state.open(start, 8, write=True) as [piece]:
            kernels.scale(piece, 2)
    assert card.counts.waits == waits, "a copy was from pageable memory"
    kernels.device.transfer_streams[0].synchronize()
    assert done == ["in", "in", "update", "out", "in"]
    with state.open(20, 4, write=False) as [piece]:
        assert kernels.download(piece).tolist() == [2] * 4


def test_an_old_card_is_refused(card, monkeypatch):
    monkeypatch.setitem(card.properties, "major", 7)
    with pytest.raises(InputError, match=r"compute capability 7\.0"):
        CudaKernels("float16")


def test_cupy_arrays_train_resume_and_translate(card, train, solo):
    """From --device cuda down to CuPy and cuBLASLt. The resumed run starts eagerly where the whole one replays."""
    whole = train("whole", device="cuda")
    train("parts", steps=2, device="cuda")
    assert curve(train("parts", device="cuda")).tolist() == curve(whole).tolist()
    lines = ["The dog.", "She sings."]
    models = (mpitrain.load(whole, comm=solo, device=device, precision="float32") for device in ("cuda", "cpu"))
    on_gpu, on_cpu = (model.translate(lines, beam=2, max_tokens=8) for model in models)
    assert on_gpu == on_cpu


def test_the_emulator_rounds_as_numpy_does():
    kernels, bits = emulated_kernels("float16"), np.random.default_rng(0).integers(0, 2**32, 20_000, np.uint32)
    wide = bits.view(np.float32)[~np.isnan(bits.view(np.float32))]
    for dtype in kernels.dtype, emulated_kernels("bfloat16").dtype:
        narrow, x = kernels.empty(len(wide), dtype), kernels.empty(len(wide), np.float32)
        kernels.upload(x, wide)
        kernels.copy(narrow, x)
        kernels.copy(x, narrow)
        with np.errstate(over="ignore"):
            np.testing.assert_array_equal(kernels.download(x), wide.astype(dtype).astype(np.float32))
