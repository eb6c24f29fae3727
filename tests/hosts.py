"""Hosts on one machine: network namespaces with host names of their own, each linked to one switch. Needs root.

with several_hosts(4, rate="1gbit") as hosts:
    hosts.python(8, "script.py")
"""

import contextlib
import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from tests.launch import ENVIRONMENT, MPIEXEC

# Stands in for ssh. Each namespace is named after its host.
AGENT = """#!/bin/sh
host=$1; shift
exec ip netns exec "$host" unshare --uts sh -c 'hostname "$0" && eval "$1"' "$host" "$*"
"""


def missing():
    """Why hosts cannot be made here, or None."""
    if os.geteuid():
        return "network namespaces need root"
    return next((f"{tool} is not installed" for tool in ("ip", "tc", "unshare") if not shutil.which(tool)), None)


def _run(*command):
    subprocess.run(command, check=True, timeout=30)


@dataclass(frozen=True)
class Hosts:
    names: tuple[str, ...]
    agent: Path

    @property
    def addresses(self):
        return [f"10.0.0.{number}" for number in range(1, len(self.names) + 1)]

    def limit(self, rate):
        """Limits what each host sends to a rate such as "500mbit". None lifts the limit."""
        shaping = ["tbf", "rate", rate, "burst", "256kb", "latency", "50ms"] if rate else ["pfifo_fast"]
        for name in self.names:
            _run("tc", "-n", name, "qdisc", "replace", "dev", "link0", "root", *shaping)

    def sent_bytes(self):
        """For each host, by its interface's own counter."""
        commands = [["ip", "-n", name, "-json", "-stats", "link", "show", "link0"] for name in self.names]
        return [json.loads(subprocess.check_output(command))[0]["stats64"]["tx"]["bytes"] for command in commands]

    def mpiexec(self, ranks, pin=True):
        """Open MPI's launcher, up to the program. Hosts get equal blocks of ranks, in order.

        All hosts would bind ranks to the same first cores; `pin` gives each rank a core in turn instead.
        """
        first = self.names[0]
        each, extra = divmod(ranks, len(self.names))
        slots = [f"{name}:{each + (index < extra)}" for index, name in enumerate(self.names[:ranks])]
        cores = " ".join(map(str, sorted(os.sched_getaffinity(0))))
        pinning = f'cores=({cores}); exec taskset -c ${{cores[OMPI_COMM_WORLD_RANK % ${{#cores[@]}}]}} "$@"'
        return [
            *(
                "ip",
                "netns",
                "exec",
                first,
                "unshare",
                "--uts",
                "sh",
                "-c",
                'hostname "$0" && exec "$@"',
                first,
            ),
            *(MPIEXEC, "-n", str(ranks), "--host", ",".join(slots), "--bind-to", "none"),
            *("--mca", "plm_rsh_agent", str(self.agent), "--mca", "plm_rsh_no_tree_spawn", "1"),
            *(("bash", "-c", pinning, "pin") if pin else ()),
        ]

    def python(self, ranks, *arguments, status=0, timeout=200, env=None, pin=True, **options):
        """Runs `python ARGUMENTS` to its end, and checks the exit status unless `status` is None."""
        # On TERM, mpiexec takes its ranks along; the KILL of subprocess's own time-out would leave them.
        command = [
            "timeout",
            "-k",
            "5",
            str(timeout),
            *self.mpiexec(ranks, pin),
            sys.executable,
            *map(str, arguments),
        ]
        environment = ENVIRONMENT | (env or {})
        job = subprocess.run(command, env=environment, input="", capture_output=True, encoding="utf-8", **options)
        assert status in (None, job.returncode), f"status {job.returncode}\n{job.stdout}\n{job.stderr}"
        return job

    def mpitrain(self, ranks, *arguments, **options):
        return self.python(ranks, "-m", "mpitrain", *arguments, **options)


@contextlib.contextmanager
def several_hosts(count, rate=None):
    """No namespace has a route to anywhere else."""
    token = secrets.token_hex(3)
    names = tuple(f"host-{chr(ord('a') + index)}-{token}" for index in range(count))
    switch = f"switch-{token}"
    with contextlib.ExitStack() as stack:
        agent = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "agent"
        agent.write_text(AGENT)
        agent.chmod(0o755)
        for name in (switch, *names):
            _run("ip", "netns", "add", name)
            stack.callback(_run, "ip", "netns", "delete", name)
        _run("ip", "-n", switch, "link", "add", "bridge0", "up", "type", "bridge")
        hosts = Hosts(names, agent)
        for number, (name, address) in enumerate(zip(names, hosts.addresses, strict=True)):
            _run("ip", "-n", name, "link", "add", "link0", "type", "veth", "peer", f"port{number}", "netns", switch)
            _run("ip", "-n", switch, "link", "set", f"port{number}", "master", "bridge0", "up")
            _run("ip", "-n", name, "address", "add", f"{address}/24", "dev", "link0")
            for device in ("lo", "link0"):
                _run("ip", "-n", name, "link", "set", device, "up")
        if rate:
            hosts.limit(rate)
        yield hosts


def two_hosts(rate=None):
    return several_hosts(2, rate)
