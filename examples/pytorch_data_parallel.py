"""Trains a PyTorch model data-parallel over mpitrain's communicator.

mpiexec -n 2 python examples/pytorch_data_parallel.py
"""

import torch

from mpitrain.comm import world

BATCH = 48
WIDTH = 512
CLASSES = 10


def make_model():
    hidden = [layer for _ in range(4) for layer in (torch.nn.Linear(WIDTH, WIDTH), torch.nn.GELU())]
    model = torch.nn.Sequential(*hidden, torch.nn.Linear(WIDTH, CLASSES))
    return model, torch.optim.SGD(model.parameters(), lr=0.5)


def own_examples(comm, step):
    """Every rank draws the same batch, and takes its share. The ranks must divide the batch."""
    inputs = torch.randn(BATCH, WIDTH, generator=torch.Generator().manual_seed(step % 4))
    inputs = inputs[comm.rank :: comm.size]
    return inputs, inputs[:, :CLASSES].argmax(dim=1)


def train_step(comm, model, optimizer, inputs, labels):
    optimizer.zero_grad()
    loss = torch.nn.functional.cross_entropy(model(inputs), labels)
    loss.backward()
    loss = loss.detach()
    comm.all_reduce([loss, *(parameter.grad for parameter in model.parameters())], op="mean")
    optimizer.step()
    return loss.item()


def train(comm, steps):
    torch.manual_seed(comm.rank)
    model, optimizer = make_model()
    comm.broadcast([parameter.detach() for parameter in model.parameters()])
    return [train_step(comm, model, optimizer, *own_examples(comm, step)) for step in range(steps)]


if __name__ == "__main__":
    losses = train(world(), steps=100)
    if world().rank == 0:
        print(f"the loss fell from {losses[0]:.3f} to {losses[-1]:.3f}")
