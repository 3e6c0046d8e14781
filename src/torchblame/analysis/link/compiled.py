"""torch.compile's regions: their call sites and, with --compile-lines, the lines inside them."""

import functools
from collections import Counter, defaultdict

import numpy as np
import polars as pl

from torchblame.analysis.link.events import REGION_NAME, Events
from torchblame.analysis.model.frames import Author
from torchblame.analysis.model.intervals import Ints, at
from torchblame.analysis.model.stages import Notice, Outline
from torchblame.store.schema import COMPILED_MODULE_MARKER, NONE
from torchblame.store.tables import Process

_SELF = "L['self']"
_CALL_SITES = Notice(
    "compiled-regions",
    "Each torch.compile region is blamed on its call site; the lines and modules inside it were "
    "not measured. To see them, record with --compile-lines (Inductor only).",
)
_SHARES = Notice(
    "fused-kernels",
    "A fused kernel's time is measured, but its split among the lines it covers is an estimate, by "
    "the tensor elements that each line touches. Such times are marked ~ (`estimated_ms`).",
)


class Shares(dict[int, dict[int, float]]):
    """Each stack that stands for several lines' work, with the parts that it is shared among."""

    def table(self) -> pl.DataFrame:
        rows = [(stack, *part) for stack, parts in self.items() for part in parts.items()]
        schema = {"stack": pl.Int64, "part": pl.Int64, "share": pl.Float64}
        return pl.DataFrame(rows, schema=schema, orient="row")


class Compiled:
    def __init__(self, events: Events, process: Process, shares: Shares) -> None:
        self._events, self._stacks = events, events.stacks
        self._in_region = functools.cache(self._stack_in_region)
        self._in_graph = functools.cache(self._stack_in_graph)
        self._module = functools.cache(self._find_module)
        is_region = events.named(events.ops, REGION_NAME)
        self._has_regions = is_region.any()
        # By operator: the innermost region around it, and the stack that called that.
        self._region = events.enclosing(is_region)
        self._site = self._call_sites(np.flatnonzero(is_region & (events.ops.stack >= 0)))

        self._paths: dict[tuple[str, int], Counter[int]] = defaultdict(Counter)
        rows = pl.DataFrame(process.tables["graph_lines"])
        rows = rows.with_columns(stack=self._stacks.known(rows["stack"].to_numpy()))
        for file, line, stack, weight in rows.filter(pl.col("stack") >= 0).iter_rows():
            self._paths[file, line][stack] += max(weight, 1)
        self._shares = shares
        self._modules: dict[int, tuple[str, str, str]] = {
            number: (root, path, kind)
            for number, root, path, kind in pl.DataFrame(process.tables["modules"]).iter_rows()
        }
        self._module_ids = {key: number for number, key in self._modules.items()}

    def in_regions(self, op: Ints, own: Ints) -> Ints:
        """The stacks to blame for work with its `own` stack, inside operator `op` (or NONE)."""
        if not self._has_regions:
            return own.copy()
        stack, site = own.copy(), at(self._site, at(self._region, op))
        rows = np.flatnonzero(site >= 0)
        # The region's own time is its guards and its fused kernels, wherever it was entered from.
        entered_from = self._events.ops.stack[self._region[op[rows]]]
        inner = np.where(own[rows] == entered_from, site[rows], own[rows])
        stack[rows] = list(map(self._in_region, site[rows].tolist(), inner.tolist()))
        return stack

    def in_graphs(self, blamed: Ints, own: Ints) -> Ints:
        """Where `own` is a kernel call in a generated file, hang its lines below `blamed`."""
        if self._paths:
            rows = np.flatnonzero((blamed != own) & (blamed >= 0) & (own >= 0))
            blamed[rows] = list(map(self._in_graph, blamed[rows].tolist(), own[rows].tolist()))
        return blamed

    def warnings(self) -> list[Notice]:
        if self._shares and self._paths:
            return [_SHARES]
        return [_CALL_SITES] if (self._site >= 0).any() and not self._paths else []

    def _call_sites(self, regions: Ints) -> Ints:
        """After a graph break, the rest of a function is a region too, called by its beginning."""
        events = self._events
        site = np.full(len(self._region), NONE)
        outers = at(self._region, events.parent[regions])
        entries = set(events.ops.stack[regions].tolist())
        for region, outer in zip(regions.tolist(), outers.tolist(), strict=True):
            site[region] = stack = int(events.ops.stack[region])
            if self._stacks.frame(stack).author is Author.TORCH or self._is_called(region):
                continue
            if outer >= 0:
                site[region] = site[outer]
            elif self._stacks.parent[stack] in entries:  # it began in the step before
                site[region] = self._stacks.parent[stack]
        return site

    def _is_called(self, region: int) -> bool:
        """A callee's frames hang below the region's stack; a function's rest replaces its top."""
        events, first = self._events, region + 1
        if first == len(events.parent) or events.parent[first] != region:
            return False
        return int(events.ops.stack[region]) in self._stacks.path(int(events.ops.stack[first]))[:-1]

    def _stack_in_region(self, site: int, own: int) -> int:
        """A compiled graph is blamed on its call site; what runs eagerly at a break, on itself."""
        branch = self._stacks.below(site, own)
        eager = not any(self._stacks.frame(stack).runs_graph for stack in branch)
        for stack in reversed(branch):
            frame = self._stacks.frame(stack)
            if frame.runs_graph:
                break
            if frame.author is Author.USER or (eager and frame.author is Author.LIBRARY):
                is_header = self._stacks.source(stack).lstrip().startswith(("def ", "@"))
                return site if is_header else own
        return site

    def _stack_in_graph(self, site: int, own: int) -> int:
        stacks = self._stacks
        for stack in reversed(stacks.path(own)):
            frame = stacks.frame(stack)
            if paths := self._paths.get((frame.file, frame.line)):
                break
            if frame.author is Author.USER:  # the body of a custom operator
                return site
        else:
            return site
        parts: Counter[int] = Counter()
        for path, weight in paths.items():
            parts[self._graft(site, path)] += weight
        # What can't be shared, such as a bar on the timeline, goes to the largest part. The
        # generated frame below it keeps one kernel's stack apart from another's.
        whole = stacks.graft(parts.most_common(1)[0][0], [stack])
        if len(parts) > 1:
            self._shares[whole] = {part: weight / parts.total() for part, weight in parts.items()}
        return whole

    def _graft(self, site: int, path: int) -> int:
        """One graph serves all like modules, so its markers are resolved at each call site."""
        stacks, base = self._stacks, site
        entered = (stacks.entered[stack] for stack in reversed(stacks.path(site)))
        known: tuple[tuple[str, int], ...] = ((_SELF, next((m for m in entered if m >= 0), NONE)),)
        for stack in stacks.path(path):
            frame, module = stacks.frame(stack), NONE
            if frame.file == COMPILED_MODULE_MARKER:
                kind, _, expression = frame.function.partition(" ")
                module = self._module(kind, expression, known)
                known = ((expression, module), *known)
            base = stacks.child(base, stacks.frame_id[stack], module)
        return base

    def _find_module(self, kind: str, expression: str, known: tuple[tuple[str, int], ...]) -> int:
        """Inside a module that is `known` by its expression, else the only one that fits."""
        for prefix, outer in known:
            if outer >= 0 and f"{expression}.".startswith(f"{prefix}."):
                root, path, _ = self._modules[outer]
                path = (path + expression.removeprefix(prefix)).lstrip(".")
                if (root, path, kind) in self._module_ids:
                    return self._module_ids[root, path, kind]
        tail = "." + expression.partition(".")[2]
        fitting = [
            number
            for number, (_, path, other) in self._modules.items()
            if other == kind and (tail == "." or not path or _same_end(tail, f".{path}"))
        ]
        return fitting[0] if len(fitting) == 1 else NONE


def share_out(linked: Outline, rows: pl.DataFrame, sums: list[str]) -> pl.DataFrame:
    """A fused kernel's row becomes one for each line that it covers; these have a `share`."""
    shares = linked.shares()
    if shares.is_empty():
        return rows.with_columns(share=pl.lit(None, pl.Float64))
    rows = rows.with_columns(pl.col("stack").cast(pl.Int64))
    return rows.join(shares, on="stack", how="left", maintain_order="left").with_columns(
        *((pl.col(key) * pl.col("share").fill_null(1)).cast(rows.schema[key]) for key in sums),
        stack=pl.coalesce("part", "stack"),
    )


def _same_end(first: str, second: str) -> bool:
    return first.endswith(second) or second.endswith(first)
