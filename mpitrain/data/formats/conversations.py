"""Conversations in the forms in which they are published, as the `messages` that a chat template takes."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from mpitrain.data.formats import columns
from mpitrain.errors import InputError

Message = dict[str, Any]
ROLES = {
    "system": "system",
    "developer": "developer",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "model": "assistant",
    "tool": "tool",
    "observation": "tool",
    "ipython": "ipython",
}
FORMS = (
    {"messages": "messages"},
    {"messages": "conversations"},
    {"messages": "conversation"},
    {"prompt": "instruction", "answer": "output"},
    {"prompt": "instruction", "answer": "response"},
    {"prompt": "prompt", "answer": "completion"},
    {"prompt": "prompt", "answer": "response"},
    {"prompt": "question", "answer": "answer"},
)
"""From each part of a conversation to the key that holds it. The first form that a record has is taken."""
OPTIONAL = {"system": "system", "tools": "tools"}
ALPACA_OPTIONAL = {"input": "input", "history": "history"}


def choose(names: Sequence[str], wanted: Sequence[str] | None) -> dict[str, int] | None:
    """Where each part of a conversation stands among these keys or columns."""
    for form in [dict(zip(parts_named(wanted), wanted, strict=True))] if wanted else FORMS:
        if not (found := columns.named(names, list(form.values()))):
            continue
        parts = dict(zip(form, found, strict=True))
        is_alpaca = not wanted and form.get("prompt") == "instruction"
        for part, key in (OPTIONAL | ALPACA_OPTIONAL if is_alpaca else OPTIONAL).items():
            if (found := columns.named(names, [key])) and found[0] not in parts.values():
                parts[part] = found[0]
        return parts
    return None


def parts_named(wanted: Sequence[str]) -> list[str]:
    """What `--columns` names: a prompt and its answer, or a list of messages."""
    return ["prompt", "answer"] if len(wanted) == 2 else ["messages"]


def conversation(parts: Mapping[str, Any]) -> dict[str, Any]:
    """Its `messages` and `tools`. The caller adds the place to an error."""
    if "messages" in parts:
        messages = as_messages(parts["messages"])
    else:
        prompt = parts["prompt"]
        if more := _text(parts.get("input"), "the input"):
            prompt = f"{_text(prompt, 'the instruction')}\n{more}"
        messages = [*_history(parts.get("history")), *_turns("user", prompt), *_turns("assistant", parts["answer"])]
    if system := _text(parts.get("system"), "the system prompt"):
        own = messages[0]["content"] if messages and messages[0]["role"] == "system" else None
        if own not in (None, system):
            raise InputError("it has two system prompts, one as a key and one as a message")
        messages = messages if own else [{"role": "system", "content": system}, *messages]
    tools = _parsed(parts.get("tools") or [], "the tools")
    return {"messages": messages, "tools": tools or None}


def as_messages(value: Any) -> list[Message]:
    found = _parsed([] if value is None else value, "the messages")
    return [_message(one, number) for number, one in enumerate(found, 1)]


def _parsed(value: Any, what: str) -> list[Any]:
    """A table holds a list as JSON in a string, and so do some data sets."""
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise InputError(f"{what} are text, and not a list in JSON") from None
    if not isinstance(value, list):
        raise InputError(f"{what} are not a list")
    return value


def _turns(role: str, value: Any) -> list[Message]:
    if isinstance(value, list):
        return as_messages(value)
    return [{"role": role, "content": _text(value, f"the {role}'s turn")}]


def _history(value: Any) -> list[Message]:
    exchanges = _parsed(value or [], "the turns of the history")
    if not all(isinstance(exchange, list) and len(exchange) == 2 for exchange in exchanges):
        raise InputError("the history is not a list of [prompt, answer]")
    return [turn for prompt, answer in exchanges for turn in _turns("user", prompt) + _turns("assistant", answer)]


def _message(given: Any, number: int) -> Message:
    if not isinstance(given, dict):
        raise InputError(f"message {number} is not an object with a role and content")
    renamed = {"role": "role", "from": "role", "content": "content", "value": "content"}
    # Parquet gives every message every key that any of them has.
    message = {renamed.get(key.lower(), str(key)): value for key, value in given.items() if value is not None}
    if "role" not in message or not {"content", "tool_calls"} & set(message):
        lacking = "content" if "role" in message else "role"
        raise InputError(f"message {number} has no {lacking} (it has {columns.listed(list(message)) or 'nothing'})")
    role = str(message["role"])
    if role.strip().lower() not in ROLES:
        raise InputError(f"message {number} has the unknown role {role[:30]!r}. The roles are {', '.join(ROLES)}.")
    content = message.get("content")
    if isinstance(content, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in content):
        content = "".join(_text(part.get("text"), f"a part of message {number}") for part in content)
    return message | {"role": ROLES[role.strip().lower()], "content": _text(content, f"message {number}")}


def _text(value: Any, what: str) -> str:
    if value is not None and not isinstance(value, str):
        raise InputError(f"{what} is not text")
    return value or ""
