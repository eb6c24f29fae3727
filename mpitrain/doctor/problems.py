"""The problems that follow from the findings, each with its fix."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from mpitrain.comm.loading import WHEEL_FIX
from mpitrain.comm.supervision.hang_report import name_ranks

Findings = dict[str, Any]
SLOW_SECONDS = 2e-3
SLOW_BYTES_PER_SECOND = 200e6
"""Above gigabit Ethernet, which is usually the management network."""
LITTLE_SHARED_MEMORY = 1 << 30
NETWORK_FIX = (
    "load the MPI module that is built for the fast network, or name its interface "
    "(OMPI_MCA_btl_tcp_if_include, UCX_NET_DEVICES)"
)


def problem(what: str, fix: str, fatal: bool = False) -> Findings:
    return {"problem": what, "cure": fix, "fatal": fatal}


def by_host(findings: Findings) -> dict[str, list[Findings]]:
    hosts = defaultdict(list)
    for rank in findings["ranks"]:
        hosts[rank["host"]].append(rank)
    return hosts


def _host_problems(host: str, ranks: list[Findings]) -> Iterator[Findings]:
    first = ranks[0]
    threads = sum(rank["threads"] for rank in ranks)
    bound = len({core for rank in ranks for core in rank["cores"]})
    cores = min(bound, max(1, first["cpu_quota"] or bound))
    if threads > cores:
        fix = "start fewer ranks, or ask for more cores" if len(ranks) > cores else "unset OMP_NUM_THREADS"
        yield problem(f"{host} runs {threads} threads in {len(ranks)} ranks on {cores:g} cores", fix)
    elif not first["gpus"] and 2 * bound <= min(first["host_cores"], first["cpu_quota"] or first["host_cores"]):
        yield problem(
            f"the ranks on {host} may use only {bound} of its {first['host_cores']} cores",
            "if the host is yours, start more ranks, or pass `--bind-to none` to mpiexec or `--cpus-per-task` to srun",
        )
    if len(ranks) > 1 and first["shared_memory_bytes"] < LITTLE_SHARED_MEMORY:
        yield problem(
            f"/dev/shm on {host} has only {first['shared_memory_bytes'] >> 20} MiB free",
            "empty it, or give the container a larger `--shm-size`: collectives are slower without it",
        )
    elif len(ranks) > 1 and not first["shares_memory"]:
        yield problem(
            f"the ranks on {host} do not share memory",
            "let all ranks of every host see one /dev/shm (with a container for each rank, mount the host's)",
        )
    if first.get("unusable_gpus"):
        yield problem(
            f"{host} has {first['unusable_gpus']} GPUs that CuPy cannot use ({first['cupy_error']})",
            "run `make install CUDA=12` or `CUDA=13`, as the driver's version in nvidia-smi allows",
        )


def _gpu_problems(findings: Findings, hosts: list[str]) -> Iterator[Findings]:
    without = [rank["rank"] for rank in findings["ranks"] if not rank["gpus"]]
    if 0 < len(without) < len(hosts):
        yield problem(f"no GPU for {name_ranks(without, hosts)}", "ask for GPUs by node (`--gpus-per-node`)")
    if findings.get("gpu_shared"):
        yield problem("several ranks share a GPU", "start one rank for each GPU")
    if "staged" in findings.get("gpu_path", ""):
        fix = "give each rank its own GPU and install NCCL (`make install CUDA=13`), or load a CUDA-aware MPI"
        yield problem("all GPU buffers pass through host memory", fix)


def _folder_problems(folder: Findings, hosts: list[str]) -> Iterator[Findings]:
    if not folder["writable"]:
        yield problem(f"cannot write in {folder['path']}: {folder['error']}", "work in a folder of your own")
    elif not folder["shared"]:
        yield problem(
            f"{folder['path']} is not shared with {name_ranks(folder['unseen_by'], hosts)}",
            "keep corpora and runs on a file system that all hosts mount",
        )
    elif folder["write_error"]:
        yield problem(
            f"several ranks cannot safely write one file in {folder['path']}: {folder['write_error']}",
            "keep runs on a parallel file system, or on NFS that is mounted with locks",
        )


def _link_problems(link: Findings) -> Iterator[Findings]:
    if link["latency_seconds"] > SLOW_SECONDS:
        yield problem(
            f"a message to rank {link['ranks'][1]} takes {link['latency_seconds'] * 1e3:.1f} ms",
            "look for other work on the hosts; with more ranks than cores, set OMPI_MCA_mpi_yield_when_idle=1",
        )
    if not link["between_hosts"]:
        return
    if link["interfaces"] and link["rdma_adapters"]:
        yield problem(
            f"the fast network ({', '.join(link['rdma_adapters'])}) is not in use: "
            f"MPI sends by TCP over {', '.join(link['interfaces'])}",
            NETWORK_FIX,
        )
    if link["bytes_per_second"] < SLOW_BYTES_PER_SECOND:
        yield problem(f"only {link['bytes_per_second'] / 1e6:.0f} MB/s flow between hosts", NETWORK_FIX)


def problems(findings: Findings) -> Iterator[Findings]:
    hosts = [rank["host"] for rank in findings["ranks"]]
    if findings["library_from_wheel"] and findings["slurm"]:
        yield problem(f"{findings['library']} comes from a wheel, which beats any module that you load", WHEEL_FIX)
    for host, ranks in by_host(findings).items():
        yield from _host_problems(host, ranks)
    yield from _gpu_problems(findings, hosts)
    yield from _folder_problems(findings["folder"], hosts)
    for link in findings["links"]:
        yield from _link_problems(link)
