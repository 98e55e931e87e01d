"""Does a YOLO detector keep its mAP as an int8 file?

    python -m benchmarks.yolo FOLDER [--model yolo11n.yaml]

It is trained from scratch on generated shapes. Then it is fine-tuned twice, alike: in float,
and by examples/with_ultralytics.py. Ultralytics' own ``val`` scores both, and the exported file.
A stage whose weights are in the folder is not trained again.
"""

import argparse
from pathlib import Path

from tests.yolo import shapes

SIZE = 64


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="yolo11n.yaml")
    parser.add_argument("--epochs", type=int, default=30, help="from scratch")
    parser.add_argument("--tuning-epochs", type=int, default=2)
    options = parser.parse_args()
    folder = options.folder.absolute()
    shapes.stay_offline(folder)
    from ultralytics import YOLO

    from examples import with_ultralytics as example

    data = shapes.write(folder / "shapes", SIZE, train=512, val=300)
    scoring = {"data": data, "imgsz": SIZE, "device": "cpu", "project": folder, "plots": False}
    common = {
        **scoring,
        **shapes.FEW_AUGMENTATIONS,
        "batch": 16,
        "nbs": 16,
        "val": False,
        "exist_ok": True,
    }
    start, tuned, trained = (folder / run / "weights/best.pt" for run in ("start", "float", "qat"))
    if not start.exists():
        from_scratch = {
            "optimizer": "AdamW",
            "lr0": 5e-3,
            "warmup_epochs": 1,
            "warmup_bias_lr": 0.0,
        }
        YOLO(options.model).train(name="start", epochs=options.epochs, **from_scratch, **common)
    common["epochs"] = options.tuning_epochs
    if not tuned.exists():
        YOLO(start).train(name="float", **example.FINE_TUNING | common)
    file = trained.with_suffix(".onnx")
    if not file.exists():
        file = example.train(start, name="qat", **common)
    rows = {"float": start, "float, fine-tuned": tuned, "QAT": trained, "int8 file": file}
    scores = {row: YOLO(path).val(rect=False, **scoring).box.map for row, path in rows.items()}
    print("| Model | mAP50-95 |\n|---|--:|")
    for row, score in scores.items():
        print(f"| {row} | {100 * score:.2f} |")


if __name__ == "__main__":
    main()
