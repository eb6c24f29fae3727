"""Learns a vocabulary from a bounded sample of the whole corpus."""

import array
import io
import operator
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from mpitrain.batch import offsets_of
from mpitrain.console import Console
from mpitrain.data.prepare.blocks import RecordBlock, Records
from mpitrain.data.prepare.options import Given, Options
from mpitrain.data.prepare.pool import Series, WorkerPool
from mpitrain.data.vocabulary import Vocabulary
from mpitrain.errors import InputError
from mpitrain.system.hashing import splitmix64, stable_hash

SAMPLE_CHARACTERS = 20_000_000
"""SentencePiece needs about 30 bytes for each."""
CHARACTERS_A_PIECE = 400
SMALL_SIZE = 8000
LARGE_SIZE = 32000
LARGE_CHARACTERS = 50_000_000
SPECIAL_TOKENS = 4
BYTES = 256
SENTENCE = re.compile(r"[^\n]{1,1000}(?![^\s])|[^\n]{1,1000}")
"""The trainer passes over long lines, so they are cut, between words where possible."""


class _BlockSize(NamedTuple):
    corpus: int
    characters: int
    places: int
    """How far it advances the counter from which the sample is drawn: by a text of a pair, or by a character."""


def learn_characters(pool: WorkerPool, splits: Sequence[Series[RecordBlock]]) -> Vocabulary:
    """Collective."""
    seen: set[str] = set()
    for blocks in splits:
        pool.run("finding characters", blocks, lambda block: seen.update(*Records(block).texts))
    return Vocabulary.from_characters(pool.comm.all_reduce_object(seen, operator.or_))


def learn_pieces(
    pool: WorkerPool, blocks: Series[RecordBlock], given: Sequence[Given], options: Options, running_text: bool
) -> Vocabulary:
    """Collective. Without a size, it takes as many pieces as suit the corpus and as the corpus yields."""
    characters = Counter[int]()
    firsts = array.array("q", [0])
    for size in pool.map("checking", blocks, _measure):
        characters[size.corpus] += size.characters
        firsts.append(firsts[-1] + size.places)
    total = pool.comm.broadcast_object(characters.total())
    if not total:
        raise InputError("the training files hold no text, or no pair with both sides")
    asked = None if options.vocab_type == "char" else options.vocab_size
    most = asked or (LARGE_SIZE if total > LARGE_CHARACTERS else SMALL_SIZE)
    rates = sampling_rates(+characters, most, options.vocab_temperature or 1)
    draws = blocks.changed(lambda index, block: (block, firsts[index], rates.get(block.corpus, 0)))
    drawn = pool.map("sampling", draws, lambda item: _draw(*item))
    # Repeated lines say nothing new, and they make the trainer's search for substrings very slow.
    sample = list(dict.fromkeys(line for lines in drawn for line in lines))
    sample += filter(None, [options.prefix, options.target_prefix])
    if options.vocab_temperature:
        whole = sum(rate * characters[corpus] for corpus, rate in rates.items())
        for corpus, rate in rates.items():
            shares = f"{characters[corpus] / total:.1%} of the text, {rate * characters[corpus] / whole:.1%}"
            pool.console.say(f"{given[corpus].name}: {shares} of the vocabulary's sample")
    pool.console.say(f"training a {options.vocab_type} vocabulary on {len(sample):,} lines")

    def train_vocabulary() -> Vocabulary:
        return _train(sample, most, options, running_text, pool.console)

    vocabulary = pool.comm.ask_root(train_vocabulary)
    if asked not in (None, vocabulary.size):
        raise InputError(
            f"a vocabulary of {asked} pieces is too large for this corpus, whose words yield only "
            f"{vocabulary.size}: give --vocab-size {vocabulary.size} or less, or more text"
        )
    return vocabulary


def _measure(block: RecordBlock) -> _BlockSize:
    records = Records(block)
    if records.width == 2:
        return _BlockSize(block.corpus, sum(map(len, map(str.strip, records.texts))), len(records.texts))
    characters = sum(map(len, records.texts))
    return _BlockSize(block.corpus, characters, characters)


def sampling_rates(characters: Mapping[int, int], pieces: int, temperature: float) -> dict[int, float]:
    """The share of its lines that each corpus gives, so that the sample has them as `size ** (1 / temperature)`.

    No line is taken twice, so a fair sample is only as large as the smallest corpus allows. Where that is too
    little to learn the pieces from, the larger corpora give more.
    """
    weights = {corpus: size ** (1 / temperature) for corpus, size in characters.items()}
    shares = {corpus: weight / sum(weights.values()) for corpus, weight in weights.items()}
    fair = min((characters[corpus] / share for corpus, share in shares.items()), default=0)
    least = CHARACTERS_A_PIECE * pieces
    budget = min(max(fair, least / 4), max(SAMPLE_CHARACTERS, least))
    return {corpus: min(1.0, round(budget * share / characters[corpus], 12)) for corpus, share in shares.items()}


def _draw(block: RecordBlock, first: int, rate: float) -> list[str]:
    """A line is drawn by a hash of its place in the whole corpus, so neither ranks nor formats change the sample."""
    records = Records(block)
    if records.width == 2:
        lines = records.texts
        places = np.arange(len(lines))
    else:
        starts = offsets_of([len(text) for text in records.texts]).tolist()
        found = [
            (start, one) for start, text in zip(starts, records.texts, strict=False) for one in SENTENCE.finditer(text)
        ]
        lines = [one[0] for _, one in found]
        places = np.array([start + one.start() for start, one in found], np.int64)
    drawn = np.flatnonzero(splitmix64(stable_hash("sample"), first + places) / 2.0**64 <= rate)
    return [part for index in drawn.tolist() for part in SENTENCE.findall(lines[index])]


def _alphabet(sample: list[str], size: int, symbols: list[str], console: Console) -> dict[str, Any]:
    """Which characters get a piece of their own, and whether there is room to spell the others in bytes."""
    counts = Counter("".join(sample).replace(" ", "▁")) + Counter("▁")
    covered = np.cumsum(sorted(counts.values(), reverse=True)) / counts.total()
    free = size - SPECIAL_TOKENS - len(symbols)
    if len(counts) <= (free - BYTES) / 4:
        return {"byte_fallback": True, "character_coverage": 1.0}
    common = min(len(counts), int(np.searchsorted(covered, 0.9995)) + 2)
    if common <= free - BYTES:
        return {
            "byte_fallback": True,
            "character_coverage": 1.0 if len(counts) <= 2 * common <= free - BYTES else 0.9995,
        }
    with_bytes = size - free + BYTES + common
    if len(counts) > free:
        raise InputError(
            f"a vocabulary of {size} pieces is too small for the {len(counts)} different characters of this "
            f"corpus: give --vocab-size {min(with_bytes, size - free + len(counts))} or more"
        )
    console.say(f"below {with_bytes} pieces there is no room for bytes: characters not in the corpus will be lost")
    return {"byte_fallback": False, "character_coverage": 1.0}


def _train(sample: list[str], size: int, options: Options, running_text: bool, console: Console) -> Vocabulary:
    from sentencepiece import SentencePieceTrainer

    # The trainer makes no piece of a line end or a tab by itself.
    symbols = ["\n", "\t"] if running_text else []
    symbols += options.symbols or []
    model = io.BytesIO()
    try:
        SentencePieceTrainer.Train(
            sentence_iterator=iter(sample),
            model_writer=model,
            model_type=options.vocab_type,
            vocab_size=size,
            hard_vocab_limit=False,
            pad_id=0,
            unk_id=1,
            bos_id=2,
            eos_id=3,
            normalization_rule_name="identity",
            add_dummy_prefix=not running_text,
            remove_extra_whitespaces=not running_text,
            allow_whitespace_only_pieces=running_text,
            num_threads=8,  # The order of its sums depends on this, so it is fixed.
            minloglevel=2,
            user_defined_symbols=symbols,
            **_alphabet(sample, size, symbols, console),
        )
    except (RuntimeError, ValueError, OSError) as error:
        raise InputError(f"SentencePiece cannot make {size} pieces of this corpus: {error}") from error
    return Vocabulary.from_sentencepiece(model.getvalue())
