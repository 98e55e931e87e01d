"""Saying how a layer finds the batch norm that folds into it, from its own module's call."""

from qatsync.capture.graph import Key, Path, module_of
from qatsync.ops.sites import Fold
from qatsync.targets.selection import Selection


def fold_of(key: Key, selection: Selection, checkpointing: set[Path]) -> Fold | None:
    if (norm := selection.folds.get(key)) is None:
        return None
    depth, name = _common_depth(key.path, norm.path), module_of(norm.path)
    # A module with two names may go by one that does not lead through its caller.
    while depth and not f"{name}.".startswith(f"{module_of(key.path[:depth])}."):
        depth -= 1
    between = {path[:n] for path in (key.path, norm.path) for n in range(depth, len(path) + 1)}
    owner = module_of(key.path[:depth])
    if between & checkpointing:
        return None
    path = tuple(filter(None, name[len(owner) :].split(".")))
    return Fold(len(key.path) - depth, path, selection.placement > 1, _clamp(norm, selection))


def _clamp(norm: Key, selection: Selection) -> str | None:
    user = selection.only_user(norm)
    if user is None or user.kind not in ("relu", "hardtanh") or not (user.path and norm.path):
        return None
    if user not in selection.outputs or user.path[:-1] != norm.path[:-1]:
        return None
    return module_of(user.path).removeprefix(module_of(user.path[:-1])).lstrip(".")


def _common_depth(a: Path, b: Path) -> int:
    pairs = enumerate(zip(a, b, strict=False))
    return next((depth for depth, (x, y) in pairs if x != y), min(len(a), len(b)))
