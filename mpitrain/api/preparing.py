"""`mpitrain.prepare`."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mpitrain import storage
from mpitrain.api.common import PathLike, communicator
from mpitrain.comm import Communicator
from mpitrain.console import Console
from mpitrain.data.corpus import Corpus, read_vocabulary
from mpitrain.data.prepare import prepare as build_corpus
from mpitrain.data.prepare.options import Files
from mpitrain.data.vocabulary import Vocabulary
from mpitrain.errors import InputError
from mpitrain.weights.opening import open_vocabulary


def load_vocabulary(comm: Communicator, name: PathLike) -> tuple[Vocabulary, int | None, bool]:
    """As `open_vocabulary`, but also from a vocabulary file or a corpus, which have no context."""

    def is_model() -> bool:
        with contextlib.suppress(InputError), storage.open(Path(name), kind="checkpoint"):
            return True
        return not Path(name).is_file() and Path(name).suffix not in (".model", ".h5", ".json")

    def holds_translations() -> bool:
        with contextlib.suppress(InputError), contextlib.closing(Corpus(Path(name))) as corpus:
            return corpus.traits.translates
        return False

    if comm.ask_root(is_model):
        return open_vocabulary(comm, name, Console(comm.rank == 0))
    return comm.ask_root(lambda: (read_vocabulary(Path(name)), None, holds_translations()))


def prepare(
    out: PathLike,
    *,
    source: Files = None,
    target: Files = None,
    valid_source: Files = None,
    valid_target: Files = None,
    pairs: Files = None,
    valid_pairs: Files = None,
    text: Files = None,
    valid_text: Files = None,
    tokens: Files = None,
    valid_tokens: Files = None,
    token_type: str | None = None,
    valid_fraction: float | None = None,
    chat: Files = None,
    valid_chat: Files = None,
    preferences: Files = None,
    valid_preferences: Files = None,
    prompts: Files = None,
    valid_prompts: Files = None,
    columns: str | Sequence[str] | None = None,
    ignore_keys: str | Sequence[str] | None = None,
    vocab: PathLike | None = None,
    vocab_size: int | None = None,
    vocab_type: str | None = None,
    vocab_temperature: float | None = None,
    symbols: Sequence[str] | None = None,
    prefix: str | None = None,
    target_prefix: str | None = None,
    source_lang: str | None = None,
    target_lang: str | None = None,
    max_length: int | None = None,
    max_ratio: float | None = None,
    deduplicate: bool = False,
    allow: str | Sequence[str] | None = None,
    overwrite: bool = False,
    time_limit: str = "",
    comm: Any = None,
) -> Path:
    """Builds the corpus `out`, unless it is up to date, as `mpitrain prepare` does with the flags of these names.

    Give `source` and `target`, or another kind, such as `text` or `preferences`: each a file, folder, pattern or list.
    """
    flags = {name: value for name, value in locals().items() if name not in ("out", "vocab", "comm")}
    comm = communicator(comm)
    if vocab is None:
        return build_corpus(comm, out, **flags)
    vocabulary, context, translates = load_vocabulary(comm, vocab)
    return build_corpus(
        comm, out, vocab=vocabulary, vocab_names=[vocab], context=context, translates=translates, **flags
    )
