"""The losses of transformers' DETR, Deformable DETR and RT-DETR, for all decoder layers at once.

Those models call `self.loss_function`, which can be set for one instance. Each function here takes the place of one of
transformers', and returns the same (loss, loss_dict, auxiliary_outputs). Pickles of a patched model name them.
"""

import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypedDict, TypeGuard

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel, RTDetrConfig
from transformers.loss.loss_deformable_detr import DeformableDetrForObjectDetectionLoss
from transformers.loss.loss_for_object_detection import ForObjectDetectionLoss
from transformers.loss.loss_rt_detr import RTDetrForObjectDetectionLoss

import tkernels as tk

Targets = Sequence[Mapping[str, Tensor]]
Predictions = dict[str, Tensor]
Losses = tuple[Tensor, dict[str, Tensor], list[Predictions] | None]


class Denoising(TypedDict):
    dn_num_group: int
    dn_num_split: Sequence[int]  # the denoising queries, which come first, and the others


def is_detector(model: nn.Module) -> TypeGuard[PreTrainedModel]:
    """Whether `patch` is the one to take or to refuse this model."""
    is_named_so = any(kind.__name__.endswith(("ForObjectDetection", "Segmentation")) for kind in type(model).__mro__)
    if not is_named_so or not isinstance(model, PreTrainedModel):
        return False
    # A language model may have such a name too, if it writes its boxes or masks as tokens.
    return model.get_output_embeddings() is None  # type: ignore[no-untyped-call]


def patch(model: PreTrainedModel) -> None:
    """Make this instance of a detector train through `tk.match_queries` and `tk.detr_loss`.

    Raises:
        ValueError: It has another loss. The message names that, and the model is unchanged.
    """
    if not _calls_loss_function(model):
        raise _refusal(model, "its forward does not call `self.loss_function`")
    stock = model.loss_function
    if stock in _REPLACEMENTS.values():
        return
    if stock not in _REPLACEMENTS:
        known = ", ".join(function.__name__ for function in _REPLACEMENTS)
        raise _refusal(model, f"it is {getattr(stock, '__name__', stock)}, and not one of {known}")
    if stock is RTDetrForObjectDetectionLoss and model.config.num_denoising > 0 and _matches_denoising():
        raise _refusal(
            model,
            f"this {stock.__name__} also matches the denoising queries, which is a bug. Upgrade transformers",
        )
    model.loss_function = _REPLACEMENTS[stock]


def unpatch(model: PreTrainedModel) -> None:
    for stock, replacement in _REPLACEMENTS.items():
        if _calls_loss_function(model) and model.loss_function is replacement:
            model.loss_function = stock


def detr_loss(
    logits: Tensor,
    labels: Targets,
    device: torch.device,
    pred_boxes: Tensor,
    config: PreTrainedConfig,
    outputs_class: Tensor | None = None,
    outputs_coord: Tensor | None = None,
    **unused: object,
) -> Losses:
    auxiliary, logits, pred_boxes = _with_earlier_layers(logits, pred_boxes, config, outputs_class, outputs_coord)
    truth = _truth_of(labels)
    criterion = tk.nn.DETRLoss(
        class_loss="softmax",
        background_weight=config.eos_coefficient,
        cost_weights=(config.class_cost, config.bbox_cost, config.giou_cost),
    )
    terms = criterion(logits, pred_boxes, truth, normalizer=_boxes_over_ranks(truth))
    is_object = logits.detach().argmax(-1) != logits.shape[-1] - 1
    return *_unweighted_losses(terms, is_object, truth, config), auxiliary


def deformable_detr_loss(
    logits: Tensor,
    labels: Targets,
    device: torch.device,
    pred_boxes: Tensor,
    config: PreTrainedConfig,
    outputs_class: Tensor | None = None,
    outputs_coord: Tensor | None = None,
    **unused: object,
) -> Losses:
    auxiliary, logits, pred_boxes = _with_earlier_layers(logits, pred_boxes, config, outputs_class, outputs_coord)
    truth = _truth_of(labels)
    # A negative alpha weighs both answers by 1.
    is_balanced = config.focal_alpha >= 0
    criterion = tk.nn.DETRLoss(
        alpha=config.focal_alpha if is_balanced else 0.5,
        cost_weights=(config.class_cost, config.bbox_cost, config.giou_cost),
    )
    classification, l1, giou = criterion(logits, pred_boxes, truth, normalizer=_boxes_over_ranks(truth))
    terms = classification if is_balanced else 2 * classification, l1, giou
    is_object = logits.detach().amax(-1).sigmoid() > 0.5
    return *_unweighted_losses(terms, is_object, truth, config), auxiliary


def rt_detr_loss(
    logits: Tensor,
    labels: Targets,
    device: torch.device,
    pred_boxes: Tensor,
    config: PreTrainedConfig,
    outputs_class: Tensor,
    outputs_coord: Tensor,
    enc_topk_logits: Tensor,
    enc_topk_bboxes: Tensor,
    denoising_meta_values: Denoising | None = None,
    **unused: object,
) -> Losses:
    """Its layers come as [N, L, ...], and its `loss_dict` is weighted."""
    truth = _truth_of(labels)
    noisy = 0 if denoising_meta_values is None else denoising_meta_values["dn_num_split"][0]
    class_sets, box_sets = [logits[None, :, noisy:]], [pred_boxes[None, :, noisy:]]
    auxiliary = None
    if config.auxiliary_loss:
        noisy_logits, class_layers = outputs_class.transpose(0, 1).split([noisy, logits.shape[1] - noisy], 2)
        noisy_boxes, box_layers = outputs_coord.transpose(0, 1).split([noisy, logits.shape[1] - noisy], 2)
        class_sets += [class_layers[:-1], enc_topk_logits[None]]
        box_sets += [box_layers[:-1], enc_topk_bboxes[None]]
        auxiliary = _predictions([*class_layers[:-1], enc_topk_logits], [*box_layers[:-1], enc_topk_bboxes])

    varifocal = {"class_loss": "varifocal", "alpha": config.focal_loss_alpha, "gamma": config.focal_loss_gamma}
    criterion = tk.nn.DETRLoss(
        **varifocal,
        class_cost="focal" if config.use_focal_loss else "softmax",
        cost_weights=(config.matcher_class_cost, config.matcher_bbox_cost, config.matcher_giou_cost),
        cost_alpha=config.matcher_alpha if config.use_focal_loss else None,
        cost_gamma=config.matcher_gamma if config.use_focal_loss else None,
    )
    terms: Sequence[Tensor] = criterion(torch.cat(class_sets), torch.cat(box_sets), truth)
    suffixes = ["", *(f"_aux_{index}" for index in range(len(auxiliary or ())))]

    if config.auxiliary_loss and denoising_meta_values is not None:
        groups = denoising_meta_values["dn_num_group"]
        denoising_terms = tk.detr_loss(
            noisy_logits,
            noisy_boxes,
            _denoising_matches(truth, noisy, groups).expand(len(class_layers), -1, -1),
            truth,
            normalizer=max(len(truth.labels), 1) * groups,
            **varifocal,
        )
        terms = [torch.cat(pair) for pair in zip(terms, denoising_terms, strict=True)]
        suffixes += [f"_dn_{index}" for index in range(len(class_layers))]

    weights = config.weight_loss_vfl, config.weight_loss_bbox, config.weight_loss_giou
    table = torch.stack([weight * term for weight, term in zip(weights, terms, strict=True)])
    return table.sum(), _named(("loss_vfl", "loss_bbox", "loss_giou"), suffixes, table), auxiliary


_REPLACEMENTS: dict[Callable[..., Any], Callable[..., Losses]] = {
    ForObjectDetectionLoss: detr_loss,
    DeformableDetrForObjectDetectionLoss: deformable_detr_loss,
    RTDetrForObjectDetectionLoss: rt_detr_loss,
}


def _truth_of(labels: Targets) -> tk.GroundTruth:
    # transformers also takes an image's missing boxes in the shape [0].
    boxes = [target["boxes"] if len(target["boxes"]) else target["boxes"].reshape(0, 4) for target in labels]
    return tk.GroundTruth.from_lists(boxes, [target["class_labels"] for target in labels], box_format="cxcywh")


def _with_earlier_layers(
    logits: Tensor, pred_boxes: Tensor, config: PreTrainedConfig, class_layers: Tensor | None, box_layers: Tensor | None
) -> tuple[list[Predictions] | None, Tensor, Tensor]:
    """The auxiliary outputs, and the logits and boxes of all that are scored as [L, N, ...], the last layer first."""
    if not config.auxiliary_loss or class_layers is None or box_layers is None:
        return None, logits[None], pred_boxes[None]
    auxiliary = _predictions(class_layers[:-1].unbind(), box_layers[:-1].unbind())
    return auxiliary, torch.cat([logits[None], class_layers[:-1]]), torch.cat([pred_boxes[None], box_layers[:-1]])


def _predictions(logits: Sequence[Tensor], pred_boxes: Sequence[Tensor]) -> list[Predictions]:
    return [{"logits": own, "pred_boxes": boxes} for own, boxes in zip(logits, pred_boxes, strict=True)]


def _boxes_over_ranks(truth: tk.GroundTruth) -> Tensor | None:
    """Under accelerate, transformers divides by its `reduce` of the ranks' boxes over their number."""
    accelerate = sys.modules.get("accelerate")
    if accelerate is None or not accelerate.PartialState._shared_state or accelerate.PartialState().num_processes == 1:
        return None
    boxes: Tensor = accelerate.utils.reduce(truth.offsets[-1].float())
    return boxes.div(accelerate.PartialState().num_processes).clamp(min=1)


def _unweighted_losses(
    terms: Sequence[Tensor], is_object: Tensor, truth: tk.GroundTruth, config: PreTrainedConfig
) -> tuple[Tensor, dict[str, Tensor]]:
    """The loss and the `loss_dict` of DETR and Deformable DETR. `is_object` is [L, N, Q]."""
    classification, l1, giou = terms
    loss = classification.add(l1, alpha=config.bbox_loss_coefficient).add(giou, alpha=config.giou_loss_coefficient)
    cardinality_errors = (is_object.sum(-1) - truth.offsets.diff()).abs().float().mean(-1)
    names = "loss_ce", "loss_bbox", "loss_giou", "cardinality_error"
    suffixes = ["", *(f"_{index}" for index in range(len(loss) - 1))]
    return loss.sum(), _named(names, suffixes, [*terms, cardinality_errors])


def _named(names: Sequence[str], suffixes: Sequence[str], table: Tensor | Sequence[Tensor]) -> dict[str, Tensor]:
    """Views of a table with a row for each name. Autograd would refuse `loss_dict[key] *= 2` on those of `unbind`."""
    rows = {name: table[index] for index, name in enumerate(names)}
    return {name + suffix: row[index] for index, suffix in enumerate(suffixes) for name, row in rows.items()}


def _denoising_matches(truth: tk.GroundTruth, queries: int, groups: int) -> Tensor:
    """[N, queries]. A group has a slot for each box of the fullest image, and then as many negatives."""
    slot = torch.arange(queries, device=truth.offsets.device) % (queries // groups)
    return torch.where(slot < truth.offsets.diff()[:, None], slot, -1)


def _calls_loss_function(model: PreTrainedModel) -> bool:
    """Some detectors have no loss or one of their own, and get a `loss_function` from their name alone."""
    forwards = [inspect.unwrap(vars(kind)["forward"]) for kind in type(model).__mro__ if "forward" in vars(kind)]
    return any("loss_function" in forward.__code__.co_names for forward in forwards)


def _matches_denoising() -> bool:
    """Whether the main terms of transformers' loss depend on the denoising queries, as they once did."""
    # The model's own config could hide that behind a weight of 0.
    config = RTDetrConfig(id2label={0: "object"}, auxiliary_loss=False)
    stock: Callable[..., Losses] = RTDetrForObjectDetectionLoss
    # That loss also makes tensors of its own, on the default device.
    with torch.device("cpu"):
        logits, boxes = torch.zeros(1, 2, 1, dtype=torch.float32), torch.full((1, 2, 4), 0.5, dtype=torch.float32)
        labels = [{"class_labels": torch.tensor([0]), "boxes": boxes[0, :1]}]
        with_one = stock(logits, labels, "cpu", boxes, config, denoising_meta_values={"dn_num_split": [1, 1]})[0]
        return bool(with_one != stock(logits[:, 1:], labels, "cpu", boxes[:, 1:], config)[0])


def _refusal(model: PreTrainedModel, reason: str) -> ValueError:
    return ValueError(f"tkernels cannot replace the loss of {type(model).__name__}: {reason}")
