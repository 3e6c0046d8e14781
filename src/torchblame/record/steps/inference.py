"""The steps of a program that does not train and has no DataLoader. Knows nothing of torch."""

from collections.abc import Hashable

from torchblame.record.steps.finder import TRAIN, Steps
from torchblame.record.steps.schedule import FIRST_WINDOW_STEPS, WARMUP_STEPS
from torchblame.record.steps.signs import LONG_PATIENCE

PREDICT, PREFILL, DECODE = "predict", "prefill", "decode"
# A loop that is no longer has been observed whole, and its events show its edges better.
_LONGEST_LEFT_TO_THE_READER = WARMUP_STEPS + FIRST_WINDOW_STEPS
_MOST_SITES = 1000


class Inference:
    """A step runs from one call of the model to the next, or is one token of `generate`."""

    def __init__(self, steps: Steps) -> None:
        self.generates = False  # then tokens are the steps, whatever else the loop has
        self._steps = steps
        self._calls: dict[Hashable, list[int]] = {}  # by site, in the order of their first
        self._calls_since = 0  # the steps that had closed by then
        self._leader: Hashable = None  # the site whose calls begin steps
        self._found_by = "module"
        self._block_end_ns = 0

    def model_called(self, site: Hashable, now_ns: int, found_by: str) -> None:
        """An outermost module, or a graph, is called without gradients."""
        steps = self._steps
        if self.generates:
            return
        if site == self._leader and steps.stage == PREDICT:
            steps.close(PREDICT, now_ns, found_by)
            return
        if self._calls_since != steps.closed or len(self._calls) > _MOST_SITES:
            self._calls, self._calls_since = {}, steps.closed
        steps.may_end(now_ns)
        calls = self._calls.setdefault(site, [])
        calls.append(now_ns)
        self._found_by = found_by
        if len(calls) >= LONG_PATIENCE:
            self._choose_leader(fewest_calls=2)

    def block_ended(self, now_ns: int) -> None:
        """Gradients are on again: the last step ends here, if no call follows."""
        if self._leader is not None or self._calls:
            self._steps.may_end(now_ns)
            self._block_end_ns = now_ns

    def request_began(self, now_ns: int) -> None:
        self._end_calls(now_ns)
        self.generates = True
        self._steps.reopen(PREFILL, now_ns)

    def token_made(self, now_ns: int) -> None:
        if self._steps.stage in (PREFILL, DECODE):
            self._steps.close(self._steps.stage, now_ns, "generate")
            self._steps.reopen(DECODE, now_ns)

    def request_ended(self, now_ns: int) -> None:
        self._steps.reopen(None, now_ns)

    def give_way(self, now_ns: int) -> None:
        """The program trains after all, or takes its steps from a DataLoader."""
        if self._leader is not None or self.generates:
            self._end_calls(now_ns)
            self._steps.reopen(TRAIN, now_ns)
        self._calls, self.generates = {}, False

    def finish(self, now_ns: int, failed: bool) -> None:
        if self._calls and self._calls_since == self._steps.closed:
            self._choose_leader(fewest_calls=_LONGEST_LEFT_TO_THE_READER + 1)
        if not failed:
            self._end_calls(now_ns)

    def _choose_leader(self, fewest_calls: int) -> None:
        """Of an encoder called once a pass and a decoder called often, it is the encoder."""
        longest_ns = max(calls[-1] - calls[0] for calls in self._calls.values())
        site, calls = next(
            (site, calls)
            for site, calls in self._calls.items()
            if 2 * (calls[-1] - calls[0]) >= longest_ns
        )
        if len(calls) >= fewest_calls:
            self._leader, self._calls = site, {}
            self._steps.reopen(PREDICT, calls[0])
            for call_ns in calls[1:]:
                self._steps.close(PREDICT, call_ns, self._found_by)

    def _end_calls(self, now_ns: int) -> None:
        leader, self._leader, self._calls = self._leader, None, {}
        if leader is not None and self._steps.stage == PREDICT:
            end_ns = self._block_end_ns if self._block_end_ns > self._steps.start_ns else now_ns
            # What follows the loop may be inside it.
            self._steps.close(PREDICT, end_ns, self._found_by, sound=False)
