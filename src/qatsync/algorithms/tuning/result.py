"""What ``tune`` returns."""

from dataclasses import dataclass

from qatsync.algorithms import overrides
from qatsync.formats.recipe import Recipe


@dataclass(frozen=True)
class Tuning:
    """What ``tune`` did. Print it.

    Attributes:
        recipe: The recipe that the model has now, with the overrides that were added.
        error: That of the outputs on the held-out batches, as a share of the float model's.
        calibrated_error: The same after ``calibrate`` alone.
        steps: A sentence for each thing that was done.
        lifted: The overrides that gave layers more bits, by module name. ``None`` is float.
    """

    recipe: Recipe
    error: float
    calibrated_error: float
    steps: tuple[str, ...]
    lifted: overrides.Overrides

    def __str__(self) -> str:
        lines = [
            f"The outputs are {self.error:.1%} off, where calibration alone leaves "
            f"{self.calibrated_error:.1%}.",
            *self.steps,
        ]
        width = max(map(len, self.lifted), default=0)
        lines += [f"  {name:{width}}  {_described(each)}" for name, each in self.lifted.items()]
        return "\n".join(lines)

    def __repr__(self) -> str:
        return str(self)


def _described(recipe: Recipe | None) -> str:
    if recipe is None:
        return "float"
    inputs = "float" if recipe.activations is None else f"{recipe.activations.bits}-bit"
    return f"{recipe.weights.bits}-bit weights, {inputs} activations"
