"""Quantization-aware training through the wrapper ends where one device's does."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import qatsync
from tests.models import KINDS, Residual
from tests.parallel.data_parallel.helpers import close, pair
from tests.processes import run_ranks


def train(model, batches, device="cpu"):
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    for x in batches:
        optimizer.zero_grad()
        model(x.to(device)).sin().mean().backward()
        optimizer.step()


def images(*rows, size=8):
    return [torch.randn(n, 3, size, size) for n in rows]


def efficientnet():
    from torchvision.models.efficientnet import EfficientNet, MBConvConfig

    blocks = [MBConvConfig(1, 3, 1, 8, 8, 1), MBConvConfig(4, 5, 2, 8, 16, 2)]
    return EfficientNet(blocks, dropout=0.0, stochastic_depth_prob=0.0, num_classes=10)


def test_case_1_an_efficientnet_wrapped_before_any_forward(devices):
    model = qatsync.prepare(efficientnet(), torch.randn(2, 3, 16, 16))
    provisional = qatsync.ranges(model)
    wrapper, reference = pair(model, devices)
    batches = [3 * x for x in images(4, 5, 6, size=16)]
    train(wrapper, batches)
    train(reference, batches)
    close(model.state_dict(), reference.state_dict())
    assert qatsync.ranges(wrapper) != provisional
    assert all(-1e3 < low < high < 1e3 for low, high in qatsync.ranges(wrapper).values())


@pytest.mark.parametrize("recipe", ["int8", "w4a8", "w4a4", "int4-weight-only"])
def test_every_recipe_through_freezing_and_evaluation(devices, recipe):
    model = qatsync.prepare(Residual(), images(2)[0], recipe)
    wrapper, reference = pair(model, devices)
    batches, outputs = images(4, 5, 3), []
    for each in (wrapper, reference):
        train(each, batches)
        qatsync.freeze(each, ranges=False)
        train(each, batches)
        qatsync.freeze(each)
        train(each, batches[:1])
        with qatsync.disabled(each):
            plain = each(batches[0])
        outputs.append([plain, each.eval()(batches[0])])
    close(model.state_dict(), reference.state_dict())
    close(*outputs)
    assert not torch.allclose(*outputs[0])


@pytest.mark.parametrize("recipe", ["int8", "w4a4"])
@pytest.mark.parametrize("method", ["minmax", "percentile", "mse"])
def test_calibration(devices, method, recipe):
    model = qatsync.prepare(Residual(), images(2)[0], recipe)
    wrapper, reference = pair(model, devices)
    batches, options = images(4, 5, 1, 6), {"percentile": 99} if method == "percentile" else {}
    for each in (wrapper, reference):
        train(each, batches[:1])
        with qatsync.calibrate(each, method, **options):
            for x in batches:
                each(2 * x)
    close(model.state_dict(), reference.state_dict())
    for each in (wrapper, reference):
        train(each, batches)
    close(model.state_dict(), reference.state_dict())


def test_reestimating_batch_norm(devices):
    wrapper, reference = pair(qatsync.prepare(Residual(), images(2)[0]), devices)
    batches = images(4, 5)
    for each in (wrapper, reference):
        with qatsync.reestimate_batch_norm(each):
            for x in batches:
                each(x)
    close(wrapper.module.state_dict(), reference.state_dict())


def test_preparing_a_wrapper_that_has_run(devices):
    wrapper, reference = pair(Residual(), devices)
    batches = images(4, 5)
    for each, device in ((wrapper, devices[0]), (reference, "cpu")):
        train(each, batches)
        qatsync.prepare(each, batches[0].to(device))
        train(each, batches)
    close(wrapper.module.state_dict(), reference.state_dict())


@pytest.mark.parametrize("kind", ["gru", "attention"])
def test_sequence_models(devices, kind):
    model = qatsync.prepare(KINDS[kind].build(), KINDS[kind].example())
    wrapper, reference = pair(model, devices, dim=1 if kind == "attention" else 0)
    batches = [KINDS[kind].example(rows) for rows in (4, 7)]
    for each in (wrapper, reference):
        optimizer = torch.optim.SGD(each.parameters(), 0.01)
        for inputs in batches:
            each(*inputs).sin().mean().backward()
            optimizer.step()
    close(model.state_dict(), reference.state_dict())


def torch_ao_model(version):
    from torch.ao import quantization as ao

    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(144, 2)
    model = nn.Sequential(ao.QuantStub(), *layers, ao.DeQuantStub()).float()
    model.qconfig = ao.get_default_qat_qconfig("fbgemm", version)
    return ao.prepare_qat(ao.fuse_modules_qat(model, ["1", "2", "3"]))


@pytest.mark.parametrize("version", [0, 1], ids=["FakeQuantize", "fused"])
def test_case_1_the_observers_of_torch_ao_grow_and_merge(devices, version):
    torch.set_default_dtype(torch.float32)
    with warnings.catch_warnings(action="ignore"):
        model = torch_ao_model(version)
    observer = model[1].weight_fake_quant.activation_post_process
    assert observer.min_val.numel() == 0
    wrapper, reference = pair(model, devices)
    batches = images(5, 4, 6)
    batches[0][0, 0, 0, 0], batches[0][-1, 0, 0, 0] = -7, 9  # in different replicas
    with torch.backends.cudnn.flags(enabled=False):  # its TF32 would flip roundings
        train(wrapper, batches[:1])
        seen = model[0].activation_post_process.activation_post_process
        assert (seen.min_val.item(), seen.max_val.item()) == (-7, 9)
        assert observer.min_val.shape == observer.max_val.shape == (4,)
        train(wrapper, batches[1:])
    train(reference, batches[:1])
    train(reference, batches[1:])
    # The CPU's and the GPU's fused observers do not round alike.
    close(model.state_dict(), reference.state_dict(), 1e-4 if devices[0] == "cpu" else 5e-2)


class AnyDeviceDDP(DistributedDataParallel):
    def _passing_sync_batchnorm_handle(self, module):
        """Here DDP refuses every SyncBatchNorm on a CPU, though a prepared one works there."""


def mobilenet_under_ddp(rank, model, device, batches):
    torch.set_default_dtype(torch.float64)
    results = []
    for converts in (False, True):
        own = qatsync.prepare(copy.deepcopy(model).to(device), batches[0][:2].to(device))
        if converts:
            own = nn.SyncBatchNorm.convert_sync_batchnorm(own)
        for module in own.modules():
            for buffer in module._buffers.values():
                assert buffer.numel() > 0
                assert buffer.device == torch.device(device)
        share = [x.chunk(dist.get_world_size())[rank] for x in batches]
        wrap = AnyDeviceDDP if converts and device == "cpu" else DistributedDataParallel
        train(wrap(own), share, device)
        results.append({key: value.cpu() for key, value in own.state_dict().items()})
    return results


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.cuda)])
def test_case_2_a_mobilenet_under_ddp_before_any_forward(device):
    from torchvision.models import MobileNetV2

    blocks = [[1, 8, 1, 1], [4, 8, 2, 2]]
    model = MobileNetV2(10, width_mult=0.25, inverted_residual_setting=blocks, dropout=0.0)
    batches = images(4, 6, size=16)
    ranks = run_ranks(mobilenet_under_ddp, 2, model, device, batches)
    train(qatsync.prepare(model, batches[0][:2]), batches)
    for results in ranks:
        for state in results:
            close(state, dict(model.state_dict()))
