"""A stall as `Run.stalls`."""

from typing import Any

import polars as pl

from torchblame.analysis.stalls.results import Place, Stall, Stalled
from torchblame.analysis.stalls.wording import doing

_PLACE = {"file": pl.String, "line": pl.Int64, "function": pl.String}
_RANKS = pl.List(pl.Int64)
_COLLECTIVE = {"name": pl.String, "group": pl.String, "sequence": pl.Int64, "bytes": pl.Int64}
_MEMBERS = {"absent": _RANKS, "differing": _RANKS, "unseen": _RANKS}
_WHO = {"rank": pl.Int64, "role": pl.String, "worker": pl.Int64, "thread": pl.String}
_STATE = {
    "host": pl.String,
    "pid": pl.Int64,
    "state": pl.String,
    "stage": pl.String,
    "step": pl.Int64,
    "since_ms": pl.Float64,
    "awaited": pl.Boolean,
}
_SCHEMA: dict[str, Any] = {
    **_WHO,
    **_PLACE,
    **_STATE,
    "waits_for": pl.String,
    "waits_for_ranks": _RANKS,
    "doing": pl.String,
    "collective": pl.Struct({**_COLLECTIVE, **_PLACE, **_MEMBERS}),
    "stack": pl.List(pl.Struct(_PLACE)),
}


def stall_table(stall: Stall | None) -> pl.DataFrame:
    return pl.DataFrame([_row(member) for member in stall.members] if stall else [], _SCHEMA)


def backward_line(stacks: pl.DataFrame) -> Place | None:
    """From `Run.stacks`; None unless the program has just one."""
    calls = stacks.filter(frame_function="_engine_run_backward").drop_nulls("file")
    lines = calls.select(*_PLACE).unique()
    return Place(*lines.row(0)) if lines.height == 1 else None


def _row(member: Stalled) -> dict[str, Any]:
    call = member.unfinished
    return {
        **{key: getattr(member, key) for key in (*_WHO, *_STATE)},
        **_place(member.place),
        "waits_for": member.wait,
        "waits_for_ranks": list(call.awaited) if call else None,
        "doing": doing(member) or None,
        "collective": call
        and {
            **{key: getattr(call, key) for key in _COLLECTIVE},
            **_place(call.place),
            **{key: list(getattr(call, key)) for key in _MEMBERS},
        },
        "stack": [_place(frame) for frame in member.stack],
    }


def _place(place: Place | None) -> dict[str, Any]:
    return place._asdict() if place else dict.fromkeys(_PLACE)
