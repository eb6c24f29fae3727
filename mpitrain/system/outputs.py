"""The one check of an output, made before any work: what it may replace, and who may read it."""

import contextlib
import glob
import os
import stat
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from xopen import xopen

from mpitrain.errors import InputError
from mpitrain.system.files import is_stream

Name = str | os.PathLike[str]
MODEL_FILES = ("*config.json", "*.safetensors*", "*.bin*", "*.model", "*.spm", "*.jinja", "merges.txt", "vocab.json")
OWN_FILES = {
    "starts.jsonl": ("starts.jsonl", "metrics.jsonl", "config.toml", "end.json", "base.h5", "checkpoints/step-*"),
    "config.json": (*MODEL_FILES, "tokenizer.json", "added_tokens.json", "special_tokens_map.json"),
    "adapter_config.json": (*MODEL_FILES, "tokenizer.json"),
}
"""The files that make up a run, a model and an adapter, by the file that marks such a folder."""


class OutputKind(NamedTuple):
    name: str
    recognizes: Callable[[Path], bool]
    """Whether what lies at a path is of this kind, and so may be replaced."""
    is_folder: bool = False


def _is_text(path: Path) -> bool:
    with xopen(path, "rb", threads=0) as file:
        return b"\0" not in file.read(4096)


TEXT = OutputKind("text", _is_text)


def is_model(folder: Path) -> bool:
    """Whether the folder is marked as Hugging Face's model or adapter."""
    return any((folder / mark).exists() for mark in OWN_FILES if mark.endswith("config.json"))


def _own_files(folder: Path) -> list[Path]:
    """Empty unless the folder is a run or a model."""
    patterns = [pattern for mark, own in OWN_FILES.items() if (folder / mark).exists() for pattern in own]
    return [file for pattern in patterns for file in folder.glob(pattern)]


def _files_of(name: Name) -> Iterator[Path]:
    """What is read under a file's name, a folder's or a pattern. Other names, such as the hub's, give nothing."""
    found = [name] if os.path.exists(name) else glob.iglob(os.fspath(name), recursive=True)
    for path in map(Path, found):
        files = (_own_files(path) or path.rglob("*")) if path.is_dir() else [path]
        yield from (file for file in files if not is_stream(file) and file.exists())


def _is_empty(path: Path) -> bool:
    return not (os.listdir(path) if path.is_dir() else path.stat().st_size)


def _check_replacing(output: Path, kind: OutputKind, flag: str, sources: list[Path]) -> None:
    if output.is_dir() != kind.is_folder:
        raise InputError(f"cannot write {output}: it is {'not ' if kind.is_folder else ''}a folder")
    if source := next((source for source in sources if source.samefile(output)), None):
        raise InputError(f"{flag} would overwrite the input, {source}")
    if any(file.samefile(output) for file in _own_files(output.parent) if file.exists()):
        raise InputError(f"{flag} would overwrite {output}, which is part of the run or model {output.parent}")
    with contextlib.suppress(OSError, EOFError, ValueError, InputError):
        if _is_empty(output) or kind.recognizes(output):
            return
    raise InputError(f"{output} exists and is no {kind.name}. It is left as it is: remove it, or give another {flag}.")


def _withheld(sources: list[Path], place: Path) -> int:
    """A folder that both sides lie in guards both alike, so only the other folders on the way to a source count."""
    place = place.resolve()
    files = {source.resolve() for source in sources}
    folders = {folder for file in files for folder in file.parents} - {place, *place.parents}
    output_group = place.stat().st_gid if place.stat().st_mode & stat.S_ISGID else os.getegid()
    withheld = 0
    for paths, by_group, by_others in ((files, stat.S_IRGRP, stat.S_IROTH), (folders, stat.S_IXGRP, stat.S_IXOTH)):
        for status in map(os.stat, paths):
            if not status.st_mode & by_others:
                withheld |= stat.S_IRWXO
            if not status.st_mode & (by_group if status.st_gid == output_group else by_others):
                withheld |= stat.S_IRWXG
    return withheld


def privacy_of(inputs: Iterable[Name], output: Name) -> int:
    """The permission bits that an output must lack, so as to be no more readable than what it is made from."""
    place = next(above for above in Path(output).absolute().parents if above.is_dir())
    return _withheld([file for name in inputs for file in _files_of(name)], place)


def check(output: Name, kind: OutputKind, inputs: Iterable[Name], flag: str = "--out") -> int:
    """Refuses an output that cannot be written, or that would replace an input or something of another kind.

    `inputs` are all that it is made from, as the user named them. Returns `privacy_of` them.
    Call it on one rank, and give the result to `withholding` on all.
    """
    if output == "-" or (is_stream(Path(output)) and not os.path.isdir(output)):
        return 0
    path = Path(output)
    inputs = [name for name in inputs if name != "-"]
    if path.exists():
        _check_replacing(path, kind, flag, [file for name in inputs for file in _files_of(name)])
    # A folder that is there is filled where it is; all else is made in the nearest folder above.
    place = next(above for above in (path, *path.absolute().parents) if above.is_dir())
    if not os.access(place, os.W_OK) or (path.is_file() and not os.access(path, os.W_OK)):
        raise InputError(f"cannot write {output}: it is read-only, or {place} is")
    withheld = privacy_of(inputs, path)
    if path.is_file() and path.stat().st_mode & withheld:  # A file that is replaced passes its mode on.
        path.chmod(path.stat().st_mode & ~withheld)
    return withheld


@contextlib.contextmanager
def withholding(permissions: int) -> Iterator[None]:
    """Files and folders that are made meanwhile lack these permission bits."""
    before = os.umask(0o077)
    os.umask(before | permissions)
    try:
        yield
    finally:
        os.umask(before)
