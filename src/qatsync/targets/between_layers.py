"""Which ops between layers are worth running on integers, for a runtime on a CPU."""

from collections.abc import Collection

from qatsync.capture.graph import Key, Source
from qatsync.targets.selection import Selection


class BetweenLayers:
    """Ask about the ops in order, since each answer depends on the sites chosen before.

    Args:
        kernels: The kinds of op that have an integer kernel.
        functions: Activation functions that get no sites of their own, and may lie in between.
    """

    def __init__(
        self, selection: Selection, kernels: Collection[str], functions: Collection[str]
    ) -> None:
        self._selection, self._kernels, self._functions = selection, kernels, functions
        self._layer_inputs = selection.layer_inputs()
        self._feeding: set[Key] = set()  # the ops whose results reach a quantized input
        for key, node in reversed(list(selection.nodes.items())):
            is_between = key.kind in kernels or key.kind in functions
            reaches = (use in selection.inputs or use.key in self._feeding for use in node.users)
            if is_between and any(reaches):
                self._feeding.add(key)

    def can_run_on_integers(self, key: Key) -> bool:
        """Whether the op has a kernel, feeds a layer, and reads what is quantized in any case."""
        if key.kind not in self._kernels or key not in self._feeding:
            return False
        sources = {source for sources in self._selection.nodes[key].inputs for source in sources}
        return all(each in self._layer_inputs or self._follows_a_site(each) for each in sources)

    def _follows_a_site(self, source: Source) -> bool:
        """Whether a value is quantized, or is an activation function of one that is."""
        outputs = self._selection.outputs
        if source.producer is None or source.producer in outputs:
            return source.producer is not None
        before = self._selection.nodes[source.producer].inputs[0]
        is_function = source.producer.kind in self._functions
        return is_function and all(each.producer in outputs for each in before)
