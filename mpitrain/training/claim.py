from mpitrain.training.run_lock import RunLock

__all__ = ["RunLock"]
