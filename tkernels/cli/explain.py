import math
from typing import TYPE_CHECKING, Annotated

import typer
from tabulate import tabulate

from tkernels.cli.inputs import choose, parse_shape, refuse, require_triton
from tkernels.ops.arguments import FLOATS
from tkernels.ops.catalog import OPS
from tkernels.ops.spec import Sampler

if TYPE_CHECKING:
    from tkernels.launcher.execute import Launch

DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in sorted(FLOATS.members, key=str)}
MOST_ELEMENTS = 2**40


def explain(
    op_name: Annotated[str, typer.Argument(metavar="OP")],
    shape: Annotated[str, typer.Option(help="Sizes, such as 1000000 or 4096,1000.")],
    dtype: Annotated[str, typer.Option(help=", ".join(DTYPES))] = "float32",
    case: Annotated[str | None, typer.Option(help="One of the op's cases. Default: the plainest.")] = None,
    target: Annotated[
        str | None, typer.Option(metavar="ARCH", help="Also compile for this GPU, such as sm_90.")
    ] = None,
) -> None:
    """Print each launch of a call: its grid, its configuration and where that came from, and its bytes."""
    op, sizes, kind = choose("op", op_name, OPS), parse_shape(shape), choose("dtype", dtype, DTYPES)
    case = choose("case", case or next(iter(op.cases)), {name: name for name in op.cases})
    if len(sizes) not in op.ranks:
        refuse(f"--shape for {op.name} is {op.axes}, such as {','.join(map(str, op.cases[case].shape))}; got {shape!r}")
    if math.prod(max(size, 1) for size in sizes) > MOST_ELEMENTS:
        refuse(f"--shape may hold at most 2^40 elements; got {shape!r}")
    require_triton()
    from tkernels.launcher.plan import gpu_for
    from tkernels.perf.launches import launches_of

    draw = Sampler(kind, "meta")
    try:
        arguments = op.cases[case].make(draw, sizes)
        rows = [{"pass": name, **_describe(launch, target)} for name, launch in launches_of(op, arguments)]
    except (ValueError, IndexError) as error:
        refuse(str(error))
    typer.echo(f"{op.name}: {case}, {dtype} {list(sizes)}, planned for {gpu_for(draw.device).name}\n")
    typer.echo(tabulate(rows, "keys", intfmt=",") if rows else "No kernel is launched.")
    typer.echo(f"\nFloor: {op.floor_bytes(arguments):,} bytes are the least that any implementation can move.")


def _describe(launch: "Launch", target: str | None) -> dict[str, object]:
    config = launch.plan.config
    settings = {**config.kwargs, "num_warps": config.num_warps}
    row: dict[str, object] = {
        "kernel": launch.kernel.name,
        "grid": str(launch.plan.grid),
        "configuration": " ".join(f"{name}={value}" for name, value in settings.items()),
        "source": launch.plan.source,
        "bytes": launch.least_bytes,
    }
    if target is None:
        return row
    from tkernels.offline.compiler import compile_launch

    binary = compile_launch(launch, target.lower())
    return row | {
        "registers": binary.registers,
        "spills": binary.spill_bytes,
        "shared": binary.shared_bytes,
        "widest load": max(binary.loads, default=None),
        "widest store": max(binary.stores, default=None),
    }
