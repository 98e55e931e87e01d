"""A report, and the forms that it prints and saves in."""

import json
import math
import os
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from qatsync.formats.recipe import Recipe
from qatsync.planning.plan import Plan
from qatsync.reporting import page, proposal
from qatsync.reporting.row import HEADINGS, Row

_LIFTED = 5
PRINTED_ROWS = 20


@dataclass(frozen=True)
class Report:
    """What ``qatsync.report`` found.

    Attributes:
        rows: The sites and weights that the batches reached, worst first.
        output_error: The error of the model's output, over its norm, with all of them quantized.
        left_in_float: The reason for each layer that is not quantized, by its name.
    """

    rows: tuple[Row, ...] = field(repr=False)
    output_error: float
    left_in_float: dict[str, str]
    _plan: Plan = field(repr=False)

    def propose(self, worst: int = _LIFTED) -> Recipe:
        """The model's recipe, with overrides that give its ``worst`` rows more bits."""
        if worst < 0:
            raise ValueError(f"worst counts rows, so it cannot be {worst}")
        recipe, added = self._plan.recipe, self._overrides(worst)
        earlier = {name: value for name, value in recipe.overrides.items() if name not in added}
        return replace(recipe, overrides=earlier | added)

    def _overrides(self, worst: int = _LIFTED) -> proposal.Overrides:
        return proposal.overrides(self._plan, [row for row in self.rows[:worst] if row.effect])

    def table(self, rows: int | None = None) -> str:
        """The report as text, with its first ``rows`` rows or all."""
        cells = [HEADINGS, *(row.cells() for row in self.rows[:rows])]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines = [f"With everything quantized, the output is {self.output_error:.2%} off.", ""]
        for name, *figures in cells:
            lines.append("  ".join([name.ljust(widths[0]), *map(str.rjust, figures, widths[1:])]))
        if more := len(self.rows) + 1 - len(cells):
            lines.append(f"and {more} more")
        if self.left_in_float:
            lines += ["", "Left in float:"]
            lines += [f"  {name}: {why}" for name, why in self.left_in_float.items()]
        lines += ["", "Overrides that lift the worst rows:", proposal.as_code(self._overrides())]
        return "\n".join(lines)

    def __str__(self) -> str:
        return self.table(PRINTED_ROWS)

    def to_dict(self) -> dict[str, Any]:
        """Plain data that is valid JSON: an infinite ``snr_db`` becomes ``None``."""
        rows = [
            asdict(row) | {"snr_db": row.snr_db if math.isfinite(row.snr_db) else None}
            for row in self.rows
        ]
        overrides = {
            name: recipe and {key: asdict(recipe)[key] for key in ("weights", "activations")}
            for name, recipe in self._overrides().items()
        }
        return {
            "target": self._plan.target.name,
            "output_error": self.output_error,
            "rows": rows,
            "left_in_float": self.left_in_float,
            "overrides": overrides,
        }

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write JSON or a self-contained HTML page, as the name ends."""
        suffix = Path(path).suffix.lower()
        if suffix == ".json":
            text = json.dumps(self.to_dict(), allow_nan=False)
        elif suffix == ".html":
            code = proposal.as_code(self._overrides())
            text = page.html(self.rows, self.output_error, self.left_in_float, code)
        else:
            raise ValueError(f"a report's name must end in .json or .html, not {str(path)!r}")
        Path(path).write_text(f"{text}\n", encoding="utf-8")
