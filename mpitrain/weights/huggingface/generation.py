"""A folder's `InferenceSpec`: from and to generation_config.json, and keys of our own."""

from __future__ import annotations

import dataclasses
from pathlib import Path

from mpitrain.config import ModelConfig
from mpitrain.data.direction import Direction, Framing, language_codes
from mpitrain.data.vocabulary import Vocabulary
from mpitrain.weights.huggingface.family import Json
from mpitrain.weights.huggingface.folder import GENERATION, read_config, read_json, reading
from mpitrain.weights.spec import InferenceSpec, template_of

WINDOW = "training_window"
"""Our key, for a model that was trained on less than its context."""
DIRECTIONS = "training_directions"
"""Our key, for the prefixes and languages that a translator was trained with."""
NEUTRAL: Json = {
    "do_sample": None,
    "temperature": 1.0,
    "top_k": None,
    "top_p": 1.0,
    "min_p": 0.0,
    "num_beams": None,
    "length_penalty": None,
    "repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    "max_length": None,
    "max_new_tokens": None,
    "min_length": 0,
    "min_new_tokens": 0,
    "stop_strings": [],
    "forced_bos_token_id": None,
    "begin_suppress_tokens": [],
    "bad_words_ids": [],
    "top_h": None,
    "typical_p": 1.0,
    "epsilon_cutoff": 0.0,
    "eta_cutoff": 0.0,
    "penalty_alpha": 0.0,
    "dola_layers": None,
    "num_beam_groups": 1,
    "diversity_penalty": 0.0,
    "encoder_repetition_penalty": 1.0,
    "encoder_no_repeat_ngram_size": 0,
    "force_words_ids": [],
    "forced_decoder_ids": [],
    "sequence_bias": [],
    "exponential_decay_length_penalty": None,
    "guidance_scale": 1.0,
    "token_healing": False,
    "watermarking_config": None,
}
"""The keys that change which text Transformers writes, each with a value that asks for nothing."""
LONGEST_TRANSLATION = 512


def read_generation(given: Json, vocabulary: Vocabulary, translates: bool) -> Json:
    """Without what the vocabulary holds, or our search does anyway."""
    given = given | {"bad_words_ids": [words for words in given.get("bad_words_ids") or () if len(words) > 1]}
    if translates and given.get("begin_suppress_tokens") == [vocabulary.end_id]:
        del given["begin_suppress_tokens"]
    if (given.get("forced_bos_token_id"),) == vocabulary.target_start:
        del given["forced_bos_token_id"]
    if given.get("max_length") == 20:  # Older files spell out Transformers' default, which suits no model.
        del given["max_length"]
    generation = {key: given[key] for key, neutral in NEUTRAL.items() if given.get(key) not in (None, neutral)}
    return {"do_sample": False} | generation


def read_spec(folder: Path, model: ModelConfig, vocabulary: Vocabulary) -> InferenceSpec:
    """Transformers takes the generation settings from config.json only where they have no file of their own."""
    config = read_config(folder) | read_json(folder / GENERATION)
    given = read_json(folder / GENERATION) or config
    with reading(folder):
        generation = read_generation(given, vocabulary, model.is_encoder_decoder)
        directions = [Direction.of(stored) for stored in config.get(DIRECTIONS, ())]
        forced = generation.get("forced_bos_token_id", -1)
        if forced in language_codes(vocabulary).values():
            del generation["forced_bos_token_id"]
            directions = directions or [Direction(target_lang=vocabulary.tokens[forced])]
        return InferenceSpec(
            window=max(min(int(config.get(WINDOW) or model.context), model.context), 1),
            directions=tuple(directions),
            template=template_of(vocabulary),
            stop_ids=tuple(sorted(vocabulary.stop_ids)),
            generation=generation,
        )


def own_keys(spec: InferenceSpec, model: ModelConfig) -> Json:
    """What Transformers has no key for."""
    keys: Json = {}
    if spec.window < model.context:
        keys[WINDOW] = spec.window
    if spec.directions:
        keys[DIRECTIONS] = [dataclasses.asdict(direction) for direction in spec.directions]
    return keys


def generation_config(spec: InferenceSpec, vocabulary: Vocabulary, model: ModelConfig, marks: Json) -> Json:
    """It makes Transformers' `generate` start, stop and avoid tokens as mpitrain does."""
    generation = {key: value for key, value in marks.items() if value is not None} | dict(spec.generation)
    if len(spec.stop_ids) > 1:
        generation["eos_token_id"] = [vocabulary.end_id, *sorted(set(spec.stop_ids) - {vocabulary.end_id})]
    if unwanted := [*vocabulary.banned_ids, *range(vocabulary.size, model.vocab_size)]:
        generation["suppress_tokens"] = unwanted
    if not {"max_length", "max_new_tokens"} & generation.keys():  # Transformers would stop after 20 tokens.
        longest = max(spec.window, LONGEST_TRANSLATION) if model.is_encoder_decoder else spec.window
        generation["max_length"] = min(longest, model.context)
    if not model.is_encoder_decoder:
        return generation
    generation.setdefault("begin_suppress_tokens", [vocabulary.end_id])
    direction = spec.only_direction
    framing = Framing(vocabulary, direction)
    generation["decoder_start_token_id"] = framing.start_id
    if forced := [*framing.target_start, *vocabulary.encode_targets([direction.target_prefix.rstrip()])[0]]:
        generation["forced_bos_token_id"] = forced[0]
    return generation
