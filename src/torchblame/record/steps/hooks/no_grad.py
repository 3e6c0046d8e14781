"""Listens for the blocks that turn gradients off: `torch.no_grad` and `torch.inference_mode`."""

import functools
import re
import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, Protocol

import torch
from torch.compiler import is_dynamo_compiling

from torchblame.record.hooking.compat import never_compile
from torchblame.record.hooking.patches import Patches, hide_frame
from torchblame.record.hooking.wrapping import Guard
from torchblame.record.steps.hooks.sites import TORCH_FOLDER

_ENTER, _EXIT = torch.no_grad.__enter__.__code__, torch.no_grad.__exit__.__code__
_ROLLOUT_WORD = re.compile(r"(^|_)(rollout|env|environment|reward|episode|trajectory)s?($|_)", re.I)


class NoGradListener(Protocol):
    def gradients_off(self, frame: FrameType) -> None:
        """`frame` has the block, or is the wrapper of a decorated function."""

    def gradients_on(self) -> None: ...


def hook_no_grad(patches: Patches, listener: NoGradListener, guard: Guard) -> None:
    """We are told outside each block, so a signal's exception in our code leaves the mode right."""
    off, on = guard(listener.gradients_off), guard(listener.gradients_on)
    is_grad_enabled = torch.is_grad_enabled

    # TorchScript compiles `no_grad`'s methods from their source, so they must stay torch's.
    def wrap_setter(original: Callable[..., None]) -> Callable[..., None]:
        @never_compile
        def __init__(*args: Any, **kwargs: Any) -> None:
            caller = None if is_dynamo_compiling() else sys._getframe(1).f_code
            if caller is _ENTER and is_grad_enabled():
                off(sys._getframe(1).f_back)
            try:
                original(*args, **kwargs)
            except BaseException as error:
                hide_frame(error)
                raise
            if caller is _EXIT and is_grad_enabled():
                on()

        return functools.update_wrapper(__init__, original)

    def wrap_enter(original: Callable[[Any], None]) -> Callable[[Any], None]:
        @never_compile
        def __enter__(block: Any) -> None:
            if not is_dynamo_compiling() and is_grad_enabled() and block.mode is True:
                off(sys._getframe(1))
            original(block)

        return functools.update_wrapper(__enter__, original)

    def wrap_exit(original: Callable[..., None]) -> Callable[..., None]:
        @never_compile
        def __exit__(*args: Any) -> None:
            original(*args)
            if not is_dynamo_compiling() and is_grad_enabled():
                on()

        return functools.update_wrapper(__exit__, original)

    patches.replace(torch.set_grad_enabled, "__init__", wrap_setter)
    patches.replace(torch.inference_mode, "__enter__", wrap_enter)
    patches.replace(torch.inference_mode, "__exit__", wrap_exit)


def is_torchs_own(frame: FrameType) -> bool:
    """Such as the blocks in `load_state_dict`, but not the wrapper of a decorated function."""
    code = frame.f_code
    return code.co_filename.startswith(TORCH_FOLDER) and code.co_name != "decorate_context"


def stage_of_block(frame: FrameType, caller: FrameType) -> str:
    """Only the words that the code uses can tell a rollout from an evaluation."""
    codes: list[CodeType] = [caller.f_code]
    if frame is not caller:  # torch's wrapper
        codes += [code] if (code := _decorated_code(frame)) else []
    words = [word for code in codes for word in (code.co_name, *code.co_names, *code.co_varnames)]
    return "rollout" if any(map(_ROLLOUT_WORD.search, words)) else "validate"


def _decorated_code(wrapper: FrameType) -> CodeType | None:
    function = wrapper.f_locals.get("func")
    return function.__code__ if type(function) is type(_decorated_code) else None
