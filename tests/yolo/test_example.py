"""examples/with_ultralytics.py, in Ultralytics' own trainer, with a tiny YOLO11."""

import os
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

import qatsync
from tests.export.helpers import kernels
from tests.processes import run_ranks
from tests.yolo import shapes

SIZE = 64


class Interrupted(Exception):
    pass


def _in_float(rank, connect, options):
    shapes.stay_offline(options["project"] / "0")
    from ultralytics import YOLO

    quick = {"name": "float", "epochs": 12, "val": False, "warmup_epochs": 0}
    yolo = YOLO(Path(__file__).parent / "tiny.yaml")
    yolo.train(**options | quick, optimizer="AdamW", lr0=1e-2)
    return yolo.trainer.best


def _first_epoch(rank, connect, weights, options):
    """Ultralytics starts DDP only on GPUs, so this puts gloo in the place of NCCL."""
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2")
    shapes.stay_offline(options["project"] / str(rank))
    warnings.filterwarnings("error", "qatsync")
    from ultralytics import YOLO

    from examples import with_ultralytics as example

    class OnTwoCpus(example.QuantizingTrainer):
        def _setup_ddp(self):
            connect()

        def train(self):
            self.world_size = 2
            super().train()

    def interrupt(trainer):
        raise Interrupted

    wrap, yolo = nn.parallel.DistributedDataParallel.__init__, YOLO(weights)
    yolo.add_callback("on_fit_epoch_end", interrupt)
    with (
        mock.patch.object(
            nn.parallel.DistributedDataParallel,
            "__init__",
            lambda self, model, device_ids, **rest: wrap(self, model, **rest),
        ),
        pytest.raises(Interrupted),
    ):
        yolo.train(trainer=OnTwoCpus, **example.FINE_TUNING | options)
    return yolo.trainer.model.module.state_dict()


def _the_rest(rank, connect, last, scoring):
    shapes.stay_offline(scoring["project"] / "0")
    warnings.filterwarnings("error", "qatsync")
    from ultralytics import YOLO

    from examples import with_ultralytics as example

    saved = torch.load(last, weights_only=False)["ema"]
    assert saved.model[0].conv.weight.dtype == torch.float16
    with mock.patch.object(qatsync, "calibrate", side_effect=AssertionError("ranges were lost")):
        path = example.train(last, resume=True, device="cpu")
    final = YOLO(last).model
    assert not torch.equal(final.qatsync_ranges, saved.qatsync_ranges)
    assert torch.allclose(final.qatsync_ranges, saved.qatsync_ranges, rtol=0.25, atol=0.25)

    found = kernels(path)
    assert found["QLinearConv"] == len(list(qatsync.quantized_weights(final))) > 10
    best, file = YOLO(path.with_suffix(".pt")), YOLO(path)
    image = scoring["data"].parent / "images/val/0.png"
    boxes = [each.predict(image, imgsz=SIZE, conf=1e-3)[0].boxes for each in (best, file)]
    assert file.names == dict(enumerate(shapes.NAMES))
    torch.testing.assert_close(boxes[0].conf[:5], boxes[1].conf[:5], rtol=0.05, atol=0)
    quantized = best.predictor.model.model  # as fuse() has left it
    with qatsync.disabled(quantized):
        assert not torch.equal(
            best.predict(image, imgsz=SIZE, conf=1e-3)[0].boxes.data, boxes[0].data
        )
    return [each.val(rect=False, **scoring).box.map50 for each in (best, file)]


@pytest.mark.long
def test_two_processes_train_and_one_resumes_and_exports(tmp_path):
    data = shapes.write(tmp_path / "shapes", SIZE, train=64, val=16)
    scoring = {"data": data, "imgsz": SIZE, "device": "cpu", "project": tmp_path, "plots": False}
    options = {**scoring, "name": "run", "exist_ok": True, "epochs": 2, "batch": 8, "nbs": 8}
    options |= shapes.FEW_AUGMENTATIONS
    # All of it in other processes, since Ultralytics changes torch's and Python's global settings.
    (weights,) = run_ranks(_in_float, 1, options, backend=None)
    first, second = run_ranks(_first_epoch, 2, weights, options, backend=None)
    assert first["qatsync_updates"].min() > 1
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    ((model, file),) = run_ranks(
        _the_rest, 1, tmp_path / "run/weights/last.pt", scoring, backend=None
    )
    assert model > 0.1
    assert file == pytest.approx(model, abs=0.05)
