import platform
import subprocess

import torch
import typer
from tabulate import tabulate

from tkernels import _settings
from tkernels._triton import HAS_TRITON
from tkernels._version import __version__
from tkernels.cli.inputs import refuse
from tkernels.ops.mean.api import mean
from tkernels.perf.text import first_line


def doctor() -> None:
    """Print versions, the device, the backend and the cache folder, and launch one kernel if there is a GPU."""
    try:
        backend = _settings.backend()
        check = _settings.check()
        autotune = _settings.autotune()
    except ValueError as error:
        refuse(str(error))
    routes = {
        "auto": "the kernels for GPU tensors, plain torch for others" if HAS_TRITON else "plain torch",
        "triton": "always the kernels, interpreted for CPU tensors",
        "reference": "always plain torch",
    }
    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    facts = {
        "tkernels": __version__,
        "python": platform.python_version(),
        "torch": torch.__version__,
        "triton": _triton_version(),
        "device": ", ".join(gpus) or "CPU only, no GPU",
        "backend": f"{backend} ({routes[backend]})",
        "checks": {None: "on for CPU tensors, off on a GPU", True: "on", False: "off"}[check],
        "autotune": "at first use" if autotune else "off",
        "cache folder": str(_settings.cache_dir()),
    }
    typer.echo(tabulate(facts.items(), tablefmt="plain", disable_numparse=True))
    if gpus and HAS_TRITON:
        if fault := launch_fault(torch.device("cuda")):
            refuse(f"a kernel could not run on the GPU. {fault}", status=1)
        typer.echo("\nA kernel ran on the GPU, and gave the right answer.")


def launch_fault(device: torch.device) -> str:
    """Why a small kernel does not work on `device`, or "" if it does."""
    try:
        with _settings.configure(backend="triton", autotune=False):
            found = mean(torch.arange(4.0, device=device)).item()
    except subprocess.CalledProcessError as error:
        return (
            f"Triton builds its launcher with a C compiler, and {error.cmd[0]} failed, as printed above. "
            "It needs Python.h, which a package such as python3-dev has, and the driver's libcuda."
        )
    except Exception as error:
        return first_line(error)
    return "" if found == 1.5 else f"It gave {found} for the mean of 0, 1, 2 and 3."


def _triton_version() -> str:
    if not HAS_TRITON:
        return "not installed"
    import triton

    return str(triton.__version__)
