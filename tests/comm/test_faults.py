"""Each fault ends the whole job within seconds, with a message, and leaves no process."""

import contextlib
import re
import secrets
import time
from pathlib import Path

import pytest

slow = pytest.mark.slow


def processes_marked(mark):
    found = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            found += [path] * (mark.encode() in path.read_bytes())
    return found


def run_fault(launch, name, ranks=2, **options):
    mark = secrets.token_hex(8)
    job = launch.python(ranks, "-m", "tests.comm.faults", name, mark, status=None, timeout=60, **options)
    if began := re.search(r"fault at (\d+\.\d)", job.stdout):
        assert time.time() - float(began[1]) < 10, job.stderr
    deadline = time.monotonic() + 2
    while processes_marked(mark) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not processes_marked(mark)
    return job


STOPPED = r"rank 1 on \S+ \(process \d+\) has been stopped for 1 s while "
WAITED = r"rank 0 on \S+ has waited \d+ s in "
REDUCTION = r"all_reduce \(sum\) of 5 float32 \(collective 2\) for rank 1 on \S+\.\n"


@pytest.mark.parametrize(
    ("name", "ranks", "status", "message"),
    [
        ("exception", 2, 1, r"rank 1 on \S+ failed with ZeroDivisionError"),
        ("exit_3", 2, 3, r"rank 1 on \S+ exited with status 3"),
        ("killed", 2, 137, r"rank 1 .*\ssignal 9"),
        (
            "hang",
            3,
            1,
            WAITED + REDUCTION + r"rank 1 on \S+ is not communicating:\n(  .*\n)*.*stuck_in_a_loader",
        ),
        ("frozen_inside_busy", 2, 137, STOPPED + "busy with a user's work"),
        pytest.param("frozen_starting_mpi", 2, 137, STOPPED + "starting MPI", marks=slow),
        pytest.param("frozen_ending_mpi", 2, 137, STOPPED + "ending MPI", marks=slow),
        pytest.param("frozen_before_exit", 2, 137, STOPPED.removesuffix(" while "), marks=slow),
        pytest.param("never_starts_mpi", 2, 137, r"rank 0 on \S+ has spent 2 s starting MPI", marks=slow),
        pytest.param("bounded_work_stuck_on_all", 2, 1, r"busy with saving for \d+ s(.*\n)*.*stuck_in_a", marks=slow),
        pytest.param("bounded_work_holds_the_gil", 2, 1, r"rank 1 on \S+ has been busy with saving", marks=slow),
        pytest.param("nccl_error", 2, 1, r"on rank 1 on \S+, NCCL failed: the link is down", marks=slow),
        pytest.param("gpu_never_finishes", 2, 1, r"GPU of rank 0 on \S+ has not finished all_reduce", marks=slow),
        pytest.param("lost_before_exit", 2, 1, r"no answer from rank 1 on \S+ for 1 s", marks=slow),
        ("error_on_all", 2, 75, "stopped"),
        ("error_before_mpi", 2, 2, "bad option"),
        pytest.param("error_on_some", 3, 2, "bad input", marks=slow),
        pytest.param("error_before_mpi_on_one", 2, 2, "bad option", marks=slow),
        pytest.param("early_return", 2, 1, WAITED + REDUCTION + r"rank 1 on \S+ has exited", marks=slow),
        pytest.param("frozen", 2, 1, WAITED + REDUCTION + r"rank 1 on \S+ does not answer", marks=slow),
        pytest.param("polled_for_ever", 2, 1, WAITED + "fetch 'activations' of 1 float64 for rank 1", marks=slow),
        pytest.param("deadlock_inside_busy", 2, 1, WAITED + REDUCTION + r"rank 1 \S+ \S+ waits in receive", marks=slow),
        pytest.param("disagreement", 2, 1, r"rank 0 on \S+ failed with CommError: ranks disagree", marks=slow),
        pytest.param(
            "other_version", 2, 1, r"rank 0 on \S+ failed .* runs mpitrain 0\.0, but .* runs 0\.1", marks=slow
        ),
    ],
)
def test_a_fault_ends_the_job_with_one_message(launch, name, ranks, status, message):
    job = run_fault(launch, name, ranks)
    assert job.returncode == status, job.stderr
    assert len(re.findall(message, job.stderr)) == 1, job.stderr
    assert job.stderr.count("has waited") <= 1


@pytest.mark.parametrize("name", ["busy_then_fine", "never_fetched", pytest.param("own_finalize", marks=slow)])
def test_no_false_alarm(launch, name):
    job = run_fault(launch, name)
    # Open MPI 5 complains of some machines' network interfaces.
    said = [line for line in job.stderr.splitlines() if not re.search("btl_tcp_proc|reachable pairing|^$", line)]
    assert (job.returncode, said) == (0, [])


@slow
def test_an_abort_is_passed_on_by_ranks_that_make_no_call(launch):
    assert run_fault(launch, "abort_past_idle_ranks", ranks=8).returncode == 0


def test_neither_importing_nor_ending_alone_starts_mpi(launch):
    script = (
        "import atexit, sys; from mpitrain.ending import end_job; assert 'numpy' not in sys.modules;"
        "from mpitrain.comm import world; atexit.register(lambda: print('mpi4py.MPI' in sys.modules));"
        "end_job('bad option', 2)"
    )
    job = launch.python(0, "-c", script, status=2)
    assert (job.stdout, job.stderr) == ("False\n", "bad option\n")
