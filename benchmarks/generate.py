"""How long does `generate` take with quantized weights? python benchmarks/generate.py

The model has the shape of SmolLM2-135M, and random weights. Times are the CPU time of one thread,
the median of calls that take turns, and include the one rounding of each weight.
"""

import argparse
import copy
import statistics
import time

import torch
import transformers

import qatsync


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--recipe", default="int4-weight-only")
    parser.add_argument("--tokens", type=int, nargs="+", default=[32, 128])
    parser.add_argument("--layers", type=int, default=30)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    torch.set_num_threads(1)
    config = transformers.LlamaConfig(
        vocab_size=49152,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=args.layers,
        num_attention_heads=9,
        num_key_value_heads=3,
        tie_word_embeddings=True,
    )
    plain, prompt = transformers.LlamaForCausalLM(config).eval(), torch.randint(49152, (1, 16))
    model = qatsync.prepare(copy.deepcopy(plain), {"input_ids": prompt}, args.recipe)

    def seconds(model, tokens):
        start = time.process_time()
        model.generate(prompt, min_new_tokens=tokens, max_new_tokens=tokens, pad_token_id=0)
        return time.process_time() - start

    for tokens in args.tokens:
        rounds = [(seconds(plain, tokens), seconds(model, tokens)) for _ in range(args.rounds)]
        base, ours = map(statistics.median, zip(*rounds, strict=True))
        print(
            f"{tokens} tokens: float {base:.2f} s, ours {ours:.2f} s, {ours / base:.2f}x",
            flush=True,
        )


if __name__ == "__main__":
    main()
