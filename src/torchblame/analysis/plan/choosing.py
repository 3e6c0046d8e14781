"""Which modules a pattern names, and which are the cheapest to checkpoint."""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase

import polars as pl

from torchblame.analysis.model.wording import listed
from torchblame.analysis.plan.checkpoints import ModuleCall, outermost
from torchblame.errors import TorchblameError

_NUMBER = re.compile(r"\d+")


class Modules:
    def __init__(self, table: pl.DataFrame, calls: list[ModuleCall]) -> None:
        self.calls = calls
        self._rows: dict[int, tuple[str, str, str]] = {
            call.module: table.select("root", "path", "class").row(call.module) for call in calls
        }
        self._several_roots = len({root for root, path, _ in self._rows.values() if path}) > 1

    def name(self, module: int) -> str:
        root, path, _ = self._rows[module]
        needs_root = self._several_roots or path[:1].isdigit()
        return f"{root}.{path}" if path and needs_root else path or root

    def matching(self, pattern: str) -> set[int]:
        """By the whole path, else by its end, else by class."""
        names = {m: (path, f"{root}.{path}", kind) for m, (root, path, kind) in self._rows.items()}
        tests: list[Callable[[str, str, str], bool]] = [
            lambda path, full, kind: bool(path) and fnmatchcase(path, pattern),
            lambda path, full, kind: fnmatchcase(full, pattern),
            lambda path, full, kind: fnmatchcase(path, f"*.{pattern}"),
            lambda path, full, kind: kind == pattern,
        ]
        for test in tests:
            if found := {module for module, known in names.items() if test(*known)}:
                return found
        known = [f"'{family}'" for family in self.patterns(self._by_depth())]
        raise TorchblameError(
            "plan-no-module",
            f"--checkpoint {pattern!r} names no module that was called and has a backward pass. "
            + (f"Try {listed(known, 6)}." if known else "This step has none."),
        )

    def patterns(self, modules: Iterable[int]) -> list[str]:
        return list(dict.fromkeys(_NUMBER.sub("*", self.name(module)) for module in modules))

    def in_short(self, modules: list[int]) -> list[str]:
        """Their names, or a pattern where it names exactly some of them."""
        names = {self.name(module): module for module in modules}
        for pattern in self.patterns(modules):
            matched = {call.module for call in outermost(self.calls, self.matching(pattern))}
            if len(matched) > 1 and matched <= set(modules):
                names = {pattern if m in matched else name: m for name, m in names.items()}
        return list(names)

    def _by_depth(self) -> list[int]:
        inner = [call for call in self.calls if self._rows[call.module][1]]
        callers = {module for call in self.calls for module in call.callers}
        return [c.module for c in sorted(inner, key=lambda c: c.module not in callers)]

    def families(self) -> list[list[int]]:
        """What one would checkpoint together: like places, one class, or one depth."""
        groups: dict[object, dict[int, None]] = defaultdict(dict)
        for call in self.calls:
            root, path, kind = self._rows[call.module]
            if path and len(call.saved) > (call.output >= 0):
                for key in ((root, _NUMBER.sub("*", path)), kind, len(call.callers)):
                    groups[key][call.module] = None
        return [list(family) for family in dict.fromkeys(map(tuple, groups.values()))]


def cheapest(
    families: list[list[int]],
    peak_with: Callable[[list[int]], int],
    cost_of: Callable[[list[int]], float],
    worth: Callable[[int], float],
    limit_bytes: int,
) -> list[int]:
    """The modules that fit the limit at the least cost, or else those that come closest."""
    fitting: list[tuple[float, float, list[int]]] = []
    closest: list[tuple[float, float, list[int]]] = [(peak_with([]), 0, [])]
    for family in families:
        # The last to run forward is recomputed at once, which saves nothing.
        ranked = [*sorted(family[:-1], key=worth, reverse=True), family[-1]]
        peak, most = min((peak_with(ranked[:n]), n) for n in (len(ranked) - 1, len(ranked)))
        if peak > limit_bytes:
            closest.append((peak, cost_of(ranked[:most]), ranked[:most]))
            continue
        count = bisect_left(range(most), True, key=lambda n: peak_with(ranked[:n]) <= limit_bytes)
        fitting.append((cost_of(ranked[:count]), count, ranked[:count]))
    return min(fitting or closest)[2]
