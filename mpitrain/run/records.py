"""The records in a run's folder, read in flat memory. Nothing here starts MPI, so any program can watch a run."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

Record = dict[str, Any]
BLOCK_BYTES = 1 << 16


def _parsed(lines: Iterable[bytes]) -> Iterator[Record]:
    """Passes over the lines that a crash has torn."""
    for line in lines:
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):
            continue
        if isinstance(record, dict) and isinstance(record.get("step"), int):
            yield record


def read_records(path: Path) -> Iterator[Record]:
    """The lines of a JSON Lines file, oldest first; none if there is no such file."""
    if path.exists():
        with path.open("rb") as lines:
            yield from _parsed(lines)


def _lines_backwards(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        end, rest = file.seek(0, 2), b""
        while end:
            start = max(end - max(BLOCK_BYTES, len(rest)), 0)
            file.seek(start)
            rest, *whole = (file.read(end - start) + rest).split(b"\n")
            yield from reversed(whole)
            end = start
        yield rest


def last_records(path: Path) -> Iterator[Record]:
    """Newest first. It reads only as far back as the caller goes."""
    if path.exists():
        yield from _parsed(_lines_backwards(path))


def cut_after(path: Path, is_kept: Callable[[Record], bool]) -> None:
    """Ends the file with its last record that is kept. It reads no further back than that."""
    with path.open("ab") as file:
        end = file.tell() + 1  # Each line counts with its line feed, which the last one lacks.
        for line in _lines_backwards(path):
            if any(map(is_kept, _parsed([line]))):
                file.truncate(end - 1)
                file.write(b"\n")
                return
            end -= len(line) + 1
        file.truncate(0)


def is_validation(record: Record) -> bool:
    """Any other record of the metrics is a step's. No single key tells, since callbacks add their own."""
    return "valid_loss" in record and not record.keys() >= {"loss", "grad_norm", "lr", "tokens"}


def mean_score(validation: Record, score: str) -> Any:
    """The "loss" or "bleu" over all corpora. A record with no mean is of one corpus."""
    return validation.get(f"mean_{score}", validation.get(f"valid_{score}"))
