"""A DataLoader worker's heartbeat."""

import threading
from pathlib import Path
from time import perf_counter_ns

import msgspec
from torch.utils.data import get_worker_info

from torchblame.record.hooking.shield import pass_on, suppress
from torchblame.record.pulse import early
from torchblame.record.pulse.pulses import Pulse, identity_of, start_pulse
from torchblame.record.settings import Settings
from torchblame.store.heartbeat import heartbeat_path
from torchblame.store.meta import ProcessMeta


class WorkerHeartbeat:
    """Enter it around the worker's loop. If it cannot start, the worker goes without."""

    def __init__(self, settings: Settings, parent: ProcessMeta) -> None:
        self._identity = identity = msgspec.structs.replace(identity_of(parent), role="worker")
        self._path = heartbeat_path(Path(settings.out, parent.id), identity.pid)
        self._with_stacks = settings.stacks
        self._thread = threading.get_native_id()
        self._pulse: Pulse | None = None

    def __enter__(self) -> "WorkerHeartbeat":
        try:
            early.stop()
            self._pulse = start_pulse(self._path, self._identity, self._with_stacks)
        except Exception as error:
            pass_on(error)
        return self

    def __exit__(self, *_: object) -> None:
        if self._pulse:
            self._pulse.stop()
            with suppress(OSError):
                self._path.unlink()

    def fetching(self) -> None:
        if self._pulse:
            if self._identity.worker is None and (worker := get_worker_info()):
                self._identity.worker = worker.id
                self._pulse.set_identity(self._identity)
            self._pulse.set_stage("fetching")

    def fetched(self) -> None:
        if self._pulse:
            self._pulse.set_stage("waiting")
            self._pulse.note_step(self._thread, perf_counter_ns())
