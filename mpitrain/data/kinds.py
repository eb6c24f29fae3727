"""The kinds of corpus. One record says how each is read, stored, shown and batched."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from mpitrain.data import examples, preferences, prompts
from mpitrain.data.examples import Examples, StoredSplit


@dataclass(frozen=True)
class CorpusKind:
    name: str
    unit: str
    """What one example is called."""
    forms: tuple[tuple[str, ...], ...]
    """The sets of flags that can name its inputs."""
    column_counts: tuple[int, ...]
    columns: str
    """What `--columns` takes, in words."""
    max_length: int | None
    """The most tokens of an example, where no model sets a limit. None for a stream, which is cut to any window."""
    sides: tuple[str, ...]
    """The sequences that are stored for each example."""
    has_masks: bool
    """Whether the corpus marks the tokens that carry loss."""
    show: Callable[[StoredSplit], Iterator[dict[str, Any]]]
    training: Callable[[StoredSplit, int], Examples]
    validation: Callable[[StoredSplit, int], Examples]
    """Both take the window."""
    losses: tuple[str, ...] = ("cross-entropy", "distill")
    """The losses that suit it; the first is the default. One that no kind names suits where the cross-entropy does."""
    group: int = 1
    """The sequences that an example has in a batch."""

    @property
    def is_stream(self) -> bool:
        return self.max_length is None

    @property
    def holds_prompts(self) -> bool:
        """Whether the model is to write the rest of each example."""
        return self.training is prompts.Prompts

    @property
    def translates(self) -> bool:
        return self.sides[0] == "source"


PAIRS = CorpusKind(
    name="pairs",
    unit="pair",
    forms=(("source", "target"), ("pairs",)),
    column_counts=(2,),
    columns="two different names, as SOURCE,TARGET",
    max_length=256,
    sides=("source", "target"),
    has_masks=False,
    show=examples.shown_sides,
    training=examples.Pairs,
    validation=examples.Pairs,
)
TEXT = CorpusKind(
    name="text",
    unit="document",
    forms=(("text",), ("tokens",)),
    column_counts=(1,),
    columns="one name with --text",
    max_length=None,
    sides=("text",),
    has_masks=False,
    show=examples.shown_sides,
    training=examples.Text,
    validation=examples.ValidationText,
)
CHAT = CorpusKind(
    name="chat",
    unit="conversation",
    forms=(("chat",),),
    column_counts=(1, 2),
    columns="two different names, as PROMPT,ANSWER, or that of a list of messages",
    max_length=2048,
    sides=("text",),
    has_masks=True,
    show=examples.shown_conversations,
    training=examples.Conversations,
    validation=examples.Conversations,
)
PREFERENCES = CorpusKind(
    name="preferences",
    unit="pair",
    forms=(("preferences",),),
    column_counts=(2, 3),
    columns="different names, as PROMPT,CHOSEN,REJECTED, or CHOSEN,REJECTED where each has the prompt in it",
    max_length=2048,
    sides=("chosen", "rejected"),
    has_masks=True,
    show=preferences.shown_answers,
    training=preferences.AnswerPairs,
    validation=preferences.AnswerPairs,
    losses=("dpo", "ipo", "simpo", "cpo"),
    group=2,
)
TRANSLATION_PREFERENCES = replace(
    PREFERENCES,
    name="translation preferences",
    forms=(),
    max_length=PAIRS.max_length,
    sides=("source", "chosen", "rejected"),
    has_masks=False,
    show=preferences.shown_translations,
    training=preferences.TranslationPairs,
    validation=preferences.TranslationPairs,
)
PROMPTS = CorpusKind(
    name="prompts",
    unit="prompt",
    forms=(("prompts",),),
    column_counts=(1, 2),
    columns="the prompt's name, or two different names as PROMPT,ANSWER",
    max_length=2048,
    sides=("text",),
    has_masks=False,
    show=prompts.shown_prompts,
    training=prompts.Prompts,
    validation=prompts.Prompts,
    losses=("grpo",),
)
SOURCES = replace(PROMPTS, name="translation prompts", forms=(), max_length=PAIRS.max_length, sides=("source",))
FOR_TRANSLATORS = {PREFERENCES: TRANSLATION_PREFERENCES, PROMPTS: SOURCES}
"""What a kind becomes where --vocab names a translator."""
KINDS = {kind.name: kind for kind in (PAIRS, TEXT, CHAT, *FOR_TRANSLATORS, *FOR_TRANSLATORS.values())}
