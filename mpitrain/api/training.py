"""`mpitrain.train`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from mpitrain.api.common import PathLike, advice_on_memory, communicator
from mpitrain.comm import Communicator, gpus
from mpitrain.config import Changes, TrainConfig, flags
from mpitrain.config.recipes import over_recipe
from mpitrain.console import Console
from mpitrain.plan import plan_layout
from mpitrain.stopping.signals import Signals, catching_signals
from mpitrain.training import loop
from mpitrain.training.callbacks import checked_callbacks
from mpitrain.training.start import settle_start


def train(
    recipe: PathLike | None = None,
    *,
    out: PathLike,
    data: PathLike | Sequence[PathLike] | None = None,
    preset: str | None = None,
    init: PathLike | None = None,
    branch: PathLike | None = None,
    lora: int | None = None,
    loss: str | None = None,
    teacher: PathLike | None = None,
    reward: str | Sequence[str] | None = None,
    steps: int | None = None,
    epochs: float | None = None,
    total_tokens: float | None = None,
    anneal: int | None = None,
    skip_steps: str | Sequence[str] | None = None,
    batch_tokens: int | None = None,
    lr: float | None = None,
    warmup: int | None = None,
    dropout: float | None = None,
    seed: int | None = None,
    bitwise: bool | None = None,
    save_every: int | None = None,
    eval_every: int | None = None,
    time_limit: str | None = None,
    profile: bool | None = None,
    device: Literal["auto", "cpu", "cuda"] | None = None,
    precision: Literal["auto", "float64", "float32", "bfloat16", "float16"] | None = None,
    threads: int | None = None,
    tp: int | None = None,
    sequence_parallel: bool | None = None,
    cp: int | None = None,
    ep: int | None = None,
    pp: int | None = None,
    schedule: Literal["gpipe", "1f1b", "interleaved", "zero-bubble"] | None = None,
    micro_batches: int | None = None,
    zero: int | None = None,
    recompute: bool | None = None,
    offload: Literal["none", "host", "disk"] | None = None,
    layout: Literal["auto"] | None = None,
    settings: Mapping[str, Any] | None = None,
    callbacks: Iterable[object] = (),
    comm: Any = None,
    **unknown: object,
) -> Path:
    """Trains a model, or resumes the run in `out`, and returns that folder. Under a launcher, all ranks call it.

        run = mpitrain.train(data="corpus.h5", out="run", preset="tiny", steps=1000, settings={"train.decay": "cosine"})

    `settings` overrides the keywords, which override the recipe, which overrides the preset. On resuming, what is not
    given stays as it was, except the layout.

    Raises `mpitrain.errors.InputError` for bad input, and `StoppedEarly` when a signal or the time limit has stopped
    the run at a checkpoint. The same call then continues it.

    Arguments:
        recipe: A TOML file of settings.
        out: The run's folder.
        settings: Any setting by its key, as `--set` takes it. docs/settings.md lists them.
        callbacks: Objects with any of the methods `on_step(run, metrics)`, `on_validation(run, metrics)` and
            `on_checkpoint(run, path)`, which are called on every rank. Keys added to `metrics` on rank 0 are logged.
            `run` has `step`, `rank`, `names`, `stop()`, and the collective `weight`, `gradient` and `generate`.
        comm: The ranks that train, as our communicator or mpi4py's; by default all.
    """
    keywords = {name: value for name, value in locals().items() if name in flags.KEYS}
    changes = flags.as_changes(keywords | unknown) | dict(settings or {})
    with catching_signals() as signals:
        if comm is None and changes.get("layout.device") != "cpu":
            gpus.open_before_mpi()
        train_with(signals, communicator(comm), recipe, Path(out), changes, callbacks)
    return Path(out)


train.__doc__ = f"{(train.__doc__ or '').rstrip()}\n{flags.keywords_help(flags.KEYS)}\n"


def train_with(
    signals: Signals,
    comm: Communicator,
    recipe: PathLike | None,
    out: Path,
    changes: Changes,
    callbacks: Iterable[object] = (),
) -> None:
    """For the command, which catches signals and counts its time from before it imports this module."""
    console = Console(comm.rank == 0)
    with comm.together():
        changes = over_recipe(recipe, changes)
        callbacks = checked_callbacks(callbacks)
    with advice_on_memory(comm):
        start = settle_start(comm, out, changes, console)
        if start.has_nothing_to_do:
            console.say(f"{out} has already finished, at step {start.progress.step}. {start.milestones.ending()}")
            return
        config = start.setup.config
        if "train.timeout" in changes or config.train.timeout != TrainConfig.timeout:
            comm.set_timeout(config.train.timeout)  # The default yields to MPITRAIN_TIMEOUT and to a caller's choice.
        layout, start.plan = plan_layout(comm, start.setup, console, changes, out)
        start.setup = start.setup.with_layout(layout)
        loop.train(comm, start, signals, callbacks)
