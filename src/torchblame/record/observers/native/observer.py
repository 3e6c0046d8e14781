"""Drives the C++ observer."""

import gc
import importlib
import threading
from collections.abc import Callable, Mapping, Sequence
from time import perf_counter_ns
from types import CodeType

import torch
from torch.nn import Module

from torchblame.record.device.devices import has_gpu
from torchblame.record.hooking.compat import outside_compiler
from torchblame.record.hooking.shield import pass_on
from torchblame.record.observers.native import core
from torchblame.record.observers.native.gpu import Gpu
from torchblame.record.observers.native.library import samples_through_pipe
from torchblame.record.program.module_names import ModuleNames, class_name, descendants
from torchblame.record.rows import Rows
from torchblame.record.settings import Settings
from torchblame.store.meta import ProcessMeta
from torchblame.store.schema import NONE, SpanKind
from torchblame.store.tables import Column

_IMPORT_CODE = vars(importlib.import_module("importlib._bootstrap"))["_find_and_load"].__code__


def _utf8(text: str) -> bytes:
    return text.encode("utf-8", "surrogatepass")


def _first_call_in(call_code: CodeType) -> Callable[[], object]:
    """The C function that each module call begins with, at which the core notes the call."""
    for name in ("_is_tracing", "_get_tracing_state"):  # the first from torch 2.15 on
        if name in call_code.co_names:
            function: Callable[[], object] = getattr(torch._C, name)
            return function
    raise RuntimeError("this torch calls modules in an unknown way")


class NativeObserver:
    def __init__(self, settings: Settings, rows: Rows, meta: ProcessMeta) -> None:
        self._rows = rows
        self._settings = settings
        self._is_main = meta.role == "main"
        self._gpu: Gpu | None = None
        self._names = ModuleNames(rows, core.forget_module)
        call_code = Module._call_impl.__code__
        self._follows_memory = core.open(
            settings.stacks,
            settings.memory,
            samples_through_pipe(),
            call_code,
            call_code.co_varnames[0] in call_code.co_cellvars,
            _first_call_in(call_code),
            outside_compiler(self._name_module),
        )
        self.want_shapes(False)
        if meta.role == "main":
            core.fold_imports(_IMPORT_CODE)
        gc.callbacks.append(core.note_collection)

        meta.recorder = "native"
        meta.op_overhead_ns = (300, 1000)
        meta.lines = "sampled" if settings.stacks else "none"
        if self._follows_memory:
            meta.ledger, meta.memory_threads = "whole", "all"
        elif settings.memory:
            rows.note(
                "memory-not-covered",
                "This process has replaced torch's CPU allocator, so CPU tensors are not followed. "
                "--recorder portable follows them.",
            )

    def want_shapes(self, wanted: bool) -> None:
        if wanted or self._settings.shapes:
            core.record_inputs()
        else:
            core.skip_inputs()

    def start(self, device: bool) -> bool:
        core.start()
        if self._gpu is None and self._is_main and has_gpu():
            self._gpu = Gpu(self._settings, self._rows, self.name)
        return self._gpu is not None and self._gpu.start(device)

    def stop(self) -> None:
        core.stop()
        if self._gpu:
            self._gpu.stop()

    def halt(self) -> None:
        core.stop()

    def end_startup(self) -> None:
        core.fold_imports(None)

    def end_optimizer_range(self) -> None:
        core.close_optimizer_ranges()
        core.pause_c_calls()  # only our own work follows, up to `start` or `stop`

    def end_step(self, more_to_come: bool) -> bool:
        return self._gpu is None or self._gpu.end_step(more_to_come)

    def lost_events(self) -> bool:
        return core.take_lost()

    def covers(self, start_ns: int, end_ns: int) -> bool:
        return self._gpu is None or self._gpu.covers(start_ns, end_ns)

    def captured_bytes(self) -> int:
        return core.captured_bytes() + (self._gpu.captured_bytes() if self._gpu else 0)

    def memory_level(self) -> tuple[int, int, int] | None:
        return core.take_memory_level() if self._follows_memory else None

    def adopt(self, storage: torch.UntypedStorage) -> None:
        if storage.device.type == "cpu":
            core.adopt_storage(storage._cdata)

    def catch_up(self) -> None:
        core.catch_up()

    def name(self, text: str) -> int:
        return core.name(_utf8(text))

    def stack(self) -> int:
        return core.stack()

    def child_stack(self, parent: int, file: str, function: str, line: int, module: int) -> int:
        return core.child_stack(parent, _utf8(file), _utf8(function), line, module)

    def module_id(self, module: Module) -> int:
        return self._names.id_of(module)

    def modules(self) -> Sequence[tuple[Module, int]]:
        return self._names.live()

    def ignore_this_thread(self) -> None:
        core.ignore_this_thread()

    def drain(self) -> Mapping[str, Sequence[Column]]:
        activity = self._gpu.columns.take() if self._gpu else {}  # before the names that it uses
        return {**activity, **core.drain()}

    def close(self) -> None:
        if core.note_collection in gc.callbacks:
            gc.callbacks.remove(core.note_collection)
        if self._gpu:
            self._gpu.close()
        core.close()

    def _name_module(self, module: Module) -> None:
        """Called from C++ at a module's first call. What this raises reaches the program."""
        try:
            self._add_module(module)
        except Exception as error:
            pass_on(error)  # after a fault of ours, the module only goes without a name

    def _add_module(self, module: Module) -> None:
        start_ns = perf_counter_ns()
        number = self._names.id_of(module)
        if isinstance(module, torch.jit.ScriptModule):
            for _, parent in descendants(module):
                for path, child in descendants(parent):
                    core.add_script_child(
                        self._names.id_of(parent), path, class_name(child), self._names.id_of(child)
                    )
        core.add_module(id(module), number)
        thread, length_ns = threading.get_native_id(), perf_counter_ns() - start_ns
        span = (thread, SpanKind.OWN, self.name("torchblame"), start_ns, length_ns, NONE, NONE)
        self._rows["spans"].append(span)
