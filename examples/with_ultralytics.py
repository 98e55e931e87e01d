"""Quantization-aware training of an Ultralytics YOLO detector, in Ultralytics' own trainer.

    python examples/with_ultralytics.py yolo11n.pt coco8.yaml --epochs 10 --device 0,1

It prints the path of a file that ``YOLO(path).val()`` and ``YOLO(path).predict()`` take.
"""

import argparse
import functools
import itertools
from pathlib import Path

import onnx
import torch
from ultralytics import YOLO, utils
from ultralytics.models.yolo.detect import DetectionTrainer

import qatsync

# DFL is no learned layer: it turns probabilities into distances, which need more than 8 bits.
RECIPE = qatsync.Recipe(overrides={"*.dfl": None}, placement=2)
# Ultralytics' defaults are for training from scratch.
FINE_TUNING = {"optimizer": "AdamW", "lr0": 1e-4, "warmup_epochs": 0, "epochs": 10}


class QuantizingTrainer(DetectionTrainer):
    target = "onnxruntime"

    def get_model(self, cfg=None, weights=None, verbose=True):
        if weights is not None:
            vars(weights).pop("is_fused", None)  # see below
        return super().get_model(cfg, weights, verbose)

    def setup_model(self):
        """After the trainer has rebuilt the model, and before it makes DDP, optimizer and EMA."""
        checkpoint = super().setup_model()
        model = self.model.to(self.device).eval()
        # Workers get this class pickled with its globals, so the rank must not be one of those.
        loader = self.get_dataloader(self.data["train"], 8, utils.LOCAL_RANK, "train")
        images = [batch["img"].to(self.device) / 255 for batch in itertools.islice(loader, 8)]
        qatsync.prepare(model, images[0][:2], RECIPE, target=self.target)
        if self.resume:  # the rebuilt model got the weights, but not the ranges
            model.load_state_dict(checkpoint["ema"].state_dict())
        else:
            with qatsync.calibrate(model):
                for batch in images:
                    model(batch)
        # qatsync folds batch norm itself, and fuse() would replace the forwards that quantize.
        # This turns it off, also in the EMA and in checkpoints, which need no class of ours.
        model.is_fused = functools.partial(bool, True)
        return checkpoint


def export(checkpoint, size):
    """With the names and sizes that Ultralytics reads from an ONNX file."""
    model = YOLO(checkpoint).model
    model.model[-1].export = True  # only the decoded boxes and scores
    image = torch.rand(1, model.yaml["channels"], size, size)
    path = qatsync.export(
        model, image, Path(checkpoint).with_suffix(".onnx"), input_names=["images"], dynamic_axes={}
    )
    about = {"task": "detect", "names": model.names, "stride": int(model.stride.max())}
    about |= {
        "batch": 1,
        "channels": image.shape[1],
        "imgsz": [size, size],
        "end2end": model.end2end,
    }
    file = onnx.load(path)
    for key, value in about.items():
        file.metadata_props.add(key=key, value=str(value))
    onnx.save(file, path)
    return path


def train(weights, **options):
    """With ``resume=True``, ``weights`` is the ``last.pt`` of a run that was cut short."""
    yolo = YOLO(weights)
    if yolo.task != "detect":
        raise ValueError(f"this trains detectors, and {weights} is for the task {yolo.task!r}")
    defaults = {} if options.get("resume") and yolo.ckpt.get("optimizer") else FINE_TUNING
    yolo.train(trainer=QuantizingTrainer, **defaults | options)
    return export(yolo.trainer.best, yolo.trainer.args.imgsz)


if __name__ == "__main__":
    # What is left out stays as in the checkpoint. A default would override that, also on resume.
    parser = argparse.ArgumentParser(
        description=__doc__.splitlines()[0], argument_default=argparse.SUPPRESS
    )
    parser.add_argument("weights", help="a trained float model")
    parser.add_argument("data", help="the data set's YAML file")
    parser.add_argument("--epochs", type=int, help="default: 10")
    parser.add_argument("--imgsz", type=int, help="default: that of the weights")
    parser.add_argument("--device")
    parser.add_argument("--resume", action="store_true")
    print(train(**vars(parser.parse_args())))
