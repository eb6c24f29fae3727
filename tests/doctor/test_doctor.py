"""`mpitrain doctor`."""

import json
import os
import re
from pathlib import Path

import pytest

from mpitrain.comm.files import SharedFile
from mpitrain.doctor import folder, network
from mpitrain.doctor.problems import problems
from mpitrain.doctor.table import render


def healthy():
    rank = {"host_cores": 4, "cpu_quota": None, "threads": 2, "shared_memory_bytes": 1 << 34, "gpus": []}
    rank["shares_memory"] = True
    link = {"ranks": [0, 2], "between_hosts": True, "latency_seconds": 5e-5, "bytes_per_second": 9e9}
    return {
        "launcher": "srun",
        "library": "MPICH 4.0.2",
        "library_path": "/opt/mpich/lib/libmpi.so.12",
        "library_from_wheel": False,
        "slurm": True,
        "cuda_aware": False,
        "ranks": [rank | {"rank": r, "host": "ab"[r // 2], "cores": [r % 2, r % 2 + 2]} for r in range(4)],
        "folder": {"path": "/scratch", "writable": True, "shared": True, "file_system": "lustre", "write_error": None},
        "links": [link | {"interfaces": [], "rdma_adapters": ["mlx5_0"]}],
        "all_reduce": None,
        "bfloat16": None,
    }


def test_a_healthy_cluster_has_no_problems():
    assert list(problems(healthy())) == []


@pytest.mark.parametrize(
    ("part", "change", "problem", "cure"),
    [
        ("ranks", {"threads": 8}, "a runs 10 threads in 2 ranks on 4 cores", "OMP_NUM_THREADS"),
        ("ranks", {"cpu_quota": 1.0}, "on 1 cores", "fewer ranks"),
        ("ranks", {"host_cores": 64}, "only 4 of its 64 cores", "--bind-to none"),
        ("ranks", {"shared_memory_bytes": 64 << 20}, "only 64 MiB", "--shm-size"),
        ("ranks", {"unusable_gpus": 4, "cupy_error": "no module"}, "4 GPUs that CuPy cannot use", "CUDA=12"),
        ("ranks", {"gpus": ["H100"]}, "no GPU for rank 1 on a; ranks 2-3 on b", "--gpus-per-node"),
        ("", {"gpu_path": "staged through pinned memory; no NCCL"}, "all GPU buffers", "install NCCL"),
        ("", {"library_from_wheel": True}, "MPICH 4.0.2 comes from a wheel", "pip uninstall"),
        ("ranks", {"shares_memory": False}, "ranks on a do not share memory", "one /dev/shm"),
        ("folder", {"write_error": "it was lost"}, "cannot safely write one file in /scratch", "with locks"),
        ("links", {"interfaces": ["eth0"]}, "mlx5_0. is not in use: MPI sends by TCP over eth0", "MPI module"),
        ("folder", {"shared": False, "unseen_by": [2, 3]}, "not shared with ranks 2-3 on b", "all hosts mount"),
        ("links", {"bytes_per_second": 1.1e8}, "110 MB/s", "fast network"),
        ("links", {"latency_seconds": 0.025}, "25.0 ms", "yield_when_idle"),
    ],
)
def test_each_problem_comes_with_its_cure(part, change, problem, cure):
    findings = healthy()
    place = findings.get(part, findings)
    (place[0] if isinstance(place, list) else place).update(change)
    findings["problems"] = list(problems(findings))
    assert len(findings["problems"]) == 1
    assert re.search(f"Problem: .*{problem}.*\n +Cure: .*{cure}", render(findings))


@pytest.mark.parametrize(
    ("found", "advice"),
    [
        (None, "no avx512_bf16"),
        ({"float32": 1e11, "bfloat16": 3e11}, "3.0 times float32's 100 GFLOP/s.*try --precision"),
        ({"float32": 1e11, "bfloat16": 7e10}, "0.7 times.*keep float32"),
    ],
)
def test_whether_bfloat16_pays(found, advice):
    findings = healthy() | {"problems": []}
    findings["bfloat16"] = found
    assert re.search(f"CPU bfloat16 .*{advice}", render(findings))


def test_a_folder_that_a_rank_does_not_see(comm, common_path, monkeypatch):
    monkeypatch.setattr(folder, "VISIBLE_SECONDS", 0)
    with monkeypatch.context() as patch:
        if comm.rank == comm.size - 1:
            patch.setattr(os.path, "exists", lambda _: False)
        found = folder.probe(comm, common_path)
    assert found["shared"] is False
    assert comm.broadcast_object(found["unseen_by"]) == [comm.size - 1]


def test_a_file_system_that_loses_one_ranks_writes_is_found_out(comm, common_path, monkeypatch):
    assert folder.probe(comm, common_path)["write_error"] is None
    if comm.rank == comm.size - 1:
        monkeypatch.setattr(SharedFile, "_write_runs", lambda *_: None)
    assert f"what rank {comm.size - 1} wrote on" in folder.probe(comm, common_path)["write_error"]


def test_a_missing_folder_is_a_finding(comm):
    assert folder.probe(comm, Path("/no/such"))["error"] == "No such file or directory"


def test_adapters_and_counters_are_read_as_the_kernel_writes_them(tmp_path):
    files = {
        "sys/class/infiniband/mlx5_0/ports/1/state": "4: ACTIVE\n",
        "sys/class/infiniband/mlx5_1/ports/1/state": "1: DOWN\n",
        "sys/class/cxi/cxi0/dev": "",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert network.rdma_adapters(tmp_path) == ["cxi0", "mlx5_0"]


def test_doctor_on_two_ranks_where_mpi_may_make_no_shared_window(launch, tmp_path):
    findings = json.loads(launch.mpitrain(2, "doctor", "--json", tmp_path, env={"OMPI_MCA_osc": "ucx"}).stdout)
    assert [rank["rank"] for rank in findings["ranks"]] == [0, 1]
    assert findings["folder"]["shared"] and findings["folder"]["write_error"] is None
    assert findings["ranks"][0]["shares_memory"]
    assert Path(findings["library_path"]).name.startswith("libmpi")
    assert findings["links"][0]["bytes_per_second"] > 0
    assert not list(tmp_path.iterdir())
