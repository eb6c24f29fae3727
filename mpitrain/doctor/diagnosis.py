"""The findings of `mpitrain doctor`: facts, the problems that follow from them, and their cures."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from mpitrain import placement
from mpitrain.comm import CommError, device_path, gpus, launcher, runtime, world
from mpitrain.comm.supervision.hang_report import name_ranks, spans
from mpitrain.doctor import probes

Findings = dict[str, Any]
SLOW_SECONDS = 2e-3
SLOW_BYTES_PER_SECOND = 200e6  # above gigabit Ethernet, which is usually the management network
LITTLE_SHARED_MEMORY = 1 << 30


def _problem(problem: str, cure: str, fatal: bool = False) -> Findings:
    return {"problem": problem, "cure": cure, "fatal": fatal}


def diagnose() -> tuple[Findings, bool]:
    """Collective. Gives the findings, and whether this rank should print them."""
    launched = launcher.launch()
    findings: Findings = {"launcher": launched.name, "launched_ranks": launched.size}
    try:
        comm = world()
    except CommError as error:
        problem, _, cure = str(error).rpartition("; ")
        return findings | {"problems": [_problem(problem or cure, cure, fatal=True)]}, launched.rank == 0
    findings |= {
        "library": runtime.library(),
        "cuda_aware": all(comm.gather_objects(device_path.mpi_is_cuda_aware())),
    }
    findings["ranks"] = ranks = comm.gather_objects(probes.this_rank(comm))
    if all(rank["gpus"] for rank in ranks):
        index, users = placement.choose_gpu(comm, len(ranks[comm.rank]["gpus"]))
        gpus.use(index)
        findings["gpu_shared"] = max(comm.gather_objects(users)) > 1
        findings["gpu_path"] = comm.use_device()
    findings |= {"folder": probes.working_folder(comm), **probes.network(comm)}
    findings["problems"] = list(problems(findings))
    return findings, comm.rank == 0


def _by_host(findings: Findings) -> dict[str, list[Findings]]:
    hosts = defaultdict(list)
    for rank in findings["ranks"]:
        hosts[rank["host"]].append(rank)
    return hosts


def _host_problems(host: str, ranks: list[Findings]) -> Iterator[Findings]:
    first, threads = ranks[0], sum(rank["threads"] for rank in ranks)
    bound = len({core for rank in ranks for core in rank["cores"]})
    cores = min(bound, max(1, first["cpu_quota"] or bound))
    if threads > cores:
        cure = "start fewer ranks, or ask for more cores" if len(ranks) > cores else "unset OMP_NUM_THREADS"
        yield _problem(f"{host} runs {threads} threads in {len(ranks)} ranks on {cores:g} cores", cure)
    elif not first["gpus"] and 2 * bound <= min(first["host_cores"], first["cpu_quota"] or first["host_cores"]):
        yield _problem(
            f"the ranks on {host} may use only {bound} of its {first['host_cores']} cores",
            "if the host is yours, start more ranks, or pass `--bind-to none` to mpiexec or `--cpus-per-task` to srun",
        )
    if len(ranks) > 1 and first["shared_memory_bytes"] < LITTLE_SHARED_MEMORY:
        yield _problem(
            f"/dev/shm on {host} has only {first['shared_memory_bytes'] >> 20} MiB free",
            "empty it, or give the container a larger `--shm-size`: collectives are slower without it",
        )
    if first.get("unusable_gpus"):
        yield _problem(
            f"{host} has {first['unusable_gpus']} GPUs that CuPy cannot use ({first['cupy_error']})",
            "run `make install CUDA=12` or `CUDA=13`, as the driver's version in nvidia-smi allows",
        )


def problems(findings: Findings) -> Iterator[Findings]:
    hosts, folder = [rank["host"] for rank in findings["ranks"]], findings["folder"]
    for host, ranks in _by_host(findings).items():
        yield from _host_problems(host, ranks)
    without = [rank["rank"] for rank in findings["ranks"] if not rank["gpus"]]
    if 0 < len(without) < len(hosts):
        yield _problem(f"no GPU for {name_ranks(without, hosts)}", "ask for GPUs by node (`--gpus-per-node`)")
    if findings.get("gpu_shared"):
        yield _problem("several ranks share a GPU", "start one rank for each GPU")
    if "staged" in (path := findings.get("gpu_path", "")):
        if "through NCCL" in path:
            yield _problem("a pipeline's transfers pass through host memory", "for --pp, load a CUDA-aware MPI module")
        else:
            cure = "give each rank its own GPU and install NCCL (`make install CUDA=13`), or load a CUDA-aware MPI"
            yield _problem("all GPU buffers pass through host memory", cure)
    if not folder["writable"]:
        yield _problem(f"cannot write in {folder['path']}: {folder['error']}", "work in a folder of your own")
    elif not folder["shared"]:
        yield _problem(
            f"{folder['path']} is not shared with {name_ranks(folder['unseen_by'], hosts)}",
            "keep corpora and runs on a file system that all hosts mount",
        )
    for link in findings["links"]:
        if link["latency_seconds"] > SLOW_SECONDS:
            yield _problem(
                f"a message to rank {link['ranks'][1]} takes {link['latency_seconds'] * 1e3:.1f} ms",
                "look for other work on the hosts; with more ranks than cores, set OMPI_MCA_mpi_yield_when_idle=1",
            )
        if link["between_hosts"] and link["bytes_per_second"] < SLOW_BYTES_PER_SECOND:
            yield _problem(
                f"only {link['bytes_per_second'] / 1e6:.0f} MB/s flow between hosts",
                "load the MPI module that is built for the fast network, or name its interface "
                "(OMPI_MCA_btl_tcp_if_include, UCX_NET_DEVICES)",
            )


def _speed(figures: Findings) -> str:
    return f"{figures['latency_seconds'] * 1e6:,.0f} us, {figures['bytes_per_second'] / 1e9:.2f} GB/s"


def _rows(findings: Findings) -> Iterator[tuple[str, str]]:
    if "library" not in findings:
        yield "Launcher", f"{findings['launcher']}, {findings['launched_ranks']} ranks"
        return
    yield "MPI", f"{findings['library']}, {'' if findings['cuda_aware'] else 'not '}CUDA-aware"
    alone = len(findings["ranks"]) == 1
    yield (
        "Launcher",
        findings["launcher"] + ("; to check a cluster, use mpiexec or srun" if alone else ", which matches"),
    )
    for host, ranks in _by_host(findings).items():
        numbers = spans(rank["rank"] for rank in ranks)
        cores = spans({core for rank in ranks for core in rank["cores"]})
        threads = spans({rank["threads"] for rank in ranks})
        cards = f"{len(ranks[0]['gpus'])} x {ranks[0]['gpus'][0]}" if ranks[0]["gpus"] else "no GPU"
        yield (
            "Host",
            f"{host}: ranks {numbers}; cores {cores}; threads a rank {threads}; {cards}",
        )
    if "gpu_path" in findings:
        yield "GPUs", findings["gpu_path"]
    folder = findings["folder"]
    state = {None: "not writable", False: "not shared", True: "writable, seen by all ranks"}[folder["shared"]]
    yield "Folder", f"{folder['path']}: {state}"
    for link in findings["links"]:
        yield "Between hosts" if link["between_hosts"] else "Inside a host", _speed(link)
    if findings["all_reduce"]:
        yield "All-reduce", _speed(findings["all_reduce"])


def render(findings: Findings) -> str:
    table = "\n".join(f"{title:<15}{text}" for title, text in _rows(findings))
    notes = [f"Problem: {each['problem']}\n   Cure: {each['cure']}" for each in findings["problems"]]
    return "\n\n".join([table, *(notes or ["No problems found."])])
