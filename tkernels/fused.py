"""A value and its gradient from one call, outside autograd.

Each function takes its op's arguments and `grad_output`, a number or a tensor that broadcasts to the value:

    loss, grad = tk.fused.hinge_loss(scores, labels)
    scores.backward(grad)
"""

from tkernels.ops.box_iou.api import fused_box_iou_loss as box_iou_loss
from tkernels.ops.cross_entropy.api import fused_cross_entropy as cross_entropy
from tkernels.ops.distill.api import fused_distill_loss as distill_loss
from tkernels.ops.gamma.api import fused_gamma_nll_loss as gamma_nll_loss
from tkernels.ops.gamma.api import fused_gammaincc as gammaincc
from tkernels.ops.hinge.api import fused_hinge_loss as hinge_loss
from tkernels.ops.mean.api import fused_mean as mean
from tkernels.ops.multi_margin.api import fused_multi_margin_loss as multi_margin_loss
from tkernels.ops.nll.api import fused_nll_loss as nll_loss
from tkernels.ops.sigmoid.api import fused_binary_cross_entropy_with_logits as binary_cross_entropy_with_logits
from tkernels.ops.sigmoid.api import fused_sigmoid_focal_loss as sigmoid_focal_loss

__all__ = [
    "binary_cross_entropy_with_logits",
    "box_iou_loss",
    "cross_entropy",
    "distill_loss",
    "gamma_nll_loss",
    "gammaincc",
    "hinge_loss",
    "mean",
    "multi_margin_loss",
    "nll_loss",
    "sigmoid_focal_loss",
]
