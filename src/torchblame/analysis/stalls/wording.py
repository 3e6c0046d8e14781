"""A stall in sentences. They state facts, since a slow upload looks just like a hang."""

from collections import defaultdict
from collections.abc import Sequence

from torchblame.analysis.model.wording import amount, listed, place
from torchblame.analysis.stalls.results import Place, Stall, Stalled, Unfinished

_MOST_SENTENCES = 3
_STATES = {
    "silent": "stopped sending its heartbeat: it was killed or frozen, or its host is cut off",
    "frozen": "is alive but has no heartbeat: it is suspended, or a thread holds the GIL",
    "dead": "has died",
}
_WAITS = {
    "worker": "for a DataLoader worker",
    "thread": "for another thread or process",
    "ranks": "for other ranks",
}


def span(ms: float) -> str:
    seconds = ms / 1000
    if seconds < 120:
        return f"{seconds:.0f} s" if seconds >= 10 else f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def name(member: Stalled) -> str:
    of_rank = "" if member.rank is None else f" of rank {member.rank}"
    if member.role == "worker":
        number = f"with pid {member.pid}" if member.worker is None else member.worker
        return f"DataLoader worker {number}{of_rank}"
    if member.role == "thread":
        return f"thread {member.thread}{of_rank}"
    return "the loop" if member.rank is None else f"rank {member.rank}"


def headline(stall: Stall) -> str:
    """The verdict: how long, and who holds the job up where."""
    length = span(stall.since_ms)
    silence = (
        f"No step for {length}" if stall.started else f"No step yet and no movement for {length}"
    )
    if not stall.ongoing:
        silence = f"{silence} when the job was last seen"
    awaited = stall.awaited
    if stall.circular:
        return f"{silence}: {_ranks([m.rank or 0 for m in awaited])} wait for each other."
    if not awaited:
        unseen = {r for m in stall.members if m.unfinished for r in m.unfinished.unseen}
        outside = f": the others may wait for {_ranks(sorted(unseen))}, not in this recording"
        return f"{silence}{outside * bool(unseen)}."
    first = awaited[0]
    alike = [member for member in awaited if _condition(member) == _condition(first)]
    if len(alike) > 1:
        return f"{silence}: {_subject(alike)} {_condition(first, several=True)}."
    waiters = [m for m in stall.members if m.role == "main" and not m.awaited and m.wait]
    if not waiters:
        return f"{silence}: {name(first)} {_condition(first)}."
    verb = "waits" if len(waiters) == 1 else "wait"
    return f"{silence}: {_subject(waiters)} {verb} for {name(first)}, which {_condition(first)}."


def details(stall: Stall) -> list[str]:
    """Where the ranks are that the headline doesn't place, with those in one state together."""
    alike: dict[str, list[Stalled]] = defaultdict(list)
    for member in sorted(stall.members, key=lambda member: not member.awaited):
        is_placed = stall.awaited == [member] and not stall.circular
        if (member.role == "main" or member.awaited) and not is_placed:
            alike[_condition(member)].append(member)
    sentences = []
    for members in list(alike.values())[:_MOST_SENTENCES]:
        first, subject = members[0], _subject(members)
        sentence = f"{subject[0].upper()}{subject[1:]} {_condition(first, len(members) > 1)}"
        if first.unfinished:
            sentence += f": {unfinished(first.unfinished, first.place)}"
        sentences.append(f"{sentence}.")
    if stall.longest_pause_ms and stall.longest_pause_ms >= 1000:
        sentences.append(f"The longest pause so far was {span(stall.longest_pause_ms)}.")
    return sentences


def unfinished(call: Unfinished, waiting_at: Place | None = None) -> str:
    """`waiting_at` needn't be said again."""
    what = f"{call.name or 'collective'} #{call.sequence} of group {call.group}"
    facts = [amount(call.bytes)] if call.bytes else []
    if call.place and call.place != waiting_at:
        facts.append(f"issued at {place(call.place.file, call.place.line)}")
    what += f" ({', '.join(facts)})" * bool(facts)
    reasons = []
    if call.absent:
        deed = {"send": "received", "recv": "sent"}.get(call.name or "", "joined")
        reasons.append(f"{_ranks(call.absent)} never {deed} it")
    if call.differing:
        reasons.append(f"{_ranks(call.differing)} issued a different one in its place")
    if not reasons:
        unseen = f"nothing is known of {_ranks(call.unseen)}" if call.unseen else ""
        reasons.append(unseen or "every member has joined it")
    return f"{what} has not finished; {' and '.join(reasons)}"


def doing(member: Stalled) -> str:
    """For a table's cell."""
    if member.state != "standing":
        return {"ended": "ended", "dead": "died"}.get(member.state, "no heartbeat")
    if call := member.unfinished:
        awaited = f", for {_ranks(call.awaited)}" if call.awaited else ""
        return f"in {call.name or 'collective'} #{call.sequence}{awaited}"
    if member.role == "worker" and member.stage == "waiting":
        return "idle"
    if member.wait in _WAITS:
        return f"waits {_WAITS[member.wait]}"
    if member.wait == "backward":
        return "in backward"
    return f"in {member.inside.function}" if member.inside else ""


def _condition(member: Stalled, several: bool = False) -> str:
    at = f" at {place(member.place.file, member.place.line)}" if member.place else ""
    if member.state == "ended":
        error = f" with {member.error.partition(':')[0][:80]}" if member.error else ""
        return f"{'have' if several else 'has'} ended{error}"
    if member.state != "standing":
        state = _STATES[member.state]
        if several:
            state = "have died" if member.state == "dead" else "have no heartbeat"
        return f"{state}{f' (last seen{at})' * bool(at)}"
    after = ""
    if member.role == "main" and member.step:
        after = f" after {member.step:,} step{'s' * (member.step > 1)}"
    if member.stack and member.stack[-1].function == "_engine_run_backward":
        after = f", in the backward of step {(member.step or 0) + 1:,}"
    if member.unfinished or member.wait in _WAITS:
        cause = "" if member.unfinished else f" {_WAITS[member.wait or '']}"
        return f"{'wait' if several else 'waits'}{cause}{at}{after}"
    return f"{'stand' if several else 'stands'} still{at}{after}"


def _subject(members: Sequence[Stalled]) -> str:
    if len(members) > 1 and all(member.role == "main" for member in members):
        return _ranks([member.rank or 0 for member in members])
    return listed([name(member) for member in members], most=2)


def _ranks(ranks: Sequence[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {listed(ranks)}"
