"""The table that `mpitrain status` prints."""

from collections.abc import Sequence

from mpitrain.console import printable
from mpitrain.status.runs import RunStatus

NUMBERS = ("STEP", "LOSS", "VALID", "BLEU", "ACCURACY", "REWARD", "TOKENS/S", "LEFT")
HEADINGS = ("RUN", "STATE", *NUMBERS, "JOB", "NOTE")
UNUSED = {("ACCURACY", "-"), ("REWARD", "-")}
"""These columns are left out where no run has a value."""


def duration(seconds: float) -> str:
    """As Slurm writes it, so that it can be held against a job's time limit."""
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    return f"{days}-{hours:02}:{minutes:02}:{seconds:02}" if days else f"{hours}:{minutes:02}:{seconds:02}"


def cells(status: RunStatus) -> list[str]:
    texts = [
        status.run,
        status.state,
        f"{status.step}" if status.steps is None else f"{status.step}/{status.steps}",
        "-" if status.loss is None else f"{status.loss:.3f}",
        "-" if status.valid_loss is None else f"{status.valid_loss:.3f}",
        "-" if status.valid_bleu is None else f"{status.valid_bleu:.1f}",
        "-" if status.valid_accuracy is None else f"{status.valid_accuracy:.1%}",
        "-" if status.valid_reward is None else f"{status.valid_reward:.3f}",
        "-" if status.tokens_per_second is None else f"{status.tokens_per_second:,.0f}",
        "-" if status.seconds_left is None else duration(status.seconds_left),
        status.job or "-",
        status.cause,
    ]
    return [printable(text) for text in texts]


def table(statuses: Sequence[RunStatus]) -> str:
    every_column = zip(HEADINGS, *map(cells, statuses), strict=True)
    rows = list(zip(*(column for column in every_column if (column[0], *set(column[1:])) not in UNUSED), strict=True))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        columns = zip(rows[0], row, widths, strict=True)
        padded = (cell.rjust(width) if heading in NUMBERS else cell.ljust(width) for heading, cell, width in columns)
        lines.append("  ".join(padded).rstrip())
    return "\n".join(lines)
