"""Chooses the layout: measures the hardware, and searches among the layouts with the models of `cost`."""

from mpitrain.plan.automatic import plan_layout

__all__ = ["plan_layout"]
