"""A Hugging Face model as tensors by name, one at a time, for files that hold no graph."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from qatsync.ops import adapters
from qatsync.ops.weight_sources import Stored, WeightSource, attribute
from qatsync.runtime.state import roots
from qatsync.runtime.weights import QuantizedWeight, quantized_weights
from qatsync.targets.language import LanguageTarget, Layout

Named = Iterator[tuple[str, Tensor | QuantizedWeight]]

_announcers: dict[nn.Module, Callable[[], Any]] = {}


def language_model(model: nn.Module) -> Any:
    root, *others = roots(model)
    if others:
        raise ValueError("this model holds several prepared ones; export each by itself")
    if any(map(adapters.learns_prompts, model.modules())):
        raise ValueError("this model has learned prompts, for which its file has no place")
    return root


def layout_of(root: Any) -> Layout:
    target = root._qatsync.plan.target
    assert isinstance(target, LanguageTarget)
    return target.layout


def check_tokenizer(tokenizer: Any) -> None:
    if not hasattr(tokenizer, "save_pretrained"):
        raise TypeError(
            "tokenizer= takes the model's tokenizer, as AutoTokenizer.from_pretrained returns it, "
            f"not {tokenizer!r}"
        )


def named_tensors(root: Any) -> Named:
    """The quantized weights, and then the rest. A tied float tensor has only its first name."""
    tensors, announce = unpaced(root), _announcers.get(root, lambda: None)
    announce()
    for pair in tensors:
        yield pair
        announce()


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
    held: dict[int, Tensor] = {}
    for key in layout_of(root).tensors:
        path, _, name = key.rpartition(".")
        owner = attribute(root, path)
        tensor = getattr(adapters.inner(owner), name)
        if key in done:
            continue
        if adapters.is_adapter(owner) and adapters.active_names(owner):
            yield key, _read(root, key)
        elif id(tensor) not in held:
            held[id(tensor)] = tensor
            yield key, _read(root, key)


def _read(root: nn.Module, key: str) -> Tensor:
    tensor = WeightSource(key, frozenset(), Stored(key, False)).read(root)
    if tensor.isnan().any():
        raise ValueError(f"{key} holds NaN, so there is nothing sound to export")
    return tensor
