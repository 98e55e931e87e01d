import re
from collections import Counter, defaultdict

import onnx
import onnxruntime
import torch
from torch import nn

import qatsync
from qatsync import _trees as trees
from qatsync._examples import as_call
from qatsync.exporters.interface import METADATA_KEY, Interface
from qatsync.exporters.onnx.runtime import session_options
from qatsync.formats import reference
from qatsync.runtime.quantizer import Quantizer
from qatsync.runtime.state import computing_with

FLOAT_LAYERS = {"Conv", "FusedConv", "Gemm", "FusedGemm"}


class Net(nn.Module):
    """A model from a function, which gets the model and then the arguments."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def call(model, example):
    args, kwargs = as_call(example)
    with torch.no_grad():
        return model(*args, **kwargs)


def calibrated(model, example, recipe="int8", more_examples=(), **options):
    qatsync.prepare(model.eval(), example, recipe, more_examples=more_examples, **options)
    with qatsync.calibrate(model):
        for each in (example, *more_examples):
            call(model, each)
    return model


def with_live_statistics(model, example):
    """Untrained batch norms let the signal die out, and then any file would agree."""
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm2d):
            norm.momentum = 1.0
            nn.init.uniform_(norm.weight, -1.5, 1.5)
            nn.init.normal_(norm.bias, std=0.3)
    call(model.train(), example)
    return model.eval()


def _options():
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return options


def plain_session(path):
    return onnxruntime.InferenceSession(path, _options())


def all_nodes(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from all_nodes(attribute.g)


def kernels(path):
    """The ops that are left when ONNX Runtime has optimised the file."""
    options = _options()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path.with_name("optimised.onnx"))
    onnxruntime.InferenceSession(path, options)
    graph = onnx.load(options.optimized_model_filepath).graph
    return Counter(node.op_type for node in all_nodes(graph))


def stored(path, dtype):
    """How many numbers of a type the file holds."""
    tensors = [each for each in onnx.load(path).graph.initializer if each.data_type == dtype]
    return sum(torch.Size(tensor.dims).numel() for tensor in tensors)


def assert_same(file, model, example, tolerance=2e-3):
    """For models too shallow to amplify a rounding."""
    actual, expected = (trees.tensors(call(each, example)) for each in (file, model))
    _assert_close(actual, expected, tolerance)


def _assert_close(actual, expected, tolerance):
    for a, e in zip(actual, expected, strict=True):
        torch.testing.assert_close(a, e, rtol=0, atol=tolerance * e.float().abs().max().item())


def assert_lockstep(path, model, example, tolerance=2e-3):
    """Check each site against the model, which then goes on with the file's values.

    So no rounding is amplified, and the bound is tight: a few codes may be off, and by one.
    """
    proto = onnx.load(path)
    onnx.checker.check_model(proto)
    count, sites = len(proto.graph.output), _expose_codes(proto)
    interface = Interface.from_json({p.key: p.value for p in proto.metadata_props}[METADATA_KEY])
    options = session_options(interface.target)
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options)
    feed = {name: x.numpy() for name, x in interface.feed(*as_call(example)).items()}
    outputs = [torch.from_numpy(each) for each in session.run(None, feed)]
    follower = _Follower(zip(sites, outputs[count:], strict=True))
    with computing_with(model, follower):
        _assert_close(outputs[:count], trees.tensors(call(model, example)), tolerance)


def _expose_codes(proto):
    codes = {}
    for node in proto.graph.node:
        if found := re.fullmatch(r"([^/]*)/QuantizeLinear(_\d+)*", node.name):
            codes[node.output[0]] = found[1]
        elif node.op_type == "Clip" and node.input[0] in codes:
            codes[node.output[0]] = codes.pop(node.input[0])
    for name in codes:  # as floats, since NumPy has no FP8
        cast = onnx.helper.make_node("Cast", [name], [f"{name} seen"], to=onnx.TensorProto.FLOAT)
        proto.graph.node.append(cast)
        proto.graph.output.append(onnx.ValueInfoProto(name=cast.output[0]))
    return list(codes.values())


class _Follower(Quantizer):
    def __init__(self, found):
        self.codes = defaultdict(list)
        for site, codes in found:
            self.codes[site].append(codes.float())

    def activation(self, frame, site, x, clamp=None, in_place=False):
        y = super().activation(frame, site, x, clamp, in_place)
        span = frame.root.qatsync_ranges[site.row]
        scale, zero_point, usable = reference.scale_and_zero_point(span, site.format)
        if not usable:
            return y
        own = site.format.number.round(y / scale) + zero_point
        found = self.codes[site.name]  # the file may have added channels
        found = [c[:, : y.shape[1]] if c.dim() == y.dim() > 2 else c for c in found]
        theirs = [codes for codes in found if codes.shape == y.shape]
        assert theirs, f"the file does not quantize {site.name}"
        codes = min(theirs, key=lambda codes: (codes - own).abs().sum())
        off = (codes - own).abs()
        if site.format.number.dtype.is_floating_point:  # a step is at most an eighth of a value
            off /= torch.maximum(codes.abs(), own.abs()).clamp(min=2**-6) / 8
        assert off.max() <= 1, f"{site.name} is off by {off.max()} steps"
        assert off.sum() <= 3 + 0.1 * off.numel(), f"{off.mean():.0%} of {site.name} is off"
        return y.copy_((codes - zero_point) * scale)
