"""Where a model's quantization error comes from."""

from qatsync.reporting.measure import report

__all__ = ["report"]
