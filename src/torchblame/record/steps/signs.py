"""Signs of an update that stand in for an optimizer's step. Knows nothing of torch.

A backward pass or a graph's replay may be a whole step, or a part of one that an optimizer has yet
to end. So such signs are kept until they have repeated often enough with no stronger one between.
"""

import dataclasses
from collections import Counter
from collections.abc import Hashable
from enum import Enum

from torchblame.record.steps.finder import StepFinder, Steps, Training

# Inner loops, as of an adversarial attack or of accumulation, are seldom longer than this.
LONG_PATIENCE = 100
_MOST_SITES = 1000


class Sign(Enum):
    """A step's `found_by`, the sign's strength, and the repeats after which it is believed."""

    OPTIMIZER = ("optimizer", 5, 1)
    GRAPH_OF_UPDATE = ("graph", 5, 1)  # an optimizer stepped while a graph was captured
    BACKWARD = ("backward", 4, 3)
    GRAD = ("grad", 4, 3)
    GRAPH_OF_BACKWARD = ("graph", 4, 3)
    GRAPH = ("graph", 3, 8)
    FUNCTIONAL_GRAD = ("grad", 2, 8)  # torch.func
    HIGHER_ORDER_GRAD = ("grad", 1, LONG_PATIENCE)  # create_graph: usually part of a loss

    def __init__(self, found_by: str, strength: int, patience: int) -> None:
        self.found_by, self.strength, self.patience = found_by, strength, patience

    def __gt__(self, other: "Sign") -> bool:
        return self.strength > other.strength


@dataclasses.dataclass
class _Accumulation:
    """Of one line that calls `backward()`."""

    unoffered: list[int] = dataclasses.field(default_factory=list)  # the ends of its passes
    passes: int = 0  # since an update was last seen
    per_update: int = 0  # 0: not known yet
    last_per_update: int = 0
    unseen_updates: bool = False  # as through `.data`, so that each pass counts as a step


class Signs:
    def __init__(self, finder: StepFinder, steps: Steps, training: Training) -> None:
        self.believed = 0  # the strength of the sign that ends steps
        self.heeds_backward = True  # asked twice in every step, so not worked out each time
        self._finder = finder
        self._steps = steps
        self._training = training
        self._kept: list[tuple[int, Hashable, Sign]] = []
        self._repeats: Counter[Hashable] = Counter()
        self._accumulations: dict[Hashable, _Accumulation] = {}

    def heeds(self, sign: Sign) -> bool:
        return sign.strength >= self.believed

    def believe_optimizers(self) -> None:
        self.believed, self.heeds_backward = Sign.OPTIMIZER.strength, False
        self.forget_open_step()

    def forget_open_step(self) -> None:
        self._kept.clear()
        self._repeats.clear()
        self._accumulations.clear()

    def offer(self, sign: Sign, site: Hashable, at_ns: int) -> None:
        if not self.heeds(sign) or at_ns <= self._steps.start_ns:
            return
        if sign.strength == self.believed:
            self._finder.updated(site, at_ns, sign.found_by)
            return
        if self._kept and (self._kept[0][0] <= self._steps.start_ns or sign > self._kept[0][2]):
            self._kept.clear()
            self._repeats.clear()
        if self._kept and self._kept[0][2] > sign:
            return
        self._kept.append((at_ns, site, sign))
        self._repeats[site] += 1
        awaits_stronger = self._training.optimizer_exists or self._finder.in_batch
        if self._repeats[site] >= (LONG_PATIENCE if awaits_stronger else sign.patience):
            self._believe_kept()

    def backward_began(self, site: Hashable, updated: bool) -> None:
        """`updated`: its weights or their gradients have changed since this line's last pass."""
        line = self._accumulations.get(site)
        if line and line.passes and updated:
            # The longer of two, since an epoch's last update may come early.
            line.per_update = max(line.passes, line.last_per_update)
            line.passes, line.last_per_update, line.unseen_updates = 0, line.passes, False
            self._offer_passes(site, line, every=False)

    def backward_ended(self, site: Hashable, now_ns: int) -> None:
        if len(self._accumulations) > _MOST_SITES:
            self._accumulations.clear()
        line = self._accumulations.setdefault(site, _Accumulation())
        line.passes += 1
        line.unoffered.append(now_ns)
        if line.passes >= LONG_PATIENCE and not (
            line.per_update or self._training.optimizer_exists
        ):
            line.unseen_updates = True
        if line.unseen_updates or line.passes == line.per_update:
            self._offer_passes(site, line, every=line.unseen_updates)

    def finish(self) -> None:
        """No stronger sign will come."""
        for site, line in list(self._accumulations.items()):
            self._offer_passes(site, line, every=not line.per_update)
        if max(self._repeats.values(), default=0) > 1:
            self._believe_kept()

    def _offer_passes(self, site: Hashable, line: _Accumulation, every: bool) -> None:
        ends, line.unoffered = line.unoffered, []
        for end_ns in ends if every else ends[-1:]:
            self.offer(Sign.BACKWARD, site, end_ns)

    def _believe_kept(self) -> None:
        kept, self._kept = sorted(self._kept, key=lambda entry: entry[0]), []
        self._repeats.clear()
        for at_ns, site, sign in kept:
            self.believed = sign.strength
            self.offer(sign, site, at_ns)
