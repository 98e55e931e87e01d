"""Does the file agree with the model, and is it faster than the float file?

    python -m benchmarks.export_real_weights resnet18 --data DIR

DIR holds ``imagenet-sample/*/*.jpg`` and ``sst2/{train,dev}.tsv``. The model is calibrated, not
trained, and compared on other inputs. The files run in plain ONNX Runtime sessions on one thread,
and take turns on one input, timed by CPU time.
"""

import argparse
import collections
import csv
import statistics
import tempfile
import time
from pathlib import Path

import onnx
import onnxruntime
import timm
import torch
import transformers
from PIL import Image

import qatsync

TIMM = {
    "resnet18": "resnet18.a1_in1k",
    "resnet50": "resnet50.a1_in1k",
    "mobilenet_v2": "mobilenetv2_100",  # random weights, so only its speed is measured
}
VIT = "google/vit-base-patch16-224"
DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def photos(args, key, transform):
    """Batches to calibrate on, and batches of other photos."""
    files = sorted(args.data.glob("imagenet-sample/*/*.jpg"))
    files = [files[i] for i in torch.randperm(len(files))][: args.calibration + args.count]
    images = torch.stack([transform(Image.open(file).convert("RGB")) for file in files])
    parts = images[: args.calibration], images[args.calibration :]
    return [[{key: batch} for batch in part.split(4)] for part in parts]


def sentences(args, split, count):
    tokenizer = transformers.AutoTokenizer.from_pretrained(DISTILBERT)
    with (args.data / "sst2" / f"{split}.tsv").open() as file:
        rows = list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))[:count]
    texts = sorted((row["sentence"] for row in rows), key=len, reverse=True)
    options = {"padding": True, "return_tensors": "pt", "return_token_type_ids": False}
    return [dict(tokenizer(texts[i : i + 8], **options)) for i in range(0, len(texts), 8)]


def build(args):
    if args.model == "distilbert":
        model = transformers.AutoModelForSequenceClassification.from_pretrained(DISTILBERT)
        return model, sentences(args, "train", args.calibration), sentences(args, "dev", args.count)
    if args.model == "vit":
        model = transformers.AutoModelForImageClassification.from_pretrained(VIT)
        transform = timm.data.create_transform(224, mean=[0.5] * 3, std=[0.5] * 3)
        return model, *photos(args, "pixel_values", transform)
    model = timm.create_model(TIMM[args.model], pretrained=args.model != "mobilenet_v2")
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    return model, *photos(args, "x", transform)


def session(path, optimised=None):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    if optimised:
        options.optimized_model_filepath = str(optimised)
    return onnxruntime.InferenceSession(path, options)


def arrays(batch):
    return {name: x.numpy() for name, x in batch.items()}


def top1_of_file(file, batches):
    return torch.cat([torch.tensor(file.run(None, arrays(b))[0]).argmax(1) for b in batches])


def top1_of_model(model, batches):
    outputs = (model(**batch) for batch in batches)
    return torch.cat([getattr(output, "logits", output).argmax(1) for output in outputs])


def milliseconds(files, feed):
    times = [[] for _ in files]
    for _ in range(9):
        for file, seen in zip(files, times, strict=True):
            file.run(None, feed)  # brings its weights back into the cache
            start = time.thread_time()
            file.run(None, feed)
            seen.append(1000 * (time.thread_time() - start))
    return [statistics.median(seen) for seen in times]


@torch.no_grad()
def measure(args, folder):
    model, calibration, others = build(args)
    example = {name: x[:1] for name, x in others[len(others) // 2].items()}
    recipe = qatsync.Recipe(embeddings=qatsync.Weights()) if args.embeddings else args.recipe
    qatsync.prepare(model.eval(), example, recipe, target=args.target)
    with qatsync.calibrate(model, args.method):
        for batch in calibration:
            model(**batch)
    paths = [folder / "float.onnx", folder / "quantized.onnx"]
    with qatsync.disabled(model):
        qatsync.export(model, example, paths[0])
    qatsync.export(model, example, paths[1])
    files = [session(paths[0]), session(paths[1], folder / "optimised.onnx")]

    ops = collections.Counter(n.op_type for n in onnx.load(folder / "optimised.onnx").graph.node)
    print({op: n for op, n in ops.items() if any(s in op for s in ("Conv", "Gemm", "MatMul"))})
    print("MB: float {:.1f}, quantized {:.1f}".format(*(p.stat().st_size / 1e6 for p in paths)))
    slow, fast = milliseconds(files, arrays(example))
    print(f"ms: float {slow:.2f}, quantized {fast:.2f}, {slow / fast:.2f} times as fast")
    if args.model == "mobilenet_v2":
        return
    shipped, references = top1_of_file(files[1], others), {"model": top1_of_model(model, others)}
    if args.float:
        references["float file"] = top1_of_file(files[0], others)
    for name, top1 in references.items():
        print(f"top-1 agrees with the {name} on {(shipped == top1).sum()} of {len(top1)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", choices=[*TIMM, "vit", "distilbert"])
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--calibration", type=int, default=64, help="inputs to calibrate on")
    parser.add_argument("--count", type=int, default=1000, help="most inputs to compare on")
    parser.add_argument("--method", default="minmax", help="of calibration")
    parser.add_argument("--float", action="store_true", help="compare with the float file too")
    recipes = parser.add_mutually_exclusive_group()
    recipes.add_argument("--recipe", default="int8")
    recipes.add_argument("--embeddings", action="store_true", help="int8, for embeddings too")
    parser.add_argument("--target", default="onnxruntime")
    args = parser.parse_args()
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        measure(args, Path(folder))


if __name__ == "__main__":
    main()
