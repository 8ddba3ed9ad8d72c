import platform

import torch
import typer
from tabulate import tabulate

from tkernels import _settings
from tkernels._version import __version__
from tkernels.cli.inputs import refuse


def doctor() -> None:
    """Print versions, the device, the backend and the cache folder."""
    try:
        backend, check, autotune = _settings.backend(), _settings.check(), _settings.autotune()
    except ValueError as error:
        refuse(str(error))
    routes = {
        "auto": "the kernels for GPU tensors, plain torch for others" if _settings.HAS_TRITON else "plain torch",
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


def _triton_version() -> str:
    if not _settings.HAS_TRITON:
        return "not installed"
    import triton

    return str(triton.__version__)
