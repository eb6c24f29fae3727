"""A communicator over some ranks of an mpi4py program."""

import re

import numpy as np
import pytest

from mpitrain.comm import CommError, mpi, wrap


def run(launch, name, ranks=4, before=(), **options):
    return launch.python(ranks, *before, "-m", "tests.comm.wrapped", name, timeout=60, **options)


def test_it_has_the_programs_order_of_ranks_and_can_be_freed(comm):
    backwards = mpi.COMM_WORLD.Split(0, -comm.rank)
    wrapped = wrap(backwards)
    backwards.Free()
    wrapped.all_gather(out := np.empty(comm.size, int), np.array([comm.rank]))
    assert out.tolist() == list(range(comm.size))[::-1]
    wrapped.free()
    for wrong, name in [(None, "NoneType"), (mpi.COMM_NULL, "MPI.COMM_NULL")]:
        with pytest.raises(CommError, match=f"intracommunicator of mpi4py, not {name}"):
            wrap(wrong)


def test_three_ranks_work_while_the_fourth_goes_its_own_way(launch):
    assert run(launch, "beside_the_program").stdout == "outsider got 3.0\n"


@pytest.mark.slow
def test_some_ranks_train_on_an_mpi4py_communicator(launch, corpora, tmp_path):
    job = launch.python(3, "-m", "mpi4py", "-m", "tests.comm.wrapped", "trains", corpora.pairs, tmp_path / "run")
    assert "on 2 rank(s)" in job.stderr and "Finished at step 1" in job.stderr


def test_a_late_rank_is_named_in_an_error_and_the_program_goes_on(launch):
    said = run(launch, "one_is_late").stdout
    assert re.search(r"in all_reduce .* for rank 1 on \S+\nrank 1 .* not communicating:\n(  .*\n)*.*stuck_in_a", said)
    assert (said.count("raised"), said.count("went on")) == (2, 4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "before", "message"),
    [
        ("one_never_comes", (), r"CommError: rank 0 on \S+ has waited \d+ s in barrier \(collective 1\) for rank 1"),
        ("one_never_wraps", (), r"CommError: rank 0 has waited 1 s in wrap\(\) for rank 1;"),
        ("one_fails", (), r"for rank 1 on \S+\nrank 1 on \S+ has exited"),
        ("one_fails", ("-m", "mpi4py"), "a fault of the program"),
        ("world_on_some", (), r"waited 1 s in world\(\) for rank 3\. Every rank .*wrap, or as comm=\.\n(?!If all)"),
    ],
)
def test_a_program_that_cannot_go_on_ends_with_the_cause(launch, name, before, message):
    assert re.search(message, run(launch, name, before=before, status=1).stderr)
