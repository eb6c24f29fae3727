"""How many threads a rank should run, on which cores, and on which GPU."""

import contextlib
import itertools
import os
from collections import Counter
from collections.abc import Hashable, Sequence
from fractions import Fraction

from mpitrain.comm import Communicator, gpus
from mpitrain.errors import InputError
from mpitrain.system import topology
from mpitrain.system.cgroups import allowed_cores, cpu_quotas


def fair_threads(ranks: list[tuple[str, set[int], dict[str, Fraction]]]) -> int:
    """From each rank's host, cores and quotas. The same for all, since the slowest rank sets the pace."""
    users = Counter((host, thing) for host, cores, quotas in ranks for thing in (*cores, *quotas))
    shares = [sum(Fraction(1, users[host, core]) for core in cores) for host, cores, _ in ranks]
    shares += [quota / users[host, name] for host, _, quotas in ranks for name, quota in quotas.items()]
    return max(1, int(min(shares)))


def _machine(comm: Communicator) -> str:
    """Pretend nodes still share their host's cores and cards."""
    return comm.hosts[comm.rank].partition("/")[0]


def default_threads(comm: Communicator) -> int:
    """Collective. Ranks x threads stays within the allowed cores, unless OMP_NUM_THREADS says otherwise."""
    ranks = comm.gather_to_root((_machine(comm), allowed_cores(), cpu_quotas()))
    fair = comm.broadcast_object(fair_threads(ranks) if ranks else 0)
    setting = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    with comm.together():
        if setting and not (setting.isdecimal() and int(setting) > 0):
            raise InputError(f"OMP_NUM_THREADS must be a positive whole number, not {setting!r}")
    return int(setting) if setting else fair


def turns(ranks: Sequence[Hashable]) -> list[tuple[int, int]]:
    """Each rank's number among those that are equal to it, and how many they are."""
    counts = Counter(ranks)
    numbers = {rank: itertools.count() for rank in counts}
    return [(next(numbers[rank]), counts[rank]) for rank in ranks]


def bind_to_near_cores(comm: Communicator, threads: int) -> int:
    """Collective. Ranks that may use the same cores divide them along NUMA nodes and caches.

    A page lies where it is first written, so all that a rank allocates from now on is near its threads.
    Returns the most NUMA nodes that any rank's cores still span.
    """
    cores = allowed_cores()
    ranks = comm.gather_to_root((_machine(comm), frozenset(cores)))
    turn, sharers = comm.scatter_from_root(turns(ranks) if ranks else None)
    places = topology.in_order(cores)
    if len({(place.numa_node, place.cache) for place in places}) > 1 and 1 < sharers <= len(places) // threads:
        places = places[len(places) * turn // sharers : len(places) * (turn + 1) // sharers]
        os.sched_setaffinity(0, {place.core for place in places})
    return comm.all_reduce_object(len({place.numa_node for place in places}), max)


def visible_cards(count: int) -> list[str]:
    """Names that tell cards apart."""
    with contextlib.suppress(ImportError, RuntimeError):
        return [gpus.bus_id(index) for index in range(count)]
    names = [name.strip() for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if name.strip()]
    return names[:count] if len(names) >= count else [str(index) for index in range(count)]


def deal_cards(ranks: list[tuple[str, list[str]]]) -> list[tuple[int, int]]:
    """From each rank's host and visible cards. Each takes its least used; those with few choose first."""
    users: Counter[tuple[str, str]] = Counter()
    taken = {}
    for rank, (host, cards) in sorted(enumerate(ranks), key=lambda entry: len(entry[1][1])):
        loads = [users[host, card] for card in cards]
        taken[rank] = loads.index(min(loads))
        users[host, cards[taken[rank]]] += 1
    return [(taken[rank], users[host, cards[taken[rank]]]) for rank, (host, cards) in enumerate(ranks)]


def choose_gpu(comm: Communicator, visible_count: int) -> tuple[int, int]:
    """Collective. This rank's device index, and the number of ranks on that card."""
    with comm.together():
        if not (cards := visible_cards(visible_count)):
            raise InputError(
                f"rank {comm.rank} on {comm.hosts[comm.rank]} sees no GPU; "
                "ask for GPUs on every node, or use --device cpu"
            )
    ranks = comm.gather_to_root((_machine(comm), cards))
    return comm.scatter_from_root(deal_cards(ranks) if ranks else None)
