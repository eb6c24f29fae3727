"""Moved to `mpitrain.placement`."""

import importlib

choose_gpu = importlib.import_module("mpitrain.placement").choose_gpu
default_threads = importlib.import_module("mpitrain.placement").default_threads
