"""Tensor parallelism, alone and under FSDP2, gives the result of one process for every recipe."""

import warnings

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

import qatsync
from qatsync import Activations, Recipe, Weights
from qatsync.formats.recipe import RECIPES as NAMED
from qatsync.runtime.replanning import pin_scales
from tests.distributed.helpers import (
    Cases,
    assert_matches,
    codes_of,
    loss_of,
    setups,
    state_of,
    world_size,
)

case = Cases()
RECIPES = {
    **{name: name for name in NAMED if "fp4" not in name},  # test_llama.py has those
    "per tensor": Recipe(Weights(4, "tensor", learned=True), Activations(dynamic=True)),
    "groups across shards": Recipe(Weights(4, "group", 64), None, embeddings=Weights(4)),
    "learned groups": Recipe(Weights(4, "group", 16, learned=True), None, embeddings=Weights()),
    "pinned": "int4-weight-only",
}
_MORE = {"w4a4": ["sequence", "prepared last"], "per tensor": ["sequence"]}


class Block(nn.Module):
    """Its sites between the layers see plain tensors, of which some are shards and some not."""

    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Embedding(10, 32), nn.LayerNorm(32)
        self.gate, self.up, self.down = nn.Linear(32, 64), nn.Linear(32, 64), nn.Linear(64, 32)
        self.head = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 32), nn.ReLU())
        self.last = nn.Sequential(nn.Linear(32, 4), nn.BatchNorm1d(4))

    def forward(self, tokens):
        x = self.embed(tokens)
        y = self.norm(x)
        x = x + self.down(nn.functional.silu(self.gate(y)) * self.up(y))
        return self.last(self.head(x).flatten(0, 1))


def _plan(sequence):
    between = Shard(1) if sequence else Replicate()
    return {
        "embed": RowwiseParallel(input_layouts=Replicate(), output_layouts=between),
        **({"norm": SequenceParallel(use_local_output=True)} if sequence else {}),
        **{name: ColwiseParallel(input_layouts=between) for name in ("gate", "up", "head.0")},
        "down": RowwiseParallel(output_layouts=between),
        "head.2": RowwiseParallel(),
    }


def _tokens(step, device):
    return torch.randint(10, (4, 4), generator=torch.Generator().manual_seed(step)).to(device)


def _prepare(model, name, device):
    qatsync.prepare(model, _tokens(0, device), RECIPES[name])
    if name == "pinned":
        sites, weights = model._qatsync.plan.weights, qatsync.quantized_weights(model)
        pin_scales(model, {s.name: w.scales * 0.9 for s, w in zip(sites, weights, strict=True)})


def _trained(name, device, layout=None):
    torch.manual_seed(0)
    model, shares, share = Block().to(device, torch.float64), 1, 0
    if layout != "prepared last":
        _prepare(model, name, device)
    if layout is not None:
        mesh = init_device_mesh(device, (world_size() // 2, 2), mesh_dim_names=("data", "tensor"))
        parallelize_module(model, mesh["tensor"], _plan(layout == "sequence"))
        shares, share = mesh["data"].size(), mesh["data"].get_local_rank()
        for part in (model.head, model) if shares > 1 else ():
            fully_shard(part, mesh=mesh["data"])
    if layout == "prepared last":
        _prepare(model, name, device)
    with qatsync.calibrate(model):
        model(_tokens(1, device).chunk(shares)[share])
    optimizer = torch.optim.SGD(model.parameters(), 0.05, foreach=False)
    for step in range(2):
        optimizer.zero_grad()
        (loss_of(model(_tokens(step, device).chunk(shares)[share])) * shares).backward()
        optimizer.step()
    with torch.no_grad():
        output = model.eval()(_tokens(5, device)).cpu()
    return state_of(model), codes_of(model), output


def _names(size, device):
    return ["int8", "w4a4", "per tensor"] if size > 2 and device == "cpu" else RECIPES


@case
def training(device):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "qatsync")
        return {
            (name, layout): _trained(name, device, layout)
            for name in _names(world_size(), device)
            for layout in ["plain", *_MORE.get(name, [])]
        }


@setups(gloo=[2, 4])
def test_every_recipe_gives_the_result_of_one_process(setup):
    ranks = case.results(training, setup)
    for name in _names(setup.size, setup.device):
        expected = {name: _trained(name, setup.device)}
        for layout in ["plain", *_MORE.get(name, [])]:
            assert_matches([{name: rank[name, layout]} for rank in ranks], expected)
