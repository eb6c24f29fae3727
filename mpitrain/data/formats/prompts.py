"""A prompt for rewards, with its answer and all its other columns."""

import json
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from mpitrain.data.formats import columns, conversations
from mpitrain.data.formats.conversations import Conversation

PROMPT_KEYS = ("prompt", "prompts", "question", "problem", "instruction", "query", "input", "text", "source", "src")
ANSWER_KEYS = ("answer", "solution", "ground_truth", "target", "tgt", "reference", "completion", "response", "output")
"""The first of each that a record has is taken. Beside another key, a `source` says where the prompt is from."""
COLUMN = "column "
"""It begins the name of a part that only rewards read."""
SEPARATOR = "\t"
"""JSON escapes it, so the prompt can be compared without parsing."""


class PromptRecord(NamedTuple):
    prompt: str | Conversation
    answer: str | None
    columns: dict[str, Any]

    @property
    def text(self) -> str:
        """A conversation's is its last message."""
        return self.prompt if isinstance(self.prompt, str) else conversations.text_of(self.prompt["messages"][-1])

    def packed(self) -> str:
        return SEPARATOR.join(json.dumps(part, ensure_ascii=False, default=str) for part in self)

    @classmethod
    def unpacked(cls, text: str) -> "PromptRecord":
        return cls(*map(json.loads, text.split(SEPARATOR)))


def first_of(names: Sequence[str], keys: Sequence[str]) -> str | None:
    return next((key for key in keys if columns.named(names, [key])), None)


def choose(names: Sequence[str], wanted: Sequence[str] | None) -> dict[str, int] | None:
    """Where the parts of the prompt stand among these keys or columns, and then its answer and all the others."""
    key = wanted[0] if wanted else first_of(names, ["messages", "conversations", "conversation", *PROMPT_KEYS])
    is_list = not wanted and key not in PROMPT_KEYS
    parts = conversations.choose(names, None if is_list else [key], for_training=False) if key else None
    if parts is None:
        return None
    if key == "instruction" and (more := first_of(names, conversations.EXCHANGE["input"])):
        parts["input"] = (columns.named(names, [more]) or [])[0]
    others = ["" if index in parts.values() else name for index, name in enumerate(names)]
    if answer := wanted[1] if wanted and wanted[1:] else first_of(others, ANSWER_KEYS):
        if not (found := columns.named(names, [answer])):
            return None
        parts["reference"] = found[0]
    prompt = next(iter(parts.values()))
    return parts | {COLUMN + name: index for index, name in enumerate(names) if index != prompt and name.strip()}


def record_of(parts: dict[str, Any], ignored: Sequence[str]) -> PromptRecord:
    """A conversation that ends in the assistant's message has that for its answer, unless a column has another."""
    others = {name.removeprefix(COLUMN): parts.pop(name) for name in list(parts) if name.startswith(COLUMN)}
    answer = conversations.from_cell(parts.pop("reference", None))
    if "prompt" in parts:
        parts["prompt"] = conversations.from_cell(parts["prompt"])
    prompt = parts.get("prompt") or ""
    if not isinstance(prompt, str) or any(value for part, value in parts.items() if part != "prompt"):
        prompt = conversations.conversation(parts, for_training=False, ignored=ignored)
        messages = prompt["messages"]
        if messages and messages[-1]["role"] == "assistant":
            last = conversations.text_of(messages.pop())
            answer = last if answer is None else answer
        prompt = prompt if messages else ""
    return PromptRecord(prompt, answer_text(answer), others)


def answer_text(answer: Any) -> str | None:
    """From text, a number, or the assistant's messages. Any other structure is for a user's reward."""
    if isinstance(answer, list) and answer and isinstance(answer[-1], dict):
        answer = answer[-1].get("content")
    is_missing = answer is None or (isinstance(answer, float) and math.isnan(answer))  # pandas writes a gap as NaN.
    if is_missing or isinstance(answer, list | dict):
        return None
    return str(answer) if str(answer).strip() else None
