"""What a command wants of a file, and what every format does to give it."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from mpitrain.data.formats import columns, conversations, ids, preferences, prompts
from mpitrain.data.formats.files import InputFile
from mpitrain.data.formats.limits import LINE_LIMIT, RECORD_LIMIT, too_long
from mpitrain.data.tally import Tally, excerpt
from mpitrain.errors import InputError

PAIR = ("source", "target")
LINE_BREAKS = "texts whose line breaks became spaces"
Columns = str | Sequence[str] | None
Record = list[Any]
"""The text of each wanted side, or nothing for a line or row that is no record.

A conversation is one side, in JSON, and so is a preference. A prompt is one side, as text or as a conversation.
"""


def split_columns(given: Columns) -> tuple[str, ...] | None:
    names = given.split(",") if isinstance(given, str) else given
    return None if names is None else tuple(str(name).strip() for name in names)


@dataclass(frozen=True)
class Wanted:
    role: str
    """One of source, target, pairs, text, tokens, chat, preferences, prompts (with their other columns) and prompt."""
    columns: tuple[str, ...] | None = None
    ignored: tuple[str, ...] = ()
    """Keys of records and messages, and roles, that a conversation is to lose."""

    @cached_property
    def converses(self) -> bool:
        """Whether a record may be a conversation."""
        return self.role in ("chat", "preferences", "prompts", "prompt")

    @cached_property
    def has_parts(self) -> bool:
        """Whether a record has several, so that no plain text can hold it."""
        return self.role in ("pairs", "chat", "preferences")

    @cached_property
    def parts(self) -> Sequence[str]:
        """What each of the columns that are named holds."""
        reader = {"chat": conversations, "preferences": preferences}.get(self.role)
        return reader.parts_named(self.names or ()) if reader else self.sides

    @cached_property
    def sides(self) -> tuple[str, ...]:
        return PAIR if self.role == "pairs" else (self.role,)

    @cached_property
    def sentences(self) -> bool:
        """Whether each text is one line, as for translation."""
        return self.sides[0] in PAIR

    @cached_property
    def limit(self) -> int:
        return LINE_LIMIT if self.sentences else RECORD_LIMIT

    @cached_property
    def names(self) -> tuple[str, ...] | None:
        """Those of the columns that hold the wanted sides."""
        if self.columns and len(self.columns) == 2 and self.role in PAIR:
            return (self.columns[PAIR.index(self.role)],)
        return self.columns

    @property
    def fix(self) -> str:
        flags = {"chat": "PROMPT,ANSWER", "prompts": "PROMPT,ANSWER", "preferences": "PROMPT,CHOSEN,REJECTED"}
        flag = flags.get(self.role, "NAME")
        return f"Say which with --columns {'SOURCE,TARGET' if self.sentences else flag}"

    @property
    def in_words(self) -> str:
        words = {"chat": "conversation", "prompts": "prompt", "preferences": "chosen and the rejected answer"}
        return words.get(self.role, " and the ".join(self.sides))

    def choose(self, names: Sequence[str]) -> dict[str, int] | None:
        """Where each wanted part stands among these keys or columns, going by their names alone."""
        if self.converses:
            heeded = ["" if name in self.ignored else name for name in names]
            if self.role == "preferences":
                return preferences.choose(heeded, self.columns)
            if self.role == "prompts":
                return prompts.choose(heeded, self.columns)
            return conversations.choose(heeded, self.columns, for_training=self.role == "chat")
        if self.role == "tokens":
            places = [found[0] for key in self.names or ids.KEYS if (found := columns.named(names, [key]))]
            masks = {key: names.index(key) for key in ids.MASK_KEYS if key in names}
            return {"tokens": places[0]} | masks if places else None
        if self.names:
            found = columns.named(names, self.names)
        else:
            found = columns.by_role(names, self.sides)
            if found is None and len(self.sides) == 1 and not columns.labels(names):
                found = columns.by_role(names, ["text"])
        return None if found is None else dict(zip(self.sides, found, strict=True))


class Format(ABC):
    """How one file is read. It holds no open file, so that it can be sent to other ranks."""

    unit = "line"
    """What a place in the file is counted in."""
    has_columns = True
    description = ""
    """What is taken from the file. Some formats know it only when they have given a record."""
    column_names: Sequence[str] = ()
    """The names of source and target, if the file itself decided which is which."""

    def __init__(self, name: str, wanted: Wanted) -> None:
        self.name = name
        self.wanted = wanted

    @abstractmethod
    def read(self, file: InputFile, tally: Tally) -> Iterator[Record]:
        """Whatever is changed or passed over is added to `tally`."""

    def read_records(self, file: InputFile, tally: Tally) -> Iterator[Record]:
        """As `read`, but what is no record is counted and left out."""
        count = 0
        for record in self.read(file, tally):
            if record:
                count += 1
                yield record
            else:
                tally.add("rows that hold no whole record, passed over", f"{self.name}, after record {count}")

    def place(self, number: int) -> str:
        return f"{self.name}, {self.unit} {number}"

    def refuse(self, number: int, problem: str) -> InputError:
        return InputError(f"{self.place(number)}: {problem}")

    def record(self, parts: Sequence[str], values: list[Any], number: int, tally: Tally) -> Record:
        """The record that the values of these parts make."""
        if self.wanted.role == "tokens":
            try:
                return [ids.document(dict(zip(parts, values, strict=True)))]
            except InputError as error:
                raise self.refuse(number, str(error)) from None
        if self.wanted.role == "preferences":
            return [self._preference(dict(zip(parts, values, strict=True)), number, tally)]
        if self.wanted.role == "prompts":
            return [self._prompt(dict(zip(parts, values, strict=True)), number, tally)]
        if self.wanted.converses:
            is_plain = list(parts[:1]) == ["prompt"] and not isinstance(values[0], list) and not any(values[1:])
            if self.wanted.role == "chat" or not is_plain:
                return [self._conversation(dict(zip(parts, values, strict=True)), number, tally)]
            parts, values = parts[:1], values[:1]
        if are_clean(values, self.wanted.limit):
            return values
        return [self._text(value, part, number, tally) for part, value in zip(parts, values, strict=True)]

    def _text(self, value: Any, part: str, number: int, tally: Tally) -> str:
        if value is None:
            return ""
        if not isinstance(value, str):
            raise self.refuse(number, f"the {part} is not a string, but {excerpt(str(value))}")
        if len(value) > self.wanted.limit:
            raise too_long(self.place(number), self.wanted.limit)
        try:
            value.encode()
        except UnicodeEncodeError:
            raise self.refuse(number, f"the {part} holds half of a surrogate pair. Take that escape out.") from None
        value = value.replace("\ufeff", "")
        if self.wanted.sentences and "\n" in value:
            first_break = value.index("\n")
            tally.add(LINE_BREAKS, f"{self.place(number)}: {excerpt(value, first_break)}")
            return one_line(value)
        return value

    def _preference(self, parts: dict[str, Any], number: int, tally: Tally) -> str:
        try:
            found = preferences.cleaned(parts)
        except InputError as error:
            raise self.refuse(number, str(error)) from None
        return self._text(found and json.dumps(found, ensure_ascii=False, default=str), "record", number, tally)

    def _prompt(self, parts: dict[str, Any], number: int, tally: Tally) -> str:
        try:
            found = prompts.record_of(parts, self.wanted.ignored)
        except InputError as error:
            raise self.refuse(number, str(error)) from None
        return self._text(found.packed(), "record", number, tally) if found.text.strip() else ""

    def _conversation(self, parts: dict[str, Any], number: int, tally: Tally) -> str | conversations.Conversation:
        for_training = self.wanted.role == "chat"
        try:
            found = conversations.conversation(parts, for_training, self.wanted.ignored)
        except InputError as error:
            raise self.refuse(number, str(error)) from None
        encoded = self._text(json.dumps(found, ensure_ascii=False, default=str), "conversation", number, tally)
        messages = found["messages"]
        if for_training:
            asks = any(one["content"].strip() for one in messages if one["role"] != "assistant")
            return encoded if asks else ""
        if messages and messages[-1]["role"] == "assistant":
            example = f"{self.place(number)}: {excerpt(messages.pop()['content'])}"
            tally.add("prompts that ended in the assistant's answer, which was left out", example)
        if not messages:
            raise self.refuse(number, "there is no message to answer")
        return json.loads(json.dumps(found, default=str))

    def describe(self, kind: str, names: Sequence[str], taken: Iterable[int]) -> str:
        """Such as "keys 'input' and 'output'; left out 'id'"."""
        taken = list(dict.fromkeys(taken))
        left = [name for index, name in enumerate(names) if index not in taken and name.strip()]
        words = f"{kind}{'s' if taken[1:] else ''} {columns.listed([names[index] for index in taken])}"
        if left:
            words += f"; left out {columns.listed(left, ', ')}"
        if self.wanted.sides[0] == "source" and not self.wanted.columns and columns.named(left, ["instruction"]):
            raise InputError(
                f"{self.name}: its instruction would be left out of the source. --chat reads instructions; "
                "for pairs, join it to the input, or choose with --columns SOURCE,TARGET."
            )
        return words


class LineFormat(Format):
    """A format of lines. If each holds one record, ranks can parse different parts of one file."""

    record_a_line = True
    first_line = 1
    """That of the first record. `parse` gives nothing for the lines above it."""

    def read(self, file: InputFile, tally: Tally) -> Iterator[Record]:
        return self.parse(file.lines(self.wanted.limit), 1, tally)

    @abstractmethod
    def parse(self, lines: Iterable[str], first_line: int, tally: Tally) -> Iterator[Record]:
        """With `record_a_line`, one result for each line."""


class ObjectFormat(Format):
    """A format whose records have named keys, flat or in Hugging Face's `translation` objects."""

    title: str
    key_word = "key"

    def __init__(self, name: str, wanted: Wanted) -> None:
        super().__init__(name, wanted)
        self._choices: dict[tuple[str, ...], tuple[list[str], list[str]]] = {}
        self._usual_keys: list[str] = []

    def pick(self, found: Any, number: int, tally: Tally) -> Record:
        if not isinstance(found, dict):
            found = self._as_object(found, number)
        parts, keys = self._choices.get(tuple(found)) or self.choose(list(found), number, found)
        if not parts:
            return self._pick_nested(found[keys[0]], number, tally)
        if keys != self._usual_keys and not self.wanted.converses:
            tally.add("records read from other keys than the first", f"{self.place(number)}: {columns.listed(keys)}")
        return self.record(parts, [found[key] for key in keys], number, tally)

    def _pick_nested(self, found: Any, number: int, tally: Tally) -> Record:
        if found is None:
            return [""] * len(self.wanted.sides)
        if not isinstance(found, dict):
            raise self.refuse(number, f"the translation is not an object with keys, but {excerpt(str(found))}")
        return self.pick(found, number, tally)

    def _as_object(self, found: Any, number: int) -> dict[str, Any]:
        role = self.wanted.role
        if role == "tokens":
            return {(self.wanted.names or ids.KEYS)[0]: found}
        if isinstance(found, str) and not self.wanted.has_parts:
            return {(self.wanted.names or self.wanted.sides)[0]: found}
        if isinstance(found, list) and self.wanted.converses:
            return {"messages": found}
        raise self.refuse(number, f"not an object with keys, but {excerpt(str(found))}")

    def choose(self, names: list[str], number: int, values: dict[str, Any]) -> tuple[list[str], list[str]]:
        """The wanted parts and the key of each; or no parts, and the key of the object that holds them."""
        nested = [name for name in names if name.lower() == "translation" and isinstance(values[name], dict)]
        if nested:
            parts, keys = [], nested[:1]
        elif (chosen := self.wanted.choose(names)) is None:
            raise self._cannot_choose(names, number, values)
        else:
            parts, keys = list(chosen), [names[index] for index in chosen.values()]
            if not self._usual_keys:
                self._usual_keys = keys
                self.description = f"{self.title}, {self.describe(self.key_word, names, chosen.values())}"
        if len(self._choices) < 1000:  # Keys that differ in every record must not fill the memory.
            self._choices[tuple(names)] = parts, keys
        return parts, keys

    def _cannot_choose(self, names: list[str], number: int, values: dict[str, Any]) -> InputError:
        # Keys have no order, so two languages do not say which is the source.
        problem = f"cannot tell which {self.key_word} is the {self.wanted.in_words}"
        if self.wanted.names:
            problem = f"no {self.key_word} for each of {columns.listed(self.wanted.names)}"
        fix = self.wanted.fix
        if self.wanted.role != "preferences" and preferences.choose(names, None):
            fix = f"Give preferences to --preferences. Otherwise {fix[0].lower()}{fix[1:]}"
        if lists := [name for name in names if isinstance(values[name], list)]:
            fix += f"; or if the records lie in {lists[0][:30]!r}, take them out with `jq -c '.KEY[]'`"
        return self.refuse(number, f"{problem} (it has {columns.listed(names, ', ') or 'none'}). {fix}.")


def are_clean(values: list[Any], limit: int) -> bool:
    """A quick test that most records pass: short strings with no line break, byte-order mark or surrogate."""
    try:
        joined = "".join(values)
        joined.encode()
    except (TypeError, UnicodeEncodeError):
        return False
    return len(joined) <= limit and "\n" not in joined and "\ufeff" not in joined


def one_line(text: str) -> str:
    """Each run of white space that holds a line break becomes one space."""
    return re.sub(r"\s+", lambda run: " " if "\n" in run[0] else run[0], text) if "\n" in text else text
