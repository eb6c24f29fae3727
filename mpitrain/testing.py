"""A pytest plugin for tests that run on several ranks: `mpiexec -n 4 pytest -p mpitrain.testing`. See docs/testing.md.

Every rank runs every test. The ranks meet after its setup, its call and its teardown, and leave with one outcome.
"""

from __future__ import annotations

import os
import shutil
import sys
import tempfile
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from mpitrain.comm import launcher

if TYPE_CHECKING:
    from mpitrain.comm import Communicator

SHARED_FIELDS = ("outcome", "longrepr", "sections", "wasxfail")


@pytest.fixture(scope="session")
def comm() -> Communicator:
    """All launched ranks."""
    from mpitrain.comm import world

    return world()


@pytest.fixture
def common_path(comm: Communicator) -> Iterator[Path]:
    """An empty folder that is the same on every rank. Across nodes, TMPDIR must be shared."""
    from mpitrain.storage.visibility import wait_until_visible

    path = Path(comm.ask_root(tempfile.mkdtemp))
    wait_until_visible(comm, path)
    yield path
    comm.barrier()
    if comm.rank == 0:
        shutil.rmtree(path)


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: pytest.Config) -> None:
    if launcher.launch().size > 1:
        config.pluginmanager.register(InStep(config), "mpitrain-in-step")


@dataclass
class Failure:
    """One rank's traceback. pytest's summary quotes `reprcrash`, whereas under CI it would repeat a plain string."""

    text: str
    reprcrash: object

    def __str__(self) -> str:
        return self.text


class InStep:
    """The hooks that keep the ranks in step."""

    def __init__(self, config: pytest.Config) -> None:
        from mpitrain.comm import CommError, world
        from mpitrain.comm.supervision import aborting, recovery

        try:
            self._world = world()
        except CommError as error:
            raise pytest.UsageError(str(error)) from None
        self._meeting = self._world.split(0)
        self._recovery = recovery.Recovery(self._meeting._group)
        self._dropped_out = recovery.DROPPED_OUT
        self._test = "the collection of tests"
        self._stdout = sys.stdout
        self._stderr = os.dup(2)  # Nothing is captured while pytest is configured.
        aborting.before_abort.append(self._before_abort)
        if self._world.rank:
            config.option.xmlpath = None
            sys.stdout = open(os.devnull, "w")  # noqa: SIM115  The terminal's reporter is about to take it, for good.

    def pytest_sessionstart(self) -> None:
        if self._world.rank:
            sys.stdout = self._stdout

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None, None, None]:
        """Rank 0's order holds, since a set's differs between processes."""
        yield
        order = self._meeting.broadcast_object({item.nodeid: index for index, item in enumerate(items)})
        odd = sorted({item.nodeid for item in items} ^ order.keys())
        own = f"rank {self._world.rank} and rank 0 collected different tests, such as {odd[0]}" if odd else None
        if problem := self._meeting.all_reduce_object(own, lambda first, second: first or second):
            pytest.exit(problem, pytest.ExitCode.USAGE_ERROR)
        items.sort(key=lambda item: order[item.nodeid])

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._test = nodeid

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        drops_out = not report.passed or self._recovery.was_interrupted or self._world._group.failure is not None
        if drops_out:
            self._recovery.drop_out(report.longreprtext if report.failed else "")
        if dropouts := self._meeting.all_reduce_object(int(drops_out), int.__add__):
            self._settle(report, dropouts)
        return report

    def pytest_unconfigure(self) -> None:
        self._meeting.barrier()  # A rank that left with a failing status would end the job before rank 0 has reported.
        self._recovery.stop()

    def _settle(self, report: pytest.TestReport, dropouts: int) -> None:
        """Gives all ranks the outcome that tells most: a rank's own failure, a skip, or a failure that followed."""
        followed = self._dropped_out in report.longreprtext
        weight = 3 if report.passed else 2 if followed else 0 if report.failed else 1
        only_skips = report.skipped and not hasattr(report, "wasxfail")
        outcomes = self._meeting.gather_objects((weight, only_skips))
        self._recovery.forget(dropouts)
        if not all(skips for _, skips in outcomes):
            self._recovery.renew()
        weights = [weight for weight, _ in outcomes]
        speaker = weights.index(min(weights))
        fields = {name: value for name, value in vars(report).items() if name in SHARED_FIELDS}
        if not isinstance(report.longrepr, tuple | None):
            text = f"{self._heading(weights)}\n\n{report.longreprtext}"
            crash = getattr(report.longrepr, "reprcrash", None)  # A missing fixture has none.
            fields["longrepr"] = Failure(text, crash) if crash else text
        vars(report).pop("wasxfail", None)
        vars(report).update(self._meeting.broadcast_object(fields, speaker))

    def _heading(self, weights: list[int]) -> str:
        from mpitrain.comm.supervision.hang_report import spans

        rank = self._world.rank
        others = [other for other, weight in enumerate(weights) if weight == 0 and other != rank]
        also = f" (and on rank{'s' * bool(others[1:])} {spans(others)})" if others else ""
        return f"On rank {rank} on {self._world.hosts[rank]}{also}:"

    def _before_abort(self) -> None:
        os.dup2(self._stderr, 2)
        sys.stderr = open(2, "w", closefd=False)  # noqa: SIM115
        print(f"\nmpitrain: in {self._test}:", file=sys.stderr)
        for rank, words in sorted(self._recovery.last_words.items()):
            if words and self._dropped_out not in words:
                print(f"It has failed on rank {rank}:\n{words}\n", file=sys.stderr)
                break
