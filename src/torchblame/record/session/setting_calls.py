"""Notes where the program changes those of torch's settings that a finding may name."""

import sys
import threading
from typing import Any

import torch

from torchblame.record.hooking.compat import outside_compiler
from torchblame.record.hooking.patches import Patches
from torchblame.record.hooking.wrapping import RAISED, between
from torchblame.record.parts import Part, PartContext
from torchblame.record.steps.hooks.sites import Site, caller_outside_torch, site_of

_MOST_PLACES = 64


class SettingCalls(Part):
    def __init__(self, context: PartContext) -> None:
        self._context = context
        self._thread = threading.get_ident()
        self._places: set[Site] = set()
        self._patches = patches = Patches()
        threads, anomaly = (
            between(None, outside_compiler(context.guarded(note)))
            for note in (self._threads_set, self._anomaly_set)
        )
        patches.replace(torch, "set_num_threads", threads)
        patches.replace(torch.autograd.set_detect_anomaly, "__init__", anomaly)
        patches.replace(torch.autograd.detect_anomaly, "__enter__", anomaly)

    def close(self) -> None:
        self._patches.undo()

    def _threads_set(self, _args: Any, result: object) -> None:
        # The thread that pins a loader's batches sets a number of its own.
        if result is not RAISED and threading.get_ident() == self._thread:
            self._note("threads")

    def _anomaly_set(self, _args: Any, _result: object) -> None:
        if torch.is_anomaly_enabled():
            self._note("anomaly_detection")

    def _note(self, setting: str) -> None:
        place, context = site_of(caller_outside_torch(sys._getframe())), self._context
        if place not in self._places and len(self._places) < _MOST_PLACES:
            self._places.add(place)
            row = setting, context.clock(), context.observer.stack()
            context.rows["setting_calls"].append(row)
