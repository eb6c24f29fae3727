"""Collectives from 1 KiB to 256 MiB, beside mpi4py's and PyTorch's Gloo.

    mpiexec -n 2 python benchmarks/collectives.py [--all]
    python benchmarks/collectives.py --hosts 4 --ranks 8 --rate 1gbit     # needs root; hosts are network namespaces

Contenders take turns. A turn's time is the slowest rank's, and the table has the median turn. "Ours" is the
default, on an ordinary array and on one from `allocate`; --algorithms adds what the default chooses from.
--all times the other collectives too, where the size is that of the whole array.
"""

import argparse
import functools
import os
import sys
import time
from datetime import timedelta
from pathlib import Path

import numpy as np

from mpitrain.comm import world

SIZES = [1 << power for power in range(10, 29, 2)]


def start_gloo(comm, interface):
    """Rank 0 serves the rendezvous, on loopback or on the link between the hosts."""
    import torch
    import torch.distributed as distributed

    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"], address = interface
    options = {"timeout": timedelta(seconds=60), "wait_for_workers": False}
    store = distributed.TCPStore(address, 0, comm.size, True, **options) if comm.rank == 0 else None
    port = comm.broadcast_object(store and store.port)
    store = store or distributed.TCPStore(address, port, comm.size, False, **options)
    distributed.init_process_group("gloo", store=store, rank=comm.rank, world_size=comm.size)
    return lambda x: distributed.all_reduce(torch.from_numpy(x))


def contenders(comm, args):
    """By name: the call, and whether it gets allocated memory."""
    from mpi4py import MPI

    def ours(algorithm, wait=True):
        own = comm.split(0)
        own.algorithm = algorithm
        return own.all_reduce if wait else lambda x: own.all_reduce(x, wait=False).wait()

    calls = {"mpi4py": (functools.partial(MPI.COMM_WORLD.Allreduce, MPI.IN_PLACE), False)}
    if not args.no_gloo:
        interface = ("lo", "127.0.0.1") if comm.local_size == comm.size else ("link0", "10.0.0.1")
        calls["Gloo"] = start_gloo(comm, interface), False
    calls |= {"ours": (ours("auto"), False), "ours, allocated": (ours("auto"), True)}
    if args.algorithms:
        calls |= {name: (ours(name), False) for name in ("mpi", "ring", "halving", "shared")}
        calls |= {f"{name}, wait=False": (ours(name, wait=False), False) for name in ("mpi", "auto")}
    return calls


def measure(comm, call, x, repeats):
    comm.barrier()
    call(x)  # lines the ranks up, and brings the array into cache for every contender alike
    began = time.perf_counter()
    for _ in range(repeats):
        call(x)
    return max(comm.gather_objects(time.perf_counter() - began)) / repeats


def repeats_for(size):
    return min(200, max(1, (32 << 20) // size))


def size_name(size):
    return f"{size >> 20} MiB" if size >> 20 else f"{size >> 10} KiB"


def other_collectives(comm, size):
    """By name: mpi4py's call, and ours."""
    from mpi4py import MPI

    theirs = MPI.COMM_WORLD
    share = size // 4 // comm.size
    whole, other, own = (np.zeros(length, np.float32) for length in (share * comm.size, share * comm.size, share))
    counts = [share] * comm.size
    return {
        "reduce": (lambda _: theirs.Reduce(whole, other), lambda _: comm.reduce(whole)),
        "broadcast": (lambda _: theirs.Bcast(whole), lambda _: comm.broadcast(whole)),
        "all_gather": (lambda _: theirs.Allgather(own, whole), lambda _: comm.all_gather(whole, own)),
        "reduce_scatter": (
            lambda _: theirs.Reduce_scatter_block(whole, own),
            lambda _: comm.reduce_scatter(own, whole),
        ),
        "gather": (lambda _: theirs.Gather(own, whole), lambda _: comm.gather(whole, own)),
        "scatter": (lambda _: theirs.Scatter(whole, own), lambda _: comm.scatter(own, whole)),
        "all_to_all": (lambda _: theirs.Alltoall(whole, other), lambda _: comm.all_to_all(other, whole)),
        "all_to_all, counts": (
            lambda _: theirs.Alltoallv([whole, counts], [other, counts]),
            lambda _: comm.all_to_all(other, whole, counts, counts),
        ),
    }


def time_the_others(comm, sizes, turns, say):
    rows = {}
    for size in sizes:
        for name, pair in other_collectives(comm, size).items():
            times = [[measure(comm, call, None, repeats_for(size)) for call in pair] for _ in range(turns)]
            theirs, ours = np.median(times, axis=0)
            rows.setdefault(name, []).append(f"{ours * 1e6:,.0f} ({theirs / ours:.2f})")
    say(f"\n| Ours | {' | '.join(map(size_name, sizes))} |\n| --- {'| ---: ' * len(sizes)}|")
    for name, cells in rows.items():
        say(f"| {name} | {' | '.join(cells)} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--hosts", type=int, default=0)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rate", help="of each host's link")
    parser.add_argument("--smallest", type=int, default=1, metavar="KIB")
    parser.add_argument("--largest", type=int, default=256, metavar="MIB")
    parser.add_argument("--turns", type=int, default=7)
    parser.add_argument("--all", action="store_true")
    parser.add_argument("--algorithms", action="store_true")
    parser.add_argument("--no-gloo", action="store_true")
    args = parser.parse_args()
    if args.hosts:
        sys.path.insert(0, str(Path(__file__).parent.parent))
        from tests.hosts import several_hosts

        with several_hosts(args.hosts, args.rate) as hosts:
            print(hosts.python(args.ranks, *sys.argv, "--hosts=0", timeout=900).stdout, end="")
        return

    comm = world()
    calls, sizes = contenders(comm, args), [size for size in SIZES if args.smallest << 10 <= size <= args.largest << 20]
    arrays = {False: np.zeros(sizes[-1] // 4, np.float32), True: comm.allocate(sizes[-1] // 4, np.float32)}
    say = print if comm.rank == 0 else lambda *_, **__: None
    say(f"{comm.size} ranks on {len(set(comm.hosts))} host(s); microseconds, and speed relative to mpi4py")
    say(f"| Size | {' | '.join(calls)} |\n{'| ---: ' * (len(calls) + 1)}|")
    for size in sizes:
        times = {name: [] for name in calls}
        for call, allocated in calls.values():
            x = arrays[allocated][: size // 4]
            x[:] = 1
            call(x)
            assert (x == comm.size).all()
            x[:] = 0  # so that sums stay finite
        for _ in range(args.turns):
            for name, (call, allocated) in calls.items():
                repeats = repeats_for(size)
                times[name].append(measure(comm, call, arrays[allocated][: size // 4], repeats))
        medians = [np.median(turns) for turns in times.values()]
        cells = [f"{median * 1e6:,.1f} ({medians[0] / median:.2f})" for median in medians]
        say(f"| {size_name(size)} | {' | '.join(cells)} |", flush=True)
    if args.all:
        time_the_others(comm, sizes, args.turns, say)


if __name__ == "__main__":
    main()
