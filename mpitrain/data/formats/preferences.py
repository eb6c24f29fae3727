"""Records of a prompt with a chosen and a rejected answer: as text or messages, with the prompt apart or in both."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from mpitrain.data.formats import columns, conversations
from mpitrain.data.formats.conversations import PREFERENCE, SETTING, Conversation
from mpitrain.errors import InputError

ANSWERS = ("chosen", "rejected")
PROMPTS = ("prompt", "question", "instruction", "input", "query", "conversations", "messages", "source")
"""The first of these keys that a record has holds its prompt. Beside another, a `source` says where it is from."""
BESIDE_THE_PROMPT = SETTING | {part: conversations.EXCHANGE[part] for part in ("input", "history")}
Parts = Mapping[str, Any]


def parts_named(wanted: Sequence[str]) -> list[str]:
    """What `--columns` names."""
    return ["prompt", *ANSWERS][-len(wanted) :]


def choose(names: Sequence[str], wanted: Sequence[str] | None) -> dict[str, int] | None:
    """Where each part stands among these keys or columns."""

    def first_of(keys: Sequence[str]) -> list[int]:
        return next(filter(None, (columns.named(names, [key]) for key in keys)), [])

    if wanted:
        places = columns.named(names, wanted) or []
    else:
        sides = [match[2].lower() if (match := PREFERENCE.fullmatch(name)) else "" for name in names]
        answers = columns.named(names, ANSWERS) or columns.named(sides, ANSWERS)
        places = first_of(PROMPTS) + answers if answers else []
    if not places:
        return None
    parts = dict(zip(["prompt", *ANSWERS][-len(places) :], places, strict=True))
    for part, keys in (SETTING if wanted else BESIDE_THE_PROMPT).items():
        if (found := first_of(keys)) and found[0] not in parts.values():
            parts[part] = found[0]
    return parts


def cleaned(parts: Parts) -> dict[str, Any] | None:
    """Without what is blank, and with the messages that a table holds as JSON parsed. None if it is no whole record."""
    found = {part: conversations.from_cell(value) for part, value in parts.items() if _is_filled(value)}
    for part in found.keys() & {"prompt", *ANSWERS}:
        if not isinstance(found[part], str | list | dict):
            raise InputError(f"the {part} is neither text nor messages, but {str(found[part])[:30]}")
    needed = ANSWERS if "prompt" not in parts or _is_dialogue(found.get("chosen")) else ("prompt", *ANSWERS)
    return found if found.keys() >= set(needed) else None


def is_text(parts: Parts) -> bool:
    return all(isinstance(parts.get(part, ""), str) for part in ("prompt", *ANSWERS))


def as_conversations(parts: Parts, ignored: Collection[str]) -> list[Conversation]:
    """The chosen and the rejected one. The turns that they share carry no loss."""
    setting = {part: value for part, value in parts.items() if part not in ANSWERS}
    forms = ({"messages" if _is_dialogue(parts[side]) else "answer": parts[side]} for side in ANSWERS)
    chosen, rejected = (conversations.conversation(setting | form, ignored=ignored) for form in forms)
    for one, other in zip(chosen["messages"], rejected["messages"], strict=False):
        if one != other:
            if not one["role"] == other["role"] == "assistant":
                raise InputError("the chosen and the rejected conversation differ before the assistant's answer")
            break
        if one["role"] == "assistant":
            one["weight"] = other["weight"] = 0
    return [chosen, rejected]


def _is_filled(value: Any) -> bool:
    return bool(value.strip()) if isinstance(value, str) else value not in (None, [], {})


def _is_dialogue(answer: Any) -> bool:
    """Whether it begins with its own prompt."""
    return isinstance(answer, list) and conversations.role_of(answer[0]) in ("system", "developer", "user")
