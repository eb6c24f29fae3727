"""Where a run's corpora may be found, from another working folder or after a move."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path


def record(path: str, run: Path) -> dict[str, str]:
    """For a start's record. The first finds a file when the run has moved, the second when both have."""
    absolute = os.path.abspath(path)
    return {"absolute": absolute, "from_run": os.path.relpath(absolute, os.path.abspath(run))}


def candidates(name: str, run: Path, recorded: Sequence[Mapping[str, str]]) -> list[str]:
    """The files that may be the one that the run knew by this name, the likeliest first."""
    places = [name]
    for one in recorded:
        places += [one["absolute"], os.path.abspath(run / one["from_run"])]
    folder = Path(os.path.abspath(run))
    for above in (folder, *folder.parents):
        places += [str(above / name), str(above / Path(name).name)]
    return [place for place in dict.fromkeys(places) if os.path.isfile(place)]
