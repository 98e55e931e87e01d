"""A language model's shipped file, after tune and distillation from the unchanged float model.

    pip install llmcompressor torchao
    python -m benchmarks.language.quality wikitext-2 --other sst2/dev.tsv --jobs 16 --threads 1

A case is TOOL/FORMAT, and by default all run. Each tool gets the same windows of WikiText-2 valid.
Its end is held out: choose settings by "valid_kl", which is measured there, and not by the tests.
As in llama-perplexity, the second halves of the first chunks of 512 tokens are scored. Our folders
run in transformers, and GGUF files in llama.cpp, or in transformers if that is not on PATH.
"""

import argparse
import copy
import math
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import transformers
from torch.nn import functional as F

import qatsync
from benchmarks.accuracy.common import DEVICE, say, shuffled, train
from benchmarks.language import peers

LENGTH = 512
HELD_OUT = 16 * LENGTH
# tune leaves each weight half a spacing from its next code, so a usual rate would change none.
RATE = 0.012  # the learning rate over that spacing, for some hundreds of steps
FORMATS = {
    "q4_0": ("w4a16", "llama.cpp"),
    "q8_0": ("w8a8", "llama.cpp"),
    **{name: (name, "vllm") for name in ("w4a16", "w8a8", "fp8", "nvfp4", "mxfp4")},
    "w3a16": (qatsync.Recipe(qatsync.Weights(3, "group", 64), None), "vllm"),
}
# qatsync's own tools are "rounded", "tuned" and "trained", which is tuned and then distilled.
# A "trained" case prints the "tuned" row on its way, unless --keep has that model already.
TOOLS = {
    "float": ["float32"],
    **dict.fromkeys(["rounded", "tuned", "trained"], FORMATS),
    **dict.fromkeys(["rtn", "gptq"], peers.SCHEMES),
    "autoround": peers.BITS,  # llm-compressor 0.15 cannot run it on FP4 weights alone
    "torchao": peers.BITS,
    "stock": ["q4_0"],
}
_LOW = ("w4a16", "w3a16", "nvfp4", "mxfp4")
# The longest come first, so that they start at once.
CASES = [
    *(f"trained/{name}" for name in ("q4_0", *_LOW, "w8a8", "fp8")),
    *(f"{tool}/{name}" for tool in ("torchao", "autoround") for name in peers.BITS),
    *(f"gptq/{name}" for name in _LOW),
    *("stock/q4_0", "float/float32"),
]


def run_llama_cpp(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    done.check_returncode()
    return done.stdout + done.stderr


def text_of(path):
    """Of a table, the first column."""
    text = path.read_text()
    if path.suffix != ".tsv":
        return text
    return "\n".join(line.partition("\t")[0] for line in text.splitlines()[1:])


def code_spacing(model):
    """Of the median layer, from its rounding error, since FP8's and FP4's grids are uneven."""
    errors = [
        (weight.dequantize() - model.get_parameter(weight.name)).std().item()
        for weight in qatsync.quantized_weights(model)
    ]
    return statistics.median(errors) * math.sqrt(12)


@torch.no_grad()
def sampled(model, count, length):
    """Windows that the model writes from random first tokens, as in LLM-QAT (Liu et al.)."""
    torch.manual_seed(0)
    model, windows = copy.deepcopy(model).bfloat16(), []
    for first in torch.randint(model.config.vocab_size, (count, 1), device=DEVICE).split(1024):
        tokens, cache = [first], transformers.DynamicCache()
        while len(tokens) < length:
            logits = model(input_ids=tokens[-1], past_key_values=cache).logits[:, -1].float()
            noise = torch.empty_like(logits).exponential_().log()  # the Gumbel-max trick
            tokens.append((logits - noise).argmax(1, keepdim=True))
        windows.append(torch.cat(tokens, 1))
    return torch.cat(windows)


class Bench:
    def __init__(self, args, folder):
        self.args, self.folder = args, folder
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
        self.teacher = self.load(args.model, dtype="float32")
        self.kept, self.files, self.tests = args.keep or folder, {}, {}
        self.kept.mkdir(parents=True, exist_ok=True)
        for name, path in {"wikitext": args.data / "test.txt", "other": args.other}.items():
            if path is not None:
                # Cut short, since llama.cpp tokenizes the whole file.
                self.files[name] = folder / f"{name}.txt"
                self.files[name].write_text(text_of(path)[: (args.chunks + 2) * LENGTH * 6])
                tokens = self.tokens(self.files[name])
                self.tests[name] = tokens.unfold(0, LENGTH, LENGTH)[: args.chunks]
        tokens = self.tokens(args.data / "valid.txt")
        self.training, self.held_out = tokens[:-HELD_OUT], tokens[-HELD_OUT:].view(-1, LENGTH)[::4]
        self.example = {"input_ids": self.tests["wikitext"][:1, :16]}

    def load(self, name, **options):
        return transformers.AutoModelForCausalLM.from_pretrained(name, **options).to(DEVICE).eval()

    def tokens(self, path):
        return torch.tensor(self.tokenizer(path.read_text(), verbose=False).input_ids).to(DEVICE)

    def batches(self, count, size, seed):
        """Windows that start anywhere in the training text."""
        windows = self.training.unfold(0, self.args.length, 1)
        generator = torch.Generator().manual_seed(seed)
        starts = torch.randint(len(windows), (count, size), generator=generator)
        return [windows[each] for each in starts]

    def calibration(self):
        return self.batches(self.args.tune_batches, self.args.tune_batch_size, 0)

    def training_batches(self):
        """With --sampled, about three quarters of each batch are the float model's own text."""
        args = self.args
        batches = self.batches(args.steps, args.batch_size, 1)
        if not args.sampled:
            return batches
        written = sampled(self.teacher, args.sampled, args.length)
        count = math.ceil(args.batch_size * 3 / 4)
        order = shuffled(len(written), count, args.steps, 1)
        return [torch.cat([written[n], own[count:]]) for n, own in zip(order, batches, strict=True)]

    def distil(self, model, lr):
        """Trains all but the embedding, which is the head too."""
        args, start = self.args, time.perf_counter()

        def loss_of(ids):
            with torch.autocast(DEVICE, torch.bfloat16, args.amp, cache_enabled=False):
                with torch.no_grad():
                    taught = self.teacher(input_ids=ids, use_cache=False).logits
                own = model(input_ids=ids, use_cache=False).logits
            return qatsync.distillation_loss(own, taught)

        model.get_input_embeddings().requires_grad_(False)
        train(model, loss_of, self.training_batches(), lr)
        return {"steps": args.steps, "lr": lr, "seconds": time.perf_counter() - start}

    @torch.no_grad()
    def score(self, model, name, chunks):
        def logits(each, ids):
            output = each(input_ids=ids, logits_to_keep=LENGTH // 2, use_cache=False)
            return output.logits[:, :-1].flatten(0, 1).float()

        loss = divergence = 0.0
        for ids in chunks.split(4):
            taught, share = logits(self.teacher, ids), len(ids) / len(chunks)
            own = taught if model is self.teacher else logits(model, ids)
            loss += F.cross_entropy(own, ids[:, LENGTH // 2 + 1 :].flatten()).item() * share
            divergence += qatsync.distillation_loss(own, taught).item() * share
        return {name: math.exp(loss), f"{name}_kl": divergence}

    def scores(self, model):
        found = self.score(model, "valid", self.held_out)
        for name, chunks in self.tests.items():
            found |= self.score(model, name, chunks)
        return found

    def gguf_scores(self, path):
        found = {"mb": path.stat().st_size / 1e6}
        if not shutil.which("llama-perplexity"):
            model = self.load(path.parent, gguf_file=path.name, dtype="float32")
            return found | {"runtime": "transformers"} | self.scores(model)
        found["runtime"] = "llama.cpp"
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
        return {"mb": size / 1e6, "runtime": "transformers"} | self.scores(self.load(path))

    def run(self, tool, name):
        """Yields each tool on the way to this one, with its row. Seconds leave out the scoring."""
        if tool == "float":
            yield tool, self.scores(self.teacher)
        elif tool == "stock":
            yield tool, self.stock()
        elif tool == "torchao" or tool in peers.POST_TRAINING:
            yield tool, self.peer(copy.deepcopy(self.teacher), tool, name)
        else:
            yield from self.ours(copy.deepcopy(self.teacher), tool, name)

    def peer(self, model, tool, name):
        start, found = time.perf_counter(), {"runtime": "its own rounding"}
        if tool == "torchao":
            found |= self.distil(peers.with_torchao(model, name), self.args.lr or peers.TORCHAO_LR)
        else:
            batches = self.calibration()
            peers.quantize(model, self.tokenizer, tool, name, batches, self.args.iterations)
            found["seconds"] = time.perf_counter() - start
        return found | self.scores(model.to(DEVICE).float().eval())

    def ours(self, model, tool, name):
        recipe, target = FORMATS[name]
        qatsync.prepare(model, self.example, recipe, target=target)
        if tool == "rounded":
            yield tool, self.shipped(model, tool, name)
            return
        lr = self.args.lr or RATE * code_spacing(model)
        found = self.tune(model, name)
        if found or tool == "tuned":
            yield "tuned", found | self.shipped(model, "tuned", name)
        if tool == "trained":
            yield tool, self.distil(model, lr) | self.shipped(model, tool, name)

    def tune(self, model, name):
        """The seconds that it took, or nothing if an earlier run's result was kept."""
        args, start = self.args, time.perf_counter()
        state = self.kept / f"{name}-{args.tune_batches}x{args.tune_batch_size}x{args.length}.pt"
        if state.exists():
            model.load_state_dict(torch.load(state, DEVICE))
            return {}
        examples = [{"input_ids": ids, "use_cache": False} for ids in self.calibration()]
        # Without a budget no layer gets more bits, as with the peers.
        qatsync.tune(model, examples, size_budget=0, compute_budget=0, progress=False)
        found = {"seconds": time.perf_counter() - start}
        torch.save(model.state_dict(), draft := state.with_suffix(".part"))
        draft.rename(state)
        torch.cuda.empty_cache()  # for the other cases
        return found

    def shipped(self, model, tool, name):
        is_gguf = FORMATS[name][1] == "llama.cpp"
        path = self.kept / f"{tool}-{name}{'.gguf' * is_gguf}"
        qatsync.export(model, self.example, path, tokenizer=self.tokenizer)
        if not is_gguf:
            return self.folder_scores(path)
        in_torch = {f"prepared_{key}": value for key, value in self.scores(model).items()}
        return self.gguf_scores(path) | in_torch

    def stock(self):
        """llama.cpp's own rounding of the float model."""
        if not shutil.which("llama-quantize"):
            return {"skipped": "llama-quantize is not on PATH"}
        model = copy.deepcopy(self.teacher)
        qatsync.prepare(model, self.example, "w4a16", target="llama.cpp")
        source, path = self.folder / "float.gguf", self.folder / "stock.gguf"
        with qatsync.disabled(model):
            qatsync.export(model, self.example, source, tokenizer=self.tokenizer)
        run_llama_cpp("llama-quantize", source, path, "Q4_0")
        return self.gguf_scores(path)


def case(text):
    tool, _, name = text.partition("/")
    if name not in TOOLS.get(tool, ()):
        raise argparse.ArgumentTypeError(
            "; ".join(f"{tool} takes {', '.join(names)}" for tool, names in TOOLS.items())
        )
    return text


def in_processes(cases, jobs):
    """A small model leaves a GPU mostly idle. A case that fails does not stop the others."""

    def run(name):
        options = [*sys.argv[1:], "--jobs", "1", "--case", name]
        command = [sys.executable, "-m", __spec__.name, *options]
        log = deque(maxlen=20)
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        with subprocess.Popen(command, **pipes, text=True, errors="replace") as process:
            for line in process.stdout:
                log.append(line)
                if row := re.search(r'\{"case".*\n', line):  # perhaps after a progress bar
                    print(row[0], end="", flush=True)
        if process.returncode:
            say(case=name, failed="".join(log)[-1000:])
        return process.returncode

    with ThreadPoolExecutor(jobs) as pool:
        sys.exit(any(list(pool.map(run, cases))))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds valid.txt and test.txt")
    parser.add_argument("--other", type=Path, help="a text of another kind")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--case", nargs="+", type=case, default=CASES)
    parser.add_argument("--jobs", type=int, default=1, help="cases at a time")
    parser.add_argument("--threads", type=int, help="for each case")
    parser.add_argument("--tune-batches", type=int, default=32, help="for the peers too")
    parser.add_argument("--tune-batch-size", type=int, default=2)
    parser.add_argument("--keep", type=Path, help="a folder for one model's files and states")
    parser.add_argument("--iterations", type=int, default=200, help="of AutoRound, for each block")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--lr", type=float, help="by default it follows from the format")
    parser.add_argument("--batch-size", type=int, default=2)
    parser.add_argument("--sampled", type=int, default=0, help="windows that the model writes")
    parser.add_argument("--no-amp", dest="amp", action="store_false", help="for a CPU without bf16")
    parser.add_argument("--length", type=int, default=LENGTH, help="of the training windows")
    parser.add_argument("--chunks", type=int, default=16)
    args = parser.parse_args()
    if args.jobs > 1:
        in_processes(args.case, args.jobs)
    torch.set_num_threads(args.threads or torch.get_num_threads())
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(args, Path(folder))
        for name in args.case:
            tool, fmt = name.split("/")
            for reached, row in bench.run(tool, fmt):
                say(case=f"{reached}/{fmt}", **row)


if __name__ == "__main__":
    main()
