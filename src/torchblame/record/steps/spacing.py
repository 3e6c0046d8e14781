"""Which of the default schedule's later windows are worth recording."""

from collections import deque

from torchblame.record.steps.schedule import PERIOD, period_of

_STRIDES = (1, 4, 16)  # in periods
_PACE_SHIFT, _PACES_REMEMBERED = 1.15, 8
# Steps vary if a few are this far from the median, and have a share of the time worth knowing.
_ODD_FACTOR, _FEWEST_ODD, _ODD_SHARE = 1.5, 3, 0.05
_PATIENCE_WITH_VARIETY = 8  # it takes more windows to meet each kind of step


class Spacing:
    """For one stage. The longer the calm has lasted, the further apart windows lie.

    Each stride divides the next, so whatever a rank has seen, it records all the windows of a rank
    that has seen nothing. Those depend on the step number alone.
    """

    def __init__(self) -> None:
        self.lengths: deque[int] = deque(maxlen=PERIOD)  # of the latest unobserved steps
        self._calm_since = 0  # a period's number
        # Before each of the latest windows. A shared machine goes to and fro between a few.
        self._known_paces_ns: deque[int] = deque(maxlen=_PACES_REMEMBERED)

    def note_change(self, step: int) -> None:
        self._calm_since = period_of(step)

    def takes(self, window: range) -> bool:
        """Asked once, as it is about to begin."""
        period, lengths = period_of(window.start) + 1, sorted(self.lengths)
        pace_ns = lengths[len(lengths) // 2] if lengths else 0
        calm = period - self._calm_since
        if _vary(lengths, pace_ns):
            calm //= _PATIENCE_WITH_VARIETY
        # Lists: closing an unfinished generator would swallow a signal handler's exception.
        stride = min([stride for stride in _STRIDES if stride >= calm], default=_STRIDES[-1])
        alike = [ns for ns in self._known_paces_ns if not _differ(pace_ns, ns, _PACE_SHIFT)]
        if period % stride and alike:
            return False
        self._known_paces_ns.append(pace_ns)
        return True


def _vary(lengths: list[int], usual_ns: int) -> bool:
    low, high = usual_ns / _ODD_FACTOR, usual_ns * _ODD_FACTOR
    odd = [length for length in lengths if not low <= length <= high]
    return len(odd) >= _FEWEST_ODD and sum(odd) >= _ODD_SHARE * sum(lengths)


def _differ(one: int, other: int, factor: float) -> bool:
    return max(one, other) > min(one, other) * factor
