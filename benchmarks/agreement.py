"""How far each tool's activation scales end from one process's, after training on two DDP ranks.

    python -m benchmarks.agreement

The model has no batch norm, so only the handling of ranges is compared. Each tool has its default
8-bit settings, and DDP has its own. A tool that is not installed is left out.
"""

import argparse
import copy
import importlib.util
import tempfile
import warnings
from importlib.metadata import version

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel

import qatsync

BATCH = 32
# How much larger the second half of each batch is than the first.
CONTRASTS = {"alike": 1.0, "unlike": 3.0}


def network(conv=nn.Conv2d, linear=nn.Linear, relu=nn.ReLU):
    torch.manual_seed(0)
    layers = [conv(3, 16, 3), relu(), conv(16, 16, 3), relu(), nn.Flatten(), linear(16 * 4 * 4, 10)]
    return nn.Sequential(*layers)


def batch(step, contrast):
    generator = torch.Generator().manual_seed(step)
    x = torch.randn(BATCH, 3, 8, 8, generator=generator)
    x[BATCH // 2 :] *= contrast
    return x, x[:, 0, 0, :].argmax(1)


# Each tool returns its model, calibrated on `x`, and a function that reads the activation scales.


def ours(x):
    model = qatsync.prepare(network(), x)
    with qatsync.calibrate(model):
        model(x)
    return model, lambda: [
        (max(high, 0) - min(low, 0)) / 255 for low, high in qatsync.ranges(model).values()
    ]


def _observed(model, x):
    model(x)
    quantizers = [
        module
        for name, module in model.named_children()
        if name.startswith("activation_post_process")
        and module.dtype in (torch.quint8, torch.uint8)
    ]
    return model, lambda: [quantizer.scale.item() for quantizer in quantizers]


def torch_ao(x):
    from torch.ao.quantization import get_default_qat_qconfig_mapping
    from torch.ao.quantization.quantize_fx import prepare_qat_fx

    return _observed(prepare_qat_fx(network(), get_default_qat_qconfig_mapping("x86"), (x,)), x)


def torchao(x):
    from torchao.quantization.pt2e.quantize_pt2e import prepare_qat_pt2e
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

    quantizer = x86.X86InductorQuantizer()
    quantizer.set_global(x86.get_default_x86_inductor_quantization_config(is_qat=True))
    return _observed(prepare_qat_pt2e(torch.export.export(network(), (x,)).module(), quantizer), x)


def brevitas(x):
    import brevitas.nn as qnn

    body = network(qnn.QuantConv2d, qnn.QuantLinear, qnn.QuantReLU)
    model = nn.Sequential(qnn.QuantIdentity(), *body)
    model(x)

    def scales():
        layers = [m for m in model.eval() if isinstance(m, qnn.QuantIdentity | qnn.QuantReLU)]
        found = [layer.act_quant.scale().item() for layer in layers]
        model.train()
        return found

    return model, scales


def modelopt(x):
    import modelopt.torch.quantization as mtq

    model = mtq.quantize(network(), copy.deepcopy(mtq.INT8_DEFAULT_CFG), lambda m: m(x)).train()
    inputs = [m.input_quantizer for m in model if hasattr(m, "input_quantizer")]
    return model, lambda: [q.amax.item() / 127 for q in inputs if q.is_enabled]


# For each: its function, its module and its distribution.
TOOLS = {
    "qatsync": (ours, "qatsync", "qatsync"),
    "torch.ao FX": (torch_ao, "torch", "torch"),
    "torchao PT2E": (torchao, "torchao", "torchao"),
    "Brevitas": (brevitas, "brevitas", "brevitas"),
    "ModelOpt": (modelopt, "modelopt", "nvidia-modelopt"),
}


def train(tool, contrast, steps):
    """The scales after calibration and after training, on this rank's share or on everything."""
    rank, size = (dist.get_rank(), 2) if dist.is_initialized() else (0, 1)
    model, scales = TOOLS[tool][0](batch(0, contrast)[0].chunk(size)[rank])
    first = scales()
    # Until Brevitas has collected its statistics, its scale parameters get no gradient.
    unused = tool == "Brevitas"
    wrapped = DistributedDataParallel(model, find_unused_parameters=unused) if size > 1 else model
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    for step in range(1, steps + 1):
        x, labels = (part.chunk(size)[rank] for part in batch(step, contrast))
        optimizer.zero_grad()
        F.cross_entropy(wrapped(x), labels).backward()
        optimizer.step()
    return torch.tensor([first, scales()], dtype=torch.float64)


def train_all(tools, steps):
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    return {(t, data): train(t, c, steps) for t in tools for data, c in CONTRASTS.items()}


def rank_main(rank, folder, tools, steps):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    torch.save(train_all(tools, steps), f"{folder}/{rank}.pt")
    dist.destroy_process_group()


def distance(scales, reference):
    """The largest relative difference of any scale."""
    return f"{((scales - reference).abs() / reference).max().item():.2%}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--tools", nargs="+", choices=TOOLS, default=list(TOOLS))
    options = parser.parse_args()
    tools = [tool for tool in options.tools if importlib.util.find_spec(TOOLS[tool][1])]
    alone = train_all(tools, options.steps)
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(rank_main, (folder, tools, options.steps), nprocs=2)
        first, second = (torch.load(f"{folder}/{rank}.pt") for rank in (0, 1))
    print("| Tool | Data | Rank 0 from one process | Rank 1 from rank 0 | Moved in training |")
    print("|---|---|---|---|---|")
    for key, (start, end) in alone.items():
        name = f"{key[0]} {version(TOOLS[key[0]][2])}"
        apart = distance(first[key][1], end), distance(second[key][1], first[key][1])
        print(f"| {name} | {key[1]} | {apart[0]} | {apart[1]} | {distance(end, start)} |")


if __name__ == "__main__":
    main()
