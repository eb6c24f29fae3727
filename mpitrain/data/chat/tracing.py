"""Finds where a template puts each thing that a record says, for any template, by rendering it once more with tags.

A tag is a run of digits, which survives trimming, JSON and changes of case. A passage whose tags do not come out
is one that the template has lost, and so is one that lacks words between them.
"""

import re
import secrets
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from mpitrain.data.formats.conversations import Conversation, Message

PREFIX = str(10**19 + secrets.randbelow(10**19))
"""No text can hold it, and no result depends on it."""
TAG = re.compile(PREFIX + r"(\d{8})")
BLOCK_START, BLOCK_STOP = 99_999_998, 99_999_999
"""The numbers of the tags around a `generation` block. Passage `k` has the tags `2 k` and `2 k + 1`."""
NO_MESSAGE = -1
WORD = re.compile(r"\w+")
STRUCTURE = frozenset(["role", "content", "tool_calls", "weight"])
SPEECH = re.compile(
    r"(reasoning|think(ing)?|thoughts?|rationale|analysis|refusal)(_[a-z]+)?|(tool|function)(_[a-z]+)?s"
)
"""Keys of a message that say something, however short. Under any other key, it takes three words."""
LABELS = re.compile(r"(.*_)?(id|type|format|signature|effort)")
"""Keys whose values are for programs."""


def tag(number: int) -> str:
    return f"{PREFIX}{number:08d}"


class Passage(NamedTuple):
    message: int
    key: str
    """The key of the message or record that holds it."""
    text: str
    """With any white space around it, which the tags leave outside."""
    is_needed: bool = True
    is_masked: bool = False


class Tagger:
    """Makes a tagged copy of a conversation, and lists its passages."""

    def __init__(self, markup: re.Pattern[str], answers_only: bool) -> None:
        """`markup` finds what the template may look for in a message, such as </think>; it stays outside the tags."""
        self.passages: list[Passage] = []
        self._markup = markup
        self._answers_only = answers_only

    def conversation(self, conversation: Conversation) -> Conversation:
        messages = [self._message(index, message) for index, message in enumerate(conversation["messages"])]
        tagged = conversation | {"messages": messages}
        if self._answers_only:
            return tagged
        if conversation["tools"]:
            tagged["tools"] = list(map(self._tool, conversation["tools"]))
        options = conversation["chat_template_kwargs"]
        if documents := options.get("documents"):
            tagged["chat_template_kwargs"] = options | {"documents": self._values(documents, NO_MESSAGE, "documents")}
        return tagged

    def _text(self, text: str, message: int, key: str, **flags: bool) -> str:
        if not (words := text.strip()):
            return text
        number = 2 * len(self.passages)
        self.passages.append(Passage(message, key, text, **flags))
        start = text.index(words[0])
        return f"{text[:start]}{tag(number)}{words}{tag(number + 1)}{text[start + len(words) :]}"

    def _prose(self, text: str, message: int, key: str, **flags: bool) -> str:
        parts = self._markup.split(text)
        if not "".join(parts[::2]).strip():
            parts = [text]
        parts[::2] = [self._text(part, message, key, **flags) for part in parts[::2]]
        return "".join(parts)

    def _values(self, value: Any, message: int, key: str) -> Any:
        if isinstance(value, str):
            return self._prose(value, message, key)
        if isinstance(value, Mapping):
            return {
                name: one if LABELS.fullmatch(name) else self._values(one, message, key) for name, one in value.items()
            }
        return [self._values(one, message, key) for one in value] if isinstance(value, list) else value

    def _message(self, index: int, message: Message) -> Message:
        if self._answers_only and message["role"] != "assistant":
            return message
        tagged = dict(message)
        content = message["content"]
        parts = [{"text": content}] if isinstance(content, str) else content
        tagged["content"] = "".join(
            self._prose(part["text"], index, "content", is_masked="weight" in part) for part in parts
        )
        if message.get("tool_calls"):
            tagged["tool_calls"] = [self._call(call, index) for call in message["tool_calls"]]
        for key, value in message.items():
            if key not in STRUCTURE and says_something(key, value):
                tagged[key] = self._values(value, index, key)
        return tagged

    def _call(self, call: Any, message: int) -> Any:
        if not isinstance(call, Mapping):
            return self._values(call, message, "tool_calls")
        if isinstance(call.get("function"), Mapping):
            return {**call, "function": self._call(call["function"], message)}
        tagged = dict(call)
        for key, value in call.items():
            if LABELS.fullmatch(key) or (self._answers_only and key != "name"):
                continue
            if isinstance(value, Mapping):  # An argument that is no text shows by its name.
                tagged[key] = {
                    self._text(name, message, "tool_calls"): self._values(one, message, "tool_calls")
                    for name, one in value.items()
                }
            else:
                tagged[key] = self._values(value, message, "tool_calls")
        return tagged

    def _tool(self, tool: Any, depth: int = 0) -> Any:
        """A template may rightly abridge a tool's description, as it will in use. It must write the name."""
        if not isinstance(tool, Mapping):
            return tool if depth else self._values(tool, NO_MESSAGE, "tools")
        tagged = {}
        for key, value in tool.items():
            if isinstance(value, str) and (key == "description" or (key == "name" and depth < 2)):
                tagged[key] = self._text(value, NO_MESSAGE, "tools", is_needed=key == "name")
            else:
                tagged[key] = self._tool(value, depth + 1)
        return tagged


def says_something(key: str, value: Any) -> bool:
    if LABELS.fullmatch(key):
        return False
    return bool(SPEECH.fullmatch(key.lower())) or (isinstance(value, str) and len(value.split(maxsplit=2)) == 3)


class Trace:
    """A conversation's rendering, with the place of each passage in it."""

    def __init__(self, conversation: Conversation, tagger: Tagger, render: Callable[..., str], source: str) -> None:
        self.conversation = tagger.conversation(conversation)
        self.passages = tagger.passages
        self._render = render
        self._source = source
        self.places: dict[int, int] = {}
        """Where each tag first stands in `text`, in the order of the text."""
        self.blocks: list[int] = []
        """Where each `generation` block starts and stops."""
        parts = TAG.split(render(self.conversation, block_marks=(tag(BLOCK_START), tag(BLOCK_STOP))))
        self.text = "".join(parts[::2])
        at = 0
        for before, number in zip(parts[::2], map(int, parts[1::2]), strict=False):
            at += len(before)
            if number >= BLOCK_START:
                self.blocks.append(at)
            else:
                self.places.setdefault(number, at)
        self.lost = [one for number, one in enumerate(self.passages) if not self._is_written(number, one.text.strip())]

    def _is_written(self, number: int, said: str) -> bool:
        """A template may take out a word that its source spells, such as the switch /no_think."""
        start, stop = self.places.get(2 * number), self.places.get(2 * number + 1)
        if start is None or stop is None:
            return False
        if not 0 <= stop - start < len(said):
            return True
        missing = set(WORD.findall(said)).difference(WORD.findall(self.text, start, stop))
        return all(word in self._source for word in missing)

    def text_after(self, number: int | None, messages: int, add_generation_prompt: bool) -> str | None:
        """What follows a tag, or the very start, when only the first messages are rendered."""
        first = self.conversation | {"messages": self.conversation["messages"][:messages]}
        text = self._render(first, add_generation_prompt=add_generation_prompt)
        if number is not None:
            _, found, text = text.partition(tag(number))
            if not found:
                return None
        return TAG.sub("", text)
