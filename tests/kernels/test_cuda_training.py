"""Training on a real GPU. Two ranks share the card where there is only one.

With MPITRAIN_TEST_DEVICE=cpu the CPU stands in, which shows that these tests themselves can pass.
"""

import functools
import json
import os

import numpy as np
import pytest

from mpitrain.kernels.cuda import gpu_count
from tests import toys
from tests.comm.test_device import LOGGED
from tests.kernels.emulator.runs import FEATURES, SMALL, curve, write_pairs
from tests.launch import ROOT

pytestmark = pytest.mark.gpu

DEVICE = os.environ.get("MPITRAIN_TEST_DEVICE", "cuda")
TOLERANCE = {"float32": 1e-3, "float16": 2e-2, "bfloat16": 5e-2} if DEVICE == "cuda" else {"float32": 1e-3}


@pytest.fixture(scope="module")
def corpus(launch, tmp_path_factory):
    if DEVICE == "cuda" and not gpu_count():
        pytest.skip("needs CuPy and a GPU")
    folder = tmp_path_factory.mktemp("corpus")
    source, target = write_pairs(folder, 2000)
    launch.mpitrain(0, "prepare", "--source", source, "--target", target, "--vocab-size", 400, "--out", folder / "c.h5")
    return folder / "c.h5"


@pytest.fixture(scope="module")
def train(launch, corpus, tmp_path_factory):
    """Each run has its own process, since one CUDA fault spoils all later calls. A run that is repeated is reused."""
    folder = tmp_path_factory.mktemp("runs")

    @functools.cache
    def run(name, flags="", ranks=0, steps=12, device=DEVICE, precision="float32", transport=""):
        arguments = ["--data", corpus, "--out", folder / name, "--steps", steps, "--batch-tokens", 600]
        arguments += ["--device", device, "--precision", precision]
        arguments += [f"--set={key}={value}" for key, value in SMALL.items()]
        done = launch.mpitrain(ranks, "train", *arguments, *flags.split(), env={"MPITRAIN_DEVICE_PATH": transport})
        return folder / name, done.stderr

    return run


@pytest.mark.parametrize("precision", TOLERANCE)
def test_the_gpu_follows_the_reference(train, precision):
    reference, _ = train("reference", device="cpu", precision="float64")
    run, _ = train(precision, precision=precision)
    np.testing.assert_allclose(curve(run), curve(reference), rtol=TOLERANCE[precision])


@pytest.mark.parametrize("feature", FEATURES)
def test_a_feature_gives_float64s_curve(train, feature):
    flags = " ".join(f"--set={key}={value}" for key, value in FEATURES[feature].items())
    if feature == "lora":
        flags += f" --init {train('one')[0]}"
    precision = "bfloat16" if DEVICE == "cuda" else "float32"
    expected, _ = train(f"{feature}-float64", flags, device="cpu", precision="float64")
    run, _ = train(feature, flags, precision=precision)
    np.testing.assert_allclose(curve(run), curve(expected), rtol=TOLERANCE[precision])


def test_a_chat_model_trains_and_generates_as_on_the_cpu(launch, corpus, tmp_path):
    flags = ["--data", ROOT / "tests/formats/corpus-v2.h5", "--steps", 8, "--batch-tokens", 32]
    flags += [f"--set={key}={value}" for key, value in (SMALL | {"model.encoder_layers": 0}).items()]
    answers = []
    for name, device in ("card", DEVICE), ("host", "cpu"):
        where = ["--device", device, "--precision", "float32"]
        launch.mpitrain(0, "train", *flags, *where, "--out", tmp_path / name)
        sampling = ["--prompt", "Hi", "--max-tokens", 12, "--temperature", 1, "--top-p", 0.9, "--samples", 3]
        answers.append(launch.mpitrain(0, "generate", tmp_path / "card", *where, *sampling).stdout)
    np.testing.assert_allclose(curve(tmp_path / "card"), curve(tmp_path / "host"), rtol=1e-3)
    assert answers[0] == answers[1]


def test_grpo_on_chat_prompts_draws_and_trains_as_on_the_cpu(launch, corpus, tmp_path):
    prompts = toys.write_records(tmp_path / "p.jsonl", [{"prompt": word, "answer": word} for word in toys.WORDS["de"]])
    base, data = toys.save_chat_model(tmp_path / "base", width=64, every_byte=False), tmp_path / "prompts.h5"
    launch.mpitrain(0, "prepare", "--prompts", prompts, "--vocab", base, "--out", data)
    flags = ["--data", data, "--init", base, "--reward", "chrf", "--steps", 3, "--precision", "float32"]
    flags += ["--set=train.group_size=4", "--set=train.max_new_tokens=5", "--set=train.beta=0.1"]
    for name, device in ("card", DEVICE), ("host", "cpu"):
        launch.mpitrain(0, "train", *flags, "--device", device, "--out", tmp_path / name)
    assert curve(tmp_path / "host")[:, 1].all()
    np.testing.assert_allclose(curve(tmp_path / "card"), curve(tmp_path / "host"), rtol=1e-3, atol=1e-6)


def test_a_layer_of_an_8b_model_learns(train):
    """Llama 3's shapes, which reach other variants of the kernels. The CPU stands in at a sixteenth of the width."""
    heads = 32 if DEVICE == "cuda" else 2
    shape = {"width": 128 * heads, "heads": heads, "kv_heads": max(heads // 4, 1), "ffn_width": 448 * heads}
    shape |= {"positions": "rotary", "norm": "rms", "gated": True, "activation": "silu", "biases": False}
    flags = " ".join(f"--set=model.{key}={value}" for key, value in shape.items())
    run, _ = train("8b", f"{flags} --lr 1e-4", precision="bfloat16")
    losses = curve(run)[:, 0]
    assert losses[-1] < losses[0] - 0.3


@pytest.mark.parametrize("transport", LOGGED)
@pytest.mark.parametrize("layout", ["", "--zero 3", "--tp 2", "--cp 2", "--pp 2"])
def test_two_ranks_match_one(train, transport, layout):
    if transport == "nccl" and gpu_count() < 2:
        pytest.skip("needs two GPUs")
    two, log = train(f"{transport}{layout}", layout, ranks=2, transport=transport)
    if transport == "direct" and "not CUDA-aware" in log:
        pytest.skip("needs a CUDA-aware MPI")
    assert DEVICE == "cpu" or LOGGED[transport] in log
    one, _ = train("one")
    np.testing.assert_allclose(curve(two), curve(one), rtol=1e-3)


@pytest.mark.parametrize("precision", TOLERANCE)
def test_resume_is_bit_exact(train, launch, precision):
    whole, _ = train(f"whole-{precision}", steps=20, precision=precision)
    train(f"parts-{precision}", steps=7, precision=precision)
    parts, _ = train(f"parts-{precision}", steps=20, precision=precision)
    np.testing.assert_array_equal(curve(parts), curve(whole))
    first, second = (json.loads(launch.mpitrain(0, "inspect", run, "--json").stdout) for run in (whole, parts))
    assert first["digest"] == second["digest"]


def test_a_checkpoint_moves_between_cpu_and_gpu(train):
    for steps, device in (4, "cpu"), (8, DEVICE), (12, "cpu"):
        moved, _ = train("moved", steps=steps, device=device)
    stayed, _ = train("cpu", device="cpu")
    np.testing.assert_allclose(curve(moved), curve(stayed), rtol=1e-3)
