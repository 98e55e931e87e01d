"""Giving a site to each tensor that the target selects, and a plan to each op."""

import math
from collections import Counter
from collections.abc import Collection
from dataclasses import replace

from qatsync.capture.graph import Graph, Key, Port, Use, module_of, numbered, op_name
from qatsync.formats.recipe import Recipe, recipe_for
from qatsync.formats.scaled import ActivationFormat, WeightFormat
from qatsync.ops.base import WeightedOp
from qatsync.ops.experts import EXPERTS, Experts
from qatsync.ops.layers import Layer
from qatsync.ops.sites import (
    UNBOUNDED,
    ActivationSite,
    IntegerBias,
    OpPlan,
    Span,
    Stretch,
    WeightSite,
)
from qatsync.planning.experts import NOT_ASKED, with_experts
from qatsync.planning.folds import fold_of
from qatsync.planning.plan import Anchor, Plan
from qatsync.planning.scopes import plan_modules
from qatsync.planning.summary import list_layers
from qatsync.targets.base import Target
from qatsync.targets.selection import Selection


def make_plan(
    graph: Graph,
    recipe: Recipe,
    target: Target,
    pinned: Collection[str] = (),
    factored: Collection[str] = (),
) -> Plan:
    """The last two name the weight sites that get stored scales and input factors, if they can."""
    placement = _Placement(graph, recipe, target, pinned, factored)
    ops = placement.with_limits_at_readers()
    return Plan(
        graph=graph,
        recipe=recipe,
        target=target,
        ops=ops,
        modules=plan_modules(graph, ops),
        sites=tuple(placement.sites),
        spans=tuple(placement.spans),
        anchors=tuple(placement.anchors),
        weights=tuple(dict.fromkeys(placement.weights.values())),
        clips=tuple(placement.clips.values()),
        pinned=tuple(placement.pinned.values()),
        layers=list_layers(graph, placement.ops, placement.recipes, placement.float_reasons),
        factors=tuple(placement.factors.values()),
        recipes={module_of(key.path): own for key, own in placement.recipes.items()},
        causes=placement.causes(),
    )


class _Placement:
    def __init__(
        self,
        graph: Graph,
        recipe: Recipe,
        target: Target,
        pinned: Collection[str],
        factored: Collection[str],
    ) -> None:
        self.target, self.names, self._checkpointing = target, _op_names(graph), graph.checkpointing
        self.recipes, self.float_reasons = _recipes(graph, recipe, target)
        self.nodes = {key: graph.nodes[key] for key in self.recipes}
        self.clips: dict[str, Stretch] = {}
        self.pinned: dict[str, Stretch] = {}
        self.factors: dict[str, Stretch] = {}
        self._factored = factored if target.scales_inputs else ()
        self.weights = self._weight_sites(pinned)
        formats = {key: self._activation_format(key) for key in self.nodes}
        rules = max(recipe.placement, target.least_placement)
        self.selection = Selection(
            self.nodes, formats, set(self.weights), target.quantizes_input, rules
        )
        target.select(self.selection)
        self.selection.quantize_in_clamps()
        self.sites: list[ActivationSite] = []
        self.spans: list[Span] = []
        self.anchors: list[Anchor] = []
        self._shared: dict[tuple[Use, ActivationFormat, str], ActivationSite] = {}
        self.ops: dict[Key, OpPlan] = {}
        for key in self.nodes:
            self.ops[key] = self._op_plan(key)

    def with_limits_at_readers(self) -> dict[Key, OpPlan]:
        """See ``OpPlan.incoming``. If training has an op in between, the site stays before it."""
        ops = dict(self.ops)
        for key, op in self.ops.items():
            if (
                op.output
                and op.output.limits != UNBOUNDED
                and not self.nodes[key].escapes_in_training
            ):
                ((reader, _),) = self.nodes[key].users
                ops[key] = replace(ops[key], output=None)
                ops[reader] = replace(ops[reader], incoming=op.output)
        return ops

    def causes(self) -> dict[str, set[str]]:
        causes: dict[str, set[str]] = {}
        inputs, kernel_of = self.selection.inputs, self.selection.kernel_of
        for key, op in self.ops.items():
            for site in (op.weight, *op.inner, *op.inputs):
                if site is not None:
                    causes.setdefault(site.name, set()).add(module_of(key.path))
            if op.output is not None:
                # A reader that relies on this site would get one of its own without it.
                readers = [use.key for use in self.nodes[key].users if use in inputs]
                keys = [kernel_of[key], *readers] if key in kernel_of else readers
                causes[op.output.name] = {module_of(each.path) for each in keys}
        return causes

    def _activation_format(self, key: Key) -> ActivationFormat | None:
        recipe = self.recipes[key]
        if recipe is None or recipe.activations is None:
            return None
        sample_dims = len(self.nodes[key].weight_shape or (0, 0)) - 1
        return self.target.activation_format(recipe.activations, sample_dims)

    def _weight_sites(self, pinned: Collection[str]) -> dict[Key, WeightSite]:
        """The calls of a module share a site, unless they differ in format or shape."""
        calls: dict[tuple[str, WeightFormat, tuple[int, ...]], list[Key]] = {}
        for key, node in self.nodes.items():
            op, recipe, shape = node.op, self.recipes[key], node.weight_shape
            if isinstance(op, WeightedOp) and recipe and shape and (spec := op.weight_spec(recipe)):
                fmt = self.target.weight_format(spec, op.axis, shape)
                calls.setdefault((op_name(key), fmt, shape), []).append(key)
        sites: dict[Key, WeightSite] = {}
        for (_, fmt, shape), keys in calls.items():
            sites |= dict.fromkeys(keys, self._weight_site(keys, fmt, shape, pinned))
        return sites

    def _weight_site(
        self, keys: list[Key], fmt: WeightFormat, shape: tuple[int, ...], pinned: Collection[str]
    ) -> WeightSite:
        op, name = self.nodes[keys[0]].op, self.names[keys[0]]
        assert isinstance(op, WeightedOp)
        sources = tuple(dict.fromkeys(each for key in keys for each in self.nodes[key].weights))
        site = WeightSite(name, fmt, shape, sources, op.axis)
        if fmt.learned and op.has_one_weight:
            channels = 1 if fmt.axis is None else max(shape[fmt.axis], 1)
            site = replace(site, clips=_stretch(self.clips, op_name(keys[0]), channels))
        if name in pinned and op.has_one_weight and len(sources) == 1:
            size = math.prod(fmt.scales_shape(shape))
            site = replace(site, pinned=_stretch(self.pinned, name, size))
        is_matrix = isinstance(op, Layer) and not isinstance(op, Experts) and len(shape) == 2
        if name in self._factored and is_matrix and len(sources) == 1:
            site = replace(site, factors=_stretch(self.factors, name, shape[1 - op.axis]))
        return site

    def _op_plan(self, key: Key) -> OpPlan:
        node, name, selection = self.nodes[key], self.names[key], self.selection
        inputs = tuple(self._input_site(Use(key, i)) for i in range(len(node.inputs)))
        plan = OpPlan(name, inputs=inputs if any(inputs) else (), per_sample=node.per_sample)
        if key in selection.on_integers:
            fmt, port = selection.inputs[Use(key, 0)], Port(key, False, 0)
            spans = node.op.inner_sites(node.spans.get(0, (0, 0))).items()
            if 0 not in node.spans:  # a model without values
                spans = {name: (0.0, 0.0) for name, _ in spans}.items()
            inner = [self._site(f"{name}.{n}", Anchor(port, n), fmt, span) for n, span in spans]
            plan = replace(plan, inner=tuple(inner))
        if key in selection.outputs:
            anchor, fmt = Anchor(Port(key, True, 0)), selection.outputs[key]
            site = self._site(f"{name}.out", anchor, fmt, node.spans.get(None), self._limits(key))
            plan = replace(plan, output=site)
        if (weight := self.weights.get(key)) is None:
            return plan
        return replace(
            plan,
            weight=weight,
            fold=fold_of(key, selection, self._checkpointing),
            bias=self._integer_bias(key, plan, weight),
            rounded_before=Use(key, 0) in selection.inputs and not plan.inputs,
        )

    def _integer_bias(self, key: Key, plan: OpPlan, weight: WeightSite) -> IntegerBias | None:
        node, gain = self.nodes[key], self.target.bias_gain(weight.format)
        if gain is None or not node.holds_bias or self.selection.int8_format(key) is None:
            return None
        if plan.inputs:
            site = plan.inputs[0]
        else:
            (source,) = node.inputs[0]
            producer = None if source.producer is None else self.ops.get(source.producer)
            site = None if producer is None else producer.output
        return None if site is None else IntegerBias(site, gain)

    def _limits(self, key: Key) -> Span:
        """A last sigmoid sets none, since a loss needs gradients for its most wrong logits."""
        user = self.selection.only_user(key)
        if user is None or (user.kind == "sigmoid" and user not in self.selection.on_integers):
            return UNBOUNDED
        return self.nodes[user].op.limits

    def _input_site(self, use: Use) -> ActivationSite | None:
        if (fmt := self.selection.inputs.get(use)) is None:
            return None
        node, weight = self.nodes[use.key], self.weights.get(use.key)
        factored = "factored" if weight and weight.factors else ""
        anchor = Anchor(Port(use.key, False, use.position), factored)
        name = f"{self.names[use.key]}.in{use.position or ''}"
        if fmt.dynamic_dims:
            return ActivationSite(name, -1, fmt)
        source, *others = node.inputs[use.position]
        if others:
            return self._site(name, anchor, fmt, node.spans.get(use.position))
        if not factored and source.producer and self.selection.outputs.get(source.producer) == fmt:
            return None
        if (tensor := (source.first_use, fmt, factored)) not in self._shared:
            self._shared[tensor] = self._site(name, anchor, fmt, None)
        site = self._shared[tensor]
        # Users may read the value pooled or padded.
        self.spans[site.row] = _union(self.spans[site.row], node.spans.get(use.position))
        return site

    def _site(
        self,
        name: str,
        anchor: Anchor,
        fmt: ActivationFormat,
        span: Span | None,
        limits: Span = UNBOUNDED,
    ) -> ActivationSite:
        low, high = (min(max(end, limits[0]), limits[1]) for end in span or (0.0, 0.0))
        self.sites.append(ActivationSite(name, len(self.sites), fmt, limits))
        self.spans.append((low, high))
        self.anchors.append(anchor)
        return self.sites[-1]


def _recipes(
    graph: Graph, recipe: Recipe, target: Target
) -> tuple[dict[Key, Recipe | None], dict[Key, str]]:
    """The recipe of each op that gets a plan, and why some stay in float against the user's."""
    recipes: dict[Key, Recipe | None] = {}
    reasons: dict[Key, str] = {}
    asked = {key: recipe_for(recipe, module_of(key.path), key in graph.ends) for key in graph.nodes}
    if recipe.experts or target.always_quantizes_experts:
        asked, reasons = with_experts(graph, asked)
    settled = target.settle(graph, recipe, asked)
    for key, own in settled.items():
        node = graph.nodes[key]
        if isinstance(own, str):
            reasons[key], own = own, None
        if node.stack and EXPERTS.is_asked_for(_recipe(settled[node.stack])):
            own = None  # the stack's own site rounds its matrices
        if node.op.is_asked_for(own):
            recipes[key] = own
        elif own is not None and node.op == EXPERTS:
            reasons[key] = NOT_ASKED
    return recipes, reasons


def _recipe(settled: Recipe | str | None) -> Recipe | None:
    return None if isinstance(settled, str) else settled


def _stretch(table: dict[str, Stretch], name: str, size: int) -> Stretch:
    if name not in table:
        start = next(reversed(table.values())).stop if table else 0
        table[name] = Stretch(name, start, start + size)
    return table[name]


def _union(span: Span, other: Span | None) -> Span:
    if other is None or span == (0, 0):
        return other or span
    return min(span[0], other[0]), max(span[1], other[1])


def _op_names(graph: Graph) -> dict[Key, str]:
    """``module:kind``, with ``#n`` after either for all but its first use."""
    uses: Counter[str] = Counter()
    calls = {}
    for path in graph.eval_calls:
        calls[path] = numbered(module_of(path), uses[module_of(path)])
        uses[module_of(path)] += 1
    return {key: f"{calls[key.path]}:{numbered(key.kind, key.number)}" for key in graph.nodes}
