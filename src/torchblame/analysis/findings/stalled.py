"""The job has stopped making steps."""

from collections.abc import Iterator

from torchblame.analysis.findings.facts import Facts, Finding
from torchblame.analysis.stalls.results import Stall, Stalled
from torchblame.analysis.stalls.wording import details, headline, name

ID = "stalled"

_MOST_COMPARED = 16
_UNEVEN = (
    "Give every rank the same number of batches (DistributedSampler does), or put the loop inside "
    "`with model.join():`."
)
_MISMATCHED = "Make every member of a group issue the same collectives, in the same order."
_GONE = "Look in that process's log, and in its host's, for why it went."
_WORKER = "Look at what that line waits for. `DataLoader(timeout=…)` turns the wait into an error."
_OTHER = "Look at what that line waits for. If it is only slow, this goes away with the next step."
_UNKNOWN = "Look at the ranks that are not recorded here, and at the network between the hosts."


def find(facts: Facts) -> Iterator[Finding]:
    stall = facts.run.stall
    if stall is None:
        return
    left = _left_the_loop(facts, stall)
    named = left or next(iter(stall.awaited), stall.members[0])
    sentences = [headline(stall), *details(stall)]
    if left:
        sentences.insert(1, f"{name(left).capitalize()} has left the loop, and another has not.")
    file, line, _ = named.place or (None, None, None)
    fix = _UNEVEN if left else _fix(stall)
    yield Finding(" ".join(sentences), fix, file, line, rank=named.rank)


def _left_the_loop(facts: Facts, stall: Stall) -> Stalled | None:
    """An awaited rank that is past the loop in which another waits for it, or has ended well."""
    inside = [m for m in stall.members if m.role == "main" and m.wait and m.step][:_MOST_COMPARED]
    for member in [m for m in stall.awaited if m.role == "main"][:_MOST_COMPARED]:
        for other in inside:
            if member.state == "ended" and not member.error and _in_a_loop(facts, other):
                return member
            if member.state == "standing" and _is_past(facts, member, other):
                return member
    return None


def _in_a_loop(facts: Facts, member: Stalled) -> bool:
    return any(facts.loops.around(frame.file, frame.line) for frame in member.stack)


def _is_past(facts: Facts, member: Stalled, other: Stalled) -> bool:
    """Judged in the function where their stacks part."""
    for mine, theirs in zip(member.stack, other.stack, strict=False):
        if mine != theirs:
            loops = facts.loops.around(theirs.file, theirs.line)
            same_function = (mine.file, mine.function) == (theirs.file, theirs.function)
            return same_function and any(mine.line > loop.last for loop in loops)
    return False


def _fix(stall: Stall) -> str:
    if not stall.awaited:
        return _UNKNOWN
    first = stall.awaited[0]
    if stall.circular:
        return _MISMATCHED
    if first.state in ("dead", "silent", "ended"):
        return _GONE
    return _WORKER if first.role == "worker" else _OTHER
