"""torchvision's detectors, with the parts that count boxes in Python spelled another way.

A trace does not know how many boxes there are, so it cannot branch on that or loop over them.
"""

# onnxscript compiles the loop below from its source, in which lists and ints stand for tensors.
# mypy: disable-error-code="arg-type, call-overload, return-value, type-var"

import math
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from onnxscript import FLOAT, INT64, script
from onnxscript import opset18 as op  # that of torch's own translations
from onnxscript.values import Opset
from torch import Tensor, nn
from torch.nn import functional as F


@contextmanager
def traceable() -> Iterator[None]:
    replacements = {
        "ops.batched_nms": _batched_nms,
        "ops.boxes.batched_nms": _batched_nms,
        "ops.poolers._infer_scale": _infer_scale,
        "ops.poolers.len": _length,
        "models.detection._utils.BoxCoder.decode": _decode,
        "models.detection.roi_heads.heatmaps_to_keypoints": _keypoints,
        "models.detection.transform.paste_masks_in_image": _pasted_masks,
    }
    with ExitStack() as stack:
        if "torchvision" in sys.modules:
            for name, function in replacements.items():
                stack.enter_context(patch(f"torchvision.{name}", function))
        yield


def advice(error: BaseException) -> str:
    """For a failure in a function that ``traceable`` could not replace."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    if any(frame.f_code.co_name == "batched_nms" for frame in frames):
        return (
            ". It exports if it is called as torchvision.ops.batched_nms, not by a name of its own"
        )
    return ""


def resizes_in_python(model: nn.Module) -> bool:
    """Such a detector works out its image's new size in Python floats, which fixes the size."""
    return any(type(module).__name__ == "GeneralizedRCNNTransform" for module in model.modules())


def _length(sized: Any) -> Any:
    """``len`` has to return a Python int."""
    return sized.shape[0] if isinstance(sized, Tensor) else len(sized)


def _infer_scale(feature: Tensor, original_size: Sequence[int]) -> float:
    return 2.0 ** round(math.log2(int(feature.shape[-2]) / int(original_size[0])))


def _batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    """Each class is moved to a place of its own, where its boxes meet no others."""
    coordinates = F.pad(boxes.flatten(), (0, 1))  # there may be none
    apart = boxes + idxs[:, None] * (coordinates.max() - coordinates.min() + 1)
    return torch.ops.torchvision.nms(apart, scores, iou_threshold)


def _decode(coder: Any, offsets: Tensor, boxes: Sequence[Tensor]) -> Tensor:
    decoded = coder.decode_single(offsets, torch.cat(list(boxes)))
    return decoded.reshape(decoded.shape[0], decoded.shape[1] // 4, 4)


def _pasted_masks(masks: Tensor, boxes: Tensor, size: Sequence[int], padding: int = 1) -> Tensor:
    """Resizing a mask into its box is a matrix product on either side."""
    from torchvision.models.detection.roi_heads import expand_boxes, expand_masks

    masks, growth = expand_masks(masks, padding)
    left, top, right, bottom = expand_boxes(boxes, growth).long().float()[..., None].unbind(1)
    rows = _bilinear_weights(top, bottom, size[0], masks.shape[-2])
    columns = _bilinear_weights(left, right, size[1], masks.shape[-1])
    return (rows @ masks[:, 0] @ columns.transpose(1, 2))[:, None]


def _bilinear_weights(first: Tensor, last: Tensor, pixels: int, cells: int) -> Tensor:
    """For each box and each pixel along one axis of the image: its share of each cell."""
    pixel = torch.arange(pixels).float()
    place = (pixel - first + 0.5) * cells / (last - first + 1).clamp(min=1) - 0.5
    shares = (1 - (place.clamp(0, cells - 1)[..., None] - torch.arange(cells)).abs()).clamp(min=0)
    return torch.where(((pixel >= first) & (pixel <= last))[..., None], shares, 0.0)


def _keypoints(maps: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
    corners, extents = boxes[:, None, :2], (boxes[:, None, 2:] - boxes[:, None, :2]).clamp(min=1)
    pixels = extents.ceil().long()
    places, scores = peaks(maps, torch.stack([pixels[:, 0, 1], pixels[:, 0, 0]], 1))
    widths = pixels[..., 0]
    cells = torch.stack([places % widths, places // widths], -1)
    points = (cells + 0.5) * (extents / pixels) + corners
    return F.pad(points, (0, 1), value=1.0), scores  # each point is visible


@torch.library.custom_op("qatsync::peaks", mutates_args=())
def peaks(maps: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
    """The flat index and the value of each map's maximum, once it has its box's size."""
    raise NotImplementedError("this op has a shape and no values: translate it before running")


peaks.register_fake(
    lambda maps, sizes: (sizes.new_empty(maps.shape[:2]), maps.new_empty(maps.shape[:2]))
)


@script(Opset("qatsync.detectors", 1), default_opset=op)
def _peaks_in_a_loop(maps: FLOAT, sizes: INT64) -> tuple[INT64, FLOAT]:
    channels = op.Shape(maps, start=1, end=2)
    scores = op.ConstantOfShape(op.Concat(op.Constant(value_ints=[0]), channels, axis=0))
    places = op.Cast(scores, to=7)
    count = op.Squeeze(op.Shape(maps, end=1))
    for box in range(count):
        size = op.Concat(op.Constant(value_ints=[1]), channels, op.Gather(sizes, box), axis=0)
        own = op.Unsqueeze(op.Gather(maps, box), [0])
        flat = op.Reshape(op.Resize(own, None, None, size, mode="cubic"), [0, 0, -1])
        places = op.Concat(places, op.ArgMax(flat, axis=2, keepdims=0), axis=0)
        scores = op.Concat(scores, op.ReduceMax(flat, [2], keepdims=0), axis=0)
    return places, scores


TRANSLATIONS: dict[Any, Any] = {torch.ops.qatsync.peaks.default: _peaks_in_a_loop}
