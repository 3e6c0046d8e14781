"""Everything in the recorder's Python that differs between versions of torch."""

import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch

P = ParamSpec("P")
T = TypeVar("T")

_eval_frame: Any = torch._C._dynamo.eval_frame


def never_compile(function: Callable[P, T]) -> Callable[P, T]:
    """Keep torch.compile from taking this function's frames for the program's."""
    if hasattr(_eval_frame, "set_code_exec_strategy"):
        action = _eval_frame._FrameAction
        strategy = _eval_frame._FrameExecStrategy(action.SKIP, action.DEFAULT)
        _eval_frame.set_code_exec_strategy(function.__code__, strategy)
    else:
        _eval_frame.skip_code(function.__code__)
    return function


def outside_compiler(function: Callable[P, T]) -> Callable[P, T]:
    """Like `torch.compiler.disable`, without the second that importing Dynamo takes."""
    set_eval_frame = _eval_frame.set_eval_frame

    @never_compile
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        compiler = set_eval_frame(None)
        try:
            return function(*args, **kwargs)
        finally:
            set_eval_frame(compiler)

    # Dynamo breaks its graph at a function with this mark, instead of tracing into it.
    call._torchdynamo_disable = True  # type: ignore[attr-defined]
    call._torchdynamo_disable_msg = None  # type: ignore[attr-defined]
    return functools.update_wrapper(call, function, updated=())


def traced_call_opens_with() -> bool:
    """Whether the function that Dynamo is inlining was called by a `with` statement."""
    try:
        tracer = sys.modules["torch._dynamo.symbolic_convert"].InstructionTranslator.current_tx()
        caller = tracer.output.current_tx.parent
        following = caller.instructions[caller.instruction_pointer :][:2]
    except (AttributeError, KeyError, TypeError):
        return False
    # Python 3.14 has COPY and LOAD_SPECIAL in place of BEFORE_WITH.
    names = [instruction.opname for instruction in following]
    return names[:1] == ["BEFORE_WITH"] or names == ["COPY", "LOAD_SPECIAL"]


# The mark of `torch.compiler.assume_constant_result`: Dynamo calls it instead of tracing it.
traced_call_opens_with._dynamo_marked_constant = True  # type: ignore[attr-defined]


class Compilation(NamedTuple):
    epoch_ns: int
    dur_ns: int
    file: str
    line: int
    function: str
    reason: str


def compilation_log() -> Any:
    """Dynamo's own bounded record of its compilations, oldest first; None before it is imported."""
    return getattr(sys.modules.get("torch._dynamo.utils"), "_compilation_metrics", None)


def read_compilation(entry: Any) -> Compilation | None:
    def field(name: str) -> Any:
        return getattr(entry, name, None)

    if field("start_time_us") and field("end_time_us"):
        start_ns = field("start_time_us") * 1000
        dur_ns = field("end_time_us") * 1000 - start_ns
    elif field("start_time") and field("entire_frame_compile_time_s"):
        start_ns = int(field("start_time") * 1e9)
        dur_ns = int(field("entire_frame_compile_time_s") * 1e9)
    else:
        return None
    reason = field("recompile_reason")
    if not reason and field("cache_size"):
        reason = "a guard failed; TORCH_LOGS=recompiles shows which"
    file, function = field("co_filename") or "", field("co_name") or ""
    return Compilation(start_ns, dur_ns, file, field("co_firstlineno") or 0, function, reason or "")
