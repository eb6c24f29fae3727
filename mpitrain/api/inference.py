"""`mpitrain.load`, and the model that it returns."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from mpitrain.api.common import PathLike, advice_on_memory
from mpitrain.comm import Communicator, world
from mpitrain.config import Config, changed
from mpitrain.config.flags import as_changes
from mpitrain.console import Console
from mpitrain.cost.memory import choose_micro_batches
from mpitrain.cost.workload import Workload
from mpitrain.data.batches import windows
from mpitrain.decode import sampling, scores
from mpitrain.decode.translator import BEAM, LENGTH_PENALTY, Translator
from mpitrain.errors import InputError
from mpitrain.parallel.devices import choose_kernels
from mpitrain.parallel.engine import Engine
from mpitrain.parallel.partition import Lengths
from mpitrain.weights.opening import open_model

if TYPE_CHECKING:
    pass

EVALUATION_TOKENS = 2048
"""For each rank, in one batch of `evaluate_text`."""


class Model:
    """A trained model, spread over the ranks. Every rank gets every result."""

    def __init__(self, comm: Communicator, name: PathLike, changes: Mapping[str, Any], average: int | None) -> None:
        if other := [key for key in changes if not key.startswith("layout.")]:
            raise InputError(f"{other[0]} is a setting for training; a trained model takes only a layout")
        self._name, self._console, layout = name, Console(comm.rank == 0), changed(Config(), changes).layout
        if layout.auto:
            self._console.say("The planner plans for training only, so the ranks will share the input out.")
        saved = open_model(comm, name, self._console, average)
        self._vocabulary, self._window = saved.vocabulary, saved.window
        self._lengths = Lengths(32, 32) if saved.model.encoder_layers else Lengths(0, saved.window)
        with advice_on_memory(comm):
            kernels = choose_kernels(comm, layout, self._console)
            self._engine = Engine(comm, saved.model, layout, kernels, self._lengths, training=None)
            self._engine.load(saved.read)

    def _require(self, translator: bool) -> None:
        if translator and not self._engine.model.config.encoder_layers:
            raise InputError(f"{self._name} is a language model: use generate, or evaluate --text")
        if not translator and self._engine.model.config.encoder_layers:
            raise InputError(f"{self._name} is a translator: use translate, or evaluate --source --reference")

    @cached_property
    def _translator(self) -> Translator:
        self._require(translator=True)
        return Translator(self._engine, self._vocabulary, self._console)

    def translate(
        self, lines: Sequence[str], beam: int = BEAM, length_penalty: float = LENGTH_PENALTY, prefix: str = ""
    ) -> list[str]:
        """One translation for each line, in order. `prefix` goes before each line, as T5 needs."""
        if isinstance(lines, str):
            raise InputError("translate takes a list of lines, not one string")
        return self._translator.translate(lines, beam, length_penalty, prefix)

    def evaluate(
        self, sources: Sequence[str], references: Sequence[str], tokenize: str = "13a", **search: Any
    ) -> dict[str, Any]:
        """`bleu`, `chrf` and sacreBLEU's `signature`. Takes `translate`'s keywords."""
        if len(sources) != len(references) or not sources:
            raise InputError(f"there are {len(sources):,} source lines and {len(references):,} references")
        bleu = scores.bleu_metric(tokenize)
        return scores.score(bleu, self.translate(sources, **search), [references])

    def evaluate_text(self, documents: Sequence[str]) -> dict[str, Any]:
        """`loss`, `perplexity` and `tokens`, over consecutive windows. An end mark separates the documents."""
        self._require(translator=False)
        engine, vocabulary = self._engine, self._vocabulary
        if isinstance(documents, str):
            documents = [documents]
        tokens = [token for ids in vocabulary.encode(documents) for token in (vocabulary.end_id, *ids)]
        if len(tokens) < 2:
            raise InputError("there is no text to evaluate")
        budget = max(EVALUATION_TOKENS, self._window) * engine.comm.size
        workload = Workload(engine.model.config, None, budget, self._lengths, engine.kernels, engine.comm.size)
        micros = choose_micro_batches(engine.comm, workload, engine.layout, self._console)
        loss, count = engine.mean_loss(windows([vocabulary.start_id, *tokens[1:]], self._window, budget), micros)
        return {"loss": loss, "perplexity": math.exp(min(loss, 700)), "tokens": count}

    def generate(
        self,
        prompt: str,
        max_tokens: int = 100,
        temperature: float = 1.0,
        top_k: int = 0,
        top_p: float = 1.0,
        seed: int = 1,
    ) -> str:
        """The prompt with its continuation."""
        self._require(translator=False)
        sampler = sampling.Sampler(temperature, top_k, top_p, seed)
        return sampling.generate(self._engine, self._vocabulary, self._window, prompt, max_tokens, sampler)

    def close(self) -> None:
        """Frees the model's communicators."""
        self._engine.close()


def load(
    model: PathLike,
    *,
    average: int | None = None,
    settings: Mapping[str, Any] | None = None,
    comm: Communicator | None = None,
    **layout: Any,
) -> Model:
    """Opens a run, a checkpoint or a Hugging Face model, with layout flags as keywords (`tp=`, `device=`).

    `average=N` takes the mean of a run's N newest checkpoints.
    """
    return Model(comm or world(), model, as_changes(layout) | dict(settings or {}), average)
