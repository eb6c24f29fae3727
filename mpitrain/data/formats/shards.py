"""The files that a folder or a pattern stands for, in order."""

import glob
import itertools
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
NUMBERED = re.compile(r"(?<!\d)(\d+)-of-(\d+)[^/]*$")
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
    """A folder that holds several splits gives only the files of `split`: train, valid or test."""
    if os.path.isdir(name):
        return _in_folder(name, split, say)
    if not os.path.lexists(name) and os.path.exists(f"{name}.idx"):  # Megatron names a pair of files by their stem.
        return [f"{name}.bin"]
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


def _variants(taken: Sequence[str], left: Sequence[str]) -> list[str]:
    """Such as train_sft and train_gen: names that are numbered apart, or whose endings another split has too."""

    def name_of(path: str) -> tuple[str, str]:
        name = re.split(r"[-_]?\d|\.", os.path.basename(path))[0]
        return name, "_".join(word for word in re.findall(r"[a-z]+", name.lower()) if word not in SPLITS)

    endings = {name_of(path)[1] for path in left if _split_of(path)}
    return sorted({name_of(path)[0] for path in taken if NUMBERED.search(path) or name_of(path)[1] in endings})


def missing_shards(paths: Sequence[str]) -> list[str]:
    """Those that names such as train-00002-of-00005 call for, and that are not in their folder."""
    missing = []
    series = {(path[: found.start()], found[2]): len(found[1]) for path in paths if (found := NUMBERED.search(path))}
    for (stem, total), digits in series.items():
        there = {
            int(NUMBERED.findall(path)[0][0])
            for path in glob.glob(f"{glob.escape(stem)}{'[0-9]' * digits}-of-{total}*")
        }
        first = 1 if int(total) in there else 0
        absent = (number for number in range(first, first + int(total)) if number not in there)
        missing += [f"{stem}{number:0{digits}}-of-{total}" for number in itertools.islice(absent, 9)]
    return missing


def _in_folder(folder: str, split: str, say: Callable[[str], None]) -> list[str]:
    found = glob.glob("**", root_dir=folder, recursive=True)
    found = _in_order([path for path in found if not os.path.isdir(os.path.join(folder, path))])
    found = [path for path in found if not NOT_DATA.fullmatch(os.path.basename(path))]
    found = [path for path in found if suffix_of(path) != ".idx"]
    if not found:
        raise InputError(f"the folder {folder} holds no data files")
    splits = {path: _split_of(path) for path in found}
    example = next((path for path in found if splits[path] == split), found[0])
    fix = f"Name the files by a pattern in quotes, such as '{os.path.join(folder, re.sub(r'[0-9]+', '*', example))}'."
    if any(splits.values()):
        taken = [path for path in found if splits[path] == split]
        if not taken:
            raise InputError(f"the folder {folder} has splits, but no {split} split: it holds {found[0]}. {fix}")
        left = [path for path in found if splits[path] != split]
        if alike := [path for path in left if not splits[path] and suffix_of(path) == suffix_of(taken[0])]:
            raise InputError(f"the folder {folder} names a split in {taken[0]}, but none in {alike[0]}. {fix}")
        if len(variants := _variants(taken, left)) > 1:
            raise InputError(f"the folder {folder} has several {split} splits ({', '.join(variants[:8])}). {fix}")
        if left:
            say(f"{folder}: taking the {split} split; other files left out: {len(left):,}, such as {left[0]}")
        if len(subsets := sorted({re.sub(r"\d+", "*", str(Path(path).parent)) for path in taken})) > 1:
            raise InputError(f"the folder {folder} holds several subsets ({', '.join(subsets[:8])}): name one of them")
        found = taken
    if len(kinds := sorted({re.sub(r"^\.\d+$", "", suffix_of(path)) or "no suffix" for path in found})) > 1:
        raise InputError(f"the folder {folder} holds several kinds of file ({', '.join(kinds[:8])}). {fix}")
    return [os.path.join(folder, path) for path in found]
