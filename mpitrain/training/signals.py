from mpitrain.stopping.signals import Signals, catching_signals, hold_signals

__all__ = ["Signals", "catching_signals", "hold_signals"]
