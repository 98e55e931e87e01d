"""Learning from the float model's outputs."""

from torch import Tensor
from torch.nn import functional as F

from qatsync.formats.reference import widened


def distillation_loss(
    student_logits: Tensor, teacher_logits: Tensor, temperature: float = 1.0, *, dim: int = -1
) -> Tensor:
    """The KL divergence from the teacher's classes, as a mean over all axes but ``dim``.

    It is scaled by ``temperature ** 2``, which keeps the size of its gradients. None reaches the
    teacher, which is best a ``copy.deepcopy`` of the model from before ``prepare``, in eval mode.
    """
    _check_logits(student_logits, teacher_logits, dim)
    if not temperature > 0:
        raise ValueError(f"temperature must be positive, not {temperature}")
    student = F.log_softmax(widened(student_logits) / temperature, dim)
    teacher = F.log_softmax(widened(teacher_logits.detach()) / temperature, dim)
    # A class that the teacher masks with -inf adds nothing, and an empty batch has no loss.
    terms = teacher.exp() * (teacher - student).masked_fill(teacher.isneginf(), 0.0)
    positions = max(terms.numel() // terms.shape[dim], 1)
    return terms.sum() * (temperature**2 / positions)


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
