"""What the kernel says of other processes on this host."""

import os
from pathlib import Path


def _status_fields(process: int) -> list[bytes]:
    """The fields of /proc/PID/stat after the command's name, which may hold spaces; none if it cannot be read."""
    try:
        return Path(f"/proc/{process}/stat").read_bytes().rpartition(b") ")[2].split()
    except OSError:
        return []


def state(process: int) -> str | None:
    """The letter that `ps` shows, such as R, S, D, T (stopped) or Z (ended); None if the process cannot be seen."""
    fields = _status_fields(process)
    return fields[0].decode() if fields else None


def is_alive(process: int) -> bool:
    """A process that has ended is dead before its parent has collected it. Another user's counts as alive."""
    try:
        os.kill(process, 0)
    except OSError as error:
        return not isinstance(error, ProcessLookupError)
    return state(process) != "Z"


def start_time(process: int) -> int | None:
    """Clock ticks since boot, which tell a process from an earlier one with its id; None if it is not alive.

    psutil's creation time will not do: it moves when the clock is set, and locks compare it across processes.
    """
    fields = _status_fields(process)
    return int(fields[19]) if fields and fields[0] != b"Z" else None


def pid_namespace() -> str | None:
    """Processes that agree on this see each other's ids. A host's name does not tell: containers share it."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/pid")
    except OSError:
        return None
