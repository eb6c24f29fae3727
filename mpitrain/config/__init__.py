"""Settings: what they are, their presets, and how recipes and flags change them."""

from mpitrain.config.layout import Layout
from mpitrain.config.marks import Mark
from mpitrain.config.model import ModelConfig
from mpitrain.config.presets import PRESETS, preset_named
from mpitrain.config.recipes import (
    Changes,
    changed,
    changes_to,
    checked,
    differences,
    keys_with,
    read_recipe,
    to_changes,
    to_toml,
    values_with,
)
from mpitrain.config.settings import Config, DataConfig, TrainConfig

__all__ = [
    "PRESETS",
    "Changes",
    "Config",
    "DataConfig",
    "Layout",
    "Mark",
    "ModelConfig",
    "TrainConfig",
    "changed",
    "changes_to",
    "checked",
    "differences",
    "keys_with",
    "preset_named",
    "read_recipe",
    "to_changes",
    "to_toml",
    "values_with",
]
