"""Tokenises preferences. A pair is kept or dropped whole."""

import itertools
import json
import operator
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from mpitrain.data.characters import Characters
from mpitrain.data.chat import ChatExample, ChatTemplate
from mpitrain.data.formats import preferences
from mpitrain.data.formats.base import one_line
from mpitrain.data.formats.conversations import answers_of
from mpitrain.data.formats.preferences import ANSWERS, Parts
from mpitrain.data.prepare.blocks import Records
from mpitrain.data.prepare.encoding import ChatEncoder, Encoded, Encoder, PairEncoder, prefixed, running
from mpitrain.data.prepare.options import Options
from mpitrain.data.prepare.pool import WorkerPool
from mpitrain.data.vocabulary import Vocabulary
from mpitrain.errors import InputError

REASONS = ("empty", "too_long", "no_answer", "equal_answers", "duplicate", "in_validation")


def unequal(records: Records) -> list[Parts]:
    """Drops the pairs whose answers are the same, which teach nothing."""
    pairs = list(map(json.loads, records.texts))
    are_equal = np.array([pair["chosen"] == pair["rejected"] for pair in pairs], bool)
    records.drop("equal_answers", are_equal)
    return list(itertools.compress(pairs, ~are_equal))


def plain_prompt(pair: Parts, reader: str) -> str:
    """For a reader that has no template to place the other parts."""
    if others := sorted(pair.keys() - {"prompt", "input", *ANSWERS}):
        raise InputError(f"{reader} has no place for the {others[0]}. Leave it out with --ignore-keys KEY.")
    return "\n".join(pair[part] for part in ("prompt", "input") if part in pair)


class PreferenceEncoder(ChatEncoder):
    """Text with a prompt goes through the chat template too, if there is one: that is how the model will be asked."""

    reasons = REASONS

    def __init__(self, pool: WorkerPool, vocabulary: Vocabulary, options: Options, context: int | None) -> None:
        Encoder.__init__(self, pool, vocabulary, options, context)
        self.frames = [((), ())] * 2
        self.began = pool.began

    @cached_property
    def template(self) -> ChatTemplate:  # type: ignore[override]
        return ChatTemplate(self.vocabulary, now=self.began)

    def encode(self, records: Records, split: str) -> Encoded:
        pairs = unequal(records)
        found = []
        for index, pair in enumerate(pairs):
            try:
                found.append(self._answers(records, index, pair))
            except InputError as error:
                raise InputError(f"{records.place(index)}: {error}") from None
        said = [" ".join(map(str, pair.values())) for pair in pairs]
        self.checks.note_losses(records, Characters(said))
        records.drop("no_answer", np.array([answers == [] for answers in found], bool))
        records.drop_long(np.array([answers is None for answers in found if answers != []], bool))
        return self.packed([answer for answers in found for answer in answers or ()], split)

    def _answers(self, records: Records, index: int, pair: Parts) -> list[ChatExample] | None:
        """None if one is too long, and no examples if one has no answer."""
        limit = self.options.max_length
        assert limit is not None
        is_text = preferences.is_text(pair)
        if is_text and not ("prompt" in pair and self.vocabulary.settings.get("chat_template")):
            answers = self._of_text(pair)
            return answers if max(len(answer.ids) for answer in answers) <= limit else None
        if is_text and self.template.literal.spelling.match(pair["prompt"]):
            raise InputError("its prompt has been through a chat template already. Give the bare text, or messages.")
        conversations = preferences.as_conversations(pair, self.options.ignore_keys or ())
        if not all(map(answers_of, conversations)):
            return []
        chosen, rejected = (self.template.examples_of(one, limit, records.noter(index)) for one in conversations)
        if chosen is None or rejected is None:
            return None
        if len(chosen + rejected) > 2:
            raise InputError("an answer has several turns, and this chat template writes only the last one whole")
        return chosen + rejected

    def _of_text(self, pair: Parts) -> list[ChatExample]:
        vocabulary = self.vocabulary
        prompt, *answers = vocabulary.encode([plain_prompt(pair, "plain text"), *map(pair.__getitem__, ANSWERS)])
        if "prompt" not in pair:
            prompt = answers[0][: sum(itertools.takewhile(bool, map(operator.eq, *answers)))]
            answers = [ids[len(prompt) :] for ids in answers]
        if not prompt:
            raise InputError(
                "it has no prompt, and its answers begin differently. Give --columns PROMPT,CHOSEN,REJECTED."
            )
        if vocabulary.start_id != vocabulary.end_id:  # It begins as a prompt will.
            prompt = [vocabulary.start_id, *prompt]
        sequences = ([*prompt, *ids, vocabulary.end_id] for ids in answers)
        return [ChatExample(ids, np.arange(len(ids)) >= len(prompt)) for ids in sequences]


class TranslationPreferenceEncoder(PairEncoder):
    reasons = REASONS

    def __init__(self, pool: WorkerPool, vocabulary: Vocabulary, options: Options, context: int | None) -> None:
        super().__init__(pool, vocabulary, options, context)
        self.frames = [*self.frames, self.frames[-1]]

    def encode(self, records: Records, split: str) -> Encoded:
        texts = [self._sides(pair, records.place(index)) for index, pair in enumerate(unequal(records))]
        self.checks.note_losses(records, Characters([" ".join(sides) for sides in texts]))
        as_pairs = [text for source, chosen, rejected in texts for text in (source, chosen, source, rejected)]
        as_pairs = prefixed(as_pairs, self.direction.prefix, self.direction.target_prefix)
        ids = self.vocabulary.encode_pairs(as_pairs, self.threads)
        triples = list(zip(ids[::4], ids[1::4], ids[3::4], strict=True))
        lengths = np.array([list(map(len, triple)) for triple in triples], np.int64).reshape(-1, 3)
        kept = (lengths <= self.limits(split)).min(axis=1)
        records.drop_long(~kept)
        sequences = []
        for index, (source, *answers) in enumerate(itertools.compress(triples, kept)):
            for answer in answers:
                self.check_languages((source, answer), [records.place(index)] * 2)
            sequences += [self.framing.source(source), *map(self.framing.labels, answers)]
        rows = np.array(list(map(len, sequences)), np.int64).reshape(-1, 3)
        encoded = Encoded(
            lengths=lengths[kept],
            longest=int(rows.max(initial=0)),
            target_tokens=int(rows[:, 1:].sum()),
            values={f"{split}/tokens": np.fromiter(itertools.chain.from_iterable(sequences), self.token_type)},
            counts={f"{split}/offsets": running(rows)},
        )
        if split == "valid":  # BLEU is against the chosen translation.
            self.add_texts(encoded, [text for sides in itertools.compress(texts, kept) for text in sides[:2]])
        return encoded

    def _sides(self, pair: Parts, place: str) -> Sequence[str]:
        if not (preferences.is_text(pair) and "prompt" in pair):
            raise InputError(f"{place}: a translator needs three texts. Give --columns SOURCE,CHOSEN,REJECTED.")
        source = plain_prompt(pair, f"{place}: a translator")
        return [one_line(text).strip() for text in (source, *map(pair.__getitem__, ANSWERS))]
