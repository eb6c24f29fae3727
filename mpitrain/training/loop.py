"""The one training loop."""

from __future__ import annotations

import contextlib
import dataclasses
import resource
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from mpitrain.comm import Communicator, world
from mpitrain.config import Changes, Config, TrainConfig, changed
from mpitrain.console import Advance, Console
from mpitrain.cost.memory import choose_micro_batches
from mpitrain.cost.workload import Workload
from mpitrain.errors import MpitrainError, StoppedEarly
from mpitrain.kernels import Kernels
from mpitrain.optim.adamw import Optimizer
from mpitrain.parallel.devices import choose_kernels
from mpitrain.parallel.engine import Engine
from mpitrain.parallel.mesh import check_layout
from mpitrain.training.milestones import Milestones
from mpitrain.training.profile import Profiler
from mpitrain.training.provenance import start_record
from mpitrain.training.run_folder import RunFolder
from mpitrain.training.saving import Saver
from mpitrain.training.setup import Setup, settle
from mpitrain.training.signals import Signals
from mpitrain.training.step import Progress, Stepper
from mpitrain.training.stopping import Stop, StopMonitor
from mpitrain.training.validation import Validator

Planner = Callable[[Communicator, Setup, Console], Config]


class Trainer:
    def __init__(self, engine: Engine, setup: Setup, folder: RunFolder, resumed: Progress | None, signals: Signals):
        self.folder, self.console, train = folder, folder.console, setup.config.train
        batches, optimizer = setup.batches(), Optimizer(engine)
        optimizer.load(setup.readers)
        self.progress = resumed or Progress([corpus.digest for corpus in setup.corpora], batches.first)
        self.milestones = Milestones(setup, self.progress)
        self.stepper = Stepper(engine, optimizer, batches, train, setup.config.layout.micro_batches)
        self.validator = Validator(engine, setup.corpora[0], setup.config, self.console)
        self.saver = Saver(optimizer, setup, folder, self.progress, bool(resumed))
        self.profiler = Profiler(engine, folder.path, (train.steps - self.progress.step) * train.profile, self.console)
        self.stop_monitor = StopMonitor(engine.comm, signals, train, self.saver.size)

    def run(self) -> None:
        first = self.saver.mark()
        self.folder.warn_of_room(self.saver.size, self.saver.most_at_once())
        try:
            with contextlib.suppress(Stop):
                self.work()
            if self.saver.unsaved:
                self.saver.save()
            self.saver.prune()
        except MpitrainError as error:
            error.args = (self.saver.explain(error),)
            raise
        if not self.milestones.finished:
            if self.saver.mark() != first:
                self.stop_monitor.ask_for_requeue()
            raise StoppedEarly(
                f"stopped by {self.stop_monitor.reasons[0]} after step {self.progress.step}, which is saved in "
                f"{self.folder.path}. Run the same command to continue."
            )

    def work(self) -> None:
        milestones, stop_monitor = self.milestones, self.stop_monitor
        with self.console.progress("step", milestones.config.steps, self.progress.step) as advance:
            while not milestones.finished:
                stop_monitor.check()
                if milestones.validation_due:
                    record = self.validator.validate(self.progress.step, stop_monitor.check)
                    milestones.note_validation(record)
                    self.folder.log(record)
                elif self.progress.step and self.saver.unsaved and (milestones.save_due or stop_monitor.save_is_due):
                    with stop_monitor.saving():
                        self.saver.save()
                else:
                    self.step(advance)

    def step(self, advance: Advance) -> None:
        follows_save = not self.saver.unsaved
        with self.profiler.step():
            began = time.perf_counter()
            metrics = self.stepper.step(self.progress)
            seconds = time.perf_counter() - began
        self.folder.log(metrics | {"seconds": seconds})
        advance(self.progress.step, f"loss {metrics['loss']:.3f}, {metrics['tokens'] / seconds:,.0f} tokens/s")
        if follows_save:  # only now is it known that the saved weights give a finite loss
            self.saver.prune()


def with_micro_batches(comm: Communicator, setup: Setup, kernels: Kernels) -> Setup:
    """Also says what memory that takes, before any of it is allocated."""
    config, console = setup.config, Console(comm.rank == 0)
    job = config.model, config.train, config.train.batch_tokens, setup.lengths()
    workload = Workload(*job, kernels, comm.size, max(Counter(comm.hosts).values()))
    micros = choose_micro_batches(comm, workload, config.layout, console)
    return dataclasses.replace(setup, config=changed(config, {"layout.micro_batches": micros}))


def describe(engine: Engine) -> str:
    layout = engine.layout
    mesh = f"dp {engine.mesh.replicas} x pp {layout.pp} x cp {layout.cp} x tp {layout.tp}"
    return (
        f"{engine.model.parameter_count:,} parameters on {engine.comm.size} rank(s): {mesh}, "
        f"ZeRO-{engine.buffers.zero}, {layout.micro_batches} micro-batch(es); {engine.kernels.description}"
    )


def train(comm: Communicator, out: Path, changes: Changes, signals: Signals, planner: Planner | None = None) -> None:
    console = Console(comm.rank == 0)
    folder = RunFolder(comm, out, console)
    checkpoint = folder.survey()
    setup = settle(comm, changes, checkpoint, console)
    resumed = Progress(**checkpoint.progress) if checkpoint else None
    if resumed and (milestones := Milestones(setup, resumed)).finished:
        console.say(f"{out} has already finished, at step {resumed.step}. {milestones.ending()}")
        return
    if "train.timeout" in changes or setup.config.train.timeout != TrainConfig.timeout:
        world(timeout=setup.config.train.timeout)  # the default yields to MPITRAIN_TIMEOUT and to a caller's choice
    if setup.config.layout.auto and planner:
        setup = dataclasses.replace(setup, config=planner(comm, setup, console))
    check_layout(setup.config.model, setup.config.layout, comm.size)
    kernels = choose_kernels(comm, setup.config.layout, console)
    setup = with_micro_batches(comm, setup, kernels)
    config = setup.config
    with contextlib.closing(Engine(comm, config.model, config.layout, kernels, setup.lengths(), True)) as engine:
        console.say(summary := describe(engine))
        trainer = Trainer(engine, setup, folder, resumed, signals)
        with folder.occupy(config, trainer.progress, start_record(comm, engine.layout, trainer.progress.step, summary)):
            if resumed:
                console.say(f"Resuming after step {resumed.step}.")
            trainer.run()
    if trainer.progress.step < config.train.steps:
        console.say(trainer.milestones.ending())
    peaks = comm.gather_objects(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024)
    console.say(f"Finished at step {trainer.progress.step}: {out}. Peak memory of a rank: {max(peaks)} MiB.")
