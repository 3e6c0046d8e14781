"""Fills `groups` and `collectives` for the windows, and keeps the group state up to date."""

import json
import threading
import time
from collections import deque

import torch

from torchblame.record.communication.flight import Entry, read_entries
from torchblame.record.communication.groups import list_groups, members_by_group
from torchblame.record.communication.transfers import Channel, TransferWatch
from torchblame.record.hooking.native_ids import native_id_of
from torchblame.record.hooking.shield import suppress
from torchblame.record.job import rank_from_process_group
from torchblame.record.parts import Part, PartContext, Step
from torchblame.store.group_state import GROUPS_FILE, Call, Group, GroupState
from torchblame.store.heartbeat import write_heartbeat
from torchblame.store.schema import NONE

_LEAST_GAP_NS, _AT_REST_NS = 2 * 10**9, 4 * 10**9
# A reading of the flight recorder holds the GIL for up to some 30 ms, so they are rationed.
_FREE_READING_NS, _READING_SHARE_OF_RUN = 10**8, 0.001
_MOST_UNFINISHED, _MOST_STEPS_WAITING = 4, 10_000


def make_communication(context: PartContext) -> Part | None:
    return Communication(context) if torch.distributed.is_available() else None


class Communication(Part):
    def __init__(self, context: PartContext) -> None:
        self._context = context
        self._path = context.folder / GROUPS_FILE
        self._observing = self._closed = False
        self._writing = threading.Lock()
        self._transfers = TransferWatch(context.guarded, self._transferred, context.settings.stacks)
        self._groups_seen: list[int] = []
        self._listed: set[tuple[str, str]] = set()
        # The observed steps that have no rows yet: start and end in Unix time, and that offset.
        self._waiting: deque[tuple[int, int, int]] = deque(maxlen=_MOST_STEPS_WAITING)
        self._began_ns = self._changed_ns = self._looked_ns = context.clock()
        self._reading_ns = 0
        self._counts: list[Group] = []
        self._rest_due_ns = _AT_REST_NS

    def step_ended(self, step: Step) -> None:
        if step.observed and (groups := members_by_group()):
            # Now, since the program may have destroyed them by the next write.
            if (identities := [*map(id, list(groups))]) != self._groups_seen:
                self._groups_seen = identities
                self._list(list_groups())
            offset_ns = time.time_ns() - self._context.clock()
            self._waiting.append((step.start_ns + offset_ns, step.end_ns + offset_ns, offset_ns))

    def window_opened(self) -> None:
        self._observing = True

    def window_closed(self) -> None:
        self._observing = False

    def tick(self, now_ns: int) -> None:
        if now_ns - self._looked_ns >= _LEAST_GAP_NS and members_by_group():
            self._looked_ns = now_ns
            self._note_rank()
            self._update_state(now_ns)

    def before_write(self) -> None:
        if self._waiting:
            run_ns = self._context.clock() - self._began_ns
            affordable = self._reading_ns < _FREE_READING_NS + _READING_SHARE_OF_RUN * run_ns
            # Inside a window, it would be taken for the program's time.
            if affordable and not self._observing:
                self._add_collectives()

    def run_ended(self, end_ns: int, error: BaseException | None) -> None:
        if self._waiting:
            self._add_collectives()

    def recording_stopped(self) -> None:
        with self._writing, suppress(OSError):
            self._closed = True
            self._path.unlink()

    def close(self) -> None:
        self._transfers.remove()
        self.recording_stopped()

    def forked(self) -> None:
        self._closed = True
        self._transfers.remove()

    # The tables

    def _list(self, groups: list[Group]) -> None:
        for group in groups:
            if (group.name, group.backend) not in self._listed:
                self._listed.add((group.name, group.backend))
                ranks = json.dumps(group.ranks)
                self._context.rows["groups"].append((group.name, group.backend, ranks))

    def _transferred(self, channel: Channel, call: Call) -> None:
        if self._observing:
            peer = NONE if channel.peer is None else channel.peer
            now_ns = self._context.clock()
            self._add_row(threading.get_native_id(), now_ns, channel.group, call, peer)

    def _add_collectives(self) -> None:
        began_ns = time.thread_time_ns()
        with self._writing:
            if (entries := read_entries(with_stacks=False)) is None:
                return
            steps = deque(self._waiting.popleft() for _ in range(len(self._waiting)))
        threads = {str(thread.ident): native_id_of(thread) for thread in threading.enumerate()}
        for entry in sorted(entries, key=lambda entry: entry.wall_ns):
            while steps and steps[0][1] < entry.wall_ns:
                steps.popleft()
            if steps and steps[0][0] <= entry.wall_ns:
                thread, time_ns = threads.get(entry.thread) or NONE, entry.wall_ns - steps[0][2]
                self._add_row(thread, time_ns, entry.group, _call(entry), NONE)
        self._reading_ns += time.thread_time_ns() - began_ns

    def _add_row(self, thread: int, time_ns: int, group: str, call: Call, peer: int) -> None:
        name, size = self._context.observer.name, NONE if call.bytes is None else call.bytes
        row = thread, time_ns, name(call.name), name(group), call.sequence, peer, size
        self._context.rows["collectives"].append(row)

    # The group state

    def _note_rank(self) -> None:
        """One from `mp.spawn` has no variable that says it, and may hang before its first step."""
        meta = self._context.meta
        with suppress(RuntimeError, ValueError):  # the group is being destroyed
            if meta.rank is None and (place := rank_from_process_group()):
                meta.rank, meta.world_size = place

    def _update_state(self, now_ns: int) -> None:
        """The counts cost nothing to read. The details are read when those have stopped."""
        groups = self._counted_groups()
        if groups != self._counts:
            self._counts, self._changed_ns, self._rest_due_ns = groups, now_ns, _AT_REST_NS
            self._write(GroupState(at_rest=False, groups=groups))
        elif now_ns - self._changed_ns >= self._rest_due_ns:
            entries = read_entries(self._context.settings.stacks)
            if entries is not None:
                # One that is unfinished now may yet finish, with no other count changing.
                self._rest_due_ns *= 2
                groups = [_with_details(group, entries) for group in self._counted_groups()]
                self._write(GroupState(at_rest=True, groups=groups))

    def _counted_groups(self) -> list[Group]:
        groups = list_groups()
        for group in groups:
            group.sends = self._transfers.of(group.name, "send")
            group.receives = self._transfers.of(group.name, "recv")
            if group.backend == "gloo" and group.started:  # which counts these in
                own = (one.recent[-1].sequence for one in (*group.sends, *group.receives))
                group.started = max(group.started - sum(own), 0)
        return groups

    def _write(self, state: GroupState) -> None:
        # A failure is left for the recording's own writer to report.
        with self._writing, suppress(OSError, UnicodeEncodeError):
            if not self._closed:
                write_heartbeat(self._path, state)


def _with_details(group: Group, entries: list[Entry]) -> Group:
    own = [
        entry for entry in entries if (entry.group, entry.backend) == (group.name, group.backend)
    ]
    if not own:
        return group
    unfinished = [entry for entry in own if not entry.done]
    if group.backend == "nccl":  # which finishes in order, and never marks a batch's parts as done
        last_done = max((entry.sequence for entry in own if entry.done), default=0)
        unfinished = [entry for entry in unfinished if entry.sequence > last_done]
    group.started = max(entry.sequence for entry in own)
    group.finished = unfinished[0].sequence - 1 if unfinished else group.started
    group.unfinished = [_call(entry) for entry in unfinished[:_MOST_UNFINISHED]]
    return group


def _call(entry: Entry) -> Call:
    return Call(name=entry.name, sequence=entry.sequence, bytes=entry.bytes, stack=entry.stack)
