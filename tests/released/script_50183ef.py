"""A user's program, written against the release 50183ef. It uses every public name, and must never need a change.

It runs in a folder that holds train.en and train.de, on any number of ranks.
"""

from pathlib import Path

import numpy as np

import mpitrain
from mpitrain.comm import CommError, Communicator, Pending, world
from mpitrain.errors import InputError, MpitrainError, StoppedEarly

SMALL = {"model.encoder_layers": 1, "model.decoder_layers": 1, "model.width": 16, "model.ffn_width": 16}


def raises(kind, function, *arguments, **keywords):
    try:
        function(*arguments, **keywords)
    except kind as error:
        return isinstance(error, MpitrainError)
    return False


def use_collectives(comm):
    rank, size = comm.rank, comm.size
    assert isinstance(comm, Communicator) and len(comm.hosts) == size and comm.local_rank < comm.local_size
    comm.algorithm, comm.agreement = "auto", True
    x = comm.allocate(2 * size, np.float32)
    x += rank
    pending = comm.all_reduce(x, op="mean", wait=False)
    pending.wait()
    assert isinstance(pending, Pending) and pending.done() and x[0] == (size - 1) / 2
    x[:] = 1
    comm.reduce(x, op="sum", root=0, wait=True)
    comm.broadcast(x, root=0, wait=True)
    share, exchanged = np.empty(2, np.float32), np.empty_like(x)
    comm.reduce_scatter(share, x, op="sum", counts=[2] * size, wait=True)
    comm.all_gather(x, share + rank, counts=[2] * size, wait=True)
    comm.all_to_all(exchanged, x, wait=True)
    assert (exchanged == size**2 + rank).all()
    comm.barrier(wait=True)
    assert comm.broadcast_object(rank, root=0) == 0 and comm.gather_objects(rank) == list(range(size))
    assert comm.waited_seconds >= 0


def use_messages(comm):
    after, before, incoming = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size, np.empty(1)
    posted = comm.post("key", np.full(1, float(comm.rank)), to=after)
    comm.fetch("key", incoming, source=before).wait()
    posted.wait()
    sent = comm.send(incoming + 10, to=before, wait=False)
    comm.receive(incoming, source=after, wait=True)
    sent.wait()
    assert incoming[0] == comm.rank + 10


def use_groups_and_files(comm):
    group = comm.split(color=0, key=comm.rank)
    comm.barrier()
    group.abort(reason="done")
    assert raises(CommError, group.barrier)
    group.free()
    with comm.together(), comm.busy("slow work"):
        assert callable(comm.use_device)  # Calling it needs a GPU.
    assert comm.on_root(lambda: Path("file").write_bytes(bytes(comm.size))) == comm.size
    with comm.open_file("file") as file:
        file.write_all(np.array([comm.rank]), np.array([1]), np.full(1, comm.rank, np.uint8))
        file.sync()
    assert Path("file").read_bytes() == bytes(range(comm.size))


def use_translator(comm):
    files = {"source": "train.en", "target": "train.de", "valid_source": "train.en", "valid_target": "train.de"}
    corpus = mpitrain.prepare("pairs.h5", **files, vocab_size=400, vocab_type="bpe", comm=comm)
    comm.on_root(lambda: Path("recipe.toml").write_text("[train]\nwarmup = 1\neval_sentences = 2\n"))
    flags = {
        "preset": "tiny",
        "batch_tokens": 64,
        "lr": 0.01,
        "dropout": 0.1,
        "seed": 2,
        "save_every": 1,
        "eval_every": 2,
    }
    run = mpitrain.train("recipe.toml", out="run", data=corpus, steps=2, settings=SMALL, comm=comm, zero=1, **flags)
    assert (corpus, run) == (Path("pairs.h5"), Path("run"))
    assert raises(StoppedEarly, mpitrain.train, out="run", steps=1000, time_limit="00:00:01", lr=0.0, eval_every=0)
    assert raises(InputError, mpitrain.train, out="run", seed=3)
    model = mpitrain.load(model=run, average=2, settings={"layout.threads": 1}, comm=comm, device="cpu")
    lines = model.translate(lines=["A dog."], beam=2, length_penalty=1.0, prefix="The ")
    assert lines == model.translate(["A dog."], 2, 1.0, "The ") and isinstance(lines[0], str)
    assert model.evaluate(sources=["A dog."], references=lines, tokenize="13a", beam=1).keys() == {
        "bleu",
        "chrf",
        "signature",
    }
    model.close()


def use_language_model(comm):
    corpus = mpitrain.prepare(out="text.h5", text="train.en", vocab_type="char", valid_fraction=0.1)
    settings = SMALL | {"model.encoder_layers": 0, "model.heads": 2, "data.window": 16}
    model = mpitrain.load(
        mpitrain.train(recipe=None, out="lm", data=corpus, steps=1, batch_tokens=32, settings=settings)
    )
    text = model.generate(prompt="The", max_tokens=3, temperature=0.5, top_k=5, top_p=0.9, seed=2)
    assert text == model.generate("The", 3, 0.5, 5, 0.9, 2) and text.startswith("The")
    assert model.evaluate_text(documents=["The dog."]).keys() == {"loss", "perplexity", "tokens"}


for use in use_collectives, use_messages, use_groups_and_files, use_translator, use_language_model:
    use(world(timeout=200))
assert mpitrain.__version__
