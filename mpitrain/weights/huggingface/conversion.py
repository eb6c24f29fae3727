"""Restates a SentencePiece model or a vocabulary of characters as a tokenizer.json that gives the same ids."""

import base64
import json
import re
from typing import Any

from mpitrain.data.vocabulary import Vocabulary
from mpitrain.errors import InputError
from mpitrain.weights.huggingface.extra import library
from mpitrain.weights.huggingface.family import Json
from mpitrain.weights.huggingface.folder import TOKENIZER

SPACE = "▁"
CHARACTERS_MARK = "</s>"


def step(kind: str, **settings: Any) -> Json:
    return {"type": kind, **settings}


def replace(pattern: str, content: str) -> Json:
    return step("Replace", pattern={"Regex": pattern}, content=content)


def split(pattern: str, behavior: str) -> Json:
    return step("Split", pattern={"Regex": pattern}, behavior=behavior, invert=False)


def converted(vocabulary: Vocabulary, translates: bool) -> tuple[Json, Json]:
    """The tokenizer, and its special tokens by role."""
    convert = from_characters if vocabulary.kind == "characters" else from_pieces
    tokenizer, special, roles = convert(vocabulary.model)
    start = vocabulary.start_id
    end = vocabulary.end_id
    # Translators of these families start to decode from the padding token, and converters rely on it.
    roles |= {"bos_token": special[start], "eos_token": special[end], "pad_token": special[start]}
    if translates:
        return framed(tokenizer, special, before=[], after=[end]), roles
    return framed(tokenizer, special, before=[] if start == end else [start], after=[]), roles


def framed(tokenizer: Json, special: dict[int, str], before: list[int], after: list[int]) -> Json:
    """Completes a tokenizer with its special tokens, and with the ids that it puts round a text."""

    def marked(text: str) -> list[Json]:
        marks = [{"SpecialToken": {"id": special[mark], "type_id": 0}} for mark in before + after]
        return [*marks[: len(before)], {"Sequence": {"id": text, "type_id": 0}}, *marks[len(before) :]]

    used = {special[mark]: {"id": special[mark], "ids": [mark], "tokens": [special[mark]]} for mark in before + after}
    template = step("TemplateProcessing", single=marked("A"), pair=marked("A") + marked("B"), special_tokens=used)
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    added = [{"id": number, "content": token, **flags} for number, token in special.items()]
    return {"version": "1.0", "added_tokens": added, "post_processor": template, **tokenizer}


def from_published_pieces(
    model: bytes, model_type: str, given: Json, listed: list[str], table: dict[str, int], added: dict[str, int]
) -> Json:
    """For a folder with no tokenizer.json. Each family's class in Transformers numbers the pieces in its own way.

    `given` is tokenizer_config.json, `listed` its further special tokens, and `table` vocab.json.
    """
    tokenizer, _, _ = from_pieces(model)
    vocab = tokenizer["model"]["vocab"]
    pieces = list(dict(vocab))
    languages = [token for token in listed if token not in pieces and token not in table]
    if model_type in ("t5", "mt5"):
        count = given.get("extra_ids", 100 if model_type == "t5" else 0)
        appended = [f"<extra_id_{number}>" for number in reversed(range(count))]
        language = None
    elif model_type == "m2m_100" and table and languages:
        pieces = sorted(table, key=table.__getitem__)
        appended = languages
        language = f"__{given.get('src_lang') or 'en'}__"
    elif model_type == "mbart" and languages and "MBart50" in str(given.get("tokenizer_class")):
        pieces = ["<s>", "<pad>", "</s>", "<unk>", *pieces[3:]]  # fairseq's order
        appended = [*languages, "<mask>"]
        language = given.get("src_lang") or "en_XX"
    else:
        raise InputError(
            f"this model needs a {TOKENIZER}. In Transformers, "
            "AutoTokenizer.from_pretrained(NAME).save_pretrained(FOLDER) writes one."
        )
    tokens = list(dict.fromkeys([*pieces, *appended, *sorted(added, key=added.__getitem__)]))
    ids = {token: number for number, token in enumerate(tokens)}
    if any(ids[token] != number for token, number in (table | added).items()):
        raise InputError("the ids of its tokens have gaps, or are not in the usual order")
    if tokenizer["model"]["type"] == "Unigram":
        scores = dict(vocab)
        vocab = [[token, scores.get(token, 0.0)] for token in dict.fromkeys([*pieces, *appended])]
        tokenizer["model"] |= {"vocab": vocab, "unk_id": ids["<unk>"]}
    else:
        known = [pair for pair in tokenizer["model"]["merges"] if {*pair, "".join(pair)} <= ids.keys()]
        tokenizer["model"] |= {"vocab": {piece: ids[piece] for piece in pieces}, "merges": known}
    special = {ids[token]: token for token in ("<s>", "<pad>", "</s>", "<unk>", *tokens[len(pieces) :]) if token in ids}
    return framed(tokenizer, special, before=[ids[language]] if language else [], after=[ids["</s>"]])


def from_characters(stored: bytes) -> tuple[Json, dict[int, str], dict[str, str]]:
    """Its unknown token is missing, so that a strange character is an error there too."""
    tokens = [CHARACTERS_MARK, *json.loads(stored)["characters"]]
    model = step("WordLevel", vocab={token: number for number, token in enumerate(tokens)}, unk_token="<unk>")
    tokenizer = {"pre_tokenizer": split(r"[\s\S]", "Isolated"), "decoder": step("Fuse"), "model": model}
    return tokenizer, {0: CHARACTERS_MARK}, {}


def from_pieces(stored: bytes) -> tuple[Json, dict[int, str], dict[str, str]]:
    proto = library("sentencepiece.sentencepiece_model_pb2").ModelProto()
    try:
        proto.ParseFromString(stored)
    except library("google.protobuf.message").DecodeError as error:
        raise ValueError(error) from None
    trainer = proto.trainer_spec
    kinds = proto.SentencePiece
    pieces = proto.pieces
    if trainer.model_type == trainer.WORD or trainer.treat_whitespace_as_suffix:
        raise InputError("a SentencePiece model of whole words, or with treat_whitespace_as_suffix, cannot be exported")
    special = {n: piece.piece for n, piece in enumerate(pieces) if piece.type in (kinds.CONTROL, kinds.UNKNOWN)}
    unknown = next(n for n, piece in enumerate(pieces) if piece.type == kinds.UNKNOWN)
    symbols = sorted((p.piece for p in pieces if p.type == kinds.USER_DEFINED and p.piece[1:]), key=len, reverse=True)
    splits = [split("|".join(map(re.escape, symbols)), "Isolated")] if symbols else []
    splits.append(split("(?<=<0)x(?=[0-9A-F]{2}>)", "MergedWithNext"))  # text that spells a byte's name is text
    if trainer.model_type == trainer.UNIGRAM:
        scores = [[piece.piece, piece.score] for piece in pieces]
        model = step("Unigram", unk_id=unknown, vocab=scores, byte_fallback=trainer.byte_fallback)
    else:
        model = step(
            "BPE",
            unk_token=special[unknown],
            fuse_unk=True,
            byte_fallback=trainer.byte_fallback,
            ignore_merges=bool(symbols),
            vocab={piece.piece: number for number, piece in enumerate(pieces)},
            merges=merges({piece.piece: piece.score for piece in pieces if piece.type == kinds.NORMAL}),
        )
    decoders = [replace(SPACE, " "), step("ByteFallback"), step("Fuse")]
    if proto.normalizer_spec.add_dummy_prefix:
        decoders.append(replace(r"\A ", ""))
    tokenizer = {
        "normalizer": step("Sequence", normalizers=normalizers(proto.normalizer_spec)),
        "pre_tokenizer": step("Sequence", pretokenizers=splits),
        "decoder": step("Sequence", decoders=decoders),
        "model": model,
    }
    return tokenizer, special, {"unk_token": special[unknown]}


def merges(scores: dict[str, float]) -> list[list[str]]:
    """SentencePiece joins any two neighbours that spell a piece, the best piece first."""
    pairs = ([p[:cut], p[cut:]] for p in sorted(scores, key=lambda p: -scores[p]) for cut in range(1, len(p)))
    return [pair for pair in pairs if pair[0] in scores and pair[1] in scores]


def normalizers(spec: Any) -> list[Json]:
    steps = []
    if spec.precompiled_charsmap:
        steps.append(step("Precompiled", precompiled_charsmap=base64.b64encode(spec.precompiled_charsmap).decode()))
    if spec.remove_extra_whitespaces:
        steps += [replace(rf"\A +|[ {SPACE}]+\z", ""), replace(" +", " ")]
    if spec.add_dummy_prefix:
        steps.append(step("Prepend", prepend=SPACE))
    return [*steps, replace(" ", SPACE)]
