"""What `prepare` is asked to do, checked before any work."""

import math
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from mpitrain.data.formats import ids
from mpitrain.data.formats.base import split_columns
from mpitrain.data.formats.readers import check_columns
from mpitrain.data.kinds import CHAT, FOR_TRANSLATORS, KINDS, PAIRS, TEXT, CorpusKind
from mpitrain.data.vocabulary import Vocabulary
from mpitrain.errors import InputError

Files = str | os.PathLike | Sequence[str | os.PathLike] | None
ROLES = {role: kind for kind in KINDS.values() for form in kind.forms for role in form}
"""From each flag that names inputs to the kind of corpus that it makes."""
VOCAB_TYPES = ("unigram", "bpe", "char")
ALLOWABLE = ("unknown-tokens", "out-of-step", "numbers", "missing-shards")
DROPPING_LONG = "long"
"""It is allowed by giving `--max-length`."""
UNLIMITED = 10**7
"""Transformers writes a huge `model_max_length` where it knows none."""


@dataclass(frozen=True)
class Given:
    """A name on the command line: a file, a folder or a pattern."""

    number: int
    split: str
    role: str
    """A key of ROLES."""
    name: str


@dataclass(frozen=True)
class Options:
    """All that shapes a corpus besides its inputs, each named as its flag is."""

    columns: list[str] | None = None
    token_type: str | None = None
    ignore_keys: list[str] | None = None
    vocab: str | None = None
    """A given vocabulary's digest."""
    vocab_size: int | None = None
    vocab_type: str | None = None
    vocab_temperature: float | None = None
    symbols: list[str] | None = None
    prefix: str | None = None
    target_prefix: str | None = None
    source_lang: str | None = None
    target_lang: str | None = None
    max_length: int | None = None
    max_ratio: float | None = None
    deduplicate: bool = False
    valid_fraction: float | None = None


@dataclass(frozen=True)
class Request:
    kind: CorpusKind
    given: list[Given]
    options: Options
    vocab: Vocabulary | None
    """A given one, with any new symbols."""
    context: int | None
    """That of the model that the corpus is for, if it is known."""
    allowed: frozenset[str]
    """What would otherwise be refused."""


def read_request(
    flags: Mapping[str, Any],
    vocabulary: Vocabulary | None,
    context: int | None,
    translates: bool,
    allow: str | Collection[str] | None,
) -> Request:
    rest = dict(flags)
    given: list[Given] = []
    for split, flag_start in (("train", ""), ("valid", "valid_")):
        for role in ROLES:
            files = rest.pop(flag_start + role, None) or ()
            for name in [files] if isinstance(files, str | os.PathLike) else files:
                given.append(Given(len(given), split, role, os.fspath(name)))
    kind = _kind_of(given)
    _require(
        vocabulary or kind not in FOR_TRANSLATORS, f"--{kind.name} needs --vocab MODEL: the one that is to be trained"
    )
    kind = FOR_TRANSLATORS.get(kind, kind) if translates else kind
    options = Options(**rest)
    columns = split_columns(options.columns)
    options = replace(
        options,
        columns=None if columns is None else list(columns),
        vocab=vocabulary.digest if vocabulary else None,
        vocab_type=options.vocab_type or (None if vocabulary else "unigram"),
        symbols=_distinct(options.symbols),
        ignore_keys=_distinct(options.ignore_keys),
        prefix=options.prefix or None,
        target_prefix=options.target_prefix or None,
        source_lang=options.source_lang or None,
        target_lang=options.target_lang or None,
    )
    _check_vocabulary(options, kind)
    _check_tokens(options, vocabulary, any(one.role == "tokens" for one in given))
    _check_cleaning(options, kind, validated=any(one.split == "valid" for one in given))
    allowed = frozenset(_distinct(allow) or ())
    _require(allowed.issubset(ALLOWABLE), f"--allow takes {', '.join(ALLOWABLE)}")
    context = context or _context_of(vocabulary)
    if options.max_length:
        allowed |= {DROPPING_LONG}
    elif not kind.is_stream:
        options = replace(options, max_length=context or kind.max_length)
    if vocabulary and options.symbols:
        vocabulary = vocabulary.with_symbols(options.symbols)
    return Request(kind, given, options, vocabulary, context, allowed)


def _context_of(vocabulary: Vocabulary | None) -> int | None:
    """The longest sequence that a tokenizer's model reads, if the tokenizer says."""
    context = vocabulary.settings.get("model_max_length") if vocabulary else None
    return int(context) if context and context < UNLIMITED else None


def _distinct(given: str | Collection[str] | None) -> list[str] | None:
    return list(dict.fromkeys([given] if isinstance(given, str) else given or ())) or None


def _require(condition: object, message: str) -> None:
    if not condition:
        raise InputError(message)


def _kind_of(given: Sequence[Given]) -> CorpusKind:
    forms = [set(form) for kind in KINDS.values() for form in kind.forms]
    train, valid = ({one.role for one in given if one.split == split} for split in ("train", "valid"))
    choices = ", or ".join(" and ".join(f"--{role}" for role in form) for kind in KINDS.values() for form in kind.forms)
    _require(train in forms, f"give {choices}")
    _require(not valid or valid in forms, f"give {choices.replace('--', '--valid-')}")
    kinds = {ROLES[role] for role in train | valid}
    _require(len(kinds) == 1, "--text goes with --valid-text, pairs with validation pairs, and so on for each kind")
    _require(sum(one.name == "-" for one in given) < 2, "standard input (-) can be read only once")
    return kinds.pop()


def _check_vocabulary(options: Options, kind: CorpusKind) -> None:
    size, temperature = options.vocab_size, options.vocab_temperature
    _require(
        options.vocab or kind is not CHAT, "--chat needs --vocab MODEL: the model's tokenizer has its chat template"
    )
    _require(
        not options.vocab or (size, options.vocab_type, temperature) == (None, None, None),
        "--vocab brings its own size and type: leave out --vocab-size, --vocab-type and --vocab-temperature",
    )
    _require(options.vocab_type in (None, *VOCAB_TYPES), f"--vocab-type is one of {', '.join(VOCAB_TYPES)}")
    _require(size is None or 0 < size <= 10**7, "--vocab-size must be from 1 to 10,000,000")
    _require(temperature is None or 1 <= temperature < math.inf, "--vocab-temperature must be 1 or more")
    _require(
        temperature is None or (options.vocab_type, kind) != ("char", TEXT),
        "--vocab-temperature weights a sample, and --vocab-type char takes every character of --text",
    )
    for symbol in options.symbols or ():
        _require(symbol.isprintable() and symbol.split() == [symbol], f"a symbol has no white space: not {symbol!r}")
    for flag, prefix in (("--prefix", options.prefix), ("--target-prefix", options.target_prefix)):
        _require(prefix is None or kind.translates, f"{flag} is for pairs")
        _require(prefix is None or prefix.isprintable(), f"{flag} must be printable text on one line: not {prefix!r}")
    _require(
        not (options.source_lang or options.target_lang) or (kind.translates and options.vocab),
        "--source-lang and --target-lang are for pairs, with a multilingual model's --vocab; a tag goes in --prefix",
    )


def _check_tokens(options: Options, vocabulary: Vocabulary | None, has_tokens: bool) -> None:
    _require(options.token_type in (None, "uint16", "uint32"), "--token-type is uint16 or uint32")
    _require(has_tokens or not options.token_type, "--token-type is for --tokens")
    if has_tokens:
        _require(vocabulary, "--tokens needs --vocab: the tokenizer or model that made the ids")
        _require(vocabulary and vocabulary.size <= ids.MOST_IDS, f"--tokens takes up to {ids.MOST_IDS:,} different ids")


def _check_cleaning(options: Options, kind: CorpusKind, validated: bool) -> None:
    check_columns(options.columns, kind.column_counts, kind.columns)
    _require(
        not (options.ignore_keys and kind in (PAIRS, TEXT)), "--ignore-keys is for --chat, --preferences and --prompts"
    )
    length, ratio, fraction = options.max_length, options.max_ratio, options.valid_fraction
    _require(length is None or not kind.is_stream, "--max-length is not for --text, which training cuts to its context")
    _require(length is None or length >= 1, "--max-length must be 1 or more")
    _require(ratio is None or kind is PAIRS, "--max-ratio is for pairs")
    _require(ratio is None or 1 <= ratio < math.inf, "--max-ratio must be 1 or more")
    _require(
        fraction is None or (kind.is_stream and not validated),
        "--valid-fraction is for --text or --tokens, with no validation files",
    )
    _require(fraction is None or 0 <= fraction < 1, "--valid-fraction must be at least 0 and below 1")
