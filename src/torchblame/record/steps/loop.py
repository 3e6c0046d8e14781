"""Takes each event of the program's loop to whichever rule may find a step in it."""

import gc
import threading
from collections.abc import Hashable
from time import perf_counter_ns, thread_time_ns
from types import FrameType
from typing import Any, Protocol

import torch
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from torchblame.record.device.graphs import is_capturing_through_torch as is_capturing
from torchblame.record.hooking.compat import never_compile
from torchblame.record.parts import Clock
from torchblame.record.steps.finder import StepFinder
from torchblame.record.steps.hooks.backward import BackwardPass, fingerprint, in_backward
from torchblame.record.steps.hooks.no_grad import is_torchs_own, stage_of_block
from torchblame.record.steps.hooks.optimizers import any_optimizer_was_made
from torchblame.record.steps.hooks.sites import caller_outside_torch, site_of
from torchblame.record.steps.inference import Inference
from torchblame.record.steps.interludes import Interludes, Moment, TrainSteps
from torchblame.record.steps.optimizers import Optimizers
from torchblame.record.steps.signs import Sign, Signs

_nodes_made = torch._C._autograd._get_sequence_nr
_IN_BACKWARD = "optimizer-in-backward"
_MOST_SITES = 1000


class KeptSteps(TrainSteps, Protocol):
    def close_unobserved(self, end_ns: int, found_by: str) -> bool:
        """End a training step the short way, if nothing else is due. If not, return False."""

    def begin_by_hand(self) -> None: ...

    def move_to(self, thread: int) -> None: ...


class LoopNotes:
    """What a recording notes about the loop, beside its steps. This one notes nothing."""

    def new_optimizer(self, optimizer: Optimizer) -> None: ...

    def new_iteration(self, loader: DataLoader[Any], start_ns: int) -> None: ...

    def fetched(self, start_ns: int, iterator: Any, batch: object = None) -> None: ...

    def generated(self, start_ns: int, end_ns: int, size: tuple[int, int, int]) -> None: ...

    def optimizer_stepped(self, optimizer: Optimizer, now_ns: int, may_end_step: bool) -> None: ...

    def gradients_made(self, backward: BackwardPass, now_ns: int) -> None:
        """In a program with no optimizer."""

    def step_ended_without_update(self, now_ns: int) -> None: ...

    def between_steps(self, paused_ns: int) -> None:
        """A step may have ended or begun. The program has waited since `paused_ns`."""


class Loop:
    def __init__(
        self,
        steps: KeptSteps,
        notes: LoopNotes | None = None,
        optimizers: Optimizers | None = None,
        clock: Clock = perf_counter_ns,
    ) -> None:
        self.thread = threading.get_ident()
        self.optimizer_exists = any_optimizer_was_made()
        self.progress = 0
        self.may_be_inference = True  # until the program trains
        self.program_marks_steps = False
        self._steps = steps
        self._notes = notes or LoopNotes()
        self._optimizers = optimizers or Optimizers()
        self._clock = clock
        self._finder = finder = StepFinder(steps, self)
        self._signs = Signs(finder, steps, self)
        self._interludes = Interludes(steps, self)
        self._inference = Inference(steps)
        self._graph_sign = Sign.GRAPH
        self._fingerprints: dict[Hashable, Hashable] = {}  # after each line's last backward pass
        self._accumulates = False  # whether any pass has, into `.grad`
        self._backward_runs = self._stepped_in_backward = False
        self._backward_end_ns = self._nodes_by_backward = self._nodes_per_pass = 0
        self._request_ns = 0

    @staticmethod
    def grad_enabled() -> bool:
        return torch.is_grad_enabled()

    @property
    def heeds_module_calls(self) -> bool:
        has_better = self.program_marks_steps or self._finder.in_batch or self._inference.generates
        return self.may_be_inference and not has_better

    # Optimizers

    def optimizer_made(self, optimizer: Optimizer) -> None:
        self.optimizer_exists = True
        self._optimizers.made(optimizer)
        if self.may_be_inference:
            self._training_began()

    def optimizer_stepped(self, optimizer: Optimizer, now_ns: int) -> None:
        role = self._optimizers.role_of(optimizer)
        if role is None:
            role = self._optimizers.add(optimizer)
            self._notes.new_optimizer(optimizer)
        if is_capturing():
            self._graph_sign = Sign.GRAPH_OF_UPDATE
        elif self.program_marks_steps or (self._backward_runs and in_backward()):
            self._stepped_in_backward = not self.program_marks_steps
            self._notes.optimizer_stepped(optimizer, now_ns, may_end_step=False)
        else:
            self._update(role, now_ns, "optimizer", optimizer)

    def _update(
        self, updater: Hashable, now_ns: int, found_by: str, optimizer: Optimizer | None
    ) -> None:
        if (
            threading.get_ident() == self.thread
            and self._finder.is_whole_pass(updater)
            and not self._interludes.candidate
            and self._steps.close_unobserved(now_ns, found_by)
        ):
            return
        self._follow_this_thread()
        if self.may_be_inference:
            self._training_began()
        self._signs.believe_optimizers()
        self._interludes.training_resumed()
        self._steps.may_end(now_ns)  # first, since the census would delay the device's mark
        if optimizer is not None:
            self._notes.optimizer_stepped(optimizer, now_ns, may_end_step=True)
        self._finder.updated(updater, now_ns, found_by)
        self._notes.between_steps(now_ns)

    # Backward passes and graphs

    @never_compile
    def backward_began(self) -> bool:
        self._backward_runs = True
        is_of_interest = self._signs.heeds_backward or self._interludes.candidate is not None
        return is_of_interest and not self.program_marks_steps

    def look_before(self, backward: BackwardPass) -> None:
        if self.may_be_inference:
            self._training_began()
        if self._interludes.candidate and threading.get_ident() == self.thread:
            self._end_interlude(None)
        if self._signs.heeds_backward and backward.accumulates and not is_capturing():
            now_ns, site = self._clock(), backward.sign_and_site()[1]
            self._follow_this_thread()
            self._signs.backward_began(site, _mark_of(backward) != self._fingerprints.get(site))
            self._notes.between_steps(now_ns)

    @never_compile
    def backward_ended(self, accumulated: bool) -> bool:
        nodes = _nodes_made()
        self._nodes_per_pass, self._nodes_by_backward = nodes - self._nodes_by_backward, nodes
        self._backward_runs, self._backward_end_ns = False, self._clock()
        self._accumulates |= accumulated
        # Beside `backward()`, `autograd.grad` makes a part of a loss, or a result.
        self.progress += accumulated or not self._accumulates
        if self.program_marks_steps:
            return not self.optimizer_exists  # the census needs its gradients
        return self._stepped_in_backward or self._signs.heeds_backward

    def look_after(self, backward: BackwardPass) -> None:
        now_ns = self._backward_end_ns
        if self._stepped_in_backward:
            self._update(_IN_BACKWARD, now_ns, _IN_BACKWARD, None)
        elif self._signs.heeds_backward:
            if is_capturing():
                self._graph_sign = max(self._graph_sign, Sign.GRAPH_OF_BACKWARD)
            else:
                self._offer_backward(backward, now_ns)

    @never_compile
    def backward_left(self) -> None:
        self._backward_runs = self._stepped_in_backward = False

    def _offer_backward(self, backward: BackwardPass, now_ns: int) -> None:
        sign, site = backward.sign_and_site()
        if sign is None or not self._signs.heeds(sign):
            return
        if not self.program_marks_steps:
            self._follow_this_thread()
            self._steps.may_end(now_ns)  # before the census, as in `_update`
        if not self.optimizer_exists:
            self._notes.gradients_made(backward, now_ns)
        if self.program_marks_steps:
            return
        if sign is Sign.BACKWARD:
            if len(self._fingerprints) > _MOST_SITES:
                self._fingerprints.clear()
            self._fingerprints[site] = _mark_of(backward)
            self._signs.backward_ended(site, now_ns)
        else:
            self._signs.offer(sign, site, now_ns)
        self._notes.between_steps(now_ns)

    def graph_replayed(self, site: Hashable) -> None:
        now_ns, sign = self._clock(), self._graph_sign
        if self.program_marks_steps or self._inference.generates or in_backward():
            return
        if not torch.is_grad_enabled():
            if self.heeds_module_calls:
                self._model_called(site, "graph")
        elif sign is Sign.GRAPH_OF_UPDATE:
            self.progress += 1
            self._update(site, now_ns, "graph", None)
        elif self._signs.heeds(sign):
            self.progress += sign is Sign.GRAPH_OF_BACKWARD
            self._follow_this_thread()
            self._steps.may_end(now_ns)
            self._signs.offer(sign, site, now_ns)
            self._notes.between_steps(now_ns)

    # DataLoaders

    def iteration_began(self, loader: DataLoader[Any], start_ns: int) -> None:
        self._notes.new_iteration(loader, start_ns)
        self._notes.fetched(start_ns, None)

    def fetched(self, start_ns: int, iterator: Any = None, batch: object = None) -> None:
        self._notes.fetched(start_ns, iterator, batch)

    def batch_wanted(self, site: Hashable, now_ns: int) -> None:
        if self.program_marks_steps or self._inference.generates:
            return
        if self.may_be_inference:
            self._inference.give_way(now_ns)
        if self._interludes.candidate and self._finder.feeds_training(site):
            self._end_interlude(now_ns)
        self._finder.batch_wanted(site, now_ns)
        if self._steps.start_ns == now_ns:
            self._notes.step_ended_without_update(now_ns)
            self._notes.between_steps(now_ns)

    def batches_ended(self, site: Hashable) -> None:
        if not (self.program_marks_steps or self._inference.generates):
            now_ns = self._clock()
            self._finder.batches_ended(site, now_ns)
            self._notes.between_steps(now_ns)

    # Work without gradients

    def gradients_off(self, frame: FrameType) -> None:
        steps = self._steps
        if self.program_marks_steps or not self.progress or is_torchs_own(frame):
            return
        in_forward = 2 * (_nodes_made() - self._nodes_by_backward) > self._nodes_per_pass
        if steps.train_steps and (in_forward or self._backward_end_ns > steps.start_ns):
            return
        caller, at, stage = caller_outside_torch(frame), self._moment(), steps.stage
        self._interludes.stretch_began(site_of(caller), lambda: stage_of_block(frame, caller), at)
        if steps.stage != stage:
            self._notes.between_steps(at.wall_ns)

    def gradients_on(self) -> None:
        if self._interludes.in_stretch:
            self._interludes.stretch_ended(self._moment())
        elif self.may_be_inference:
            self._inference.block_ended(self._clock())

    def _end_interlude(self, next_step_ns: int | None) -> None:
        if not self._interludes.in_stretch:
            now_ns = self._clock()
            self._interludes.training_resumed(next_step_ns)
            self._notes.between_steps(now_ns)

    def _moment(self) -> Moment:
        return Moment(self._clock(), thread_time_ns(), gc.get_count()[2])

    # Inference

    def module_called(self, site: Hashable) -> None:
        if self.heeds_module_calls:
            self._model_called(site, "module")

    def _model_called(self, site: Hashable, found_by: str) -> None:
        now_ns, closed = self._clock(), self._steps.closed
        self._inference.model_called(site, now_ns, found_by)
        if self._steps.closed != closed:
            self._notes.step_ended_without_update(now_ns)
            self._notes.between_steps(now_ns)

    def request_began(self, now_ns: int) -> None:
        if self.may_be_inference and not self.program_marks_steps:
            self._follow_this_thread()
            self._finder.forget_open_step()
            self._inference.request_began(now_ns)
            self._request_ns = now_ns
            self._notes.between_steps(now_ns)

    def token_made(self, now_ns: int) -> None:
        if self._generates_here():
            self._inference.token_made(now_ns)
            self._notes.step_ended_without_update(now_ns)
            self._notes.between_steps(now_ns)

    def request_ended(self, now_ns: int, size: tuple[int, int, int] | None) -> None:
        if self._generates_here():
            self._inference.request_ended(now_ns)
            if size:
                self._notes.generated(self._request_ns, now_ns, size)
            self._notes.between_steps(now_ns)

    def _generates_here(self) -> bool:
        marked, on_loop = self.program_marks_steps, threading.get_ident() == self.thread
        return self._inference.generates and on_loop and not marked

    def _training_began(self) -> None:
        self.may_be_inference = False
        if not self.program_marks_steps:
            now_ns = self._clock()
            self._inference.give_way(now_ns)
            if self._steps.start_ns == now_ns:
                self._notes.between_steps(now_ns)

    # Steps as the program, or --step-at, marks them

    def end_step(self, found_by: str = "manual") -> None:
        now_ns = self._clock()
        self.program_marks_steps = True
        self._follow_this_thread()
        if self._steps.close_unobserved(now_ns, found_by):
            return
        if self._steps.stage:
            self._notes.step_ended_without_update(now_ns)
            self._steps.close(self._steps.stage, now_ns, found_by)
        self._notes.between_steps(now_ns)

    def begin_step(self, stage: str | None) -> None:
        now_ns = self._clock()
        self.program_marks_steps = True
        self._follow_this_thread()
        self._steps.begin_by_hand()
        self._steps.reopen(stage, now_ns)
        self._notes.between_steps(now_ns)

    # Endings

    def forget_open_step(self) -> None:
        """Also after an exception of the program's has cut short any of these methods."""
        self._finder.forget_open_step()
        self._signs.forget_open_step()
        self._interludes.forget_open_step()
        self.backward_left()

    def finish(self, now_ns: int, failed: bool) -> None:
        if not self.program_marks_steps:
            self._signs.finish()
            self._inference.finish(now_ns, failed)
            if not failed:
                self._interludes.training_resumed()
            self._finder.finish(now_ns, failed)

    def _follow_this_thread(self) -> None:
        if threading.get_ident() != self.thread:
            self._steps.move_to(threading.get_native_id())
            self.thread = threading.get_ident()


def _mark_of(backward: BackwardPass) -> Hashable:
    weight = next(backward.weights(), None)
    return None if weight is None else fingerprint(weight)
