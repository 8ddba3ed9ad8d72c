"""Ragged batches, and transformers' own matchers and losses as their oracle, one layer at a time in float64."""

from typing import NamedTuple

import torch
from torch import Tensor
from transformers import RTDetrConfig
from transformers.loss.loss_deformable_detr import DeformableDetrHungarianMatcher, DeformableDetrImageLoss
from transformers.loss.loss_for_object_detection import HungarianMatcher, ImageLoss
from transformers.loss.loss_rt_detr import RTDetrLoss

import tkernels as tk


class Scene(NamedTuple):
    logits: Tensor
    pred_boxes: Tensor
    targets: list[dict[str, Tensor]]

    @property
    def truth(self):
        boxes, labels = ([target[key] for target in self.targets] for key in ("boxes", "class_labels"))
        return tk.GroundTruth.from_lists(boxes, labels, box_format="cxcywh")


def random_boxes(*shape, generator=None):
    uniform = torch.rand(*shape, 4, generator=generator, dtype=torch.float64)
    return torch.cat([0.2 + 0.6 * uniform[..., :2], 0.02 + 0.35 * uniform[..., 2:]], -1)


def generate(counts, layers=(), queries=5, classes=4, dtype=torch.float64, device="cpu"):
    """`counts` has each image's boxes. No label is the last class, which a softmax takes for background."""
    generator = torch.Generator().manual_seed(sum(counts))
    shape = (*layers, len(counts), queries)
    targets = [
        {
            "boxes": random_boxes(count, generator=generator).to(device, dtype),
            "class_labels": torch.randint(classes - 1, (count,), generator=generator).to(device),
        }
        for count in counts
    ]
    logits = 2 * torch.randn(*shape, classes, generator=generator) - 1
    return Scene(logits.to(device, dtype), random_boxes(*shape, generator=generator).to(device, dtype), targets)


def stock_criterion(class_loss, classes):
    """With the defaults of `tk.nn.DETRLoss`. 1/8 stands for its background's 0.1, which transformers rounds."""
    if class_loss == "softmax":
        return ImageLoss(HungarianMatcher(2, 5, 2), classes - 1, 0.125, ["labels", "boxes"]).double()
    if class_loss == "focal":
        return DeformableDetrImageLoss(DeformableDetrHungarianMatcher(2, 5, 2), classes, 0.25, ["labels", "boxes"])
    return RTDetrLoss(RTDetrConfig(num_labels=classes, weight_loss_vfl=1.0, weight_loss_bbox=1.0, weight_loss_giou=1.0))


def our_criterion(class_loss):
    return tk.nn.DETRLoss(class_loss=class_loss, background_weight=0.125 if class_loss == "softmax" else None)


def stock_terms(class_loss, logits, pred_boxes, targets):
    criterion = stock_criterion(class_loss, logits.shape[-1]).to(logits.device)
    layers = zip(logits[None].flatten(0, -4), pred_boxes[None].flatten(0, -4), strict=True)
    table = [torch.stack([*criterion({"logits": x, "pred_boxes": boxes}, targets).values()]) for x, boxes in layers]
    return torch.stack(table, 1).view(3, *logits.shape[:-3]).unbind()


def step(loss, scene):
    """The three terms and both gradients. Each term of each layer has a weight of its own."""
    leaves = [tensor.detach().requires_grad_() for tensor in (scene.logits, scene.pred_boxes)]
    terms = loss(*leaves)
    weights = torch.arange(1.0, 1 + 3 * terms[0].numel()).to(terms[0]).view(3, *terms[0].shape).unbind()
    return *(term.detach() for term in terms), *torch.autograd.grad(terms, leaves, weights)
