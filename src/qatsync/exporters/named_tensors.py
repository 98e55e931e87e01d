"""A Hugging Face model as tensors by name, one at a time, for files that hold no graph."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from qatsync.exporters.own_code import about_own_code
from qatsync.ops import adapters
from qatsync.ops.weight_sources import Stored, WeightSource, attribute
from qatsync.runtime.state import only_root
from qatsync.runtime.weights import QuantizedWeight, quantized_weights
from qatsync.targets.language import LanguageTarget, Layout
from qatsync.targets.rebuilding import check_shapes, rebuilt
from qatsync.targets.replaced import about_replaced

Named = Iterator[tuple[str, Tensor | QuantizedWeight]]

_announcers: dict[nn.Module, Callable[[], Any]] = {}


def language_model(model: nn.Module) -> Any:
    root = only_root(model, "export each by itself")
    if any(map(adapters.learns_prompts, model.modules())):
        raise ValueError("this model has learned prompts, for which its file has no place")
    return root


def layout_of(root: Any) -> Layout:
    target = root._qatsync.plan.target
    assert isinstance(target, LanguageTarget)
    return target.layout


def notes_on(root: Any) -> list[str]:
    """A file without a graph is never run here, so only the config can be checked."""
    return [*about_replaced(root, rebuilt(root)), *about_own_code(root)]


def check_tokenizer(tokenizer: Any) -> None:
    if not hasattr(tokenizer, "save_pretrained"):
        raise TypeError(
            "tokenizer= takes the model's tokenizer, as AutoTokenizer.from_pretrained returns it, "
            f"not {tokenizer!r}"
        )


def named_tensors(root: Any) -> Named:
    """The quantized weights, and then the rest. A tied float tensor comes only once."""
    tensors, announce = unpaced(root), _announcers.get(root, lambda: None)
    shapes = {}
    announce()
    for key, tensor in tensors:
        shapes[key] = tuple((tensor.codes if isinstance(tensor, QuantizedWeight) else tensor).shape)
        yield key, tensor
        announce()
    tied = {key: shapes[first] for key, first in layout_of(root).ties.items() if first in shapes}
    check_shapes(tied | shapes, rebuilt(root))  # the model may have changed since prepare


@contextmanager
def paced(root: nn.Module, announce: Callable[[], Any]) -> Iterator[None]:
    """Inside, ``announce()`` runs before each tensor is read, for the workers that hold shards."""
    _announcers[root] = announce
    try:
        yield
    finally:
        del _announcers[root]


def unpaced(root: Any) -> Named:
    done: set[str] = set()
    if root._qatsync.quantizer is not None:
        for weight in quantized_weights(root):
            done.add(weight.name)
            yield weight.name, weight
    layout = layout_of(root)
    for key in layout.tensors:
        if key not in done and not _is_copy(root, key, layout.ties.get(key)):
            yield key, _read(root, key)


def _is_copy(root: nn.Module, key: str, source: str | None) -> bool:
    """Whether a loader may tie it. An adapter on either makes it a tensor of its own."""
    if source is None:
        return False
    tensors = []
    for path, _, name in (key.rpartition("."), source.rpartition(".")):
        owner = attribute(root, path)
        if adapters.is_adapter(owner) and adapters.active_names(owner):
            return False
        tensors.append(getattr(adapters.inner(owner), name))
    return tensors[0] is tensors[1]


def _read(root: nn.Module, key: str) -> Tensor:
    tensor = WeightSource(key, frozenset(), Stored(key, False)).read(root)
    if tensor.isnan().any():
        raise ValueError(f"{key} holds NaN, so there is nothing sound to export")
    return tensor
