"""The pytest plugin, as a user's suite meets it."""

import re

import pytest

SUITE = """
import numpy as np
import pytest

@pytest.fixture(scope="module")
def copy(comm):
    return comm.split(0)

@pytest.fixture
def broken_on_one(comm):
    if comm.rank == 2:
        raise KeyError("no such fixture")

@pytest.fixture(autouse=True)
def starts_clean(comm, copy):
    for group in (comm, copy):
        group.all_reduce(x := np.ones(50_000))
        sent = group.send(x + group.rank, (group.rank + 1) % 3, wait=False)
        group.receive(x, (group.rank - 1) % 3)
        sent.wait()
        assert (x == 3 + (group.rank - 1) % 3).all()

def test_fails_before_a_collective(comm, copy):
    comm.all_reduce(np.ones(2), wait=False)
    assert comm.rank != 1, "the first fault"
    copy.all_reduce(np.ones(3))

def test_raises_amid_transfers(comm):
    if comm.rank == 2:
        comm.send(np.zeros(50_000), 0, wait=False)
        1 / 0
    comm.receive(np.ones(50_000), 2 if comm.rank else 1)

def test_fails_in_its_setup(broken_on_one, common_path):
    pass

def test_skips_on_one(comm):
    if comm.rank == 1:
        pytest.skip("not here")
    comm.barrier()

@pytest.mark.xfail
def test_fails_as_expected(comm):
    assert comm.rank
    comm.barrier()

def test_aborts(comm):
    comm.abort()

@pytest.mark.parametrize("name", list({"a", "b", "c", "d"}))
def test_passes(comm, common_path, name):
    assert len(set(comm.gather_objects((name, common_path)))) == 1
"""
HANG = """
import time

def stuck_in_a_loader():
    time.sleep(100)

def test_hangs(comm):
    assert comm.rank != 2, "an earlier fault"
    if comm.rank == 1:
        stuck_in_a_loader()
    comm.barrier()
"""


def run(launch, folder, ranks, suite, *options, **more):
    (folder / "test_user.py").write_text(suite)
    return launch.python(ranks, "-m", "pytest", "--color=no", *options, cwd=folder, status=1, timeout=90, **more)


def test_a_failure_on_one_rank_is_reported_once_and_the_next_test_starts_clean(launch, tmp_path):
    # Under CI, pytest's summary is at its longest.
    said = run(launch, tmp_path, 3, SUITE, "-p", "mpitrain.testing", env={"CI": "true"}).stdout
    assert len(re.findall(r"2 failed, 5 passed, 1 skipped, 1 xfailed, 1 error in", said)) == 1, said
    assert re.findall(r"^On rank (\d)", said, re.M) == ["2", "1", "2"]
    assert len(re.findall(r"^E +(AssertionError: the first fault|ZeroDivisionError|KeyError)", said, re.M)) == 3
    assert "::test_raises_amid_transfers - ZeroDivisionError: division by zero" in said
    assert "CommError" not in said


@pytest.mark.slow
def test_junit_names_each_cause(launch, tmp_path):
    suite = "def test_fails(comm): 1 / comm.rank\ndef test_errs(absent): pass"
    run(launch, tmp_path, 2, suite, "-p", "mpitrain.testing", "--junitxml=junit.xml")
    report = (tmp_path / "junit.xml").read_text()
    assert '<failure message="ZeroDivisionError' in report
    assert "fixture 'absent' not found" in report


@pytest.mark.slow
def test_a_hang_shows_the_report(launch, tmp_path):
    said = run(launch, tmp_path, 3, HANG, "-p", "mpitrain.testing", env={"MPITRAIN_TIMEOUT": "5"}).stderr
    assert re.search(r"in test_user.py::test_hangs(?s:.*)an earlier fault(?s:.*)for rank 1 on(?s:.*)stuck_in_a", said)


@pytest.mark.slow
def test_it_is_active_only_when_asked_for(launch, tmp_path):
    assert "fixture 'comm' not found" in run(launch, tmp_path, 0, HANG).stdout
