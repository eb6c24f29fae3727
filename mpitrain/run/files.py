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


def kept_model(run: Path, digest: str) -> Path:
    """A teacher or a reference that was another run's checkpoint."""
    return run / f"model-{digest[:16]}.h5"


def is_prunable(model: Path) -> bool:
    """Whether it belongs to a run, which may remove it or be removed."""
    return model.parent.name == FOLDER or bool(re.fullmatch(rf"{BASE}|model-[0-9a-f]{{16}}\.h5", model.name))


def saved_steps(run: Path) -> list[int]:
    """Oldest first."""
    folder = run / FOLDER
    names = os.listdir(folder) if folder.is_dir() else []
    return sorted(int(found[1]) for name in names if (found := re.fullmatch(r"step-(\d{8,})\.h5", name)))
