"""The files that a folder or a pattern stands for, in order."""

import glob
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from mpitrain.data.formats.files import suffix_of
from mpitrain.errors import InputError

NOT_DATA = re.compile(
    r"(readme|licen[sc]e|citation|changelog)([.-].*)?|_success|_(common_)?metadata|.*\.(py|h5|lock|crc|md5|sha256)"
    r"|(dataset_infos?|dataset_dict|state)\.json|cache-.*\.arrow",
    re.IGNORECASE,
)
"""What Hugging Face and Spark keep beside the data, and corpora that were made from it."""
SPLITS = {
    "train": "train",
    "training": "train",
    "valid": "valid",
    "validation": "valid",
    "val": "valid",
    "dev": "valid",
    "test": "test",
    "testing": "test",
}


def find_shards(name: str, split: str, say: Callable[[str], None]) -> list[str]:
    """Of a folder that holds several splits, only the files of `split`: train, valid or test."""
    if os.path.isdir(name):
        return _in_folder(name, split, say)
    if os.path.lexists(name) or not glob.has_magic(name):
        return [name]
    if not (found := _in_order([path for path in glob.glob(name, recursive=True) if os.path.isfile(path)])):
        raise InputError(f"no file matches {name}")
    return found


def _in_order(paths: Sequence[str]) -> list[str]:
    """Numbers count by their value, so that part-2 comes before part-10."""
    return sorted(paths, key=lambda path: (re.sub(r"\d+", lambda digits: digits[0].zfill(20), path), path))


def _split_of(path: str) -> str | None:
    """By the last word of the path that names one."""
    return next((SPLITS[word] for word in reversed(re.findall(r"[a-z]+", path.lower())) if word in SPLITS), None)


def _in_folder(folder: str, split: str, say: Callable[[str], None]) -> list[str]:
    found = glob.glob("**", root_dir=folder, recursive=True)
    found = _in_order([path for path in found if not os.path.isdir(os.path.join(folder, path))])
    found = [path for path in found if not NOT_DATA.fullmatch(os.path.basename(path))]
    if not found:
        raise InputError(f"the folder {folder} holds no data files")
    fix = f"Name the files by a pattern in quotes, such as '{os.path.join(folder, re.sub(r'[0-9]+', '*', found[0]))}'."
    splits = {path: _split_of(path) for path in found}
    if any(splits.values()):
        taken = [path for path in found if splits[path] == split]
        if not taken:
            raise InputError(f"the folder {folder} has splits, but no {split} split: it holds {found[0]}. {fix}")
        left = [path for path in found if splits[path] != split]
        if alike := [path for path in left if not splits[path] and suffix_of(path) == suffix_of(taken[0])]:
            raise InputError(f"the folder {folder} names a split in {taken[0]}, but none in {alike[0]}. {fix}")
        if left:
            say(f"{folder}: taking the {split} split; other files left out: {len(left):,}, such as {left[0]}")
        if len(subsets := sorted({re.sub(r"\d+", "*", str(Path(path).parent)) for path in taken})) > 1:
            raise InputError(f"the folder {folder} holds several subsets ({', '.join(subsets[:8])}): name one of them")
        found = taken
    if len(kinds := sorted({re.sub(r"^\.\d+$", "", suffix_of(path)) or "no suffix" for path in found})) > 1:
        raise InputError(f"the folder {folder} holds several kinds of file ({', '.join(kinds[:8])}). {fix}")
    return [os.path.join(folder, path) for path in found]
