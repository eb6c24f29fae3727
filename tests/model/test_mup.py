"""muP: activations keep their size as a model widens, and the factors fold into a plain model."""

import numpy as np
import pytest

from mpitrain.model import mup
from tests import tiny
from tests.model.runs import assert_layout_matches, assert_same, train
from tests.parallel.steps import Steps, random_batch

NO_DROPOUT = {"dropout": 0, "attention_dropout": 0, "activation_dropout": 0}


def shape(width, base):
    sizes = {"width": width, "ffn_width": 2 * width, "heads": 2, "kv_heads": 0, "head_width": 0, "mup_base_width": base}
    return {f"model.{name}": size for name, size in sizes.items()}


def test_at_the_base_width_it_is_the_plain_model(solo, corpora, tmp_path):
    plain, based = (train(solo, corpora, tmp_path / str(base), "t5", shape(12, base)) for base in (0, 12))
    assert_same(based, plain, bound=0)


def changes_of_activations(solo, family, settings):
    """How far three steps move the last hidden states and the logits, in root mean squares."""
    with Steps(solo, family, read=lambda parameter, box: parameter.initial(1, box), **settings) as run:
        engine, batch = run.engine, random_batch(run.config.model, 0)

        def activations():
            work = engine.executor.workspace(engine.collator.collate(batch))
            streams = []
            hidden, _ = engine.executor.infer(work, lambda _: True, lambda _, out: streams.append(np.copy(out.hidden)))
            table = engine.weight("embedding.weight" if run.config.model.tied_embeddings else "head.weight")
            return streams[-2], hidden @ table.T

        before = activations()
        for _ in range(3):
            run.step(lr=0.003, batch=batch)
        return np.array([np.sqrt(np.mean((new - old) ** 2)) for new, old in zip(activations(), before, strict=True)])


@pytest.mark.parametrize(
    ("family", "settings"),
    [("gpt2", {"model.initial_weights": "gpt2"}), ("llama", {}), ("llama", {"optimizer": "muon"})],
    ids=["gpt2", "llama", "muon"],
)
def test_an_update_moves_activations_as_far_at_any_width(solo, family, settings):
    narrow, wide, wide_without = (
        changes_of_activations(solo, family, settings | NO_DROPOUT | shape(width, base))
        for width, base in ((32, 32), (256, 32), (256, 0))
    )
    assert (np.abs(np.log(wide / narrow)) < np.log(1.6)).all(), wide / narrow
    assert (wide_without / narrow > 2).all(), wide_without / narrow


@pytest.mark.parametrize("family", ["marian", "t5", "gpt2", "qwen3"])
def test_the_factors_fold_into_a_plain_model(solo, family):
    def folded(parameter, box):
        return mup.folded_factor(widened.config.model, parameter.name) * widened.engine.weight(parameter.name)[box]

    with Steps(solo, family, **shape(12, 4)) as widened, Steps(solo, family, read=folded, **shape(12, 0)) as plain:
        batches = [random_batch(plain.config.model, 0)]
        assert plain.engine.mean_loss(batches, 1) == pytest.approx(widened.engine.mean_loss(batches, 1), rel=1e-12)


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_weights_decay_as_at_the_base_width(solo, optimizer):
    with Steps(solo, "llama", optimizer=optimizer, **shape(12, 4)) as run:
        before = run.weights()
        run.step(lr=0.1, gradient_scale=0.0)
        for name in ("embedding.weight", "decoder.0.attention.key.weight"):
            np.testing.assert_allclose(run.weights()[name], before[name] * (1 - 0.1 * tiny.TRAINING["weight_decay"]))


def test_layout_matches_one_process(comm, solo, corpora, common_path):
    assert_layout_matches(comm, solo, corpora, common_path, "translator", shape(12, 4), 4, {"tp": 2, "zero": 1})
