"""The phases of whole functions: those that --phase names, and the user's own sources of data."""

import ast
import functools
import re
import warnings

import numpy as np

from torchblame.analysis.link.events import Events
from torchblame.analysis.model.frames import Author, Frame
from torchblame.analysis.model.intervals import Ints
from torchblame.analysis.model.stacks import Stacks
from torchblame.analysis.model.stages import PHASES, Phase
from torchblame.store.schema import NONE

_GETS = "get|next|load|fetch|read|make|build|prepare|sample|draw|random|iter|gen|generate"
_DATA = "(mini_?)?batch(es)?|data|examples?|inputs?"
_DATA_FUNCTION = re.compile(
    rf"_?(({_GETS})_(\w+_)?({_DATA})(_\w+)?|batch(es)?|collate(_\w+)?)|__(next|iter|getitem)__"
)


def function_phases(events: Events, training_stacks: Ints) -> Ints:
    """Each stack's phase, or NONE. `training_stacks` are those that have built a graph."""
    stacks = events.stacks
    phase_of_frame = [_named_phase(frame, stacks) for frame in stacks.frames]
    for frame_id in _data_frames(events, training_stacks):
        if phase_of_frame[frame_id] == NONE:
            phase_of_frame[frame_id] = Phase.DATA
    if all(phase == NONE for phase in phase_of_frame):
        return np.full(len(stacks.parent), NONE)
    phases = [NONE] * (len(stacks.parent) + 1)  # the spare slot answers for a root's parent
    for stack, (parent, frame_id) in enumerate(zip(stacks.parent, stacks.frame_id, strict=True)):
        own = phase_of_frame[frame_id] if frame_id >= 0 else NONE
        is_named = own != NONE and _named_phase(stacks.frames[frame_id], stacks) != NONE
        # The innermost that was named wins, and a guess yields to any.
        phases[stack] = own if is_named or phases[parent] == NONE else phases[parent]
    return np.array(phases[:-1], dtype=np.int64)


def _named_phase(frame: Frame, stacks: Stacks) -> int:
    for phase, file, function in stacks.phase_functions:
        name = "." + frame.function.replace(".<locals>", "")
        if frame.file == file and name.endswith(f".{function}") and phase in PHASES:
            return PHASES.index(phase)
    return NONE


def _data_frames(events: Events, training_stacks: Ints) -> list[int]:
    """The user's functions that are named like `get_batch`, or yield, and do no training."""
    stacks = events.stacks
    named, yielding = set(), set()
    for frame_id, frame in enumerate(stacks.frames):
        if frame.author is Author.USER:
            name = frame.function.rpartition(".")[2]
            if _DATA_FUNCTION.fullmatch(name):
                named.add(frame_id)
            elif any(frame.line in lines for lines in _generators(stacks.text(frame.file), name)):
                yielding.add(frame_id)
    if not (named or yielding):
        return []
    trains = (stacks.module_depth > 0) | stacks.in_backward_call
    trains |= stacks.frames_where("wraps_optimizer")[: len(trains)]
    trains[training_stacks[(training_stacks >= 0) & (training_stacks < len(trains))]] = True
    trainers = _functions_above(stacks, trains)
    # One that passes on a DataLoader's batches, to log progress say, makes no data.
    wrappers = _functions_above(stacks, stacks.frames_where("loads_data"))
    kept = {(id, trainers) for id in named} | {(id, trainers | wrappers) for id in yielding}
    return [id for id, barred in kept if _function(stacks.frames[id]) not in barred]


def _function(frame: Frame) -> tuple[str, str]:
    return frame.file, frame.function


def _functions_above(stacks: Stacks, marked: np.ndarray) -> frozenset[tuple[str, str]]:
    seen: set[int] = set()
    for stack in np.flatnonzero(marked).tolist():
        while stack >= 0 and stack not in seen and stacks.frame_id[stack] >= 0:
            seen.add(stack)
            stack = stacks.parent[stack]
    return frozenset(_function(stacks.frame(stack)) for stack in seen)


def _generators(text: str, name: str) -> list[range]:
    return _generators_by_name(text).get(name, [])


@functools.lru_cache(256)
def _generators_by_name(text: str) -> dict[str, list[range]]:
    """Their lines. Not decorated ones, which are mostly context managers."""
    found: dict[str, list[range]] = {}
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(text if "yield" in text else "")
    except (SyntaxError, ValueError, RecursionError):
        return found
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef) and not node.decorator_list and _yields(node):
            lines = range(node.lineno, (node.end_lineno or node.lineno) + 1)
            found.setdefault(node.name, []).append(lines)
    return found


def _yields(function: ast.FunctionDef) -> bool:
    pending: list[ast.AST] = list(function.body)
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Yield | ast.YieldFrom):
            return True
        if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
            pending += ast.iter_child_nodes(node)
    return False
