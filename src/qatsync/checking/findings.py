"""What a check returns."""

import textwrap
from dataclasses import asdict, dataclass
from typing import Any

TORCH_DP = "nn.DataParallel"
DDP = "DDP"
QATSYNC_DP = "qatsync.DataParallel"
EVERY_WRAPPER = (TORCH_DP, DDP, QATSYNC_DP)


@dataclass(frozen=True)
class Finding:
    """One thing that ``qatsync.check`` noticed.

    Attributes:
        kind: One of the strings in docs/data-parallel.md, such as ``"sample-leak"``.
        module: The name of the module that it is in. The root's is ``""``.
        cause: What happens, in words.
        fix: What to do about it.
        breaks: The wrappers under which it gives an error or a wrong result. A note has none.
    """

    kind: str
    module: str
    cause: str
    fix: str
    breaks: tuple[str, ...] = ()

    @property
    def message(self) -> str:
        names = ", ".join([*self.breaks[:-2], " and ".join(self.breaks[-2:])])
        breaks = f" This breaks {names}." if self.breaks else ""
        return f"{self.cause}{breaks} {self.fix}"

    def __str__(self) -> str:
        head = f"{'FAULT' if self.breaks else 'note'} {self.kind} in {self.module or 'the model'}"
        return f"{head}\n{textwrap.indent(textwrap.fill(self.message, 96), '    ')}"


@dataclass(frozen=True)
class Result:
    """What ``qatsync.check`` found. Print it, or go through its ``findings``."""

    findings: list[Finding]

    @property
    def ok(self) -> bool:
        """Whether no finding breaks a wrapper. There may still be notes."""
        return not any(finding.breaks for finding in self.findings)

    def __bool__(self) -> bool:
        return self.ok

    def to_dict(self) -> dict[str, Any]:
        findings = [asdict(finding) | {"message": finding.message} for finding in self.findings]
        return {"ok": self.ok, "findings": findings}

    def __str__(self) -> str:
        faults = sum(bool(finding.breaks) for finding in self.findings)
        verdict = f"{faults} fault{'s' * (faults > 1)} found" if faults else "no fault found"
        return "\n".join([*map(str, self.findings), verdict])
