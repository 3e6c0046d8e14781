"""Reports how each DataLoader is set up, and applies the fixes that are its arguments."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader, get_worker_info

from torchblame.record.hooking.compat import outside_compiler
from torchblame.record.hooking.patches import Patches
from torchblame.trial.brief import Brief, Site
from torchblame.trial.inside.outbox import Outbox, calling_site

_SITE = "_torchblame_site"


class Loaders:
    def __init__(self, brief: Brief, outbox: Outbox, patches: Patches) -> None:
        self._brief, self._outbox = brief, outbox
        self._user_sites: dict[int, Site] = {}  # by the dataset's id
        patches.replace(DataLoader, "__init__", self._wrap_init)
        patches.replace(DataLoader, "__iter__", self._wrap_iter)

    def _wrap_init(self, original: Callable[..., None]) -> Callable[..., None]:
        signature = inspect.signature(original)

        @functools.wraps(original)
        def __init__(loader: DataLoader[Any], *args: Any, **kwargs: Any) -> None:
            if get_worker_info():
                return original(loader, *args, **kwargs)
            call = signature.bind(loader, *args, **kwargs)
            if changes := self._changes(call.arguments):
                call.arguments.update(changes)
                self._outbox.send("applied")
            original(*call.args, **call.kwargs)
            site, dataset = calling_site(), id(call.arguments["dataset"])
            if site and not site.library:
                self._user_sites[dataset] = site
            # Lightning and Accelerate build the user's loader again, with its arguments.
            vars(loader)[_SITE] = self._user_sites.get(dataset, site)
            return None

        return __init__

    def _changes(self, given: dict[str, Any]) -> dict[str, Any]:
        fix, workers = self._brief.fix, given.get("num_workers", 0)
        if fix == "workers" and workers < self._brief.value:
            return {"num_workers": self._brief.value}
        if fix == "persistent-workers" and workers and not given.get("persistent_workers"):
            return {"persistent_workers": True}
        if fix == "pinned-memory" and not given.get("pin_memory"):
            return {"pin_memory": True}
        return {}

    def _wrap_iter(self, original: Callable[[Any], Any]) -> Callable[[Any], Any]:
        @outside_compiler
        def report(loader: DataLoader[Any]) -> None:
            if self._brief.window is None and not get_worker_info():
                self._outbox.send(
                    "epoch",
                    site=vars(loader).get(_SITE),
                    dataset=type(loader.dataset).__name__,
                    size=_size(loader),
                    num_workers=loader.num_workers,
                    persistent_workers=bool(loader.persistent_workers),
                    pin_memory=bool(loader.pin_memory),
                )

        @functools.wraps(original)
        def __iter__(loader: DataLoader[Any]) -> Any:
            report(loader)
            return original(loader)

        return __iter__


def _size(loader: DataLoader[Any]) -> int | None:
    """It tells apart the loaders that one line makes, for training and for validation."""
    try:
        return len(loader.dataset)  # type: ignore[arg-type]
    except (TypeError, NotImplementedError):
        return None
