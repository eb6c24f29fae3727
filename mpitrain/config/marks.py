"""What a resumed run and the planner must know of a setting. It is declared with the setting's default."""

import dataclasses
import enum
from typing import TypeVar

T = TypeVar("T")


class Mark(enum.Flag):
    FIXED = enum.auto()
    """A resumed run cannot change it."""
    ONE_START = enum.auto()
    """A resumed run does not keep it."""
    PACE = enum.auto()
    """It decides how many steps an epoch takes."""
    RATE = enum.auto()
    """It shapes the learning rate, so a change may make that leap."""
    PLANNED = enum.auto()
    """A step's time or memory depends on it, so a change calls for a new plan."""
    UNSEARCHED = enum.auto()
    """The planner takes this part of the layout as it is given."""
    ZERO_UNSETS = enum.auto()
    """To give 0 is to give nothing: the value is worked out."""


def marked(default: T, marks: Mark) -> T:
    """A dataclass field. The marks of a section hold for all its settings."""
    return dataclasses.field(default=default, metadata={Mark: marks})


def marks_of(field: dataclasses.Field) -> Mark:
    return field.metadata.get(Mark, Mark(0))
