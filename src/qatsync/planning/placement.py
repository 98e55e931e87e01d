"""Deciding which tensors of a graph are quantized, by the rules of the target."""

import math
from collections import Counter
from dataclasses import replace

from qatsync.capture.graph import Graph, Key, Path, Source, Use, module_of
from qatsync.formats.recipe import Recipe, recipe_for
from qatsync.formats.specs import ActivationFormat, WeightFormat
from qatsync.ops import UNBOUNDED, Span
from qatsync.planning.plan import ActivationSite, Clips, Fold, Layer, OpPlan, Plan
from qatsync.targets import Target


class Placement:
    """First finds the inputs and outputs that have to be quantized, then gives each a site."""

    def __init__(self, graph: Graph, recipe: Recipe, target: Target) -> None:
        self.nodes, self.target = graph.nodes, target
        self.recipes = {
            key: recipe_for(recipe, module_of(key.path), key in graph.ends) for key in self.nodes
        }
        self.names = _op_names(graph)
        self.sites: list[ActivationSite] = []
        self.clips: dict[str, Clips] = {}
        self.spans: list[Span] = []  # each site's provisional range
        self._checkpointing = graph.checkpointing
        self._folds = {key: norm for key in self.nodes if (norm := self._norm_after(key))}
        self._inputs = {Use(key, 0): grid for key in self.nodes if (grid := self._layer_grid(key))}
        self._outputs: dict[Key, ActivationFormat] = {}
        self._integer: set[Key] = set()
        self._heads: dict[Key, Key] = {}  # for a quantized output: the op whose kernel it ends
        if target.both_sides:
            self._choose_integer_ops()
        else:
            self._choose_skip_connections()
        self._choose_clamps()
        self.steps: dict[Key, OpPlan] = {}
        self._shared: dict[tuple[Use, ActivationFormat], ActivationSite] = {}
        for key in self.nodes:
            self.steps[key] = self._step(key)

    def plan(self, recipe: Recipe, layers: tuple[Layer, ...]) -> Plan:
        recipes = {module_of(key.path): own for key, own in self.recipes.items()}
        sites, clips = tuple(self.sites), tuple(self.clips.values())
        return Plan(recipe, self.target, sites, clips, layers, recipes, self._causes())

    def _causes(self) -> dict[str, set[str]]:
        causes: dict[str, set[str]] = {}
        for key, step in self.steps.items():
            for part in (step if step.weight else None, step.gate, *step.inputs):
                if part is not None:
                    causes.setdefault(part.name, set()).add(module_of(key.path))
            if step.output is not None:
                # A reader that relies on this site would get one of its own without it.
                readers = [u.key for u in self.nodes[key].users if u in self._inputs]
                keys = [self._heads[key], *readers] if key in self._heads else readers
                causes[step.output.name] = {module_of(each.path) for each in keys}
        return causes

    def is_quantized_layer(self, key: Key) -> bool:
        return self.nodes[key].weight_shape is not None and self.recipes[key] is not None

    def _grid(self, key: Key) -> ActivationFormat | None:
        recipe = self.recipes[key]
        if recipe is None or recipe.activations is None:
            return None
        sample_dims = len(self.nodes[key].weight_shape or (0, 0)) - 1
        return self.target.activation_grid(recipe.activations, sample_dims)

    def _byte_grid(self, key: Key) -> ActivationFormat | None:
        """Runtimes have integer kernels for static 8-bit activations only."""
        grid = self._grid(key)
        return grid if grid and grid.qmax - grid.qmin == 255 and not grid.dynamic_dims else None

    def _layer_grid(self, key: Key) -> ActivationFormat | None:
        op = self.nodes[key].op
        takes_input = op.role == "weighted" and (op.has_kernel or not self.target.both_sides)
        return self._grid(key) if takes_input and self.is_quantized_layer(key) else None

    def _only_user(self, key: Key) -> Key | None:
        """The one op that reads this op's output, if it reads it as it is and nothing else."""
        node = self.nodes[key]
        if node.escapes or node.moved or len(node.users) != 1:
            return None
        (user,) = node.users
        return user.key if len(self.nodes[user.key].inputs[user.position]) == 1 else None

    def _norm_after(self, key: Key) -> Key | None:
        user = self._only_user(key)
        if user is None or not self.is_quantized_layer(key):
            return None
        return user if self.nodes[user].op.role == "norm" and self.nodes[user].plain else None

    def _tail(self, key: Key) -> Key:
        """The last of the ops that a runtime runs as one kernel with this one."""
        key = self._folds.get(key, key)
        user = self._only_user(key)
        if user is not None and self.nodes[user].op.role == "clamp" and self.nodes[user].plain:
            return user
        return key

    def _choose_integer_ops(self) -> None:
        """An op between layers runs on integers if what it reads is quantized in any case.

        That keeps masks, residual streams around a layer norm and post-processing in float.
        """
        feeds_layer: set[Key] = set()
        for key, node in reversed(self.nodes.items()):
            reads_on = node.op.role in ("integer", "gated", "clamp", "curve")
            if reads_on and any(u in self._inputs or u.key in feeds_layer for u in node.users):
                feeds_layer.add(key)
        layer_inputs = {s for use in self._inputs for s in self.nodes[use.key].inputs[0]}
        for key, node in self.nodes.items():
            if (grid := self._byte_grid(key)) is None:
                continue
            if node.op.needs_output and self.is_quantized_layer(key):
                self._quantize_output(key, grid)
            elif node.op.role in ("integer", "gated") and key in feeds_layer:
                sources = {source for sources in node.inputs for source in sources}
                if all(s in layer_inputs or self._is_near_grid(s) for s in sources):
                    self._integer.add(key)
                    self._inputs.update({Use(key, i): grid for i in range(len(node.inputs))})
                    self._quantize_output(key, grid)

    def _quantize_output(self, key: Key, grid: ActivationFormat) -> None:
        tail = self._tail(key)
        self._outputs[tail], self._heads[tail] = grid, key

    def _is_near_grid(self, source: Source) -> bool:
        """Whether a value is quantized, or is an activation function of one that is."""
        if source.producer is None or source.producer in self._outputs:
            return source.producer is not None
        node = self.nodes[source.producer]
        is_function = node.op.role in ("curve", "clamp")
        return is_function and all(s.producer in self._outputs for s in node.inputs[0])

    def _choose_skip_connections(self) -> None:
        """A residual add joins the kernel of the convolution before it if its skip is quantized."""
        convs = {self._folds.get(key, key): key for key in self.nodes if key.kind == "conv"}
        features, order = self._features(), {key: i for i, key in enumerate(self.nodes)}
        for key, node in self.nodes.items():
            if key.kind != "add" or (grid := self._byte_grid(key)) is None:
                continue
            mains = [
                (convs[source.producer], position)
                for position, (source, *others) in enumerate(node.inputs)
                if not others
                and source.producer in convs
                and Use(convs[source.producer], 0) in self._inputs
                and self._only_user(source.producer) == key
            ]
            if mains:
                # Of two convolutions, the shortcut is the one whose input was made first.
                _, main = max(mains, key=lambda m: self._input_age(m[0], order))
                if node.inputs[1 - main] <= features:  # a mask or a position table is no skip
                    self._inputs[Use(key, 1 - main)] = grid

    def _features(self) -> set[Source]:
        """The values that layers take, and those that come from one through ops of the table."""
        features = {s for use in self._inputs for s in self.nodes[use.key].inputs[0]}
        derived: set[Key | None] = set()
        for key, node in self.nodes.items():
            sources = {source for sources in node.inputs for source in sources}
            features |= {source for source in sources if source.producer in derived}
            if node.op.role in ("weighted", "norm") or sources <= features:
                derived.add(key)
        return features

    def _input_age(self, key: Key, order: dict[Key, int]) -> int:
        return min(order.get(source.first_use.key, 0) for source in self.nodes[key].inputs[0])

    def _choose_clamps(self) -> None:
        """Quantize in a ReLU, where it is free, if all that read it would do so the same way."""
        for key, node in self.nodes.items():
            if node.op.role == "clamp" and node.plain and not node.escapes and not node.moved:
                grids = {self._inputs.get(user) for user in node.users}
                alone = all(len(self.nodes[u.key].inputs[u.position]) == 1 for u in node.users)
                if alone and len(grids) == 1 and (grid := grids.pop()) and not grid.dynamic_dims:
                    self._outputs.setdefault(key, grid)

    def _step(self, key: Key) -> OpPlan:
        node, name = self.nodes[key], self.names[key]
        inputs = tuple(self._input_site(Use(key, i)) for i in range(len(node.inputs)))
        step = OpPlan(name, inputs if any(inputs) else (), per_sample=node.per_sample)
        if node.op.role == "weighted" and Use(key, 0) in self._inputs and not step.inputs:
            step = replace(step, rounded_before=True)
        if key in self._integer and node.op.role == "gated":
            low, high = (0.5 + math.tanh(end / 2) / 2 for end in node.spans.get(0, (0, 0)))
            gate_grid = self._inputs[Use(key, 0)]
            step = replace(step, gate=self._site(f"{name}.gate", gate_grid, (low, high)))
        if key in self._outputs:
            limits = self._limits(key)
            site = self._site(f"{name}.out", self._outputs[key], node.spans.get(None), limits)
            step = replace(step, output=site)
        if (recipe := self.recipes[key]) is not None and node.weight_shape is not None:
            grid = self.target.weight_grid(recipe.weights, node.op.axis, node.weight_shape)
            step = replace(step, weight=grid, clips=self._clips(key, grid), fold=self._fold(key))
            if node.holds_bias and self.target.both_sides and grid.group_size is None:
                step = replace(step, bias_site=self._byte_input(key, step))
        return step

    def _byte_input(self, key: Key, step: OpPlan) -> ActivationSite | None:
        """The site that gives a layer its input, if that is one for an integer kernel."""
        if self._byte_grid(key) is None:
            return None
        if step.inputs:
            return step.inputs[0]
        (source,) = self.nodes[key].inputs[0]
        producer = None if source.producer is None else self.steps.get(source.producer)
        return None if producer is None else producer.output

    def _limits(self, key: Key) -> Span:
        """A last sigmoid sets none, since a loss needs gradients for its most wrong logits."""
        user = self._only_user(key)
        if user is None or (user.kind == "sigmoid" and user not in self._integer):
            return UNBOUNDED
        return self.nodes[user].op.limits

    def _clips(self, key: Key, grid: WeightFormat) -> Clips | None:
        """All calls of a module share them, so that its weight is exported once."""
        node = self.nodes[key]
        if not grid.learned or node.op.role == "recurrent" or node.weight_shape is None:
            return None
        name = f"{module_of(key.path)}:{_numbered(key.kind, key.number)}"
        if name not in self.clips:
            start = next(reversed(self.clips.values())).stop if self.clips else 0
            channels = 1 if grid.axis is None else max(node.weight_shape[grid.axis], 1)
            self.clips[name] = Clips(name, start, start + channels)
        return self.clips[name]

    def _input_site(self, use: Use) -> ActivationSite | None:
        if (grid := self._inputs.get(use)) is None:
            return None
        node = self.nodes[use.key]
        name = f"{self.names[use.key]}.in{use.position or ''}"
        if grid.dynamic_dims:
            return ActivationSite(name, -1, grid)
        source, *others = node.inputs[use.position]
        if others:
            return self._site(name, grid, node.spans.get(use.position))
        if source.producer is not None and self._outputs.get(source.producer) == grid:
            return None
        if (source.first_use, grid) not in self._shared:
            self._shared[source.first_use, grid] = self._site(name, grid, None)
        site = self._shared[source.first_use, grid]
        # Users may read the value pooled or padded.
        self.spans[site.row] = _union(self.spans[site.row], node.spans.get(use.position))
        return site

    def _site(
        self, name: str, grid: ActivationFormat, span: Span | None, limits: Span = UNBOUNDED
    ) -> ActivationSite:
        low, high = (min(max(end, limits[0]), limits[1]) for end in span or (0.0, 0.0))
        self.sites.append(ActivationSite(name, len(self.sites), grid, limits))
        self.spans.append((low, high))
        return self.sites[-1]

    def _fold(self, key: Key) -> Fold | None:
        if (norm := self._folds.get(key)) is None:
            return None
        depth, name = _common_depth(key.path, norm.path), module_of(norm.path)
        # A module with two names may go by one that does not lead through its caller.
        while depth and not f"{name}.".startswith(f"{module_of(key.path[:depth])}."):
            depth -= 1
        between = {path[:n] for path in (key.path, norm.path) for n in range(depth, len(path) + 1)}
        owner = module_of(key.path[:depth])
        if between & self._checkpointing:
            return None
        return Fold(len(key.path) - depth, tuple(filter(None, name[len(owner) :].split("."))))


def _union(span: Span, other: Span | None) -> Span:
    if other is None or span == (0, 0):
        return other or span
    return min(span[0], other[0]), max(span[1], other[1])


def _common_depth(a: Path, b: Path) -> int:
    pairs = enumerate(zip(a, b, strict=False))
    return next((depth for depth, (x, y) in pairs if x != y), min(len(a), len(b)))


def _op_names(graph: Graph) -> dict[Key, str]:
    """``module:kind``, with ``#n`` after either for all but its first use."""
    uses: Counter[str] = Counter()
    calls = {}
    for path in graph.eval_calls:
        calls[path] = _numbered(module_of(path), uses[module_of(path)])
        uses[module_of(path)] += 1
    return {key: f"{calls[key.path]}:{_numbered(key.kind, key.number)}" for key in graph.nodes}


def _numbered(name: str, number: int) -> str:
    return f"{name}#{number}" if number else name
