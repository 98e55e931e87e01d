"""Where a model's quantization error comes from."""

from qatsync.report.measure import report

__all__ = ["report"]
