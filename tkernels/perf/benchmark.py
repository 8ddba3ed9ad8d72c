"""Run the workloads: timed on a GPU, counted without one. The two kinds of figure never share a report."""

import contextlib
import dataclasses
import inspect
import itertools
from collections.abc import Callable, Generator, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from triton.runtime.errors import InterpreterError

from tkernels._settings import configure
from tkernels.catalog.spec import BUDGETED, Arguments, Goal, Op, Sampler, Workload
from tkernels.launcher.layout import footprint
from tkernels.launcher.plan import H100, Plan, planning_for
from tkernels.offline.meter import adopting_kernels
from tkernels.perf import agreement, grad_errors, provenance, sketch
from tkernels.perf.agreement import bytes_to_check, disagreement
from tkernels.perf.compare import judge
from tkernels.perf.results import BOTH, COMPILED, EAGER, FORWARD, FUSED, OURS, Report, Result, Run
from tkernels.perf.steps import Step, launches_of, make_step, passes_of
from tkernels.perf.text import first_line
from tkernels.perf.timer import GpuTimer

# Elements. Timed sizes go from bound by the host to many times the L2. Counts settle long before that.
QUICK_TIMED, FULL_TIMED = (2**26, 2**12), (2**26, 2**12, 2**24, 2**28, 2**20, 2**22, 2**16)
QUICK_COUNTED, FULL_COUNTED = (2**12, 2**14), (2**14, 2**18)
# A plain backward(), which is each baseline at its best.
GRAD_OUTPUT = 1.0
# Above this the wall time is the device time.
LARGEST_WALL_TIMED = 2**20


class Job(NamedTuple):
    op: Op
    workload: Workload
    shape: tuple[int, ...]
    # The passes to measure. By default, all that the op has.
    passes: tuple[str, ...] = ()

    def arguments(self, device: torch.device | str, seed: int = 0) -> Arguments:
        draw = Sampler(self.workload.dtype, device, seed)
        return self.op.make(self.workload.case, draw, self.shape, self.workload.options)

    def within(self, budget: int) -> "Job":
        options = (*self.workload.options, ("memory_budget", budget))
        return self._replace(workload=self.workload._replace(options=options))


def plan_jobs(ops: Sequence[Op], timer: GpuTimer | None, quick: bool) -> list[Job]:
    timed, counted = (QUICK_TIMED, QUICK_COUNTED) if quick else (FULL_TIMED, FULL_COUNTED)
    jobs = {}
    half = timer.half_type() if timer else torch.bfloat16
    for size, op in itertools.product(timed if timer else counted, ops):
        for workload in op.workloads:
            if not timer and quick and workload.max_counted == 0:
                continue
            if workload.dtype == torch.bfloat16:
                workload = workload._replace(dtype=half)
            shape = workload.shape(size if timer else min(size, workload.max_counted or size))
            for each in [shape] if timer or quick else workload.compared or [workload.real or shape]:
                jobs[op.name, workload, each] = Job(op.with_frozen(workload.frozen), workload, each)
    return _goals_first(list(jobs.values())) if timer else list(jobs.values())


def one_for_each_goal(jobs: Sequence[Job]) -> list[Job]:
    firsts = {(job.op.name, goal): index for index, job in reversed([*enumerate(jobs)]) for goal in goals_of(job)}
    return [jobs[index] for index in sorted(set(firsts.values()))]


def _goals_first(jobs: list[Job]) -> list[Job]:
    """In case the run is cut short: one job for each timed target, then the targets' other sizes, then the rest."""
    firsts = one_for_each_goal(jobs)
    return sorted(jobs, key=lambda job: (job not in firsts, not goals_of(job)))


def goals_of(job: Job) -> list[Goal]:
    elements = job.op.elements(job.shape)
    return [goal for goal in job.op.goals if goal.case == job.workload.name and elements in goal.elements]


def identity(timer: GpuTimer | None) -> tuple[Literal["counted", "timed"], str]:
    """The kind of report that a run gives, and its GPU."""
    return ("timed", timer.gpu.name) if timer else ("counted", H100.name)


def run(jobs: Sequence[Job], timer: GpuTimer | None, earlier: Sequence[Report] = ()) -> Generator[Report, None, None]:
    """Time the jobs on `timer`, or count them if there is none. After each, yield the report so far.

    A result of an `earlier` report is taken over if its GPU, code, versions and configurations' sources are today's.
    """
    ops = list({job.op.name: job.op for job in jobs}.values())
    versions = provenance.benchmark_versions()
    alike = [old for old in earlier if (old.kind, old.gpu, old.versions) == (*identity(timer), versions)]
    known = [result for old in alike for result in old.results]
    with (
        configure(backend="triton", check=False, autotune=False),
        timer.session() if timer else contextlib.nullcontext(),
    ):
        blanks = [blank_result(job, timer) for job in jobs]
        found = [next((x for x in known if dataclasses.replace(x, runs=[]) == blank), None) for blank in blanks]
        results = list(filter(None, found))
        peaks = timer.peaks() if timer else None

        def so_far() -> Report:
            report = Report(*identity(timer), versions, provenance.commit(), peaks, [], len(jobs), [*results])
            return dataclasses.replace(report, verdicts=judge(ops, report))

        if results:
            yield so_far()
        for job, blank, old in zip(jobs, blanks, found, strict=True):
            if old is None:
                results.append(_measure(job, blank, timer))
                yield so_far()


def blank_result(job: Job, timer: GpuTimer | None) -> Result:
    """All that is known of a job before it runs."""
    op, workload, shape, _ = job
    meta = job.arguments("meta")
    with planning_for(timer.gpu if timer else H100), configure(backend="triton", check=False, autotune=False):
        sources = sorted({_source(launch.plan) for _, launch in launches_of(op, meta)})
        floors = _floors(op, meta, workload.frozen)
    dtype = str(workload.dtype).removeprefix("torch.")
    result = Result(op.name, workload.name, dtype, shape, floors, op.flops(meta), sources, [], op.elements(shape))
    return dataclasses.replace(result, error_shape=grad_errors.small_shape(shape) if _is_compared(job) else None)


def _is_compared(job: Job) -> bool:
    return job.shape in job.workload.compared


def _source(plan: Plan) -> str:
    return f"{plan.source} (nearest entry)" if plan.borrowed else plan.source


def fits(job: Job, timer: GpuTimer) -> bool:
    minimum = min_traffic(job.op, job.arguments("meta"), job.workload.frozen)
    return bytes_to_check(minimum, job.workload.dtype) <= timer.free_bytes()


def _measure(job: Job, blank: Result, timer: GpuTimer | None) -> Result:
    op = job.op
    shape = job.shape
    result = dataclasses.replace(blank, runs=[])
    too_large = Run(OURS, FORWARD, "out of memory", "skipped: too large to check on this device")
    if timer and not fits(job, timer):
        return dataclasses.replace(result, runs=[too_large])
    checked = job
    device = timer.device if timer else torch.device("cpu")
    if not timer and op.elements(shape) > sketch.MAX_INTERPRETED:
        checked = job._replace(shape=sketch.small_shape(op, shape))
        result = dataclasses.replace(result, few_rows=checked.shape)
    try:
        with configure(backend="reference"):
            passes = BOTH if op.differentiable else FORWARD
            expected = make_step(op, op.function, passes, checked.arguments(device), GRAD_OUTPUT)()
    except torch.OutOfMemoryError:
        return dataclasses.replace(result, runs=[too_large])
    for name, load in _implementations(job, timer).items():
        for passes in job.passes or passes_of(op):
            # At a real shape, only a step of training is counted.
            if (passes != FUSED or name == OURS) and (checked is job or passes != FORWARD or not op.differentiable):
                with adopting_kernels() if device.type == "cpu" else contextlib.nullcontext():
                    result.runs.append(_attempt(Run(name, passes), load, expected, job, checked, timer))
    for title, budget in op.budgets.items() if BOTH in (job.passes or passes_of(op)) else ():
        within = job.within(budget)
        few = within if checked is job else checked.within(budget)
        result.runs.append(
            _attempt(Run(f"{BUDGETED} {title}", BOTH), lambda: op.function, expected, within, few, timer)
        )
    return result


def min_traffic(op: Op, arguments: Arguments, frozen: Sequence[str]) -> int:
    return op.min_traffic(arguments) - sum(footprint(arguments[name]) for name in set(frozen))


def _floors(op: Op, meta: Arguments, frozen: Sequence[str]) -> dict[str, int]:
    """A fused call here gets a number for its `grad_output`, and a forward has no gradients at all."""
    whole = min_traffic(op, meta, frozen)
    if not op.differentiable:
        return {FORWARD: whole}
    value = op.function(**meta)
    fused = whole - (footprint(value) if value.ndim else 0)
    return {FORWARD: fused - sum(footprint(meta[name]) for name in op.differentiable), BOTH: whole, FUSED: fused}


def _implementations(job: Job, timer: GpuTimer | None) -> dict[str, Callable[[], Callable[..., Any]]]:
    op = job.op
    loaders = {OURS: lambda: op.function, EAGER: lambda: op.eager, **op.baselines}
    if timer:
        # Each size gets code of its own, which is torch.compile at its best.
        torch.compiler.reset()
        loaders[COMPILED] = lambda: _compiled(job, timer)
    return loaders


def _compiled(job: Job, timer: GpuTimer) -> Callable[..., Any]:
    if job.workload.dtype == torch.bfloat16 and not timer.target().has_bfloat16:
        raise NotImplementedError("it would leave bfloat16 uncompiled on this GPU")
    return torch.compile(job.op.eager, dynamic=False, backend=timer.compiler)


def _attempt(
    run: Run,
    load: Callable[[], Callable[..., Any]],
    expected: Sequence[Tensor],
    job: Job,
    checked: Job,
    timer: GpuTimer | None,
) -> Run:
    """Check one implementation and then measure it. Whatever stops it is its result."""
    try:
        # A baseline may overwrite its arguments, so each gets its own.
        function = load()
        arguments = checked.arguments(timer.device if timer else "cpu")
        if missing := _options_missing(function, arguments):
            return dataclasses.replace(run, status="unsupported", note=missing)
        step = make_step(job.op, function, run.passes, arguments, GRAD_OUTPUT)
        with (
            planning_for(H100 if checked is job else sketch.SMALL_GPU),
            contextlib.nullcontext() if timer else sketch.metering() as few,
        ):
            actual = step()
        baseline_dtype = None if run.implementation == OURS else job.workload.dtype
        is_checked = run.implementation not in job.op.unchecked
        if is_checked and (fault := disagreement(actual, expected[: len(actual)], baseline_dtype)):
            return dataclasses.replace(run, status="differs", note=fault)
        del actual
        has_errors = is_checked and run.passes == BOTH and _is_compared(job)
        measured = dataclasses.replace(run, grad_errors=_grad_errors(function, job, timer) if has_errors else None)
        if timer:
            if run.is_ours and (fault := _replay_fault(run, function, job, timer)):
                return dataclasses.replace(run, status="differs", note=fault)
            return _timed(measured, step, job, timer)
        assert few is not None
        whole = few if checked is job else _meter_whole(run, function, job)
        scale = None if job.op.schedule else job.op.elements(job.shape) / job.op.elements(checked.shape)
        return dataclasses.replace(measured, counts=sketch.counts(whole, few, scale), peak_bytes=whole.meter.peak_bytes)
    except ImportError as error:
        return dataclasses.replace(run, status="absent", note=first_line(error))
    except NotImplementedError as error:
        status: Literal["failed", "unsupported"] = "failed" if run.implementation == OURS else "unsupported"
        return dataclasses.replace(run, status=status, note=first_line(error))
    except torch.OutOfMemoryError:
        return dataclasses.replace(run, status="out of memory")
    except Exception as error:
        if isinstance(error, InterpreterError) and not run.is_ours:
            return dataclasses.replace(run, status="unsupported", note="by Triton's interpreter; a GPU may run it")
        return dataclasses.replace(run, status="failed", note=first_line(error))


def _grad_errors(function: Callable[..., Any], job: Job, timer: GpuTimer | None) -> dict[str, dict[str, float]]:
    arguments = job._replace(shape=grad_errors.small_shape(job.shape)).arguments(timer.device if timer else "cpu")
    return grad_errors.measure(job.op, function, arguments)


def _replay_fault(run: Run, function: Callable[..., Any], job: Job, timer: GpuTimer) -> str:
    """What is timed is a repeated call, so that must be right too."""
    calls = agreement.first_and_third(
        lambda arguments: make_step(job.op, function, run.passes, arguments, GRAD_OUTPUT),
        lambda seed: job.arguments(timer.device, seed),
        timer,
    )
    return agreement.difference(*calls)


def _options_missing(function: Callable[..., Any], arguments: Arguments) -> str:
    try:
        inspect.signature(function).bind_partial(**arguments)
    except TypeError as error:
        return first_line(error)
    return ""


def _meter_whole(run: Run, function: Callable[..., Any], job: Job) -> sketch.Metered:
    # A baseline that goes image by image has shapes that depend on the data.
    device = "cpu" if "per image" in job.op.traits and run.implementation != OURS else "meta"
    return sketch.meter_whole(lambda: make_step(job.op, function, run.passes, job.arguments(device), GRAD_OUTPUT))


def _timed(run: Run, step: Step, job: Job, timer: GpuTimer) -> Run:
    peak_bytes = timer.peak_bytes(step)
    wall_us = timer.wall_us(step) if job.op.elements(job.shape) <= LARGEST_WALL_TIMED else None
    if timer.syncs(step):
        note = "waits for the device, so was timed without a graph"
        device_us = timer.device_us(step)
    else:
        note = ""
        device_us = timer.device_us(timer.capture(step)[0])
    return dataclasses.replace(run, note=note, peak_bytes=peak_bytes, device_us=device_us, wall_us=wall_us)
