"""The peak memory of a training step with LoRA, quantized over float.

    python -m benchmarks.language.memory --tokens 512 2048

It counts every tensor, weights and optimizer included. The weights are random.
"""

import argparse
import gc
import itertools

import peft
import torch
import transformers
from torch.profiler import ProfilerActivity, profile

import qatsync
from benchmarks.accuracy.common import DEVICE, say

CONFIGS = {
    "smollm2-135m": transformers.LlamaConfig(
        vocab_size=49152,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=30,
        num_attention_heads=9,
        num_key_value_heads=3,
        tie_word_embeddings=True,
    ),
    "llama-1b": transformers.LlamaConfig(
        vocab_size=128256,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        num_attention_heads=32,
        num_key_value_heads=8,
        tie_word_embeddings=True,
    ),
    "mixture-400m": transformers.Qwen3MoeConfig(
        vocab_size=32000,
        hidden_size=512,
        moe_intermediate_size=512,
        num_experts=32,
        num_experts_per_tok=4,
        num_hidden_layers=14,
        num_attention_heads=8,
    ),
}
LAYERS = {"all": "all-linear", "qv": ["q_proj", "v_proj"]}


def peak_of(step, held):
    if DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()
        step()
        return torch.cuda.max_memory_allocated()
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as run:
        step()
    events = [e for e in run.profiler.kineto_results.events() if e.name() == "[memory]"]
    sizes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return sum(tensor.nbytes for tensor in held) + max(itertools.accumulate(sizes))


def measure(args, case, tokens):
    """``case`` is ``recipe:target``, or None for float."""
    config = CONFIGS[args.model]
    with torch.device(DEVICE):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=args.dtype)
    ids = torch.randint(config.vocab_size, (tokens // 512 or 1, min(tokens, 512)), device=DEVICE)
    if case:
        recipe, target = case.split(":")
        qatsync.prepare(model, {"input_ids": ids[:1, :8]}, recipe, target=target)
    lora = peft.LoraConfig(r=16, target_modules=LAYERS[args.layers], lora_dropout=args.dropout)
    model = peft.get_peft_model(model, lora).train()
    if args.checkpointing:
        model.gradient_checkpointing_enable()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained)
    for parameter in trained:  # so that the optimizer makes its state without a forward
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    optimizer.zero_grad()

    def step():
        model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()

    state = [tensor for each in optimizer.state.values() for tensor in each.values()]
    gc.collect()  # the last model, which is a cycle
    return peak_of(step, [*model.parameters(), *state])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="smollm2-135m", choices=CONFIGS)
    parser.add_argument("--case", nargs="+", default=["w4a16:vllm", "w4a16:llama.cpp", "w8a8:vllm"])
    parser.add_argument("--tokens", nargs="+", type=int, default=[512])
    parser.add_argument("--layers", default="all", choices=LAYERS)
    parser.add_argument("--dropout", type=float, default=0.0)
    parser.add_argument("--checkpointing", action="store_true")
    parser.add_argument("--dtype", default="bfloat16" if DEVICE == "cuda" else "float32")
    args = parser.parse_args()
    for tokens in args.tokens:
        in_float = measure(args, None, tokens)
        for case in args.case:
            peak = measure(args, case, tokens)
            say(tokens=tokens, case=case, float_mb=in_float / 1e6, ratio=peak / in_float)


if __name__ == "__main__":
    main()
