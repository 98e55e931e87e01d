"""What a runtime decides: the exact formats, where sites go, and how biases are rounded."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

from torch import nn

from qatsync.capture import graph as graphs
from qatsync.capture.graph import Graph, Key, Node
from qatsync.formats.fp4 import Float4E2M1
from qatsync.formats.recipe import Recipe, get_recipe
from qatsync.formats.scaled import ActivationFormat, WeightFormat
from qatsync.formats.specs import Activations, Weights, number_format
from qatsync.ops.base import Op
from qatsync.ops.layers import Layer
from qatsync.ops.sites import OpPlan
from qatsync.targets.selection import Selection


@dataclass(frozen=True)
class Target:
    """By default: symmetric formats, sites on the inputs of layers only, and float biases."""

    name: str

    signed_activations: ClassVar[bool] = True
    least_placement: ClassVar[int] = 1  # only a target with older stored state needs the old rules
    always_quantizes_experts: ClassVar[bool] = False  # as if each recipe had experts=True
    computes_in_float16: ClassVar[bool] = False  # if the file asks for it
    scales_inputs: ClassVar[bool] = False  # whether its files can hold WeightSite.factors
    holds_graph: ClassVar[bool] = True  # or else its files have only weights, by name
    exporter: ClassVar[str] = "onnx"  # the module of ``exporters`` that writes its files

    def for_model(self, model: nn.Module) -> Self:
        """With what it needs to know of this model, or a ``ValueError`` if it cannot run it."""
        return self

    def recipe(self, given: Recipe | str) -> Recipe:
        """A name stands for the nearest formats that the runtime has."""
        return get_recipe(given)

    def settle(
        self, graph: Graph, recipe: Recipe, asked: Mapping[Key, Recipe | None]
    ) -> dict[Key, Recipe | str | None]:
        """The recipe of each op, or the reason why it stays in float. It may refuse, too."""
        for each in (recipe, recipe.first_and_last, *recipe.overrides.values()):
            if each is not None and (problem := self.cannot_run(each)):
                raise ValueError(f"the target {self.name!r} {problem}")
        return dict(asked)

    def cannot_run(self, recipe: Recipe) -> str:
        """What is wrong with these formats, or "" if the runtime has them."""
        return ""

    def cannot_ship(self, ops: Mapping[Key, OpPlan], recipes: Mapping[str, Recipe | None]) -> str:
        """Why the runtime would refuse the file, or "". The model may train all the same."""
        return ""

    def caveats(self, ops: Mapping[Key, OpPlan], layers: Sequence[graphs.Layer]) -> list[str]:
        """Where the file will not run as trained, which the user should know before training."""
        return []

    def activation_format(self, spec: Activations, sample_dims: int) -> ActivationFormat:
        """``sample_dims`` is how many last axes one token or sample has."""
        number = number_format(spec, self.signed_activations)
        return ActivationFormat(number, spec.learned, sample_dims if spec.dynamic else 0)

    def weight_format(self, spec: Weights, axis: int, shape: tuple[int, ...]) -> WeightFormat:
        number = number_format(spec, signed=True).for_weights()
        if isinstance(number, Float4E2M1):
            raise ValueError(f"the target {self.name!r} has no {spec.format}; 'vllm' has")
        if spec.per == "tensor":
            return WeightFormat(number, None, None, spec.learned)
        fits = spec.per == "group" and len(shape) == 2 and shape[1 - axis] % spec.group_size == 0
        return WeightFormat(number, axis, spec.group_size if fits else None, spec.learned)

    def quantizes_input(self, op: Op) -> bool:
        return isinstance(op, Layer)

    def select(self, selection: Selection) -> None:
        """Add the tensors that have to be quantized besides the inputs of layers."""

    def time_saved(self, conv: Node, can_pad: bool) -> float:
        """By a convolution's integer kernel, in float multiply-adds. Below 0 if it is slower.

        Args:
            can_pad: Whether a file may give it more channels.
        """
        return 0.0

    def conversion_time(self, entering: int, leaving: int) -> float:
        """For this many values that go from float kernels to integer ones, and back."""
        return 0.0

    def bias_gain(self, weight: WeightFormat) -> int | None:
        """For a layer with int8 inputs: ``IntegerBias.gain``, or None for a float bias."""
        return None
