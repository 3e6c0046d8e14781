"""NVTX ranges for modules and regions. The native observer adds those for operators."""

import sys
import threading
from types import FrameType

import torch
from torch.nn import Module

from torchblame.record.device.devices import has_gpu
from torchblame.record.hooking.compat import never_compile, outside_compiler
from torchblame.record.program.module_names import ModuleNames
from torchblame.record.rows import Rows

_MODULE_CALL = Module._call_impl.__code__


def open_nvtx(rows: Rows, recorder: str) -> "Nvtx | None":
    if not has_gpu():
        rows.warn(
            "nvtx-unavailable",
            "NVTX ranges need a CUDA device and a torch built for it, and this process has none. "
            "Recording goes on without them.",
        )
        return None
    if recorder != "native":
        rows.warn(
            "nvtx-partial",
            "the portable recorder gives NVTX ranges to modules and regions, but not to "
            "operators. The native recorder does: see `torchblame doctor`.",
        )
    return Nvtx()


class Nvtx:
    """Module calls are seen by a profile function, since hooks would change the program."""

    def __init__(self) -> None:
        self._on = False
        self._listed = Rows()
        self._names = ModuleNames(self._listed)
        self._labels: dict[int, str] = {}
        self._open: set[int] = set()  # the frames that have a range

    def switch(self, on: bool) -> None:
        """Off from any thread."""
        self._on = on
        if on and sys.getprofile() is None:
            sys.setprofile(self._on_event)
        if threading.getprofile() in (None, self._on_event):
            threading.setprofile(self._on_event if on else None)

    @outside_compiler
    def begin_region(self, name: str) -> int:
        """Not pushed, for regions need not nest, and may end on another thread."""
        return int(torch.cuda.nvtx.range_start(name))

    @outside_compiler
    def end_region(self, handle: int) -> None:
        torch.cuda.nvtx.range_end(handle)

    @never_compile
    def _on_event(self, frame: FrameType, event: str, _argument: object) -> None:
        if frame.f_code is _MODULE_CALL and event in ("call", "return"):
            self._mark(frame, event == "call")
        elif not self._on and not self._open:
            sys.setprofile(None)

    @outside_compiler
    def _mark(self, frame: FrameType, entering: bool) -> None:
        if entering and self._on:
            torch.cuda.nvtx.range_push(self._label(frame.f_locals["self"]))
            self._open.add(id(frame))
        elif not entering and id(frame) in self._open:
            self._open.remove(id(frame))
            torch.cuda.nvtx.range_pop()

    def _label(self, module: Module) -> str:
        number = self._names.id_of(module)
        for listed, root, path, kind in self._listed.take("modules"):
            self._labels[listed] = f"{root}.{path} ({kind})" if path else root
        return self._labels.get(number, type(module).__name__)
