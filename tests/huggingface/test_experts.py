"""What the families with experts have beyond the tests that all families share."""

import shutil

import numpy as np
import pytest

from mpitrain.model.balance import Balance
from tests.huggingface import peer
from tests.huggingface.ours import our_gradients
from tests.huggingface.peer import torch
from tests.huggingface.test_import import opened


@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe", "granitemoe"])
def test_experts_stored_as_transformers_holds_them(solo, random_folder, tmp_path, name):
    model = peer.load(random_folder(name))
    model.save_pretrained(shutil.copytree(random_folder(name), tmp_path / "stacked"), save_original_format=False)
    assert b"experts.gate_up_proj" in (tmp_path / "stacked/model.safetensors").read_bytes()
    assert peer.logit_error(solo, opened(solo, tmp_path / "stacked"), model) < 1e-5


def test_balancing_has_the_gradient_of_transformers_loss_in_each_layer(solo, random_folder, tmp_path):
    """The same batch comes twice, so that the last step's counts are this one's."""
    from transformers.models.olmoe.modeling_olmoe import load_balancing_loss_func

    saved, model = opened(solo, random_folder("olmoe")), peer.load(random_folder("olmoe"), torch.float64)
    *inputs, last = peer.random_ids(saved, 30)
    labels = [*inputs[1:], last]
    out = model(input_ids=torch.tensor([inputs]), output_router_logits=True)
    balancing = sum(load_balancing_loss_func((logits,), 5, 3) for logits in out.router_logits) / 2
    (
        torch.nn.functional.cross_entropy(out.logits[0], torch.tensor(labels), reduction="sum") + 40 * balancing
    ).backward()

    rows = {f"decoder.{layer}.feed_forward": len(inputs) for layer in range(2)}
    first = Balance(saved.model, rows, {}, 40)
    plain = our_gradients(solo, saved, [([], inputs, labels)], first)
    balanced = our_gradients(solo, saved, [([], inputs, labels)], Balance(saved.model, rows, first.shares(), 40))
    chosen = [logits.topk(3).indices.ravel().bincount().max().item() for logits in out.router_logits]
    assert first.load() == pytest.approx(max(chosen) / (len(inputs) * 3 / 5))
    theirs = model.model.layers[0].mlp.gate.weight.grad.numpy()
    (router,) = (parameter for parameter in plain if parameter.name == "decoder.0.feed_forward.router.weight")
    errors = [np.abs(ours[router] - theirs).max() / np.abs(theirs).max() for ours in (balanced, plain)]
    assert errors[0] < 1e-5 < 1e-1 < errors[1]
