"""The part of a model's outputs that ``tune`` measures errors on."""

from collections.abc import Callable, Collection, Mapping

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

    def __init__(self, exact: Outputs, vocabularies: Mapping[int, int]) -> None:
        widths = {vocabularies[x.shape[-1]] for x in exact.values() if _is_logits(x, vocabularies)}
        self._parts = {
            name: (x.shape, _view_of(x.detach(), vocabularies, widths)) for name, x in exact.items()
        }

    def __call__(self, outputs: Outputs) -> dict[str, Tensor]:
        return {
            name: view(outputs[name])
            for name, (shape, view) in self._parts.items()
            if name in outputs and outputs[name].shape == shape
        }


def vocabularies(root: Root) -> dict[int, int]:
    """The widths of a language model's logits, each with that of the states that they score.

    A last layer makes logits if it has an output for each row of an embedding.
    Width alone would also fit a decoder's pixels, or the hidden states of a large model.
    """
    graph = root._qatsync.plan.graph
    tokens = {each.num_embeddings for each in root.modules() if isinstance(each, nn.Embedding)}
    shapes = (node.weight_shape or () for key, node in graph.nodes.items() if key in graph.ends)
    pairs = (pair for shape in shapes if len(shape) == 2 for pair in (shape, shape[::-1]))
    return {size: width for size, width in pairs if size in tokens and size >= _SMALLEST_VOCABULARY}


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


def _view_of(
    exact: Tensor, vocabularies: Collection[int], hidden_widths: Collection[int]
) -> Callable[[Tensor], Tensor]:
    if _is_logits(exact, vocabularies):
        return _likely_tokens(exact)
    sample = _sample_of(exact)
    if exact.dim() > 2 and exact.shape[-1] in hidden_widths:
        # A hidden state's small channels are dead ones, and no outputs of their own.
        return lambda x: sample(x).unsqueeze(-1)
    return sample


def _sample_of(exact: Tensor) -> Callable[[Tensor], Tensor]:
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
        return ((x - (x * chances).sum(-1, keepdim=True)) * chances.sqrt()).flatten()

    return view
