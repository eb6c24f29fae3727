"""The first promise: what was written against a release keeps working."""

import json
import pydoc
import tomllib
from pathlib import Path

import pytest

import mpitrain
from mpitrain.cli import parse
from mpitrain.data.synthetic import generate
from tests import tiny, toys
from tests.commands import json_lines, run, run_json
from tests.released.conftest import STORED

HERE = Path(__file__).parent
RELEASED = {
    table: {key: set(names.split()) for key, names in entries.items()}
    for table, entries in tomllib.loads((HERE / "surface.toml").read_text()).items()
}
EXTENSION = "from mpitrain import extend\nextend.loss_term('from_a_file')(lambda log_z, log_p: (log_z, 1.0, 0.0))\n"


def assert_keys(**records):
    for kind, record in records.items():
        assert not RELEASED["keys"][kind] - record.keys(), kind


def test_a_script_of_50183ef_runs(launch, tmp_path):
    tiny.write_pairs(tmp_path, "train", generate(40, seed=1))
    launch.python(2, HERE / "script_50183ef.py", cwd=tmp_path)
    assert len(tiny.records(tmp_path / "lm")) == 1


def test_a_script_of_d6c4975_runs(launch, tmp_path):
    toys.write_sentences(tmp_path)
    toys.save_chat_model(tmp_path / "model")
    for split in "train", "valid":
        conversations = [toys.conversation(*pair) for pair in toys.pairs("en", "de", split)]
        toys.write_records(tmp_path / f"{split}.jsonl", conversations)
    (tmp_path / "extension.py").write_text(EXTENSION)
    launch.python(2, HERE / "script_d6c4975.py", cwd=tmp_path)
    assert len(tiny.records(tmp_path / "run", "norm")) == 3
    assert len(tiny.records(tmp_path / "tuned")) == 2


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_every_flag_is_there(command, capsys):
    with pytest.raises(SystemExit):
        parse([command, "--help"])
    assert not RELEASED["flags"][command] - set(capsys.readouterr().out.replace(",", " ").split())


def test_a_recipe_with_every_setting_runs(enter):
    enter("d6c4975")
    recipe = tomllib.loads(Path("prefix/config.toml").read_text())
    assert {table: set(settings) for table, settings in recipe.items()} == RELEASED["settings"]
    run("train", "prefix/config.toml", "--out", "again", "--steps", 3)
    assert tiny.curve(Path("again")) == pytest.approx(tiny.curve(Path("prefix"))[:3], rel=1e-8)


@pytest.mark.parametrize("key", RELEASED["choices"])
def test_every_choice_is_taken(key, capfd):
    """`submit` checks the settings of a command, and needs neither its files nor its hardware."""
    for choice in RELEASED["choices"][key]:
        command = "train", "--data", STORED / "d6c4975/prefix.h5", "--out", "run", "--set", f"{key}={choice}"
        run("submit", "--dry-run", "--", *command)
        assert "would fail" not in capfd.readouterr().err


def test_the_keys_of_a_run(enter):
    enter("d6c4975")
    run("train", "--out", "prefix", "--steps", 201)
    validation = tiny.records(Path("prefix"), "valid")[-1]
    assert_keys(
        step=tiny.records(Path("prefix"))[-1],
        validation=validation,
        validated_corpus=validation["valid"]["prefix"],
        start=json_lines(Path("prefix/starts.jsonl").read_text())[-1],
        end=json.loads(Path("prefix/end.json").read_text()),
        status=run_json("status", "prefix")[0],
        checkpoint=run_json("inspect", "lora"),
        corpus=run_json("inspect", "chat.h5"),
        conversation=json_lines(run("inspect", "chat.h5", "--dump", "valid"))[0],
    )


def test_the_keys_of_inference(enter):
    enter("d6c4975")
    translator = "prefix", "--precision", "float64", "--prefix", "<2de> "
    language_model = "muon", "--precision", "float64"
    assert_keys(
        hypothesis=json_lines(run("translate", *translator, "--input", "test.en", "--json"))[0]["hypotheses"][0],
        score=json_lines(run("score", *translator, "--source", "test.en", "--target", "test.de"))[0],
        evaluation=run_json(
            "evaluate", *translator, "--source", "test.en", "--reference", "test.de", "--against", "test.fr"
        ),
        generation=run_json("generate", *language_model, "--prompt", "one", "--max-tokens", 2),
        text_evaluation=run_json("evaluate", *language_model, "--text", "test.en"),
    )


def test_the_keys_of_plan_and_doctor(launch, tmp_path):
    plan = run_json("plan", "--cluster", "epyc", "--nodes", 1, "--ranks-per-node", 1, "--set", "model.vocab_size=100")
    layout = plan["layouts"][0]
    assert_keys(plan=plan, layout=layout, traffic=layout["traffic"], doctor=run_json("doctor", tmp_path))


def test_a_notebook_can_find_its_way():
    assert {"prepare", "train", "load", "extend", "errors"} <= set(dir(mpitrain))
    assert not {"Any", "TYPE_CHECKING", "importlib"} & set(dir(mpitrain))
    page = pydoc.render_doc(mpitrain, renderer=pydoc.plaintext)
    assert all(words in page for words in ("train(", "callbacks", "batch_tokens", "load(", "prepare("))
