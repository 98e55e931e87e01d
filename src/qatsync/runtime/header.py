"""The JSON in a state dict that says what its tables hold. docs/formats.md specifies it."""

import json
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from qatsync.formats import recipe_file
from qatsync.formats.recipe import Recipe, recipe_from_json
from qatsync.formats.specs import Activations, Weights
from qatsync.ops.sites import Stretch
from qatsync.planning.plan import Plan
from qatsync.runtime.state import Root

FORMAT_VERSION = 2
# These two are buffers, since torch.distributed.checkpoint knows no other keys. Averaging two
# models' buffers garbles them, so the State has the truth, and a state dict gets them from it.
HEADER, FROZEN = "qatsync_header", "qatsync_frozen"


def header_of(root: Root) -> dict[str, Any]:
    """Version 2 carries its plan, and is written only where version 1 cannot say that."""
    plan = root._qatsync.plan
    formats: dict[str, list[str]] = {}
    for module in sorted(plan.recipes):
        formats.setdefault(_label(plan.recipes[module]), []).append(module)
    header = {
        "version": 1,
        "target": plan.target.name,
        "sites": [site.name for site in plan.sites],
        "clips": _sizes(plan.clips),
        "formats": formats,
    }
    if not root._qatsync.is_tuned:
        return header
    recipe = recipe_file.to_json(plan.recipe)
    return header | {"version": 2, "recipe": recipe} | stretches_of(plan)


def stretches_of(plan: Plan) -> dict[str, list[list[Any]]]:
    """The parts of a header that say which weights have pinned scales, and input factors."""
    return {"pinned": _sizes(plan.pinned), "factors": _sizes(plan.factors)}


def _sizes(stretches: Iterable[Stretch]) -> list[list[Any]]:
    return [[each.name, each.size] for each in stretches]


def _label(recipe: Recipe | None) -> str:
    """All that decides a module's output, given its ranges."""
    if recipe is None:
        return "float"
    parts = [f"w{_weights(recipe.weights)}"]
    if (activations := recipe.activations) is not None:
        parts.append(f"a{_number(activations)}{'-dynamic' if activations.dynamic else ''}")
    if recipe.embeddings is not None:
        parts.append(f"e{_weights(recipe.embeddings)}")
    if recipe.placement > 1:  # which may quantize another input with a site of the same name
        parts.append(f"p{recipe.placement}")
    return " ".join(parts)


def _weights(spec: Weights) -> str:
    return f"{_number(spec)}-{spec.per}{spec.group_size if spec.per == 'group' else ''}"


def _number(spec: Weights | Activations) -> str:
    return f"{spec.bits}" if spec.format == "int" else f"{spec.bits}-{spec.format}"


def labels(root: Root, device: torch.device) -> dict[str, Tensor]:
    state = root._qatsync
    text = json.dumps(header_of(root), separators=(",", ":")).encode()
    values = {HEADER: list(text), FROZEN: [state.frozen_ranges, state.frozen_batch_norm]}
    return {key: torch.tensor(v, dtype=torch.uint8, device=device) for key, v in values.items()}


def read_header(stored: Tensor) -> dict[str, Any]:
    """With ``recipe`` as a ``Recipe``, or None in version 1."""
    try:
        # Averaging state dicts turns the bytes into floats.
        header = json.loads(bytes(round(byte) for byte in stored.tolist()))
        if header["version"] <= FORMAT_VERSION:
            found = {key: header[key] for key in ("target", "sites", "clips", "formats")}
            if header["version"] < 2:
                return found | {"recipe": None, "pinned": [], "factors": []}
            return found | {
                "recipe": recipe_from_json(header["recipe"]),
                "pinned": header["pinned"],
                "factors": header.get("factors", []),
            }
    except (ValueError, TypeError, KeyError, OverflowError) as error:
        raise ValueError(f"the state dict's {HEADER} is damaged: {error!r}") from error
    raise ValueError(
        f"the state dict has format version {header['version']}, and this qatsync reads up to "
        f"{FORMAT_VERSION}; upgrade qatsync"
    )
