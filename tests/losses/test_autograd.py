"""The losses of post-training and their gradients, beside PyTorch's autograd on Transformers' models."""

import functools
import shutil

import numpy as np
import pytest

from mpitrain.batch import Batch, offsets_of
from mpitrain.config import TrainConfig
from mpitrain.model.loss import REFERENCE
from mpitrain.model.workspace import StepContext
from mpitrain.training.teacher import Teacher
from mpitrain.weights.opening import open_model
from tests.huggingface import peer
from tests.huggingface.ours import SILENT, engine_of
from tests.huggingface.peer import torch

pytestmark = pytest.mark.slow
F = torch.nn.functional
BETA, GAMMA, ALPHA, FLIPPED, TEMPERATURE, WEIGHT = 0.3, 0.4, 0.7, 0.1, 1.7, 0.6
LENGTHS, PROMPTS = [5, 9, 8, 4, 3, 7], [2, 2, 1, 1, 0, 0]
SETTINGS = {"beta": BETA, "simpo_gamma": GAMMA, "cpo_alpha": ALPHA, "teacher": "other", "dropout": 0}
SETTINGS |= {"teacher_temperature": TEMPERATURE, "teacher_weight": WEIGHT}


def their_loss(name, logits, others, labels):
    """From each sequence's logits at its labels, the model's and those of the reference or teacher."""
    if name == "distill":
        student, teacher = (F.log_softmax(torch.cat(each) / TEMPERATURE, -1) for each in (logits, others))
        soft = F.kl_div(student, teacher, log_target=True, reduction="batchmean")
        hard = F.cross_entropy(torch.cat(logits), torch.cat(labels), label_smoothing=FLIPPED)
        return WEIGHT * TEMPERATURE**2 * soft + (1 - WEIGHT) * hard
    own, reference = (
        -torch.stack([F.cross_entropy(*pair, reduction="sum") for pair in zip(each, labels, strict=True)])
        for each in (logits, others)
    )
    lengths = torch.tensor(list(map(len, labels)))
    scores = {"dpo": own - reference, "ipo": (own - reference) / lengths, "simpo": own / lengths, "cpo": own}[name]
    gaps = scores[::2] - scores[1::2]
    if name == "ipo":
        return ((gaps - 1 / (2 * BETA)) ** 2).mean()
    h = BETA * gaps - GAMMA * (name == "simpo")
    loss = -((1 - FLIPPED) * F.logsigmoid(h) + FLIPPED * F.logsigmoid(-h)).mean()
    return loss - ALPHA * (name == "cpo") * own[::2].sum() / lengths[::2].sum()


@pytest.fixture(scope="module", params=["gpt2", "marian"])
def folders(request, tmp_path_factory):
    """A model's, and that of another one near it."""
    folder = peer.save_random(tmp_path_factory.mktemp("model"), request.param)
    other = peer.load(folder)
    for name, tensor in other.named_parameters():
        if not peer.is_sinusoid_table(other, name):
            tensor.data += 0.05 * torch.randn_like(tensor)
    other.save_pretrained(copy := shutil.copytree(folder, tmp_path_factory.mktemp("other") / "model"))
    return folder, copy


@pytest.mark.parametrize("name", ["dpo", "ipo", "simpo", "cpo", "distill"])
def test_the_loss_and_its_gradient_follow_autograd(solo, folders, tmp_path, name):
    saved, other = (open_model(solo, folder, SILENT) for folder in folders)
    chance = np.random.default_rng(1)
    sources = [chance.integers(1, 300, (3 + n // 2) * saved.model.is_encoder_decoder) for n in range(6)]
    inputs, labels = ([chance.integers(1, 300, length) for length in LENGTHS] for _ in range(2))
    for chosen in 0, 2, 4:
        sources[chosen + 1] = sources[chosen]
        inputs[chosen + 1][: PROMPTS[chosen] + 1] = inputs[chosen][: PROMPTS[chosen] + 1]

    model, frozen = (peer.load(folder, torch.float64) for folder in folders)
    for embedding in (module for module in model.modules() if isinstance(module, torch.nn.Embedding)):
        embedding.padding_idx = None  # which would freeze one row
    logits, others = (
        [peer.their_logits(one, sources[n].tolist(), inputs[n].tolist())[PROMPTS[n] :] for n in range(6)]
        for one in (model, frozen.requires_grad_(False))
    )
    expected = their_loss(name, logits, others, [torch.tensor(labels[n][PROMPTS[n] :]) for n in range(6)])
    expected.backward()
    for tensor in model.parameters():
        tensor.data = tensor.data if tensor.grad is None else tensor.grad
    model.save_pretrained(shutil.copytree(folders[0], tmp_path / "gradients"))
    theirs = open_model(solo, tmp_path / "gradients", SILENT)

    for sequence, prompt in zip(labels, PROMPTS, strict=True):
        sequence[:prompt] = -1
    source, *targets = (np.concatenate(side).astype(np.int32) for side in (sources, inputs, labels))
    batch = Batch(source, offsets_of(list(map(len, sources))), *targets, offsets_of(LENGTHS), group=2)
    train = TrainConfig(loss=name, label_smoothing=FLIPPED * (name != "ipo"), **SETTINGS)
    engine = engine_of(solo, saved, train)
    beside = engine.frozen_beside(other.model, other.read)
    engine.reference = functools.partial(beside.score_into, REFERENCE)
    engine.teacher = Teacher(beside) if name == "distill" else None
    engine.forward_backward(
        engine.pack(batch, 2), StepContext(train, np.zeros(1, np.uint64), np.ones(1) / batch.tokens)
    )
    engine.finish_gradient_sync()
    sums, _ = engine.all_reduce_metrics_and_gradient_norm()
    assert engine.loss.means(sums, batch.tokens)["loss"] == pytest.approx(expected.item(), rel=1e-6)
    parameters = {name: one for name, one in engine.model.parameters.items() if name != "head.bias"}  # Theirs is fixed.
    ours = np.concatenate([engine.gradient(name).ravel() for name in parameters])
    gradient = np.concatenate([theirs.read(one, one.box).ravel() for one in parameters.values()])
    engine.close()
    np.testing.assert_allclose(ours, gradient, rtol=0, atol=1e-6 * np.abs(gradient).max())
