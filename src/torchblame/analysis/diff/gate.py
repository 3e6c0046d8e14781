"""`diff --fail-above`."""

from typing import NamedTuple

from torchblame.analysis.diff.results import Diff


class Outcome(NamedTuple):
    fails: bool
    message: str | None  # for stderr


def judge(diff: Diff, limit: float) -> Outcome:
    """Fails if the typical step, or all time after warm-up, rose past `limit` and its noise."""
    allowed = f"past the limit of {limit * 100:g}%"
    measures = [
        ("the step time", diff.step, diff.step_cause),
        ("the time after warm-up", diff.total, diff.total_cause),
    ]
    failed = [measure for measure in measures if measure[1].exceeds(limit)]
    if failed:
        what, change, cause = failed[-1 if diff.total_leads else 0]
        where = f" The largest change is {cause}." if cause else ""
        return Outcome(True, f"{what} rose {change.change:.1%}, {allowed}.{where}")
    for what, change, _ in measures:
        if change.change > limit:
            return Outcome(
                False,
                f"warning [too-noisy]: {what} rose {change.change:.1%}, {allowed} but within the "
                f"noise of ±{change.noise:.1%}, so this passes. "
                "For a finer gate, run more steps or use a quieter machine.",
            )
    return Outcome(False, None)
