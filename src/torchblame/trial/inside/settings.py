"""Reports torch's and Python's settings, and applies the fixes that change them."""

import functools
import gc
import inspect
from collections.abc import Callable
from typing import Any

import torch

from torchblame.record.hooking.compat import never_compile
from torchblame.record.hooking.patches import Patches
from torchblame.trial.brief import Brief, Site
from torchblame.trial.inside.outbox import Outbox, calling_site

_FIRST_WITH_TF32 = 8


class TorchSettings:
    def __init__(self, brief: Brief, outbox: Outbox, patches: Patches) -> None:
        self._brief, self._outbox = brief, outbox
        self._frozen_at_start = gc.get_freeze_count()  # Python 3.12 starts with some
        self._threads_site: Site | None = None
        self._anomaly_sites: set[Site | None] = set()
        self._making_optimizer = False
        if brief.fix == "threads":
            torch.set_num_threads(brief.value)
            outbox.send("applied")
        patches.replace(torch, "set_num_threads", self._wrap_threads)
        patches.replace(torch, "set_anomaly_enabled", self._wrap_anomaly)
        for kind in vars(torch.optim).values():
            if isinstance(kind, type) and issubclass(kind, torch.optim.Optimizer):
                options = inspect.signature(kind.__init__).parameters
                if option := next((o for o in ("fused", "foreach") if o in options), None):
                    patches.replace(kind, "__init__", functools.partial(self._wrap_init, option))

    def first_step_ended(self) -> None:
        on_gpu = torch.cuda.is_initialized()
        self._outbox.send(
            "settings",
            threads=torch.get_num_threads(),
            threads_site=self._threads_site,
            gc_calmed=gc.get_freeze_count() > self._frozen_at_start or not gc.isenabled(),
            on_gpu=on_gpu,
            has_tf32=on_gpu and torch.cuda.get_device_capability()[0] >= _FIRST_WITH_TF32,
            uses_tf32=_uses_tf32(),
        )
        if self._brief.fix == "gc-freeze":
            gc.freeze()
            self._outbox.send("applied")
        elif self._brief.fix == "tf32":
            torch.set_float32_matmul_precision("high")
            self._outbox.send("applied")

    def _wrap_threads(self, original: Callable[[int], None]) -> Callable[[int], None]:
        def set_num_threads(count: int) -> None:
            if torch.utils.data.get_worker_info() is None:
                self._threads_site = calling_site()
            original(min(count, self._brief.value) if self._brief.fix == "threads" else count)

        return set_num_threads

    def _wrap_anomaly(self, original: Callable[..., None]) -> Callable[..., None]:
        @never_compile
        def set_anomaly_enabled(enabled: bool, *args: Any, **kwargs: Any) -> None:
            switch_off = self._brief.fix == "anomaly-off"
            if enabled and (site := calling_site()) not in self._anomaly_sites:
                self._anomaly_sites.add(site)
                self._outbox.send("applied" if switch_off else "anomaly", site=site)
            original(enabled and not switch_off, *args, **kwargs)

        return set_anomaly_enabled

    def _wrap_init(self, option: str, original: Callable[..., None]) -> Callable[..., None]:
        signature = inspect.signature(original)

        @functools.wraps(original)
        def __init__(optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> None:
            if self._making_optimizer:  # AdamW calls Adam's
                return original(optimizer, *args, **kwargs)
            call = signature.bind(optimizer, *args, **kwargs)
            given = call.arguments
            self._outbox.send(
                "optimizer",
                site=calling_site(),
                name=type(optimizer).__name__,
                option=option,
                has_option=bool(given.get(option)),
            )
            if self._brief.fix == "fused-optimizer" and not given.get(option):
                given.update({"foreach": None} | {option: True})
                self._outbox.send("applied")
            self._making_optimizer = True
            try:
                return original(*call.args, **call.kwargs)
            finally:
                self._making_optimizer = False

        return __init__


def _uses_tf32() -> bool:
    # From torch 2.9 on, the older getter raises once the newer setter has been used.
    if precision := getattr(torch.backends.cuda.matmul, "fp32_precision", None):
        return bool(precision == "tf32")
    return torch.get_float32_matmul_precision() != "highest"
