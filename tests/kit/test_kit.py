"""The kit's own logic. `run --device cpu` in a packed kit tries the whole of it."""

import os
import time
import zipfile
from pathlib import Path

from packaging.requirements import Requirement

from kit import pack, parts, requirements, run
from kit.parts import Part


def shell(name, *scripts, **options):
    return Part(name, [["sh", "-c", script] for script in scripts], **options)


def outcomes(runner):
    lines = runner.summary.read_text().splitlines()
    return {line[:18].strip(): line[18:30].strip() for line in lines if not line.startswith(" ")}


def test_it_goes_on_past_every_kind_of_failure(tmp_path):
    runner = run.Runner(dict(os.environ), tmp_path / "logs", tmp_path / "results")
    chosen = [
        shell("last", f"cat {runner.summary}", timed=True),
        shell("fails", "echo the cause; exit 3", "echo never"),
        shell("hangs", "echo so far; exec sleep 100", seconds=0.5),
        shell("skips", "echo 5 skipped", proof=parts.TESTS_RAN),
        Part("absent", [["no-such-program"]]),
        shell("lacking", "exit 1", probe=["no-such-program"]),
        shell("probed", "exit 1", probe=["true"]),
        shell("works", "true", "echo 5 passed", proof=parts.TESTS_RAN),
    ]
    runner.run_all(chosen, at_once=5, patience=1, began=time.monotonic())
    assert outcomes(runner) == {
        "fails": "FAILED",
        "hangs": "TIMED OUT",
        "skips": "NO TEST RAN",
        "absent": "FAILED",
        "lacking": "unavailable",
        "probed": "FAILED",
        "works": "passed",
        "last": "passed",
    }
    assert sorted(runner.failed) == ["absent", "fails", "hangs", "probed", "skips"]
    with zipfile.ZipFile(runner.archive) as logs:
        assert logs.read("fails.log") == b"the cause\n"
        assert logs.read("hangs.log") == b"so far\n"
        assert b"TIMED OUT" in logs.read("last.log"), "the summary is written as it goes"


def test_it_notices_when_loopback_is_down(monkeypatch):
    def unreachable(*_, **__):
        raise OSError("Network is unreachable")

    assert run.loopback_works()
    monkeypatch.setattr(run.socket, "create_connection", unreachable)
    assert not run.loopback_works()


def test_slow_checks_leave_the_races_their_time(tmp_path):
    runner = run.Runner(dict(os.environ), tmp_path / "logs", tmp_path / "results")
    chosen = [shell("slow", "exec sleep 100"), shell("late", "true"), shell("race", "true", timed=True)]
    runner.run_all(chosen, at_once=1, patience=1, began=time.monotonic() - parts.CHECK_SECONDS + 0.5)
    assert outcomes(runner) == {"slow": "TIMED OUT", "late": "NOT RUN", "race": "passed"}


def test_the_limits_add_up_to_less_than_nine_minutes():
    timed = sum(part.seconds for part in parts.parts(Path(), "cuda") if part.timed)
    assert parts.CHECK_SECONDS + timed <= run.ALL_SECONDS < 9 * 60 - 2 * run.GRACE_SECONDS


def test_the_files_that_the_parts_name_exist():
    words = [word for part in parts.parts(Path(), "cuda") for command in part.commands for word in command]
    named = {word for word in words if isinstance(word, str) and word.startswith(("tests/", "benchmarks/"))}
    assert named and not [name for name in named if not (run.PROJECT / name).exists()]


def test_only_what_the_host_lacks_is_packed(tmp_path):
    needs = {
        "a": ["B_b>=1", "numpy", "old; python_version < '3.12'", "fast; extra == 'fast'", "docs; extra == 'docs'"],
        "B_b": ["a"],
        "fast": [],
    }
    fetched = []

    def fetch(requirement):
        fetched.append(requirement.name)
        return needs[requirement.name]

    (tmp_path / "freeze.txt").write_text("# a comment\nNumPy==2.5.2\nml_dtypes @ file:///x\n")
    wanted = [Requirement("a[fast]"), Requirement("ml-dtypes")]
    pack.fetch_missing(wanted, pack.package_names(tmp_path / "freeze.txt"), "3.12", fetch)
    assert fetched == ["a", "B_b", "fast"]


def test_the_wheels_follow_setup_cfg():
    assert {"mpi4py", "tomli-w", "pytest"} <= {requirement.name for requirement in requirements.declared("3.12")}
