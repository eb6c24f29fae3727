"""Bytes to text: UTF-8, or UTF-16 with its byte-order mark. Any other encoding is refused, not guessed."""

from collections.abc import Iterable, Iterator

import webencodings

from mpitrain.errors import InputError


def decode(data: bytes, name: object, first_line: int = 1) -> str:
    """The text, without a leading mark. An error names the file as `name`, and the line."""
    return "".join(decode_blocks([data], name, first_line))


def decode_blocks(blocks: Iterable[bytes], name: object, first_line: int = 1) -> Iterator[str]:
    """As `decode`, for bytes that come in blocks, which may end within a character."""
    line, before = first_line, ""
    try:
        texts, _ = webencodings.iter_decode(blocks, webencodings.UTF8, errors="strict")
        for text in texts:
            line += before.count("\n")
            before = text
            if "\0" in text:
                line += text.partition("\0")[0].count("\n")
                raise InputError(
                    f"{name}, line {line}: a zero byte, as in a binary file, in UTF-32, or in UTF-16 without a "
                    "byte-order mark. Save the file as UTF-8; or if it is, remove stray ones with `tr -d '\\0'`."
                )
            yield text
    except UnicodeDecodeError as error:
        line += (before + error.object[: error.start].decode(error.encoding)).count("\n")
        raise InputError(f"{name}, line {line}: {_explain(error)}") from None


def _explain(error: UnicodeDecodeError) -> str:
    if error.encoding != "utf-8":
        return "broken UTF-16. Save the file again, as UTF-8."
    return (
        f"byte 0x{error.object[error.start]:02X} is not UTF-8; the encoding may be Windows-1252 or Latin-1. "
        "Save the file as UTF-8, or convert it with `iconv -f ENCODING -t UTF-8`."
    )
