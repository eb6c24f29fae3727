"""Flags that several commands share."""

import argparse
from collections.abc import Callable, Iterable
from typing import Any, Literal, get_args, get_origin

from mpitrain.config import flags
from mpitrain.config.help import help_of
from mpitrain.config.recipes import KINDS, kind_of
from mpitrain.errors import InputError

MODEL_HELP = "a run folder, a checkpoint, or a Hugging Face folder or model name"
PLACEHOLDERS = {
    "preset": "NAME",
    "lora": "RANK",
    "loss": "NAME",
    "epochs": "X",
    "lr": "X",
    "dropout": "P",
    "time_limit": "TIME",
}


class Once(argparse.Action):
    """For a flag that names one file or job. argparse would keep the last of two, and lose the first in silence."""

    def __call__(self, parser: argparse.ArgumentParser, args: argparse.Namespace, value: Any, flag: Any = None) -> None:
        earlier = getattr(args, self.dest, self.default)
        if earlier is not self.default and earlier != value:
            raise argparse.ArgumentError(self, f"it was given twice, as {earlier} and {value}; give it once")
        setattr(args, self.dest, value)


def bounded(low: int, high: int) -> Callable[[str], int]:
    """An argparse `type` for a whole number with a stated limit."""

    def whole_number(text: str) -> int:
        refusal = argparse.ArgumentTypeError(f"must be a whole number from {low:,} to {high:,}, not {text!r}")
        try:
            number = int(text)
        except ValueError:
            raise refusal from None
        if not low <= number <= high:
            raise refusal
        return number

    return whole_number


def add_flags(parser: Any, names: Iterable[str]) -> None:
    """Values stay text here; the settings' own checks convert them."""
    for flag in names:
        key = flags.key_of(flag)
        kind = kind_of(key)
        how: dict[str, Any] = {"metavar": PLACEHOLDERS.get(flag, "N")}
        if flag == "layout":
            how = {"choices": ["auto"]}
        elif flag == "data":
            how = {"metavar": "CORPUS", "nargs": "+", "action": "extend"}
        elif flag in ("init", "teacher"):
            how = {"metavar": "MODEL", "action": Once}
        elif flag == "branch":
            how = {"metavar": "RUN[@STEP]", "action": Once}
        elif flag == "skip_steps":
            how = {"metavar": "A-B", "action": "append"}
        elif flag == "reward":
            how = {"metavar": "NAME", "action": "append"}
        elif kind is bool:
            how = {"action": "store_true", "default": None}
        elif get_origin(kind) is Literal:
            how = {"choices": [str(choice) for choice in get_args(kind)]}
        text = help_of(key).replace("`", "").replace("%", "%%")
        parser.add_argument("--" + flag.replace("_", "-"), help=text, **how)


def add_layout(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--set", action="append", default=[], metavar="SECTION.KEY=VALUE", help="any other setting")
    add_flags(parser.add_argument_group("layout, which changes the speed and never the result"), flags.LAYOUT)


def changes(args: argparse.Namespace) -> dict[str, Any]:
    """The settings that the flags and `--set` give."""
    result = flags.as_changes({flag: getattr(args, flag, None) for flag in flags.KEYS})
    for assignment in args.set:
        key, equals, value = (part.strip() for part in assignment.partition("="))
        if not equals:
            raise InputError(f"--set takes SECTION.KEY=VALUE, not {assignment!r}")
        quoted = len(value) > 1 and value[0] == value[-1] == '"'
        value = value[1:-1] if quoted else value
        if (
            key in ("train.init", "train.teacher", "train.branch", "train.skip_steps")
            or KINDS.get(key) == tuple[str, ...]
        ) and result.get(key, value) not in (
            value,
            [value],
        ):
            raise InputError(f"{key} was given twice, as {result[key]} and {value}; give it once, with all its values")
        result[key] = value
    return result
