"""Schedules, loss terms and sublayers from a user's file, the examples among them."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest

import mpitrain
from mpitrain import extend
from mpitrain.config import Layout, TrainConfig, changed
from mpitrain.config.settings import Config
from mpitrain.console import Console
from mpitrain.errors import InputError
from mpitrain.model import Transformer, extensions
from mpitrain.parallel.mesh import check_layout
from mpitrain.weights.huggingface import export
from mpitrain.weights.opening import open_model
from tests import tiny
from tests.model import test_gradients
from tests.model.runs import SP, assert_layout_matches, assert_same, ids, train

EXAMPLES = Path(__file__).parents[2] / "examples"
DROPOUTS = ("dropout", "attention_dropout", "activation_dropout")
PERIODIC = {"model.sublayers": ["periodic"]}
EVERYTHING = PERIODIC | {"train.loss_terms": ["z_loss", "focal"], "train.schedule": "triangle"}


class Shift(extend.Sublayer):
    """Scales the previous token's row."""

    mixes_tokens = True

    def weights(self):
        return {"scale": extend.Weight((self.config.width,), value=0.5)}

    def forward(self, context, weights, x):
        previous = np.roll(x, 1, axis=0) * (context.positions > 0)[:, None]
        return weights["scale"] * previous, previous

    def backward(self, context, weights, gradients, dy, saved):
        gradients["scale"] += (dy * saved).sum(axis=0)
        return np.roll(dy * weights["scale"] * (context.positions > 0)[:, None], -1, axis=0)


def focal(log_z, log_p):
    miss = 1 - np.exp(log_p)
    return -(miss**2) * log_p + 0.01 * log_z**2, 0.02 * log_z, 2 * miss * (1 - miss) * log_p - miss**2


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    for registry in (extensions.SCHEDULES, extensions.LOSSES, extensions.LOSS_TERMS, extensions.SUBLAYERS):
        monkeypatch.setattr(registry, "entries", {})
    extend.load(EXAMPLES / "sublayer.py")
    extend.load(EXAMPLES / "z_loss.py")
    extend.sublayer("shift")(Shift)
    extend.loss_term("focal")(focal)
    extend.schedule("triangle")(lambda step, config: config.lr * min(step, 4 - step) / 2)


@pytest.mark.parametrize("name", ["sublayer.py", "z_loss.py", "loss.py"])
def test_an_example_is_short_and_passes_its_check(name, capsys):
    assert len((EXAMPLES / name).read_text().splitlines()) < 80
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    assert "agrees with finite differences" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("family", "ranks", "layout"),
    [
        ("llama", 1, {"micro_batches": 3, "recompute": True, "tiles": 2}),
        ("translator", 4, {}),
        ("marian", 4, {"zero": 3, "micro_batches": 4}),  # some micro-batches are empty
        ("translator", 4, {"pp": 2, "schedule": "zero-bubble", "zero": 2, "micro_batches": 3}),
        ("gpt2", 4, {"tp": 2, "zero": 1}),
        ("llama", 4, {"tp": 2, "cp": 2, **SP, "tiles": 2}),
    ],
    ids=ids,
)
def test_the_examples_match_one_process_and_resume(comm, solo, corpora, common_path, family, ranks, layout):
    assert_layout_matches(comm, solo, corpora, common_path, family, EVERYTHING, ranks, layout)


@pytest.mark.parametrize("loss", ["train.loss=squared", "train.loss_terms=z_loss"])
def test_the_manuals_code_is_one_file_that_passes_its_check_and_trains(solo, corpora, tmp_path, loss):
    page = (EXAMPLES.parent / "docs/extending.md").read_text()
    (tmp_path / "own.py").write_text("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)))
    extend.load(tmp_path / "own.py")
    for name in ("squared", "z_loss", "mix"):
        extend.check(name)
    settings = dict([loss.split("=")]) | {"model.sublayers": "mix", "train.schedule": "halving"}
    losses = tiny.curve(train(solo, corpora, tmp_path / "run", "gpt2", settings, steps=8))[:, 3]
    assert losses[-1] < 0.95 * losses[0]


def test_a_sublayer_that_mixes_tokens_matches_one_process(comm, solo, corpora, common_path):
    layout = {"tp": 2, "pp": 2, "micro_batches": 2}
    assert_layout_matches(comm, solo, corpora, common_path, "gpt2", {"model.sublayers": ["shift"]}, 4, layout)


@pytest.mark.parametrize("tiles", [1, 3])
@pytest.mark.parametrize("name", ["decoder.0.periodic", "decoder.0.shift", "head"])
def test_gradients_inside_the_model(name, tiles, monkeypatch):
    config = changed(Config(model=tiny.model_config("marian")), {"model.sublayers": ["periodic", "shift"]}).model
    units = test_gradients.model_of(config, tiles, loss_terms=("z_loss", "focal")).units
    test_gradients.assert_gradients(next(unit for unit in units if unit.name == name), monkeypatch)


def test_the_rate_and_the_loss_are_the_extensions(solo, corpora, tmp_path):
    extend.loss_term("again")(lambda log_z, log_p: (-log_p, 0, -1))
    plain = tiny.curve(train(solo, corpora, tmp_path / "plain", "gpt2", {}, label_smoothing=0, steps=1))
    settings = {"train.loss_terms": ["again"], "train.schedule": "triangle"}
    curve = tiny.curve(train(solo, corpora, tmp_path / "twice", "gpt2", settings, label_smoothing=0))
    np.testing.assert_allclose(curve[:, 2], [0.005, 0.01, 0.005])
    np.testing.assert_allclose(curve[0, 3:], 2 * plain[0, 3:])


def test_the_fast_kernels_run_the_examples(solo, corpora, tmp_path):
    fast = train(solo, corpora, tmp_path / "fast", "llama", EVERYTHING, {"precision": "float32"})
    assert_same(fast, train(solo, corpora, tmp_path / "exact", "llama", EVERYTHING), bound=1e-4)


def test_a_replicated_matrix_decays_and_a_vector_does_not(solo, corpora, tmp_path):
    """In the first step `down` is zero, so the weights before it get no gradient."""
    saved = open_model(solo, train(solo, corpora, tmp_path, "gpt2", PERIODIC, steps=1), Console(False))
    for key, factor in {"up": 1 - 0.005 * 0.05, "frequency": 1}.items():
        parameter = Transformer(saved.model).parameters[f"decoder.0.periodic.{key}"]
        np.testing.assert_allclose(saved.read(parameter, parameter.box), factor * parameter.initial(1, parameter.box))


def test_a_sublayer_joins_a_trained_model(solo, corpora, tmp_path):
    base = train(solo, corpora, tmp_path / "base", "gpt2", {})
    runs = [
        train(solo, corpora, tmp_path / name, "gpt2", settings, init=base, steps=1, **dict.fromkeys(DROPOUTS, 0))
        for name, settings in {"plain": {}, "new": PERIODIC | {"train.freeze": ["*attention*"]}}.items()
    ]
    assert tiny.curve(runs[0])[0, 3] == pytest.approx(tiny.curve(runs[1])[0, 3], rel=1e-12)
    assert mpitrain.load(runs[1], comm=solo).generate("A", 3).startswith("A")


def test_a_checkpoint_names_the_extension_that_it_needs(solo, corpora, tmp_path):
    run = train(solo, corpora, tmp_path / "run", "gpt2", EVERYTHING, steps=1)
    for registry, needs in [
        (extensions.SCHEDULES, r"train\.schedule needs the extension 'triangle'"),
        (extensions.LOSS_TERMS, r"train\.loss_terms needs the extension 'z_loss'"),
    ]:
        registry.entries.clear()
        assert mpitrain.load(run, comm=solo).generate("A", 3).startswith("A")
        with pytest.raises(InputError, match=needs):
            mpitrain.train(comm=solo, out=run, steps=2)
    with pytest.raises(InputError, match="the sublayer 'periodic' cannot be exported"):
        export(solo, open_model(solo, run, Console(False)), tmp_path / "export", Console(False))
    extensions.SUBLAYERS.entries.clear()
    with pytest.raises(InputError, match=r"model\.sublayers needs the extension 'periodic'.*--extension FILE"):
        mpitrain.load(run, comm=solo)


def test_what_mixes_tokens_is_refused_where_sequences_are_cut(solo, corpora, tmp_path):
    settings = {"model.sublayers": ["shift"]}
    run = train(solo, corpora, tmp_path / "run", "gpt2", settings, steps=1)
    model = mpitrain.load(run, comm=solo)
    assert np.isfinite(model.evaluate_text(["A dog"])["loss"])
    with pytest.raises(InputError, match="'shift' mixes tokens, so this model cannot decode"):
        model.generate("A", 3)
    with pytest.raises(InputError, match=r"cannot decode.*eval_sentences = 0"):
        train(solo, corpora, tmp_path / "bleu", "translator", settings, eval_every=3)
    assert not list(tmp_path.glob("bleu/metrics.jsonl")) or not tiny.records(tmp_path / "bleu")
    config = open_model(solo, run, Console(False)).model
    for layout, named in ((Layout(cp=2), "context"), (Layout(tp=2, sequence_parallel=True), "sequence")):
        with pytest.raises(InputError, match=f"'shift' mixes tokens, and {named} parallelism"):
            check_layout(config, layout, 2)


class Undeclared(Shift):
    mixes_tokens = False


class Leaks(Shift):
    def forward(self, context, weights, x):
        return np.roll(x, 1, axis=0), None


class Peeks(Shift):
    def forward(self, context, weights, x):
        return np.roll(x * (context.positions > 0)[:, None], -1, axis=0), None


class Random(Shift):
    def forward(self, context, weights, x):
        return x * np.random.default_rng().normal(), None


class InPlace(Shift):
    def forward(self, context, weights, x):
        x *= 2
        return x, None


class WrongInput(Shift):
    def backward(self, context, weights, gradients, dy, saved):
        return 1.001 * super().backward(context, weights, gradients, dy, saved)


class Overwrites(Shift):
    def backward(self, context, weights, gradients, dy, saved):
        gradients["scale"][...] = 0
        return super().backward(context, weights, gradients, dy, saved)


class SavesWeights(Shift):
    def forward(self, context, weights, x):
        y, previous = super().forward(context, weights, x)
        return y, (previous, weights)

    def backward(self, context, weights, gradients, dy, saved):
        return super().backward(context, saved[1], gradients, dy, saved[0])


@pytest.mark.parametrize(
    ("layer", "fault"),
    [
        (Undeclared, "needs mixes_tokens = True"),
        (Leaks, "mixes different sequences"),
        (Peeks, "see later ones"),
        (Random, "two results"),
        (InPlace, "changes its input"),
        (WrongInput, "gradient of x in the sublayer 'faulty' is wrong"),
        (Overwrites, "adds to the gradient of 'scale' is wrong"),
        (SavesWeights, "did it save a weight"),
    ],
)
def test_the_check_names_a_sublayers_fault(layer, fault):
    extend.check("shift")
    extend.sublayer("faulty")(layer)
    with pytest.raises(InputError, match=fault):
        extend.check("faulty")


@pytest.mark.parametrize(
    ("term", "fault"),
    [
        (lambda z, p: (1e-9 * z**2, 1e-9 * z, 0), "dlog_z of"),
        (lambda z, p: (z * p, p, 0), "dlog_p of"),
        (lambda z, p: (1e-9 * (z - z.mean()), 0, 0), "depend on other tokens"),
    ],
)
def test_the_check_names_a_loss_terms_fault(term, fault):
    extend.check("focal")
    extend.loss_term("faulty")(term)
    with pytest.raises(InputError, match=fault):
        extend.check("faulty")


def test_bad_names_files_and_rates(tmp_path):
    for attempt, message in [
        (lambda: extend.sublayer("attention"), "built-in"),
        (lambda: extend.sublayer(Shift), "needs a name"),
        (lambda: extend.check("nothing"), "no loss, loss term or sublayer"),
        (lambda: extend.load(tmp_path / "absent.py"), "no extension file"),
        (lambda: extensions.learning_rate(TrainConfig(schedule="triangle"), 5), "gives step 5 the learning rate -"),
    ]:
        with pytest.raises(InputError, match=message):
            attempt()
