"""Runs our code before and after one of torch's functions, leaving the call itself as it is."""

import functools
from collections.abc import Callable
from typing import Any

from torch.compiler import is_dynamo_compiling

from torchblame.record.hooking.compat import never_compile
from torchblame.record.hooking.patches import hide_frame

Function = Callable[..., Any]
# Makes a function of ours safe to call on the program's threads, as `Session.guarded` does.
Guard = Callable[[Callable[..., None]], Callable[..., None]]

RAISED = object()

never_compile(hide_frame)


def between(before: Function | None, after: Function) -> Callable[[Function], Function]:
    """For `Patches.replace`. Calls `before(args, kwargs)`, and `after(args, result or RAISED)`."""

    def wrap(original: Function) -> Function:
        @never_compile
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling():
                return original(*args, **kwargs)
            if before:
                before(args, kwargs)
            try:
                result = original(*args, **kwargs)
            except BaseException as error:
                after(args, RAISED)
                hide_frame(error)
                raise
            after(args, result)
            return result

        return functools.update_wrapper(wrapper, original)

    return wrap
