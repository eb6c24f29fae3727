"""The one training loop: steps, with validations and checkpoints between them. step.py shows what a step does."""

from __future__ import annotations

import contextlib
import math
import operator
import resource
import time
from functools import partial

from mpitrain.comm import Communicator
from mpitrain.config.toml import nearest
from mpitrain.console import Advance, Console
from mpitrain.cost.fitting import fit_to_memory
from mpitrain.cost.workload import Workload
from mpitrain.decode.rewards import RewardError
from mpitrain.errors import InputError, MpitrainError, StoppedEarly
from mpitrain.kernels import Kernels
from mpitrain.kernels.cpu.bfloat16 import measured_advice
from mpitrain.optim import make_optimizer
from mpitrain.parallel.bitwise import check_covered
from mpitrain.parallel.devices import choose_kernels
from mpitrain.parallel.engine import Engine
from mpitrain.parallel.mesh import check_layout
from mpitrain.run.provenance import start_record
from mpitrain.stopping.monitor import Stop, StopMonitor
from mpitrain.stopping.signals import Signals
from mpitrain.system import outputs
from mpitrain.training import advice, divergence
from mpitrain.training.callbacks import Callbacks, Run, any_rank_has
from mpitrain.training.milestones import SCORES
from mpitrain.training.profile import Profiler
from mpitrain.training.reference import attach_reference
from mpitrain.training.rollouts import Rollouts
from mpitrain.training.saving import Saver
from mpitrain.training.start import Start
from mpitrain.training.step import Stepper
from mpitrain.training.teacher import Teacher
from mpitrain.training.throughput import Throughput
from mpitrain.training.validation import Validator


class Trainer:
    """Every method is collective, and every rank takes the same branches."""

    def __init__(self, engine: Engine, start: Start, workload: Workload, signals: Signals, callbacks: list[object]):
        config = start.setup.config
        self.comm = engine.comm
        self.folder = start.folder
        self.console = start.folder.console
        self.progress = start.progress
        self.milestones = start.milestones
        self.vocab_size = config.model.vocab_size if engine.loss.is_like_cross_entropy else math.inf
        has_same_rewards = start.earlier is not None and start.earlier.train.rewards == config.train.rewards
        has_been_rewarded = has_same_rewards and start.progress.step > 0
        rollouts = Rollouts(engine, start.setup, has_been_rewarded) if config.train.samples else None
        self.validator = Validator(engine, start.setup, self.console, rollouts)
        self.validator.announce()
        self.throughput = Throughput(workload, config.train.peak_teraflops, self.console)
        uneven = advice.uneven_pieces(workload, engine.layout) or advice.uneven_shares(
            start.setup, engine.mesh.replicas
        )
        if uneven:
            self.console.warn(uneven)

        optimizer = make_optimizer(engine, config.train)
        optimizer.load(start.setup.readers)
        if teacher := start.setup.teacher:
            engine.teacher = Teacher(engine.frozen_beside(teacher.model, teacher.read))
        self.attach_reference = partial(attach_reference, engine, start)
        self.stepper = Stepper(
            engine, optimizer, rollouts or start.setup.batches(), config, self.progress.position, self.progress.step
        )
        self.saver = Saver(optimizer, start.setup, self.folder, self.progress, start.is_saved)
        profiled_steps = config.train.steps - self.progress.step if config.train.profile else 0
        self.profiler = Profiler(engine, self.folder.path, profiled_steps, self.console, uneven)
        self.monitor = StopMonitor(
            self.comm,
            signals,
            time_limit=config.train.time_limit,
            save_minutes=config.train.save_minutes,
            save_bytes=self.saver.size,
        )
        self.callbacks = Callbacks(callbacks, Run(optimizer, start.setup, self.progress, self.monitor.request_stop))
        self.callbacks_await_saves = any_rank_has(self.comm, callbacks, "on_checkpoint")
        self.saves_in_background = config.layout.async_save and not self.callbacks_await_saves
        self.is_branching = start.trunk is not None
        self.last_line = ""

    def run(self) -> None:
        """Until the run has finished or is stopped. Either way it is saved."""
        first = self.saver.mark()
        self.folder.warn_of_room(self.saver.size, self.saver.most_at_once())
        with self.monitor, contextlib.closing(self.saver):
            try:
                with contextlib.suppress(Stop):
                    self.loop()
                self.save_for_good()
            except MpitrainError as error:
                if isinstance(error, RewardError) and self.progress.step:  # All ranks have it, between two updates.
                    self.save_for_good()
                if not self.callbacks.failed:
                    error.args = (self.saver.explain(error),)
                raise
        step = self.progress.step
        if self.last_line:
            self.console.say(self.last_line)
        if self.milestones.finished:
            self.folder.record_end("finished", step)
        elif self.monitor.requested:
            self.folder.record_end("stopped", step, "a callback stopped it")
        else:
            if self.saver.mark() != first:
                self.monitor.ask_for_requeue()
            raise StoppedEarly(
                f"stopped by {self.monitor.reason} after step {step}, which is saved in {self.folder.path}. "
                "Run the same command to continue."
            )

    def loop(self) -> None:
        milestones, monitor, saver = self.milestones, self.monitor, self.saver
        self.attach_reference(monitor.check)
        if self.is_branching:  # From here on it needs nothing of its trunk.
            self.save(background=False)
        with self.console.progress("step", milestones.config.steps, self.progress.step) as advance:
            while not milestones.finished:
                if self.folder.log_has_failed:
                    monitor.request_stop()
                if self.saves_in_background:
                    monitor.expect_background_saves(saver.seconds)
                monitor.check(self.progress.step)
                saver.poll()
                if milestones.validation_due:
                    self.validate()
                elif self.progress.step and saver.unsaved and (milestones.save_due or monitor.save_is_due):
                    self.save(background=self.saves_in_background)
                else:
                    self.step(advance)

    def step(self, advance: Advance) -> None:
        follows_save = not self.saver.unsaved
        loss_scale = self.stepper.loss_scale(self.progress)
        with self.profiler.step():
            began = time.perf_counter()
            metrics = self.stepper.step(self.progress)
            metrics["seconds"] = time.perf_counter() - began
        self.folder.log(metrics | self.callbacks.on_step(metrics, loss_scale))
        if self.milestones.config.skips(metrics["step"]):
            return
        if metrics.get("skipped") and metrics["grad_norm"] is not None:
            self.console.say(
                f"step {metrics['step']} is skipped as a spike: "
                f"loss {metrics['loss']:.3f}, gradient norm {metrics['grad_norm']:.3g}"
            )
        if self.console.speaks:
            line = self.throughput.line(metrics)
            advance(self.progress.step, line)
            self.last_line = f"step {self.progress.step}/{self.milestones.config.steps}, {line}"
        is_last_step = self.progress.step >= self.milestones.config.steps
        divergence.note_loss(self.progress, metrics["loss"], self.vocab_size)
        divergence.check(self.progress, self.vocab_size, is_last_step)
        if follows_save:  # Only now is it known that the saved weights give a finite loss.
            self.saver.prune()

    def validate(self) -> None:
        record = self.validator.validate(self.progress.step, self.monitor.check)
        added = self.comm.broadcast_object(self.callbacks.on_validation(record))
        best_by = self.milestones.config.best_by
        if best_by not in SCORES and not isinstance(added.get(best_by, ""), int | float | None):
            self.save_for_good()
            keys = ", ".join(added) or "none"
            raise InputError(f"train.best_by is {best_by!r}, but no callback added such a number; they added: {keys}")
        self.milestones.note_validation(record | added)
        self.folder.log(record | added)

    def save(self, background: bool) -> None:
        """A callback that is told of a checkpoint gets it whole, and with the run still at that step."""
        with self.monitor.saving():
            self.saver.save(background=background)
        if self.callbacks_await_saves:
            for path in self.saver.wait():
                self.callbacks.on_checkpoint(path)

    def save_for_good(self) -> None:
        if self.saver.unsaved:
            self.save(background=False)
        self.saver.prune()
        self.saver.wait()
        self.folder.sync()


def check_best_by(comm: Communicator, best_by: str, callbacks: list[object]) -> None:
    if best_by not in SCORES and not any_rank_has(comm, callbacks, "on_validation"):
        raise InputError(
            f"train.best_by must be one of {', '.join(SCORES)}, or a key that a callback's on_validation adds, "
            f"not {best_by!r}; the nearest is {nearest(best_by, SCORES)!r}"
        )


def note_precision(start: Start, kernels: Kernels, console: Console) -> None:
    progress = start.progress
    before = progress.precision or (start.earlier.layout.precision if start.earlier else "auto")
    progress.device = "cuda" if kernels.on_device else "cpu"
    progress.precision = kernels.precision
    if before not in ("auto", progress.precision):
        console.say(f"From step {progress.step + 1}, changing the precision from {before} to {progress.precision}.")


def note_processor(comm: Communicator, start: Start, kernels: Kernels, console: Console) -> None:
    """Collective."""
    kinds = sorted(comm.all_reduce_object({kernels.processor}, operator.or_))
    before, now = start.progress.processor, " and ".join(kinds)
    start.progress.processor = now
    if start.setup.config.train.bitwise and len(kinds) > 1:
        console.warn(f"--bitwise holds on one kind of processor, and these ranks have {now}: the bits may part here.")
    elif start.setup.config.train.bitwise and before not in ("", now):
        console.warn(
            f"the processor changes from {before} to {now}: the bits may part after step {start.progress.step}."
        )


def describe(engine: Engine) -> str:
    layout, model = engine.layout, engine.model
    parameters = f"{model.parameter_count:,} parameters"
    if model.trained_parameter_count < model.parameter_count:
        parameters += f", of which {model.trained_parameter_count:,} train,"
    mesh = f"dp {engine.mesh.replicas} x pp {layout.pp} x cp {layout.cp} x tp {layout.tp}"
    if layout.ep > 1:
        mesh += f", ep {layout.ep}"
    zero = f"ZeRO-{engine.buffers.zero}"
    if engine.buffers.zero and engine.mesh.holders[0].replicate_group.size > 1:
        zero += f" in groups of {layout.zero_group}"
    return (
        f"{parameters} on {engine.comm.size} rank(s): {mesh}, {zero}, "
        f"{layout.micro_batches} micro-batch(es); {engine.kernels.description}"
    )


def train(comm: Communicator, start: Start, signals: Signals, callbacks: list[object]) -> None:
    """Collective. Builds the model in the layout that `start` has, and trains it."""
    folder, progress, console = start.folder, start.progress, start.folder.console
    config = start.setup.config
    check_best_by(comm, config.train.best_by, callbacks)
    teacher = start.setup.teacher.model if start.setup.teacher else None
    check_layout(config.model, config.layout, comm.size, teacher)
    lengths = comm.ask_root(start.setup.lengths)
    for fact in advice.facts(start):
        console.say(fact)
    for warning in advice.warnings(start):
        console.warn(warning)

    kernels = choose_kernels(comm, config.layout, console)
    check_covered(config.train, config.layout, kernels)
    note_precision(start, kernels, console)
    note_processor(comm, start, kernels, console)
    if console.speaks and (faster := measured_advice(kernels)):
        console.say(faster)
    workload = Workload(
        config=config.model,
        train=config.train,
        batch_tokens=config.train.batch_tokens,
        lengths=lengths,
        kernels=kernels,
        ranks=comm.size,
        ranks_per_node=comm.ranks_per_node,
        vocabulary_bytes=start.setup.vocabulary_bytes,
        teacher=teacher,
    )
    start.setup = start.setup.with_layout(fit_to_memory(comm, workload, config.layout, console))
    config = start.setup.config

    with contextlib.closing(Engine(comm, config.model, config.layout, kernels, lengths, config.train)) as engine:
        summary = describe(engine)
        console.say(summary)
        trainer = Trainer(engine, start, workload, signals, callbacks)
        facts = {
            "summary": summary,
            "parameters": engine.model.parameter_count,
            "flops_per_token": workload.step_flops() / config.train.batch_tokens,
            "plan": start.plan,
            "places": start.setup.places,
            "is_branch": start.trunk is not None,
        }
        record = partial(start_record, comm, config, folder.path, progress, facts)
        sources = [
            *config.data.corpora,
            *(model.source for model in (start.setup.origin, start.setup.teacher) if model),
        ]
        withheld = comm.ask_root(partial(outputs.privacy_of, sources, folder.path))
        with outputs.withholding(withheld), folder.occupy(config, progress, record, start.trunk):
            if comm.rank == 0:
                for corpus in start.setup.corpora:
                    corpus.mark_as_used()
            if progress.teacher:
                folder.keep_model(**progress.teacher)
            if start.earlier:
                console.say(f"{'Branching' if start.trunk else 'Resuming'} after step {progress.step}.")
            trainer.run()

    if start.milestones.finished and progress.step < config.train.steps:
        console.say(start.milestones.ending())
    peak = comm.all_reduce_object(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024, max)
    outcome = "Finished" if start.milestones.finished else "Stopped by a callback"
    console.say(f"{outcome} at step {progress.step}: {folder.path}. Peak memory of a rank: {peak} MiB.")
