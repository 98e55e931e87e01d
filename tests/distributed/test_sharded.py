"""Models that no rank holds whole: built on the meta device, or prepared after sharding."""

import tempfile
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    FullyShardedDataParallel,
    MixedPrecision,
    MixedPrecisionPolicy,
    fully_shard,
)
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.multiprocessing.reductions import StorageWeakRef

import qatsync
from qatsync.runtime.quantizer import Quantizer
from tests.distributed.helpers import (
    Cases,
    assert_matches,
    codes_of,
    float_model,
    images,
    loss_of,
    setups,
    share,
    state_of,
    world_size,
)
from tests.models import Residual

case = Cases()
RECIPES = "int8", "w4a4"


def _shard(model, device, **options):
    mesh = init_device_mesh(device, (world_size(),))
    for part in model.stem, model.conv, model:
        fully_shard(part, mesh=mesh, **options)
    return model


def _calibrate(model, device):
    with qatsync.calibrate(model):
        model(share(images(-1)).to(device))


def _train(model, device, clip=True):
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9, foreach=True)
    for step in range(2):
        optimizer.zero_grad()
        (loss_of(model(share(images(step)).to(device))) * world_size()).backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()


def _whole(recipe, device):
    model = qatsync.prepare(float_model().to(device), images(0).to(device), recipe, alone=True)
    with qatsync.calibrate(model):
        model(images(-1).to(device))
    return model


def _one_process(recipe, device, clip=True):
    model = _whole(recipe, device)
    _train(model, device, clip)
    return state_of(model), codes_of(model)


def _on_meta():
    with torch.device("meta"):
        return Residual().double()


def _load(model, state):
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True, strict=False)
    set_model_state_dict(model, {} if dist.get_rank() else state, options=options)


def _float_weights_from_meta(recipe, device):
    model = qatsync.prepare(_on_meta(), images(0).to("meta"), recipe)
    _shard(model, device).to_empty(device=device)
    _load(model, float_model().state_dict())
    _calibrate(model, device)
    return model


def _prepared_weights_from_meta(recipe, device):
    model = qatsync.prepare(_on_meta(), images(0), recipe)
    _shard(model, device).to_empty(device=device)
    _load(model, _whole(recipe, device).state_dict())
    return model


def _sharded_first(recipe, device):
    model = _shard(float_model().to(device), device)
    _calibrate(qatsync.prepare(model, images(0).to(device), recipe), device)
    return model


def _sharded_on_meta_first(recipe, device):
    model = qatsync.prepare(_shard(_on_meta(), device), images(0), recipe)
    _load(model.to_empty(device=device), float_model().state_dict())
    _calibrate(model, device)
    return model


WAYS = _float_weights_from_meta, _prepared_weights_from_meta, _sharded_first, _sharded_on_meta_first


@case
def training(device):
    results = {}
    for way in WAYS:
        for recipe in RECIPES:
            with warnings.catch_warnings():
                warnings.filterwarnings("error", "qatsync")
                model = way(recipe, device)
                _train(model, device)
            results[way.__name__, recipe] = state_of(model), codes_of(model)
    return results


@setups()
@pytest.mark.parametrize("recipe", RECIPES)
def test_every_way_gives_the_state_and_the_codes_of_one_process(recipe, setup):
    expected = _one_process(recipe, setup.device)
    for way in WAYS:
        ranks = case.results(training, setup)
        assert_matches([rank[way.__name__, recipe] for rank in ranks], expected)


def _fsdp1(model, device, **options):
    device = torch.device(device, torch.cuda.current_device() if device == "cuda" else None)
    policy = ModuleWrapPolicy([nn.Conv2d])
    return FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=device, **options)


@case
def flattened(device):
    results = []
    for original, holder in (False, lambda m: m), (True, lambda m: m), (False, nn.Sequential):
        model = qatsync.prepare(float_model().to(device), images(0).to(device), "w4a4")
        wrapped = _fsdp1(holder(model), device, use_orig_params=original)
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "qatsync")
            _calibrate(wrapped, device)
            _train(wrapped, device, clip=False)
        codes = codes_of(wrapped)
        results.append(
            [
                {key.removeprefix("0."): v for key, v in d.items()}
                for d in (state_of(wrapped), codes)
            ]
        )
    with pytest.raises(ValueError, match=r"FSDP1.*call prepare before wrapping"):
        qatsync.prepare(_fsdp1(float_model().to(device), device), images(0).to(device))
    return results


@setups()
def test_fsdp1_learns_scales(setup):
    expected = list(_one_process("w4a4", setup.device, clip=False))
    assert_matches(case.results(flattened, setup), [expected] * 3)


def _layers(device):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(32, 32) for _ in range(3))).to(device)
    return model, torch.randn(4, 32, device=device)


def _rounded_weights(show):
    """Inside, ``show`` gets each weight that forward computes with."""
    weight = Quantizer.weight

    def spy(*args):
        result = weight(*args)
        show(result[0])
        return result

    return mock.patch.object(Quantizer, "weight", spy)


@case
def mixed_precision(device):
    results = []
    for version in 1, 2:
        model, x = _layers(device)
        ranges = qatsync.prepare(model, x, "w4a8").qatsync_ranges.clone()
        if version == 1:
            half = MixedPrecision(torch.bfloat16, buffer_dtype=torch.bfloat16)
            wrapped = _fsdp1(model, device, mixed_precision=half)
        else:
            mesh, half = init_device_mesh(device, (world_size(),)), torch.bfloat16
            wrapped = fully_shard(model, mesh=mesh, mp_policy=MixedPrecisionPolicy(half))
        used = []
        with _rounded_weights(lambda weight, used=used: used.append(weight.detach().cpu())):
            output = wrapped(x)
        output.sum().backward()
        read = [weight.dequantize().cpu() for weight in qatsync.quantized_weights(wrapped)]
        results.append(((used, ranges.cpu()), (read, model.qatsync_ranges.cpu())))
    return results


@setups(nccl=[2])
def test_mixed_precision_gives_forwards_codes_and_leaves_the_ranges(setup):
    for expected, actual in case.results(mixed_precision, setup)[0]:
        assert len(expected[0]) == 3
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@case
def between_forward_and_backward(device):
    counts = {}
    for sharded in False, True:
        model, x = _layers(device)
        qatsync.prepare(model, x, "w4a8")
        for part in (*model, model) if sharded else ():
            fully_shard(part, mesh=init_device_mesh(device, (world_size(),)))
        storages = []
        with _rounded_weights(lambda w, s=storages: s.append(StorageWeakRef(w.untyped_storage()))):
            output = model(x.requires_grad_())
        counts[sharded] = sum(not storage.expired() for storage in storages)
        output.sum().backward()
    model, x = float_model(torch.float32).to(device), images(0, torch.float32).to(device)
    qatsync.freeze(qatsync.prepare(model, x))
    fully_shard(model, mesh=init_device_mesh(device, (world_size(),)), reshard_after_forward=True)
    storages = []
    with _rounded_weights(lambda w: storages.append(StorageWeakRef(w.untyped_storage()))):
        output = model(x)
    counts["folded"] = storages and sum(not storage.expired() for storage in storages)
    output.sum().backward()
    return counts


@setups(nccl=[2])
def test_a_sharded_model_keeps_no_rounded_weight_for_backward(setup):
    counts = case.results(between_forward_and_backward, setup)[0]
    assert counts == {False: 3, True: 0, "folded": 0}


@case
def exporting(device):
    """Each file is checked against the model by export itself, which would warn."""
    x, results = images(0, torch.float32).to(device), []
    for shard in _shard, _fsdp1:
        model = qatsync.prepare(float_model(torch.float32).to(device), x, "int8")
        wrapped = shard(model, device).eval()
        with qatsync.calibrate(wrapped):
            wrapped(x)
        with torch.no_grad():
            before = wrapped(x).cpu()
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
            warnings.filterwarnings("error", "qatsync")
            with pytest.raises((FileNotFoundError, RuntimeError), match="there is no folder"):
                qatsync.export(wrapped, x, Path(folder, "missing", "model.onnx"))
            path = qatsync.export(wrapped, x, Path(folder, "model.onnx"), dynamic_axes={})
            from_file = qatsync.load(path)(x.cpu()) if path.exists() else None
        after = wrapped(x)
        after.sum().backward()
        results.append((from_file, before, after.detach().cpu()))
    return results


@setups()
def test_the_first_rank_exports_and_the_model_stays_sharded(setup):
    first, *others = case.results(exporting, setup)
    for from_file, before, after in first:
        torch.testing.assert_close(from_file, before, rtol=0, atol=0.02)
        assert torch.equal(before, after)
    assert all(from_file is None for rank in others for from_file, *_ in rank)
