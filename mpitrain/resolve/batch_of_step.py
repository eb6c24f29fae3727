"""What a step trained on, for `inspect --batch`. It is found from the last logged position, and no step is replayed."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from mpitrain.config.stored import stored_config
from mpitrain.data.batches import Batches, Place, Position, training_batches
from mpitrain.data.corpus import Corpus
from mpitrain.data.examples import CORPUS, START, TARGET_ROWS
from mpitrain.errors import InputError
from mpitrain.resolve.resuming import locate_corpus
from mpitrain.run.files import METRICS, STARTS
from mpitrain.run.records import Record, last_records


def last_known(run: Path, start: Record, step: int) -> tuple[int, Position]:
    """The last step before this one whose position is on record, and that position."""
    for record in last_records(run / METRICS):
        if record["step"] <= start["step"]:
            break
        if record["step"] < step and "position" in record:
            return record["step"], record["position"]
    return start["step"], [list(Place(*place).position) for place in start["places"]]


def documents_in(corpus: Corpus, span: np.ndarray) -> list[int]:
    """The documents that an example has tokens of."""
    first = span[START]
    last = first + span[TARGET_ROWS] if corpus.traits.is_stream else first
    tokens = corpus.token_count("train")
    stretches = [(first, min(last, tokens - 1)), *([(0, last - tokens)] if last >= tokens else [])]  # Text is a ring.
    return [number for low, high in map(corpus.documents_at, stretches) for number in range(low, high + 1)]


def described(batches: Batches, corpora: list[Corpus], span: np.ndarray) -> Record:
    corpus = corpora[span[CORPUS]]
    traits, decode = corpus.traits, corpus.vocabulary.decode
    example = batches.read(span[None])
    record: Record = {"corpus": str(corpus.path)}
    if traits.translates:
        (record["source"],) = decode([example.source[: example.source_offsets[1]].tolist()])
    if traits.is_stream:
        sequences = [np.append(example.inputs[:1], example.labels)]
    else:
        # A language model's sequence has one token more than it has rows.
        ends = np.cumsum(np.diff(example.target_offsets) + (not traits.translates))
        first = span[START] + example.source_offsets[1]
        sequences = np.split(corpus.file.read("train/tokens", np.s_[first : first + ends[-1],]), ends[:-1])
    texts = decode([tokens.tolist() for tokens in sequences], keep_special=not traits.translates)
    record |= zip(("text", "rejected"), texts, strict=False)
    origins = corpus.origins(documents_in(corpus, span))
    record["documents"] = [{"file": file, "record": number} for file, number in origins]
    return record


def examples_of(run: Path, step: int) -> Iterator[Record]:
    """Each example's corpus, its text as it is stored, and the file and record of each document in it."""
    done = next(last_records(run / METRICS), {"step": 0})["step"]
    start = next((start for start in last_records(run / STARTS) if start["step"] < step), None)
    if not (start and 1 <= step <= done):
        raise InputError(f"{run} has no step {step:,}: " + (f"it has done {done:,}" if done else "it has trained none"))
    if "places" not in start:
        raise InputError(f"step {step:,} was trained by a release that did not record its place in the data")
    config = stored_config(start["batch_settings"])
    corpora = [
        locate_corpus(name, recorded["digest"], run, [recorded])
        for name, recorded in zip(config.data.corpora, start["corpora"], strict=True)
    ]
    batches = training_batches(corpora, config, [Place(*place) for place in start["places"]])
    known, position = last_known(run, start, step)
    for earlier in range(known + 1, step):
        position, _ = batches.advance(position, config.train.budget_at(earlier))
    for span in batches.spans_at(position, config.train.budget_at(step)):
        yield described(batches, corpora, span)
