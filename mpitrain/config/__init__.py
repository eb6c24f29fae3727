"""Settings: what they are, their presets, and how recipes and flags change them."""

from mpitrain.config.layout import Layout
from mpitrain.config.model import ModelConfig
from mpitrain.config.presets import PRESETS, preset_named
from mpitrain.config.recipes import Changes, changed, checked, differences, read_recipe, to_changes, to_toml
from mpitrain.config.settings import Config, DataConfig, TrainConfig

__all__ = [
    "PRESETS",
    "Changes",
    "Config",
    "DataConfig",
    "Layout",
    "ModelConfig",
    "TrainConfig",
    "changed",
    "checked",
    "differences",
    "preset_named",
    "read_recipe",
    "to_changes",
    "to_toml",
]
