"""The list of ops. Being here puts an op in the contract tests, the benchmark and `tkernels explain`."""

from tkernels.ops.box_iou.cases import BOX_IOU_LOSS
from tkernels.ops.cross_entropy.cases import CROSS_ENTROPY
from tkernels.ops.detection.cases import MATCH_BOXES, RETINANET_LOSS, SSD_LOSS
from tkernels.ops.distill.cases import DISTILL_LOSS, LINEAR_DISTILL_LOSS
from tkernels.ops.gamma.cases import GAMMA_NLL_LOSS, GAMMAINC, GAMMAINCC, LOG_GAMMAINC, LOG_GAMMAINCC
from tkernels.ops.hinge.cases import HINGE_LOSS
from tkernels.ops.linear_cross_entropy.cases import LINEAR_CROSS_ENTROPY
from tkernels.ops.mean.cases import MEAN
from tkernels.ops.multi_margin.cases import MULTI_MARGIN_LOSS
from tkernels.ops.nll.cases import NLL_LOSS
from tkernels.ops.sigmoid.cases import BINARY_CROSS_ENTROPY, SIGMOID_FOCAL_LOSS
from tkernels.ops.target_assign.cases import TARGET_ASSIGN
from tkernels.ops.token_stats.cases import LINEAR_TOKEN_STATS, TOKEN_STATS

_CLASSIFICATION = (NLL_LOSS, CROSS_ENTROPY, LINEAR_CROSS_ENTROPY)
_GAMMA = (GAMMAINCC, GAMMAINC, LOG_GAMMAINCC, LOG_GAMMAINC, GAMMA_NLL_LOSS)
_DETECTION = (MATCH_BOXES, SSD_LOSS, RETINANET_LOSS)
_TOKENS = (TOKEN_STATS, LINEAR_TOKEN_STATS, DISTILL_LOSS, LINEAR_DISTILL_LOSS)
_EVERYDAY = (BINARY_CROSS_ENTROPY, SIGMOID_FOCAL_LOSS, BOX_IOU_LOSS, MULTI_MARGIN_LOSS)
_ALL = (HINGE_LOSS, MEAN, *_CLASSIFICATION, TARGET_ASSIGN, *_GAMMA, *_DETECTION, *_TOKENS, *_EVERYDAY)
OPS = {op.name: op for op in _ALL}
