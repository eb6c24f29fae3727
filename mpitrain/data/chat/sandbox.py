"""Runs a chat template as Transformers does, within limits of time and size. A template is a stranger's program."""

import datetime
import functools
import json
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NoReturn

from jinja2 import TemplateError, ext, nodes, runtime, sandbox, visitor

from mpitrain.errors import InputError

SECONDS = 2.0
"""One rendering may take so much processor time."""
STEPS_A_CHECK = 64
SPARE_CHARACTERS = 1 << 20
GROWTH = 16
"""A value may be so many times the size of the conversation, plus the spare characters."""
WIDTH = re.compile(r"[%:][^%:}\d]{0,3}(\d{7,15})")
"""A large width in a format."""
DICT_ATTRIBUTES = frozenset(dir(dict))
BLOCK_MARKS = "_generation_marks"
"""The variable that holds what to write before and after each `generation` block."""


class LimitError(Exception):
    pass


class GenerationTags(ext.Extension):
    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        marks = nodes.Name(BLOCK_MARKS, "load")
        before, after = (nodes.Output([nodes.Getitem(marks, nodes.Const(side), "load")]) for side in (0, 1))
        return nodes.Scope([before, *body, after]).set_lineno(line)


class Metering(visitor.NodeTransformer):
    """Passes every loop's items, assigned value and new container through a filter that checks the limits."""

    def visit_For(self, node: nodes.For) -> nodes.Node:
        node.iter = nodes.Filter(node.iter, "_counted", [], [], None, None, lineno=node.lineno)
        return self.generic_visit(node)

    def visit_Assign(self, node: nodes.Assign) -> nodes.Node:
        node.node = nodes.Filter(node.node, "_measured", [], [], None, None, lineno=node.lineno)
        return self.generic_visit(node)

    def visit_List(self, node: nodes.Expr) -> nodes.Node:
        self.generic_visit(node)
        is_target = isinstance(node, nodes.Tuple) and node.ctx != "load"
        if is_target or not node.find(nodes.Name):
            return node
        return nodes.Filter(node, "_weighed", [], [], None, None, lineno=node.lineno)

    visit_Tuple = visit_Dict = visit_List


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _tojson(value: Any, ensure_ascii: bool = False, indent: Any = None, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


class Sandbox(sandbox.ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(["*", "**", "%"])
    GROWING = frozenset(
        "batch center expandtabs format indent join ljust replace rjust slice tojson wordwrap zfill".split()  # noqa: SIM905
    )
    """The filters and methods whose result can be far larger than their arguments."""

    def __init__(self, source: str, now: datetime.datetime) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=[GenerationTags, ext.loopcontrols])
        self.source = source
        self._start({})
        self.filters |= {"tojson": _tojson}
        self.filters |= {meter.__name__: meter for meter in (self._counted, self._measured, self._weighed)}
        for name in self.GROWING.intersection(self.filters):
            self.filters[name] = self._guarded(name, self.filters[name])
        try:
            tree = Metering().visit(self.parse(source))
            self.has_generation_blocks = any(name.name == BLOCK_MARKS for name in tree.find_all(nodes.Name))
            self._template = self.from_string(tree.set_environment(self))
        except (TemplateError, RecursionError, SyntaxError) as error:
            raise InputError(f"the model's chat template is not valid Jinja: {error}") from None
        self._functions: dict[str, Any] = {
            "raise_exception": _raise_exception,
            "strftime_now": now.strftime,
            "range": sandbox.safe_range,
        }
        self._functions |= {name: self.globals[name] for name in ("dict", "cycler", "joiner", "namespace")}

    def render(self, variables: Mapping[str, Any], block_marks: tuple[str, str] = ("", "")) -> str:
        self._start(variables)
        context = self._template.new_context({**self._functions, **variables, BLOCK_MARKS: block_marks}, shared=True)
        try:
            return self.concat(self._template.root_render_func(context))
        except LimitError as error:
            raise InputError(f"the model's chat template {error}, and was stopped") from None
        except Exception as error:  # A program can fail in any way.
            raise InputError(f"the chat template refuses this conversation: {str(error)[:300]!r}") from None

    def _start(self, variables: Mapping[str, Any]) -> None:
        self._variables = variables
        self._steps = 0
        self._deadline: float | None = None
        self._most = SPARE_CHARACTERS

    def _step(self) -> None:
        self._steps += 1
        if self._steps % STEPS_A_CHECK == 0:
            now = time.thread_time()
            self._deadline = self._deadline or now + SECONDS + len(self._variables.get("messages", ())) / 1000
            if now > self._deadline:
                raise LimitError(f"ran for over {SECONDS:g} s on one conversation")

    def _allow(self, size: int) -> None:
        if size > self._most == SPARE_CHARACTERS:  # Few conversations need measuring.
            self._most += GROWTH * len(str(self._variables))
        if size > self._most:
            raise LimitError(f"made a value of over {self._most:,} characters, far more than the conversation has")

    def _counted(self, items: Iterable[Any]) -> Iterator[Any]:
        for item in items:
            self._step()
            yield item

    def _measured(self, value: Any) -> Any:
        if isinstance(value, str | list | tuple):
            self._allow(len(value))
        return value

    def _weighed(self, value: Any) -> Any:
        """With all that it holds: a list that has another twice is short, and yet doubles what is written."""
        size, left = 0, [value]
        while left:
            part = left.pop()
            if isinstance(part, str | list | tuple | dict):
                size += len(part)
                self._allow(size)
                left += part.values() if isinstance(part, dict) else () if isinstance(part, str) else part
        return value

    def _check_growth(self, name: str, arguments: list[Any]) -> None:
        """Before the call, since one call can fill the memory."""
        texts = [one for one in arguments if isinstance(one, str)]
        widths = [one for one in arguments if isinstance(one, int)]
        if name == "format":
            widths = [int(width) for text in texts[:1] for width in WIDTH.findall(text)]
        repeats = 1
        if name == "replace" and len(texts) == 3:
            repeats, widths = texts[0].count(texts[1]), [len(texts[2])]
        elif name == "indent" and texts:
            repeats = texts[0].count("\n") + 1
        elif name == "join" and texts:
            repeats = max((len(one) for one in arguments if isinstance(one, list | tuple | range)), default=1)
            widths = [len(texts[-1])]
        self._allow(repeats * max(widths, default=0))

    def _guarded(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def guarded(*arguments: Any, **options: Any) -> Any:
            self._check_growth(name, [*arguments, *options.values()])
            return self._measured(function(*arguments, **options))

        return guarded

    def getattr(self, obj: Any, attribute: str) -> Any:
        """Most look-ups are of a message's keys, which Jinja finds only after an exception, or of a loop's place."""
        if type(obj) is dict and attribute in obj and attribute not in DICT_ATTRIBUTES:
            return obj[attribute]
        if type(obj) is runtime.LoopContext and attribute in ("first", "last", "index", "index0"):
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)

    def concat(self, parts: Iterable[str]) -> str:
        """Jinja joins all that a template or a macro writes with this."""
        kept = []
        size = 0
        for part in parts:
            kept.append(part)
            size += len(part)
            if size > self._most:
                self._allow(size)
        return "".join(kept)

    def call(self, context: Any, function: Any, /, *arguments: Any, **options: Any) -> Any:
        self._step()
        self._weighed([*arguments, *(value for name, value in options.items() if not name.startswith("_"))])
        if (name := getattr(function, "__name__", None)) in self.GROWING:
            owner = getattr(getattr(function, "__wrapped__", function), "__self__", None)
            self._check_growth(name, [owner, *arguments, *options.values()])
        return super().call(context, function, *arguments, **options)

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        if operator == "%":
            if isinstance(left, str):
                self._check_growth("format", [left])
        elif isinstance(left, int) and isinstance(right, int):
            self._allow(left.bit_length() * (right if operator == "**" else 2))
        elif isinstance(left, int) or isinstance(right, int):
            count, repeated = (left, right) if isinstance(left, int) else (right, left)
            if isinstance(repeated, str | list | tuple):
                self._allow(count * len(str(repeated)))
        return super().call_binop(context, operator, left, right)
