"""A user's program, with every Python name that the release d6c4975 added. It must never need a change.

It runs in a folder that holds the files of `tests.toys` and its chat model, on any number of ranks.
"""

import json
import threading
from pathlib import Path

import numpy as np

import mpitrain
from mpitrain import extend
from mpitrain.comm import world

SMALL = {"model.decoder_layers": 1, "model.width": 16, "model.heads": 2, "model.ffn_width": 16}


@extend.schedule("halving")
def halving(step, config):
    return config.lr * min(step / config.warmup, 0.5 ** (step // 1000))


@extend.loss_term("z_loss")
def z_loss(log_z, log_p):
    return 1e-4 * log_z**2, 2e-4 * log_z, 0.0


@extend.sublayer("gated")
class Gated(extend.Sublayer):
    mixes_tokens = False

    def weights(self):
        width = self.config.width
        return {"matrix": extend.Weight((width, width), std=0.1), "bias": extend.Weight((width,), value=0.5)}

    def forward(self, context: extend.Context, weights, x):
        assert len(context.positions) == len(x) and x.dtype == context.kernels.dtype
        projected = context.empty(*x.shape)
        context.kernels.matmul(projected, x, weights["matrix"].T, bias=weights["bias"])
        y = context.empty(*x.shape)
        context.kernels.activate(y, projected, "silu", None)
        return y, (x, projected)

    def backward(self, context, weights, gradients, dy, saved):
        x, projected = saved
        dprojected = context.empty(*x.shape)
        context.kernels.activate_backward(dprojected, dy, projected, "silu", None)
        context.kernels.sum_rows(gradients["bias"], dprojected)
        context.kernels.matmul(gradients["matrix"], dprojected.T, x, add=True)
        dx = context.empty(*x.shape)
        context.kernels.matmul(dx, dprojected, weights["matrix"])
        return dx


class Watch:
    def __init__(self):
        self.checkpoints = []

    def on_step(self, run, metrics):
        assert run.rank == world().rank and "embedding.weight" in run.names and run.step == metrics["step"]
        assert run.weight("embedding.weight").shape == run.gradient("embedding.weight").shape
        metrics["norm"] = np.linalg.norm(run.gradient("embedding.weight"))
        if run.step == 3:
            run.stop()

    def on_validation(self, run, metrics):
        metrics["earliness"] = -run.step

    def on_checkpoint(self, run, path):
        self.checkpoints.append(Path(path).name)


def use_communicator(comm):
    node = comm.split_by_node()
    assert node.size == comm.local_size == comm.ranks_per_node and comm.node_count == 1
    assert comm.shares_memory in (True, False)
    assert comm.all_reduce_object(comm.rank, max) == comm.size - 1
    gathered = comm.gather_to_root(comm.rank)
    assert gathered == (None if comm.rank else list(range(comm.size)))
    assert comm.scatter_from_root(gathered) == comm.rank
    background, ones = comm.for_background(), np.ones(3)
    thread = threading.Thread(target=background.all_reduce, args=[ones])
    thread.start()
    thread.join()
    assert (ones == comm.size).all()
    with comm.busy("slow work", bounded=True):
        pass
    assert comm.on_root(lambda: comm.rank, bounded=True) == 0
    for algorithm in "mpi", "ring", "halving", "shared", "auto":
        comm.algorithm = algorithm
        comm.all_reduce(ones, op="max")


def use_translator(comm):
    corpus = mpitrain.prepare(
        "pairs.h5",
        source="train.en",
        target="train.de",
        valid_source="valid.en",
        valid_target="valid.de",
        symbols=["<2de>", "<de>"],
        prefix="<2de> ",
        target_prefix="<de>",
        vocab_temperature=5,
    )
    extend.load("extension.py")
    extend.check("gated", {"model.width": 8})
    extend.check("z_loss")
    settings = SMALL | {
        "model.encoder_layers": 1,
        "model.sublayers": ["gated"],
        "train.schedule": "halving",
        "train.loss_terms": ["z_loss", "from_a_file"],
        "train.best_by": "earliness",
    }
    watch = Watch()
    flags = {"epochs": 1, "batch_tokens": 100, "warmup": 1, "eval_every": 1, "save_every": 1}
    run = mpitrain.train(data=[corpus], out="run", settings=settings, callbacks=[watch], **flags)
    assert "step-00000003.h5" in watch.checkpoints

    model = mpitrain.load([run, run], best=True)
    search = {"prefix": "<2de> ", "target_prefix": "<de>", "max_tokens": 3}
    (hypotheses,) = model.translate(["one two"], nbest=2, **search)
    assert len(hypotheses) == 2
    samples = model.translate(["one two"], temperature=0.5, top_k=5, top_p=0.9, seed=2, **search)
    assert model.evaluate(["one two"], [samples, samples], None, **search).keys() >= {"bleu", "chrf", "signature"}
    model.close()
    model = mpitrain.load(run)
    (score,) = model.score(sources=["one two"], targets=["eins zwei"], prefix="<2de> ")
    assert score["logprob"] < 0 < score["tokens"]
    assert len(model.logits("one two", target="eins")) == model.hidden_states("one two", target="eins").shape[1]
    model.close()


def use_chat(comm):
    corpus = mpitrain.prepare("chat.h5", chat="train.jsonl", valid_chat="valid.jsonl", vocab="model")
    run = mpitrain.train(data=corpus, out="tuned", init="model", lora=2, steps=2, batch_tokens=20)
    assert json.loads((run / "starts.jsonl").read_text())["ranks"] == comm.size
    model = mpitrain.load("model")
    conversation = [{"role": "user", "content": "one"}]
    answers = model.generate(["one", conversation], 3, 0, chat=True, stop=["two"])
    assert answers[0] == answers[1]
    assert model.hidden_states("one two").shape[:2] == (2, len(model.logits("one two")))
    model.close()


for use in use_communicator, use_translator, use_chat:
    use(world())
