from typing import TYPE_CHECKING, Annotated, Any

import typer
from tabulate import tabulate

from tkernels._settings import configure
from tkernels.catalog import OPS
from tkernels.catalog.spec import DTYPES, Arguments, Op, Sampler, dtype_name
from tkernels.cli.inputs import SHAPE_HELP, choose, parse_bytes, parse_shape, refuse, refusing, require_triton

if TYPE_CHECKING:
    from tkernels.launcher.kernel import Launch


def explain(
    op_name: Annotated[str, typer.Argument(metavar="OP")],
    shape: Annotated[str, typer.Option(metavar="SIZES", help=SHAPE_HELP)],
    dtype: Annotated[str, typer.Option(metavar="TYPE", help=", ".join(DTYPES))] = "float32",
    case: Annotated[
        str | None, typer.Option(metavar="NAME", help="One of the op's cases. Default: the plainest.")
    ] = None,
    target: Annotated[
        str | None, typer.Option(metavar="ARCH", help="Also compile for this GPU, such as sm_90.")
    ] = None,
    memory_budget: Annotated[
        str | None, typer.Option(metavar="BYTES", help="For an op on a head, such as 1GB.")
    ] = None,
    frozen: Annotated[list[str] | None, typer.Option(metavar="ARGUMENT", help="One that gets no gradient.")] = None,
) -> None:
    """Print each launch of a call: its grid, its configuration and where that came from, and its bytes."""
    op = choose("op", op_name, OPS)
    sizes = parse_shape(shape)
    kind = choose("dtype", dtype_name(dtype), DTYPES)
    case = choose("case", case or next(iter(op.cases)), {name: name for name in op.cases})
    if memory_budget is not None and op.schedule is None:
        refuse(f"{op.name} takes no --memory-budget")
    frozen = [choose("argument", name, {x: x for x in op.differentiable}) for name in frozen or ()]
    op = op.with_frozen(frozen)
    require_triton()
    from tkernels.launcher.plan import H100, planning_for
    from tkernels.perf.benchmark import min_traffic
    from tkernels.perf.steps import launches_of
    from tkernels.perf.timer import local_timer

    gpu = timer.gpu if (timer := local_timer()) else H100
    with refusing(), planning_for(gpu):
        op.require_shape("--shape", sizes)
        arguments = op.cases[case].make(Sampler(kind, "meta"), sizes)
        if memory_budget is not None:
            arguments["memory_budget"] = parse_bytes("--memory-budget", memory_budget)
        rows = [{"pass": name, **_describe(launch, target)} for name, launch in launches_of(op, arguments)]
        plan = op.schedule and f"{op.schedule(arguments, op.differentiable)}\n{_memory(op, arguments)}"
    typer.echo(f"{op.name}: {case}, {dtype_name(kind)} {list(sizes)}, planned for {gpu.name}")
    typer.echo(f"{op.describe_shape(sizes)}\n")
    if plan:
        typer.echo(f"{plan}\n")
        rows = _grouped(rows)
    typer.echo(tabulate(rows, "keys", intfmt=",") if rows else "No kernel is launched.")
    typer.echo("\nA launch's bytes count each element once, even if it is read again or overwritten.")
    typer.echo(f"Minimum: {min_traffic(op, arguments, frozen):,} bytes are the least that any implementation can move.")


def _memory(op: Op, arguments: Arguments) -> str:
    from tkernels.offline.meter import Meter
    from tkernels.perf.results import BOTH, FORWARD
    from tkernels.perf.steps import make_step

    with configure(backend="triton", check=False, autotune=False):
        step = make_step(op, op.function, BOTH if op.differentiable else FORWARD, arguments, 1.0)
        with Meter() as meter:
            step()
    grads = sum(arguments[name].nbytes for name in op.differentiable)
    return f"Counted peak: {meter.peak_bytes:,} bytes beyond the inputs, of which {grads:,} are the gradients."


def _grouped(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """A head takes hundreds of launches. Those that differ only in size share a line, which shows the largest."""
    groups: dict[tuple[Any, ...], list[dict[str, Any]]] = {}
    for row in rows:
        groups.setdefault(tuple(value for name, value in row.items() if name not in ("grid", "bytes")), []).append(row)
    return [
        max(group, key=lambda row: row["bytes"]) | {"times": len(group), "all bytes": sum(x["bytes"] for x in group)}
        for group in groups.values()
    ]


def _describe(launch: "Launch", target: str | None) -> dict[str, object]:
    config = launch.plan.config
    settings = {**config.kwargs, "num_warps": config.num_warps}
    row: dict[str, object] = {
        "kernel": launch.kernel.name,
        "grid": str(launch.plan.grid),
        "configuration": " ".join(f"{name}={value}" for name, value in settings.items()),
        "source": launch.plan.origin,
        "bytes": launch.min_bytes,
    }
    if target is None:
        return row
    from tkernels.offline.compiler import compile_launch

    binary = compile_launch(launch, target)
    return row | {
        "registers": binary.registers,
        "spills": binary.spill_bytes,
        "shared": binary.shared_bytes,
        "widest load": max(binary.loads, default=None),
        "widest store": max(binary.stores, default=None),
    }
