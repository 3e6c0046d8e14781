"""Compares the ranks' sequence numbers, to find what each is left waiting in."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from torchblame.analysis.stalls.places import Stack
from torchblame.analysis.stalls.results import Unfinished
from torchblame.store.group_state import Call, Group, GroupState, Transfers

# In the others, each member's input may have a size of its own.
_EQUAL_SIZES = ("allreduce", "broadcast")


class Ledger:
    """`states` has every recorded rank; None for one that has left no state."""

    def __init__(self, states: Mapping[int, GroupState | None]) -> None:
        self._states = states
        self._views: dict[tuple[str, str], dict[int, Group]] = defaultdict(dict)
        for rank, state in states.items():
            for group in state.groups if state else ():
                self._views[group.name, group.backend][rank] = group
        self._compared: dict[tuple[object, ...], tuple[tuple[int, ...], ...]] = {}

    def first_unfinished(self, rank: int, stdlib: str, seen_waiting: bool) -> Unfinished | None:
        """One that lacks a member comes before one that is only queued behind another."""
        state = self._states.get(rank)
        if not state or not state.at_rest:
            return None
        found = [
            one
            for group in state.groups
            for one in (*self._collective(group, stdlib), *self._transfers(rank, group, stdlib))
            # A peer that has ended leaves no count, so only the stack shows a wait for it.
            if seen_waiting or one.name not in ("send", "recv") or self._states[one.absent[0]]
        ]
        return min(found, key=lambda one: (not one.awaited, one.name == "send"), default=None)

    def _collective(self, group: Group, stdlib: str) -> Iterator[Unfinished]:
        call = next(iter(group.unfinished), None)
        sequence = call.sequence if call else self._first_beyond_others(group)
        if sequence is None:
            return
        key = group.name, group.backend, group.ranks[0], sequence, call and _kind(call)
        if key not in self._compared:  # most ranks of a large job ask the same
            self._compared[key] = self._compare(group, sequence, call)
        place = Stack(call.stack, stdlib).place if call else None
        name, size = (call.name, call.bytes) if call else (None, None)
        yield Unfinished(name, group.name, sequence, size, place, *self._compared[key])

    def _first_beyond_others(self, group: Group) -> int | None:
        """Without a flight recorder, the counts alone say it."""
        if group.finished is not None or not group.started:
            return None
        views = self._views[group.name, group.backend]
        counts = [
            count
            for rank in group.ranks
            if rank in views
            and self._is_at_rest(rank)
            and (count := views[rank].started) is not None
        ]
        return min(counts) + 1 if min(counts) < group.started else None

    def _compare(
        self, group: Group, sequence: int, call: Call | None
    ) -> tuple[tuple[int, ...], ...]:
        views = self._views[group.name, group.backend]
        absent, differing, unseen = [], [], []
        for rank in group.ranks:
            view = views.get(rank)
            if rank not in self._states:
                unseen.append(rank)
            elif view is None or (view.started or 0) < sequence:
                absent.append(rank)
            elif call and any(
                theirs.sequence == sequence and _kind(theirs) != _kind(call)
                for theirs in view.unfinished[:1]
            ):
                differing.append(rank)
        return tuple(absent), tuple(differing), tuple(unseen)

    def _transfers(self, rank: int, group: Group, stdlib: str) -> Iterator[Unfinished]:
        views = self._views[group.name, group.backend]
        for own in (*group.receives, *group.sends):
            if own.peer is None or own.peer not in self._states or not own.recent:
                continue
            last, view = own.recent[-1], views.get(own.peer)
            theirs = (view.sends if last.name == "recv" else view.receives) if view else []
            # Receives from anyone can't be paired.
            if any(one.peer is None for one in (group.receives if last.name == "recv" else theirs)):
                continue
            answered = _count(theirs, rank)
            if answered < last.sequence:
                # A peer that could not write its count has answered more than it says.
                first = answered + 1 if self._is_at_rest(own.peer) else last.sequence
                call = next((one for one in own.recent if one.sequence == first), None)
                size, place = (
                    (call.bytes, Stack(call.stack, stdlib).place) if call else (None, None)
                )
                yield Unfinished(last.name, group.name, first, size, place, (own.peer,))

    def _is_at_rest(self, rank: int) -> bool:
        state = self._states.get(rank)
        return bool(state and state.at_rest)


def _kind(call: Call) -> tuple[str, int | None]:
    return call.name, call.bytes if call.name in _EQUAL_SIZES else None


def _count(transfers: list[Transfers], peer: int) -> int:
    return next(
        (one.recent[-1].sequence for one in transfers if one.peer == peer and one.recent), 0
    )
