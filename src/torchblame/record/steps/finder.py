"""Finds the loop's steps from updates of the weights and from batches. Knows nothing of torch."""

from collections.abc import Hashable
from typing import NamedTuple, Protocol

TRAIN = "train"


class Steps(Protocol):
    """The step that is open. Its edges may be placed in the past."""

    stage: str | None  # None between steps
    start_ns: int
    closed: int  # the number that have ended, of all stages

    def may_end(self, now_ns: int) -> None:
        """This moment may be given to `close` later."""

    def close(self, stage: str, end_ns: int, found_by: str, sound: bool = True) -> None:
        """End it as a step of `stage`, and open the next. An unsound one holds foreign work."""

    def reopen(self, stage: str | None, start_ns: int) -> None:
        """Drop it, and open another."""


class Training(Protocol):
    """What is known of the program's training."""

    optimizer_exists: bool
    progress: int  # grows with each backward pass toward an update

    def grad_enabled(self) -> bool: ...


class _Batch(NamedTuple):
    start_ns: int
    grad_enabled: bool
    progress: int


class _Update(NamedTuple):
    updater: Hashable
    at_ns: int
    found_by: str


class StepFinder:
    """An *updater* is an optimizer, or what stands in for one, such as a line's backward pass.

    A *pass* of the loop has each updater once at most. A *site* is a DataLoader together with the
    line that takes batches from it.
    """

    def __init__(self, steps: Steps, training: Training) -> None:
        self._steps = steps
        self._training = training
        self._updaters: set[Hashable] = set()  # of this pass
        self._latest: _Update | None = None  # by the last of them
        self._closer: Hashable = None  # the one that ends a pass
        self._batches: dict[Hashable, _Batch] = {}  # from sites that may not be training's
        self._training_sites: set[Hashable] = set()
        self._no_grad_sites: set[Hashable] = set()  # fetched from before one update
        self._by_batch = False  # the open step is one batch
        self._has_trained = False

    @property
    def in_batch(self) -> bool:
        """Whether a batch has been taken that may yet prove to be a step."""
        return bool(self._batches)

    def is_whole_pass(self, updater: Hashable) -> bool:
        """Whether `updated` would close the open step now, and learn nothing."""
        return updater == self._closer and not (self._latest or self._batches or self._by_batch)

    def updated(self, updater: Hashable, at_ns: int, found_by: str) -> None:
        sound = self._steps.stage == TRAIN
        if self._latest and updater in self._updaters:
            # Only a repeat shows that the previous pass had ended, and with which updater.
            self._closer = self._latest.updater
            self._end_pass()
        self._updaters.add(updater)
        self._latest = _Update(updater, at_ns, found_by)
        if self._batches:
            self._adopt_sites()
        self._by_batch = False
        if updater == self._closer or not sound:
            self._end_pass(sound)

    def feeds_training(self, site: Hashable) -> bool:
        return site in self._training_sites

    def batch_wanted(self, site: Hashable, now_ns: int) -> None:
        if site in self._training_sites:
            if self._by_batch or self._steps.stage is None:
                self._switch(TRAIN, now_ns)
                self._batches.clear()
                self._by_batch = False
            return
        self._steps.may_end(now_ns)
        batch = _Batch(now_ns, self._training.grad_enabled(), self._training.progress)
        previous = self._batches.get(site)
        if previous:
            if stage := self._stage_of(previous, batch):
                if not self._by_batch or previous.start_ns > self._batch_start_ns():
                    self._switch(stage, previous.start_ns)
                self._steps.close(stage, now_ns, "batch")
                self._has_trained |= stage == TRAIN
                self._batches.clear()
                self._by_batch = True
        elif self._steps.stage is None:
            self._steps.reopen(TRAIN, now_ns)
        elif not batch.grad_enabled and not self._by_batch and self._closer is not None:
            self._switch("validate", now_ns)
            self._batches.clear()
            self._by_batch = True
        elif batch.grad_enabled and self._evaluating_without_grad():
            # Lightning counts its batches, so its loaders never say that they have ended.
            self._switch(TRAIN, now_ns)
            self._batches.clear()
            self._by_batch = False
        self._batches[site] = batch

    def batches_ended(self, site: Hashable, now_ns: int) -> None:
        if self._by_batch and site in self._batches:
            # Where training has a loader, its next step begins when it asks for a batch.
            self._steps.reopen(None if self._training_sites else TRAIN, now_ns)
            self._by_batch = False
        self._batches.pop(site, None)

    def forget_open_step(self) -> None:
        self._updaters.clear()
        self._batches.clear()
        self._latest, self._by_batch = None, False

    def finish(self, now_ns: int, failed: bool) -> None:
        if self._latest and not (failed and self._closer is not None):
            self._end_pass()
        elif self._by_batch and self._steps.stage and not failed:
            # The loop was left by `break`, so whatever came after it is inside this step.
            self._steps.close(self._steps.stage, now_ns, "batch", sound=False)

    def _adopt_sites(self) -> None:
        """A fetch without gradients must lead to an update twice: once may be a sanity check."""
        for sites in (self._training_sites, self._no_grad_sites):
            if len(sites) > 1000:  # a new loader for each epoch
                sites.clear()
        for site, batch in self._batches.items():
            proven = batch.grad_enabled or site in self._no_grad_sites
            (self._training_sites if proven else self._no_grad_sites).add(site)
        self._batches.clear()

    def _evaluating_without_grad(self) -> bool:
        return self._by_batch and not any(batch.grad_enabled for batch in self._batches.values())

    def _stage_of(self, batch: _Batch, following: _Batch) -> str | None:
        """None for a batch whose gradients wait for an update."""
        trained = batch.progress != following.progress
        if self._has_trained and self._closer is not None:
            return None if trained else "validate"
        if self._latest or self._training.optimizer_exists:
            evaluating = not trained and (self._latest or not batch.grad_enabled)
            return "validate" if evaluating else None
        return TRAIN if trained else "validate" if self._has_trained else "predict"

    def _batch_start_ns(self) -> int:
        return min(batch.start_ns for batch in self._batches.values())

    def _switch(self, stage: str, at_ns: int) -> None:
        if self._latest:
            self._end_pass()
        elif self._by_batch and self._steps.stage and at_ns > self._steps.start_ns:
            self._steps.close(self._steps.stage, at_ns, "batch")
        self._steps.reopen(stage, at_ns)

    def _end_pass(self, sound: bool = True) -> None:
        last, self._latest = self._latest, None
        self._updaters.clear()
        self._has_trained = True
        if last:
            self._steps.close(TRAIN, last.at_ns, last.found_by, sound)
