"""Listens to DataLoaders."""

import functools
import itertools
import sys
import threading
import weakref
from collections.abc import Callable, Hashable
from time import perf_counter_ns
from typing import Any, Protocol

from torch.utils.data import DataLoader
from torch.utils.data.dataloader import _BaseDataLoaderIter

from torchblame.record.hooking.compat import never_compile
from torchblame.record.hooking.patches import Patches, hide_frame
from torchblame.record.hooking.wrapping import Guard
from torchblame.record.program.objects import attributes

never_compile(attributes)

_MOST_LOADERS = 1000


class LoaderListener(Protocol):
    def iteration_began(self, loader: DataLoader[Any], start_ns: int) -> None: ...

    def batch_wanted(self, site: Hashable, now_ns: int) -> None:
        """`site` is the loader with the line that asks. Not for a loader inside a dataset."""

    def batches_ended(self, site: Hashable) -> None: ...

    def fetched(self, start_ns: int, iterator: Any = None, batch: object = None) -> None:
        """`iterator` is the one that gave `batch`, if any did."""


def hook_loaders(patches: Patches, listener: LoaderListener, guard: Guard, aside: Guard) -> None:
    """`aside` guards what leaves the steps alone, and so may run on several threads at once."""
    wanted, ended = guard(listener.batch_wanted), guard(listener.batches_ended)
    began, fetched = aside(listener.iteration_began), aside(listener.fetched)
    fetching, loaders = _Fetching(), _Loaders()
    meet = aside(loaders.meet)

    def wrap_next(original: Callable[[Any], Any]) -> Callable[[Any], Any]:
        @never_compile
        def __next__(iterator: Any) -> Any:
            caller = sys._getframe().f_back or sys._getframe()
            site = loaders.number_of(iterator), id(caller.f_code), caller.f_lineno
            nested = fetching.now
            del caller
            if not nested:
                wanted(site, perf_counter_ns())
            start_ns = perf_counter_ns()
            try:
                fetching.now = True
                batch = original(iterator)
            except BaseException as error:
                fetching.now = nested
                if issubclass(type(error), StopIteration):
                    fetched(start_ns)
                    if not nested:
                        ended(site)
                hide_frame(error)
                raise
            fetching.now = nested
            fetched(start_ns, iterator, batch)
            return batch

        # Dynamo never traces into torch's own `__next__`, and must not into this one.
        __next__._torchdynamo_disable = True  # type: ignore[attr-defined]
        __next__._torchdynamo_disable_msg = None  # type: ignore[attr-defined]
        return functools.update_wrapper(__next__, original)

    def wrap_get_iterator(original: Callable[[Any], Any]) -> Callable[[Any], Any]:
        @never_compile
        def _get_iterator(loader: DataLoader[Any]) -> Any:
            start_ns = perf_counter_ns()
            try:
                iterator = original(loader)
            except BaseException as error:
                hide_frame(error)
                raise
            meet(loader, iterator)
            began(loader, start_ns)
            return iterator

        return functools.update_wrapper(_get_iterator, original)

    patches.replace(_BaseDataLoaderIter, "__next__", wrap_next)
    patches.replace(DataLoader, "_get_iterator", wrap_get_iterator)


class _Loaders:
    """An iterator has only its loader's sampler, whose address a later one may be given."""

    def __init__(self) -> None:
        self._by_address: dict[int, tuple[weakref.ref[DataLoader[Any]], int]] = {}
        self._numbers = itertools.count()

    def meet(self, loader: DataLoader[Any], iterator: Any) -> None:
        known = self._by_address.get(address := _sampler_address(iterator))
        if known is None or known[0]() is None:
            if len(self._by_address) >= _MOST_LOADERS:
                met = list(self._by_address.items())[-_MOST_LOADERS // 2 :]
                self._by_address = dict(met)
            self._by_address[address] = weakref.ref(loader), next(self._numbers)

    def number_of(self, iterator: Any) -> int:
        known = self._by_address.get(address := _sampler_address(iterator))
        return known[1] if known else address


def _sampler_address(iterator: Any) -> int:
    return id(attributes(iterator).get("_index_sampler"))


class _Fetching(threading.local):
    now = False
