"""Settings as checkpoints and a run's config.toml store them, whichever release wrote them."""

import tomllib
from functools import cache
from importlib import resources
from typing import Any

from mpitrain.config.recipes import Changes, changed, flattened
from mpitrain.config.settings import Config


@cache
def _before_they_existed() -> dict[str, Any]:
    return flattened(tomllib.loads(resources.files(__package__).joinpath("before.toml").read_text()))


def stored_config(stored: Changes) -> Config:
    """A setting that is newer than the run gets the value that the run was trained with, not today's default."""
    return changed(Config(), {**_before_they_existed(), **stored})
