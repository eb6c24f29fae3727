"""`submit --grid`: a run for each combination of settings."""

from __future__ import annotations

import itertools
import math
import os
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from mpitrain.errors import InputError

MOST_RUNS = 1000
"""What Slurm lets an array have, unless a site says otherwise."""
NAME_BYTES = 255
VALUE = r"""(?:"[^"]*"|'[^']*'|\[[^\]]*\]|\{[^}]*\}|[^,"'\[{])++"""
"""A comma inside quotes, a list or a table does not end a value."""


class GridPoint(NamedTuple):
    run: str
    settings: dict[str, str]

    def arguments(self) -> list[str]:
        """For `train`."""
        settings = [word for key, value in self.settings.items() for word in ("--set", f"{key}={value}")]
        return [f"--out={self.run}", *settings]


def read_axes(specs: Sequence[str]) -> dict[str, list[str]]:
    axes: dict[str, list[str]] = {}
    for spec in specs:
        key, _, values = (part.strip() for part in spec.partition("="))
        if not re.fullmatch(f"{VALUE}(?:,{VALUE})*", values):
            raise InputError(f"--grid takes a setting and its values, as in train.lr=1e-3,2e-3, not {spec!r}")
        if key in axes:
            raise InputError(f"--grid names {key} twice; give all its values at once")
        axes[key] = [value.strip() for value in re.findall(VALUE, values)]
    return axes


def folder_name(settings: dict[str, str]) -> str:
    """Such as `lr=1e-3,width=64`. A key keeps its section only where another has the same name."""
    short = {key: key.rpartition(".")[2] for key in settings}
    uses = Counter(short.values())
    parts = [(key if uses[short[key]] > 1 else short[key], value) for key, value in settings.items()]
    name = ",".join("=".join(re.sub(r"[^\w.+-]+", "_", word).strip("_") for word in part) for part in parts)
    if len(os.fsencode(name)) > NAME_BYTES:
        raise InputError(f"--grid names each folder after its settings, and {name} has over {NAME_BYTES} bytes")
    return name


def grid_points(specs: Sequence[str], out: str) -> list[GridPoint]:
    """In the order of the array's tasks, in which the last setting changes fastest."""
    axes = read_axes(specs)
    if (count := math.prod(map(len, axes.values()))) > MOST_RUNS:
        raise InputError(f"--grid makes at most {MOST_RUNS:,} runs, not {count:,}")
    combinations = (dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values()))
    points = [GridPoint(os.path.join(out, folder_name(settings)), settings) for settings in combinations]
    ((run, uses),) = Counter(point.run for point in points).most_common(1)
    if uses > 1:
        raise InputError(f"--grid would train {uses} runs in {run}; give each value once")
    return points
