"""Learning from the float model's outputs."""

from torch import Tensor
from torch.nn import functional as F

from qatsync.quant.reference import widened


def distillation_loss(
    student_logits: Tensor, teacher_logits: Tensor, temperature: float = 1.0, *, dim: int = -1
) -> Tensor:
    """The KL divergence from the teacher's classes, as a mean over all axes but ``dim``.

    It is scaled by ``temperature ** 2``, which keeps the size of its gradients. None reaches the
    teacher, which is best a ``copy.deepcopy`` of the model from before ``prepare``, in eval mode.
    """
    if student_logits.shape != teacher_logits.shape:
        raise ValueError(
            f"the student's logits have the shape {tuple(student_logits.shape)}, and the "
            f"teacher's {tuple(teacher_logits.shape)}"
        )
    if not temperature > 0:
        raise ValueError(f"temperature must be positive, not {temperature}")
    student = F.log_softmax(widened(student_logits) / temperature, dim)
    teacher = F.log_softmax(widened(teacher_logits.detach()) / temperature, dim)
    # A class that the teacher masks with -inf adds nothing, and an empty batch has no loss.
    terms = teacher.exp() * (teacher - student).masked_fill(teacher.isneginf(), 0.0)
    positions = max(terms.numel() // terms.shape[dim], 1)
    return terms.sum() * (temperature**2 / positions)
