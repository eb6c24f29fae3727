"""Opens one model, or an ensemble, for inference."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

from mpitrain.api.common import PathLike, advice_on_memory
from mpitrain.comm import Communicator, gpus, world
from mpitrain.config import Config, changed
from mpitrain.config.flags import as_changes
from mpitrain.console import Console
from mpitrain.decode.ensemble import decoder_for
from mpitrain.decode.generator import GenerationSettings, Generator
from mpitrain.decode.remarks import Tally
from mpitrain.decode.replicas import Task, run_everywhere
from mpitrain.decode.scorer import Scorer
from mpitrain.decode.search import Search
from mpitrain.decode.translator import Translator
from mpitrain.errors import InputError
from mpitrain.parallel.devices import choose_kernels
from mpitrain.parallel.engine import Engine
from mpitrain.parallel.partition import Lengths
from mpitrain.weights.opening import digest_of, open_model

TYPICAL_SENTENCE = 32
"""Tokens, for balancing a translator's pipeline."""


class LoadedModels:
    """Makes the tasks that the commands and `Model` run."""

    def __init__(
        self,
        comm: Communicator,
        names: Sequence[PathLike],
        changes: Mapping[str, Any],
        average: int | None,
        best: bool,
        last: bool,
    ) -> None:
        if other := [key for key in changes if not key.startswith("layout.")]:
            raise InputError(f"{other[0]} is a setting for training; a trained model takes only a layout")
        if not names:
            raise InputError("name at least one model")
        self.comm, self.name = comm, names[0]
        self.console = Console(comm.rank == 0)
        layout = changed(Config(), changes).layout
        if layout.auto:
            self.console.say("The planner plans for training only, so the ranks will share the input out.")

        members = [open_model(comm, name, self.console, average, best, last) for name in names]
        self.vocabulary = members[0].vocabulary
        self.translates = members[0].model.is_encoder_decoder
        for name, member in zip(names, members, strict=True):
            if member.model.is_encoder_decoder != self.translates:
                raise InputError(f"an ensemble cannot mix translators and language models, as {self.name} and {name}")
            if not member.vocabulary.fits(self.vocabulary):
                raise InputError(f"an ensemble needs one vocabulary, but those of {self.name} and {name} differ")
        self.window = min(member.spec.window for member in members)
        self.members = members
        self.steps = [member.step for member in members]
        self.description = " + ".join(member.description for member in members)

        lengths = Lengths(TYPICAL_SENTENCE, TYPICAL_SENTENCE) if self.translates else Lengths(0, self.window)
        self.engines: list[Engine] = []
        with advice_on_memory(comm):
            kernels = choose_kernels(comm, layout, self.console)
            for member in members:
                self.engines.append(Engine(comm, member.model, layout, kernels, lengths, training=None))
                self.engines[-1].load(member.read)
        self.decoder = decoder_for(self.engines)

    def digests(self) -> list[str]:
        """Collective."""
        return [digest_of(self.comm, member) for member in self.members]

    def require_language_model(self) -> None:
        if self.translates:
            raise InputError(f"{self.name} is a translator: use translate, or evaluate --source --reference")

    def translator(self, search: Search) -> Translator:
        if not self.translates:
            raise InputError(f"{self.name} is a language model: use generate, or evaluate --text")
        if self.vocabulary.language_ids and not search.target_prefix:
            self.console.warn("this model has many languages, and picks any unless --target-prefix gives one's code")
        return Translator(self.decoder, self.vocabulary, search)

    def generator(self, settings: GenerationSettings) -> Generator:
        self.require_language_model()
        return Generator(self.decoder, self.vocabulary, self.window, settings)

    def scorer(self, prefix: str) -> Scorer:
        return Scorer(self.decoder, self.vocabulary, self.window, prefix)

    def run(self, task: Task, items: Sequence[Any]) -> list[Any]:
        """Every rank gives the same items, and gets all results."""
        with advice_on_memory(self.comm):
            results = run_everywhere(task, items, self.console)
        Tally().add(results).say(self.console)
        return results

    def close(self) -> None:
        for engine in self.engines:
            engine.close()


def open_models(
    model: PathLike | Sequence[PathLike],
    *,
    average: int | None = None,
    best: bool = False,
    last: bool = False,
    settings: Mapping[str, Any] | None = None,
    comm: Communicator | None = None,
    **layout: Any,
) -> LoadedModels:
    """From the arguments of `mpitrain.load`."""
    names = [model] if isinstance(model, str | os.PathLike) else model
    changes = as_changes(layout) | dict(settings or {})
    if changes.get("layout.device") != "cpu":
        gpus.open_before_mpi()
    return LoadedModels(comm or world(), names, changes, average, best, last)
