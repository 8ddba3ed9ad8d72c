"""The list of ops. Being here puts an op in the contract tests, the benchmark and `tkernels explain`."""

from tkernels.catalog.box_iou import BOX_IOU_LOSS
from tkernels.catalog.cross_entropy import CROSS_ENTROPY
from tkernels.catalog.detection import MATCH_BOXES, RETINANET_LOSS, SSD_LOSS
from tkernels.catalog.detr import DETR_LOSS, LINEAR_ASSIGNMENT, MATCH_QUERIES
from tkernels.catalog.distill import DISTILL_LOSS, LINEAR_DISTILL_LOSS
from tkernels.catalog.gamma import GAMMA_NLL_LOSS, GAMMAINC, GAMMAINCC, LOG_GAMMAINC, LOG_GAMMAINCC
from tkernels.catalog.hinge import HINGE_LOSS
from tkernels.catalog.linear_cross_entropy import LINEAR_CROSS_ENTROPY
from tkernels.catalog.mean import MEAN
from tkernels.catalog.multi_margin import MULTI_MARGIN_LOSS
from tkernels.catalog.nll import NLL_LOSS
from tkernels.catalog.sigmoid import BINARY_CROSS_ENTROPY, SIGMOID_FOCAL_LOSS
from tkernels.catalog.target_assign import TARGET_ASSIGN
from tkernels.catalog.token_stats import LINEAR_TOKEN_STATS, TOKEN_STATS

_CLASSIFICATION = (NLL_LOSS, CROSS_ENTROPY, LINEAR_CROSS_ENTROPY)
_GAMMA = (GAMMAINCC, GAMMAINC, LOG_GAMMAINCC, LOG_GAMMAINC, GAMMA_NLL_LOSS)
_DETECTION = (MATCH_BOXES, SSD_LOSS, RETINANET_LOSS)
_DETR = (LINEAR_ASSIGNMENT, MATCH_QUERIES, DETR_LOSS)
_TOKENS = (TOKEN_STATS, LINEAR_TOKEN_STATS, DISTILL_LOSS, LINEAR_DISTILL_LOSS)
_EVERYDAY = (BINARY_CROSS_ENTROPY, SIGMOID_FOCAL_LOSS, BOX_IOU_LOSS, MULTI_MARGIN_LOSS)
_ALL = (HINGE_LOSS, MEAN, *_CLASSIFICATION, TARGET_ASSIGN, *_GAMMA, *_DETECTION, *_TOKENS, *_EVERYDAY, *_DETR)
OPS = {op.name: op for op in _ALL}
