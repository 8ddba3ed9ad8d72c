"""Compile the hot kernels for sm_90, and write what their code holds beside the counted report."""

import math
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import triton

from tkernels.catalog import OPS
from tkernels.catalog.spec import Sampler
from tkernels.launcher.kernel import Launch
from tkernels.launcher.plan import H100
from tkernels.offline.compiler import compile_launch
from tkernels.offline.machine_code import NvidiaBinary
from tkernels.perf.steps import launches_of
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
    ("linear_cross_entropy", "mean", torch.bfloat16, (16384, 4096, 128256)),
    ("linear_cross_entropy", "mean", torch.bfloat16, (16384, 3584, 256000), ("softcap", 30.0)),
    ("linear_distill_loss", "kl", torch.bfloat16, (16384, 1024, 151936)),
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
    *("counted in", "instructions per lane", "beside the loops", "64-bit", "barriers", "loads", "stores"),
]
METHOD = """\
Compiled for sm_90 by `scripts/read_machine_code.py` with Triton {version} and the default configurations, for a GPU of
{multiprocessors} multiprocessors (SM). Nothing ran. Instructions are counted as they stand, with every branch. Each
loop that moves at least a quarter of the busiest one's bytes has a line, and a kernel without one is counted whole. A
fused or distilling kernel takes each logit through all of its loops, so add their lines. A lane is one place of the
configuration's tile, and in matching a box with an anchor. What stands beside the loops runs once a program. The 64-bit
column counts a thread's carries and widening multiplies, and the last two its global accesses, as count x bits. Of a
linear head's many launches, each kernel's first in a pass is listed. The short loop of tile_powers runs only for a
token whose shift must rise."""


def describe(launch: Launch) -> list[list[str]]:
    """A line for each of its loops."""
    binary = compile_launch(launch, "sm_90")
    config = launch.plan.config
    assert isinstance(binary, NvidiaBinary)
    loops = binary.loops
    loops = [code for code in loops if 4 * binary.bits_moved(code) >= max(map(binary.bits_moved, loops))]
    # The flat focal pass takes two tiles at a step.
    lanes_per_thread = (
        math.prod(config.kwargs.values()) * (1 + launch.arguments.get("FLAT", 0)) / (32 * config.num_warps)
    )
    beside = len(binary.opcodes) - sum(map(len, loops))
    return [
        [
            launch.kernel.name,
            f"{math.prod(launch.plan.grid) / H100.multiprocessors:.1f}",
            str(binary.registers),
            str(binary.spill_bytes),
            f"loop {index} of {len(loops)}" if loops else "kernel",
            f"{len(code) / lanes_per_thread:.0f}",
            f"{beside / lanes_per_thread:.0f}" if loops and index == 1 else "",
            str(sum(".X" in opcode or ".WIDE" in opcode for opcode in code)),
            str(sum(opcode.startswith("BAR") for opcode in code)),
            *(_accesses(binary.widths(code, kind)) for kind in ("load", "store")),
        ]
        for index, code in enumerate(loops or [binary.opcodes], start=1)
    ]


def _accesses(widths: Mapping[int, int]) -> str:
    return ", ".join(f"{count}x{bits}" for bits, count in sorted(widths.items(), reverse=True))


def main(folder: Path) -> None:
    rows = []
    for name, case, dtype, shape, *options in PROBLEMS:
        launches = launches_of(OPS[name], OPS[name].make(case, Sampler(dtype, "meta"), shape, tuple(options)))
        title = f"{name} {size(shape)} {str(dtype).removeprefix('torch.')}"
        title += "".join(f", {option} {value[0] if isinstance(value, tuple) else value}" for option, value in options)
        firsts: dict[tuple[str, str, int], Launch] = {}
        for index, (passes, launch) in enumerate(launches):
            # A lone program only adds up partial sums, and a kernel without a tile has no lanes.
            if math.prod(launch.plan.grid) > 1 and launch.plan.config.kwargs:
                firsts.setdefault((passes, launch.kernel.name, 0 if OPS[name].schedule else index), launch)
        rows += [[title, passes, *line] for (passes, *_), launch in firsts.items() for line in describe(launch)]
    release = ".".join(triton.__version__.split(".")[:2])
    method = METHOD.format(version=triton.__version__, multiprocessors=H100.multiprocessors)
    page = f"# Machine code, Triton {release}\n\n{method}\n\n{for_markdown((HEADERS, rows))}\n"
    (folder / f"machine-code-{release}.md").write_text(page, encoding="utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
