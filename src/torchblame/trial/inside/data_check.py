"""Fingerprints every batch, with chance taken out of loading.

Workers have random streams of their own, and persistent ones shift the main stream, so a harmless
fix changes augmentations and the shuffle as another seed would. Here every draw that loading makes
is seeded by its place in the data. Batches that still differ are different data.
"""

import contextlib
import functools
import hashlib
import itertools
import random
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from torch.utils.data._utils.fetch import _IterableDatasetFetcher, _MapDatasetFetcher
from torch.utils.data.dataloader import _BaseDataLoaderIter

from torchblame.record.hooking.compat import outside_compiler
from torchblame.record.hooking.patches import Patches
from torchblame.trial.inside.outbox import Outbox

_DEEPEST = 6
_set_num_threads = torch.set_num_threads


class DataCheck:
    def __init__(self, outbox: Outbox, patches: Patches) -> None:
        self._outbox = outbox
        self._epoch = 0  # of any loader
        for owner, name, wrapper in (
            (DataLoader, "__iter__", self._begin_epoch),
            (_BaseDataLoaderIter, "__init__", self._make_iterator),
            (_BaseDataLoaderIter, "_reset", self._reset),
            (_BaseDataLoaderIter, "_next_index", self._next_index),
            (_BaseDataLoaderIter, "__next__", self._next_batch),
            (_IterableDatasetFetcher, "__init__", _open_stream),
            (_IterableDatasetFetcher, "fetch", _fetch_from_stream),
            (_MapDatasetFetcher, "fetch", _fetch_by_index),
        ):
            patches.replace(owner, name, functools.partial(_around, wrapper))

    def _begin_epoch(self, original: Callable[..., Any], loader: Any) -> Any:
        self._epoch += 1
        return original(loader)

    def _make_iterator(self, original: Callable[..., Any], iterator: Any, loader: Any) -> None:
        state = loader.generator and loader.generator.get_state()
        self._reset(original, iterator, loader)
        iterator._base_seed = 0
        if loader.generator:
            loader.generator.set_state(state)

    def _reset(self, original: Callable[..., Any], iterator: Any, *args: Any, **named: Any) -> None:
        iterator._checked_epoch, iterator._checked_indices = self._epoch, itertools.count(1)
        with _seeded(self._epoch, 0):
            original(iterator, *args, **named)

    def _next_index(self, original: Callable[..., Any], iterator: Any) -> Any:
        with _seeded(iterator._checked_epoch, next(iterator._checked_indices)):
            return original(iterator)

    def _next_batch(self, original: Callable[..., Any], iterator: Any) -> Any:
        if get_worker_info():
            return original(iterator)
        send = functools.partial(
            self._outbox.send,
            "batch",
            epoch=iterator._checked_epoch,
            dataset=type(iterator._dataset).__name__,
            stream=isinstance(iterator._dataset, IterableDataset),
            workers=iterator._num_workers,
        )
        try:
            batch = original(iterator)
        except StopIteration:
            send(digest=None)
            raise
        digest = hashlib.sha1(usedforsecurity=False)
        for content in _contents(batch, _DEEPEST):
            digest.update(content)
        send(digest=digest.hexdigest()[:16])
        return batch


def _around(wrapper: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    return outside_compiler(call)


def _open_stream(original: Callable[..., Any], fetcher: Any, *args: Any, **named: Any) -> None:
    fetcher._checked_fetches = itertools.count(1)
    with _seeded(0):
        original(fetcher, *args, **named)


def _fetch_from_stream(original: Callable[..., Any], fetcher: Any, index: Any) -> Any:
    # Every worker gets the same seeds, so those that read the same samples give equal batches.
    with _seeded(next(fetcher._checked_fetches)), _one_thread():
        return original(fetcher, index)


def _fetch_by_index(original: Callable[..., Any], fetcher: Any, index: Any) -> Any:
    indices = index if isinstance(index, list) else [index]
    with _seeded(*(i for i in indices if isinstance(i, int))), _one_thread():
        return original(fetcher, index)


@contextlib.contextmanager
def _seeded(*place: int) -> Iterator[None]:
    seed, generator = hash(place) % 2**32, torch.default_generator
    states = random.getstate(), np.random.get_state(), generator.get_state()
    random.seed(seed)
    np.random.seed(seed)
    generator.manual_seed(seed)
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        generator.set_state(states[2])


@contextlib.contextmanager
def _one_thread() -> Iterator[None]:
    """As in a worker. A sum's last bits depend on how many threads share it."""
    threads = torch.get_num_threads()
    _set_num_threads(1)
    try:
        yield
    finally:
        _set_num_threads(threads)


def _contents(value: Any, depth: int) -> Iterator[bytes]:
    if isinstance(value, torch.Tensor):
        if value.is_nested:
            yield from _contents(value.unbind(), depth)
        elif value.is_sparse:
            yield from _contents((value._indices(), value._values()), depth)
        elif value.layout == torch.strided:
            flat = value.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
            yield flat.view(torch.uint8).numpy().tobytes()
    elif isinstance(value, np.ndarray | np.generic) and value.dtype != object:
        yield value.tobytes()
    elif isinstance(value, str | bytes | int | float):
        yield ascii(value).encode()
    elif depth:
        if isinstance(value, Mapping):
            parts = list(value.values())
        elif isinstance(value, list | tuple | np.ndarray):
            parts = list(value)
        else:
            parts = list(getattr(value, "__dict__", {}).values())
        for part in parts:
            yield from _contents(part, depth - 1)
