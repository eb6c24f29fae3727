"""A SentencePiece model."""

import itertools
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from mpitrain.data.vocabulary.base import Ids, Vocabulary
from mpitrain.errors import InputError

SPACE = "▁"
"""How SentencePiece spells a space."""


class SentencePieceVocabulary(Vocabulary):
    kind = "sentencepiece"

    def __init__(self, model: bytes) -> None:
        from sentencepiece import SentencePieceProcessor

        pieces = SentencePieceProcessor()
        pieces.LoadFromSerializedProto(model)
        self._pieces = pieces
        self.model = model
        self.size = pieces.GetPieceSize()
        self.end_id = pieces.eos_id()
        if self.end_id < 0:
            raise InputError("this SentencePiece model has no end token: train it with an eos_id of 0 or more")
        # A language model's vocabulary has a piece for the line end, and its documents follow an end token.
        for_text = pieces.PieceToId("\n") != pieces.unk_id()
        self.start_id = self.end_id if for_text or pieces.bos_id() < 0 else pieces.bos_id()
        self.banned_ids = tuple(sorted({pieces.pad_id(), pieces.unk_id(), pieces.bos_id()} - {-1, self.end_id}))

    def encode(self, lines: Sequence[str], threads: int = 1) -> list[list[int]]:
        return self._pieces.Encode(list(lines), num_threads=threads) if lines else []

    def encode_packed(
        self, lines: Sequence[str], threads: int = 1, pairs: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """Newer releases of SentencePiece give arrays, which spares a Python integer for every token."""
        if not lines or not hasattr(self._pieces, "EncodeAsNumpy"):
            return super().encode_packed(lines, threads, pairs)
        encoded = self._pieces.EncodeAsNumpy(list(lines), num_threads=threads)
        return np.concatenate(encoded), np.fromiter(map(len, encoded), np.int64, len(encoded))

    def decode(self, sequences: Iterable[Ids], keep_special: bool = False) -> list[str]:
        """The unknown token always shows, as " ⁇ ". No text is ever encoded as any other special token."""
        return [self._pieces.Decode(np.asarray(ids).tolist()) if len(ids) else "" for ids in sequences]

    @cached_property
    def tokens(self) -> list[str]:
        return self._pieces.IdToPiece(list(range(self.size)))

    @cached_property
    def special_ids(self) -> frozenset[int]:
        ids = list(range(self.size))
        return frozenset([self._pieces.unk_id(), *itertools.compress(ids, self._pieces.IsControl(ids))])

    @cached_property
    def symbol_ids(self) -> frozenset[int]:
        """Bytes, and the symbols that were given to the trainer. Only the first piece of BPE shares their score."""
        scores = self._pieces.GetScore(list(range(self.size)))
        return frozenset(number for number, score in enumerate(scores) if score == 0) - self.special_ids

    def with_symbols(self, symbols: Sequence[str]) -> Vocabulary:
        schema = _schema()
        model = schema.ModelProto.FromString(self.model)
        for symbol in symbols:
            piece = symbol.replace(" ", SPACE)
            found = model.pieces[self.tokens.index(piece)] if piece in self.tokens else model.pieces.add(piece=piece)
            if found.type not in (found.NORMAL, found.USER_DEFINED):
                raise InputError(f"{symbol!r} is a special token of this vocabulary: choose another symbol")
            found.type = found.USER_DEFINED
            found.score = 0
        return SentencePieceVocabulary(model.SerializeToString())


def _schema() -> Any:
    try:
        from sentencepiece import sentencepiece_model_pb2
    except ImportError:
        raise InputError("adding symbols to a SentencePiece model needs protobuf: pip install 'mpitrain[hf]'") from None
    return sentencepiece_model_pb2
