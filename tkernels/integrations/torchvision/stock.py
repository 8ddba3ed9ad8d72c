"""Tell torchvision's own methods from those that a user has put in their place."""

import inspect
from typing import Any


def is_stock(owner: object, stock: type, method: str) -> bool:
    # Not through the bound method, whose __func__ torch.compile does not see.
    if method not in owner.__dict__ and getattr(type(owner), method, None) is getattr(stock, method):
        return True
    function: Any = getattr(getattr(owner, method, None), "__func__", None)
    # accelerate wraps a forward in autocast, which changes nothing that matters here.
    return inspect.unwrap(function) is getattr(stock, method)


def require_stock(name: str, owner: object, stock: type, method: str) -> None:
    if not is_stock(owner, stock, method):
        raise ValueError(f"{name}.{method} must be {stock.__name__}'s own; this {type(owner).__name__} has another")
