"""Triton, or where it is not installed, enough of a stand-in that every module still imports. No kernel runs then."""

from types import ModuleType, SimpleNamespace

__all__ = ["HAS_TRITON", "tl", "triton"]

try:
    import triton
    import triton.language as tl

    HAS_TRITON = True
except ImportError:
    HAS_TRITON = False
    triton = SimpleNamespace(
        __version__="0.0",
        jit=lambda function=None, **options: function or (lambda decorated: decorated),
        Config=lambda kwargs, **options: SimpleNamespace(kwargs=kwargs, **options),
    )
    tl = ModuleType("triton.language")
    # Any other name is a type that annotates a kernel's parameter.
    vars(tl).update(constexpr=lambda value: SimpleNamespace(value=value), __getattr__=lambda name: None)
