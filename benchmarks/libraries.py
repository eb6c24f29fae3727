"""The communicator beside DistributedDataParallel over Gloo, and storage beside parallel h5py.

    mpiexec -n 2 python benchmarks/libraries.py pytorch
    python benchmarks/libraries.py storage --folder DIR [--peer-python /usr/bin/python3]

The first times the step of examples/pytorch_data_parallel.py. The second writes and syncs 1 GiB from 2 ranks; the
peer's Python needs an h5py that was built with MPI (Debian: python3-h5py-mpi). Contenders take turns.
"""

import argparse
import importlib
import json
import os
import resource
import runpy
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

SHAPE = (1 << 18, 1024)


def race_pytorch(args):
    import torch
    from collectives import start_gloo

    from mpitrain.comm import world

    example = runpy.run_path(Path(__file__).parent.parent / "examples/pytorch_data_parallel.py")
    comm = world()
    start_gloo(comm, ("lo", "127.0.0.1"))
    torch.manual_seed(0)
    ours = example["make_model"]()
    torch.manual_seed(0)
    model, optimizer = example["make_model"]()
    model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True, static_graph=True)

    def their_step(inputs, labels):
        """It does not even average the loss."""
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(inputs), labels)
        loss.backward()
        optimizer.step()
        return loss.item()

    steps = {"ours": lambda *batch: example["train_step"](comm, *ours, *batch), "DDP": their_step}
    batches = [example["own_examples"](comm, step) for step in range(10)]
    times = {name: [] for name in steps}
    losses = {name: [] for name in steps}
    for _ in range(args.turns + 1):
        for name, step in steps.items():
            comm.barrier()
            began = time.perf_counter()
            losses[name] += [step(*batch) for batch in batches]
            times[name].append(comm.all_reduce_object(time.perf_counter() - began, max) / len(batches))
    comm.all_reduce(theirs := np.array(losses["DDP"]), "mean")
    if comm.rank == 0:
        print(", ".join(f"{name}: {np.median(turns[1:]) * 1e3:.2f} ms a step" for name, turns in times.items()))
        print(f"the losses of {len(theirs)} steps differ by at most {np.abs(theirs - losses['ours']).max():.1e}")


def write_ours(comm, path, values):
    from mpitrain import storage

    with storage.create(path, {"x": (SHAPE, np.float32)}, comm) as file:
        file.write("x", values, at=(comm.rank * len(values), 0))


def write_h5py(comm, path, values):
    import h5py

    with h5py.File(path, "w", driver="mpio", comm=comm) as file:
        dataset = file.create_dataset("x", SHAPE, np.float32)
        dataset[comm.rank * len(values) : (comm.rank + 1) * len(values)] = values
    with open(path, "rb") as written:
        os.fsync(written.fileno())


def write(args):
    """One turn, on each rank. Only its second write counts: a virtual machine is slow to give memory the first time."""
    from mpi4py import MPI

    comm, path = MPI.COMM_WORLD, args.folder / "race.h5"
    for module in ["h5py"] if args.writer == "h5py" else ["mpitrain.storage", "mpitrain.comm.communicator"]:
        importlib.import_module(module)
    values = np.full((SHAPE[0] // comm.size, SHAPE[1]), comm.rank + 0.5, np.float32)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    for _ in range(2):
        comm.Barrier()
        began = time.perf_counter()
        {"ours": write_ours, "h5py": write_h5py}[args.writer](comm, path, values)
        comm.Barrier()
        seconds = time.perf_counter() - began
        if comm.rank == 0:
            path.unlink()
    grown = comm.allreduce(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before, MPI.MAX)
    if comm.rank == 0:
        print(json.dumps([seconds, grown / 1024]))


def race_storage(args):
    results = {"ours": [], "h5py": []}
    for _ in range(args.turns):
        for writer, python in (("ours", sys.executable), ("h5py", args.peer_python)):
            command = ["mpiexec", "-n", "2", python, __file__, "write", "--writer", writer, "--folder", args.folder]
            results[writer].append(json.loads(subprocess.check_output(command)))
    for writer, turns in results.items():
        seconds, grown = np.array(turns).T
        print(f"{writer}: median {np.median(seconds):.2f} s of {seconds.round(2)}; {grown.max():.0f} MiB more a rank")


def main():
    races = {"pytorch": race_pytorch, "storage": race_storage, "write": write}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("race", choices=races)
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--folder", type=Path, default=Path())
    parser.add_argument("--peer-python", default="/usr/bin/python3")
    parser.add_argument("--writer", help=argparse.SUPPRESS)
    args = parser.parse_args()
    races[args.race](args)


if __name__ == "__main__":
    main()
