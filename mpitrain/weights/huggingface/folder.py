"""The files of a Hugging Face folder."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mpitrain.config import ModelConfig
from mpitrain.errors import InputError
from mpitrain.weights.huggingface.families import model_of, text_part
from mpitrain.weights.huggingface.family import Json

CONFIG = "config.json"
GENERATION = "generation_config.json"
WEIGHTS = "model.safetensors"
PICKLED_WEIGHTS = "pytorch_model.bin"
INDEX = ".index.json"
"""After the name of the weights, it names the list of the files that they are split into."""
WEIGHT_FILES = (WEIGHTS, WEIGHTS + INDEX, PICKLED_WEIGHTS, PICKLED_WEIGHTS + INDEX)
"""In the order of preference."""
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
PICKLED_ADAPTER = "adapter_model.bin"
TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
SPECIAL_TOKENS = "special_tokens_map.json"
CHAT_TEMPLATE = "chat_template.jinja"
NAMED_TEMPLATES = "additional_chat_templates/*.jinja"
ADDED_TOKENS = "added_tokens.json"
TOKEN_IDS = "vocab.json"
MARIAN_FILES = ("source.spm", "target.spm", TOKEN_IDS)
SENTENCEPIECE_FILES = ("spiece.model", "sentencepiece.bpe.model")
ORIGINAL = "original-vocabulary.model"
"""A vocabulary that was made here, beside its tokenizer.json, so that an export still fits its corpus."""
TOKENIZER_FILES = (TOKENIZER, TOKENIZER_CONFIG, SPECIAL_TOKENS, ADDED_TOKENS, CHAT_TEMPLATE, ORIGINAL, *MARIAN_FILES)
SMALL_FILES = (CONFIG, ADAPTER_CONFIG, GENERATION, *TOKENIZER_FILES)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Names the file in any complaint about it. A value of the wrong type may raise nearly anything."""
    try:
        yield
    except InputError as error:
        raise type(error)(f"{path}: {error}") from None
    except OSError as error:
        raise InputError(f"cannot read {error.filename or path}: {error.strerror or error}") from None
    except (ValueError, TypeError, LookupError, AttributeError, RuntimeError, ArithmeticError) as error:
        raise InputError(f"{path} is damaged ({error}); fetch or copy it again") from None


def read_json(path: Path) -> Json:
    """Empty if there is no such file."""
    with reading(path):
        return dict(json.loads(path.read_bytes()).items()) if path.exists() else {}


def json_bytes(value: Json) -> bytes:
    return json.dumps(value, ensure_ascii=False, indent=2).encode() + b"\n"


def read_config(folder: Path) -> Json:
    config = read_json(folder / CONFIG)
    with reading(folder / CONFIG):
        return text_part(config)


def read_model(folder: Path) -> ModelConfig:
    config = read_config(folder)
    with reading(folder / CONFIG):
        return model_of(config)


def is_adapter(folder: Path) -> bool:
    """If a folder holds a whole model too, Transformers takes the adapter, and so do we."""
    return (folder / ADAPTER_CONFIG).exists()


def has_tokenizer(folder: Path) -> bool:
    single = any((folder / name).exists() for name in (TOKENIZER, *SENTENCEPIECE_FILES))
    return single or all((folder / name).exists() for name in MARIAN_FILES)


def weight_choices(adapter: bool) -> tuple[str, ...]:
    return (ADAPTER_WEIGHTS, PICKLED_ADAPTER) if adapter else WEIGHT_FILES


def weight_files(folder: Path) -> list[str]:
    """Empty if there are no weights."""
    first = next((name for name in weight_choices(is_adapter(folder)) if (folder / name).exists()), None)
    if first is None or not first.endswith(INDEX):
        return [first] if first else []
    index = read_json(folder / first)
    with reading(folder / first):
        names = sorted(set(index["weight_map"].values()))
        if strays := [name for name in names if Path(name).name != name]:
            raise InputError(f"{strays[0]} is not a file of this folder")
    return names


def no_weights(name: str | Path, adapter: bool) -> InputError:
    return InputError(f"{name} has no weights: none of {', '.join(weight_choices(adapter))}")
