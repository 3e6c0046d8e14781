"""Turns torch.profiler (Kineto) traces into the tables of a recording."""

from collections.abc import Sequence
from pathlib import Path

from torchblame.importers.discovery import TraceGroup, find_traces
from torchblame.importers.kineto import read_group
from torchblame.store.tables import Process

__all__ = ["TraceGroup", "find_traces", "read_group", "read_traces"]


def read_traces(paths: Sequence[Path]) -> list[Process]:
    """Every process in the given trace files and folders."""
    return [process for group in find_traces(paths) for process in read_group(group)]
