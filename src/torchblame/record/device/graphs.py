"""Sees CUDA graphs being captured and replayed."""

import functools
import os
import sys
import threading
from collections.abc import Callable, Hashable
from time import perf_counter_ns
from typing import Any

import torch

from torchblame.record.device.devices import cuda_is_awake, has_context
from torchblame.record.hooking.compat import never_compile, outside_compiler
from torchblame.record.hooking.patches import Patches, hide_frame

Method = Callable[..., Any]

# Capturing a launch takes the host about this long, which tells a graph's size.
_CAPTURED_LAUNCH_NS = 10_000
_LAUNCHES_IF_UNKNOWN = 1000  # for one that is older than the recording

# A query of an event, from any thread, spoils a capture. While this is held, none begins.
no_new_capture = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=no_new_capture._at_fork_reinit)  # type: ignore[attr-defined]
_capturing_since_ns: dict[int, int] = {}  # by the graph's address


def is_capturing() -> bool:
    """On any thread through torch, or on this one by other means."""
    if _capturing_since_ns:
        return True
    if not cuda_is_awake() or not has_context(torch._C._cuda_getDevice()):
        return False
    return bool(torch._C._cuda_isCurrentStreamCapturing())


def is_capturing_through_torch() -> bool:
    """Makes no call into CUDA, so it suits a thread of ours."""
    return bool(_capturing_since_ns)


class GraphWatch:
    def __init__(self, on_replay: Callable[[Hashable, int], None]) -> None:
        """`on_replay` gets the graph with its calling line, and roughly its number of launches."""
        self._on_replay = outside_compiler(on_replay)
        self._launches: dict[int, int] = {}  # by the graph's address
        self._patches = patches = Patches()
        if torch.cuda._is_compiled():
            graph = torch.cuda.CUDAGraph
            patches.replace(graph, "capture_begin", self._wrap_begin)
            patches.replace(graph, "replay", self._wrap_replay)
            # Newer versions of torch end a capture in two parts, which a program may call itself.
            ending = "capture_end_pre" if hasattr(graph, "capture_end_pre") else "capture_end"
            patches.replace(graph, ending, self._wrap_end)

    def remove(self) -> None:
        self._patches.undo()
        _capturing_since_ns.clear()

    def _wrap_begin(self, original: Method) -> Method:
        @never_compile
        def capture_begin(graph: object, *args: Any, **kwargs: Any) -> Any:
            with no_new_capture:
                _capturing_since_ns[id(graph)] = perf_counter_ns()
            try:
                return original(graph, *args, **kwargs)
            except BaseException as error:
                _capturing_since_ns.pop(id(graph), None)
                hide_frame(error)
                raise

        return functools.update_wrapper(capture_begin, original)

    def _wrap_end(self, original: Method) -> Method:
        @never_compile
        def capture_end(graph: object, *args: Any, **kwargs: Any) -> Any:
            try:
                return original(graph, *args, **kwargs)
            except BaseException as error:
                hide_frame(error)
                raise
            finally:
                if since_ns := _capturing_since_ns.pop(id(graph), None):
                    length_ns = perf_counter_ns() - since_ns
                    self._launches[id(graph)] = 1 + length_ns // _CAPTURED_LAUNCH_NS

        return functools.update_wrapper(capture_end, original)

    def _wrap_replay(self, original: Method) -> Method:
        @never_compile
        def replay(graph: object, *args: Any, **kwargs: Any) -> Any:
            try:
                result = original(graph, *args, **kwargs)
            except BaseException as error:
                hide_frame(error)
                raise
            caller = sys._getframe().f_back or sys._getframe()
            site = id(graph), id(caller.f_code), caller.f_lineno
            del caller
            self._on_replay(site, self._launches.get(id(graph), _LAUNCHES_IF_UNKNOWN))
            return result

        return functools.update_wrapper(replay, original)
