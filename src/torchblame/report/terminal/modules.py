"""The terminal's module tree."""

from collections.abc import Iterator

from rich.text import Text

from torchblame.analysis.breakdowns.lines import ranks_by_device
from torchblame.analysis.model.run import Run
from torchblame.analysis.time.folding import Node, module_tree
from torchblame.report.terminal.lines import per_step
from torchblame.report.terminal.text import Column, count, figure, grid, heading, plain, plural

_SMALLEST_SHARE = 0.01
_ALL_CRITICAL = 0.95  # of a module's time; if each has that, the column would only repeat it


def section(run: Run, width: int, limit: int, fold: bool = False) -> list[Text]:
    """The `limit` costliest modules. `fold` joins repeated layers, and leaves out trifles."""
    if run.modules.is_empty():
        return []
    cost = "device_ms" if ranks_by_device(run) else "total_ms"
    nodes = list(_walk(module_tree(run.modules, cost, fold)))
    costs = sorted((node[cost] or 0 for node, _ in nodes), reverse=True)
    least = max(costs[:limit][-1], _SMALLEST_SHARE * costs[0] * fold)
    kept = [(node, depth) for node, depth in nodes if (node[cost] or 0) >= least][:limit]
    hidden = sum(len(node.rows) for node, _ in nodes) - sum(len(node.rows) for node, _ in kept)
    nodes = kept

    figures = {"total": "total_ms", "fwd": "forward_ms", "bwd": "backward_ms"}
    figures |= {"GPU": "device_ms"} if run.device else {}
    if not fold and (run.modules["critical_ms"] < _ALL_CRITICAL * run.modules[cost]).any():
        figures["critical"] = "critical_ms"
    steps = run.summary.divisor
    titles = [*figures, "calls"]
    numbers = [
        [
            *(figure(node[key] and node[key] / steps) for key in figures.values()),
            count(node["calls"] / steps) if node["calls"] else "",
        ]
        for node, _ in nodes
    ]
    widths = [max(map(len, column)) for column in zip(titles, *numbers, strict=True)]
    room = width - sum(widths) - 2 * (len(titles) + 1)
    rows: list[list[str | Text]] = [
        [*cells, _label(node, depth, room)]
        for cells, (node, depth) in zip(numbers, nodes, strict=True)
    ]
    columns = [*map(Column, titles), Column(left=True, keep_end=True)]
    lines = [heading("Modules", f"{per_step(run)}, children included"), *grid(columns, rows, width)]
    if hidden:
        indent = " " * (width - room)
        lines.append(plain(f"{indent}{plural(hidden, 'more module')}: --by module", "dim"))
    return lines


def _walk(roots: list[Node]) -> Iterator[tuple[Node, int]]:
    """Each node with its depth, in the order shown."""
    pending = [(root, 0) for root in reversed(roots)]
    while pending:
        node, depth = pending.pop()
        # A list of like layers would only repeat the figures of its one folded child.
        if [child.path for child in node.children] != [f"{node.path}.*"] or node["calls"]:
            yield node, depth
            depth += 1
        pending += [(child, depth) for child in reversed(node.children)]


def _label(node: Node, depth: int, room: int) -> Text:
    """The class is the first thing to go when a path is long."""
    label = plain(" " * depth + (node.path or node.root), "" if node.path else "bold")
    if node.path.endswith("*"):
        label.append(f" ×{len(node.rows)}", "dim")
    name = plain(f"  {node['class']}", "dim")
    is_news = node["class"] and (node.path or node["class"] != node.root)
    if is_news and label.cell_len + name.cell_len <= room:
        label.append_text(name)
    return label
