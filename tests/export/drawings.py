"""For each kind of op in the table: a call of one of its functions, with every option drawn.

A drawing takes a ``random.Random`` and the function, and gives a module and its input's shape.
"""

import random

import torch
from torch import nn
from torch.nn import functional as F

from qatsync.ops.table import OPS
from tests.export.helpers import Net, call


def _flip(rng):
    return rng.random() < 0.5


def _sizes(rng, count, low, high):
    return tuple(rng.randint(low, high) for _ in range(count))


def _image(rng):
    return (2, 4, *_sizes(rng, 2, 4, 7))


def _function(function):
    return Net(lambda _, x: function(x))


def _conv_options(rng, func):
    rank = int(func.__name__[-2])
    groups, batch = rng.choice([1, 1, 2, 4]), rng.choice([(2,), (2,), (2,), ()])
    options = {
        "kernel_size": _sizes(rng, rank, 1, 3),
        "stride": _sizes(rng, rank, 1, 3),
        "dilation": _sizes(rng, rank, 1, 2),
        "padding": _sizes(rng, rank, 0, 2),
        "groups": groups,
        "bias": _flip(rng),
    }
    return rank, (4, groups * rng.randint(1, 3)), options, (*batch, 4, *_sizes(rng, rank, 5, 7))


def conv(rng, func):
    rank, channels, options, shape = _conv_options(rng, func)
    if _flip(rng):
        options.update(padding=rng.choice(["same", "valid"]), stride=1)
    mode = rng.choice(["zeros", "zeros", "reflect", "replicate", "circular"])
    return getattr(nn, f"Conv{rank}d")(*channels, padding_mode=mode, **options), shape


def conv_transpose(rng, func):
    rank, channels, options, shape = _conv_options(rng, func)
    extra = tuple(map(rng.randrange, map(max, options["stride"], options["dilation"])))
    return getattr(nn, f"ConvTranspose{rank}d")(*channels, output_padding=extra, **options), shape


def linear(rng, func):
    features = rng.choice([1, 5, 32])
    layer = nn.Linear(features, rng.choice([1, 6]), bias=_flip(rng))
    return layer, (*_sizes(rng, rng.randint(0, 3), 2, 3), features)


def addmm(rng, func):
    factors = rng.choice([{}, {}, {}, {"alpha": 0.5}, {"beta": 2.0}])
    bias = nn.Parameter(torch.randn(rng.choice([(6,), (1, 6), (3, 6), (3, 1), (1,), ()])))
    weight = nn.Parameter(torch.randn(32, 6))
    return Net(lambda net, x: func(net.b, x, net.w, **factors), w=weight, b=bias), (3, 32)


def matmul(rng, func):
    batch = (3,) if func.__name__ == "mm" else _sizes(rng, rng.randint(0, 3), 2, 3)
    transposed = _flip(rng)
    weight = nn.Parameter(torch.randn((6, 32) if transposed else (32, 6)))
    return Net(lambda net, x: func(x, net.w.T if transposed else net.w), w=weight), (*batch, 32)


def recurrent(rng, func):
    name, *words = func.__name__.split("_")
    options = {"bias": _flip(rng), **({"nonlinearity": words[0]} if name == "rnn" else {})}
    batch = rng.choice([(3,), (3,), ()])
    if "cell" in words:
        layer, shape = getattr(nn, f"{name.upper()}Cell")(4, 5, **options), (*batch, 4)
    else:
        options.update(bidirectional=_flip(rng), batch_first=_flip(rng))
        layers = rng.randint(1, 2)
        dropout = 0.5 * (layers > 1 and _flip(rng))
        layer = getattr(nn, name.upper())(4, 5, layers, dropout=dropout, **options)
        shape = (2, *batch, 4)
    goes_on, is_cell = _flip(rng), "cell" in words

    def forward(net, x):
        y = net.layer(x)
        y = net.layer(x, y if is_cell else y[1]) if goes_on else y
        return y[0] if isinstance(y, tuple) else y

    return Net(forward, layer=layer), shape


def embedding(rng, func):
    options = {"padding_idx": rng.choice([None, 0, -1]), "scale_grad_by_freq": _flip(rng)}
    options.update(sparse=rng.random() < 0.2, max_norm=rng.choice([None, None, None, 1.0]))
    table = nn.Embedding(5, rng.choice([3, 32]), **options)
    ids = torch.randint(5, _sizes(rng, rng.randint(0, 2), 1, 3), dtype=torch.int32)
    ids = ids.long() if _flip(rng) else ids
    return Net(lambda net, x: net.table(ids + (x.sum() > 1e9)) + x.mean(), table=table), (2, 4)


def batch_norm(rng, func):
    rank, tracks = rng.randint(0, 3), rng.random() < 0.8
    kind = getattr(nn, f"BatchNorm{max(rank, 1)}d")
    norm = kind(4, rng.choice([1e-5, 0.1]), rng.choice([0.1, None]), _flip(rng), tracks)
    for tensor in (*norm.parameters(), *[norm.running_mean] * tracks):
        nn.init.normal_(tensor)
    if tracks:
        nn.init.uniform_(norm.running_var, 0.1, 2)
    return norm, (6, 4, *_sizes(rng, rank, 2, 3))


def unary(rng, func):
    flagged = (F.relu, F.relu6, F.hardtanh, F.leaky_relu, F.silu, F.hardswish, F.hardsigmoid)
    options = {"inplace": _flip(rng)} if func in flagged else {}
    if func in (F.hardtanh, F.hardtanh_):
        low = rng.choice([-2.0, -0.3, 0.0, 0.2])
        options.update(min_val=low, max_val=low + rng.choice([0.1, 1.0, 6.0]))
    if func in (F.leaky_relu, F.leaky_relu_):
        options.update(negative_slope=rng.choice([0.0, 0.01, 0.3, 2.0]))
    return _function(lambda x: func(x, **options)), _image(rng)


def binary(rng, func):
    reads = [
        lambda net, x: net.other(x),
        lambda net, x: net.other(x[..., :1, :1]),
        lambda net, x: net.other(x[:1]),
        lambda net, x: net.other(x)[0, :1, 0],
        lambda net, x: net.constant,
        lambda net, x: 0.7,
    ]
    other = rng.choice(reads)
    scaled = {"alpha": 0.5} if func.__name__ in ("add", "add_") and rng.random() < 0.3 else {}
    layers = {name: nn.Conv2d(4, 4, 1) for name in ("own", "other")}
    constant = nn.Parameter(torch.randn(rng.choice([(), (4, 1, 1)])))
    net = Net(lambda net, x: func(net.own(x), other(net, x), **scaled), constant=constant, **layers)
    return net, _image(rng)


def cat(rng, func):
    keyword = {"axis" if func is torch.concatenate else "dim": rng.randrange(-4, 4)}
    layers = nn.ModuleList(nn.Conv2d(4, 4, 1) for _ in range(rng.randint(1, 2)))
    times, sequence = rng.randint(0, 2), rng.choice([list, tuple])

    def forward(net, x):
        return func(sequence([layer(x) for layer in net.layers] + [x] * times), **keyword)

    return Net(forward, layers=layers), _image(rng)


def avg_pool(rng, func):
    shape = _image(rng)[rng.random() < 0.2 :]
    if func is F.adaptive_avg_pool2d:
        size = rng.choice([1, 2, 3, (1, None), (None, 2), (5, 9)])
        return _function(lambda x: func(x, size)), shape
    kernel = rng.choice([_sizes(rng, 2, 1, 4), _sizes(rng, 2, 2, 3), shape[-2:]])
    options = {
        "stride": rng.choice([None, 2, _sizes(rng, 2, 1, 3)]),
        "padding": rng.choice([0, tuple(rng.randint(0, size // 2) for size in kernel)]),
        "ceil_mode": _flip(rng),
        "count_include_pad": _flip(rng),
        "divisor_override": rng.choice([None, None, None, 3]),
    }
    return _function(lambda x: func(x, kernel, **options)), shape


DRAWINGS = {
    **{f.__name__: f for f in (conv, conv_transpose, linear, addmm, matmul, batch_norm)},
    **{f.__name__: f for f in (embedding, cat, avg_pool)},
    **dict.fromkeys(["lstm", "gru", "rnn"], recurrent),
    **dict.fromkeys(["add", "mul"], binary),
    **dict.fromkeys(["relu", "hardtanh", "leaky_relu", "sigmoid"], unary),
    **dict.fromkeys(["silu", "hardswish", "hardsigmoid"], unary),
}
KINDS = sorted({op.kind for op in OPS.values()})


def _between_layers(kind, seed):
    """An op runs on integers only if a layer feeds it and another reads it."""
    rng = random.Random(f"{kind} {seed}")
    functions = [func for func, op in OPS.items() if op.kind == kind]
    op, shape = DRAWINGS[kind](rng, functions[seed % len(functions)])
    if len(shape) < 3:
        feeder = nn.Linear(shape[-1], shape[-1])
    else:
        feeder = getattr(nn, f"Conv{len(shape) - 2}d")(shape[1], shape[1], 1)
    x = 2 * torch.randn(shape)
    return nn.Sequential(feeder, op, nn.Linear(call(op.eval(), x.clone()).shape[-1], 3)), x


def side_by_side(kinds, seed):
    """A model with a drawing of each kind, since an export takes a second however small."""
    torch.manual_seed(seed)
    branches, example = zip(*(_between_layers(kind, seed) for kind in kinds), strict=True)
    model = Net(
        lambda net, *inputs: [net.ops[kind](x) for kind, x in zip(kinds, inputs, strict=True)],
        ops=nn.ModuleDict(zip(kinds, branches, strict=True)),
    )
    return model, example
