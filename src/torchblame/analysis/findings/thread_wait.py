"""The loop waits on a future or a queue for another thread's work."""

from collections.abc import Iterator

from torchblame.analysis.findings.facts import Facts, Finding
from torchblame.analysis.model.wording import duration, place
from torchblame.analysis.replay.changes import IN_THREADS, ON_LOOP, PYTHON, Change, on_line
from torchblame.analysis.waits.threads import longest_thread_wait

ID = "thread-wait"

_LEAST_MS = 2.0
_WORK_FIX = (
    "Make this line faster, share it among more threads or processes, or start it a step ahead so "
    "that it overlaps the loop's own work."
)
_UNSEEN_FIX = "Start that work a step ahead, or share it among more processes."


def find(facts: Facts) -> Iterator[Finding]:
    wait = longest_thread_wait(facts.run)
    if wait is None:
        return
    wait_ms = facts.per_step(wait.ms)
    if not facts.matters(wait_ms, least_ms=_LEAST_MS):
        return
    # What no thread's work explains of the wait stays on its line.
    changes: tuple[Change, ...]
    changes = (Change(ON_LOOP & PYTHON & on_line(wait.file, wait.line), less_ms=wait_ms),)
    changes += (Change(IN_THREADS),) * bool(wait.work)
    saving_ms = min(facts.saving(*changes), wait_ms)  # other lines may wait for threads too
    if not facts.matters(saving_ms, least_ms=_LEAST_MS):
        return
    evidence = f"The loop waits {duration(wait_ms)} a step at {place(wait.file, wait.line)} for"
    if work := wait.work:
        evidence += (
            f" thread {work.thread}, and this line takes {duration(facts.per_step(work.ms))} a "
            "step outside the loop's thread."
        )
        yield Finding(
            evidence, _WORK_FIX, work.file, work.line, saving_ms=saving_ms, changes=changes
        )
    else:
        evidence += " work that none of this process's threads does, such as another process's."
        yield Finding(
            evidence, _UNSEEN_FIX, wait.file, wait.line, saving_ms=saving_ms, changes=changes
        )
