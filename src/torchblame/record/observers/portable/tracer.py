"""Turns calls, lines and returns into each thread's trail of stacks.

`enter`, `line` and `leave` run for every event, also where torch.compile is watching for frames.
So they are never compiled, and call other Python only through `outside_compiler`.
"""

import functools
import inspect
import re
from collections.abc import Callable
from time import perf_counter_ns
from types import CodeType, FrameType

from torch.nn import Module

from torchblame.record.hooking.compat import never_compile, outside_compiler
from torchblame.record.observers.portable.catalog import Catalog
from torchblame.record.observers.portable.ranges import RANGE_CODES, Ranges
from torchblame.record.observers.portable.trail import Trail
from torchblame.record.program.sources import package_of
from torchblame.record.protocols import COMPILER_ENTRIES
from torchblame.store.schema import NONE, FrameKind

_MODULE_CALL = Module._call_impl.__code__
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_NEVER_BLAMED = ("torch", "stdlib", "torchblame")
# A worker has no other line to blame than torch's while it fetches and collates.
_EXCEPTIONS = re.compile(r"/torchblame/demo/|/torch/utils/data/_utils/(fetch|collate)\.py$")
_MOST_SITES = 100_000  # they keep code objects alive

_package_of = functools.cache(package_of)


def is_blamable(code: CodeType) -> bool:
    path = code.co_filename.replace("\\", "/")
    return _package_of(code.co_filename) not in _NEVER_BLAMED or bool(_EXCEPTIONS.search(path))


def _enters_compiler(code: CodeType) -> bool:
    file = code.co_filename.replace("\\", "/")
    return any(
        file.endswith(file_end) and code.co_qualname.startswith(function_start)
        for file_end, function_start in COMPILER_ENTRIES
    )


class Site(dict[int | None, int]):
    """One function at the end of one call path. Maps each of its lines to a stack."""

    __slots__ = (
        *("_catalog", "_module", "_parent", "after", "blamable", "code", "compiles", "entry"),
        *("marks_range", "opaque", "resumes"),
    )

    def __init__(self, catalog: Catalog, parent: int, code: CodeType, module: int, after: int):
        self._catalog, self._parent, self._module = catalog, parent, module
        self.code = code
        self.after = after  # the stack once it has returned
        self.compiles = _enters_compiler(code)
        importing = code.co_name == "<module>" and bool(_package_of(code.co_filename))
        self.opaque = self.compiles or importing  # nothing under it is traced
        self.blamable = is_blamable(code)  # only these get line events
        self.resumes = bool(code.co_flags & _RESUMABLE)
        self.marks_range = any(code is known for known in RANGE_CODES)
        self.entry = self._stack(code.co_firstlineno, FrameKind.FUNCTION_START)

    @outside_compiler
    def __missing__(self, line: int | None) -> int:
        stack = self[line] = self._stack(line or self.code.co_firstlineno, FrameKind.PYTHON)
        return stack

    def _stack(self, line: int, kind: FrameKind) -> int:
        file, function = self.code.co_filename, self.code.co_qualname
        return self._catalog.child(self._parent, file, function, line, kind, self._module)


Activation = tuple[Site, Trail]


class Tracer:
    def __init__(
        self,
        catalog: Catalog,
        ranges: Ranges,
        module_id: Callable[[Module], int],
        this_trail: Callable[[], Trail],
        attend: Callable[[], None],
    ) -> None:
        """`attend` is called at a blamable line of a thread whose trail is due."""
        self._catalog = catalog
        self._note_range = outside_compiler(ranges.note)
        self._module_id = outside_compiler(module_id)
        self._this_trail = outside_compiler(this_trail)
        self._attend = outside_compiler(attend)
        self._sites: dict[tuple[int, int, int], Site] = {}
        self._active: dict[int, Activation] = {}  # by the frame's address
        self._compiling_since: dict[int, int] = {}

    def forget_frames(self) -> None:
        self._active.clear()
        if len(self._sites) > _MOST_SITES:
            self._sites = {}

    @never_compile
    def enter(self, frame: FrameType) -> Site:
        now_ns = perf_counter_ns()
        code, caller = frame.f_code, frame.f_back
        if caller is None:
            parent = after = NONE
            trail = self._this_trail()
        else:
            found = self._active.get(id(caller))
            if found is None or found[0].code is not caller.f_code:
                found = self._adopt(caller)
            above, trail = found
            parent = above[caller.f_lineno]
            after = parent if above.blamable else above.entry
        module = self._module_id(frame.f_locals["self"]) if code is _MODULE_CALL else NONE
        site = self._sites.get((parent, id(code), module))
        if site is None:
            site = self._new_site(parent, code, module, after)
        self._active[id(frame)] = site, trail
        if not site.blamable or site.opaque:
            trail.moves += now_ns, site.entry
            if module != NONE:
                trail.module_calls += now_ns, site.entry
            elif site.marks_range:
                self._note_range(frame, parent)
            elif site.compiles:
                self._compiling_since[id(frame)] = now_ns
        elif site.resumes:  # it goes on in the middle of a line, with no event
            trail.moves += now_ns, site[frame.f_lineno]
        return site

    @never_compile
    def line(self, frame: FrameType, number: int) -> bool:
        """Returns whether this code's lines are wanted."""
        now_ns = perf_counter_ns()
        found = self._active.get(id(frame))
        if found is None or found[0].code is not frame.f_code:
            found = self._adopt(frame)
        site, trail = found
        if not site.blamable:
            return False
        trail.moves += now_ns, site[number]
        if now_ns >= trail.due_ns:
            self._attend()
        return True

    @never_compile
    def leave(self, frame: FrameType) -> None:
        now_ns = perf_counter_ns()
        found = self._active.pop(id(frame), None)
        if found is None or found[0].code is not frame.f_code:
            found = self._adopt(frame)
            self._active.pop(id(frame), None)
        site, trail = found
        trail.moves += now_ns, site.after
        if site.compiles:
            trail.compilations.append((self._compiling_since.pop(id(frame), now_ns), now_ns))

    def join(self, frame: FrameType, trail: Trail) -> None:
        """Begin a trail in the middle of `frame`, which may be another thread's."""
        trail.moves += perf_counter_ns(), self.stack_of(frame)

    @outside_compiler
    def stack_of(self, frame: FrameType) -> int:
        stack = NONE
        for _, site, line in self._resolve(frame):
            stack = site[line]
        return stack

    @outside_compiler
    def _adopt(self, frame: FrameType) -> Activation:
        """For a frame that was entered out of sight."""
        trail = self._this_trail()
        for address, site, _ in self._resolve(frame):
            # Its return is never seen, and the next thread's may have the same address.
            if site.code.co_qualname != "Thread._bootstrap_inner":
                self._active[address] = site, trail
        return site, trail

    def _resolve(self, innermost: FrameType) -> list[tuple[int, Site, int]]:
        """Each frame's address, site and line, outermost first."""
        frames = [innermost]
        while frames[-1].f_back:
            frames.append(frames[-1].f_back)
        resolved, parent, after = [], NONE, NONE
        for frame in reversed(frames):
            code, line = frame.f_code, frame.f_lineno
            module = self._module_id(frame.f_locals["self"]) if code is _MODULE_CALL else NONE
            site = self._sites.get((parent, id(code), module))
            if site is None:
                site = self._new_site(parent, code, module, after)
            resolved.append((id(frame), site, line))
            parent = site[line]
            after = parent if site.blamable else site.entry
        return resolved

    @outside_compiler
    def _new_site(self, parent: int, code: CodeType, module: int, after: int) -> Site:
        site = Site(self._catalog, parent, code, module, after)
        self._sites[parent, id(code), module] = site
        return site
