import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path

from tkernels.offline.compiler import Target, find_target, require_compiler
from tkernels.perf.timer import local_timer
from tkernels.tuning import recipes, sweep
from tkernels.tuning.record import Record


def tune(
    ops: str | Sequence[str] = (),
    *,
    recipe: str | os.PathLike[str] | None = None,
    shapes: Sequence[Sequence[int]] = (),
    dtypes: Sequence[str] = (),
    cases: Sequence[str] = (),
    budget: float | None = None,
    out: str | os.PathLike[str] | None = None,
    target: str | None = None,
    progress: Callable[[str, int, int], None] | None = None,
) -> Record:
    """Sweep the kernels' search spaces on the current GPU, and store the winners in the user's cache.

    The work runs in other processes, so a script must call this under `if __name__ == "__main__":`.

    Args:
        ops: The ops to tune, or with a recipe, those of its ops. By default all.
        recipe: A TOML file of ops, shapes and types. By default, each op's benchmark workloads.
        shapes: In place of a recipe, and as in one. So are `dtypes` and `cases`.
        budget: Seconds to spend. A recipe's earlier sweeps go first, and within a sweep the most promising
            candidates. By default, all are tried.
        out: A folder for the record, a summary and heat maps.
        target: An architecture such as "sm_90". The candidates are then only compiled and screened, which needs
            no GPU, and nothing is stored.
        progress: Called with a stage's name, its steps done and its steps in all.

    Returns:
        What became of each candidate. `record.outcomes[i].gain` is a winner's speed-up over the heuristic.
        `record.skipped` names the work that is too large for the device.

    Raises:
        ValueError: For an unknown op, a bad recipe, no work that fits the device, or no GPU to time on.
    """
    if budget is not None and not 0 < budget < math.inf:
        raise ValueError(f"budget must be a positive number of seconds; got {budget}")
    names = [ops] if isinstance(ops, str) else ops
    lists = [[given] if isinstance(given, str) else given for given in (dtypes, cases)]
    jobs = recipes.choose_jobs(names, None if recipe is None else Path(recipe), [tuple(x) for x in shapes], *lists)
    require_compiler()
    hardware = local_timer() if target is None else find_target(target)
    if hardware is None:
        raise ValueError(
            'timing needs a GPU, and there is none. --target sm_90, or target="sm_90" in Python, '
            "screens the candidates without one"
        )
    if recipe is None and not dtypes:
        jobs = recipes.in_own_half_type(jobs, hardware if isinstance(hardware, Target) else hardware.target())
    return sweep.run(jobs, hardware, budget, None if out is None else Path(out), progress or (lambda *step: None))
