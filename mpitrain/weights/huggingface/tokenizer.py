"""A folder's tokenizer as a `Vocabulary`, and back. What is written reads back with the same digest."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from mpitrain.config import ModelConfig
from mpitrain.console import Console
from mpitrain.data.corpus import read_vocabulary
from mpitrain.data.direction import LANGUAGE_CODE, Direction, Framing
from mpitrain.data.vocabulary import MarianVocabulary, Vocabulary
from mpitrain.errors import InputError
from mpitrain.weights.huggingface.conversion import converted, from_published_pieces
from mpitrain.weights.huggingface.extra import library
from mpitrain.weights.huggingface.family import Json
from mpitrain.weights.huggingface.folder import (
    ADDED_TOKENS,
    CHAT_TEMPLATE,
    CONFIG,
    GENERATION,
    MARIAN_FILES,
    NAMED_TEMPLATES,
    ORIGINAL,
    SENTENCEPIECE_FILES,
    SPECIAL_TOKENS,
    TOKEN_IDS,
    TOKENIZER,
    TOKENIZER_CONFIG,
    has_tokenizer,
    json_bytes,
    read_config,
    read_json,
    read_model,
    reading,
)
from mpitrain.weights.spec import InferenceSpec

ROLES = ("bos_token", "eos_token", "pad_token", "unk_token")
KEPT = ("chat_template", "clean_up_tokenization_spaces", "model_max_length", "source_lang", "target_lang")
"""What else of tokenizer_config.json a vocabulary's settings carry. Its digest covers them, so the list is fixed."""
TOKEN_LISTS = ("additional_special_tokens", "extra_special_tokens")
MULTILINGUAL = ("NllbTokenizer", "MBartTokenizer", "MBart50Tokenizer")
"""The classes that take `src_lang`, and so are worth keeping in an export."""
MULTILINGUAL_KEYS = ("tokenizer_class", "src_lang", "tgt_lang", "legacy_behaviour")
WITHOUT_A_ROW = ("<mask>", "<image_soft_token>")
"""bart-large-cnn and Gemma 3's text models end their embedding just before one of these. It then counts as text."""


def listed(ids: Any) -> list[int]:
    return [] if ids is None else list(ids) if isinstance(ids, list) else [ids]


def content(token: Any) -> Any:
    return token["content"] if isinstance(token, dict) else token


def read_given(folder: Path) -> Json:
    given = read_json(folder / SPECIAL_TOKENS) | read_json(folder / TOKENIZER_CONFIG)
    if (folder / CHAT_TEMPLATE).exists():
        with reading(folder / CHAT_TEMPLATE):
            given["chat_template"] = (folder / CHAT_TEMPLATE).read_text("utf-8")
    with reading(folder):
        named = {path.stem: path.read_text("utf-8") for path in sorted(folder.glob(NAMED_TEMPLATES))}
    if named:
        default = {"default": given["chat_template"]} if (folder / CHAT_TEMPLATE).exists() else {}
        given["chat_template"] = [{"name": name, "template": text} for name, text in (default | named).items()]
    return given


def settings_of(given: Json, marks: Json, ids: dict[str, int]) -> Json:
    """Many folders leave the special tokens to their tokenizer's class, so config.json's ids fill the gaps."""
    tokens = {number: token for token, number in ids.items()}
    settings = {key: given.get(key) for key in KEPT}
    for role in ROLES:
        token = content(given.get(role)) or next(map(tokens.get, listed(marks.get(f"{role}_id"))), None)
        settings[role] = token if token in ids else None
    return {key: value for key, value in settings.items() if value is not None}


def listed_tokens(given: Json) -> list[str]:
    lists = (given[key] for key in TOKEN_LISTS if isinstance(given.get(key), list))
    return list(dict.fromkeys(content(token) for tokens in lists for token in tokens))


def other_special_tokens(given: Json, ids: dict[str, int]) -> Json:
    """Those beside `ROLES`, which chat templates may use."""
    named = given | (given[TOKEN_LISTS[1]] if isinstance(given.get(TOKEN_LISTS[1]), dict) else {})
    tokens = {key: content(token) for key, token in named.items() if key.endswith("_token") and key not in ROLES}
    found: Json = {key: token for key, token in tokens.items() if isinstance(token, str) and token in ids}
    if more := [token for token in listed_tokens(given) if token in ids]:
        found[TOKEN_LISTS[0]] = more
    return found


def added_tokens(folder: Path, given: Json) -> dict[str, int]:
    """For a tokenizer without tokenizer.json. Transformers has kept them in two places."""
    with reading(folder / TOKENIZER_CONFIG):
        described = {content(token): int(number) for number, token in given.get("added_tokens_decoder", {}).items()}
    return read_json(folder / ADDED_TOKENS) | described


def read_tokenizer_json(folder: Path, given: Json, model_type: str) -> bytes:
    """Made from a SentencePiece model, where a folder has only that."""
    if (folder / TOKENIZER).exists():
        with reading(folder / TOKENIZER):
            return (folder / TOKENIZER).read_bytes()
    path = next(folder / name for name in SENTENCEPIECE_FILES if (folder / name).exists())
    with reading(path):
        table = read_json(folder / TOKEN_IDS)
        added = added_tokens(folder, given)
        return json_bytes(
            from_published_pieces(path.read_bytes(), model_type, given, listed_tokens(given), table, added)
        )


def frame_of(tokenizer: Any) -> tuple[list[int], list[int]]:
    """The ids that a tokenizer puts before and after a text."""
    tokenizer.no_padding()
    ordinary = set(tokenizer.get_vocab(False).values()) - tokenizer.get_added_tokens_decoder().keys()
    text = tokenizer.encode(tokenizer.id_to_token(max(ordinary)), add_special_tokens=False)
    framed = tokenizer.post_process(text)
    before = [*framed.special_tokens_mask, 0].index(0)
    return framed.ids[:before], framed.ids[before + len(text) :]


def translator_settings(before: list[int], after: list[int], end: int, given: Json, ids: dict[str, int]) -> Json:
    """How a translator's sequences begin and end, where that is more than the end token."""
    if len(before) > 1 or after[:1] not in ([], [end]) or len(after) > 2:
        raise InputError(f"a tokenizer that puts the ids {before} before a text and {after} after it is not supported")
    frame = {"source_start": before, "source_end": after[1:], "target_start": before}
    languages = sorted(number for token, number in ids.items() if LANGUAGE_CODE.fullmatch(token))
    if languages and (before or after[1:]) and before != [ids.get(content(given.get("bos_token")) or "<s>")]:
        # Transformers sets the code from tokenizer_config.json, whatever tokenizer.json was saved with.
        language = given.get("src_lang")
        code = ids.get(f"__{language}__", ids.get(language or "", (before or after[1:])[0]))
        code = code if code in languages else ids.get("eng_Latn", ids.get("en_XX", languages[0]))
        kind = str(given.get("tokenizer_class")).removesuffix("Fast")
        at_end = {"NllbTokenizer": given.get("legacy_behaviour"), "MBart50Tokenizer": False}.get(kind, not before)
        frame = {"source_end" if at_end else "source_start": [code], "language_ids": languages}
    return {key: value for key, value in frame.items() if value}


def decoder_start(marks: Json) -> int:
    start = marks.get("decoder_start_token_id", marks.get("bos_token_id", marks.get("pad_token_id")))
    if start is None:
        raise InputError(f"decoder_start_token_id is missing from {CONFIG}")
    return start


def read_tokenizer(
    folder: Path, rows: int | None, translates: bool, console: Console, base: Path | None = None
) -> Vocabulary:
    """`rows` are the embedding's, if there is a model. `base` is the folder of an adapter's base, with its ids."""
    if not has_tokenizer(folder):
        raise InputError(
            f"{folder} has no {TOKENIZER}, no SentencePiece model, nor Marian's {', '.join(MARIAN_FILES)}. "
            "In Transformers, AutoTokenizer.from_pretrained(NAME).save_pretrained(FOLDER) writes one."
        )
    files = (file for place in (base, folder) if place for file in (read_config(place), read_json(place / GENERATION)))
    marks = {key: value for file in files for key, value in file.items() if value is not None}
    given = read_given(folder)
    extras: Json = {}
    marian = not (folder / TOKENIZER).exists() and (folder / MARIAN_FILES[0]).exists()
    if marian:
        if given.get("separate_vocabs"):
            raise InputError(f"{folder / TOKENIZER_CONFIG}: separate_vocabs = true is not supported")
        added = added_tokens(folder, given)
        with reading(folder):
            data = MarianVocabulary.pack(*((folder / name).read_bytes() for name in MARIAN_FILES))
            ids = json.loads(data)["ids"] | added
            extras["added_tokens"] = {token: n for token, n in added.items() if token not in ("</s>", "<unk>", "<pad>")}
    else:
        data = read_tokenizer_json(folder, given, marks.get("model_type", ""))
        with reading(folder / TOKENIZER):
            tokenizer = library("tokenizers").Tokenizer.from_buffer(data)
            ids = tokenizer.get_vocab()
            for token in WITHOUT_A_ROW:
                if token in ids and ids[token] == rows:
                    data = without_token(data, token)
                    del ids[token]
    with reading(folder):
        if not marian and (original := own_vocabulary(folder, data, translates)):
            return original
        settings = settings_of(given, marks, ids)
        ends = listed(marks.get("eos_token_id"))
        named = ids.get(settings.get("eos_token"))
        end = named if named in ends or not ends else ends[0]
        if end is None:
            raise InputError(f"neither eos_token_id in {CONFIG} nor eos_token in {TOKENIZER_CONFIG} names an end token")
        before, after = ([], [end]) if marian else frame_of(tokenizer)
        if translates:
            start = decoder_start(marks)
            settings |= translator_settings(before, after, end, given, ids)
            if not after:
                console.say("This tokenizer adds no end token to a source; mpitrain adds one.")
        elif len(before) > 1:
            raise InputError(f"a tokenizer that puts the ids {before} before a text is not supported")
        else:
            start = before[0] if before else end

        size = max(ids.values()) + 1
        if size > (rows or size) or not (0 <= start < size and 0 <= end < size):
            raise InputError(
                f"the tokenizer ({size} tokens) does not fit the model "
                f"({rows}, with start token {start} and end token {end})"
            )
        singles = [words[0] for words in marks.get("bad_words_ids", []) if len(words) == 1]
        banned = [token for token in (*marks.get("suppress_tokens", []), *singles) if 0 <= token < size]
        extras["stop_ids"] = sorted({stop for stop in (*ends, named) if stop is not None and 0 <= stop < size} - {end})
        extras["special_tokens"] = other_special_tokens(given, ids)
        if str(given.get("tokenizer_class")).removesuffix("Fast") in MULTILINGUAL:
            extras["tokenizer_config"] = {key: given[key] for key in MULTILINGUAL_KEYS if key in given}
        make = MarianVocabulary if marian else Vocabulary.from_tokenizer_json
        return make(data, start, end, banned, settings, {key: value for key, value in extras.items() if value})


def read_tokenizer_alone(folder: Path, console: Console) -> tuple[Vocabulary, int | None, bool]:
    """With the model's context, and whether it translates. There may be no model, or one of a family that we lack."""
    try:
        model = read_model(folder)
    except InputError:
        config = read_config(folder)
        translates = bool(config.get("is_encoder_decoder"))
        return read_tokenizer(folder, None, translates, console), config.get("max_position_embeddings"), translates
    translates = model.is_encoder_decoder
    return read_tokenizer(folder, model.vocab_size, translates, console), model.context, translates


def without_token(tokenizer_json: bytes, token: str) -> bytes:
    tokenizer = json.loads(tokenizer_json)
    tokenizer["added_tokens"] = [added for added in tokenizer["added_tokens"] if added["content"] != token]
    vocab = tokenizer["model"]["vocab"]
    if isinstance(vocab, dict):
        vocab.pop(token, None)
    else:
        vocab[:] = [entry for entry in vocab if entry[0] != token]
    return json_bytes(tokenizer)


def own_vocabulary(folder: Path, tokenizer_json: bytes, translates: bool) -> Vocabulary | None:
    """The one that an export's tokenizer was made from, unless the tokenizer has been changed since."""
    if not (folder / ORIGINAL).exists():
        return None
    original = read_vocabulary(folder / ORIGINAL)
    return original if converted(original, translates)[0] == json.loads(tokenizer_json) else None


def with_source_frame(tokenizer_json: bytes, framing: Framing) -> bytes:
    """For the classes that take tokenizer.json as it is, and not its language from tokenizer_config.json."""
    tokenizer = library("tokenizers").Tokenizer.from_buffer(tokenizer_json)
    before, after = ([tokenizer.id_to_token(n) for n in ids] for ids in (framing.source_start, framing.source_end))
    tokenizer.post_processor = library("tokenizers.processors").TemplateProcessing(
        single=[*before, "$A", *after],
        pair=[*before, "$A", "$B", *after],
        special_tokens=[(token, tokenizer.token_to_id(token)) for token in {*before, *after}],
    )
    return tokenizer.to_str().encode()


def language_settings(vocabulary: Vocabulary, direction: Direction, listed_before: list[str]) -> Json:
    codes = {"src_lang": direction.source_lang, "tgt_lang": direction.target_lang}
    settings: Json = {key: code.strip("_") for key, code in codes.items() if code}
    added = {vocabulary.tokens[number] for number in vocabulary.symbol_ids}
    if new := sorted(added.intersection(codes.values())):  # Only a special token is left out of decoded text.
        settings[TOKEN_LISTS[0]] = [*listed_before, *new]
    return settings


def tokenizer_files(vocabulary: Vocabulary, spec: InferenceSpec, model: ModelConfig) -> tuple[dict[str, bytes], Json]:
    """The files by name, and the special tokens' ids for config.json."""
    settings = {key: value for key, value in vocabulary.settings.items() if key in (*KEPT, *ROLES)}
    config: Json = {
        # The class that takes tokenizer.json as it is; the families' own classes rebuild it in their own way.
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_input_names": ["input_ids", "attention_mask"],  # `generate` refuses token_type_ids
    }
    if isinstance(vocabulary, MarianVocabulary):
        files = dict(zip(MARIAN_FILES, vocabulary.unpack(), strict=True))
        ids = vocabulary.ids
        config["tokenizer_class"] = "MarianTokenizer"
        if added := vocabulary.extras.get("added_tokens"):
            files[ADDED_TOKENS] = json_bytes(added)
    else:
        files = {TOKENIZER: vocabulary.model}
        if vocabulary.kind != "tokenizers":
            tokenizer, settings = converted(vocabulary, model.is_encoder_decoder)
            settings |= {"model_max_length": model.context, "clean_up_tokenization_spaces": False}
            files = {TOKENIZER: json_bytes(tokenizer), ORIGINAL: vocabulary.model}
        ids = library("tokenizers").Tokenizer.from_buffer(files[TOKENIZER]).get_vocab()
    config |= vocabulary.extras.get("tokenizer_config", {}) | vocabulary.extras.get("special_tokens", {})
    if vocabulary.language_ids:
        config |= language_settings(vocabulary, spec.only_direction, config.get(TOKEN_LISTS[0], []))
        if spec.only_direction.source_lang:
            files[TOKENIZER] = with_source_frame(files[TOKENIZER], Framing(vocabulary, spec.only_direction))
    if settings.get("model_max_length", spec.window) < spec.window:
        settings["model_max_length"] = spec.window
    if spec.template:
        settings["chat_template"] = spec.template
    files[TOKENIZER_CONFIG] = json_bytes(config | settings)
    marks = {f"{role}_id": ids.get(settings[role]) if role in settings else None for role in ("bos_token", "pad_token")}
    marks["eos_token_id"] = vocabulary.end_id
    if model.is_encoder_decoder:
        marks["decoder_start_token_id"] = vocabulary.start_id
    return files, marks
