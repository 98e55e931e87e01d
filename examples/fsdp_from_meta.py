"""A Llama that no process holds whole: from the meta device, through FSDP2, to a folder for vLLM.

torchrun --standalone --nproc-per-node 2 examples/fsdp_from_meta.py
"""

import os

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import LlamaConfig, LlamaForCausalLM

import qatsync

device = "cuda" if torch.cuda.is_available() else "cpu"
if device == "cuda":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl" if device == "cuda" else "gloo")
mesh = init_device_mesh(device, (dist.get_world_size(),))

# A tiny random model stands in for the folder of a large pretrained one.
sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
config = LlamaConfig(vocab_size=32, num_attention_heads=2, use_cache=False, **sizes)
if dist.get_rank() == 0:
    LlamaForCausalLM(config).save_pretrained("float")
dist.barrier()

with torch.device("meta"):
    model = LlamaForCausalLM(config)
qatsync.prepare(model, {"input_ids": torch.ones(1, 8, dtype=torch.long)}, "w4a16", target="vllm")
for part in *model.model.layers, model:
    fully_shard(part, mesh=mesh)
model.to_empty(device=device)

# Each rank reads its own shards. The rotary frequencies are in no checkpoint.
weights = {key: value for key, value in model.state_dict().items() if "qatsync" not in key}
dcp.load(weights, storage_reader=dcp.HuggingFaceStorageReader("float"))
rotary = model.model.rotary_emb
rotary.inv_freq.copy_(type(rotary)(config).inv_freq)

# The task is to count. A recipe with static activation ranges would be calibrated here.
starts = torch.arange(32).tensor_split(dist.get_world_size())[dist.get_rank()]
tokens = ((starts[:, None] + torch.arange(8)) % 32).to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
for _ in range(16):
    loss = model(input_ids=tokens, labels=tokens).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()

qatsync.export(model, {"input_ids": tokens}, "w4a16")  # all ranks call it, and the first writes
if dist.get_rank() == 0:
    print(f"quantized loss: {loss.item():.2f}")
dist.destroy_process_group()
