"""Moves what a process has captured to its folder."""

import _thread
import os
import stat
import sys
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from torchblame.errors import say
from torchblame.record.hooking.native_ids import native_id_of
from torchblame.record.hooking.shield import pass_on
from torchblame.record.program.sources import package_of, shown_name, source_text, widest_mode
from torchblame.record.protocols import EventBuffer
from torchblame.record.rows import Rows
from torchblame.store.meta import ProcessMeta
from torchblame.store.schema import TABLES
from torchblame.store.tables import batch_from_columns, batch_from_rows
from torchblame.store.writer import Piece, ProcessWriter

# A fork waits until Arrow is idle, or the child could inherit one of its locks held. Reentrant,
# since a signal handler may fork.
_encoding = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_encoding.acquire,
        after_in_parent=_encoding.release,
        after_in_child=_encoding._at_fork_reinit,  # type: ignore[attr-defined]
    )


class Sink:
    def __init__(
        self,
        out: str,
        meta: ProcessMeta,
        observer: EventBuffer,
        rows: Rows,
        before_write: Sequence[Callable[[], None]] = (),
        quiet: bool = False,
    ) -> None:
        """A `quiet` sink leaves the warning about a failed write to the main process."""
        self._quiet = quiet
        self._before_write = before_write
        self.folder = Path(out, meta.id)
        self.failed = False
        self._meta = meta
        self._observer = observer
        self._rows = rows
        self._writer = ProcessWriter(self.folder)
        self._shown_names: dict[str, str] = {}  # of the files so far
        self._thread_names: dict[int, str] = {}
        self._flushing = threading.Lock()
        self._closed = False

    @property
    def bytes_written(self) -> int:
        return self._writer.bytes_written

    def flush(self, only_with_operators: bool = False, last: bool = False) -> None:
        """Never raises: a full disk costs the profile, and not the training."""
        with self._flushing:
            if self.failed or self._closed:
                return
            try:
                for add_rows in self._before_write:
                    add_rows()
                with _encoding:
                    encoded = self._encode()
                self._meta.complete |= last
                if "ops" in encoded or self.bytes_written or not only_with_operators:
                    self._writer.write(encoded, self._meta)
            except Exception as error:
                pass_on(error)
                self.failed = True
                if self._quiet:
                    return
                cause = getattr(error, "strerror", None) or repr(error)
                say(
                    f"warning [write-failed]: cannot write to {self.folder.parent}: {cause}. "
                    "Recording has stopped and training goes on; what was written can be read."
                )

    def close(self) -> None:
        with self._flushing:
            self._closed = True

    def _group(self) -> int:
        """The group that the files get: that of a folder that hands its own down, or ours."""
        existing = next(folder for folder in (self.folder, *self.folder.parents) if folder.exists())
        status = existing.stat()
        inherits = status.st_mode & stat.S_ISGID or sys.platform != "linux"
        return status.st_gid if inherits else os.getegid()

    def _encode(self) -> dict[str, Piece]:
        # Steps first and ids last, so that whatever a row refers to is taken with it.
        rows = {table: self._rows.take(table) for table in reversed(TABLES)}
        columns = self._observer.drain()
        rows["modules"] += self._rows.take("modules")
        files = {str(file) for file in columns["frames"][1]} if "frames" in columns else set()
        files.update(row[2] for row in rows["compiles"] if row[2])
        shown = self._shown_names
        new_files = sorted(files - shown.keys())
        group = self._group() if new_files else 0
        for file in new_files:
            shown[file] = shown_name(file)
            self._writer.restrict(widest_mode(file, group))
            rows["sources"].append((shown[file], source_text(file), package_of(file)))
        rows["compiles"] = [(*r[:2], shown.get(r[2], r[2]), *r[3:]) for r in rows["compiles"]]
        if "frames" in columns:
            ids, names, *rest = columns["frames"]
            columns = {**columns, "frames": [ids, [shown[str(name)] for name in names], *rest]}
        for thread in threading.enumerate():
            native_id = native_id_of(thread)
            if native_id and self._thread_names.get(native_id) != thread.name:
                self._thread_names[native_id] = thread.name
                rows["threads"].append((native_id, thread.name))

        batches = {table: [batch_from_rows(table, new)] for table, new in rows.items() if new}
        for table, new_columns in columns.items():
            if len(new_columns[0]):
                batches.setdefault(table, []).append(batch_from_columns(table, new_columns))
        return self._writer.encode(batches)


class Housekeeper:
    """A thread that does the writing, so that a slow disk never holds up a step.

    It is not a `threading.Thread`, so the program neither sees it nor waits for it.
    """

    # Lets the loop get going first: the range around its hook has yet to close.
    _GRACE_S = 0.005

    def __init__(self, begin: Callable[[], None], work: Callable[[bool], float]) -> None:
        """`work(asked)` returns the seconds until it is next due."""
        self._bell = _thread.allocate_lock()
        self._bell.acquire()
        self._asked = False
        self._ended = False
        _thread.start_new_thread(self._run, (begin, work))

    def wake(self, ask: bool = True) -> None:
        self._asked |= ask
        try:
            if self._bell.locked():
                self._bell.release()
        except RuntimeError as error:  # another thread has rung meanwhile
            pass_on(error)

    def end(self) -> None:
        self._ended = True
        self.wake()

    def _run(self, begin: Callable[[], None], work: Callable[[bool], float]) -> None:
        begin()
        delay_s = work(False)
        while not self._ended:
            if self._bell.acquire(timeout=delay_s):
                time.sleep(self._GRACE_S)
            asked, self._asked = self._asked, False
            if not self._ended:
                delay_s = work(asked)
