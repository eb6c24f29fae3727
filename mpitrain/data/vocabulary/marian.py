"""Marian's vocabulary: a SentencePiece model for each side, and one table that numbers the pieces of both."""

import base64
import json
import re
from collections.abc import Iterable, Sequence
from functools import cached_property

from mpitrain.data.vocabulary.base import Ids, ImportedVocabulary, Vocabulary, by_id
from mpitrain.data.vocabulary.pieces import SPACE
from mpitrain.errors import InputError

UNKNOWN = "<unk>"
SPECIAL = ("</s>", UNKNOWN, "<pad>")
LANGUAGE = re.compile(r">>.*?<<", re.DOTALL)
"""Asks a multilingual model for a target language, as in ">>fr<< Good morning"."""
SOURCE, TARGET = 0, 1


class MarianVocabulary(ImportedVocabulary):
    kind = "marian"

    def _open(self) -> None:
        from sentencepiece import SentencePieceProcessor

        source, target, table = self.unpack()
        self._sides = [SentencePieceProcessor(model_proto=side) for side in (source, target)]
        self._added: dict[str, int] = self.extras.get("added_tokens", {})
        self.ids: dict[str, int] = json.loads(table) | self._added
        if UNKNOWN not in self.ids:
            raise InputError(f"vocab.json lacks {UNKNOWN}")
        self.size = max(self.ids.values()) + 1
        longest_first = sorted({*SPECIAL, *self._added}, key=len, reverse=True)
        self._whole = re.compile(f"({'|'.join(map(re.escape, longest_first))})")

    @staticmethod
    def pack(source_spm: bytes, target_spm: bytes, vocab_json: bytes) -> bytes:
        sides = {"source": base64.b64encode(source_spm).decode(), "target": base64.b64encode(target_spm).decode()}
        return json.dumps(sides | {"ids": json.loads(vocab_json)}).encode()

    def unpack(self) -> tuple[bytes, bytes, bytes]:
        model = json.loads(self.model)
        return base64.b64decode(model["source"]), base64.b64decode(model["target"]), json.dumps(model["ids"]).encode()

    def _encode(self, line: str, side: int) -> list[int]:
        pieces = []
        for index, text in enumerate(self._whole.split(line)):
            if index % 2:
                pieces.append(text)
            elif code := LANGUAGE.match(text):
                pieces += [code[0], *self._sides[side].Encode(text[code.end() :], out_type=str)]
            else:
                pieces += self._sides[side].Encode(text, out_type=str)
        return [self.ids.get(piece, self.ids[UNKNOWN]) for piece in pieces]

    def encode(self, lines: Sequence[str], threads: int = 1) -> list[list[int]]:
        return [self._encode(line, SOURCE) for line in lines]

    def encode_targets(self, lines: Sequence[str]) -> list[list[int]]:
        return [self._encode(line, TARGET) for line in lines]

    def encode_pairs(self, lines: Sequence[str], threads: int = 1) -> list[list[int]]:
        return [self._encode(line, index % 2) for index, line in enumerate(lines)]

    def decode(self, sequences: Iterable[Ids], keep_special: bool = False) -> list[str]:
        hidden = frozenset() if keep_special else self.special_ids
        return [self._decode([n for n in ids if n < self.size and n not in hidden]) for ids in sequences]

    def _decode(self, ids: list[int]) -> str:
        """A piece that the target's model does not know passes through it, with its sign for a space."""
        # Encoding drops the space before a token that was split off, so that token gets one back.
        pieces = [SPACE + self.tokens[n] if n in self.symbol_ids else self.tokens[n] for n in ids if self.tokens[n]]
        return self._sides[TARGET].DecodePieces(pieces).replace(SPACE, " ").strip() if pieces else ""

    @cached_property
    def tokens(self) -> list[str]:
        return by_id(self.ids)

    @cached_property
    def special_ids(self) -> frozenset[int]:
        return frozenset(self.ids[token] for token in SPECIAL if token in self.ids)

    @cached_property
    def symbol_ids(self) -> frozenset[int]:
        return frozenset(self._added.values()) - self.special_ids

    def with_symbols(self, symbols: Sequence[str]) -> Vocabulary:
        new = [symbol for symbol in symbols if symbol not in self.ids]
        ids = self.ids | {symbol: self.size + index for index, symbol in enumerate(new)}
        source, target, _ = self.unpack()
        model = self.pack(source, target, json.dumps(ids).encode()) if new else self.model
        added = self._added | {symbol: ids[symbol] for symbol in symbols}
        return self._load(model, self._header() | {"extras": {**self.extras, "added_tokens": added}})
