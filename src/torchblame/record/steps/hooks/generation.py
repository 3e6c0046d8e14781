"""Listens to Transformers' `generate`, if the program imports it."""

import sys
import threading
from collections.abc import Callable
from time import perf_counter_ns
from types import CodeType, FrameType
from typing import Any, Protocol

import torch

from torchblame.record.hooking.compat import never_compile
from torchblame.record.hooking.import_watch import after_import
from torchblame.record.hooking.patches import Patches
from torchblame.record.hooking.wrapping import RAISED, Guard, between
from torchblame.record.program.objects import attributes, is_a, tensor_property

_MODULE = "transformers.generation.utils"


class GenerationListener(Protocol):
    def request_began(self, now_ns: int) -> None: ...

    def token_made(self, now_ns: int) -> None: ...

    def request_ended(self, now_ns: int, size: tuple[int, int, int] | None) -> None:
        """`size`: the sequences, and each one's prompt and new tokens. None if it is not known."""


def hook_generation(
    patches: Patches, listener: GenerationListener, guard: Guard, aside: Guard
) -> Callable[[], None]:
    """Returns the undoing of what is no patch."""
    request = _Request()

    def before(_args: object, _kwargs: object) -> None:
        if _generate_calls() == 1:  # an assistant model generates inside
            request.prompt_tokens = None
            listener.request_began(perf_counter_ns())

    def after_token(args: tuple[Any, ...], _result: object) -> None:
        now_ns = perf_counter_ns()
        if _generate_calls() == 1:
            if request.prompt_tokens is None and (shape := _shape(args[1:2])):
                request.prompt_tokens = shape[-1] - 1
            listener.token_made(now_ns)

    def after(_args: object, result: object) -> None:
        if _generate_calls() == 1:
            now_ns, prompt, size = perf_counter_ns(), request.prompt_tokens, None
            shape = _shape([result, attributes(result).get("sequences")])
            if result is not RAISED and prompt is not None and len(shape) == 2:
                size = shape[0], prompt, shape[1] - prompt
            listener.request_ended(now_ns, size)

    def patch() -> None:
        names = vars(sys.modules[_MODULE])
        if "GenerationMixin" in names and "StoppingCriteriaList" in names:
            patches.replace(names["GenerationMixin"], "generate", wrap_generate)
            # It is asked once for each new token, whichever way tokens are chosen.
            criteria = names["StoppingCriteriaList"]
            patches.replace(criteria, "__call__", between(None, guard(after_token)))

    def wrap_generate(original: Callable[..., Any]) -> Callable[..., Any]:
        wrapper = between(guard(before), guard(after))(original)
        wrapper.__code__ = _Request.code = wrapper.__code__.replace(co_name="generate")
        return never_compile(wrapper)

    return after_import(_MODULE, aside(patch))


class _Request(threading.local):
    code: CodeType | None = None  # of our `generate`
    prompt_tokens: int | None = None


def _generate_calls() -> int:
    """Counted on the stack, which no exception can put out of step."""
    frame: FrameType | None = sys._getframe()
    calls = 0
    while frame:
        calls += frame.f_code is _Request.code
        frame = frame.f_back
    return calls


def _shape(candidates: Any) -> tuple[int, ...]:
    tensors = (item for item in candidates if is_a(item, torch.Tensor))
    return next((tuple(tensor_property(tensor, "shape")) for tensor in tensors), ())
