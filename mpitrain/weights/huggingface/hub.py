"""Finds the folder that a name stands for: on disk, in the Hugging Face cache, or by a download."""

import re
from pathlib import Path
from typing import Literal

from mpitrain.console import Console
from mpitrain.errors import InputError, MpitrainError
from mpitrain.weights.huggingface.extra import library
from mpitrain.weights.huggingface.folder import (
    ADAPTER_CONFIG,
    CONFIG,
    INDEX,
    NAMED_TEMPLATES,
    SENTENCEPIECE_FILES,
    SMALL_FILES,
    TOKENIZER,
    TOKENIZER_CONFIG,
    has_tokenizer,
    is_adapter,
    no_weights,
    read_model,
    weight_choices,
    weight_files,
)

MODEL_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]{0,95}(@\w[\w./-]{0,95})?", re.ASCII)
"""After an @ comes a revision: a branch, a tag or a commit."""
ANSWER_SECONDS = 5.0
"""A compute node's firewall often drops packets instead of refusing them."""
Need = Literal["weights", "shape", "tokenizer"]
"""The part of a model that must be there. The last two take only its small files."""


def locate(name: str, console: Console, need: Need = "weights") -> Path:
    """On one rank."""
    if name and Path(name).is_dir():
        return Path(name).absolute()
    is_path = Path(split(name)[0].partition("/")[0]).is_dir()  # A mistyped one must not be sent to the hub.
    if is_path or not MODEL_NAME.fullmatch(name) or "--" in name or ".." in name:
        raise InputError(f"there is no run, checkpoint or model folder at {name!r}")
    try:
        library("huggingface_hub")
    except InputError as error:
        raise InputError(f"there is no folder {name}. If it is a model's name: {error}") from None
    return cached(name, need) or download(name, console, need)


def pinned(name: str, folder: Path) -> str:
    """A name for what `locate` found that means the same from any folder, and after the hub's model has changed."""
    return str(folder) if Path(name).is_dir() else f"{split(name)[0]}@{folder.name}"


def split(name: str) -> tuple[str, str | None]:
    repository, _, revision = name.partition("@")
    return repository, revision or None


def cached(name: str, need: Need) -> Path | None:
    """A whole copy is used without asking the hub, so a job neither waits for it nor changes model midway."""
    repository, revision = split(name)
    for config in (CONFIG, ADAPTER_CONFIG, *([TOKENIZER_CONFIG] if need == "tokenizer" else [])):
        path = library("huggingface_hub").try_to_load_from_cache(repository, config, revision=revision)
        if isinstance(path, str):
            folder = Path(path).parent
            files = weight_files(folder)
            has_weights = files and all((folder / file).exists() for file in files)
            has_text = is_adapter(folder) or has_tokenizer(folder)
            enough = {"weights": has_weights and has_text, "shape": True, "tokenizer": has_text}
            return folder if enough[need] else None
    return None


def download(name: str, console: Console, need: Need) -> Path:
    """The small files come first: a model that is refused costs no time, and a copy with weights is whole."""
    hub = library("huggingface_hub")
    repository, revision = split(name)
    try:
        info = hub.model_info(repository, revision=revision, timeout=ANSWER_SECONDS)
    except Exception as error:  # which ones depends on the HTTP library of its version
        raise InputError(f"there is no folder {name}, and {why_not(name, error)}") from None
    listed = {file.rfilename for file in info.siblings or ()}
    adapter = ADAPTER_CONFIG in listed
    if CONFIG not in listed and not adapter and need != "tokenizer":
        raise InputError(f"there is no folder {name}, and the model of that name has no {CONFIG}")

    def fetch(files: list[str]) -> Path:
        try:
            return Path(hub.snapshot_download(repository, revision=revision, allow_patterns=files))
        except Exception as error:
            reason = " ".join(str(error).split())
            raise MpitrainError(f"cannot download {name}: {reason} Run this again to go on.") from None

    console.say(f"Downloading {name} into {library('huggingface_hub.constants').HF_HUB_CACHE}")
    folder = fetch([*SMALL_FILES, NAMED_TEMPLATES, *(() if TOKENIZER in listed else SENTENCEPIECE_FILES)])
    if not adapter and need != "tokenizer":
        read_model(folder)
    if need != "weights":
        return folder
    first = next((file for file in weight_choices(adapter) if file in listed), None)
    if first is None:
        raise no_weights(name, adapter)
    fetch([first])
    return fetch(weight_files(folder)) if first.endswith(INDEX) else folder


def why_not(name: str, error: Exception) -> str:
    repository, revision = split(name)
    status = getattr(getattr(error, "response", None), "status_code", None)
    if status in (401, 403, 404):
        what = "model or revision" if revision else "model"
        return f"the Hugging Face hub offers no such {what} (HTTP {status}; a private one needs `hf auth login`)"
    command = f"hf download {repository} --revision {revision}" if revision else f"hf download {repository}"
    return (
        f"the Hugging Face cache has no whole model of that name, nor does the hub answer ({type(error).__name__}). "
        f"If it is a model's name, run `{command}` on a node with a network first."
    )
