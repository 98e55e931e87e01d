"""Finding out, on any machine, whether a model survives having its batch split."""

from qatsync.parallel.check.findings import Finding, Result
from qatsync.parallel.check.verdict import check

__all__ = ["Finding", "Result", "check"]
