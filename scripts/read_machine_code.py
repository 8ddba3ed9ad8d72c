"""Compile the hot kernels for sm_90, and write what their code holds beside the counted report."""

import math
import sys
from pathlib import Path
from typing import Any

import torch
import triton

from tkernels.launcher.kernel import Launch
from tkernels.launcher.plan import H100
from tkernels.offline.compiler import compile_launch
from tkernels.offline.machine_code import NvidiaBinary
from tkernels.ops.catalog import OPS
from tkernels.ops.spec import Sampler
from tkernels.perf.launches import launches_of
from tkernels.perf.text import for_markdown, size

# Each family at its target's size, with few long rows and many short ones where it has rows.
PROBLEMS: list[Any] = [
    ("hinge_loss", "float labels", torch.float32, (2**26,)),
    ("mean", "whole", torch.float32, (2**26,)),
    ("mean", "last axis", torch.float32, (8, 2**22)),
    ("mean", "last axis", torch.float32, (2**20, 16)),
    ("nll_loss", "rows", torch.float32, (65536, 1000)),
    ("nll_loss", "rows", torch.float32, (2**20, 10)),
    ("target_assign", "shared rows", torch.float32, (32, 8732, 4)),
    ("gammaincc", "transition", torch.float32, (2**24,)),
    ("gamma_nll_loss", "censored", torch.float32, (2**24,)),
    ("cross_entropy", "rows", torch.bfloat16, (8192, 32000)),
    ("cross_entropy", "rows", torch.bfloat16, (4096, 50257)),
    ("cross_entropy", "rows", torch.bfloat16, (4096, 256000), ("softcap", 30.0)),
    ("cross_entropy", "rows", torch.bfloat16, (8, 262144)),
    ("cross_entropy", "rows", torch.bfloat16, (2**20, 150)),
    ("cross_entropy", "rows", torch.bfloat16, (2**20, 10)),
    ("token_stats", "log-probabilities", torch.bfloat16, (4096, 151936), ("stats", ("entropy",))),
    ("distill_loss", "kl", torch.bfloat16, (4096, 151936)),
    ("distill_loss", "kl", torch.bfloat16, (4096, 151936), ("divergence", "jsd")),
    ("binary_cross_entropy_with_logits", "probabilities", torch.float32, (2**26,)),
    ("sigmoid_focal_loss", "labels", torch.float32, (960696, 91)),
    ("box_iou_loss", "giou", torch.float32, (2**24,)),
    ("multi_margin_loss", "sum", torch.float32, (65536, 1000)),
    ("multi_margin_loss", "max", torch.float32, (65536, 1000)),
    ("ssd_loss", "from boxes", torch.float32, (32, 8732, 91)),
    ("retinanet_loss", "from boxes", torch.float32, (8, 120087, 91)),
    ("retinanet_loss", "from boxes", torch.bfloat16, (8, 120087, 91)),
]

HEADERS = [
    *("problem", "pass", "kernel", "programs per SM", "registers", "spills"),
    *("counted in", "instructions per lane", "64-bit", "barriers", "loads", "stores"),
]
METHOD = """\
Compiled for sm_90 by `scripts/read_machine_code.py` with Triton {version} and the default configurations, for a GPU of
{multiprocessors} multiprocessors (SM). Nothing ran. Instructions are counted as they stand, with every branch, in the
loop that moves the most bytes, or in the whole kernel if it streams without a loop. A lane is one place of the
configuration's tile. The 64-bit column counts a thread's carries and widening multiplies in the same code, and the
last two its global accesses, as count x bits. In matching, a lane is a box with an anchor."""


def describe(launch: Launch) -> list[str]:
    binary, config = compile_launch(launch, "sm_90"), launch.plan.config
    assert isinstance(binary, NvidiaBinary)
    loop = binary.busiest_loop
    code = loop or binary.opcodes
    # The flat focal pass takes two tiles at a step.
    lanes_per_thread = (
        math.prod(config.kwargs.values()) * (1 + launch.arguments.get("FLAT", 0)) / (32 * config.num_warps)
    )
    widths = [binary.widths(code, kind) for kind in ("load", "store")]
    return [
        launch.kernel.name,
        f"{math.prod(launch.plan.grid) / H100.multiprocessors:.1f}",
        str(binary.registers),
        str(binary.spill_bytes),
        "loop" if loop else "kernel",
        f"{len(code) / lanes_per_thread:.0f}",
        str(sum(".X" in opcode or ".WIDE" in opcode for opcode in code)),
        str(sum(opcode.startswith("BAR") for opcode in code)),
        *(", ".join(f"{count}x{bits}" for bits, count in sorted(found.items(), reverse=True)) for found in widths),
    ]


def main(folder: Path) -> None:
    rows = []
    for name, case, dtype, shape, *options in PROBLEMS:
        launches = launches_of(OPS[name], OPS[name].make(case, Sampler(dtype, "meta"), shape, tuple(options)))
        title = f"{name} {size(shape)} {str(dtype).removeprefix('torch.')}"
        title += "".join(f", {option} {value[0] if isinstance(value, tuple) else value}" for option, value in options)
        # A lone program only adds up partial sums.
        rows += [[title, passes, *describe(x)] for passes, x in launches if math.prod(x.plan.grid) > 1]
    release = ".".join(triton.__version__.split(".")[:2])
    method = METHOD.format(version=triton.__version__, multiprocessors=H100.multiprocessors)
    page = f"# Machine code, Triton {release}\n\n{method}\n\n{for_markdown((HEADERS, rows))}\n"
    (folder / f"machine-code-{release}.md").write_text(page, encoding="utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
