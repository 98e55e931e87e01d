"""One process, one replica per device, and the result of the unwrapped model."""

from qatsync.data_parallel.wrapper import DataParallel

__all__ = ["DataParallel"]
