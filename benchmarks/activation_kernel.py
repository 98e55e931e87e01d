"""The kernels against a copy of the same tensor: python -m benchmarks.activation_kernel"""

import math

import torch
from triton.testing import do_bench

from qatsync.backends import dispatch
from qatsync.backends.triton import activation
from qatsync.formats.integer import Integer
from qatsync.formats.scaled import ActivationFormat


def ratios(dtype, clamp):
    x = torch.randn(2**28, device="cuda", dtype=dtype, requires_grad=True)
    ranges = torch.tensor([[-3.0, 3.0]], device="cuda")
    pending = torch.full_like(ranges, -math.inf)

    def forward():
        pending.fill_(-math.inf)  # as after a commit, when the atomics are busiest
        return dispatch.activation(x, ranges, pending, 0, ActivationFormat(Integer(0, 255)), clamp)

    y, grad = forward(), torch.randn_like(x)
    bits = y.grad_fn.saved_tensors[0]
    jobs = grad.clone, forward, lambda: activation._masked(grad, bits, grad.stride())
    copy, *others = (do_bench(job, warmup=10, rep=40, return_mode="median") for job in jobs)
    return copy, *(time / copy for time in others)


if __name__ == "__main__":
    print(torch.cuda.get_device_name())
    for dtype in (torch.float32, torch.bfloat16):
        for clamp in (None, (0.0, 6.0)):
            copy, forward, backward = ratios(dtype, clamp)
            print(
                f"{dtype!s:15} clamp {clamp!s:11} copy {copy:.3f} ms, "
                f"forward {forward:.3f}x, backward {backward:.3f}x"
            )
