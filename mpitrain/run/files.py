"""Where things lie in a run's folder. docs/formats.md specifies them."""

import os
import re
from pathlib import Path

SETTINGS = "config.toml"
METRICS = "metrics.jsonl"
STARTS = "starts.jsonl"
ENDING = "end.json"
BASE = "base.h5"
REFERENCE_SCORES = "reference.h5"
FOLDER = "checkpoints"


def path_of(run: Path, step: int) -> Path:
    return run / FOLDER / f"step-{step:08d}.h5"


def saved_steps(run: Path) -> list[int]:
    """Oldest first."""
    folder = run / FOLDER
    names = os.listdir(folder) if folder.is_dir() else []
    return sorted(int(found[1]) for name in names if (found := re.fullmatch(r"step-(\d{8,})\.h5", name)))
