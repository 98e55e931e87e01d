"""LoRA on two workers, against one process."""

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import qatsync
from tests.distributed.helpers import share
from tests.language.helpers import EXAMPLE, IDS, byte_level_tokenizer, tiny
from tests.language.test_lora import adapted, codes
from tests.processes import run_ranks

WAYS = ["ddp", "blocks", "adapters apart"]


def trained(way, folder):
    plain = tiny("mixtral", torch.float64, num_local_experts=2, experts_implementation="eager")
    options = {"target_modules": ["q_proj", "o_proj"], "target_parameters": ["down_proj"]}
    model = wrapped = adapted(plain, target="vllm", **options)
    if way == "ddp":
        wrapped = DistributedDataParallel(model)
    elif way != "alone":
        layer = plain.model.layers[0]
        query = layer.self_attn.q_proj
        apart = [query.lora_A.default, query.lora_B.default] if way == "adapters apart" else []
        for module in *apart, layer, model:
            fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 1.0)
    for _ in range(3):
        wrapped.train()(input_ids=share(IDS)).logits.square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    if way != "ddp":
        qatsync.export(model, EXAMPLE, folder / way, tokenizer=byte_level_tokenizer())
    return codes(model)


def every_way(rank, folder):
    return [trained(way, folder) for way in WAYS]


@pytest.mark.slow
@pytest.mark.filterwarnings("error:qatsync")
def test_workers_train_and_ship_the_codes_of_one_process(tmp_path):
    expected = trained("alone", tmp_path)
    for results in run_ranks(every_way, 2, tmp_path):
        for found in results:
            torch.testing.assert_close(found, expected, rtol=0, atol=0)
    files = {path.read_bytes() for path in tmp_path.glob("*/model.safetensors")}
    assert (len(list(tmp_path.iterdir())), len(files)) == (3, 1)
