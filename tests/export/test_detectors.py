"""torchvision's detectors export whole, and find what the model finds, or nothing."""

from collections import OrderedDict

import pytest
import torch
from torch import nn
from torchvision import ops
from torchvision.models import detection
from torchvision.models.detection import keypoint_rcnn, mask_rcnn

import qatsync
from tests.export.helpers import Net, calibrated, call, kernels

SIZES = {"min_size": 48, "max_size": 64}


class Backbone(nn.Module):
    out_channels = 32

    def __init__(self, levels):
        super().__init__()
        self.levels = nn.ModuleList(nn.Conv2d(32 if n else 3, 32, 3, 2, 1) for n in range(levels))

    def forward(self, x):
        x, found = nn.functional.max_pool2d(x, 2), OrderedDict()
        for number, level in enumerate(self.levels):
            x = found[str(number)] = level(x)
        return found


def _anchors(levels):
    return detection.anchor_utils.AnchorGenerator([(12,), (40,)][:levels], [(1.0,)] * levels)


def _rcnn(kind, **options):
    def pool():
        return ops.MultiScaleRoIAlign(["0", "1"], 3, 2, canonical_scale=20, canonical_level=3)

    if kind is detection.MaskRCNN:
        head = mask_rcnn.MaskRCNNHeads(32, [32], 1)
        predictor = mask_rcnn.MaskRCNNPredictor(32, 8, 3)
        options = {"mask_roi_pool": pool(), "mask_head": head, "mask_predictor": predictor}
    elif kind is detection.KeypointRCNN:
        head = keypoint_rcnn.KeypointRCNNHeads(32, [32])
        predictor = keypoint_rcnn.KeypointRCNNPredictor(32, 4)
        options = {
            "keypoint_roi_pool": pool(),
            "keypoint_head": head,
            "keypoint_predictor": predictor,
        }
    return kind(
        Backbone(2),
        rpn_anchor_generator=_anchors(2),
        box_roi_pool=pool(),
        box_head=detection.faster_rcnn.TwoMLPHead(32 * 9, 16),
        box_predictor=detection.faster_rcnn.FastRCNNPredictor(16, 3),
        **SIZES | options,
    )


def _ssd():
    backbone, boxes = Backbone(2), detection.anchor_utils.DefaultBoxGenerator([[2]] * 2)
    backbone.out_channels = [32, 32]
    return detection.ssd.SSD(backbone, boxes, (48, 48), 3, detections_per_img=20)  # more would tie


DETECTORS = {
    "mask_rcnn": lambda: _rcnn(detection.MaskRCNN),
    "keypoint_rcnn": lambda: _rcnn(detection.KeypointRCNN),
    "faster_rcnn": lambda: _rcnn(detection.FasterRCNN),
    "retinanet": lambda: detection.RetinaNet(Backbone(1), 3, anchor_generator=_anchors(1), **SIZES),
    "fcos": lambda: detection.FCOS(Backbone(1), 3, anchor_generator=_anchors(1), **SIZES),
    "ssd": _ssd,
}


def _detector(name, recipe):
    model, image = DETECTORS[name](), torch.rand(3, 40, 50)
    for module in model.modules():  # or all scores would be nearly the same
        if isinstance(module, nn.Conv2d | nn.Linear):
            module.reset_parameters()
    target = {
        "boxes": torch.tensor([[4.0, 8.0, 30.0, 36.0]]),
        "labels": torch.tensor([1]),
        "masks": torch.ones(1, 40, 50, dtype=torch.uint8),
        "keypoints": torch.tensor([[[10.0, 10.0, 1.0]] * 4]),
    }
    return calibrated(model, ([image], [target]), recipe), image


@pytest.mark.slow
@pytest.mark.parametrize("name", DETECTORS)
def test_the_file_finds_what_the_model_finds(name, ship):
    """Rounded scores would tie, and no two libraries put ties in the same order."""
    model, image = _detector(name, qatsync.Recipe(activations=None))
    nms = ops.batched_nms
    file = ship(model, ([image],))
    assert ops.batched_nms is nms
    for other in torch.rand_like(image), 3 * image:
        expected = call(model, ([other],))
        assert len(expected[0]["boxes"]) > 1
        torch.testing.assert_close(file([other]), expected, atol=1e-3, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mask_rcnn", "keypoint_rcnn"])
def test_on_integers_and_with_nothing_to_find(name, ship, path):
    model, image = _detector(name, "int8")
    images = image, torch.full_like(image, 0.45)
    best = [call(model, ([each],))[0]["scores"].max().item() for each in images]
    model.roi_heads.score_thresh = sum(best) / 2
    file = ship(model, ([image],))
    counts = []
    for each in images:
        (actual,), (expected,) = file([each]), call(model, ([each],))
        assert {k: v.shape[1:] for k, v in actual.items()} == {
            k: v.shape[1:] for k, v in expected.items()
        }
        torch.testing.assert_close(actual["scores"][:1], expected["scores"][:1], atol=2e-3, rtol=0)
        counts.append(len(actual["boxes"]))
    assert min(counts) == 0 < max(counts)
    found = kernels(path)
    assert found["NonMaxSuppression"] == 2
    assert found.keys().isdisjoint({"Conv", "FusedConv", "Gemm"})


@pytest.mark.long
def test_suppression_masks_and_keypoints_for_any_number_of_boxes(ship):
    def forward(net, boxes, scores, maps):
        kept = torch.where(scores > 0.3)[0]
        kept = kept[ops.batched_nms(boxes[kept], scores[kept], kept % 2, 0.3)]
        boxes, maps = boxes[kept], net.conv(maps)[kept]
        masks = detection.transform.paste_masks_in_image(maps[:, :1], boxes, (20, 24))
        return kept, masks, *detection.roi_heads.heatmaps_to_keypoints(maps, boxes)

    def inputs(best):
        corners = 14 * torch.rand(12, 2)
        boxes = torch.cat([corners, corners + 12 * torch.rand(12, 2)], 1)
        return boxes, best * torch.rand(12), torch.randn(12, 2, 5, 5)

    model = calibrated(Net(forward, conv=nn.Conv2d(2, 3, 1)), inputs(1), "int4-weight-only")
    file = ship(model, inputs(1), dynamic_axes={})
    for example in inputs(4), inputs(0.2):
        torch.testing.assert_close(file(*example), call(model, example), atol=1e-4, rtol=0)


def test_suppression_under_another_name_is_told_what_to_do(path):
    def forward(net, x, suppress=ops.batched_nms):
        boxes = net.layer(x)
        boxes = boxes[boxes[:, 0] > 0]
        return suppress(boxes, boxes[:, 0], boxes[:, 1].long(), 0.5)

    x = torch.randn(9, 4)
    with pytest.raises(ValueError, match=r"called as torchvision\.ops\.batched_nms"):
        qatsync.export(calibrated(Net(forward, layer=nn.Linear(4, 4)), x), x, path, dynamic_axes={})
