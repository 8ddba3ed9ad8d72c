"""Generated scenes on torchvision's anchors, and what torchvision makes of them."""

from types import SimpleNamespace
from typing import NamedTuple

import torch
from torchvision.models.detection._utils import BoxCoder, Matcher, SSDMatcher
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.image_list import ImageList
from torchvision.models.detection.retinanet import RetinaNetHead
from torchvision.models.detection.ssd import SSD
from torchvision.ops import box_iou

import tkernels as tk

SIDE = 64
RULES = ["threshold", "low_quality", "ssd", "bipartite", "per_prediction"]
LOSSES = [tk.ssd_loss, tk.retinanet_loss]


class Scene(NamedTuple):
    """In the order of a loss's arguments."""

    class_logits: torch.Tensor
    box_deltas: torch.Tensor
    matches: torch.Tensor
    truth: tk.GroundTruth
    anchors: torch.Tensor

    def to(self, device):
        truth = tk.GroundTruth(*(tensor.to(device) for tensor in self.truth))
        return Scene(*(tensor.to(device) for tensor in self[:3]), truth, self.anchors.to(device))


def grid_anchors(cells):
    """Three shapes at each cell of a regular grid, so that boxes tie for their best anchor as real ones do."""
    images = ImageList(torch.empty(1, 3, SIDE, SIDE), [(SIDE, SIDE)])
    return AnchorGenerator(((24,),), ((0.5, 1.0, 2.0),))(images, [torch.empty(1, 1, cells, cells)])[0]


def truth_of(boxes, device="cpu"):
    """From lists of coordinates, with every label 1."""
    boxes = [torch.tensor(own, dtype=torch.float32, device=device).view(-1, 4) for own in boxes]
    return tk.GroundTruth.from_lists(boxes, [torch.ones(len(own), dtype=torch.long, device=device) for own in boxes])


def generate(counts, cells=6, classes=4, dtype=torch.float32, matcher=None, seed=0):
    """Images with `counts` boxes. Every third box has whole coordinates, and a crowded image repeats its first."""
    random = {"generator": torch.Generator().manual_seed(seed)}
    boxes, anchors = [], grid_anchors(cells).to(dtype)
    for count in counts:
        corner = torch.rand(count, 2, dtype=dtype, **random) * (SIDE - 30)
        own = torch.cat([corner, corner + 4 + 26 * torch.rand(count, 2, dtype=dtype, **random)], 1)
        own[::3] = own[::3].round()
        own[4::5] = own[:1]
        boxes.append(own)
    truth = tk.GroundTruth.from_lists(boxes, [torch.randint(1, classes, (count,), **random) for count in counts])
    logits, deltas = (2 * torch.randn(len(counts), len(anchors), size, dtype=dtype, **random) for size in (classes, 4))
    return Scene(logits, deltas, torchvision_matches(truth, anchors, matcher or SSDMatcher(0.5)), truth, anchors)


def targets_of(truth):
    counts = truth.offsets.diff().tolist()
    images = zip(truth.boxes.split(counts), truth.labels.split(counts), strict=True)
    return [{"boxes": boxes, "labels": labels} for boxes, labels in images]


def torchvision_matcher(rule, threshold=0.5, background_threshold=None):
    if rule == "ssd":
        return SSDMatcher(threshold)
    return Matcher(threshold, background_threshold or threshold, rule == "low_quality")


def torchvision_matches(truth, anchors, matcher):
    targets = targets_of(truth)
    return torch.stack(
        [
            matcher(box_iou(target["boxes"], own)) if len(target["boxes"]) else torch.full((len(own),), -1)
            for target, own in zip(targets, anchors.expand(len(targets), -1, -1), strict=True)
        ]
    )


def greedy_matches(iou, threshold):
    """Paddle's rules, from the whole matrix. Transposed, its first maximum is at the lowest anchor, then box."""
    matches = torch.full((iou.shape[1],), -1)
    if len(iou):
        matches = torch.where(iou.amax(0) >= threshold, iou.argmax(0), -1)
    free = iou.T.clone()
    while len(iou) and free.max() >= 1e-6:
        anchor, box = divmod(int(free.argmax()), len(iou))
        matches[anchor], free[anchor], free[:, box] = box, 0, 0
    return matches


def torchvision_loss(loss, negative_ratio=3.0):
    """torchvision's version of `loss`, with the same arguments."""

    def compute(class_logits, box_deltas, matches, truth, anchors):
        outputs = {"cls_logits": class_logits, "bbox_regression": box_deltas}
        arguments = targets_of(truth), outputs, list(anchors.expand(len(matches), -1, -1)), list(matches.long())
        if loss is tk.ssd_loss:
            model = SimpleNamespace(box_coder=BoxCoder((10.0, 10.0, 5.0, 5.0)), neg_to_pos_ratio=negative_ratio)
            losses = SSD.compute_loss(model, *arguments)
        else:
            losses = RetinaNetHead(1, 1, 1).compute_loss(*arguments)
        return losses["classification"], losses["bbox_regression"]

    return compute


def step(loss, scene, grad_output=(1.0, 1.0), **options):
    """Both losses, and the gradients of the logits and of the deltas."""
    leaves = [tensor.detach().requires_grad_() for tensor in scene[:2]]
    values = loss(*leaves, *scene[2:], **options)
    seeds = [torch.as_tensor(seed).to(value).expand_as(value) for seed, value in zip(grad_output, values, strict=True)]
    return *(value.detach() for value in values), *torch.autograd.grad(values, leaves, seeds)


def assert_agree(actual, expected, tolerance=2e-5):
    """Entry by entry, and relative: most of a gradient is far too small for an absolute tolerance to see."""
    for got, wanted in zip(actual, expected, strict=True):
        # Where an error or 1 - p is near 0, its rounding is that of the operands.
        floor = tolerance * 0.1 * float(wanted.abs().max())
        torch.testing.assert_close(got.cpu().to(wanted.dtype), wanted, rtol=tolerance, atol=floor)
        assert not got.cpu()[wanted == 0].any()
