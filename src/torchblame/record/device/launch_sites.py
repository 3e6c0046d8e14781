"""Gives a launch the stack of the C call that it was made from."""

import bisect
from collections.abc import Iterable

Row = tuple[int, ...]


def launch_sites(launches: Iterable[Row], c_calls: Iterable[Row]) -> list[Row]:
    """`c_calls` have a thread, start, end and stack. Those of one thread never overlap."""
    calls = sorted(c_calls)
    sites: list[Row] = []
    for thread, _, start_ns, length_ns, correlation in launches:
        middle_ns = start_ns + length_ns // 2
        before = bisect.bisect(calls, (thread, middle_ns + 1)) - 1
        if before >= 0 and calls[before][0] == thread and middle_ns <= calls[before][2]:
            sites.append((start_ns, correlation, calls[before][3]))
    return sites
