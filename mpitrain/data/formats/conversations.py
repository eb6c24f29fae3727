"""Conversations in the forms in which they are published, as the one form that a chat template takes."""

import itertools
import json
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from mpitrain.data.formats import columns, masks
from mpitrain.errors import InputError

Message = dict[str, Any]
"""It has `"weight": 0` if it carries no loss. Its content is text, or a list of parts if some of those have that."""
Conversation = dict[str, Any]
"""Its `messages`, `tools` and `chat_template_kwargs`."""
CALL = "function_call"
ROLES = {
    "system": "system",
    "developer": "developer",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "model": "assistant",
    CALL: CALL,
    "tool_call": CALL,
    "tool": "tool",
    "observation": "tool",
    "function": "tool",
    "function_response": "tool",
    "tool_response": "tool",
    "ipython": "ipython",
}
KEYS = {"role": "role", "from": "role", "content": "content", "value": "content"}
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
TEXT_PARTS = (None, "text", "input_text", "output_text")
REASONING_PARTS = ("thinking", "reasoning")
FORMS = (
    {"messages": "messages"},
    {"messages": "conversations"},
    {"messages": "conversation"},
    {"prompt": "instruction", "answer": "output"},
    {"prompt": "instruction", "answer": "response"},
    {"prompt": "prompt", "answer": "completion"},
    {"prompt": "prompt", "answer": "response"},
    {"prompt": "question", "answer": "answer"},
    {"prompt": "question", "answer": "response"},
)
"""From each part of a conversation to the key that holds it. The first form that a record has is taken."""
PROMPT_FORMS = (*FORMS[:3], {"prompt": "prompt"}, {"prompt": "text"})
SETTING = {
    "system": ("system", "system_prompt", "system_message"),
    "tools": ("tools",),
    "functions": ("functions",),
    "documents": ("documents",),
    "chat_template_kwargs": ("chat_template_kwargs",),
}
"""The parts that any form may have, and the keys that can hold each."""
EXCHANGE = {
    "input": ("input", "context"),
    "history": ("history",),
    "reasoning": ("reasoning_content", "reasoning", "thinking", "thought", "rationale", "cot"),
}
"""Those that a prompt and its answer may have too, unless `--columns` has chosen."""
PREFERENCE = re.compile(r"(.*[ _-])?(chosen|rejected)([ _-](response|answer|messages?|completion))?", re.IGNORECASE)
PRINTED_MESSAGES = re.compile(r"\s*\[\{'(role|content|from|value)': ")
"""As pandas and `datasets` write them into a CSV."""
VERDICT = "verdict on "
"""It begins the name of a part that may say what carries loss."""


def choose(names: Sequence[str], wanted: Sequence[str] | None, for_training: bool = True) -> dict[str, int] | None:
    """Where each part of a conversation, or else of a prompt, stands among these keys or columns."""
    forms: Sequence[Mapping[str, str]] = FORMS if for_training else PROMPT_FORMS
    if wanted:
        forms = [dict(zip(parts_named(wanted) if for_training else ["prompt"], wanted, strict=True))]
    for form in forms:
        if found := columns.named(names, list(form.values())):
            parts = dict(zip(form, found, strict=True))
            break
    else:
        if for_training and not wanted and (rivals := list(filter(PREFERENCE.fullmatch, names))):
            return {VERDICT + key: names.index(key) for key in rivals}
        return None
    for part, keys in (SETTING | EXCHANGE if "answer" in parts and not wanted else SETTING).items():
        places = [found[0] for key in keys if (found := columns.named(names, [key]))]
        if places and places[0] not in parts.values():
            parts[part] = places[0]
    if for_training:
        has_chosen = any(PREFERENCE.fullmatch(names[index]) for index in parts.values())
        for index, name in enumerate(names):
            if index not in parts.values() and (masks.is_mask(name) or (PREFERENCE.fullmatch(name) and not has_chosen)):
                parts[VERDICT + name] = index
    return parts


def parts_named(wanted: Sequence[str]) -> list[str]:
    """What `--columns` names: a prompt and its answer, or a list of messages."""
    return ["prompt", "answer"] if len(wanted) == 2 else ["messages"]


def as_conversation(given: Any, for_training: bool = True) -> Conversation:
    """From a record in any form, or a list of messages."""
    if not isinstance(given, Mapping):
        return conversation({"messages": list(given)}, for_training)
    if given.keys() == {"messages", "tools", "chat_template_kwargs"}:
        return conversation(given, for_training)
    names = list(given)
    if not (parts := choose(names, None) if for_training else choose(names, None, for_training=False)):
        raise InputError(f"a conversation needs the key 'messages' (it has {columns.listed(names, ', ') or 'none'})")
    return conversation({part: given[names[index]] for part, index in parts.items()}, for_training)


def conversation(parts: Mapping[str, Any], for_training: bool = True, ignored: Collection[str] = ()) -> Conversation:
    """`ignored` are keys and roles of messages to leave out. The caller adds the place to an error."""
    verdicts = {part.removeprefix(VERDICT): value for part, value in parts.items() if part.startswith(VERDICT)}
    if preferences := [key for key, value in verdicts.items() if PREFERENCE.fullmatch(key) and value is not None]:
        raise InputError(
            f"it holds preferences ({columns.listed(preferences)}), which --chat cannot weigh against each other. "
            "Give it to --preferences; or to train on the chosen answers alone, give --columns PROMPT,chosen."
        )
    listed = _parsed(parts["messages"], list, "the messages") if "messages" in parts else _exchange(parts)
    messages = [_message(one, number, for_training, ignored) for number, one in enumerate(listed, 1)]
    messages = _with_calls_joined([message for message in messages if message["role"] not in ignored])
    if masks.is_masked(verdicts, "the record"):
        messages = [message | {"weight": 0} for message in messages]
    if system := _text(parts.get("system"), "the system prompt"):
        own = text_of(messages[0]) if messages and messages[0]["role"] == "system" else None
        if own not in (None, system):
            raise InputError("it has two system prompts, one as a key and one as a message")
        messages = messages if own else [{"role": "system", "content": system}, *messages]
    options = dict(_parsed(parts.get("chat_template_kwargs"), dict, "the chat_template_kwargs"))
    if documents := _objects(parts.get("documents"), "the documents"):
        options["documents"] = documents
    tools = _objects(options.pop("tools", None) or parts.get("tools"), "the tools")
    if any(isinstance(one, dict) and "from" in one for one in listed):  # ShareGPT lists bare functions.
        tools = list(map(_function, tools))
    tools += map(_function, _objects(parts.get("functions"), "the functions"))
    return {"messages": messages, "tools": tools or None, "chat_template_kwargs": options}


def from_cell(value: Any) -> Any:
    """The messages that a table holds as JSON; any other value as it is."""
    if not isinstance(value, str):
        return value
    if PRINTED_MESSAGES.match(value):
        raise InputError("it holds messages as Python prints them, which is not JSON. Save the data as JSON Lines.")
    try:
        parsed = json.loads(value) if value.lstrip().startswith("[") else None
    except (ValueError, RecursionError):
        return value
    return parsed if parsed and role_of(parsed[0]) else value


def role_of(message: Any) -> str | None:
    given = message.get("role") or message.get("from") if isinstance(message, dict) else None
    return ROLES.get(str(given).strip().lower())


def text_of(message: Message) -> str:
    content = message["content"]
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


def answers_of(conversation: Conversation) -> list[int]:
    """The messages that carry loss."""
    return [
        index
        for index, message in enumerate(conversation["messages"])
        if message["role"] == "assistant"
        and "weight" not in message
        and (text_of(message).strip() or message.get("tool_calls"))
    ]


def _parsed(value: Any, kind: type, what: str) -> Any:
    """A table holds a list or an object as JSON in a string, and so do some data sets."""
    name = "a list" if kind is list else "an object"
    try:
        value = json.loads(value) if isinstance(value, str) and value else value
    except (ValueError, RecursionError):
        raise InputError(f"{what} are text, and not {name} in JSON") from None
    if value and not isinstance(value, kind):
        raise InputError(f"{what} are not {name}")
    return value or kind()


def _objects(value: Any, what: str) -> list[Any]:
    """A list, whose items may be JSON in strings too."""
    items = _parsed(value, list, what)
    return [_parsed(one, dict, what) if isinstance(one, str) and one.lstrip().startswith("{") else one for one in items]


def _function(given: Any) -> Any:
    return {"type": "function", "function": given} if isinstance(given, dict) and "name" in given else given


def _exchange(parts: Mapping[str, Any]) -> list[Any]:
    """The messages of a prompt, and of its answer if it has one."""
    prompt = parts.get("prompt")
    if more := _text(parts.get("input"), "the input"):
        prompt = f"{_text(prompt, 'the instruction')}\n{more}"
    asked = _turns("user", prompt)
    if "answer" not in parts:
        return asked
    answer = _turns("assistant", parts["answer"])
    if answer[: len(asked)] == asked:  # The answer may be the whole dialogue.
        answer = answer[len(asked) :]
    if parts.get("reasoning") and answer and isinstance(answer[-1], dict):
        answer[-1] = answer[-1] | {"reasoning_content": parts["reasoning"]}
    context = [one | {"weight": 0} if isinstance(one, dict) else one for one in asked]
    exchanges = _parsed(parts.get("history"), list, "the turns of the history")
    if not all(isinstance(exchange, list) and len(exchange) == 2 for exchange in exchanges):
        raise InputError("the history is not a list of [prompt, answer]")
    history = [turn for one, other in exchanges for turn in _turns("user", one) + _turns("assistant", other)]
    return history + context + answer


def _turns(role: str, value: Any) -> list[Any]:
    if isinstance(value, list | dict):
        return list(value) if isinstance(value, list) else [value]
    return [{"role": role, "content": _text(value, f"the {role}'s turn")}]


def _message(given: Any, number: int, for_training: bool, ignored: Collection[str]) -> Message:
    what = f"message {number}"
    if isinstance(given, str) and given.startswith("{"):
        given = _parsed(given, dict, "the messages")
    if not isinstance(given, Mapping):
        raise InputError(f"{what} is not an object with a role and content")
    message: Message = {
        KEYS.get(key.lower(), str(key)): value
        for key, value in given.items()
        if value is not None and (key not in ignored or key.lower() in KEYS)
    }
    if "role" not in message or message.keys().isdisjoint(["content", "tool_calls", CALL]):
        lacking = "content" if "role" in message else "role"
        raise InputError(f"{what} has no {lacking} (it has {columns.listed(list(message)) or 'nothing'})")
    if not (role := ROLES.get(str(message["role"]).strip().lower())):
        raise InputError(
            f"{what} has the unknown role {str(message['role'])[:30]!r}. The roles are {', '.join(ROLES)}."
        )
    if role == CALL:
        message[CALL] = message.pop("content", None)
    if calls := message.pop(CALL, None):
        calls = _parsed(calls, list if str(calls).lstrip().startswith("[") else dict, f"the calls of {what}")
        message["tool_calls"] = list(map(_function, calls if isinstance(calls, list) else [calls]))
    elif "tool_calls" in message:
        message["tool_calls"] = _objects(message["tool_calls"], f"the calls of {what}")
    for first, second in itertools.combinations(REASONING_KEYS, 2):
        if second in message and message[second] == message.get(first):
            del message[second]
    verdicts = {key: message.pop(key) for key in list(message) if masks.is_mask(key)}
    is_answer = role in ("assistant", CALL)
    if for_training and masks.is_masked(verdicts, what, may_train=is_answer) and is_answer:
        message["weight"] = 0
    content = message.get("content")
    if isinstance(content, list):
        return message | {"role": role} | _parts(content, what, for_training, is_answer, ignored)
    return message | {"role": role, "content": _text(content, what)}


def _parts(content: list[Any], what: str, for_training: bool, is_answer: bool, ignored: Collection[str]) -> Message:
    """What a list of parts adds to its message."""
    parts = []
    reasoning = ""
    for given in content:
        given = {"text": given} if isinstance(given, str) else given
        kind = given.get("type") if isinstance(given, dict) else "other"
        if kind not in (*TEXT_PARTS, *REASONING_PARTS):
            raise InputError(f"{what} is not text: it has a part of the type {str(kind)[:30]!r}")
        keys = [key for key in ("text", "value", "content", *REASONING_PARTS) if given.get(key) is not None]
        if len(keys) != 1:
            raise InputError(f"a part of {what} needs one text (it has {columns.listed(list(given)) or 'nothing'})")
        text = _text(given[keys[0]], f"a part of {what}")
        verdicts = {key: value for key, value in given.items() if masks.is_mask(key) and key not in ignored}
        is_masked = for_training and masks.is_masked(verdicts, f"a part of {what}", is_answer) and is_answer
        if kind not in REASONING_PARTS and keys[0] not in REASONING_PARTS:
            parts.append({"text": text, "weight": 0} if is_masked else {"text": text})
        elif is_masked:
            raise InputError(f"{what} masks its reasoning alone. Write that as a part of type text.")
        elif "reasoning_content" not in ignored:
            reasoning += text
    found: Message = {"content": parts if any("weight" in part for part in parts) else text_of({"content": parts})}
    if parts and all("weight" in part for part in parts):
        found["weight"] = 0
    return found | ({"reasoning_content": reasoning} if reasoning else {})


def _with_calls_joined(messages: list[Message]) -> list[Message]:
    """A call that has a role of its own is the assistant's, and part of any turn right before it."""
    joined: list[Message] = []
    for message in messages:
        before = joined[-1] if joined else {}
        if message["role"] != CALL:
            joined.append(message)
        elif before.get("role") == "assistant" and before.get("weight") == message.get("weight"):
            calls = [*before.get("tool_calls", ()), *message.get("tool_calls", ())]
            joined[-1] = message | before | {"tool_calls": calls}
        else:
            joined.append(message | {"role": "assistant"})
    return joined


def _text(value: Any, what: str) -> str:
    if value is not None and not isinstance(value, str):
        raise InputError(f"{what} is not text")
    return value or ""
