"""A language model's shipped file, after tune and distillation from the unchanged float model.

    python -m benchmarks.language.quality wikitext-2 --other sst2/dev.tsv --case q4_0 w4a16 torchao

It trains on WikiText-2 valid. As in llama-perplexity, the second halves of the first chunks of 512
tokens are scored. GGUF files run in llama.cpp, which must be on PATH, and folders in transformers.
`--peer` scores folders that other tools have written, such as llm-compressor's GPTQ or AutoRound.
"""

import argparse
import copy
import math
import re
import subprocess
import tempfile
import time
from pathlib import Path

import torch
import transformers
from torch.nn import functional as F

import qatsync
from benchmarks.accuracy.common import DEVICE, say, train

LENGTH = 512
CASES = {
    "q4_0": ("w4a16", "llama.cpp"),
    "q8_0": ("w8a8", "llama.cpp"),
    **{name: (name, "vllm") for name in ("w4a16", "w8a8", "fp8", "nvfp4", "mxfp4")},
    "w3a16": (qatsync.Recipe(qatsync.Weights(3, "group", 64), None), "vllm"),
}
TORCHAO = {"torchao": 4, "torchao-w3": 3}


def run_llama_cpp(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    done.check_returncode()
    return done.stdout + done.stderr


class Bench:
    def __init__(self, args, folder):
        self.args, self.folder = args, folder
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
        self.teacher = self.load(args.model, dtype="float32")
        self.files, self.tests = {}, {}
        for name, path in {"wikitext": args.data / "test.txt", "other": args.other}.items():
            if path is not None:
                # Cut short, since llama.cpp tokenizes the whole file.
                self.files[name] = folder / f"{name}.txt"
                self.files[name].write_text(path.read_text()[: (args.chunks + 2) * LENGTH * 6])
                tokens = self.tokens(self.files[name])
                self.tests[name] = tokens.unfold(0, LENGTH, LENGTH)[: args.chunks]
        self.example = {"input_ids": self.tests["wikitext"][:1, :16]}

    def load(self, name, **options):
        return transformers.AutoModelForCausalLM.from_pretrained(name, **options).to(DEVICE).eval()

    def tokens(self, path):
        return torch.tensor(self.tokenizer(path.read_text(), verbose=False).input_ids).to(DEVICE)

    def batches(self, count, seed):
        """Windows that start anywhere in the training text."""
        windows = self.tokens(self.args.data / "valid.txt").unfold(0, self.args.length, 1)
        shape, generator = (count, self.args.batch_size), torch.Generator().manual_seed(seed)
        return [
            windows[starts] for starts in torch.randint(len(windows), shape, generator=generator)
        ]

    def distil(self, model):
        def loss_of(ids):
            with torch.no_grad():
                taught = self.teacher(input_ids=ids, use_cache=False).logits
            return qatsync.distillation_loss(model(input_ids=ids, use_cache=False).logits, taught)

        if self.args.steps:
            train(model, loss_of, self.batches(self.args.steps, 1), self.args.lr)

    @torch.no_grad()
    def scores(self, model):
        def logits(each, ids):
            return each(input_ids=ids[None], logits_to_keep=LENGTH // 2).logits[0, :-1].float()

        found = {}
        for name, chunks in self.tests.items():
            loss = divergence = 0.0
            for ids in chunks:
                own = logits(model, ids)
                loss += F.cross_entropy(own, ids[LENGTH // 2 + 1 :]).item() / len(chunks)
                if self.args.kl and model is not self.teacher:
                    taught = logits(self.teacher, ids)
                    divergence += qatsync.distillation_loss(own, taught).item() / len(chunks)
            found |= {name: math.exp(loss)} | ({f"{name}_kl": divergence} if divergence else {})
        return found

    def gguf_scores(self, path):
        found = {"mb": path.stat().st_size / 1e6}
        for name, text in self.files.items():
            source = "-m", path, "-f", text, "--no-escape"
            sizes = "-c", LENGTH, "-b", LENGTH, "--chunks", len(self.tests[name])
            log = run_llama_cpp("llama-perplexity", *source, *sizes, "-t", torch.get_num_threads())
            found[name] = float(re.search(r"PPL = ([\d.]+)", log)[1])
            ids = re.search(r"^\[.*\]$", run_llama_cpp("llama-tokenize", *source, "--ids"), re.M)
            own = self.tokens(text).tolist()
            is_same = list(map(int, re.findall(r"\d+", ids[0]))) == own
            found[f"{name}_same_tokens"] = is_same and len(own)
        return found

    def folder_scores(self, path):
        size = sum(file.stat().st_size for file in path.glob("*.safetensors"))
        return {"mb": size / 1e6} | self.scores(self.load(path))

    def ours(self, case):
        (recipe, target), start = CASES[case], time.perf_counter()
        model = qatsync.prepare(copy.deepcopy(self.teacher), self.example, recipe, target=target)
        if self.args.tune_batches:
            batches = self.batches(self.args.tune_batches, 0)
            examples = [{"input_ids": ids, "use_cache": False} for ids in batches]
            # Without a budget no layer gets more bits, as with the peers.
            qatsync.tune(model, examples, size_budget=0, compute_budget=0, progress=False)
        self.distil(model)
        seconds = time.perf_counter() - start
        say(case=case, runtime="prepared", seconds=seconds, **self.scores(model))
        path = self.folder / (f"{case}.gguf" if target == "llama.cpp" else case)
        qatsync.export(model, self.example, path, tokenizer=self.tokenizer)
        if target == "llama.cpp":
            say(case=case, runtime="llama.cpp", **self.gguf_scores(path))
        else:
            say(case=case, runtime="transformers", **self.folder_scores(path))

    def stock(self):
        """llama.cpp's own rounding of the float model."""
        model = copy.deepcopy(self.teacher)
        qatsync.prepare(model, self.example, "w4a16", target="llama.cpp")
        source, path = self.folder / "float.gguf", self.folder / "stock.gguf"
        with qatsync.disabled(model):
            qatsync.export(model, self.example, source, tokenizer=self.tokenizer)
        run_llama_cpp("llama-quantize", source, path, "Q4_0")
        say(case="stock", runtime="llama.cpp", **self.gguf_scores(path))

    def torchao(self, case):
        """With the groups and the float head of the target vllm."""
        from torchao.quantization import quantize_
        from torchao.quantization.qat import IntxFakeQuantizeConfig, QATConfig

        model = copy.deepcopy(self.teacher)
        weights = IntxFakeQuantizeConfig(getattr(torch, f"int{TORCHAO[case]}"), group_size=64)
        quantize_(model.model, QATConfig(weight_config=weights, step="prepare"))
        self.distil(model)
        say(case=case, runtime="prepared", **self.scores(model))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds valid.txt and test.txt")
    parser.add_argument("--other", type=Path, help="a text of another kind")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--case", nargs="*", default=["q4_0"], choices=[*CASES, *TORCHAO, "stock"])
    parser.add_argument("--peer", nargs="*", type=Path, default=[])
    parser.add_argument("--tune-batches", type=int, default=16, help="0 leaves tune out")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--lr", type=float, default=5e-5)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--length", type=int, default=LENGTH, help="of the training windows")
    parser.add_argument("--chunks", type=int, default=16)
    parser.add_argument("--kl", action=argparse.BooleanOptionalAction, default=True)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(args, Path(folder))
        say(case="float", **bench.scores(bench.teacher))
        for case in args.case:
            if case == "stock":
                bench.stock()
            else:
                (bench.torchao if case in TORCHAO else bench.ours)(case)
        for path in args.peer:
            say(case=path.name, runtime="transformers", **bench.folder_scores(path))


if __name__ == "__main__":
    main()
