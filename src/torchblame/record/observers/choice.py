"""The choice between the two observers."""

from torchblame.errors import TorchblameError
from torchblame.record.hooking.shield import pass_on
from torchblame.record.protocols import Observer
from torchblame.record.rows import Rows
from torchblame.record.settings import Settings
from torchblame.store.meta import ProcessMeta

_told: list[str] = []  # why this process has fallen back


def open_observer(settings: Settings, rows: Rows, meta: ProcessMeta) -> Observer:
    """Also fills in what `meta` says about the recorder."""
    if settings.recorder != "portable":
        from torchblame.record.observers.native.observer import NativeObserver

        try:
            return NativeObserver(settings, rows, meta)
        except Exception as problem:
            pass_on(problem)
            reason = str(problem)
            if not isinstance(problem, TorchblameError):
                reason = f"the native observer does not work with this torch ({problem})."
            if settings.recorder == "native":
                raise TorchblameError("native-unavailable", reason) from problem
            _note_fallback(reason, rows, meta)

    from torchblame.record.observers.portable.observer import PortableObserver

    return PortableObserver(settings, rows, meta)


def _note_fallback(reason: str, rows: Rows, meta: ProcessMeta) -> None:
    """Aloud once for a whole job: not by every rank or profiler."""
    tell = rows.note if meta.rank or _told else rows.warn
    _told.append(reason)
    tell("portable-recorder", f"using the portable recorder, which is slower: {reason}")
