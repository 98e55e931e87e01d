import pytest
import torch

from qatsync.train import optim
from qatsync.train.settings import Settings
from tests.train.helpers import tiny


@pytest.mark.parametrize(
    ("name", "reference"),
    [
        ("step", lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 30, 0.1)),
        ("cosine", lambda optimizer: torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 90)),
    ],
)
def test_schedules_match_torchs(name, reference):
    optimizer = torch.optim.SGD(tiny(2).parameters(), lr=1e-4)
    scheduler = reference(optimizer)
    for epoch in range(90):
        rate = optim.rate(Settings(lr_scheduler=name), "qat", epoch, epoch + 0.01)
        assert rate == pytest.approx(scheduler.get_last_lr()[0])
        optimizer.step()
        scheduler.step()


def test_float_epochs_warm_up_and_then_follow_a_cosine():
    settings = Settings(float_epochs=20, float_lr=0.4)
    rates = [optim.rate(settings, "float", start, start + 0.5) for start in (0, 1.5, 2, 11, 20)]
    assert rates == pytest.approx([0.1, 0.4, 0.4, 0.2, 0.0])


def test_restoring_takes_the_moments_and_keeps_this_runs_options():
    cpu, model = torch.device("cpu"), tiny(2)
    old = optim.create(model, Settings(), cpu)
    model(torch.randn(4, 3, 8, 8)).sum().backward()
    old.step()
    moved = tiny(2).to(memory_format=torch.channels_last)
    new = optim.create(moved, Settings(momentum=0.5), cpu)
    optim.restore(new, old.state_dict())
    moment = new.state[moved[0].weight]["momentum_buffer"]
    assert torch.equal(moment, old.state[model[0].weight]["momentum_buffer"])
    assert moment.stride() == moved[0].weight.stride()
    assert new.param_groups[0]["momentum"] == 0.5


@pytest.mark.parametrize("resumed", [False, True])
@pytest.mark.parametrize("name", ["sgd", "sgd_nesterov", "adamw"])
def test_a_fused_optimizer_takes_a_first_gradient_that_comes_late(monkeypatch, name, resumed):
    def trained(*kinds):
        weights, state = torch.nn.ParameterList([torch.ones(2), torch.ones(2)]), None
        for count, kind in enumerate(kinds, 1):
            monkeypatch.setattr(optim.graph_device, "TYPE", kind)
            if state is None or resumed:
                optimizer = optim.create(weights, Settings(opt=name), torch.device("cpu"))
            if state is not None and resumed:
                optim.restore(optimizer, state)
            optim.set_rate(optimizer, 0.125)
            sum(weight.square().sum() for weight in weights[:count]).backward()
            optimizer.step()
            state = optimizer.state_dict()
        return list(weights), optimizer.defaults["fused"]

    actual, fused = trained("cuda" if resumed else "cpu", "cpu", "cpu")
    torch.testing.assert_close(actual, trained("cuda", "cuda", "cuda")[0])
    assert fused
