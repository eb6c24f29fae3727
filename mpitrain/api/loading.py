"""Opens one model, or an ensemble, for inference."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any

from mpitrain.api.common import PathLike, advice_on_memory, communicator
from mpitrain.batch import Lengths
from mpitrain.comm import Communicator, gpus
from mpitrain.config import Config, changed
from mpitrain.config.flags import as_changes
from mpitrain.console import Console
from mpitrain.data.chat import ChatTemplate
from mpitrain.data.direction import Direction
from mpitrain.decode.defaults import ModelDefaults, model_defaults
from mpitrain.decode.ensemble import decoder_for
from mpitrain.decode.generator import Generator, generation_for
from mpitrain.decode.remarks import RemarkCounts
from mpitrain.decode.replicas import Task, run_everywhere
from mpitrain.decode.scorer import Scorer, chat_examples, text_example, translation_example
from mpitrain.decode.search import search_for
from mpitrain.decode.tagging import FIELDS, Choice, PairTagger
from mpitrain.decode.translator import Translator
from mpitrain.errors import InputError
from mpitrain.parallel.devices import choose_kernels
from mpitrain.parallel.engine import Engine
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
        average: int | None = None,
        best: bool = False,
        last: bool = False,
        ignore_generation_config: bool = False,
    ) -> None:
        if other := [key for key in changes if not key.startswith("layout.")]:
            raise InputError(f"{other[0]} is a setting for training; a trained model takes only a layout")
        if not names:
            raise InputError("name at least one model")
        self.comm = comm
        self.name = names[0]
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
        self.spec = dataclasses.replace(
            members[0].spec,
            window=self.window,
            directions=tuple(dict.fromkeys(one for member in members for one in member.spec.directions)),
            generation={} if ignore_generation_config else members[0].spec.generation,
        )
        self.members = members
        self.steps = [member.step for member in members]
        self.description = " + ".join(member.description for member in members)
        self.console.say(f"Model: {self.description}")

        lengths = Lengths(TYPICAL_SENTENCE, TYPICAL_SENTENCE) if self.translates else Lengths(0, self.window)
        self.engines: list[Engine] = []
        with advice_on_memory(comm):
            kernels = choose_kernels(comm, layout, self.console)
            for member in members:
                self.engines.append(Engine(comm, member.model, layout, kernels, lengths, training=None))
                self.engines[-1].load(member.read)
        self.decoder = decoder_for(self.engines)
        self._announced = Direction()

    def digests(self) -> list[str]:
        """Collective."""
        return [digest_of(self.comm, member) for member in self.members]

    def require_language_model(self) -> None:
        if self.translates:
            raise InputError(f"{self.name} is a translator: use translate, or evaluate --source --reference")

    def defaults(self) -> ModelDefaults:
        return model_defaults(self.spec.generation, self.translates)

    def tagger(self, choice: Choice, needs_language: bool = True) -> PairTagger:
        first_id = self.spec.generation.get("forced_bos_token_id")
        tagger = PairTagger(self.vocabulary, self.spec.directions, choice, first_id, needs_language)
        direction = tagger.direction
        if self.vocabulary.language_ids and not direction.source_lang:
            [default] = tagger.framing.language_ids.intersection(tagger.framing.source([]))
            direction = dataclasses.replace(direction, source_lang=self.vocabulary.tokens[default])
        if direction != self._announced:
            self.console.say(f"Direction: {direction}")
            self._announced = direction
        return tagger

    def translator(self, **options: Any) -> Translator:
        """Takes the fields of a `Direction`, and the keywords of `search_for`."""
        if not self.translates:
            raise InputError(f"{self.name} is a language model: use generate, or evaluate --text")
        tagger = self.tagger({name: options.pop(name, None) for name in FIELDS})
        defaults = self.defaults()
        return Translator(self.decoder, tagger, search_for(defaults, **options), self.window, defaults)

    def generator(self, **options: Any) -> Generator:
        """Takes the keywords of `generation_for`."""
        self.require_language_model()
        defaults = self.defaults()
        return Generator(self.decoder, self.vocabulary, self.spec, generation_for(defaults, **options), defaults)

    def pair_scorer(self, choice: Choice, truncate: bool) -> Scorer:
        tagger = self.tagger(choice)
        if self.translates:
            return Scorer(self.decoder, lambda pair, name: [translation_example(self.engines, tagger, pair, name)])
        return Scorer(self.decoder, lambda pair, name: [text_example(tagger, pair, self.window, name, truncate)])

    def chat_scorer(self, truncate: bool) -> Scorer:
        self.require_language_model()
        template = ChatTemplate(self.vocabulary, source=self.spec.template)
        return Scorer(self.decoder, lambda record, name: chat_examples(template, record, self.window, name, truncate))

    def run(self, task: Task, items: Sequence[Any]) -> list[Any]:
        """Every rank gives the same items, and gets all results."""
        with advice_on_memory(self.comm):
            results = run_everywhere(task, items, self.console)
        RemarkCounts().add(results).say(self.console)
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
    ignore_generation_config: bool = False,
    settings: Mapping[str, Any] | None = None,
    comm: Any = None,
    **layout: Any,
) -> LoadedModels:
    """From the arguments of `mpitrain.load`."""
    names = [model] if isinstance(model, str | os.PathLike) else model
    changes = as_changes(layout) | dict(settings or {})
    if changes.get("layout.device") != "cpu":
        gpus.open_before_mpi()
    return LoadedModels(communicator(comm), names, changes, average, best, last, ignore_generation_config)
