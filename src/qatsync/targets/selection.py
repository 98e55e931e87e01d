"""The tensors of a graph that are to be quantized, as a target's rules choose them."""

from collections.abc import Callable, Mapping

from qatsync.capture.graph import Key, Node, Source, Use
from qatsync.formats.scaled import ActivationFormat
from qatsync.ops.base import Op
from qatsync.ops.clamps import Clamp
from qatsync.ops.elementwise import Arithmetic
from qatsync.ops.norm import BatchNorm


class Selection:
    """Starts with the inputs of quantized layers. A target adds to ``inputs`` and ``outputs``.

    Args:
        formats: What the recipe gives the activations of each op; None for float.
        layers: The ops whose weights are quantized.
        placement: The version of the rules, as in ``Recipe``.
    """

    def __init__(
        self,
        nodes: Mapping[Key, Node],
        formats: Mapping[Key, ActivationFormat | None],
        layers: set[Key],
        quantizes_input: Callable[[Op], bool],
        placement: int,
    ) -> None:
        self.nodes, self.formats, self.layers, self.placement = nodes, formats, layers, placement
        self.folds = {key: norm for key in nodes if (norm := self._norm_after(key))}
        self.inputs = {
            Use(key, 0): fmt
            for key, node in nodes.items()
            if key in layers and quantizes_input(node.op) and (fmt := formats[key])
        }
        self.outputs: dict[Key, ActivationFormat] = {}
        self.on_integers: set[Key] = set()  # ops between layers, with all of their sites
        self.kernel_of: dict[Key, Key] = {}  # for a quantized output: the op whose kernel it ends

    def int8_format(self, key: Key) -> ActivationFormat | None:
        """The op's format, if it is one that integer kernels take."""
        fmt = self.formats[key]
        return fmt if fmt and fmt.is_static_int8 else None

    def layer_inputs(self) -> set[Source]:
        return {source for use in self.inputs for source in self.nodes[use.key].inputs[0]}

    def only_user(self, key: Key) -> Key | None:
        """The one op that reads this op's output, if it reads it as it is and nothing else."""
        node = self.nodes[key]
        if node.escapes or node.moved or len(node.users) != 1:
            return None
        (user,) = node.users
        return user.key if len(self.nodes[user.key].inputs[user.position]) == 1 else None

    def quantize_output(self, key: Key, fmt: ActivationFormat) -> None:
        """After the batch norm and the clamp that a runtime runs as one kernel with this op."""
        last = self.folds.get(key, key)
        last = self._fusing_user(last, Clamp) or last
        self.outputs[last], self.kernel_of[last] = fmt, key

    def run_on_integers(self, key: Key, fmt: ActivationFormat) -> None:
        self.on_integers.add(key)
        self.run_between_sites(key, fmt)

    def run_between_sites(self, key: Key, fmt: ActivationFormat) -> None:
        """With its inputs and its output quantized, but nothing inside it."""
        self.inputs.update({Use(key, i): fmt for i in range(len(self.nodes[key].inputs))})
        self.quantize_output(key, fmt)

    def quantize_in_clamps(self) -> None:
        """Quantize in a ReLU, where it is free, if all that read it would do so the same way."""
        for key, node in self.nodes.items():
            if isinstance(node.op, Clamp) and node.can_fuse and not (node.escapes or node.moved):
                formats = {self.inputs.get(user) for user in node.users}
                alone = all(len(self.nodes[u.key].inputs[u.position]) == 1 for u in node.users)
                if alone and len(formats) == 1 and (fmt := formats.pop()) and not fmt.dynamic_dims:
                    self.outputs.setdefault(key, fmt)

    def _norm_after(self, key: Key) -> Key | None:
        """A batch norm, or the sum that ends ``x * factor + shift``."""
        if key not in self.layers:
            return None
        product = self._fusing_user(key, Arithmetic) if self.placement > 1 else None
        if product is None or product.kind != "mul":
            return self._fusing_user(key, BatchNorm)
        total = self._fusing_user(product, Arithmetic)
        return total if total is not None and total.kind == "add" else None

    def _fusing_user(self, key: Key, family: type[Op]) -> Key | None:
        if (user := self.only_user(key)) is None:
            return None
        node = self.nodes[user]
        return user if isinstance(node.op, family) and node.can_fuse else None
