"""A thread has one profiler slot and a process one Kineto. The program's profiler comes first."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from torch.autograd import profiler

from torchblame.record.device.kineto import control
from torchblame.record.hooking.compat import outside_compiler
from torchblame.record.hooking.patches import Patches, hide_frame


class Rivals:
    def __init__(self, make_way: Callable[[], None]) -> None:
        """`make_way` is called on the thread of the program's profiler, just before it starts."""
        self.active = False
        self._make_way = outside_compiler(make_way)
        self._patches = Patches()
        self._patches.replace(profiler, "_prepare_profiler", self._starting)
        self._patches.replace(profiler, "_enable_profiler", self._starting_prepared)
        self._patches.replace(profiler, "_disable_profiler", self._stopping)
        if legacy := sys.modules.get("torch.autograd.profiler_legacy"):
            self._patches.replace(legacy, "_enable_profiler_legacy", self._starting)
            self._patches.replace(legacy, "_disable_profiler_legacy", self._stopping)

    def remove(self) -> None:
        self._patches.undo()
        self._make_way = lambda: None

    def _starting(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def start(*args: Any, **kwargs: Any) -> Any:
            was_active, self.active = self.active, True
            self._make_way()
            try:
                return original(*args, **kwargs)
            except BaseException as error:
                self.active = was_active
                hide_frame(error)
                raise

        return start

    def _starting_prepared(self, original: Callable[..., Any]) -> Callable[..., Any]:
        """One that was warming up when we began showed no sign, and we may have undone that."""
        start = self._starting(original)

        @functools.wraps(original)
        def enable(config: Any, activities: Any, *args: Any, **kwargs: Any) -> Any:
            try:
                if not self.active and control.has_started_kineto:
                    profiler._prepare_profiler(config, activities)  # type: ignore[attr-defined]
                return start(config, activities, *args, **kwargs)
            except BaseException as error:
                hide_frame(error)
                raise

        return enable

    def _stopping(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def stop(*args: Any, **kwargs: Any) -> Any:
            try:
                return original(*args, **kwargs)
            except BaseException as error:
                hide_frame(error)
                raise
            finally:
                self.active = False

        return stop
