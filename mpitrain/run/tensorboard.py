"""Metrics as TensorBoard event files."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mpitrain.errors import InputError


def numbers_in(table: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    for name, value in table.items():
        if isinstance(value, dict):
            yield from numbers_in(value, f"{prefix}{name}/")
        elif isinstance(value, int | float):
            yield prefix + name, value


class EventWriter:
    def __init__(self, run: Path, resumed_step: int) -> None:
        try:
            from tensorboardX import SummaryWriter
        except ImportError:
            raise InputError("train.tensorboard needs the extra of that name: install mpitrain[tensorboard]") from None
        # TensorBoard then hides what an earlier start logged after its last checkpoint.
        self.writer = SummaryWriter(str(run / "tensorboard"), purge_step=resumed_step + 1)

    def log(self, record: dict[str, Any]) -> None:
        for name, value in numbers_in(record):
            if name != "step":
                self.writer.add_scalar(name, value, record["step"])

    def close(self) -> None:
        self.writer.close()
