"""The memory of models that no rank holds whole.

    python -m benchmarks.sharded_memory step      # a 1.1B Llama on four CPU ranks
    python -m benchmarks.sharded_memory prepare   # a 70B Llama on the meta device

`step` goes from the meta device through fully_shard, random weights and calibration to one step of
SGD, in bfloat16, once in float and once for each recipe. Memory is the peak resident size of a
process, as the kernel counts it, so it includes imports and what the allocator has not given back.
"""

import argparse
import resource
import tempfile
import time

import torch
import torch.distributed as dist
import transformers
from torch import multiprocessing
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import qatsync

RANKS = 4
_FIELDS = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)
TINYLLAMA, LLAMA_70B = (32000, 2048, 5632, 22, 32, 4), (128256, 8192, 28672, 80, 64, 8)


def on_meta(sizes):
    config = transformers.LlamaConfig(**dict(zip(_FIELDS, sizes, strict=True)), use_cache=False)
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6  # Linux counts KiB


def prepare(model, tokens, job):
    recipe, _, target = job.partition(":")
    qatsync.prepare(model, {"input_ids": tokens}, recipe, target=target or "onnxruntime")


def one_step(rank, store, job, length, results):
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    dist.init_process_group("gloo", f"file://{store}", world_size=RANKS, rank=rank)
    model, tokens = on_meta(TINYLLAMA), torch.randint(32000, (1, length))
    if job != "float":
        prepare(model, tokens[:, :8], job)
    mesh = init_device_mesh("cpu", (RANKS,))
    for part in model.model.embed_tokens, *model.model.layers, model.lm_head, model:
        fully_shard(part, mesh=mesh)
    model.to_empty(device="cpu")
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if not name.startswith("qatsync_"):
                weight.to_local().uniform_(-0.03, 0.03).add_(weight.dim() == 1)
        model.model.rotary_emb.inv_freq.copy_(type(model.model.rotary_emb)(model.config).inv_freq)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    if job != "float" and qatsync.ranges(model):
        with qatsync.calibrate(model):
            model(input_ids=tokens)
    loss = model.train()(input_ids=tokens, labels=tokens).loss
    loss.backward()
    optimizer.step()
    results.put((peak_megabytes(), loss.item()))
    dist.destroy_process_group()


def measure_steps(jobs, length):
    print("| Job | Largest peak of a rank, MB | Over float | Mean loss |\n|---|--:|--:|--:|")
    results, peaks = multiprocessing.get_context("fork").SimpleQueue(), []
    on_meta(TINYLLAMA)  # imports what the ranks need, once for all
    for job in "float", *jobs:
        with tempfile.TemporaryDirectory() as folder:
            arguments = f"{folder}/store", job, length, results
            multiprocessing.start_processes(one_step, arguments, RANKS, start_method="fork")
        sizes, losses = zip(*(results.get() for _ in range(RANKS)), strict=True)
        peaks.append(max(sizes))
        over, loss = peaks[-1] / peaks[0] - 1, sum(losses) / RANKS
        print(f"| {job} | {peaks[-1]:,.0f} | {over:+.1%} | {loss:.2f} |", flush=True)


def measure_prepare(jobs, length):
    torch.set_num_threads(1)
    print("| Job | CPU seconds | Peak of the process so far, MB |\n|---|--:|--:|")
    for job in jobs:
        model, start = on_meta(LLAMA_70B), time.process_time()
        prepare(model, torch.randint(1000, (1, length)), job)
        print(
            f"| {job} | {time.process_time() - start:.1f} | {peak_megabytes():,.0f} |", flush=True
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("what", choices=["step", "prepare"])
    default = ["w4a16:vllm", "int8"]
    parser.add_argument("--jobs", nargs="+", default=default, help="RECIPE or RECIPE:TARGET")
    parser.add_argument("--tokens", type=int, default=16, help="for each rank")
    args = parser.parse_args()
    (measure_steps if args.what == "step" else measure_prepare)(args.jobs, args.tokens)


if __name__ == "__main__":
    main()
