"""The first promise: what was written against a release keeps working."""

import json
import pydoc
import tomllib
from pathlib import Path

import pytest

import mpitrain
from mpitrain.cli import parse
from mpitrain.config import PRESETS, to_changes
from mpitrain.data.synthetic import generate
from tests import tiny

HERE = Path(__file__).parent
RELEASED = tomllib.loads((HERE / "surface.toml").read_text())


def test_a_script_that_uses_every_released_name_runs(launch, tmp_path):
    tiny.write_pairs(tmp_path, "train", generate(40, seed=1))
    launch.python(2, HERE / "script.py", cwd=tmp_path)
    assert len(tiny.records(tmp_path / "lm")) == 1


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_every_released_flag_is_there(command, capsys):
    with pytest.raises(SystemExit):
        parse([command, "--help"])
    assert set(RELEASED["flags"][command].split()) <= set(capsys.readouterr().out.replace(",", " ").split())


@pytest.mark.parametrize("preset", RELEASED["presets"])
def test_presets_and_defaults_keep_their_numbers(preset):
    released = RELEASED["presets"]["tiny"] | RELEASED["presets"][preset]
    today = json.loads(json.dumps(to_changes(PRESETS[preset])))
    assert {key: today[key] for key in released} == released


def test_a_notebook_can_find_its_way():
    assert {"prepare", "train", "load", "extend", "errors"} <= set(dir(mpitrain))
    assert not {"Any", "TYPE_CHECKING", "importlib"} & set(dir(mpitrain))
    page = pydoc.render_doc(mpitrain, renderer=pydoc.plaintext)
    assert all(words in page for words in ("train(", "callbacks", "batch_tokens", "load(", "prepare("))
