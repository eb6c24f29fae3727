"""Which tokens of a rendered conversation carry loss: all that the model would write in the assistant's turns."""

import bisect
import contextlib
import operator
from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np

from mpitrain.data.characters import shared_length
from mpitrain.data.chat.tracing import Trace
from mpitrain.data.vocabulary.huggingface import Offsets
from mpitrain.errors import InputError

START, STOP = operator.itemgetter(0), operator.itemgetter(1)


class Tokenised(NamedTuple):
    text: str
    ids: list[int]
    offsets: Offsets

    def ending_after(self, character: int) -> int:
        """The first token that reaches past this many characters."""
        return bisect.bisect_right(self.offsets, character, key=STOP)

    def starting_before(self, character: int) -> int:
        """How many tokens start within this many characters."""
        return bisect.bisect_left(self.offsets, character, key=START)

    def next_visible(self, character: int) -> int | None:
        """The first token that has more than white space from this character on."""
        for index in range(self.ending_after(character), len(self.ids)):
            start, stop = self.offsets[index]
            if self.text[max(start, character) : stop].strip():
                return index
        return None


class Answers:
    """A turn starts where the prompt for it would end, and stops with the token that would close it if it were last.

    Each of these takes a rendering of the conversation so far. The text between two passages is mostly the same from
    turn to turn, so one rendering serves all turns that share it, and the time is linear in turns.
    """

    def __init__(self, trace: Trace, tokens: Tokenised, stop_ids: Collection[int], whole_ids: Collection[int]) -> None:
        """`whole_ids` are the special tokens and symbols."""
        self.trace = trace
        self.tokens = tokens
        self.stop_ids = stop_ids
        self.whole_ids = whole_ids
        self.tags = list(trace.places)
        self.places = [*trace.places.values(), len(trace.text)]
        self.messages = [trace.passages[number // 2].message for number in self.tags]
        self._shared: dict[tuple[str, bool], int] = {}

    def mask(self, trained: Collection[int], by_blocks: bool) -> np.ndarray:
        """Bool [tokens], for these messages. `by_blocks` leaves their extent to the template's `generation` blocks."""
        mask = np.zeros(len(self.tokens.ids), bool)
        for first, stop in self._blocks(trained) if by_blocks else self._turns(trained):
            mask[first:stop] = True
        for start, stop in self._masked_parts():
            mask[self.tokens.ending_after(start) : self.tokens.starting_before(stop)] = False
        mask[:1] = False  # Nothing comes before it to predict it from.
        return mask

    def _blocks(self, trained: Collection[int]) -> Iterator[tuple[int, int]]:
        messages = self.trace.conversation["messages"]
        for start, stop in zip(self.trace.blocks[::2], self.trace.blocks[1::2], strict=False):
            last = bisect.bisect_left(self.places, stop, hi=len(self.tags)) - 1
            # A block with no passage closes the answer before it, or else opens the next.
            near = [index for index in self.messages[max(last, 0) : last + 3] if messages[index]["role"] == "assistant"]
            if near and near[0] in trained:
                yield self.tokens.ending_after(start), self.tokens.starting_before(stop)

    def _turns(self, trained: Collection[int]) -> Iterator[tuple[int, int]]:
        extents: dict[int, list[int]] = {}
        for index, message in enumerate(self.messages):
            if message in trained:
                extents.setdefault(message, [index, index])[1] = index
        for message, (first, last) in extents.items():
            yield self.tokens.ending_after(self._start(message, first)), self._stop(message, last)

    def _start(self, message: int, first: int) -> int:
        """The character at which the prompt for this message ends. `first` indexes its first tag."""
        before = self.places[first - 1] if first else 0
        gap = self.trace.text[before : self.places[first]]
        return before + self._shared_with(gap, self.tags[first - 1] if first else None, message, as_prompt=True)

    def _stop(self, message: int, last: int) -> int:
        """One past the token that closes this message. `last` indexes its last tag."""
        tokens, after = self.tokens, self.places[last]
        first = tokens.next_visible(after)
        if first is None:
            return tokens.starting_before(after)
        if tokens.ids[first] in self.stop_ids:
            return first + 1
        gap = self.trace.text[after : self.places[last + 1]]
        closing = gap[: self._shared_with(gap, self.tags[last], message + 1, as_prompt=False)].rstrip()
        stop = tokens.starting_before(after + len(closing))
        whole = [index for index in range(first, max(stop, first + 1)) if tokens.ids[index] in self.whole_ids]
        ends = [index for index in whole if tokens.ids[index] in self.stop_ids] or whole[-1:]
        return ends[0] + 1 if ends else stop

    def _shared_with(self, gap: str, tag: int | None, messages: int, as_prompt: bool) -> int:
        """How much of the text after a tag stays when the conversation is cut after so many messages."""
        if not as_prompt and messages == len(self.trace.conversation["messages"]):
            return len(gap)
        if (gap, as_prompt) not in self._shared:
            found = None
            with contextlib.suppress(InputError):  # A template may refuse a part of what it takes whole.
                found = self.trace.text_after(tag, messages, as_prompt)
            unknown = len(gap) if as_prompt else 0
            self._shared[gap, as_prompt] = unknown if found is None else shared_length(gap, found)
        return self._shared[gap, as_prompt]

    def _masked_parts(self) -> Iterator[tuple[int, int]]:
        text, places = self.trace.text, self.trace.places
        for number, passage in enumerate(self.trace.passages):
            if passage.is_masked and 2 * number in places and 2 * number + 1 in places:
                start, stop = places[2 * number], places[2 * number + 1]
                before, _, after = passage.text.partition(passage.text.strip())
                yield (
                    start - len(before) if text.endswith(before, 0, start) else start,
                    stop + len(after) if text.startswith(after, stop) else stop,
                )
