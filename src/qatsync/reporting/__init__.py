"""Where a model's quantization error comes from, and where its time goes."""

from qatsync.reporting.measure import report
from qatsync.reporting.speed import benchmark

__all__ = ["benchmark", "report"]
