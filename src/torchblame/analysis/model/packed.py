"""Keeps what a rank gives small until it is merged: a job may have a thousand."""

import pickle
from collections.abc import Iterator
from typing import Generic, TypeVar, cast

import polars as pl
import pyarrow as pa

T = TypeVar("T")


class Packed(Generic[T]):
    def __init__(self, value: T) -> None:
        pickled = pickle.dumps(value)
        self._size = len(pickled)
        self._bytes: bytes = pa.Codec("zstd", 1).compress(pickled, asbytes=True)

    def open(self) -> T:
        """A new copy each time."""
        pickled = pa.Codec("zstd").decompress(self._bytes, self._size, asbytes=True)
        return cast(T, pickle.loads(pickled))


class RankCosts:
    """Each rank's rows of `Run.costs`, with `rank` and `peak_bytes`: a few ranks at a time."""

    def __init__(self) -> None:
        self._parts: list[tuple[set[int], Packed[pl.DataFrame]]] = []

    def add(self, costs: pl.DataFrame) -> None:
        self._parts.append((set(costs["rank"].unique()), Packed(costs)))

    def __iter__(self) -> Iterator[pl.DataFrame]:
        return (part.open() for _, part in self._parts)

    def of(self, rank: int) -> pl.DataFrame:
        holders = [part for ranks, part in self._parts if rank in ranks]
        return (holders[0] if holders else self._parts[0][1]).open().filter(rank=rank)
