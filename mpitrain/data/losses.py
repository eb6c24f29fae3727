"""The former name of `round_trip`."""

from mpitrain.data.round_trip import kinds_of_loss

__all__ = ["kinds_of_loss"]
