"""Real networks on a real GPU, for many steps."""

import pytest
import torch
from torch.nn import functional as F

import qatsync
from tests.cuda_graphs.helpers import compare, prepared, replays

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("name", ["resnet50", "mobilenet_v2", "efficientnet_b0"])
def test_a_classifier_trains_as_in_eager_mode_to_the_bit(name, frozen, monkeypatch):
    import torchvision

    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    steps = 30
    batches = torch.randn(steps, 8, 64, 64, 3, device="cuda").movedim(-1, 2)
    labels = torch.randint(10, (steps, 8), device="cuda")
    model = torchvision.models.get_model(name, num_classes=10)
    model = prepared("cuda", model.to(memory_format=torch.channels_last), example=batches[0])
    torch.optim.swa_utils.update_bn(batches[:2], model)
    qatsync.freeze(model, ranges=False, batch_norm=frozen)

    def loop(model):
        optimizer, losses = torch.optim.AdamW(model.parameters(), 1e-6), []
        for x, y in zip(batches, labels, strict=True):
            optimizer.zero_grad()
            with torch.autocast("cuda", torch.bfloat16):
                losses.append(F.cross_entropy(model(x), y))
            losses[-1].backward()
            optimizer.step()
        return losses

    assert replays(compare(model, loop)) == [steps - 3]
