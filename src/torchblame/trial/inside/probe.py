"""Times the window, keeps the losses, and tells the other parts when the first step has ended."""

import collections
import functools
import gc
import random
import sys
import time
from collections.abc import Callable
from typing import Any

import torch

from torchblame.record import job
from torchblame.record.device.graphs import is_capturing, is_capturing_through_torch
from torchblame.record.hooking.compat import never_compile, outside_compiler
from torchblame.record.hooking.patches import Patches
from torchblame.trial.brief import Brief
from torchblame.trial.inside.data_check import DataCheck
from torchblame.trial.inside.loaders import Loaders
from torchblame.trial.inside.models import Models
from torchblame.trial.inside.outbox import Outbox, frames, package_of, site_of
from torchblame.trial.inside.settings import TorchSettings
from torchblame.trial.inside.steps import StepEnds

_BEAT_NS = 250_000_000
_MOST_LOSSES = 5000
_OLDEST_GENERATION = 2


class Probe:
    def __init__(self, brief: Brief, outbox: Outbox) -> None:
        self._brief, self._outbox = brief, outbox
        self._steps: collections.Counter[str] = collections.Counter()
        self._losses: list[torch.Tensor] = []
        self._start_ns = self._next_beat_ns = 0
        _seed(_rank())
        patches = Patches()
        if brief.check_data:
            DataCheck(outbox, patches)
        Loaders(brief, outbox, patches)
        self._settings = TorchSettings(brief, outbox, patches)
        self._models = Models(brief, outbox) if brief.watch_models else None
        patches.replace(torch.autograd, "backward", self._keeping_losses)
        StepEnds(self._step_ended, brief.step_at)
        if brief.window is None:
            gc.callbacks.append(self._note_collection)

    def _step_ended(self, stage: str, late: bool) -> None:
        if torch.utils.data.get_worker_info():
            return
        self._steps[stage] += 1
        number, window = self._steps[stage], self._brief.window
        if number == 1 and (window is None or stage == window.stage):
            self._first_step_ended(stage)
        if window is None:
            ns = _settled_ns()
            self._outbox.send("step", stage=stage, ns=ns, late=late, losses=self._take_losses())
        elif stage == window.stage and number == window.first:
            self._start_ns = _settled_ns()
        elif stage == window.stage and number == window.last:
            ns = _settled_ns() - self._start_ns
            self._outbox.send("timed", ns=ns, losses=self._take_losses())
        elif (now_ns := time.perf_counter_ns()) > self._next_beat_ns:
            self._next_beat_ns = now_ns + _BEAT_NS
            self._outbox.send("beat")

    def _first_step_ended(self, stage: str) -> None:
        modules = {str(frame.f_globals.get("__name__")) for frame in frames()}
        framework = None
        if any(name.startswith(("lightning.pytorch.", "pytorch_lightning.")) for name in modules):
            framework = "lightning"
        elif "transformers.trainer" in modules:
            framework = "transformers"
        sites = [site_of(frame) for frame in frames() if package_of(frame) != "torchblame"]
        stack = [site for site in sites if not site.library]
        self._outbox.send("loop", stage=stage, rank=_rank(), framework=framework, stack=stack)
        if self._models:
            self._models.first_step_ended()
        self._settings.first_step_ended()

    def _keeping_losses(self, backward: Callable[..., Any]) -> Callable[..., Any]:
        @outside_compiler
        def keep(loss: object) -> None:
            is_number = isinstance(loss, torch.Tensor) and loss.numel() == 1
            if is_number and len(self._losses) < _MOST_LOSSES and not is_capturing_through_torch():
                self._losses.append(loss.detach().clone())  # type: ignore[attr-defined]

        @functools.wraps(backward)
        @never_compile
        def call(tensors: object, *args: Any, **kwargs: Any) -> Any:
            keep(tensors)
            return backward(tensors, *args, **kwargs)

        return call

    def _take_losses(self) -> list[float]:
        """Reading one waits for its device, so a timed run reads them after its window."""
        losses, self._losses = self._losses, []
        return [float(abs(loss) if loss.is_complex() else loss) for loss in losses]

    def _note_collection(self, phase: str, details: dict[str, int]) -> None:
        if phase == "stop" and details["generation"] == _OLDEST_GENERATION and self._steps:
            self._outbox.send("collection")


def _settled_ns() -> int:
    """The time once the device has done all that it was given."""
    if torch.cuda.is_initialized() and not is_capturing():
        torch.cuda.synchronize()
    return time.perf_counter_ns()


def _rank() -> int:
    return (job.rank_from_process_group() or job.rank_from_environment() or (0, 1))[0]


def _seed(seed: int) -> None:
    """For a program that sets none. Its own seeds come later, and win."""
    random.seed(seed)
    torch.manual_seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed)
