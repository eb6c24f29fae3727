"""Runs all probes."""

from pathlib import Path

from mpitrain import placement
from mpitrain.comm import CommError, device_path, gpus, launcher, loading, world
from mpitrain.doctor import folder, hosts, network
from mpitrain.doctor.problems import Findings, problem, problems
from mpitrain.kernels.cpu import CpuKernels, bfloat16
from mpitrain.kernels.cpu.target import Target
from mpitrain.slurm import allocation


def diagnose(run_folder: Path) -> Findings:
    """Collective. Rank 0 gets the findings; the others get only problems that are fatal."""
    launched = launcher.launch()
    findings: Findings = {"launcher": launched.name, "launched_ranks": launched.size}
    gpus.open_before_mpi()
    try:
        comm = world()
    except CommError as error:
        what, _, fix = str(error).rpartition("; ")
        fatal = {"problems": [problem(what or fix, fix, fatal=True)]}
        return findings | fatal if launched.rank == 0 else fatal
    path = loading.library_path()
    own = hosts.probe(comm)
    findings |= {
        "library": loading.library(),
        "library_path": path and str(path),
        "library_from_wheel": loading.is_from_a_wheel(),
        "slurm": allocation.is_installed() or allocation.job() is not None,
        "cuda_aware": comm.all_reduce_object(device_path.mpi_is_cuda_aware(), min),
        "ranks": comm.gather_to_root(own),
    }
    if comm.all_reduce_object(len(own["gpus"]), min):
        index, users = placement.choose_gpu(comm, len(own["gpus"]))
        gpus.use(index)
        findings["gpu_shared"] = comm.all_reduce_object(users, max) > 1
        findings["gpu_path"] = comm.use_device()
    findings["folder"] = folder.probe(comm, run_folder)
    findings |= network.probe(comm)
    if comm.rank:
        return {"problems": []}
    target = Target.host()
    with comm.working("timing matmuls"):
        has_instructions = target.has_avx512_bfloat16 or target.matrix_unit
        findings["bfloat16"] = bfloat16.matmul_rates(CpuKernels()) if has_instructions else None
    return findings | {"problems": list(problems(findings))}
