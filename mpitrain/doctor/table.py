"""The findings as text."""

from collections.abc import Iterator

from mpitrain.comm.supervision.hang_report import spans
from mpitrain.doctor.problems import Findings, by_host
from mpitrain.kernels.cpu import bfloat16

"""Only the matmuls gain, and a smaller figure may be noise."""


def _speed(figures: Findings) -> str:
    return f"{figures['latency_seconds'] * 1e6:,.0f} us, {figures['bytes_per_second'] / 1e9:.2f} GB/s"


def _folder(folder: Findings) -> str:
    if not folder["writable"]:
        state = "not writable"
    elif not folder["shared"]:
        state = "not shared"
    elif folder["write_error"]:
        state = "seen by all ranks, but not safe for them to write one file"
    else:
        state = "writable, seen by all ranks, and they wrote one file together"
    kind = f" ({folder['file_system']})" if folder["file_system"] else ""
    return f"{folder['path']}{kind}: {state}"


def _network(link: Findings) -> str:
    adapters = ", ".join(link["rdma_adapters"])
    if link["interfaces"]:
        return f"TCP over {', '.join(link['interfaces'])}; " + (f"{adapters} unused" if adapters else "no RDMA adapter")
    return f"RDMA ({adapters})" if adapters else "not the kernel's TCP, and no known RDMA adapter"


def _bfloat16(rates: dict[str, float] | None) -> str:
    if rates is None:
        return "the processor has no avx512_bf16; keep float32"
    gain = rates["bfloat16"] / rates["float32"]
    advice = "try --precision bfloat16" if gain >= bfloat16.WORTHWHILE_GAIN else "keep float32"
    return f"matmuls run at {gain:.1f} times float32's {rates['float32'] / 1e9:,.0f} GFLOP/s a core; {advice}"


def _rows(findings: Findings) -> Iterator[tuple[str, str]]:
    if "library" not in findings:
        yield "Launcher", f"{findings['launcher']}, {findings['launched_ranks']} ranks"
        return
    yield "MPI", f"{findings['library']}, {'' if findings['cuda_aware'] else 'not '}CUDA-aware"
    yield "Loaded from", findings["library_path"] or "an unknown place"
    alone = len(findings["ranks"]) == 1
    yield (
        "Launcher",
        findings["launcher"] + ("; to check a cluster, use mpiexec or srun" if alone else ", which matches"),
    )
    for host, ranks in by_host(findings).items():
        numbers = spans(rank["rank"] for rank in ranks)
        cores = spans({core for rank in ranks for core in rank["cores"]})
        threads = spans({rank["threads"] for rank in ranks})
        cards = f"{len(ranks[0]['gpus'])} x {ranks[0]['gpus'][0]}" if ranks[0]["gpus"] else "no GPU"
        yield (
            "Host",
            f"{host}: ranks {numbers}; cores {cores}; threads a rank {threads}; {cards}",
        )
    yield "CPU bfloat16", _bfloat16(findings["bfloat16"])
    if "gpu_path" in findings:
        yield "GPUs", findings["gpu_path"]
    yield "Folder", _folder(findings["folder"])
    for link in findings["links"]:
        yield "Between hosts" if link["between_hosts"] else "Inside a host", _speed(link)
        if link["between_hosts"]:
            yield "Network", _network(link)
    if findings["all_reduce"]:
        yield "All-reduce", _speed(findings["all_reduce"])


def render(findings: Findings) -> str:
    table = "\n".join(f"{title:<15}{text}" for title, text in _rows(findings))
    notes = [f"Problem: {each['problem']}\n   Cure: {each['cure']}" for each in findings["problems"]]
    return "\n\n".join([table, *(notes or ["No problems found."])])
