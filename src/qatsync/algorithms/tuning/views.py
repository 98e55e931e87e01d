"""The part of a model's outputs that ``tune`` measures errors on."""

from collections.abc import Callable, Collection

from torch import Tensor, nn

from qatsync.algorithms.output_error import Outputs
from qatsync.capture.graph import module_of
from qatsync.formats.reference import widened
from qatsync.planning.plan import Plan
from qatsync.runtime.state import Root

_SMALLEST_VOCABULARY, _LIKELY_TOKENS = 4096, 64
_MOST_VALUES = 2**20  # of one output of one batch


class View:
    """What counts of one batch's outputs, as a linear function of them."""

    def __init__(self, exact: Outputs, vocabularies: Collection[int]) -> None:
        self._parts = {
            name: (x.shape, _view_of(x.detach(), vocabularies)) for name, x in exact.items()
        }
        # Beside logits, a hidden state's small channels are dead ones, and no outputs of their own.
        self._is_flat = any(_is_logits(x, vocabularies) for x in exact.values())

    def __call__(self, outputs: Outputs) -> dict[str, Tensor]:
        return {
            name: view(outputs[name]).flatten() if self._is_flat else view(outputs[name])
            for name, (shape, view) in self._parts.items()
            if name in outputs and outputs[name].shape == shape
        }


def vocabularies(root: Root) -> set[int]:
    """The widths of a language model's logits: a last layer scores the rows of an embedding.

    Width alone would also fit a decoder's pixels, or the hidden states of a large model.
    """
    graph = root._qatsync.plan.graph
    tokens = {each.num_embeddings for each in root.modules() if isinstance(each, nn.Embedding)}
    shapes = (node.weight_shape or () for key, node in graph.nodes.items() if key in graph.ends)
    widths = {size for shape in shapes if len(shape) == 2 for size in shape}
    return {size for size in widths & tokens if size >= _SMALLEST_VOCABULARY}


def last_layers(plan: Plan) -> list[str]:
    """The modules of the layers on which no other layer depends."""
    graph, read = plan.graph, 0
    layers = {key for key, node in graph.nodes.items() if node.op.is_layer}
    for ports, upstream in graph.tensors.items():
        if any(port.key in layers and not port.is_output for port in ports):
            read |= upstream
    ends = {module_of(key.path) for key in graph.ends}
    return [name for bit, name in enumerate(graph.modules) if name in ends and not read >> bit & 1]


def _is_logits(x: Tensor, vocabularies: Collection[int]) -> bool:
    return x.dim() > 1 and x.shape[-1] in vocabularies


def _view_of(exact: Tensor, vocabularies: Collection[int]) -> Callable[[Tensor], Tensor]:
    if _is_logits(exact, vocabularies):
        return _likely_tokens(exact)
    if exact.numel() <= _MOST_VALUES:
        return lambda x: x
    longest = max(range(exact.dim()), key=exact.size)
    index = (*[slice(None)] * longest, slice(None, None, -(-exact.numel() // _MOST_VALUES)))
    return lambda x: x[index]


def _likely_tokens(exact: Tensor) -> Callable[[Tensor], Tensor]:
    """Nearly all logits are of tokens that never come, and a shift of all changes nothing.

    The squared error of this view is twice the KL divergence, to second order.
    """
    logits, tokens = exact.topk(_LIKELY_TOKENS)
    chances = widened(logits).softmax(-1).nan_to_num(0.0)

    def view(x: Tensor) -> Tensor:
        x = widened(x.gather(-1, tokens)).where(chances > 0, 0.0)
        return (x - (x * chances).sum(-1, keepdim=True)) * chances.sqrt()

    return view
