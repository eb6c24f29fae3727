"""Chooses the layout: measures the hardware, and searches among the layouts with the models of `cost`."""

from mpitrain.plan.automatic import choose_layout, plan_layout

__all__ = ["choose_layout", "plan_layout"]
