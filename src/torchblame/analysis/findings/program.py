"""What the program is made of and does already, as its stacks and its source show."""

import re
from typing import Literal

import numpy as np
import polars as pl

from torchblame.analysis.link.events import ints
from torchblame.analysis.model.intervals import fold_up
from torchblame.analysis.model.run import Run

Place = tuple[str | None, int | None]
Framework = Literal["lightning", "transformers"]

NOWHERE: Place = None, None
FRAME_FILE = pl.col("frame_file").str.replace_all("\\", "/", literal=True)

_TRAINERS: dict[Framework, str] = {
    "lightning": r"(^|/)(lightning/pytorch|pytorch_lightning)/(trainer|loops)/",
    "transformers": r"(^|/)transformers/trainer\.py$",
}
_COMPILED = r"^(Torch-Compiled Region|CompiledFunction|triton_(poi|red|per)_)"


def runs_through(run: Run, files: str) -> bool:
    """Whether some stack has a file that matches this pattern."""
    return bool(run.stacks.select(FRAME_FILE.unique().str.contains(files).any()).item())


def framework(run: Run) -> Framework | None:
    """The one whose Trainer runs the loop."""
    return next((name for name, files in _TRAINERS.items() if runs_through(run, files)), None)


def compiles(run: Run) -> bool:
    return run.compiles.height > 0 or run.costs["op"].unique().str.contains(_COMPILED).any()


def replays_graphs(run: Run) -> bool:
    by_name = lines_with(run, r"""["'](reduce-overhead|max-autotune)["']""")
    return bool(by_name) or runs_through(run, r"torch/(cuda/graphs|_inductor/cudagraph_trees)\.py$")


def under(run: Run, frames: pl.Expr) -> pl.Expr:
    """Of a row with a `stack`: whether that has such a frame."""
    marked = run.stacks.select(frames.fill_null(False)).to_series().to_numpy()
    below = fold_up(ints(run.stacks, "parent"), marked, np.logical_or)
    return pl.col("stack").is_in(np.flatnonzero(below).tolist())


def lines_with(run: Run, pattern: str) -> list[Place]:
    """In those of the user's files that are on a stack. Comments and imports don't count."""
    code = re.compile(rf"(?!\s*(from|import)\b)[^#]*?(?:{pattern})")
    return [
        (file, number)
        for file in run.stacks.filter("user")["frame_file"].unique().sort()
        for number, text in enumerate(run.sources.get(file, "").split("\n"), 1)
        if code.match(text)
    ]


def line_with(run: Run, pattern: str) -> Place | None:
    """None unless there is just one."""
    places = lines_with(run, pattern)
    return places[0] if len(places) == 1 else None


def above_modules(run: Run, stack: int) -> int:
    """The stack that calls the outermost module on this one."""
    stacks = run.stacks
    while stack >= 0 and stacks["root"][stack] is not None and stacks["parent"][stack] >= 0:
        stack = stacks["parent"][stack]
    return stack


def model_call(run: Run, stack: int) -> Place:
    """The line that `above_modules` blames."""
    stack = above_modules(run, stack)
    return (run.stacks["file"][stack], run.stacks["line"][stack]) if stack >= 0 else NOWHERE


def users_line(run: Run, stack: int) -> Place:
    """The innermost line of the user's own on this stack."""
    stacks = run.stacks
    while stack >= 0 and not stacks["user"][stack]:
        stack = stacks["parent"][stack]
    return (stacks["frame_file"][stack], stacks["frame_line"][stack]) if stack >= 0 else NOWHERE
