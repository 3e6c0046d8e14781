"""Decides whether a job has stalled, and whom it waits for.

Every length of time is taken on one host's clock, up to that process's last heartbeat. So skewed
clocks don't matter, and a recording reads the same later and elsewhere. The reader's clock is used
only for a process on its own host that is alive and has stopped beating.
"""

from collections.abc import Sequence
from dataclasses import replace

from torchblame.analysis.stalls.places import Stack
from torchblame.analysis.stalls.results import Place, Stall, Stalled, State, Wait
from torchblame.analysis.stalls.unfinished import Ledger
from torchblame.store.heartbeat import Heartbeat
from torchblame.store.live import Live

_SECOND_NS = 10**9
LEAST_PAUSE_NS = 12 * _SECOND_NS
# Before the first step, in the compiler, and with no stacks to show movement.
LEAST_SLOW_PAUSE_NS = 60 * _SECOND_NS
_TIMES_LONGEST_PAUSE = 2
SILENCE_NS = 8 * _SECOND_NS  # five missed heartbeats
_TRANSFERS: dict[str, Wait] = {"send": "send", "recv": "recv"}


def current_processes(processes: Sequence[Live]) -> list[Live]:
    """The latest start of each rank, less any process that only started the others."""
    ranked = [live for live in processes if live.rank is not None]
    stepping = [live for live in processes if live.meta.stepped or (live.beat and live.beat.steps)]
    by_start = sorted(
        ranked or stepping or processes,
        key=lambda live: live.meta.start_ns + live.meta.epoch_offset_ns,
    )
    latest = {live.rank or 0: live for live in by_start}
    world = by_start[-1].meta.world_size if by_start else None  # it may have shrunk at a restart
    return [latest[rank] for rank in sorted(latest) if world is None or rank < world]


def find_stall(
    processes: Sequence[Live], now_ns: int, backward: Place | None = None
) -> Stall | None:
    """`backward` is the program's call of it, for collectives that autograd's threads issue."""
    processes = current_processes(processes)
    ranks = [Rank(live, live.beat, now_ns) for live in processes if live.beat]
    if not ranks:
        return None
    witness = max(ranks, key=lambda rank: rank.since_ns or 0)
    for rank in ranks:
        rank.compare_with(witness)
    longest_ns = max((rank.beat.longest_pause_ns or 0) for rank in ranks)
    heard = [rank for rank in ranks if rank.state in ("standing", "frozen")]
    if not all(rank.has_stalled(longest_ns) for rank in heard):
        return None

    known = [live for live in processes if live.beat or live.meta.complete]
    ledger = Ledger({live.rank or 0: live.groups for live in known})
    members = [member for rank in ranks for member in rank.describe(ledger, backward)]
    members += [_ended(live) for live in known if not live.beat]
    members.sort(key=lambda member: member.rank or 0)
    circular = _mark_awaited(members)
    return Stall(
        since_ms=min(rank.since_ns or 0 for rank in heard) / 1e6,
        longest_pause_ms=longest_ns / 1e6 or None,
        started=any(rank.beat.steps for rank in ranks),
        ongoing=any(rank.is_running for rank in ranks),
        circular=circular,
        members=members,
    )


class Rank:
    """A main process that has a heartbeat."""

    def __init__(self, live: Live, beat: Heartbeat, now_ns: int) -> None:
        self.live, self.beat = live, beat
        self.loop = Stack.of(beat.loop, beat.process.stdlib)
        self.state: State = "standing"
        self.since_ns = _since_ns(beat, self.loop)
        age_ns = now_ns - beat.wall_ns
        self.is_running = (
            bool(live.alive) or min(abs(age_ns), now_ns - live.written_ns) < SILENCE_NS
        )
        if live.alive is None:  # a copy's files are new too
            self.is_running &= abs(age_ns) < LEAST_SLOW_PAUSE_NS
        elif not live.alive:
            self.is_running = False
        elif age_ns > SILENCE_NS:
            self.state = "frozen"
            self.since_ns = age_ns + ((self.since_ns or 0) if beat.steps else 0)

    def compare_with(self, witness: "Rank") -> None:
        """Notes whether it fell silent while `witness`, which has stood longest, beat on."""
        mine, theirs = self.beat, witness.beat
        lag_ns = theirs.wall_ns - mine.wall_ns
        if mine.process.host != theirs.process.host:
            if mine.steps and theirs.steps and abs(mine.steps - theirs.steps) <= 1:
                lag_ns = (witness.since_ns or 0) - (self.since_ns or 0)  # they stepped together
            else:
                lag_ns = min(lag_ns, witness.live.written_ns - self.live.written_ns)
        if lag_ns > SILENCE_NS and self.state == "standing":
            self.state = "dead" if self.live.alive is False else "silent"
            self.since_ns = (self.since_ns or 0) + lag_ns

    def has_stalled(self, longest_pause_ns: int) -> bool:
        still_ns = self.loop.still_ns
        slow = not self.beat.steps or still_ns is None or self.loop.compiles
        allowed_ns = max(
            LEAST_SLOW_PAUSE_NS if slow else LEAST_PAUSE_NS, _TIMES_LONGEST_PAUSE * longest_pause_ns
        )
        if (self.since_ns or 0) < allowed_ns:
            return False
        if self.state == "frozen" or still_ns is None:
            return True
        return still_ns >= allowed_ns and not self._is_served(allowed_ns)

    def _is_served(self, allowed_ns: int) -> bool:
        """Whether what the loop waits for is at work."""
        if self.loop.wait == "worker":
            busy = [self._worker_still_ns(worker) for worker in self._busy_workers()]
            return bool(busy) and max(busy) < allowed_ns
        others = [(stack, stack.still_ns or 0) for _, stack in self._other_threads()]
        if self.loop.wait == "backward":  # which autograd's own thread may be compiling
            return any(stack.compiles and ns < LEAST_SLOW_PAUSE_NS for stack, ns in others)
        return self.loop.wait == "thread" and any(
            stack.does_the_programs_work and stack.wait != "thread" and ns < allowed_ns
            for stack, ns in others
        )

    def _other_threads(self) -> list[tuple[int, Stack]]:
        others = (thread for thread in self.beat.threads if thread.id != self.beat.loop_thread)
        stacks = ((thread.id, Stack.of(thread, self.beat.process.stdlib)) for thread in others)
        return [(thread, stack) for thread, stack in stacks if stack.places]

    def _workers(self) -> list[Heartbeat]:
        """One that was terminated in an earlier epoch may have left its file."""
        stood_ns = self.beat.wall_ns - (_since_ns(self.beat, self.loop) or 0)
        workers = [w for w in self.live.workers if w.wall_ns > stood_ns - SILENCE_NS]
        return sorted(workers, key=lambda worker: (worker.process.worker or 0, worker.process.pid))

    def _busy_workers(self) -> list[Heartbeat]:
        """In a batch, in `worker_init_fn`, or silent."""
        return [
            worker
            for worker in self._workers()
            if worker.stage == "fetching"
            or self.beat.wall_ns - worker.wall_ns > SILENCE_NS
            or (worker.stage is None and Stack.of(worker.loop, worker.process.stdlib).wait is None)
        ]

    def _worker_still_ns(self, worker: Heartbeat) -> int:
        still_ns = Stack.of(worker.loop, worker.process.stdlib).still_ns or 0
        return still_ns + max(self.beat.wall_ns - worker.wall_ns, 0)

    def describe(self, ledger: Ledger, backward: Place | None) -> list[Stalled]:
        """The loop first. `awaited` marks what the loop waits for inside its own rank."""
        main = _member(self.beat, self.loop, self.state, self.since_ns)
        main.rank = self.live.rank
        if self.state != "standing":
            main.wait = None  # its stack is from before
        elif main.wait not in ("worker", "thread"):
            self._add_unfinished(main, ledger, backward)
        found = [main]
        for thread, stack in self._other_threads():
            # A pool's idle threads, and libraries' own, explain nothing.
            if stack.has_own_code and self.state == "standing":
                member = _member(self.beat, stack, "standing", stack.still_ns)
                name = self.beat.process.thread_names.get(thread, str(thread))
                awaited = main.wait == "thread" and (stack.still_ns or 0) >= LEAST_PAUSE_NS
                found.append(
                    replace(member, role="thread", thread=name, awaited=awaited, step=None)
                )
        busy = self._busy_workers() if main.wait == "worker" else []
        stuck = [worker for worker in busy if self._worker_still_ns(worker) >= LEAST_PAUSE_NS]
        for worker in self._workers():
            stack, lag_ns = Stack.of(worker.loop, worker.process.stdlib), 0
            if silent := self.beat.wall_ns - worker.wall_ns > SILENCE_NS:
                lag_ns = self.beat.wall_ns - worker.wall_ns
            since_ns = (_since_ns(worker, stack) or 0) + lag_ns
            member = _member(worker, stack, "silent" if silent else "standing", since_ns)
            found.append(replace(member, wait=None, awaited=worker in stuck))
        return [replace(member, rank=main.rank) for member in found]

    def _add_unfinished(self, main: Stalled, ledger: Ledger, backward: Place | None) -> None:
        first = ledger.first_unfinished(
            self.live.rank or 0, self.beat.process.stdlib, seen_waiting=main.wait == "ranks"
        )
        if first is None:
            return
        main.wait = _TRANSFERS.get(first.name or "", "collective")
        if first.place is None and first.name and main.wait == "collective":
            first = replace(first, place=main.place if self.loop.wait == "backward" else backward)
        main.unfinished = first


def _since_ns(beat: Heartbeat, loop: Stack) -> int | None:
    if beat.last_step_wall_ns is None:
        return loop.still_ns
    return beat.wall_ns - beat.last_step_wall_ns


def _member(beat: Heartbeat, stack: Stack, state: State, since_ns: int | None) -> Stalled:
    who = beat.process
    return Stalled(
        rank=who.rank,
        role=who.role,
        host=who.host,
        pid=who.pid,
        state=state,
        step=beat.steps,
        since_ms=None if since_ns is None else since_ns / 1e6,
        worker=who.worker,
        stage=beat.stage,
        place=stack.place,
        inside=stack.inside,
        stack=stack.places,
        wait=stack.wait,
    )


def _ended(live: Live) -> Stalled:
    meta = live.meta
    return Stalled(meta.rank, "main", meta.host, meta.pid, "ended", None, None, error=meta.error)


def _mark_awaited(members: list[Stalled]) -> bool:
    """Follows the waits between ranks to their ends. Returns whether they go round in a circle."""
    loops = {member.rank or 0: member for member in members if member.role == "main"}
    asked = {loop.unfinished.awaited for loop in loops.values() if loop.unfinished}
    awaited = {rank for ranks in asked for rank in ranks}
    waiting = {
        rank
        for rank, loop in loops.items()
        if loop.unfinished or (len(loops) > 1 and loop.wait in ("ranks", "backward"))
    }
    ends, circular = awaited - waiting, False
    if not ends and awaited:  # an absent rank may be in a wait that torch doesn't number
        ends = {rank for rank in awaited if not loops[rank].unfinished}
        circular = not ends
        ends = ends or _in_circles(loops, awaited)
    if not awaited:
        free = set(loops) - waiting
        running = {rank for rank in free if loops[rank].state != "ended"}
        gone = {rank for rank in running if loops[rank].state != "standing"}
        ends = gone or running or free
    inner = {m.rank or 0 for m in members if m.awaited and m.role != "main"}
    for member in members:
        if member.role == "main":
            member.awaited = (member.rank or 0) in ends - inner
        else:
            member.awaited &= (member.rank or 0) in ends
    return circular


def _in_circles(loops: dict[int, Stalled], ranks: set[int]) -> set[int]:
    """Leaves out those that only wait for a circle."""
    while True:
        asked = {first.awaited for rank in ranks if (first := loops[rank].unfinished)}
        awaited = {rank for group in asked for rank in group} & ranks
        if awaited == ranks or not awaited:
            return ranks
        ranks = awaited
