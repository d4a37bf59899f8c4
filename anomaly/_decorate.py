"""Lets a context manager serve as a decorator of functions, generators and coroutines."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

from . import _torch

F = TypeVar("F", bound=Callable[..., Any])


def decorate(function: F, context: Callable[[], Any]) -> F:
    if not inspect.iscoroutinefunction(function):
        return _torch.decorated(function, context)

    @wraps(function)
    async def in_context(*args: Any, **kwargs: Any) -> Any:
        with context():
            return await function(*args, **kwargs)

    return cast(F, in_context)
