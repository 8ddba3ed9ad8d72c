"""Print the table of instructions per element in docs/gamma.md, from float32 code compiled for sm_90."""

import torch
from tabulate import tabulate

import tkernels as tk
from tkernels.catalog import OPS
from tkernels.catalog.spec import Sampler
from tkernels.launcher.execute import recording
from tkernels.launcher.kernel import Launch
from tkernels.launcher.tilings import WARP
from tkernels.offline.compiler import compile_launch
from tkernels.perf.steps import launches_of

CALLS = {"gammaincc": "mixed", "log_gammaincc": "mixed", "gamma_nll_loss": "censored"}
BRANCHES = ["Temme", "Small", "Series", "Fraction"]


def per_element(launch: Launch) -> list[float]:
    """All the code, each branch, and the rest; then the registers and spilled bytes of a thread."""
    binary = compile_launch(launch, "sm_90")
    config = launch.plan.config
    stretches = [0]
    for opcode in binary.opcodes:
        stretches[-1] += 1
        if opcode.startswith("BRA"):
            stretches.append(0)
    # The loops are unrolled, so the branches are the four longest neighbouring stretches between jumps.
    branches = max((stretches[start : start + len(BRANCHES)] for start in range(len(stretches))), key=sum)
    counts = sum(stretches), *branches, sum(stretches) - sum(branches)
    elements = config.kwargs["BLOCK"] / (config.num_warps * WARP)
    return [*(round(count / elements) for count in counts), binary.registers, binary.spill_bytes]


def main() -> None:
    rows = []
    for name, case in CALLS.items():
        op = OPS[name]
        arguments = op.cases[case].make(Sampler(torch.float32, "meta"), (2**24,))
        with tk.configure(backend="triton"), recording() as alone:
            op.function(**arguments)
        (_, with_grads), *_ = launches_of(op, arguments)
        rows += [[f"`{name}`", *per_element(alone[0])], ["with both gradients", *per_element(with_grads)]]
    print(tabulate(rows, ["Call", "All", *BRANCHES, "Shared", "Registers", "Spills"], "github"))


if __name__ == "__main__":
    main()
