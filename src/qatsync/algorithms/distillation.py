"""Learning from the float model's outputs."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from qatsync.formats.reference import is_transformed, widened

# Logits that are widened at once. A GPU needs large parts to be kept busy.
_PART_ON_CPU, _PART = 2**20, 2**25


def distillation_loss(
    student_logits: Tensor,
    teacher_logits: Tensor,
    temperature: float = 1.0,
    *,
    dim: int = -1,
    mask: Tensor | None = None,
) -> Tensor:
    """The KL divergence from the teacher's classes, as a mean over all axes but ``dim``.

    It is scaled by ``temperature ** 2``, which keeps the size of its gradients. None reaches the
    teacher, which is best a ``copy.deepcopy`` of the model from before ``prepare``, in eval mode.
    A language model's logits are taken a part at a time, and never copied whole to float32.

    It needs two classes or more. For one logit per sample or pixel use binary cross-entropy, and
    for embeddings or other outputs that are no logits a distance such as ``F.mse_loss``.

    Args:
        student_logits: The prepared model's scores, before any softmax.
        teacher_logits: The float model's, in the same shape.
        temperature: Both are divided by it. Above 1, the unlikely classes count for more.
        dim: The axis of the classes: 1 for (N, C, H, W).
        mask: In the logits' shape without ``dim``. Positions where it is 0 or False do not count.
    """
    _check_logits(student_logits, teacher_logits, dim)
    if not temperature > 0:
        raise ValueError(f"temperature must be positive, not {temperature}")
    student, teacher = student_logits.movedim(dim, -1), teacher_logits.detach().movedim(dim, -1)
    if mask is None:
        counted, count = student.new_ones(student.shape[:-1], dtype=torch.bool), None
    elif mask.shape != student.shape[:-1]:
        raise ValueError(
            f"the mask has the shape {tuple(mask.shape)}, and these logits need "
            f"{tuple(student.shape[:-1])}"
        )
    else:
        counted = mask.to(student.device) != 0
        count = counted.sum().clamp(min=1)
    size = _PART_ON_CPU if student.is_cpu else _PART
    # The compiler fuses the casts into the sums by itself.
    if torch.compiler.is_compiling() or student.numel() <= size or is_transformed():
        total = _divergence(student, teacher, counted, temperature)
    else:
        needs_gradient = student.requires_grad and torch.is_grad_enabled()
        total = _InParts.apply(student, teacher, counted, temperature, size, needs_gradient)
    return total * temperature**2 / (max(counted.numel(), 1) if count is None else count)


def _divergence(student: Tensor, teacher: Tensor, counted: Tensor, temperature: float) -> Tensor:
    """The sum over the positions that count. Others may hold anything, NaN too."""
    student, teacher = (
        F.log_softmax(widened(torch.where(counted.unsqueeze(-1), logits, 0)) / temperature, -1)
        for logits in (student, teacher)
    )
    # A class that the teacher masks with -inf adds nothing.
    return (teacher.exp() * (teacher - student).masked_fill(teacher.isneginf(), 0.0)).sum()


class _InParts(torch.autograd.Function):
    """Keeps only the gradient, in the logits' dtype, so both sets of logits can be freed."""

    @staticmethod
    def forward(
        ctx: Any,
        student: Tensor,
        teacher: Tensor,
        counted: Tensor,
        temperature: float,
        size: int,
        needs_gradient: bool,
    ) -> Tensor:
        gradient = torch.empty_like(student) if needs_gradient else None
        sums = []
        for part in _parts(student.shape, size):
            logits = student[part].detach().requires_grad_(needs_gradient)
            with torch.enable_grad():
                total = _divergence(logits, teacher[part], counted[part], temperature)
            if gradient is not None:
                gradient[part] = torch.autograd.grad(total, logits)[0]
            sums.append(total.detach())
        ctx.save_for_backward(gradient)
        return torch.stack(sums).sum()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        return ctx.saved_tensors[0] * grad, None, None, None, None, None


def _parts(shape: torch.Size, size: int) -> Iterator[tuple[int | slice, ...]]:
    """Indices of views with whole rows, and at most ``size`` elements where a row has no more."""
    inner = shape[1:].numel()
    if len(shape) == 1:
        yield ()
    elif inner > size:
        yield from ((index, *rest) for index in range(shape[0]) for rest in _parts(shape[1:], size))
    else:
        step = size // inner
        yield from ((slice(start, start + step),) for start in range(0, shape[0], step))


def _check_logits(student: Tensor, teacher: Tensor, dim: int) -> None:
    for whose, logits in ("student", student), ("teacher", teacher):
        if not isinstance(logits, Tensor):
            raise TypeError(
                f"the {whose}'s logits must be a tensor, not a {type(logits).__name__}; take them "
                "out of the model's output, as in output.logits"
            )
        if not logits.is_floating_point():
            raise TypeError(f"the {whose}'s logits are {logits.dtype}; pass scores, not labels")
    shape = tuple(student.shape)
    if student.shape != teacher.shape:
        raise ValueError(
            f"the student's logits have the shape {shape}, and the teacher's {tuple(teacher.shape)}"
        )
    if not -len(shape) <= dim < len(shape):
        raise ValueError(f"logits of shape {shape} have no axis {dim}")
    if shape[dim] < 2:
        raise ValueError(
            f"logits of shape {shape} have fewer than two classes on axis {dim}, so the loss would "
            "always be 0. Give the classes' axis as dim=. For a single logit, use "
            "F.binary_cross_entropy_with_logits(student, teacher.sigmoid()), and for a regression "
            "F.mse_loss."
        )
