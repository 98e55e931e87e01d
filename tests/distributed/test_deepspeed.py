"""DeepSpeed's ZeRO, on CPUs. It needs `pip install deepspeed`."""

import os
import tempfile
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import qatsync
from tests.distributed import llama
from tests.distributed.helpers import Cases, assert_identical, assert_matches, setups

pytestmark = pytest.mark.slow
case = Cases()
RECIPES = "int8", "w4a8"
STAGES = 0, 1, 2, 3


def _deepspeed():
    llama.as_if_launched("cpu")
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    # This would compile an all-reduce over shared memory. Gloo does the same.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    warnings.filterwarnings("error", "qatsync")
    return deepspeed


def _config(stage, **more):
    # Nothing stays gathered, as in a model whose tensors are large.
    zero = {"stage": stage, "stage3_param_persistence_threshold": 0}
    rows = len(llama.TOKENS) // dist.get_world_size()
    return {
        "train_micro_batch_size_per_gpu": rows,
        "zero_optimization": zero,
        "zero_allow_untested_optimizer": True,
        "gradient_clipping": 0.0,
        **more,
    }


def _engine(model, config):
    optimizer = torch.optim.SGD(model.parameters(), llama.RATE)
    return _deepspeed().initialize(model=model.train(), optimizer=optimizer, config=config)[0]


def _train(model, config, calibrate=False):
    engine = _engine(model, config)
    if calibrate:
        with qatsync.calibrate(engine):
            engine(input_ids=llama.batch()["input_ids"])
    for _ in range(llama.STEPS * config.get("gradient_accumulation_steps", 1)):
        engine.backward(engine(**llama.batch()).loss)
        engine.step()
    return llama.outcome(engine)


def _model(recipe):
    return llama.calibrated(llama.float_llama(torch.float32), recipe)


@case
def stages(_device):
    _deepspeed()
    return {(r, stage): _train(_model(r), _config(stage)) for stage in STAGES for r in RECIPES}


@setups(nccl=[])
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("stage", STAGES)
def test_each_stage_gives_the_result_of_a_plain_loop(stage, recipe, setup):
    ranks = [rank[recipe, stage] for rank in case.results(stages, setup)]
    assert_matches(ranks, llama.one_process(recipe, torch.float32), 1e-5)


@case
def accumulating(_device):
    return _train(_model("w4a8"), _config(2, gradient_accumulation_steps=2))


@case
def built_sharded(_device):
    source = llama.float_llama(torch.float32)
    with _deepspeed().zero.Init(config_dict_or_path=_config(3)):
        model = type(source)(source.config)
    for own, given in zip(model.parameters(), source.parameters(), strict=True):
        with _deepspeed().zero.GatheredParameters(own, 0):
            own.data.copy_(given)
    qatsync.prepare(model, {"input_ids": llama.TOKENS[:1]}, "w4a8")
    return _train(model, _config(3), calibrate=True)


@case
def in_trainer(_device):
    os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
    with tempfile.TemporaryDirectory() as folder:
        trainer = llama.in_trainer(lambda: _model("w4a8"), "cpu", folder, deepspeed=_config(3))
    assert trainer.model_wrapped.zero_optimization_stage() == 3
    return llama.outcome(trainer.model_wrapped)


@setups(nccl=[])
@pytest.mark.parametrize("way", [accumulating, built_sharded, in_trainer])
def test_other_ways_to_the_same_result(way, setup):
    assert_matches(case.results(way, setup), llama.one_process("w4a8", torch.float32), 1e-5)


@case
def in_bfloat16(_device):
    return [_train(_model("w4a8"), _config(stage, bf16={"enabled": True})) for stage in (1, 3)]


@setups(nccl=[])
def test_bfloat16_keeps_float32_ranges(setup):
    ranks, expected = case.results(in_bfloat16, setup), llama.one_process("w4a8", torch.float32)
    assert_identical(ranks)
    for outcome in ranks[0]:
        torch.testing.assert_close(outcome, expected, rtol=0.03, atol=1e-3)


def _weights_in_file(model):
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "qatsync.*no tokenizer")
        path = qatsync.export(model, llama.batch(), Path(folder, "model")) / "model.safetensors"
        return path.read_bytes() if path.exists() else None


@case
def exporting(_device):
    model = llama.float_llama(torch.float32)
    expected = _weights_in_file(qatsync.prepare(model, llama.batch(), "w4a16", target="vllm"))
    same = _weights_in_file(_engine(model, _config(3))) == expected
    torch.manual_seed(0)
    layers, x = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)), torch.randn(4, 4)
    with qatsync.calibrate(qatsync.prepare(layers, x)):
        layers(x)
    output = layers.eval()(x).detach()
    with tempfile.TemporaryDirectory() as folder:
        path = qatsync.export(_engine(layers, _config(3)), x, Path(folder, "model.onnx"))
        return same, (qatsync.load(path)(x), output) if path.exists() else None


@setups(nccl=[])
def test_export_gathers_from_zero_3(setup):
    (same, outputs), (_, nothing) = case.results(exporting, setup)
    assert same
    assert nothing is None
    torch.testing.assert_close(*outputs, rtol=0, atol=0.02)


@case
def preparing_too_late(_device):
    with pytest.raises(ValueError, match="DeepSpeed engine") as caught:
        qatsync.prepare(_engine(llama.float_llama(torch.float32), _config(1)), llama.batch())
    return str(caught.value)


@setups(nccl=[])
def test_an_engine_is_refused_by_name(setup):
    assert "call prepare before initialize" in case.results(preparing_too_late, setup)[0]
