"""The list of ops. Being here puts an op in the contract tests, the benchmark and `tkernels explain`."""

from tkernels.ops.hinge.cases import HINGE_LOSS
from tkernels.ops.mean.cases import MEAN
from tkernels.ops.nll.cases import NLL_LOSS
from tkernels.ops.target_assign.cases import TARGET_ASSIGN

OPS = {op.name: op for op in (HINGE_LOSS, MEAN, NLL_LOSS, TARGET_ASSIGN)}
