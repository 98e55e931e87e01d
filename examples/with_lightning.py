"""Quantization-aware training in Lightning.

torchrun --standalone --nproc-per-node 2 examples/with_lightning.py
"""

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import qatsync


class Classifier(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def training_step(self, batch):
        return nn.functional.cross_entropy(self.model(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.5)


torch.manual_seed(0)
features = torch.randn(512, 8)
labels = (features[:, 0] > features[:, 1]).long()
model = nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 2))

# Lightning starts the process group later, in fit. The workers compare their models then.
qatsync.prepare(model, features[:2])
with qatsync.calibrate(model):
    model(features)

trainer = lightning.Trainer(
    devices=2, strategy="ddp", max_epochs=1, logger=False, enable_checkpointing=False
)
trainer.fit(Classifier(model), DataLoader(TensorDataset(features, labels), batch_size=16))

accuracy = (model.cpu().eval()(features).argmax(1) == labels).float().mean().item()
trainer.print(f"quantized accuracy: {accuracy:.0%}")
