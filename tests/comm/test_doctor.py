"""`mpitrain doctor`, and the example in the manual."""

import json
import os
import re

import pytest

from mpitrain.doctor import diagnosis, probes
from tests.launch import ROOT


def healthy():
    rank = {"host_cores": 4, "cpu_quota": None, "threads": 2, "shared_memory_bytes": 1 << 34, "gpus": []}
    return {
        "launcher": "srun",
        "library": "MPICH 4.0.2",
        "cuda_aware": False,
        "ranks": [rank | {"rank": r, "host": "ab"[r // 2], "cores": [r % 2, r % 2 + 2]} for r in range(4)],
        "folder": {"path": "/scratch", "writable": True, "shared": True},
        "links": [{"ranks": [0, 2], "between_hosts": True, "latency_seconds": 5e-5, "bytes_per_second": 9e9}],
        "all_reduce": None,
    }


def test_a_healthy_cluster_has_no_problems():
    assert list(diagnosis.problems(healthy())) == []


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
        ("", {"gpu_path": "collectives through NCCL; transfers staged"}, "a pipeline's", "CUDA-aware"),
        ("folder", {"shared": False, "unseen_by": [2, 3]}, "not shared with ranks 2-3 on b", "all hosts mount"),
        ("links", {"bytes_per_second": 1.1e8}, "110 MB/s", "fast network"),
        ("links", {"latency_seconds": 0.025}, "25.0 ms", "yield_when_idle"),
    ],
)
def test_each_problem_comes_with_its_cure(part, change, problem, cure):
    findings = healthy()
    place = findings.get(part, findings)
    (place[0] if isinstance(place, list) else place).update(change)
    findings["problems"] = list(diagnosis.problems(findings))
    assert len(findings["problems"]) == 1
    assert re.search(f"Problem: .*{problem}.*\n +Cure: .*{cure}", diagnosis.render(findings))


def test_a_folder_that_a_rank_does_not_see(several, common_path, monkeypatch):
    monkeypatch.chdir(common_path)
    monkeypatch.setattr(probes, "VISIBLE_SECONDS", 0)
    with monkeypatch.context() as patch:
        if several.rank == 1:
            patch.setattr(os.path, "exists", lambda _: False)
        folder = probes.working_folder(several)
    assert (folder["shared"], folder["unseen_by"]) == (False, [1])


def test_doctor_on_two_ranks(launch, tmp_path):
    findings = json.loads(launch.mpitrain(2, "doctor", "--json", cwd=tmp_path).stdout)
    assert [rank["rank"] for rank in findings["ranks"]] == [0, 1]
    assert findings["folder"]["shared"]
    assert findings["links"][0]["bytes_per_second"] > 0
    assert not list(tmp_path.iterdir())


def test_the_example_in_the_manual(comm):
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs/communicator.md").read_text(), re.DOTALL)[1]
    names = {}
    exec(example, names)
    assert (names["gradient"] == (comm.size - 1) / 2).all()
    assert (names["incoming"] == (comm.rank - 1) % comm.size).all()
