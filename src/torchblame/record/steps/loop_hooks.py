"""Connects all the hooks to a `Loop`."""

import functools
import threading
from collections.abc import Callable, Hashable
from typing import Any

from torchblame.record.hooking.compat import outside_compiler
from torchblame.record.hooking.patches import Patches
from torchblame.record.hooking.wrapping import Guard
from torchblame.record.steps.hooks.backward import hook_backward
from torchblame.record.steps.hooks.generation import hook_generation
from torchblame.record.steps.hooks.line import hook_line
from torchblame.record.steps.hooks.loaders import hook_loaders
from torchblame.record.steps.hooks.module_calls import ModuleCalls
from torchblame.record.steps.hooks.no_grad import hook_no_grad
from torchblame.record.steps.hooks.optimizers import hook_optimizers
from torchblame.record.steps.loop import Loop


class LoopHooks:
    def __init__(self, loop: Loop, guard: Guard, aside: Guard, step_at: str | None = None) -> None:
        """Both guards keep our faults from the program; `guard` also lets in one call at a time."""
        self._loop = loop
        self._guard = guard
        self._patches = patches = Patches()
        on_any_thread, on_loop_thread = _not_compiled(guard), _not_compiled(self._on_loop_thread)
        beside = _not_compiled(aside)
        hook_loaders(patches, loop, on_loop_thread, beside)
        hook_backward(patches, loop, on_any_thread)
        hook_no_grad(patches, loop, on_loop_thread)
        self._module_calls = ModuleCalls(
            loop.module_called, lambda: loop.heeds_module_calls, on_loop_thread
        )
        self._undoings = [
            patches.undo,
            self._module_calls.remove,
            hook_optimizers(patches, loop, on_any_thread),
            hook_generation(patches, loop, on_any_thread, beside),
        ]
        self.graph_replayed: Callable[[Hashable], None] = on_any_thread(loop.graph_replayed)
        if step_at:
            loop.program_marks_steps = True
            ended = on_any_thread(functools.partial(loop.end_step, "line"))
            self._undoings.append(hook_line(step_at, ended))

    def remove(self) -> None:
        while self._undoings:
            self._undoings.pop()()

    def _on_loop_thread(self, action: Callable[..., None]) -> Callable[..., None]:
        """A loader on a prefetching thread, say, does not drive the loop."""
        guarded, loop = self._guard(action), self._loop

        def call(*args: Any) -> None:
            if threading.get_ident() == loop.thread:
                guarded(*args)

        return call


def _not_compiled(guard: Guard) -> Guard:
    return lambda action: outside_compiler(guard(action))
