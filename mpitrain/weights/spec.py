"""How a model is to be used. The record is made when a run starts, and travels with its checkpoints and exports."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mpitrain.config import Config
from mpitrain.data.chat import ChatTemplate
from mpitrain.data.corpus import Corpus, corpus_among
from mpitrain.data.direction import Direction
from mpitrain.data.kinds import PROMPTS
from mpitrain.data.vocabulary import Vocabulary
from mpitrain.errors import InputError
from mpitrain.run import whereabouts
from mpitrain.run.migration import last_start

OF_THE_OLD_TASK = ("max_length", "max_new_tokens", "min_length", "min_new_tokens", "forced_bos_token_id")
"""Generation settings that a fine-tune does not inherit, since its own examples teach how an output starts and ends."""


@dataclass(frozen=True)
class InferenceSpec:
    window: int
    """The longest sequence that the model has learnt to read."""
    directions: tuple[Direction, ...] = ()
    """A translator's: each that it was trained in."""
    template: Any = None
    """The chat template, as tokenizer_config.json holds it: a text, or a list of named ones."""
    stop_ids: tuple[int, ...] = ()
    """Any of these ends a text."""
    generation: Mapping[str, Any] = field(default_factory=dict)
    """How to search or sample, by the keys of Transformers' generation_config.json."""

    @property
    def only_direction(self) -> Direction:
        """Empty if there are several."""
        return self.directions[0] if len(self.directions) == 1 else Direction()

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> InferenceSpec:
        return cls(
            window=stored["window"],
            directions=tuple(map(Direction.of, stored["directions"])),
            template=stored["template"],
            stop_ids=tuple(stored["stop_ids"]),
            generation=stored["generation"],
        )


def template_of(vocabulary: Vocabulary) -> Any:
    return vocabulary.settings.get("chat_template")


def spec_for_run(
    config: Config, corpora: Sequence[Corpus], vocabulary: Vocabulary, origin: InferenceSpec | None
) -> InferenceSpec:
    """`vocabulary` is the run's, and `origin` describes the model that it starts or resumes from."""
    origin = origin or InferenceSpec(window=0, template=template_of(vocabulary))
    chats = [corpus for corpus in corpora if corpus.traits.has_masks or corpus.traits is PROMPTS]
    chats = [corpus for corpus in chats if template_of(corpus.vocabulary)]
    for other in chats[1:]:
        if template_of(other.vocabulary) != template_of(chats[0].vocabulary):
            raise InputError(f"{chats[0].path} and {other.path} have different chat templates, and a model keeps one")
    stop_ids = vocabulary.stop_ids.union(origin.stop_ids, ChatTemplate(chats[0].vocabulary).stop_ids if chats else ())
    longest = max((corpus.longest for corpus in corpora), default=0)
    if config.train.samples:
        longest = min(longest + config.train.max_new_tokens, config.model.context)
    return InferenceSpec(
        window=max(origin.window, config.data.window or 0, longest),
        directions=tuple(dict.fromkeys(corpus.direction for corpus in corpora if corpus.traits.translates)),
        template=template_of(chats[0].vocabulary) if chats else origin.template,
        stop_ids=tuple(sorted(stop_ids)),
        generation={key: value for key, value in origin.generation.items() if key not in OF_THE_OLD_TASK},
    )


def spec_of_old_run(config: Config, digests: Sequence[str], vocabulary: Vocabulary, run: Path) -> InferenceSpec:
    """For a checkpoint that stores none. What only its corpora say is known while they can be found."""
    trained_on = config.data.window or 0
    directions = []
    template = template_of(vocabulary)
    recorded = last_start(run).get("corpora", [])
    for number, (name, digest) in enumerate(zip(config.data.corpora, digests, strict=False)):
        corpus = corpus_among(whereabouts.candidates(name, run, recorded[number : number + 1]), digest)
        if corpus is None:
            continue
        with contextlib.suppress(InputError), contextlib.closing(corpus):
            if corpus.traits.translates:
                directions.append(corpus.direction)
            elif corpus.traits.has_masks:
                template = template_of(corpus.vocabulary)
    is_chat = template and not trained_on and not config.model.is_encoder_decoder
    return InferenceSpec(
        window=trained_on if trained_on and not config.train.init else max(trained_on, config.model.context),
        directions=tuple(dict.fromkeys(directions)),
        template=template,
        stop_ids=tuple(sorted(ChatTemplate(vocabulary, source=template).stop_ids if is_chat else vocabulary.stop_ids)),
    )
