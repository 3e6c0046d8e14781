"""A process's tree of call paths, and the choice of the line to blame in each."""

from typing import cast

import numpy as np
import polars as pl

from torchblame.analysis.model.frames import (
    SCRIPT_MODULE_MARKER,
    Author,
    Frame,
    describe,
    written_function,
)
from torchblame.analysis.model.intervals import Ints, at, fold_up
from torchblame.store.schema import NONE, FrameKind
from torchblame.store.tables import Process

_FRAME_SCHEMA = {
    "file": pl.String,
    "line": pl.Int32,
    "function": pl.String,
    "kind": pl.Int8,
    "user": pl.Boolean,
}
# A line is one row, also where it holds a comprehension or a lambda, which has its own name.
_FUNCTION = pl.col("function")
_IS_INLINE = _FUNCTION.str.contains("<(lambda|genexpr|listcomp|setcomp|dictcomp)>$")
_OUTERMOST_FUNCTION = _FUNCTION.sort_by(_IS_INLINE, _FUNCTION).first().over("file", "line")


class Stacks:
    """Stored ids keep their place, and `known` maps each to one id for all equal paths.

    Paths leave out torchblame's own frames and whatever started the program or the worker.
    """

    def __init__(self, process: Process, include: tuple[str, ...]) -> None:
        tables = process.tables
        sources = tables["sources"].to_pydict()
        packages = dict(zip(sources["file"], sources["package"], strict=True))
        self._texts = dict(zip(sources["file"], sources["text"], strict=True))
        self.phase_functions = pl.DataFrame(tables["phase_functions"]).rows()
        self.frames: list[Frame] = []
        frame_ids: dict[int, int] = {}
        distinct: dict[tuple[str, str, int, int], int] = {}
        self._marks: dict[str, int] = {}
        for stored, file, name, line, kind in pl.DataFrame(tables["frames"]).iter_rows():
            function = written_function(name, kind, self._texts.get(file), line)
            frame_ids[stored] = distinct.setdefault((file, function, line, kind), len(distinct))
            if len(distinct) > len(self.frames):
                package = packages.get(file, "")
                self.frames.append(describe(file, function, line, kind, package, include))
        self._checkpoint_frames = [i for i, frame in enumerate(self.frames) if frame.checkpoints]

        rows = pl.DataFrame(tables["stacks"]).filter(pl.col("id") >= 0).sort("id")
        size = rows["id"][-1] + 1 if len(rows) else 0
        self.parent = [NONE] * size
        self.frame_id = [NONE] * size
        self.entered = [NONE] * size
        self._ids: dict[tuple[int, int, int], int] = {}
        modules = set(tables["modules"]["id"].to_pylist())
        same, own = [NONE] * size, [False] * size
        for stack, parent, stored, module in rows.iter_rows():
            if stored not in frame_ids or not NONE <= parent < stack:
                continue  # a damaged recording
            frame = self.frames[frame_ids[stored]]
            launched = parent >= 0 and own[parent] and frame.function == "<module>"
            above = NONE if parent < 0 or launched or frame.starts_worker else same[parent]
            if frame.resumes and above >= 0 and self.frame(above).file == frame.file:
                above = self.parent[above]  # it takes the place of the frame that broke off
            if frame.author is Author.TORCHBLAME:
                same[stack], own[stack] = above, True
                continue
            key = above, frame_ids[stored], module if module in modules else NONE
            same[stack] = self._ids.setdefault(key, stack)
            self.parent[stack], self.frame_id[stack], self.entered[stack] = key
        # The last slot answers for NONE, and for an id whose row was lost.
        self._same = np.array([*same, NONE], dtype=np.int64)
        self._own = np.array([*own, False], dtype=bool)

        # Of each stored stack's whole path.
        parents = np.array(self.parent, dtype=np.int64)
        self.depth = fold_up(parents, np.ones_like(parents), np.add)
        self.module_depth = fold_up(parents, (np.array(self.entered) >= 0).astype(int), np.add)
        self.has_user, self.in_backward_call, self.in_compiler = (
            fold_up(parents, self.frames_where(flag), np.logical_or)
            for flag in ("user", "starts_backward", "compiles")
        )

    def known(self, stored: Ints) -> Ints:
        return self._same.take(stored.clip(NONE, len(self._same) - 1))

    def ends_in_torchblame(self, stored: Ints) -> np.ndarray:
        return self._own.take(stored.clip(NONE, len(self._own) - 1))

    def frame(self, stack: int) -> Frame:
        return self.frames[self.frame_id[stack]]

    def frames_where(self, flag: str) -> np.ndarray:
        """For each stack, whether its innermost frame has this flag of `Frame`, or is `user`."""
        flags = [
            frame.author is Author.USER if flag == "user" else getattr(frame, flag)
            for frame in self.frames
        ]
        return at(np.array(flags, dtype=bool), np.array(self.frame_id, dtype=np.int64), False)

    def path(self, stack: int) -> list[int]:
        """From the outermost stack to this one."""
        path = []
        while stack >= 0:
            path.append(stack)
            stack = self.parent[stack]
        return path[::-1]

    def below(self, outer: int, inner: int) -> list[int]:
        """The part of `inner`'s path that `outer`'s lacks."""
        shared = set(self.path(outer))
        return [stack for stack in self.path(inner) if stack not in shared]

    def shared(self, groups: Ints, stacks: Ints) -> set[int]:
        """The stacks that are on the path of every member of some group."""
        # In depth-first order, what the first and the last member share, all share.
        sizes = [1] * (len(self.parent) + 1)
        for stack in reversed(range(len(self.parent))):
            sizes[self.parent[stack]] += sizes[stack]
        place, free = [0] * len(self.parent), [0] * len(sizes)
        for stack, parent in enumerate(self.parent):
            place[stack], free[stack] = free[parent], free[parent] + 1
            free[parent] += sizes[stack]
        members = pl.DataFrame({"group": groups, "place": np.array(place, dtype=np.int64)[stacks]})
        ends = members.group_by("group").agg(first=pl.min("place"), last=pl.max("place"))
        stack_at = np.argsort(place).tolist()
        return {
            stack
            for first, last in ends.select("first", "last").unique().iter_rows()
            for stack in set(self.path(stack_at[first])) & set(self.path(stack_at[last]))
        }

    def text(self, file: str) -> str:
        return str(self._texts.get(file) or "")

    def source(self, stack: int) -> str:
        frame = self.frame(stack)
        return "".join(self._texts.get(frame.file, "").split("\n")[frame.line - 1 : frame.line])

    def graft(self, base: int, branch: list[int]) -> int:
        """The stack that has the frames of `branch` below `base`, made if need be."""
        for stack in branch:
            base = self.child(base, self.frame_id[stack], self.entered[stack])
        return base

    def marked(self, base: int, function: str, key: str) -> int:
        """A stack that is blamed as `base` is, and is another one for each `key`."""
        if key not in self._marks:
            self._marks[key] = len(self.frames)
            self.frames.append(
                describe(SCRIPT_MODULE_MARKER, function, 0, FrameKind.SCRIPT, "", ())
            )
        return self.child(base, self._marks[key], NONE)

    def child(self, parent: int, frame_id: int, entered: int) -> int:
        stack = self._ids.setdefault((parent, frame_id, entered), len(self.parent))
        if stack == len(self.parent):
            self.parent.append(parent)
            self.frame_id.append(frame_id)
            self.entered.append(entered)
        return stack

    def has_branch(self, base: int, branch: list[int]) -> int:
        """How many frames of `branch` already hang below `base`."""
        for count, stack in enumerate(branch):
            base = self._ids.get((base, self.frame_id[stack], self.entered[stack]), NONE)
            if base < 0:
                return count
        return len(branch)

    def checkpoints_under(self, stack: int) -> list[int]:
        """The stacks that add one frame of torch.utils.checkpoint to this one."""
        found = (self._ids.get((stack, frame, NONE), NONE) for frame in self._checkpoint_frames)
        return [child for child in found if child >= 0]

    def table(self, loop_stacks: set[int]) -> pl.DataFrame:
        """`Linked.stacks`. Whole steps run under each of `loop_stacks`."""
        size = len(self.parent)
        models = self._model_forwards()
        # One spare slot, so that a parent of NONE reads the defaults.
        worth, library, anything, module, blamed, caller = ([NONE] * (size + 1) for _ in range(6))
        framework = [""] * (size + 1)
        for stack in self._ids.values():
            parent, frame = self.parent[stack], self.frame(stack)
            module[stack] = self.entered[stack] if self.entered[stack] >= 0 else module[parent]
            # The last resort. In a worker, `default_collate` says more than what it calls.
            last = anything[parent]
            in_loader = last >= 0 and self.frame(last).loads_data and not frame.loads_data
            anything[stack] = last if in_loader or frame.author is Author.BUILTIN else stack
            if frame.author is Author.USER or (frame.file, frame.function) in models:
                worth[stack] = stack
            else:
                worth[stack] = worth[parent]
                library[stack], framework[stack] = library[parent], framework[parent]
                if frame.author is Author.LIBRARY:
                    if parent in loop_stacks or not framework[stack]:
                        framework[stack] = frame.package
                    if frame.package == framework[stack]:
                        library[stack] = stack
            line = worth[stack]
            if library[stack] >= 0 and (line < 0 or line in loop_stacks):
                line = library[stack]
            blamed[stack] = line = line if line >= 0 else anything[stack]
            caller[stack] = self._caller(line, worth)

        frames = self._frame_table()
        rows = np.concatenate([self._same[:-1], np.arange(len(self._same) - 1, size)])

        def column(values: list[int]) -> Ints:
            return at(np.array(values, dtype=np.int64), rows)

        frame_ids = np.array(self.frame_id, dtype=np.int64)
        own = gather(frames, column(self.frame_id))
        return pl.DataFrame({"parent": column(self.parent)}).with_columns(
            *own.select(pl.exclude("user").name.prefix("frame_"), pl.col("user").fill_null(False)),
            pl.Series("blamed", column(blamed)),
            *gather(
                frames.select("file", "line", _OUTERMOST_FUNCTION), at(frame_ids, column(blamed))
            ),
            caller=column(caller),
            module=column(module),
        )

    def _caller(self, line: int, worth: list[int]) -> int:
        """A comprehension's frame is on the line that runs it, which is no caller of its own."""
        if line < 0:
            return NONE
        frame, caller = self.frame(line), worth[self.parent[line]]
        while caller >= 0 and frame.function.endswith(">"):
            above = self.frame(caller)
            if (above.file, above.line) != (frame.file, frame.line):
                break
            frame, caller = above, worth[self.parent[caller]]
        return caller

    def _frame_table(self) -> pl.DataFrame:
        rows = [(f.file, f.line, f.function, f.kind, f.author is Author.USER) for f in self.frames]
        return pl.DataFrame(rows, _FRAME_SCHEMA, orient="row")

    def _model_forwards(self) -> set[tuple[str, str]]:
        """The libraries' `forward` methods that call other modules, unlike those of leaf layers."""
        # Traces from 2021 have the frame that calls a module, but don't say which module.
        enters = self.frames_where("calls_module") | (np.array(self.entered) >= 0)
        models = set()
        for stack in np.flatnonzero(enters).tolist():
            above = self.parent[stack]
            while above >= 0 and not enters[above]:
                frame, above = self.frame(above), self.parent[above]
                if frame.is_forward and frame.author is Author.LIBRARY:
                    models.add((frame.file, frame.function))
        return models


def gather(frame: pl.DataFrame, rows: np.ndarray | pl.Series) -> pl.DataFrame:
    """The frame's rows by number, with nulls for NONE."""
    numbers = pl.Series(rows).cast(pl.get_index_type(), strict=False)
    if cast(int, numbers.max() or 0) < frame.height:
        return frame[numbers]  # needs no query, and so takes a fifth of the time
    return frame.select(pl.all().gather(numbers, null_on_oob=True))
