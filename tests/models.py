"""Small, unmodified models of every kind that qatsync promises to take."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence


class Residual(nn.Module):
    """A stem, a residual block with a reused in-place ReLU, and a head."""

    def __init__(self, width=8):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, width, 3, padding=1), nn.BatchNorm2d(width))
        self.conv = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(width)
        self.relu = nn.ReLU(inplace=True)
        self.head = nn.Linear(width, 4)

    def forward(self, x):
        x = self.relu(self.stem(x))
        y = self.norm(self.conv(x))
        y += x
        return self.head(F.adaptive_avg_pool2d(self.relu(y), 1).flatten(1))


class Packed(nn.Module):
    def __init__(self, rnn_type):
        super().__init__()
        self.rnn = rnn_type(6, 16, num_layers=2, bidirectional=True, batch_first=True)
        self.head = nn.Linear(32, 4)

    def forward(self, x, lengths):
        packed = pack_padded_sequence(x, lengths.cpu(), batch_first=True, enforce_sorted=False)
        y, _ = pad_packed_sequence(self.rnn(packed)[0], batch_first=True)
        return self.head(y.sum(1))


class SelfAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(16, 2)

    def forward(self, x):
        return self.attention(x, x, x)[0]


class Dynamic(nn.Module):
    def __init__(self):
        super().__init__()
        self.positive = nn.Linear(8, 16)
        self.negative = nn.Linear(8, 16)
        self.head = nn.Linear(16, 4)

    def forward(self, x):
        branch = self.positive if x.mean() > 0 else self.negative
        return self.head(F.relu(branch(x)))


def _torchvision(name, **options):
    import torchvision

    return torchvision.models.get_model(name, num_classes=10, **options)


def _timm(name, **options):
    import timm

    return timm.create_model(name, num_classes=10, **options)


def _bert():
    import transformers

    config = transformers.BertConfig(
        vocab_size=100,
        hidden_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=64,
    )
    return transformers.BertForSequenceClassification(config)


def _gpt2():
    import transformers

    config = transformers.GPT2Config(
        vocab_size=100, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
    )
    return transformers.GPT2LMHeadModel(config)


def _images(batch, size):
    return (torch.randn(batch, 3, 32 * size, 32 * size),), {}


def _tokens(batch, size):
    mask = torch.ones(batch, 8 * size, dtype=torch.int64)
    mask[0, -3:] = 0
    return (), {"input_ids": torch.randint(1, 100, mask.shape), "attention_mask": mask}


def _ragged(batch, size):
    lengths = torch.randint(1, 5 * size, (batch,))
    lengths[-1] = 5 * size
    return (torch.randn(batch, 5 * size, 6), lengths), {}


def _time_first(batch, size):
    return (torch.randn(5 * size, batch, 16),), {}


class Kind(NamedTuple):
    build: Callable[[], nn.Module]
    inputs: Callable[[int, int], tuple]  # (batch, size from 1) -> (args, kwargs)

    def example(self, batch=2, size=1):
        args, kwargs = self.inputs(batch, size)
        return kwargs or args


_BLOCKS = [[1, 16, 1, 1], [4, 24, 2, 2], [4, 32, 2, 2]]
KINDS = {
    "mobilenet_v2": Kind(
        lambda: _torchvision("mobilenet_v2", width_mult=0.5, inverted_residual_setting=_BLOCKS),
        _images,
    ),
    "mobilenet_v3": Kind(lambda: _torchvision("mobilenet_v3_small", width_mult=0.5), _images),
    "tf_efficientnet": Kind(
        lambda: _timm("tf_efficientnet_b0", drop_path_rate=0.2),
        _images,
    ),
    "vit": Kind(
        lambda: _timm(
            "vit_tiny_patch16_224", img_size=32, embed_dim=48, depth=2, dynamic_img_size=True
        ),
        _images,
    ),
    "bert": Kind(_bert, _tokens),
    "gpt2": Kind(_gpt2, _tokens),
    "lstm": Kind(lambda: Packed(nn.LSTM), _ragged),
    "gru": Kind(lambda: Packed(nn.GRU), _ragged),
    "encoder_layer": Kind(lambda: nn.TransformerEncoderLayer(16, 2, 32), _time_first),
    "attention": Kind(SelfAttention, _time_first),
    "dynamic": Kind(Dynamic, lambda batch, size: ((torch.randn(batch, size, 8) + 2,), {})),
}


def logits(output):
    return getattr(output, "logits", output)


def relative_error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


def step(model, *args, lr=0.01, **kwargs):
    """One SGD step on the mean square of the output. Returns the loss."""
    optimizer = torch.optim.SGD(model.parameters(), lr=lr)
    optimizer.zero_grad()
    loss = logits(model(*args, **kwargs)).float().square().mean()
    loss.backward()
    optimizer.step()
    return loss.item()


def widened(site, factor):
    """The site with so many times as many integer codes."""
    number = site.format.number
    number = replace(number, qmin=number.qmin * factor, qmax=number.qmax * factor)
    return replace(site, format=replace(site.format, number=number))
