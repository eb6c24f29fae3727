"""What the commands do, from Python. Under a launcher, every rank must make the same calls."""

from mpitrain.api.inference import Model, load
from mpitrain.api.preparing import prepare
from mpitrain.api.training import train, train_with

__all__ = ["Model", "load", "prepare", "train", "train_with"]
