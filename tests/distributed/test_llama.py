"""A Llama under the FSDP settings of Accelerate and the Trainer, and under tensor parallelism."""

import os
import tempfile
import warnings
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from packaging.version import Version
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import qatsync
from tests.distributed import llama
from tests.distributed.helpers import Cases, assert_matches, codes_of, setups, state_of

case = Cases()
RECIPE = "w4a4"


@contextmanager
def _fresh_accelerate(device):
    from accelerate.state import AcceleratorState, DistributedType, PartialState

    init = AcceleratorState.__init__

    def sharding_on_cpus_too(self, *args, fsdp_plugin=None, **kwargs):
        """Accelerate ignores its FSDP settings on CPUs, though FSDP itself runs there."""
        init(self, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None and device == "cpu":
            self.distributed_type, self.fsdp_plugin = DistributedType.FSDP, fsdp_plugin
            PartialState._shared_state["distributed_type"] = DistributedType.FSDP

    llama.as_if_launched(device)
    with (
        # FSDP1 takes "cpu:0", which Accelerate would choose, for another device than "cpu".
        mock.patch.dict(os.environ, {"ACCELERATE_TORCH_DEVICE": "cpu"} if device == "cpu" else {}),
        mock.patch.object(AcceleratorState, "__init__", sharding_on_cpus_too),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("error", "qatsync")
        try:
            yield
        finally:
            AcceleratorState._reset_state(reset_partial_state=True)


def _check_sharded(model):
    assert (
        sum("FSDP" in type(m).__name__ or "Sharded" in type(m).__name__ for m in model.modules())
        > 2
    )


def _with_parameters(model):
    return [module for module in model.modules() if list(module.parameters(recurse=False))]


def _in_accelerate(device, **settings):
    from accelerate import Accelerator, FullyShardedDataParallelPlugin

    with _fresh_accelerate(device):
        plugin = FullyShardedDataParallelPlugin(
            auto_wrap_policy="transformer_based_wrap", **settings
        )
        accelerator = Accelerator(cpu=device == "cpu", fsdp_plugin=plugin)
        model = llama.float_llama().train()
        if on_meta := settings.get("cpu_ram_efficient_loading"):
            for layer in _with_parameters(model) if dist.get_rank() else ():
                layer.to("meta")  # as from_pretrained leaves them with this setting
            qatsync.prepare(model, {"input_ids": llama.TOKENS[:1]}, RECIPE)
        else:
            llama.calibrated(model, RECIPE)
        optimizer = torch.optim.SGD(model.parameters(), llama.RATE)
        model, optimizer = accelerator.prepare(model, optimizer)
        _check_sharded(model)
        if on_meta:
            with qatsync.calibrate(model):
                model(input_ids=llama.batch(device)["input_ids"])
        for _ in range(llama.STEPS):
            optimizer.zero_grad()
            accelerator.backward(model(**llama.batch(device)).loss)
            optimizer.step()
        return llama.outcome(model)


def _in_trainer(device, **config):
    def model():
        return llama.calibrated(llama.float_llama(), RECIPE)

    with _fresh_accelerate(device), tempfile.TemporaryDirectory() as folder:
        trainer = llama.in_trainer(model, device, folder, fsdp=True, fsdp_config=config)
        _check_sharded(trainer.model_wrapped)
        return llama.outcome(trainer.model_wrapped)


@case
def accelerate_fsdp2(device):
    return _in_accelerate(device, fsdp_version=2)


@case
def accelerate_fsdp2_through_meta(device):
    options = {"activation_checkpointing": True}
    # Before that version, this setting fails on any model that has buffers in its state dict.
    options["cpu_ram_efficient_loading"] = Version(version("accelerate")) >= Version("1.16")
    return _in_accelerate(device, fsdp_version=2, **options)


@case
def accelerate_fsdp1(device):
    return _in_accelerate(device, fsdp_version=1, use_orig_params=True, sync_module_states=False)


@case
def trainer_fsdp2(device):
    return _in_trainer(device, version=2)


@case
def trainer_fsdp1(device):
    # The Trainer logs the gradient's norm, which FSDP1 cannot compute in float64.
    with mock.patch.object(FullyShardedDataParallel, "clip_grad_norm_", return_value=0.0):
        return _in_trainer(device, version=1, sync_module_states=False)


WAYS = (
    accelerate_fsdp2,
    accelerate_fsdp2_through_meta,
    accelerate_fsdp1,
    trainer_fsdp2,
    trainer_fsdp1,
)


@setups(nccl=[2])
@pytest.mark.parametrize("way", WAYS)
def test_the_result_is_that_of_a_plain_loop(way, setup):
    # Llama's norms and loss are in float32, whatever the model's dtype.
    assert_matches(case.results(way, setup), llama.one_process(RECIPE, device=setup.device), 1e-5)


SERVED = "w4a16", "w8a8", "fp8", "nvfp4", "mxfp4"
_SPLITS = {
    **{f"self_attn.{name}_proj": ColwiseParallel() for name in "qkv"},
    **{f"mlp.{name}_proj": ColwiseParallel() for name in ("gate", "up")},
    **{name: RowwiseParallel() for name in ("self_attn.o_proj", "mlp.down_proj")},
}


def _served(recipe, device, split=False):
    model = llama.float_llama().to(device)
    qatsync.prepare(model, llama.batch(device), recipe, target="vllm")
    for layer in model.model.layers if split else ():
        parallelize_module(layer, init_device_mesh(device, (2,)), _SPLITS)
    optimizer = torch.optim.SGD(model.parameters(), llama.RATE, foreach=False)
    tokens = llama.TOKENS.to(device)
    model(input_ids=tokens, labels=tokens).loss.backward()
    optimizer.step()
    return state_of(model), codes_of(model)


@case
def tensor_parallel(device):
    return {recipe: _served(recipe, device, split=True) for recipe in SERVED}


@setups(nccl=[2])
@pytest.mark.parametrize("recipe", SERVED)
def test_tensor_parallelism_with_the_formats_of_vllm(recipe, setup):
    ranks = [rank[recipe] for rank in case.results(tensor_parallel, setup)]
    assert_matches(ranks, _served(recipe, setup.device), 1e-6)


def _files(model, name):
    from tests.language.helpers import byte_level_tokenizer

    with tempfile.TemporaryDirectory() as folder:
        qatsync.export(model, llama.batch(), Path(folder, name), tokenizer=byte_level_tokenizer())
        return {path.name: path.read_bytes() for path in Path(folder).rglob("*.*")}


@case
def exporting(device):
    from tests.language.helpers import tiny

    mesh, results = init_device_mesh(device, (2,)), []
    for target, name in ("vllm", "model"), ("llama.cpp", "model.gguf"):
        if target == "llama.cpp" and device != "cpu":
            continue
        whole, model = (tiny(tie_word_embeddings=True).to(device) for _ in range(2))
        for each in whole, model:
            qatsync.prepare(each, llama.batch(device), "w4a16", target=target)
        for part in *model.model.layers, model:
            fully_shard(part, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
        with mock.patch("qatsync.distributed.unsharded.gathered", side_effect=AssertionError):
            results.append((_files(model, name), _files(whole.bfloat16(), name)))
        with torch.no_grad():
            model.model.layers[0].mlp.up_proj.weight.fill_(torch.nan)
        with pytest.raises((ValueError, RuntimeError), match=r"up_proj\.weight is not finite"):
            _files(model, name)
    return results


@setups(nccl=[2])
def test_a_sharded_model_streams_the_files_of_a_whole_one(setup):
    first, second = case.results(exporting, setup)
    for files, expected in first:
        assert files
        assert [name for name in expected if files.get(name) != expected[name]] == []
    assert all(not files for files, _ in second)


@case
def with_its_own_tp_plan(device):
    import transformers
    from transformers.distributed import DistributedConfig

    if device != "cpu":
        return None
    llama.as_if_launched(device)
    with tempfile.TemporaryDirectory() as folder:
        folders = [folder]
        dist.broadcast_object_list(folders)
        llama.float_llama(torch.float32).save_pretrained(folders[0])
        dist.barrier()
        split = DistributedConfig(tp_size=2)
        model = transformers.LlamaForCausalLM.from_pretrained(folders[0], distributed_config=split)
        dist.barrier()
    with pytest.raises(ValueError, match="does not support") as caught:
        qatsync.prepare(model, llama.batch())
    return str(caught.value)


@setups(nccl=[])
def test_the_tp_plan_of_transformers_is_refused_by_name(setup):
    assert all("tp_plan of transformers" in e for e in case.results(with_its_own_tp_plan, setup))
