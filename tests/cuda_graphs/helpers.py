"""Running one loop on an eager model and on its graphed twin."""

import copy
import random
import warnings

import numpy as np
import torch

import qatsync
from tests.models import Residual


def images(step, device, size=4):
    generator = torch.Generator().manual_seed(step)
    return (torch.randn(size, 3, 6, 6, generator=generator) * (1 + step % 3)).to(device)


def prepared(device, model=None, recipe="int8", example=None):
    example = images(99, device) if example is None else example
    return qatsync.prepare((model or Residual()).to(device), example, recipe).train()


def sgd(model):
    """Momentum and weight decay tell a gradient of zero from none."""
    return torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9, weight_decay=0.01)


def loss_of(output):
    return (output.float() - 1).square().mean()


def train(model, device, steps=range(6), optimizer=None, loss=loss_of, size=4):
    optimizer, outputs = optimizer or sgd(model), []
    for step in steps:
        optimizer.zero_grad()
        outputs.append(model(images(step, device, size)))
        loss(outputs[-1]).backward()
        optimizer.step()
    return outputs


def recordings(model):
    return model._qatsync_graphs.recordings()


def replays(model):
    """How often each of the present graphs has run."""
    return [recording.replays for recording in recordings(model)]


def compare(model, loop, warning=None, tolerance=0.0, **options):
    """``loop(model)`` must return, and leave behind, the same with graphs. Returns that model."""
    twins = copy.deepcopy(model), qatsync.use_cuda_graphs(model, **options)
    results = []
    for twin in twins:
        torch.manual_seed(1), random.seed(1), np.random.seed(1)
        with warnings.catch_warnings(record=True, action="always") as caught:
            returned = loop(twin)
        gradients = {name: parameter.grad for name, parameter in twin.named_parameters()}
        results.append((returned, twin.state_dict(), gradients))
    said = [str(w.message) for w in caught if "graph" in str(w.message).lower()]
    assert [warning in message for message in said] == [True] if warning else not said, said
    torch.testing.assert_close(results[1], results[0], rtol=tolerance, atol=tolerance)
    return model
