"""Finds the work that a target of `--what-if` names."""

import difflib
import fnmatch
import re

import numpy as np
import polars as pl

from torchblame.analysis.link.events import ints
from torchblame.analysis.model.intervals import fold_up
from torchblame.analysis.model.stages import PHASES
from torchblame.analysis.model.wording import short_place
from torchblame.analysis.replay.changes import COMM
from torchblame.errors import TorchblameError

_LINE = re.compile(r"(.+):([0-9]{1,9})")
_SUGGESTED, _LONGEST_NAME = 4, 80
_SHORTEST_PART = 4  # of a kernel's name


class Targets:
    def __init__(self, stacks: pl.DataFrame, kernels: list[str]) -> None:
        self._stacks, self._kernels = stacks, kernels
        self._modules: list[tuple[str, str]] = (
            stacks.select("root", "path").drop_nulls().unique(maintain_order=True).rows()
        )

    def find(self, target: str) -> tuple[str, pl.Expr]:
        """What kind of thing it is, and its work."""
        if target == "comm":
            return "comm", COMM
        if target in PHASES:
            return "phase", (pl.col("phase") == target) & ~COMM
        if (line := self._line(target)) is not None:
            return "line", line
        for pattern in (target, f"*.{target}"):  # the whole of a path, or else its end
            if (module := self._module(pattern)) is not None:
                return "module", module & ~COMM
        is_part = len(target) >= _SHORTEST_PART and target not in self._kernels
        if names := [k for k in self._kernels if (target in k if is_part else target == k)]:
            return "kernel", pl.col("kernel").is_in(names)
        raise TorchblameError(
            "unknown-target",
            f"--what-if {target!r} is no line, module, kernel or phase that ran in the recorded "
            f"steps. The nearest: {', '.join(self._nearest(target))}.",
        )

    def _under(self, marked: pl.Expr) -> pl.Expr:
        """With all that those stacks call."""
        flags = self._stacks.select(marked.fill_null(False)).to_series().to_numpy()
        below = fold_up(ints(self._stacks, "parent"), flags, np.logical_or)
        return pl.col("stack").is_in(np.flatnonzero(below).tolist())

    def _files(self, end: str) -> list[str]:
        end = "/" + end.replace("\\", "/").removeprefix("./").lstrip("/")
        files = self._stacks["frame_file"].drop_nulls().unique().sort()
        return [file for file in files if ("/" + file.replace("\\", "/")).endswith(end)]

    def _line(self, target: str) -> pl.Expr | None:
        if not (match := _LINE.fullmatch(target)):
            return None
        file = pl.col("frame_file")
        here = file.is_in(self._files(match[1])) & (pl.col("frame_line") == int(match[2]))
        found = self._stacks.filter(here)
        files = (
            (found.filter("user") if found["user"].any() else found)["frame_file"].unique().sort()
        )
        if match[1] in files:
            files = files.filter(files == match[1])
        if len(files) > 1:
            raise TorchblameError(
                "ambiguous-target",
                f"--what-if {target!r} fits several files. Give more of the path: "
                f"{', '.join(files[:_SUGGESTED])}.",
            )
        return self._under(here & (file == files[0])) if len(files) else None

    def _module(self, target: str) -> pl.Expr | None:
        """A container such as a `ModuleList` is never called, and is known by what it holds."""
        paths = [
            f"{root}.{path}"
            for root, path in self._modules
            for name in ([path] if path else []) + [f"{root}.{path}".rstrip(".")]
            if any(fnmatch.fnmatchcase(name, p) for p in (target, f"{target}.*")) or name == target
        ]
        return self._under(pl.format("{}.{}", "root", "path").is_in(paths)) if paths else None

    def _nearest(self, target: str) -> list[str]:
        lines = self._stacks.select("file", "line").drop_nulls().unique().sort("file", "line")
        if (match := _LINE.fullmatch(target)) and (files := self._files(match[1])):
            distance = (pl.col("line") - int(match[2])).abs()
            near = lines.filter(pl.col("file").is_in(files)).sort(distance, maintain_order=True)
            if near.height:
                return [short_place(*row) for row in near.head(_SUGGESTED).iter_rows()]
        names = [
            "comm",
            *PHASES,
            *(short_place(*row) for row in lines.iter_rows()),
            *(path or root for root, path in self._modules),
            *(kernel[:_LONGEST_NAME] for kernel in self._kernels),
        ]
        unique = list(dict.fromkeys(names))
        return difflib.get_close_matches(target[:_LONGEST_NAME], unique, _SUGGESTED, cutoff=0)
