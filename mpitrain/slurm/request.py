"""What a user asks of Slurm, checked, and as sbatch's options."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mpitrain.errors import InputError
from mpitrain.slurm.arrays import tasks_of
from mpitrain.slurm.durations import slurm_seconds
from mpitrain.slurm.grid import GridPoint

WARNING_SECONDS = 120
MOST = {"nodes": 65_536, "ranks_per_node": 4096, "cpus_per_rank": 4096}
MOST_GPUS = 1024
MOST_DAYS = 3650
MOST_MEGABYTES = 1 << 30
LONGEST_NAME = 200
JOB_ID = r"[0-9]{1,12}(_[0-9]{1,12})?"
GPUS = r"([\w.-]+:)?[0-9]{1,12}"


class Option(NamedTuple):
    """One of sbatch's, such as `--mem`, `=`, `64G` or `-o`, a space, `log`."""

    name: str
    gap: str = ""
    value: str = ""

    @classmethod
    def parse(cls, text: str) -> Option:
        if not text.isprintable():
            raise InputError(f"an sbatch option cannot hold a line break or other control character: {text!r}")
        found = re.fullmatch(r"(--[A-Za-z][\w-]*(?=[= ]|\Z)|-[A-Za-z])(=| +|)(.*)", text)
        if not found:
            raise InputError(f"{text!r} is not an sbatch option; write one like --sbatch=--qos=long")
        return cls(*found.groups())

    def arguments(self) -> list[str]:
        """For sbatch's command line."""
        return [self.name, self.value] if self.gap.isspace() else ["".join(self)]


@dataclass(frozen=True)
class JobRequest:
    command: Sequence[str]
    name: str
    continues: bool
    """Whether the command can stop and go on later. A warning would kill any other, and so would a lost node."""
    run: str | None = None
    """The folder that the command trains in."""
    nodes: int = 1
    ranks_per_node: int | None = None
    cpus_per_rank: int | None = None
    gpus_per_node: str | None = None
    mem: str | None = None
    time: str | None = None
    partition: str | None = None
    account: str | None = None
    array: str | None = None
    grid: Sequence[GridPoint] = ()
    """Each is a task of an array, and adds its arguments to the command."""
    after: Sequence[str] = ()
    launcher: str | None = None
    sbatch: Sequence[str] = ()
    """More options, each with its dashes. They come last, and so win."""

    def __post_init__(self) -> None:
        for name, most in MOST.items():
            count = getattr(self, name)
            if count is not None and not 1 <= count <= most:
                raise InputError(f"--{name.replace('_', '-')} must be from 1 to {most:,}, not {count}")
        if not 0 < len(self.name) <= LONGEST_NAME:
            raise InputError(f"--name takes 1 to {LONGEST_NAME} characters")
        if self.time and self.time.upper() not in ("UNLIMITED", "INFINITE"):
            seconds = slurm_seconds(self.time)
            if seconds is None or seconds > MOST_DAYS * 86400:
                raise InputError(f"--time takes minutes or [D-]HH:MM:SS, up to {MOST_DAYS:,} days, not {self.time!r}")
        for job in self.after:
            if not re.fullmatch(JOB_ID, job):
                raise InputError(f"--after takes a job id, or several with commas between, not {job!r}")
        if self.grid and (self.array or self._extra("--array", "-a")):
            raise InputError("--grid makes its own array; in place of --array, give another, such as train.seed=1,2")
        if self.array_spec is not None:
            tasks_of(self.array_spec)

    @property
    def array_spec(self) -> str | None:
        given = self._extra("--array", "-a")
        return given[-1] if given else self._own_array()

    @property
    def waits(self) -> bool:
        """Whether another job comes first, and so may yet make this one's files."""
        return bool(self.after or self._extra("--dependency", "-d"))

    @property
    def ranks(self) -> int | None:
        """None where other options of sbatch decide."""
        if any(option.name.startswith(("--nodes", "-N", "--ntasks", "-n")) for option in self._extras()):
            return None
        return self.nodes * self._tasks_per_node()

    def value_of(self, *names: str) -> str:
        return next(option.value for option in reversed(self.options()) if option.name in names)

    def options(self) -> list[Option]:
        values = {
            "job-name": self.name,
            "nodes": self.nodes,
            "ntasks-per-node": self._tasks_per_node(),
            "cpus-per-task": self.cpus_per_rank,
            # By node: asked for by task, a rank could not reach its neighbours' GPUs.
            "gpus-per-node": self.gpus_per_node if count_gpus(self.gpus_per_node) else None,
            "mem": None if self.mem is None else slurm_size(self.mem),
            "time": self.time,
            "partition": self.partition,
            "account": self.account,
            "array": self._own_array(),
            "dependency": self._dependency(),
            "kill-on-invalid-dep": "yes" if self.after else None,
            "output": "mpitrain-%A_%a.log" if self.array_spec else "mpitrain-%j.log",
            "open-mode": "append",
            "export": "ALL",
            "signal": f"B:USR1@{self._warning_seconds()}" if self.continues else None,
        }
        options = [Option.parse(f"--{name}={value}") for name, value in values.items() if value]
        options.append(Option("--requeue"))
        if self.continues:
            options.append(Option("--no-kill"))
        return options + [option for option in self._extras() if option.name not in ("--dependency", "-d")]

    def _own_array(self) -> str | None:
        return f"0-{len(self.grid) - 1}" if self.grid else self.array

    def _extras(self) -> list[Option]:
        return [Option.parse(text) for text in self.sbatch]

    def _extra(self, *names: str) -> list[str]:
        return [option.value for option in self._extras() if option.name in names]

    def _tasks_per_node(self) -> int:
        return self.ranks_per_node or count_gpus(self.gpus_per_node) or 1

    def _dependency(self) -> str:
        """sbatch would keep only the last of several."""
        ours = ["afterok:" + ":".join(self.after)] if self.after else []
        return ",".join(ours + self._extra("--dependency", "-d"))

    def _warning_seconds(self) -> int:
        seconds = slurm_seconds(self.time or "")
        return max(1, min(WARNING_SECONDS, seconds // 10)) if seconds else WARNING_SECONDS


def count_gpus(text: str | None) -> int:
    if text is None:
        return 0
    if re.fullmatch(f"{GPUS}(,{GPUS})*", text):
        count = sum(int(part.rpartition(":")[2]) for part in text.split(","))
        if count <= MOST_GPUS:
            return count
    raise InputError(f"--gpus-per-node takes a number up to {MOST_GPUS:,}, or a type too as in a100:4, not {text!r}")


def slurm_size(text: str) -> str:
    """64G, 64gb and 64 GiB are the same, and a bare number is megabytes, as in sbatch, which takes no fractions."""
    found = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]{1,15})?) ?(?:([KMGT])(?:I?B)?)?", text.strip().upper())
    megabytes = float(found[1]) * 1024 ** ("KMGT".index(found[2] or "M") - 1) if found else math.inf
    if not found or megabytes > MOST_MEGABYTES:
        raise InputError(f"--mem takes a size such as 500M or 64G, up to 1024T, not {text!r}")
    return f"{math.ceil(megabytes)}M" if "." in found[1] else found[1] + (found[2] or "")
