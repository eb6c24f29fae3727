"""Moved to `mpitrain.ending`."""

import importlib

end_job = importlib.import_module("mpitrain.ending").end_job
