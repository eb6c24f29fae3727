"""Starts jobs for tests, always with a time limit and in a process group that is ended afterwards."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parent.parent
SHARED_DATA = Path(os.environ.get("MPITRAIN_DATA", ROOT.parent / "shared" / "data"))
MPIEXEC = shutil.which("mpiexec", path=os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]))
if worker := os.environ.get("PYTEST_XDIST_WORKER"):
    # An Open MPI 4 job removes the user's session folder as it ends, even while another job is creating its own there.
    os.environ.update(OMPI_MCA_orte_tmpdir_base=f"{tempfile.gettempdir()}/mpitrain-{os.getuid()}-{worker}")
# More ranks than cores, perhaps as root. The copy is taken before MPI starts and adds its own variables.
ENVIRONMENT = os.environ | {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "OMPI_MCA_mpi_yield_when_idle": "1",
    "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
}


class Launcher:
    """`ranks=0` is a plain process, without mpiexec."""

    @contextlib.contextmanager
    def start(self, ranks, *arguments, env=None, **options):
        """Runs `python ARGUMENTS` in the background."""
        launcher = [MPIEXEC, "-n", str(ranks)] if ranks else []
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with subprocess.Popen(
            [*launcher, sys.executable, *map(str, arguments)],
            env=ENVIRONMENT | (env or {}),
            encoding="utf-8",
            start_new_session=True,
            **pipes | options,
        ) as job:
            try:
                yield job
            finally:
                for ending in (signal.SIGTERM, signal.SIGKILL):  # on TERM, mpiexec takes its ranks along
                    with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                        os.killpg(job.pid, ending)
                        job.wait(5)

    def python(self, ranks, *arguments, status=0, timeout=200, input="", **options):
        """Runs to the end, and checks the exit status unless `status` is None."""
        with self.start(ranks, *arguments, **options) as job:
            out, err = job.communicate(input, timeout)
        assert status in (None, job.returncode), f"status {job.returncode}\n{out}\n{err}"
        return subprocess.CompletedProcess(job.args, job.returncode, out, err)

    def mpitrain(self, ranks, *arguments, **options):
        return self.python(ranks, "-m", "mpitrain", *arguments, **options)
