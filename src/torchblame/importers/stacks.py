"""Builds frames, stacks and modules from Kineto's Python events or its 2021 `Call stack`s."""

import re
import sys
from array import array
from collections import Counter
from collections.abc import Iterable
from typing import Any

import polars as pl

from torchblame.importers.parsing.vocabulary import Interned
from torchblame.store.libraries import LIBRARIES
from torchblame.store.schema import NONE, FrameKind

SLICE_EVENTS = 100_000

_MODULE_MARKER = "nn.Module: "
_LOCATION = re.compile(r"(.*?)\((\d{1,9})\): (.*)", re.DOTALL)
_INSTALLED = re.compile(r".*(?:site|dist)-packages/([^/.]+)")
_STANDARD = re.compile(r"(?:^|/)(?:lib(?:64)?/python\d[^/]*|Lib)/")
# In a path these can only be Windows separators that happened to make legal JSON escapes.
_UNDO_ESCAPES = str.maketrans({"\b": r"\b", "\f": r"\f", "\n": r"\n", "\r": r"\r", "\t": r"\t"})


class StackBuilder:
    def __init__(self) -> None:
        self._frames = Interned[tuple[str, str, int, FrameKind]]()
        self._stacks = Interned[tuple[int, int]]()  # parent, frame

    @property
    def has_function_lines(self) -> bool:
        return any(kind == FrameKind.FUNCTION_START for *_, kind in self._frames)

    def from_call_stack(self, text: str) -> int:
        entries = [entry for entry in reversed(text.split(";")) if entry]
        # Exact lines went when the Python tracer came, and with it these entries.
        traced = any(entry.startswith((_MODULE_MARKER, "<built-in ")) for entry in entries)
        kind = FrameKind.FUNCTION_START if traced else FrameKind.PYTHON
        stack = NONE
        for entry in entries:
            if not entry.startswith("<built-in "):
                stack = self._stacks[stack, self._frame(entry, kind)]
        return stack

    def from_calls(
        self, calls: pl.DataFrame, functions: Iterable[str]
    ) -> tuple[pl.DataFrame, pl.DataFrame]:
        """The `samples` and `module_calls` tables.

        Calls nest by time. Their parent ids are no guide: some are missing or on another thread.
        """
        frames = [self._frame(name, FrameKind.FUNCTION_START) for name in functions]
        markers = {frame for key, frame in self._frames.items() if _is_marker(key)}
        samples = [_packed(0, start_ns=array("q"), dur_ns=array("q"), stack=array("i"))]
        module_calls = [_packed(0, time_ns=array("q"), stack=array("i"))]
        for thread in calls["thread"].unique().sort():
            ordered = calls.filter(thread=thread).select("start_ns", "dur_ns", "name")
            ordered = ordered.sort("start_ns", -pl.col("dur_ns"), maintain_order=True)
            walk = _Walk(self._stacks, frames, markers)
            for part in ordered.iter_slices(SLICE_EVENTS):
                walk.enter(zip(*(column.to_list() for column in part), strict=True))
                samples.append(walk.take_samples(thread))
            walk.leave_all()
            samples.append(walk.take_samples(thread))
            module_calls.append(_packed(thread, time_ns=walk.call_times, stack=walk.call_stacks))
        return pl.concat(samples, rechunk=False), pl.concat(module_calls)

    def rows(self) -> dict[str, list[tuple[Any, ...]]]:
        """The `sources`, `frames`, `modules` and `stacks` tables."""
        frames = list(self._frames)
        instances = {id: key[1] for id, key in enumerate(frames) if _is_marker(key)}
        modules = {frame: id for id, frame in enumerate(instances)}
        scripts = {file for file, function, *_ in frames if function == "<module>"}
        files = dict.fromkeys(file for file, *_ in frames if file)
        return {
            "sources": [(file, "", package_of(file, file in scripts)) for file in files],
            "frames": [(id, *key) for id, key in enumerate(frames)],
            "modules": self._module_rows(instances),
            "stacks": [
                (id, parent, frame, modules.get(frame, NONE))
                for id, (parent, frame) in enumerate(self._stacks)
            ],
        }

    def _frame(self, name: str, kind: FrameKind) -> int:
        location = None if name.startswith(_MODULE_MARKER) else _LOCATION.fullmatch(name)
        if location is None:
            return self._frames["", name, 0, FrameKind.BUILTIN]
        file, line, function = location.groups()
        return self._frames[file.translate(_UNDO_ESCAPES), function, int(line), kind]

    def _module_rows(self, instances: dict[int, str]) -> list[tuple[Any, ...]]:
        """Kineto has no attribute names, so a path is made of instances: `Block_1.Linear_3`.

        A module belongs to the first one that is seen to call it. Recomputation calls it again
        with none above it.
        """
        parents: dict[int, int] = {}
        innermost: list[int] = []

        def lineage(frame: int) -> list[int]:
            chain = [frame]
            while chain[-1] in parents:
                chain.append(parents[chain[-1]])
            return chain[::-1]

        for parent, frame in self._stacks:
            above = innermost[parent] if parent != NONE else NONE
            innermost.append(frame if frame in instances else above)
            new = frame in instances and above != NONE and frame not in parents
            if new and frame not in lineage(above):
                parents[frame] = above

        names = {frame: text.removeprefix(_MODULE_MARKER) for frame, text in instances.items()}
        classes = {frame: re.sub(r"_\d+$", "", name) for frame, name in names.items()}
        root_classes = Counter(classes[frame] for frame in instances if frame not in parents)
        rows = []
        for id, frame in enumerate(instances):
            root, *path = lineage(frame)
            label = classes[root] if root_classes[classes[root]] == 1 else names[root]
            rows.append((id, label, ".".join(names[step] for step in path), classes[frame]))
        return rows


class _Walk:
    """Turns one thread's nested calls into disjoint intervals, each with its stack."""

    def __init__(
        self, stacks: Interned[tuple[int, int]], frames: list[int], markers: set[int]
    ) -> None:
        self.call_times, self.call_stacks = array("q"), array("i")
        self._stacks, self._frames, self._markers = stacks, frames, markers
        self._open = [(2**63, NONE)]  # end, stack
        # From each of these moments on, the thread is in that stack.
        self._times: list[int] = []
        self._entered: list[int] = []

    def enter(self, calls: Iterable[tuple[int, ...]]) -> None:
        stacks, frames, markers, opened = self._stacks, self._frames, self._markers, self._open
        at, now_in = self._times.append, self._entered.append
        end, stack = opened[-1]
        for start, duration, name in calls:
            while end <= start:
                at(end)
                opened.pop()
                end, stack = opened[-1]
                now_in(stack)
            frame = frames[name]
            stack = stacks[stack, frame]
            end = min(end, start + duration)  # rounding lets a child outlast its parent
            opened.append((end, stack))
            at(start)
            now_in(stack)
            if frame in markers:
                self.call_times.append(start)
                self.call_stacks.append(stack)

    def leave_all(self) -> None:
        while len(self._open) > 1:
            self._times.append(self._open.pop()[0])
            self._entered.append(self._open[-1][1])

    def take_samples(self, thread: int) -> pl.DataFrame:
        changes = pl.DataFrame(
            {"start_ns": self._times, "stack": self._entered},
            schema={"start_ns": pl.Int64, "stack": pl.Int32},
        )
        del self._times[:-1], self._entered[:-1]  # the last interval has not ended yet
        return changes.select(
            pl.lit(thread, pl.Int64).alias("thread"),
            "start_ns",
            (pl.col("start_ns").shift(-1) - pl.col("start_ns")).alias("dur_ns"),
            "stack",
        ).filter(pl.col("dur_ns") > 0, pl.col("stack") != NONE)


def package_of(file: str, is_script: bool = False) -> str:
    """ "" for the user's code, "stdlib", or an installed package's name."""
    path = file.replace("\\", "/")
    if installed := _INSTALLED.match(path):
        return installed[1]
    if path.startswith("<frozen ") or _STANDARD.search(path):
        return "stdlib"
    top = path.partition("/")[0].removesuffix(".py")
    if top in LIBRARIES:
        return top
    # The user's script may well be called profile.py, and their folder code/.
    is_module = path.endswith(".py") and ("/" not in path or top in _STANDARD_PACKAGES)
    return "stdlib" if top in sys.stdlib_module_names and is_module and not is_script else ""


_STANDARD_PACKAGES = frozenset(
    """asyncio collections concurrent ctypes email encodings http importlib json logging
    multiprocessing pathlib re sqlite3 string sysconfig unittest urllib xml zipfile""".split()  # noqa: SIM905
)


def _is_marker(frame: tuple[str, str, int, FrameKind]) -> bool:
    return frame[3] == FrameKind.BUILTIN and frame[1].startswith(_MODULE_MARKER)


def _packed(thread: int, **columns: "array[int]") -> pl.DataFrame:
    series = [
        pl.Series(name, values.tolist(), pl.Int64 if values.typecode == "q" else pl.Int32)
        for name, values in columns.items()
    ]
    return pl.DataFrame(series).select(pl.lit(thread, pl.Int64).alias("thread"), pl.all())
