"""Messages and progress on standard error: a bar on a terminal, plain lines in a log."""

import contextlib
import os
import re
import stat
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from tqdm import tqdm

LOG_SECONDS = 10.0
LAUNCHERS = ("mpiexec", "mpirun", "orterun", "prte")
Advance = Callable[..., None]
CONTROLS = re.compile("[\\x00-\\x08\\x0a-\\x1f\\x7f-\\x9f\\u2028\\u2029\\u202a-\\u202e\\u2066-\\u2069\\ud800-\\udfff]")
"""All control characters but tab, those that reorder text, and the bytes of a name that is not UTF-8."""


def printable(text: str) -> str:
    """Users' text with its control characters spelled out, so that a terminal shows them and does not obey them."""
    return CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


def terminal_width() -> int | None:
    """None in a log. A launcher forwards its ranks' output through pipes, so it is its terminal that counts."""
    with contextlib.suppress(AttributeError, OSError, ValueError):  # A closed standard error is None.
        if sys.stderr.isatty():
            return os.get_terminal_size(sys.stderr.fileno()).columns or 80
        parent = Path(f"/proc/{os.getppid()}")
        is_pipe = stat.S_ISFIFO(os.fstat(sys.stderr.fileno()).st_mode)
        if is_pipe and (parent / "comm").read_text().startswith(LAUNCHERS) and (parent / "fd/2").is_char_device():
            theirs = os.open(parent / "fd/2", os.O_WRONLY | os.O_NOCTTY)
            try:
                return os.get_terminal_size(theirs).columns or 80
            finally:
                os.close(theirs)
    return None


class Console:
    """Every rank holds one and calls it alike; only the one that `speaks` prints."""

    def __init__(self, speaks: bool) -> None:
        self.speaks = speaks

    def say(self, *lines: str) -> None:
        """A line feed inside a line is spelt out, so that no name can forge a line of the log."""
        if self.speaks and sys.stderr:
            with contextlib.suppress(OSError, ValueError):  # A log that is closed or full is no reason to lose work.
                tqdm.write("\n".join(map(printable, lines)), file=sys.stderr)
                sys.stderr.flush()

    def warn(self, text: str) -> None:
        self.say(f"WARNING: {text}")

    @contextlib.contextmanager
    def progress(self, title: str, total: int, done: int = 0) -> Iterator[Advance]:
        """Yields `advance(done, detail="")`."""
        began = logged = time.monotonic()
        first, width = done, terminal_width() if self.speaks else None
        bar = tqdm(
            desc=title,
            total=total,
            initial=done,
            leave=False,
            disable=width is None,
            ncols=max((width or 0) - 1, 1),
            nrows=2,
            bar_format="{desc} {n}/{total} |{bar}| {remaining} left{postfix}",
        )

        def advance(done: int, detail: str = "") -> None:
            nonlocal logged
            now = time.monotonic()
            if not bar.disable:
                bar.set_postfix_str(printable(detail), refresh=False)
                bar.update(done - bar.n)
            elif now - logged >= LOG_SECONDS and done > first:
                logged = now
                left = tqdm.format_interval((now - began) / (done - first) * (total - done))
                self.say(", ".join(filter(None, [f"{title} {done}/{total}", detail, f"{left} left"])))

        with bar:
            yield advance
