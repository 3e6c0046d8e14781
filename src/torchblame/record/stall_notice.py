"""Says once on stderr that the job has stalled, when that has lasted minutes."""

import _thread
from collections.abc import Callable

from torchblame.errors import TorchblameError, say
from torchblame.record.hooking.shield import suppress
from torchblame.record.output.reader_process import read_in_child
from torchblame.record.parts import Part, PartContext, Step
from torchblame.store.heartbeat import heartbeat_path
from torchblame.store.layout import HEARTBEAT_FILE

FIRST_LOOK_NS = 120 * 10**9
# Later ranks look only in case the earlier ones can't, so they needn't all start a reader at once.
_STAGGER_NS, _MOST_STAGGERED = 5 * 10**9, 32
_NO_MORE_LOOKS = 64  # doublings
_TOLD_PREFIX = ".stall-told-"


def _on_a_thread(action: Callable[[], None]) -> None:
    with suppress(RuntimeError):
        _thread.start_new_thread(action, ())


class StallNotice(Part):
    """A child process judges, from all ranks' heartbeats. A pause that is no stall is looked at
    again each time its length doubles."""

    def __init__(
        self, context: PartContext, start: Callable[[Callable[[], None]], None] = _on_a_thread
    ) -> None:
        self._context = context
        self._start = start
        self._last_step_ns = context.clock()
        self._longest_pause_ns = self._looks = 0
        self._over = False

    def step_ended(self, step: Step) -> None:
        if step.number:  # the first one's includes start-up
            self._longest_pause_ns = max(self._longest_pause_ns, step.end_ns - self._last_step_ns)
        self._last_step_ns, self._looks = step.end_ns, 0

    def tick(self, now_ns: int) -> None:
        patience_ns = max(FIRST_LOOK_NS, 2 * self._longest_pause_ns) << self._looks
        patience_ns += _STAGGER_NS * min(self._context.meta.rank or 0, _MOST_STAGGERED)
        if now_ns - self._last_step_ns > patience_ns and not self._over:
            self._looks += 1
            if not self._only_starts_others():
                self._start(self._look)

    def close(self) -> None:
        self._over = True

    def _only_starts_others(self) -> bool:
        """Such a process may wait for any child, and must not get ours."""
        meta, folder = self._context.meta, self._context.folder
        if meta.stepped or meta.rank is not None:
            return False
        beating = folder.parent.glob(f"*/{HEARTBEAT_FILE}")
        return any(path != heartbeat_path(folder) for path in beating)

    def _look(self) -> None:
        out = self._context.folder.parent
        with suppress(TorchblameError, OSError):
            arguments = ["watch", str(out), "--stall-of", self._context.meta.id]
            # The first line tells this stall from any other, and is the same for every rank.
            name, _, sentences = read_in_child(arguments, "stalled").stdout.strip().partition("\n")
            if sentences and not self._over:
                self._looks = _NO_MORE_LOOKS
                (out / f"{_TOLD_PREFIX}{name}").touch(exist_ok=False)  # whoever makes it speaks
                say(f"warning [stalled]: {sentences} `torchblame report {out}` says more.")
