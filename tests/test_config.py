import datetime

import numpy as np
import pytest

from mpitrain.cli import options, parse
from mpitrain.config import PRESETS, Config, Layout, changed, read_recipe, stored, to_toml
from mpitrain.config.recipes import over_recipe
from mpitrain.errors import InputError
from mpitrain.model import Transformer
from mpitrain.parallel.mesh import check_layout
from mpitrain.slurm.durations import slurm_seconds


def test_text_is_converted_by_the_settings_type():
    changes = {"train.lr": "1e-3", "layout.cuts": "3, 5", "layout.zero": "2", "model.gated": "True", "train.init": "7"}
    config = changed(Config(), changes | {"data.corpora": "a,b.h5", "data.weights": "[1, 0.5]"})
    assert (config.train.lr, config.layout.cuts, config.layout.zero, config.model.gated) == (0.001, (3, 5), 2, True)
    assert (config.train.init, config.data.corpora, config.data.weights) == ("7", ("a,b.h5",), (1.0, 0.5))


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("train.warmpu", 1, "the nearest is 'train.warmup'"),
        ("model.dropout", 0.1, "the nearest is 'train.dropout'"),
        ("train.steps", 0, "a whole number, from 1 to 1,000,000,000,000, not 0"),
        ("train.steps", True, "a whole number"),
        ("train.lr", "nan", "a number"),
        ("train.dropout", 1, "from 0 to below 1"),
        ("train.time_limit", "soon", "HH:MM:SS"),
        ("train.batch_tokens", "1000000000", "from 1 to 268,435,456"),
        ("train.eval_beam", 100_000, "from 1 to 1,024"),
        ("train.lr", 10**400, "a number"),
        ("data.weights", "[1e308, 1e308]", "at most 1e18"),
        ("data.weights", "[" * 5000, "a list"),
        ("data.corpora", "caf\udce9.h5", "stored as UTF-8"),
        ("layout.zero", 4, "one of 0, 1, 2, 3"),
        ("layout.cuts", "a", "a list"),
        ("model.heads", 5, "multiple of model.heads"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_bad_setting_is_named(key, value, message):
    with pytest.raises(InputError, match=message):
        changed(Config(), {key: value})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_runs_config_is_a_recipe(tmp_path, encoding):
    config = changed(
        PRESETS["gpt2"], {"train.lr_scale": '{"z.*" = 2, "a.*" = 0.5}', "data.corpora": ['odd "name" \\ ü.h5']}
    )
    (tmp_path / "config.toml").write_text(to_toml(config), encoding, newline="\r\n")
    assert changed(Config(), read_recipe(tmp_path / "config.toml")) == config


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"a = " + b"[" * 100_000, "nested too deeply"),
        (b"a" + b".a" * 100_000 + b" = 1", "nested too deeply"),
        (b"#" * (2 << 20), "larger than the limit"),
        (b"[train]\nsteps = " + b"9" * 5000, "is not TOML"),
        (b"[train]\npreset = 'caf\xe9'", "line 2: byte 0xE9 is not UTF-8"),
        (b"[train.steps.a]\nb = 1", "train.steps must be a whole number"),
    ],
    ids=range(6),
)
def test_a_recipe_that_cannot_be_read_gets_one_message(tmp_path, text, message):
    (tmp_path / "recipe.toml").write_bytes(text)
    with pytest.raises(InputError, match=message):
        read_recipe(tmp_path / "recipe.toml")


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("30", 1800), (30, 1800), (datetime.time(1, 30), 5400), ("1:30", 90), ("2-12", 216_000), ("1:00:00", 3600)],
)
def test_a_time_limit_is_written_as_for_slurm(text, seconds):
    assert slurm_seconds(changed(Config(), {"train.time_limit": text}).train.time_limit) == seconds


def test_none_and_a_documented_zero_unset_what_a_recipe_gives(tmp_path):
    (recipe := tmp_path / "recipe.toml").write_text("[train]\nlr = 1\nwarmup = 0\n[data]\nwindow = 9")
    assert over_recipe(recipe, {"train.lr": None, "data.window": "0"}) == {"train.warmup": 0}


def test_a_stored_run_keeps_its_values_when_a_default_changes(monkeypatch):
    monkeypatch.setattr(stored, "Config", lambda: changed(Config(), {"train.optimizer": "muon", "train.lr": 9}))
    train = stored.stored_config({"train.lr": 0.5}).train
    assert (train.optimizer, train.lr) == ("adamw", 0.5)


def test_steps_over_a_recipes_epochs_win_and_the_other_way_round(tmp_path):
    (recipe := tmp_path / "recipe.toml").write_text("[train]\nsteps = 9\nepochs = 2")
    assert over_recipe(recipe, {})["train.epochs"] == 2
    assert over_recipe(recipe, {"train.steps": "5"}) == {"train.steps": 5}
    assert over_recipe(recipe, {"train.epochs": "3"})["train.epochs"] == 3


@pytest.mark.parametrize("flag", ["--out", "--init"])
def test_a_repeated_file_is_refused_or_added_and_the_last_number_wins(flag):
    args = parse(["train", "--out", "a", "--init", "a", "--data", "a", "--data", "b", "--lr", "1", "--lr", "2"])
    assert (args.data, args.lr) == (["a", "b"], "2")
    with pytest.raises(InputError, match=f"{flag}: it was given twice, as a and b"):
        parse(["train", "--out", "a", "--init", "a", flag, "b"])


@pytest.mark.parametrize("first", [["--data", "a"], ["--set", "data.corpora=a"]])
def test_set_loses_no_file_either(first):
    with pytest.raises(InputError, match=r"data\.corpora was given twice"):
        options.changes(parse(["train", "--out", "run", *first, "--set", "data.corpora=b"]))
    assert options.changes(parse(["train", "--out", "run", "--lr", "1", "--set", "train.lr=2"])) == {"train.lr": "2"}


def test_numpys_numbers_are_numbers():
    train = changed(Config(), {"train.steps": np.int64(3), "train.lr": np.float32(0.5)}).train
    assert (train.steps, type(train.steps), train.lr, type(train.lr)) == (3, int, 0.5, float)


def test_gpt2_has_its_published_size():
    assert Transformer(changed(PRESETS["gpt2"], {"model.vocab_size": 50257}).model).parameter_count == 124_439_808


@pytest.mark.parametrize(
    ("layout", "ranks", "message"),
    [
        (Layout(tp=3), 6, "4 key and value heads. The nearest that can: --tp 2 --cp 1 --pp 1"),
        (Layout(pp=3), 4, "does not divide the 4 ranks .* --tp 1 --cp 1 --pp 4"),
        (Layout(pp=16, schedule="interleaved"), 16, "32 chunks, but the model has only 24 units"),
        (Layout(pp=3, cuts=(4, 4)), 3, "2 rising numbers"),
    ],
)
def test_an_impossible_layout_is_refused_with_the_nearest(layout, ranks, message):
    with pytest.raises(InputError, match=message):
        check_layout(changed(PRESETS["tiny"], {"model.vocab_size": 100}).model, layout, ranks)
