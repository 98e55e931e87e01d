"""Quantization-aware training in an Accelerate loop.

torchrun --standalone --nproc-per-node 2 examples/with_accelerate.py
"""

import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import qatsync

accelerator = Accelerator(cpu=not torch.cuda.is_available(), gradient_accumulation_steps=2)

torch.manual_seed(0)
features = torch.randn(512, 8)
labels = (features[:, 0] > features[:, 1]).long()
model = nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 2))

qatsync.prepare(model, features[:2])
with qatsync.calibrate(model):
    model(features[accelerator.process_index :: accelerator.num_processes])

optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
loader = DataLoader(TensorDataset(features, labels), batch_size=8, shuffle=True)
wrapped, optimizer, loader = accelerator.prepare(model, optimizer, loader)
for x, y in loader:
    with accelerator.accumulate(wrapped):
        accelerator.backward(nn.functional.cross_entropy(wrapped(x), y))
        optimizer.step()
        optimizer.zero_grad()

accuracy = (model.cpu().eval()(features).argmax(1) == labels).float().mean().item()
accelerator.print(f"quantized accuracy: {accuracy:.0%}")
accelerator.end_training()
