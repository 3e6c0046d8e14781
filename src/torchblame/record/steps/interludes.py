"""Sets evaluation and rollouts apart from the training steps around them. Knows nothing of torch.

With no DataLoader, all that shows of them is a *stretch*: a block that runs without gradients. Most
stretches belong to their step, as a teacher's forward pass does. An *interlude* comes between two
steps, not at every one, and takes longer than a step.
"""

import dataclasses
from collections.abc import Callable, Hashable
from typing import NamedTuple, Protocol

from torchblame.record.steps.finder import TRAIN, Steps, Training

_SHORTEST_NS, _LEAST_CPU_NS = 5_000_000, 1_000_000
# For a block of every step that now and then holds an evaluation too. Its time on a core must grow
# as well, or a busy machine would make interludes.
_LONGER_THAN_STEP, _MORE_CPU_THAN_USUAL = 2, 4
_MOST_SITES = 1000


class TrainSteps(Steps, Protocol):
    @property
    def train_steps(self) -> int: ...

    @property
    def recent_train_ns(self) -> int:
        """The shorter of the last two steps."""


class Moment(NamedTuple):
    wall_ns: int
    cpu_ns: int  # of this thread
    collector_count: int  # falls at a full garbage collection


@dataclasses.dataclass
class _Site:
    stage: str
    last_progress: int | None = None
    routine: bool = False  # it has run in two steps in a row
    cpu_ns: int = 0  # of its last stretch
    opens_interlude: bool = False


@dataclasses.dataclass
class _Candidate:
    opener: _Site
    start_ns: int
    steps_closed: int  # any step that ends meanwhile, as a batch, has taken its place
    is_open_step: bool
    end_ns: int = 0
    inside_ns: int = 0
    cpu_ns: int = 0
    openings: int = 0


class Interludes:
    def __init__(self, steps: TrainSteps, training: Training) -> None:
        self.candidate: _Candidate | None = None
        self._steps = steps
        self._training = training
        self._sites: dict[Hashable, _Site] = {}
        self._stretch: tuple[_Site, Moment] | None = None

    def stretch_began(self, key: Hashable, stage_of: Callable[[], str], at: Moment) -> None:
        """Only for one that comes after a backward pass, and before the next step's forward."""
        steps = self._steps
        if self.candidate and self.candidate.steps_closed != steps.closed:
            self.candidate = None
        if self._stretch or not (self.candidate or steps.stage in (TRAIN, None)):
            return
        if key not in self._sites:
            if len(self._sites) > _MOST_SITES:
                self._sites.clear()
            self._sites[key] = _Site(stage_of())
        # Counted in backward passes, since the first steps are found only after a while.
        site, progress = self._sites[key], self._training.progress
        if site.last_progress is not None:
            passes_since = progress - site.last_progress
            site.routine |= passes_since > 0 and passes_since * steps.train_steps <= 1.5 * progress
        site.last_progress = progress
        self._stretch = site, at
        if steps.train_steps and not site.routine and not self.candidate:
            self.candidate = _Candidate(site, at.wall_ns, steps.closed, site.opens_interlude)
            if site.opens_interlude:  # known in advance, so that its own schedule can apply
                steps.reopen(site.stage, at.wall_ns)

    def stretch_ended(self, at: Moment) -> None:
        if not self._stretch:
            return
        (site, began), self._stretch = self._stretch, None
        wall_ns, cpu_ns = at.wall_ns - began.wall_ns, at.cpu_ns - began.cpu_ns
        usual_cpu_ns, site.cpu_ns = site.cpu_ns, cpu_ns
        if site.routine:
            if not (
                wall_ns >= _LONGER_THAN_STEP * self._steps.recent_train_ns > 0
                and cpu_ns >= _MORE_CPU_THAN_USUAL * usual_cpu_ns + _LEAST_CPU_NS > _LEAST_CPU_NS
                and at.collector_count >= began.collector_count
            ):
                return
            if not self.candidate:
                self.candidate = _Candidate(site, began.wall_ns, self._steps.closed, False)
        if candidate := self.candidate:
            self._steps.may_end(at.wall_ns)
            candidate.end_ns = at.wall_ns
            candidate.inside_ns += wall_ns
            candidate.cpu_ns += cpu_ns
            candidate.openings += site is candidate.opener

    @property
    def in_stretch(self) -> bool:
        return self._stretch is not None

    def training_resumed(self, at_ns: int | None = None) -> None:
        """Only now is it known that no more stretches follow. `at_ns`: the next step's start."""
        candidate, steps = self.candidate, self._steps
        self.forget_open_step()
        if not candidate or candidate.steps_closed != steps.closed:
            return
        stage = candidate.opener.stage
        if candidate.is_open_step and steps.stage != stage:
            return
        candidate.opener.opens_interlude = is_interlude = self._is_interlude(candidate)
        if is_interlude:
            if not candidate.is_open_step:
                steps.reopen(stage, candidate.start_ns)
            steps.close(stage, candidate.end_ns, "no-grad")
            steps.reopen(TRAIN, at_ns or candidate.end_ns)
        elif candidate.is_open_step:
            steps.reopen(TRAIN, candidate.start_ns)

    def forget_open_step(self) -> None:
        self.candidate = self._stretch = None

    def _is_interlude(self, candidate: _Candidate) -> bool:
        length_ns = candidate.end_ns - candidate.start_ns
        # A rollout's stretches are short, with the environment between them.
        is_one_piece = candidate.openings > 2 or 2 * candidate.inside_ns >= length_ns
        is_long = length_ns >= max(self._steps.recent_train_ns, _SHORTEST_NS)
        return is_one_piece and is_long and candidate.cpu_ns >= _LEAST_CPU_NS
