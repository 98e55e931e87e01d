"""Real networks on a GPU, where later steps launch the kernels by their addresses alone."""

import pytest
import torch

import qatsync
from qatsync.runtime.gpu_forward import GpuForward
from tests.models import relative_error

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize(
    ("name", "recipe", "frozen"),
    [
        ("resnet50", "int8", True),
        ("mobilenet_v2", "int8", True),
        ("resnet18", "int8", False),
        ("resnet18", "w4a4", True),
    ],
)
def test_the_shortcuts_change_no_output(monkeypatch, name, recipe, frozen):
    import torchvision

    def step():
        model.zero_grad()
        qatsync.discard_observations(model)
        with torch.autocast("cuda", torch.bfloat16):
            output = model(x)
        output.float().sin().sum().backward()
        return (output, model._qatsync_pending.clone()), [p.grad for p in model.parameters()]

    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    x = torch.randn(7, 72, 72, 3, device="cuda").movedim(-1, 1)
    model = torchvision.models.get_model(name).to("cuda", memory_format=torch.channels_last)
    torch.optim.swa_utils.update_bn([x], model)
    for dropout in (m for m in model.modules() if isinstance(m, torch.nn.Dropout)):
        dropout.p = 0.0
    qatsync.freeze(qatsync.prepare(model, x, recipe), ranges=False, batch_norm=frozen)
    with monkeypatch.context() as patch:
        patch.setattr(GpuForward, "of", lambda root: None)
        expected, wanted = step()
    for _ in range(3):
        actual, found = step()
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
        # The gradients of biases are summed in another order, and in parts of bfloat16.
        assert max(map(relative_error, found, wanted)) < 0.02
