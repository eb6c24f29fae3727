"""Tokenises prompts as `generate` and `translate` would, and keeps each one's record for the rewards."""

import itertools
from dataclasses import asdict
from functools import cached_property

import numpy as np

from mpitrain.data.characters import Characters
from mpitrain.data.chat import ChatTemplate
from mpitrain.data.direction import Direction, Framing
from mpitrain.data.formats.base import one_line
from mpitrain.data.formats.prompts import PromptRecord
from mpitrain.data.prepare.blocks import Records
from mpitrain.data.prepare.encoding import Encoded, Encoder, running
from mpitrain.data.prepare.options import Options
from mpitrain.data.prepare.pool import WorkerPool
from mpitrain.data.vocabulary import Vocabulary
from mpitrain.errors import InputError


class PromptEncoder(Encoder):
    reasons = ("empty", "too_long", "duplicate", "in_validation")

    def __init__(self, pool: WorkerPool, vocabulary: Vocabulary, options: Options, context: int | None) -> None:
        super().__init__(pool, vocabulary, options, context)
        self.frames = [((), ())]
        self.began = pool.began

    def datasets(self, split: str) -> dict[str, type]:
        return super().datasets(split) | {f"{split}/records": np.uint8, f"{split}/record_offsets": np.int64}

    @cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self.vocabulary, now=self.began)

    def tokens_of(self, record: PromptRecord) -> list[int]:
        vocabulary, prompt = self.vocabulary, record.prompt
        if not isinstance(prompt, str):
            return self.template.encode_prompt(prompt)
        if not vocabulary.settings.get("chat_template"):
            return [vocabulary.start_id] * (vocabulary.start_id != vocabulary.end_id) + vocabulary.encode([prompt])[0]
        if self.template.literal.spelling.match(prompt):
            raise InputError("it has been through a chat template already. Give the bare text, or messages.")
        return self.template.encode_prompt([{"role": "user", "content": prompt}])

    def encode(self, records: Records, split: str) -> Encoded:
        prompts = list(map(PromptRecord.unpacked, records.texts))
        self.checks.note_losses(records, Characters([prompt.text for prompt in prompts]))
        sequences = []
        for index, prompt in enumerate(prompts):
            try:
                sequences.append(self.tokens_of(prompt))
            except InputError as error:
                raise InputError(f"{records.place(index)}: {error}") from None
        lengths = np.array(list(map(len, sequences)), np.int64)
        records.drop("empty", lengths == 0)
        lengths = lengths[lengths > 0]
        assert self.options.max_length is not None
        kept = lengths <= self.options.max_length
        records.drop_long(~kept)
        lengths = lengths[kept]
        tokens = itertools.chain.from_iterable(itertools.compress(filter(None, sequences), kept))
        packed = [text.encode() for text in records.texts]
        return Encoded(
            lengths=lengths[:, None],
            longest=int(lengths.max(initial=0)),
            target_tokens=0,
            values={
                f"{split}/tokens": np.fromiter(tokens, self.token_type),
                f"{split}/records": np.frombuffer(b"".join(packed), np.uint8),
            },
            counts={
                f"{split}/offsets": running(lengths),
                f"{split}/record_offsets": running(np.fromiter(map(len, packed), np.int64)),
            },
        )


class SourceEncoder(PromptEncoder):
    """A translator's prompt is its source."""

    def __init__(self, pool: WorkerPool, vocabulary: Vocabulary, options: Options, context: int | None) -> None:
        super().__init__(pool, vocabulary, options, context)
        self.direction = Direction.of(asdict(options)).checked(vocabulary)
        self.framing = Framing(vocabulary, self.direction)
        self.start_id = self.framing.start_id
        self.frames = [(self.framing.source_start, self.framing.source_end)]

    def tokens_of(self, record: PromptRecord) -> list[int]:
        if not isinstance(record.prompt, str):
            raise InputError("a translator's prompt is text, not a conversation. Give --columns SOURCE,REFERENCE.")
        (ids,) = self.vocabulary.encode([self.direction.prefix + one_line(record.prompt).strip()])
        for side, flag in self.framing.lacking:
            if side or self.framing.language_ids.isdisjoint(ids[:1]):
                raise InputError(f"this model needs to be told the language: give {flag}")
        return self.framing.source(ids)
