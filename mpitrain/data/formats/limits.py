"""The most that one record may hold. Past a limit, a file is refused at once, before it fills the memory."""

from mpitrain.errors import InputError

LINE_LIMIT = 1 << 20
"""For a sentence, or a line that holds a pair."""
RECORD_LIMIT = 64 << 20
"""For a document, a conversation, a prompt, or an element of XML."""
NESTING_LIMIT = 100
VALUE_LIMIT = 1_000_000
"""For the values or elements in a record of a JSON array or of XML, which take far more memory than their text."""


def too_long(place: str, limit: int) -> InputError:
    if limit == LINE_LIMIT:
        fix = "Put one sentence on each line, ended by LF or CRLF."
    else:
        fix = "Split it. A longer document can be a plain text file of its own."
    return InputError(f"{place}: longer than the limit of {limit >> 20} MiB. {fix}")


def too_deep(place: str) -> InputError:
    return InputError(f"{place}: nested deeper than the limit of {NESTING_LIMIT} levels")


def too_many_values(place: str) -> InputError:
    return InputError(f"{place}: more than the limit of {VALUE_LIMIT:,} values in one record")
