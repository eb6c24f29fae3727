import pytest

from mpitrain.config import PRESETS, Config, Layout, changed, read_recipe, to_toml
from mpitrain.errors import InputError
from mpitrain.model import Transformer
from mpitrain.parallel.mesh import check_layout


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
        ("layout.zero", 4, "one of 0, 1, 2, 3"),
        ("layout.cuts", "a", "a list"),
        ("model.heads", 5, "multiple of model.heads"),
    ],
)
def test_a_bad_setting_is_named(key, value, message):
    with pytest.raises(InputError, match=message):
        changed(Config(), {key: value})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_runs_config_is_a_recipe(tmp_path, encoding):
    config = changed(PRESETS["gpt2"], {"data.corpora": ['odd "name" \\ ü.h5']})
    (tmp_path / "config.toml").write_text(to_toml(config), encoding, newline="\r\n")
    assert changed(Config(), read_recipe(tmp_path / "config.toml")) == config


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
