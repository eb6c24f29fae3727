"""The second promise: what a release stored opens, whole. `store.py` made these runs, and they are never made again."""

import json
from pathlib import Path

import h5py
import numpy as np
import pytest

import mpitrain
from tests import tiny, toys
from tests.commands import StopAt, json_lines, run, run_json
from tests.released.conftest import STORED
from tests.released.store import PREFIX, steps_of

RUNS = [f"{path.parent.name}/{path.stem}" for path in sorted(STORED.glob("*/*.json"))]
EXACT = "--precision", "float64"


@pytest.fixture
def name(request, enter):
    release, name = request.param.split("/")
    enter(release)
    return name


@pytest.fixture
def expected(name):
    return json.loads(Path(f"{name}.json").read_text())


def of_runs(*runs):
    return pytest.mark.parametrize("name", runs, indirect=True)


@of_runs(*RUNS)
def test_a_resumed_run_follows_the_curve_of_its_release(name, expected):
    """For 50 steps: beyond those, training amplifies the last bit of a sum, which differs between processors."""
    before = steps_of(name)
    mpitrain.train(out=name, precision="float64", callbacks=[StopAt(expected["step"] + 50)])
    np.testing.assert_allclose(steps_of(name), before + expected["curve"][:50], rtol=1e-8)


@of_runs(*RUNS)
def test_a_run_and_its_corpus_are_described(name, expected):
    step = expected["step"]
    checkpoint = run_json("inspect", name)
    assert (checkpoint["step"], checkpoint["best"]["step"]) == (step, step)
    (status,) = run_json("status", name)
    assert (status["state"], status["step"], status["steps"]) == ("stopped", step, 2 * step)
    run("report", name, "--out", "report.html")
    assert f"{checkpoint['best']['valid_loss']:.3f}" in Path("report.html").read_text()

    assert run_json("inspect", f"{name}.h5")["examples"]["valid"] in (1, 8)
    examples = json.dumps(json_lines(run("inspect", f"{name}.h5", "--dump", "valid")), ensure_ascii=False)
    assert all(sentence in examples for sentence in toys.sentences("de" if name == "lora" else "en", "valid"))


def answers(name, model):
    """By the commands that the release's manual gives."""
    if name in ("text", "muon"):
        printed = run("generate", model, *EXACT, "--prompt", "one tw", "--max-tokens", 12, "--temperature", 0)
        return printed.removesuffix("\n")
    prefix = ["--prefix", PREFIX] if name == "prefix" else []
    return run("translate", model, *EXACT, "--input", "test.en", *prefix).splitlines()


@of_runs("50183ef/pairs", "50183ef/text", "d6c4975/prefix", "d6c4975/muon")
def test_a_run_and_its_export_answer_as_the_release_did(name, expected):
    run("export", name, "--out", "exported")
    for model in name, expected["checkpoint"], "exported":
        assert answers(name, model) == expected.get("translations", expected.get("continuation"))


@of_runs("d6c4975/lora")
def test_an_adapter_is_exported_as_it_was_stored(name, expected):
    from safetensors.numpy import load_file

    run("export", name, "--adapter", "--out", "adapter")
    exported = load_file("adapter/adapter_model.safetensors")
    with h5py.File(expected["checkpoint"], locking=False) as file:
        stored = file["weights/decoder.0.feed_forward.up.lora_b.weight"][:]
    assert (exported["base_model.model.model.layers.0.mlp.up_proj.lora_B.weight"] == stored.astype(np.float32)).all()


@of_runs("d6c4975/chat")
def test_a_chat_run_answers_properly(name):
    """Its release stored a sequence length of 0, and then read only the last token of a prompt."""
    run("export", name, "--out", "exported")
    for model in name, "exported":
        printed = run("generate", model, *EXACT, "--chat", "--temperature", 0, "--input", "test.en", "--json")
        assert [result["text"] for result in json_lines(printed)] == toys.sentences("de", "test")


@of_runs("d6c4975/chat", "d6c4975/lora")
def test_a_chat_run_and_its_export_score_as_the_release_validated(name):
    examples = toys.pairs("de" if name == "lora" else "en", "de", "valid")
    toys.write_records("valid.jsonl", [toys.conversation(*example) for example in examples])
    run("export", name, "--out", "exported")
    for model in name, "exported":
        scores = json_lines(run("score", model, *EXACT, "--chat", "valid.jsonl"))
        loss = -sum(score["logprob"] for score in scores) / sum(score["tokens"] for score in scores)
        assert loss == pytest.approx(tiny.records(Path(name), "valid_loss")[-1]["valid_loss"], rel=1e-4)


@of_runs("d6c4975/prefix")
def test_a_run_finds_the_prefix_that_its_release_left_in_the_corpus(name, expected):
    assert run("translate", name, *EXACT, "--input", "test.en").splitlines() == expected["translations"]
