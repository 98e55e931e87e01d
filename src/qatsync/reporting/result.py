"""A report, and the forms that it prints and saves in."""

import json
import math
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from qatsync.algorithms import overrides
from qatsync.formats.recipe import Recipe
from qatsync.planning.plan import Plan
from qatsync.planning.summary import collapsed
from qatsync.reporting import page
from qatsync.reporting.row import HEADINGS, Row

_LIFTED = 5
# Pretrained ResNets and ViT-B in int8 are under 10% off, and no row alone makes them 5% off.
_HEALTHY_ERROR, _HEALTHY_EFFECT = 0.1, 0.05
PRINTED_ROWS = 20


@dataclass(frozen=True)
class Report:
    """What ``qatsync.report`` found.

    Attributes:
        rows: The sites and weights that the batches reached, worst first.
        output_error: With all of them quantized, the error of the worst output, over its norm.
            Channels that are far smaller than the others count as an output of their own.
        left_in_float: The reason for each layer that is not quantized, by its name.
        worst_output: Which output or channels ``output_error`` is of, in words.
    """

    rows: tuple[Row, ...] = field(repr=False)
    output_error: float
    left_in_float: dict[str, str]
    _plan: Plan = field(repr=False)
    worst_output: str = "the output"
    _fixed: tuple[str, ...] = field(default=(), repr=False)

    def propose(self, worst: int | None = None) -> Recipe:
        """The model's recipe, with overrides that give its ``worst`` rows more bits.

        By default these are the rows that do harm, five at most, and fixed arithmetic is left in
        float. A healthy model gets its recipe back as it is.
        """
        if worst is not None and worst < 0:
            raise ValueError(f"worst counts rows, so it cannot be {worst}")
        return overrides.with_overrides(self._plan.recipe, self._overrides(worst))

    def _overrides(self, worst: int | None = None) -> overrides.Overrides:
        if worst is not None:
            return overrides.lifting(self._plan, [row for row in self.rows[:worst] if row.effect])
        rows = self.rows[:_LIFTED] if self.output_error > _HEALTHY_ERROR else ()
        harmful = [row for row in rows if row.effect > _HEALTHY_EFFECT]
        return overrides.lifting(self._plan, harmful, to_float=self._fixed)

    def _advice(self) -> tuple[str, str]:
        """A sentence, and the code that it leads to, if any."""
        if proposed := self._overrides():
            return "Overrides that lift the worst rows:", overrides.as_code(proposed)
        if self.output_error > _HEALTHY_ERROR:
            return "The error is spread over many rows, so no few overrides would mend it.", ""
        return "No row does enough harm to need an override.", ""

    def table(self, rows: int | None = None) -> str:
        """The report as text, with its first ``rows`` rows or all."""
        cells = [HEADINGS, *(row.cells() for row in self.rows[:rows])]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines = [self._headline(), ""]
        for name, *figures in cells:
            lines.append("  ".join([name.ljust(widths[0]), *map(str.rjust, figures, widths[1:])]))
        if more := len(self.rows) + 1 - len(cells):
            lines.append(f"and {more} more")
        if self.left_in_float:
            lines += ["", "Left in float:"]
            lines += [f"  {name}: {why}" for name, why in collapsed(self.left_in_float).items()]
        return "\n".join([*lines, "", *filter(None, self._advice())])

    def _headline(self) -> str:
        return f"With everything quantized, {self.worst_output} is {self.output_error:.2%} off."

    def __str__(self) -> str:
        return self.table(PRINTED_ROWS)

    def to_dict(self) -> dict[str, Any]:
        """Plain data that is valid JSON: an infinite ``snr_db`` becomes ``None``."""
        rows = [
            asdict(row) | {"snr_db": row.snr_db if math.isfinite(row.snr_db) else None}
            for row in self.rows
        ]
        formats = ("weights", "activations", "embeddings")
        proposed = {
            name: recipe and {key: asdict(recipe)[key] for key in formats}
            for name, recipe in self._overrides().items()
        }
        return {
            "target": self._plan.target.name,
            "output_error": self.output_error,
            "worst_output": self.worst_output,
            "rows": rows,
            "left_in_float": self.left_in_float,
            "overrides": proposed,
        }

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write JSON or a self-contained HTML page, as the name ends."""
        suffix = Path(path).suffix.lower()
        if suffix == ".json":
            text = json.dumps(self.to_dict(), allow_nan=False)
        elif suffix == ".html":
            text = page.html(self.rows, self._headline(), self.left_in_float, *self._advice())
        else:
            raise ValueError(f"a report's name must end in .json or .html, not {str(path)!r}")
        Path(path).write_text(f"{text}\n", encoding="utf-8")
