"""Users' callbacks, and the view of a run that they get. docs/callbacks.md describes both."""

from __future__ import annotations

import copy
import json
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mpitrain.comm import Communicator
from mpitrain.console import Console
from mpitrain.decode.decoder import Decoder
from mpitrain.decode.defaults import model_defaults
from mpitrain.decode.generator import Generator, Prompt, check_conversations, generation_for
from mpitrain.decode.replicas import run_everywhere
from mpitrain.decode.search import search_for
from mpitrain.decode.tagging import FIELDS, PairTagger
from mpitrain.decode.translator import Translator
from mpitrain.errors import InputError
from mpitrain.optim import Optimizer
from mpitrain.resolve.setup import Setup
from mpitrain.run.progress import Progress
from mpitrain.run.records import Record

METHODS = ("on_step", "on_validation", "on_checkpoint")


class Run:
    """A run in progress, as a callback sees it."""

    def __init__(
        self, optimizer: Optimizer, setup: Setup, progress: Progress, request_stop: Callable[[], None]
    ) -> None:
        self._setup = setup
        self._optimizer = optimizer
        self._engine = optimizer.engine
        self._progress = progress
        self._request_stop = request_stop
        self._loss_scale: float | None = None

    @property
    def step(self) -> int:
        """The step just done."""
        return self._progress.step

    @property
    def rank(self) -> int:
        """This process's rank. Rank 0 is the one that logs."""
        return self._engine.comm.rank

    @property
    def names(self) -> list[str]:
        """All parameters' names, as in a checkpoint's `weights/` group."""
        return list(self._engine.model.shapes)

    def stop(self) -> None:
        """May be called on any rank. The run is saved at this step, and `train` returns."""
        self._request_stop()

    def weight(self, name: str) -> np.ndarray:
        """Collective. A copy of the whole tensor after this step's update, in any layout."""
        return self._optimizer.weight(name)

    def gradient(self, name: str) -> np.ndarray:
        """Collective. A copy of the whole gradient of this step's mean loss, before clipping, in any layout."""
        if self._loss_scale is None:
            raise InputError("there is no gradient yet: no step has been taken since this start")
        return self._engine.gradient(name) / self._loss_scale

    def generate(self, prompts: str | Sequence[Prompt], **options: Any) -> Any:
        """Collective. As a loaded model's `generate`, or a translator's `translate`, with the present weights."""
        engine, vocabulary, spec = self._engine, self._setup.vocabulary, self._setup.spec
        listed = [prompts] if isinstance(prompts, str) else prompts
        translates = engine.model.config.is_encoder_decoder
        defaults = model_defaults(spec.generation, translates)
        results: list[Any]
        if translates:
            choice = {name: options.pop(name, None) for name in FIELDS}
            tagger = PairTagger(vocabulary, spec.directions, choice, spec.generation.get("forced_bos_token_id"))
            translator = Translator(Decoder(engine), tagger, search_for(defaults, **options), spec.window, defaults)
            found = run_everywhere(translator, listed, Console(False))
            results = [each.as_json()["hypotheses"] if options.get("nbest") else each.text for each in found]
        else:
            check_conversations(listed)
            generator = Generator(Decoder(engine), vocabulary, spec, generation_for(defaults, **options), defaults)
            found = run_everywhere(generator, listed, Console(False))
            results = [each.texts if options.get("samples") else each.texts[0] for each in found]
        return results[0] if isinstance(prompts, str) else results


def checked_callbacks(callbacks: Iterable[object]) -> list[object]:
    if not isinstance(callbacks, Iterable):
        raise InputError(f"callbacks takes a list, not {callbacks!r}")
    callbacks = list(callbacks)
    for callback in callbacks:
        if isinstance(callback, type):
            raise InputError(f"a callback is an object, not a class: write {callback.__name__}()")
        if not any(hasattr(callback, method) for method in METHODS):
            raise InputError(f"the callback {callback!r} has none of the methods {', '.join(METHODS)}")
    return callbacks


def any_rank_has(comm: Communicator, callbacks: list[object], method: str) -> bool:
    """Collective. A script may give a callback, such as a tracker, to one rank only."""
    return comm.all_reduce_object(any(hasattr(callback, method) for callback in callbacks), operator.or_)


def as_json(value: Any) -> Any:
    """NumPy's values become Python's, and a number that is not finite becomes null, since JSON has no other way."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    json.dumps(value)  # A value that cannot be logged fails here, in the callback's own step.
    return value


class Callbacks:
    """Calls each callback in turn, on this rank. Nothing here communicates."""

    def __init__(self, callbacks: list[object], run: Run) -> None:
        self.run = run
        self.failed = False
        """Whether one raised. The other ranks may know nothing of that, so no collective call may follow."""
        self._callbacks = callbacks

    def on_step(self, metrics: Record, loss_scale: float) -> Record:
        """Returns the keys that they added."""
        self.run._loss_scale = loss_scale
        return self._added_by("on_step", metrics)

    def on_validation(self, metrics: Record) -> Record:
        """Returns the keys that they added."""
        return self._added_by("on_validation", metrics)

    def on_checkpoint(self, path: Path) -> None:
        self._call("on_checkpoint", path)

    def _added_by(self, method: str, metrics: Record) -> Record:
        if not self._callbacks:
            return {}
        theirs = copy.deepcopy(metrics)
        self._call(method, theirs)
        return as_json({key: value for key, value in theirs.items() if key not in metrics})

    def _call(self, method: str, argument: object) -> None:
        try:
            for callback in self._callbacks:
                if hasattr(callback, method):
                    getattr(callback, method)(self.run, argument)
        except BaseException:
            self.failed = True
            raise
