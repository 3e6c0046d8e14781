import { useMemo, useState } from "preact/hooks";
import { Search } from "../components/Controls";
import { Empty } from "../components/Layout";
import { LineLink } from "../components/LineLink";
import { figure, heat, useOrder, withData, type Column } from "../components/Table";
import { bytes, count, percent, time } from "../lib/format";
import { largest, matches } from "../lib/math";
import { usePlace } from "../lib/place";
import type { Module } from "../payload";
import { lineAt, perStep, useReport } from "../report";

const ROWS_AT_FIRST = 40;
const MOST_ROWS = 2000;
const MOST_INDENTS = 20;

interface Node extends Module {
  above: Node | null;
  children: Node[];
  depth: number;
  ms: number;
}

function grow(modules: Module[]): Node[] {
  const nodes: Node[] = [];
  for (const module of modules) {
    const above = module.parent === null ? null : nodes[module.parent]!;
    const ms = (module.forward_ms ?? 0) + (module.backward_ms ?? 0);
    nodes.push({ ...module, above, children: [], depth: above ? above.depth + 1 : 0, ms });
    above?.children.push(nodes.at(-1)!);
  }
  return nodes;
}

/** Opens level after level, the costliest branches first, until the tree about fills the window. */
function openAtFirst(nodes: Node[]): Set<Node> {
  const open = new Set<Node>();
  let rows = 0;
  for (const node of [...nodes].sort((a, b) => a.depth - b.depth || b.ms - a.ms)) {
    const fits = rows + node.children.length <= ROWS_AT_FIRST;
    if (node.above && !(open.has(node.above) && fits)) continue;
    open.add(node);
    rows += node.children.length;
  }
  return open;
}

function withAncestors(nodes: Node[]): Set<Node> {
  const all = new Set<Node>();
  for (let node of nodes as (Node | null)[])
    for (; node && !all.has(node); node = node.above) all.add(node);
  return all;
}

function Tree() {
  const report = useReport();
  const query = usePlace().params.q;
  const nodes = useMemo(() => grow(report.modules), [report]);
  const [open, setOpen] = useState(() => openAtFirst(nodes));
  const hits = query ? nodes.filter((node) => matches(query, node.path, node.class)) : [];
  const [found, kept] = [new Set(hits), withAncestors(hits)];
  const toggle = (node: Node) =>
    setOpen(new Set(open.has(node) ? [...open].filter((each) => each !== node) : [...open, node]));

  const name = (node: Node) => {
    const label = found.has(node) ? <mark>{node.name}</mark> : node.name;
    return (
      <span
        class="branch"
        style={{ "--depth": Math.min(node.depth, MOST_INDENTS) }}
        title={node.path}
      >
        {node.children.length > 0 && !query ? (
          <button aria-expanded={open.has(node)} onClick={() => toggle(node)}>
            {label}
          </button>
        ) : (
          <span>{label}</span>
        )}
        {node.class !== node.name && <small>{node.class}</small>}
      </span>
    );
  };
  const max = largest(nodes, (node) => Math.max(node.forward_ms ?? 0, node.backward_ms ?? 0));
  const share = (ms: number | null) => percent(ms, report.steps.mean_ms);
  const columns = withData<Node>(
    [
      { title: "Module", class: "wide", cell: name, value: (node) => node.name },
      { title: "Costliest line", cell: (node) => <LineLink line={lineAt(report, node.line)} /> },
      figure("Calls", (node) => node.calls || null, count),
      heat("Forward", nodes, (node) => node.forward_ms, time, "forward", max),
      heat("Backward", nodes, (node) => node.backward_ms, time, "backward", max),
      figure("Share", (node) => node.ms, share),
      heat("Device", nodes, (node) => node.device_ms, time, "device"),
      heat("Live at peak", nodes, (node) => node.peak_bytes, bytes, "memory"),
    ] satisfies Column<Node>[],
    nodes,
  );
  const { head, sorted } = useOrder(columns, "sort");
  const rows: Node[] = [];
  const pending: Node[] = [];
  const queue = (level: Node[]) => {
    for (const node of [...sorted(level)].reverse())
      if (!query || kept.has(node)) pending.push(node);
  };
  queue(nodes.filter((node) => !node.above));
  for (let node; (node = pending.pop());) {
    rows.push(node);
    if (query || open.has(node)) queue(node.children);
  }

  return (
    <div class="column">
      <div class="toolbar">
        <Search label="Search modules" />
        <button onClick={() => setOpen(new Set(nodes))}>Expand all</button>
        <button onClick={() => setOpen(new Set())}>Collapse all</button>
        <span class="note">{perStep(report)}, children included</span>
      </div>
      <div class="card table">
        <table>
          {head}
          <tbody>
            {rows.slice(0, MOST_ROWS).map((node) => (
              <tr key={node}>
                {columns.map((column) => (
                  <td class={column.class}>{column.cell(node)}</td>
                ))}
              </tr>
            ))}
          </tbody>
        </table>
        {!rows.length && <p class="nothing">No module matches.</p>}
        {rows.length > MOST_ROWS && (
          <p class="nothing">{count(rows.length - MOST_ROWS)} more: search, or collapse some.</p>
        )}
      </div>
    </div>
  );
}

export function Modules() {
  const report = useReport();
  if (report.modules.length) return <Tree />;
  return (
    <Empty title="No modules">
      {report.imported ? (
        <>
          This trace names no modules. Record with <code>torchblame run train.py</code>, or give
          torch.profiler <code>with_stack=True</code>.
        </>
      ) : (
        <>
          No <code>nn.Module</code> was called in the recorded steps, or stacks were off. Call the
          model as <code>model(x)</code>, and record without <code>--no-stacks</code>.
        </>
      )}
    </Empty>
  );
}
