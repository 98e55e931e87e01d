"""The codes and scales of a prepared model's weights."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor, nn

from qatsync.distributed import shards
from qatsync.formats import reference
from qatsync.formats.scaled import StoredScales, WeightFormat
from qatsync.ops.layers import over_factors
from qatsync.ops.sites import WeightSite
from qatsync.ops.weight_sources import Stacked, StaleSource, WeightSource, transposed_key
from qatsync.runtime.changes import check_layers
from qatsync.runtime.quantizer import factors_in, fits, scales_in
from qatsync.runtime.state import Root, roots


@dataclass(frozen=True)
class QuantizedWeight:
    """A weight as codes and scales, as ``qatsync.quantized_weights`` yields it.

    Attributes:
        name: The weight's state-dict key.
        codes: In the weight's shape, and in ``format.number.dtype``.
        scales: With the weight's rank. They broadcast against the codes, except that with groups
            each stands for ``format.group_size`` consecutive codes of the input axis.
        format: Its number format and what shares a scale. ``format.label`` says so in words.
        dtype: That of the float weight.
        input_factors: What forward multiplies each input feature by, if ``tune`` gave it any. The
            codes are then those of the weight divided by them.
    """

    name: str
    codes: Tensor = field(repr=False)
    scales: Tensor = field(repr=False)
    format: WeightFormat
    dtype: torch.dtype
    input_factors: Tensor | None = field(default=None, repr=False)

    @classmethod
    def of(cls, name: str, weight: Tensor, fmt: WeightFormat, stored: StoredScales | None) -> Self:
        codes, scales = reference.quantize_weight(weight, fmt, stored)
        codes = fmt.number.encode(codes).reshape(weight.shape)
        return cls(name, codes, scales.reshape(fmt.scales_shape(weight.shape)), fmt, weight.dtype)

    def dequantize(self) -> Tensor:
        """The weight that forward computes with."""
        codes, scales = self.codes.to(self.scales.dtype), self.scales
        for axis, groups in enumerate(self.scales.shape):
            if groups not in (1, self.codes.shape[axis]):
                codes, scales = codes.unflatten(axis, (groups, -1)), scales.unsqueeze(axis + 1)
        return (codes * scales).reshape(self.codes.shape).to(self.dtype)

    def stored_as(self, stack: Stacked) -> Self:
        codes, scales = (stack.as_stack(rows, stack.count) for rows in (self.codes, self.scales))
        return replace(self, codes=codes, scales=scales)

    def transposed(self) -> Self:
        axis = None if self.format.axis is None else 1 - self.format.axis
        fmt = replace(self.format, axis=axis)
        return replace(self, codes=self.codes.T, scales=self.scales.T, format=fmt)


def quantized_weights(model: nn.Module) -> Iterator[QuantizedWeight]:
    """Each quantized weight exactly as forward uses it, one at a time, in the order of its use.

    A batch norm is not folded in: that changes a layer's scales and signs, but no code's size.
    A weight that forward computes, as under weight norm, is computed again from its parameters.
    It is named ``module.weight`` if its module has one of that shape, and otherwise after its op.

    On a sharded model all workers must iterate together. Each gets every weight whole.
    """
    prefixes = {module: shards.key_prefix(name) for name, module in model.named_modules()}
    return (weight for root in roots(model) for weight in _weights_of(root, prefixes[root]))


def _weights_of(root: Root, prefix: str) -> Iterator[QuantizedWeight]:
    check_layers(root)
    done = set()
    for site in root._qatsync.plan.weights:
        for source in site.sources:
            if (key := (source, site.format, site.clips, site.pinned, site.factors)) not in done:
                done.add(key)
                weight = read_weight(root, site, source)
                stored = scales_in(root, site, None)
                if weight.numel():
                    found = QuantizedWeight.of(source.name, weight, site.format, stored)
                    found = _as_stored(found, source)
                    name = prefix + shards.key_prefix(found.name).removesuffix(".")
                    yield replace(found, name=name, input_factors=factors_in(root, site))


def _as_stored(weight: QuantizedWeight, source: WeightSource) -> QuantizedWeight:
    """In the layout of its parameter, which the op may get transposed or flattened."""
    if isinstance(source.expression, Stacked):
        return weight.stored_as(source.expression)
    if weight.codes.dim() == 2 and (key := transposed_key(source.expression)):
        return replace(weight.transposed(), name=key)
    return weight


def read_weight(root: Root, site: WeightSite, source: WeightSource) -> Tensor:
    """One of a site's weights, in float, as its quantizer gets it."""
    try:
        weight = source.read(root)
        if not fits(site, weight):
            raise StaleSource(f"{source.name} has another shape")
    except StaleSource as error:
        raise ValueError(
            f"the model has changed since it was prepared: {error}. Call "
            "qatsync.refresh(model, example)."
        ) from None
    if weight.is_meta:
        raise ValueError(f"{source.name} is on the meta device; load the model's weights first")
    if not weight.isfinite().all():
        raise ValueError(f"{source.name} is not finite, so it has no codes")
    if (factors := factors_in(root, site)) is None:
        return weight
    return over_factors(weight, factors, site.axis)
