"""A real Slurm of two nodes on this machine, in a network namespace that has no way out."""

import contextlib
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from tests.launch import ENVIRONMENT
from tests.resilience.runs import wait_for

PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin", "/sbin"])
PROGRAMS = ("slurmctld", "slurmd", "sbatch", "munged", "mungekey", "ip", "nsenter", "unshare")
NODES = {"alder": 17001, "birch": 17002}
OVER = ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "NODE_FAIL")


def why_not():
    """The reason that no cluster can be made here, if there is one."""
    if missing := [program for program in PROGRAMS if not shutil.which(program, path=PATH)]:
        return f"needs {', '.join(missing)}: install slurm-wlm, munge and iproute2"
    if not any(Path("/usr/lib").glob("*/pmix2/lib/libpmix.so")):
        return "needs Debian's libpmix-dev, without which srun cannot start Open MPI"
    if os.getuid() or subprocess.run(["unshare", "--net", "--mount", "--uts", "true"], capture_output=True).returncode:
        return "needs root, with the right to make namespaces"
    return None


def configuration(folder):
    settings = {
        "ClusterName": "mpitrain-test",
        "SlurmctldHost": f"{socket.gethostname().split('.')[0]}(127.0.0.1)",
        "SlurmctldPort": 17000,
        "SlurmUser": "root",
        "AuthInfo": f"socket={folder}/munge.socket,cred_expire=10",
        "CommunicationParameters": "NoInAddrAny,NoCtldInAddrAny",
        "StateSaveLocation": folder / "controller",
        "SlurmctldPidFile": folder / "controller.pid",
        "SlurmdSpoolDir": folder / "%n",
        "SlurmdPidFile": folder / "%n.pid",
        "SlurmdParameters": "config_overrides",  # the nodes claim more cores than the machine has
        "TmpFS": folder / "%n",
        "ProctrackType": "proctrack/linuxproc",
        "TaskPlugin": "task/none",
        "JobAcctGatherType": "jobacct_gather/none",
        "SelectType": "select/cons_tres",
        "SelectTypeParameters": "CR_CPU_Memory",
        "DefMemPerCPU": 1000,
        "SchedulerParameters": "sched_interval=1,batch_sched_delay=0",
        "MailProg": "/bin/true",
        "ReturnToService": 2,
        "GresTypes": "gpu",
    }
    lines = [f"{name}={value}" for name, value in settings.items()]
    lines += [
        f"NodeName={name} NodeAddr=127.0.0.1 Port={port} CPUs=16 RealMemory=64000 Gres=gpu:2"
        for name, port in NODES.items()
    ]
    return "\n".join([*lines, "PartitionName=all Nodes=ALL Default=YES", ""])


class Cluster:
    def __init__(self, folder):
        self.folder, self.namespace, self.daemons = folder, f"mpitrain-test-{os.getpid()}", {}
        # With a mapping policy, Open MPI 5 would put all ranks on one node.
        inherited = {name: value for name, value in ENVIRONMENT.items() if not re.match("SLURM|SBATCH|PRTE", name)}
        self.environment = inherited | {
            "PATH": PATH,
            "SLURM_CONF": str(folder / "slurm.conf"),
            "VENV": sys.prefix,
            "OMP_NUM_THREADS": "1",
            "OMPI_MCA_btl_tcp_if_include": "lo",
            "OMPI_MCA_oob_tcp_if_include": "lo",
            "PRTE_MCA_if_include": "near",
        }

    def inside(self, *command):
        return ["nsenter", f"--net=/run/netns/{self.namespace}", *map(str, command)]

    def run(self, *command, cwd=None, env=None, status=0, timeout=60):
        environment = self.environment | (env or {})
        done = subprocess.run(
            self.inside(*command),
            env=environment,
            cwd=cwd,
            input="",
            capture_output=True,
            errors="replace",
            timeout=timeout,
        )
        assert status in (None, done.returncode), f"{command}: status {done.returncode}\n{done.stdout}{done.stderr}"
        return done

    def daemon(self, name, *command):
        with (self.folder / f"{name}.log").open("w") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            self.daemons[name] = subprocess.Popen(self.inside(*command), env=self.environment, **streams)

    def connect(self):
        subprocess.run(["ip", "netns", "add", self.namespace], check=True, env=self.environment)
        for change in (
            "link set lo up",
            "address add 127.0.0.2/8 dev lo",  # with only 127.0.0.1, the resolver finds no IPv4
            "link add near type veth peer name far",  # Open MPI 5's daemons will not use loopback
            "address add 10.78.0.1/24 dev near",
            "link set near up",
            "link set far up",
        ):
            self.run("ip", *change.split())

    def start(self):
        folder = self.folder
        self.connect()
        (folder / "slurm.conf").write_text(configuration(folder))
        # Slurm numbers any devices that it is told are GPUs.
        (folder / "gres.conf").write_text("Name=gpu File=/dev/full\nName=gpu File=/dev/zero\n")
        (folder / "hosts").write_text(f"127.0.0.1 localhost {socket.gethostname()} {' '.join(NODES)}\n")
        if int(re.search(r"\d+", self.run("slurmd", "-V").stdout)[0]) > 22:
            (folder / "cgroup.conf").write_text("CgroupPlugin=disabled\n")
        self.run("mungekey", f"--keyfile={folder}/munge.key")
        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        self.daemon("munge", "munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
        wait_for((folder / "munge.socket").exists)
        (folder / "controller").mkdir()
        self.daemon("controller", "slurmctld", "-D")
        self.boot(*NODES)

    def boot(self, *nodes):
        boot = 'hostname "$0" && mount --bind "$1" /etc/hosts && mount -t tmpfs shm /dev/shm && exec slurmd -D -N "$0"'
        for node in nodes:
            shutil.rmtree(self.folder / node, ignore_errors=True)
            (self.folder / node).mkdir()
            self.daemon(node, "unshare", "--uts", "--mount", "sh", "-c", boot, node, self.folder / "hosts")
        wait_for(
            lambda: self.run("sinfo", "-h", "-t", "idle", "-o", "%D", status=None).stdout.strip() == "2",
            explain=lambda: "\n".join(log.read_text() for log in self.folder.glob("*.log")),
        )

    def processes(self):
        listing = subprocess.run(["ip", "netns", "pids", self.namespace], capture_output=True, env=self.environment)
        return [int(process) for process in listing.stdout.split()]

    @contextlib.contextmanager
    def without(self, node):
        """Kills all that runs on a node, Slurm's daemons too, and brings the node back afterwards."""
        host = os.readlink(f"/proc/{self.daemons[node].pid}/ns/uts")
        for number in signal.SIGSTOP, signal.SIGKILL:  # So that no process sees another die, and reports it.
            for process in self.processes():
                with contextlib.suppress(OSError):
                    if os.readlink(f"/proc/{process}/ns/uts") == host:
                        os.kill(process, number)
        self.daemons[node].wait()
        try:
            yield
        finally:
            self.give_up(node)
            self.boot(node)

    def give_up(self, node):
        """What the controller does once a node has been silent for SlurmdTimeout."""
        self.run("scontrol", "update", f"NodeName={node}", "State=DOWN", "Reason=Not responding")

    def stop(self):
        """Ends all that runs in the namespace, which nothing else uses."""
        while processes := self.processes():
            for process in processes:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(process, signal.SIGKILL)
            time.sleep(0.1)
        for daemon in self.daemons.values():
            daemon.wait()
        subprocess.run(["ip", "netns", "delete", self.namespace], env=self.environment)

    def sbatch(self, *arguments, **options):
        return self.run("sbatch", "--parsable", *arguments, **options).stdout.strip()

    def submit(self, *arguments, **options):
        return self.run(sys.executable, "-m", "mpitrain", "submit", *arguments, **options).stdout.strip()

    def status(self, cwd):
        rows = json.loads(self.run(sys.executable, "-m", "mpitrain", "status", "--json", cwd=cwd).stdout)
        return {row["run"]: row for row in rows}

    def show(self, job):
        return dict(re.findall(r"(?<!\S)(\w+)=(\S*)", self.run("scontrol", "show", "job", job).stdout))

    def log(self, job):
        path = Path(re.search(r"StdOut=(.*)", self.run("scontrol", "show", "job", job).stdout)[1])
        return path.read_text(errors="replace") if path.exists() else ""

    def hasten(self, job):
        """Spares the job the pause that follows a requeue, and returns what Slurm says of it."""
        facts = self.show(job)
        if facts["JobState"] == "PENDING" and facts["Reason"] == "BeginTime":
            time.sleep(2)  # Nodes refuse a job whose earlier start ended within the same second.
            self.run("scontrol", "update", f"JobId={job}", "StartTime=now", status=None)
        return facts

    def finish(self, job, state="COMPLETED"):
        def over():
            facts = self.hasten(job)
            return facts["JobState"] in OVER and facts

        facts = wait_for(over, seconds=240, pause=0.3, explain=lambda: self.log(job))
        assert facts["JobState"] == state, self.log(job)
        return facts


@contextlib.contextmanager
def running_cluster():
    if reason := why_not():
        pytest.skip(reason)
    with tempfile.TemporaryDirectory(prefix="slurm-") as folder:  # sockets need short paths
        cluster = Cluster(Path(folder))
        try:
            cluster.start()
            yield cluster
        finally:
            cluster.stop()
