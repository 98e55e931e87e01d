"""What check says of DDP is what real DDP does."""

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import qatsync
from tests.parallel.data_parallel.helpers import Net
from tests.processes import run_ranks


def fills(self, x):
    self.table = torch.ones(3)
    return x * self.table


def counts(self, x):
    self.table += x.detach().sum(0)
    return x


MODELS = {
    "sound": nn.Tanh,
    "attribute": lambda: Net(lambda self, x: setattr(self, "cost", x.sum(1)) or x),
    "none": lambda: Net(fills, {"table": None}),
    "empty": lambda: Net(fills, {"table": torch.ones(0)}),
    "buffer": lambda: Net(counts, {"table": torch.zeros(3)}),
    "leak": lambda: nn.Softmax(0),
    "lazy": lambda: nn.LazyLinear(3),
    "unused": lambda: Net(lambda self, x: x, spare=nn.Linear(3, 3)),
}


def trained(name, x, wrap):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 3), MODELS[name]())
    wrapper = wrap(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(3):
        optimizer.zero_grad()
        wrapper(x).square().mean().backward()
        optimizer.step()
    return torch.cat([tensor.flatten() for tensor in model.state_dict().values()])


def verdicts(rank, x):
    said, broke = {}, {}
    for name, make in MODELS.items():
        findings = qatsync.check(nn.Sequential(nn.Linear(3, 3), make()), x).findings
        said[name] = any("DDP" in finding.breaks for finding in findings)
        try:
            state = trained(name, x.chunk(2)[rank], DistributedDataParallel)
            broke[name] = not state.allclose(trained(name, x, lambda model: model), atol=1e-5)
        except RuntimeError:
            broke[name] = True
    return said, broke


def test_check_predicts_ddp():
    for said, broke in run_ranks(verdicts, 2, torch.randn(4, 3)):
        assert said == broke
        assert sum(broke.values()) == 4
