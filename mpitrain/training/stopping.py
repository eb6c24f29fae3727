from mpitrain.comm import Communicator
from mpitrain.config import TrainConfig
from mpitrain.stopping import monitor
from mpitrain.stopping.monitor import Stop
from mpitrain.stopping.signals import Signals

__all__ = ["Stop", "StopMonitor"]


class StopMonitor(monitor.StopMonitor):
    def __init__(self, comm: Communicator, signals: Signals, config: TrainConfig, size: int) -> None:
        super().__init__(comm, signals, time_limit=config.time_limit, save_minutes=config.save_minutes, save_bytes=size)

    @property
    def reasons(self) -> list[str | None]:
        return [self.reason]
