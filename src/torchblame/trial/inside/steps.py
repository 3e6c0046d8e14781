"""The recorder's way of finding steps, with no recording behind it."""

import collections
from collections.abc import Callable
from time import perf_counter_ns

from torchblame.record.device.graphs import GraphWatch
from torchblame.record.steps.finder import TRAIN
from torchblame.record.steps.loop import Loop
from torchblame.record.steps.loop_hooks import LoopHooks


class StepEnds:
    def __init__(self, step_ended: Callable[[str, bool], None], step_at: str | None) -> None:
        """`step_ended` is given the stage, and whether the step is reported late.

        Some loops are recognised only after many steps, which are then all reported at once.
        """
        self.stage: str | None = TRAIN
        self.start_ns = self._reported_ns = perf_counter_ns()
        self.closed = self.train_steps = 0
        self._step_ended = step_ended
        self._recent_ns = collections.deque([0], maxlen=2)
        self._busy = False
        hooks = LoopHooks(Loop(self), self._alone, lambda action: action, step_at)
        GraphWatch(lambda site, _launches: hooks.graph_replayed(site))

    @property
    def recent_train_ns(self) -> int:
        return min(self._recent_ns)

    def close(self, stage: str, end_ns: int, found_by: str, sound: bool = True) -> None:
        if stage == TRAIN:
            self.train_steps += 1
            self._recent_ns.append(end_ns - self.start_ns)
        self.closed += 1
        self.reopen(stage, end_ns)
        late, self._reported_ns = end_ns < self._reported_ns, perf_counter_ns()
        self._step_ended(stage, late)

    def reopen(self, stage: str | None, start_ns: int) -> None:
        self.stage, self.start_ns = stage, start_ns

    def close_unobserved(self, end_ns: int, found_by: str) -> bool:
        return False

    def may_end(self, now_ns: int) -> None: ...

    def begin_by_hand(self) -> None: ...

    def move_to(self, thread: int) -> None: ...

    def _alone(self, action: Callable[..., None]) -> Callable[..., None]:
        def call(*args: object) -> None:
            if not self._busy:
                self._busy = True
                try:
                    action(*args)
                finally:
                    self._busy = False

        return call
