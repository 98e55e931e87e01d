"""Finding out, on any machine, whether a model survives having its batch split."""

from qatsync.checking.findings import Finding, Result
from qatsync.checking.verdict import check

__all__ = ["Finding", "Result", "check"]
