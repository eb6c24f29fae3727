"""`mpitrain.train`."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mpitrain.api.common import PathLike, advice_on_memory
from mpitrain.comm import Communicator, world
from mpitrain.config import Changes, Config, read_recipe
from mpitrain.config.flags import as_changes
from mpitrain.console import Console
from mpitrain.training import loop
from mpitrain.training.signals import Signals, catching_signals

if TYPE_CHECKING:
    from mpitrain.training.setup import Setup


def planned(comm: Communicator, setup: Setup, console: Console, changes: Changes, run: Path) -> Config:
    from mpitrain.plan import choose_layout

    return choose_layout(comm, setup, console, changes, run)


def train(
    recipe: PathLike | None = None,
    *,
    out: PathLike,
    settings: Mapping[str, Any] | None = None,
    comm: Communicator | None = None,
    **flags: Any,
) -> Path:
    """`mpitrain train`, with its flags as keywords (`data=`, `steps=`, `tp=`) and `--set` as `settings`."""
    with catching_signals() as signals:
        train_with(signals, comm or world(), recipe, Path(out), as_changes(flags) | dict(settings or {}))
    return Path(out)


def train_with(signals: Signals, comm: Communicator, recipe: PathLike | None, out: Path, changes: Changes) -> None:
    """For the command, which catches signals and counts its time from before it imports this module."""
    with comm.together():
        changes = {**(read_recipe(recipe) if recipe else {}), **changes}
    with advice_on_memory(comm):
        loop.train(comm, out, changes, signals, partial(planned, changes=changes, run=out))
