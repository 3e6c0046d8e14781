"""Records inside DataLoader workers, however they are started."""

import dataclasses
import functools
import threading
from collections.abc import Callable
from multiprocessing.sharedctypes import RawArray
from time import perf_counter_ns
from typing import Any

from torch.utils.data import get_worker_info
from torch.utils.data._utils import fetch, worker

from torchblame.errors import say
from torchblame.record import regions
from torchblame.record.hooking.patches import Patches, hide_frame
from torchblame.record.hooking.shield import pass_on
from torchblame.record.observers.choice import open_observer
from torchblame.record.output.sink import Sink
from torchblame.record.parts import Part
from torchblame.record.program.describe import new_meta
from torchblame.record.pulse.worker import WorkerHeartbeat
from torchblame.record.rows import Rows
from torchblame.record.settings import Settings
from torchblame.store.meta import ProcessMeta
from torchblame.store.schema import SpanKind

_OBSERVING, _BYTES_WRITTEN, _SETUP_NS, _FIRST_BATCH_NS = range(4)

# Called in each worker as it starts. Under the launcher, a spawned one has begun as a main process.
at_worker_start: list[Callable[[], None]] = []


class WorkerLink(Part):
    """The main process's side: a few numbers in shared memory, and the workers' entry point."""

    def __init__(self, settings: Settings, meta: ProcessMeta) -> None:
        self._shared: Any = RawArray("q", 4)
        self._patches = Patches()
        # The recorder is the main process's, so a fallback is not announced by every worker.
        settings = dataclasses.replace(
            settings, recorder=meta.recorder, memory=False, device=False, nvtx=False
        )
        self._patches.replace(
            worker, "_worker_loop", lambda loop: WorkerLoop(loop, settings, meta, self._shared)
        )

    @property
    def bytes_written(self) -> int:
        return int(self._shared[_BYTES_WRITTEN])

    def first_batch_ns(self) -> tuple[int, int]:
        """What the newest loader's first worker took to set up, and then to make a batch."""
        return self._shared[_SETUP_NS], self._shared[_FIRST_BATCH_NS]

    def window_opened(self) -> None:
        self._shared[_OBSERVING] = True

    def window_closed(self) -> None:
        self._shared[_OBSERVING] = False

    def close(self) -> None:
        self.window_closed()
        self._patches.undo()

    def forked(self) -> None:
        """The shared numbers are still the parent's."""
        self._patches.undo()


class WorkerLoop:
    """Stands in for the worker's main function. A spawned worker gets it by pickle."""

    def __init__(
        self, loop: Callable[..., None] | None, settings: Settings, parent: ProcessMeta, shared: Any
    ) -> None:
        self._loop = loop
        self._settings = settings
        self._parent = parent
        self._shared = shared
        self._recorder: _BatchRecorder | None = None
        self._gave_up = False
        self._began_ns = 0  # until the first batch is made

    def __reduce__(self) -> tuple[Any, ...]:
        # torch's function cannot be pickled by a name that is now ours.
        return WorkerLoop, (None, self._settings, self._parent, self._shared)

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        for action in at_worker_start:
            action()
        with WorkerHeartbeat(self._settings, self._parent) as heartbeat:
            patches = Patches()
            for fetcher in (fetch._MapDatasetFetcher, fetch._IterableDatasetFetcher):
                patches.replace(fetcher, "fetch", functools.partial(self._wrap_fetch, heartbeat))
            self._began_ns = perf_counter_ns()
            (self._loop or worker._worker_loop)(*args, **kwargs)

    def _wrap_fetch(
        self, heartbeat: WorkerHeartbeat, original: Callable[[Any, Any], Any]
    ) -> Callable[[Any, Any], Any]:
        def fetch_batch(fetcher: Any, indices: Any) -> Any:
            heartbeat.fetching()
            first_ns = self._began_ns and perf_counter_ns()
            recorder = self._begin_batch() if self._shared[_OBSERVING] else None
            made = False
            try:
                batch = original(fetcher, indices)
                made = True
                return batch
            except BaseException as error:
                hide_frame(error)
                raise
            finally:
                heartbeat.fetched()
                if recorder:
                    self._shared[_BYTES_WRITTEN] += recorder.end(fetcher.dataset, made)
                if first_ns:
                    self._first_batch_made(first_ns)

        return fetch_batch

    def _first_batch_made(self, start_ns: int) -> None:
        """With what recording it took, which a persistent worker would not save either."""
        if self._began_ns and (info := get_worker_info()) and info.id == 0:
            self._shared[_SETUP_NS] = start_ns - self._began_ns
            self._shared[_FIRST_BATCH_NS] = perf_counter_ns() - start_ns
        self._began_ns = 0

    def _begin_batch(self) -> "_BatchRecorder | None":
        if self._gave_up or (self._recorder and self._recorder.busy):  # a loader inside a dataset
            return None
        try:
            self._recorder = self._recorder or _BatchRecorder(self._settings, self._parent)
            self._recorder.begin()
        except Exception as error:
            pass_on(error)
            self._gave_up = True
            say(f"warning [recorder-failed]: not recording in a DataLoader worker: {error}")
            return None
        return self._recorder


class _BatchRecorder:
    """Writes after every batch, since a worker may be terminated at any moment."""

    def __init__(self, settings: Settings, parent: ProcessMeta) -> None:
        self.busy = False
        meta = new_meta(settings, "worker")
        meta.parent, meta.rank, meta.world_size = parent.id, parent.rank, parent.world_size
        meta.complete = True
        self._rows = Rows()
        self._observer = open_observer(settings, self._rows, meta)
        self._sink = Sink(settings.out, meta, self._observer, self._rows, quiet=True)
        info = get_worker_info()
        assert info is not None
        self._key = info.seed - info.id  # the iterator's base seed
        self._start_ns = 0

    def begin(self) -> None:
        self._observer.start(False)
        self.busy = True
        regions.send_to(regions.Target(self._observer, self._rows))
        self._start_ns = perf_counter_ns()

    def end(self, dataset: object, made: bool) -> int:
        """Returns the bytes written."""
        length_ns = perf_counter_ns() - self._start_ns
        regions.send_to(None)
        self._observer.stop()
        self.busy = self._sink.failed  # which ends the recording of this worker
        if not made:
            return 0
        name, stack = self._observer.name(type(dataset).__name__), self._observer.stack()
        thread = threading.get_native_id()
        span = (thread, SpanKind.FETCH, name, self._start_ns, length_ns, stack, self._key)
        self._rows["spans"].append(span)
        before = self._sink.bytes_written
        self._sink.flush()
        return self._sink.bytes_written - before
