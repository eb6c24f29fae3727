"""Keeps two live jobs out of one run folder, without file locks, which NFS and Lustre may lack.

A job writes a file of its own, and holds the folder if it then sees no other live job's. It touches that file while
it lives. Whether another's owner lives is asked of the kernel, else of Slurm, else seen from those touches.
"""

from __future__ import annotations

import contextlib
import json
import os
import random
import secrets
import socket
import threading
import time
from pathlib import Path
from typing import Any

from mpitrain.console import Console
from mpitrain.errors import InputError, MpitrainError
from mpitrain.slurm import allocation
from mpitrain.system.files import write_whole
from mpitrain.system.processes import pid_namespace, start_time

VERSION = 1
LOCKS = ".claim-*.json"
TOUCH_SECONDS = 2.0
SILENT_SECONDS = 30.0
"""A lock that is watched for this long without a touch is dead."""
OLD_SECONDS = 600.0
"""So is one that was last touched this long ago, which allows for clocks that differ."""
DYING_SECONDS = 3.0
"""Ranks outlive their killed launcher for a moment."""


class InUseError(InputError):
    """Another live job holds the folder."""


def identity(run: Path) -> dict[str, Any]:
    return {
        "format": VERSION,
        "host": socket.gethostname(),
        "kernel": pid_namespace(),
        "user": os.getuid(),
        "process": os.getpid(),
        "birth": start_time(os.getpid()),
        "scope": allocation.scope(),
        "job": allocation.job(),
        "restarts": allocation.restarts(),
        "folder": os.path.realpath(run),
        "inode": run.stat().st_ino,
    }


def touched(path: Path) -> float | None:
    try:
        with path.open("rb") as file:  # opening makes NFS ask the server
            return os.fstat(file.fileno()).st_mtime
    except FileNotFoundError:
        return None


def lives_here(path: Path, owner: dict[str, Any]) -> bool:
    deadline = time.monotonic() + DYING_SECONDS
    while path.exists() and start_time(owner["process"]) == owner["birth"]:
        if time.monotonic() > deadline:
            return True
        time.sleep(0.05)
    return False


def is_touched(path: Path, console: Console) -> bool:
    first, deadline = touched(path), time.monotonic() + SILENT_SECONDS
    if first is None or time.time() - first > OLD_SECONDS:
        return False
    console.say(f"Another job has claimed {path.parent}; waiting up to {SILENT_SECONDS:g} s for a sign of life.")
    while (last := touched(path)) == first and time.monotonic() < deadline:
        time.sleep(0.1)
    return last not in (first, None)


def was_copied(owner: dict[str, Any], me: dict[str, Any]) -> bool:
    """Whether the lock came along when the folder was copied."""
    return owner["folder"] != me["folder"] and owner["inode"] != me["inode"]


def is_local(owner: dict[str, Any], me: dict[str, Any]) -> bool:
    """Whether the kernel can say if the owner lives."""
    return bool(me["kernel"]) and owner["kernel"] == me["kernel"] and owner["user"] == me["user"]


def lives(path: Path, owner: dict[str, Any], console: Console) -> bool:
    me = identity(path.parent)
    if owner.keys() == me.keys() and owner["format"] == VERSION:
        if was_copied(owner, me):
            return False
        if is_local(owner, me):
            return lives_here(path, owner)
        if me["scope"] and owner["scope"] == me["scope"]:
            if owner["job"] == me["job"]:
                if owner["restarts"] < me["restarts"]:
                    return False
            elif allocation.has_ended(owner["job"]):
                return False
    return is_touched(path, console)


def read_owner(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, TypeError, ValueError):
        return {}


def live_holder(run: Path) -> dict[str, Any] | None:
    """The lock of the job that seems to be training in `run`. It neither waits nor asks Slurm, so it is for display."""
    for path in run.glob(LOCKS):
        owner = read_owner(path)
        me = identity(run)
        if owner.keys() == me.keys() and was_copied(owner, me):
            continue
        if owner.keys() == me.keys() and is_local(owner, me):
            if start_time(owner["process"]) == owner["birth"]:
                return owner
        elif time.time() - (touched(path) or 0) < SILENT_SECONDS:
            return owner
    return None


class RunLock:
    """One process holds it for a whole job."""

    def __init__(self, run: Path, console: Console) -> None:
        self.run, self.console, self.path = run, console, run / f".claim-{secrets.token_hex(8)}.json"
        self.dead: set[Path] = set()
        self.released = threading.Event()

    def rivals(self) -> set[Path]:
        return set(self.run.glob(LOCKS)) - self.dead - {self.path}

    def refuse_if_held(self) -> None:
        """Changes nothing."""
        for path in self.rivals():
            owner = read_owner(path)
            if lives(path, owner, self.console):
                who = f"Slurm job {owner['job']}" if owner.get("job") else f"process {owner.get('process', '?')}"
                raise InUseError(
                    f"{self.run} is in use: {who} on {owner.get('host', 'another host')} is working in it. "
                    "Wait for it, stop it, or choose another --out."
                )
            self.dead.add(path)

    def take(self) -> None:
        while True:
            self.refuse_if_held()
            write_whole(self.path, json.dumps(identity(self.run)).encode())
            if not self.rivals():
                break
            self.path.unlink()  # two came at once: the first to try again wins
            time.sleep(random.SystemRandom().uniform(0, 0.5))
        for path in self.dead:
            path.unlink(missing_ok=True)
        threading.Thread(target=self.keep_touching, name="run lock", daemon=True).start()

    def keep_touching(self) -> None:
        while not self.released.wait(TOUCH_SECONDS):
            with contextlib.suppress(OSError):
                os.utime(self.path)

    def confirm(self) -> None:
        """A job that was frozen or cut off may have been taken for dead, and must then write no more."""
        if not self.path.exists():
            raise MpitrainError(f"{self.run} was removed, or another job took it over while this one was silent")

    def release(self) -> None:
        self.released.set()
        with contextlib.suppress(OSError):
            self.path.unlink()
