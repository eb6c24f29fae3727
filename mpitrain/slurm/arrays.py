"""Job arrays: which tasks `--array` names, and what stands for a task in a command."""

import re

from mpitrain.errors import InputError

TASK = "{task}"
MOST_TASKS = 100_000
HIGHEST_INDEX = 4_000_000
"""Slurm's own limit. Most sites set a lower one."""
RANGE = re.compile(r"([0-9]{1,12})(?:-([0-9]{1,12})(?::([1-9][0-9]{0,11}))?)?")


def tasks_of(spec: str) -> list[int]:
    """Reads sbatch's form, such as 0-7, 1,3,5 or 0-30:10%2."""
    tasks: list[int] = []
    for part in re.sub(r"%[0-9]{1,12}\Z", "", spec).split(","):
        found = RANGE.fullmatch(part)
        indices = range(int(found[1]), int(found[2] or found[1]) + 1, int(found[3] or 1)) if found else None
        if not indices:
            raise InputError(f"--array takes indices such as 0-7, 1,3,5 or 0-30:10%2, not {spec!r}")
        if indices[-1] > HIGHEST_INDEX or len(tasks) + len(indices) > MOST_TASKS:
            raise InputError(f"--array takes at most {MOST_TASKS:,} tasks, with indices up to {HIGHEST_INDEX:,}")
        tasks.extend(indices)
    return sorted(set(tasks))


def for_task(text: str, task: int | None) -> str:
    return text if task is None else text.replace(TASK, str(task))
