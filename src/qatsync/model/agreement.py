"""Making sure that all workers prepare the same thing."""

from collections.abc import Callable
from itertools import chain, zip_longest

from torch import nn

from qatsync.model.graph import Graph
from qatsync.parallel.workers import Workers
from qatsync.quant.recipe import Recipe
from qatsync.quant.targets import Target


def check_same_model(model: nn.Module, recipe: Recipe, target: Target, workers: Workers) -> None:
    tensors = chain(model.named_parameters(), model.named_buffers())
    facts = [
        f"the target {target.name!r}",
        *(f"the recipe's {name} {value!r}" for name, value in vars(recipe).items()),
        *(f"the module {name!r}, a {type(m).__name__}" for name, m in model.named_modules()),
        *(f"the tensor {name!r}, {t.dtype} of shape {tuple(t.shape)}" for name, t in tensors),
    ]
    first, *others = workers.gather(facts)
    for rank, other in enumerate(others, start=1):
        for mine, theirs in zip_longest(first, other, fillvalue="nothing more"):
            if mine != theirs:
                raise ValueError(
                    f"the workers are preparing different things: rank 0 has {mine}, where rank "
                    f"{rank} has {theirs}. If this process trains alone, pass alone=True."
                )


def shared_graph(make: Callable[[], Graph], workers: Workers) -> Graph:
    """The union of all workers' graphs. If one cannot make its own, all raise."""
    try:
        mine = make()
    except ValueError as error:
        workers.gather(str(error))
        raise
    graph = Graph()
    results: list[Graph | str] = workers.gather(mine)
    for rank, result in enumerate(results):
        if isinstance(result, str):
            raise ValueError(f"prepare failed on rank {rank}: {result}")
        graph.merge(result)
    return graph
