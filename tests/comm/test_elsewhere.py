"""The contract suite on more ranks, on other MPI libraries and across hosts; and faults that need a setting."""

import functools
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests import hosts as namespaces
from tests.launch import ENVIRONMENT, MPIEXEC, ROOT

PYTEST = ("-m", "pytest", "-qx", "-p", "no:cacheprovider", "-m", "ranks and not gpu")
SUITE = (*PYTEST, ROOT / "tests/comm")
ANY_LENGTH = (*PYTEST, ROOT / "tests/comm/test_contract.py::test_any_length_type_and_order_of_arrival")
"""Every collective by every algorithm. Only these depend much on the number of ranks, and 7 are costly on few cores."""

# MPICH spins while it waits, so with more ranks than cores each message would cost a whole time slice.
YIELD_WHEN_IDLE = """
#include <dlfcn.h>
#include <sched.h>
extern "C" unsigned ucp_worker_progress(void *worker) {
    static auto progress = (unsigned (*)(void *))dlsym(dlopen("libucp.so.0", RTLD_LAZY), __func__);
    unsigned events = progress(worker);
    if (!events) sched_yield();
    return events;
}
"""


@pytest.fixture
def mpich(launch, tmp_path):
    """Runs Python under Debian's MPICH, whose library mpi4py knows by another name."""
    if not shutil.which("mpiexec.mpich"):
        pytest.skip("oracle: MPICH is not installed (Debian: apt install mpich)")
    library = next(Path("/usr/lib").glob("*/libmpich.so.12"))
    (tmp_path / "libmpi.so.12").symlink_to(library)
    paths = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("LD_LIBRARY_PATH")]))
    environment = ENVIRONMENT | {"MPI4PY_MPIABI": "mpich", "LD_LIBRARY_PATH": paths}
    if shutil.which("g++"):
        environment["LD_PRELOAD"] = str(tmp_path / "yield.so")
        compiler = ["g++", "-shared", "-fPIC", "-xc++", "-", "-o", environment["LD_PRELOAD"]]
        subprocess.run(compiler, input=YIELD_WHEN_IDLE, text=True, check=True)

    return functools.partial(run_under, environment=environment, launcher="mpiexec.mpich")


@pytest.fixture
def intel_mpi(launch):
    """Runs Python under Intel MPI, from `pip install --prefix FOLDER impi-rt`."""
    if not (folder := os.environ.get("MPITRAIN_INTEL_MPI")):
        pytest.skip("oracle: set MPITRAIN_INTEL_MPI to the folder of the impi-rt wheel")
    environment = ENVIRONMENT | {
        "PATH": f"{folder}/bin:{os.environ['PATH']}",
        "MPI4PY_LIBMPI": f"{folder}/lib/libmpi.so.12",
        "LD_LIBRARY_PATH": f"{folder}/lib",
        "I_MPI_ROOT": folder,
        "FI_PROVIDER_PATH": f"{folder}/lib/libfabric",
        "FI_PROVIDER": "tcp",
        "I_MPI_THREAD_YIELD": "2",
        "I_MPI_SPIN_COUNT": "1",
    }
    return functools.partial(run_under, environment=environment, launcher=f"{folder}/bin/mpiexec")


def run_under(ranks, *arguments, environment, launcher, status=0):
    command = ["timeout", "-k", "5", "280", launcher, "-n", ranks, sys.executable, *arguments]
    job = subprocess.run(list(map(str, command)), env=environment, input="", capture_output=True, text=True)
    assert job.returncode == status, job.stdout + job.stderr
    return job


@pytest.fixture
def hosts(launch):
    if reason := namespaces.missing():
        pytest.skip(reason)
    with namespaces.two_hosts() as made:
        yield made


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 3, 7])
def test_contract_on_more_ranks(launch, ranks):
    assert "passed" in launch.python(ranks, *(SUITE if ranks < 7 else ANY_LENGTH), timeout=280).stdout


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 3, 7])
def test_contract_on_mpich(mpich, ranks):
    assert "passed" in mpich(ranks, *(SUITE if ranks < 7 else ANY_LENGTH)).stdout


@pytest.mark.slow
def test_contract_and_a_hang_on_intel_mpi(intel_mpi):
    assert "passed" in intel_mpi(2, *SUITE).stdout
    assert "for rank 1 on" in intel_mpi(2, "-m", "tests.comm.faults", "hang", status=1).stderr
    assert json.loads(intel_mpi(2, "-m", "mpitrain", "doctor", "--json").stdout)["library"].startswith("Intel MPI")


@pytest.mark.slow
def test_faults_on_mpich(mpich):
    assert "for rank 1 on" in mpich(2, "-m", "tests.comm.faults", "hang", status=1).stderr
    assert mpich(2, "-m", "tests.comm.faults", "error_on_all", status=75).stderr == "stopped\n"
    assert "tag_send" not in mpich(2, "-m", "tests.comm.faults", "never_fetched").stdout  # UCX names leaked sends
    assert json.loads(mpich(2, "-m", "mpitrain", "doctor", "--json").stdout)["library"].startswith("MPICH")


@pytest.mark.slow
def test_the_wrong_launcher_is_an_error_that_doctor_explains(mpich):
    job = mpich(2, "-m", "mpitrain", "doctor", launcher=MPIEXEC, status=1)
    assert job.stdout.count("Cure: use the mpiexec that came with that library") == 1
    assert job.stderr.count("started 2 ranks, but the MPI library (MPICH") == 1


@pytest.mark.slow
def test_more_than_2_to_the_31_bytes(launch):
    script = """
import numpy as np
from mpitrain.comm import world
comm = world()
x = np.zeros(2**31 + 5, np.uint8)
marks = [0, 2**30, 2**31 - 1, 2**31 + 4]
x[marks] = comm.rank + 1
comm.algorithm = "mpi"
comm.all_reduce(x)
assert x[marks].tolist() == [3] * 4 and np.count_nonzero(x) == 4
x[marks] = 7 * comm.rank
comm.send(x, to=0) if comm.rank else comm.receive(x, source=1)
assert x[marks].tolist() == [7] * 4 and np.count_nonzero(x) == 4
print("moved")
"""
    assert launch.python(2, "-c", script).stdout.count("moved") == 2


@pytest.mark.cluster
@pytest.mark.parametrize("ranks", [2, 3])
def test_contract_across_two_hosts(hosts, ranks):
    assert "passed" in hosts.python(ranks, *SUITE).stdout


@pytest.mark.cluster
def test_a_hang_across_hosts_names_the_host(hosts):
    job = hosts.python(2, "-m", "tests.comm.faults", "hang", status=1)
    assert f"for rank 1 on {hosts.names[1]}" in job.stderr
    assert "stuck_in_a_loader" in job.stderr


@pytest.mark.cluster
def test_doctor_measures_a_slow_link(hosts):
    hosts.limit("800mbit")
    findings = json.loads(hosts.mpitrain(2, "doctor", "--json").stdout)
    assert [rank["host"] for rank in findings["ranks"]] == list(hosts.names)
    assert findings["links"][0]["bytes_per_second"] < 110e6
    assert findings["links"][0]["interfaces"] == ["link0"]
    assert findings["folder"]["write_error"] is None
    assert any("MB/s flow between hosts" in problem["problem"] for problem in findings["problems"])


@pytest.mark.cluster
def test_a_full_disk_fails_on_all_ranks_for_long_and_short_runs(launch, tmp_path):
    if os.geteuid():
        pytest.skip("mounting needs root")
    script = """
import sys
import numpy as np
from mpitrain.comm import world
from mpitrain.errors import MpitrainError
comm = world(timeout=20)
for run in (1 << 20, 256):
    comm.on_root(lambda: open(sys.argv[1], "w").truncate(4 << 20))
    offsets = np.arange(comm.rank * run, 4 << 20, 2 * run)
    try:
        with comm.open_file(sys.argv[1]) as file:
            file.write_all(offsets, np.full(offsets.size, run), np.ones(2 << 20, np.uint8))
    except MpitrainError as error:
        print(error)
"""
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=3m", "tmpfs", tmp_path], check=True)
    try:
        job = launch.python(2, "-c", script, tmp_path / "file", timeout=60)
    finally:
        subprocess.run(["umount", "--lazy", tmp_path], check=True)
    assert job.stdout.count(f"cannot write {tmp_path / 'file'}") == 4, job.stdout + job.stderr


@pytest.mark.cluster
def test_ranks_with_a_dev_shm_each_train_as_one_process_does(launch, corpora, tmp_path):
    if reason := namespaces.missing():
        pytest.skip(reason)
    own_folder = 'mount -t tmpfs tmpfs /dev/shm && exec "$0" "$@"'
    container = f"import os, sys; os.execvp('unshare', ['unshare', '-m', 'sh', '-c', {own_folder!r}, *sys.argv[1:]])"

    def losses(name, ranks, *before):
        options = ["--preset", "tiny", "--steps", 3, "--batch-tokens", 200, "--precision", "float64"]
        train = ["-m", "mpitrain", "train", "--data", corpora.pairs, "--out", tmp_path / name, *options]
        # Open MPI's own shared memory must lie elsewhere for such a job to start.
        env = {f"OMPI_MCA_btl_{kind}_backing_directory": str(tmp_path) for kind in ("vader", "sm")}
        launch.python(ranks, *before, *train, env=env)
        records = map(json.loads, (tmp_path / name / "metrics.jsonl").read_text().splitlines())
        return [record["loss"] for record in records if "loss" in record]

    alone = losses("alone", 0)
    assert len(alone) == 3
    assert losses("apart", 2, "-c", container, sys.executable) == pytest.approx(alone, rel=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("component", ["^ompio", "ompio"])
def test_a_colon_and_a_long_path_under_each_of_open_mpis_libraries_for_files(launch, tmp_path, component):
    """The program is wrapped, so Open MPI has its own settings."""
    script = """
import sys
from mpi4py import MPI
from mpitrain import storage
for name in ("a:b/c:d.h5", f"{'a' * 200}/{'b' * 200}.h5"):
    with storage.create(f"{sys.argv[1]}/{name}", {"x": (2, int)}, MPI.COMM_WORLD) as file:
        file.write("x", [7], at=MPI.COMM_WORLD.rank)
    assert storage.open(f"{sys.argv[1]}/{name}").read("x").tolist() == [7, 7]
"""
    launch.python(2, "-c", script, tmp_path, env={"OMPI_MCA_io": component})
    assert len(list(tmp_path.glob("*/*"))) == 2


@pytest.mark.cluster
def test_more_windows_than_a_containers_dev_shm_holds(launch):
    if reason := namespaces.missing():
        pytest.skip(reason)
    script = """
import numpy as np
from mpitrain.comm import world
copies = [world().split(0) for _ in range(20)]
for comm in copies:
    comm.all_gather(out := np.empty(1_500_000), np.ones(500_000))
    assert out.all()
assert copies[0].shares_memory and not copies[-1].shares_memory
"""
    small = 'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$0" "$@"'
    command = ["unshare", "-m", "sh", "-c", small, MPIEXEC, "-n", "3", sys.executable, "-c", script]
    subprocess.run(["timeout", "100", *command], env=ENVIRONMENT, input="", check=True)
